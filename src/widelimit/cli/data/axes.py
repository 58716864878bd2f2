"""Bring an array's axes to (count, *pixels, channels)."""

import sys

import numpy as np

from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.finite import FiniteNetwork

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
    ignores_pixels = bool(layers) and layers[0].is_readout and not layers[0].needs_pixels
    if len(shape) < 2 or 0 in shape or ignores_pixels:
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
    fits_last = _fits(net, shape[1:])
    fits_first = _fits(net, (*shape[2:], shape[1]))
    if fits_last != fits_first:
        return "last" if fits_last else "first"
    if shape[1] in _COLOURS and shape[-1] > 4 and shape[1] < min(shape[2:]):
        raise InputError(
            f"{name} has shape {shape}, which looks like (count, channels, *pixels), but the model "
            "would take it either way. Give --channels first, or --channels last"
        )
    return "last"


def _fits(net: Network | None, shape: tuple[int, ...]) -> bool:
    """A finite network shows that, whether or not the limit has a formula."""
    if net is None:
        return True
    try:
        FiniteNetwork(net, shape, 1)
    except InputError:
        return False
    return True
