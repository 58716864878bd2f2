"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.model.inputs import by_shape, is_ragged
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion.equations import are_aligned
from widelimit.kernels.recursion.parameterization import NominalWidth
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.runtime import equal_inputs, invariants, kept, memory, workload
from widelimit.kernels.runtime.dense_gram import SLOWER_THAN_PLANES, DenseJob
from widelimit.kernels.runtime.evaluation import Job
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.support.progress import Progress, Report

BYTES_IN_A_BLOCK = 2**27  # of terms; two blocks are held at a time
LARGEST_BLOCK = 2048
# A block's terms are made again for each block that it meets, so long rows get more room.
_SHORT_BLOCK, _MORE_ROOM = 256, 4
# What NumPy does, in values that a layer writes. Each takes it about 10 ns.
_VALUES_IN_A_SMALL_JOB, _VALUES_FOR_A_CALL = 2**22, 2**12
_COST_OF_A_SERIES = 8


def _wider_near_denormals(compute: Callable[..., Array]) -> Callable[..., Array]:
    """A GPU flushes float32 denormals to 0, so a job that comes near them starts again, wider."""

    @functools.wraps(compute)
    def retried(*arguments: Any, **options: Any) -> Array:
        try:
            return compute(*arguments, **options)
        except devices.NearDenormals:
            return compute(*arguments, **options, wide=True)

    return retried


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
    standard_width: NominalWidth | None = None,
) -> Array:
    """The kernel of one side with itself, or of two, as an array of the module `home`."""
    kind: dict[str, Any] = {"tangent": tangent, "standard_width": standard_width}
    graph = graph_on_planes(net, sides)
    if graph is None:
        job = DenseJob(net, sides, backend, real, **kind)
        return job.matrix(home, progress=progress, report=report)
    stacked = [*map(_stacked, sides)]
    return _on_planes(graph, stacked, home, backend, real, report, progress=progress, **kind)


def graph_on_planes(net: Network, sides: list[Inputs]) -> Graph | None:
    """The graph of inputs of one shape, or None if the job needs the dense executor."""
    shapes = {shape for side in sides for shape in _shapes(side.x)}
    return kept.graph(net, shapes.pop()) if len(shapes) == 1 else None


def _shapes(x: Array) -> list[tuple[int, ...]]:
    return [one.shape for one in x] if is_ragged(x) else [x.shape[1:]]


def _stacked(side: Inputs) -> Inputs:
    """A tile of a ragged list may have just one shape."""
    ((_, x),) = by_shape(side.x) if is_ragged(side.x) else [(None, side.x)]
    return Inputs(x, side.numbers)


@_wider_near_denormals
def _on_planes(
    graph: Graph,
    sides: list[Inputs],
    home: Any,
    backend: str,
    real: np.dtype,
    report: Report | None,
    *,
    tangent: bool,
    **options: Any,
) -> Array:
    xp = devices.for_backend(backend)
    first = sides[0]
    second = sides[-1]
    symmetric = len(sides) == 1
    height, width = len(first.x), len(second.x)
    pairs = height * (height + 1) // 2 if symmetric else height * width
    arrays = [side.x for side in sides]
    size = math.prod(graph.output_pixels)  # rows for each input
    memory.require_result(arrays, real, home, size)
    workload.require_end(graph, pairs)
    plan = fitted_plan(graph, sides, real, backend, tangent=tangent, **options)
    if plan.pinned:
        sides = equal_inputs.with_duplicates_joined(graph.recursion, sides)
        first, second = sides[0], sides[-1]
    # Most tiles of a large kernel have nothing to pin, and pins nearly double their time.
    if plan.pinned and not np.isin(first.numbers, second.numbers).any():
        plan = plan.for_distinct_inputs()
    job = Job(plan, backend)
    block = memory.fit_kernel(job, arrays, block_size(plan, xp), home)
    kernel: Array = home.empty((height * size, width * size), real)
    # The layers' errors add.
    tolerance = activation_maps.promise(real, tangent=tangent) * len(graph.nodes)

    def part(rows: slice, columns: slice) -> Array:
        return kernel[
            rows.start * size : rows.stop * size, columns.start * size : columns.stop * size
        ]

    tasks = pairs * job.runner.route.part_count
    with Progress("kernel", tasks, show=options["progress"], report=report) as bar:
        for rows in slices(0, height, block):
            left = job.prepare(first.part(rows), bar)
            for columns in slices(rows.start if symmetric else 0, width, block):
                same = symmetric and rows == columns
                right = left if same else job.prepare(second.part(columns), bar)
                tile = part(rows, columns)
                job.fill(tile, left, right, bar)
                if symmetric:
                    _mirror(tile, part(columns, rows), job.matrix_tile, same=same)
                if job.knows_variances:
                    invariants.check_entries(
                        tile, left.variances.ravel(), right.variances.ravel(), tolerance
                    )
                if job.knows_variances and same:
                    invariants.check_diagonal(tile.diagonal(), left.variances.ravel(), tolerance)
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
    # Without a body, a block needs no matrix of its own.
    largest = LARGEST_BLOCK if plan.body else _MORE_ROOM * LARGEST_BLOCK
    return min(wanted, largest * math.isqrt(shares))


