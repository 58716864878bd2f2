"""The kernels' padding and stride arithmetic, one pixel axis at a time."""

from dataclasses import dataclass

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.inputs import Array

NOTHING = -1  # in place of an index: zero padding, or a slot that is not in use


@dataclass(frozen=True)
class Window:
    """How a filter of length `span` slides along an axis of `size` pixels."""

    size: int
    span: int = 1
    stride: int = 1
    padding: str = "valid"
    shared: bool = True  # whether all positions use the same weights

    @property
    def outputs(self) -> int:
        reach = self.size - self.span if self.padding == "valid" else self.size - 1
        return reach // self.stride + 1

    def sources(self, outputs: Array) -> Array:
        """The input pixel under each filter position, with shape (outputs, span)."""
        excess = max((self.outputs - 1) * self.stride + self.span - self.size, 0)
        pixels: Array = outputs[:, None] * self.stride + np.arange(self.span) - excess // 2
        if self.padding == "circular":
            return pixels % self.size
        return np.where((pixels >= 0) & (pixels < self.size), pixels, NOTHING)


def windows(layer: nn.Conv | nn.Local, shape: tuple[int, ...]) -> tuple[Window, ...]:
    """The layer's window on each axis of its input."""
    return tuple(
        Window(size, span, stride, layer.padding, shared=isinstance(layer, nn.Conv))
        for size, span, stride in zip(shape, layer.filter, layer.strides, strict=True)
    )
