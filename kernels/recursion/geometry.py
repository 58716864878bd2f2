"""The kernels' padding and stride arithmetic, one pixel axis at a time."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.primitives import (
    Delay,
    Filter,
    Interpolation,
    Pooling,
    Projection,
    Sizes,
)
from widelimit.kernels.support.arrays import Array

NOTHING = -1  # in place of an index: zero padding, or a slot that is not in use


@dataclass(frozen=True)
class Window:
    """How a filter of length `span` slides along an axis of `size` pixels."""

    size: int
    span: int = 1
    stride: int = 1
    padding: str = "valid"
    dilation: int = 1
    shared: bool = True  # whether all positions use the same weights
    crossed: bool = False  # whether the two pixels of a pair move on their own, as in pooling

    @property
    def extent(self) -> int:
        return (self.span - 1) * self.dilation + 1

    @property
    def positions(self) -> int:
        """How many input pairs an output pair reads."""
        return self.span**2 if self.crossed else self.span

    @property
    def outputs(self) -> int:
        reach = self.size - self.extent if self.padding == "valid" else self.size - 1
        return reach // self.stride + 1

    @property
    def disjoint(self) -> bool:
        """Whether no pixel is read twice."""
        if self.stride < self.extent and self.outputs > 1:
            return False
        read = self.sources(np.arange(self.outputs))
        return bool(np.bincount(read[read != NOTHING]).max() == 1)

    @property
    def before(self) -> int:
        """The padding before the first pixel."""
        return max((self.outputs - 1) * self.stride + self.extent - self.size, 0) // 2

    @property
    def idle(self) -> int:
        """How many positions at both ends of the filter lie over zero padding at every output."""
        if self.padding != "same":
            return 0
        ahead = self.before - (self.outputs - 1) * self.stride  # of pixel 0, at the last output
        behind = self.extent - self.before - self.size  # the last pixel, at the first output
        overhang = -(-min(ahead, behind) // self.dilation)
        return max(min(overhang, self.before // self.dilation, (self.span - 1) // 2), 0)

    @property
    def cropped(self) -> "Window":
        """Without those. Both ends lose as many, so the rest meet the pixels that they did."""
        return replace(self, span=self.span - 2 * self.idle)

    def sources(self, outputs: Array) -> Array:
        """The input pixel under each filter position, with shape (outputs, span)."""
        steps = np.arange(self.span) * self.dilation
        pixels: Array = outputs[:, None] * self.stride + steps - self.before
        if self.padding == "circular":
            return pixels % self.size
        return np.where((pixels >= 0) & (pixels < self.size), pixels, NOTHING)

    def pairs(self, left: Array, right: Array) -> tuple[Array, Array]:
        """The two input pixels at each position, each with shape (outputs, positions)."""
        left, right = self.sources(left), self.sources(right)
        if self.crossed:
            return np.repeat(left, self.span, axis=1), np.tile(right, self.span)
        return left, right


@dataclass(frozen=True)
class TransposedWindow(Window):
    """It slides a pixel at a time, over an input whose pixels have been put `spread` apart."""

    spread: int = 1

    @property
    def outputs(self) -> int:
        beyond = self._overhang if self.padding == "valid" else 0
        return self.size * self.spread + beyond

    @property
    def _overhang(self) -> int:
        return max(self.extent - self.spread, 0)

    @property
    def before(self) -> int:
        """As in jax.lax.conv_transpose. Circular padding wraps the valid result around."""
        if self.padding == "circular":
            return self.extent - 1 - self._overhang // 2
        if self.padding == "valid" or self.spread >= self.extent:
            return self.extent - 1
        return (self.extent + self.spread - 1) // 2

    @property
    def idle(self) -> int:
        return 0

    def sources(self, outputs: Array) -> Array:
        places = outputs[:, None] + np.arange(self.span) * self.dilation - self.before
        if self.padding == "circular":
            places %= self.size * self.spread
        pixels, between = np.divmod(places, self.spread)
        return np.where((between == 0) & (pixels >= 0) & (pixels < self.size), pixels, NOTHING)


@dataclass(frozen=True)
class InterpolatingWindow(Window):
    """Each of `target` pixels reads the nearest pixel of the input, or with `span` 2, the two."""

    target: int = 1

    @property
    def outputs(self) -> int:
        return self.target

    def sources(self, outputs: Array) -> Array:
        if self.span == 1:
            return np.asarray((2 * outputs[:, None] + 1) * self.size // (2 * self.target))
        below = self._places(outputs) // (2 * self.target)
        return np.asarray(np.clip(below[:, None] + np.arange(2), 0, self.size - 1))

    def numerators(self) -> Array:
        """The weights of the two pixels, times 2 `target`, with shape (outputs, 2)."""
        beyond = self._places(np.arange(self.target)) % (2 * self.target)
        return np.stack([2 * self.target - beyond, beyond], axis=1)

    def _places(self, outputs: Array) -> Array:
        """Where the pixels' centres lie in the input, times 2 `target` so as to be whole."""
        return np.asarray((2 * outputs + 1) * self.size - self.target)


