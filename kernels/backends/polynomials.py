"""Replace acos and asin by polynomials, since a call to libm stops a loop from vectorising.

The coefficients are fitted here, from the expression itself, to the rounding error of the dtype.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import mpmath
import sympy as sp

from widelimit.kernels.backends.lowering import Formula, correlation

_MOST_COEFFICIENTS = 32
_size, _gap, _square, _root, _small = sp.symbols("size gap square root small", positive=True)
_Lines = list[tuple[sp.Symbol, sp.Expr]]


@functools.cache
def without_libm(formula: Formula, eps: float) -> Formula:
    """An equal formula, to within `eps`, that needs only arithmetic, square roots and selection."""
    if not formula.result.has(sp.acos(correlation), sp.asin(correlation)):
        return formula
    scale, shape = formula.result.as_independent(correlation, as_Add=False)
    # Constants go into the fit: 1/(2 pi) and pi, rounded apart, would bias every layer alike.
    number, scale = scale.as_independent(*scale.free_symbols, as_Add=False)
    shape *= number
    lines, result = _one_polynomial(shape, eps) or _through_arcsine(shape, eps)
    lines = [*formula.lines, (_size, sp.Abs(correlation)), *lines]
    return Formula(tuple(lines), scale * result, formula.terms)


def _one_polynomial(shape: sp.Expr, eps: float) -> tuple[_Lines, sp.Expr] | None:
    """Arc-cosine kernels: a polynomial on each side of 0, plus gap^(k + 1/2) P(gap) on both.

    Here gap = 1 - |correlation|. The second part holds the branch points at +-1, so P is analytic.
    """
    angle, sine = sp.Dummy(), sp.Dummy()
    shape = shape.subs(sp.sqrt((1 - correlation) * (1 + correlation)), sine)
    sides = [
        shape.subs(sp.acos(correlation), arc).subs(correlation, sign * _size).expand()
        for sign, arc in ((1, angle), (-1, sp.pi - angle))
    ]
    plain = [side.subs({angle: 0, sine: 0}) for side in sides]
    singular = sides[0] - plain[0]
    if shape.free_symbols - {correlation, sine} or not singular.is_polynomial(_size, angle, sine):
        return None
    if not all(part.is_polynomial(_size) for part in plain) or sides[1] - plain[1] != singular:
        return None
    singular = singular.subs({angle: sp.acos(_size), sine: sp.sqrt(1 - _size**2)})
    function = sp.lambdify(_gap, singular.subs(_size, 1 - _gap), "mpmath")
    with mpmath.workdps(100):
        near = mpmath.mpf(10) ** -12
        power = int(mpmath.log(function(100 * near) / function(near), 100))
    lines, value = _fit(lambda gap: function(gap) / gap ** (power + 0.5), _gap, 1, eps)
    side = sp.Piecewise((plain[0], correlation > 0), (plain[1], True))
    return [(_gap, 1 - _size), (_root, sp.sqrt(_gap)), *lines], side + _gap**power * _root * value


def _through_arcsine(shape: sp.Expr, eps: float) -> tuple[_Lines, sp.Expr]:
    """asin(a) = a P(a^2) up to a = 1/2, and pi/2 - 2 asin(sqrt((1 - a)/2)) beyond.

    The factor a keeps small correlations accurate relative to their size.
    """
    near = _size < sp.S.Half
    lines, value = _fit(lambda z: mpmath.asin(mpmath.sqrt(z)) / mpmath.sqrt(z), _square, 0.25, eps)
    arc, arcsine = sp.symbols("arc arcsine", real=True)
    return [
        (_square, sp.Piecewise((_size**2, near), ((1 - _size) / 2, True))),
        (_root, sp.sqrt(_square)),
        *lines,
        (_small, sp.Piecewise((_size, near), (_root, True)) * value),
        (arc, sp.Piecewise((_small, near), (sp.pi / 2 - 2 * _small, True))),
        (arcsine, sp.Piecewise((-arc, correlation < 0), (arc, True))),
    ], shape.subs({sp.asin(correlation): arcsine, sp.acos(correlation): sp.pi / 2 - arcsine})


def _fit(
    function: Callable[[Any], Any], variable: sp.Symbol, end: float, eps: float
) -> tuple[_Lines, sp.Expr]:
    """The shortest near-minimax polynomial on [0, end] whose relative error is below `eps`."""
    function = functools.cache(function)

    @functools.cache
    def fitted(count: int) -> Any:
        with mpmath.workdps(40):
            coefficients, error = mpmath.chebyfit(function, [0, end], count, error=True)
            return coefficients if error < eps / 2 * abs(function(mpmath.mpf(end))) else None

    count = bisect.bisect(range(_MOST_COEFFICIENTS), False, 2, key=lambda n: bool(fitted(n)))
    if fitted(count) is None:
        raise NotImplementedError("the kernel map is not analytic between its branch points")
    coefficients = [sp.Float(coefficient, 30) for coefficient in fitted(count)][::-1]
    # Even and odd powers apart: two chains of multiplications that do not wait for each other.
    twice = sp.Symbol(f"{variable}_squared")
    lines: _Lines = [(twice, variable**2)]
    chains = {"even": coefficients[::2], "odd": coefficients[1::2]}
    for name, chain in chains.items():
        lines.append((sp.Symbol(name), functools.reduce(lambda p, c: p * twice + c, chain[::-1])))
    return lines, sp.Symbol("even") + variable * sp.Symbol("odd")
