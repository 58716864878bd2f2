"""Real images and published results that ship with the package, and steps that prepare data."""

import json
import math
from importlib import resources
from typing import Any

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by


def fashion_mnist() -> Array:
    """200 of the test images of Fashion-MNIST, which ship with the package beside their licence.

    Returns:
        An array of shape (200, 28, 28, 1) and dtype uint8, with no labels.

    Examples:
        >>> fashion_mnist().shape
        (200, 28, 28, 1)
    """
    with (resources.files(__name__) / "fashion_mnist.npy").open("rb") as file:
        return np.asarray(np.load(file))


def matthews_mmd() -> Any:
    """The squared MMD against width that Matthews et al. stored. The file has their credit."""
    return json.loads((resources.files(__name__) / "matthews2018_mmd.json").read_bytes())


def matthews_posteriors() -> Any:
    """Their GP and HMC posteriors on the problems "line" and "xor", with the same credit."""
    return json.loads((resources.files(__name__) / "matthews2018_posteriors.json").read_bytes())


def balanced(labels: Array, count: int | None, seed: int) -> Array:
    """The rows of a random subset with equally many of each class (Appendix G), in random order.

    With no `count`, it is as large as the rarest class allows.
    """
    classes, numbers, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    each, rest = (sizes.min(), 0) if count is None else divmod(count, len(classes))
    if rest or each > sizes.min():
        raise InputError(
            f"a balanced subset of these {len(classes):,} classes has a multiple of "
            f"{len(classes):,} inputs, up to {len(classes) * sizes.min():,}; got {count:,}"
        )
    order = np.random.default_rng(seed).permutation(len(labels))
    by_class = np.argsort(numbers[order], kind="stable")
    starts = np.cumsum(sizes) - sizes
    return np.asarray(order[np.sort(by_class[starts[:, None] + np.arange(each)], None)])


def bilinear(images: Array, pixels: tuple[int, ...]) -> Array:
    """Interpolated between pixel centres, with no smoothing first. One size serves every axis."""
    old = images.shape[1:-1]
    pixels = pixels * len(old) if len(pixels) == 1 else pixels
    if not old or len(pixels) != len(old):
        raise InputError(
            f"cannot downsample inputs of shape {images.shape[1:]}, which have {len(old)} pixel "
            "axes, to that size. For rows of a table, give --shape"
        )
    size = 24 * len(images) * images.shape[-1] * math.prod(pixels)
    hardware.require_memory(size, f"resizing to {by(pixels)}", "Use a smaller size")
    for axis, (before, after) in enumerate(zip(old, pixels, strict=True), 1):
        places = np.clip((np.arange(after) + 0.5) * before / after - 0.5, 0, before - 1)
        share = (places % 1).reshape(-1, *[1] * (images.ndim - axis - 1))
        low, high = (images.take(edge(places).astype(int), axis) for edge in (np.floor, np.ceil))
        images = low + share * np.subtract(high, low, dtype=float)  # a flat image stays flat
    return images


def downsample(images: Array, pixels: tuple[int, ...]) -> Array:
    """The means over blocks of as nearly equal size as divide the images into `pixels`."""
    images = images.astype(float)
    for axis, size in enumerate(pixels, 1):
        edges = np.arange(size + 1) * images.shape[axis] // size
        counts = np.diff(edges).reshape(-1, *[1] * (images.ndim - axis - 1))
        images = np.add.reduceat(images, edges[:-1], axis=axis) / counts
    return images


def standardise(images: Array) -> Array:
    """Each image at mean 0 and variance 1, as in Appendix G. A constant image becomes 1."""
    axes = tuple(range(1, images.ndim))
    centred = images - images.mean(axis=axes, keepdims=True, dtype=float)
    spread = centred.std(axis=axes, keepdims=True)
    return np.asarray(np.divide(centred, spread, out=np.ones_like(centred), where=spread > 0))
