"""The kernels between a layer's matrix products. Each computes in float32 and rounds where the reference does."""

import triton
import triton.language as tl

from slackwater.kernels.gpu.fp8 import write_cache


@triton.jit
def _normalized(x, weight, width, eps, AXIS: tl.constexpr):
    scale = tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) / width + eps)
    return (x * scale).to(weight.dtype).to(tl.float32) * weight.to(tl.float32)


@triton.jit
def add_rms_norm(x, residual, weight, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr, ADD: tl.constexpr):
    """A program for each row."""
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(residual + at, inside, 0)
    if ADD:
        total = (total.to(tl.float32) + tl.load(x + at, inside, 0).to(tl.float32)).to(total.dtype)
        tl.store(residual + at, total, inside)
    tl.store(out + at, _normalized(total.to(tl.float32), tl.load(weight + columns, inside, 0), WIDTH, eps, 0), inside)


@triton.jit
def swiglu(gate_up, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """A program for each row and stretch of columns. A row of `gate_up` is its gates, then its ups."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * (2 * WIDTH) + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def head_norm(
    qkv, q_weight, k_weight, eps,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """A program for each row and `HEADS` of its heads."""
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    inside = (head < QUERY + KV) & (columns < SIZE)
    at = qkv + (tl.program_id(0).to(tl.int64) * (QUERY + 2 * KV) + head) * SIZE + columns
    weight = tl.where(
        head < QUERY, tl.load(q_weight + columns, columns < SIZE, 0), tl.load(k_weight + columns, columns < SIZE, 0)
    )
    tl.store(at, _normalized(tl.load(at, inside, 0).to(tl.float32), weight, SIZE, eps, 1), inside)


@triton.jit
def rope_store(
    qkv, keys, values, cache_slots, cosines, sines,
    QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
    ROTARY: tl.constexpr,
):  # fmt: skip
    """A program for each row and `HEADS` of its heads. A row whose slot is negative is padding, and stores nothing."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(cache_slots + row).to(tl.int64)
    if slot < 0:
        return
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, PADDED // 2)[None, :]
    inside = (head < QUERY + 2 * KV) & (pair < SIZE // 2)
    # The values past `ROTARY` are paired up too, and turned by an angle of zero.
    turns = pair < ROTARY // 2
    first, apart = tl.where(turns, pair, pair + ROTARY // 2), tl.where(turns, ROTARY // 2, (SIZE - ROTARY) // 2)
    if ROTARY == SIZE:  # The same, in a form whose loads Triton can see to be contiguous.
        first, apart = pair, SIZE // 2
    at = qkv + (row * (QUERY + 2 * KV) + head) * SIZE + first
    low, high = tl.load(at, inside, 0).to(tl.float32), tl.load(at + apart, inside, 0).to(tl.float32)
    cos = tl.load(cosines + row * (ROTARY // 2) + pair, turns, 1)
    sin = tl.load(sines + row * (ROTARY // 2) + pair, turns, 0)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    is_query, is_value = inside & (head < QUERY), inside & (head >= QUERY + KV)
    is_key = inside & (head >= QUERY) & (head < QUERY + KV)
    key = keys + (slot * KV + head - QUERY) * SIZE + first
    value = values + (slot * KV + head - QUERY - KV) * SIZE + first
    tl.store(at, turned_low, is_query)
    tl.store(at + apart, turned_high, is_query)
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    write_cache(key, turned_low, is_key, DTYPE)
    write_cache(key + apart, turned_high, is_key, DTYPE)
    write_cache(value, low, is_value, DTYPE)
    write_cache(value + apart, high, is_value, DTYPE)