def diagonal(net: Network, side: Inputs, backend: str, real: np.dtype, *, progress: bool) -> Array:
    """The diagonal of the side's NNGP kernel with itself, on the host."""
    graph = graph_on_planes(net, [side])
    if graph is None:
        return DenseJob(net, [side], backend, real, tangent=False).diagonal(progress=progress)
    return _diagonal_on_planes(graph, _stacked(side), backend, real, progress=progress)


@_wider_near_denormals
def _diagonal_on_planes(
    graph: Graph, side: Inputs, backend: str, real: np.dtype, *, progress: bool, wide: bool = False
) -> Array:
    workload.require_end(graph, len(side.x))
    plan = fitted_plan(
        graph, [side], real, backend, tangent=False, progress=progress, diagonal=True, wide=wide
    )
    job = Job(plan, backend, diagonal=True)
    found = []
    memory.fit_diagonal(job, len(side.x))
    parts = [side.part(rows) for rows in slices(0, len(side.x), job.part_size)]
    with Progress("variances", len(parts), show=progress) as bar:
        for variances, _ in hardware.in_parallel(job.variances, parts, job.sharers):
            found.append(devices.on_host(variances.output).ravel())
            bar.advance(1)
    return np.concatenate(found)


def work(net: Network, shape: tuple[int, ...]) -> float:
    """Roughly the cost of one pair of inputs of this shape, in values that a layer writes."""
    graph = kept.graph(net, shape)
    if graph is None:
        recursion = kept.recursion(net)
        shapes = pixel_shapes(recursion, shape[:-1])
        power = 1 if are_aligned(recursion.equations) else 2
        sizes = (math.prod(shapes[each.values[0]]) ** power for each in recursion.equations)
        return float(SLOWER_THAN_PLANES * sum(sizes))
    workload.require_end(graph, 1)
    power = 2 if graph.crosses_pixels else 1
    return float(
        sum(math.prod(node.shape) ** power for node in graph.nodes) + math.prod(shape) / 32
    )


def is_small(net: Network, sides: list[Inputs]) -> bool:
    """Whether NumPy takes a few hundredths of a second, and so is not worth compiling for."""
    pairs = len(sides[0].x) * len(sides[-1].x)
    if pairs > _VALUES_IN_A_SMALL_JOB:
        return False
    shapes = [set(_shapes(side.x)) for side in (sides[0], sides[-1])]
    largest = max(set.union(*shapes), key=math.prod)
    graph = graph_on_planes(net, sides)
    if graph is None:
        equations = kept.recursion(net).equations
        calls = len(shapes[0]) * len(shapes[1]) * len(equations)
        # The dense executor takes all pairs of pixels, and a recurrence a step at a time.
        values = len(equations) * math.prod(largest[:-1]) ** 2
        if any(equation.feedback for equation in equations):
            calls *= largest[0]
    else:
        equations = [*graph.nodes]
        planes = math.prod(graph.body[-1].shape) if graph.crosses_pixels else 1
        calls = planes * len(equations)
        values = int(work(net, largest))
    functions = (each.functions[0] for each in equations if each.functions)
    cost = _COST_OF_A_SERIES if any(map(activation_maps.depends_on_range, functions)) else 1
    return cost * (pairs * values + calls * _VALUES_FOR_A_CALL) <= _VALUES_IN_A_SMALL_JOB


def working_bytes(net: Network, side: Inputs, backend: str, real: np.dtype, tangent: bool) -> int:
    """The host's memory, beside the result, for a block of these inputs against as many."""
    if backend == "cupy":
        return 0
    graph = graph_on_planes(net, [side])
    if graph is None:
        job = DenseJob(net, [side], backend, real, tangent=tangent)
        return devices.threads(np) * job.bytes_in_a_thread
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the job will warn
        plan = fitted_plan(graph, [_stacked(side)], real, backend, tangent=tangent, progress=False)
    return memory.working_bytes(Job(plan, backend), [len(side.x)] * 2, block_size(plan, np))


def warn_of_errors(net: Network, sides: list[Inputs], real: np.dtype, tangent: bool) -> None:
    """Give the warnings of accuracy that the job would, without doing it."""
    graph = graph_on_planes(net, sides)
    with hardware.using(None):
        if graph is None:
            DenseJob(net, sides, "numba", real, tangent=tangent).warn_of_errors()
        else:
            fitted_plan(
                graph, [*map(_stacked, sides)], real, "numba", tangent=tangent, progress=False
            )


def _mirror(upper: Array, lower: Array, tile: int, *, same: bool) -> None:
    xp = devices.of(upper)
    for rows in slices(0, len(upper), tile):
        start = rows.stop if same else 0
        lower[start:, rows] = upper[rows, start:].T
        if same:
            corner = upper[rows, rows]
            corner[:] = xp.where(xp.tri(len(corner), dtype=bool), corner.T, corner)
