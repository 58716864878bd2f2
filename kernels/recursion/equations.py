"""The covariance program: equations that each give one covariance from earlier ones.

An equation is the mean over channels of u(x)[a] v(x')[a'], for two values u and v of the network,
at infinite width. It is entrywise, a stencil or a contraction, by how it `reads` pixels. It may use
*moments*, which depend on one input alone. Neither knows the size of an input.
"""

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import sympy as sp

from widelimit.kernels.model.primitives import (
    Delay,
    Filter,
    FixedMap,
    Neighbours,
    PixelMap,
    Projection,
    Softmax,
    Value,
    Weights,
)
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules


@dataclass(frozen=True, eq=False, repr=False)
class Moment:
    """A number for each pixel of each input, or a matrix over its pixels, from the moments `of`."""

    of: "tuple[Moment, ...]"


@dataclass(frozen=True, eq=False, repr=False)
class Variance(Moment):
    """The equation, for each pixel of an input with itself."""

    equation: "Equation"


@dataclass(frozen=True, eq=False, repr=False)
class AttentionWeights(Moment):
    """The matrix of the map, from the equation for all pairs of pixels of an input with itself."""

    equation: "Equation"
    pixel_map: Softmax


@dataclass(frozen=True, eq=False, repr=False)
class Adjacency(Moment):
    """The sparse matrix of the map, from the input's graph."""

    pixel_map: Neighbours


@dataclass(frozen=True, eq=False, repr=False)
class RecurrentVariance(Moment):
    """q[t] = d[t] + state_var E phi(u)^2, for u of variance q[t - 1], from the variances d."""

    function: sp.Expr
    state_var: Any


@dataclass(frozen=True, eq=False, repr=False)
class PixelAverage(Moment):
    """The mean of a moment over all pixels."""


@dataclass(frozen=True, eq=False, repr=False)
class MeanOfActivation(Moment):
    """E phi(u), for a centred Gaussian u of the given variance."""

    function: sp.Expr


@dataclass(frozen=True, eq=False, repr=False)
class Gain(Moment):
    """E[u phi(u)] / E u^2. By Stein's lemma, E[phi(u) v] is this times E[u v], for Gaussian v."""

    function: sp.Expr


@dataclass(frozen=True, eq=False, repr=False)
class Mixed(Moment):
    """A moment after a linear map over its pixels."""

    pixel_map: FixedMap


@dataclass(frozen=True, eq=False, repr=False)
class MatrixTimes(Moment):
    """The second moment, after the matrix that is the first."""


