"""Warnings of what a model may do that the network read from it does not."""

import hashlib
from typing import Any

import torch

from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.reading import parameters
from widelimit.limits.pytorch.reading.leaves import leaves, title, warn
from widelimit.limits.pytorch.reading.modules import NONLINEAR, WEIGHTED


def warn_of_hooks(model: Any) -> None:
    """A hook may only watch, so it is no reason to refuse. A replaced `forward` is."""
    everywhere = torch.nn.modules.module
    hooks_on_all = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    for name, module in model.named_modules():
        if "forward" in vars(module):
            raise InputError(
                f"{title(name, module)}: its forward was replaced, and could do anything. Write "
                "the layers as a Network"
            )
        if module._forward_hooks or module._forward_pre_hooks or (hooks_on_all and not name):
            advice = "If it changes any value, remove it, or write the layers as a Network"
            warn(name, module, f"it has a forward hook, which is not read. {advice}")


def warn_of_changes(model: NetworkModule) -> None:
    """Warn of the switches that were turned since `to_module` built the model."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and module.p and not module.training:
            warn(name, module, "it is off in evaluation mode, and the network keeps it on")
    switched = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad == (name in model.frozen)
    ]
    if switched:
        warn(
            "",
            model,
            f"requires_grad has been changed, first for {switched[0]}. The network's layers are "
            "trainable as they were built, so its NTK is not the model's. Its NNGP is",
        )


def warn_of_parameters(model: Any) -> None:
    """Warn of each layer whose parameters are not independent, centred Gaussians."""
    steps = list(leaves(model))
    first_with: dict[bytes, str] = {}  # by a hash of its weights, the first module that has them
    for at, (name, module) in enumerate(steps):
        if type(module) not in WEIGHTED:
            continue
        later = (type(each) for _, each in steps[at + 1 :])
        following = next((kind for kind in later if kind in WEIGHTED + NONLINEAR), None)
        found = list(parameters.departures(module, feeds_nonlinearity=following in NONLINEAR))
        weights = parameters.on_host(module.weight)
        first = first_with.setdefault(hashlib.sha256(weights.tobytes()).digest(), name)
        if first != name and weights.any():
            found.append(f"its weights are a copy of those of module {first}")
        if found:
            warn(
                name,
                module,
                f"{'; '.join(found)}. The network has independent, centred Gaussians in their "
                "place, so its kernel may not be the model's. Draw them with nn.init.normal_, or "
                "measure the gap with check_model",
            )


def warn_of_partly_frozen(model: Any) -> None:
    """A layer is trainable or not as a whole, and it is read as its weights are."""
    for name, module in leaves(model):
        if type(module) not in WEIGHTED or module.bias is None:
            continue
        if module.bias.requires_grad != module.weight.requires_grad:
            warn(
                name,
                module,
                "only one of its weight and bias requires gradients. Both are read as the weight "
                "is, so the network's NTK is not the model's. Its NNGP is",
            )
