"""The 1/n theory, against finite differences of the plain recursion."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit.kernels.corrections.finite_width import FiniteWidth, finite_width
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions import plain_integrals
from widelimit.verify.claims.functions.comparison import (
    NNGP,
    Comparison,
    compared,
    diagonal_scale,
    fact,
    kernels,
    normals,
)
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.claims.functions.propagation import SECTION
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

_WITHOUT_PIXELS, _WITH_PIXELS = 1e-5, 0.01
_STEP = 3e-4  # of a central difference, in standard deviations of one channel
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


class Block(NamedTuple):
    """From a hidden layer's weights to its activation, if it has one."""

    linear: Sequence[nn.Layer]
    activation: nn.Activation | None = None

    @property
    def layers(self) -> list[nn.Layer]:
        return [*self.linear, self.activation] if self.activation else list(self.linear)


def _channel(covariance: Array) -> tuple[Array, Array]:
    """Nodes (units, count) and weights for one channel's pre-activations."""
    if len(covariance) == 2:
        u, v, weights, _ = plain_integrals.pair(*covariance.ravel()[[0, 1, 3]])
        return np.stack(np.broadcast_arrays(u, v)).reshape(2, -1), weights.ravel()
    grid = np.indices((len(_NODES),) * len(covariance)).reshape(len(covariance), -1)
    weights = (_WEIGHTS / _WEIGHTS.sum())[grid].prod(axis=0)
    return np.linalg.cholesky(covariance) @ _NODES[grid], weights


def _fluctuations(state: State, block: Block) -> Iterator[Array]:
    """Matrices whose outer products sum to the covariance of one channel's y y^T."""
    units, weights = _channel(state.through(block.linear).nngp)
    if block.activation:
        units = plain_integrals.NAMED[block.activation.name].phi(units)
    rows, columns = np.triu_indices(len(units))
    products = units[rows] * units[columns]
    deviations = products - (products @ weights)[:, None]
    sizes, directions = np.linalg.eigh((deviations * weights) @ deviations.T)
    for direction in (directions * np.sqrt(np.maximum(sizes, 0))).T:
        matrix = np.zeros((len(units), len(units)))
        matrix[rows, columns] = matrix[columns, rows] = direction
        yield matrix


def _layers(blocks: Sequence[Block], end: Sequence[nn.Layer]) -> list[nn.Layer]:
    return [*(layer for block in blocks for layer in block.layers), *end]


def _by_differences(
    x: Array, blocks: Sequence[Block], end: Sequence[nn.Layer], widths: Sequence[float]
) -> Array:
    """The delta method: each hidden layer's kernel is a mean over its channels."""
    layers = _layers(blocks, end)
    state = State.of(x)
    kernel = state.through(layers).nngp
    bias, variance = np.zeros((2, *kernel.shape))
    for block, width in zip(blocks, widths, strict=True):
        after = state.through(block.layers)
        layers = layers[len(block.layers) :]
        for change in _fluctuations(state, block):
            above, below = (
                after._replace(nngp=after.nngp + step * change).through(layers).nngp
                for step in (_STEP, -_STEP)
            )
            variance += ((above - below) / (2 * _STEP)) ** 2 / width
            bias += (above - 2 * kernel + below) / _STEP**2 / 2 / width
        state = after
    return np.array([kernel, bias, variance])


def _expansion(
    name: str, x: Array, blocks: Sequence[Block], end: Sequence[nn.Layer]
) -> Iterator[Comparison]:
    widths = [0.8, 1.3, 2.1][: len(blocks)]
    true = np.empty((3, len(x), len(x)))
    for i, j in itertools.combinations(range(len(x)), 2):
        true[:, [[i], [j]], [i, j]] = _by_differences(x[[i, j]], blocks, end, widths)
    kernel, bias, variance = true

    net = Network(*_layers(blocks, end))
    found = finite_width(net, x, relative_widths=widths, points=2**13, progress=False)
    margin = _WITHOUT_PIXELS if x.ndim == 2 else _WITH_PIXELS
    yield kernels(f"{name}: kernel", found.kernel, kernel, NNGP)
    yield Comparison(f"{name}: bias", found.bias, bias, margin)
    yield kernels(f"{name}: variance", found.variance, variance, margin)


