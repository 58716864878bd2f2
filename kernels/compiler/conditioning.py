"""A bound on what rounding does to a kernel, from how steep each map is at correlation 1.

If a correlation near 1 is off by d, the map is off by gain d + steepness sqrt(d) of its diagonal.
The gain is q E phi'(u)^2 / E phi(u)^2 (Price's theorem), and the second term comes from jumps.
No other layer amplifies an error. The bound is met only by nearly equal inputs.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.expectations import mesh
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.expectations.uncertainty import spread_over
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.conditions import SECONDS
from widelimit.kernels.model.functions.pieces import derivative, pieces
from widelimit.kernels.support.formulas.lowering import SATURATION
from widelimit.kernels.support.time_limit import within

_OCTAVES = 3  # that are examined in a range, beside its peak
_IN_FLOATS = mesh.ROUGH._replace(faithful=False)  # noise in a derivative only overstates the gain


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


def bound(plan: Plan, ranges: Mapping[Node, Range]) -> Bound:
    """For the plan's steps, in its dtype. A map with no range is the same at every scale."""
    eps = float(np.finfo(plan.dtype).eps)
    error = eps * (1 + math.sqrt(plan.graph.input_shape[-1]) / 16)  # of the inner product
    summed, steepest, reaches_steep = 0.0, 0.0, False
    for node in plan.graph.nodes:
        if isinstance(node.layer, nn.WithWeights | nn.AvgPool | nn.LayerNorm):
            error += eps
        if not isinstance(node.layer, nn.Activation):
            continue
        function, seen = node.layer.function, ranges.get(node, Range(frozenset()))
        if node in ranges and isinstance(
            before := node.source and node.source.layer, nn.WithWeights
        ):
            # The bias's share of the variance is exact.
            error = max(error * (1 - before.bias_var / (seen.peak or 1)), eps)
        noises = [chosen.noise for chosen in plan.maps.get(node, ())]
        own = slope(function, seen)
        steep = own.steepness > 0
        if plan.tangent:
            of_derivative = slope(derivative(function), seen)
            steep |= of_derivative.steepness > 0
            summed += max(of_derivative.gain - 1, 0) * error + 2 * eps + sum(noises[1:])
            steepest = max(steepest, of_derivative._replace(gain=0).times(error, eps))
        reaches_steep |= steep and error > SATURATION * eps
        error = min(own.times(error, eps) + 2 * eps + sum(noises[:1]), 1)
    return Bound(error, error + summed + steepest if plan.tangent else 0, reaches_steep)


def slope(function: sp.Expr, variances: Range) -> Slope:
    """The largest in the range."""
    # Standard deviations are rounded, so that layers share them.
    powers: list[float] = [*spread_over(range(variances.low // 2, variances.high // 2), _OCTAVES)]
    powers.append(math.ceil(8 * math.log2(variances.peak or 1)) / 16)
    slopes = [_slope_at(function, 2.0**power) for power in powers]
    return Slope(*map(max, zip(*slopes, strict=True)))


@functools.lru_cache(4096)
def _slope_at(function: sp.Expr, sd: float) -> Slope:
    split, norm = pieces(function), mesh.fitted(function, sd, mesh.ROUGH).norm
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
