"""Signal propagation in a deep dense network (Appendix C): fixed points and the critical line.

A layer maps a variance q to bias_var + weight_var V(q), with V(q) = E[phi(u)^2]. At a fixed point
q*, it multiplies small gaps between inputs by chi = weight_var E[phi'(u)^2]. Names follow
Schoenholz et al. (2017).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.activations import x
from widelimit.kernels.derive import function_of
from widelimit.kernels.errors import InputError, variance
from widelimit.kernels.expectations import quadrature
from widelimit.kernels.expectations.conditions import has_tangent_kernel
from widelimit.kernels.expectations.pieces import derivative

SMALLEST, LARGEST = 1e-12, 1e8  # variances beyond these count as 0 and as infinite
_CRITICAL = 1e-6  # chi this near 1 is 1: a depth scale of a million layers
_ROUNDING = 1e-13


@dataclass(frozen=True)
class FixedPoint:
    """Where depth takes the variance and the correlation, and how fast.

    A deviation from q* or from c* falls by a factor e over its depth scale. If `variance` is 0 or
    infinite, the rest are their limits as the variance goes there.
    """

    phase: str  # "ordered", "critical" or "chaotic", by chi
    variance: float  # q*
    correlation: float  # c*
    chi: float
    variance_depth_scale: float
    correlation_depth_scale: float


@dataclass(frozen=True)
class CriticalPoint:
    """The variances at which `variance` is a fixed point and chi is 1.

    It is `stable` unless depth drives nearby variances away from it, as for SiLU and GELU.
    """

    weight_var: float
    bias_var: float
    variance: float
    stable: bool


def mean_square(function: sp.Expr, q: float) -> float:
    """V(q), or infinity where it cannot be resolved."""
    value, error = quadrature.expectation(function, q, q, q)
    return value if error <= 1e-6 * value else math.inf


def mean_square_slope(function: sp.Expr, q: float) -> float:
    return mean_square(derivative(function), q) if has_tangent_kernel(function) else math.inf


def critical_point(activation: Any, fixed_variance: float = 1.0) -> CriticalPoint:
    """The point of the critical line at which q* is `fixed_variance`.

    >>> point = critical_point("erf")
    >>> round(point.weight_var, 7), round(point.bias_var, 7)
    (1.7562037, 0.1841397)
    """
    function, q = function_of(activation), variance("fixed_variance", fixed_variance)
    slope = mean_square_slope(function, max(q, SMALLEST))
    if not 0 < slope < math.inf:
        raise InputError(
            f"{function} has no critical point: E[phi'(u)^2] is {slope:g} at q* = {q:g}"
        )
    bias_var = q - mean_square(function, q) / slope
    if bias_var < -10 * _ROUNDING * q:
        raise InputError(
            f"{function} has no critical point at q* = {q:g}: it would take a bias variance of "
            f"{bias_var:.3g}. Try a larger fixed_variance"
        )
    stable = abs(_variance_slope(function, max(q, SMALLEST))) / slope <= 1 + _CRITICAL
    return CriticalPoint(1 / slope, bias_var if bias_var > 10 * _ROUNDING * q else 0.0, q, stable)


def fixed_point(
    activation: Any, *, weight_var: float, bias_var: float = 0.0, initial_variance: float = 1.0
) -> FixedPoint:
    """The fixed point that pre-activations of variance `initial_variance` approach.

    >>> point = fixed_point("relu", weight_var=1, bias_var=0.5)
    >>> point.phase, round(point.variance, 9), round(point.chi, 9)
    ('ordered', 1.0, 0.5)
    """
    function = function_of(activation)
    weight_var, bias_var = variance("weight_var", weight_var), variance("bias_var", bias_var)
    start = min(max(variance("initial_variance", initial_variance), SMALLEST), LARGEST)

    def next_variance(q: float) -> float:
        return bias_var + (weight_var and weight_var * mean_square(function, q))

    q, settled = _settle(next_variance, start)
    chi = weight_var and weight_var * mean_square_slope(function, q)
    # Where the variance vanishes or explodes, a correlation is taken relative to the new one.
    growth = 1 if settled == q else next_variance(q) / q or 1
    phase = "critical" if abs(chi - 1) <= _CRITICAL else "ordered" if chi < 1 else "chaotic"

    def excess(c: float) -> float:
        covariance = bias_var + weight_var * quadrature.expectation(function, q, c * q, q).value
        return covariance / (q * growth) - c

    correlation, slope = 1.0, chi / growth
    if slope > 1 + _CRITICAL:
        # The map is convex and steeper than 1 at 1, so it crosses once below.
        below = next((1 - gap for gap in np.geomspace(0.5, 1e-9, 30) if excess(1 - gap) < 0), None)
        if below is not None:
            correlation = (
                scipy.optimize.brentq(excess, 0, below, xtol=1e-14)
                if excess(0) > _ROUNDING
                else 0.0
            )
            step = min(1e-4, (1 - correlation) / 10)
            slope = 1 + (excess(correlation + step) - excess(correlation - step)) / (2 * step)
    scales = _depth_scale(weight_var * _variance_slope(function, q)), _depth_scale(slope)
    return FixedPoint(phase, settled, correlation, chi, *scales)


def _variance_slope(function: sp.Expr, q: float) -> float:
    """V'(q) = E[phi(u)^2 (u^2/q - 1)] / (2 q), which holds across kinks too."""
    return (mean_square(function * x, q) / q - mean_square(function, q)) / (2 * q)


def _settle(step: Callable[[float], float], start: float) -> tuple[float, float]:
    """The first fixed point in the direction of travel: where to evaluate it, and its value."""

    @functools.cache
    def drift(q: float) -> float:
        return float(step(q) / q - 1)

    if abs(drift(start)) <= _ROUNDING:
        return start, start
    q, rising = start, drift(start) > 0
    while SMALLEST <= (after := q * 2 ** (0.5 if rising else -0.5)) <= LARGEST:
        if math.isinf(drift(after)):
            break
        if (drift(after) > 0) != rising and abs(drift(after)) > _ROUNDING:
            root = (
                scipy.optimize.brentq(drift, q, after, xtol=1e-300)
                if drift(q) * drift(after) < 0
                else q
            )
            return root, root
        q = after
    return q, math.inf if rising else 0.0


def _depth_scale(factor: float) -> float:
    """The layers over which a deviation falls by e; infinite if it does not fall."""
    size = abs(factor)
    return (
        math.inf if not size < 1 - _CRITICAL else -1 / math.log(size) if size > _ROUNDING else 0.0
    )
