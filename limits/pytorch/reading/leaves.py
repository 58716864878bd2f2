"""The modules that a `Sequential` runs, and what messages call them."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch

from widelimit.kernels.model.layers.arguments import MAX_NESTING
from widelimit.kernels.support.errors import AccuracyWarning, whole_number


def is_sequential(module: object) -> bool:
    """Whether it is a `Sequential`, or a subclass that still runs its modules in order."""
    kind: Any = type(module)
    return issubclass(kind, torch.nn.Sequential) and all(
        getattr(kind, name) is getattr(torch.nn.Sequential, name)
        for name in ("forward", "__call__", "_call_impl", "__iter__")
    )


def leaves(model: Any, within: str = "") -> Iterator[tuple[str, Any]]:
    """The name and module of each step, with nested `Sequential`s written out."""
    whole_number("the nesting of Sequentials", within.count("."), least=0, most=MAX_NESTING)
    # Not named_children, which lists a module only once however often it runs.
    for name, module in model._modules.items():
        if is_sequential(module):
            yield from leaves(module, f"{within}{name}.")
        else:
            yield within + name, module


def title(name: str, module: object) -> str:
    """What a message calls the module of that name. The whole model has none."""
    return f"module {name} ({type(module).__name__})" if name else "the model"


def warn(name: str, module: object, text: str) -> None:
    """Warn that the network may differ from the module. Call it one level below `from_module`."""
    warnings.warn(f"{title(name, module)}: {text}", AccuracyWarning, stacklevel=4)
