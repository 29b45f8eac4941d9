"""Paged, causal, grouped-query attention with an online softmax, in base 2.

A program takes one tile (some adjacent tokens of one sequence, one to a row) and one KV head. The query heads that
share that head lie along the same axis as the rows, so each key is read once for all of them.

A long context may be split over several programs, and `merge` joins their parts. `attention_plan` decides that on the
host, and describes the lists of tiles and of merges that these kernels read.
"""

import triton
import triton.language as tl

from slackwater.kernels.gpu.fp8 import read_cache


@triton.jit
def own_keys(tile, start, stop, KEYS: tl.constexpr):
    """This split's part of the keys from `start` to `stop`. It may be empty."""
    span = tl.cdiv(tl.cdiv(stop - start, tl.load(tile + 5)), KEYS) * KEYS
    start += tl.load(tile + 4) * span
    return start, tl.minimum(stop, start + span)


@triton.jit
def store_result(
    out, parts, log_weights, tile, total, weight, top, row, head,
    QUERY: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """To `out`, [tokens, heads, size]. One of several splits goes to `parts`, [parts, heads, size], for `merge`."""
    columns, used, splits = tl.arange(0, PADDED)[None, :], row < tl.load(tile + 1), tl.load(tile + 5)
    divisor, inside = tl.where(weight == 0, 1.0, weight), used[:, None] & (columns < SIZE)
    result = total * (1 / divisor)[:, None]
    if splits == 1:
        token = (tl.load(tile) + row).to(tl.int64)
        tl.store(out + ((token * QUERY + head) * SIZE)[:, None] + columns, result, inside)
    else:
        at = (tl.load(tile + 6) + row * splits + tl.load(tile + 4)).to(tl.int64) * QUERY + head
        tl.store(parts + (at * SIZE)[:, None] + columns, result, inside)
        tl.store(log_weights + at, tl.where(weight == 0, -float("inf"), top + tl.log2(divisor)), used)


@triton.jit
def _absorb(
    total, weight, top, q, position, keys, values, table, start, stop, window, scale,
    KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """Fold the keys from `start` to `stop` into the running softmax. Unless `MASKED`, every row sees all of them."""
    columns = tl.arange(0, PADDED)[None, :]
    for first in range(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        block = tl.load(table + index // BLOCK, index < stop, 0) if MASKED else tl.load(table + index // BLOCK)
        at = ((block.to(tl.int64) * BLOCK + index % BLOCK) * (KV * SIZE))[:, None] + columns
        if MASKED or SIZE < PADDED:  # What lies past the end may be NaN, which a weight of zero would not cancel.
            inside = (index[:, None] < stop) & (columns < SIZE)
            k, v = tl.load(keys + at, inside, 0), tl.load(values + at, inside, 0)
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
        scores = tl.dot(q, tl.trans(read_cache(k, q.dtype))) * scale  # [lanes, keys]
        if MASKED:
            distance = position[:, None] - index[None, :]
            scores = tl.where((distance >= 0) & (distance < window) & (index[None, :] < stop), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, shares = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = tl.dot(shares.to(q.dtype), read_cache(v, q.dtype), total * shrink[:, None])
        weight, top = weight * shrink + tl.sum(shares, 1), new_top
    return total, weight, top


@triton.jit(do_not_specialize=["window"])
def attend(
    tiles, out, parts, log_weights, tables, qkv, keys, values, window, scale,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (KV heads, entries of `tiles`)."""
    kv, tile = tl.program_id(0), tiles + 8 * tl.program_id(1)
    first_row, rows = tl.load(tile), tl.load(tile + 1)
    table, first_position = tables + tl.load(tile + 2), tl.load(tile + 3)
    if rows == 0:
        return
    start, stop = own_keys(tile, tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS, first_position + rows, KEYS)
    lanes, columns = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    row, head = lanes // (QUERY // KV), kv * (QUERY // KV) + lanes % (QUERY // KV)
    inside = (row < rows)[:, None] & (columns < SIZE)

    q = tl.load(qkv + (((first_row + row).to(tl.int64) * (QUERY + 2 * KV) + head) * SIZE)[:, None] + columns, inside, 0)
    total, weight = tl.zeros((LANES, PADDED), tl.float32), tl.zeros((LANES,), tl.float32)
    top = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a row that sees no key here gives zeros, not NaN
    keys, values, position = keys + kv * SIZE, values + kv * SIZE, first_position + row
    # A loop waits for two loads in turn before it starts. With few lanes, that costs more than masking every key does.
    if LANES >= 64:
        seen_by_all = tl.minimum(stop, first_position + 1) // KEYS * KEYS
        seen_by_all = tl.where(first_position + rows <= window, tl.maximum(seen_by_all, start), start)
        total, weight, top = _absorb(
            total, weight, top, q, position, keys, values, table, start, seen_by_all, window, scale,
            KV, SIZE, PADDED, BLOCK, KEYS, False,
        )  # fmt: skip
        start = seen_by_all
    total, weight, top = _absorb(
        total, weight, top, q, position, keys, values, table, start, stop, window, scale,
        KV, SIZE, PADDED, BLOCK, KEYS, True,
    )  # fmt: skip
    store_result(out, parts, log_weights, tile, total, weight, top, row, head, QUERY, SIZE, PADDED)


@triton.jit
def merge(
    merges, out, parts, log_weights,
    QUERY: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """The grid is (any number, heads). The programs take the entries of `merges` in turn."""
    AT_ONCE: tl.constexpr = min(4096 // PADDED, 32)  # splits: as many as fit in registers
    head, every, columns = tl.program_id(1), tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    for index in range(tl.program_id(0), tl.load(merges), tl.num_programs(0)):
        entry = merges + 4 * (index + 1)
        token, splits = tl.load(entry).to(tl.int64), tl.load(entry + 2)
        at = tl.load(entry + 1).to(tl.int64) * QUERY + head
        logs = tl.load(log_weights + at + every * QUERY, every < splits, -float("inf"))
        top, total = tl.max(logs), tl.zeros((AT_ONCE, PADDED), tl.float32)
        for first in range(0, splits, AT_ONCE):
            split = first + tl.arange(0, AT_ONCE)[:, None]
            part = at + split * QUERY
            weight = tl.exp2(tl.load(log_weights + part, split < splits, -float("inf")) - top)
            total += weight * tl.load(parts + part * SIZE + columns, (split < splits) & (columns < SIZE), 0)
        result = tl.sum(total, 0) / tl.sum(tl.exp2(logs - top))
        tl.store(out + (token * QUERY + head) * SIZE + columns, result, columns < SIZE)
