"""The networks and images that claims are examined on: the built-in ones, or the user's."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, check_input_shape, every_layer, unrolled
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.devices import on_host
from widelimit.kernels.support.errors import InputError, by, whole_number
from widelimit.verify import datasets

IMAGES = 3
MAX_IMAGES = 16  # the pairs that are judged grow as the square
_SMALL = 4  # pixels along an axis, where thousands of networks are drawn
_LARGE = 1024  # pixels in all, for exact checks, whose cost can grow as the square

# (weight_var, bias_var): variance-preserving for ReLU, and Appendix G.1's critical point for erf.
_BUILT_IN = {"relu": (2.0, 0.01), "erf": (1.7562, 0.1841)}


@dataclass(frozen=True, eq=False)
class ExaminedNetwork:
    """A network with its repeats written out, and the images that it is run on."""

    name: str
    network: Network
    images: Array
    standardised: bool
    pixels: int | None = None  # along an axis, where finite networks are drawn, if the user chose
    added_dense: bool = False  # whether the last layer is not the user's

    @property
    def layers(self) -> list[nn.Layer]:
        return every_layer(self.network)

    @property
    def readout(self) -> nn.Readout | None:
        return next((layer for layer in self.layers if isinstance(layer, nn.Readout)), None)

    @property
    def before_readout(self) -> list[nn.Layer]:
        """The layers that see pixels."""
        if self.readout is None or self.images.ndim == 2:
            return []
        return self.layers[: self.layers.index(self.readout)]

    def changed(self, change: Callable[[nn.Layer], nn.Layer]) -> "ExaminedNetwork":
        return dataclasses.replace(self, network=Network(*_changed(unrolled(self.network), change)))

    def with_readout(self, readout: nn.Readout) -> "ExaminedNetwork":
        """The first readout is swapped. A later one is a flatten of vectors, which does nothing."""
        return self._with_layers_for_readout(readout)

    def flattened(self) -> "ExaminedNetwork":
        """With a flatten for its readout, and a dense layer if those after it need one."""
        try:
            return self.with_readout(nn.Flatten())
        except InputError:
            return self._with_layers_for_readout(nn.Flatten(), nn.Dense())

    def _with_layers_for_readout(self, *new: nn.Layer) -> "ExaminedNetwork":
        layers = list(self.network.layers)
        at = next(at for at, layer in enumerate(layers) if isinstance(layer, nn.Readout))
        layers[at : at + 1] = new
        return dataclasses.replace(self, network=Network(*layers))

    def fitted(self, pixels: tuple[int, ...]) -> "ExaminedNetwork":
        """With a pixel or project readout scaled as the images are, to `pixels`."""
        readout = self.readout
        if not isinstance(readout, nn.Pixel | nn.Project):
            return self
        old, new = self.reaching(self.images.shape[1:-1]), self.reaching(pixels)
        if old is None or new is None or old == new:
            return self
        if isinstance(readout, nn.Pixel):
            return self.with_readout(nn.Pixel((np.multiply(readout.index, new) // old).tolist()))
        return self.with_readout(nn.Project(_coarser(np.asarray(readout.weights), new)))

    def reaching(self, pixels: tuple[int, ...]) -> tuple[int, ...] | None:
        """The pixels that reach the readout, whatever size that asks for; None if none do."""
        if isinstance(self.readout, nn.Pixel | nn.Project):
            return readout_pixels(self.with_readout(nn.GlobalAvgPool()).network, pixels)
        return readout_pixels(self.network, pixels)

    def with_filters(self, kind: type[nn.Conv | nn.Local]) -> "ExaminedNetwork":
        return self.changed(
            lambda layer: kind(**vars(layer)) if isinstance(layer, nn.Filtered) else layer
        )

    def with_padding(self, padding: str) -> "ExaminedNetwork":
        return self.changed(
            lambda layer: (
                dataclasses.replace(layer, padding=padding)
                if isinstance(layer, nn.Filtered | nn.Pool)
                else layer
            )
        )

    def at(self, pixels: tuple[int, ...]) -> Array:
        images = datasets.downsample(self.images, pixels)
        return datasets.standardise(images) if self.standardised else images

    def small(self) -> tuple[int, ...]:
        """The size for finite networks."""
        if self.pixels is None:
            return self.smallest(_SMALL)
        return tuple(min(size, self.pixels) for size in self.images.shape[1:-1])

    def smallest(self, least: int) -> tuple[int, ...]:
        """The smallest size, from `least` up, that leaves the readout two pixels on each axis."""
        full = self.images.shape[1:-1]
        wanted = np.minimum(self.reaching(full) or (), 2)
        for pixels in _capped(full, range(least, 65)):
            reached = self.reaching(pixels)
            if reached is not None and (reached >= wanted).all():
                return pixels
        return full

    def large(self) -> tuple[int, ...]:
        """The size for exact checks."""
        full = self.images.shape[1:-1]
        for pixels in _capped(full, range(min(max(full, default=0), _LARGE), 1, -1)):
            if math.prod(pixels) <= _LARGE and self.reaching(pixels) is not None:
                return pixels
        return self.small()

    def describe(self, x: Array) -> str:
        text = f"{len(x)} inputs of {by(self.images.shape[1:])}"
        if x.shape[1:] != self.images.shape[1:]:
            text += f" downsampled to {by(x.shape[1:-1])}"
        return text


def _coarser(weights: Array, shape: tuple[int, ...]) -> Array:
    """Each block's largest weight, scaled to the same total size. A mean could cancel to 0."""
    coarse = weights
    for axis, size in enumerate(shape):
        edges = np.arange(size) * weights.shape[axis] // size
        high = np.maximum.reduceat(coarse, edges, axis)
        low = np.minimum.reduceat(coarse, edges, axis)
        coarse = np.where(high >= -low, high, low)
    return np.asarray(coarse * np.abs(weights).sum() / (np.abs(coarse).sum() or 1))


