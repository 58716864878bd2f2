"""Layers that divide by a statistic of their own input."""

from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers.forms import LayerModule, Place, form_of

TINY = 1e-30  # as the eps of a layer norm, it keeps a blank pixel blank


class WholeNormModule(LayerModule):
    """y -> (y - mean) / standard deviation, both over an input's channels and pixels."""

    def forward(self, y: Any) -> Any:
        return torch.nn.functional.layer_norm(y, y.shape[1:], eps=TINY)


@form_of(nn.LayerNorm)
def _layer_norm(place: Place) -> torch.nn.Module:
    if place.layer.over == "all" and place.pixels:
        return WholeNormModule(place)
    return torch.nn.LayerNorm(place.channels, TINY, elementwise_affine=False)
