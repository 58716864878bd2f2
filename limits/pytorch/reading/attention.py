"""Attention, as one operation or written out with products, a mask and a softmax."""

import math
from dataclasses import dataclass, replace

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading import arrangement, weighted
from widelimit.limits.pytorch.reading.calls import Call, Operand, common_value
from widelimit.limits.pytorch.reading.graph import BATCH, Graph, Node
from widelimit.limits.pytorch.reading.parameters import Entries, on_host

_BLOCKING = -1e4  # a score this low gets no weight, even once it is divided by a head's root


@dataclass(frozen=True, eq=False)
class Scores:
    """Products of queries and keys, on their way to being attention's weights.

    Attributes:
        queries: Their labels, as (inputs and heads, pixels, a head's channels).
        keys: The same.
        factor: What multiplies their products.
        allowed: Where no mask blocks them: (inputs and heads, pixels, pixels).
        is_normalised: Whether the softmax has been taken.
    """

    queries: Array
    keys: Array
    factor: float
    allowed: Array
    is_normalised: bool = False


def holds_scores(graph: Graph, labels: Array) -> bool:
    return isinstance(graph.ledger.only_source(labels)[0], Scores)


def _scores_in(graph: Graph, labels: Array, *, normalised: bool = False) -> Scores:
    scores, start = graph.ledger.only_source(labels)
    if not isinstance(scores, Scores):
        raise InputError("it is read only on the scores of attention")
    in_order = np.array_equal(labels.ravel(), np.arange(start, start + scores.allowed.size))
    if not in_order or labels.shape[-2:] != scores.allowed.shape[1:]:
        raise InputError("attention's scores have been reordered, cropped or repeated")
    if scores.is_normalised != normalised:
        side = "after" if scores.is_normalised else "without"
        raise InputError(f"it acts on attention's scores {side} their softmax")
    return scores


def _labelled(graph: Graph, scores: Scores, shape: tuple[int, ...]) -> Array:
    start = graph.ledger.add(scores, scores.allowed.size)
    return np.arange(start, start + scores.allowed.size).reshape(shape)


def _stacked(labels: Array) -> Array:
    return labels.reshape(-1, *labels.shape[-2:])


def product(graph: Graph, left: Array, right: Array) -> Array:
    """Queries times transposed keys, or attention's weights times values."""
    if left.ndim < 3 or left.shape[:-2] != right.shape[:-2]:
        raise InputError("a product of two values is read only in attention, head by head")
    if holds_scores(graph, left):
        scores = _scores_in(graph, left, normalised=True)
        return _attended(graph, scores, _stacked(right)).reshape(*left.shape[:-1], -1)
    shape = *left.shape[:-1], right.shape[-1]
    allowed = _stacked(np.ones(shape, bool))
    return _labelled(
        graph, Scores(_stacked(left), _stacked(right).swapaxes(1, 2), 1, allowed), shape
    )


def scaled(graph: Graph, labels: Array, factor: float) -> Array:
    scores = _scores_in(graph, labels)
    if factor <= 0:
        raise InputError("it multiplies attention's scores by a number that is not positive")
    return _labelled(graph, replace(scores, factor=scores.factor * factor), labels.shape)


def _masked(graph: Graph, labels: Array, allowed: Array) -> Array:
    scores = _scores_in(graph, labels)
    allowed = scores.allowed & _stacked(np.broadcast_to(allowed, labels.shape))
    return _labelled(graph, replace(scores, allowed=allowed), labels.shape)


def plus_mask(graph: Graph, labels: Array, mask: Operand) -> Array:
    """Scores plus a constant that is 0 where they are allowed."""
    values = np.asarray(mask.values) if np.isscalar(mask.values) else on_host(mask.values)
    if mask.labels is not None or not ((values == 0) | (values <= _BLOCKING)).all():
        raise InputError("it adds a bias to attention's scores, and only a mask is read")
    return _masked(graph, labels, values == 0)


def filled(graph: Graph, call: Call) -> Array:
    """`masked_fill` and `where`, which may put a mask on scores."""
    condition = call.operand("condition" if call.name == "where" else "mask")
    kept, filling = call.operand("self"), call.operand("other" if call.name == "where" else "value")
    keeps_where = call.name == "where"
    if kept.labels is None:
        kept, filling, keeps_where = filling, kept, not keeps_where
    if kept.labels is None or not holds_scores(graph, kept.labels):
        raise InputError("it is read only as a mask on the scores of attention")
    is_constant = condition.labels is None and filling.labels is None
    if not is_constant or (common_value(filling.values) or 0) > _BLOCKING:
        raise InputError("it is read only with a fixed mask, and -inf for what that blocks")
    labels = np.broadcast_to(kept.labels, call.result.shape)
    return _masked(graph, labels, on_host(condition.values) == keeps_where)


