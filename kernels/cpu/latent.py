"""Latent attention in its absorbed form, for prefill and decode alike.

The cache is [blocks, size / PANEL (rounded up), BLOCK_TOKENS, PANEL], which as it lies is the panels of the values. The
same numbers are the keys, so scores are computed transposed: the keys are `tile`'s rows, and the queries its panel.

A task is PANEL queries of one sequence against one span of its keys, so even one decode keeps many threads busy. Spans
start at fixed positions and are merged in order, so neither batching nor chunking changes any rounding.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu import norm
from slackwater.kernels.cpu.matrix import NO_INTS, PackedMatrix
from slackwater.kernels.cpu.simd import LANES, address, exp, load, maximum, splat, store, take_tickets
from slackwater.kernels.cpu.tile import PANEL, TILE_ROWS, X_STRIDE, aligned, tile
from slackwater.kernels.interface import Floats, Ints, LatentHeads, Layout

_SPAN = 8 * BLOCK_TOKENS  # Its latents stay in L2 between the two products.
_TASKS_PER_THREAD = 16  # between two merges, which bounds the memory of the partial results
_PANEL_BYTES = PANEL * 4
_MASKED = np.float32(-1e30)


class LatentMatrices(NamedTuple):
    """The two halves of `kv_b_proj`. Each head is an expert."""

    absorb: PackedMatrix  # from a query's values that are not rotated, to a latent
    expand: PackedMatrix  # from a latent to a value


def latent_store(
    kv: Floats, heads: LatentHeads, weight: Floats, eps: float, cache: Floats, slots: Ints, cos: Floats, sin: Floats
) -> None:
    rows = np.zeros((len(kv), cache.shape[1] * PANEL), np.float32)
    rows[:, : heads.rank] = norm.add_rms_norm(None, kv[:, : heads.rank].copy(), weight, eps)
    rows[:, heads.rank : heads.size] = _rotated(kv[:, heads.rank :], heads, cos, sin)
    cache[slots // BLOCK_TOKENS, :, slots % BLOCK_TOKENS] = rows.reshape(len(kv), -1, PANEL)


def latent_attention(
    kernel: int,
    q: Floats,
    heads: LatentHeads,
    matrices: LatentMatrices,
    cache: Floats,
    layout: Layout,
    cos: Floats,
    sin: Floats,
    threads: int,
) -> Floats:
    """`kernel` is the address of the float32 microkernel. Between the products, rows are [heads * tokens]."""
    tokens, rows = len(q), heads.query * len(q)
    by_head, starts = q.reshape(tokens, heads.query, -1).transpose(1, 0, 2), np.arange(0, rows + 1, tokens)
    absorbed = matrices.absorb(by_head[..., : heads.nope].copy().reshape(rows, -1), NO_INTS, starts)
    rotated = _rotated(by_head[..., heads.nope :], heads, cos, sin).reshape(rows, -1)
    queries = np.concatenate([absorbed, rotated], axis=1)
    queries *= np.float32(heads.softmax_scale)

    sums, states = np.zeros((rows, heads.rank + -heads.rank % PANEL), np.float32), np.zeros((rows, 2), np.float32)
    states[:, 0] = _MASKED  # the largest score so far; beside it, the sum of the weights relative to that
    tasks, step = _tasks(layout, heads.query), _TASKS_PER_THREAD * threads
    for first in range(0, len(tasks), step):
        where = tasks[first : first + step], layout.positions, layout.block_tables
        _attend(kernel, queries, cache, *where, sums, states, threads)
    values = matrices.expand(sums[:, : heads.rank] / states[:, 1:], NO_INTS, starts)
    return values.reshape(heads.query, tokens, -1).transpose(1, 0, 2).copy().reshape(tokens, -1)


def _rotated(x: Floats, heads: LatentHeads, cos: Floats, sin: Floats) -> Floats:
    """The pairs come out as two halves either way. Scores do not change, as queries and keys are ordered alike."""
    low, high = (x[..., ::2], x[..., 1::2]) if heads.interleaved else np.split(x, 2, axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)


def _tasks(layout: Layout, heads: int) -> Ints:
    """[tasks, 4]: a sequence, its first query (as token * heads + head), how many queries, and the first key."""
    sequence, panel = _ranges(-(-np.diff(layout.starts) * heads // PANEL))
    first = layout.starts[sequence] * heads + panel * PANEL
    count = np.minimum(layout.starts[sequence + 1] * heads - first, PANEL)
    owner, span = _ranges(layout.positions[(first + count - 1) // heads] // _SPAN + 1)
    return np.stack([sequence[owner], first[owner], count[owner], span * _SPAN], axis=1)


def _ranges(lengths: Ints) -> tuple[Ints, Ints]:
    """For ranges of these lengths laid end to end: each element's range, and its place in that."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner]


