"""Gaussian expectations by Gauss-Legendre panels, split at the kinks. Slow, and good to 1e-13."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.activations import on_arrays
from widelimit.kernels.expectations.pieces import pieces
from widelimit.kernels.inputs import Array

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
GRADED = np.array([0, *(sign * 2.0**power for power in range(7) for sign in (-1, 1))])
_ACCURACY = 1e-13


class Integral(NamedTuple):
    value: float
    error: float  # the change from the next coarser and shorter grid


def normal_rule(edges: Array, reach: float, width: float) -> tuple[Array, Array]:
    """Nodes and weights for E f(z), z ~ N(0, 1), with panels that also end at each row's edges."""
    even = np.linspace(-reach, reach, 2 * math.ceil(reach / width) + 1)
    even = np.broadcast_to(even, (*edges.shape[:-1], len(even)))
    ends = np.sort(np.concatenate([even, np.clip(edges, -reach, reach)], axis=-1))
    half = np.diff(ends)[..., None] / 2
    z = (ends[..., :-1, None] + half * (1 + _NODES)).reshape(*edges.shape[:-1], -1)
    return z, (half * _WEIGHTS).reshape(z.shape) * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def weighted(values: Array, weights: Array) -> Array:
    """An empty panel has its nodes on an edge, where the function may have no value."""
    with np.errstate(all="ignore"):
        return np.where(weights > 0, values * weights, 0)


@functools.lru_cache(256)
def kinks(function: sp.Expr) -> Array:
    """The function's edges, with panels that shrink towards any where it is singular."""
    split = pieces(function)
    edges = np.array(split.edges, float)
    singular = [split.jump(number, 1) is None for number in range(min(len(edges), 4))]
    near = edges[: len(singular)][singular, None] + np.outer([-1, 1], 4.0 ** -np.arange(22)).ravel()
    return np.concatenate([edges, near.ravel()])


def expectation(function: sp.Expr, k11: float, k12: float, k22: float) -> Integral:
    """E[phi(u) phi(v)]."""
    phi, edges = on_arrays(function), kinks(function)
    features = np.union1d(edges, GRADED)
    first, second = math.sqrt(max(k11, k22)), math.sqrt(min(k11, k22))
    cosine = min(max(k12 / first / second, -1), 1) if second else 1
    sine = 0 if abs(k12) == k11 == k22 else math.sqrt((1 - cosine) * (1 + cosine))

    def on_grid(reach: float, width: float) -> tuple[float, float]:
        with np.errstate(all="ignore"):
            # Averaged over the part of v that u leaves open, a kink is a bend of width `sine`.
            bends = np.array(pieces(function).edges, float)[:8, None] / second + sine * GRADED[:9]
            outer = np.append(features / first, np.append(features / second, bends) / cosine)
            z, weights = normal_rule(np.unique(outer[np.isfinite(outer)]), reach, width)
            if sine:
                inner = (features / second - cosine * z[:, None]) / sine
                w, inner_weights = normal_rule(inner, reach, width)
                values = phi(second * (cosine * z[:, None] + sine * w))
                given_u = weighted(values, inner_weights).sum(axis=1)
            else:
                given_u = phi(second * cosine * z)
            terms = weighted(phi(first * z) * given_u, weights)
            return float(terms.sum()), float(np.abs(terms).sum())

    return _refined(on_grid)


def _refined(on_grid: Callable[[float, float], tuple[float, float]]) -> Integral:
    value, _ = on_grid(9, 3)
    for reach, width in ((10, 1.7), (14, 0.7), (22, 0.3)):
        coarse, (value, size) = value, on_grid(reach, width)
        if abs(value - coarse) <= _ACCURACY * size:
            break
    return Integral(value, abs(value - coarse))
