"""The NTK of finite networks, against derivatives of the same networks by other routes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import InputRange
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.finite import FiniteNetwork, conditional_kernels
from widelimit.limits.networks.normals import Block
from widelimit.limits.networks.tangent import FiniteTangent
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.sampling.random_networks import RandomNetworks
from widelimit.verify.claims.functions.comparison import (
    FLOAT32,
    NTK,
    Comparison,
    compared,
    fact,
    kernels,
    normals,
)
from widelimit.verify.claims.functions.sampling import SECTION
from widelimit.verify.claims.layers import by_sampling, cases, tangent_cases
from widelimit.verify.engine import backpropagated
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.setups import ERF, RELU, dense
from widelimit.verify.engine.statistical_tests import Examiner

_WIDTH, _DRAWS, _SEED = 8, 3, 5
_KEYS: dict[str, Any] = {"width": _WIDTH, "seed": _SEED, "kernel": "ntk", "backend": "numpy"}
_STEP = 2.0**-19  # of a central difference, which then errs by about 1e-10


def _by_differences(net: Network, x: Array, dtype: str = "float64") -> Array:
    """Each network's K_n + s s^T, with s from two forward passes in float64."""
    network = FiniteNetwork(net, x[0].shape, _WIDTH)
    block = Block(_SEED, 0, _DRAWS)
    weights = block.networks(network.normals, network.tables, np.dtype(dtype)).astype(float)
    change = _STEP * block.networks(network.normals, network.tables, weights.dtype, directions=True)
    change[:, network.mask_keys] = 0
    for layer, own in network.weighted:
        if not layer.trainable:
            change[:, own] = 0
    above = network.forward(x, weights + change).features
    below = network.forward(x, weights - change).features
    slopes = (above - below) / (2 * _STEP)
    estimates: Array = slopes @ slopes.swapaxes(1, 2)
    if network.readout and network.readout.trainable:
        estimates += conditional_kernels(network.bias_var, network.forward(x, weights).features)
    return estimates


def _is_refused(net: Network, x: Array) -> bool:
    try:
        monte_carlo(net, x, draws=1, **_KEYS)
    except InputError:
        return True
    return False


def _every_layer() -> Iterator[Comparison]:
    for name in LAYER_TYPES:
        net, x = tangent_cases.around(name, cases.axes_of(name)[-1])
        if by_sampling.has_ntk(net):
            found = monte_carlo(net, x, draws=_DRAWS, **_KEYS)
            yield kernels(f"`{name}`", found.mean, _by_differences(net, x).mean(axis=0), NTK)
        else:
            yield fact(f"`{name}` jumps, and is refused", _is_refused(net, x))


def _whole_networks() -> Iterator[Comparison]:
    x = normals(4, 3)
    for trained in itertools.product((True, False), repeat=3):
        first, second, last = (dense(trainable=each) for each in trained)
        net = Network(first, RELU, second, ERF, last)
        found = monte_carlo(net, x, draws=_DRAWS, **_KEYS)
        each = _by_differences(net, x)
        true = [each.mean(axis=0), each.std(axis=0, ddof=1) / _DRAWS**0.5]
        yield Comparison(f"layers trained: {trained}", [found.mean, found.stderr], true, NTK)

    block = nn.Residual(nn.Attention(scaling="sqrt", heads=2)), ERF
    net = Network(dense(), nn.Repeat(2, *block, tied=True), nn.LastStep(), dense())
    sequences = normals(2, 3, 2)
    found = monte_carlo(net, sequences, draws=_DRAWS, **_KEYS)
    mean = _by_differences(net, sequences).mean(axis=0)
    yield kernels("tied blocks of attention with sqrt scaling", found.mean, mean, NTK)

    net = Network(dense(), RELU, nn.Dropout(0.3), dense(), ERF, dense())
    single = monte_carlo(net, x, draws=_DRAWS, dtype="float32", **_KEYS).mean
    yield kernels("float32", single, _by_differences(net, x, "float32").mean(axis=0), FLOAT32)

    whole = monte_carlo(net, x, draws=300, **_KEYS).mean
    networks = RandomNetworks(net, draws=300, **_KEYS)
    left, right = InputRange(x[:1]), InputRange(x[1:], first=1)
    tile = np.sum([networks.block(left, right, part) for part in range(networks.parts)], axis=0)
    yield Comparison("a tile of RandomNetworks, summed over its parts", tile, whole[:1, 1:])
    yield Comparison("its diagonal", networks.diagonal(right, progress=False), np.diag(whole)[1:])


def _jacobian() -> Iterator[Comparison]:
    """A mean over uncorrelated numbers of variance 1 is a sum over the axes, for a quadratic."""
    x = normals(3, 2)
    network = FiniteNetwork(Network(dense(), RELU, dense(), ERF, dense()), (2,), 4)
    weights = np.tile(normals(network.normals), (network.normals, 1))
    axes = np.eye(network.normals)
    jacobian = network.tangent_pass(x, weights, axes)[1].outputs[:, :, 0].T
    true = backpropagated.tangent_kernels(network, x, weights[:1])[0]
    yield Comparison("J J^T, by tangent passes and by backpropagation", jacobian @ jacobian.T, true)

    tangent = FiniteTangent(network)
    each = tangent.estimates(tangent.factors(x, weights, network.normals**0.5 * axes))
    count = network.readout_normals
    weights[:count, -count:] = count**0.5 * np.eye(count)
    true = backpropagated.tangent_kernels(network, x, weights[:count]).mean(axis=0)
    name = "the estimate's mean over directions, and J J^T's over the final layer"
    yield Comparison(name, each.mean(axis=0), true)


@compared
def _examine(_: Examiner) -> Iterator[Comparison]:
    yield from _every_layer()
    yield from _whole_networks()
    yield from _jacobian()


CLAIM = Claim(
    id="monte-carlo-ntk-differentiates-its-networks",
    source="docs/python.md",
    statement="With every type of layer, a Monte Carlo NTK is made of its networks' derivatives in "
    "the trained weights. It is unbiased for J J^T, and tiles of it are parts of one kernel.",
    formula=r"\mathrm{E}\, (K_n + s s^T) = \mathrm{E}\, J J^T",
    methods=("exact",),
    examine=_examine,
    calls=("monte_carlo", "RandomNetworks"),
    section=SECTION,
    order=10.5,
)
