"""Whether an activation has a kernel at all, and whether it meets each paper's condition.

Growth is probed in arbitrary precision, out to |x| = 1e12. That is evidence, not a proof.
"""

import functools
from collections.abc import Callable
from typing import Any

import mpmath
import numpy as np
import sympy as sp

from widelimit.kernels.activations import on_arrays, x
from widelimit.kernels.errors import InputError, shown
from widelimit.kernels.expectations.pieces import GRID, derivative, pieces
from widelimit.kernels.time_limit import within

SECONDS = 10  # for each analysis
_NEAR, _FAR = 10**4, 10**12
_SLACK = 1.5  # well under 3, by which even log|x| grows from _NEAR to _FAR
# A context of its own, since the global one's precision is not safe to set from two threads.
_mp = mpmath.MPContext()
_mp.dps = 60


@functools.lru_cache(256)
def require_kernel(function: sp.Expr) -> None:
    """Refuse a function that is not real, or whose E[phi(u)^2] is infinite at some variance."""
    name = f"the activation {shown(str(function))}"
    with within(SECONDS, f"analyse {name}"):
        _require_kernel(function, name)


def _require_kernel(function: sp.Expr, name: str) -> None:
    points = GRID[np.abs(GRID) < 20]
    for point in sorted(points[np.isnan(on_arrays(function)(points))], key=abs)[-1:]:
        raise InputError(f"{name} has no real value at x = {point:.3g}; define it for every x")
    for edge in sorted(pieces(function).edges, key=abs):
        if not _integrable(function, edge, power=2):
            raise InputError(
                f"{name} has a pole at x = {float(edge):.6g}, so its Gaussian expectation diverges"
            )
    if _outgrows(function, lambda size, at: _mp.log(1 + size) / at**2, slack=1 - 1e-3):
        raise InputError(
            f"{name} grows like exp(a x**2) or faster, so its Gaussian expectation diverges once "
            "the variance is large enough"
        )


def is_continuous(function: sp.Expr) -> bool:
    def gap(edge: sp.Expr) -> Any:
        near = (_mp.mpf(edge) + _mp.mpf(step) for step in (-1e-40, 1e-40, 1e-50))
        values = list(map(_precise(function), near))
        return max(abs(value - values[0]) for value in values)

    split = pieces(function)
    jumps = ((edge, split.jump(number, 0)) for number, edge in enumerate(split.edges))
    return all(jump == 0 if jump is not None else gap(edge) < 1e-3 for edge, jump in jumps)


def has_linear_envelope(function: sp.Expr) -> bool:
    """Matthews et al.: continuous, and |phi(x)| <= c + m |x|."""
    return is_continuous(function) and not _outgrows(function, lambda size, at: 1 + size / at)


def has_exponentially_bounded_derivative(function: sp.Expr) -> bool:
    """Novak et al., Eq. 63: absolutely continuous, and |phi'(x)| <= a exp(b |x|)."""
    slope = derivative(function)
    edges = pieces(function).edges
    bounded = all(_near(slope, e, 1e-12) <= _SLACK * (1 + _near(slope, e, 1e-4)) for e in edges)
    grows = _outgrows(slope, lambda size, at: 1e-6 + _mp.log(1 + size) / at, least=1e-6)
    return is_continuous(function) and bounded and not grows


@functools.lru_cache(256)
def has_tangent_kernel(function: sp.Expr) -> bool:
    """Whether E[phi'(u)^2] is finite."""
    edges = pieces(function).edges
    with within(SECONDS, "differentiate the activation"):
        slope = derivative(function)
        return is_continuous(function) and all(_integrable(slope, edge, 2) for edge in edges)


def _integrable(function: sp.Expr, edge: sp.Expr, power: int) -> bool:
    close, closer = (_near(function, edge, gap) ** power * gap for gap in (1e-6, 1e-12))
    return bool(closer <= 0.9 * close and closer < _mp.inf)


def _near(function: sp.Expr, edge: sp.Expr, gap: float) -> Any:
    return max(abs(_precise(function)(_mp.mpf(edge) + side * gap)) for side in (-1, 1))


def _outgrows(
    function: sp.Expr, measure: Callable[[Any, Any], Any], slack: float = _SLACK, least: float = 0
) -> bool:
    """Whether measure(|phi(x)|, |x|) is larger far out than nearer in."""

    def largest(start: int) -> Any:
        points = (_mp.mpf(start) * (1 + n / 37.1) for n in range(32))
        sizes = ((abs(_precise(function)(side * at)), at) for at in points for side in (-1, 1))
        return max(_mp.inf if _mp.isnan(size) else measure(size, at) for size, at in sizes)

    far = largest(_FAR)
    return bool(far == _mp.inf or far > max(slack * largest(_NEAR), least))


@functools.lru_cache(256)
def _precise(function: sp.Expr) -> Callable[[Any], Any]:
    def capped(name: str) -> Callable[[Any], Any]:
        """exp(exp(1e12)) would not fit in memory."""
        return lambda a: getattr(_mp, name)(_mp.sign(a) * _mp.inf if abs(a) > 1e60 else a)

    def periodic(name: str) -> Callable[[Any], Any]:
        return lambda a: getattr(_mp, name)(1 if abs(a) > 1e50 else a)

    names = {name: capped(name) for name in ("exp", "sinh", "cosh", "tanh", "erf", "erfc")}
    names |= {name: periodic(name) for name in ("sin", "cos")}
    names |= {name: getattr(_mp, name) for name in ("mpf", "sqrt", "log", "atan", "asinh", "sign")}
    compiled = sp.lambdify(x, function, [names, "mpmath"])

    def value(at: Any) -> Any:
        try:
            return _mp.convert(compiled(at))
        except (ZeroDivisionError, TypeError):  # a pole, or no branch that applies
            return _mp.inf

    return value
