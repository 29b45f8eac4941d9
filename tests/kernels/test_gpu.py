"""The Triton kernels against the reference: on a GPU if there is one, and otherwise under Triton's interpreter."""

import numpy as np
import pytest
import torch

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.gpu import attention_plan, check
from slackwater.kernels.gpu.backend import TritonKernels
from slackwater.kernels.gpu.hardware import FastPath
from slackwater.kernels.interface import Heads, Layout
from slackwater.kernels.reference import ReferenceKernels
from tests.kernels.hardware import H100
from tests.support.cuda import DEVICE, ON_GPU

# The interpreter multiplies bfloat16 wrongly, and a GPU multiplies float32 in a shorter format.
HALF, OTHER = torch.float16, torch.bfloat16 if ON_GPU else torch.float32
EDGES = ((0, 33), (63, 1), (64, 1), (255, 2), (512, 1), (95, 34))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("heads", "dtype", "spans", "windows"),
    [
        pytest.param(Heads(8, 2, 128), HALF, EDGES, [None], id="groups of 4 at every edge"),
        pytest.param(Heads(3, 1, 64, 16, 0.3), OTHER, check.SPANS, [None, 100], id="groups of 3, partly rotated"),
        pytest.param(Heads(2, 2, 48), OTHER, ((300, 18), (0, 1)), [None, 1, 64, 290], id="no groups, an odd size"),
        pytest.param(Heads(2, 1, 256), HALF, ((300, 2), (9, 33)), [None], id="a head size of 256"),
        pytest.param(Heads(20, 1, 64), HALF, ((300, 2), (9, 33)), [None], id="a group wider than a short tile"),
    ],
)
def test_every_kernel_matches_the_reference(heads, dtype, spans, windows):
    assert check.disagreements(TritonKernels(DEVICE, dtype, heads), heads, (72, 1100), windows, spans) == []


@pytest.mark.slow
def test_wide_tiles_match_the_reference():
    heads = Heads(3, 1, 32)
    kernels = TritonKernels(DEVICE, HALF, heads, hardware=None if ON_GPU else H100)
    if FastPath.WIDE_TILES not in kernels.fast_paths:
        pytest.skip("Only Hopper has wide tiles.")
    (spans,) = check.steps_that_take(FastPath.WIDE_TILES, 2048)
    layout = check.shuffled_layout(spans)
    plan = kernels.attention_metadata(layout, *np.ones((2, len(layout.positions), 16), np.float32)).plan
    assert plan.tall.lanes == 256 and plan.parts > 40
    assert check.disagreements(kernels, heads, (16, 16), [None, 100], spans) == []


@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize(
    ("spans", "fused"), [(((0, 64),), [(0, 64, 0)]), (((5, 1), (0, 99), (1, 64), (0, 64)), [(1, 96, 4), (164, 64, 12)])]
)
def test_torch_takes_the_start_of_a_long_prompt_and_the_tiles_the_rest(spans, fused, kv_dtype, monkeypatch):
    monkeypatch.setattr(attention_plan, "_LEAST_FUSED", 64)
    monkeypatch.setattr(attention_plan, "_FUSED_MULTIPLE", 32)
    heads, layout = Heads(4, 2, 16, scale=0.4), check.shuffled_layout(spans)
    kernels, reference = TritonKernels(DEVICE, HALF, heads, kv_dtype), ReferenceKernels(DEVICE, HALF, kv_dtype)
    tokens, blocks = len(layout.positions), layout.block_tables.size
    cache = reference.to_cache(torch.randn(2, blocks, BLOCK_TOKENS, 2, 16, device=DEVICE).half())
    qkv, turns = torch.randn(tokens, 8 * 16, device=DEVICE).half(), np.ones((2, tokens, 8), np.float32)
    step = kernels.attention_metadata(layout, *turns)
    assert step.plan.fused == fused
    expected = reference.attention(qkv, heads, cache, reference.attention_metadata(layout, *turns), None)
    assert check.error(kernels.attention(qkv, heads, cache, step, None), expected) < 5e-3


@pytest.mark.parametrize("name", ["add_rms_norm", "swiglu", "head_norm", "rope_store", "attention"])
def test_the_check_names_a_kernel_that_is_slightly_wrong(name, monkeypatch):
    heads = Heads(1, 1, 16)
    kernels, right = TritonKernels(DEVICE, HALF, heads), getattr(TritonKernels, name)

    def wrong(self, first, *others):
        result = right(self, first, *others)
        (first if result is None else result)[-1] *= 1.02
        return result

    monkeypatch.setattr(TritonKernels, name, wrong)
    assert set(check.disagreements(kernels, heads, (16, 16), [None], [(3, 1)])) == {name}


def test_blocks_past_two_billion_values_are_reached_and_what_lies_around_them_is_not():
    heads, blocks = Heads(2, 1, 128), (1 << 31) // (BLOCK_TOKENS * 128) + 3
    kernels, reference = TritonKernels(DEVICE, HALF, heads), ReferenceKernels(DEVICE, HALF)
    huge = torch.empty(2, blocks, BLOCK_TOKENS, 1, 128, dtype=HALF, device=DEVICE)  # a CPU commits only what we touch
    huge[:, -2:] = torch.nan
    turns = np.ones((40, 64), np.float32), np.zeros((40, 64), np.float32)
    qkv, results = torch.randn(40, 4 * 128, device=DEVICE).half(), []
    for each, cache in ((kernels, huge), (reference, reference.kv_cache(2, heads))):
        table = np.array([[cache.shape[1] - 1, cache.shape[1] - 2]])
        step = each.attention_metadata(Layout(np.arange(40), np.array([0, 40]), table), *turns)
        each.rope_store(qkv, heads, cache, step)
        decode = each.attention_metadata(Layout(np.array([39]), np.array([0, 1]), table), turns[0][:1], turns[1][:1])
        attended = each.attention(qkv, heads, cache, step, None), each.attention(qkv[-1:], heads, cache, decode, None)
        results.append(torch.cat(attended))
    assert check.error(*results) < 5e-3


def test_a_row_at_the_end_of_256k_tokens_sees_its_window():
    heads, length = Heads(2, 1, 64), 256 << 10
    kernels, cache = TritonKernels(DEVICE, HALF, heads), torch.randn(2, 16, BLOCK_TOKENS, 1, 64, device=DEVICE).half()
    qkv, turns = torch.randn(1, 4 * 64, device=DEVICE).half(), [np.ones((1, 32), np.float32)] * 2
    table = np.arange(length // BLOCK_TOKENS)[None] % 16
    ours, theirs = (
        each.attention(
            qkv, heads, cache, each.attention_metadata(Layout(np.array([end - 1]), np.arange(2), table), *turns), 500
        )
        for each, end in ((kernels, length), (ReferenceKernels(DEVICE, HALF), 512))
    )
    assert check.error(ours, theirs) < 5e-3
