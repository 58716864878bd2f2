"""PyTorch's convolutions, pooling and upsampling, as layers.

Each reader takes a module and the pixels that reach it, and gives layers and the pixels after them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.pytorch.layers import windows
from widelimit.limits.pytorch.layers.pooling import resized
from widelimit.limits.pytorch.reading.settings import on_axes, require

Pixels: TypeAlias = tuple[int, ...]
Read: TypeAlias = tuple[list[nn.Layer], Pixels]

_METHODS = {
    **dict.fromkeys(["nearest", "nearest-exact"], "nearest"),
    **dict.fromkeys(["linear", "bilinear", "trilinear"], "linear"),
}


class _ModuleAxis(NamedTuple):
    """A module's settings along one pixel axis."""

    size: int
    window: int
    stride: int
    dilation: int
    padding: int  # on each side

    def extent(self, idle: int = 0) -> int:
        """The pixels that the window spans, with so many idle positions added to it."""
        return (self.window + idle - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.size + 2 * self.padding - self.extent()) // self.stride + 1

    def widening(self) -> int:
        """How many idle positions at the window's end make `same` padding start where PyTorch does.

        With a stride, `same` may put less padding first than last, and PyTorch never does.
        """
        if self.outputs == math.ceil(self.size / self.stride):
            for idle in range(self.stride + 1):
                before, _ = windows.margins(self.size, self.extent(idle), self.stride, "same")
                if before == self.padding:
                    return idle
        raise self.refusal()

    def transposed_outputs(self, output_padding: int) -> int:
        return (self.size - 1) * self.stride + self.extent() - 2 * self.padding + output_padding

    def transposed_widening(self, output_padding: int) -> int:
        """As `widening`, for a transposed convolution, whose padding crops its result."""
        if self.transposed_outputs(output_padding) == self.size * self.stride:
            for idle in range(self.stride + 1):
                before, _ = windows.transposed_margins(self.extent(idle), self.stride, "same")
                if self.extent(idle) - 1 - before == self.padding:
                    return idle
        raise self.refusal(f" and output_padding of {output_padding}")

    def refusal(self, more: str = "") -> InputError:
        return InputError(
            f"its padding of {self.padding}{more}, for a window of {self.window} and a stride of "
            f"{self.stride} on {self.size} pixels, is neither valid nor same"
        )


def _axes(module: Any, window: Any, pixels: Pixels) -> list[_ModuleAxis]:
    padding = 0 if isinstance(module.padding, str) else module.padding
    settings = window, module.stride or window, getattr(module, "dilation", 1), padding
    return list(map(_ModuleAxis, pixels, *(on_axes(each, len(pixels)) for each in settings)))


def _outputs(axes: Sequence[_ModuleAxis]) -> Pixels:
    if any(axis.outputs < 1 for axis in axes):
        raise InputError(f"its window is larger than its {by([axis.size for axis in axes])} input")
    return tuple(axis.outputs for axis in axes)


def _filter_settings(axes: Sequence[_ModuleAxis]) -> dict[str, Any]:
    return {
        "filter": [axis.window for axis in axes],
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
    }


def _widened(layer: nn.Filtered, idle: Sequence[tuple[int, int]]) -> nn.Filtered:
    """The layer with so many positions of variance 0 before and after its filter, on each axis."""
    if not np.any(idle):
        return layer
    shares = np.pad(np.full(layer.filter, 1 / math.prod(layer.filter)), idle)
    return replace(layer, filter=shares.shape, filter_var=shares)


def convolution(module: Any, pixels: Pixels) -> Read:
    """A `Conv1d` to `Conv3d`. Sizes are the weights' own, as in PyTorch's forward pass."""
    axes = _axes(module, module.weight.shape[2:], pixels)
    after = pixels if module.padding == "same" else _outputs(axes)
    if module.padding != "same" and not any(axis.padding for axis in axes):
        return [nn.Conv(**_filter_settings(axes), padding="valid")], after
    if module.padding_mode not in ("zeros", "circular"):
        raise InputError(f"its padding_mode is {module.padding_mode}, not zeros or circular")
    padding = "same" if module.padding_mode == "zeros" else "circular"
    layer = nn.Conv(**_filter_settings(axes), padding=padding)
    if module.padding == "same":
        return [layer], after
    return [_widened(layer, [(0, axis.widening()) for axis in axes])], after


