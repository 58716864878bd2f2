"""E[phi(u) phi(v)] on a whole grid of variances and correlations, by one rule in polar coordinates.

The lines u = 0 and v = 0 cut the plane into four wedges, in each of which phi is smooth if its only
kink is at 0. The rule is the same for all variances, so a wedge's sums are one matrix product.
It does not adapt to phi: whoever uses it must check it.
"""

import math

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful
from widelimit.kernels.support.arrays import Array, slices

_REACH = 8.5  # standard deviations
_WEDGES_AT_ONCE = 8


def expectations(function: sp.Expr, variances: Array, correlations: Array, nodes: int) -> Array:
    """At the `correlations` and at their negatives, as (2, variances, variances, correlations).

    Args:
        function: phi, an expression in x.
        variances: Those of u, and of v.
        correlations: From 0 to 1.
        nodes: How many the rule has along the radius, and across a wedge.
    """
    # The wedges in which u and v have one sign, and then those in which they differ.
    openings = np.concatenate([np.arccos(-correlations), np.arccos(correlations)])
    parts = slices(0, len(openings), _WEDGES_AT_ONCE)
    found = [_in_wedges(function, np.sqrt(variances), openings[part], nodes) for part in parts]
    alike, unlike = (np.split(np.concatenate(each), 2) for each in zip(*found, strict=True))
    return np.moveaxis(np.stack([alike[0] + unlike[1], alike[1] + unlike[0]]), 1, -1)


def _in_wedges(function: sp.Expr, sds: Array, openings: Array, nodes: int) -> tuple[Array, Array]:
    """For each opening, the integrals over two such wedges: with equal signs, and with opposite.

    At the angle a from one edge, |u| = r sin(a) and |v| = r sin(opening - a) in their units.
    """
    t, weights = np.polynomial.legendre.leggauss(nodes)
    t, weights = (1 + t) / 2, weights / 2
    # Nodes crowd toward the edges and the apex, where phi's detail lies at large variance.
    shares, across = t**2 * (3 - 2 * t), weights * 6 * t * (1 - t)
    radii = _REACH * t**2
    along = weights * 2 * _REACH * t * radii * np.exp(-(radii**2) / 2) / (2 * math.pi)
    sizes = np.sin(openings[:, None] * shares)[:, :, None] * radii
    roots = np.sqrt(openings[:, None, None] * across[:, None] * along)

    def rows(sign: int) -> Array:
        """(openings, variances, angles, radii)."""
        values = [faithful.values(function, sign * sd * sizes, sd) * roots for sd in sds.tolist()]
        return np.stack(values, axis=1)

    def sums(first: Array, second: Array) -> Array:
        shape = len(openings), len(sds), -1
        return np.asarray(first.reshape(shape) @ second[:, :, ::-1].reshape(shape).swapaxes(1, 2))

    with np.errstate(all="ignore"):
        positive, negative = rows(1), rows(-1)
        crossed = sums(positive, negative)
        alike = sums(positive, positive) + sums(negative, negative)
        return alike, crossed + crossed.swapaxes(1, 2)
