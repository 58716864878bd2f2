"""Read the settings of PyTorch's modules."""

from collections.abc import Sequence
from typing import Any

import torch

from widelimit.kernels.support.errors import InputError


def by_axes(name: str) -> dict[type, int]:
    """PyTorch's three classes of a name, such as Conv1d to Conv3d, each with its pixel axes."""
    return {getattr(torch.nn, f"{name}{axes}d"): axes for axes in (1, 2, 3)}


def on_axes(value: Any, axes: int) -> tuple[Any, ...]:
    """A setting for each pixel axis. PyTorch takes one value, even in a tuple, for all of them."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * axes if len(values) == 1 else values


def require(module: Any, **settings: object) -> None:
    """Refuse a module that has any of these settings at another value."""
    for name, wanted in settings.items():
        if any(each != wanted for each in on_axes(getattr(module, name, wanted), 1)):
            raise InputError(f"{name} is {getattr(module, name)}, and only {wanted} is supported")
