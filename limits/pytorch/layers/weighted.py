"""Layers with weights: dense, convolutional, locally connected and transposed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.limits.pytorch.layers import windows
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of

_NATIVE = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}  # by the number of pixel axes


def _give_parameters(
    module: Any, slot: Slot, arranged: Callable[[Array], Array], bias_shape: tuple[int, ...]
) -> None:
    """Draw `module.weight` and `module.bias`, and under "ntk" set the scales that multiply them.

    Args:
        module: It gains the parameters.
        slot: Its layer, and the supply of normals.
        arranged: From (copies, fan-in, width) to the weight's own layout. The fan-in runs over
            the filter's positions, and within each over the channels.
        bias_shape: (width,), or (copies, width).
    """
    layer, supply = slot.layer, slot.supply
    weight_std = np.sqrt(_shares(layer) * layer.weight_var / slot.channels)
    weight_std = weight_std.repeat(slot.channels)[None, :, None]
    bias_std = math.sqrt(layer.bias_var)

    # The normals lie as they do in a network from `sample`, where the bias is a last row.
    copies, width = math.prod(bias_shape[:-1]), bias_shape[-1]
    normals = supply.draw((copies, weight_std.size + 1, width))
    weights, biases = normals[:, :-1], normals[:, -1].reshape(bias_shape)

    def tensor(values: Any) -> Any:
        return torch.tensor(values, dtype=supply.dtype).contiguous()

    if supply.parameterization == "ntk":
        # They are saved with the state, so that it cannot be loaded under another parameterisation.
        module.register_buffer("weight_std", tensor(arranged(weight_std)))
        module.register_buffer("bias_std", tensor(bias_std))
    else:
        weights *= weight_std
        biases *= bias_std
    module.weight = torch.nn.Parameter(tensor(arranged(weights)), layer.trainable)
    if layer.bias_var or supply.parameterization is None:
        module.bias = torch.nn.Parameter(tensor(biases), layer.trainable)
    else:
        module.register_parameter("bias", None)


def _shares(layer: nn.WithWeights) -> Array:
    """Each filter position's share of the weights' variance."""
    if not isinstance(layer, nn.Filtered):
        return np.ones(1)
    if layer.filter_var is not None:
        return np.ravel(layer.filter_var)
    positions = math.prod(layer.filter)
    return np.full(positions, 1 / positions)


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """What a module multiplies by and adds: its parameters, times their scales if it has any."""
    scaled = isinstance(module, NtkLinear | FilterModule) and hasattr(module, "weight_std")
    if not scaled:
        return module.weight, module.bias
    bias = None if module.bias is None else module.bias * module.bias_std
    return module.weight * module.weight_std, bias


class NtkLinear(torch.nn.Linear):
    """y -> weight_std W y + bias_std b, where W and b start as standard normals."""

    def forward(self, y: Any) -> Any:
        return torch.nn.functional.linear(y, *weight_and_bias(self))


@form_of(nn.Dense)
def _dense(slot: Slot) -> torch.nn.Module:
    return linear(slot, next(slot.supply.widths))


def linear(slot: Slot, width: int) -> torch.nn.Module:
    """The module of the dense layer at `slot`, which makes `width` channels."""
    kind = NtkLinear if slot.supply.parameterization == "ntk" else torch.nn.Linear
    module = kind(slot.channels, width, device="meta")  # there, it draws nothing itself
    _give_parameters(module, slot, lambda weights: weights[0].T, (width,))
    return module


class FilterModule(LayerModule):
    """What the layers with a filter share: padding, and the filter's strides after it."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self.transposed = isinstance(self.layer, nn.ConvTranspose)
        self.extent = self.layer.extent
        self.dilations = self.layer.dilations
        self.strides = self.layer.strides
        self.steps = (1,) * len(self.strides) if self.transposed else self.strides

    def padded(self, y: Any) -> Any:
        """What the filter slides over, in `steps`, with no more padding."""
        self.check_fits(y)
        padding = self.layer.padding
        for axis, (extent, stride) in enumerate(zip(self.extent, self.strides, strict=True), 1):
            if self.transposed:
                y = windows.with_zeros_inserted(y, axis, stride)
                around = windows.transposed_margins(extent, stride, padding)
            else:
                around = windows.margins(y.shape[axis], extent, stride, padding)
            y = windows.padded(y, axis, around, padding)
        return y


class NativeFilterModule(FilterModule):
    """A shared filter, by PyTorch's own convolution. `weight` is (width, channels, *filter)."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)

        def arranged(weights: Array) -> Array:
            by_position = weights.reshape(*self.layer.filter, slot.channels, -1)
            return np.moveaxis(by_position, (-1, -2), (0, 1))

        _give_parameters(self, slot, arranged, (next(slot.supply.widths),))

    def forward(self, y: Any) -> Any:
        convolve = _NATIVE[len(self.extent)]
        channels_first = self.padded(y).movedim(-1, 1)
        z = convolve(channels_first, *weight_and_bias(self), self.steps, 0, self.dilations)
        return z.movedim(1, -1)


class PatchFilterModule(FilterModule):
    """Patches times a matrix, on any number of axes. `weight` is (copies, fan-in, width).

    There is one copy if the filter is shared, and else one for each position of the output.
    """

    def __init__(self, slot: Slot, *, shared: bool) -> None:
        super().__init__(slot)
        self.shared = shared
        copies = 1
        if not shared:
            no_inputs = torch.empty(0, *slot.pixels, 1)
            copies = math.prod(self.patches(no_inputs).shape[1:-1])
        _give_parameters(self, slot, lambda weights: weights, (copies, next(slot.supply.widths)))

    def patches(self, y: Any) -> Any:
        """The values under the filter: (count, *output pixels, fan-in)."""
        y = self.padded(y)
        channel_axis = y.ndim - 1
        axes = zip(self.extent, self.steps, self.dilations, strict=True)
        for axis, (extent, step, dilation) in enumerate(axes, 1):
            y = y.unfold(axis, extent, step)[..., ::dilation]
        return y.movedim(channel_axis, -1).flatten(channel_axis)

    def forward(self, y: Any) -> Any:
        if not self.shared:
            self.check_same_pixels(y, "each position has its own filter")
        weight, bias = weight_and_bias(self)
        patches = self.patches(y)
        by_position = patches.flatten(1, -2).transpose(0, 1)
        z = (by_position @ weight).transpose(0, 1)
        if bias is not None:
            z = z + bias
        return z.unflatten(1, patches.shape[1:-1])


@form_of(nn.Conv, nn.ConvTranspose)
def _convolution(slot: Slot) -> torch.nn.Module:
    if len(slot.pixels) in _NATIVE:
        return NativeFilterModule(slot)
    return PatchFilterModule(slot, shared=True)


@form_of(nn.Local)
def _local(slot: Slot) -> torch.nn.Module:
    return PatchFilterModule(slot, shared=False)
