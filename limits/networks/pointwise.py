"""The finite layers that keep their input's shape: activations, scaling, dropout and layer norm."""

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.functions.conditions import is_continuous
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.normals import uniforms
from widelimit.limits.networks.steps import Place, RunState, Shape, Step, meaning

# Inputs that differ in size each have a stretch of a mask's stream, beyond those of any array.
_RAGGED_START = np.uint64(2**63)
_RAGGED_STRETCH = np.uint64(2**36)


@meaning(nn.Activation)
def activation(layer: nn.Activation, place: Place) -> tuple[Step, Shape]:
    """z -> phi(z)."""
    function = on_arrays(layer.function)
    jumps = not is_continuous(layer.function)
    place.assembly.has_scale_free_layer |= jumps

    def step(y: Array, run: RunState) -> Array:
        if run.watch:
            run.watch(function, y)
        if run.probe and jumps:
            run.probe.note(place.labelled.label, y, 3)
        return function(y)

    return step, place.shape


@meaning(nn.Scale)
def scale(layer: nn.Scale, place: Place) -> tuple[Step, Shape]:
    """z -> factor z."""
    return lambda y, _: layer.factor * y, place.shape


@meaning(nn.Dropout)
def dropout(layer: nn.Dropout, place: Place) -> tuple[Step, Shape]:
    """z -> z / (1 - rate) or else 0, by a mask that one of the network's normals is the key to."""
    key = place.assembly.take_normals(1)
    place.assembly.mask_keys.append(key.start)
    place.assembly.masked_units.append(place.shape.size)

    def step(y: Array, run: RunState) -> Array:
        kept = uniforms(run.normals[:, key], _unit_numbers(y, run.numbers)) >= layer.rate
        dropped: Array = y * kept.reshape(y.shape) / (1 - layer.rate)
        return dropped

    return step, place.shape


def _unit_numbers(y: Array, numbers: int | Array) -> Array:
    """A number for each unit of each input, that no unit of any other input has."""
    xp = devices.of(y)
    units = y[0, 0].size
    if not isinstance(numbers, np.ndarray):
        start = numbers * units
        consecutive: Array = xp.arange(start, start + y[0].size, dtype=np.uint64)
        return consecutive
    starts = xp.asarray(_RAGGED_START + _RAGGED_STRETCH * numbers.astype(np.uint64))
    spaced: Array = starts[:, None] + xp.arange(units, dtype=np.uint64)
    return spaced.reshape(-1)


@meaning(nn.LayerNorm)
def layer_norm(layer: nn.LayerNorm, place: Place) -> tuple[Step, Shape]:
    """z -> (z - mean z) / sd z, over the channels or the pixels too. What is blank stays blank."""
    over_pixels = layer.over == "all" and not place.shape.kept
    axes = (2, 3) if over_pixels else 3
    place.assembly.has_scale_free_layer = True

    def step(y: Array, run: RunState) -> Array:
        xp = devices.of(y)
        centred = y - y.mean(axis=axes, keepdims=True)
        if run.probe:
            run.probe.note(place.labelled.label, centred, axes)
        spread = centred.std(axis=axes, keepdims=True)

        least = float(np.finfo(y.dtype).tiny) ** 0.4  # above it, no square that counts underflows
        is_extreme = (spread < least) | ~xp.isfinite(spread)
        if is_extreme.any():
            peak = abs(centred).max(axis=axes, keepdims=True)
            centred = centred / xp.where(is_extreme & (peak > 0), peak, 1)
            spread = centred.std(axis=axes, keepdims=True)
        normalised: Array = centred / xp.where(spread == 0, 1, spread)
        return normalised

    return step, place.shape
