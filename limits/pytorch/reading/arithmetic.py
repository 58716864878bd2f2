"""Sums, products and matrix products, whose meaning depends on what their operands hold."""

from typing import Any

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading import arrangement, attention, weighted
from widelimit.limits.pytorch.reading.calls import Call, Operand, common_value
from widelimit.limits.pytorch.reading.graph import Graph, Node


def scaled(graph: Graph, node: Node, factor: float) -> Node:
    return node if factor == 1 else graph.after(node, nn.Scale(factor))


def _times(graph: Graph, labels: Array, factor: float) -> Array:
    if attention.holds_scores(graph, labels):
        return attention.scaled(graph, labels, factor)
    (node,), within = arrangement.aligned(graph, [labels])
    return graph.starts[scaled(graph, node, factor)] + within


def _varies(graph: Graph, operand: Operand) -> bool:
    """Whether it depends on the input."""
    return operand.labels is not None and not weighted.is_parameter(graph, operand)


def _broadcast(operand: Operand, call: Call) -> Operand:
    values, labels = operand
    shape = call.result.shape
    return Operand(
        values.expand(shape) if torch.is_tensor(values) else values,
        None if labels is None else np.broadcast_to(labels, shape),
    )


def _larger_first(graph: Graph, terms: list[tuple[Operand, float]]) -> list[tuple[Operand, float]]:
    """The first then depends on the input if any does, and is not broadcast if any is not."""

    def rank(term: tuple[Operand, float]) -> tuple[bool, int]:
        operand, _ = term
        return _varies(graph, operand), 0 if operand.labels is None else operand.labels.size

    return sorted(terms, key=rank, reverse=True)


def add(graph: Graph, call: Call) -> Array:
    """`add`, `sub` and `rsub`."""
    alpha = call["alpha"]
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[call.name]
    terms = list(zip([call.operand("self"), call.operand("other")], signs, strict=True))
    (first, factor), (second, other_factor) = _larger_first(graph, terms)
    if not _varies(graph, first):
        raise InputError("it adds to a parameter")
    first, second = _broadcast(first, call), _broadcast(second, call)
    assert first.labels is not None
    if second.labels is not None and _varies(graph, second):
        nodes, within = arrangement.aligned(graph, [first.labels, second.labels])
        summands = scaled(graph, nodes[0], factor), scaled(graph, nodes[1], other_factor)
        return graph.starts[graph.joined(nn.Sum, summands)] + within
    labels = first.labels if factor == 1 else _times(graph, first.labels, factor)
    added = Operand(other_factor * second.values, second.labels)
    if attention.holds_scores(graph, labels):
        return attention.plus_mask(graph, labels, added)
    if second.labels is not None:
        return weighted.plus_parameter(graph, labels, added)
    return _plus_constant(graph, labels, added.values)


def _plus_constant(graph: Graph, labels: Array, values: Any) -> Array:
    shift = common_value(values)
    if shift is None:
        raise InputError(
            "it adds a fixed table, such as sinusoidal positions. Only a number or a learned "
            "parameter is read"
        )
    if shift == 0:
        return labels
    node, within = arrangement.units(graph, labels)
    return graph.starts[graph.after(node, nn.Activation(f"x + {shift!r}"))] + within


def multiply(graph: Graph, call: Call) -> Array:
    terms = [(call.operand("self"), 1.0), (call.operand("other"), 1.0)]
    first, second = (operand for operand, _ in _larger_first(graph, terms))
    labels = _broadcast(first, call).labels
    assert labels is not None
    if _varies(graph, second):
        others = _broadcast(second, call).labels
        assert others is not None
        nodes, within = arrangement.aligned(graph, [labels, others])
        return graph.starts[graph.joined(nn.Product, nodes)] + within
    if not _varies(graph, first):
        return _scaled_parameter(labels, second)
    return _times(graph, labels, _factor(second))


def divide(graph: Graph, call: Call) -> Array:
    call.require(rounding_mode=None)
    dividend, divisor = _broadcast(call.operand("self"), call), call.operand("other")
    if dividend.labels is None or _varies(graph, divisor):
        raise InputError("it divides by a value that is not constant")
    if not _varies(graph, dividend):
        return _scaled_parameter(dividend.labels, divisor)
    if _factor(divisor) == 0:
        raise InputError("it divides by 0")
    return _times(graph, dividend.labels, 1 / _factor(divisor))


def negate(graph: Graph, call: Call) -> Array:
    if weighted.is_parameter(graph, call.operand("self")):
        return call.labels()
    return _times(graph, call.labels(), -1)


def _scaled_parameter(labels: Array, factor: Operand) -> Array:
    """It keeps its labels. The factor is found from the values, by the layer that uses them."""
    if factor.labels is not None:
        raise InputError("it multiplies parameters together")
    return labels


def _factor(operand: Operand) -> float:
    factor = common_value(operand.values)
    if factor is None:
        raise InputError("its factors differ between units, and only a common one is read")
    return factor


def matrix_product(graph: Graph, call: Call) -> Array:
    """`matmul`, `mm` and `bmm`: a dense layer, or one of the two products of attention."""
    left, right = map(call.operand, call.given[:2])
    none = Operand(None, None)
    if _varies(graph, left) and _varies(graph, right):
        return attention.product(graph, call.labels(left.values), call.labels(right.values))
    if min(left.values.ndim, right.values.ndim) < 2:
        raise InputError("it multiplies by a vector, and not by a matrix")
    if _varies(graph, left):
        weight = weighted.transposed(_one_matrix(right))
        return weighted.dense(graph, call.labels(), weight, none)
    columns = call.labels(right.values).swapaxes(-1, -2)
    return weighted.dense(graph, columns, _one_matrix(left), none).swapaxes(-1, -2)


def _one_matrix(operand: Operand) -> Operand:
    """`einsum` gives a matrix leading axes, along which it is the same."""
    values, labels = operand
    if labels is None:
        return operand
    first = (0,) * (labels.ndim - 2)
    if (labels != labels[first]).any():
        raise InputError("it has a matrix of weights for each input, pixel or group")
    return Operand(values[first], labels[first])


def dropout(graph: Graph, call: Call) -> Array:
    labels = call.labels()
    if not call["train"] or call["p"] == 0:
        return labels
    if attention.holds_scores(graph, labels):
        attention.caution_of_dropout(graph)
        return labels
    node, within = arrangement.units(graph, labels)
    return graph.starts[graph.after(node, nn.Dropout(call["p"]), mark=object())] + within
