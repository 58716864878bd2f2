"""A finite layer with weights (Eq. 1 and 4), batched over draws."""

import math
from dataclasses import dataclass

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.inputs import Array
from widelimit.limits import operations


@dataclass(frozen=True)
class Weighted:
    """A layer whose weights are standard normals times `weight_std`."""

    weight_std: Array  # for each filter position
    bias_std: float
    patches: Array | None
    positions: int
    fan_in: int
    copies: int  # of the filter: 1, or one for each position
    rows: int  # of each weight matrix; see FiniteNetwork's `span`
    width: int

    @property
    def normals(self) -> int:
        return self.copies * (self.rows + 1) * self.width

    def scaled_patches(self, y: Array) -> Array:
        """What the standard normals multiply. Scaling this is cheaper than scaling the weights."""
        uniform = (self.weight_std == self.weight_std[0]).all()
        if uniform:
            y = y * self.weight_std[0]
        if self.patches is not None:
            y = operations.gather(self.patches, y)
        if not uniform:
            y *= self.weight_std[:, None]
        return y.reshape(*y.shape[:3], -1)

    def apply(self, features: Array, normals: Array) -> Array:
        draws, inputs = len(normals), features.shape[1]
        parameters = normals.reshape(draws, self.copies, self.rows + 1, self.width)
        weights, biases = parameters[:, :, :-1], parameters[:, :, -1:]
        shared = self.copies == 1
        rows = (
            features.reshape(len(features), 1, -1, self.fan_in)
            if shared
            else features.swapaxes(1, 2)
        )
        if self.rows < self.fan_in:
            rows = _in_own_span(rows)
        z: Array = rows @ weights
        z += self.bias_std * biases
        return z.reshape(draws, inputs, -1, self.width) if shared else z.swapaxes(1, 2)


def weighted(
    layer: nn.Dense | nn.Conv | nn.Local,
    pixels: tuple[int, ...],
    channels: int,
    width: int,
    span: int | None,
) -> tuple[Weighted, tuple[int, ...]]:
    """The layer on inputs of that shape, and the pixels of its output."""
    patches, shares = None, np.ones(1)
    if not isinstance(layer, nn.Dense):
        patches, pixels = operations.patches(layer, pixels)
        size = patches.shape[1]
        shares = np.full(size, 1 / size) if layer.filter_var is None else np.ravel(layer.filter_var)
    positions, fan_in = math.prod(pixels), len(shares) * channels
    copies = positions if isinstance(layer, nn.Local) else 1
    step = Weighted(
        weight_std=np.sqrt(shares * layer.weight_var / channels),
        bias_std=math.sqrt(layer.bias_var),
        patches=patches,
        positions=positions,
        fan_in=fan_in,
        copies=copies,
        rows=fan_in if span is None else min(fan_in, span * positions // copies),
        width=width,
    )
    return step, pixels


def _in_own_span(rows: Array) -> Array:
    """The rows' coordinates in an orthonormal basis of their span."""
    gram = rows @ rows.swapaxes(-1, -2)
    diagonal = np.einsum("...ii->...i", gram)
    diagonal += 1e-10 * diagonal + np.finfo(float).tiny  # patches may be equal, or blank
    return np.linalg.cholesky(gram)