def _many_pixels() -> Iterator[Comparison]:
    """The pooled channels of one linear layer are Gaussian, so K_n is a Wishart matrix."""
    x = normals(2, 3, 3, 2)
    layers = (nn.Conv((2, 2), bias_var=0.1), nn.GlobalAvgPool())
    kernel = State.of(x).through(layers).nngp
    found = finite_width(Network(*layers), x, progress=False).variance
    true = kernel**2 + diagonal_scale(kernel) ** 2
    yield kernels("images, pooled, with no activation: variance", found, true, _WITH_PIXELS)


def _advice() -> Iterator[Comparison]:
    """Each number is the least that keeps the rule of docs/finite-width.md."""
    kernel = np.array([[2.3, 0.4], [0.4, 0.7]])
    theory = FiniteWidth(kernel, np.array([[-3.1, 2.2], [2.2, 0.6]]), np.array([[9, 4], [4, 1.1]]))
    bias = np.abs(theory.bias) / diagonal_scale(kernel)
    deviation = np.sqrt(theory.variance) / diagonal_scale(kernel)

    def fits(tolerance: float, confidence: float, width: int, draws: int) -> bool:
        z = special.ndtri(1 - (1 - confidence) / 2 / 3)  # two tails, of three entries
        error = bias / width + z * deviation / np.sqrt(width * draws)
        return bool(error.max() <= tolerance and width >= 10 * deviation.max() ** 2)

    for advice, tolerance, confidence in (
        (theory.advice(), 0.01, 0.95),
        (theory.advice(0.7, 0.6), 0.7, 0.6),
    ):
        enough = functools.partial(fits, tolerance, confidence)
        single = advice.single_width
        width = advice.width
        draws = advice.draws
        what = f"advice for a tolerance of {tolerance:g}"
        yield fact(f"{what}: one network", enough(single, 1) and not enough(single - 1, 1))
        least = max(bias.max() / (tolerance / 2), 10 * deviation.max() ** 2)
        yield Comparison(f"{what}: the width of an estimate", width, np.ceil(least))
        is_least = draws == 1 or not enough(width, draws - 1)
        yield fact(f"{what}: its draws", enough(width, draws) and is_least)


@compared
def _theory(_: Examiner) -> Iterator[Comparison]:
    relu, erf, tanh = map(nn.Activation, ("relu", "erf", "tanh"))
    dense = nn.Dense(weight_var=1.7, bias_var=0.13)
    first = Block([dense], erf)
    blocks = [first, Block([dense]), Block([dense], relu)]
    yield from _expansion("vectors", normals(3, 4), blocks, [dense])
    yield from _expansion("a series", normals(2, 4) / 2, [first, Block([dense], tanh)], [dense])

    # Small variances keep erf so nearly a polynomial that few Gauss-Hermite nodes serve.
    x = normals(2, 5, 3) / 3
    strided = nn.Conv((2,), stride=2, filter_var=[0.3, 0.7], weight_var=0.8, bias_var=0.03)
    conv = nn.Conv((2,), padding="circular", weight_var=0.9, bias_var=0.02)
    local = nn.Local((2,), weight_var=0.9, bias_var=0.02)
    pool = nn.AvgPool((2,), stride=1)
    ends: dict[str, tuple[Block, Sequence[nn.Layer]]] = {
        "flattened": (Block([conv], erf), (nn.Flatten(), dense)),
        "pooled": (Block([pool, conv], erf), (nn.GlobalAvgPool(), dense)),
        "local, and projected": (Block([local], erf), (nn.Project([0.9, -0.4, 0.6]),)),
    }
    for name, (block, end) in ends.items():
        yield from _expansion(f"signals, {name}", x, [Block([strided], erf), block], end)
    square = nn.Conv((2, 2), padding="valid", weight_var=0.8, bias_var=0.03)
    blocks = [Block([square], erf), Block([nn.Conv((2, 3), weight_var=0.9)], erf)]
    yield from _expansion("images, one pixel", normals(2, 2, 4, 3) / 3, blocks, [nn.Pixel((0, 2))])
    yield from _many_pixels()
    yield from _advice()


THEORY = Claim(
    id="finite-width-matches-differences",
    source="docs/finite-width.md",
    statement="The 1/n bias and variance are those of the delta method, taken by finite "
    "differences of a plain recursion, for each readout and for unequal widths. The advised widths "
    "are the least that keep the tolerance.",
    formula=r"\mathrm{bias} = \sum_l \mathrm{tr}(H_l W_l) / 2, \quad \mathrm{variance} = \sum_l "
    r"g_l^T W_l \, g_l",
    methods=("exact",),
    examine=_theory,
    calls=("finite_width",),
    section=SECTION,
    order=32,
)
