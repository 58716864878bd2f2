"""Small, fixed inputs and networks, for the claims that bring their own."""

import functools
import math
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify import datasets

RELU, ERF = nn.Activation("relu"), nn.Activation("erf")
WEIGHT_VAR, BIAS_VAR = 2.0, 0.1


def inputs(*shape: int, count: int = 3) -> Array:
    """The first bundled images, as standardised block means in the given shape."""
    size = math.prod(shape)
    rows = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
    blocks = datasets.downsample(datasets.fashion_mnist()[:count], (rows, size // rows))
    return datasets.standardise(blocks).reshape(count, *shape)


def inputs_with(kernel: Array) -> Array:
    """Vectors whose input kernel is `kernel`. They stand for a layer that is already infinite."""
    return np.linalg.cholesky(kernel) * math.sqrt(len(kernel))


def dense(**keys: Any) -> nn.Dense:
    keys = {"weight_var": WEIGHT_VAR, "bias_var": BIAS_VAR} | keys
    return nn.Dense(**keys)


def conv(*sizes: int, kind: type[nn.Conv | nn.Local] = nn.Conv, **keys: Any) -> nn.Conv | nn.Local:
    keys = {"padding": "circular"} | vars(dense()) | keys
    return kind(sizes, **keys)


def fcn(depth: int, activation: nn.Activation = RELU, **keys: Any) -> Network:
    return Network(*(dense(**keys), activation) * depth, dense(**keys))


def cnn(
    depth: int,
    activation: nn.Activation = RELU,
    readout: nn.Readout | None = None,
    **keys: Any,
) -> Network:
    """On one pixel axis, with circular filters of 3."""
    return Network(*(conv(3, **keys), activation) * depth, readout or nn.Flatten(), dense())


@functools.cache
def relu_moment(power: int) -> sp.Expr:
    """E max(u, 0)^power for a standard normal u."""
    u = sp.Symbol("u", positive=True)
    return sp.simplify(
        sp.integrate(u**power * sp.exp(-(u**2) / 2), (u, 0, sp.oo)) / sp.sqrt(2 * sp.pi)
    )
