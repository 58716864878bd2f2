"""The forward pass of finite networks with explicit weights (Eq. 1 and 4), batched over draws.

Nothing here is shared with the kernels' arithmetic, since a bug on both sides would pass every
check.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, assert_never

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import (
    Network,
    require_numbers,
    unrolled,
)
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.limits.networks import operations
from widelimit.limits.networks.channels import MAX_WIDTH, hidden_widths
from widelimit.limits.networks.channels import Width as Width
from widelimit.limits.networks.channels import hidden_layers as hidden_layers
from widelimit.limits.networks.normals import uniforms
from widelimit.limits.networks.weighted import Weighted, weighted

# Sees a hidden layer's scaled inputs, its bias's standard deviation, and its pre-activations.
Observer: TypeAlias = Callable[[Array, float, Array], None]
# Sees an activation's function, and the values that it is about to act on.
Watcher: TypeAlias = Callable[[Callable[[Array], Array], Array], None]


class Pass(NamedTuple):
    """Given the last hidden layer, outputs have covariance K_n = bias_var + features features^T."""

    features: Array  # (draws, inputs, features)
    outputs: Array  # (draws, inputs, outputs)


class _Sum(NamedTuple):
    layers: "list[_Step]"
    shortcut: "list[_Step]"


class _Dropout(NamedTuple):
    rate: float


class _Activation(NamedTuple):
    function: Callable[[Array], Array]


_Step: TypeAlias = Weighted | _Sum | _Dropout | _Activation | Callable[[Array], Array]
_Shape: TypeAlias = tuple[tuple[int, ...], int]  # pixels and channels


def checked_outputs(outputs: object, network: Network) -> int:
    count = whole_number("outputs", outputs, most=MAX_WIDTH)
    if count != 1 and not isinstance(unrolled(network)[-1].layer, nn.Dense):
        raise InputError(f"outputs is {count}, but the network has no final dense layer; add one")
    return count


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
        require_numbers(network)
        self.widths = hidden_widths(network, width)
        self._widths = iter([*self.widths, outputs])
        self.span, self._final = span, unrolled(network)[-1]
        self._weighted: list[Weighted] = []
        self.mask_keys: list[int] = []  # where each dropout's key lies among the normals
        self.largest_array = math.prod(input_shape)  # for one draw and one input
        self._steps, (_, channels) = self._build(
            unrolled(network), (input_shape[:-1], input_shape[-1])
        )

        weighted, last = self._weighted, self._steps[-1]
        self._readout = last if isinstance(last, Weighted) else None
        self.outputs = channels
        self.features = self._readout.fan_in if self._readout else channels
        self.bias_var = self._readout.bias_std**2 if self._readout else 0.0
        self.normals = self._normals_so_far()
        self.explicit = all(step.rows == step.fan_in for step in weighted)
        self.normals_by_layer = [step.normals for step in weighted]
        self.first_normals = weighted[0].normals if weighted else 0
        self.readout_normals = self._readout.normals if self._readout else 0
        self.values = sum(step.positions * (step.fan_in + 8 * step.width) for step in weighted)
        self.products = sum(
            step.positions * step.rows * (step.width + step.fan_in * (step.rows < step.fan_in))
            for step in weighted
        )

    def _normals_so_far(self) -> int:
        return sum(step.normals for step in self._weighted) + len(self.mask_keys)

    def _build(self, layers: Sequence[Labelled], shape: _Shape) -> tuple[list[_Step], _Shape]:
        steps = []
        for labelled in layers:
            labelled.layer.check_fits(labelled.label, shape[0])
            step, shape = self._step(labelled, *shape)
            steps.append(step)
        return steps, shape

    def _step(
        self, labelled: Labelled, pixels: tuple[int, ...], channels: int
    ) -> tuple[_Step, _Shape]:
        label, layer, branches = labelled
        match layer:
            case nn.Dense() | nn.Conv() | nn.Local():
                span = None if labelled is self._final else self.span
                step, pixels = weighted(layer, pixels, channels, next(self._widths), span)
                size = step.positions * max(step.fan_in, step.width)
                self.largest_array = max(self.largest_array, size)
                self._weighted.append(step)
                return step, (pixels, step.width)
            case nn.Activation():
                return _Activation(on_arrays(layer.function)), (pixels, channels)
            case nn.AvgPool() | nn.MaxPool():
                patches, pixels = operations.patches(layer, pixels)
                self.largest_array = max(self.largest_array, patches.size * channels)
                pool = operations.mean if isinstance(layer, nn.AvgPool) else operations.maximum
                return functools.partial(pool, patches), (pixels, channels)
            case nn.LayerNorm():
                return operations.normalise, (pixels, channels)
            case nn.Dropout():
                self.mask_keys.append(self._normals_so_far())
                return _Dropout(layer.rate), (pixels, channels)
            case nn.Residual():
                (a, shape), (b, other) = (self._build(b, (pixels, channels)) for b in branches)
                layer.check_branches(label, [shape[0], other[0]])
                if shape[1] != other[1]:
                    raise InputError(
                        f"{label}: its layers end at width {shape[1]} and its shortcut at "
                        f"{other[1]}; give the layers whose outputs are added the same width"
                    )
                return _Sum(a, b), shape
            case nn.Flatten():
                return operations.flatten, ((), math.prod(pixels) * channels)
            case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
                weights = operations.pixel_weights(layer, pixels)
                return functools.partial(operations.project, weights), ((), channels)
            case _:
                assert_never(layer)

    def forward(
        self,
        x: Array,
        normals: Array,
        observe: Observer | None = None,
        first: int = 0,
        watch: Watcher | None = None,
    ) -> Pass:
        """Run one network for each row of `normals` on `x`, whose inputs count from `first`.

        The work is done where `normals` are, in their dtype.
        """
        xp, used, features = devices.of(normals), 0, x

        def take(count: int) -> Array:
            nonlocal used
            used += count
            return normals[:, used - count : used]

        def apply(step: _Step, y: Array) -> Array:
            nonlocal features
            if isinstance(step, Weighted) and not observe and step.needs_no_patches(y):
                return step.convolve(y, take(step.normals))
            if isinstance(step, Weighted):
                features = step.scaled_patches(y)
                y = step.apply(features, take(step.normals))
                if observe and step is not self._readout:
                    observe(features, step.bias_std, y)
                return y
            if isinstance(step, _Dropout):
                kept = uniforms(take(1), first * y[0, 0].size, y[0].size) >= step.rate
                dropped: Array = y * kept.reshape(y.shape) / (1 - step.rate)
                return dropped
            if isinstance(step, _Activation):
                if watch:
                    watch(step.function, y)
                return step.function(y)
            assert not isinstance(step, _Sum)
            return step(y)

        # Throughout: (draws or 1, inputs, pixels, channels).
        inputs = xp.asarray(x, normals.dtype).reshape(1, len(x), -1, x.shape[-1])
        y = _through(self._steps, inputs, apply)
        if self._readout is None:
            features = y / math.sqrt(self.outputs)  # Eq. 21
        shape = (len(normals), len(x))
        return Pass(*(xp.broadcast_to(a[:, :, 0], (*shape, a.shape[-1])) for a in (features, y)))


def _through(steps: list[_Step], y: Array, apply: Callable[[_Step, Array], Array]) -> Array:
    """A closure that called itself would be a cycle, and keep the weights until a collection."""
    for step in steps:
        if isinstance(step, _Sum):
            y = _through(step.layers, y, apply) + _through(step.shortcut, y, apply)
        else:
            y = apply(step, y)
    return y
