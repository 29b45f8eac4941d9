"""Paged latent attention in its absorbed form, with an online softmax in base 2.

The cache is [slots, rank + rotary]. Every head reads the same latents, as keys and again as values, so a program takes
`LANES` of a tile's pairs of token and head, and loads each latent once for both products.
"""

import triton
import triton.language as tl

from slackwater.kernels.gpu.attention import own_keys, store_result
from slackwater.kernels.gpu.fp8 import read_cache, write_cache


@triton.jit
def _rotated(x, cos, sin, inside, ROTARY: tl.constexpr, PADDED: tl.constexpr, INTERLEAVED: tl.constexpr):
    """[rows, PADDED] in float32. `x`, `cos` and `sin` are [rows, 1] pointers to each row's first value."""
    columns = tl.arange(0, PADDED)[None, :]
    if INTERLEAVED:
        pair, is_low, partner = columns // 2, columns % 2 == 0, columns ^ 1
    else:
        pair, is_low, partner = columns % (ROTARY // 2), columns < ROTARY // 2, (columns + ROTARY // 2) % ROTARY
    inside &= columns < ROTARY
    own, other = tl.load(x + columns, inside, 0).to(tl.float32), tl.load(x + partner, inside, 0).to(tl.float32)
    return own * tl.load(cos + pair, inside, 0) + tl.where(is_low, -other, other) * tl.load(sin + pair, inside, 0)


@triton.jit
def store_latent(
    kv, weight, cache, cache_slots, cosines, sines, eps,
    RANK: tl.constexpr, PADDED_RANK: tl.constexpr, ROTARY: tl.constexpr, PADDED_ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """A program for each row. A row whose slot is negative is padding, and stores nothing."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + row).to(tl.int64)
    if slot < 0:
        return
    source, target = kv + row * (RANK + ROTARY), cache + slot * (RANK + ROTARY)
    columns = tl.arange(0, PADDED_RANK)
    x, gain = tl.load(source + columns, columns < RANK, 0).to(tl.float32), tl.load(weight + columns, columns < RANK, 0)
    normalized = (x * tl.rsqrt(tl.sum(x * x) / RANK + eps)).to(gain.dtype)
    write_cache(target + columns, normalized.to(tl.float32) * gain.to(tl.float32), columns < RANK, gain.dtype)

    turns, rotary = row * (ROTARY // 2), tl.arange(0, PADDED_ROTARY)[None, :]
    key = _rotated(source + RANK, cosines + turns, sines + turns, rotary < ROTARY, ROTARY, PADDED_ROTARY, INTERLEAVED)
    write_cache(target + RANK + rotary, key, rotary < ROTARY, gain.dtype)


@triton.jit(do_not_specialize=["tokens"])
def attend_latent(
    tiles, out, parts, log_weights, tables, absorbed, q, cache, cosines, sines, tokens, scale,
    QUERY: tl.constexpr, NOPE: tl.constexpr,
    RANK: tl.constexpr, PADDED_RANK: tl.constexpr, ROTARY: tl.constexpr, PADDED_ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (programs in a tile, entries of `tiles`). `absorbed` is [heads, tokens, rank]."""
    first_lane, tile = tl.program_id(0) * LANES, tiles + 8 * tl.program_id(1)
    first_row, rows, table = tl.load(tile), tl.load(tile + 1), tables + tl.load(tile + 2)
    if first_lane >= rows * QUERY:
        return
    lanes = first_lane + tl.arange(0, LANES)
    row, head = lanes // QUERY, (lanes % QUERY).to(tl.int64)
    token, used = (first_row + row).to(tl.int64), row < rows

    first_position = tl.load(tile + 3)
    start, stop = own_keys(tile, 0, first_position + rows, KEYS)

    columns, rotary = tl.arange(0, PADDED_RANK)[None, :], tl.arange(0, PADDED_ROTARY)[None, :]
    inside, turns = used[:, None] & (columns < RANK), (token * (ROTARY // 2))[:, None]
    q_latent = tl.load(absorbed + ((head * tokens + token) * RANK)[:, None] + columns, inside, 0)
    q += ((token * QUERY + head) * (NOPE + ROTARY) + NOPE)[:, None]
    q_rotary = _rotated(q, cosines + turns, sines + turns, used[:, None], ROTARY, PADDED_ROTARY, INTERLEAVED)
    q_rotary = q_rotary.to(q_latent.dtype)

    total, weight = tl.zeros((LANES, PADDED_RANK), tl.float32), tl.zeros((LANES,), tl.float32)
    top = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a row that sees no key here gives zeros, not NaN
    last_seen = tl.minimum(first_position + row, stop - 1)
    for first in range(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        block = tl.load(table + index // BLOCK, index < stop, 0)
        keys = cache + ((block.to(tl.int64) * BLOCK + index % BLOCK) * (RANK + ROTARY))[:, None]
        stored = (index < stop)[:, None]  # What lies past the end may be NaN, which a weight of zero would not cancel.
        latents = read_cache(tl.load(keys + columns, stored & (columns < RANK), 0), q_latent.dtype)
        rotary_keys = read_cache(tl.load(keys + RANK + rotary, stored & (rotary < ROTARY), 0), q_latent.dtype)
        scores = tl.dot(q_rotary, tl.trans(rotary_keys))
        scores = tl.dot(q_latent, tl.trans(latents), scores) * scale  # [lanes, keys]
        scores = tl.where(index[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, shares = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        total = tl.dot(shares.to(latents.dtype), latents, total * shrink[:, None])
        weight, top = weight * shrink + tl.sum(shares, 1), new_top
    store_result(out, parts, log_weights, tile, total, weight, top, row, head, QUERY, RANK, PADDED_RANK)
