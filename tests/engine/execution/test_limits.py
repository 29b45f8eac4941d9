"""Slots, tokens a step and graph sizes, from a GPU's memory and cost table."""

from itertools import pairwise

import pytest

from slackwater.engine.config import EngineConfig
from slackwater.engine.execution.gpu.graphs import buckets_up_to
from slackwater.engine.execution.limits import Limits, cpu_limits, gpu_limits, smallest_efficient
from slackwater.engine.scheduling.cost_model import CostModel

GIB, LLAMA_8B = 1 << 30, (128 << 10, 128_256)
SIZES = [1, 64, 128, 256, 512, 2048, 4096, 8192]


def config(**flags):
    return EngineConfig(None, None, **flags)


def table(milliseconds, kv_read_s=4e-8):
    return CostModel(SIZES, [each / 1000 for each in milliseconds], [0.0] * len(SIZES), kv_read_s, 0)


@pytest.mark.parametrize(
    ("spare_gib", "limits"),
    [
        (55, Limits(512, 8192, 768)),
        (20, Limits(256, 4096, 768)),
        (6, Limits(64, 2048, 192)),
        (-1, Limits(64, 2048, 192)),
    ],
)
def test_memory_bounds_them(spare_gib, limits):
    assert gpu_limits(config(), spare_gib * GIB, *LLAMA_8B) == limits


@pytest.mark.parametrize(
    ("milliseconds", "slots", "step_tokens"),
    [
        pytest.param([3.9, 4.1, 4.4, 5.8, 9.7, 36.4, 72, 144], 512, 2048, id="dense"),
        pytest.param([2, 13, 14, 15, 17, 26, 36, 66], 512, 8192, id="experts"),
        pytest.param([20, 64, 128, 256, 512, 2048, 4096, 8192], 64, 512, id="bound by arithmetic"),
    ],
)
def test_the_cost_table_takes_no_more_than_pays(milliseconds, slots, step_tokens):
    assert smallest_efficient(config(), Limits(512, 8192, 768), table(milliseconds)) == (slots, step_tokens, 768)


def test_a_large_vocabulary_leaves_a_small_model_on_a_small_gpu_fewer_slots():
    assert gpu_limits(config(), 6 * GIB, 12 << 10, 151_936).slots == 256


def test_a_flag_overrides_each():
    flags = config(slots=1000, max_step_tokens=3000)
    most = gpu_limits(flags, GIB, *LLAMA_8B)
    assert smallest_efficient(flags, most, table(SIZES)) == most == Limits(1000, 3000, 1128)
    assert gpu_limits(config(max_graph_tokens=100), 55 * GIB, *LLAMA_8B).graph_tokens == 100
    assert (cpu_limits(flags), cpu_limits(config())) == (Limits(1000, 3000), Limits(64, 192))


@pytest.mark.parametrize("tokens", [1, 3, 100, 768, 1128])
def test_the_graphs_end_at_their_limit_and_pad_a_large_step_by_a_quarter_at_most(tokens):
    buckets = buckets_up_to(tokens)
    assert buckets == sorted(set(buckets)) and buckets[-1] == tokens
    assert all(larger <= 1.25 * size for size, larger in pairwise(buckets) if size >= 128)
