"""Functions of the variance, as Chebyshev series in its logarithm, one octave at a time."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

POINTS = chebyshev.chebpts1(24)
_TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(POINTS, len(POINTS) - 1))


def points(octave: int) -> Array:
    """The variances, from 2^octave to twice that, at which a function is sampled."""
    return np.ldexp(2 ** ((1 + POINTS) / 2), octave)


def series(samples: Array) -> Array:
    """The Chebyshev coefficients of samples at an octave's `points`, along the last axis."""
    return np.asarray(samples @ _TO_CHEBYSHEV.T)


def error(samples: Array) -> Array:
    """How far the series may be from the function between the samples."""
    return np.asarray(2 * np.abs(samples @ _TO_CHEBYSHEV[-2:].T).max(axis=-1))


def factor(norms: Callable[[int], Array], variances: Array, zero: float, tolerance: float) -> Any:
    """A positive function at any variances, from its samples `norms` and its value at 0.

    It may change by many decades in an octave, so it is interpolated in its logarithm, to within
    `tolerance`.
    """
    xp = devices.of(variances)
    positive = variances > 0
    fraction, exponent = xp.frexp(xp.where(positive, variances, variances.max() or 1))
    lowest = int(exponent.min())
    place = (exponent - lowest).ravel()
    counts = xp.bincount(place)
    middles = np.zeros(len(counts))
    logarithms = np.zeros((len(POINTS), len(counts)))
    if positive.any():
        for number in xp.flatnonzero(counts).tolist():
            middles[number], logarithms[:, number] = _in_logarithms(norms(lowest + number - 1))
    logarithms[np.abs(logarithms) <= tolerance] = 0  # so no value depends on the other variances
    degree = np.flatnonzero(logarithms.any(axis=1)).max(initial=0)
    first, *others = xp.asarray(logarithms[: degree + 1])
    at = 2 * xp.log2(fraction.ravel()) + 1
    later = total = xp.zeros_like(at)
    for coefficients in reversed(others):  # Clenshaw's recurrence
        later, total = total, coefficients.take(place) + 2 * at * total - later
    found = xp.asarray(middles).take(place) * xp.exp(first.take(place) + at * total - later)
    return xp.where(positive, found.reshape(variances.shape), zero)


def _in_logarithms(samples: Array) -> tuple[float, Array]:
    """The middle sample, and the series of the logarithm of the others over it."""
    middle = float(samples[len(POINTS) // 2])
    if not middle:
        return middle, np.zeros_like(samples)
    return middle, series(np.log(samples / middle))


def interpolate(
    shapes: Callable[[int], Array], norms: Callable[[int], Array], variances: Array, zero: Array
) -> Any:
    """Functions at any variances, with shape (functions, *variances.shape). `zero` has them at 0.

    In an octave each is its series in `shapes`, times the `factor` whose samples are `norms`.
    """
    xp = devices.of(variances)
    flat = variances.ravel()
    order = xp.argsort(flat)
    fraction, exponent = xp.frexp(flat[order])
    start = int(xp.count_nonzero(flat == 0))  # the zeros come first
    basis = xp.ones((len(POINTS), len(flat) - start))  # Chebyshev polynomials
    basis[1] = 2 * xp.log2(fraction[start:]) + 1
    twice = 2 * basis[1]
    for degree in range(2, len(basis)):
        basis[degree] = twice * basis[degree - 1] - basis[degree - 2]
    changes = xp.flatnonzero(exponent[start + 1 :] != exponent[start:-1]) + 1
    table = xp.empty((len(zero), len(flat)))
    table[:, :start] = xp.asarray(zero[:, None])
    for low, high in itertools.pairwise([0, *changes.tolist(), len(flat) - start]):
        if low == high:
            continue
        octave = int(exponent[start + low]) - 1
        part = basis[:, low:high]
        middle, logarithm = _in_logarithms(norms(octave))
        part *= xp.exp(xp.asarray(logarithm) @ part)
        table[:, start + low : start + high] = xp.asarray(middle * shapes(octave)) @ part
    back = xp.empty_like(order)
    back[order] = xp.arange(len(order))
    return table.take(back, axis=1).reshape(-1, *variances.shape)
