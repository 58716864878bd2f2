"""Warnings of what a model may do that the network read from it does not."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import AccuracyWarning, InputError
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.reading import parameters
from widelimit.limits.pytorch.reading.graph import Node
from widelimit.limits.pytorch.reading.places import Place, title
from widelimit.limits.pytorch.reading.writing import Outline


def _warn(where: str, text: str) -> None:
    """Call it one level below `from_module`."""
    warnings.warn(f"{where}: {text}", AccuracyWarning, stacklevel=4)


def warn_of(cautions: Mapping[str, Sequence[Place]]) -> None:
    """One warning for each text, however many modules it is about."""
    for text, places in cautions.items():
        first, *others = dict.fromkeys(place.module for place in places)
        _warn(f"{first} and {len(others)} more" if others else first, text)


def warn_of_hooks(model: NetworkModule) -> None:
    """Such a model is not run. A hook may only watch, but a replaced `forward` is refused."""
    everywhere = torch.nn.modules.module
    hooks_on_all = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    for name, module in model.named_modules():
        if "forward" in vars(module):
            raise InputError(
                f"{title(name, module)}: its forward was replaced, so the model is no longer the "
                "network that it was made from"
            )
        if module._forward_hooks or module._forward_pre_hooks or (hooks_on_all and not name):
            advice = "If it changes any value, remove it, or write the layers as a Network"
            _warn(title(name, module), f"it has a forward hook, which is not read. {advice}")


def warn_of_changes(model: NetworkModule) -> None:
    """Warn of the switches that were turned since `to_module` built the model."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and module.p and not module.training:
            _warn(title(name, module), "it is off in evaluation mode, and the network keeps it on")
    switched = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad == (name in model.frozen)
    ]
    if switched:
        _warn(
            "the model",
            f"requires_grad has been changed, first for {switched[0]}. The network's layers are "
            "trainable as they were built, so its NTK is not the model's. Its NNGP is",
        )


def of_parameters(outline: Outline) -> dict[str, list[Place]]:
    """A caution for each layer whose parameters are not independent, centred Gaussians."""
    cautions: dict[str, list[Place]] = {}
    first_with: dict[bytes, tuple[Any, Place]] = {}  # by a hash of their values
    feeding = _feeding_nonlinearities(outline)
    for node in outline.nodes:
        if not node.weights:
            continue
        found = list(parameters.departures(node.weights, feeds_nonlinearity=node in feeding))
        weights = node.weights[0]
        digest = parameters.digest(parameters.on_host(weights.values))
        key, place = first_with.setdefault(digest, (weights.key, node.place))
        if key != weights.key and weights.variance:
            found.append(f"its {weights.role} are a copy of those of {place.module}")
        if found:
            text = (
                f"{'; '.join(found)}. The network has independent, centred Gaussians in their "
                "place, so its kernel may not be the model's. Draw them with nn.init.normal_, or "
                "measure the gap with check_model"
            )
            cautions.setdefault(text, []).append(node.place)
    return cautions


def _feeding_nonlinearities(outline: Outline) -> set[Node]:
    """The nodes whose units meet a nonlinearity before any other weights sum them."""
    found = set()
    for node in reversed(outline.nodes):
        if isinstance(node.layer, nn.Recurrent):
            found.add(node)
        for later in outline.consumers[node]:
            is_nonlinear = isinstance(later.layer, nn.Activation | nn.MaxPool)
            passes_on = not later.layer.has_weights
            if is_nonlinear or (passes_on and later in found):
                found.add(node)
    return found
