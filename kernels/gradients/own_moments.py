"""The moments that come straight from an input's covariance with itself, and their adjoints.

They are found once for all tiles. Each is an array (pixels, inputs), or for attention's weights
(pixels, pixels, inputs). A covariance is given as (slots, inputs), and has the pixels' `diagonal`
among its slots.
"""

from typing import TypeAlias

import numpy as np

from widelimit.kernels.expectations import means
from widelimit.kernels.gradients import one_sided
from widelimit.kernels.gradients.values import (
    InParameters,
    constant_at,
    constant_slopes,
    function_slopes,
)
from widelimit.kernels.model.parameters import Values, in_function
from widelimit.kernels.recursion import own_maps, recurrent_variances
from widelimit.kernels.recursion.equations import (
    AttentionWeights,
    Equation,
    RecurrentVariance,
    Variance,
)
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError

OwnMoment: TypeAlias = Variance | RecurrentVariance | AttentionWeights
_LEAST_VARIANCE = 1e-100


def equation_of(moment: OwnMoment) -> Equation:
    """The one whose covariance it comes from."""
    if not isinstance(moment, RecurrentVariance):
        return moment.equation
    (driven,) = moment.of
    assert isinstance(driven, Variance)
    return driven.equation


def value(moment: OwnMoment, k: Array, diagonal: Array, values: Values) -> Array:
    """The moment, from its equation's covariance."""
    if isinstance(moment, AttentionWeights):
        softmax = moment.pixel_map
        scored = k.T.reshape(-1, len(diagonal), len(diagonal))
        score_var = constant_at(softmax.score_var, values)
        return np.moveaxis(own_maps.of_attention(scored, score_var, causal=softmax.causal), 0, -1)
    variances = np.maximum(k[diagonal], 0)
    if isinstance(moment, RecurrentVariance):
        function = in_function(moment.function, values)
        state_var = constant_at(moment.state_var, values)
        variances = recurrent_variances.of(function, state_var, variances.T).T
    _require_in_range(variances)
    return np.asarray(variances)


def through_softmax(
    moment: AttentionWeights,
    weights: Array,
    gradient: Array,
    k: Array,
    values: Values,
    in_parameters: InParameters,
) -> Array:
    """The gradient in k, from that in the weights. A masked score has weight 0, and so gets 0."""
    mean = (weights * gradient).sum(axis=1, keepdims=True)
    in_scores = (weights * (gradient - mean)).reshape(k.shape)
    score_var = moment.pixel_map.score_var
    in_parameters.add(constant_slopes(score_var, values), float((in_scores * k).sum()))
    return np.asarray(constant_at(score_var, values) * in_scores)


def through_time(
    moment: RecurrentVariance,
    variances: Array,
    gradient: Array,
    values: Values,
    in_parameters: InParameters,
) -> Array:
    """The gradient in d, from that in q[t] = d[t] + state_var E phi(u)^2 at q[t - 1]."""
    function = in_function(moment.function, values)
    state_var = constant_at(moment.state_var, values)
    before = variances[:-1]
    if not before.size:
        return gradient
    slopes = state_var * one_sided.mean_slope(function**2, before)
    total = np.array(gradient)
    for step in reversed(range(len(before))):
        total[step] += slopes[step] * total[step + 1]

    in_state_var = (total[1:] * means.mean(function**2, before)).sum()
    in_parameters.add(constant_slopes(moment.state_var, values), float(in_state_var))
    for name, slope in function_slopes(moment.function, values).items():
        change = state_var * means.mean(2 * function * slope, before)
        in_parameters[name] += float((total[1:] * change).sum())
    return total


def _require_in_range(variances: Array) -> None:
    """An adjoint multiplies a few variances before it divides, and must not underflow."""
    least = variances[variances > 0].min(initial=1)
    if least < _LEAST_VARIANCE:
        raise InputError(
            f"it has a variance of {least:.0e}, and a gradient needs those that are not 0 to be "
            f"over {_LEAST_VARIANCE:.0e}. Use larger inputs or weight variances"
        )
