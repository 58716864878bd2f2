"""`from_module`: the network that a `Sequential` is a draw from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_input_shape
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.layers.normalisation import TINY
from widelimit.limits.pytorch.reading import cautions, modules, parameters
from widelimit.limits.pytorch.reading.leaves import is_sequential, leaves, title, warn


def from_module(model: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    """The network that a `Sequential` is a draw from, with the variances that its parameters have.

    A layer's `weight_var` is its weights' mean square times their fan-in, and its `bias_var` is
    its biases' mean square. It is `trainable` if its weights require gradients.

    A setting that the network cannot express is refused, or gets an `AccuracyWarning`. So do
    parameters that are not centred Gaussians, where the kernel depends on that.

    Args:
        model: A `Sequential` of PyTorch's own modules, or a module from `to_module`, which gives
            the network that it was made from.
        input_shape: (*pixels, channels), as everywhere here, though a `Sequential` takes channels
            first.

    Returns:
        The network. If the model's output has pixels, its readout is `KeepPixels`.

    Examples:
        >>> from torch.nn import Linear, ReLU, Sequential
        >>> net = from_module(Sequential(Linear(3, 8), ReLU(), Linear(8, 1)), [3])
        >>> [layer["type"] for layer in net.to_dict()["layers"]]
        ['dense', 'relu', 'dense']
    """
    if isinstance(model, NetworkModule):
        as_input_shape(input_shape, model.net)
        cautions.warn_of_hooks(model)
        cautions.warn_of_changes(model)
        return model.net
    net = with_variances(layers_of(model, as_input_shape(input_shape)), variances(model))
    cautions.warn_of_parameters(model)
    cautions.warn_of_partly_frozen(model)
    return net


def variances(model: torch.nn.Module) -> Array:
    """A row of weight_var and bias_var for each layer that has weights."""
    weighted = (module for _, module in leaves(model) if type(module) in modules.WEIGHTED)
    return np.array([parameters.scales_of(module) for module in weighted]).reshape(-1, 2)


def with_variances(layers: Sequence[nn.Layer], table: Array) -> Network:
    """The network of those layers, with a row of `variances` for each that has weights."""
    rows = iter(table.tolist())
    scaled = []
    for layer in layers:
        if isinstance(layer, nn.WithWeights):
            weight_var, bias_var = next(rows)
            layer = replace(layer, weight_var=weight_var, bias_var=bias_var)
        scaled.append(layer)
    return Network(*scaled)


def layers_of(model: torch.nn.Module, shape: tuple[int, ...]) -> list[nn.Layer]:
    """The model's layers on inputs of that (*pixels, channels), with default variances."""
    if not is_sequential(model):
        raise InputError(
            f"only an nn.Sequential can be read, and this is {type(model).__name__}, whose forward "
            "could do anything. Write its layers as a Network"
        )
    steps = list(leaves(model))
    cautions.warn_of_hooks(model)
    found: list[nn.Layer] = []
    pixels, channels = shape[:-1], shape[-1]
    before_last = pixels  # those that reached the last layer found
    seen: set[int] = set()
    for name, module in steps:
        try:
            modules.require_readable(module)
            own = {parameter.data_ptr() for parameter in module.parameters()}  # views share too
            if own & seen:
                raise InputError("it shares its weights with an earlier layer")
            seen |= own
            layers, after, channels = modules.read(module, pixels, channels)
        except InputError as error:
            raise InputError(f"{title(name, module)}: {error}") from None
        if type(module) in modules.NORMS and module.eps > TINY:
            warn(
                name,
                module,
                f"its eps of {module.eps:g} is read as 0. That makes the variance after it too "
                "large by a share of eps over the variance before it. Set eps=0 for the same model",
            )
        if not layers:
            continue
        if layers == [nn.Flatten()] and found and _pools_all(found[-1], before_last):
            averages = isinstance(found.pop(), nn.AvgPool)
            layers = [nn.GlobalAvgPool() if averages else nn.GlobalSumPool()]
        found += layers
        before_last, pixels = pixels, after
    if found and pixels:
        found.append(nn.KeepPixels())
    return found


def _pools_all(layer: nn.Layer, pixels: tuple[int, ...]) -> bool:
    if not isinstance(layer, nn.AvgPool | nn.SumPool):
        return False
    return layer.window == pixels and layer.padding == "valid"
