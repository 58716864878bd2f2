"""Layers that divide by a statistic of their own input."""

from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of

TINY = 1e-30  # as the eps of a layer norm, it keeps a blank pixel blank


class WholeNormModule(LayerModule):
    """y -> (y - mean) / standard deviation, both over an input's channels and pixels."""

    def forward(self, y: Any) -> Any:
        return torch.nn.functional.layer_norm(y, y.shape[1:], eps=TINY)


@form_of(nn.LayerNorm)
def _layer_norm(slot: Slot) -> torch.nn.Module:
    if slot.layer.over == "all" and slot.pixels:
        return WholeNormModule(slot)
    return torch.nn.LayerNorm(slot.channels, TINY, elementwise_affine=False)