def softmax(graph: Graph, call: Call) -> Array:
    labels = call.labels()
    scores = _scores_in(graph, labels)
    if call["dim"] not in (-1, labels.ndim - 1):
        raise InputError("it is not over the keys, which are the last axis")
    return _labelled(graph, replace(scores, is_normalised=True), labels.shape)


def baddbmm(graph: Graph, call: Call) -> Array:
    """A mask plus scores, as `nn.MultiheadAttention` has them."""
    labels = scaled(
        graph, product(graph, call.labels("batch1"), call.labels("batch2")), call["alpha"]
    )
    if call["beta"] == 0:
        return labels
    call.require(beta=1)
    return plus_mask(graph, labels, call.operand("self"))


def scaled_dot_product(graph: Graph, call: Call) -> Array:
    queries, keys, values = map(call.labels, ("query", "key", "value"))
    labels = product(graph, queries, keys.swapaxes(-1, -2))
    labels = scaled(
        graph, labels, queries.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    )
    if call["is_causal"]:
        labels = _masked(graph, labels, np.tri(*labels.shape[-2:], dtype=np.bool_))
    mask = call.operand("attn_mask")
    if mask.values is not None and mask.values.is_floating_point():
        labels = plus_mask(graph, labels, mask)
    elif mask.values is not None:
        labels = _masked(graph, labels, on_host(mask.values) != 0)
    if call["dropout_p"]:
        caution_of_dropout(graph)
    weights = replace(_scores_in(graph, labels), is_normalised=True)
    return product(graph, _labelled(graph, weights, labels.shape), values)


def caution_of_dropout(graph: Graph) -> None:
    graph.caution(
        "the dropout on its attention weights is left out, which makes the kernel's diagonal too "
        "small. Call eval() on the model, or build it with dropout=0"
    )


@dataclass(frozen=True)
class _Projection:
    """Queries, keys or values: a dense layer on `source`, times `factor`."""

    source: Node
    weights: Entries
    biases: Entries | None
    factor: float


def _projection(graph: Graph, name: str, labels: Array) -> _Projection:
    """`labels` is (inputs, heads, pixels, a head's channels)."""
    node = arrangement.node_of(graph, labels.swapaxes(1, 2).reshape(BATCH, labels.shape[2], -1))
    factor = 1.0
    while isinstance(node.layer, nn.Scale):
        factor *= node.layer.factor
        (node,) = node.sources
    is_dense = isinstance(node.layer, nn.Dense | nn.Conv) and node.pixels == node.sources[0].pixels
    if not is_dense or node.weights[0].shape[1] != node.weights[0].fan_in:
        raise InputError(f"its {name} do not come straight from a linear layer")
    weights, *biases = node.weights
    return _Projection(node.sources[0], weights, biases[0] if biases else None, factor)


def _attended(graph: Graph, scores: Scores, values: Array) -> Array:
    """The labels of the weighted sums of the values, which are laid out as the values are."""
    inputs = arrangement.positions(graph, values[:, 0, 0]).input
    if 2 * np.count_nonzero(inputs) != len(inputs) or scores.queries.shape[1] != values.shape[1]:
        raise InputError("it is not attention of each input to itself")
    order = np.argsort(inputs, kind="stable").reshape(BATCH, -1)
    query = _projection(graph, "queries", scores.queries[order])
    key = _projection(graph, "keys", scores.keys[order])
    value = _projection(graph, "values", values[order])
    if not (query.source is key.source is value.source):
        raise InputError("its queries, keys and values come from different tensors")
    # The keys' bias adds the same to all the scores of a query, and the softmax removes it.
    if query.biases and query.biases.variance:
        graph.caution(
            "its queries' bias is left out, which makes the scores' variance too small by the "
            "bias's share of the queries'. Set it to 0 for the same model"
        )

    heads = order.shape[1]
    factor = abs(scores.factor * query.factor * key.factor) * math.sqrt(scores.queries.shape[-1])
    layer = nn.Attention(score_var=factor, causal=_is_causal(scores), scaling="sqrt", heads=heads)
    weights = [
        value.weights,
        query.weights.in_role("queries' weights"),
        key.weights.in_role("keys' weights"),
    ]
    node = weighted.with_weights(graph, value.source, layer, weights)
    if value.biases:  # each row of attention's weights sums to 1
        node = weighted.with_biases(graph, node, value.biases)
    if value.factor != 1:
        node = graph.after(node, nn.Scale(value.factor))
    labels = np.empty_like(values)
    labels[order] = graph.labels(node).reshape(BATCH, node.area, heads, -1).swapaxes(1, 2)
    return labels


def _is_causal(scores: Scores) -> bool:
    if scores.allowed.all():
        return False
    if (scores.allowed == np.tri(*scores.allowed.shape[1:], dtype=np.bool_)).all():
        return True
    raise InputError("its mask is not the causal one, which alone is read")
