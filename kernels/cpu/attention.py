"""Paged attention for prefill and decode alike, with an online softmax, so memory does not grow with the context.

The cache is laid out as panels for `tile`:
    keys    [blocks, kv heads, BLOCK_TOKENS / PANEL, head size, PANEL]
    values  [blocks, kv heads, head size / PANEL (rounded up), BLOCK_TOKENS, PANEL]
"""

from typing import Any

import numpy as np
from numba import njit, prange

from slackwater.core.models import BLOCK_TOKENS
from slackwater.kernels.cpu.simd import (
    LANES,
    address,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    take_tickets,
)
from slackwater.kernels.cpu.tile import PANEL, TILE_ROWS, X_STRIDE, aligned, tile
from slackwater.kernels.interface import Floats, Ints

_SPAN = 8 * BLOCK_TOKENS  # keys scored at once. Spans start at fixed positions, so chunking changes no rounding.
_TASK_QUERIES = 4 * TILE_ROWS  # at most this many share one pass over the keys
_TASKS_PER_THREAD = 6  # at least, where there are enough rows, so that threads finish together
_PANEL_BYTES = PANEL * 4
_MASKED = np.float32(-1e30)


@njit(cache=True, parallel=True)
def rope_store(qkv: Floats, keys: Floats, values: Floats, slots: Ints, cos: Floats, sin: Floats) -> None:
    kv_heads, size = keys.shape[1], keys.shape[3]
    query_heads, half = qkv.shape[1] // size - 2 * kv_heads, cos.shape[1]
    for row in prange(len(qkv)):
        for head in range(query_heads + kv_heads):
            lows = address(qkv, np.int64(row) * qkv.shape[1] + head * size)
            highs = address(qkv, np.int64(row) * qkv.shape[1] + head * size + half)
            for d in range(half):
                low, high = lows[d], highs[d]
                lows[d] = low * cos[row, d] - high * sin[row, d]
                highs[d] = high * cos[row, d] + low * sin[row, d]
        block, token = slots[row] // BLOCK_TOKENS, slots[row] % BLOCK_TOKENS
        for head in range(kv_heads):
            key = address(qkv, np.int64(row) * qkv.shape[1] + (query_heads + head) * size)
            value = address(qkv, np.int64(row) * qkv.shape[1] + (query_heads + kv_heads + head) * size)
            page = (block * kv_heads + head) * BLOCK_TOKENS
            column = address(keys, (page + token // PANEL * PANEL) * size + token % PANEL)
            for d in range(size):
                column[d * PANEL] = key[d]
            for d in range(0, size, PANEL):
                target = address(values, page * values.shape[2] * PANEL + d * BLOCK_TOKENS + token * PANEL)
                for j in range(min(PANEL, size - d)):
                    target[j] = value[d + j]


@njit(cache=True, error_model="numpy")
def _slot(table: Any, position: int, head: int, kv_heads: int) -> int:
    """Where one head of the panel that starts at `position` lies in the cache, counted in tokens."""
    return (table[position // BLOCK_TOKENS] * kv_heads + head) * BLOCK_TOKENS + position % BLOCK_TOKENS


@njit(cache=True, error_model="numpy")
def _soften(scores: Any, first: int, stop: int, length: int, sums: Any, width: int, state: Any) -> None:
    """Turn one query's scores into weights, zero outside first:stop, and rescale what earlier spans summed."""
    padded = -(-length // LANES) * LANES
    for j in range(min(first, padded)):
        scores[j] = _MASKED
    for j in range(max(stop, 0), padded):
        scores[j] = _MASKED
    tops = splat(state[0])
    for j in range(0, padded, LANES):
        tops = maximum(tops, load(scores, j))
    top, total = lane_max(tops), splat(0)
    for j in range(0, padded, LANES):
        weights = exp(load(scores, j) - splat(top))
        store(scores, j, weights)
        total = total + weights
    shrink = exp(splat(state[0] - top))
    for d in range(0, width, LANES):
        store(sums, d, load(sums, d) * shrink)
    state[0], state[1] = top, state[1] * lane_max(shrink) + lane_sum(total)


@njit(cache=True, error_model="numpy")
def _score(
    kernel: int,
    queries: Any,
    keys: Floats,
    values: Floats,
    table: Any,
    head: int,
    span: int,
    length: int,
    rows: int,
    scores: Floats,
) -> None:
    """scores = queries @ keys.T, while fetching the next keys and then the first values."""
    kv_heads, size = keys.shape[1], keys.shape[3]
    for j in range(0, length, PANEL):
        panel = address(keys, _slot(table, span + j, head, kv_heads) * size)
        if j + PANEL < length:
            ahead = address(keys, _slot(table, span + j + PANEL, head, kv_heads) * size)
        else:
            ahead = address(values, _slot(table, span, head, kv_heads) * values.shape[2] * PANEL)
        tile(kernel, address(scores, j), X_STRIDE, queries, panel, size, rows, False, ahead, _PANEL_BYTES)


@njit(cache=True, error_model="numpy")
def _weigh(
    kernel: int, weights: Floats, values: Floats, table: Any, head: int, span: int, length: int, rows: int, sums: Floats
) -> None:
    """sums += weights @ values"""
    kv_heads, width = values.shape[1], values.shape[2] * PANEL
    for j in range(0, length, BLOCK_TOKENS):
        depth = min(BLOCK_TOKENS, length - j)
        here = _slot(table, span + j, head, kv_heads) * width
        after = _slot(table, span + j + depth, head, kv_heads) * width if j + depth < length else here
        for d in range(0, width, PANEL):
            panel, ahead = address(values, here + d * BLOCK_TOKENS), address(values, after + d * BLOCK_TOKENS)
            tile(kernel, address(sums, d), width, address(weights, j), panel, depth, rows, True, ahead, _PANEL_BYTES)


@njit(cache=True, error_model="numpy")
def _next_tile(owners: Ints, reach: Ints, tables: Ints, row: int, count: int, span: int) -> int:
    """How many queries from `row` on read the same keys in this span: one sequence's, or a shared prefix's."""
    last_block, rows = (span + _SPAN) // BLOCK_TOKENS - 1, 1
    while rows < min(TILE_ROWS, count - row):
        ours, theirs = owners[row], owners[row + rows]
        if ours != theirs and (
            min(reach[row], reach[row + rows]) < span + _SPAN or tables[ours, last_block] != tables[theirs, last_block]
        ):
            break
        rows += 1
    return rows


@njit(cache=True, error_model="numpy")
def _attend_tasks(
    kernel: int,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    sequences: Ints,
    tables: Ints,
    window: int,
    scale: float,
    out: Floats,
    tickets: Ints,
    task_rows: int,
) -> None:
    """One thread's part. A ticket is one KV head for `task_rows` rows, each with a query per head of its group."""
    kv_heads, size, width = keys.shape[1], keys.shape[3], values.shape[2] * PANEL
    group = out.shape[1] // size // kv_heads
    most, tasks = task_rows * group, -(-len(qkv) // task_rows)
    queries, scores, sums = aligned(most, X_STRIDE), aligned(TILE_ROWS, X_STRIDE), aligned(most, width)
    states = np.empty((most, 2), np.float32)  # the largest score so far, and the sum of weights relative to it
    owners, reach = np.empty(most, np.int64), np.empty(most, np.int64)  # each query's sequence, and its position + 1

    while True:
        ticket = take_tickets(address(tickets, 0), 1)
        if ticket >= tasks * kv_heads:
            return
        first, head = ticket // kv_heads * task_rows, ticket % kv_heads
        count = min(task_rows, len(qkv) - first) * group
        for i in range(count):
            owners[i], reach[i] = sequences[first + i // group], positions[first + i // group] + 1
            query = address(qkv, (first + i // group) * qkv.shape[1] + (head * group + i % group) * size)
            for d in range(size):
                queries[i, d] = query[d] * scale
            for d in range(width):
                sums[i, d] = 0
            states[i, 0], states[i, 1] = _MASKED / 2, 0

        for span in range(0, reach[:count].max(), _SPAN):
            row = 0
            while row < count:
                rows = _next_tile(owners, reach, tables, row, count, span)
                table = address(tables, owners[row] * tables.shape[1])
                length, wanted = min(_SPAN, reach[row + rows - 1] - span), False
                for i in range(row, row + rows):
                    wanted |= span < reach[i] < span + _SPAN + window
                if wanted:
                    _score(
                        kernel, address(queries, row * X_STRIDE), keys, values, table, head, span, length, rows, scores
                    )
                    for i in range(row, row + rows):
                        weights, total = address(scores, (i - row) * X_STRIDE), address(sums, i * width)
                        stop = reach[i] - span
                        _soften(weights, stop - window, stop, length, total, width, address(states, 2 * i))
                    _weigh(kernel, scores, values, table, head, span, length, rows, sums[row:])
                row += rows

        for i in range(count):
            result = address(out, (first + i // group) * out.shape[1] + (head * group + i % group) * size)
            inverse = np.float32(1) / states[i, 1]
            for d in range(size):
                result[d] = sums[i, d] * inverse


@njit(cache=True, parallel=True)
def attend(
    kernel: int,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    sequences: Ints,
    tables: Ints,
    window: int,
    scale: float,
    out: Floats,
    tickets: Ints,
    threads: int,
) -> None:
    kv_heads = keys.shape[1]
    group = out.shape[1] // keys.shape[3] // kv_heads
    task_rows = max(1, min(_TASK_QUERIES // group, len(qkv) * kv_heads // (threads * _TASKS_PER_THREAD)))
    tickets[0] = 0
    for _ in prange(threads):
        _attend_tasks(
            kernel, qkv, keys, values, positions, sequences, tables, window, np.float32(scale), out, tickets, task_rows
        )
