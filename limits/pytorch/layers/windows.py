"""Padding and sliding windows, along one axis of a tensor at a time."""

import math
from typing import Any

import torch


def margins(size: int, extent: int, stride: int, padding: str) -> tuple[int, int]:
    """The padding before and after an axis. Unless it is valid, ceil(size / stride) windows fit."""
    if padding == "valid":
        return 0, 0
    last_start = (math.ceil(size / stride) - 1) * stride
    overhang = max(last_start + extent - size, 0)
    return overhang // 2, overhang - overhang // 2


def transposed_margins(extent: int, stride: int, padding: str) -> tuple[int, int]:
    """The padding around an axis that has stride - 1 zeros after each of its pixels."""
    overhang = max(extent - stride, 0)
    if padding == "valid":
        return extent - 1, overhang
    # The result is the valid one from this pixel on. What is left out is lost, or wraps around.
    start = overhang // 2
    return extent - 1 - start, start


def padded(y: Any, axis: int, around: tuple[int, int], padding: str, fill: float = 0) -> Any:
    """`y` with so many pixels `around` the axis: its own if `padding` is circular, else `fill`."""
    before, after = around
    if not (before or after):
        return y
    if padding == "circular":
        size = y.shape[axis]
        # PyTorch's own circular padding cannot wrap more than once.
        wrapped = torch.arange(-before, size + after, device=y.device) % size
        return y.index_select(axis, wrapped)
    later_axes = y.ndim - 1 - axis
    return torch.nn.functional.pad(y, (0, 0) * later_axes + around, value=fill)


def with_zeros_inserted(y: Any, axis: int, stride: int) -> Any:
    """`y` with stride - 1 zeros after each pixel along the axis."""
    spread = padded(y.unsqueeze(axis + 1), axis + 1, (0, stride - 1), "same")
    return spread.flatten(axis, axis + 1)
