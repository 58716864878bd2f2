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

    If `variance` is 0 or infinite, the rest are taken at 1e-30 or 1e30, or where the activation
    overflows.

    Attributes:
        phase: "ordered", "critical" or "chaotic", as chi is below 1, within 1e-6 of it, or above.
        variance: q*, which solves q = bias_var + weight_var E[phi(u)^2] for u ~ N(0, q).
        correlation: c*, which the correlation of two distinct inputs approaches.
        chi: weight_var E[phi'(u)^2] at q*. It is infinite for an activation that jumps.
        variance_depth_scale: The layers over which a deviation from q* falls by a factor e. It is
            infinite if the deviation does not fall geometrically.
        correlation_depth_scale: The same for a deviation from c*.
    """

    phase: str
    variance: float
    correlation: float
    chi: float
    variance_depth_scale: float
    correlation_depth_scale: float


@dataclass(frozen=True)
class CriticalPoint:
    """The variances at which `variance` is a fixed point and chi is 1.

    Attributes:
        weight_var: 1 / E[phi'(u)^2], for u ~ N(0, q*).
        bias_var: q* - weight_var E[phi(u)^2].
        variance: q*.
        stable: False if depth drives nearby variances away from q*, on either side, as it can for
            SiLU and GELU.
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
    """Solve weight_var E[phi'(u)^2] = 1 and bias_var + weight_var E[phi(u)^2] = q*.

    Here u ~ N(0, q*). The solution is the point of the critical line whose fixed point is q*.

    Args:
        activation: phi, as a name, text in x, a SymPy expression or an `Activation`.
        fixed_variance: q*.

    Returns:
        The two variances, right to 1e-6 or else with an `AccuracyWarning`.

    Raises:
        InputError: If E[phi'(u)^2] is 0 or infinite, or the bias variance would be negative.

    Examples:
        >>> point = critical_point("erf")
        >>> round(point.weight_var, 7), round(point.bias_var, 7)
        (1.7562037, 0.1841397)
    """
    function = function_of(activation)
    q = variance("fixed_variance", fixed_variance)
    slope = _checked(mean_square_slope(function, q or SMALLEST), function, q)
    if not 0 < slope < math.inf:
        raise InputError(
            f"{function} has no critical point: E[phi'(u)^2] is {slope:g} at q* = {q:g}"
        )
    square = moments.mean_square(function, q)
    bias_var = q - _checked(square, function, q) / slope
    noise = 10 * ROUNDING * q
    if square.value < math.inf:
        noise += square.error / slope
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
    """Follow q -> bias_var + weight_var E[phi(u)^2], with u ~ N(0, q), to its fixed point q*.

    Args:
        activation: phi, as a name, text in x, a SymPy expression or an `Activation`.
        weight_var: The weight variance of every layer.
        bias_var: The bias variance of every layer.
        initial_variance: q at the first layer. It decides between several fixed points.

    Returns:
        q*, the correlation c*, chi and the depth scales, right to 1e-6 or else with an
        `AccuracyWarning`.

    Examples:
        >>> point = fixed_point("relu", weight_var=1, bias_var=0.5)
        >>> point.phase, round(point.variance, 9), round(point.chi, 9)
        ('ordered', 1.0, 0.5)
    """
    function = function_of(activation)
    weight_var = variance("weight_var", weight_var)
    bias_var = variance("bias_var", bias_var)
    layer = VarianceMap(function, weight_var, bias_var)
    q, settled, error = layer.settle(variance("initial_variance", initial_variance))
    if error > ACCURACY:
        _warn(f"the fixed point of {function} is so shallow that q* = {q:.3g}", error)
    chi = 0.0
    if weight_var:
        chi = weight_var * _checked(mean_square_slope(function, q), function, q)

    # Where the variance vanishes or explodes, a correlation is taken relative to the new one.
    after = q
    if settled != q:
        after = layer.next(q).value or q
    correlation = 1.0
    slope = chi * (q / after)  # of the correlation's map, there
    if slope > 1 + _CRITICAL:
        correlation, slope = _chaotic_correlation(layer, q, after) or (correlation, slope)
    return FixedPoint(
        phase=_phase(chi),
        variance=settled,
        correlation=correlation,
        chi=chi,
        variance_depth_scale=_depth_scale(layer.slope(q)),
        correlation_depth_scale=_depth_scale(slope),
    )


def _phase(chi: float) -> str:
    if abs(chi - 1) <= _CRITICAL:
        return "critical"
    return "ordered" if chi < 1 else "chaotic"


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
    if size <= ROUNDING:
        return 0.0
    if size < 1 - _CRITICAL:
        return -1 / math.log(size)
    return math.inf
