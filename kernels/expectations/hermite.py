"""A function's Hermite coefficients, as Chebyshev series in log variance, one octave at a time."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from numpy.polynomial import chebyshev

from widelimit.kernels import devices
from widelimit.kernels.activations import on_arrays
from widelimit.kernels.errors import InputError
from widelimit.kernels.expectations import quadrature
from widelimit.kernels.expectations.kinks import Kink
from widelimit.kernels.expectations.pieces import pieces
from widelimit.kernels.inputs import Array

FEWEST, MOST = 32, 2**14  # coefficients
POINTS = chebyshev.chebpts1(24)
TO_CHEBYSHEV = np.linalg.inv(chebyshev.chebvander(POINTS, len(POINTS) - 1))
_LEAST_NORM = 1e-153  # its square is a normal float
_REACHES = (11, 16, 24, 36)  # standard deviations; the density underflows beyond the last


class Octave(NamedTuple):
    """At the variances `points(octave)`. Coefficients have shape (count, points)."""

    smooth: Array  # the coefficients of phi less its kinks
    missing: Array  # the part of that function's mean square that they do not account for
    norm: Array  # sqrt(E phi^2)
    size: Array  # the mean square of the kinks and of the rest, which cancel in the sum


def points(octave: int) -> Array:
    return np.asarray(2.0 ** (octave + (1 + POINTS) / 2))


def interpolate(series: Callable[[int], Array], variances: Array, zero: Array) -> Any:
    """Functions of the variance, from their Chebyshev `series` in an octave and values at 0."""
    xp, flat = devices.of(variances), variances.ravel()
    order = xp.argsort(flat)
    fraction, exponent = xp.frexp(flat[order])
    start = int((flat == 0).sum())
    basis = xp.ones((len(POINTS), len(flat) - start))
    basis[1] = 2 * xp.log2(fraction[start:]) + 1
    twice = 2 * basis[1]
    for degree in range(2, len(basis)):
        basis[degree] = twice * basis[degree - 1] - basis[degree - 2]
    changes = xp.flatnonzero(exponent[start + 1 :] != exponent[start:-1]) + 1
    table = xp.empty((len(zero), len(flat)))
    table[:, :start] = xp.asarray(zero[:, None])
    for low, high in itertools.pairwise([0, *changes.tolist(), len(flat) - start]):
        if low < high:
            coefficients = xp.asarray(series(int(exponent[start + low]) - 1))
            table[:, start + low : start + high] = coefficients @ basis[:, low:high]
    back = xp.empty_like(order)
    back[order] = xp.arange(len(order))
    return table.take(back, axis=1).reshape(-1, *variances.shape)


def at_zero(function: sp.Expr) -> Array:
    """phi(0), or its limit where the expression is 0/0."""
    values = on_arrays(function)(np.array([0, 1e-100]))
    return np.asarray(values[np.isnan(values[:1]).astype(int)])


def mean_squares(function: sp.Expr, variances: Array) -> Any:
    """E phi^2, roughly."""

    def series(octave: int) -> Array:
        return np.asarray([TO_CHEBYSHEV @ np.log(integrate(function, (), octave, FEWEST).norm)])

    with np.errstate(all="ignore"):
        logarithms = interpolate(series, variances, np.log(np.abs(at_zero(function))))
        return devices.of(variances).exp(2 * logarithms[0])


@functools.lru_cache(512)
def integrate(function: sp.Expr, kinks: tuple[Kink, ...], octave: int, count: int) -> Octave:
    sd, edges = np.sqrt(points(octave))[:, None], quadrature.kinks(function)
    edges = np.union1d(edges, [0])
    # Kinks at 0 are at one z for every variance, and then so are all the nodes.
    cuts = edges / sd if any(pieces(function).edges) else edges[None]
    if octave > 8:  # phi's own features may fall between the nodes, and its norm go unnoticed
        near = np.broadcast_to(quadrature.GRADED / sd[0], (len(cuts), len(quadrature.GRADED)))
        cuts = np.hstack([cuts, near])
    for reach in _REACHES:
        # 16 nodes resolve 20 radians of the fastest Hermite function.
        z, weights = quadrature.normal_rule(cuts, reach, min(1.5, 16 / math.sqrt(count)))
        with np.errstate(all="ignore"):
            values = np.where(weights > 0, on_arrays(function)(sd * z), 0)
            squares = np.square(values * np.sqrt(weights))
            norm = np.sqrt(squares.sum(axis=1))
            outside = np.sum(squares * (np.abs(z) > reach - 1), axis=1)
        if (outside <= 1e-20 * norm**2).all():
            break
    if not np.isfinite(norm).all():
        raise InputError(f"it overflows float64 at variances near {2.0**octave:.3g}")
    singular = sum((kink.at(sd * z) for kink in kinks), np.zeros(()))
    rest = (values - singular) * np.sqrt(weights)

    smooth = np.empty((count, len(POINTS)))
    before, wave = np.zeros_like(z), np.sqrt(weights)  # scaled so, it never overflows
    for n in range(count):
        smooth[n] = np.vecdot(rest, wave)
        before, wave = wave, (z * wave - math.sqrt(n) * before) / math.sqrt(n + 1)
    whole = np.vecdot(rest, rest)
    missing = np.maximum(np.abs(whole - np.square(smooth).sum(axis=0)) - 1e-14 * whole, 0) + outside
    size = whole + np.sum(singular**2 * weights, axis=-1)
    return Octave(smooth, missing, np.maximum(norm, _LEAST_NORM), size)


@functools.lru_cache(512)
def of_kinks(kinks: tuple[Kink, ...], octave: int, count: int) -> Array:
    zero = np.zeros((count, len(POINTS)))
    return sum((kink.hermite(points(octave), count) for kink in kinks), zero)
