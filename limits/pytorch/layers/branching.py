"""Joins of branches. A branch is a `Sequential`, and an empty one passes its input on."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of, pixels_of


def _ends(join: LayerModule, branches: Iterable[torch.nn.Module], y: Any) -> list[Any]:
    """What each branch gives. Their pixels must agree, or PyTorch might broadcast them."""
    ends = [branch(y) for branch in branches]
    join.layer.check_branches(join.label, [pixels_of(end) for end in ends])
    return ends


@form_of(nn.Residual)
class ResidualModule(LayerModule):
    """y -> layers(y) + shortcut(y)."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self.layers, self.shortcut = slot.branches

    def forward(self, y: Any) -> Any:
        of_layers, of_shortcut = _ends(self, (self.layers, self.shortcut), y)
        return of_layers + of_shortcut


class JoinModule(LayerModule):
    """What the sum, the product and the concatenation share: a list of `branches`."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        self.branches = torch.nn.ModuleList(slot.branches)


@form_of(nn.Sum)
class SumModule(JoinModule):
    """y -> the sum of the branches."""

    def forward(self, y: Any) -> Any:
        return functools.reduce(operator.add, _ends(self, self.branches, y))


@form_of(nn.Product)
class ProductModule(JoinModule):
    """y -> the product of the branches, unit by unit."""

    def forward(self, y: Any) -> Any:
        return functools.reduce(operator.mul, _ends(self, self.branches, y))


@form_of(nn.Concat)
class ConcatModule(JoinModule):
    """y -> the branches' channels, side by side. Its shares are in the branches' widths."""

    def forward(self, y: Any) -> Any:
        return torch.cat(_ends(self, self.branches, y), dim=-1)
