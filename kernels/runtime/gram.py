"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.runtime import equal_inputs, invariants, memory, workload
from widelimit.kernels.runtime.evaluation import Inputs, Job
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, pieces, slices
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress, Report

BYTES_IN_A_BLOCK = 2**27  # of terms; two blocks are held at a time
LARGEST_BLOCK = 2048
# A block's terms are made again for each block that it meets, so long rows get more room.
_SHORT_BLOCK, _MORE_ROOM = 256, 4


def _wider_near_denormals(compute: Callable[..., Array]) -> Callable[..., Array]:
    """A GPU flushes float32 denormals to 0, so a job that comes near them starts again, wider."""

    @functools.wraps(compute)
    def retried(*arguments: Any, **options: Any) -> Array:
        try:
            return compute(*arguments, **options)
        except devices.NearDenormals:
            return compute(*arguments, **options, wide=True)

    return retried


@_wider_near_denormals
def between(
    net: Network,
    sides: list[Inputs],
    home: Any,
    backend: str,
    real: np.dtype,
    report: Report | None,
    *,
    tangent: bool,
    progress: bool,
    wide: bool = False,
) -> Array:
    """The kernel of one side with itself, or of two, as an array of the module `home`."""
    xp = devices.for_backend(backend)
    first, second, symmetric = sides[0], sides[-1], len(sides) == 1
    height, width = len(first.x), len(second.x)
    pairs = height * (height + 1) // 2 if symmetric else height * width
    arrays = [side.x for side in sides]
    memory.require_result(arrays, real, home)
    graph = Graph(net, first.x.shape[1:], crop=True)
    workload.require_end(graph, pairs)
    plan = fitted_plan(graph, sides, real, backend, tangent=tangent, progress=progress, wide=wide)
    if plan.pinned:
        sides = equal_inputs.with_duplicates_joined(graph, sides)
        first, second = sides[0], sides[-1]
    # Most tiles of a large kernel have nothing to pin, and pins nearly double their time.
    if plan.pinned and not np.isin(first.numbers, second.numbers).any():
        plan = plan.for_distinct_inputs()
    job = Job(plan, backend)
    block = memory.fit_kernel(job, arrays, block_size(plan, xp), home)
    kernel: Array = home.empty((height, width), real)
    tolerance = activation_maps.promise(real, tangent=tangent) * len(
        graph.nodes
    )  # the layers' errors add

    with Progress(
        "kernel", pairs * job.runner.route.part_count, show=progress, report=report
    ) as bar:
        for rows in slices(0, height, block):
            left = job.prepare(first.part(rows), bar)
            for columns in slices(rows.start if symmetric else 0, width, block):
                same, tile = symmetric and rows == columns, kernel[rows, columns]
                right = left if same else job.prepare(second.part(columns), bar)
                job.fill(tile, left, right, bar)
                if symmetric:
                    _mirror(tile, kernel[columns, rows], job.matrix_tile, same=same)
                if job.knows_variances:
                    invariants.check_entries(tile, left.variances, right.variances, tolerance)
                if job.knows_variances and same:
                    invariants.check_diagonal(tile.diagonal(), left.variances, tolerance)
                del right
            del left  # before the next is made
    if symmetric and not job.knows_variances:
        invariants.check_diagonal(kernel.diagonal(), None, tolerance)
        invariants.check_entries(kernel, kernel.diagonal(), kernel.diagonal(), tolerance)
    return kernel


def block_size(plan: Plan, xp: Any) -> int:
    """How many inputs' terms to hold on each side, where memory allows."""
    shares = devices.shares(xp)
    fits = BYTES_IN_A_BLOCK * shares // memory.row_bytes(plan)
    wanted = max(fits, min(_MORE_ROOM * fits, _SHORT_BLOCK), 1)
    return min(wanted, LARGEST_BLOCK * math.isqrt(shares))


@_wider_near_denormals
def diagonal(
    net: Network, side: Inputs, backend: str, real: np.dtype, *, progress: bool, wide: bool = False
) -> Array:
    """The NNGP kernel of each input with itself, on the host."""
    graph = Graph(net, side.x.shape[1:], crop=True)
    workload.require_end(graph, len(side.x))
    plan = fitted_plan(
        graph, [side], real, backend, tangent=False, progress=progress, diagonal=True, wide=wide
    )
    job, found = Job(plan, backend, diagonal=True), []
    memory.fit_diagonal(job, len(side.x))
    parts = [side.part(rows) for rows in slices(0, len(side.x), job.part_size)]
    with Progress("variances", len(parts), show=progress) as bar:
        for variances, _ in hardware.in_parallel(job.variances, parts, job.sharers):
            found.append(devices.on_host(variances.output))
            bar.advance(1)
    return np.concatenate(found)


def sides_of(net: Network, x1: ArrayLike, x2: ArrayLike | None) -> list[Inputs]:
    return numbered(arrays_of(net, x1, x2))


def arrays_of(net: Network, x1: ArrayLike, x2: ArrayLike | None) -> list[Array]:
    """One set of inputs if the kernel is symmetric, and otherwise two."""
    first = as_inputs(x1, "x1", net)
    require_numbers(net)
    second = first if x2 is None else as_inputs(x2, "x2", net)
    if first.shape[1:] != second.shape[1:]:
        raise InputError(
            f"x1 has shape {first.shape} and x2 has shape {second.shape}; they must agree after "
            "the first axis"
        )
    return [first] if first is second or _equal(first, second) else [first, second]


def numbered(arrays: list[Array]) -> list[Inputs]:
    """The first set counts up from 0, and the second down from -1."""
    memory.require_numbering(sum(map(len, arrays)))
    first, *others = arrays
    sides = [Inputs(first, np.arange(len(first)))]
    return sides + [Inputs(x, np.arange(-1, -1 - len(x), -1)) for x in others]


def _equal(first: Array, second: Array) -> bool:
    xp = devices.of(first, second)
    return len(first) == len(second) and all(
        (xp.asarray(first[piece]) == xp.asarray(second[piece])).all()
        for piece in pieces(first.shape, 2**16 * devices.shares(xp))
    )


def _mirror(upper: Array, lower: Array, tile: int, *, same: bool) -> None:
    xp = devices.of(upper)
    for rows in slices(0, len(upper), tile):
        start = rows.stop if same else 0
        lower[start:, rows] = upper[rows, start:].T
        if same:
            corner = upper[rows, rows]
            corner[:] = xp.where(xp.tri(len(corner), dtype=bool), corner.T, corner)
