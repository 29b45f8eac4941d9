"""The one matrix-multiply microkernel under linear layers and attention alike.

It multiplies up to TILE_ROWS rows by a *panel*: PANEL columns, stored so that each step along the depth is one
contiguous read. Every output is summed in the same order whatever shares its tile, so on a CPU a sequence's logits
do not depend, even by rounding, on what it is batched with.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from slackwater.kernels.cpu.simd import (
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
"""Between the rows of `x`. As a constant it costs no address arithmetic, and the 16 spreads rows over cache sets."""

_L1_LEAD_ROWS = 12
_I64, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()


def _emit_panel_row(builder: Any, panel: Any, dtype: Any, k: Any) -> list[Any]:
    """Row k of a panel as two float32 vectors. The element type says how the panel is packed."""
    if dtype == types.uint32:  # bfloat16: column j in the low half of word j, column j + LANES in the high half
        words = emit_load(builder, panel, builder.mul(k, _I64(LANES)), INTS)
        halves = builder.shl(words, INTS(16)), builder.and_(words, INTS(-1 << 16))
        return [builder.bitcast(half, FLOATS) for half in halves]
    offsets = [builder.add(builder.mul(k, _I64(PANEL)), _I64(lane)) for lane in (0, LANES)]
    if dtype == types.uint16:  # float16
        stored = ir.VectorType(ir.HalfType(), LANES)
        return [builder.fpext(emit_load(builder, panel, offset, stored), FLOATS) for offset in offsets]
    return [emit_load(builder, panel, offset) for offset in offsets]


def _emit_prefetch(builder: Any, pointer: Any, offset: Any, size: int, level: int) -> None:
    """Ask for `size` bytes, from `offset` bytes past the pointer, in that level of the cache."""
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    start = builder.gep(builder.bitcast(pointer, _BYTES), [offset])
    for line in range(0, size, CACHE_LINE):
        builder.call(prefetch, [builder.gep(start, [_I64(line)]), I32(0), I32(4 - level), I32(1)])  # to read, as data


def _emit_tile(builder: Any, rows: int, dtype: Any, args: Any) -> None:
    out, out_stride, x, panel, depth, _, accumulate, ahead, ahead_step = args
    cells = [builder.add(builder.mul(out_stride, _I64(r)), _I64(lane)) for r in range(rows) for lane in (0, LANES)]
    sums = [cgutils.alloca_once(builder, FLOATS) for _ in cells]
    for total in sums:
        builder.store(FLOATS(0.0), total)
    with builder.if_then(accumulate):
        for total, cell in zip(sums, cells, strict=True):
            builder.store(emit_load(builder, out, cell), total)
    with cgutils.for_range(builder, depth) as loop:
        row_bytes = PANEL * (4 if dtype == types.float32 else 2)
        soon = builder.mul(builder.add(loop.index, _I64(_L1_LEAD_ROWS)), _I64(row_bytes))
        _emit_prefetch(builder, panel, soon, row_bytes, level=1)
        _emit_prefetch(builder, ahead, builder.mul(loop.index, ahead_step), row_bytes, level=2)
        columns = _emit_panel_row(builder, panel, dtype, loop.index)
        x_column = builder.gep(x, [loop.index])
        for r in range(rows):
            factor = emit_splat(builder, builder.load(builder.gep(x_column, [_I64(r * X_STRIDE)])))
            for total, column in zip(sums[2 * r : 2 * r + 2], columns, strict=True):
                builder.store(emit_call(builder, "fmuladd", factor, column, builder.load(total)), total)
    for total, cell in zip(sums, cells, strict=True):
        emit_store(builder, out, cell, builder.load(total))


@intrinsic
def _tile(_: Any, operands: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, packed: Any) -> Any:
        args = cgutils.unpack_tuple(builder, packed[0])
        done = builder.append_basic_block()
        by_rows = builder.switch(args[5], done)
        for rows in range(1, TILE_ROWS + 1):
            block = builder.append_basic_block()
            by_rows.add_case(_I64(rows), block)
            builder.position_at_end(block)
            _emit_tile(builder, rows, operands[3].dtype, args)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(operands), emit


@njit(
    [
        f"void(CPointer(f4), i8, CPointer(f4), CPointer({packed}), i8, i8, b1, CPointer({packed}), i8)"
        for packed in ("u4", "u2", "f4")
    ],
    cache=True,
    no_cpython_wrapper=True,
)
def tile(
    out: Any,
    out_stride: int,
    x: Any,
    panel: Any,
    depth: int,
    rows: int,
    accumulate: bool,
    ahead: Any,
    ahead_step: int,
) -> None:
    """out[rows, PANEL] (+)= x[rows, depth] @ panel[depth, PANEL].

    Each step along the depth also prefetches `ahead_step` further bytes from `ahead`, so that the next panel comes
    from memory while this one is multiplied.
    """
    _tile((out, out_stride, x, panel, depth, rows, accumulate, ahead, ahead_step))


@njit(cache=True)
def aligned(rows: int, width: int) -> Floats:
    """An empty array that starts on a cache line, so that no vector straddles two and no two threads share one."""
    buffer = np.empty(rows * width + 2 * CACHE_LINE // 4, np.float32)
    start = -np.int64(buffer.ctypes.data) % (2 * CACHE_LINE) // 4
    return buffer[start : start + rows * width].reshape(rows, width)
