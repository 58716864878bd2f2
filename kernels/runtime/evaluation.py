"""A plan on a back end: inputs to terms, and two blocks of terms to a block of the kernel."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.compiler.plan import Plan, row_length
from widelimit.kernels.compiler.planes import pair_numbers
from widelimit.kernels.compiler.stages import Part
from widelimit.kernels.runtime import invariants, kept, workload
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.runtime.variances import Variances
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.progress import Progress

MATRIX_TILE = 512  # for the work that is done on matrices: inputs without pixels, and the head
_VALUES_IN_A_PASS = 2**16  # of inputs, when computing their variances
_TERMS_IN_A_PASS = 2**22


class Terms(NamedTuple):
    """What the back end needs to know of each input in a block."""

    body: Array
    head: Array
    variances: Array  # of each row of the kernel; see Job.knows_variances


def inputs_in_a_pass(plan: Plan, xp: Any) -> int:
    # A vector is read once, and from then on is a single number.
    read = math.prod(plan.graph.input_shape) // (1 if plan.graph.body else 16)
    values = max(read, *plan.slots, 1)
    terms = plan.term_slots + row_length(plan.head) + 1
    shares = devices.shares(xp)
    return max(min(_VALUES_IN_A_PASS * shares // values, _TERMS_IN_A_PASS * shares // terms), 1)


def _is_pooled(plan: Plan) -> bool:
    """Whether an input's own variance is a sum over many planes."""
    return plan.graph.crosses_pixels and not plan.graph.output_pixels


