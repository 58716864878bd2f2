"""Operations with weights: linear maps, added biases and position tables, and recurrence."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading import arrangement
from widelimit.limits.pytorch.reading.calls import Call, Operand, common_value
from widelimit.limits.pytorch.reading.graph import BATCH, Graph, Node
from widelimit.limits.pytorch.reading.labels import Origin
from widelimit.limits.pytorch.reading.parameters import Entries


def is_parameter(graph: Graph, operand: Operand) -> bool:
    """Whether all its entries come from one parameter."""
    if operand.labels is None:
        return False
    return isinstance(graph.ledger.only_source(operand.labels)[0], Origin)


def entries_of(graph: Graph, role: str, operand: Operand, terms: int | None = None) -> Entries:
    """The parameter's entries that an operand holds. Its first axis is the layer's channels."""
    if operand.labels is None:
        raise InputError(
            f"its {role} are constants or buffers. If they are random, hold them in an "
            "nn.Parameter with requires_grad=False"
        )
    origin, start = graph.ledger.only_source(operand.labels)
    if not isinstance(origin, Origin):
        raise InputError(f"its {role} are not the entries of one parameter")
    entries = Entries(role, origin, operand.labels - start, operand.values, terms)
    if not isinstance(entries.places, slice) and np.bincount(entries.places).max() > 1:
        raise InputError(f"its {role} repeat entries of {origin.name}, so they are not independent")
    return entries


def transposed(operand: Operand) -> Operand:
    """With its first two axes swapped."""
    labels = None if operand.labels is None else operand.labels.swapaxes(0, 1)
    return Operand(operand.values.transpose(0, 1), labels)


def with_weights(
    graph: Graph, source: Node, layer: Any, weights: Sequence[Entries], **changed: Any
) -> Node:
    """The layer on `source`. It is trainable if the first of its weights is."""
    trainable = [entries.origin.tensor.requires_grad for entries in weights]
    if len(set(trainable)) > 1:
        graph.caution(
            "only one of its weight and bias, or only some of its weights, require gradients. All "
            "are read as the weight is, so the network's NTK is not the model's. Its NNGP is"
        )
    if any(trainable) and not torch.is_grad_enabled():
        graph.caution("it runs without gradients, so the network's NTK is not the model's")
    layer = replace(layer, trainable=trainable[0])
    channels = weights[0].shape[0]
    return graph.after(source, layer, weights=tuple(weights), channels=channels, **changed)


def weights_and_biases(
    graph: Graph, weight: Operand, bias: Operand, terms: int | None = None
) -> list[Entries]:
    weights = [entries_of(graph, "weights", weight, terms)]
    if bias.values is None or (bias.labels is None and common_value(bias.values) == 0):
        return weights
    biases = entries_of(graph, "biases", bias)
    if biases.shape != weights[0].shape[:1]:
        raise InputError("it does not have one bias for each channel")
    return [*weights, biases]


def dense(graph: Graph, labels: Array, weight: Operand, bias: Operand) -> Array:
    """The labels of x W^T + b, for W of shape (outputs, inputs)."""
    if weight.values.ndim != 2:
        raise InputError("its weights are not a matrix")
    source, rows = arrangement.along_last_axis(graph, labels)
    node = with_weights(graph, source, nn.Dense(), weights_and_biases(graph, weight, bias))
    return graph.labels(node).reshape(-1, node.channels)[rows]


def linear(graph: Graph, call: Call) -> Array:
    given = call.operand("input")
    if given.labels is None and common_value(given.values) == 0:  # a loop's first state
        if call["bias"] is not None:
            raise InputError(
                "it gives its bias alone, as at the first step of a loop. Use nn.RNN, or give the "
                "state's layer no bias"
            )
        return np.zeros((), np.int64)
    return dense(graph, call.labels(), call.operand("weight"), call.operand("bias"))


def addmm(graph: Graph, call: Call) -> Array:
    call.require(alpha=1, beta=1)
    weight = transposed(call.operand("mat2"))
    return dense(graph, call.labels("mat1"), weight, call.operand("self"))


def with_biases(graph: Graph, node: Node, biases: Entries) -> Node:
    """The node plus a random number for each channel."""
    roles = [entries.role for entries in node.weights]
    if isinstance(node.layer, nn.WithWeights) and roles == ["weights"]:
        weights = [*node.weights, biases]
        return with_weights(graph, node.sources[0], node.layer, weights, pixels=node.pixels)
    if not biases.variance:
        return node
    alone = with_weights(graph, node, nn.Dense(weight_var=0), [biases])
    return graph.joined(nn.Sum, [node, alone])


def plus_parameter(graph: Graph, labels: Array, added: Operand) -> Array:
    """Units plus a parameter of the same shape, which is a bias or a table of positions."""
    assert added.labels is not None
    (node,), within = arrangement.aligned(graph, [labels])
    order = np.argsort(within.ravel()).reshape(BATCH, node.area, node.channels)
    table = added.labels.ravel()[order]
    if (table != table[0]).any():
        raise InputError("it adds different parameters to the inputs of a batch")
    is_bias = (table == table[0, 0]).all()
    chosen = order[0, 0] if is_bias else order[0].T
    operand = Operand(added.values.reshape(-1)[chosen.copy()], added.labels.ravel()[chosen])
    if is_bias:
        node = with_biases(graph, node, entries_of(graph, "biases", operand))
    else:
        positions = entries_of(graph, "positions", operand)
        node = with_weights(graph, node, nn.PositionEmbedding(), [positions])
    return graph.starts[node] + within


def _sequence(graph: Graph, call: Call) -> Node:
    if "batch_first" not in call.arguments:
        raise InputError("its sequences are packed")
    labels = call.labels()
    if labels.ndim != 3:
        raise InputError("it needs sequences, with one pixel axis")
    node = arrangement.node_of(graph, labels if call["batch_first"] else labels.swapaxes(0, 1))
    if len(node.pixels) != 1:
        raise InputError(f"it needs 1 pixel axis, and {len(node.pixels)} reach it")
    return node


def recurrent(graph: Graph, call: Call) -> tuple[Array, Array]:
    """An `nn.RNN`: every state of its last layer, and the last state of every layer."""
    node = _sequence(graph, call)
    call.require(bidirectional=False)
    state = call.operand("hx")
    if state.labels is not None or common_value(state.values) != 0:
        raise InputError("its first state is not 0")
    roles = ["input weights", "state weights"] + ["biases"] * 2 * call["has_biases"]
    parameters = iter(call["params"])
    last_states = []
    for depth in range(call["num_layers"]):
        if depth and call["train"] and call["dropout"]:
            node = graph.after(node, nn.Dropout(call["dropout"]), mark=object())
        weights = [entries_of(graph, role, call.operand(next(parameters))) for role in roles]
        node = with_weights(graph, node, nn.Recurrent(call.name.removeprefix("rnn_")), weights)
        last_states.append(graph.labels(node)[:, -1])
    states = graph.labels(node)
    return states if call["batch_first"] else states.swapaxes(0, 1), np.stack(last_states)


def gated(graph: Graph, call: Call) -> Array:
    """An LSTM or a GRU. Its input is looked at first, which shows the layout that it takes."""
    with contextlib.suppress(InputError):
        _sequence(graph, call)
    raise InputError("no layer has its gates")
