"""A network that claims are examined on, with its images, and its versions for other sizes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import are_graphs, is_ragged, shapes_of
from widelimit.kernels.model.network import Network, every_layer, unrolled
from widelimit.kernels.model.primitives import Sizes, Value
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by
from widelimit.verify import datasets
from widelimit.verify.engine import rewriting, structure
from widelimit.verify.engine.claim import Change

IMAGES = 3
MAX_IMAGES = 16  # the pairs that are judged grow as the square
MAX_PIXELS = 1024  # in all, for exact checks, whose cost can grow as the square
_SMALL = 4  # pixels along an axis, where thousands of networks are drawn
_LONGEST_SMALL = 64


@dataclass(frozen=True, eq=False)
class ExaminedNetwork:
    """A network with its repeats written out, and the images that it is run on."""

    name: str
    network: Network
    images: Array
    standardised: bool
    pixels: int | None = None  # along an axis, where finite networks are drawn, if the user chose
    added_dense: bool = False  # whether the last layer is not the user's
    changes: tuple[Change, ...] = ()  # any others that were made for all claims

    @property
    def layers(self) -> list[nn.Layer]:
        return every_layer(self.network)

    @property
    def full_size(self) -> Sizes:
        return self.images.shape[1:-1]

    @property
    def on_pixels(self) -> list[nn.Layer]:
        """The layers that see pixels, with the readouts."""
        if not self.full_size:
            return []
        return [labelled.layer for labelled in rewriting.on_pixels(unrolled(self.network))]

    @property
    def readouts(self) -> list[nn.Layer]:
        """There are several if they are in branches."""
        return [layer for layer in self.on_pixels if layer.is_readout]

    # The network with other layers

    def changed(self, change: Callable[[nn.Layer], nn.Layer]) -> "ExaminedNetwork":
        """With `change` applied to each layer that sees pixels."""
        return self._rewritten(lambda layer: [change(layer)])

    def with_stand_ins(
        self, stand_in: Callable[[nn.Layer], nn.StandIn | None]
    ) -> "tuple[ExaminedNetwork, list[str]]":
        """With each layer that has a `stand_in` swapped for it, and the words for those swaps."""
        swaps: dict[str, None] = {}

        def swapped(layer: nn.Layer) -> nn.Layer:
            found = stand_in(layer)
            if found is None:
                return layer
            swaps[found.words] = None
            return found.layer

        return self.changed(swapped), list(swaps)

    def with_readout(self, *new: nn.Layer) -> "ExaminedNetwork":
        """With these layers in place of each readout."""
        return self._rewritten(lambda layer: new if layer.is_readout else [layer])

    def flattened(self) -> "ExaminedNetwork":
        """With a flatten for each readout, and a dense layer if those after it need one."""
        try:
            return self.with_readout(nn.Flatten())
        except InputError:
            return self.with_readout(nn.Flatten(), nn.Dense())

    def with_weight_sharing(self, shared: bool) -> "ExaminedNetwork":
        return self.changed(lambda layer: layer.with_weight_sharing(shared))

    def with_padding(self, padding: str) -> "ExaminedNetwork":
        return self.changed(lambda layer: layer.with_padding(padding))

    def _rewritten(self, change: Callable[[nn.Layer], Sequence[nn.Layer]]) -> "ExaminedNetwork":
        if not self.full_size:
            return self
        return dataclasses.replace(self, network=rewriting.changed_on_pixels(self.network, change))

    # The network on images of other sizes

    def fitted(self, pixels: Sizes) -> "ExaminedNetwork":
        """With the layers that suit one size alone scaled as the images are, to `pixels`."""
        old = self._reaching_each(self.full_size)
        new = self._reaching_each(pixels)
        if pixels == self.full_size or old is None or new is None:
            return self
        sizes = zip(old, new, strict=True)

        def fit_readout(layer: nn.Layer) -> nn.Layer:
            if not layer.is_readout:
                return layer
            before, after = next(sizes)
            return layer if before == after else layer.resized(before, after)

        return self._with_body_resized(pixels).changed(fit_readout)

    def reaching(self, pixels: Sizes) -> Sizes | None:
        """The fewest pixels that reach a readout, or None if `fitted` cannot take that size."""
        each = self._reaching_each(pixels)
        return None if each is None else min(each, key=math.prod, default=())

    def _reaching_each(self, pixels: Sizes) -> list[Sizes] | None:
        if not pixels:
            return []

        def for_any_size(layer: nn.Layer) -> Sequence[nn.Layer]:
            if layer.is_readout and layer.pixel_axes:
                return [nn.Pixel([0] * layer.pixel_axes)]
            return [layer]

        network = self._with_body_resized(pixels)._rewritten(for_any_size).network
        return _pixels_at_readouts(network, pixels)

    def _with_body_resized(self, pixels: Sizes) -> "ExaminedNetwork":
        if pixels == self.full_size:
            return self
        return self.changed(
            lambda layer: layer if layer.is_readout else layer.resized(self.full_size, pixels)
        )

    def shift_periods(self, pixels: Sizes) -> Sizes | None:
        """The least shift on each axis that suits all its strides; None if it does not fit."""
        network = self.fitted(pixels).network
        shapes = _shapes(network, pixels)
        return (
            None if shapes is None else structure.shift_periods(_recursion(network).program, shapes)
        )

    # Sizes

    def at(self, pixels: Sizes) -> Array:
        """The images at that size."""
        images = datasets.downsample(self.images, pixels)
        return datasets.standardise(images) if self.standardised else images

    def small(self) -> Sizes:
        """The size for finite networks."""
        if self.pixels is None:
            return self.smallest(_SMALL)
        return tuple(min(size, self.pixels) for size in self.full_size)

    def smallest(self, least: int) -> Sizes:
        """The smallest size, from `least` up, that leaves the readout two pixels on each axis."""
        wanted = np.minimum(self.reaching(self.full_size) or (), 2)
        for pixels in capped(self.full_size, range(least, _LONGEST_SMALL + 1)):
            reached = self.reaching(pixels)
            if reached is not None and (reached >= wanted).all():
                return pixels
        return self.full_size

    def large(self) -> Sizes:
        """The size for exact checks."""
        longest = min(max(self.full_size, default=0), MAX_PIXELS)
        for pixels in capped(self.full_size, range(longest, 1, -1)):
            if math.prod(pixels) <= MAX_PIXELS and self.reaching(pixels) is not None:
                return pixels
        return self.small()

    def describe(self, x: Array) -> str:
        if is_ragged(x):
            sizes = ", ".join(by(shape) for shape in shapes_of(x))
            return f"{len(x)} {'graphs' if are_graphs(x) else 'inputs'} of {sizes}"
        text = f"{len(x)} inputs of {by(self.images.shape[1:])}"
        if x.shape[1:] != self.images.shape[1:]:
            text += f" downsampled to {by(x.shape[1:-1])}"
        return text


def capped(full: Sizes, caps: range) -> Iterator[Sizes]:
    """`full` with no axis longer than each cap in turn, and no size twice."""
    return iter(dict.fromkeys(tuple(min(size, cap) for size in full) for cap in caps))


def lack_of_formula(network: Network) -> str | None:
    """Why it has no exact kernel, or None if it has one."""
    try:
        _recursion(network)
    except InputError as error:
        return str(error)
    return None


def require_fit(network: Network, pixels: Sizes) -> None:
    """Refuse a network that has no exact kernel on images of that size, naming the layer."""
    pixel_shapes(_recursion(network), pixels)


def readout_pixels(network: Network, pixels: Sizes) -> Sizes | None:
    """The pixels that reach the first readout, or None if it has no exact kernel at that size."""
    each = _pixels_at_readouts(network, pixels)
    return None if each is None else next(iter(each), pixels)


def _pixels_at_readouts(network: Network, pixels: Sizes) -> list[Sizes] | None:
    shapes = _shapes(network, pixels)
    if shapes is None:
        return None
    readouts = [built for built in _recursion(network).program.layers if built.layer.is_readout]
    return [shapes[built.site.source] for built in readouts if shapes[built.site.source]]


def _shapes(network: Network, pixels: Sizes) -> dict[Value, Sizes] | None:
    try:
        return pixel_shapes(_recursion(network), pixels)
    except InputError:
        return None


@functools.lru_cache(64)
def _recursion(network: Network) -> Recursion:
    return Recursion(network)
