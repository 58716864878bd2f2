"""Layers that change the number of pixels, and have no weights: pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np

from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import (
    OMITTED_AT_DEFAULT,
    Layer,
    Site,
    StandIn,
    register,
)
from widelimit.kernels.model.layers.trials import EachOf, PerAxis, Switch, Trials
from widelimit.kernels.model.layers.weighted import Conv
from widelimit.kernels.model.primitives import Interpolation, Mix, Opaque, Pooling, Value
from widelimit.kernels.support.errors import InputError, by, one_of, whole_number

__all__ = ["AvgPool", "MaxPool", "Resize", "SumPool"]


@dataclass(frozen=True, repr=False)
class Pool(Layer):
    """The arguments that `AvgPool`, `SumPool` and `MaxPool` share."""

    trials = Trials(
        {
            "window": PerAxis(1, 4, tried=([3], [2, 3])),
            "stride": PerAxis(1, 3, tried=([2], [3, 1])),
            "padding": EachOf(arguments.PADDINGS),
        }
    )

    window: Sequence[int]
    _: KW_ONLY
    stride: int | Sequence[int] | None = None
    padding: str = "valid"

    def __post_init__(self) -> None:
        sizes = arguments.per_axis("window", self.window)
        whole_number("a side of the window", max(sizes), most=arguments.MAX_WINDOW)
        whole_number("the number of window positions", math.prod(sizes), most=arguments.MAX_FILTER)
        stride = sizes if self.stride is None else self.stride
        self._store(
            window=sizes,
            stride=arguments.on_each_axis("stride", stride, sizes),
            padding=one_of("padding", self.padding, arguments.PADDINGS),
        )

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride along each pixel axis."""
        return tuple(np.ravel(np.array(self.stride)).tolist())

    @property
    def extent(self) -> tuple[int, ...]:
        """The pixels that the window spans, along each axis."""
        return tuple(self.window)

    @property
    def pixel_axes(self) -> int:
        return len(self.window)

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:
        if self.padding == "valid" and any(np.greater(self.window, pixels)):
            raise InputError(
                f"{label}: its {by(self.window)} window is larger than its {by(pixels)} input, and "
                "valid padding adds nothing. Use a smaller window, same padding or larger inputs, "
                "and check that channels come last"
            )

    def with_padding(self, padding: str) -> Layer:
        return replace(self, padding=padding)

    def unpooled(self) -> StandIn:
        conv = Conv(self.window, stride=self.strides, padding=self.padding)
        return StandIn(conv, f"filters in place of {self.type_name}")

    def _pooled(self, site: Site, divisor: str) -> Value:
        pooling = Pooling(self.extent, self.strides, self.padding, divisor)
        return Mix(site.label, (site.source,), pooling)


@register("avg_pool")
@dataclass(frozen=True, repr=False)
class AvgPool(Pool):
    """K[a, a'] -> the mean of K over the window at a and the window at a' (Appendix D).

    Args:
        window: The window's size along each pixel axis, such as (2, 2).
        stride: One number, or one for each axis. It defaults to the window.
        padding: "valid", "same" (zeros) or "circular".
        normalize_edges: Divide by the number of pixels that are inside the input. Otherwise the
            padding counts, as zeros.
    """

    trials = replace(Pool.trials, exhaustive=True).with_keys(normalize_edges=Switch(True))

    normalize_edges: bool = field(default=False, kw_only=True, metadata=OMITTED_AT_DEFAULT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(normalize_edges=arguments.flag("normalize_edges", self.normalize_edges))

    def build(self, site: Site) -> Value:
        return self._pooled(site, "inside" if self.normalize_edges else "window")


@register("sum_pool")
@dataclass(frozen=True, repr=False)
class SumPool(Pool):
    """K[a, a'] -> the sum of K over the window at a and the window at a'.

    It has the `window`, `stride` and `padding` of `AvgPool`.
    """

    trials = replace(Pool.trials, amplifies=True)

    def build(self, site: Site) -> Value:
        return self._pooled(site, "nothing")


@register("max_pool")
@dataclass(frozen=True, repr=False)
class MaxPool(Pool):
    """The largest value in each window. It has no exact kernel: use `monte_carlo`.

    It has the `window`, `stride` and `padding` of `AvgPool`.
    """

    trials = replace(Pool.trials, keeps_gaussian=False, polynomial=False, largest_of="avg_pool")

    def build(self, site: Site) -> Value:
        return Opaque(
            site.label,
            (site.source,),
            "max pooling has no exact kernel. Estimate it with widelimit.monte_carlo(net, x, "
            "width=..., draws=..., seed=..., kernel=...), or use avg_pool",
            moves_pixels=True,
        )


@register("resize")
@dataclass(frozen=True, repr=False)
class Resize(Layer):
    """K -> A K A^T, where A interpolates to a new number of pixels.

    From m pixels to n, pixel a lies at (a + 1/2) m / n - 1/2, and the edges are repeated. There is
    no antialiasing.

    Args:
        shape: The number of pixels along each axis of the result.
        method: "nearest", or "linear" along each axis.
    """

    trials = Trials(
        {"shape": PerAxis(1, 9, tried=([4], [3, 9])), "method": EachOf(("nearest", "linear"))}
    )

    shape: Sequence[int]
    method: str = "nearest"

    def __post_init__(self) -> None:
        shape = arguments.per_axis("shape", self.shape)
        whole_number("the number of pixels in shape", math.prod(shape), most=arguments.MAX_PIXELS)
        self._store(shape=shape, method=one_of("method", self.method, ("nearest", "linear")))

    @property
    def pixel_axes(self) -> int:
        return len(self.shape)

    def build(self, site: Site) -> Value:
        interpolation = Interpolation(tuple(self.shape), linear=self.method == "linear")
        return Mix(site.label, (site.source,), interpolation)

    def resized(self, old: Sequence[int], new: Sequence[int]) -> Layer:
        axes = zip(self.shape, old, new, strict=True)
        return replace(self, shape=[math.ceil(size * now / was) for size, was, now in axes])

    def unpooled(self) -> StandIn | None:
        if self.method == "nearest":
            return None
        return StandIn(Resize(self.shape), "nearest in place of linear resizing")

    def equivariant(self) -> StandIn | None:
        """Linear interpolation repeats the edges, and does not wrap around."""
        return self.unpooled()
