"""The matrix-multiply microkernels under linear layers and attention alike.

Each multiplies up to TILE_ROWS rows by a *panel*: PANEL columns, stored so that each step along the depth is one
contiguous read. Every output is summed in the same order whatever shares its tile, so a sequence's logits do not
depend, even by rounding, on what it is batched with.

A microkernel is compiled when it is first needed, and is called by its address. So no caller compiles it again.
"""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from slackwater.kernels.cpu.simd import (
    F32,
    FLOATS,
    I32,
    INTS,
    LANES,
    REGISTERS,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)
from slackwater.kernels.interface import Floats

CACHE_LINE = 64
PANEL = 2 * LANES
TILE_ROWS = 14 if REGISTERS == 32 else 6  # two accumulators a row, and a few registers left for the operands
MAX_DEPTH = 1024
X_STRIDE = MAX_DEPTH + 16
"""Words between the rows of `x`. As a constant it costs no address arithmetic; the 16 spreads rows over cache sets."""

INT8_GROUP = 64
"""How many adjacent int8 activations share a scale. An outlier costs only its own group precision."""
INT8_SCALES, INT8_SUMS = MAX_DEPTH // 4, MAX_DEPTH // 2
"""The words in a row of int8 activations at which its groups' scales start, and their sums times -128."""

_L1_LEAD_BYTES = 768
_I64, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()
_FLOAT_POINTER, _BYTE_POINTER = types.CPointer(types.float32), types.CPointer(types.uint8)
OPERANDS = _FLOAT_POINTER, types.int64, _FLOAT_POINTER, _BYTE_POINTER, *[types.int64] * 3, _BYTE_POINTER, types.int64


class Microkernel(IntEnum):
    """What one step along the depth reads from the panel, and from each row of `x`."""

    FLOAT32 = 0  # a float32 for each column; a float32
    FLOAT16 = 1  # a float16 for each column; a float32
    BFLOAT16 = 2  # two bfloat16 for each column; two float32
    BFLOAT16_DOT = 3  # two bfloat16 for each column; two bfloat16. Needs AVX-512 BF16.
    INT8_DOT = 4  # four bytes for each column, each its weight plus 128; four int8. Needs AVX-512 VNNI.


VALUES_PER_STEP = (1, 1, 2, 2, 4)  # by `Microkernel`


