"""The kernel recursion on one dense matrix over all inputs and pixels, for small inputs.

It shares no rule, graph or index arithmetic with the kernels.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions.plain_integrals import NAMED

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(96)


class State(NamedTuple):
    """The NNGP kernel and the NTK. Each has a row for each pixel of each input, in C order."""

    nngp: Array
    ntk: Array
    pixels: tuple[int, ...]

    @classmethod
    def of(cls, x: Array) -> "State":
        units = x.reshape(-1, x.shape[-1])
        kernel = units @ units.T / x.shape[-1]
        return cls(kernel, np.zeros_like(kernel), x.shape[1:-1])

    @property
    def inputs(self) -> int:
        """How many there are."""
        return len(self.nngp) // math.prod(self.pixels)

    def mapped(self, linear: Callable[[Array], Array], pixels: tuple[int, ...]) -> "State":
        return State(linear(self.nngp), linear(self.ntk), pixels)

    def through(self, layers: Sequence[nn.Layer]) -> "State":
        state = self
        for layer in layers:
            state = _step(state, layer)
        return state


def _step(state: State, layer: nn.Layer) -> State:
    kernel, tangent, pixels = state
    match layer:
        case nn.Dense():
            return _weighted(state, layer)
        case nn.Conv():
            return _weighted(_filtered(state, layer), layer)
        case nn.Local():
            shared = _weighted(_filtered(state, layer), layer)
            same_pixel = np.tile(np.eye(math.prod(shared.pixels)), (state.inputs, state.inputs))
            return shared.mapped(lambda k: k * same_pixel, shared.pixels)
        case nn.Activation():
            products, slopes = _activated(layer.name, kernel)
            return State(products, slopes * tangent, pixels)
        case nn.AvgPool():
            reads, pooled = _reads(state, layer, (1,) * len(pixels))
            units = np.eye(len(kernel) + 1, len(kernel))
            means = sum(units[read] for read in reads) / len(reads)
            return state.mapped(lambda k: means @ k @ np.transpose(means), pooled)
        case nn.LayerNorm():
            deviations = np.sqrt(np.diag(kernel))
            return state.mapped(lambda k: k / np.outer(deviations, deviations), pixels)
        case nn.Dropout(rate=rate):
            return state.mapped(lambda k: k + np.diag(np.diag(k)) * rate / (1 - rate), pixels)
        case nn.Residual():
            first, second = state.through(layer.layers), state.through(layer.shortcut)
            return State(first.nngp + second.nngp, first.ntk + second.ntk, first.pixels)
        case nn.Repeat():
            return state.through(layer.layers * layer.times)
        case nn.Flatten():
            size = math.prod(pixels)
            return _read_out(state, np.eye(size) / size)
        case nn.GlobalAvgPool():
            size = math.prod(pixels)
            return _read_out(state, np.ones((size, size)) / size**2)
        case nn.Pixel():
            chosen = np.zeros(pixels)
            chosen[tuple(layer.index)] = 1
            return _read_out(state, np.outer(chosen, chosen))
        case nn.Project():
            weights = np.ravel(np.asarray(layer.weights))
            return _read_out(state, np.outer(weights, weights))
    raise NotImplementedError(f"the plain recursion has no step for {layer}")


def _weighted(state: State, layer: nn.WithWeights) -> State:
    kernel = layer.bias_var + layer.weight_var * state.nngp
    return State(kernel, kernel + layer.weight_var * state.ntk, state.pixels)


def _filtered(state: State, layer: nn.Filtered) -> State:
    reads, pixels = _reads(state, layer, layer.dilations)
    shares = np.full(len(reads), 1 / len(reads))
    if layer.filter_var is not None:
        shares = np.ravel(layer.filter_var)

    def summed(kernel: Array) -> Array:
        padded = np.pad(kernel, (0, 1))
        terms = (share * padded[read][:, read] for share, read in zip(shares, reads, strict=True))
        return np.asarray(sum(terms))

    return state.mapped(summed, pixels)


def _reads(
    state: State, layer: nn.Filtered | nn.Pool, dilations: Sequence[int]
) -> tuple[list[Array], tuple[int, ...]]:
    """For each position of the window, the row that each output reads; and the output's pixels.

    Padding reads row -1.
    """
    sizes = layer.filter if isinstance(layer, nn.Filtered) else layer.window
    padding, positions, pixels = [(0, 0)], [], []
    for n, size, stride, dilation in zip(
        state.pixels, sizes, layer.strides, dilations, strict=True
    ):
        span = (size - 1) * dilation + 1
        outputs = (n - span) // stride + 1 if layer.padding == "valid" else math.ceil(n / stride)
        missing = max((outputs - 1) * stride + span - n, 0)
        padding.append((missing // 2, missing - missing // 2))
        positions.append([at * dilation + stride * np.arange(outputs) for at in range(size)])
        pixels.append(outputs)
    rows = np.arange(len(state.nngp)).reshape(-1, *state.pixels)
    if layer.padding == "circular":
        rows = np.pad(rows, padding, mode="wrap")
    else:
        rows = np.pad(rows, padding, constant_values=-1)
    inputs = np.arange(state.inputs)
    reads = [rows[np.ix_(inputs, *position)].ravel() for position in itertools.product(*positions)]
    return reads, tuple(pixels)


def _read_out(state: State, weights: Array) -> State:
    """The sum over pairs of pixels, with these weights."""
    shape = (state.inputs, len(weights)) * 2
    return state.mapped(lambda k: np.einsum("iajb,ab->ij", k.reshape(shape), weights), ())


def _activated(name: str, kernel: Array) -> tuple[Array, Array]:
    """E[phi(u) phi(v)] and E[phi'(u) phi'(v)]."""
    variances = np.diag(kernel)
    if name == "erf":  # Williams 1997
        spread = np.outer(1 + 2 * variances, 1 + 2 * variances)
        slopes = 4 / np.pi / np.sqrt(spread - 4 * kernel**2)
        return 2 / np.pi * np.arcsin(2 * kernel / np.sqrt(spread)), slopes
    scale = np.sqrt(np.outer(variances, variances))
    cosine = np.clip(kernel / scale, -1, 1)
    sine = np.sqrt(1 - cosine**2)
    if name == "relu":  # Cho and Saul 2009
        both_fire = (np.pi - np.arccos(cosine)) / (2 * np.pi)
        return scale * (sine / (2 * np.pi) + cosine * both_fire), both_fire
    # Gauss-Hermite nodes serve a smooth function at a moderate variance. They give no NTK here.
    phi, weights = NAMED[name].phi, _WEIGHTS / _WEIGHTS.sum()
    deviations = np.sqrt(variances)
    v = cosine[..., None, None] * _NODES[:, None] + sine[..., None, None] * _NODES
    given_u = phi(deviations[:, None, None] * v) @ weights
    products = (phi(deviations[:, None, None] * _NODES) * given_u) @ weights
    return products, np.full_like(products, np.nan)
