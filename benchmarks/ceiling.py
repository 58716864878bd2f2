"""The ceiling: a model's generated activation step alone, on data in the L1 cache, on every core.

A whole kernel also filters, moves data and multiplies matrices, so it cannot reach this.
"""

import timeit

import numpy as np
from numba import njit

from widelimit.kernels.backends.numba import runner as numba
from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.runtime.sides import sides_of
from widelimit.kernels.support import hardware

SLOTS, CALLS = 512, 200_000


@njit(nogil=True)
def _repeat(step, buffers, places, terms, constants):
    for _ in range(CALLS):
        step(
            SLOTS,
            buffers.ctypes,
            places.ctypes,
            places.ctypes,
            terms.ctypes,
            terms.ctypes,
            constants.ctypes,
        )


def maps_a_second(net, dtype):
    activation = next(layer for layer in every_layer(net) if hasattr(layer, "function"))
    net, dtype = Network(nn.Dense(), activation), np.dtype(dtype)
    sides = sides_of(net, [[1.0]], None)
    plan = fitted_plan(Graph(net, (1,)), sides, dtype, "numba", tangent=False, progress=False)
    loop = numba._loop([p for p in plan.head if p.node.functions], dtype)
    step = numba.load(loop.source).step.ctypes

    def one_core(_):
        buffers, terms = (numba.aligned(4, SLOTS, dtype) for _ in range(2))
        buffers[:], terms[:] = 0.5, 1  # the step has no branch, so the values do not matter
        _repeat(step, buffers, np.zeros(4, np.int64), terms, np.array([*loop.constants, 0], dtype))

    def every_core():
        list(hardware.in_parallel(one_core, range(hardware.cores()), hardware.cores()))

    return hardware.cores() * SLOTS * CALLS / min(timeit.repeat(every_core, number=1, repeat=8))
