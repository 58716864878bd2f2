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
from widelimit.kernels.model.layers import Layer
from widelimit.kernels.support.errors import InputError, shown, variance
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.time_limit import within

_SERIES = "Kernels use a Hermite series, with the kinks in closed form, and warn above 1e-9"
_LONGEST_ROW = 220  # characters of LaTeX


@dataclass(frozen=True, repr=False)
class Derivation:
    """E[phi(u) phi(v)], where (u, v) is centred Gaussian with covariance [[k11, k12], [k12, k22]].

    Printing it shows the steps, and a notebook typesets them.

    Attributes:
        function: phi, a SymPy expression in x.
        closed_form: The expectation in `symbols`, or None where the rules find none.
        steps: The lines of the derivation. Each has a `reason`, and may have an equation
            `left` = `right`.
        linear_envelope: Whether phi meets the condition of Matthews et al.: it is continuous, and
            |phi(x)| <= c + m |x|.
        exponentially_bounded_derivative: Whether it meets that of Novak et al.: it is absolutely
            continuous, and |phi'(x)| <= a exp(b |x|).
    """

    function: sp.Expr
    closed_form: sp.Expr | None
    steps: tuple[Line, ...]
    linear_envelope: bool
    exponentially_bounded_derivative: bool

    @property
    def symbols(self) -> tuple[sp.Symbol, sp.Symbol, sp.Symbol]:
        """The SymPy symbols k11, k12 and k22 of `closed_form`."""
        return rules.k11, rules.k12, rules.k22

    def quadrature(self, k11: float, k12: float, k22: float) -> quadrature.Integral:
        """E[phi(u) phi(v)] at one covariance, by adaptive quadrature and without the closed form.

        Args:
            k11: The variance of u.
            k12: The covariance, at most sqrt(k11 k22) in size.
            k22: The variance of v.

        Returns:
            Its `.value`, and an estimate of its `.error`. If that is above 1e-9 of
            sqrt(E phi(u)^2 E phi(v)^2), there is an `AccuracyWarning`.

        Examples:
            >>> round(derive("x**2").quadrature(1, 0.5, 2).value, 9)
            2.5
        """
        k11 = variance("k11", k11)
        k22 = variance("k22", k22)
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
                rows += _equation(step.left, step.right)
        rows += map(_sentence, self._conditions())
        return "\\begin{aligned}\n" + " \\\\\n".join(f"&{row}" for row in rows) + "\n\\end{aligned}"

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def code(self) -> str:
        """The source of a Python module that defines `expectation(k11, k12, k22)` on NumPy arrays.

        That warns outside the range of variances in which floats keep the form to 1e-9.

        Raises:
            InputError: If there is no closed form.
        """
        if self.closed_form is None:
            raise InputError(
                f"{self.function} has no closed form to print. `widelimit source` shows the series "
                "that a model runs"
            )
        return form_source.module(self.function, self.closed_form)


def derive(expr: Any) -> Derivation:
    """Work out E[phi(u) phi(v)], for centred Gaussians of covariance [[k11, k12], [k12, k22]].

    The rules never consult the catalogue, and their result is checked against quadrature.

    Args:
        expr: phi, as a name, text in x, a SymPy expression or an `Activation`.

    Returns:
        The closed form if there is one, the steps to it, and whether phi meets each paper's
        condition.

    Raises:
        InputError: If phi is not real, or its expectation diverges at some variance.

    Examples:
        >>> derive("x**2").closed_form
        k11*k22 + 2*k12**2
    """
    function = function_of(expr)
    found = closed_form.attempt(function)
    lines = found.lines
    if found.closed_form is None:
        lines = (*lines, Line(_SERIES))
    with within(conditions.SECONDS, "check the papers' conditions on the activation"):
        envelope = conditions.has_linear_envelope(function)
        derivative = conditions.has_exponentially_bounded_derivative(function)
    return Derivation(function, found.closed_form, lines, envelope, derivative)


def function_of(expr: Any) -> sp.Expr:
    """phi from a name, text, SymPy or an `Activation`. It is refused if it has no kernel."""
    if isinstance(expr, Layer) and hasattr(expr, "function"):
        function: sp.Expr = expr.function
    else:
        function = parse(as_text(expr))
    conditions.require_kernel(function)
    return function


def _latex(expr: sp.Expr) -> str:
    if expr.func == closed_form.E:
        return rf"\mathbb{{E}}\left[{_latex(expr.args[0])}\right]"
    return str(sp.latex(expr, inv_trig_style="full", ln_notation=True))


def _equation(left: sp.Expr, right: sp.Expr) -> list[str]:
    """One row, or two if it is long."""
    first, second = _latex(left), _latex(right)
    if len(first) + len(second) > _LONGEST_ROW:
        return [rf"\quad {first}", rf"\qquad = {second}"]
    return [rf"\quad {first} = {second}"]


def _sentence(text: str) -> str:
    return rf"\text{{{text}}}"
