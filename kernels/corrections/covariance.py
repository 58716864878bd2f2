"""The limit's whole covariance over inputs and pixels, which the papers' proofs speak of."""

import math

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels.backends import arrays
from widelimit.kernels.corrections import derivatives, pixel_pairs
from widelimit.kernels.graph import Graph
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network


def covariance(x: Array, *layers: nn.Layer) -> Array:
    """K[input, pixel, input, pixel] after `layers`, which have no readout. For tiny inputs."""
    count, units = len(x), x.reshape(-1, x.shape[-1])
    kernel = arrays.input_kernel(units, units)
    for node in Graph(Network(*layers, nn.GlobalAvgPool()), x.shape[1:]).nodes[1:-1]:
        if isinstance(node.layer, nn.Activation):
            kernel = activated(node.layer, kernel)
            continue
        matrix, offset = pixel_pairs.affine_map(node)
        size, outputs = len(kernel) // count, math.isqrt(len(offset))
        by_pixels = kernel.reshape(count, size, count, size).transpose(1, 3, 0, 2)
        mapped = matrix @ by_pixels.reshape(size**2, -1) + offset[:, None]
        kernel = mapped.reshape(outputs, outputs, count, count).transpose(2, 0, 3, 1)
        kernel = kernel.reshape(count * outputs, -1)
    return np.asarray(kernel).reshape(count, -1, count, len(kernel) // count)


def activated(activation: nn.Activation, covariances: Array) -> Array:
    """The map C (Eq. 10) on each matrix of a stack."""
    variances = np.diagonal(covariances, axis1=-2, axis2=-1)
    rows = np.stack(
        np.broadcast_arrays(variances[..., None], covariances, variances[..., None, :]), -1
    )
    with np.errstate(all="ignore"):
        return derivatives.value(activation.function, rows.reshape(-1, 3)).reshape(
            covariances.shape
        )
