"""Paged, causal, grouped-query attention with an online softmax, in base 2.

A program takes one tile (some adjacent tokens of one sequence, one to a row) and one KV head. The query heads that
share that head lie along the same axis as the rows, so each key is read once for all of them.

A tall tile reads its whole context. Short
tiles are too few to fill the device that way, so several programs split the context, and `merge` joins their parts.
"""

import triton
import triton.language as tl

_LEAST_SPAN = tl.constexpr(256)  # keys in one split: fewer would cost more to merge than they save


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
        scores = tl.dot(q, tl.trans(k)) * scale  # [lanes, keys]
        if MASKED:
            distance = position[:, None] - index[None, :]
            scores = tl.where((distance >= 0) & (distance < window) & (index[None, :] < stop), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, shares = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = tl.dot(shares.to(v.dtype), v, total * shrink[:, None])
        weight, top = weight * shrink + tl.sum(shares, 1), new_top
    return total, weight, top


@triton.jit(do_not_specialize=["window"])
def attend(
    qkv, keys, values, out, log_weights, tiles, positions, tables, window, scale,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """The grid is (KV heads, tiles, splits).

    With `SPLIT`, `out` is [parts, heads, splits, size] and `log_weights` [parts, heads, splits]. Otherwise `out` is
    [rows, heads, size].
    """
    kv, tile = tl.program_id(0), tiles + 4 * tl.program_id(1)
    first_row, rows, table = tl.load(tile), tl.load(tile + 1), tables + tl.load(tile + 2)
    if rows == 0:
        return
    lanes, columns = tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    row, head = lanes // (QUERY // KV), kv * (QUERY // KV) + lanes % (QUERY // KV)
    inside = (row < rows)[:, None] & (columns < SIZE)

    first_position = tl.load(positions + first_row)
    start, stop = tl.maximum(first_position + 1 - window, 0) // KEYS * KEYS, first_position + rows
    if SPLIT:
        split, splits = tl.program_id(2), tl.num_programs(2)
        span = tl.cdiv(tl.maximum(tl.cdiv(stop - start, splits), _LEAST_SPAN), KEYS) * KEYS
        start += split * span
        stop = tl.minimum(stop, start + span)
        at = ((tl.load(tile + 3) + row).to(tl.int64) * QUERY + head) * splits + split
        if start >= stop:
            tl.store(log_weights + at, -float("inf"), row < rows)
            return
    else:
        at = (first_row + row).to(tl.int64) * QUERY + head
    seen_by_all = tl.minimum(stop, first_position + 1) // KEYS * KEYS
    seen_by_all = tl.where(first_position + rows <= window, tl.maximum(seen_by_all, start), start)

    q = tl.load(qkv + (((first_row + row).to(tl.int64) * (QUERY + 2 * KV) + head) * SIZE)[:, None] + columns, inside, 0)
    total, weight = tl.zeros((LANES, PADDED), tl.float32), tl.zeros((LANES,), tl.float32)
    top = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a row that sees no key here gives zeros, not NaN
    keys, values, position = keys + kv * SIZE, values + kv * SIZE, first_position + row
    total, weight, top = _absorb(
        total, weight, top, q, position, keys, values, table, start, seen_by_all, window, scale,
        KV, SIZE, PADDED, BLOCK, KEYS, False,
    )  # fmt: skip
    total, weight, top = _absorb(
        total, weight, top, q, position, keys, values, table, seen_by_all, stop, window, scale,
        KV, SIZE, PADDED, BLOCK, KEYS, True,
    )  # fmt: skip
    divisor = tl.where(weight == 0, 1.0, weight)
    tl.store(out + (at * SIZE)[:, None] + columns, total / divisor[:, None], inside)
    if SPLIT:
        tl.store(log_weights + at, tl.where(weight == 0, -float("inf"), top + tl.log2(divisor)), row < rows)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts, log_weights, out, part_rows, splits,
    QUERY: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, MOST_SPLITS: tl.constexpr,
):  # fmt: skip
    """The grid is (parts, heads). A part whose row is negative is padding."""
    part, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(part_rows + part).to(tl.int64)
    if row < 0:
        return
    split, columns = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED)
    at = (part * QUERY + head) * splits + split
    log_weight = tl.load(log_weights + at, split < splits, -float("inf"))
    written = (log_weight != -float("inf"))[:, None] & (columns < SIZE)[None, :]
    weight = tl.exp2(log_weight - tl.max(log_weight, 0))
    total = tl.sum(tl.load(parts + (at * SIZE)[:, None] + columns[None, :], written, 0) * weight[:, None], 0)
    tl.store(out + (row * QUERY + head) * SIZE + columns, total / tl.sum(weight, 0), columns < SIZE)
