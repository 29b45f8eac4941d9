"""How a step's attention is divided among programs, for Llama-3-8B's heads on an H100."""

import numpy as np
import pytest

from slackwater.kernels.gpu.attention_plan import plan_attention
from slackwater.kernels.gpu.attention_tiling import short_and_tall
from slackwater.kernels.interface import Heads, LatentHeads, Layout
from tests.kernels.hardware import H100

LLAMA = Heads(32, 8, 128)


def plan(spans, bucket=None, heads=LLAMA):
    positions = np.concatenate([np.arange(cached, cached + count) for cached, count in spans] or [np.zeros(0, int)])
    layout = Layout(positions, np.cumsum([0, *(count for _, count in spans)]), np.zeros((len(spans), 1), np.int64))
    return plan_attention(layout, *short_and_tall(heads, H100), bucket, fuse=True)


@pytest.mark.parametrize(
    ("sequences", "context", "splits"), [(1, 128, 1), (64, 512, 1), (256, 8192, 1), (16, 8192, 8), (1, 262144, 64)]
)
def test_contexts_are_split_only_when_that_fills_the_device(sequences, context, splits):
    chosen, ((short, _), _, _) = plan([(context - 1, 1)] * sequences)
    assert len(short) == sequences * splits
    assert chosen.parts == (sequences * splits if splits > 1 else 0)


def test_in_a_graph_one_long_context_among_short_ones_is_split_and_prefill_gets_tall_tiles():
    _, ((short, _), (tall, _), (merges, _)) = plan([(100, 1)] * 100 + [(100_000, 1), (0, 500)], 640)
    assert len(short) == 100 + 64 and merges.tolist() == [[1, 0, 0, 0], [100, 0, 64, 0]]
    assert tall[:, 1].tolist() == [20] + [32] * 15


def test_a_small_bucket_launches_no_tall_tiles():
    assert [plan([], bucket)[1][1][1] > 0 for bucket in (1, 32, 48)] == [False, False, True]


def test_only_a_few_lengths_go_to_torch_and_only_outside_graphs():
    assert plan([(9, 1), (0, 5200), (0, 4095), (1, 4096)])[0].fused == [(1, 5120, 1)]
    assert plan([(0, 4096)], 4096)[0].fused == []


@pytest.mark.parametrize(
    "heads", [LLAMA, Heads(32, 32, 128), Heads(7, 1, 64), LatentHeads(128, 1, 576, 64, nope=1, value=1)]
)
def test_any_step_fits_its_bucket_and_each_token_is_written_once(heads):
    random = np.random.default_rng(0)
    for _ in range(150):
        bucket = int(random.choice([1, 4, 48, 256, 640]))
        counts = random.choice(random.choice([1, 2, 32, 33, 34, 65, 300], 2), random.integers(1, bucket + 1))
        counts = counts[counts.cumsum() <= bucket]
        cached = random.integers(0, random.choice([10, 3000, 200_000], len(counts)))
        chosen, lists = plan(list(zip(cached, counts, strict=True)), bucket, heads)
        blank, blank_lists = plan([], bucket, heads)
        assert chosen == blank and [room for _, room in lists] == [room for _, room in blank_lists]
        assert all(len(entries) <= room for entries, room in lists)

        tiles, merges = np.concatenate([lists[0][0], lists[1][0]]).tolist(), lists[2][0][1:].tolist()
        whole, written = [], []
        for first, tokens, _, _, split, splits, part, _ in tiles:
            if splits == 1:
                whole += range(first, first + tokens)
            else:
                written += [(part + row * splits + split, first + row) for row in range(tokens)]
        merged = [(part + split, token) for token, part, splits, _ in merges for split in range(splits)]
        assert sorted(whole + [token for token, *_ in merges]) == list(range(counts.sum()))
        assert sorted(written) == merged and len(dict(merged)) == len(merged) <= chosen.parts
