"""Layers as frozen data. Each has two independent meanings: a kernel step and a finite layer.

Equation numbers throughout the package are those of Novak et al. (ICLR 2019).
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.functions.conditions import require_kernel
from widelimit.kernels.model.functions.expressions import as_text, parse
from widelimit.kernels.model.layer_widths import without_width
from widelimit.kernels.support.errors import InputError, one_of, shown, variance, whole_number

MAX_LAYERS = 20_000  # with repeats written out
MAX_NESTING = 16
MAX_PIXEL_AXES = 8
MAX_PIXELS = 2**24  # float32 holds every pixel's number exactly
MAX_FILTER = 2**16  # positions in one filter
MAX_WINDOW = 2**10  # pixels along one axis of a pooling window
PADDINGS = ("same", "valid", "circular")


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


def _on_each_axis(name: str, value: object, sizes: tuple[int, ...]) -> tuple[int, ...]:
    listed = isinstance(value, list | tuple | np.ndarray)
    values = _per_axis(name, value if listed else [value] * len(sizes))
    if len(values) != len(sizes):
        raise InputError(
            f"{name} {list(values)} must be one number, or one for each axis of {list(sizes)}"
        )
    return values


def _number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and low <= value < high):  # type: ignore[operator]
        raise InputError(f"{name} must be a number from {low:g} up to {high:g}; got {shown(value)}")
    return float(value)


def _scale(name: str, value: object) -> Any:
    if isinstance(value, sp.Expr) and value.free_symbols and not value.is_negative:
        return value
    return variance(
        name, float(value) if isinstance(value, sp.Expr) and value.is_comparable else value
    )


def _has_text(value: object) -> bool:
    """NumPy would make every entry as long as the longest text, which can take terabytes."""
    if not isinstance(value, list | tuple):
        return False
    return any(isinstance(entry, str | bytes) for entry in np.array(value, object).ravel())


def _grid(name: str, value: Any) -> tuple[Any, ...]:
    """A rectangular array of finite numbers, as nested tuples so that layers can be hashed."""
    try:
        array = np.empty(0) if _has_text(value) else np.asarray(value)
    except (ValueError, OverflowError):
        array = np.empty(0)
    whole_number(f"the number of entries of {name}", array.size, least=0, most=MAX_PIXELS)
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
    """Weights of variance `weight_var` / fan-in and biases of variance `bias_var` (Eq. 1).

    For `symbolic_kernel`, either may be a SymPy symbol.
    """

    weight_var: float = 1.0
    bias_var: float = 0.0

    def __post_init__(self) -> None:
        _store(
            self,
            weight_var=_scale("weight_var", self.weight_var),
            bias_var=_scale("bias_var", self.bias_var),
        )


@without_width("Dense(weight_var=2, bias_var=0.1)", positional=0)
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
    dilation: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = _per_axis("filter", self.filter)
        whole_number("the number of filter positions", math.prod(sizes), most=MAX_FILTER)
        _store(
            self,
            filter=sizes,
            stride=_on_each_axis("stride", self.stride, sizes),
            dilation=_on_each_axis("dilation", self.dilation, sizes),
            padding=one_of("padding", self.padding, PADDINGS),
        )
        whole_number(
            "the area that the dilated filter spans", math.prod(self.extent), most=MAX_PIXELS
        )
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

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(np.atleast_1d(self.dilation).tolist())

    @property
    def extent(self) -> tuple[int, ...]:
        """The pixels from the filter's first position to its last, along each axis."""
        return tuple(
            (size - 1) * d + 1 for size, d in zip(self.filter, self.dilations, strict=True)
        )


@without_width("Conv((3, 3), stride=1, weight_var=2)", positional=1)
@dataclass(frozen=True)
class Conv(Filtered):
    """K[a, a'] -> bias_var + weight_var sum_b v[b] K[a + b, a' + b] (Eq. 7).

    `filter` has a size for each pixel axis. `padding` is "same" (zeros), "valid" or "circular".
    `filter_var` is v: it has the filter's shape, sums to 1, and is uniform by default.
    Its positions lie `dilation` pixels apart.
    """


@without_width("Local((3, 3), stride=1, weight_var=2)", positional=1)
@dataclass(frozen=True)
class Local(Filtered):
    """A `Conv` with no weight sharing: each position has its own filter and its own bias."""


