"""What a layer's PyTorch form is given, and the register of those forms.

A form is a function or a class that takes a `Slot` and gives a module. It need not state the
shape of its output, which is found by running it on an empty batch.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from widelimit.kernels.model.layers import Layer
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by


class Supply(NamedTuple):
    """What all the layers of a module make their parameters from, in the order that they run."""

    widths: Iterator[int]  # of the layers with weights
    draw: Callable[[tuple[int, ...]], Array]  # standard normals of a shape
    dtype: Any
    parameterization: str | None
    positions: Mapping[str, int]  # of each position embedding, by its tie or else its label
    tied: dict[str, torch.nn.Module]  # the modules so far that later layers may use again


class Slot(NamedTuple):
    """A layer, and what reaches it from inputs of the shape that the module is built for."""

    label: str
    layer: Any
    pixels: tuple[int, ...]  # none after a readout, even one that leaves them in the tensor
    channels: int
    branches: tuple[torch.nn.Sequential, ...]
    supply: Supply


Form: TypeAlias = Callable[[Slot], torch.nn.Module]
_Registered = TypeVar("_Registered", bound=Form)

_FORMS: dict[type[Layer], Form] = {}


def form_of(*kinds: type[Layer]) -> Callable[[_Registered], _Registered]:
    """Register a form for these classes of layer, and for their subclasses."""

    def registered(form: _Registered) -> _Registered:
        _FORMS.update(dict.fromkeys(kinds, form))
        return form

    return registered


def module_at(slot: Slot) -> torch.nn.Module:
    """The module of the layer at `slot`, with its parameters drawn. Tied layers have one module."""
    name, tied = slot.layer.tied_to, slot.supply.tied
    if name is None:
        return _new_module(slot)
    if name not in tied:
        tied[name] = _new_module(slot)
    elif slot.layer.has_weights:
        next(slot.supply.widths)  # each use has its place among the widths
    return tied[name]


def _new_module(slot: Slot) -> torch.nn.Module:
    for kind in type(slot.layer).__mro__:
        if kind in _FORMS:
            return _FORMS[kind](slot)
    raise InputError(f"{slot.label} has no PyTorch form")


class LayerModule(torch.nn.Module):
    """A module that knows its layer, so as to name it when it refuses pixels of another size."""

    def __init__(self, slot: Slot) -> None:
        super().__init__()
        self.label = slot.label
        self.layer = slot.layer
        self.pixels = slot.pixels

    def check_fits(self, y: Any) -> None:
        """Refuse a batch `y` whose pixels the layer cannot act on."""
        if pixels_of(y) != self.pixels:
            self.layer.check_fits(self.label, pixels_of(y))

    def check_same_pixels(self, y: Any, reason: str) -> None:
        """Refuse a batch `y` whose pixels are not those that the module was built for."""
        if pixels_of(y) != self.pixels:
            raise InputError(
                f"{self.label} was built for {by(self.pixels)} pixels, and {by(pixels_of(y))} "
                f"reach it. It takes no other size, since {reason}"
            )

    def extra_repr(self) -> str:
        return self.label


def pixels_of(y: Any) -> tuple[int, ...]:
    """The sizes of the pixel axes of a batch of shape (count, *pixels, channels)."""
    return tuple(y.shape[1:-1])


def along(axis: int, values: Any, y: Any) -> Any:
    """A vector of `values`, shaped to multiply `y` along that axis."""
    later_axes = y.ndim - 1 - axis
    return values.reshape(-1, *[1] * later_axes)
