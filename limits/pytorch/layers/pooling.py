"""Pooling and resizing. Each acts on one pixel axis after another."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers import windows
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, along, form_of


class PoolModule(LayerModule):
    """What the pooling layers share: their windows."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self.strides = self.layer.strides

    def axes(self, y: Any) -> Iterator[int]:
        """The pixel axes of `y`, once it is known that the window fits them."""
        self.check_fits(y)
        return iter(range(1, y.ndim - 1))

    def windows(self, y: Any, axis: int, fill: float = 0) -> Any:
        """`y` with a window for each place along the axis. The window's own axis comes last."""
        window, stride = self.layer.window[axis - 1], self.strides[axis - 1]
        around = windows.margins(y.shape[axis], window, stride, self.layer.padding)
        return windows.padded(y, axis, around, self.layer.padding, fill).unfold(
            axis, window, stride
        )


@form_of(nn.AvgPool)
class AvgPoolModule(PoolModule):
    """The mean of each window, or with `normalize_edges` of its pixels inside the input."""

    def forward(self, y: Any) -> Any:
        for axis in self.axes(y):
            means = self.windows(y, axis).mean(-1)
            if self.layer.normalize_edges:
                ones = y.new_ones(1, *[1] * (axis - 1), y.shape[axis])
                share_inside = self.windows(ones, axis).mean(-1)
                means = means / along(axis, share_inside, y)
            y = means
        return y


@form_of(nn.SumPool)
class SumPoolModule(PoolModule):
    """The sum of each window."""

    def forward(self, y: Any) -> Any:
        for axis in self.axes(y):
            y = self.windows(y, axis).sum(-1)
        return y


@form_of(nn.MaxPool)
class MaxPoolModule(PoolModule):
    """The largest value in each window. Padding is never the largest."""

    def forward(self, y: Any) -> Any:
        for axis in self.axes(y):
            y = self.windows(y, axis, fill=-math.inf).amax(-1)
        return y


@form_of(nn.Resize)
class ResizeModule(LayerModule):
    """Interpolation to the layer's `shape`, from any number of pixels."""

    def forward(self, y: Any) -> Any:
        return resized(y, self.layer)


def resized(y: Any, layer: nn.Resize) -> Any:
    """From m pixels to n along each axis, pixel a takes the value at (a + 1/2) m / n - 1/2.

    PyTorch's `interpolate` finds the nearest pixel in floats, and so misses some ties. Here
    positions are whole numbers, in units of 1 / 2n.
    """
    for axis, wanted in enumerate(layer.shape, 1):
        size = int(y.shape[axis])  # while PyTorch traces, it is a tensor
        unit = 2 * wanted
        from_edge = (2 * np.arange(wanted) + 1) * size
        if layer.method == "nearest":
            y = _taken(y, axis, from_edge // unit)
        else:
            from_first_centre = np.maximum(from_edge - wanted, 0)
            left, remainder = np.divmod(from_first_centre, unit)
            right = np.minimum(left + 1, size - 1)
            share = along(axis, y.new_tensor(remainder / unit), y)
            y = (1 - share) * _taken(y, axis, left) + share * _taken(y, axis, right)
    return y


def _taken(y: Any, axis: int, indices: Any) -> Any:
    return y.index_select(axis, torch.as_tensor(indices, device=y.device))
