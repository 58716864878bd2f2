"""A layer's weights and biases: their variances, and how far they are from a Gaussian draw."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from widelimit.kernels.support.arrays import Array
from widelimit.limits.pytorch.layers.weighted import weight_and_bias

_FALSE_ALARM = 1e-4  # of each test of a distribution's shape
_FALSE_ALARM_OF_A_MEAN = 1e-6
_FEWEST = 20  # values whose shape is tested
_MOST = 2**17
_NEGLIGIBLE = 0.02  # a unit's skewness or excess kurtosis. That moves a kernel by about 0.3%
_SMALLEST_GROUP = 64  # of weights, for it to be found to have another variance
_STANDARD_ERRORS = 8  # by which it must then differ


def on_host(tensor: Any) -> Array:
    """The tensor as a float64 array. Apple's MPS lacks that dtype, so it is moved first."""
    return np.asarray(tensor.detach().cpu().double().numpy())


def scales_of(module: Any) -> tuple[float, float]:
    """weight_var, which is the weights' mean square times the fan-in, and bias_var."""
    weight, bias = weight_and_bias(module)
    weight_var = float(np.square(on_host(weight)).mean()) * _fan_in(module)
    bias_var = 0.0 if bias is None else float(np.square(on_host(bias)).mean())
    return weight_var, bias_var


def _is_transposed(module: Any) -> bool:
    return bool(getattr(module, "transposed", False))


def _fan_in(module: Any) -> int:
    """The channels that come in, times the filter's positions."""
    channels = module.weight.shape[0 if _is_transposed(module) else 1]
    return int(channels * math.prod(module.weight.shape[2:]))


def _terms_of_a_unit(module: Any) -> int:
    """How many weights a unit sums. Most positions of a transposed filter meet only zeros."""
    if not _is_transposed(module):
        return _fan_in(module)
    channels, _, *sizes = module.weight.shape
    return int(channels * np.maximum(np.floor_divide(sizes, module.stride), 1).prod())


def departures(module: Any, *, feeds_nonlinearity: bool) -> Iterator[str]:
    """What shows that the layer is not a draw of centred Gaussians, where the kernel depends on it.

    Through a linear map only means and variances reach the kernel. The shape of the distribution
    matters where a nonlinearity acts on the layer's units.
    """
    weights = on_host(module.weight)
    weight_var, bias_var = scales_of(module)
    fan_in = _terms_of_a_unit(module)
    parts = [("weights", weights, weight_var, fan_in)]
    if bias_var:
        parts.append(("biases", on_host(module.bias), bias_var, 1))
    for name, values, variance, terms in parts:
        if not variance:
            continue
        share = variance / (weight_var + bias_var)  # of a unit's variance, for inputs of size 1
        if _has_a_mean(values):
            yield f"its {name} have a mean of {values.mean():.3g}, not 0"
        elif feeds_nonlinearity and _cumulant_of_a_unit(values, share, terms) > _NEGLIGIBLE:
            cause = f"a fan-in of {fan_in} is too small" if name == "weights" else "are too large"
            yield f"its {name} are not Gaussian, and {cause} for its units to be"
    if _is_uneven(weights):
        yield "its weights' variance differs between its channels, or across its filter"


def _has_a_mean(values: Array) -> bool:
    """By Student's t-test."""
    if values.size < 2:
        return False
    limit = -scipy.special.stdtrit(values.size - 1, _FALSE_ALARM_OF_A_MEAN / 2)
    return bool(abs(values.mean()) > limit * values.std(ddof=1) / np.sqrt(values.size))


def _cumulant_of_a_unit(values: Array, share: float, terms: int) -> float:
    """The largest that `values` give to a unit of variance 1, as `terms` terms of its sum.

    One of order k is theirs times share^(k/2) / terms^(k/2 - 1). Only those that the values show
    beyond chance count, and any other departure counts as 1 at order 5.
    """
    if values.size < _FEWEST:
        return 0.0
    some = values.ravel()
    if some.size > _MOST:
        some = np.random.default_rng(0).choice(some, _MOST, replace=False)
    some = some / np.sqrt(np.square(values).mean())
    if not some.any():  # hardly any of them is not 0
        return np.inf
    stats = scipy.stats
    cumulants: dict[int, tuple[Any, Any]] = {
        3: (stats.skew(some), stats.skewtest(some)),
        4: (stats.kurtosis(some), stats.kurtosistest(some)),
        5: (1.0, stats.ks_1samp(some, scipy.special.ndtr, method="asymp")),
    }
    shown = (
        abs(float(size)) * share ** (order / 2) / terms ** (order / 2 - 1)
        for order, (size, test) in cumulants.items()
        if test.pvalue < _FALSE_ALARM
    )
    return float(max(shown, default=0.0))


def _is_uneven(weights: Array) -> bool:
    """Whether the weights at one place on an axis have a mean square that is far from the rest."""
    squares = np.square(weights)
    mean = squares.mean()
    spread = max(squares.std(), mean)  # weights of one size differ by rounding alone
    for axis, length in enumerate(weights.shape):
        count = weights.size // length
        means = squares.mean(axis=tuple(set(range(weights.ndim)) - {axis}))
        limit = _STANDARD_ERRORS * spread / np.sqrt(count)
        if count >= _SMALLEST_GROUP and np.abs(means - mean).max() > limit:
            return True
    return False
