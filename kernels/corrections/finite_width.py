"""`finite_width`: how far one finite network's kernel is from the limit, and how wide is enough."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.corrections import derivatives, nodes, pixel_pairs
from widelimit.kernels.corrections.chain import SMALLER, Affine, Hidden, chain, checked_graph
from widelimit.kernels.corrections.expansion import (
    COMPRESSED,
    OVERFLOW,
    VALUES_IN_A_BATCH,
    Expansion,
)
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, fraction, shown, whole_number
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.progress import Progress

MAX_OPERATIONS = 2e12  # about half an hour of one core
_SMALL_PARAMETER = 0.1  # Var(K_n) / K^2, up to which the terms in 1/n^2 are left out
_FEW_PIXELS, _MANY_POINTS, _FEW_POINTS = 64, 2**15, 2**12
_VECTORS_AT_ONCE = 16


@dataclass(frozen=True)
class WidthAdvice:
    """What it takes for every entry to be within `tolerance`, relative to the diagonal."""

    tolerance: float
    confidence: float
    single_width: int  # of one network on its own
    width: int  # of each network of a Monte Carlo estimate
    draws: int

    def __repr__(self) -> str:
        return (
            f"For every entry to be within {self.tolerance:g} of the limit, relative to the "
            f"diagonal, with probability {self.confidence:g}:\n"
            f"  one network needs width {self.single_width:,};\n"
            f"  a Monte Carlo estimate needs width {self.width:,} and {self.draws:,} "
            + ("draws." if self.draws > 1 else "draw.")
        )


@dataclass(frozen=True, eq=False)
class FiniteWidth:
    """To leading order, E K_n = kernel + bias / n and Var K_n = variance / n. Each is (N, N)."""

    kernel: Array
    bias: Array
    variance: Array

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=64, suppress=True):
            return (
                "E K_n = kernel + bias / n, Var K_n = variance / n\n"
                f"kernel:\n{self.kernel}\nbias:\n{self.bias}\nvariance:\n{self.variance}"
            )

    def relative(self) -> tuple[Array, Array]:
        """The bias and the variance of K_n[i, j] / sqrt(K[i, i] K[j, j])."""
        sd = np.sqrt(np.diag(self.kernel))
        inverse = np.divide(1, sd, np.zeros_like(sd), where=sd > 0)
        scale = np.outer(inverse, inverse)
        return self.bias * scale, self.variance * scale * scale

    def advice(self, tolerance: float = 0.01, confidence: float = 0.95) -> WidthAdvice:
        """How wide is wide enough. An estimate gives half of the tolerance to its bias."""
        tolerance, confidence = fraction("tolerance", tolerance), fraction("confidence", confidence)
        bias, variance = self.relative()
        entries = len(bias) * (len(bias) + 1) / 2
        bias, noise = abs(bias), -special.ndtri((1 - confidence) / 2 / entries) * np.sqrt(variance)
        least = max(variance.max() / _SMALL_PARAMETER, 1)
        # The root in sqrt(n) of bias / n + noise / sqrt(n) = tolerance.
        single = ((noise + np.sqrt(noise**2 + 4 * bias * tolerance)) / (2 * tolerance)).max() ** 2
        width = math.ceil(max(2 * bias.max() / tolerance, least))
        draws = math.ceil(max((noise / (tolerance - bias / width)).max() ** 2 / width, 1))
        return WidthAdvice(tolerance, confidence, math.ceil(max(single, least)), width, draws)


def finite_width(
    net: Network,
    x: ArrayLike,
    *,
    relative_widths: Sequence[float] | None = None,
    points: int | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> FiniteWidth:
    """The 1/n bias and variance of the kernel K_n of one network of width n.

    With `relative_widths`, hidden layer l has that many times n channels. Layers with pixels need
    an integral over all of them, which takes `points` Sobol points, a power of 2.

    >>> from widelimit import Activation, Dense, Repeat
    >>> net = Network(Repeat(3, Dense(weight_var=2), Activation("relu")), Dense())
    >>> finite_width(net, [[1.0]]).variance.round(6).tolist()  # 5 for each layer
    [[15.0]]
    """
    inputs = devices.on_host(as_inputs(x, "x", net))
    require_numbers(net)
    graph = checked_graph(net, inputs.shape[1:])
    pixels = pixel_pairs.pixels(graph.input)
    most = max(map(pixel_pairs.pixels, graph.nodes[1:]), default=1)
    default = _MANY_POINTS if most <= _FEW_PIXELS else _FEW_POINTS
    points = whole_number("points", default if points is None else points, least=2, most=2**24)
    if points.bit_count() > 1:
        raise InputError(f"points must be a power of 2; got {points}")

    count, at_once = len(inputs), _VECTORS_AT_ONCE if max(most, pixels) == 1 else 1
    pairs = max(count * (count - 1) // 2, 1)
    what = f"the 1/n theory on {count:,} inputs of {by(inputs.shape[1:])}"
    _afford(pairs * _fewest_operations(graph, points), what)  # the links take time to build
    links = chain(net, graph)
    _afford(pairs * _operations(links, points), what)
    hidden = [link for link in links if isinstance(link, Hidden)]
    shares = _shares(relative_widths, len(hidden))
    each = 24 * sum(at_once * (h.pixels**2 + 14 * len(h.entries)) for h in hidden)
    each += 400 * max(most, pixels) ** 2 + 80 * VALUES_IN_A_BATCH
    hardware.require_memory(64 * count**2 + each, what, SMALLER)

    first, second = np.triu_indices(count, min(count - 1, 1))
    chunks = [slice(start, start + at_once) for start in range(0, pairs, at_once)]
    sums, visits = np.zeros((3, count, count)), np.zeros((count, count))
    with hardware.using(threads), Progress("1/n theory", len(chunks), show=progress) as bar:
        for link in hidden:  # once, and not in every thread
            derivatives.prepare(link.function)

        def expand(chunk: slice) -> Expansion:
            sides = (
                inputs[index[chunk]].reshape(-1, pixels, inputs[0].size // pixels)
                for index in (first, second)
            )
            with np.errstate(all="ignore"):
                return Expansion(links, _blocks(*sides), shares, points, lambda: bar.advance(0))

        workers = max(min(hardware.cores(), hardware.free_memory() // (2 * each)), 1)
        for chunk, found in zip(chunks, hardware.in_parallel(expand, chunks, workers), strict=True):
            i, j = first[chunk], second[chunk]
            at = np.array([i, i, j]), np.array([i, j, j])
            np.add.at(visits, at, 1)
            for total, part in zip(sums, (found.kernel, found.bias, found.variance), strict=True):
                np.add.at(total, at, part)
            bar.advance(1)
    if not np.isfinite(sums).all():
        raise InputError(OVERFLOW)
    return FiniteWidth(*((sums + sums.swapaxes(1, 2)) / (visits + visits.T)))


def _blocks(first: Array, second: Array) -> Array:
    """The input kernel (Eq. 5), laid out as expansion.py has it."""
    blocks = [
        [array_code.input_kernel(*sides).ravel() for sides in ((a, a), (a, b), (b, b))]
        for a, b in zip(first.astype(float), second.astype(float), strict=True)
    ]
    return np.array(blocks).transpose(2, 1, 0)


def _shares(relative_widths: Sequence[float] | None, layers: int) -> list[float]:
    given = [1.0] * layers if relative_widths is None else relative_widths
    listed = isinstance(given, Sequence | np.ndarray) and len(given) == layers
    if not (listed and all(isinstance(r, numbers.Real) and 1e-300 < r < 1e300 for r in given)):
        raise InputError(
            f"relative_widths must be a positive number for each of the {layers} hidden layers; "
            f"got {shown(relative_widths)}"
        )
    return [1 / ratio for ratio in given]


def _afford(cost: float, what: str) -> None:
    if cost > MAX_OPERATIONS:
        raise InputError(
            f"{what} takes {cost:.0e} operations or more; the limit is {MAX_OPERATIONS:.0e}. "
            + SMALLER
        )


def _fewest_operations(graph: Graph, points: int) -> float:
    """The terms of `_operations` that the shapes alone give."""
    pooled = any(isinstance(node.layer, nn.GlobalAvgPool) for node in graph.body)
    sizes = [pixel_pairs.pixels(n) for n in graph.body if isinstance(n.layer, nn.Activation)]
    each = (size**2 / 5 + pooled * 24 * size**2 for size in sizes)
    return points * sum(each)


def _operations(links: Sequence[Hidden | Affine], points: int) -> float:
    """For one pair of inputs, in units of about a nanosecond."""
    total, to_the_output = 0.0, 0.0
    for link in reversed(links):
        if isinstance(link, Affine):
            to_the_output += 3 * link.linear.nnz
            continue
        size, count = 3 * len(link.entries), points if link.pixels > 1 else nodes.USUAL
        closed = derivatives.usable_form(link.function) is not None
        total += 3 * link.pixels**2 * (40 if closed else 2000)
        total += size * (120 if closed else 50 * nodes.USUAL)
        total += count * (link.pixels**2 / 5 + 50 * link.pixels + 8 * size) + 2 * link.pixels**3
        total += (count if size > COMPRESSED else size) * to_the_output
        to_the_output += 12 * size + 1e4 / (size or 1)
    return total
