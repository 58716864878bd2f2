"""What the options do to graphs, and to inputs that may differ in size."""

import sys

import numpy as np

from widelimit.kernels.model.inputs import as_inputs, as_object_array
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.verify import datasets


def arranged(x: Array, channels: str, net: Network | None, name: str) -> Array:
    """With each input as (*pixels, channels). Inputs of one shape become one array."""
    if channels == "auto":
        channels = _reading(x, net)
        if channels != "last":
            print(f"Reading the inputs of {name} with --channels {channels}", file=sys.stderr)
    inputs = list(x)
    if channels == "first":
        inputs = [np.moveaxis(one, 0, -1) for one in inputs]
    elif channels == "none":
        inputs = [one[..., None] for one in inputs]
    if inputs[0].ndim == 1 and len({one.shape for one in inputs}) > 1:
        raise InputError(f"the inputs of {name} have one axis, of steps; give --channels none")
    return as_inputs(inputs, name, ragged=True)


def _reading(x: Array, net: Network | None) -> str:
    """The channels are on an axis whose size is the same in every input."""
    layers = every_layer(net) if net else []
    needed = next(filter(None, (layer.pixel_axes for layer in layers)), None)
    if x[0].ndim in (1, needed):
        return "none"
    first_sizes = {one.shape[0] for one in x}
    last_sizes = {one.shape[-1] for one in x}
    return "first" if len(first_sizes) == 1 < len(last_sizes) else "last"


def downsampled(x: Array, pixels: tuple[int, ...]) -> Array:
    """One array, since the inputs then have one size."""
    return np.concatenate([datasets.bilinear(one[None], pixels) for one in x])


def standardised(x: Array) -> Array:
    """Each input over its own steps and channels."""
    return as_object_array([datasets.standardise(one[None])[0] for one in x])
