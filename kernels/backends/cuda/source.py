"""A step as a CUDA device function of one slot's values."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.backends.polynomials import ROOT_OF_GAP, with_one_arc, without_arcs
from widelimit.kernels.recursion.equations import Equation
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
from widelimit.kernels.support.formulas.steps import Step

_FEW_CHANNELS = 4
# The second is a sine, which is as far from the ends of the range of floats as the first.
_ROOTS_OF_GAPS = ROOT_OF_GAP, sp.sqrt(2 * ROOT_OF_GAP.base - ROOT_OF_GAP.base**2)

CUDA = Dialect(
    number="real({})",
    element="{}[{}]".format,
    declaration="const real ",
    calls={
        **{name: name + "({})" for name in ("sqrt", "exp", "sin", "cos", "erf", "acos", "asin")},
        "rsqrt": "rsqrt({})",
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


class Call(NamedTuple):
    """A step, the formula that stands for its own, and where its terms and constants start."""

    equation: Equation
    step: Step
    formula: Formula
    first_term: int
    first_constant: int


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


def _with_quick_roots(formula: Formula) -> Formula:
    quick = {root: sp.Function("root_of_gap")(root.base) for root in _ROOTS_OF_GAPS}
    lines = ((name, quick.get(value, value)) for name, value in formula.lines)
    result = formula.result.replace(
        lambda part: part.is_Pow and part.exp == -sp.S.Half and not part.is_number,
        lambda part: sp.Function("rsqrt")(part.base),
    )
    return replace(formula, lines=tuple(lines), result=result)


def calls(layers: Iterable[Iterable[tuple[Equation, Step]]], dtype: np.dtype) -> list[Call]:
    """Steps in a row, written so that the compiler finds what those of one layer have in common.

    They read equal terms from one place, and ReLU's map and its slope have the same arc cosine.
    """
    found: list[Call] = []
    terms = values = 0
    for layer in layers:
        own = []
        for equation, step in layer:
            own.append(Call(equation, step, _with_few_channels(step), terms, values))
            terms += step.terms
            values += len(step.values)
        found += _sharing_arcs([_sharing_terms(call, own) for call in own], dtype)
    return found


def _with_few_channels(step: Step) -> Formula:
    """Their number goes into the code, so that a thread asks for all of them at once."""
    count = step.constants.get("channels")
    if not isinstance(count, int) or count > _FEW_CHANNELS:
        return step.formula
    result = step.formula.result.xreplace({rules.channels: sp.Integer(count)})
    return replace(step.formula, result=result)


def _sharing_terms(call: Call, layer: Sequence[Call]) -> Call:
    """It reads those of the layer's last step whose terms begin with its own."""
    terms = call.formula.terms
    left, right = call.equation.moments
    if call.step.table or not terms or left is not right:
        return call
    for other in reversed(layer):
        if other.step.table or other.equation.is_own != call.equation.is_own:
            continue
        has_the_moment = all(moment is left for moment in other.equation.moments)
        if has_the_moment and other.formula.terms[: len(terms)] == terms:
            return call._replace(first_term=other.first_term)
    return call


def _sharing_arcs(group: list[Call], dtype: np.dtype) -> list[Call]:
    with_lines = [call for call in group if call.formula.lines]
    if len(with_lines) != 2:
        return group
    slope, value = with_lines
    if not slope.equation.is_slope or slope.step.target == slope.step.source:
        return group
    if (slope.step.source, slope.first_term) != (value.step.source, value.first_term):
        return group
    shared = with_one_arc(slope.formula, value.formula, float(np.finfo(dtype).eps))
    if not shared:
        return group
    first, second = shared[0], replace(shared[1], lines=shared[0].lines)
    if (constants(first), constants(second)) != (
        constants(slope.formula),
        constants(value.formula),
    ):
        return group
    formulas = {slope.formula: first, value.formula: second}
    return [call._replace(formula=formulas.get(call.formula, call.formula)) for call in group]


@functools.cache
def function(formula: Formula, dtype: np.dtype) -> str:
    """The caller sums over a window, since that is shared by a group of pairs."""
    eps = float(np.finfo(dtype).eps)
    names = scalars(formula)
    total, rest = split_sum(_with_quick_roots(without_arcs(formula, eps)))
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
