"""The zeros of a smooth expression, however close together, by interval arithmetic.

An interval is cut until bounds show that the expression has no zero there, or is monotone. So
every simple zero lies between two of the ends that result, with a change of sign. A zero that
only touches is a simple zero of the derivative.
"""

import functools
from fractions import Fraction

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.model.functions import precise
from widelimit.kernels.model.functions.activations import on_arrays, x
from widelimit.kernels.model.functions.intervals import bounds
from widelimit.kernels.support.arrays import Array

MOST = 64  # of a function like sin x; one more is found, to show that there are more
NUDGE = 1e-14  # relative; more than the error of a zero that is a Float
_DECADES = np.concatenate([np.arange(-150, -30, 30), np.arange(-30, 31), np.arange(60, 151, 30)])
_ENDS = 10.0**_DECADES * (1 + 1e-4 * np.pi)  # off round numbers
_MOST_PARTS = 128  # of one decade; there bounds are too loose to help, and the signs must serve
_PARTS = 8
_ROUNDS = 18  # which narrows a decade to the spacing of floats


@functools.lru_cache(1024)
def zeros(expr: sp.Expr, low: float, high: float, *, touching: bool) -> tuple[sp.Expr, ...]:
    """Those from `low` to `high` that are nearest 0. A Rational is exact, and a Float is not.

    Without `touching`, only those are sought at which the sign changes.
    """
    if not expr.has(x):
        return ()
    slope = expr.diff(x)
    if not slope.has(x):
        found = [-expr.subs(x, 0) / slope] if slope != 0 else []
        found = [root if root.is_Rational else sp.Float(float(root)) for root in found]
    else:
        points = _crossings(expr, low, high)
        if touching:
            points += [point for point in _crossings(slope, low, high) if _touches(expr, point)]
        found = [_exactly(expr, point) for point in points]
        if precise.at(expr, 0) == 0:
            found.append(sp.S.Zero)
    return distinct([root for root in found if low <= root <= high])


def distinct(points: list[sp.Expr]) -> tuple[sp.Expr, ...]:
    """Up to MOST + 1, from 0 outward. Of two that differ by rounding, an exact one stays."""
    kept: list[sp.Expr] = []
    for point in sorted(set(points), key=lambda point: (point.is_Float, abs(point), point)):
        near = (abs(float(other) - float(point)) <= NUDGE * abs(float(point)) for other in kept)
        if point.is_Rational or not any(near):
            kept.append(point)
    return tuple(sorted(kept, key=abs)[: MOST + 1])


def _crossings(expr: sp.Expr, low: float, high: float) -> list[float]:
    """Where the sign changes, but for 0. A pole may be among them."""
    points = _isolating(expr, low, high)
    enclosed = bounds(expr, points, points)
    overflowed = ~np.isfinite(enclosed.high - enclosed.low)
    signs = np.sign(on_arrays(expr)(points))
    known = (np.abs(signs) == 1) & (overflowed | ~enclosed.may_be_zero)
    points, signs = points[known], signs[known]
    changes = np.flatnonzero(signs[1:] != signs[:-1])
    brackets = [
        (start, end)
        for start, end in zip(points[changes], points[changes + 1], strict=True)
        if start * np.sign(end) > 0 and start <= high and end >= low
    ]
    brackets.sort(key=lambda bracket: abs(bracket[0]))
    found = (_refined(expr, *bracket) for bracket in brackets[: MOST + 1])
    return [point for point in found if point is not None]


@functools.lru_cache(1024)
def _isolating(expr: sp.Expr, start: float, end: float) -> Array:
    """Points in order, between each two of which there is at most one zero, if bounds can tell."""
    slope = expr.diff(x)
    low: Array = np.append(-_ENDS[1:], _ENDS[:-1])
    high: Array = np.append(-_ENDS[:-1], _ENDS[1:])
    points = [low, high]
    decade: Array = np.flatnonzero((low <= end) & (high >= start))
    low, high = low[decade], high[decade]
    for _ in range(_ROUNDS):
        unsettled = bounds(expr, low, high).may_be_zero & bounds(slope, low, high).may_be_zero
        counts = np.bincount(decade[unsettled], minlength=2 * len(_ENDS))
        unsettled &= counts[decade] <= _MOST_PARTS
        if not unsettled.any():
            break
        low, high, decade = low[unsettled], high[unsettled], decade[unsettled]
        cuts = low * (high / low) ** np.linspace(0, 1, _PARTS + 1)[:, None]
        cuts[-1] = high
        points.append(cuts.ravel())
        # Where floats cannot tell the sign at all, cutting would go on for good.
        told = ~bounds(expr, cuts, cuts).may_be_zero.all(axis=0)
        low, high = cuts[:-1, told].ravel(), cuts[1:, told].ravel()
        decade = np.tile(decade[told], _PARTS)
    return np.unique(np.concatenate(points))


def _refined(expr: sp.Expr, start: float, end: float) -> float | None:
    """None if the change of sign was only rounding."""
    first, last = precise.at(expr, start), precise.at(expr, end)
    if not first * last < 0:
        return None
    size = min(abs(first), abs(last))

    def squashed(point: float) -> float:
        found = float(precise.mp.asinh(precise.at(expr, point) / size))
        return found if np.isfinite(found) else 0.0

    root: float = scipy.optimize.brentq(squashed, start, end, xtol=1e-300, maxiter=500, disp=False)
    return root


def _touches(expr: sp.Expr, point: float) -> bool:
    """At an extremum that is 0, the least nudge multiplies the value."""
    return bool(10 * abs(precise.at(expr, point)) < abs(precise.at(expr, point * (1 + NUDGE))))


def _exactly(expr: sp.Expr, root: float) -> sp.Expr:
    simple = sp.Rational(Fraction(root).limit_denominator(10**6))
    near = abs(float(simple) - root) <= NUDGE * abs(root)
    if near and abs(precise.at(expr, simple)) <= 1e-20 * abs(precise.at(expr, root * (1 + NUDGE))):
        return simple
    return sp.Float(root)
