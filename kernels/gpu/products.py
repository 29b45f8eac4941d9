"""One matrix product for quantized layers and for experts, computed from the weights as they are stored.

The weight is `tl.dot`'s left operand, so a tile can have as few as 16 tokens, and a weight that was widened in
registers goes straight to the tensor cores. FP8 weights and FP8 activations are multiplied as they are.

A GPU converts between number types at a quarter of the rate of its integer operations, or less, which is slower than
its memory delivers packed weights. So weights are widened by moving their bits into a float's. That is exact, and also
works where the hardware has no FP8.
"""

import triton
import triton.language as tl

from slackwater.kernels.gpu.fp8 import from_fp8


@triton.jit
def _widen(stored, zero, PLANE: tl.constexpr, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """`stored - zero` in `DTYPE`. `PLANE` chooses one of the four int4 values in each word."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    BITS: tl.constexpr = tl.int32 if DTYPE.primitive_bitwidth == 32 else tl.int16
    # The float 2 ** MANTISSA. Its lowest bit is worth 1, so setting its low bits to an integer adds that integer.
    MAGIC: tl.constexpr = (DTYPE.exponent_bias + MANTISSA) << MANTISSA
    bits = stored.to(BITS)
    if FORMAT == "int4":
        weight = ((bits >> 4 * PLANE) & 15 | MAGIC).to(DTYPE, bitcast=True)
        weight -= (zero + (2**MANTISSA + 8)).to(DTYPE)
    else:
        if FORMAT == "int8":  # bfloat16 has room for only seven bits, so the sign bit is subtracted on its own.
            weight = (bits & 127 | MAGIC).to(DTYPE, bitcast=True) - (bits & 128 | MAGIC).to(DTYPE, bitcast=True)
        else:
            weight = from_fp8(stored, DTYPE)
        weight -= zero.to(DTYPE)
    return weight


@triton.jit
def _by_plane(table, start, SPAN: tl.constexpr, GROUPS: tl.constexpr, DEPTH: tl.constexpr, WORDS: tl.constexpr):
    """From rows of scales or zero points, those of each plane of the inputs from `start`: a tuple of float32 tiles."""
    if SPAN % DEPTH == 0:
        same = tl.load(table + start // SPAN).to(tl.float32)
        planes = same, same, same, same
    elif SPAN == WORDS and GROUPS % 4 == 0:  # Four are wide enough for Triton to load them ahead, with the weights.
        four = tl.load(table + start // DEPTH * 4 + tl.arange(0, 4)[None, :]).to(tl.float32)
        even, odd = tl.split(tl.reshape(four, (four.shape[0], 1, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        planes = first, second, third, fourth
    else:
        planes = ()
        for plane in tl.static_range(4):
            at = start + plane * WORDS + (0 if SPAN % WORDS == 0 else tl.arange(0, WORDS)[None, :])
            planes += (tl.load(table + tl.minimum(at // SPAN, GROUPS - 1)).to(tl.float32),)
    return planes


@triton.jit(do_not_specialize=["rows", "tiles"])
def multiply(
    x, x_scales, values, scales, zeros, bias, out, tile_experts, tile_pairs, pair_weights, rows, tiles,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A program multiplies a tile of `HEIGHT` rows of `x` by `WIDTH` rows of the weight, `DEPTH` inputs at a time.

    The grid is (tiles in a band, parts of the weight, bands): a band's tiles run together and share the weight in L2.
    With experts, `out` has a row for each pair of a token and an expert, and `PAIRS_PER_ROW` pairs read each row of
    `x`. A `GATED` weight has `OUTPUTS` gates and then as many ups. `GROUP` is 0 if each output has one scale.
    With `x_scales`, one for each row, `x` is FP8.
    """
    DTYPE: tl.constexpr = x.dtype.element_ty
    SIDES: tl.constexpr = 2 if GATED else 1
    PLANES: tl.constexpr = 4 if FORMAT == "int4" else 1
    WORDS: tl.constexpr = DEPTH // PLANES
    STRIDE: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * WORDS if FORMAT == "int4" else INPUTS
    SPAN: tl.constexpr = GROUP if GROUP else (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    GROUPS: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    # Scaling the sums is cheaper and more exact than scaling the weights, but needs one scale for the whole depth.
    SCALE_SUMS: tl.constexpr = GROUP != 0 and GROUP % DEPTH == 0

    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    if tile >= tiles:
        return
    row, lane = tile * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    output = tl.minimum(tl.program_id(1) * (WIDTH // SIDES) + lane // SIDES, OUTPUTS - 1)
    weight_row = (output + lane % SIDES * OUTPUTS).to(tl.int64)[:, None]  # Each gate lies beside its up.
    if tile_experts is None:
        present = row < rows
    else:
        expert = tl.load(tile_experts + tile)
        if expert < 0:
            return
        weight_row += expert * (SIDES * OUTPUTS)
        row = tl.load(tile_pairs + row)
        present = row >= 0

    word = tl.arange(0, WORDS)
    x += (row // PAIRS_PER_ROW).to(tl.int64)[None, :] * INPUTS + word[:, None]
    values += weight_row * STRIDE + word[None, :]
    total = tl.zeros((WIDTH, HEIGHT), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        if STRIDE % WORDS == 0:
            stored = tl.load(values + start // PLANES)
        else:
            stored = tl.load(values + start, start + word[None, :] < INPUTS, 0.0)
        sums = tl.zeros((WIDTH, HEIGHT), tl.float32) if SCALE_SUMS else total
        if GROUP != 0:
            scale = _by_plane(scales + weight_row * GROUPS, start, SPAN, GROUPS, DEPTH, WORDS)
        if zeros is not None:
            zero = _by_plane(zeros + weight_row * GROUPS, start, SPAN, GROUPS, DEPTH, WORDS)
        for plane in tl.static_range(PLANES):
            first, inside = start + plane * WORDS, present[None, :]
            if INPUTS % DEPTH != 0:
                inside &= first + word[:, None] < INPUTS
            weight = stored
            if FORMAT is not None and x_scales is None:
                offset = tl.zeros((1, 1), tl.float32) if zeros is None else zero[plane]
                weight = _widen(stored, offset, plane, FORMAT, DTYPE)
            if GROUP != 0 and not SCALE_SUMS:
                weight *= scale[plane].to(DTYPE)
            sums = tl.dot(weight, tl.load(x + first, inside, 0.0), sums)
        total = total + sums * scale[0] if SCALE_SUMS else sums

    if FORMAT is not None and GROUP == 0:
        total *= tl.load(scales + weight_row).to(tl.float32)
    if x_scales is not None:
        total *= tl.load(x_scales + row // PAIRS_PER_ROW, present, 0)[None, :]
    if bias is not None:
        total += tl.load(bias + weight_row).to(tl.float32)
    result = tl.trans(total)
    if GATED:
        gate, up = tl.split(tl.reshape(result, (HEIGHT, WIDTH // 2, 2)))
        result = gate * tl.sigmoid(gate) * up
    if pair_weights is not None:
        result *= tl.load(pair_weights + row, present, 0)[:, None]
    column = tl.program_id(1) * (WIDTH // SIDES) + tl.arange(0, WIDTH // SIDES)[None, :]
    tl.store(out + row.to(tl.int64)[:, None] * OUTPUTS + column, result, present[:, None] & (column < OUTPUTS))
