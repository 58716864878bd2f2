"""A rule as the source of one SIMD loop over the slots of a plane."""

import functools

import numpy as np
import sympy as sp

from widelimit.kernels import rules
from widelimit.kernels.backends.lowering import Formula, constants, lower, saturate
from widelimit.kernels.backends.polynomials import without_libm
from widelimit.kernels.backends.printing import Dialect

LARGEST_UNROLLED_FILTER = 27

# No "reassoc": the printer's order of multiplication is what keeps products in range.
_TEMPLATE = """\
from math import sqrt

from numba import cfunc, types
from numpy import {dtype} as real

array = types.CPointer(types.{dtype})
signature = types.void(types.int64, array, array, types.CPointer(types.int64), array, array, array)


@cfunc(signature, cache=True, error_model="numpy", fastmath={{"contract", "nsz"}})
def step(count, k, padded, shifts, left, right, constants):
    {body}
"""


def _element(array: str, index: str) -> str:
    if array == "window":
        return f"padded[shift_{index} + slot]"
    return f"filter_var_{index}" if array == "filter_var" else f"{array}[{index} * count + slot]"


_SCALARS = Dialect(
    number="real({})",
    element=_element,
    calls={
        "sqrt": "sqrt({})",
        "Abs": "abs({})",
        "clip": "(real(1) if {0} > real(1) else real(-1) if {0} < real(-1) else {0})",
        "saturate": "(real(1) if {0} > edge else real(-1) if {0} < -edge else {0})",
        "KroneckerDelta": "(real(1) if {} == {} else real(0))",
        "Piecewise": "({} if {} else {})",
    },
)


@functools.cache
def source(rule: sp.Expr, dtype: np.dtype, *, unrolled: int | None, windowed: bool) -> str:
    """The module that defines `step`. `unrolled` is the filter's size, if it is written out."""
    eps = float(np.finfo(dtype).eps)
    formula = without_libm(lower(rule), eps)
    scalars = [name for name in constants(formula) if name != "filter_var"]
    # Values are read before a loop, since inside it they might alias `k`.
    lines = [f"{name} = constants[{n}]" for n, name in enumerate(scalars)]
    if any(value.has(saturate) for _, value in formula.lines):
        lines.append(f"edge = real({1 - 4 * eps!r})")

    def read_position(index: object) -> list[str]:
        return [
            f"shift_{index} = shifts[{index}]",
            f"filter_var_{index} = constants[{len(scalars)} + {index}]",
        ]

    result = formula.result
    k12 = "padded[slot]" if windowed else "k[slot]"
    for total in result.atoms(sp.Sum):
        ((index, _, last),) = total.limits
        if unrolled:
            lines += [line for position in range(unrolled) for line in read_position(position)]
            result = result.xreplace({total: total.subs(rules.filter_size, unrolled).doit()})
        else:  # a pass for each term, summed in `k`
            add = _over_slots([f"k[slot] += {_SCALARS.code(total.function)}"])
            lines += _over_slots(["k[slot] = 0"])
            lines += _loop(index, f"int({last + 1})", read_position(index) * windowed + add)
            result, k12 = result.xreplace({total: sp.Symbol("k12")}), "k[slot]"
    body = _SCALARS.body(Formula(formula.lines, result), "k[slot] =")
    lines += _over_slots([f"k12 = {k12}"] * (not unrolled) + body)
    return _TEMPLATE.format(dtype=dtype.name, body="\n    ".join(lines))


def _over_slots(lines: list[str]) -> list[str]:
    return _loop("slot", "count", lines)


def _loop(index: object, count: str, lines: list[str]) -> list[str]:
    return [f"for {index} in range({count}):", *(f"    {line}" for line in lines)]
