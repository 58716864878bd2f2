"""Layer norm, and batch norm in both its modes."""

import math

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.pytorch.layers.normalisation import TINY
from widelimit.limits.pytorch.reading import arrangement, weighted
from widelimit.limits.pytorch.reading.arithmetic import scaled
from widelimit.limits.pytorch.reading.calls import Call, common_value
from widelimit.limits.pytorch.reading.graph import Graph, Node


def layer_norm(graph: Graph, call: Call) -> Array:
    """`layer_norm`, and `group_norm` with one group."""
    call.require(num_groups=1)
    node, within = arrangement.units(graph, call.labels())
    shape = call.get("normalized_shape", within.shape[1:])
    groups = within.reshape(-1, math.prod(shape))
    # The units of a pixel are numbered in a row, and so are those of an input.
    is_whole = (groups // groups.shape[1] == groups[:, :1] // groups.shape[1]).all()
    if not is_whole or groups.shape[1] not in (node.channels, node.area * node.channels):
        raise InputError(
            f"it normalises {by(shape)} units, which are neither the {node.channels} channels of a "
            "pixel nor those of all the pixels"
        )
    is_over_all = len(shape) > 1 and node.pixels and groups.shape[1] == node.area * node.channels
    over = "all" if is_over_all or groups.shape[1] > node.channels else "channels"
    return graph.starts[_normalised(graph, call, node, nn.LayerNorm(over=over))] + within


def batch_norm(graph: Graph, call: Call) -> Array:
    """With the batch's statistics it is a `BatchNorm`. With running ones it is a fixed map."""
    labels = call.labels()
    node, rows = arrangement.along_last_axis(graph, np.moveaxis(labels, 1, -1))
    if call.get("training", False):
        node = _normalised(graph, call, node, nn.BatchNorm())
    else:
        mean, variance = _setting(graph, call, "running_mean"), _setting(graph, call, "running_var")
        if mean != 0 or variance is None:
            raise InputError(
                "its running statistics have moved, so it shifts and scales each channel in its "
                "own way. Read the model before any pass in training mode, call "
                "reset_running_stats(), or read it in training mode"
            )
        if variance + call["eps"] <= 0:
            raise InputError("its running variance is 0")
        node = scaled(graph, node, _gain(graph, call) / math.sqrt(variance + call["eps"]))
    return np.moveaxis(graph.labels(node).reshape(-1, node.channels)[rows], -1, 1)


def _normalised(graph: Graph, call: Call, node: Node, layer: nn.Layer) -> Node:
    gain = _gain(graph, call)
    if call["eps"] > TINY:
        graph.caution(
            f"its eps of {call['eps']:g} is read as 0. That makes the variance after it too large "
            f"by a share of eps over the variance before it. Set eps={TINY:g} for the same model"
        )
    return scaled(graph, graph.after(node, layer), gain)


def _gain(graph: Graph, call: Call) -> float:
    """The learned scale. It is 1 at first, or 0 at the end of many a residual branch."""
    gain = _setting(graph, call, "weight", 1)
    if gain is None or _setting(graph, call, "bias") != 0:
        raise InputError(
            "its learned scale must still be the same for all units, and its learned shift 0"
        )
    return gain


def _setting(graph: Graph, call: Call, name: str, default: float = 0) -> float | None:
    """The common value of a vector of parameters or constants."""
    operand = call.operand(name)
    if operand.values is None:
        return default
    if operand.labels is not None and not weighted.is_parameter(graph, operand):
        raise InputError(f"its {name} depends on the input")
    return common_value(operand.values)
