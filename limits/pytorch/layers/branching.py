"""Joins of branches. A branch is a `Sequential`, and an empty one passes its input on."""

import abc
import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of, pixels_of


class JoinModule(LayerModule, abc.ABC):
    """y -> its branches' outputs, combined."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self._hold(slot.branches)

    def _hold(self, branches: tuple[torch.nn.Sequential, ...]) -> None:
        self.branches = torch.nn.ModuleList(branches)

    def every_branch(self) -> Iterable[torch.nn.Sequential]:
        """In the order in which they run."""
        return list(self.branches)

    @abc.abstractmethod
    def _combined(self, ends: list[Any]) -> Any:
        """Of outputs whose pixels agree."""

    def joined(self, ends: list[Any]) -> Any:
        """From what each branch gives. Their pixels must agree, or PyTorch might broadcast them."""
        self.layer.check_branches(self.label, [pixels_of(end) for end in ends])
        return self._combined(ends)

    def forward(self, y: Any) -> Any:
        return self.joined([branch(y) for branch in self.every_branch()])


@form_of(nn.Sum)
class SumModule(JoinModule):
    """y -> the sum of the branches."""

    def _combined(self, ends: list[Any]) -> Any:
        return functools.reduce(operator.add, ends)


@form_of(nn.Residual)
class ResidualModule(SumModule):
    """y -> layers(y) + shortcut(y)."""

    def _hold(self, branches: tuple[torch.nn.Sequential, ...]) -> None:
        self.layers, self.shortcut = branches

    def every_branch(self) -> Iterable[torch.nn.Sequential]:
        return self.layers, self.shortcut


@form_of(nn.Product)
class ProductModule(JoinModule):
    """y -> the product of the branches, unit by unit."""

    def _combined(self, ends: list[Any]) -> Any:
        return functools.reduce(operator.mul, ends)


@form_of(nn.Concat)
class ConcatModule(JoinModule):
    """y -> the branches' channels, side by side. Its shares are in the branches' widths."""

    def _combined(self, ends: list[Any]) -> Any:
        return torch.cat(ends, dim=-1)
