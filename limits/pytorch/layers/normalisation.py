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


@form_of(nn.BatchNorm)
class BatchNormModule(LayerModule):
    """y -> (y - mean) / standard deviation, both over the batch and its pixels, in any mode."""

    def forward(self, y: Any) -> Any:
        rows = y.flatten(0, -2)
        rows = rows - rows[:1]  # so that a constant channel is exactly 0
        centred = rows - rows.mean(0)
        return (centred * (centred.square().mean(0) + TINY).rsqrt()).reshape(y.shape)
