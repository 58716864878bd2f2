"""From a PyTorch `Sequential` to a network."""

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_input_shape
from widelimit.kernels.model.layers.arguments import MAX_NESTING
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError, by, whole_number
from widelimit.limits.networks import operations
from widelimit.limits.pytorch import activations, parameters
from widelimit.limits.pytorch.building import TINY, NetworkModule

_Pixels = tuple[int, ...]


def _by_axes(name: str) -> dict[type, int]:
    return {getattr(torch.nn, f"{name}{axes}d"): axes for axes in (1, 2, 3)}


_CONVS, _MEANS, _MAXIMA, _ADAPTIVE = map(
    _by_axes, ("Conv", "AvgPool", "MaxPool", "AdaptiveAvgPool")
)
_AXES = _CONVS | _MEANS | _MAXIMA | _ADAPTIVE
_OTHERS = torch.nn.Linear, torch.nn.Flatten, torch.nn.LayerNorm, torch.nn.Dropout, torch.nn.Identity
_WEIGHTED = torch.nn.Linear, *_CONVS
_NONLINEAR = *activations.READABLE, *_MAXIMA
_KNOWN = {*_AXES, *_OTHERS, *activations.READABLE}


def from_module(model: torch.nn.Module, input_shape: Sequence[int]) -> Network:
    """The network that a `Sequential` is a draw from, with the variances that its parameters have.

    `input_shape` is (*pixels, channels), as everywhere here, though the model takes channels first.

    A setting that the network cannot express is refused, or gets an `AccuracyWarning`. So do
    parameters that are not centred Gaussians, where the kernel depends on that. A module from
    `to_module` gives the network that it was made from.

    >>> model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    >>> [layer["type"] for layer in from_module(model, [3]).to_dict()["layers"]]
    ['dense', 'relu', 'dense']
    """
    if isinstance(model, NetworkModule):
        as_input_shape(input_shape, model.net)
        _warn_of_hooks(model)
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and module.p and not module.training:
                _warn(name, module, "it is off in evaluation mode, and the network keeps it on")
        return model.net
    net = scaled(layers_of(model, as_input_shape(input_shape)), variances(model))
    _warn_of_parameters(model)
    return net


def variances(model: torch.nn.Module) -> Array:
    """A row of weight_var and bias_var for each layer that has weights."""
    weighted = (module for _, module in _leaves(model) if type(module) in _WEIGHTED)
    return np.array([parameters.scales_of(module) for module in weighted]).reshape(-1, 2)


def _title(name: str, module: object) -> str:
    return f"module {name} ({type(module).__name__})" if name else "the model"


def _warn(name: str, module: object, text: str) -> None:
    warnings.warn(f"{_title(name, module)}: {text}", AccuracyWarning, stacklevel=4)


def _warn_of_hooks(model: Any) -> None:
    """A hook may only watch, so it is no reason to refuse."""
    everywhere = torch.nn.modules.module
    shared = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    for name, module in model.named_modules():
        if "forward" in vars(module):
            raise InputError(
                f"{_title(name, module)}: its forward was replaced, and could do anything. Write "
                "the layers as a Network"
            )
        if module._forward_hooks or module._forward_pre_hooks or (shared and not name):
            advice = "If it changes any value, remove it, or write the layers as a Network"
            _warn(name, module, f"it has a forward hook, which is not read. {advice}")


def _warn_of_parameters(model: Any) -> None:
    leaves, earlier = list(_leaves(model)), dict[bytes, str]()
    for at, (name, module) in enumerate(leaves):
        if type(module) not in _WEIGHTED:
            continue
        later = (type(each) for _, each in leaves[at + 1 :])
        following = next((kind for kind in later if kind in _WEIGHTED + _NONLINEAR), None)
        found = [*parameters.departures(module, feeds_nonlinearity=following in _NONLINEAR)]
        weights = parameters.on_host(module.weight)
        first = earlier.setdefault(hashlib.sha256(weights.tobytes()).digest(), name)
        if first != name and weights.any():
            found.append(f"its weights are a copy of those of module {first}")
        if found:
            _warn(
                name,
                module,
                f"{'; '.join(found)}. The network has independent, centred Gaussians in their "
                "place, so its kernel may not be the model's. Draw them with nn.init.normal_, or "
                "measure the gap with check_model",
            )


