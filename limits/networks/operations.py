"""The finite layers that have no weights, on arrays of shape (draws, inputs, pixels, channels).

Padding and strides are done here by padding and slicing an image of pixel numbers.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import by


def patches(layer: nn.Filtered | nn.Pool, pixels: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
    """The pixel under each window position at each output position, and the output's shape.

    One past the last pixel stands for padding.
    """
    sizes = layer.filter if isinstance(layer, nn.Filtered) else layer.window
    holes = layer.dilations if isinstance(layer, nn.Filtered) else (1,) * len(pixels)
    spans, count = _spans(layer), math.prod(pixels)
    starts = np.subtract(pixels, spans) + 1 if layer.padding == "valid" else np.array(pixels)
    positions = math.prod((-(-starts // layer.strides)).tolist())
    # The table is of no use without room for the values that it gathers, at least twice its size.
    size = 24 * positions * math.prod(sizes) + 8 * math.prod(np.add(pixels, spans).tolist())
    if size > hardware.FEW_BYTES:
        what = f"a {by(sizes)} window on {count:,} pixels"
        hardware.require_memory(size, what, "Use smaller inputs or windows")
    every = tuple(slice(None, None, step) for step in (*layer.strides, *holes))
    grid = sliding_window_view(padded(layer, pixels), tuple(spans))[every]
    return grid.reshape(-1, math.prod(sizes)), grid.shape[: len(pixels)]


def padded(layer: nn.Filtered | nn.Pool, pixels: tuple[int, ...]) -> Array:
    """The pixels' numbers, with the layer's padding around them."""
    image = np.arange(math.prod(pixels)).reshape(pixels)
    if layer.padding == "valid":
        return image
    around = [*map(margins, pixels, _spans(layer), layer.strides)]
    if layer.padding == "circular":
        return np.pad(image, around, mode="wrap")
    return np.pad(image, around, constant_values=image.size)


def margins(size: int, span: int, stride: int) -> tuple[int, int]:
    """The padding before and after one axis, unless it is valid."""
    overhang = max(range(0, size, stride)[-1] + span - size, 0)
    return overhang // 2, overhang - overhang // 2


def _spans(layer: nn.Filtered | nn.Pool) -> list[int]:
    if isinstance(layer, nn.Pool):
        return list(layer.window)
    pairs = zip(layer.filter, layer.dilations, strict=True)
    return [size * hole - hole + 1 for size, hole in pairs]


def gather(patches: Array, y: Array, padding: float = 0) -> Any:
    """The values under the patches: (draws, inputs, output positions, window, channels)."""
    xp = devices.of(y)
    if patches.max() == y.shape[2]:
        y = xp.concatenate([y, xp.full_like(y[:, :, :1], padding)], axis=2)
    return xp.take(y, xp.asarray(patches), axis=2)


def mean(patches: Array, y: Array) -> Any:
    return gather(patches, y).mean(axis=3)


def maximum(patches: Array, y: Array) -> Any:
    return gather(patches, y, -np.inf).max(axis=3)


def normalise(y: Array) -> Any:
    """Mean 0 and variance 1 over the channels. A blank pixel stays blank."""
    centred = y - y.mean(axis=3, keepdims=True)
    spread = centred.std(axis=3, keepdims=True)
    return centred / (spread + (spread == 0))


def project(weights: Array, y: Array) -> Any:
    return devices.of(y).asarray(weights, y.dtype) @ y


def flatten(y: Array) -> Array:
    return y.reshape(*y.shape[:2], 1, -1)


def pixel_weights(
    layer: nn.GlobalAvgPool | nn.Pixel | nn.Project, pixels: tuple[int, ...]
) -> Array:
    """A row that the readout multiplies the pixels by."""
    if isinstance(layer, nn.Project):
        return np.asarray(layer.weights).reshape(1, -1)
    chosen = np.zeros(pixels)
    chosen[tuple(layer.index) if isinstance(layer, nn.Pixel) else ...] = 1
    return chosen.reshape(1, -1) / np.count_nonzero(chosen)
