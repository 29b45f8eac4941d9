"""`tile`'s two dot-product microkernels on Intel's AMX, with the same operands and up to ROWS rows.

AMX has eight registers of 16 rows by 64 bytes. Here 0 to 3 hold the sums, 4 and 5 the upper and lower rows of `x`,
and 6 and 7 the two halves of a panel, which is already laid out as AMX reads it. A row's sums do not depend on the
other rows.
"""

import ctypes
import sys
from functools import cache
from typing import Any

from llvmlite import ir
from numba import cfunc, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from slackwater.kernels.cpu.simd import (
    FLOATS,
    HAS_AMX,
    INTS,
    LANES,
    address_at,
    emit_load,
    emit_splat,
    load,
    splat,
    store,
    vector,
)
from slackwater.kernels.cpu.tile import (
    CACHE_LINE,
    INT8_SCALES,
    INT8_SUMS,
    OPERANDS,
    PANEL,
    X_STRIDE,
    Microkernel,
    prefetch,
)

_HEIGHT = 16  # of a register, and so also the steps along the depth that one instruction takes
ROWS = 2 * _HEIGHT
_PANEL_STRIDE = 4 * PANEL
_I8, _I64 = ir.IntType(8), ir.IntType(64)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@cache
def usable() -> bool:
    """Linux lets a process use AMX only once it has asked, which this does."""
    if not HAS_AMX or sys.platform != "linux":
        return False
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0)


def _emit(builder: Any, name: str, *operands: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), operands)


