"""`finite_width`: how far one finite network's kernel is from the limit."""

import math
import numbers
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.corrections import cost, derivatives
from widelimit.kernels.corrections.expansion import Expansion
from widelimit.kernels.corrections.limit import OVERFLOW
from widelimit.kernels.corrections.result import FiniteWidth as FiniteWidth
from widelimit.kernels.corrections.scope import covered_recursion
from widelimit.kernels.corrections.stages import (
    Activated,
    Hidden,
    Stage,
    Stream,
    stages_of,
    steps_on,
    streams_of,
)
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.recursion.flat_inputs import shape_as_read
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, shown, whole_number
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.progress import Progress

_FEW_PIXELS, _MANY_POINTS, _FEW_POINTS = 64, 2**15, 2**12
_VECTORS_AT_ONCE = 16  # pairs of inputs that have no pixels


def finite_width(
    net: Network,
    x: ArrayLike,
    *,
    relative_widths: Sequence[float] | None = None,
    points: int | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> FiniteWidth:
    """E K_n = K + bias / n and Var K_n = variance / n, to leading order in the width n.

    K_n is the kernel of one finite network: the covariance of its output, given its last hidden
    layer. A job of more than 2e12 operations, or one that cannot fit in memory, is refused.

    Args:
        net: Dense and convolutional layers that are not tied, positions, activations, scaling,
            sums and residual blocks, layer norm, linear pooling, resizing and a readout that
            removes the pixels. Any other is refused by name.
        x: N inputs, of shape (N, *pixels, channels).
        relative_widths: n_l / n for each hidden layer l, or 1 by default. Every layer with weights
            is hidden, but for a dense layer at the very end. Those that a sum joins share one.
        points: How many Sobol points integrate over a channel that has pixels, a sum or a layer
            norm. A power of 2: by default 32,768 for up to 64 pixels, and 4,096 for more.
        threads: By default, one for each core.
        progress: Whether work that lasts over two seconds is shown on standard error.

    Returns:
        K, the bias and the variance, each of shape (N, N).

    Examples:
        >>> from widelimit import Activation, Dense, Repeat
        >>> net = Network(Repeat(3, Dense(weight_var=2), Activation("relu")), Dense())
        >>> finite_width(net, [[1.0]]).variance.round(6).tolist()  # 5 for each layer
        [[15.0]]
    """
    require_numbers(net)
    recursion = covered_recursion(net)
    inputs = devices.on_host(as_inputs(x, "x", net))
    count, shape = len(inputs), inputs.shape[1:]
    read = shape_as_read(recursion, shape)
    shapes = pixel_shapes(recursion, read[:-1])
    steps_of_values = steps_on(recursion, shapes)
    steps = [step for each in steps_of_values.values() for step in each]
    what = f"the 1/n theory on inputs of {by(shape)}"
    hardware.require_memory(cost.bytes_of_maps(steps), what, cost.SMALLER)

    widest = max((step.pixels for step in steps), default=1)
    points = _points(points, widest)
    pairs = max(math.comb(count, 2), 1)
    what = f"the 1/n theory on {count:,} inputs of {by(shape)}"
    # The stages take time to build, so a bound from the shapes alone comes first.
    cost.require_operations(pairs * cost.fewest_operations(steps, points), what)
    stages = stages_of(recursion, shapes, steps_of_values)
    streams = streams_of(stages)
    cost.require_operations(pairs * cost.operations(stages, streams, points), what)
    cost.require_dimensions(streams, what)

    shares = _shares(relative_widths, stages, streams)
    at_once = _VECTORS_AT_ONCE if all(stage.pixels == 1 for stage in stages) else 1
    per_worker = cost.bytes_of_worker(stages, streams, at_once)
    hardware.require_memory(64 * count**2 + per_worker, what, cost.SMALLER)

    chunks = math.ceil(pairs / at_once)
    with hardware.using(threads), Progress("1/n theory", chunks, show=progress) as bar:
        for stage in stages:  # once, and not in every thread
            if isinstance(stage, Activated):
                derivatives.prepare(stage.function)

        def expand(first: Array, second: Array) -> Expansion:
            with np.errstate(all="ignore"):
                kernel = _blocks(inputs[first], inputs[second], channels=read[-1])
                return Expansion(stages, shares, kernel, points, lambda: bar.advance(0))

        workers = max(min(hardware.cores(), hardware.free_memory() // (2 * per_worker)), 1)
        return FiniteWidth(*_over_pairs(expand, count, at_once, workers, bar))


def _over_pairs(
    expand: Callable[[Array, Array], Expansion],
    count: int,
    at_once: int,
    workers: int,
    bar: Progress,
) -> Array:
    """The kernel, bias and variance, as (3, count, count). A diagonal entry is in many pairs."""
    first, second = np.triu_indices(count, min(count - 1, 1))  # a lone input pairs with itself
    chunks = [slice(start, start + at_once) for start in range(0, len(first), at_once)]
    sums = np.zeros((3, count, count))
    visits = np.zeros((count, count))
    expansions = hardware.in_parallel(lambda at: expand(first[at], second[at]), chunks, workers)
    for chunk, found in zip(chunks, expansions, strict=True):
        i, j = first[chunk], second[chunk]
        blocks = np.array([i, i, j]), np.array([i, j, j])
        np.add.at(visits, blocks, 1)
        for total, part in zip(sums, (found.kernel, found.bias, found.variance), strict=True):
            np.add.at(total, blocks, part)
        bar.advance(1)
    if not np.isfinite(sums).all():
        raise InputError(OVERFLOW)
    return np.asarray((sums + sums.swapaxes(1, 2)) / (visits + visits.T))


def _blocks(first: Array, second: Array, channels: int) -> Array:
    """The input kernel (Eq. 5), laid out as expansion.py has it."""
    first, second = (
        side.reshape(len(side), -1, channels).astype(float) for side in (first, second)
    )
    blocks = [
        [array_code.input_kernel(*sides).ravel() for sides in ((a, a), (a, b), (b, b))]
        for a, b in zip(first, second, strict=True)
    ]
    return np.array(blocks).transpose(2, 1, 0)


def _points(points: int | None, pixels: int) -> int:
    if points is None:
        return _MANY_POINTS if pixels <= _FEW_PIXELS else _FEW_POINTS
    points = whole_number("points", points, least=2, most=2**24)
    if points.bit_count() > 1:
        raise InputError(f"points must be a power of 2; got {points}")
    return points


def _shares(
    relative_widths: Sequence[float] | None, stages: Sequence[Stage], streams: Sequence[Stream]
) -> dict[Stream, float]:
    """n over the width of each stream."""
    hidden: list[Stage] = [stage for stage in stages if type(stage) is Hidden]  # no positions
    layers = len(hidden)
    given = [1.0] * layers if relative_widths is None else relative_widths
    listed = isinstance(given, Sequence | np.ndarray) and len(given) == layers
    if not (listed and all(isinstance(r, numbers.Real) and 1e-300 < r < 1e300 for r in given)):
        raise InputError(
            f"relative_widths must be a positive number for each of the {layers} hidden layers; "
            f"got {shown(relative_widths)}"
        )
    ratios = dict(zip(hidden, given, strict=True))
    shares = {}
    for stream in streams:
        first, *others = (stage for stage in stream.hidden if stage in ratios)
        shares[stream] = 1 / ratios[first]
        for other in others:
            if ratios[other] != ratios[first]:
                raise InputError(
                    f"a sum joins the channels of {first.label} and {other.label}, so their "
                    f"relative_widths must be equal; got {ratios[first]} and {ratios[other]}"
                )
    return shares
