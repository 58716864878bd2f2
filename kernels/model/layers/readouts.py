"""Layers that take a network from pixels to the rows of its kernel (Section 3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import Layer, Site, register
from widelimit.kernels.model.layers.trials import PerAxis, PerPixel, Trials
from widelimit.kernels.model.primitives import Flattened, Mix, Projection, Rows, Value
from widelimit.kernels.support.errors import InputError, by

__all__ = [
    "Flatten",
    "GlobalAvgPool",
    "GlobalSumPool",
    "KeepPixels",
    "LastStep",
    "Pixel",
    "Project",
]


class Readout(Layer):
    """A layer after which there are no pixel axes."""

    is_readout: ClassVar[bool] = True


@register("flatten")
@dataclass(frozen=True, repr=False)
class Flatten(Readout):
    """K -> the mean over pixels a of K[a, a] (Eq. 16). On vectors it does nothing."""

    def build(self, site: Site) -> Value:
        return Flattened(site.label, (site.source,))


@register("global_avg_pool")
@dataclass(frozen=True, repr=False)
class GlobalAvgPool(Readout):
    """K -> the mean over pixel pairs of K[a, a'] (Eq. 19)."""

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Mix(site.label, (site.source,), Projection(mean=True))


@register("global_sum_pool")
@dataclass(frozen=True, repr=False)
class GlobalSumPool(Readout):
    """K -> the sum over pixel pairs of K[a, a']."""

    trials = Trials(amplifies=True)

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Mix(site.label, (site.source,), Projection())


@register("pixel")
@dataclass(frozen=True, repr=False)
class Pixel(Readout):
    """K -> K[a, a] at one pixel a (Eq. 20).

    Args:
        index: a, with a number for each pixel axis, counted from 0.
    """

    trials = Trials({"index": PerAxis(0, 8, tried=([2], [1, 2]))})

    index: Sequence[int]

    def __post_init__(self) -> None:
        self._store(index=arguments.per_axis("index", self.index, least=0))

    @property
    def pixel_axes(self) -> int:
        return len(self.index)

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:
        if any(np.greater_equal(self.index, pixels)):
            raise InputError(
                f"{label}: index {list(self.index)} lies outside its {by(pixels)} input; "
                "pixels are counted from 0"
            )

    def build(self, site: Site) -> Value:
        return Mix(site.label, (site.source,), Projection(index=tuple(self.index)))

    def resized(self, old: Sequence[int], new: Sequence[int]) -> Layer:
        return Pixel((np.multiply(self.index, new) // old).tolist())


@register("last_step")
@dataclass(frozen=True, repr=False)
class LastStep(Readout):
    """K -> K[a, a'] at each input's own last pixel, as at the end of a sequence of any length."""

    trials = Trials(only_by_name=True)

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Mix(site.label, (site.source,), Projection(last=True))


@register("project")
@dataclass(frozen=True, repr=False)
class Project(Readout):
    """K -> the sum over pixel pairs of h[a] h[a'] K[a, a'] (Eq. 18).

    Args:
        weights: h, with the shape of the pixels that reach the layer.
    """

    trials = Trials({"weights": PerPixel()})

    weights: ArrayLike

    def __post_init__(self) -> None:
        self._store(weights=arguments.grid("weights", self.weights))

    @property
    def pixel_axes(self) -> int:
        return np.ndim(self.weights)

    def check_fits(self, label: str, pixels: tuple[int, ...]) -> None:
        if np.shape(self.weights) != pixels:
            raise InputError(
                f"{label}: its weights are {by(np.shape(self.weights))} but its input is "
                f"{by(pixels)}; give one weight for each pixel"
            )

    def build(self, site: Site) -> Value:
        weights: Any = self.weights
        return Mix(site.label, (site.source,), Projection(weights=weights))

    def resized(self, old: Sequence[int], new: Sequence[int]) -> Layer:
        """Each block's largest weight, scaled to the same total size. A mean could cancel to 0."""
        fine = coarse = np.asarray(self.weights)
        for axis, size in enumerate(new):
            edges = np.arange(size) * old[axis] // size
            high = np.maximum.reduceat(coarse, edges, axis)
            low = np.minimum.reduceat(coarse, edges, axis)
            coarse = np.where(high >= -low, high, low)
        return Project(coarse * np.abs(fine).sum() / (np.abs(coarse).sum() or 1))


@register("keep_pixels")
@dataclass(frozen=True, repr=False)
class KeepPixels(Readout):
    """K stays whole: the kernel has a row for each pixel of each input, in C order.

    With P pixels at this layer, the kernel of N1 and N2 inputs has shape (N1 P, N2 P). The layers
    after it act on each pixel.
    """

    trials = Trials(pixels_are_rows=True)

    @property
    def needs_pixels(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Rows(site.label, (site.source,))
