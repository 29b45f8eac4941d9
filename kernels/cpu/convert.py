"""Loads and stores that convert between a vector of float32 and narrower types.

Each takes a pointer and an offset in the pointer's own elements, whatever type it reads or writes there.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from slackwater.kernels.cpu.simd import FLOATS, INTS, LANES, emit_call, emit_load, emit_splat, emit_store, vector

_BYTES, _SHORTS, _HALVES = (ir.VectorType(each, LANES) for each in (ir.IntType(8), ir.IntType(16), ir.HalfType()))

FP8_FACTOR = 256.0
"""What `load_fp8`'s values must be multiplied by. The caller folds it into its scale."""


def _load(stored: Any, widen: Callable[[Any, Any], Any]) -> Any:
    @intrinsic
    def load(_: Any, pointer: Any, offset: Any) -> Any:
        def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
            return widen(builder, emit_load(builder, args[0], args[1], stored))

        return vector(pointer, types.int64), emit

    return load


def _widen_fp8(builder: Any, stored: Any) -> Any:
    """An E4M3's bits, moved into a float16, are its value over 256. That holds for subnormals too."""
    bits = builder.and_(builder.shl(builder.sext(stored, _SHORTS), _SHORTS(7)), _SHORTS(~0x4000))
    return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)


load_float16 = _load(_HALVES, lambda builder, stored: builder.fpext(stored, FLOATS))
load_bfloat16 = _load(
    _SHORTS, lambda builder, stored: builder.bitcast(builder.shl(builder.zext(stored, INTS), INTS(16)), FLOATS)
)
load_int8 = _load(_BYTES, lambda builder, stored: builder.sitofp(stored, FLOATS))
load_fp8 = _load(_BYTES, _widen_fp8)


@intrinsic
def load_field(_: Any, pointer: Any, offset: Any, shift: Any, mask: Any) -> Any:
    """`(word >> shift) & mask` of each 32-bit word."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        shifts, masks = (emit_splat(builder, each) for each in args[2:])
        return builder.sitofp(
            builder.and_(builder.lshr(emit_load(builder, args[0], args[1], INTS), shifts), masks), FLOATS
        )

    return vector(pointer, types.int64, types.int32, types.int32), emit


def _emit_rounded(builder: Any, x: Any) -> Any:
    """Words whose high halves are the nearest bfloat16, with ties to even."""
    bits = builder.bitcast(x, INTS)
    return builder.add(builder.add(bits, INTS(0x7FFF)), builder.and_(builder.lshr(bits, INTS(16)), INTS(1)))


@intrinsic
def store_bfloat16(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        emit_store(
            builder, args[0], args[1], builder.trunc(builder.lshr(_emit_rounded(builder, args[2]), INTS(16)), _SHORTS)
        )

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def store_bfloat16_pairs(_: Any, pointer: Any, offset: Any, low: Any, high: Any) -> Any:
    """Each word gets a lane of `low` and the same lane of `high`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        lows, highs = (_emit_rounded(builder, each) for each in args[2:])
        emit_store(
            builder, args[0], args[1], builder.or_(builder.lshr(lows, INTS(16)), builder.and_(highs, INTS(-1 << 16)))
        )

    return types.void(pointer, types.int64, vector, vector), emit


@intrinsic
def store_int8(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """Stores the nearest integers, and returns them as floats."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        rounded = emit_call(builder, "rint", args[2])
        emit_store(builder, args[0], args[1], builder.trunc(builder.fptosi(rounded, INTS), _BYTES))
        return rounded

    return vector(pointer, types.int64, vector), emit


@intrinsic
def store_int32(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """One scalar."""
    return types.void(pointer, types.int64, types.int32), lambda _, builder, __, args: emit_store(builder, *args)
