"""Signal propagation in a deep dense network (Appendix C): fixed points and the critical line.

A layer maps a variance q to bias_var + weight_var V(q), with V(q) = E[phi(u)^2]. At a fixed point
q*, it multiplies small gaps between inputs by chi = weight_var E[phi'(u)^2]. Names follow
Schoenholz et al. (2017).
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.analysis.derive import function_of
from widelimit.kernels.analysis.variance_map import ROUNDING, SMALLEST, VarianceMap
from widelimit.kernels.expectations import moments, quadrature
from widelimit.kernels.expectations.quadrature import Integral
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.functions.pieces import derivative
from widelimit.kernels.support.errors import AccuracyWarning, InputError, variance

ACCURACY = 1e-6
_CRITICAL = 1e-6  # chi this near 1 is 1: a depth scale of a million layers


@dataclass(frozen=True)
class FixedPoint:
    """Where depth takes the variance and the correlation, and how fast.

    A deviation from q* or from c* falls by a factor e over its depth scale. If `variance` is 0 or
    infinite, the rest are taken at 1e-30 or 1e30, or where the activation overflows.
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

    It is `stable` unless depth drives nearby variances away from it, on either side, as for SiLU
    and GELU.
    """

    weight_var: float
    bias_var: float
    variance: float
    stable: bool


def mean_square_slope(function: sp.Expr, q: float) -> Integral:
    """E[phi'(u)^2], which is infinite for a function that jumps."""
    if not has_tangent_kernel(function):
        return Integral(math.inf, 0)
    return moments.mean_square(derivative(function), q)


def critical_point(activation: Any, fixed_variance: float = 1.0) -> CriticalPoint:
    """The point of the critical line at which q* is `fixed_variance`.

    >>> point = critical_point("erf")
    >>> round(point.weight_var, 7), round(point.bias_var, 7)
    (1.7562037, 0.1841397)
    """
    function, q = function_of(activation), variance("fixed_variance", fixed_variance)
    slope = _checked(mean_square_slope(function, q or SMALLEST), function, q)
    if not 0 < slope < math.inf:
        raise InputError(
            f"{function} has no critical point: E[phi'(u)^2] is {slope:g} at q* = {q:g}"
        )
    square = moments.mean_square(function, q)
    bias_var = q - _checked(square, function, q) / slope
    noise = 10 * ROUNDING * q + (square.error / slope if square.value < math.inf else 0)
    if bias_var < -noise:
        raise InputError(
            f"{function} has no critical point at q* = {q:g}: it would take a bias variance of "
            f"{bias_var:.3g}. Try a larger fixed_variance"
        )
    stable = VarianceMap(function, 1 / slope, bias_var).attracts(q)
    return CriticalPoint(1 / slope, bias_var if bias_var > noise else 0.0, q, stable)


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
    layer = VarianceMap(function, weight_var, bias_var)
    q, settled, error = layer.settle(variance("initial_variance", initial_variance))
    if error > ACCURACY:
        _warn(f"the fixed point of {function} is so shallow that q* = {q:.3g}", error)
    chi = weight_var and weight_var * _checked(mean_square_slope(function, q), function, q)
    phase = "critical" if abs(chi - 1) <= _CRITICAL else "ordered" if chi < 1 else "chaotic"
    # Where the variance vanishes or explodes, a correlation is taken relative to the new one.
    after = q if settled == q else layer.next(q).value or q
    correlation, slope = 1.0, chi * (q / after)
    if slope > 1 + _CRITICAL:
        correlation, slope = _chaotic_correlation(layer, q, after) or (correlation, slope)
    scales = _depth_scale(layer.slope(q)), _depth_scale(slope)
    return FixedPoint(phase, settled, correlation, chi, *scales)


def _chaotic_correlation(layer: VarianceMap, q: float, after: float) -> tuple[float, float] | None:
    """c* and the map's slope there. It is convex and steeper than 1 at 1, so crosses once below."""
    function = layer.function

    def excess(c: float) -> float:
        value = moments.expectation(function, q, c * q, q).value
        return (layer.bias_var + layer.weight_var * value) / after - c

    below = next((1 - gap for gap in np.geomspace(0.5, 1e-9, 15) if excess(1 - gap) < 0), None)
    if below is None:
        return None
    c = scipy.optimize.brentq(excess, 0, below, xtol=1e-14) if excess(0) > ROUNDING else 0.0
    error = layer.weight_var * moments.expectation(function, q, c * q, q).error / after
    step = (1 - c) / 5000
    slope = 1 + (excess(c + step) - excess(c - step)) / (2 * step)
    if slope > 0.9 and has_tangent_kernel(function):  # by Price's theorem, with no cancellation
        slopes = quadrature.expectation(derivative(function), q, c * q, q).value
        slope = layer.weight_var * (q / after) * slopes
    if error > ACCURACY * abs(1 - slope):
        _warn(f"{function} varies too fast at variance {q:.3g}, so c*", error / abs(1 - slope))
    return c, slope


def _checked(found: Integral, function: sp.Expr, q: float) -> float:
    value, error = found
    if error > ACCURACY * value:
        _warn(f"{function} is too rough at variance {q:.3g}, so its mean square", error / value)
    return value


def _warn(what: str, error: float) -> None:
    warnings.warn(
        f"{what} may be off by {min(error, 1):.0e}, where {ACCURACY:.0e} is promised. Try other "
        "variances, or a smoother activation",
        AccuracyWarning,
        stacklevel=4,
    )


def _depth_scale(factor: float) -> float:
    """The layers over which a deviation falls by e; infinite if it does not fall."""
    size = abs(factor)
    return math.inf if not size < 1 - _CRITICAL else -1 / math.log(size) if size > ROUNDING else 0.0
