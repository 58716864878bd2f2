"""Choose the networks and images for the headline claims: the built-in ones, or the user's."""

import dataclasses
import itertools
import math

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.network import Network, check_input_shape, every_layer, keeps_pixels
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.devices import on_host
from widelimit.kernels.support.errors import InputError, by, whole_number
from widelimit.limits.networks.channels import ends_in_dense
from widelimit.verify import datasets
from widelimit.verify.engine import rewriting
from widelimit.verify.engine.claim import Change
from widelimit.verify.engine.examined_networks import (
    IMAGES,
    MAX_IMAGES,
    MAX_PIXELS,
    ExaminedNetwork,
    lack_of_formula,
    readout_pixels,
    require_fit,
)

# (weight_var, bias_var): variance-preserving for ReLU, and Appendix G.1's critical point for erf.
_BUILT_IN = {"relu": (2.0, 0.01), "erf": (1.7562, 0.1841)}
_LONGEST_BUNDLED = 256  # pixels along an axis, to which the bundled images may be enlarged


def chosen_networks(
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
        pixels = whole_number("pixels", pixels, least=2, most=MAX_PIXELS)
    if model and (reason := lack_of_formula(model)):
        raise InputError(
            f"the model has no exact kernel to verify: {reason}. `widelimit check` can still hold "
            "a kernel of your own to its finite networks"
        )
    if model and any(layer.needs_graphs for layer in every_layer(model)):
        raise InputError(
            "no claim applies: the model takes graphs, and the headline claims are about arrays. "
            "`widelimit verify layer-aggregate` holds that layer to its finite networks"
        )
    pool = _bundled(model) if data is None else as_inputs(on_host(data), "data", model)
    images = _choose(pool, seed, inputs)
    standardised = data is None

    if model is None:
        found = [
            ExaminedNetwork(name, _built_in(name, images.shape), images, standardised, pixels)
            for name in _BUILT_IN
        ]
    else:
        require_fit(model, images.shape[1:-1])  # with the user's own layer numbers
        network = rewriting.without_repeats(model)
        written = ExaminedNetwork("model", network, images, standardised, pixels)
        found = [_with_a_final_dense(_with_one_row_for_each_input(written))]
    if pixels is not None:
        _check_pixels(found[0])
    return found


def _with_one_row_for_each_input(examined: ExaminedNetwork) -> ExaminedNetwork:
    if not keeps_pixels(examined.network):
        return examined
    kept = examined.reaching(examined.full_size) or ()
    change = Change(
        "the middle pixel in place of keep_pixels",
        f"of each input's {math.prod(kept):,} rows, one is examined; `widelimit check` takes all",
    )
    middle = nn.Pixel([size // 2 for size in kept])
    return dataclasses.replace(examined.with_readout(middle), changes=(change,))


def _with_a_final_dense(examined: ExaminedNetwork) -> ExaminedNetwork:
    """Outputs need one. This one leaves the kernel as it is."""
    if ends_in_dense(examined.network):
        return examined
    network = Network(*examined.network.layers, nn.Dense())
    return dataclasses.replace(examined, network=network, added_dense=True)


def _check_pixels(examined: ExaminedNetwork) -> None:
    size = examined.small()
    if not size:
        raise InputError("the inputs have no pixel axes, so leave out --pixels")
    if math.prod(size) > MAX_PIXELS:
        raise InputError(
            f"--pixels {examined.pixels} gives images of {by(size)}; the limit is {MAX_PIXELS:,} "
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
    axes = _pixel_axes(model)
    if axes > 2:
        raise InputError(f"the model has {axes} pixel axes and the bundled images 2; give --data")
    images = images.reshape(len(images), *images.shape[1 : 1 + axes], -1)
    check_input_shape(model, images.shape, "the bundled data")
    full = images.shape[1:-1]
    try:
        require_fit(model, full)
    except InputError as error:
        if (resized := _resized_to_fit(images, model)) is not None:
            return resized
        raise InputError(f"on the bundled {by(full)} images, {error}. Or give --data") from None
    return images


def _pixel_axes(model: Network) -> int:
    layers = every_layer(model)
    for layer in layers:
        if layer.pixel_axes:
            return layer.pixel_axes
    return 2 if any(layer.is_readout or layer.needs_pixels for layer in layers) else 0


def _resized_to_fit(images: Array, model: Network) -> Array | None:
    """A projection fits one size alone, and so does a resized branch beside one that is not."""
    full = images.shape[1:-1]
    for pixels in itertools.product(*(range(size, 0, -1) for size in full)):
        if readout_pixels(model, pixels) is not None:
            return datasets.downsample(images, pixels)
    for size in range(max(full, default=0) + 1, _LONGEST_BUNDLED + 1):
        if readout_pixels(model, (size,) * len(full)) is not None:
            return datasets.bilinear(images, (size,))
    return None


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
