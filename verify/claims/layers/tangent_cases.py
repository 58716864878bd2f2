"""One small network for each type of layer, through which the slopes of trained weights pass.

It needs no formula, so every type has one.
"""

import math

import numpy as np

from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Case, Table
from widelimit.verify.claims.layers.polynomial_cases import DENSE

_ERF: Table = {"type": "erf"}  # it is bounded, so no layer's tails hide a variance
# A slope is divided by the spread of a batch, whose inverse has fewer moments than it has inputs.
_IN_A_BATCH = 24
_SIDES = range(2, 10)  # of the inputs, in pixels


def around(name: str, axes: int) -> tuple[Network, Array]:
    """The layer with all its keys, between weights and erf, and small inputs that fit it."""
    stem = cases.stem(axes)
    branches = [[stem], [DENSE]] if LAYER_TYPES[name].nested_keys else []
    table = max(cases.tables(name, axes, branches), key=len)
    case = Case(table, [stem], [_ERF], cases.one_readout(name, axes))
    for side in _SIDES:
        pixels = (side,) * axes
        if network := case.network(pixels):
            is_coupled = any(layer.couples_inputs for layer in every_layer(network))
            count = _IN_A_BATCH if is_coupled else 2  # of inputs, and of their channels
            values = np.cos(np.arange(count**2 * math.prod(pixels)) ** 2)  # no two are equal
            return network, cases.inputs_for(network, values.reshape(count, *pixels, count))
    raise LookupError(f"no inputs suit the network {case}")
