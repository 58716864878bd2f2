"""Gaussian expectations by adaptive quadrature, with an estimate of the error. Slow, but sure."""

import math
import warnings
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, mesh, panels
from widelimit.kernels.model.functions.pieces import pieces
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError

_PROMISE, _ROUNDING = 1e-9, 2e-15  # of the diagonal
_MOST_VALUES = 10**8  # of phi, in one integral: a few seconds
_VALUES_AT_ONCE = 2**18
_BENDS = np.array([-9, -3, -1, 1, 3, 9])


class Integral(NamedTuple):
    value: float
    error: float  # an estimate of its distance from the truth


def diagonal(function: sp.Expr, k11: float, k22: float) -> float:
    """sqrt(E phi(u)^2 E phi(v)^2), which bounds the expectation and is the unit of its error."""
    return math.prod(mesh.fitted(function, math.sqrt(k)).norm for k in (k11, k22))


def checked(function: sp.Expr, k11: float, k12: float, k22: float) -> Integral:
    """The expectation, for a user: with a warning if its error is more than is promised."""
    found, scale = expectation(function, k11, k12, k22), diagonal(function, k11, k22)
    if not math.isfinite(found.value):
        raise InputError(
            f"at variance {max(k11, k22):.3g} the activation overflows float64, or has no real "
            "value. Use smaller variances"
        )
    if found.error > _PROMISE * scale:
        warnings.warn(
            f"at variance {max(k11, k22):.3g} the activation is too rough for quadrature, which "
            f"may be off by {found.error / scale:.0e} of the diagonal. Smaller variances, or a "
            "smoother activation, do better",
            AccuracyWarning,
            stacklevel=3,
        )
    return found


def expectation(function: sp.Expr, k11: float, k12: float, k22: float) -> Integral:
    """E[phi(u) phi(v)], with u = first z and v = second (cosine z + sine w)."""
    first, second = math.sqrt(max(k11, k22)), math.sqrt(min(k11, k22))
    of_u, of_v = mesh.fitted(function, first), mesh.fitted(function, second)
    scale = of_u.norm * of_v.norm
    if not scale < math.inf:
        return Integral(math.inf, math.inf)
    unresolved = (of_u.error + of_v.error + _ROUNDING * max(of_u.spread, of_v.spread)) * scale
    if scale == 0 or k11 == k12 == k22:
        return Integral(scale, unresolved)

    cosine, sine = 0.0, 1.0
    if second:
        cosine = min(max(k12 / first / second, -1), 1)
        square = 1 - Fraction(k12) ** 2 / Fraction(k11) / Fraction(k22)  # floats would cancel
        sine = math.sqrt(max(float(square), 0))
    reach = max(of_u.reach, of_v.reach)
    ends = _outer_ends(function, of_u.cuts / first, of_v, second, cosine, sine, reach)
    inner_nodes = len(panels.NODES) * (len(of_v.cuts) + of_v.reach) if sine and second else 1
    most = min(int(_MOST_VALUES / inner_nodes / 6 / len(panels.NODES)), 2**15)
    if len(ends) > 2 * most:
        return Integral(0, scale)

    def given_z(z: Array) -> Array:
        """The mean of phi(v) over w."""
        if not second:
            return np.full_like(z, faithful.at_zero(function))
        if not sine:
            return faithful.values(function, second * cosine * z, second)
        cuts = (of_v.cuts / second - cosine * z[:, None]) / sine
        w, weights = panels.normal_rule(cuts, of_v.reach, mesh.FINE.width)
        v = cosine * z[:, None] + sine * w
        weights[np.abs(v) > of_v.reach] = 0  # there it has no mass, and may overflow
        values = faithful.values(function, second * v, second)
        return np.asarray(panels.weighted(values, weights).sum(axis=1))

    def integrand(points: Array) -> Array:
        z = points.ravel()
        parts = np.array_split(z, 1 + int(len(z) * inner_nodes // _VALUES_AT_ONCE))
        root = np.exp(-z * z / 4) / (2 * math.pi) ** 0.25
        within_u = root * (np.abs(z) < of_u.reach)
        left = panels.weighted(faithful.values(function, first * z, first), within_u)
        within_v = root * (np.abs(cosine * z) < of_v.reach)
        right = panels.weighted(np.concatenate([given_z(part) for part in parts]), within_v)
        return np.asarray(left / of_u.norm * (right / of_v.norm)).reshape(1, *points.shape)

    found = panels.refined(integrand, ends, mesh.FINE.tolerance, most, floor=1)
    value, error = float(found.integrals.sum()), float(found.errors.sum())
    return Integral(value * scale, error * scale + unresolved)


def _outer_ends(
    function: sp.Expr,
    own: Array,
    of_v: mesh.Mesh,
    second: float,
    cosine: float,
    sine: float,
    reach: float,
) -> Array:
    """Of panels in z. Averaged over w, a kink of phi(v) is a bend of width `sine`."""
    ends = [panels.evenly(reach, mesh.FINE.width), own]
    if sine < 0.25:
        bends = np.array(pieces(function).edges, float)[:, None] / second + sine * _BENDS
        ends.append(np.append(of_v.cuts / second, bends) / cosine)
    return np.unique(np.clip(np.concatenate(ends), -reach, reach))