def _emit_prefetch(builder: Any, pointer: Any, offset: Any, size: int, level: int) -> None:
    """Ask for `size` bytes, from `offset` bytes past the pointer, in that level of the cache."""
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    start = builder.gep(pointer, [offset])
    for line in range(0, size, CACHE_LINE):
        builder.call(function, [builder.gep(start, [_I64(line)]), I32(0), I32(4 - level), I32(1)])  # to read, as data


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any) -> Any:
    """Ask for one cache line in L2."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        _emit_prefetch(builder, args[0], args[1], CACHE_LINE, level=2)

    return types.void(pointer, types.int64), emit


def _emit_dot(builder: Any, name: str, total: Any, column: Any, factor: Any) -> Any:
    signature = ir.FunctionType(total.type, [total.type, INTS, INTS])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [total, column, factor])


def _emit_word(builder: Any, x: Any, row: int, index: Any, type_: Any) -> Any:
    """One word of a row of `x`, in every lane."""
    return emit_splat(builder, emit_load(builder, builder.gep(x, [index]), _I64(row * X_STRIDE), type_))


def _emit_step(builder: Any, kind: Microkernel, sums: list[Any], args: Any, step: Any) -> None:
    """Add one step along the depth to the sums, which are two for each row."""
    _, _, x, panel, _, _, _, ahead, ahead_step = args
    step_bytes = PANEL * (2 if kind is Microkernel.FLOAT16 else 4)
    here = builder.gep(panel, [builder.mul(step, _I64(step_bytes))])
    _emit_prefetch(builder, here, _I64(_L1_LEAD_BYTES), step_bytes, level=1)
    _emit_prefetch(builder, ahead, builder.mul(step, ahead_step), step_bytes, level=2)

    def load(type_: Any, source: Any = here) -> list[Any]:
        return [emit_load(builder, source, _I64(offset), type_) for offset in (0, step_bytes // 2)]

    def add(columns: list[Any], index: Any, dot: str | None = None) -> None:
        for row in range(len(sums) // 2):
            factor = _emit_word(builder, x, row, index, I32 if dot else F32)
            for total, column in zip(sums[2 * row : 2 * row + 2], columns, strict=True):
                if dot:
                    builder.store(_emit_dot(builder, dot, builder.load(total), column, factor), total)
                else:
                    builder.store(emit_call(builder, "fmuladd", factor, column, builder.load(total)), total)

    match kind:
        case Microkernel.FLOAT32:
            add(load(FLOATS), step)
        case Microkernel.FLOAT16:
            add([builder.fpext(each, FLOATS) for each in load(ir.VectorType(ir.HalfType(), LANES))], step)
        case Microkernel.BFLOAT16:
            even = builder.add(step, step)
            add([builder.bitcast(builder.shl(each, INTS(16)), FLOATS) for each in load(INTS)], even)
            # AVX2 has too few registers to keep the words, so they are read again, by a pointer that LLVM cannot match.
            again = builder.asm(ir.FunctionType(_BYTES, [_BYTES]), "", "=r,0", [here], side_effect=True)
            odd = [builder.bitcast(builder.and_(each, INTS(-1 << 16)), FLOATS) for each in load(INTS, again)]
            add(odd, builder.add(even, _I64(1)))
        case Microkernel.BFLOAT16_DOT:
            add(load(INTS), step, "llvm.x86.avx512bf16.dpbf16ps.512")
        case Microkernel.INT8_DOT:
            add(load(INTS), step, "llvm.x86.avx512.vpdpbusd.512")


def _emit_tile(builder: Any, kind: Microkernel, rows: int, args: Any) -> None:
    out, out_stride, x, _, steps, _, accumulate, _, _ = args
    cells = [builder.add(builder.mul(out_stride, _I64(r)), _I64(lane)) for r in range(rows) for lane in (0, LANES)]
    if kind is not Microkernel.INT8_DOT:
        sums = [cgutils.alloca_once(builder, FLOATS) for _ in cells]
        for total in sums:
            builder.store(FLOATS(0.0), total)
        with builder.if_then(builder.trunc(accumulate, ir.IntType(1))):
            for total, cell in zip(sums, cells, strict=True):
                builder.store(emit_load(builder, out, cell), total)
        with cgutils.for_range(builder, steps) as loop:
            _emit_step(builder, kind, sums, args, loop.index)
        for total, cell in zip(sums, cells, strict=True):
            emit_store(builder, out, cell, builder.load(total))
        return

    # The registers hold one group's integer sums, so the scaled sums are kept in `out`.
    sums, group_steps = [cgutils.alloca_once(builder, INTS) for _ in cells], _I64(INT8_GROUP // 4)
    with builder.if_then(builder.not_(builder.trunc(accumulate, ir.IntType(1)))):
        for cell in cells:
            emit_store(builder, out, cell, FLOATS(0.0))
    with cgutils.for_range(builder, builder.udiv(steps, group_steps)) as group:
        for index, total in enumerate(sums):  # This takes away the 128 that was added to each weight.
            builder.store(_emit_word(builder, x, index // 2, builder.add(group.index, _I64(INT8_SUMS)), I32), total)
        first = builder.mul(group.index, group_steps)
        with cgutils.for_range(builder, group_steps) as loop:
            _emit_step(builder, kind, sums, args, builder.add(first, loop.index))
        for index, (total, cell) in enumerate(zip(sums, cells, strict=True)):
            scale = _emit_word(builder, x, index // 2, builder.add(group.index, _I64(INT8_SCALES)), F32)
            value = builder.sitofp(builder.load(total), FLOATS)
            emit_store(builder, out, cell, emit_call(builder, "fmuladd", value, scale, emit_load(builder, out, cell)))


@intrinsic(prefer_literal=True)
def _microkernel(_: Any, kind: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, packed: Any) -> Any:
        args = cgutils.unpack_tuple(builder, packed[1])
        done = builder.append_basic_block()
        by_rows = builder.switch(args[5], done)
        for rows in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            by_rows.add_case(_I64(rows), block)
            builder.position_at_end(block)
            _emit_tile(builder, Microkernel(kind.literal_value), rows, args)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(kind, operands), emit


@cache
def _compiled(kind: Microkernel) -> Any:
    code = int(kind)

    def microkernel(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any) -> None:
        _microkernel(code, (a, b, c, d, e, f, g, h, i))

    microkernel.__qualname__ = kind.name.lower()  # Numba names the symbol and the file in its cache after this.
    return cfunc(types.void(*OPERANDS), cache=True)(microkernel)


def address_of(kind: Microkernel) -> int:
    """For `tile`."""
    return int(_compiled(kind).address)


@intrinsic
def tile(
    _: Any,
    kernel: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    panel: Any,
    steps: Any,
    rows: Any,
    accumulate: Any,
    ahead: Any,
    ahead_step: Any,
) -> Any:
    """out[rows, PANEL] (+)= x[rows, depth] @ panel[depth, PANEL], by the microkernel at the address `kernel`.

    Each of the `steps` along the depth also prefetches `ahead_step` further bytes from `ahead`, so that the next panel
    comes from memory while this one is multiplied.
    """

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        wanted = [context.get_value_type(each) for each in OPERANDS]
        function = builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), wanted).as_pointer())
        builder.call(function, [builder.bitcast(*each) for each in zip(args[1:], wanted, strict=True)])
        return context.get_dummy_value()

    integer = types.int64
    return types.void(integer, out, integer, x, panel, integer, integer, integer, ahead, integer), emit


@njit(cache=True)
def aligned(rows: int, width: int) -> Floats:
    """An empty array that starts on a cache line, so that no vector straddles two and no two threads share one."""
    buffer = np.empty(rows * width + 2 * CACHE_LINE // 4, np.float32)
    start = -np.int64(buffer.ctypes.data) % (2 * CACHE_LINE) // 4
    return buffer[start : start + rows * width].reshape(rows, width)
