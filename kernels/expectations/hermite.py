"""A function's Hermite coefficients at an octave of variances, and what they leave out."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, landmarks, mesh, moments, octaves, panels
from widelimit.kernels.expectations.kinks import Kink
from widelimit.kernels.support.arrays import Array

FEWEST, MOST = 32, 2**14  # coefficients
_MOST_CUTS = 1500  # a function that needs more is beyond the longest series
_KINKS_REACH = 13  # standard deviations; their polynomials have mass where phi may have none
_ROUNDINGS = 4  # units of eps that a sum of large terms loses


class Octave(NamedTuple):
    """All is relative to sqrt(E phi^2), or to its square. Errors are the largest in the octave."""

    smooth: Array  # the coefficients of phi less its kinks, as (count, points)
    missing: float  # the part of that function's mean square that they do not account for
    error: float  # from detail that the panels miss, and from kinks that are left out
    cancellation: float  # times eps, the rounding error of summing the parts


@functools.lru_cache(256)
def integrate(function: sp.Expr, kinks: tuple[Kink, ...], octave: int, count: int) -> Octave:
    """E[r(sd z) h_n(z)] for n < count, where r is phi less its kinks and h_n is orthonormal.

    It is taken at each of `octaves.points(octave)`. `count` is a multiple of FEWEST.
    """
    norm, norm_error = moments.norms(function, octave)
    if not norm.any():
        return Octave(np.zeros((count, len(norm))), 0, norm_error, 0)
    sd = np.sqrt(octaves.points(octave))[:, None]
    fitted = moments.over_octave(function, octave, mesh.FINE)
    resolved = len(fitted.cuts) <= _MOST_CUTS
    cuts = fitted.cuts if resolved else landmarks.cuts(function, float(sd[0, 0]))[:_MOST_CUTS]
    reach = max(fitted.reach, _KINKS_REACH) if kinks else fitted.reach
    z, roots = _rule(function, cuts, sd, reach, count)

    def amplitude(values: Array) -> Array:
        return np.asarray(panels.weighted(values, roots) / norm[:, None])

    with np.errstate(all="ignore"):
        whole = amplitude(faithful.values(function, sd * z, float(sd[0, 0])))
        parts = [amplitude(kink.at(sd * z)) for kink in kinks]
        rest = whole - sum(parts)
        smooth = _coefficients(rest, z, roots, count)
        square = np.vecdot(rest, rest)
        missing = np.abs(square - np.square(smooth).sum(axis=0)) - 1e-14 * square

        error = np.abs(np.vecdot(whole, whole) - 1) + norm_error
        for kink, part in zip(kinks, parts, strict=True):
            left_out = np.where(kink.is_felt(sd), 0, np.abs(part))
            error += np.vecdot(left_out, left_out + 2 * np.abs(whole))
        if not resolved:
            error += np.sqrt(np.abs(missing))
        magnitude = sum(kink.magnitude(sd[:, 0]) for kink in kinks) / norm
        cancellation = _ROUNDINGS * square + magnitude**2
    found = (max(missing.max(), 0), error.max(), cancellation.max())
    return Octave(np.nan_to_num(smooth), *np.nan_to_num(found, nan=np.inf).tolist())


def _rule(
    function: sp.Expr, cuts: Array, sd: Array, reach: float, count: int
) -> tuple[Array, Array]:
    """Nodes in z and the roots of their weights: a row for each `sd`, or one row for all."""
    width = min(1.5, 16 / math.sqrt(count))  # 20 radians of the fastest Hermite function
    # It is far quicker if the same nodes in z serve every variance.
    if landmarks.is_centred(function):
        cuts = cuts[None] / sd[-1]
    elif len(cuts) < reach / width:
        cuts = np.unique(cuts / sd)[None]
    else:
        cuts = cuts / sd
    return panels.root_rule(cuts, reach, width)


def _coefficients(amplitudes: Array, z: Array, roots: Array, count: int) -> Array:
    found = np.empty((count, len(amplitudes)))
    waves = _waves(z, roots)
    for start in range(0, count, FEWEST):
        some = itertools.islice(waves, FEWEST)
        if len(z) == 1:
            found[start : start + FEWEST] = np.concatenate(list(some)) @ amplitudes.T
        else:
            found[start : start + FEWEST] = [np.vecdot(amplitudes, wave) for wave in some]
    return found


def _waves(z: Array, roots: Array) -> Iterator[Array]:
    """The orthonormal Hermite polynomials times the weights' roots, which never overflows."""
    before, wave = np.zeros_like(z), roots
    for n in itertools.count():
        yield wave
        after = z * wave
        after -= math.sqrt(n) * before
        after *= 1 / math.sqrt(n + 1)
        before, wave = wave, after


@functools.lru_cache(256)
def of_kinks(function: sp.Expr, kinks: tuple[Kink, ...], octave: int, count: int) -> Array:
    """The coefficients of the kinks, laid out and scaled as those of the rest."""
    norm = moments.norms(function, octave).values
    found = np.zeros((count, len(norm)))
    if not norm.any():
        return found
    for kink in kinks:
        found += kink.hermite(octaves.points(octave), count) / norm
    return found
