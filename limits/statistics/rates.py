"""Means with standard errors, limits in 1/n, and exponents of power laws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array


class Estimate(NamedTuple):
    """Values from one set of draws, and their sampling variances."""

    value: Array
    variance: Array

    def log(self) -> "Estimate":
        """The values' logarithms, with variances by the delta method."""
        return Estimate(np.log(self.value), self.variance / self.value**2)


class Fit(NamedTuple):
    """A linear combination of independent estimates, and the variance that each brings."""

    value: Array  # (components,)
    variances: Array  # (estimates, components)

    @property
    def stderr(self) -> Array:
        """The standard error of each component."""
        return np.asarray(np.sqrt(self.variances.sum(axis=0)))

    def noisiest(self) -> "Fit":
        """The one component that has the largest standard error."""
        at = [int(self.stderr.argmax())]
        return Fit(self.value[at], self.variances[:, at])


def mean(samples: Array) -> Estimate:
    """The mean over the first axis, with the other axes flattened."""
    samples = samples.reshape(len(samples), -1)
    return Estimate(samples.mean(axis=0), samples.var(axis=0, ddof=1) / len(samples))


def total_variance(samples: Array) -> Estimate:
    """The sum of the variances of all entries."""
    squares = np.square(samples - samples.mean(axis=0)).reshape(len(samples), -1).sum(axis=1)
    return mean(squares * len(samples) / (len(samples) - 1))


def combine(weights: Array, estimates: Sequence[Estimate]) -> Fit:
    """sum_i weights[i] estimates[i]. The weights are fixed, so the variances are exact."""
    values, variances = map(np.array, zip(*estimates, strict=True))
    weights = weights.reshape(len(estimates), -1)
    return Fit((weights * values).sum(axis=0), weights**2 * variances)


def extrapolate(widths: Sequence[int], estimates: Sequence[Estimate]) -> Fit:
    """The limit a of a + b/n, fitted to estimates at widths n."""
    return combine(limit_weights(widths), estimates)


def limit_weights(widths: Sequence[int]) -> Array:
    """w, such that sum_i w[i] y[i] is the least-squares a of y[i] = a + b / widths[i].

    Each squared error counts in proportion to n, because the term left out, of order 1/n^2, is
    largest in narrow networks.
    """
    n = np.array(widths, float)
    design = np.stack([np.ones_like(n), 1 / n], axis=1)
    return np.asarray(np.linalg.pinv(design * np.sqrt(n)[:, None])[0] * np.sqrt(n))


def exponent(sizes: Sequence[int], estimates: Sequence[Estimate]) -> Fit:
    """The exponent b of a size^b, by least squares on logarithms."""
    centred = np.log(sizes) - np.log(sizes).mean()
    return combine(centred / (centred @ centred), [estimate.log() for estimate in estimates])
