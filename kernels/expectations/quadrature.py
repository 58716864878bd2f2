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

_PROMISE = 1e-9  # of the diagonal
_ROUNDING = 2e-15
_MOST_VALUES = 10**8  # of phi, in one integral: a few seconds
_VALUES_AT_ONCE = 2**18
_BENDS = np.array([-9, -3, -1, 1, 3, 9])


class Integral(NamedTuple):
    """The `value` of an expectation, and an estimate of its absolute `error`."""

    value: float
    error: float


class Unit(NamedTuple):
    """A function of a centred Gaussian with that standard deviation."""

    function: sp.Expr
    sd: float

    @property
    def mesh(self) -> mesh.Mesh:
        """The panels that follow it."""
        return mesh.fitted(self.function, self.sd)

    def at(self, z: Array) -> Array:
        """Its values at so many standard deviations."""
        return faithful.values(self.function, self.sd * z, self.sd)


def diagonal(function: sp.Expr, k11: float, k22: float) -> float:
    """sqrt(E phi(u)^2 E phi(v)^2), which bounds the expectation and is the unit of its error."""
    return math.prod(mesh.fitted(function, math.sqrt(k)).norm for k in (k11, k22))


def checked(function: sp.Expr, k11: float, k12: float, k22: float) -> Integral:
    """The expectation, for a user: with a warning if its error is more than is promised."""
    found = expectation(function, k11, k12, k22)
    scale = diagonal(function, k11, k22)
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
    """E[phi(u) phi(v)], for centred Gaussians with covariance [[k11, k12], [k12, k22]]."""
    larger = Unit(function, math.sqrt(max(k11, k22)))
    smaller = Unit(function, math.sqrt(min(k11, k22)))
    bound = _bound(larger, smaller)
    if k11 == k12 == k22 or bound.value in (0, math.inf):
        return bound
    if smaller.sd == 0:
        return of_product(larger, smaller, cosine=0, sine=1)
    cosine = min(max(k12 / larger.sd / smaller.sd, -1), 1)
    square = 1 - Fraction(k12) ** 2 / Fraction(k11) / Fraction(k22)  # floats would cancel
    return of_product(larger, smaller, cosine, math.sqrt(max(float(square), 0)))


def of_product(first: Unit, second: Unit, cosine: float, sine: float) -> Integral:
    """E[phi(u) psi(v)], with u = first.sd z and v = second.sd (cosine z + sine w).

    z and w are standard normal. `first.sd` is positive. If `second.sd` is 0, `sine` is 1.
    """
    of_u, of_v = first.mesh, second.mesh
    scale, unresolved = _bound(first, second)
    if scale in (0, math.inf):
        return Integral(scale, unresolved)

    ends = _outer_ends(first, second, cosine, sine)
    inner_nodes = 1.0
    if sine and second.sd:
        inner_nodes = len(panels.NODES) * (len(of_v.cuts) + of_v.reach)
    most = min(int(_MOST_VALUES / inner_nodes / 6 / len(panels.NODES)), 2**15)
    if len(ends) > 2 * most:
        return Integral(0, scale)

    def integrand(points: Array) -> Array:
        z = points.ravel()
        parts = np.array_split(z, 1 + int(len(z) * inner_nodes // _VALUES_AT_ONCE))
        averaged = np.concatenate([_mean_given_z(second, cosine, sine, part) for part in parts])
        root = np.exp(-z * z / 4) / (2 * math.pi) ** 0.25
        within_u = np.where(np.abs(z) < of_u.reach, root, 0)
        within_v = np.where(np.abs(cosine * z) < of_v.reach, root, 0)
        left = panels.weighted(first.at(z), within_u)
        right = panels.weighted(averaged, within_v)
        return np.asarray(left / of_u.norm * (right / of_v.norm)).reshape(1, *points.shape)

    found = panels.refined(integrand, ends, mesh.FINE.tolerance, most, floor=1)
    value, error = float(found.integrals.sum()), float(found.errors.sum())
    return Integral(value * scale, error * scale + unresolved)


def _bound(first: Unit, second: Unit) -> Integral:
    """sqrt(E phi^2 E psi^2), with the error that the meshes leave in any integral."""
    of_u, of_v = first.mesh, second.mesh
    scale = of_u.norm * of_v.norm
    if not scale < math.inf:
        return Integral(math.inf, math.inf)
    relative = of_u.error + of_v.error + _ROUNDING * max(of_u.spread, of_v.spread)
    return Integral(scale, relative * scale)


def _mean_given_z(unit: Unit, cosine: float, sine: float, z: Array) -> Array:
    """The mean of psi(v) over w."""
    if not unit.sd:
        return np.full_like(z, faithful.at_zero(unit.function))
    if not sine:
        return unit.at(cosine * z)
    cuts = (unit.mesh.cuts / unit.sd - cosine * z[:, None]) / sine
    w, weights = panels.normal_rule(cuts, unit.mesh.reach, mesh.FINE.width)
    v = cosine * z[:, None] + sine * w
    weights[np.abs(v) > unit.mesh.reach] = 0  # there it has no mass, and may overflow
    return np.asarray(panels.weighted(unit.at(v), weights).sum(axis=1))


def _outer_ends(first: Unit, second: Unit, cosine: float, sine: float) -> Array:
    """Of panels in z. Averaged over w, a kink of psi(v) is a bend of width `sine`."""
    reach = max(first.mesh.reach, second.mesh.reach)
    ends = [panels.evenly(reach, mesh.FINE.width), first.mesh.cuts / first.sd]
    if sine < 0.25:
        edges = np.array(pieces(second.function).edges, float)
        bends = edges[:, None] / second.sd + sine * _BENDS
        ends.append(np.append(second.mesh.cuts / second.sd, bends) / cosine)
    return np.unique(np.clip(np.concatenate(ends), -reach, reach))
