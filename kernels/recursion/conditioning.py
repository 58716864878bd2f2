"""A bound on what rounding does to a kernel, from how steep each map is at correlation 1.

If a correlation near 1 is off by d, the map is off by gain d + steepness sqrt(d) of its diagonal.
The gain is q E phi'(u)^2 / E phi(u)^2 (Price's theorem), and the second term comes from jumps.
A product adds its factors' errors, and no other step amplifies one.
The bound is met only by nearly equal inputs.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import mesh
from widelimit.kernels.expectations.activation_maps import Map, Range
from widelimit.kernels.expectations.uncertainty import spread_over
from widelimit.kernels.model.functions.activations import has_parameters
from widelimit.kernels.model.functions.conditions import SECONDS, has_tangent_kernel, is_continuous
from widelimit.kernels.model.functions.pieces import derivative, pieces
from widelimit.kernels.recursion.equations import (
    Contraction,
    Equation,
    Gain,
    MeanOfActivation,
    moments_in,
)
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import SATURATION
from widelimit.kernels.support.time_limit import within

_OCTAVES = 3  # that are examined in a range, beside its peak
_IN_FLOATS = mesh.ROUGH._replace(faithful=False)  # noise in a derivative only overstates the gain
_ROUNDING_OF_TERMS = 1e-14
_ERROR_OF_MEANS, _ERROR_OF_TWO_FUNCTIONS = 1e-12, 1e-11


class Slope(NamedTuple):
    gain: float
    steepness: float

    def times(self, error: float, eps: float) -> float:
        """A correlation within SATURATION eps of 1 is taken as 1, which is an error too."""
        return max(self.gain, 1) * error + self.steepness * math.sqrt(max(error, SATURATION * eps))


class Bound(NamedTuple):
    """Errors relative to the diagonal."""

    kernel: float
    tangent: float  # 0 if the plan does not carry it
    reaches_steep: bool  # whether a map that is infinitely steep gets more than saturation hides


def bound(
    equations: Sequence[Equation],
    ranges: Mapping[Any, Range],
    maps: Mapping[Any, Sequence[Map]],
    dtype: np.dtype,
    channels: int,
    *,
    tangent: bool,
    length: int = 1,
) -> Bound:
    """For equations that run in `dtype`. A map with no range is the same at every scale.

    `maps` has each expectation's map, and then that of its slope, as far as they are chosen.
    A recurrent layer takes up to `length` steps.
    """
    eps = float(np.finfo(dtype).eps)
    errors: dict[Equation, float] = {}
    summed = 0.0
    steepest = 0.0
    reaches_steep = False
    for equation in equations:
        if not equation.functions:
            errors[equation] = _after_linear_step(equation, errors, eps, channels)
            continue
        assert equation.source is not None
        error = errors[equation.source]
        seen = ranges.get(equation, Range(frozenset()))
        if (
            equation in ranges and equation.source.weights
        ):  # the bias's share of the variance is exact
            error = max(error * (1 - equation.source.weights.bias_var / (seen.peak or 1)), eps)
        noises = [chosen.noise for chosen in maps.get(equation, ())]
        own = _steepest(equation.functions, seen)
        steep = own.steepness > 0
        passes = length if equation.feedback else 1
        for _ in range(passes - 1):
            error = min(own.times(error, eps) + 3 * eps + sum(noises[:1]), 1)
        if tangent and all(map(has_tangent_kernel, equation.functions)):
            of_derivative = _steepest(map(derivative, equation.functions), seen)
            steep |= of_derivative.steepness > 0
            summed += passes * (max(of_derivative.gain - 1, 0) * error + 2 * eps + sum(noises[1:]))
            steepest = max(steepest, of_derivative._replace(gain=0).times(error, eps))
        reaches_steep |= steep and error > SATURATION * eps
        errors[equation] = min(own.times(error, eps) + 2 * eps + sum(noises[:1]), 1)
    error = errors[equations[-1]]
    return Bound(error, error + summed + steepest if tangent else 0, reaches_steep)


def is_scale_free(equation: Equation) -> bool:
    """Whether it tells the least variance from 0, as a jump and a layer norm do."""
    functions = equation.functions or ()
    jumps = not all(has_parameters(each) or is_continuous(each) for each in functions)
    return jumps or equation.divides_by_variances


def magnified(equations: Sequence[Equation]) -> set[Equation]:
    """Those before the last one that is scale-free."""
    for number, equation in reversed(list(enumerate(equations))):
        if is_scale_free(equation):
            return set(equations[:number])
    return set()


def error_of_terms(equations: Sequence[Equation], maps: Iterable[Map]) -> float:
    """The relative error that the terms of a sum may have, in float64, away from steep places."""
    error = _ROUNDING_OF_TERMS + max((chosen.error for chosen in maps), default=0)
    if any(isinstance(moment, MeanOfActivation | Gain) for moment in moments_in(equations)):
        error += _ERROR_OF_MEANS
    if any(each.functions and each.functions[0] != each.functions[1] for each in equations):
        error += _ERROR_OF_TWO_FUNCTIONS
    return error


def _after_linear_step(
    equation: Equation, errors: Mapping[Equation, float], eps: float, channels: int
) -> float:
    if equation.reads is Contraction.CHANNELS:
        return eps * (1 + math.sqrt(channels) / 16)
    before = [errors[operand] for operand in equation.operands]
    if equation.rule == rules.k12:  # a copy
        return before[0]
    if equation.rule == rules.PRODUCT:
        return sum(before) + eps
    return max(before, default=0) + eps


def _steepest(functions: Iterable[sp.Expr], variances: Range) -> Slope:
    slopes = [slope(function, variances) for function in set(functions)]
    return Slope(*(max(each) for each in zip(*slopes, strict=True)))


def slope(function: sp.Expr, variances: Range) -> Slope:
    """The largest in the range."""
    # Standard deviations are rounded, so that layers share them.
    powers: list[float] = [*spread_over(range(variances.low // 2, variances.high // 2), _OCTAVES)]
    powers.append(math.ceil(8 * math.log2(variances.peak or 1)) / 16)
    slopes = [_slope_at(function, 2.0**power) for power in powers]
    return Slope(*map(max, zip(*slopes, strict=True)))


@functools.lru_cache(4096)
def _slope_at(function: sp.Expr, sd: float) -> Slope:
    split = pieces(function)
    norm = mesh.fitted(function, sd, mesh.ROUGH).norm
    if not 0 < norm < math.inf:
        return Slope(1, 0)
    with within(SECONDS, "differentiate the activation"):
        differentiated = derivative(function)
        jumps = [split.jump(number, 0) or 0 for number in range(len(split.edges))]
    ratio = sd * mesh.fitted(differentiated, sd, _IN_FLOATS).norm / norm
    with np.errstate(all="ignore"):
        # A jump J at h standard deviations adds J^2 density(h) sqrt(d / pi).
        felt = np.array(jumps) * np.exp(-((np.array(split.edges, float) / sd) ** 2) / 4) / norm
        return Slope(round(ratio * ratio, 2), float(felt @ felt) / math.sqrt(2) / math.pi)
