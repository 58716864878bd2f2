"""What an exact kernel allocates, in bytes, and how to fit that into the free memory.

A job holds its result, two blocks of terms and the planes' index tables. Beside those, its threads
first carry inputs through their variances, and then run tiles of pairs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends.numpy import BYTES_IN_A_VIEW, TEMPORARIES
from widelimit.kernels.compiler.plan import Plan, row_length, term_length
from widelimit.kernels.compiler.stages import PACKED_PARTS
from widelimit.kernels.runtime.evaluation import Job
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import by

_BYTES_IN_A_TABLE_SLOT = 24 + 3 * 12  # three 64-bit indices, and their 32-bit copies when packed
_BYTES_TO_MAKE_A_SLOT = 40  # for each filter position
_BYTES_IN_A_LEVEL = 1024  # of Python's objects
_BYTES_IN_AN_OWN_SLOT = 40  # the pixels' numbers, which variances.py keeps for each level
_BYTES_IN_A_PAIR = 64  # its place in a tile, and the sorting of those
_SPARE = 8  # one part in this many is added for small arrays and Python's objects
_FEWEST_IN_A_BLOCK = 16  # with less, most of the time would go to making terms again
_IN_SLICES = "Use float32, smaller inputs, or slices of x1 against x2 one at a time"


def require_result(sides: Sequence[Array], dtype: np.dtype, home: Any, rows: int = 1) -> None:
    """For a kernel with so many `rows` for each input."""
    _require(home, _result_bytes(sides, dtype, rows), *_described(sides, rows))


def require_matrix(height: int, width: int, dtype: np.dtype, home: Any) -> None:
    _require(
        home, height * width * dtype.itemsize, f"the {height:,} x {width:,} kernel", _IN_SLICES
    )


def require_room(plan: Plan, xp: Any) -> None:
    """For the survey of the variances, which comes before there is a job to estimate."""
    surveyed = any(map(plan.awaits_range, plan.graph.nodes))
    threads = devices.threads(xp) if surveyed else 1
    _require(
        xp,
        _own_plane_bytes(plan) + threads * _pass_bytes(plan, 1),
        f"one pair of inputs of {by(plan.graph.input_shape)}",
        "Use smaller inputs, fewer threads or avg_pool layers, or widelimit.monte_carlo",
    )


def fit_kernel(job: Job, sides: Sequence[Array], block: int, home: Any) -> int:
    """The largest block, up to `block`, with which the job fits. It may lose threads too."""
    rows = job.rows_in_an_input
    result = _result_bytes(sides, job.plan.result_dtype, rows) if home is job.xp else 0
    counts = [*map(len, sides)]
    return _fit(
        job, lambda size: result + working_bytes(job, counts, size), block, _described(sides, rows)
    )


def fit_diagonal(job: Job, count: int) -> None:
    """Leave the job no more threads than can find the variances of `count` inputs."""

    def needed(_: int) -> int:
        # Finished passes wait their turn whole.
        waiting = min(2 * job.sharers + 1, -(-count // job.part_size))
        held = waiting * _pass_bytes(job.plan, min(job.part_size, count)) // 2
        return 16 * count + _table_bytes(job) + _preparing_bytes(job, count) + held

    _fit(job, needed, 1, (f"finding the variances of {count:,} inputs", "Use smaller inputs"))


def working_bytes(job: Job, counts: Sequence[int], block: int) -> int:
    """All but the result, for the kernel of one set of inputs with itself, or of two."""
    height, width = min(counts[0], block), min(counts[-1], block)
    rows = height if len(counts) == 1 and counts[0] <= block else height + width
    busiest = max(_preparing_bytes(job, max(height, width)), _filling_bytes(job, height, width))
    size = 16 * sum(counts) + rows * row_bytes(job.plan) + _table_bytes(job) + busiest
    return size + size // _SPARE


def row_bytes(plan: Plan) -> int:
    """Of one input's terms. A vector's are its values."""
    body = row_length(plan.body) or math.prod(plan.graph.input_shape)
    return plan.dtype.itemsize * (body + row_length(plan.head))


def _fit(job: Job, needed: Callable[[int], int], block: int, described: tuple[str, str]) -> int:
    size = needed(block)
    if job.xp is np and size <= hardware.FEW_BYTES:
        return block
    free = devices.free_memory(job.xp)
    while size > free and (block > 1 or job.threads > 1):
        if block > _FEWEST_IN_A_BLOCK or job.threads == 1:
            block //= 2
        else:
            job.threads //= 2
        size = needed(block)
    if size > free:
        _require(job.xp, size, *described)
    return block


def _require(xp: Any, size: int, what: str, alternatives: str) -> None:
    if xp is not np or size > hardware.FEW_BYTES:
        devices.require_memory(xp, size, what, alternatives)


def _described(sides: Sequence[Array], rows: int) -> tuple[str, str]:
    height, width = len(sides[0]) * rows, len(sides[-1]) * rows
    return f"the {height:,} x {width:,} kernel of inputs of shape {sides[0].shape[1:]}", _IN_SLICES


def _result_bytes(sides: Sequence[Array], dtype: np.dtype, rows: int) -> int:
    return len(sides[0]) * len(sides[-1]) * rows**2 * dtype.itemsize


def _own_plane_bytes(plan: Plan) -> int:
    return _BYTES_IN_AN_OWN_SLOT * sum(plan.slots)


def _table_bytes(job: Job) -> int:
    """The strands of the parts that are in flight or packed, and of the one being made."""
    route = job.runner.route
    size = _own_plane_bytes(job.plan)
    if job.xp is not np:  # strands are the host's, and few beside a GPU's memory
        return size
    parts = min(route.part_count, 2 * job.threads + 2 + PACKED_PARTS)
    for stage in route.stages:
        planes = stage.planes
        levels = len(stage.shapes)
        held = min(parts * route.batch, planes.count)
        # The plan and the route each have the plane at offset 0.
        slots = planes.table_slots(held) + planes.cached_slots + 2 * planes.table_slots(1)
        size += _BYTES_IN_A_TABLE_SLOT * slots
        size += _BYTES_IN_A_LEVEL * levels * sum(planes.strands(held)) + 128 * levels * held
        size += max(
            _BYTES_TO_MAKE_A_SLOT * axis.used[node.level] * (window.positions + 1)
            for node, _, _ in stage.steps
            for axis, window in zip(planes.extents, node.windows, strict=False)
        )
    return size


def _pass_bytes(plan: Plan, count: int) -> int:
    """To carry `count` inputs through variances.py, which works in float64."""
    values = math.prod(plan.graph.input_shape)
    terms = [0] * 2
    for node, steps in plan.steps.items():
        slots = max(plan.slots[node.level], math.prod(node.shape) + 1) if node.shape else 1
        terms.append(slots * sum(step.terms for _, step, _ in steps))
    *_, second, most = sorted(terms)
    arrays = (plan.registers + TEMPORARIES) * max(plan.slots, default=1)
    moments = sum(term_length(node) for node in plan.graph.variances_at)
    each = 8 * (2 * values + moments + 3 * most + second + arrays) + row_bytes(plan)
    return count * each + BYTES_IN_A_VIEW * plan.longest_sum


def _preparing_bytes(job: Job, count: int) -> int:
    """To make the terms of `count` inputs."""
    size = min(job.part_size, count)
    sharers = min(job.sharers, -(-count // size))
    total = sharers * _pass_bytes(job.plan, size)
    if job.pooled:
        calls = max(sharers, min(job.threads, job.runner.route.part_count))
        total += calls * job.runner.body_bytes(2 * size, size)
    return total


def _filling_bytes(job: Job, height: int, width: int) -> int:
    """To turn two blocks of terms into a block of the kernel."""
    plan = job.plan
    runner = job.runner
    results = len(job.plan.results)

    def at_once(tile: int, parts: int) -> tuple[int, int, int]:
        tasks = parts * -(-height // tile) * -(-width // tile)
        return min(job.threads, tasks), min(tile, height), min(tile, width)

    threads, rows, columns = at_once(job.head_tile(height, width), 1)
    matrices = (2 * results + 1) * rows * columns * plan.dtype.itemsize
    head = threads * (matrices + runner.head_bytes(rows, columns))
    if not plan.body:
        return head
    threads, rows, columns = at_once(job.body_tile(max(height, width)), runner.route.part_count)
    pairs = rows * columns
    in_a_task = runner.body_bytes(rows + columns, pairs) + pairs * (_BYTES_IN_A_PAIR + 24 * results)
    if plan.graph.output_pixels:  # finished tiles wait their turn, and one is put in order
        entries = job.rows_in_an_input**2
        waiting = (2 * threads + 1) * results * runner.route.kept + 4 * entries
        return threads * in_a_task + pairs * waiting * plan.dtype.itemsize + 16 * entries
    readout = 8 * results * height * width
    return readout + _BYTES_IN_A_PAIR * pairs + max(head, threads * in_a_task)