def scaled(layers: Sequence[nn.Layer], table: Array) -> Network:
    rows = (dict(zip(("weight_var", "bias_var"), row, strict=True)) for row in table.tolist())
    return Network(
        *(replace(e, **next(rows)) if isinstance(e, nn.WithWeights) else e for e in layers)
    )


def layers_of(model: torch.nn.Module, shape: tuple[int, ...]) -> list[nn.Layer]:
    """With default variances. The model is not run."""
    if not _is_sequential(model):
        raise InputError(
            f"only an nn.Sequential can be read, and this is {type(model).__name__}, whose forward "
            "could do anything. Write its layers as a Network"
        )
    leaves = list(_leaves(model))
    _warn_of_hooks(model)
    found: list[nn.Layer] = []
    pixels, channels, before = shape[:-1], shape[-1], shape[:-1]
    seen: set[int] = set()
    for name, module in leaves:
        try:
            _require_readable(module)
            own = {parameter.data_ptr() for parameter in module.parameters()}  # views share too
            if own & seen:
                raise InputError("it shares its weights with an earlier layer")
            seen |= own
            layer, after, channels = _read(module, pixels, channels)
        except InputError as error:
            raise InputError(f"{_title(name, module)}: {error}") from None
        if isinstance(layer, nn.LayerNorm) and module.eps > TINY:
            _warn(
                name,
                module,
                f"its eps of {module.eps:g} is read as 0. That makes the variance after it too "
                "large by a share of eps over the variance before it. Set eps=0 for the same model",
            )
        if layer == nn.Flatten() and found and _averages_all(found[-1], before):
            found[-1] = nn.GlobalAvgPool()
        elif layer is not None:
            found.append(layer)
        if layer is not None:
            before, pixels = pixels, after
    return found


def _averages_all(layer: nn.Layer, pixels: _Pixels) -> bool:
    return isinstance(layer, nn.AvgPool) and (layer.window, layer.padding) == (pixels, "valid")


def _is_sequential(module: object) -> bool:
    kind: Any = type(module)
    return issubclass(kind, torch.nn.Sequential) and all(
        getattr(kind, name) is getattr(torch.nn.Sequential, name)
        for name in ("forward", "__call__", "_call_impl", "__iter__")
    )


def _leaves(model: Any, within: str = "") -> Iterator[tuple[str, Any]]:
    whole_number("the nesting of Sequentials", within.count("."), least=0, most=MAX_NESTING)
    # Not named_children, which lists a module only once however often it runs.
    for name, module in model._modules.items():
        if _is_sequential(module):
            yield from _leaves(module, f"{within}{name}.")
        else:
            yield within + name, module


