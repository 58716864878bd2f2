"""From a network to a PyTorch module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_input_shape
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, shown, whole_number
from widelimit.limits.networks import operations
from widelimit.limits.networks.finite import FiniteNetwork, Width, checked_outputs
from widelimit.limits.networks.normals import Block
from widelimit.limits.networks.weighted import weighted
from widelimit.limits.pytorch import activations, layers

_Shape = tuple[tuple[int, ...], int]  # pixels and channels
TINY = 1e-30  # keeps a blank pixel blank under layer norm


class NetworkModule(torch.nn.Module):
    """`net` at a finite width. `layers` is a `Sequential`, and takes channels last."""

    def __init__(self, net: Network, shape: tuple[int, ...], steps: torch.nn.Sequential) -> None:
        super().__init__()
        self.net, self.input_shape, self.layers = net, shape, steps

    def forward(self, x: Any) -> Any:
        if x.shape[1:] != self.input_shape:
            raise InputError(
                f"this module takes inputs of {by(self.input_shape)}, with channels last; got a "
                f"batch of shape {tuple(x.shape)}. If channels come first, use x.movedim(1, -1)"
            )
        return self.layers(x)


def to_module(
    net: Network,
    input_shape: Sequence[int],
    *,
    width: Width,
    outputs: int = 1,
    seed: int | None = None,
    dtype: Any = torch.float32,
) -> NetworkModule:
    """One random finite network, to train. It takes tensors of shape (count, *input_shape).

    It is the first network that `sample` draws from `seed`, which by default comes from PyTorch's
    generator. The parameters carry their variances, as in the papers, and every layer has a bias.

    >>> from widelimit import Activation, Dense
    >>> module = to_module(Network(Dense(), Activation("relu"), Dense()), [3], width=8, outputs=2)
    >>> tuple(module(torch.ones(5, 3)).shape)
    (5, 2)
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"dtype must be one such as torch.float32; got {shown(dtype)}")
    seed = int(torch.randint(2**62, ())) if seed is None else whole_number("seed", seed, least=0)
    draw = Block(seed, 0, 1).generator().standard_normal
    return built(net, as_input_shape(input_shape, net), width, outputs, draw, dtype)


def built(
    net: Network,
    shape: tuple[int, ...],
    width: Width,
    outputs: int,
    draw: Callable[[tuple[int, ...]], Array],
    dtype: Any,
) -> NetworkModule:
    """The parameters are what `draw` gives, times their standard deviations."""
    finite = FiniteNetwork(net, shape, width, checked_outputs(outputs, net))
    hardware.require_memory(
        (8 + 2 * dtype.itemsize) * finite.normals,
        f"a module of {finite.normals:,} weights",
        "Use a smaller width",
    )
    builder = _Builder([*finite.widths, outputs], draw, dtype)
    return NetworkModule(net, shape, builder.chain(unrolled(net), (shape[:-1], shape[-1]))[0])


class _Builder:
    def __init__(
        self, widths: list[int], draw: Callable[[tuple[int, ...]], Array], dtype: Any
    ) -> None:
        self._widths, self._draw, self._dtype = iter(widths), draw, dtype

    def chain(self, labelled: Sequence[Labelled], shape: _Shape) -> tuple[Any, _Shape]:
        steps = torch.nn.Sequential()
        for each in labelled:
            step, shape = self._step(each, *shape)
            steps.append(step)
        return steps, shape

    def _step(
        self, labelled: Labelled, pixels: tuple[int, ...], channels: int
    ) -> tuple[torch.nn.Module, _Shape]:
        layer, same = labelled.layer, (pixels, channels)
        match layer:
            case nn.Dense() | nn.Conv() | nn.Local():
                return self._weighted(layer, pixels, channels)
            case nn.Activation():
                return activations.module_of(layer), same
            case nn.AvgPool() | nn.MaxPool():
                return layers.Pool(layer, pixels), (operations.patches(layer, pixels)[1], channels)
            case nn.LayerNorm():
                return torch.nn.LayerNorm(channels, TINY, elementwise_affine=False), same
            case nn.Dropout():
                self._draw((1,))  # the normal from which `sample` makes its masks
                return torch.nn.Dropout(layer.rate), same
            case nn.Residual():
                (a, shape), (b, _) = (self.chain(branch, same) for branch in labelled.branches)
                return layers.Sum(a, b), shape
            case nn.Flatten():
                return torch.nn.Flatten(), ((), math.prod(pixels) * channels)
            case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
                weights = torch.tensor(operations.pixel_weights(layer, pixels), dtype=self._dtype)
                return layers.Projection(weights), ((), channels)
            case _:
                assert_never(layer)

    def _weighted(
        self, layer: nn.Dense | nn.Conv | nn.Local, pixels: tuple[int, ...], channels: int
    ) -> tuple[torch.nn.Module, _Shape]:
        step, after = weighted(layer, pixels, channels, next(self._widths), None)
        drawn = self._draw((step.copies, step.fan_in + 1, step.width))
        drawn *= np.append(step.weight_std.repeat(channels), step.bias_std)[:, None]
        weights, biases = (
            torch.tensor(part, dtype=self._dtype) for part in (drawn[:, :-1], drawn[:, -1])
        )
        if isinstance(layer, nn.Dense):
            module = torch.nn.Linear(channels, step.width, device="meta")  # draws nothing itself
            module.weight = torch.nn.Parameter(weights[0].T.contiguous())
            module.bias = torch.nn.Parameter(biases[0])
        elif isinstance(layer, nn.Conv) and len(pixels) <= layers.NATIVE_AXES:
            module = layers.Convolution(layer, pixels, weights[0], biases[0])
        else:
            module = layers.Filters(layer, pixels, weights, biases)
        return module, (after, step.width)
