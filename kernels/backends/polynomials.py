"""Turn an arc-cosine kernel into one polynomial and one square root.

The coefficients are fitted here, from the expression itself, to the rounding error of the dtype.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mpmath
import numpy as np
import sympy as sp
from numpy.polynomial.polynomial import polyadd, polymul, polysub

from widelimit.kernels.support.formulas.lowering import Formula, correlation

_NODES = 36
_ROUNDINGS_OF_AN_ARC = 32  # in the NTK, whose promise is the looser
_size, _gap, _root = sp.symbols("size gap root", positive=True)
ROOT_OF_GAP = sp.sqrt(_gap)  # where a gap is 0, or between a rounding error and 1
_Lines = list[tuple[sp.Symbol, sp.Expr]]


@functools.cache
def without_arcs(formula: Formula, eps: float) -> Formula:
    """An equal formula, to within `eps`. One of another kind is returned as it is."""
    if not formula.result.has(sp.acos(correlation)):
        return formula
    scale, shape = formula.result.as_independent(correlation, as_Add=False)
    # Constants go into the fit: 1/(2 pi) and pi, rounded apart, would bias every layer alike.
    number, scale = scale.as_independent(*scale.free_symbols, as_Add=False)
    shape *= number
    if not (found := _one_polynomial(shape, eps)):
        return formula
    lines, result = found
    # Only the correlation's size and sign are left, and a size needs holding at one end alone.
    (ratio, value), (_, held) = formula.lines
    lines = [(ratio, value), (_size, held.func(sp.Abs(ratio))), *lines]
    return Formula(tuple(lines), scale * result.xreplace({correlation: ratio}), formula.terms)


@functools.cache
def by_the_sine(formula: Formula, eps: float) -> Formula:
    """An equal formula, whose arc cosine is the sine times a polynomial.

    So formulas that share a loop, and need the angle and its sine apart, take one root in all.
    """
    sine, acute = sp.symbols("sine acute")
    lines, ratio_to_sine = fit(
        lambda gap: mpmath.acos(1 - gap) / mpmath.sqrt(gap * (2 - gap)), _gap, 0, 1, eps
    )
    (ratio, _), (_, held) = formula.lines
    lines = [
        *formula.lines,
        (_size, held.func(sp.Abs(ratio))),
        (_gap, 1 - _size),
        (sine, sp.sqrt(2 * _gap - _gap**2)),
        *lines,
        (acute, sine * ratio_to_sine),
    ]
    result = formula.result.subs(sp.sqrt((1 - correlation) * (1 + correlation)), sine)
    result = result.xreplace(
        {sp.acos(correlation): sp.Piecewise((acute, ratio > 0), (sp.pi - acute, True))}
    )
    return Formula(Formula.of_needed(lines, result).lines, result, formula.terms)


@functools.cache
def with_one_arc(slope: Formula, value: Formula, eps: float) -> tuple[Formula, Formula] | None:
    """Two maps of one covariance, of which the second reads the angle that the first has found.

    None unless both are arc-cosine kernels of the same correlation.
    """
    if not all(each.result.has(sp.acos(correlation)) for each in (slope, value)):
        return None
    if (slope.lines[0], slope.terms[0]) != (value.lines[0], value.terms[0]):
        return None
    # The polynomial's error vanishes with the angle, so equal inputs stay exact.
    first, second = (
        by_the_sine(replace(each, lines=slope.lines), _ROUNDINGS_OF_AN_ARC * eps)
        for each in (slope, value)
    )
    # Beside its arc the correlation is only a factor, and so needs no holding.
    results = [each.result.xreplace({correlation: slope.lines[0][0]}) for each in (first, second)]
    lines = Formula.of_needed([*dict(first.lines + second.lines).items()], sp.Tuple(*results)).lines
    return Formula(lines, results[0], slope.terms), Formula((), results[1], value.terms)


def _one_polynomial(shape: sp.Expr, eps: float) -> tuple[_Lines, sp.Expr] | None:
    """Arc-cosine kernels: a polynomial on each side of 0, plus gap^(k + 1/2) P(gap) on both.

    Here gap = 1 - |correlation|. The second part holds the branch points at +-1, so P is analytic.
    """
    angle = sp.Dummy()
    sine = sp.Dummy()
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
    lines, value = fit(lambda gap: function(gap) / gap ** (power + 0.5), _gap, 0, 1, eps)
    side = sp.Piecewise((plain[0], correlation > 0), (plain[1], True))
    return [(_gap, 1 - _size), (_root, ROOT_OF_GAP), *lines], side + _gap**power * _root * value


def fit(
    function: Callable[[Any], Any], variable: sp.Symbol, start: float, end: float, eps: float
) -> tuple[_Lines, sp.Expr]:
    """The shortest near-minimax polynomial whose error is below `eps` of the function's peak.

    It is the Chebyshev series, cut where the rest of its coefficients add up to that.
    """
    with mpmath.workdps(40):
        middle = (mpmath.mpf(end) + start) / 2
        half = (mpmath.mpf(end) - start) / 2
        cosines = [mpmath.cospi(mpmath.mpf(n) / (2 * _NODES)) for n in range(4 * _NODES)]
        values = [function(middle + half * node) for node in cosines[1 : 2 * _NODES : 2]]
        series = [
            mpmath.fdot(values, (cosines[k * n % (4 * _NODES)] for n in range(1, 2 * _NODES, 2)))
            * (2 if k else 1)
            / _NODES
            for k in range(_NODES)
        ]
        allowed = eps / 2 * max(map(abs, values))
        while len(series) > 2 and abs(series[-1]) < allowed:
            allowed -= abs(series.pop())
        if len(series) > _NODES - 4:
            raise NotImplementedError("the kernel map is not analytic between its branch points")
        unit = np.array([-middle / half, 1 / half])  # the interval's own variable, as a polynomial
        powers = np.array([series[0]])
        before = np.array([1], object)
        chebyshev = unit
        for coefficient in series[1:]:
            powers = polyadd(powers, chebyshev * coefficient)
            before, chebyshev = chebyshev, polysub(polymul(2 * unit, chebyshev), before)
    coefficients = [sp.Float(coefficient, 30) for coefficient in powers]
    # Even and odd powers apart: two chains of multiplications that do not wait for each other.
    twice = sp.Symbol(f"{variable}_squared")
    lines: _Lines = [(twice, variable**2)]
    even, odd = sp.symbols(f"{variable}_even {variable}_odd")
    for name, chain in ((even, coefficients[::2]), (odd, coefficients[1::2])):
        lines.append((name, functools.reduce(lambda p, c: p * twice + c, chain[::-1])))
    return lines, even + variable * odd