def transposed_convolution(module: Any, pixels: Pixels) -> Read:
    """A `ConvTranspose1d` to `ConvTranspose3d`."""
    axes = _axes(module, module.weight.shape[2:], pixels)
    pairs = list(zip(axes, on_axes(module.output_padding, len(pixels)), strict=True))
    after = tuple(axis.transposed_outputs(extra) for axis, extra in pairs)
    if all(
        not axis.padding and extra == max(axis.stride - axis.extent(), 0) for axis, extra in pairs
    ):
        return [nn.ConvTranspose(**_filter_settings(axes), padding="valid")], after
    # PyTorch's filter is the mirror image of ours, so its end is our start.
    idle = [(axis.transposed_widening(extra), 0) for axis, extra in pairs]
    return [_widened(nn.ConvTranspose(**_filter_settings(axes), padding="same"), idle)], after


def _pool_settings(module: Any, pixels: Pixels) -> tuple[dict[str, Any], Pixels]:
    require(module, ceil_mode=False, dilation=1, return_indices=False)
    axes = _axes(module, module.kernel_size, pixels)
    after = _outputs(axes)
    padding = "same" if any(axis.padding for axis in axes) else "valid"
    for axis in axes:
        if padding == "same" and axis.widening():  # a pooling window has no idle positions
            raise axis.refusal()
    window, stride = [axis.window for axis in axes], [axis.stride for axis in axes]
    return {"window": window, "stride": stride, "padding": padding}, after


def max_pool(module: Any, pixels: Pixels) -> Read:
    """A `MaxPool1d` to `MaxPool3d`."""
    settings, after = _pool_settings(module, pixels)
    return [nn.MaxPool(**settings)], after


def average_pool(module: Any, pixels: Pixels) -> Read:
    """An `AvgPool1d` to `AvgPool3d`. With a divisor of its own, it is a scaled sum."""
    settings, after = _pool_settings(module, pixels)
    divisor = getattr(module, "divisor_override", None)
    if divisor is None:
        normalize_edges = settings["padding"] == "same" and not module.count_include_pad
        return [nn.AvgPool(**settings, normalize_edges=normalize_edges)], after
    if divisor == 0:
        raise InputError("its divisor_override is 0")
    if divisor == 1:
        return [nn.SumPool(**settings)], after
    return [nn.SumPool(**settings), nn.Scale(1 / divisor)], after


def adaptive_pool(module: Any, pixels: Pixels) -> Read:
    """An `AdaptiveAvgPool1d` to `AdaptiveAvgPool3d`, whose windows must all have one size."""
    wanted = on_axes(module.output_size, len(pixels))
    after = tuple(count or size for count, size in zip(wanted, pixels, strict=True))
    window, left_over = np.divmod(pixels, after)
    if left_over.any():
        raise InputError(f"its output size does not divide its {by(pixels)} input")
    return [nn.AvgPool(window.tolist())], after


def upsampling(module: Any, pixels: Pixels) -> Read:
    """An `Upsample`, if at these sizes it takes each pixel from where `Resize` does."""
    if module.mode not in _METHODS:
        raise InputError(f"its mode is {module.mode}, and these are read: {', '.join(_METHODS)}")
    try:
        after = tuple(module.forward(torch.empty(0, 1, *pixels)).shape[2:])
    except (ValueError, RuntimeError) as error:
        raise InputError(f"it fails on inputs with {len(pixels)} pixel axes: {error}") from None
    layer = nn.Resize(after, _METHODS[module.mode])

    # An image whose channels are its own coordinates shows where each new pixel is taken from.
    coordinates = torch.tensor(np.indices(pixels), dtype=torch.float64)[None]
    ours = resized(coordinates.movedim(1, -1), layer).movedim(-1, 1)
    agrees = module.forward(coordinates).allclose(ours, rtol=1e-12, atol=1e-12)
    if layer.method == "nearest":  # how it rounds a tie depends on the dtype
        agrees = agrees and module.forward(coordinates.float()).equal(ours.float())
    if not agrees:
        raise InputError(
            f"from {by(pixels)} pixels to {by(after)}, it does not sample at the centres of the "
            "new pixels, as resize does. Use a whole scale_factor, without align_corners"
        )
    return [layer], after
