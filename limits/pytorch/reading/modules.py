"""Which of PyTorch's modules are read, and the layers that each one is."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.pytorch.layers.forms import LayerModule
from widelimit.limits.pytorch.layers.pointwise import ExpressionModule
from widelimit.limits.pytorch.layers.weighted import NtkLinear
from widelimit.limits.pytorch.reading import activations, windows
from widelimit.limits.pytorch.reading.settings import by_axes, require
from widelimit.limits.pytorch.reading.windows import Pixels, Read

_CONVOLUTIONS = by_axes("Conv")
_TRANSPOSED = by_axes("ConvTranspose")
_MEANS = by_axes("AvgPool")
_MAXIMA = by_axes("MaxPool")
_ADAPTIVE = by_axes("AdaptiveAvgPool")
_AXES = _CONVOLUTIONS | _TRANSPOSED | _MEANS | _MAXIMA | _ADAPTIVE
_UPSAMPLING = torch.nn.Upsample, torch.nn.UpsamplingNearest2d, torch.nn.UpsamplingBilinear2d

WEIGHTED = (torch.nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED)
NONLINEAR = (*activations.READABLE, *_MAXIMA)
NORMS = (torch.nn.LayerNorm, torch.nn.GroupNorm)


def _linear(module: Any, pixels: Pixels) -> Read:
    return [nn.Dense()], ()


def _activation(module: Any, pixels: Pixels) -> Read:
    return [activations.layer_of(module)], pixels


def _flatten(module: Any, pixels: Pixels) -> Read:
    require(module, start_dim=1, end_dim=-1)
    return [nn.Flatten()] if pixels else [], ()


def _norm(module: Any, pixels: Pixels) -> Read:
    require(module, num_groups=1)
    for values, start in (module.weight, 1), (module.bias, 0):
        if values is not None and (values != start).any():
            raise InputError("its learned scale and shift must still be 1 and 0")
    return [nn.LayerNorm(over="all" if pixels else "channels")], pixels


def _dropout(module: Any, pixels: Pixels) -> Read:
    acts = module.training and module.p > 0
    return [nn.Dropout(module.p)] if acts else [], pixels


def _identity(module: Any, pixels: Pixels) -> Read:
    return [], pixels


# By exact type, since a subclass may compute something else.
READERS: dict[type, Callable[[Any, Pixels], Read]] = {
    torch.nn.Linear: _linear,
    torch.nn.Flatten: _flatten,
    torch.nn.Dropout: _dropout,
    torch.nn.Identity: _identity,
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(activations.READABLE, _activation),
    **dict.fromkeys(_CONVOLUTIONS, windows.convolution),
    **dict.fromkeys(_TRANSPOSED, windows.transposed_convolution),
    **dict.fromkeys(_MEANS, windows.average_pool),
    **dict.fromkeys(_MAXIMA, windows.max_pool),
    **dict.fromkeys(_ADAPTIVE, windows.adaptive_pool),
    **dict.fromkeys(_UPSAMPLING, windows.upsampling),
}


def require_readable(module: Any) -> None:
    """Refuse a module that has no reader, or whose parameters are not plain real numbers."""
    if isinstance(module, LayerModule | NtkLinear | ExpressionModule):
        raise InputError("it is part of a module from to_module. Pass that whole module")
    if isinstance(module, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(module):
        raise InputError(
            "it is parametrized. Fix its weights with nn.utils.parametrize.remove_parametrizations"
        )
    if type(module) not in READERS:
        names = {kind.__name__.removesuffix(f"{_AXES.get(kind)}d") for kind in READERS}
        raise InputError(f"it is not supported. These are: {', '.join(sorted(names))}")
    for parameter in module.parameters():
        if parameter.is_meta or not parameter.numel():
            raise InputError("its parameters hold no values. Build it on a real device, with units")
        if not parameter.is_floating_point():
            raise InputError(f"its parameters are {parameter.dtype}, and must be real floats")


def read(module: Any, pixels: Pixels, channels: int) -> tuple[list[nn.Layer], Pixels, int]:
    """The layers that a readable module is, with default variances, and the shape after them."""
    kind = type(module)
    if kind in _AXES and _AXES[kind] != len(pixels):
        raise InputError(f"it needs {_AXES[kind]} pixel axes, and {len(pixels)} reach it")
    channels_after = _channels_after(module, pixels, channels)
    layers, pixels_after = READERS[kind](module, pixels)
    if kind in WEIGHTED:
        (weighted,) = layers
        assert isinstance(weighted, nn.WithWeights)
        layers = [replace(weighted, trainable=module.weight.requires_grad)]
    return layers, pixels_after, channels_after


def _channels_after(module: Any, pixels: Pixels, channels: int) -> int:
    """It refuses a module that was made for another shape."""
    kind = type(module)
    if kind is torch.nn.Flatten:
        return math.prod(pixels) * channels
    if kind is torch.nn.LayerNorm and tuple(module.normalized_shape) != (channels, *pixels):
        raise InputError(
            f"it takes {by(module.normalized_shape)} units, and {by((channels, *pixels))} reach "
            "it. It must normalise over all of them"
        )
    if kind is torch.nn.GroupNorm and module.affine:
        _require_channels(len(module.weight), channels)
    if kind not in WEIGHTED:
        return channels
    if kind is torch.nn.Linear and pixels:
        raise InputError(f"it would act along the {by(pixels)} pixels; put a Flatten before it")
    require(module, groups=1)
    made, taken = module.weight.shape[:2]
    if kind in _TRANSPOSED:
        made, taken = taken, made
    _require_channels(taken, channels)
    return int(made)


def _require_channels(taken: int, reaching: int) -> None:
    if taken != reaching:
        raise InputError(
            f"it takes {taken} channels, and {reaching} reach it. Give the input's shape as "
            "(*pixels, channels)"
        )
