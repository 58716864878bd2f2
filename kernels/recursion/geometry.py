"""The kernels' padding and stride arithmetic, one pixel axis at a time."""

from dataclasses import dataclass, replace

import numpy as np

from widelimit.kernels.model import layers as nn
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


def in_place(shape: tuple[int, ...]) -> tuple[Window, ...]:
    """Windows that move nothing. Their level has no gaps between its slots, as a sum needs."""
    return tuple(map(Window, shape))


def windows(layer: nn.Conv | nn.Local, shape: tuple[int, ...]) -> tuple[Window, ...]:
    """The layer's window on each axis of its input."""
    axes = zip(shape, layer.filter, layer.strides, layer.dilations, strict=True)
    return tuple(
        Window(size, span, stride, layer.padding, dilation, shared=isinstance(layer, nn.Conv))
        for size, span, stride, dilation in axes
    )


def pooling(layer: nn.AvgPool, shape: tuple[int, ...], axis: int) -> tuple[Window, ...]:
    """Windows that pool one axis. A mean separates, so the axes can take turns."""
    pooled = Window(
        shape[axis], layer.window[axis], layer.strides[axis], layer.padding, crossed=True
    )
    return tuple(pooled if n == axis else Window(size) for n, size in enumerate(shape))
