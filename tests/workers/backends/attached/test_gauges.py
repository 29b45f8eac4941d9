import pytest

from slackwater.workers.backends.attached.gauges import Load, read_load
from tests.workers.backends.attached.doubles import Sglang, attached
from tests.workers.backends.attached.test_backend import in_loop


class WithRanks(Sglang):
    """`ranks` has the `tp_rank` and the `dp_rank` of each series. Only the first has room in its KV cache."""

    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks

    def pages(self):
        lines = [
            f'sglang:{name}{{model_name="theirs",tp_rank="{tp}",pp_rank="0",dp_rank="{dp}"}} {value}'
            for tp, dp in self.ranks
            for name, value in (("num_running_reqs", 10), ("num_queue_reqs", 0), ("token_usage", 0.99 if dp else 0.2))
        ]
        return super().pages() | {"/metrics": "\n".join(lines)}


@pytest.mark.parametrize(
    ("ranks", "load"),
    [
        ([(rank, rank) for rank in range(8)], Load(80, 0.99)),
        ([(rank, rank // 4) for rank in range(8)], Load(20, 0.99)),
        ([(rank, 0) for rank in range(8)], Load(10, 0.2)),
    ],
    ids=["data-parallel attention", "two groups of four", "tensor parallel alone"],
)
@in_loop
async def test_each_data_parallel_rank_of_sglang_counts_once(ranks, load):
    async with attached(WithRanks(ranks)) as backend:
        assert await read_load(backend.upstream, backend.info) == load