@dataclass(frozen=True)
class DelayWindow(Window):
    """Each pixel reads the one before it."""

    @property
    def before(self) -> int:
        return 1


class AxisMap(NamedTuple):
    """A linear map along one axis, in whole numbers so that it is exact.

    Output a is the sum over positions b of numerators[a, b] z[window.sources(a)[b]], divided by
    denominators[a]. If `numerators` is None they are all 1, and one denominator may serve for all.
    """

    window: Window
    numerators: Array | None
    denominators: Array | int

    @property
    def weights(self) -> Array:
        """With shape (outputs, span)."""
        numerators = 1 if self.numerators is None else self.numerators
        weights = numerators / np.reshape(self.denominators, (-1, 1))
        return np.broadcast_to(weights, (self.window.outputs, self.window.span))


def in_place(shape: Sizes) -> tuple[Window, ...]:
    """Windows that move nothing. Their level has no gaps between its slots, as a sum needs."""
    return tuple(map(Window, shape))


def windows(filter: Filter, shape: Sizes) -> tuple[Window, ...]:
    """The filter's window on each axis of its input."""
    found: list[Window] = []
    for size, span, stride, dilation in zip(
        shape, filter.size, filter.strides, filter.dilations, strict=True
    ):
        if filter.transposed:
            found.append(TransposedWindow(size, span, 1, filter.padding, dilation, spread=stride))
        else:
            found.append(Window(size, span, stride, filter.padding, dilation, filter.shared))
    return tuple(found)


def axis_maps(pixel_map: Pooling | Interpolation | Delay, shape: Sizes) -> tuple[AxisMap, ...]:
    """The map along each axis. These kinds separate, so the axes can take turns."""
    if isinstance(pixel_map, Delay):
        return tuple(AxisMap(DelayWindow(size), None, 1) for size in shape)
    if isinstance(pixel_map, Interpolation):
        sizes = zip(shape, pixel_map.shape, strict=True)
        return tuple(_interpolation(size, target, pixel_map.linear) for size, target in sizes)
    axes = zip(shape, pixel_map.size, pixel_map.strides, strict=True)
    return tuple(
        _pooling(Window(size, span, stride, pixel_map.padding, crossed=True), pixel_map.divisor)
        for size, span, stride in axes
    )


def _interpolation(size: int, target: int, linear: bool) -> AxisMap:
    if not linear or size == target:
        return AxisMap(InterpolatingWindow(size, 1, crossed=True, target=target), None, 1)
    window = InterpolatingWindow(size, 2, crossed=True, target=target)
    return AxisMap(window, window.numerators(), 2 * target)


def _pooling(window: Window, divisor: str) -> AxisMap:
    if divisor == "nothing":
        return AxisMap(window, None, 1)
    if divisor == "window" or window.padding != "same":
        return AxisMap(window, None, window.span)
    starts = np.arange(window.outputs) * window.stride - window.before
    inside = np.minimum(starts + window.span, window.size) - np.maximum(starts, 0)
    return AxisMap(window, None, inside)


def only_pixel(pixel_map: Projection, shape: Sizes) -> Sizes | None:
    """The index of the pixel that it reads, if it reads just one."""
    if pixel_map.last:
        return tuple(size - 1 for size in shape)
    return pixel_map.index


def projection(pixel_map: Projection, shape: Sizes) -> Array:
    """The weights h of Eq. 18, with the pixels' shape."""
    if pixel_map.weights is not None:
        return np.asarray(pixel_map.weights)
    if (index := only_pixel(pixel_map, shape)) is not None:
        weights = np.zeros(shape)
        weights[index] = 1  # Eq. 20
        return weights
    if pixel_map.mean:
        return np.full(shape, 1 / math.prod(shape))  # Eq. 19
    return np.ones(shape)
