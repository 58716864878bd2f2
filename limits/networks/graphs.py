"""The finite layer for graphs. A sparse adjacency stays sparse."""

import importlib
from typing import Any

import numpy as np
from scipy import sparse

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.steps import Place, RunState, Shape, Step, meaning


@meaning(nn.Aggregate)
def aggregate(layer: nn.Aggregate, place: Place) -> tuple[Step, Shape]:
    """z[a] -> the weighted sum of z over the nodes that a reads."""

    def step(y: Array, run: RunState) -> Array:
        if run.adjacencies is None:
            raise InputError(f"{place.labelled.label} needs graphs, but these inputs are arrays")
        if layer not in run.aggregators:
            run.aggregators[layer] = _where(y, aggregator(layer, _side_by_side(run.adjacencies)))
        matrix = run.aggregators[layer]
        # In a tangent pass, the slopes are as many graphs again.
        by_node = y.reshape(-1, matrix.shape[0], y.shape[3]).swapaxes(0, 1)
        sums: Array = matrix @ by_node.reshape(len(by_node), -1)
        return sums.reshape(by_node.shape).swapaxes(0, 1).reshape(y.shape)

    return step, place.shape


def aggregator(layer: nn.Aggregate, adjacency: Any) -> Any:
    """The sparse matrix by which the layer multiplies the nodes."""
    if layer.self_loops:
        adjacency = adjacency + sparse.eye_array(adjacency.shape[0])
    if layer.normalize == "none":
        return adjacency
    matrix = sparse.csr_array(adjacency, copy=True)
    degrees = matrix.sum(axis=1)
    of_reader = np.repeat(degrees, np.diff(matrix.indptr))
    if layer.normalize == "mean":
        matrix.data /= of_reader
        return matrix
    of_read = degrees[matrix.indices]  # in a directed graph, that may be 0
    divisors = np.sqrt(of_reader) * np.sqrt(of_read)
    matrix.data = np.divide(matrix.data, divisors, np.zeros(len(divisors)), where=of_read > 0)
    return matrix


def _side_by_side(adjacencies: list[Any]) -> Any:
    """One graph that has these, all of one size, as its parts."""
    nodes = adjacencies[0].shape[0]
    weights = np.concatenate([each.data for each in adjacencies])
    columns = np.concatenate([each.indices for each in adjacencies])
    firsts = np.repeat(nodes * np.arange(len(adjacencies)), [each.nnz for each in adjacencies])
    in_rows = np.diff([each.indptr for each in adjacencies], axis=1)
    starts = np.append(0, np.cumsum(in_rows))
    return sparse.csr_array((weights, columns + firsts, starts), shape=(in_rows.size,) * 2)


def _where(y: Array, matrix: Any) -> Any:
    """The matrix, on the device of `y` and in its dtype."""
    matrix = matrix.astype(y.dtype)
    if devices.of(y) is np:
        return matrix
    return importlib.import_module("cupyx.scipy.sparse").csr_matrix(sparse.csr_matrix(matrix))
