"""One call of one of PyTorch's operations, as a rule sees it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading.labels import Ledger


class Operand(NamedTuple):
    """A tensor or a number, and its labels unless it is a constant."""

    values: Any
    labels: Array | None


class Call:
    """An ATen operation with its arguments, under the names of its schema.

    Attributes:
        name: That of the operation, without the underscore of a form that works in place.
        within: The call that the model made, if this one is only a part of it.
        result: What it returned, once it has run.
    """

    def __init__(
        self, function: Any, given: Sequence[Any], keywords: dict[str, Any], within: "Call | None"
    ) -> None:
        self.function = function
        self.name: str = function.overloadpacket.__name__.removesuffix("_")
        self.within = within
        self.given = tuple(given)
        self.keywords = keywords
        self.result: Any = None
        self._labels: dict[int, Array | None] = {}
        self._overwritten: dict[int, Any] = {}

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        schema = self.function._schema.arguments
        defaults = {each.name: each.default_value for each in schema}
        return defaults | dict(zip(defaults, self.given, strict=False)) | self.keywords

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.arguments.get(name, default)

    @property
    def tensors(self) -> list[Any]:
        return tensors_in([*self.given, *self.keywords.values()])

    @property
    def written(self) -> list[Any]:
        """The arguments that it changes in place."""
        schema = self.function._schema.arguments
        names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        return tensors_in([self[name] for name in names])

    def look_up(self, ledger: Ledger) -> list[Array]:
        """Note and return its arguments' labels. It must not have run yet."""
        self._labels = {id(tensor): ledger.of(tensor) for tensor in self.tensors}
        self._overwritten = {id(tensor): tensor.clone() for tensor in self.written}
        return [labels for labels in self._labels.values() if labels is not None]

    def run(self) -> Any:
        self.result = self.function(*self.given, **self.keywords)
        return self.result

    def operand(self, argument: Any) -> Operand:
        """An argument as it was before the call, given by its name or as itself."""
        value = self.get(argument) if isinstance(argument, str) else argument
        return Operand(self._overwritten.get(id(value), value), self._labels.get(id(value)))

    def labels(self, argument: Any = None) -> Array:
        """Those of an argument that must depend on the input. By default it is the first."""
        labels = self.operand(self.given[0] if argument is None else argument).labels
        if labels is None:
            raise InputError("it acts on a constant, where a value of the input is expected")
        return labels

    def require(self, **settings: object) -> None:
        """Refuse a call that has any of these settings at another value."""
        for name, wanted in settings.items():
            if any(each != wanted for each in on_axes(self.get(name, wanted), 1)):
                raise InputError(f"{name} is {self[name]}, and only {wanted} is supported")


def tensors_in(value: Any) -> list[Any]:
    """The tensor itself, or those in nested lists."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if torch.is_tensor(value) else []


def on_axes(value: Any, axes: int) -> tuple[Any, ...]:
    """A setting for each pixel axis. PyTorch takes one value, even in a tuple, for all of them."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * axes if len(values) == 1 else values


def common_value(values: Any) -> float | None:
    """The number that all the entries are, if they are equal."""
    if not torch.is_tensor(values):
        return float(values)
    first = values.reshape(-1)[0]
    return float(first) if (values == first).all() else None
