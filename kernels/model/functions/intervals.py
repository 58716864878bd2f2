"""Bounds on a function of x over many intervals at once. They hold, but need not be tight."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp
from scipy import special

from widelimit.kernels.support.arrays import Array

_ROUNDING = 4 * np.finfo(float).eps  # more than a library function's error
_MONOTONE: dict[type, Callable[[Array], Array]] = {
    sp.exp: np.exp,
    sp.log: lambda a: np.log(np.maximum(a, 0)),
    sp.tanh: np.tanh,
    sp.sinh: np.sinh,
    sp.atan: np.arctan,
    sp.asinh: np.arcsinh,
    sp.erf: special.erf,
    sp.erfc: special.erfc,
    sp.sign: np.sign,
}


class Bounds(NamedTuple):
    """The ends of intervals that hold a function's values."""

    low: Array
    high: Array

    @property
    def may_be_zero(self) -> Array:
        """Whether each interval holds 0."""
        return (self.low <= 0) & (self.high >= 0)


def bounds(function: sp.Expr, low: Array, high: Array) -> Bounds:
    """Of the function's values for x from each `low` to its `high`."""
    known: dict[sp.Basic, Bounds] = {}

    def of(expr: sp.Expr) -> Bounds:
        if expr.is_Symbol:
            return Bounds(low, high)
        if expr not in known:
            if expr.is_number:
                found = _spanning(np.full_like(low, float(expr) if expr.is_real else np.nan))
            elif isinstance(expr, sp.Piecewise):
                found = by_cases(expr)
            else:
                found = _applied(expr, [of(argument) for argument in expr.args])
            known[expr] = _outward(found)
        return known[expr]

    def by_cases(expr: sp.Piecewise) -> Bounds:
        found = of(expr.args[-1].expr)
        for value, when in reversed(expr.args[:-1]):
            either: Bounds | Array = _spanning(*of(value), *found)
            if isinstance(when, sp.Lt | sp.Le | sp.Gt | sp.Ge):
                margin = of(when.gts - when.lts)
                either = np.where(margin.high < 0, found, either)
                either = np.where(margin.low > 0, of(value), either)
            found = Bounds(*either)
        return found

    with np.errstate(all="ignore"):
        return of(function)


@functools.lru_cache(256)
def largest_size(function: sp.Expr) -> float:
    """A bound on |phi| over all x, which is infinite if none is found."""
    low, high = bounds(function, np.array([-np.inf]), np.array([np.inf]))
    return float(max(-low[0], high[0]))


def _applied(expr: sp.Expr, parts: list[Bounds]) -> Bounds:
    first = parts[0]
    if expr.is_Add:
        return functools.reduce(_sum, parts)
    if expr.is_Mul:
        return functools.reduce(_product, parts)
    if expr.is_Pow:
        return _power(first, expr.exp)
    if isinstance(expr, sp.Max | sp.Min):
        choose = np.max if isinstance(expr, sp.Max) else np.min
        return Bounds(*choose(parts, axis=0))
    if isinstance(expr, sp.Abs):
        return _size(first)
    if isinstance(expr, sp.cosh):
        return Bounds(*np.cosh(_size(first)))
    if isinstance(expr, sp.Heaviside):
        at_zero = (np.where(first.may_be_zero, end, first.low > 0) for end in parts[1])
        return _spanning(np.heaviside(first.low, 0), np.heaviside(first.high, 1), *at_zero)
    if isinstance(expr, sp.sin):
        return _wave(first, np.sin(first), peak=np.pi / 2)
    if isinstance(expr, sp.cos):
        return _wave(first, np.cos(first), peak=0)
    return _spanning(*map(_MONOTONE[expr.func], first))


def _spanning(*values: Array) -> Bounds:
    return Bounds(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def _outward(found: Bounds) -> Bounds:
    """Widened by the rounding of one operation. NaN says nothing of the value."""
    low = found.low - _ROUNDING * np.abs(found.low)
    high = found.high + _ROUNDING * np.abs(found.high)
    overflowed = np.finfo(float).max
    low = np.where(found.low == np.inf, overflowed, np.fmax(low, -np.inf))
    high = np.where(found.high == -np.inf, -overflowed, np.fmin(high, np.inf))
    return Bounds(low, high)


def _sum(a: Bounds, b: Bounds) -> Bounds:
    return _outward(Bounds(a.low + b.low, a.high + b.high))


def _product(a: Bounds, b: Bounds) -> Bounds:
    return _outward(_spanning(*(first * second for first in a for second in b)))


def _size(a: Bounds) -> Bounds:
    ends = _spanning(*np.abs(a))
    return Bounds(np.where(a.may_be_zero, 0, ends.low), ends.high)


def _power(base: Bounds, exponent: sp.Expr) -> Bounds:
    if not exponent.is_odd:
        base = _size(base) if exponent.is_even else Bounds(*np.maximum(base, 0))
    found = _spanning(*np.power(base, float(exponent)))
    if exponent.is_odd and exponent < 0:
        return Bounds(*np.where(base.may_be_zero, np.nan, found))
    return found


def _wave(angle: Bounds, at_ends: Array, peak: float) -> Bounds:
    """It is 1 at `peak`, and -1 half a turn later."""

    def reaches(phase: float) -> Array:
        first, last = (np.array(angle) - phase) / (2 * np.pi)
        slack = _ROUNDING * (1 + np.abs(first) + np.abs(last))
        return np.asarray(~(np.ceil(first - slack) > last + slack))

    low, high = _spanning(*at_ends)
    return Bounds(np.where(reaches(peak + np.pi), -1, low), np.where(reaches(peak), 1, high))