def _changed(
    layers: Sequence[Labelled], change: Callable[[nn.Layer], nn.Layer]
) -> Iterator[nn.Layer]:
    for _, layer, branches in layers:
        if branches:
            inner, shortcut = (list(_changed(branch, change)) for branch in branches)
            layer = nn.Residual(*inner, shortcut=shortcut)
        yield change(layer)


def readout_pixels(network: Network, pixels: tuple[int, ...]) -> tuple[int, ...] | None:
    """The pixels that reach the readout, or None if the network does not fit the size."""
    try:
        body = Graph(network, (*pixels, 1)).body
    except InputError:
        return None
    return body[-1].shape if body else pixels


def _capped(full: tuple[int, ...], caps: range) -> Iterator[tuple[int, ...]]:
    return iter(dict.fromkeys(tuple(min(size, cap) for size in full) for cap in caps))


def subjects(
    model: Network | None,
    data: Array | None,
    seed: int,
    inputs: int | None = None,
    pixels: int | None = None,
) -> list[ExaminedNetwork]:
    """The user's model or the two built-in ones, on the user's data or the bundled images."""
    if inputs is not None:
        inputs = whole_number("inputs", inputs, least=2, most=MAX_IMAGES)
    if pixels is not None:
        pixels = whole_number("pixels", pixels, least=2, most=_LARGE)
    if model and any(isinstance(layer, nn.MaxPool) for layer in every_layer(model)):
        raise InputError("max pooling has no exact kernel to verify; use avg_pool")
    pool = _bundled(model) if data is None else as_inputs(on_host(data), "data", model)
    images = _choose(pool, seed, inputs)

    added_dense = False
    if model is None:
        networks = {name: _built_in(name, images.shape) for name in _BUILT_IN}
    else:
        Graph(model, images.shape[1:])  # refuses with the user's own layer numbers
        layers = list(_changed(unrolled(model), lambda layer: layer))
        added_dense = not isinstance(layers[-1], nn.Dense)
        if added_dense:  # Outputs need one. This one leaves the kernel as it is.
            layers.append(nn.Dense())
        networks = {"model": Network(*layers)}
    found = [
        ExaminedNetwork(name, network, images, data is None, pixels, added_dense)
        for name, network in networks.items()
    ]
    if pixels is not None:
        _check_pixels(found[0])
    return found


def _check_pixels(examined: ExaminedNetwork) -> None:
    size = examined.small()
    if not size:
        raise InputError("the inputs have no pixel axes, so leave out --pixels")
    if math.prod(size) > _LARGE:
        raise InputError(
            f"--pixels {examined.pixels} gives images of {by(size)}; the limit is {_LARGE:,} "
            "pixels in all"
        )
    if examined.reaching(size) is None:
        raise InputError(
            f"the model does not fit images of {by(size)}; give a larger --pixels, such as "
            f"{max(examined.smallest(max(size)))}"
        )


def _built_in(activation: str, shape: tuple[int, ...]) -> Network:
    if len(shape) == 3:
        raise InputError(
            f"each input in the data has shape {shape[1:]}: images with no channel axis, or "
            "sequences with channels? For images give --channels none; for sequences, --model"
        )
    weight_var, bias_var = _BUILT_IN[activation]
    dense = nn.Dense(weight_var=weight_var, bias_var=bias_var)
    if len(shape) == 2:
        return Network(*(dense, nn.Activation(activation)) * 3, dense)
    filter_ = (3,) * (len(shape) - 2)
    conv = nn.Conv(filter_, padding="circular", weight_var=weight_var, bias_var=bias_var)
    return Network(*(conv, nn.Activation(activation)) * 3, nn.Flatten(), dense)


def _bundled(model: Network | None) -> Array:
    """Fashion-MNIST as images, as rows with a channel for each column, or as vectors."""
    images = datasets.fashion_mnist()
    if model is None:
        return images
    layers = every_layer(model)
    has_readout = any(isinstance(layer, nn.Readout) for layer in layers)
    axes = next(filter(None, (layer.pixel_axes for layer in layers)), 2 * has_readout)
    if axes > 2:
        raise InputError(f"the model has {axes} pixel axes and the bundled images 2; give --data")
    images = images.reshape(len(images), *images.shape[1 : 1 + axes], -1)
    check_input_shape(model, images.shape, "the bundled data")
    full = images.shape[1:-1]
    try:
        Graph(model, images.shape[1:])
    except InputError as error:
        # A projection fits one size alone, and it may be a smaller one.
        for pixels in itertools.product(*(range(size, 0, -1) for size in full)):
            if readout_pixels(model, pixels) is not None:
                return datasets.downsample(images, pixels)
        raise InputError(f"on the bundled {by(full)} images, {error}. Or give --data") from None
    return images


def _choose(pool: Array, seed: int, count: int | None) -> Array:
    """A few different images that are not blank, picked by the seed."""
    chosen: list[Array] = []
    for index in np.random.default_rng(seed).permutation(len(pool)):
        image = pool[index]
        if image.any() and not any(np.array_equal(image, other) for other in chosen):
            chosen.append(image)
        if len(chosen) == (count or IMAGES):
            break
    if len(chosen) < 2:
        raise InputError("the data must hold at least two different inputs that are not all zero")
    if count and len(chosen) < count:
        raise InputError(
            f"--inputs is {count}, but the data holds only {len(chosen)} different inputs that are "
            "not all zero"
        )
    return np.array(chosen)