@dataclass(frozen=True, init=False)
class Activation:
    """K -> E[phi(u) phi(v)] (Eq. 10), with no gain factor.

    Give a name from the catalogue, or an expression in x as text or as SymPy.

    >>> Activation("leaky_relu", slope=0.2), Activation("x*tanh(x)")
    (Activation('leaky_relu', slope=0.2), Activation('x*tanh(x)'))
    """

    name: str  # "activation" for an expression
    slope: float | None
    expr: str | None

    def __init__(self, name: Any = None, *, slope: float | None = None, expr: Any = None) -> None:
        if expr is None and not (isinstance(name, str) and name.strip().isidentifier()):
            name, expr = None, name
        if expr is None and name is not None and name.strip() != "x":
            name = one_of("activation", name, ACTIVATIONS)
        elif expr is None or name in (None, "activation"):
            name, expr = "activation", as_text(name if expr is None else expr)
        else:
            raise InputError("give an activation's name or its expr, not both")
        default = ACTIVATIONS[name].defaults.get("slope") if expr is None else None
        if slope is not None and default is None:
            raise InputError(f"only leaky_relu has a slope, and this is {name}")
        slope = default if slope is None else _number("slope", slope, -1e6, 1e6)
        _store(self, name=name, slope=slope, expr=expr)
        function = self.function
        if expr is not None:
            require_kernel(function)

    @property
    def function(self) -> sp.Expr:
        """phi, as a SymPy expression in x."""
        arguments = "x" if self.slope is None else f"x, {self.slope!r}"
        return parse(f"{self.name}({arguments})" if self.expr is None else self.expr)

    def __repr__(self) -> str:
        slope = "" if self.slope is None else f", slope={self.slope!r}"
        return f"Activation({self.expr or self.name!r}{slope})"

    def _repr_latex_(self) -> str:
        return rf"$\phi(x) = {sp.latex(self.function)}$"


@dataclass(frozen=True)
class Pool:
    """The arguments that `AvgPool` and `MaxPool` share. `stride` defaults to the window."""

    window: Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] | None = None
    padding: str = "valid"

    def __post_init__(self) -> None:
        sizes = _per_axis("window", self.window)
        whole_number("a side of the window", max(sizes), most=MAX_WINDOW)
        whole_number("the number of window positions", math.prod(sizes), most=MAX_FILTER)
        stride = _on_each_axis("stride", sizes if self.stride is None else self.stride, sizes)
        _store(self, window=sizes, stride=stride, padding=one_of("padding", self.padding, PADDINGS))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(np.ravel(np.array(self.stride)).tolist())

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(self.window)


@dataclass(frozen=True)
class AvgPool(Pool):
    """K[a, a'] -> the mean of K over both windows (Appendix D). Padding counts as zeros."""


@dataclass(frozen=True)
class MaxPool(Pool):
    """The largest value in each window. It has no exact kernel: use `monte_carlo`."""


@dataclass(frozen=True)
class LayerNorm:
    """K[a, a'] -> K[a, a'] / sqrt(K[a, a] K[a', a']). Over channels, with no learned scale."""


@dataclass(frozen=True)
class Dropout:
    """Drops a unit with probability `rate`, and scales the rest by 1 / (1 - rate).

    Each input has its own mask, so only its variances change: they are divided by 1 - rate.
    """

    rate: float

    def __post_init__(self) -> None:
        _store(self, rate=_number("rate, the probability of dropping,", self.rate, 0, 1))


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
        _store(self, times=times, layers=layers, _count=count, _nesting=_nesting(layers))

    def __repr__(self) -> str:
        return f"Repeat({self.times}, {', '.join(map(repr, self.layers))})"


@dataclass(frozen=True, init=False)
class Residual:
    """K -> the sum of the kernels of `layers` and of `shortcut`, which by default does nothing."""

    layers: "tuple[Layer, ...]"
    _count: int = field(repr=False, compare=False)
    _nesting: int = field(repr=False, compare=False)
    shortcut: "tuple[Layer, ...]" = ()

    def __init__(self, *layers: "Layer", shortcut: "Layer | Sequence[Layer]" = ()) -> None:
        other = tuple(shortcut) if isinstance(shortcut, Sequence) else (shortcut,)
        count_layers(layers)
        count, nesting = 1 + count_layers(layers + other), _nesting(layers + other)
        _store(self, layers=layers, shortcut=other, _count=count, _nesting=nesting)

    def __repr__(self) -> str:
        shortcut = f", shortcut={list(self.shortcut)!r}" if self.shortcut else ""
        return f"Residual({', '.join(map(repr, self.layers))}{shortcut})"


Readout: TypeAlias = Flatten | GlobalAvgPool | Pixel | Project
Simple: TypeAlias = (
    Dense | Conv | Local | Activation | AvgPool | MaxPool | LayerNorm | Dropout | Readout
)
Primitive: TypeAlias = Simple | Residual  # what is left when repeats are written out
Layer: TypeAlias = Primitive | Repeat


def _nesting(layers: Sequence[Layer]) -> int:
    inner = (layer._nesting if isinstance(layer, Repeat | Residual) else 0 for layer in layers)
    return whole_number("the nesting of repeats and residuals", 1 + max(inner), most=MAX_NESTING)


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
    count = times * sum(
        layer._count if isinstance(layer, Repeat | Residual) else 1 for layer in layers
    )
    return within_layer_limit(count)


def within_layer_limit(count: int) -> int:
    return whole_number("the number of layers, with repeats written out,", count, most=MAX_LAYERS)