@njit(cache=True, error_model="numpy")
def _score(kernel: int, panel: Floats, cache: Floats, table: Any, length: int, keys: Floats, scores: Floats) -> None:
    """scores[keys, queries] = keys @ panel, while fetching each next block. `table` starts at the span's blocks."""
    size = len(panel)
    width = cache.shape[1] * PANEL
    for j in range(0, length, BLOCK_TOKENS):
        block, height = table[j // BLOCK_TOKENS], min(BLOCK_TOKENS, length - j)
        after, tiles = table[min(j + BLOCK_TOKENS, length - 1) // BLOCK_TOKENS], -(-height // TILE_ROWS)
        for t in range(tiles):
            row = height * t // tiles
            rows = height * (t + 1) // tiles - row
            for d in range(0, width, PANEL):
                source = address(cache, (block * width + d) * BLOCK_TOKENS + row * PANEL)
                for r in range(rows):
                    store(address(keys, r * X_STRIDE), d, load(source, r * PANEL))
                    store(address(keys, r * X_STRIDE), d + LANES, load(source, r * PANEL + LANES))
            out, ahead = address(scores, (j + row) * PANEL), address(cache, (after * BLOCK_TOKENS + row) * width)
            tile(kernel, out, PANEL, address(keys, 0), address(panel, 0), size, rows, False, ahead, 4 * rows)


@njit(cache=True, error_model="numpy")
def _soften(scores: Any, length: int, state: Any) -> None:
    """Turn each column of scores into weights. `state` gets the columns' largest scores, then their sums."""
    for lane in range(0, PANEL, LANES):
        top, total = splat(_MASKED), splat(0)
        for j in range(length):
            top = maximum(top, load(scores, j * PANEL + lane))
        for j in range(length):
            weights = exp(load(scores, j * PANEL + lane) - top)
            store(scores, j * PANEL + lane, weights)
            total = total + weights
        store(state, lane, top)
        store(state, PANEL + lane, total)


@njit(cache=True, error_model="numpy")
def _weigh(kernel: int, weights: Floats, count: int, cache: Floats, table: Any, length: int, part: Floats) -> None:
    """part[panels, queries, PANEL] = weights @ latents"""
    tiles, panels = -(-count // TILE_ROWS), cache.shape[1]
    for p in range(len(part) // (PANEL * PANEL)):
        for t in range(tiles):
            row = count * t // tiles
            rows, out = count * (t + 1) // tiles - row, address(part, (p * PANEL + row) * PANEL)
            for j in range(0, length, BLOCK_TOKENS):
                after = table[min(j + BLOCK_TOKENS, length - 1) // BLOCK_TOKENS]
                panel = address(cache, (table[j // BLOCK_TOKENS] * panels + p) * BLOCK_TOKENS * PANEL)
                ahead = address(cache, (after * panels + p) * BLOCK_TOKENS * PANEL)
                x, depth = address(weights, row * X_STRIDE + j), min(BLOCK_TOKENS, length - j)
                tile(kernel, out, PANEL, x, panel, depth, rows, j > 0, ahead, _PANEL_BYTES)


@njit(cache=True, error_model="numpy")
def _attend_tasks(
    kernel: int,
    queries: Floats,
    cache: Floats,
    tasks: Ints,
    positions: Ints,
    tables: Ints,
    parts: Floats,
    part_states: Floats,
    tickets: Ints,
) -> None:
    """One thread's part. A ticket is a task."""
    tokens, size = len(positions), queries.shape[1]
    heads, staged = len(queries) // tokens, -1
    panel, keys = aligned(size, PANEL), aligned(TILE_ROWS, X_STRIDE)
    scores, weights = aligned(_SPAN, PANEL), aligned(PANEL, X_STRIDE)
    while True:
        task = take_tickets(address(tickets, 0), 1)
        if task >= len(tasks):
            return
        first, count, span = tasks[task, 1], tasks[task, 2], tasks[task, 3]
        if first != staged:
            for i in range(PANEL):  # The columns past the last query repeat it.
                index = first + min(i, count - 1)
                query, column = address(queries, (index % heads * tokens + index // heads) * size), address(panel, i)
                for d in range(size):
                    column[d * PANEL] = query[d]
            staged = first
        table = address(tables, tasks[task, 0] * tables.shape[1] + span // BLOCK_TOKENS)
        length = min(_SPAN, positions[(first + count - 1) // heads] + 1 - span)
        _score(kernel, panel, cache, table, length, keys, scores)
        for i in range(count):
            for j in range(max(positions[(first + i) // heads] + 1 - span, 0), length):
                scores[j, i] = _MASKED
        _soften(address(scores, 0), length, address(part_states, task * 2 * PANEL))
        for i in range(count):
            row, column = address(weights, i * X_STRIDE), address(scores, i)
            for j in range(length):
                row[j] = column[j * PANEL]
        _weigh(kernel, weights, count, cache, table, length, parts[task])


@njit(cache=True, error_model="numpy")
def _merge(
    i: int, tasks: Ints, positions: Ints, parts: Floats, part_states: Floats, sums: Floats, states: Floats
) -> None:
    """Add what each task found for its query `i` to that query's running softmax."""
    tokens, width = len(positions), sums.shape[1]
    heads = len(sums) // tokens
    for task in range(len(tasks)):
        token, head = (tasks[task, 1] + i) // heads, (tasks[task, 1] + i) % heads
        if i >= tasks[task, 2] or positions[token] < tasks[task, 3]:
            continue
        row = head * tokens + token
        top = max(states[row, 0], part_states[task, i])
        old, new = np.exp(states[row, 0] - top), np.exp(part_states[task, i] - top)
        states[row, 0], states[row, 1] = top, states[row, 1] * old + part_states[task, PANEL + i] * new
        total, part = address(sums, row * width), address(parts, (task * width + i) * PANEL)
        for d in range(0, width, LANES):
            added = load(part, d // PANEL * PANEL * PANEL + d % PANEL)
            store(total, d, load(total, d) * splat(old) + added * splat(new))


@njit(cache=True, parallel=True)
def _attend(
    kernel: int,
    queries: Floats,
    cache: Floats,
    tasks: Ints,
    positions: Ints,
    tables: Ints,
    sums: Floats,
    states: Floats,
    threads: int,
) -> None:
    parts, part_states = aligned(len(tasks), PANEL * sums.shape[1]), aligned(len(tasks), 2 * PANEL)
    tickets = np.empty(1, np.int64)
    tickets[0] = 0
    for _ in prange(threads):
        _attend_tasks(kernel, queries, cache, tasks, positions, tables, parts, part_states, tickets)
    for i in prange(PANEL):
        _merge(np.int64(i), tasks, positions, parts, part_states, sums, states)
