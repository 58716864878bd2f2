"""Bring an array's axes to (count, *pixels, channels)."""

import sys

import numpy as np

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError

CHANNELS = ("auto", "last", "first", "none")
_COLOURS = (1, 3)


def arranged(x: Array, channels: str, net: Network | None, name: str) -> Array:
    if channels == "auto":
        channels = _reading(x.shape, net, name)
        if channels != "last":
            print(
                f"Reading {name}, of shape {x.shape}, with --channels {channels}", file=sys.stderr
            )
    if channels == "first" and x.ndim > 1:
        return np.moveaxis(x, 1, -1)
    return x[..., None] if channels == "none" else x


def _reading(shape: tuple[int, ...], net: Network | None, name: str) -> str:
    """The only one that fits. Channels come last unless the model or the shape says otherwise."""
    layers = every_layer(net) if net else []
    if len(shape) < 2 or 0 in shape or (layers and isinstance(layers[0], nn.Flatten)):
        return "last"
    needed = next(filter(None, (layer.pixel_axes for layer in layers)), None)
    if needed == len(shape) - 1:
        if needed > 1 and shape[-1] in _COLOURS:
            raise InputError(
                f"{name} has shape {shape}: one input with {shape[-1]} channels, or {shape[0]} "
                "with none? For the first, save it as x[None]; for the second, give --channels none"
            )
        return "none"
    if len(shape) < 3 or needed not in (None, len(shape) - 2):
        return "last"
    last, first = (_fits(net, one) for one in (shape[1:], (*shape[2:], shape[1])))
    if last != first:
        return "last" if last else "first"
    if shape[1] in _COLOURS and shape[-1] > 4 and shape[1] < min(shape[2:]):
        raise InputError(
            f"{name} has shape {shape}, which looks like (count, channels, *pixels), but the model "
            "would take it either way. Give --channels first, or --channels last"
        )
    return "last"


def _fits(net: Network | None, shape: tuple[int, ...]) -> bool:
    try:
        return net is None or bool(Graph(net, shape))
    except InputError:
        return False
