"""The layers that PyTorch lacks, or has only with channels first. Channels come last here."""

import math
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks import operations

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
NATIVE_AXES = len(_CONVOLUTIONS)


class Gather(torch.nn.Module):
    """The pixels that `numbers` name, in its shape. One past the last stands for `padding`."""

    def __init__(self, numbers: Array, pixels: tuple[int, ...], padding: float = 0) -> None:
        super().__init__()
        self.register_buffer("numbers", torch.tensor(numbers), persistent=False)
        self.padding = padding if numbers.max() == math.prod(pixels) else None

    def forward(self, y: Any) -> Any:
        y = y.flatten(1, -2)
        if self.padding is not None:
            y = torch.nn.functional.pad(y, (0, 0, 0, 1), value=self.padding)
        return y.index_select(1, self.numbers.ravel()).unflatten(1, self.numbers.shape)


def _windows(layer: nn.Filtered | nn.Pool, pixels: tuple[int, ...], padding: float = 0) -> Gather:
    """Gives (count, *output pixels, window, channels)."""
    patches, after = operations.patches(layer, pixels)
    return Gather(patches.reshape(*after, -1), pixels, padding)


class Convolution(torch.nn.Module):
    """`weights` is (fan-in, width), with the filter's positions before the channels."""

    def __init__(self, layer: nn.Conv, pixels: tuple[int, ...], weights: Any, biases: Any) -> None:
        super().__init__()
        weights = weights.reshape(*layer.filter, -1, len(biases)).movedim((-1, -2), (0, 1))
        self.weight = torch.nn.Parameter(weights.contiguous())
        self.bias, self.layer = torch.nn.Parameter(biases), layer
        self.pad = torch.nn.Identity()
        if layer.padding != "valid":
            self.pad = Gather(operations.padded(layer, pixels), pixels)

    def forward(self, y: Any) -> Any:
        layer, y = self.layer, self.pad(y).movedim(-1, 1)
        convolve = _CONVOLUTIONS[len(layer.filter) - 1]
        return convolve(y, self.weight, self.bias, layer.strides, 0, layer.dilations).movedim(1, -1)


class Filters(torch.nn.Module):
    """`weights` is (copies, fan-in, width), with one copy for all positions or one for each."""

    def __init__(
        self, layer: nn.Filtered, pixels: tuple[int, ...], weights: Any, biases: Any
    ) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(weights), torch.nn.Parameter(biases)
        self.windows = _windows(layer, pixels)

    def forward(self, y: Any) -> Any:
        patches = self.windows(y).flatten(-2)
        z = patches.flatten(1, -2).transpose(0, 1) @ self.weight
        return (z.transpose(0, 1) + self.bias).unflatten(1, patches.shape[1:-1])


class Pool(torch.nn.Module):
    def __init__(self, layer: nn.AvgPool | nn.MaxPool, pixels: tuple[int, ...]) -> None:
        super().__init__()
        self.largest = isinstance(layer, nn.MaxPool)
        self.windows = _windows(layer, pixels, -math.inf if self.largest else 0)

    def forward(self, y: Any) -> Any:
        return self.windows(y).amax(-2) if self.largest else self.windows(y).mean(-2)


class Projection(torch.nn.Module):
    def __init__(self, weights: Any) -> None:
        super().__init__()
        self.register_buffer("weights", weights.reshape(-1, 1), persistent=False)

    def forward(self, y: Any) -> Any:
        return (y.flatten(1, -2) * self.weights).sum(1)


class Sum(torch.nn.Module):
    def __init__(self, layers: torch.nn.Module, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.layers, self.shortcut = layers, shortcut

    def forward(self, y: Any) -> Any:
        return self.layers(y) + self.shortcut(y)
