"""Real images and published results that ship with the package, so that nothing is downloaded."""

import json
from importlib import resources
from typing import Any

import numpy as np

from widelimit.kernels.inputs import Array


def fashion_mnist() -> Array:
    """200 Fashion-MNIST test images, (200, 28, 28, 1) uint8. The licence lies beside them."""
    with (resources.files(__name__) / "fashion_mnist.npy").open("rb") as file:
        return np.asarray(np.load(file))


def matthews_mmd() -> Any:
    """The squared MMD against width that Matthews et al. stored. The file has their credit."""
    return json.loads((resources.files(__name__) / "matthews2018_mmd.json").read_bytes())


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
    centred = images - images.mean(axis=axes, keepdims=True)
    spread = centred.std(axis=axes, keepdims=True)
    return np.asarray(np.divide(centred, spread, out=np.ones_like(centred), where=spread > 0))