@dataclass(frozen=True, eq=False, repr=False)
class Added(Moment):
    """The sum of moments, each times its factor."""

    factors: tuple[sp.Expr, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Times(Moment):
    """The product of two moments."""


@dataclass(frozen=True, eq=False, repr=False)
class Fixed(Moment):
    """The same for all inputs of one shape. `values` makes an array of their pixels' shape."""

    values: Callable[[], Array]


class Contraction(enum.Enum):
    CHANNELS = "the rule, on the two inputs' channels"
    TRACE = "the sum of the rule over the pairs of a pixel with itself"


class Mixing(NamedTuple):
    """The sum of the rule over all pairs of pixels, with h1 and h2 from the two maps' matrices.

    A side with no map stays as it is. If each input has its own matrix, that is the equation's
    moment on that side.
    """

    left: PixelMap | None
    right: PixelMap | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Equation:
    """The covariance of two `values`, as a `rule` of support/formulas/rules.py.

    `source` gives the rule's k12 or window, and `other` its symbol of that name. `moments` give k11
    or h1 on the left, and k22 or h2 on the right. An expectation has the two `functions` in
    E[phi(u) psi(v)], and an equation that applies `weights` has those. With no `reads`, it is
    entrywise.

    With `feedback`, it is entrywise but for its k12, which is rules.FED_BACK of the source and of
    the equation's own result at the step before on both sides, or of 0 at a first step. Those are
    the weights on the state, and their variance is the constant `state_var`.
    """

    label: str
    values: tuple[Value, Value]
    rule: sp.Expr
    constants: Mapping[str, Any] = field(default_factory=dict)
    source: "Equation | None" = None
    other: "Equation | None" = None
    reads: Filter | Mixing | Contraction | None = None
    moments: tuple[Moment | None, Moment | None] = (None, None)
    functions: tuple[sp.Expr, sp.Expr] | None = None
    weights: Weights | None = None
    feedback: Weights | None = None
    is_slope: bool = False  # an expectation of derivatives, for the NTK

    @property
    def operands(self) -> "tuple[Equation, ...]":
        return tuple(operand for operand in (self.source, self.other) if operand is not None)

    @property
    def is_own(self) -> bool:
        """Whether it is the covariance of one value with itself."""
        return self.values[0] is self.values[1]

    @property
    def divides_by_variances(self) -> bool:
        return self.functions is None and bool(self.rule.has(rules.k11, rules.k22))

    def numbers(self) -> dict[str, Any]:
        """The constants, with floats for SymPy's exact numbers. Those in symbols stay."""
        return {
            name: _rounded(value) if isinstance(value, sp.Expr) and value.is_number else value
            for name, value in self.constants.items()
        }

    def entrywise(self, rule: sp.Expr, source: Self, other: Self | None = None) -> Self:
        """A rule with no constants or moments, on the same pixels as this equation."""
        return replace(
            self,
            rule=rule,
            constants={},
            source=source,
            other=other,
            reads=None,
            moments=(None, None),
            functions=None,
            weights=None,
            feedback=None,
        )


def _rounded(number: sp.Expr) -> float:
    """What is too small for a float stays above 0, so that the checks of range refuse it."""
    if number != 0 and float(number) == 0:
        return math.ulp(0)
    return float(number)


def moments_in(equations: Iterable[Equation]) -> Iterator[Moment]:
    """Each moment that the equations use, once, with those that it is made of."""
    seen: set[Moment] = set()
    waiting = [moment for equation in equations for moment in equation.moments if moment]
    while waiting:
        moment = waiting.pop()
        if moment not in seen:
            seen.add(moment)
            waiting += moment.of
            yield moment


def needed_for(result: Equation, equations: list[Equation]) -> list[Equation]:
    """Those that the result depends on, through its operands or its moments, in their order."""
    needed: set[Equation | Moment] = set()
    waiting: list[Equation | Moment] = [result]
    while waiting:
        item = waiting.pop()
        if item in needed:
            continue
        needed.add(item)
        if isinstance(item, Equation):
            waiting += [*item.operands, *filter(None, item.moments)]
        elif isinstance(item, Variance | AttentionWeights):
            waiting.append(item.equation)
        else:
            waiting += item.of
    return [equation for equation in equations if equation in needed]


def are_aligned(equations: Sequence[Equation]) -> bool:
    """Whether only the pairs of steps that are equally far from their sequences' ends count.

    So it is for recurrent layers that are read at their last step.
    """
    last = Projection(last=True)
    ways = None, Contraction.CHANNELS, Mixing(Delay(), Delay()), Mixing(last, last)
    return (
        all(equation.reads in ways for equation in equations)
        and any(equation.reads == ways[-1] for equation in equations)
        and any(equation.feedback for equation in equations)
    )


def printed(equations: Sequence[Equation]) -> list[str]:
    """A line for each equation, in which K3 stands for the third after the input's."""
    names = {equation: f"K{number}" for number, equation in enumerate(equations)}
    lines = []
    for equation in equations:
        read = zip((rules.k12, rules.other), equation.operands, strict=False)
        rule = equation.rule.xreplace({symbol: sp.Symbol(names[each]) for symbol, each in read})
        notes = [
            f"{name} = {value}"
            for name, value in equation.constants.items()
            if name != "coefficients"
        ]
        if equation.feedback and equation.source:
            own, source = names[equation], names[equation.source]
            notes.append(f"{source} is read with state_var*{own}[t - 1, t' - 1] added")
        if equation.functions:
            notes.append("C = E[phi(u) psi(v)], phi = {}, psi = {}".format(*equation.functions))
        elif isinstance(equation.reads, Filter) and equation.source:
            notes.append(f"window is of {names[equation.source]}")
        elif isinstance(equation.reads, Mixing) or equation.reads is Contraction.TRACE:
            notes.append("summed over pixels")
        lines.append("; ".join([f"{equation.label}: {names[equation]} = {rule}", *notes]))
    return lines
