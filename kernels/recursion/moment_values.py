"""The moments of some inputs of one shape, as (inputs, *pixels) or as own_maps.py has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from widelimit.kernels.expectations import means
from widelimit.kernels.model.primitives import FixedMap, Projection, Sizes
from widelimit.kernels.recursion import equations, geometry, own_maps, recurrent_variances
from widelimit.kernels.recursion.equations import Equation, Moment
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array


class MomentValues:
    """An executor fills in `variances` as it goes. Other moments follow when they are asked for.

    If the inputs are graphs, they have `adjacencies`.
    """

    def __init__(self, adjacencies: Sequence[Any] | None = None) -> None:
        self.variances: dict[Equation, Array] = {}
        self._adjacencies = adjacencies
        self._known: dict[Moment, Any] = {}

    @property
    def nbytes(self) -> int:
        """Of the arrays that it holds."""
        arrays = (*self.variances.values(), *self._known.values())
        return sum(each.nbytes for each in arrays if not sparse.issparse(each))

    def note_scores(self, moment: equations.AttentionWeights, covariances: Array) -> None:
        """The executor gives these too, as (inputs, pixels, pixels), at the moment's equation."""
        softmax = moment.pixel_map
        self._known[moment] = own_maps.of_attention(
            covariances, float(softmax.score_var), causal=softmax.causal
        )

    def __getitem__(self, moment: Moment) -> Any:
        if isinstance(moment, equations.Adjacency) and moment not in self._known:
            assert self._adjacencies is not None
            self._known[moment] = own_maps.of_graphs(self._adjacencies, moment.pixel_map)
        if isinstance(moment, equations.Variance):
            return self.variances[moment.equation]
        if isinstance(moment, equations.Fixed):
            return moment.values()[None]
        if moment not in self._known:
            self._known[moment] = _computed(moment, [self[part] for part in moment.of])
        return self._known[moment]


def _computed(moment: Moment, parts: list[Array]) -> Any:
    first = parts[0]
    match moment:
        case equations.PixelAverage():
            mean = first.mean(axis=tuple(range(1, first.ndim)), keepdims=True)
            return devices.of(first).broadcast_to(mean, first.shape)
        case equations.MeanOfActivation():
            return means.mean(moment.function, first)
        case equations.Gain():
            return means.gain(moment.function, first)
        case equations.Mixed():
            return mixed(first, moment.pixel_map, first.shape[1:], first_axis=1)
        case equations.MatrixTimes():
            return own_maps.times(first, parts[1])
        case equations.RecurrentVariance():
            return recurrent_variances.of(moment.function, float(moment.state_var), first)
        case equations.Added():
            return sum(float(f) * part for f, part in zip(moment.factors, parts, strict=True))
        case equations.Times():
            return first * parts[1]
    raise AssertionError(f"{type(moment).__name__} has no value")


def without_cancelling(variances: Array, pixel_map: FixedMap) -> Any:
    """The most that the map can make of `variances`, (inputs, *pixels): (|map| sqrt(them))^2."""
    sds = variances**0.5
    if isinstance(pixel_map, Projection):  # no other map has negative weights
        signs = np.sign(geometry.projection(pixel_map, sds.shape[1:]))
        sds = sds * devices.of(sds).asarray(signs)
    return mixed(sds, pixel_map, sds.shape[1:], first_axis=1) ** 2


def mixed(array: Any, pixel_map: FixedMap, pixels: Sizes, first_axis: int) -> Any:
    """The array after the map, which acts on the `pixels` axes that start at `first_axis`."""
    xp = devices.of(array)
    if isinstance(pixel_map, Projection):
        weights = xp.asarray(geometry.projection(pixel_map, pixels).ravel())
        before, after = array.shape[:first_axis], array.shape[first_axis + len(pixels) :]
        return (weights @ array.reshape(*before, len(weights), -1)).reshape(*before, *after)

    for axis, axis_map in enumerate(geometry.axis_maps(pixel_map, pixels), first_axis):
        sources = axis_map.window.sources(np.arange(axis_map.window.outputs))
        weights = np.where(sources == geometry.NOTHING, 0, axis_map.weights)
        along = (-1,) + (1,) * (array.ndim - axis - 1)
        array = sum(
            xp.take(array, xp.asarray(np.maximum(read, 0)), axis)
            * xp.asarray(weight).reshape(along)
            for position, (read, weight) in enumerate(zip(sources.T, weights.T, strict=True))
            if weight.any() or position == 0
        )
    return array
