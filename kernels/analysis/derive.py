"""`derive`: an activation's Gaussian expectation, with the steps that lead to it."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import sympy as sp

from widelimit.kernels.analysis import form_source
from widelimit.kernels.expectations import closed_form, quadrature
from widelimit.kernels.expectations.closed_form import Line
from widelimit.kernels.model.functions import conditions
from widelimit.kernels.model.functions.expressions import as_text, parse
from widelimit.kernels.model.layers import Activation
from widelimit.kernels.support.errors import InputError, shown, variance
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.time_limit import within

_SERIES = "Kernels use a Hermite series, with the kinks in closed form, and warn above 1e-9"


@dataclass(frozen=True, repr=False)
class Derivation:
    """E[phi(u) phi(v)], where (u, v) is centred Gaussian with covariance [[k11, k12], [k12, k22]].

    `closed_form` is None where the rules find none. The two conditions are those under which each
    paper proves its theorem: Matthews et al. ask for a continuous phi with a linear envelope, and
    Novak et al. for an absolutely continuous one with an exponentially bounded derivative.
    """

    function: sp.Expr
    closed_form: sp.Expr | None
    steps: tuple[Line, ...]
    linear_envelope: bool
    exponentially_bounded_derivative: bool

    @property
    def symbols(self) -> tuple[sp.Symbol, sp.Symbol, sp.Symbol]:
        """k11, k12 and k22."""
        return rules.k11, rules.k12, rules.k22

    def quadrature(self, k11: float, k12: float, k22: float) -> quadrature.Integral:
        """The expectation at one covariance, as `.value` and `.error`, without the closed form.

        It warns if the error is above 1e-9 of sqrt(E phi(u)^2 E phi(v)^2).
        """
        k11, k22 = variance("k11", k11), variance("k22", k22)
        if not abs(k12) <= math.sqrt(k11) * math.sqrt(k22) * (1 + 1e-12):
            raise InputError(f"k12 is {shown(k12)}, but its size can be at most sqrt(k11 k22)")
        return quadrature.checked(self.function, k11, float(k12), k22)

    def _conditions(self) -> list[str]:
        words = {True: "yes", False: "no"}
        return [
            f"Continuous, with a linear envelope (Matthews et al.): {words[self.linear_envelope]}",
            "Absolutely continuous, with an exponentially bounded derivative (Novak et al.): "
            + words[self.exponentially_bounded_derivative],
        ]

    def __repr__(self) -> str:
        lines = [f"phi(x) = {self.function}", ""]
        for number, step in enumerate(self.steps, 1):
            lines.append(f"{number}. {step.reason}")
            if step.left is not None:
                equation = f"{step.left} = {step.right}"
                lines += textwrap.wrap(
                    equation, 100, initial_indent="   ", subsequent_indent="     "
                )
        return "\n".join([*lines, "", *self._conditions()])

    def latex(self) -> str:
        """The steps, as the contents of a display equation."""
        rows = [rf"\phi(x) = {_latex(self.function)}"]
        for number, step in enumerate(self.steps, 1):
            rows.append(_sentence(f"{number}. {step.reason}"))
            if step.left is not None:
                left, right = _latex(step.left), _latex(step.right)
                long = len(left) + len(right) > 220
                rows += (
                    [rf"\quad {left}", rf"\qquad = {right}"]
                    if long
                    else [rf"\quad {left} = {right}"]
                )
        rows += map(_sentence, self._conditions())
        return "\\begin{aligned}\n" + " \\\\\n".join(f"&{row}" for row in rows) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def code(self) -> str:
        """A Python module that defines `expectation(k11, k12, k22)` on NumPy arrays.

        That warns outside the range of variances in which floats keep the form to 1e-9.
        """
        if self.closed_form is None:
            raise InputError(
                f"{self.function} has no closed form to print. `widelimit source` shows the series "
                "that a model runs"
            )
        return form_source.module(self.function, self.closed_form)


def derive(expr: Any) -> Derivation:
    """Work out E[phi(u) phi(v)] for an activation: a name, text in x, SymPy, or an `Activation`.

    The rules never consult the catalogue, and their result is checked against quadrature.

    >>> derive("x**2").closed_form
    k11*k22 + 2*k12**2
    """
    function = function_of(expr)
    found = closed_form.attempt(function)
    lines = found.lines + (Line(_SERIES),) * (found.closed_form is None)
    with within(conditions.SECONDS, "check the papers' conditions on the activation"):
        envelope = conditions.has_linear_envelope(function)
        derivative = conditions.has_exponentially_bounded_derivative(function)
    return Derivation(function, found.closed_form, lines, envelope, derivative)


def function_of(expr: Any) -> sp.Expr:
    function = expr.function if isinstance(expr, Activation) else parse(as_text(expr))
    conditions.require_kernel(function)
    return function


def _latex(expr: sp.Expr) -> str:
    bracketed = sp.latex(expr, inv_trig_style="full", ln_notation=True)
    if expr.func == closed_form.E:
        return rf"\mathbb{{E}}\left[{_latex(expr.args[0])}\right]"
    return str(bracketed)


def _sentence(text: str) -> str:
    return rf"\text{{{text}}}"
