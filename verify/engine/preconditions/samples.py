"""What the draws themselves must show: tails that allow an interval, and a trend in 1/n."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.limits.statistics import rates

_HEAVY = 1 / 8  # a mean's skewness. Doubled from here on, it covers z^4 and lognormal laws
_SIGNIFICANT = 3  # standard errors. A false alarm costs draws, and cannot make a verdict wrong
_BIAS_PER_MISFIT = 1.25  # if the bias goes as 1 / sqrt(n). For a term in 1/n^2 it is 0.2


class Mean(NamedTuple):
    """Sample means, with the variance and the third cumulant of each."""

    value: Array
    variance: Array
    third: Array

    @classmethod
    def of(cls, samples: Array) -> "Mean":
        """Over the first axis, with the other axes flattened."""
        value, variance = rates.mean(samples)
        centred = samples.reshape(len(samples), -1) - value
        return cls(value, variance, (centred * centred * centred).sum(axis=0) / len(samples) ** 3)


def combined(weights: Array, means: Sequence[Mean]) -> Mean:
    """A weighted sum of independent means. Their third cumulants are not allowed to cancel."""
    values, variances, thirds = map(np.array, zip(*means, strict=True))
    return Mean(weights @ values, weights**2 @ variances, abs(weights) ** 3 @ abs(thirds))


def radius(mean: Mean, critical: float) -> Array:
    """How far an interval must reach on the side of the longer tail.

    A sample that lacks its rare large values has a low mean and a low variance together. These are
    the terms in the skewness g of the Cornish-Fisher expansion of Student's statistic, at the
    normal quantile z: z + g (2 z^2 + 1) / 6 + 5 g^2 z (4 z^2 - 1) / 72.
    """
    with np.errstate(all="ignore"):
        seen = np.minimum(np.nan_to_num(abs(mean.third) / mean.variance**1.5), 1)
    # Such a sample lacks skewness too, and the more so the heavier the tail: up to half of it.
    skewness = np.minimum(seen * np.minimum(1 + seen / _HEAVY, 2), 1)
    first = skewness * (2 * critical**2 + 1) / 6
    second = 5 * skewness**2 * critical * (4 * critical**2 - 1) / 72
    return np.asarray((critical + first + second) * np.sqrt(mean.variance))


def misfit(widths: Sequence[int], means: Sequence[Mean]) -> Mean:
    """The limit of a + b/n from the two widest rungs, less that from the two narrowest."""
    weights = np.zeros(len(widths))
    if len(widths) > 2:
        weights[-2:] += rates.limit_weights(widths[-2:])
        weights[:2] -= rates.limit_weights(widths[:2])
    return combined(weights, means)


def bias_shown(misfit: Mean, critical: float = _SIGNIFICANT) -> Array:
    """What the misfit, as far as it is not noise, may leave in the extrapolation."""
    shown = abs(misfit.value) - critical * np.sqrt(misfit.variance)
    return np.asarray(_BIAS_PER_MISFIT * np.maximum(shown, 0))


def drift(widths: Sequence[int], means: Sequence[Mean], *, errors: float) -> Array:
    """How much further the limit lies if the bias falls as 1 / sqrt(n), and not as 1/n.

    It comes from the step between the two widest rungs, less so many standard errors.
    """
    step = combined(np.array([-1.0, 1.0]), means[-2:])
    ratio = widths[-1] / widths[-2]
    shown = np.maximum(abs(step.value) - errors * np.sqrt(step.variance), 0)
    return np.asarray(shown * (1 / (math.sqrt(ratio) - 1) - 1 / (ratio - 1)))


def is_shrinking(means: Sequence[Mean]) -> Array:
    """For each difference, whether it is nearer to 0 at the widest than at the narrowest."""
    narrow, wide = means[0], means[-1]
    fall = np.sign(wide.value) * (narrow.value - wide.value)
    return np.asarray(fall > _SIGNIFICANT * np.sqrt(narrow.variance + wide.variance))


def slowest_limit(widths: Sequence[int], means: Sequence[Mean]) -> Mean:
    """The limit if the bias falls only as 1 / log n."""
    ahead = math.log(widths[0]) / math.log(widths[-1] / widths[0])
    return combined(np.array([-ahead, 1 + ahead]), [means[0], means[-1]])
