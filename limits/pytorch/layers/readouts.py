"""Readouts: from (count, *pixels, channels) to (count, channels), but for `keep_pixels`."""

from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of


@form_of(nn.Flatten)
class FlattenModule(LayerModule):
    """Each channel of each pixel becomes a channel, in C order."""

    def forward(self, y: Any) -> Any:
        self.check_same_pixels(y, "its channels stand for particular pixels")
        return y.flatten(1)


@form_of(nn.GlobalAvgPool)
class GlobalAvgPoolModule(LayerModule):
    """The mean over pixels."""

    def forward(self, y: Any) -> Any:
        return y.flatten(1, -2).mean(1)


@form_of(nn.GlobalSumPool)
class GlobalSumPoolModule(LayerModule):
    """The sum over pixels."""

    def forward(self, y: Any) -> Any:
        return y.flatten(1, -2).sum(1)


@form_of(nn.Pixel)
class PixelModule(LayerModule):
    """The channels of one pixel."""

    def forward(self, y: Any) -> Any:
        self.check_fits(y)
        return y[:, *self.layer.index]


@form_of(nn.LastStep)
class LastStepModule(LayerModule):
    """The channels of the last pixel."""

    def forward(self, y: Any) -> Any:
        return y.flatten(1, -2)[:, -1]


@form_of(nn.Project)
class ProjectModule(LayerModule):
    """The sum over pixels a of h[a] y[a], for fixed weights h."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        weights = torch.tensor(self.layer.weights, dtype=slot.supply.dtype)
        self.register_buffer("weights", weights.reshape(-1, 1), persistent=False)

    def forward(self, y: Any) -> Any:
        self.check_fits(y)
        return (y.flatten(1, -2) * self.weights).sum(1)


@form_of(nn.KeepPixels)
class KeepPixelsModule(LayerModule):
    """It passes on (count, *pixels, channels). The layers after it act on each pixel."""

    def forward(self, y: Any) -> Any:
        return y