def _require_readable(module: Any) -> None:
    if isinstance(module, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(module):
        raise InputError(
            "it is parametrized. Fix its weights with nn.utils.parametrize.remove_parametrizations"
        )
    if type(module) not in _KNOWN:  # a subclass may compute something else
        known = sorted({each.__name__.removesuffix(f"{_AXES.get(each)}d") for each in _KNOWN})
        raise InputError(f"it is not supported. These are: {', '.join(known)}")
    for parameter in module.parameters():
        if parameter.is_meta or not parameter.numel():
            raise InputError("its parameters hold no values. Build it on a real device, with units")
        if not parameter.is_floating_point():
            raise InputError(f"its parameters are {parameter.dtype}, and must be real floats")


def _read(module: Any, pixels: _Pixels, channels: int) -> tuple[nn.Layer | None, _Pixels, int]:
    """Sizes are the weights' own, as in PyTorch's forward pass."""
    kind = type(module)
    if kind in _AXES and _AXES[kind] != len(pixels):
        raise InputError(f"it needs {_AXES[kind]} pixel axes, and {len(pixels)} reach it")
    if kind in (torch.nn.Linear, torch.nn.LayerNorm) and pixels:
        raise InputError(f"it would act along the {by(pixels)} pixels; put a Flatten before it")
    if kind in _WEIGHTED:
        _require(module, groups=1)
        if module.weight.shape[1] != channels:
            raise InputError(
                f"it takes {module.weight.shape[1]} channels, and {channels} reach it. Give the "
                "input's shape as (*pixels, channels)"
            )
        if kind is torch.nn.Linear:
            return nn.Dense(), (), len(module.weight)
        conv = _convolution(module, pixels)
        return conv, operations.patches(conv, pixels)[1], len(module.weight)
    if kind in _AXES:
        pool = _pool(module, pixels)
        return pool, operations.patches(pool, pixels)[1], channels
    if kind is torch.nn.Flatten:
        _require(module, start_dim=1, end_dim=-1)
        return nn.Flatten() if pixels else None, (), math.prod(pixels) * channels
    if kind is torch.nn.LayerNorm:
        if tuple(module.normalized_shape) != (channels,):
            raise InputError(
                f"it takes {by(module.normalized_shape)} units, and {channels} reach it"
            )
        starts = (module.weight, 1), (module.bias, 0)
        if any(values is not None and (values != start).any() for values, start in starts):
            raise InputError("its learned scale and shift must still be 1 and 0")
        return nn.LayerNorm(), (), channels
    if kind is torch.nn.Dropout and module.training and module.p:
        return nn.Dropout(module.p), pixels, channels
    return activations.layer_of(module) if kind in activations.READABLE else None, pixels, channels


def _require(module: Any, **settings: object) -> None:
    for name, wanted in settings.items():
        if any(each != wanted for each in _on_axes(getattr(module, name, wanted), 1)):
            raise InputError(f"{name} is {getattr(module, name)}, and only {wanted} is supported")


def _on_axes(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * axes if len(values) == 1 else values


class _Axis(NamedTuple):
    size: int
    window: int
    stride: int
    dilation: int
    padding: int  # on each side

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    def widening(self) -> int:
        """How many idle positions at the window's end make `same` padding start where PyTorch does.

        With a stride, `same` may put less padding first than last, and PyTorch never does.
        """
        outputs = (self.size + 2 * self.padding - self.span) // self.stride + 1
        for idle in range(self.stride + 1):
            first, _ = operations.margins(self.size, self.span + idle * self.dilation, self.stride)
            if (first, math.ceil(self.size / self.stride)) == (self.padding, outputs):
                return idle
        raise self.refusal()

    def refusal(self) -> InputError:
        return InputError(
            f"its padding of {self.padding}, for a window of {self.window} and a stride of "
            f"{self.stride} on {self.size} pixels, is neither valid nor same"
        )


def _axes(module: Any, window: Any, pixels: _Pixels) -> list[_Axis]:
    padding = 0 if isinstance(module.padding, str) else module.padding
    settings = window, module.stride or window, getattr(module, "dilation", 1), padding
    axes = [*map(_Axis, pixels, *(_on_axes(each, len(pixels)) for each in settings))]
    if module.padding != "same" and any(a.span > a.size + 2 * a.padding for a in axes):
        raise InputError(f"its window is larger than its {by(pixels)} input")
    return axes


def _convolution(module: Any, pixels: _Pixels) -> nn.Conv:
    sizes = tuple(module.weight.shape[2:])
    axes = _axes(module, sizes, pixels)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    conv = nn.Conv(sizes, stride=strides, dilation=dilations, padding="valid")
    if module.padding != "same" and not any(axis.padding for axis in axes):
        return conv
    if module.padding_mode not in ("zeros", "circular"):
        raise InputError(f"its padding_mode is {module.padding_mode}, not zeros or circular")
    conv = replace(conv, padding="same" if module.padding_mode == "zeros" else "circular")
    if module.padding == "same" or not any(idle := [axis.widening() for axis in axes]):
        return conv
    shares = np.pad(np.full(sizes, 1 / math.prod(sizes)), [(0, count) for count in idle])
    return replace(conv, filter=shares.shape, filter_var=shares)


def _pool(module: Any, pixels: _Pixels) -> nn.AvgPool | nn.MaxPool:
    if type(module) in _ADAPTIVE:
        wanted = zip(pixels, _on_axes(module.output_size, len(pixels)), strict=True)
        window, rests = zip(*(divmod(size, after or size) for size, after in wanted), strict=True)
        if any(rests):
            raise InputError(f"its output size does not divide its {by(pixels)} input")
        return nn.AvgPool(window)
    _require(module, ceil_mode=False, dilation=1, divisor_override=None, return_indices=False)
    axes = _axes(module, module.kernel_size, pixels)
    if padded := any(axis.padding for axis in axes):
        _require(module, count_include_pad=True)
        for axis in filter(_Axis.widening, axes):
            raise axis.refusal()
    return (nn.MaxPool if type(module) in _MAXIMA else nn.AvgPool)(
        [axis.window for axis in axes],
        stride=[axis.stride for axis in axes],
        padding="same" if padded else "valid",
    )
