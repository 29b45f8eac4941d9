"""Paged attention for prefill and decode alike, with an online softmax, so memory does not grow with the context.

The cache is laid out as panels for `tile`:
    keys    [blocks, kv heads, BLOCK_TOKENS / PANEL, head size, PANEL]
    values  [blocks, kv heads, head size / PANEL (rounded up), BLOCK_TOKENS, PANEL]
"""

from itertools import pairwise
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
    take_ticket,
)
from slackwater.kernels.cpu.tile import PANEL, TILE_ROWS, X_STRIDE, aligned, tile
from slackwater.kernels.interface import Floats, Ints

_SPAN = 8 * BLOCK_TOKENS  # keys scored at once. Spans start at fixed positions, so chunking changes no rounding.
_TASK_ROWS = 4 * TILE_ROWS  # queries that share one pass over the keys
_PANEL_BYTES = PANEL * 4
_MASKED = np.float32(-1e30)


@njit(cache=True, parallel=True)
def rope_store(qkv: Floats, keys: Floats, values: Floats, slots: Ints, cos: Floats, sin: Floats) -> None:
    kv_heads, size = keys.shape[1], keys.shape[3]
    query_heads, half = qkv.shape[1] // size - 2 * kv_heads, size // 2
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


def plan_tasks(starts: Ints, group: int) -> Ints:
    """[tasks, 3]: a sequence, and a range of its queries, numbered row * group + head within the group."""
    edges = (starts * group).tolist()
    tasks = [
        (sequence, first, min(first + _TASK_ROWS, stop))
        for sequence, (start, stop) in enumerate(pairwise(edges))
        for first in range(start, stop, _TASK_ROWS)
    ]
    return np.array(tasks[::-1], np.int64)  # prefill comes last in a step and costs most: start with it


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
def _attend_tasks(
    qkv: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    tables: Ints,
    tasks: Ints,
    window: int,
    out: Floats,
    tickets: Ints,
) -> None:
    kv_heads, size, width = keys.shape[1], keys.shape[3], values.shape[2] * PANEL
    group = out.shape[1] // size // kv_heads
    scale = np.float32(size**-0.5)
    queries = aligned(_TASK_ROWS, X_STRIDE)
    scores = aligned(TILE_ROWS, X_STRIDE)
    sums = aligned(_TASK_ROWS, width)
    states = np.empty((_TASK_ROWS, 2), np.float32)  # the largest score so far, and the sum of weights relative to it

    while True:
        ticket = take_ticket(address(tickets, 0))
        if ticket >= len(tasks) * kv_heads:
            return
        task, head = ticket // kv_heads, ticket % kv_heads
        table = address(tables, tasks[task, 0] * tables.shape[1])
        first, count = tasks[task, 1], tasks[task, 2] - tasks[task, 1]
        for i in range(count):
            query = address(qkv, (first + i) // group * qkv.shape[1] + (head * group + (first + i) % group) * size)
            for d in range(size):
                queries[i, d] = query[d] * scale
            for d in range(width):
                sums[i, d] = 0
            states[i, 0], states[i, 1] = _MASKED / 2, 0

        oldest = max(0, positions[first // group] + 1 - window)
        for span in range(oldest // _SPAN * _SPAN, positions[(first + count - 1) // group] + 1, _SPAN):
            for row in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - row)
                length = max(0, min(_SPAN, positions[(first + row + rows - 1) // group] + 1 - span))
                for j in range(0, length, PANEL):
                    panel = address(keys, _slot(table, span + j, head, kv_heads) * size)
                    if j + PANEL < length:
                        ahead = address(keys, _slot(table, span + j + PANEL, head, kv_heads) * size)
                    else:
                        ahead = address(values, _slot(table, span, head, kv_heads) * width)
                    x = address(queries, row * X_STRIDE)
                    tile(address(scores, j), X_STRIDE, x, panel, size, rows, False, ahead, _PANEL_BYTES)
                for i in range(row, row + rows):
                    stop = positions[(first + i) // group] + 1 - span
                    weights, total = address(scores, (i - row) * X_STRIDE), address(sums, i * width)
                    _soften(weights, stop - window, stop, length, total, width, address(states, 2 * i))
                for j in range(0, length, BLOCK_TOKENS):
                    depth = min(BLOCK_TOKENS, length - j)
                    here = _slot(table, span + j, head, kv_heads) * width
                    after = _slot(table, span + j + depth, head, kv_heads) * width if j + depth < length else here
                    for d in range(0, width, PANEL):
                        panel, ahead = (
                            address(values, here + d * BLOCK_TOKENS),
                            address(values, after + d * BLOCK_TOKENS),
                        )
                        total = address(sums, row * width + d)
                        tile(total, width, address(scores, j), panel, depth, rows, True, ahead, _PANEL_BYTES)

        for i in range(count):
            result = address(out, (first + i) // group * out.shape[1] + (head * group + (first + i) % group) * size)
            inverse = np.float32(1) / states[i, 1]
            for d in range(size):
                result[d] = sums[i, d] * inverse


@njit(cache=True, parallel=True)
def attend(
    qkv: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    tables: Ints,
    tasks: Ints,
    window: int,
    out: Floats,
    tickets: Ints,
    threads: int,
) -> None:
    tickets[0] = 0
    for _ in prange(threads):
        _attend_tasks(qkv, keys, values, positions, tables, tasks, window, out, tickets)
