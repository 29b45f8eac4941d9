"""Divides a step's attention among programs, on the host, once for all of the layers.

The kernels read the result as lists, so one CUDA graph serves any mix of decodes, prefill chunks and context lengths.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slackwater.kernels.gpu.attention_tiling import Tiling
from slackwater.kernels.interface import Ints, Layout

MOST_SPLITS = 64
TILE_FIELDS = 8
"""A tile has an entry for each of its splits: its first token, how many it has, where its block table starts, its first
position, this split, how many splits it has, its first part, and a spare. An entry with no tokens is padding."""
MERGE_FIELDS = 4
"""A token whose context is split has an entry: its index, its first part, how many it has, and a spare. The list starts
with one more entry, which holds the number of the others."""
_SHORT_UP_TO = 32  # A sequence with at most this many tokens in the step gets short tiles.
_LEAST_FUSED = 4096  # tokens. For fewer, copying the keys and the result takes the time that torch's kernel saves.
_FUSED_MULTIPLE = 1024  # cuDNN compiles a kernel for each new length, so only a few lengths go to torch.


class FusedChunk(NamedTuple):
    """The first tokens of a prompt, which torch's fused attention computes."""

    first_token: int
    tokens: int
    table_start: int


@dataclass(frozen=True, slots=True)
class AttentionPlan:
    short: Tiling
    tall: Tiling
    parts: int
    """A part is the result of one split for one token."""
    fused: list[FusedChunk]


def fused_lengths(max_step_tokens: int) -> range:
    return range(_LEAST_FUSED, max_step_tokens + 1, _FUSED_MULTIPLE)


def plan_attention(
    layout: Layout, short: Tiling, tall: Tiling, bucket: int | None, *, fuse: bool
) -> tuple[AttentionPlan, list[tuple[Ints, int]]]:
    """The plan, and the short tiles, tall tiles and merges, each with the number of entries to make room for.

    With a `bucket`, the plan and those numbers are the same for every step that fits in it.
    """
    first, counts = layout.starts[:-1], np.diff(layout.starts)
    tables, fused = np.arange(len(counts)) * layout.block_tables.shape[1], []
    if fuse and bucket is None and len(layout.positions) >= _LEAST_FUSED:
        first, counts = first.copy(), counts.copy()
        for each in np.flatnonzero(counts >= _LEAST_FUSED):
            if layout.positions[first[each]] == 0:
                tokens = int(counts[each]) // _FUSED_MULTIPLE * _FUSED_MULTIPLE
                fused.append(FusedChunk(int(first[each]), tokens, int(tables[each])))
                first[each], counts[each] = first[each] + tokens, counts[each] - tokens

    lists, merges, parts = [], [np.zeros((1, MERGE_FIELDS), np.int64)], 0
    for tiling, chosen in ((short, (counts > 0) & (counts <= _SHORT_UP_TO)), (tall, counts > _SHORT_UP_TO)):
        tiles = _tiles(first[chosen], counts[chosen], tables[chosen], layout.positions, tiling)
        if len(tiles) and tiles[:, 5].max() > 1:
            tiles, merged, parts = _split(tiles, parts)
            merges.append(merged)
        lists.append(tiles)
    lists = [lists[0], lists[1][::-1], np.concatenate(merges)]  # A chunk's last tile reads the most, so it goes first.
    lists[2][0, 0] = len(lists[2]) - 1
    room = [len(each) for each in lists]
    if bucket is not None:
        *room, parts = _most(short, tall, bucket)
    return AttentionPlan(short, tall, parts, fused), list(zip(lists, room, strict=True))


def _tiles(first: Ints, counts: Ints, tables: Ints, positions: Ints, tiling: Tiling) -> Ints:
    """One entry for each tile, which says how many splits it gets. All splits are about equally long."""
    if not len(counts):
        return np.zeros((0, TILE_FIELDS), np.int64)
    if counts.max() > tiling.tokens:
        chunk, index = _repeated(-(-counts // tiling.tokens))
        skipped = index * tiling.tokens
        first, counts, tables = (
            first[chunk] + skipped,
            np.minimum(counts[chunk] - skipped, tiling.tokens),
            tables[chunk],
        )
    tiles = np.zeros((len(counts), TILE_FIELDS), np.int64)
    tiles[:, 0], tiles[:, 1], tiles[:, 2], tiles[:, 3] = first, counts, tables, positions[first]
    keys = tiles[:, 3] + counts
    # The more of the device the tiles fill as they are, the longer a split must be to pay for its merge.
    least = tiling.least_span * min(max(len(keys) * tiling.programs // 64, 1), 8)
    span = max(least, -(-int(keys.sum()) // tiling.enough_tiles))
    tiles[:, 5] = np.minimum(np.maximum(keys // span, 1), MOST_SPLITS)
    return tiles


def _split(tiles: Ints, first_part: int) -> tuple[Ints, Ints, int]:
    """An entry for each split of the tiles, the merges that they need, and the first part that they leave free."""
    splits = tiles[:, 5]
    merged_tokens = tiles[:, 1] * (splits > 1)
    parts = merged_tokens * splits
    tiles[:, 6] = first_part + parts.cumsum() - parts
    tile, row = _repeated(merged_tokens)
    merges = np.zeros((len(tile), MERGE_FIELDS), np.int64)
    merges[:, 0], merges[:, 1], merges[:, 2] = tiles[tile, 0] + row, tiles[tile, 6] + row * splits[tile], splits[tile]
    tile, split = _repeated(splits)
    entries = tiles[tile]
    entries[:, 4] = split
    return entries, merges, first_part + int(parts.sum())


def _most(short: Tiling, tall: Tiling, tokens: int) -> tuple[int, int, int, int]:
    """The most short entries, tall entries, merges and parts that a step of this many tokens can have.

    The tiles that `_tiles` splits have at most `enough_tiles` splits between them.
    """
    chunks = tokens // (_SHORT_UP_TO + 1)
    tall_tiles = chunks and (tokens + chunks * (tall.tokens - 1)) // tall.tokens
    entries, parts = [], 0
    for tiling, tiles in ((short, tokens), (tall, tall_tiles)):
        entries.append(tiles + min(tiling.enough_tiles, tiles * (MOST_SPLITS - 1)))
        parts += min(tiling.enough_tiles, tiles * MOST_SPLITS) * tiling.tokens
    return entries[0], entries[1], 1 + tokens, min(parts, tokens * MOST_SPLITS)


def _repeated(counts: Ints) -> tuple[Ints, Ints]:
    """Each index of `counts` that many times, and the numbers from 0 within each run."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
