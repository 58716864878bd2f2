"""The finite layers that keep their input's shape: activations, scaling, dropout and layer norm."""

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.conditions import is_continuous
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.normals import uniforms
from widelimit.limits.networks.slopes import ActivationFunction
from widelimit.limits.networks.steps import (
    Place,
    PlacedActivation,
    RunState,
    Shape,
    Step,
    meaning,
    values_and_slopes,
    with_slopes,
)

# Inputs that differ in size each have a stretch of a mask's stream, beyond those of any array.
_RAGGED_START = np.uint64(2**63)
_RAGGED_STRETCH = np.uint64(2**36)


@meaning(nn.Activation)
def activation(layer: nn.Activation, place: Place) -> tuple[Step, Shape]:
    """z -> phi(z)."""
    unit = Unit(layer, place)

    def step(y: Array, run: RunState) -> Array:
        unit.show(y, run)
        return unit(y, run)

    return step, place.shape


class Unit:
    """An activation at some place in a network."""

    def __init__(self, layer: nn.Activation, place: Place, steps: int = 1) -> None:
        self._label = place.labelled.label
        self._function = ActivationFunction(layer.function)
        self._jumps = not is_continuous(layer.function)
        self._moves = place.shape.moves
        place.assembly.has_scale_free_layer |= self._jumps
        place.assembly.activations.append(
            PlacedActivation(self._label, self._function, self._moves, steps)
        )

    def __call__(self, y: Array, run: RunState) -> Array:
        """phi(y), with its slopes in a tangent pass."""
        if run.direction is None:
            return self._function(y)
        values, slopes = values_and_slopes(y)
        if self._moves:
            slopes = self._function.slope(values) * slopes
        return with_slopes(self._function(values), slopes)

    def show(self, y: Array, run: RunState) -> None:
        """Let those who watch the run see all that it acts on."""
        if run.watch:
            run.watch(self._function, y)
        if run.probe and self._jumps:
            run.probe.note(self._label, y, 3)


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
        values = y if run.direction is None else values_and_slopes(y)[0]
        kept = uniforms(run.normals[:, key], _unit_numbers(values, run.numbers)) >= layer.rate
        kept = kept.reshape(values.shape)
        if run.direction is not None:
            kept = with_slopes(kept, kept)
        dropped: Array = y * kept / (1 - layer.rate)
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
        if run.probe:
            run.probe.note(place.labelled.label, _centred(y, axes), axes)
        return standardised(y, axes, run)

    return step, place.shape


def standardised(y: Array, axes: int | tuple[int, ...], run: RunState) -> Array:
    """(y - mean y) / sd y over those axes, with its slopes in a tangent pass."""
    if run.direction is None:
        centred = _centred(y, axes)
        return _over_spread(centred, centred, axes)

    values, slopes = (_centred(half, axes) for half in values_and_slopes(y))
    normalised = _over_spread(values, values, axes)
    slopes = _over_spread(slopes, values, axes)
    along = (normalised * slopes).mean(axis=axes, keepdims=True)
    return with_slopes(normalised, slopes - along * normalised)


def _centred(y: Array, axes: int | tuple[int, ...]) -> Array:
    centred: Array = y - y.mean(axis=axes, keepdims=True)
    return centred


def _over_spread(y: Array, centred: Array, axes: int | tuple[int, ...]) -> Array:
    """y over the standard deviation of `centred`, or y itself where that is 0."""
    xp = devices.of(y)
    spread = centred.std(axis=axes, keepdims=True)
    least = float(np.finfo(y.dtype).tiny) ** 0.4  # above it, no square that counts underflows
    is_extreme = (spread < least) | ~xp.isfinite(spread)
    if is_extreme.any():
        peak = abs(centred).max(axis=axes, keepdims=True)
        unit = xp.where(is_extreme & (peak > 0), peak, 1)
        y = y / unit
        spread = (centred / unit).std(axis=axes, keepdims=True)
    ratio: Array = y / xp.where(spread == 0, 1, spread)
    return ratio
