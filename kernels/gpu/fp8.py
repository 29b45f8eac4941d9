"""FP8 (E4M3) in Triton: conversions for weights and the KV cache, and the kernels around a product of FP8 activations.

The conversions work on the bits, held in an int8, because before sm_89 Triton refuses even a pointer to FP8.
"""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(448.0)


@triton.jit
def from_fp8(stored, DTYPE: tl.constexpr):
    """Exact. E4M3's fields move to the wider type's, and a multiplication corrects the exponent's bias."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BITS: tl.constexpr = tl.int32 if DTYPE.primitive_bitwidth == 32 else tl.int16
    FIELDS: tl.constexpr = -(1 << DTYPE.primitive_bitwidth - 1) | 127 << MANTISSA - 3
    moved = (stored.to(BITS) << MANTISSA - 3 & FIELDS).to(DTYPE, bitcast=True)
    return moved * tl.full((1, 1), 2.0 ** (DTYPE.exponent_bias - 7), tl.float32).to(DTYPE)


@triton.jit
def to_fp8(x):
    """From float32, to the nearest value with ties to even. Anything larger than 448 becomes 448."""
    size = tl.where(tl.abs(x) < _LARGEST, tl.abs(x), _LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)  # drops 20 bits, and lowers the bias by 120
    # The lowest bit of a float32 near 2 ** 14 is worth 2 ** -9, as that of a subnormal E4M3 is.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = x.to(tl.int32, bitcast=True) >> 24 & -128
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.int8)


@triton.jit
def read_cache(stored, DTYPE: tl.constexpr):
    """A tile that was loaded from a KV cache of either format, in the activations' type."""
    if stored.dtype == tl.int8:
        return from_fp8(stored, DTYPE)
    else:
        return stored


@triton.jit
def write_cache(at, x, mask, DTYPE: tl.constexpr):
    """`x` is float32. It is rounded to the activations' type before FP8, as it is in the reference."""
    if at.dtype.element_ty == tl.int8:
        tl.store(at, to_fp8(x.to(DTYPE).to(tl.float32)), mask)
    else:
        tl.store(at, x, mask)


@triton.jit
def quantize_rows(x, out, scales, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """A program for each row. Each has a scale of its own, so no token depends on the others in its step."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / _LARGEST
    tl.store(scales + row, scale)
    tl.store(out + row * WIDTH + columns, to_fp8(values * (1 / scale)), columns < WIDTH)


@triton.jit
def apply_scales(
    sums, x_scales, weight_scales, bias, out, OUTPUTS: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr
):
    """A program for each row and stretch of columns. A `GATED` row of `sums` is its gates, then its ups."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, x_scale = columns < OUTPUTS, tl.load(x_scales + row)
    sums += row * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    weight_scales += columns
    result = tl.load(sums, inside, 0).to(tl.float32) * x_scale * tl.load(weight_scales, inside, 0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + columns, inside, 0).to(tl.float32)
    if GATED:
        up = tl.load(sums + OUTPUTS, inside, 0).to(tl.float32) * x_scale
        result *= tl.sigmoid(result) * up * tl.load(weight_scales + OUTPUTS, inside, 0).to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, result, inside)
