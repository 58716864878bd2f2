"""The finite layers with weights (Eq. 1 and 4), batched over draws."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import cache, devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks import operations
from widelimit.limits.networks.steps import Place, RunState, Shape, Step, meaning

_CONVOLUTION = Path(__file__).with_name("convolution.py")
_MANY_ROWS = 128  # enough to repay a few calls for each draw
# Patches may be equal, so their Gram matrix's diagonal is raised by a share. By bytes in a float.
_JITTER = {8: 1e-10, 4: 1e-6}


def distance_added_by_span(dtype: np.dtype) -> float:
    """How far, for their size, equal patches are parted by weights drawn within their span."""
    return math.sqrt(_JITTER[dtype.itemsize])


@dataclass(frozen=True)
class Weighted:
    """z = (weight_std * patch) . normals + bias_std * normal, at each position and channel.

    Its normals have the shape (copies, rows + 1, width). The last row is the bias's, and with
    explicit weights the others run over the filter's positions and, within those, the channels.
    """

    weight_std: Array  # for each filter position
    bias_std: float
    patches: Array | None  # see `operations.patches`; None if each pixel reads itself
    positions: int  # the output's pixels
    fan_in: int
    copies: int  # of the filter: 1, or one for each position
    rows: int  # of each weight matrix; see FiniteNetwork's `span`
    width: int
    trainable: bool
    input_multiple: Fraction = Fraction(0)  # see `Shape.multiple`

    @property
    def channels(self) -> int:
        """Those of its input."""
        return self.fan_in // len(self.weight_std)

    @property
    def normals(self) -> int:
        """How many standard normals it takes."""
        return self.copies * (self.rows + 1) * self.width

    @property
    def values(self) -> int:
        """Roughly how many values it and its activation write, for one draw and one input."""
        return self.positions * (self.fan_in + 8 * self.width)

    @property
    def products(self) -> int:
        """Its multiplications, likewise."""
        count = self.positions * self.rows * self.width
        if self.rows < self.fan_in:  # for the patches' Gram matrix
            count += self.positions * self.rows * self.fan_in
        return count

    def scaled_patches(self, y: Array) -> Array:
        """What the standard normals multiply. Scaling this is cheaper than scaling the weights."""
        uniform = (self.weight_std == self.weight_std[0]).all()
        if uniform:
            y = y * float(self.weight_std[0])
        if self.patches is not None:
            y = operations.gather(self.patches, y)
        if not uniform:
            y *= devices.of(y).asarray(self.weight_std[:, None], y.dtype)
        return y.reshape(*y.shape[:3], -1)

    def apply(self, features: Array, normals: Array, direction: Array | None = None) -> Array:
        """z, (draws, inputs, positions, width), from `scaled_patches` and its own normals.

        With the `direction` in which those move, it is a step of a tangent pass.
        """
        draws, inputs = len(normals), features.shape[1]
        shared = self.copies == 1
        if shared:
            rows = features.reshape(len(features), 1, -1, self.fan_in)
        else:
            rows = features.swapaxes(1, 2)
        if self.rows < self.fan_in:
            rows = _in_own_span(rows)
        values = rows.shape[2] if direction is None else rows.shape[2] // 2
        z = self._affine(rows, normals, biased=values)
        if direction is not None and self.trainable:
            z[:, :, values:] += self._affine(rows[:, :, :values], direction, biased=values)
        return z.reshape(draws, inputs, -1, self.width) if shared else z.swapaxes(1, 2)

    def _affine(self, rows: Array, normals: Array, biased: int) -> Array:
        """rows . weights, plus the bias on the first `biased` rows. Slopes take none."""
        parameters = normals.reshape(len(normals), self.copies, self.rows + 1, self.width)
        z: Array = rows @ parameters[:, :, :-1]
        z[:, :, :biased] += self.bias_std * parameters[:, :, -1:]
        return z

    def needs_no_patches(self, y: Array) -> bool:
        """Whether `convolve` serves, and is the faster."""
        if self.patches is None or self.copies > 1 or devices.of(y) is not np:
            return False
        if self.positions > y.shape[2]:  # the compiled loop reads no further than the input's end
            return False
        fewer = y.shape[2] ** 2 < self.patches.size * self.positions
        return bool(fewer and _MANY_ROWS <= self.rows < self.fan_in)

    def convolve(self, y: Array, normals: Array) -> Array:
        """`apply(scaled_patches(y), normals)`, for a layer that is drawn without weights."""
        convolved = cache.load_file(_CONVOLUTION, y.dtype.name).convolved
        assert self.patches is not None
        parameters = normals.reshape(len(normals), self.rows + 1, self.width)
        if len(y) < len(normals):
            y = np.broadcast_to(y, (len(normals), *y.shape[1:]))
        z: Array = convolved(
            y, self.patches, self.weight_std**2, parameters[:, :-1], _JITTER[y.itemsize]
        )
        z += self.bias_std * parameters[:, -1:]
        return z.reshape(len(z), -1, self.positions, self.width)


@dataclass(frozen=True)
class Matrix:
    """One use of some weights in a network."""

    finite: Weighted
    own: slice  # its normals, among the network's
    is_observed: bool  # observers rely on weights that are independent of what they multiply
    is_final: bool

    def __call__(self, y: Array, run: RunState) -> Array:
        """The pre-activations, with their slopes in a tangent pass."""
        finite = self.finite
        direction = None if run.direction is None else run.direction[:, self.own]
        if direction is None and not run.observe and finite.needs_no_patches(y):
            return finite.convolve(y, run.normals[:, self.own])
        features = finite.scaled_patches(y)
        z = finite.apply(features, run.normals[:, self.own], direction)
        if self.is_final:
            run.features = features
        elif self.is_observed and run.observe:
            run.observe(features, finite.bias_std, z)
        elif self.is_observed and run.observe_slopes:
            run.observe_slopes(finite, features, z)
        return z


@meaning(nn.Dense, nn.Filtered)
def with_weights(layer: nn.Dense | nn.Filtered, place: Place) -> tuple[Step, Shape]:
    """z -> weights . (the patch of z at each position) + bias."""
    before = place.shape
    width, multiple = next(place.assembly.widths)
    step, pixels = matrix(layer, place, width)
    if isinstance(layer, nn.Local):
        place.assembly.bound_to_pixels.append((place.labelled.label, before.pixels))
    return step, Shape(pixels, width, multiple, before.kept, before.moves or layer.trainable)


def matrix(
    layer: nn.Dense | nn.Filtered, place: Place, width: int, role: str = "", *, reused: bool = False
) -> tuple[Matrix, tuple[int, ...]]:
    """Weights for the layer at `place`, and the pixels of what they give.

    Args:
        layer: What they are like. It may be one part of the layer at that place.
        place: It has the shape of what they multiply.
        width: The channels that they make.
        role: Tells apart the matrices of one layer. Only that without a role is observed.
        reused: Whether the layer itself applies them more than once.
    """
    assembly, before = place.assembly, place.shape
    is_final = place.labelled is assembly.final
    is_shared = reused or place.labelled.layer.tied_to in assembly.shared_ties
    span = None if is_final or is_shared else assembly.span  # one basis cannot serve two uses
    finite, pixels = weighted(layer, before.pixels, before.channels, width, span)
    finite = replace(finite, input_multiple=before.multiple)
    if assembly.rescale:
        finite = assembly.rescale(finite)

    own, is_first_use = normals_for(finite, place, role)
    assembly.needs_array(finite.positions * finite.fan_in)
    assembly.values += finite.values
    assembly.products += finite.products
    return Matrix(finite, own, is_first_use and not role, is_final), pixels


def normals_for(finite: Weighted, place: Place, role: str = "") -> tuple[slice, bool]:
    """Where the weights' normals lie, and whether this is their first use."""
    assembly = place.assembly
    label, layer, _ = place.labelled
    if layer.tied_to is not None and (layer.tied_to, role) in assembly.tied:
        first_label, first, own = assembly.tied[layer.tied_to, role]
        if (first.copies, first.rows, first.width) != (finite.copies, finite.rows, finite.width):
            raise InputError(
                f"{label} has the weights of {first_label}, but needs {_described(finite)} where "
                f"that layer has {_described(first)}. Give the two the same pixels and widths"
            )
        return own, False

    own = assembly.take_normals(finite.normals)
    assembly.weighted.append((finite, own))
    if layer.tied_to is not None:
        assembly.tied[layer.tied_to, role] = label, finite, own
    return own, True


