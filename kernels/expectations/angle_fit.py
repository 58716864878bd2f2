"""Fit E[phi(u) phi(v)] by polynomials in an angle, and by a few functions of each variance.

In the angle a = asin(c), the map of an activation that is smooth, or has its only kink at 0, is
analytic up to c = +-1. Over sqrt(E phi(u)^2 E phi(v)^2), it also varies slowly with the two
variances q and q'. So with a scaled to end at 1, and t = 2 a^2 - 1, that ratio is

    even(t) + a odd(t),

where each part is a sum over i and j of P_ij(t) b_i(q) b_j(q'). The P_ij are polynomials, and the
b_i are singular vectors of the part's samples. That is Tucker's decomposition.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from numpy.polynomial import chebyshev

from widelimit.kernels.expectations import means, moments, wedges
from widelimit.kernels.model.functions.pieces import pieces
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array

_VARIANCES, _ANGLES, _MOST_VECTORS = 48, 40, 20
_NODES, _NODES_TO_CHECK = 48, 60
_KNEE = 16  # the deviations' scale is linear up to 1 / this of the top, and then logarithmic
_SQUEEZES = [1 - 2.0**-n for n in range(1, 13)] + [1.0]
_SAFETY = 1.5  # an error between the samples may exceed those at them


class Part(NamedTuple):
    """The even or the odd part."""

    vectors: Array  # the Chebyshev series of each b_i, as (vectors, degrees)
    polynomials: Array  # the powers of t in each P_ij, as (vectors, vectors, powers)
    size: float  # of the terms that are added up


class AngleFit(NamedTuple):
    """For variances from 0 to `top`.

    The angle is asin(squeeze c). A smooth map has its singularities just beyond c = +-1, and a
    `squeeze` below 1 puts those of the angle there too.
    """

    top: float
    squeeze: float
    parts: tuple[Part, Part]
    error: float  # relative to the diagonal

    def vectors(self, variances: Array) -> list[Any]:
        """The b_i of each part, as (vectors, *variances.shape)."""
        xp = devices.of(variances)
        at = 2 * xp.arcsinh(_KNEE * xp.sqrt(variances.ravel() / self.top)) / math.asinh(_KNEE) - 1
        twice = 2 * at
        polynomials = xp.empty((max(part.vectors.shape[1] for part in self.parts), len(at)))
        polynomials[0] = 1
        polynomials[1] = at
        for degree in range(2, len(polynomials)):
            xp.multiply(twice, polynomials[degree - 1], out=polynomials[degree])
            polynomials[degree] -= polynomials[degree - 2]
        found = (xp.asarray(each) @ polynomials[: each.shape[1]] for each, _, _ in self.parts)
        return [each.reshape(len(each), *variances.shape) for each in found]


@functools.lru_cache(256)
def fitted(function: sp.Expr, top: float, aim: float) -> AngleFit | None:
    """The fit for variances up to `top`, or None if no short one comes within about `aim`."""
    squeeze = 1.0
    if not pieces(function).edges:
        squeeze = min(_SQUEEZES, key=lambda each: _length(function, top, each, aim))
    variances = _variances(top, chebyshev.chebpts1(_VARIANCES))
    even, odd = (_compressed(each, aim) for each in _parts(function, variances, squeeze))
    if even is None or odd is None:
        return None
    if not len(even.vectors) and not len(odd.vectors):  # phi underflows at all these variances
        return None
    fit = AngleFit(top, squeeze, (even, odd), aim)
    # These lie between the samples, and at the top.
    error = error_at(function, fit, _variances(top, chebyshev.chebpts2(_VARIANCES + 1)[3::3]))
    return fit._replace(error=_SAFETY * max(error, aim)) if error <= 2 * aim else None


def error_at(function: sp.Expr, fit: AngleFit, variances: Array) -> float:
    """Between any two of the variances, against a finer rule. It is NaN if a value is.

    Both rules could miss narrow detail, so the map is also held to E phi^2 at correlation 1, and to
    the means at 0. Those come from rules that adapt.
    """
    t = chebyshev.chebpts2(_ANGLES + 1)
    powers = t ** np.arange(_ANGLES)[:, None]
    even, odd = (
        np.einsum("ijk,ia,jb,kt->abt", part.polynomials, vectors, vectors, powers, optimize=True)
        for part, vectors in zip(fit.parts, fit.vectors(variances), strict=True)
    )
    odd *= np.sqrt((1 + t) / 2)
    found = np.stack([even + odd, even - odd])
    # A unit that is 0 multiplies the fit by 0.
    norms = moments.norm_table(function, variances)[0]
    found *= np.outer(norms > 0, norms > 0)[:, :, None]
    mean = means.mean(function, variances) / np.where(norms > 0, norms, 1)
    gaps = [
        found - _samples(function, variances, fit.squeeze, t, _NODES_TO_CHECK),
        found[0, :, :, -1].diagonal() - (norms > 0),
        found[0, :, :, 0] - np.outer(mean, mean),
    ]
    return float(np.max([np.abs(gap).max() for gap in gaps]))


def _variances(top: float, points: Array) -> Array:
    """From points in [-1, 1]. `AngleFit.vectors` goes the other way."""
    return np.asarray(top * (np.sinh((1 + points) / 2 * math.asinh(_KNEE)) / _KNEE) ** 2)


def _samples(function: sp.Expr, variances: Array, squeeze: float, t: Array, nodes: int) -> Array:
    """The ratio at positive and at negative angles, as (2, variances, variances, t)."""
    correlations = np.minimum(np.sin(math.asin(squeeze) * np.sqrt((1 + t) / 2)) / squeeze, 1)
    norms = moments.norm_table(function, variances)[0]
    norms = np.where(norms > 0, norms, 1)
    with np.errstate(all="ignore"):
        found = wedges.expectations(function, variances, correlations, nodes)
        return np.asarray(found / norms[:, None, None] / norms[:, None])


def _parts(function: sp.Expr, variances: Array, squeeze: float) -> Array:
    """The even and the odd part at the Chebyshev points of t."""
    t = chebyshev.chebpts1(_ANGLES)
    positive, negative = _samples(function, variances, squeeze, t, _NODES)
    even = (positive + negative) / 2
    odd = (positive - negative) / 2 / np.sqrt((1 + t) / 2)
    return np.stack([even, odd])


def _length(function: sp.Expr, top: float, squeeze: float, aim: float) -> float:
    """A measure of how many powers of t the map needs at the top, where it needs the most."""
    sizes = np.abs(_parts(function, np.array([top]), squeeze) @ _to_chebyshev(_ANGLES).T)
    return float(np.log(np.maximum(sizes / aim, 1)).sum())


def _compressed(samples: Array, aim: float) -> Part | None:
    """With the fewest terms that stay within `aim` of the samples."""
    if not np.isfinite(samples).all():
        return None
    in_angle = samples @ _to_chebyshev(_ANGLES).T
    # Errors peak at the ends of the ranges. So those weigh more, and are where errors are judged.
    weights = (1.3 - chebyshev.chebpts1(_VARIANCES) ** 2)[:, None] ** -0.5
    weighted = in_angle * weights * weights[:, None]
    vectors = np.linalg.svd(weighted.reshape(_VARIANCES, -1), full_matrices=False)[0]
    vectors = vectors[:, :_MOST_VECTORS]
    core = np.einsum("abk,ai,bj->ijk", weighted, vectors, vectors, optimize=True)
    core = (core + core.swapaxes(0, 1)) / 2
    vectors = vectors / weights

    to_ends = _at_extrema(_VARIANCES) @ _to_chebyshev(_VARIANCES)
    whole = np.einsum("abk,ia,jb->ijk", in_angle, to_ends, to_ends, optimize=True)
    at_ends = to_ends @ vectors
    peaks = np.abs(at_ends).max(axis=0)
    peaks = np.outer(peaks, peaks)[:, :, None]
    # A polynomial keeps every degree up to its last large one.
    later = np.maximum.accumulate((np.abs(core) * peaks)[:, :, ::-1], axis=2)[:, :, ::-1]
    for least in aim * 0.8 ** np.arange(1, 30):
        kept = np.where(later > least, core, 0)
        found = np.einsum("ijk,ai,bj->abk", kept, at_ends, at_ends, optimize=True)
        if np.abs((found - whole) @ _at_extrema(_ANGLES).T).max() <= aim:
            break
    else:
        return None

    rank = np.flatnonzero(kept.any(axis=(1, 2))).max(initial=-1) + 1
    polynomials = kept @ _powers_in_chebyshev(_ANGLES)
    sizes = (np.abs(polynomials) * peaks).sum(axis=(1, 2))[:rank]
    series = (_to_chebyshev(_VARIANCES) @ vectors[:, :rank]).T
    is_felt = (np.abs(series) * sizes[:, None] > aim / 1000).any(axis=0)
    length = np.flatnonzero(is_felt).max(initial=1) + 1
    return Part(series[:, :length], polynomials[:rank, :rank], float(sizes.sum()))


def _at_extrema(count: int) -> Array:
    """From a Chebyshev series of that length to its values at points that include both ends."""
    return chebyshev.chebvander(chebyshev.chebpts2(count), count - 1)


def _to_chebyshev(count: int) -> Array:
    """From samples at that many Chebyshev points to their series."""
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts1(count), count - 1))


@functools.cache
def _powers_in_chebyshev(count: int) -> Array:
    """Row n has the coefficients of T_n."""
    found = np.zeros((count, count))
    for degree, unit in enumerate(np.eye(count)):
        found[degree, : degree + 1] = chebyshev.cheb2poly(unit)
    return found
