"""One SIMD register of float32 as a Numba type, so that kernels say what is vectorized instead of hoping.

LLVM lowers these to AVX-512, AVX2 or NEON, whichever the host has. Numba's disk cache notices only a change to a
kernel's own file: after editing a file that others import, delete `__pycache__` beside them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 32 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 16
HAS_BF16 = LANES == 16 and "+avx512bf16" in _FEATURES
HAS_VNNI = LANES == 16 and "+avx512vnni" in _FEATURES
HAS_AMX = HAS_BF16 and HAS_VNNI and "+amx-bf16" in _FEATURES and "+amx-int8" in _FEATURES

F32, I32 = ir.FloatType(), ir.IntType(32)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class Vector(types.Type):
    pass


vector = Vector("float32_vector")
register_model(Vector)(lambda manager, type_: models.PrimitiveModel(manager, type_, FLOATS))


def emit_call(builder: Any, name: str, *operands: Any, result: Any = FLOATS, flags: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, operands, fastmath=flags)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, INTS(None))


def emit_load(builder: Any, pointer: Any, offset: Any, type_: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), type_.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(function, vector, vector)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def address(_: Any, array: Any, offset: Any) -> Any:
    """A pointer to element `offset` of a contiguous array. Unlike a slice, it costs no reference count."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


@intrinsic
def address_at(_: Any, pointer: Any, offset: Any) -> Any:
    """The pointer, moved on by `offset` elements."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def as_bytes(_: Any, pointer: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.IntType(8).as_pointer())

    return types.CPointer(types.uint8)(pointer), emit


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return vector(types.float32), lambda _, builder, __, args: emit_splat(builder, *args)


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    return vector(pointer, types.int64), lambda _, builder, __, args: emit_load(builder, *args)


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    return types.void(pointer, types.int64, vector), lambda _, builder, __, args: emit_store(builder, *args)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return vector(vector, vector), lambda _, builder, __, args: _emit_maximum(builder, *args)


@intrinsic
def lane_max(_: Any, x: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return emit_call(builder, "vector.reduce.fmax", *args, result=F32, flags=("nnan",))

    return types.float32(vector), emit


@intrinsic
def lane_sum(_: Any, x: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return emit_call(builder, "vector.reduce.fadd", F32(0), *args, result=F32, flags=("reassoc",))

    return types.float32(vector), emit


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """e**x to about 2e-7. It is 0 below -60, which keeps slow denormals out of later sums, and flat above 80."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        def fma(a: Any, b: Any, c: Any) -> Any:
            return emit_call(builder, "fmuladd", a, b, c)

        # e**x = 2**n * e**r with |r| <= ln(2) / 2. ln(2) comes in two parts, the first exact in few bits.
        x = builder.select(builder.fcmp_ordered(">", args[0], FLOATS(80.0)), FLOATS(80.0), args[0])
        n = emit_call(builder, "rint", builder.fmul(x, FLOATS(1 / math.log(2))))
        r = fma(n, FLOATS(0.693359375 - math.log(2)), fma(n, FLOATS(-0.693359375), x))
        series = FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = fma(series, r, FLOATS(1 / math.factorial(power)))
        two_to_n = builder.bitcast(builder.shl(builder.add(builder.fptosi(n, INTS), INTS(127)), INTS(23)), FLOATS)
        return builder.select(builder.fcmp_ordered("<", x, FLOATS(-60.0)), FLOATS(0.0), builder.fmul(series, two_to_n))

    return vector(vector), emit


@intrinsic
def take_tickets(_: Any, counter: Any, count: Any) -> Any:
    """Atomically add to an int64 and return what it held: how threads share out uneven tasks."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", *args, "monotonic")

    return types.int64(counter, types.int64), emit
