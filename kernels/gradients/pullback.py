"""The gradient of sum(cotangent * K), in the inputs and the parameters.

A pair's covariances read each input's own variances. So there are three passes: the variances
forward, then each tile of pairs forward and backward, and last the variances backward. Nothing that
is kept between tiles has an entry for each pair.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.gradients.batches import Batch, Group
from widelimit.kernels.gradients.compiled import CompiledPairs, can_compile
from widelimit.kernels.gradients.pairs import Pairs, SweptKernel, SweptPairs
from widelimit.kernels.gradients.program import Program
from widelimit.kernels.gradients.values import InParameters
from widelimit.kernels.gradients.variances import OwnPass
from widelimit.kernels.model.inputs import (
    InputsLike,
    adjacencies,
    as_inputs,
    as_object_array,
    by_shape,
    is_ragged,
)
from widelimit.kernels.model.network import Network, with_symbols, with_values
from widelimit.kernels.model.parameters import Values
from widelimit.kernels.recursion import own_maps
from widelimit.kernels.recursion.equations import Adjacency, moments_in
from widelimit.kernels.recursion.parameterization import NominalWidth
from widelimit.kernels.recursion.shapes import pixel_shapes, require_same_pixels
from widelimit.kernels.runtime import equal_inputs
from widelimit.kernels.runtime.sides import Inputs, arrays_of, numbered
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress


class Gradients(NamedTuple):
    """Each has the shape of what it is the gradient in. Those not asked for are None.

    For a list of inputs whose sizes differ, or of graphs, it is an object array. A graph's gradient
    is in its features.
    """

    parameters: dict[str, float]
    x1: Array | None
    x2: Array | None


def pullback(
    net: Network,
    values: Mapping[str, float],
    x1: InputsLike,
    x2: InputsLike | None,
    cotangent: ArrayLike,
    *,
    tangent: bool,
    inputs: bool = True,
    standard_width: NominalWidth | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = False,
) -> Gradients:
    """The gradient of sum(cotangent * K(x1, x2)). It is found in float64, and given on the host.

    Args:
        net: The network, which may have symbols.
        values: For each parameter that has none in the network.
        x1: As for `nngp`.
        x2: As for `nngp`. If it is None, the gradient in `x1` is through both of K's arguments.
        cotangent: An array with the shape of K.
        tangent: Whether K is the NTK.
        inputs: Whether the gradients in the inputs are wanted.
        standard_width: For the NTK of the standard parameterisation.
        backend: As for `nngp`. It runs the pairs; each input meets itself on NumPy.
        threads: How many; one for each core by default.
        progress: Whether to show work that lasts over two seconds.
    """
    backend = devices.resolve(backend)
    valued = with_values(net, values)
    sides = _sides(valued, x1, x2)
    program = Program(with_symbols(net), Values(valued.values), sides, tangent, standard_width)
    sides = equal_inputs.with_duplicates_joined(program.recursion, sides)
    groups = [_groups(program, side, inputs=inputs) for side in sides]
    everything = [*itertools.chain(*groups)]
    require_same_pixels(program.recursion, {g.x.shape[1:]: g.shapes for g in everything})
    weights = _checked(cotangent, groups)

    found = InParameters()
    with hardware.using(threads):
        own = OwnPass(program, everything)
        own.forward(progress=progress)
        program.ranges = own.ranges()
        _through_pairs(program, groups, weights, found, backend, progress)
        own.backward(found, progress=progress)

    gradients = [*map(_assembled, sides, groups), None]
    result = Gradients({name: found[name] for name in net.parameters}, *gradients[:2])
    _require_finite([*found.values(), *(group.in_x for group in everything if inputs)])
    return result


def _sides(net: Network, x1: InputsLike, x2: InputsLike | None) -> list[Inputs]:
    """As the kernel numbers them, but two that are equal stay two: each has its own gradient."""
    sides = numbered([devices.on_host(x) for x in arrays_of(net, x1, x2)])
    if x2 is not None and len(sides) == 1:
        return [*sides, Inputs(devices.on_host(as_inputs(x2, "x2", ragged=True)), sides[0].numbers)]
    return sides


def _groups(program: Program, side: Inputs, *, inputs: bool) -> list[Group]:
    grouped = [
        (indices, x, pixel_shapes(program.recursion, x.shape[1:-1]))
        for indices, x in by_shape(side.x)
    ]
    counts = np.empty(len(side.x), int)  # of rows of the kernel
    for indices, _, shapes in grouped:
        counts[indices] = math.prod(shapes[program.recursion.program.output])
    starts = np.cumsum(counts) - counts
    moments = moments_in(program.recursion.equations)
    aggregated = [moment for moment in moments if isinstance(moment, Adjacency)]
    return [
        Group(
            indices,
            x,
            side.numbers[indices],
            shapes,
            rows=starts[indices, None] + np.arange(counts[indices[0]]),
            in_x=np.zeros(x.shape) if inputs else None,
            adjacencies={
                each: own_maps.of_graphs(adjacencies(side.x, indices) or (), each.pixel_map)
                for each in aggregated
            },
        )
        for indices, x, shapes in grouped
    ]


def _checked(cotangent: ArrayLike, groups: list[list[Group]]) -> Array:
    weights = np.asarray(devices.on_host(cotangent))
    shape = tuple(sum(group.rows.size for group in side) for side in (groups[0], groups[-1]))
    if weights.shape != shape:
        raise InputError(f"the kernel has shape {shape}, and the gradient in it {weights.shape}")
    return weights


_Meeting = tuple[Group, Group]


class _Tile(NamedTuple):
    pairs: Pairs
    left: tuple[Group, slice]
    right: tuple[Group, slice]


def _through_pairs(
    program: Program,
    groups: list[list[Group]],
    weights: Array,
    found: InParameters,
    backend: str,
    progress: bool,
) -> None:
    symmetric = len(groups) == 1

    def one_tile(tile: _Tile) -> tuple[Batch, Batch]:
        left, right = (Batch(*side, program.values) for side in (tile.left, tile.right))
        cotangent = _block(weights, left, right)
        if symmetric:  # the tile stands for its mirror image too
            mirrored = _block(weights, right, left).transpose(1, 0, 3, 2)
            cotangent += mirrored
        if symmetric and tile.left == tile.right:
            cotangent *= (np.tri(len(left)).T - np.eye(len(left)) / 2)[:, :, None, None]
        if not np.isfinite(cotangent).all():
            raise InputError("the gradient in the kernel, which came from your loss, is not finite")
        if cotangent.any():
            with np.errstate(all="ignore"):
                tile.pairs.pull_back(left, right, cotangent)
        return left, right

    def run(meetings: list[_Meeting], backend: str, bar: Progress) -> list[_Meeting]:
        """Gives those that a GPU has no room for."""
        threads = devices.threads(devices.for_backend(backend))
        too_large: list[_Meeting] = []
        # Results arrive in the order of the tiles, so the sums do not depend on the timing.
        tiles = _all_tiles(program, meetings, backend, threads, too_large)
        for left, right in hardware.in_parallel(one_tile, tiles, threads):
            left.hand_in(found)
            right.hand_in(found)
            is_mirrored = symmetric and (left.group, left.part) != (right.group, right.part)
            bar.advance(len(left) * len(right) * (2 if is_mirrored else 1))
        return too_large

    if symmetric:
        meetings: list[Any] = [*itertools.combinations_with_replacement(groups[0], 2)]
    else:
        meetings = [*itertools.product(*groups)]
    rows, columns = (sum(len(group.x) for group in side) for side in (groups[0], groups[-1]))
    with Progress("gradient", rows * columns, show=progress) as bar:
        if too_large := run(meetings, backend, bar):
            run(too_large, "numba", bar)  # it takes a CNN a plane at a time


def _all_tiles(
    program: Program,
    meetings: list[_Meeting],
    backend: str,
    threads: int,
    too_large: list[_Meeting],
) -> Iterator[_Tile]:
    """A meeting that a GPU has no room for goes to `too_large`."""
    if backend == "numba" and program.graph and can_compile(program.graph):
        pairs_of: Callable[..., Pairs] = functools.partial(CompiledPairs, program, program.graph)
    else:
        kernel = SweptKernel(program, meetings[0][0], backend)
        pairs_of = functools.partial(SweptPairs, kernel)
    sharing = -(-threads // len(meetings))  # the threads that one meeting must keep busy
    for first, second in meetings:
        try:
            pairs = pairs_of(first, second)
        except InputError:
            if backend != "cupy":
                raise
            too_large.append((first, second))
            continue
        yield from _tiles(pairs, first, second, _even_tile(pairs.tile, first, second, sharing))


def _even_tile(most: int, first: Group, second: Group, threads: int) -> int:
    """A side of the tiles, such that no thread is left idle at the end."""
    longest = max(len(first.x), len(second.x))
    cuts = -(-longest // most)
    if threads > 1 and longest > 1 and 4 * longest > most:
        cuts = max(cuts, math.isqrt(4 * threads))
        cuts += cuts % 2  # so that the tiles come in fours
    return -(-longest // cuts)


def _tiles(pairs: Pairs, first: Group, second: Group, size: int) -> Iterator[_Tile]:
    parts = (slices(0, len(group.x), size) for group in (first, second))
    for rows, columns in itertools.product(*parts):
        if first is not second or columns.start >= rows.start:
            yield _Tile(pairs, (first, rows), (second, columns))


def _block(weights: Array, left: Batch, right: Batch) -> Array:
    """A copy, as (left inputs, right inputs, left's output pixels, right's)."""
    return np.asarray(weights[left.rows[:, None, :, None], right.rows[None, :, None, :]], float)


def _assembled(side: Inputs, groups: list[Group]) -> Array | None:
    if groups[0].in_x is None or not is_ragged(side.x):
        return groups[0].in_x
    found: list[Any] = [None] * len(side.x)
    for group in groups:
        assert group.in_x is not None
        for index, gradient in zip(group.indices, group.in_x, strict=True):
            found[index] = gradient
    return as_object_array(found)


def _require_finite(gradients: list[Any]) -> None:
    if not all(np.isfinite(gradient).all() for gradient in gradients):
        raise InputError(
            "the gradient is beyond the range of float64. Bring the inputs and the variances "
            "nearer to 1"
        )
