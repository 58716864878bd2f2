"""Gauss-Legendre panels: a fixed rule for the normal density, and an adaptive one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array

NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_HALVES = np.concatenate([NODES, (NODES - 1) / 2, (NODES + 1) / 2])
_HALVINGS = 120
_NARROWEST = 1e-12  # of a panel's distance from 0; its nodes are still distinct


class Panels(NamedTuple):
    """All but the ends have a row for each integrand."""

    low: Array
    high: Array
    integrals: Array
    sizes: Array  # the integrals of the absolute value
    errors: Array


def evenly(reach: float, width: float) -> Array:
    """Ends of panels from -reach to reach, one of which is 0."""
    half = np.linspace(0, reach, math.ceil(reach / width) + 1)
    return np.concatenate([-half[:0:-1], half])


def nodes(low: Array, high: Array) -> Array:
    """The Gauss-Legendre nodes of each panel, along a new last axis."""
    return np.asarray((low + high)[..., None] / 2 + (high - low)[..., None] / 2 * NODES)


def root_rule(cuts: Array, reach: float, width: float) -> tuple[Array, Array]:
    """Nodes, and the roots of the weights, for E f(z) with z ~ N(0, 1).

    Panels also end at each row of `cuts`. The roots stay in range where the weights would not.
    """
    even = evenly(reach, width)
    even = np.broadcast_to(even, (*cuts.shape[:-1], len(even)))
    ends = np.sort(np.concatenate([even, np.clip(cuts, -reach, reach)], axis=-1))
    z = nodes(ends[..., :-1], ends[..., 1:]).reshape(*cuts.shape[:-1], -1)
    roots = np.sqrt(np.diff(ends) / math.sqrt(8 * math.pi))[..., None] * np.sqrt(_WEIGHTS)
    return z, roots.reshape(z.shape) * np.exp(-z * z / 4)


def normal_rule(cuts: Array, reach: float, width: float) -> tuple[Array, Array]:
    """The same nodes, with the weights themselves."""
    z, roots = root_rule(cuts, reach, width)
    return z, roots**2


def weighted(values: Array, weights: Array) -> Array:
    """values * weights, but 0 in an empty panel, which lies on an edge and may have no value."""
    with np.errstate(all="ignore"):
        return np.where(weights > 0, values * weights, 0)


def refined(
    integrands: Callable[[Array], Array],
    ends: Array,
    tolerance: float,
    most: int,
    floor: float = 0,
) -> Panels:
    """Halve each panel until that changes no integral by more than `tolerance` of its whole size.

    `integrands` adds a first axis to its points. A size counts as at least `floor`. At `most`
    panels the halving stops, and the errors say how far it got.
    """
    low, high = ends[:-1], ends[1:]
    finished: list[Panels] = []
    settled_size = 0.0
    count = len(low)
    for halving in range(_HALVINGS + 1):
        middle, half = (low + high) / 2, (high - low) / 2
        values = integrands(middle[:, None] + half[:, None] * _HALVES)
        values = values.reshape(len(values), len(low), 3, len(NODES))
        sums = values @ _WEIGHTS * half[:, None]
        integrals = (sums[..., 1] + sums[..., 2]) / 2
        sizes = (np.abs(values[:, :, 1:]) @ _WEIGHTS).mean(axis=-1) * half
        errors = np.abs(sums[..., 0] - integrals)
        whole_size = np.maximum(settled_size + sizes.sum(axis=1, keepdims=True), floor)
        coarse = (errors > tolerance * whole_size).any(axis=0)
        count += int(np.count_nonzero(coarse))
        stuck = coarse & ((half < _NARROWEST * np.abs(middle)) | (halving == _HALVINGS))
        stuck |= coarse & (count > most)
        errors[:, stuck] *= 10  # convergence is slow there, so one change understates the rest
        done = ~coarse | stuck
        finished.append(Panels(*(a[..., done] for a in (low, high, integrals, sizes, errors))))
        settled_size = settled_size + sizes[:, done].sum(axis=1, keepdims=True)
        low, high = np.append(low[~done], middle[~done]), np.append(middle[~done], high[~done])
        if not len(low):
            break
    return Panels(*(np.concatenate(parts, axis=-1) for parts in zip(*finished, strict=True)))