def _described(finite: Weighted) -> str:
    copies = f" at each of {finite.copies:,} pixels" if finite.copies > 1 else ""
    return f"{finite.rows:,} x {finite.width:,} of them{copies}"


def weighted(
    layer: nn.Dense | nn.Filtered,
    pixels: tuple[int, ...],
    channels: int,
    width: int,
    span: int | None,
) -> tuple[Weighted, tuple[int, ...]]:
    """The layer on inputs of that shape, and the pixels of its output."""
    patches = None
    shares = np.ones(1)
    if not isinstance(layer, nn.Dense):
        patches, pixels = operations.patches(layer, pixels)
        size = patches.shape[1]
        shares = np.full(size, 1 / size) if layer.filter_var is None else np.ravel(layer.filter_var)
    positions = math.prod(pixels)
    fan_in = len(shares) * channels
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
        trainable=layer.trainable,
    )
    return step, pixels


def _in_own_span(rows: Array) -> Any:
    """The rows' coordinates in an orthonormal basis of their span.

    Times normals, they have the law of the layer's pre-activations (Eq. 8), with no weights.
    """
    xp = devices.of(rows)
    wide = rows.astype(np.float64, copy=False)
    gram = wide @ wide.swapaxes(-1, -2)
    diagonal = gram.reshape(*gram.shape[:-2], -1)[..., :: gram.shape[-1] + 1]
    blank = diagonal == 0
    diagonal += xp.where(blank, 1, _JITTER[8] * diagonal)
    coordinates = xp.where(blank[..., None], 0, xp.linalg.cholesky(gram))
    return coordinates.astype(rows.dtype, copy=False)
