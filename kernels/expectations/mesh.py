"""Panels that follow a function's detail, as far out as its mass under a normal density lies."""

import functools
import math
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, landmarks, panels
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.support.arrays import Array

FARTHEST = 52  # standard deviations; beyond them even the density's root underflows
VANISHING = 1e-140  # a norm below this may be taken as 0


class Resolution(NamedTuple):
    """What a mesh is for: the mean of phi^power and of the lower powers."""

    power: int
    tolerance: float
    negligible: float  # the share of the mass that may be left out
    width: float  # of the widest panel, in standard deviations
    most: int  # panels
    faithful: bool = True  # whether values that cancel in floats are mended


FINE = Resolution(power=2, tolerance=1e-14, negligible=1e-26, width=2, most=2**14)
ROUGH = Resolution(power=2, tolerance=1e-3, negligible=1e-6, width=4, most=2**8)
FOURTH = Resolution(power=4, tolerance=1e-9, negligible=1e-12, width=4.5, most=2**12)


class Mesh(NamedTuple):
    """Where to cut a function's integral at one variance, and what that integral came to."""

    cuts: Array  # in x, where panels must end, beside being no wider than the resolution's
    reach: float  # in standard deviations
    norm: float  # (E phi^power)^(1 / power); infinite if phi overflows where the mass lies
    error: float  # relative, of E phi^power
    spread: float  # the mean of z^2 under that mass


@functools.lru_cache(4096)
def fitted(function: sp.Expr, sd: float, resolution: Resolution = FINE) -> Mesh:
    """The mesh for phi(u), where u ~ N(0, sd^2)."""
    power, width = resolution.power, resolution.width
    if sd == 0:
        return Mesh(np.zeros(0), width, abs(faithful.at_zero(function)), 0, 1)

    def amplitude(points: Array) -> Array:
        """Its power is the integrand, which is itself out of range far sooner."""
        damping = np.exp(-((points / sd) ** 2) / (2 * power))
        if not resolution.faithful:
            return panels.weighted(on_arrays(function)(points), damping)
        return panels.weighted(faithful.values(function, points, sd), damping)

    features = landmarks.cuts(function, sd)
    even = sd * panels.evenly(FARTHEST // width * width, width)
    ends = np.union1d(even, features[np.abs(features) < even[-1]])
    peaks = np.abs(amplitude(panels.nodes(ends[:-1], ends[1:]))).max(axis=1)
    kept = _finite_run(peaks, middle=int(np.searchsorted(ends, 0)))
    ends = ends[kept.start : kept.stop + 1]
    peaks = peaks[kept]
    peak = peaks.max(initial=0)
    cut_short = max(-ends[0], ends[-1]) < 9 * sd or min(-ends[0], ends[-1]) == 0
    harmless = max(1e-16 ** (1 / power) * peak, VANISHING ** (2 / power))  # at either end
    if cut_short or max(peaks[0], peaks[-1]) > harmless:
        return Mesh(features, FARTHEST, math.inf, math.inf, 1)
    if peak == 0:
        return Mesh(features, 12, 0, 0, 1)

    def integrands(points: Array) -> Array:
        scaled = np.nan_to_num(amplitude(points) / peak, posinf=0, neginf=0)
        mass = np.square(scaled) ** (power // 2)
        return np.stack([scaled, np.square(scaled), mass * (points / sd) ** 2, mass])

    found = panels.refined(integrands, ends, resolution.tolerance, resolution.most)
    second_moment, mass = found.integrals[-2:].sum(axis=1)
    extents = np.maximum(-found.low, found.high) / sd
    reach = max(extents[found.integrals[-1] > resolution.negligible * mass].max(), 8)
    narrow = found.high - found.low < 0.99 * width * sd
    cuts = np.unique(np.concatenate([found.low[narrow], found.high[narrow], features]))
    return Mesh(
        cuts=cuts[np.abs(cuts) < reach * sd],
        reach=round(float(reach), 9),
        norm=float(peak * (mass / sd / math.sqrt(2 * math.pi)) ** (1 / power)),
        error=float((found.errors.sum(axis=1) / found.sizes.sum(axis=1))[-1]),
        spread=float(second_moment / mass),
    )


def _finite_run(peaks: Array, middle: int) -> slice:
    """The panels on both sides of 0, up to the first in which the function has no finite value."""
    bad = np.flatnonzero(~np.isfinite(peaks))
    start = bad[bad < middle].max(initial=-1) + 1
    stop = bad[bad >= middle].min(initial=len(peaks))
    return slice(start, stop)
