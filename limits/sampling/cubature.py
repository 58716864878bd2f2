"""The exact mean of a finite network's kernels over its weights, where they are polynomials.

A rule of degree 5 gives the Gaussian mean of any polynomial up to that degree from O(d^2) points
(Stroud 1971). Each point is one explicit network, so the result has no noise, and takes nothing
from the kernels' rules.
"""

import functools
from typing import NamedTuple

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork, conditional_kernels
from widelimit.limits.networks.tangent import FiniteTangent

_POINTS_IN_A_BATCH = 1024


class Rule(NamedTuple):
    """sum_i weights[i] f(points[i]) is the mean of f over standard normals."""

    points: Array  # (count, dimension)
    weights: Array  # (count,)


def degree_3(dimension: int) -> Rule:
    """The points with one coordinate of +-sqrt(dimension)."""
    axes = np.sqrt(dimension) * np.eye(dimension)
    return Rule(np.vstack([axes, -axes]), np.full(2 * dimension, 1 / (2 * dimension)))


def degree_5(dimension: int) -> Rule:
    """The origin, and the points with one or two coordinates of +-sqrt(3)."""
    axes = np.sqrt(3) * np.eye(dimension)
    first, second = np.triu_indices(dimension, 1)
    pairs = np.vstack([axes[first] + axes[second], axes[first] - axes[second]])
    points = np.vstack([np.zeros(dimension), axes, -axes, pairs, -pairs])
    weights = [1 + dimension * (dimension - 7) / 18, (4 - dimension) / 18, 1 / 36]
    return Rule(points, np.repeat(weights, [1, 2 * dimension, 2 * len(pairs)]))


def mean_kernels(
    network: FiniteNetwork, x: Array, quartic_layers: int, nominal_width: int | None = None
) -> tuple[Array, Array]:
    """E K_n and E Theta_n, the means of the finite NNGP kernel and NTK over all the weights.

    Args:
        network: It ends in a dense layer, and has no dropout.
        x: The inputs, (count, *pixels, channels).
        quartic_layers: So many of the first layers with weights lie side by side before a
            quadratic activation, so the kernels are quartic in their weights together. The later
            layers must be linear.
        nominal_width: For the standard parameterisation: see `FiniteTangent`.

    Returns:
        The two means, each (rows, rows).
    """
    *sizes, readout = network.normals_by_layer
    groups = [sum(sizes[:quartic_layers]), *sizes[quartic_layers:]]
    # Each normal has a partner, the direction in which it moves for the NTK.
    rules = [degree_5(2 * groups[0]), *(degree_3(2 * size) for size in groups[1:])]
    counts = [len(rule.weights) for rule in rules]
    every_point = np.indices(counts).reshape(len(rules), -1)

    finite_tangent = FiniteTangent(network, nominal_width)
    size = len(x) * network.rows_per_input
    kernel = np.zeros((size, size))
    tangent = np.zeros((size, size))
    for start in range(0, every_point.shape[1], _POINTS_IN_A_BATCH):
        rows = every_point[:, start : start + _POINTS_IN_A_BATCH]
        chosen = [Rule(r.points[at], r.weights[at]) for r, at in zip(rules, rows, strict=True)]
        weights = functools.reduce(np.multiply, (rule.weights for rule in chosen))
        unused = np.zeros((len(weights), readout))  # K_n has the final layer integrated out
        normals = np.hstack([*(rule.points[:, 0::2] for rule in chosen), unused])
        direction = np.hstack([*(rule.points[:, 1::2] for rule in chosen), unused])
        kernels = conditional_kernels(network, network.forward(x, normals).features)
        kernel += np.tensordot(weights, kernels, 1)
        tangents = finite_tangent.estimates(x, normals, direction, kernels)
        tangent += np.tensordot(weights, tangents, 1)
    return kernel, tangent
