"""A rule as the source of one SIMD loop over the slots of a plane."""

import functools

import numpy as np
import sympy as sp

from widelimit.kernels import rules
from widelimit.kernels.activations import k12
from widelimit.kernels.backends.lowering import SATURATION, Formula, constants, saturate
from widelimit.kernels.backends.polynomials import without_libm
from widelimit.kernels.backends.printing import Dialect

# No "reassoc": the printer's order of multiplication is what keeps products in range.
_TEMPLATE = """\
from math import acos, asin, cos, erf, exp, sin, sqrt

from numba import cfunc, types
from numpy import {dtype} as real

array = types.CPointer(types.{dtype})
signature = types.void(types.int64, array, array, array, types.CPointer(types.int64), *[array] * 3)


@cfunc(signature, cache=True, error_model="numpy", fastmath={{"contract", "nsz"}})
def step(count, k, padded, second, shifts, left, right, constants):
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
        **{name: name + "({})" for name in ("sqrt", "exp", "sin", "cos", "erf", "acos", "asin")},
        "nonnegative": "max({}, real(0))",
        "Abs": "abs({})",
        "clip": "(real(1) if {0} > real(1) else real(-1) if {0} < real(-1) else {0})",
        "saturate": "(real(1) if {0} > edge else real(-1) if {0} < -edge else {0})",
        "KroneckerDelta": "(real(1) if {} == {} else real(0))",
        "Piecewise": "({} if {} else {})",
    },
)


@functools.cache
def source(formula: Formula, dtype: np.dtype, *, unrolled: int | None, in_place: bool) -> str:
    """The module that defines `step`. `unrolled` is the filter's size, if it is written out.

    A step that works in place reads `k` itself: given two names for it, LLVM would not vectorise.
    """
    eps = float(np.finfo(dtype).eps)
    formula = without_libm(formula, eps)
    scalars = [name for name in constants(formula) if name != "filter_var"]
    # Values are read before a loop, since inside it they might alias `k`.
    lines = [f"{name} = constants[{n}]" for n, name in enumerate(scalars)]
    if formula.expressions.has(saturate):
        lines.append(f"edge = real({1 - SATURATION * eps!r})")

    def read_positions(expr: sp.Basic) -> list[str]:
        reads = {
            rules.window: "shift_{0} = shifts[{0}]",
            rules.filter_var: f"filter_var_{{0}} = constants[{len(scalars)} + {{0}}]",
        }
        used = sorted(expr.atoms(sp.Indexed), key=sp.default_sort_key)
        return [reads[item.base].format(*item.indices) for item in used if item.base in reads]

    result = formula.result
    for total in result.atoms(sp.Sum):
        ((index, _, last),) = total.limits
        if unrolled:
            result = result.xreplace({total: total.subs(rules.filter_size, unrolled).doit()})
        else:  # a pass for each term, summed in `k`
            add = _over_slots([f"k[slot] += {_SCALARS.code(total.function)}"])
            lines += _over_slots(["k[slot] = 0"])
            lines += _loop(index, f"int({last + 1})", read_positions(total) + add)
            result, in_place = result.xreplace({total: k12}), True
    formula = Formula(formula.lines, result)
    loads = {k12: "k" if in_place else "padded", rules.other: "second"}
    body = [
        f"{name} = {array}[slot]" for name, array in loads.items() if formula.expressions.has(name)
    ]
    lines += read_positions(formula.expressions)
    lines += _over_slots(body + _SCALARS.body(formula, "k[slot] ="))
    return _TEMPLATE.format(dtype=dtype.name, body="\n    ".join(lines))


def _over_slots(lines: list[str]) -> list[str]:
    return _loop("slot", "count", lines)


def _loop(index: object, count: str, lines: list[str]) -> list[str]:
    return [f"for {index} in range({count}):", *(f"    {line}" for line in lines)]
