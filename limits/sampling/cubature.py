"""The exact mean of a finite network's kernels over its weights, where they are polynomials.

A rule of degree 5 gives the Gaussian mean of any polynomial up to that degree from O(d^2) points.
Each point is one explicit network, so the result has no noise, and takes nothing from the kernels'
rules.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork, conditional_kernels
from widelimit.limits.networks.tangent import FiniteTangent

_POINTS_IN_A_BATCH = 1024


class Cubature(NamedTuple):
    """sum_i weights[i] f(points[i]) is the mean of f over standard normals."""

    points: Array  # (count, dimension)
    weights: Array  # (count,)


def degree_2(dimension: int) -> Cubature:
    """The vertices of a regular simplex, on the sphere of radius sqrt(dimension)."""
    count = dimension + 1
    return Cubature(np.sqrt(count) * linalg.helmert(count).T, np.full(count, 1 / count))


def degree_5(dimension: int) -> Cubature:
    """The origin, and the directions of a simplex's vertices and of its edges' midpoints.

    Those lie on the sphere of radius sqrt(dimension + 2), each with its opposite. The dimension
    must be 2 or more.
    """
    vertices = degree_2(dimension).points
    first, second = np.triu_indices(len(vertices), 1)
    directions = np.vstack([vertices, vertices[first] + vertices[second]])
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    on_sphere = np.sqrt(dimension + 2) * directions / lengths

    divisor = ((dimension + 1) * (dimension + 2)) ** 2
    of_vertex = dimension**2 * (7 - dimension) / (2 * divisor)
    of_midpoint = 2 * (dimension - 1) ** 2 / divisor
    weights = np.repeat([of_vertex, of_midpoint], [len(vertices), len(first)])
    return Cubature(
        np.vstack([np.zeros(dimension), on_sphere, -on_sphere]),
        np.concatenate([[2 / (dimension + 2)], weights, weights]),
    )


def mean_kernels(
    network: FiniteNetwork, x: Array, quartic_layers: int, nominal_width: int | None = None
) -> tuple[Array, Array]:
    """E K_n and E Theta_n, the means of the finite NNGP kernel and NTK over all the weights.

    Args:
        network: It ends in a dense layer, and has no dropout.
        x: The inputs, as `FiniteNetwork.forward` takes them.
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
    rules = [degree_5(2 * groups[0]), *(degree_2(2 * size) for size in groups[1:])]
    counts = [len(rule.weights) for rule in rules]
    every_point = np.indices(counts).reshape(len(rules), -1)

    finite_tangent = FiniteTangent(network, nominal_width)
    kernel = tangent = np.zeros(())
    for start in range(0, every_point.shape[1], _POINTS_IN_A_BATCH):
        rows = every_point[:, start : start + _POINTS_IN_A_BATCH]
        chosen = [Cubature(r.points[at], r.weights[at]) for r, at in zip(rules, rows, strict=True)]
        weights = functools.reduce(np.multiply, (rule.weights for rule in chosen))
        unused = np.zeros((len(weights), readout))  # K_n has the final layer integrated out
        normals = np.hstack([*(rule.points[:, 0::2] for rule in chosen), unused])
        direction = np.hstack([*(rule.points[:, 1::2] for rule in chosen), unused])
        kernels = conditional_kernels(network.bias_var, network.forward(x, normals).features)
        kernel = kernel + np.tensordot(weights, kernels, 1)
        tangents = finite_tangent.estimates(finite_tangent.factors(x, normals, direction))
        tangent = tangent + np.tensordot(weights, tangents, 1)
    return kernel, tangent
