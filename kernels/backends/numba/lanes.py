"""A Numba type for several floats side by side, so that generated loops are SIMD by construction.

LLVM's own vectoriser gives up at a call or a possible alias, prefers narrow registers on some
chips, and leaves a long polynomial waiting on itself. It splits these to fit any CPU.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FLAGS = ("contract", "nsz")  # no "reassoc": the printer's order is what keeps products in range
_INT32 = ir.IntType(32)
REGISTERS_IN_A_BLOCK = 4  # enough independent chains to keep the multipliers busy


def in_a_register(dtype: str) -> int:
    """How many floats this CPU's widest register holds."""
    features = binding.get_host_cpu_features()
    size = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    return size // np.dtype(dtype).itemsize


class Lanes(types.Type):
    def __init__(self, scalar: Any, count: int) -> None:
        self.scalar = scalar
        self.count = count
        super().__init__(f"{count} x {scalar}")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        scalar = manager.lookup(lanes.scalar).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(scalar, lanes.count))


def _operator(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    def typer(a: Any, b: Any) -> Any:
        if isinstance(a, Lanes) and a == b:
            return Lanes(types.boolean, a.count) if compares else a
        return None

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Lanes, Lanes)(lambda _, builder, __, values: emit(builder, *values))


_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS))
_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FLAGS))
_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FLAGS))
_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b, flags=_FLAGS))
_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), compares=True)
_operator(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), compares=True)
_operator(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)


def _instruction(name: str) -> Any:
    """LLVM's function of that name. Where the CPU lacks it, libm is called for each lane."""

    def function(context: Any, lanes: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            kind = ir.FunctionType(values[0].type, [values[0].type])
            symbol = f"llvm.{name}.v{lanes.count}f{lanes.scalar.bitwidth}"
            return builder.call(
                cgutils.get_or_insert_function(builder.module, kind, symbol), values
            )

        return lanes(lanes), emit

    return intrinsic(function)


sqrt, fabs, rint, sin, cos = map(_instruction, ("sqrt", "fabs", "rint", "sin", "cos"))


@intrinsic
def where(context: Any, condition: Any, value: Any, otherwise: Any) -> Any:
    return value(condition, value, otherwise), lambda _, builder, __, given: builder.select(*given)


@intrinsic
def in_any(context: Any, condition: Any) -> Any:
    """Whether it holds in some lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(condition.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(condition), emit


@intrinsic
def power_of_two(context: Any, lanes: Any) -> Any:
    """Of whole numbers within the range of normal exponents."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = ir.VectorType(ir.IntType(lanes.scalar.bitwidth), lanes.count)
        fraction, bias = {32: (23, 127), 64: (52, 1023)}[lanes.scalar.bitwidth]
        # The sum's last bits are the biased exponent.
        magic = values[0].type([2.0**fraction + bias] * lanes.count)
        exponent = builder.bitcast(builder.fadd(values[0], magic), bits)
        return builder.bitcast(builder.shl(exponent, bits([fraction] * lanes.count)), magic.type)

    return lanes(lanes), emit


@intrinsic
def squared(context: Any, lanes: Any, times: Any) -> Any:
    """So many times in a row. Every lane of `times` holds the same whole number."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = builder.fptosi(builder.extract_element(values[1], _INT32(0)), _INT32)
        power = cgutils.alloca_once_value(builder, values[0])
        with cgutils.for_range(builder, count):
            before = builder.load(power)
            builder.store(builder.fmul(before, before), power)
        return builder.load(power)

    return lanes(lanes, times), emit


@intrinsic
def masked(context: Any, lanes: Any, bits: Any) -> Any:
    """Lane n where bit n is set, and 0 elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = ir.VectorType(ir.IntType(1), lanes.count)
        keep = builder.bitcast(builder.trunc(values[1], ir.IntType(lanes.count)), flags)
        return builder.select(keep, values[0], values[0].type(None))

    return lanes(lanes, types.int64), emit


@intrinsic(prefer_literal=True)
def later(context: Any, first: Any, second: Any, by: Any) -> Any:
    """The lanes from number `by` on, where `second` follows `first`. `by` is a literal."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        order = ir.VectorType(_INT32, first.count)(
            [by.literal_value + n for n in range(first.count)]
        )
        return builder.shuffle_vector(values[0], values[1], order)

    return first(first, second, by), emit


def _address(context: Any, builder: Any, array: Any, values: Any, lanes: Lanes) -> Any:
    start = values[0]
    if isinstance(array, types.Array):
        start = context.make_array(array)(context, builder, start).data
    kind = context.get_value_type(lanes).as_pointer()
    return builder.bitcast(builder.gep(start, [values[1]]), kind)


@intrinsic
def store(context: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values, lanes), align=4)

    return types.void(array, types.int64, lanes), emit


def of(dtype: str, count: int) -> tuple[Any, Any]:
    """`real(number)`, which fills every lane, and `load(array, index)`, which checks no bounds."""
    lanes = Lanes(getattr(types, dtype), count)

    def real(context: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            empty = context.get_value_type(lanes)(None)
            first = builder.insert_element(empty, values[0], _INT32(0))
            return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, count)(None))

        return lanes(lanes.scalar), emit

    def load(context: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_address(context, builder, array, values, lanes), align=4)

        return lanes(array, types.int64), emit

    return intrinsic(real), intrinsic(load)
