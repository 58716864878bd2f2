"""The forward pass of finite networks with explicit weights (Eq. 1 and 4), batched over draws.

Padding and strides are done here by padding and slicing an image of pixel numbers. Nothing is
shared with the kernels' index arithmetic, since a bug on both sides would pass every check.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, assert_never

import numpy as np
import sympy as sp
from numpy.lib.stride_tricks import sliding_window_view

from widelimit.kernels import activations, machine
from widelimit.kernels import layers as nn
from widelimit.kernels.errors import InputError, shown, whole_number
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network, check_fits, unrolled

MAX_WIDTH = 2**31

Width: TypeAlias = int | Sequence[int]
# Sees a hidden layer's scaled inputs, its bias's standard deviation, and its pre-activations.
Observer: TypeAlias = Callable[[Array, float, Array], None]


class Pass(NamedTuple):
    """Given the last hidden layer, outputs have covariance K_n = bias_var + features features^T."""

    features: Array  # (draws, inputs, features)
    outputs: Array  # (draws, inputs, outputs)


@dataclass(frozen=True)
class _Weighted:
    """A layer whose weights are standard normals times `weight_std`."""

    weight_std: Array  # for each filter position
    bias_std: float
    patches: Array | None  # the pixel under each filter position, at each output position
    zero_padded: bool
    positions: int
    fan_in: int
    copies: int  # of the filter: 1, or one for each position
    rows: int  # of each weight matrix; see `span`
    width: int

    @property
    def normals(self) -> int:
        return self.copies * (self.rows + 1) * self.width


def hidden_layers(network: Network) -> int:
    """How many layers take a width: all that have weights, except a dense layer at the very end."""
    layers = [layer for _, layer in unrolled(network)]
    return sum(isinstance(layer, nn.Affine) for layer in layers) - isinstance(layers[-1], nn.Dense)


class FiniteNetwork:
    """A network at given widths, as a function of its inputs and of a vector of standard normals.

    With `span`, the network is only ever run on that many inputs at once, and a hidden weight
    matrix is drawn just within the span of what it multiplies. Gaussian weights look the same in
    every orthonormal basis, so the law is exact, and the cost is linear in the width.
    """

    def __init__(
        self,
        network: Network,
        input_shape: tuple[int, ...],
        width: Width,
        outputs: int = 1,
        span: int | None = None,
    ) -> None:
        layers = unrolled(network)
        widths = iter([*_widths(width, hidden_layers(network)), outputs])
        self._steps: list[_Weighted | nn.Activation | nn.Flatten | Array] = []
        pixels, channels = input_shape[:-1], input_shape[-1]
        self.largest_array = math.prod(input_shape)  # for one draw and one input
        for number, (label, layer) in enumerate(layers, 1):
            check_fits(label, layer, pixels)
            match layer:
                case nn.Dense() | nn.Conv() | nn.Local():
                    inputs = None if number == len(layers) else span
                    step, pixels = _weighted(layer, pixels, channels, next(widths), inputs)
                    channels = step.width
                    size = step.positions * max(step.fan_in, step.width)
                    self.largest_array = max(self.largest_array, size)
                    self._steps.append(step)
                case nn.Activation():
                    self._steps.append(layer)
                case nn.Flatten():
                    self._steps.append(layer)
                    pixels, channels = (), math.prod(pixels) * channels
                case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
                    self._steps.append(_pixel_weights(layer, pixels).reshape(1, -1))
                    pixels = ()
                case _:
                    assert_never(layer)

        weighted = [step for step in self._steps if isinstance(step, _Weighted)]
        last = self._steps[-1]
        self._readout = last if isinstance(last, _Weighted) else None
        self.outputs = channels
        self.features = self._readout.fan_in if self._readout else channels
        self.bias_var = self._readout.bias_std**2 if self._readout else 0.0
        self.normals = sum(step.normals for step in weighted)
        self.explicit = all(step.rows == step.fan_in for step in weighted)
        self.readout_normals = self._readout.normals if self._readout else 0
        self.values = sum(step.positions * (step.fan_in + 8 * step.width) for step in weighted)
        self.products = sum(
            step.positions * step.rows * (step.width + step.fan_in * (step.rows < step.fan_in))
            for step in weighted
        )

    def forward(self, x: Array, normals: Array, observe: Observer | None = None) -> Pass:
        """Run one network for each row of `normals` on the inputs `x`."""
        # Throughout: (draws or 1, inputs, pixels, channels).
        y = np.asarray(x, np.float64).reshape(1, len(x), -1, x.shape[-1])
        start = 0
        for step in self._steps:
            if isinstance(step, _Weighted):
                features = _scaled_patches(step, y)
                y = _affine(step, features, normals[:, start : start + step.normals])
                start += step.normals
                if observe and step is not self._readout:
                    observe(features, step.bias_std, y)
            elif isinstance(step, nn.Activation):
                y = _function(step.name)(y)
            elif isinstance(step, nn.Flatten):
                y = y.reshape(len(y), len(x), 1, -1)
            else:
                y = step @ y
        if self._readout is None:
            features = y / math.sqrt(self.outputs)  # Eq. 21
        shape = (len(normals), len(x))
        return Pass(*(np.broadcast_to(a[:, :, 0], (*shape, a.shape[-1])) for a in (features, y)))


def _widths(width: object, count: int) -> list[int]:
    if isinstance(width, np.ndarray):
        width = width.tolist()
    if not isinstance(width, list | tuple | range):
        return [whole_number("width", width, most=MAX_WIDTH)] * count
    if len(width) != count:
        raise InputError(
            f"width must be one number, or one for each of the {count} hidden layers (those with "
            f"weights, except a final dense layer); got {shown(width)}"
        )
    return [whole_number("width", each, most=MAX_WIDTH) for each in width]


def _weighted(
    layer: nn.Dense | nn.Conv | nn.Local,
    pixels: tuple[int, ...],
    channels: int,
    width: int,
    span: int | None,
) -> tuple[_Weighted, tuple[int, ...]]:
    patches, shares, zero_padded = None, np.ones(1), False
    if not isinstance(layer, nn.Dense):
        grid = _patches(layer, pixels)
        size = math.prod(layer.filter)
        patches, zero_padded = grid.reshape(-1, size), layer.padding == "same"
        pixels = grid.shape[: len(pixels)]
        shares = np.full(size, 1 / size) if layer.filter_var is None else np.ravel(layer.filter_var)
    positions, fan_in = math.prod(pixels), len(shares) * channels
    copies = positions if isinstance(layer, nn.Local) else 1
    step = _Weighted(
        weight_std=np.sqrt(shares * layer.weight_var / channels),
        bias_std=math.sqrt(layer.bias_var),
        patches=patches,
        zero_padded=zero_padded,
        positions=positions,
        fan_in=fan_in,
        copies=copies,
        rows=fan_in if span is None else min(fan_in, span * positions // copies),
        width=width,
    )
    return step, pixels


def _patches(layer: nn.Conv | nn.Local, pixels: tuple[int, ...]) -> Array:
    """Pixel numbers, with shape (*output pixels, *filter). One past the last stands for zero."""
    count = math.prod(pixels)
    machine.require_memory(
        8 * count * math.prod(layer.filter) // math.prod(layer.strides),
        f"a {shown(layer.filter)} filter on {count:,} pixels",
        "Use smaller inputs or filters",
    )
    image = np.arange(count).reshape(pixels)
    if layer.padding != "valid":
        margins = []
        for size, length, stride in zip(pixels, layer.filter, layer.strides, strict=True):
            last_start = range(0, size, stride)[-1]
            overhang = max(last_start + length - size, 0)
            margins.append((overhang // 2, overhang - overhang // 2))
        if layer.padding == "circular":
            image = np.pad(image, margins, mode="wrap")
        else:
            image = np.pad(image, margins, constant_values=count)
    every = tuple(slice(None, None, stride) for stride in layer.strides)
    return sliding_window_view(image, tuple(layer.filter))[every]


def _pixel_weights(
    layer: nn.GlobalAvgPool | nn.Pixel | nn.Project, pixels: tuple[int, ...]
) -> Array:
    if isinstance(layer, nn.Project):
        return np.asarray(layer.weights)
    chosen = np.zeros(pixels)
    chosen[tuple(layer.index) if isinstance(layer, nn.Pixel) else ...] = 1
    return chosen / np.count_nonzero(chosen)


def _scaled_patches(step: _Weighted, y: Array) -> Array:
    """What the standard normals multiply. Scaling this is cheaper than scaling the weights."""
    uniform = (step.weight_std == step.weight_std[0]).all()
    if uniform:
        y = y * step.weight_std[0]
    if step.zero_padded:
        y = np.concatenate([y, np.zeros_like(y[:, :, :1])], axis=2)
    if step.patches is not None:
        y = np.take(y, step.patches, axis=2)
    if not uniform:
        y *= step.weight_std[:, None]
    return y.reshape(*y.shape[:3], -1)


def _affine(step: _Weighted, features: Array, normals: Array) -> Array:
    draws, inputs = len(normals), features.shape[1]
    parameters = normals.reshape(draws, step.copies, step.rows + 1, step.width)
    weights, biases = parameters[:, :, :-1], parameters[:, :, -1:]
    shared = step.copies == 1
    rows = (
        features.reshape(len(features), 1, -1, step.fan_in) if shared else features.swapaxes(1, 2)
    )
    if step.rows < step.fan_in:
        rows = _in_own_span(rows)
    z: Array = rows @ weights
    z += step.bias_std * biases
    return z.reshape(draws, inputs, -1, step.width) if shared else z.swapaxes(1, 2)


def _in_own_span(rows: Array) -> Array:
    """The rows' coordinates in an orthonormal basis of their span."""
    gram = rows @ rows.swapaxes(-1, -2)
    diagonal = np.einsum("...ii->...i", gram)
    diagonal += 1e-10 * diagonal + np.finfo(float).tiny  # patches may be equal, or blank
    return np.linalg.cholesky(gram)


@functools.cache
def _function(name: str) -> Callable[[Array], Array]:
    function: Callable[[Array], Array] = sp.lambdify(
        activations.x, activations.ACTIVATIONS[name].function, ["scipy", "numpy"]
    )
    return function
