"""The limit's covariance between pixels, which the papers' proofs speak of, read from `nngp`.

Each function takes inputs with one pixel axis, and layers that keep its length and end before any
readout. The result is K[input, pixel, input, pixel].
"""

import itertools

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine.statistical_tests import Examiner


def by_shifts(examiner: Examiner, x: Array, *layers: nn.Layer) -> Array:
    """For circular convolutions, in which any pixel of an input is the first of a shifted one."""
    count, pixels, channels = x.shape
    shifted = np.stack([np.roll(x, -pixel, axis=1) for pixel in range(pixels)], axis=1)
    kernel = examiner.kernel(Network(*layers, nn.Pixel([0])), shifted.reshape(-1, pixels, channels))
    return kernel.reshape(count, pixels, count, pixels)


def by_projections(examiner: Examiner, x: Array, *layers: nn.Layer) -> Array:
    """For any layers, as the mean over the two orders of the pixels: a readout shows no more."""
    count, pixels, _ = x.shape
    units = np.eye(pixels)

    def projected(h: Array) -> Array:
        return examiner.kernel(Network(*layers, nn.Project(h)), x)

    kernel = np.empty((count, pixels, count, pixels))
    for a in range(pixels):
        kernel[:, a, :, a] = projected(units[a])
    for a, b in itertools.combinations(range(pixels), 2):
        both_orders = projected(units[a] + units[b]) - kernel[:, a, :, a] - kernel[:, b, :, b]
        kernel[:, a, :, b] = kernel[:, b, :, a] = both_orders / 2
    return kernel
