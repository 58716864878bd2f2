"""Layers as frozen data. Each has two independent meanings: a kernel step and a finite layer.

Equation numbers throughout the package are those of Novak et al. (ICLR 2019).
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.activations import ACTIVATIONS
from widelimit.kernels.errors import InputError, one_of, shown, variance, whole_number

MAX_LAYERS = 20_000  # with repeats written out
MAX_NESTING = 16
MAX_PIXEL_AXES = 8
MAX_PIXELS = 2**24  # float32 holds every pixel's number exactly
MAX_FILTER = 2**16  # positions in one filter


def _store(layer: object, **values: object) -> None:
    for name, value in values.items():
        object.__setattr__(layer, name, value)


def _per_axis(name: str, value: object, *, least: int = 1) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not 1 <= len(value) <= MAX_PIXEL_AXES:
        raise InputError(
            f"{name} must be a list with a number for each pixel axis (1 to {MAX_PIXEL_AXES} "
            f"axes), such as [3, 3]; got {shown(value)}"
        )
    return tuple(whole_number(name, size, least=least, most=MAX_PIXELS) for size in value)


def _grid(name: str, value: Any) -> tuple[Any, ...]:
    """A rectangular array of finite numbers, as nested tuples so that layers can be hashed."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.empty(0)
    numeric = array.dtype.kind in "iuf" and array.size > 0 and 1 <= array.ndim <= MAX_PIXEL_AXES
    if not numeric or not np.isfinite(array).all():
        raise InputError(
            f"{name} must be a rectangular array of finite numbers, with an axis for each pixel "
            f"axis; got {shown(value)}"
        )
    if array.ndim == 1:
        return tuple(array.astype(float).tolist())
    return tuple(_grid(name, row) for row in array)


@dataclass(frozen=True, kw_only=True)
class Affine:
    """Weights of variance `weight_var` / fan-in and biases of variance `bias_var` (Eq. 1)."""

    weight_var: float = 1.0
    bias_var: float = 0.0

    def __post_init__(self) -> None:
        _store(
            self,
            weight_var=variance("weight_var", self.weight_var),
            bias_var=variance("bias_var", self.bias_var),
        )


@dataclass(frozen=True, kw_only=True)
class Dense(Affine):
    """K -> bias_var + weight_var K. With pixel axes it is a 1x1 convolution."""


@dataclass(frozen=True)
class Filtered(Affine):
    """The arguments that `Conv` and `Local` share."""

    filter: Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] = 1
    padding: str = "same"
    filter_var: ArrayLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = _per_axis("filter", self.filter)
        whole_number("the number of filter positions", math.prod(sizes), most=MAX_FILTER)
        listed = isinstance(self.stride, list | tuple | np.ndarray)
        stride = _per_axis("stride", self.stride if listed else [self.stride] * len(sizes))
        if len(stride) != len(sizes):
            raise InputError(
                f"stride {list(stride)} must be one number, or one for each axis of filter "
                f"{list(sizes)}"
            )
        padding = one_of("padding", self.padding, ("same", "valid", "circular"))
        _store(self, filter=sizes, stride=stride, padding=padding)
        if self.filter_var is not None:
            _store(self, filter_var=_grid("filter_var", self.filter_var))
            self._check_filter_var()

    def _check_filter_var(self) -> None:
        shares = np.asarray(self.filter_var)
        if shares.shape != self.filter:
            raise InputError(
                f"filter_var has shape {list(shares.shape)}; it must have the filter's, "
                f"{list(self.filter)}"
            )
        variance("each entry of filter_var", shares.min().item())
        total = sum(shares.ravel().tolist())
        if abs(total - 1) > 1e-6:
            raise InputError(
                f"filter_var must sum to 1 (Eq. 1), but sums to {total:.9g}; divide it by its sum"
            )

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride along each pixel axis."""
        return tuple(np.atleast_1d(self.stride).tolist())


@dataclass(frozen=True)
class Conv(Filtered):
    """K[a, a'] -> bias_var + weight_var sum_b v[b] K[a + b, a' + b] (Eq. 7).

    `filter` has a size for each pixel axis. `padding` is "same" (zeros), "valid" or "circular".
    `filter_var` is v: it has the filter's shape, sums to 1, and is uniform by default.
    """


@dataclass(frozen=True)
class Local(Filtered):
    """A `Conv` with no weight sharing: each position has its own filter and its own bias."""


@dataclass(frozen=True)
class Activation:
    """K -> E[phi(u) phi(v)] (Eq. 10), where `name` is "relu" or "erf". No gain factor."""

    name: str

    def __post_init__(self) -> None:
        _store(self, name=one_of("activation", self.name, ACTIVATIONS))


@dataclass(frozen=True)
class Flatten:
    """K -> the mean over pixels a of K[a, a] (Eq. 16)."""


@dataclass(frozen=True)
class GlobalAvgPool:
    """K -> the mean over pixel pairs of K[a, a'] (Eq. 19)."""


@dataclass(frozen=True)
class Pixel:
    """K -> K[a, a] at the pixel a = `index`, counted from 0 (Eq. 20)."""

    index: Sequence[int]

    def __post_init__(self) -> None:
        _store(self, index=_per_axis("index", self.index, least=0))


@dataclass(frozen=True)
class Project:
    """K -> the sum of h[a] h[a'] K[a, a'], where h = `weights` has the pixels' shape (Eq. 18)."""

    weights: ArrayLike

    def __post_init__(self) -> None:
        _store(self, weights=_grid("weights", self.weights))


@dataclass(frozen=True, init=False)
class Repeat:
    """`layers`, `times` times over, with fresh weights each time."""

    times: int
    layers: "tuple[Layer, ...]"
    _count: int = field(repr=False, compare=False)
    _nesting: int = field(repr=False, compare=False)

    def __init__(self, times: int, *layers: "Layer") -> None:
        times = whole_number("times", times, most=MAX_LAYERS)
        count = count_layers(layers, times)
        nesting = 1 + max(inner._nesting if isinstance(inner, Repeat) else 0 for inner in layers)
        whole_number("the nesting of repeats", nesting, most=MAX_NESTING)
        _store(self, times=times, layers=layers, _count=count, _nesting=nesting)

    def __repr__(self) -> str:
        return f"Repeat({self.times}, {', '.join(map(repr, self.layers))})"


Readout: TypeAlias = Flatten | GlobalAvgPool | Pixel | Project
Primitive: TypeAlias = Dense | Conv | Local | Activation | Readout
Layer: TypeAlias = Primitive | Repeat


def count_layers(layers: Sequence[object], times: int = 1) -> int:
    """The number of layers with repeats written out, refused past the limit before writing any."""
    if not layers:
        raise InputError("there are no layers; give at least one")
    for layer in layers:
        if not isinstance(layer, Layer):
            raise InputError(
                f"{shown(layer)} is not a layer; pass each layer as an argument of its own, "
                "as in Network(Flatten(), Dense())"
            )
    count = times * sum(layer._count if isinstance(layer, Repeat) else 1 for layer in layers)
    return whole_number("the number of layers, with repeats written out,", count, most=MAX_LAYERS)
