"""A step as a CUDA device function of one slot's values."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import sympy as sp

from widelimit.kernels.backends.polynomials import ROOT_OF_GAP, without_arcs
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import (
    SATURATION,
    Formula,
    constants,
    saturate,
    scalars,
    split_sum,
)
from widelimit.kernels.support.formulas.printing import Dialect, is_long

CUDA = Dialect(
    number="real({})",
    element="{}[{}]".format,
    declaration="const real ",
    calls={
        **{name: name + "({})" for name in ("sqrt", "exp", "sin", "cos", "erf", "acos", "asin")},
        "root_of_gap": "root_of_gap({})",
        "Abs": "fabs({})",
        "nonnegative": "({0} < real(0) ? real(0) : {0})",
        "clip": "held({}, 1)",
        "saturate": "held({}, edge)",
        "squared": "squared({}, {})",
        "bilinear": "({} > 0 ? ({}) * bilinear({}, left, right, coefficients) : real(0))",
        "KroneckerDelta": "real({} == {})",
        "Piecewise": "({1} ? {0} : {2})",
    },
)


def with_loops(name: str) -> str:
    """What the steps use, and then the loops of the header with that name."""
    headers = (Path(__file__).with_name(each) for each in ("steps.cuh", name))
    return "\n".join(header.read_text(encoding="utf-8") for header in headers)


def summand(formula: Formula, value: str, first_term: int, first_constant: int) -> str:
    """What `value`, under the filter position `beta`, adds to the step's first argument."""

    def element(array: str, index: str) -> str:
        if array == "window":
            return value
        if array == "coefficients":
            return f"pass.constants[{first_constant + len(scalars(formula))} + beta]"
        return f"at(pass.{array}[pair], slot.{array})[{first_term} + {index}]"

    total, _ = split_sum(formula)
    return value if total is None else replace(CUDA, element=element).code(total.function)


def _with_quick_root(formula: Formula) -> Formula:
    quick = sp.Function("root_of_gap")(ROOT_OF_GAP.base)
    lines = ((name, quick if value == ROOT_OF_GAP else value) for name, value in formula.lines)
    return replace(formula, lines=tuple(lines))


@functools.cache
def function(formula: Formula, dtype: np.dtype) -> str:
    """The caller sums over a window, since that is shared by a group of pairs."""
    eps = float(np.finfo(dtype).eps)
    names = scalars(formula)
    total, rest = split_sum(_with_quick_root(without_arcs(formula, eps)))
    over_window = total is not None and total.has(rules.window)
    used = constants(rest if over_window else formula)
    lines = [f"const real {name} = constants[{n}]" for n, name in enumerate(names) if name in used]
    if "coefficients" in used:
        lines.append(f"const real* coefficients = constants + {len(names)}")
    if rest.expressions.has(saturate):
        lines.append(f"const real edge = real({1 - SATURATION * eps!r})")
    if total is not None and not over_window:
        ((index, _, last),) = total.limits
        loop = f"for (int {index} = 0; {index} < int({last + 1}); {index}++)"
        lines += ["real total = 0", f"{loop} total += {CUDA.code(total.function)}"]
    body = "".join(f"    {line};\n" for line in [*lines, *CUDA.body(rest, "return")])
    qualifiers = "__device__ __noinline__" if is_long(rest) else "INLINE"
    first = "total" if over_window else "k12"
    parameters = f"real {first}, real other, Terms left, Terms right, const real* constants"
    return f"{qualifiers} real step({parameters}) {{\n{body}}}\n"
