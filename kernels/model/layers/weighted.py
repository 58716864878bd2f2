"""Layers with weights: dense, convolutional, locally connected and transposed."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import (
    OMITTED_AT_DEFAULT,
    Layer,
    Site,
    StandIn,
    register,
)
from widelimit.kernels.model.layers.trials import (
    Among,
    Between,
    EachOf,
    FractionsOf,
    PerAxis,
    SharedName,
    Switch,
    Trials,
)
from widelimit.kernels.model.layers.width_arguments import without_width
from widelimit.kernels.model.primitives import Filter, Value, Weights
from widelimit.kernels.support.errors import InputError, by, one_of, shown, variance, whole_number

__all__ = ["Conv", "ConvTranspose", "Dense", "Local"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Trained(Layer):
    """A layer with Gaussian parameters, which it shares with the layers of the same `tie`."""

    trials = Trials({"trainable": Switch(False), "tie": SharedName()})

    trainable: bool = field(default=True, metadata=OMITTED_AT_DEFAULT)
    tie: str | None = field(default=None, metadata=OMITTED_AT_DEFAULT)

    def __post_init__(self) -> None:
        self._store(trainable=arguments.flag("trainable", self.trainable))
        if self.tie is not None and not (isinstance(self.tie, str) and self.tie.strip()):
            raise InputError(
                "tie must be a name, which all the layers that share weights are given; got "
                f"{shown(self.tie)}"
            )

    @property
    def tied_to(self) -> str | None:
        return self.tie

    def with_tie(self, name: str) -> Layer:
        return replace(self, tie=name)

    def _identity(self) -> object:
        return object() if self.tie is None else self.tie


@dataclass(frozen=True, kw_only=True, repr=False)
class WithWeights(Trained):
    """Weights of variance `weight_var` / fan-in and biases of variance `bias_var` (Eq. 1)."""

    has_weights: ClassVar[bool] = True
    symbolic_keys = ("weight_var", "bias_var")
    trials = Trials(
        {
            "weight_var": Between(0.5, 2.5, tried=1.7),
            "bias_var": Among((0, 0.01, 0.5), tried=0.3),
            **Trained.trials.keys,
        },
        exhaustive=True,
    )

    weight_var: float = 1.0
    bias_var: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(
            weight_var=arguments.variance_or_symbol("weight_var", self.weight_var),
            bias_var=arguments.variance_or_symbol("bias_var", self.bias_var),
        )

    def build(self, site: Site) -> Value:
        return Weights(
            site.label,
            (site.source,),
            identity=self._identity(),
            weight_var=self.weight_var,
            bias_var=self.bias_var,
            trainable=self.trainable,
            filter=self._filter(),
        )

    def _filter(self) -> Filter | None:
        return None


@register("dense")
@without_width("Dense(weight_var=2, bias_var=0.1)", positional=0)
@dataclass(frozen=True, kw_only=True, repr=False)
class Dense(WithWeights):
    """K -> bias_var + weight_var K. With pixel axes it is a 1x1 convolution.

    Args:
        weight_var: The weights' variance, times the fan-in. It may be a SymPy symbol, or an
            expression in symbols: see `Network.bind`.
        bias_var: The biases' variance. It may be a symbol too.
        trainable: If false, the weights and biases add nothing of their own to the NTK.
        tie: A name. All the layers that have it use the same weights and biases, so they must
            agree in their type and their other keys.
    """

    def as_filter(self, axes: int) -> Layer:
        return Conv((1,) * axes, **self.settings())


@dataclass(frozen=True, repr=False)
class Filtered(WithWeights):
    """The arguments that `Conv`, `Local` and `ConvTranspose` share."""

    trials = WithWeights.trials.with_keys(
        filter=PerAxis(1, 4, tried=([3], [2, 3])),
        stride=PerAxis(1, 3, tried=([2], [3, 1])),
        padding=EachOf(arguments.PADDINGS),
        filter_var=FractionsOf("filter"),
        dilation=PerAxis(1, 3, tried=([2], [1, 2])),
    )

    filter: Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] = 1
    padding: str = "same"
    filter_var: ArrayLike | None = None
    dilation: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = arguments.per_axis("filter", self.filter)
        whole_number("the number of filter positions", math.prod(sizes), most=arguments.MAX_FILTER)
        self._store(
            filter=sizes,
            stride=arguments.on_each_axis("stride", self.stride, sizes),
            dilation=arguments.on_each_axis("dilation", self.dilation, sizes),
            padding=one_of("padding", self.padding, arguments.PADDINGS),
        )
        area = math.prod(self.extent)
        whole_number("the area that the dilated filter spans", area, most=arguments.MAX_PIXELS)
        if self.filter_var is not None:
            self._store(filter_var=arguments.grid("filter_var", self.filter_var))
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
        """The distance between the filter's positions, along each pixel axis."""
        return tuple(np.atleast_1d(self.dilation).tolist())

    @property
    def extent(self) -> tuple[int, ...]:
        """The pixels from the filter's first position to its last, along each axis."""
        axes = zip(self.filter, self.dilations, strict=True)
        return tuple((size - 1) * dilation + 1 for size, dilation in axes)

    @property
    def pixel_axes(self) -> int:
        return len(self.filter)

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:
        if self.padding == "valid" and any(np.greater(self.extent, pixels)):
            what = "filter" if self.extent == self.filter else "dilated filter"
            raise InputError(
                f"{label}: its {by(self.extent)} {what} is larger than its {by(pixels)} input, and "
                "valid padding adds nothing. Use a smaller filter, same padding or larger inputs, "
                "and check that channels come last"
            )

    def with_padding(self, padding: str) -> Layer:
        return replace(self, padding=padding)

    def _filter(self) -> Filter:
        variances = None
        if self.filter_var is not None:
            variances = tuple(np.ravel(self.filter_var).tolist())
        return Filter(tuple(self.filter), self.strides, self.dilations, self.padding, variances)


