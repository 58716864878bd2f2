"""A function's values for an integral, right even where its expression cancels in floats.

1 - cos(x) is 0 in floats below 1e-8, and tanh written with exponentials is noise there. Each
binade of x, from 2^(n - 1) to 2^n, is sampled. Where rounding would show in the integral, values
come from arbitrary precision, through a Chebyshev series if one fits.
"""

import functools
import math

import numpy as np
import sympy as sp
from numpy.polynomial import chebyshev

from widelimit.kernels.model.functions import precise
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.functions.intervals import bounds
from widelimit.kernels.support.arrays import Array

_BINADES = np.arange(-24, 7)  # counted from that of the standard deviation
_SAMPLES = np.array([0.5319, 0.6781, 0.8117, 0.9873])
_NOISE = 2e-14  # of the function's typical size
_LOOSENESS = 10  # by which interval bounds overstate rounding
_NODES = 24
_MOST_PRECISE = 4000  # values in one binade; beyond that, the integral's error shows the noise


def at_zero(function: sp.Expr) -> float:
    """phi(0), or its limit where the expression is 0/0."""
    found = float(on_arrays(function)(np.zeros(())))
    return float(precise.at(function, 1e-300)) if math.isnan(found) else found


def against_blank(function: sp.Expr) -> float:
    """What a unit of variance 0 adds to a table: phi(0), or 0 if that is not finite."""
    found = at_zero(function)
    return found if math.isfinite(found) else 0.0


def values(function: sp.Expr, points: Array, sd: float) -> Array:
    """phi at points that are drawn from a normal distribution of about that standard deviation."""
    found = on_arrays(function)(points)
    centre = math.frexp(sd)[1]
    noisy = _noisy(function, centre)
    if not noisy.any():
        return found
    found = found.copy()
    binades = np.frexp(points)[1]
    sampled = np.clip(binades - centre - _BINADES[0], 0, len(_BINADES) - 1)
    for side, noisy_side in zip((-1, 1), noisy, strict=True):
        doubted = noisy_side[sampled] & (side * points > 0)
        for binade in np.unique(binades[doubted]).tolist():
            at = doubted & (binades == binade)
            series = _series(function, side, binade)
            if series is not None:
                found[at] = chebyshev.chebval(4 * np.ldexp(side * points[at], -binade) - 3, series)
            elif at.sum() <= _MOST_PRECISE:
                found[at] = _precisely(function, points[at])
    return found


@functools.lru_cache(4096)
def _noisy(function: sp.Expr, centre: int) -> Array:
    """For each side of 0 and each of the binades, whether floats fall short."""
    z = np.ldexp(_SAMPLES, _BINADES[:, None])
    weights = np.sqrt(np.minimum(z, 1)) * np.exp(-(z**2) / 4)  # of an error there, in a norm
    points = np.ldexp(np.array([-z, z]), centre)
    low, high = bounds(function, points, points)
    with np.errstate(all="ignore"):
        size = np.max(np.maximum(low, -high) * weights, initial=0, where=np.isfinite(high - low))
        is_tight = (high - low) * weights <= _LOOSENESS * _NOISE * size
    # Where the density has underflowed, an overflow says nothing.
    doubted = (~is_tight & (weights > 0)).any(axis=-1)
    errors = np.zeros_like(points)
    for side, binade in np.argwhere(doubted).tolist():
        sizes, errors[side, binade] = _sampled(function, 2 * side - 1, centre + _BINADES[binade])
        size = max(size, (sizes * weights[binade]).max())
    with np.errstate(all="ignore"):
        return np.asarray((errors * weights > _NOISE * size).any(axis=-1))


@functools.lru_cache(2**14)
def _sampled(function: sp.Expr, side: int, binade: int) -> tuple[Array, Array]:
    """The true sizes, and the errors of floats beyond what rounding x itself would cause."""
    points = np.ldexp(side * _SAMPLES, binade)
    true = _precisely(function, points)
    exists = np.isfinite(true)
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.abs(on_arrays(function)(points) - true), nan=np.inf)
        if (errors > _NOISE * np.abs(true)).any():
            moved = np.abs(_precisely(function, np.nextafter(points, 0)) - true)
            errors -= 8 * np.nanmax(moved, initial=0)
    return np.where(exists, np.abs(true), 0), np.where(exists, errors, 0)


@functools.lru_cache(4096)
def _series(function: sp.Expr, side: int, binade: int) -> Array | None:
    nodes = chebyshev.chebpts1(_NODES)
    true = _precisely(function, np.ldexp(side * (3 + nodes) / 4, binade))
    if not np.isfinite(true).all():
        return None
    series = chebyshev.chebvander(nodes, _NODES - 1).T @ true * (2 / _NODES)
    series[0] /= 2
    fits = np.abs(series[-3:]).max() <= 5 * _NOISE * np.quantile(np.abs(true), 0.25)
    return series if fits else None


def _precisely(function: sp.Expr, points: Array) -> Array:
    return np.array([float(precise.at(function, point)) for point in points.tolist()])
