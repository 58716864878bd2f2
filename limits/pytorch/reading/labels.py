"""A label for each entry of each tensor, which says what that entry holds.

Each *source*, such as a layer's units or a parameter, owns a range of positive labels. A constant
has the label 0, and what could not be read has a negative one. Labels are kept for each block of
memory, so a view sees those of its base, and a write in place reaches every alias.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError


@dataclass(frozen=True, eq=False)
class Origin:
    """The memory of a parameter. Several parameters may lie in one block."""

    name: str
    tensor: Any


class Unread(NamedTuple):
    """Why a value could not be read, and how many values had been read before it."""

    error: InputError
    progress: int


def block_of(tensor: Any) -> Any:
    """All the memory that a tensor lies in, as a vector."""
    return tensor.detach().as_strided((_block_size(tensor),), (1,), 0)


def _block_size(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def _key(tensor: Any) -> int | None:
    if tensor.layout != torch.strided or tensor.is_nested:
        return None
    return int(tensor.untyped_storage()._cdata)


def _like(tensor: Any, block: Array) -> Array:
    """The entries of `block` that lie where the tensor's do in its own."""
    strides = [stride * block.itemsize for stride in tensor.stride()]
    return np.lib.stride_tricks.as_strided(block[tensor.storage_offset() :], tensor.shape, strides)


class Ledger:
    """The labels of one run of a model."""

    def __init__(self, model: Any) -> None:
        self.sources: list[Any] = [None]
        self.starts = [0]
        self._next = 1
        self._unread: list[Unread] = []
        self._blocks: dict[int | None, Array] = {}
        self._alive: list[Any] = []  # so that no block's address is used again
        self._parameters: dict[int | None, int] = {}
        for name, parameter in model.named_parameters():
            if _key(parameter) not in self._parameters:
                start = self.add(Origin(name, parameter), _block_size(parameter))
                self._parameters[_key(parameter)] = start

    def add(self, source: object, count: int) -> int:
        """The first of so many new labels, which belong to `source`."""
        self.sources.append(source)
        self.starts.append(self._next)
        self._next += count
        return self.starts[-1]

    def add_unread(self, unread: Unread) -> int:
        """The label of values that could not be read. They matter only if they are used."""
        self._unread.append(unread)
        return -len(self._unread)

    def unread(self, label: int) -> Unread:
        return self._unread[-label - 1]

    def numbers(self, labels: Any) -> Any:
        """The position in `sources` of each label's source."""
        return np.searchsorted(self.starts, labels, side="right") - 1

    def only_source(self, labels: Array) -> tuple[Any, int]:
        """The source of all these labels and its first label, or None if there are several."""
        low, high = self.numbers([labels.min(), labels.max()])
        return (self.sources[low], self.starts[low]) if low == high else (None, 0)

    def knows(self, tensor: Any) -> bool:
        """Whether any entry in the tensor's memory has a label."""
        return _key(tensor) in self._blocks or self.is_parameter(tensor)

    def is_parameter(self, tensor: Any) -> bool:
        return _key(tensor) in self._parameters

    def of(self, tensor: Any) -> Array | None:
        """The labels of a tensor's entries, or None if it is a constant."""
        if not torch.is_tensor(tensor) or not self.knows(tensor) or not tensor.numel():
            return None
        if self.is_parameter(tensor):  # made when needed, as they are twice the parameter's size
            start = self._parameters[_key(tensor)]
            return _like(tensor, np.arange(start, start + _block_size(tensor)))
        labels = _like(tensor, self._blocks[_key(tensor)])
        return labels.copy() if labels.any() else None

    def write(self, tensor: Any, labels: Any) -> None:
        """Give the tensor's entries these labels, which are broadcast to its shape."""
        if _key(tensor) is None:
            raise InputError("it makes a sparse or nested tensor")
        if _key(tensor) not in self._blocks:
            self._blocks[_key(tensor)] = np.zeros(_block_size(tensor), np.int64)
            self._alive.append(tensor.untyped_storage())
        _like(tensor, self._blocks[_key(tensor)])[...] = labels