@register("conv")
@without_width("Conv((3, 3), stride=1, weight_var=2)", positional=1)
@dataclass(frozen=True, repr=False)
class Conv(Filtered):
    """K[a, a'] -> bias_var + weight_var sum_b v[b] K[a + b, a' + b] (Eq. 7).

    Args:
        filter: The filter's size along each pixel axis, such as (3, 3).
        stride: One number, or one for each axis.
        padding: "same" (zeros), "valid" or "circular".
        filter_var: v, with the filter's shape. It sums to 1, and is uniform by default.
        dilation: How many pixels apart the positions b lie.
        weight_var: As for `Dense`.
        bias_var: As for `Dense`.
        trainable: As for `Dense`.
        tie: As for `Dense`.
    """

    def with_weight_sharing(self, shared: bool) -> Layer:
        return self if shared else Local(**self.settings())


@register("local")
@without_width("Local((3, 3), stride=1, weight_var=2)", positional=1)
@dataclass(frozen=True, repr=False)
class Local(Filtered):
    """K[a, a'] -> what `Conv` gives where a = a', and 0 elsewhere (Appendix F).

    It has the arguments of `Conv`, but no weight sharing: each position has its own filter and its
    own bias.
    """

    def with_weight_sharing(self, shared: bool) -> Layer:
        return Conv(**self.settings()) if shared else self

    def equivariant(self) -> StandIn:
        return StandIn(self.with_weight_sharing(True), "conv in place of local")

    def _filter(self) -> Filter:
        return replace(super()._filter(), shared=False)


@register("conv_transpose")
@without_width("ConvTranspose((2, 2), stride=2, weight_var=2)", positional=1)
@dataclass(frozen=True, repr=False)
class ConvTranspose(Filtered):
    """A `Conv` of stride 1, on the input with stride - 1 zeros put between its pixels.

    It has the arguments of `Conv`. Along an axis of n pixels with stride s, "same" and "circular"
    padding give n s pixels, and "valid" gives n s + max(filter - s, 0), as in JAX. The weights'
    variance is divided by the filter's whole size, though some positions meet only those zeros.
    """

    trials = replace(Filtered.trials, exhaustive=False)

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:
        count = math.prod(pixels) * math.prod(self.strides)
        whole_number(f"{label}: the number of its pixels", count, most=arguments.MAX_PIXELS)

    def _filter(self) -> Filter:
        return replace(super()._filter(), transposed=True)