def _move(name: str) -> Any:
    @intrinsic(prefer_literal=True)
    def move(_: Any, register: Any, pointer: Any, stride: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            _emit(builder, name, _I8(register.literal_value), builder.bitcast(args[1], _I8.as_pointer()), args[2])

        return types.void(register, pointer, types.int64), emit

    return move


def _dot(name: str) -> Any:
    @intrinsic(prefer_literal=True)
    def dot(_: Any, sums: Any, x: Any, panel: Any) -> Any:
        registers = [_I8(each.literal_value) for each in (sums, x, panel)]
        return types.void(sums, x, panel), lambda _, builder, __, ___: _emit(builder, name, *registers)

    return dot


_load, _store = _move("tileloadd64"), _move("tilestored64")  # The stride is in bytes.
_dot_bfloat16, _dot_int8 = _dot("tdpbf16ps"), _dot("tdpbsud")


@intrinsic
def _configure(_: Any, upper: Any, lower: Any) -> Any:
    """Set how many rows of `x` the registers take, and clear them."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        palette, widths = [1] + [0] * 15, [CACHE_LINE, 0] * 8 + [0] * 16
        config = ir.VectorType(_I8, 64)(palette + widths + [_HEIGHT] * 8 + [0] * 8)
        for register, half in enumerate((0, 0, 1, 1, 0, 1)):
            config = builder.insert_element(config, builder.trunc(args[half], _I8), _I64(48 + register))
        _emit(builder, "ldtilecfg", builder.bitcast(cgutils.alloca_once_value(builder, config), _I8.as_pointer()))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _clear_sums(_: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, ___: Any) -> None:
        for register in range(4):
            _emit(builder, "tilezero", _I8(register))

    return types.void(), emit


@intrinsic
def _stack_words(_: Any) -> Any:
    """Room for [ROWS, PANEL] sums, until the caller returns."""

    def emit(_: Any, builder: Any, __: Any, ___: Any) -> Any:
        words = cgutils.alloca_once(builder, ir.ArrayType(FLOATS, ROWS * PANEL // LANES))
        return builder.bitcast(words, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(), emit


@intrinsic
def _integer_sums(_: Any, sums: Any, offset: Any, x: Any, index: Any) -> Any:
    """LANES int32 sums from `offset` on, each plus the int32 at `index` of `x`, as floats."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        addend = emit_splat(builder, emit_load(builder, args[2], args[3], INTS.element))
        return builder.sitofp(builder.add(emit_load(builder, args[0], args[1], INTS), addend), FLOATS)

    return vector(sums, types.int64, x, types.int64), emit


@njit(inline="always")
def _load_operands(x: Any, panel: Any, step: int, rows: int, ahead: Any, ahead_step: int) -> None:
    _load(6, address_at(panel, step * _PANEL_STRIDE), _PANEL_STRIDE)
    _load(4, address_at(x, step), 4 * X_STRIDE)
    _load(7, address_at(panel, step * _PANEL_STRIDE + CACHE_LINE), _PANEL_STRIDE)
    if rows > _HEIGHT:
        _load(5, address_at(x, _HEIGHT * X_STRIDE + step), 4 * X_STRIDE)
    for line in range(step * ahead_step, (step + _HEIGHT) * ahead_step, CACHE_LINE):
        prefetch(ahead, line)


@njit(inline="always")
def _store_sums(out: Any, stride: int, rows: int) -> None:
    _store(0, out, 4 * stride)
    _store(1, address_at(out, LANES), 4 * stride)
    if rows > _HEIGHT:
        _store(2, address_at(out, _HEIGHT * stride), 4 * stride)
        _store(3, address_at(out, _HEIGHT * stride + LANES), 4 * stride)


def _bfloat16(
    out: Any, stride: int, x: Any, panel: Any, steps: int, rows: int, accumulate: int, ahead: Any, ahead_step: int
) -> None:
    _configure(min(rows, _HEIGHT), max(rows - _HEIGHT, 1))
    if accumulate:
        _load(0, out, 4 * stride)
        _load(1, address_at(out, LANES), 4 * stride)
        if rows > _HEIGHT:
            _load(2, address_at(out, _HEIGHT * stride), 4 * stride)
            _load(3, address_at(out, _HEIGHT * stride + LANES), 4 * stride)
    for step in range(0, steps, _HEIGHT):
        _load_operands(x, panel, step, rows, ahead, ahead_step)
        _dot_bfloat16(0, 4, 6)
        _dot_bfloat16(1, 4, 7)
        if rows > _HEIGHT:
            _dot_bfloat16(2, 5, 6)
            _dot_bfloat16(3, 5, 7)
    _store_sums(out, stride, rows)


def _int8(
    out: Any, stride: int, x: Any, panel: Any, steps: int, rows: int, accumulate: int, ahead: Any, ahead_step: int
) -> None:
    """One instruction covers one group of activations, whose integer sums are then scaled and added to `out`."""
    _configure(min(rows, _HEIGHT), max(rows - _HEIGHT, 1))
    sums = _stack_words()
    for group in range(steps // _HEIGHT):
        _clear_sums()
        _load_operands(x, panel, group * _HEIGHT, rows, ahead, ahead_step)
        _dot_int8(0, 4, 6)
        _dot_int8(1, 4, 7)
        if rows > _HEIGHT:
            _dot_int8(2, 5, 6)
            _dot_int8(3, 5, 7)
        _store_sums(sums, PANEL, rows)
        for row in range(rows):
            scale = splat(x[row * X_STRIDE + INT8_SCALES + group])
            for lane in range(0, PANEL, LANES):
                value = _integer_sums(sums, row * PANEL + lane, x, row * X_STRIDE + INT8_SUMS + group) * scale
                before = load(out, row * stride + lane) if accumulate or group else splat(0)
                store(out, row * stride + lane, before + value)


@cache
def _compiled(kind: Microkernel) -> Any:
    microkernel = {Microkernel.BFLOAT16_DOT: _bfloat16, Microkernel.INT8_DOT: _int8}[kind]
    return cfunc(types.void(*OPERANDS), cache=True)(microkernel)


def address_of(kind: Microkernel) -> int:
    """For `tile`. Call it only where AMX is `usable`."""
    return int(_compiled(kind).address)
