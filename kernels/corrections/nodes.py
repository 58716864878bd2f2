"""Quadrature rules over two units, for many covariances at once, on the activation's own mesh.

The units are u = larger z and v = smaller (cosine z + sine w), with z and w standard normal.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, mesh, panels
from widelimit.kernels.model.functions.pieces import is_scale_free, pieces
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

USUAL = 25_000  # about as many nodes as a rule has
ACCURACY = 1e-6
PARALLEL = 1e-10  # sine^2 below which two units are multiples of each other
_MOST = 10**8  # nodes for one covariance
_AT_ONCE = 2**19
_MESHES = 4  # in each octave of the variance
_FARTHEST = 37  # standard deviations, where the weights underflow
_VANISHING = 1e-50  # the norm of a unit that fires only further out than that
_BENDS = np.array([-3.0, 3.0])


class Polar(NamedTuple):
    """Two units' standard deviations, and the angle whose cosine is their correlation."""

    larger: Array
    smaller: Array
    cosine: Array
    sine: Array


class Nodes(NamedTuple):
    """Each broadcasts to (rows, nodes in z, nodes in w)."""

    z: Array
    w: Array
    first: Array  # phi(u)
    second: Array  # phi(v)
    weights: Array


def polar(covariances: Array) -> Polar:
    """Of each row (k11, k12, k22)."""
    first, second = np.sqrt(np.maximum(covariances[:, ::2], 0)).T
    cosine = np.divide(
        covariances[:, 1], first * second, out=np.ones_like(first), where=first * second > 0
    )
    apart = (1 - cosine) * (1 + cosine) > PARALLEL
    cosine = np.where(apart, cosine, np.sign(cosine))
    sine = np.sqrt((1 - cosine) * (1 + cosine))
    return Polar(np.maximum(first, second), np.minimum(first, second), cosine, sine)


def in_parts(function: sp.Expr, covariances: Array) -> Iterator[Nodes]:
    """A rule for each row that is exact enough for fourth powers of phi."""
    larger, smaller, cosine, sine = (part[:, None] for part in polar(covariances))
    own, own_reach = _meshes(function, larger)
    other, other_reach = _meshes(function, smaller)
    reach = max(own_reach, other_reach)
    width = mesh.FOURTH.width
    with np.errstate(all="ignore"):
        other = other / smaller
        cuts = [own / larger, other / cosine]
        if sine.any():  # averaged over w, a kink is a bend of width `sine`
            kinks = np.union1d(np.array(pieces(function).edges, float), [0])
            cuts += [(kinks / smaller + side * sine) / cosine for side in _BENDS]
        all_z, outer_weights = panels.normal_rule(np.nan_to_num(np.hstack(cuts)), reach, width)
    across = len(panels.NODES) * (other.shape[1] + len(panels.evenly(other_reach, width)))
    each = all_z.shape[1] * (across if sine.any() else 1)
    if each > _MOST:
        raise _unresolved(function, float(larger.max()), "varies too fast")

    for part in np.array_split(np.arange(all_z.shape[1]), 1 + each * len(all_z) // _AT_ONCE):
        z, weights = all_z[:, part, None], outer_weights[:, part, None]
        w = np.zeros_like(z)
        if sine.any():
            with np.errstate(all="ignore"):
                inner = (other[:, None] - cosine[..., None] * z) / sine[..., None]
            w, inner_weights = panels.normal_rule(np.nan_to_num(inner), other_reach, width)
            weights = weights * inner_weights
        along = cosine[..., None] * z + sine[..., None] * w
        # Beyond its reach a unit has no mass, and phi may overflow.
        first = _values(function, larger, np.clip(z, -own_reach, own_reach))
        second = _values(function, smaller, np.clip(along, -other_reach, other_reach))
        yield Nodes(z, w, first, second, weights)


def _values(function: sp.Expr, sds: Array, z: Array) -> Array:
    rows = zip(sds[:, 0].tolist(), z, strict=True)
    return np.stack([faithful.values(function, sd * row, sd) for sd, row in rows])


def _meshes(function: sp.Expr, sds: Array) -> tuple[Array, float]:
    """The cuts for each standard deviation, padded with zeros, and the longest reach."""
    if is_scale_free(function):
        return np.zeros_like(sds), mesh.fitted(function, 1, mesh.FOURTH).reach
    with np.errstate(all="ignore"):
        rounded = 2 ** (np.ceil(np.log2(sds[:, 0]) * 2 * _MESHES) / (2 * _MESHES))
    if not np.isfinite(rounded).all():
        raise _unresolved(function, math.inf, "overflows")
    fitted = [mesh.fitted(function, sd, mesh.FOURTH) for sd in rounded.tolist()]
    cuts = np.zeros((len(fitted), max(len(each.cuts) for each in fitted)))
    for row, sd, each in zip(cuts, rounded.tolist(), fitted, strict=True):
        if each.reach > _FARTHEST and each.norm < _VANISHING:
            continue
        if each.reach > _FARTHEST:
            raise _unresolved(function, sd, "overflows")
        if each.error > ACCURACY:
            raise _unresolved(function, sd, "varies too fast, or has no fourth moment,")
        row[: len(each.cuts)] = each.cuts
    return cuts, min(max(each.reach for each in fitted), _FARTHEST)


def _unresolved(function: sp.Expr, sd: float, fault: str) -> InputError:
    return InputError(
        f"the activation {shown(str(function))} {fault} at variance {sd * sd:.3g}, for the 1/n "
        "theory. Bring the inputs and variances nearer to 1, or measure the bias with monte_carlo"
    )
