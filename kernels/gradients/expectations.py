"""The operations of E[phi(u) psi(v)], with its derivatives in the activations' parameters."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, form_steps, means
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.gradients import one_sided, scale_free
from widelimit.kernels.gradients.operations import SOURCE, Operations, own_tables
from widelimit.kernels.gradients.series import add_series
from widelimit.kernels.gradients.tables import Held, OfVariance, Table
from widelimit.kernels.gradients.values import function_slopes
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.functions.pieces import is_scale_free, pieces
from widelimit.kernels.model.parameters import Values, in_function
from widelimit.kernels.model.primitives import Pointwise, Recurrence
from widelimit.kernels.recursion.equations import Equation, Moment
from widelimit.kernels.recursion.expectation_steps import chosen_map
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, shown
from widelimit.kernels.support.formulas import adjoints, rules
from widelimit.kernels.support.formulas.lowering import (
    Formula,
    correlation,
    left,
    lower,
    nonnegative,
    right,
)
from widelimit.kernels.support.formulas.rules import k11, k12, k22, other
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT, Step

_DOUBLE = np.dtype(np.float64)
_NEARLY_BLANK = -54  # an octave. Below it, eps / sd is over 3e-8
_Functions = tuple[sp.Expr, sp.Expr]

# For u = v it is k12 again, in value and in gradient, since they differ by E(u - v)^2 / 2.
_PINNED = k12 * (1 - rules.SAME_UNIT) + (k11 + k22) / 2 * rules.SAME_UNIT
# A blank unit has no correlation. Mehler's first two terms are all of the value and the gradient.
_UNLESS_BLANK = Formula(
    (),
    sp.Piecewise(
        (k12, left[0] * right[0] > 0), (left[1] * right[1] + other * left[2] * right[2], True)
    ),
)
nudge = rules.Constant("nudge", real=True)  # a parameter less its value: 0, with a slope of 1


def of_expectation(
    equation: Equation, variances: Range, values: Values, *, pinned: bool
) -> Operations:
    """For an equation whose `functions` have numbers in them, and meet those variances.

    With `pinned`, the covariance of an input with itself is first made exact (equal_inputs.py).
    """
    assert equation.functions is not None
    builder = _Builder(equation, variances, values)
    operations = builder.operations
    covariance = SOURCE
    if pinned and equation.is_own:
        formula = lower(_PINNED)
        covariance = operations.add(formula, SOURCE, tables=own_tables(formula, equation.moments))
    total = builder.add_own(covariance)
    for name, functions in builder.changes():
        total = builder.add_change(total, covariance, name, functions)
    return operations


def of_second_moment(equation: Equation) -> Operations | None:
    """A short way to E phi(u)^2, where phi is scale-free and has no parameters."""
    value = equation.values[0]
    assert isinstance(value, Pointwise)
    if not equation.is_own or not is_scale_free(value.function):
        return None
    operations = Operations()
    share = float(np.square(on_arrays(value.function)(np.array([-1.0, 1.0]))).mean())
    operations.add(lower(rules.SCALE), SOURCE, constants={"share": share})
    return operations


class _Builder:
    def __init__(self, equation: Equation, variances: Range, values: Values) -> None:
        self.operations = Operations()
        self._equation = equation
        self._variances = variances
        self._values = values
        first, second = equation.moments
        assert first is not None
        assert second is not None
        self._moments = first, second
        # With their symbols, and before any derivative for the NTK.
        self._activations = [
            each.function for each in equation.values if isinstance(each, Pointwise | Recurrence)
        ]

    def add_own(self, covariance: int) -> int:
        functions = self._equation.functions
        assert functions is not None
        if not self._equation.is_slope:
            _warn_if_nearly_blank(functions, self._variances)
        steps = self._closed_form()
        if not steps:
            return self._add_series(covariance, functions, lambda table: table)
        held = {KERNEL: covariance}
        for step in steps:
            operands = [held[each] for each in (step.source, step.other) if each is not None]
            tables = own_tables(step.formula, self._moments)
            formula, adjoint, kept = scale_free.split(step.formula) or (step.formula, None, ())
            held[step.target] = self.operations.add(
                formula,
                *operands,
                constants=step.constants,
                tables=tables,
                adjoint=adjoint,
                kept=kept,
            )
        return self._unless_blank(held[TANGENT], covariance, functions, lambda table: table)

    def changes(self) -> Iterator[tuple[str, _Functions]]:
        """The expectation's derivative in a parameter is the sum of those of these pairs."""
        first, second = (in_function(each, self._values) for each in self._activations)
        for name, slope in function_slopes(self._activations[0], self._values).items():
            yield name, (slope, second)
        for name, slope in function_slopes(self._activations[1], self._values).items():
            yield name, (first, slope)

    def add_change(self, total: int, covariance: int, name: str, functions: _Functions) -> int:
        """Add nothing to the total's value, but that pair's share to its gradient."""
        add = functools.partial(
            self.operations.add, constants={"nudge": 0.0}, slopes={"nudge": {name: 1.0}}
        )
        if not self._equation.is_slope:
            change = self._add_series(covariance, functions, Held)
            formula = lower(k12 + nudge * other)
            adjoint = adjoints.adjoint(formula, (k12, nudge))
            return add(formula, total, change, adjoint=adjoint)

        # E[phi' psi'] is the derivative in k12 of E[phi psi] (Price's theorem). So is its change.
        # That way a kink may move, though phi' then changes by a delta function.
        formula = lower(k12 + nudge)
        moved = add(formula, covariance, adjoint=adjoints.adjoint(formula, (nudge,)))
        change = self._add_series(moved, functions, Held)
        to_both = adjoints.adjoint(lower(rules.SUM), (k12, other))
        return add(lower(k12), total, change, adjoint=to_both)

    def _closed_form(self) -> Sequence[Step]:
        """The kernel's own steps, if it has a form whose singular slopes cancel. Or else none."""
        assert self._equation.functions is not None
        function, second = self._equation.functions
        if function != second:
            return ()
        if leaky := form_steps.by_relu(function):
            return leaky
        holds_anywhere = is_scale_free(in_function(self._activations[0], self._values))
        variances = None if holds_anywhere else self._variances
        step = chosen_map(self._equation, variances, _DOUBLE).steps[0]
        if step.target != TANGENT:  # it starts a series
            return ()
        expressions = step.formula.expressions
        in_one_angle = expressions.has(correlation) and not expressions.has(nonnegative)
        return (step,) if in_one_angle or not pieces(function).edges else ()

    def _add_series(
        self, covariance: int, functions: _Functions, prepared: Callable[[Table], Table]
    ) -> int:
        total = add_series(
            self.operations, covariance, functions, self._moments, self._variances, prepared
        )
        return self._unless_blank(total, covariance, functions, prepared)

    def _unless_blank(
        self, total: int, covariance: int, functions: _Functions, prepared: Callable[[Table], Table]
    ) -> int:
        if not self._variances.has_zero:
            return total
        is_slope = self._equation.is_slope and functions is self._equation.functions
        sides = zip(self._moments, functions, strict=True)
        tables = tuple(prepared(_against_blank(*side, is_slope=is_slope)) for side in sides)
        return self.operations.add(_UNLESS_BLANK, total, covariance, tables=tables)


def _warn_if_nearly_blank(functions: _Functions, variances: Range) -> None:
    """Rounding in phi(0) then hides what the input changes."""
    for function in functions:
        if variances.low < _NEARLY_BLANK and faithful.at_zero(function) != 0:
            warnings.warn(
                f"variances down to {2.0**variances.low:.0e} reach {shown(str(function))}, which "
                "is not 0 at 0, so the gradient in those inputs has few digits or none. Add a "
                "bias, or make them exactly 0",
                AccuracyWarning,
                stacklevel=2,
            )


def _against_blank(moment: Moment, function: sp.Expr, *, is_slope: bool) -> Table:
    """Whether a unit is not blank, its mean and its gain."""

    def values(variances: Array) -> Array:
        mean = means.mean(function, variances)
        if is_slope:  # at a kink it has no value of its own
            mean = np.where(variances > 0, mean, one_sided.beside_zero(function))
        return np.stack([variances > 0, mean, one_sided.gain(function, variances)])

    def slopes(variances: Array, _: Array) -> Array:
        nothing = np.zeros_like(variances)
        return np.stack([nothing, one_sided.mean_slope(function, variances), nothing])

    return OfVariance(moment, 3, values, slopes)
