"""A written-out activation as a PyTorch module."""

from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.expressions import parse
from widelimit.kernels.model.functions.overflow import Evaluator

_evaluated = Evaluator(torch, torch.special, torch.Tensor.detach)


class Formula(torch.nn.Module):
    """An activation that PyTorch has no module for."""

    def __init__(self, layer: nn.Activation) -> None:
        super().__init__()
        self.text = layer.expr or layer.name

    def forward(self, values: Any) -> Any:
        return _evaluated(parse(self.text), values)

    def extra_repr(self) -> str:
        return self.text