class Job:
    """Terms and partial results stay in the back end's own memory."""

    def __init__(self, plan: Plan, backend: str, *, diagonal: bool = False) -> None:
        self.plan = plan
        self.xp = devices.for_backend(backend)
        self.runner = kept.runner_of(plan, backend)
        workload.require_end_of_pair(plan.graph, self.runner)
        self.threads = devices.threads(self.xp)
        self.matrix_tile = MATRIX_TILE * math.isqrt(devices.shares(self.xp))
        # A map after pooling needs each input's whole pooled variance, not one plane's.
        needs = any(any(node.moments) for node in plan.graph.head)
        self.pooled = _is_pooled(plan) and (needs or diagonal)
        self.rows_in_an_input = math.prod(plan.graph.output_pixels)
        self.part_size = inputs_in_a_pass(plan, self.xp)
        if self.pooled:
            self.part_size = min(self.part_size, self.runner.tile)
        self._pairs = functools.lru_cache(8)(functools.partial(_pairs, self.xp, self.runner.square))

    def variances(self, inputs: Inputs) -> tuple[Variances, Terms]:
        variances = Variances(self.plan, *inputs, self.xp)
        body = variances.body()
        if self.pooled:
            pairs = self.xp.tile(self.xp.arange(len(body)), (2, 1))

            def one_part(part: Part) -> Any:
                with np.errstate(all="ignore"):
                    return self.runner.body(part, body, body, pairs)[0]

            parts = self.runner.route.parts()
            with np.errstate(all="ignore"):
                total = sum(hardware.in_parallel(one_part, parts, self.threads))
            self.runner.release()
            variances.k = self.xp.maximum(total, 0)
        head = variances.head()
        variances.check_cancellation()
        return variances, Terms(body, head, variances.output.reshape(len(body), -1))

    def prepare(self, inputs: Inputs, bar: Progress) -> Terms:
        plan = self.plan
        count = len(inputs.x)
        if plan.body:
            body = self.xp.empty((count, row_length(plan.body)), plan.dtype)
        else:  # a vector's terms are its values, and need no copy
            with np.errstate(over="ignore"):  # its variance is checked below
                body = self.xp.asarray(inputs.x, plan.dtype, order="C").reshape(count, -1)
        terms = Terms(
            body,
            self.xp.empty((count, row_length(plan.head)), plan.dtype),
            self.xp.empty((count, self.rows_in_an_input)),
        )

        def one_part(part: slice) -> None:
            _, found = self.variances(inputs.part(part))
            if plan.body:
                terms.body[part] = found.body
            terms.head[part] = found.head
            terms.variances[part] = found.variances

        for _ in hardware.in_parallel(one_part, slices(0, count, self.part_size), self.sharers):
            bar.advance(0)
        return terms

    @property
    def knows_variances(self) -> bool:
        """Whether those in its terms are the kernel's diagonal, found with no pair of inputs."""
        return not self.plan.tangent and (self.pooled or not _is_pooled(self.plan))

    @property
    def sharers(self) -> int:
        """How many threads may call `variances`. One that is long has threads of its own."""
        return 1 if self.pooled and self.runner.route.part_count > 1 else self.threads

    def fill(self, out: Array, left: Terms, right: Terms, bar: Progress) -> None:
        """Write one block of the kernel; of a block with itself, at least the upper triangle."""
        plan = self.plan
        xp = self.xp
        same = left is right
        if plan.graph.output_pixels:
            self._fill_pixels(out, left.body, right.body, bar)
            return
        readout = self._readout(left.body, right.body, bar) if plan.body else None

        def one_tile(tile: tuple[slice, slice]) -> int:
            rows, columns = tile
            with np.errstate(all="ignore"):
                if readout is None:
                    k = array_code.input_kernel(left.body[rows], right.body[columns])[None]
                    k = xp.concatenate([k, xp.zeros_like(k)]) if plan.tangent else k
                else:
                    k = readout[:, rows, columns].astype(plan.dtype, order="C")
                k = self.runner.head(k, left.head[rows], right.head[columns])[-1]
            self._store(out[tile], k)
            height, width = k.shape
            return int(height * (height + 1) // 2 if same and rows == columns else height * width)

        height, width = len(left.head), len(right.head)
        tiles = _tiles(height, width, self.head_tile(height, width), upper=same)
        for pairs in hardware.in_parallel(one_tile, tiles, self.threads):
            bar.advance(pairs if readout is None else 0)

    def _store(self, out: Array, k: Array) -> None:
        if k.dtype != self.plan.result_dtype:
            k = devices.narrowed(k, self.plan.result_dtype)
        invariants.require_finite(k)
        out[:] = devices.on_host(k) if devices.of(out) is np else self.xp.asarray(k)

    def _fill_pixels(self, out: Array, left: Array, right: Array, bar: Progress) -> None:
        """With a row for each pixel of each input."""
        xp = self.xp
        size = self.rows_in_an_input
        order = xp.asarray(pair_numbers(self.plan.graph.output_pixels))
        for rows, columns, pairs, entries in self._tasks_done(left, right):
            tile = xp.zeros(
                (rows.stop - rows.start, size, columns.stop - columns.start, size), entries.dtype
            )
            tile[pairs[0], :, pairs[1]] = xp.take(entries[-1], order, axis=1)
            place = out[
                rows.start * size : rows.stop * size, columns.start * size : columns.stop * size
            ]
            self._store(place, tile.reshape(place.shape))
            bar.advance(pairs.shape[1])

    def head_tile(self, height: int, width: int) -> int:
        """BLAS is quicker on larger tiles, so a block that has dozens of them gets those."""
        larger = 7 * self.matrix_tile // 4
        if self.plan.body or min(height, width) < 5 * larger:
            return self.matrix_tile
        return larger

    def body_tile(self, longest: int) -> int:
        """Even tiles of a block, and enough of them that no thread is left idle at the end."""
        tasks_wanted = 4 * (self.threads - 1)
        parts = self.runner.route.part_count
        cuts = max(-(-longest // self.runner.tile), -(-tasks_wanted // (2 * parts)))
        return min(max(-(-longest // cuts), 2), self.runner.tile)

    def _readout(self, left: Array, right: Array, bar: Progress) -> Any:
        total = self.xp.zeros((len(self.plan.results), len(left), len(right)))
        # Results arrive in the order of the tasks, so the sum does not depend on the threads.
        for rows, columns, pairs, sums in self._tasks_done(left, right):
            with np.errstate(all="ignore"):
                total[:, rows, columns][:, pairs[0], pairs[1]] += sums
            bar.advance(pairs.shape[1])
        return total

    def _tasks_done(self, left: Array, right: Array) -> Iterator[tuple[slice, slice, Array, Array]]:
        """For each part of the route and each tile: its place, its pairs, and their result."""
        same = left is right
        route = self.runner.route

        def one_task(task: tuple[Part, slice, slice]) -> tuple[slice, slice, Array, Array]:
            part, rows, columns = task
            upper = same and rows == columns
            pairs = self._pairs(rows.stop - rows.start, columns.stop - columns.start, upper)
            with np.errstate(all="ignore"):
                sums = self.runner.body(part, left[rows], right[columns], pairs)
            return rows, columns, pairs, sums

        size = self.body_tile(max(len(left), len(right)))
        tasks = (
            (part, *tile)
            for part in route.parts()
            for tile in _tiles(len(left), len(right), size, upper=same)
        )
        yield from hardware.in_parallel(one_task, tasks, self.threads)
        self.runner.release()


def _pairs(xp: Any, square: int, height: int, width: int, upper: bool) -> Any:
    """Squares of pairs come together, so that a few inputs' terms stay in the nearest cache."""
    wanted = np.ones((height, width), bool)
    pairs = np.array(np.nonzero(np.triu(wanted) if upper else wanted))
    return xp.asarray(pairs.take(np.lexsort(pairs // square), axis=1))


def _tiles(height: int, width: int, size: int, *, upper: bool) -> Iterator[tuple[slice, slice]]:
    for rows, columns in itertools.product(slices(0, height, size), slices(0, width, size)):
        if not upper or columns.start >= rows.start:
            yield rows, columns
