"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels import chaos, devices, machine
from widelimit.kernels import layers as nn
from widelimit.kernels.errors import InputError
from widelimit.kernels.graph import Graph
from widelimit.kernels.inputs import Array, as_inputs
from widelimit.kernels.job import Inputs, Job, slices
from widelimit.kernels.network import Network, require_numbers
from widelimit.kernels.plan import row_length
from widelimit.kernels.progress import Progress, Report
from widelimit.kernels.survey import fitted_plan

BYTES_IN_A_BLOCK = 2**27  # of terms; two blocks are held at a time
LARGEST_BLOCK = 2048
# A block's terms are made again for each block that it meets, so long rows get more room.
_SHORT_BLOCK, _MORE_ROOM = 256, 4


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
) -> Array:
    """The kernel of one side with itself, or of two, as an array of the module `home`."""
    xp = devices.for_backend(backend)
    first, second, symmetric = sides[0], sides[-1], len(sides) == 1
    height, width, shape = len(first.x), len(second.x), first.x.shape[1:]
    size = height * width * real.itemsize

    def require_room(where: Any, working: int) -> None:
        devices.require_memory(
            where,
            size * (where is home) + working,
            f"the {height:,} x {width:,} kernel of inputs of shape {shape}",
            "Use float32, smaller inputs, or slices of x1 against x2 one at a time",
        )

    require_room(home, 0)
    plan = fitted_plan(Graph(net, shape), sides, real, backend, tangent=tangent, progress=progress)
    # Under dropout, equal inputs get masks of their own.
    if plan.pinned and not any(isinstance(node.layer, nn.Dropout) for node in plan.graph.nodes):
        sides = chaos.with_duplicates_joined(sides)
        first, second = sides[0], sides[-1]
    # Most tiles of a large kernel have nothing to pin, and pins nearly double their time.
    if plan.pinned and not np.isin(first.numbers, second.numbers).any():
        plan = plan.for_distinct_inputs()
    kernel: Array = home.empty((height, width), real)
    job, shares = Job(plan, backend), devices.shares(xp)
    row_bytes = real.itemsize * (
        max(row_length(plan.body), first.x[0].size) + row_length(plan.head)
    )
    fits = BYTES_IN_A_BLOCK * shares // row_bytes
    block = min(
        max(fits, min(_MORE_ROOM * fits, _SHORT_BLOCK), 1), LARGEST_BLOCK * math.isqrt(shares)
    )
    size *= home is np  # CuPy has taken it by now; the host does so only as it is written
    require_room(xp, row_bytes * (min(block, height) + min(block, width) + 4 * job.threads))

    pairs = height * (height + 1) // 2 if symmetric else height * width
    with Progress(
        "kernel", pairs * job.runner.route.part_count, show=progress, report=report
    ) as bar:
        for rows in slices(0, height, block):
            left = job.prepare(first.part(rows), bar)
            for columns in slices(rows.start if symmetric else 0, width, block):
                same, tile = symmetric and rows == columns, kernel[rows, columns]
                job.fill(tile, left, left if same else job.prepare(second.part(columns), bar), bar)
                if symmetric:
                    _mirror(tile, kernel[columns, rows], job.matrix_tile, same=same)
            del left  # before the next is made
    return kernel


def diagonal(net: Network, side: Inputs, backend: str, real: np.dtype, *, progress: bool) -> Array:
    """The NNGP kernel of each input with itself, on the host."""
    graph = Graph(net, side.x.shape[1:])
    plan = fitted_plan(graph, [side], real, backend, tangent=False, progress=progress)
    job, found = Job(plan, backend, diagonal=True), []
    parts = [side.part(rows) for rows in slices(0, len(side.x), job.part_size)]
    with Progress("variances", len(parts), show=progress) as bar:
        for variances, _ in machine.in_parallel(job.variances, parts, job.sharers):
            found.append(devices.on_host(variances.output))
            bar.advance(1)
    return np.concatenate(found)


def sides_of(net: Network, x1: ArrayLike, x2: ArrayLike | None) -> list[Inputs]:
    """One set of inputs if the kernel is symmetric, and otherwise two."""
    first = as_inputs(x1, "x1", net)
    require_numbers(net)
    second = first if x2 is None else as_inputs(x2, "x2", net)
    if first.shape[1:] != second.shape[1:]:
        raise InputError(
            f"x1 has shape {first.shape} and x2 has shape {second.shape}; they must agree after "
            "the first axis"
        )
    sides = [Inputs(first, np.arange(len(first))), Inputs(second, -1 - np.arange(len(second)))]
    return sides[:1] if first is second or _equal(first, second) else sides


def _equal(first: Array, second: Array) -> bool:
    xp = devices.of(first, second)
    parts = slices(0, len(first), max(2**16 * devices.shares(xp) // first[0].size, 1))
    return len(first) == len(second) and all(
        (xp.asarray(first[rows]) == xp.asarray(second[rows])).all() for rows in parts
    )


def _mirror(upper: Array, lower: Array, tile: int, *, same: bool) -> None:
    xp = devices.of(upper)
    for rows in slices(0, len(upper), tile):
        start = rows.stop if same else 0
        lower[start:, rows] = upper[rows, start:].T
        if same:
            corner = upper[rows, rows]
            corner[:] = xp.where(xp.tri(len(corner), dtype=bool), corner.T, corner)
