"""Layers for sequences: attention, positions and recurrence."""

import math
from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.pytorch.layers.forms import LayerModule, Slot, form_of, module_at, pixels_of
from widelimit.limits.pytorch.layers.weighted import linear


def _matrix(slot: Slot, width: int, weight_var: float) -> torch.nn.Module:
    """A dense layer that has no bias under any parameterisation."""
    layer = nn.Dense(weight_var=weight_var, trainable=slot.layer.trainable)
    supply = slot.supply._replace(parameterization=slot.supply.parameterization or "standard")
    return linear(slot._replace(layer=layer, supply=supply), width)


@form_of(nn.Attention)
class AttentionModule(LayerModule):
    """y -> softmax(scale queries(y) keys(y)^T) values(y), in each head and over all pixels.

    With linear scaling the queries serve as keys, and `keys` is None.
    """

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        width = next(slot.supply.widths)
        head_size = width // self.layer.heads
        is_linear = self.layer.scaling == "linear"
        self.scale = self.layer.score_var / (head_size if is_linear else math.sqrt(head_size))
        self.queries = _matrix(slot, width, 1)
        self.keys = None if is_linear else _matrix(slot, width, 1)
        self.values = _matrix(slot, width, self.layer.weight_var)

    def _by_head(self, z: Any) -> Any:
        """(count, heads, pixels, channels of a head)."""
        return z.flatten(1, -2).unflatten(2, (self.layer.heads, -1)).transpose(1, 2)

    def forward(self, y: Any) -> Any:
        # Written out, since the fused form has no second derivative and no forward one.
        queries = self._by_head(self.queries(y))
        keys = queries if self.keys is None else self._by_head(self.keys(y))
        scores = self.scale * queries @ keys.mT
        if self.layer.causal:
            order = torch.arange(scores.shape[-1], device=y.device)
            scores = scores.masked_fill(order[:, None] < order, -math.inf)
        z = scores.softmax(-1) @ self._by_head(self.values(y))
        return z.transpose(1, 2).flatten(2).unflatten(1, pixels_of(y))


@form_of(nn.PositionEmbedding)
class PositionEmbeddingModule(LayerModule):
    """y -> y + `vectors`, which are (*pixels, channels). A shorter input takes the first."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        supply = slot.supply
        positions = supply.positions[self.layer.tied_to or slot.label]
        normals = supply.draw((positions, slot.channels))
        normals = normals.reshape(-1, *slot.pixels[1:], slot.channels)
        std = math.sqrt(self.layer.embedding_var)
        if supply.parameterization == "ntk":
            self.register_buffer("vectors_std", torch.tensor(std, dtype=supply.dtype))
        else:
            normals *= std
            self.register_buffer("vectors_std", None)
        vectors = torch.tensor(normals, dtype=supply.dtype)
        self.vectors = torch.nn.Parameter(vectors, self.layer.trainable)

    def forward(self, y: Any) -> Any:
        pixels, most = pixels_of(y), tuple(self.vectors.shape[:-1])
        if pixels[0] > most[0] or pixels[1:] != most[1:]:
            raise InputError(
                f"{self.label} has vectors for {by(most)} positions, and {by(pixels)} reach it. "
                "Only the first axis may be shorter, so build the module for the longest input"
            )
        vectors = self.vectors[: pixels[0]]
        return y + (vectors if self.vectors_std is None else self.vectors_std * vectors)


@form_of(nn.Recurrent)
class RecurrentModule(LayerModule):
    """s[t] = activation(from_input(y[t]) + from_state(s[t - 1])), from a state of 0."""

    def __init__(self, slot: Slot) -> None:
        super().__init__(slot)
        layer = self.layer
        width = next(slot.supply.widths)
        driving = nn.Dense(
            weight_var=layer.input_var, bias_var=layer.bias_var, trainable=layer.trainable
        )
        self.from_input = linear(slot._replace(layer=driving), width)
        self.from_state = _matrix(slot._replace(channels=width), width, layer.state_var)
        self.activation = module_at(slot._replace(layer=layer.activation, channels=width))

    def forward(self, y: Any) -> Any:
        driven = self.from_input(y)
        # The state of 0 is multiplied too, so that a single step gives W a gradient, of 0.
        states = [torch.zeros_like(driven[:, 0])]
        for now in driven.unbind(1):
            states.append(self.activation(now + self.from_state(states[-1])))
        return torch.stack(states[1:], 1)
