"""What `token_target_ms` would buy: the queue's rate beside the latest live traffic, from the cost model."""

from bisect import bisect_right

from slackwater.core.activity import TargetEstimate
from slackwater.engine.scheduling.cost_model import BatchShape, CostModel
from slackwater.engine.scheduling.output import SchedulerOutput

_MULTIPLES = (1.5, 2, 3, 5)  # of a live step's time alone
_REMEMBERED_TOKENS = 100_000


class TargetEstimator:
    def __init__(self) -> None:
        self._live: BatchShape | None = None
        # The sum of the queued work so far. It starts as a guess: half of the tokens decodes, at a context of 256.
        self._queued = BatchShape(tokens=64, sampled=32, kv_reads=32 * 256, kv_pairs=64 * 256)

    def record(self, output: SchedulerOutput) -> None:
        live = output.sync_shape
        if live.tokens and live.tokens == live.sampled:
            self._live = live
        if output.shape != live:
            halve = self._queued.tokens > _REMEMBERED_TOKENS
            sums = zip(self._queued, output.shape, live, strict=True)
            self._queued = BatchShape(*((before >> halve) + whole - own for before, whole, own in sums))

    def estimates(self, cost_model: CostModel, slack: float) -> tuple[TargetEstimate, ...]:
        if (live := self._live) is None:
            return ()

        def step_s(queued_tokens: int) -> float:
            share = queued_tokens / self._queued.tokens
            sums = zip(live, self._queued, strict=True)
            return cost_model.predict_s(BatchShape(*(own + round(share * queued) for own, queued in sums)))

        counts, estimates = range(1, cost_model.tokens[-1] - live.tokens + 1), []
        for multiple in (1 + slack, *(each for each in _MULTIPLES if each > 1 + slack)):
            fitting = bisect_right(counts, limit_s := multiple * step_s(0), key=step_s)
            estimates.append(TargetEstimate(1000 * limit_s, fitting / step_s(fitting)))
        return tuple(estimates)
