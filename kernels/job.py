"""A plan on a back end: inputs to terms, and two blocks of terms to a block of the kernel."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels import machine
from widelimit.kernels.backends import runner
from widelimit.kernels.errors import InputError
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan, row_length
from widelimit.kernels.planes import Plane
from widelimit.kernels.progress import Progress
from widelimit.kernels.variances import Variances

MATRIX_TILE = 256  # for the work that is done on matrices: inputs without pixels, and the head
_VALUES_IN_A_PASS = 2**16  # of inputs, when computing their variances
_TERMS_IN_A_PASS = 2**20


class Inputs(NamedTuple):
    x: Array
    numbers: Array  # equal for an input on both sides of the kernel, and otherwise all different

    def part(self, rows: slice) -> "Inputs":
        return Inputs(self.x[rows], self.numbers[rows])


class Terms(NamedTuple):
    """What the back end needs to know of each input in a block."""

    body: Array
    head: Array


def slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def inputs_in_a_pass(plan: Plan) -> int:
    values = max(math.prod(plan.graph.input_shape), *plan.slots, 1)
    terms = plan.term_slots + row_length(plan.head) + 1
    return max(min(_VALUES_IN_A_PASS // values, _TERMS_IN_A_PASS // terms), 1)


class Job:
    def __init__(self, plan: Plan, backend: str, bar: Progress) -> None:
        self.plan, self.bar = plan, bar
        self.runner: runner.Runner = runner.module(backend).Runner(plan)
        # A map after pooling needs each input's whole pooled variance, not one plane's.
        needs = any(isinstance(n.layer, nn.Activation | nn.LayerNorm) for n in plan.graph.head)
        self._pooled = plan.crosses_pixels and needs
        self.part_size = self.runner.tile if self._pooled else inputs_in_a_pass(plan)

    def variances(self, inputs: Inputs) -> tuple[Variances, Terms]:
        variances = Variances(self.plan, *inputs)
        body = variances.body()
        if self._pooled:
            pairs = np.tile(np.arange(len(body)), (2, 1))
            with np.errstate(all="ignore"):
                sums = (self.runner.body(p, body, body, pairs)[0] for p in self.plan.batches())
                variances.k = np.maximum(sum(sums), 0)
        return variances, Terms(body, variances.head())

    def prepare(self, inputs: Inputs) -> Terms:
        plan, count = self.plan, len(inputs.x)
        terms = Terms(
            np.empty((count, row_length(plan.body) or inputs.x[0].size), plan.dtype),
            np.empty((count, row_length(plan.head)), plan.dtype),
        )

        def one_part(part: slice) -> None:
            _, (terms.body[part], terms.head[part]) = self.variances(inputs.part(part))

        for _ in machine.in_parallel(
            one_part, slices(0, count, self.part_size), self.runner.threads
        ):
            self.bar.advance(0)
        return terms

    def fill(self, out: Array, left: Terms, right: Terms) -> None:
        """Write one block of the kernel; of a block with itself, at least the upper triangle."""
        plan, same = self.plan, left is right
        readout = self._readout(left.body, right.body) if plan.body else None

        def one_tile(tile: tuple[slice, slice]) -> int:
            rows, columns = tile
            with np.errstate(all="ignore"):
                if readout is None:
                    k = self.runner.inputs(left.body[rows], right.body[columns])[None]
                    k = np.concatenate([k, np.zeros_like(k)]) if plan.tangent else k
                else:
                    k = readout[:, rows, columns].astype(plan.dtype, order="C")
                out[tile] = self.runner.head(k, left.head[rows], right.head[columns])[-1]
            if not np.isfinite(out[tile]).all():
                raise InputError(
                    f"the kernel is too large for {plan.dtype}. Bring the inputs, variances and "
                    "projection weights nearer to 1"
                )
            height, width = k.shape[1:]
            return int(height * (height + 1) // 2 if same and rows == columns else height * width)

        tiles = _tiles(len(left.head), len(right.head), MATRIX_TILE, upper=same)
        for pairs in machine.in_parallel(one_tile, tiles, self.runner.threads):
            self.bar.advance(pairs * (readout is None))

    def _readout(self, left: Array, right: Array) -> Array:
        same = left is right

        def one_task(task: tuple[list[Plane], slice, slice]) -> tuple[Array, Array, int]:
            planes, rows, columns = task
            wanted = np.ones((rows.stop - rows.start, columns.stop - columns.start), bool)
            pairs = np.array(np.nonzero(np.triu(wanted) if same and rows == columns else wanted))
            with np.errstate(all="ignore"):
                sums = self.runner.body(planes, left[rows], right[columns], pairs)
            return pairs + np.array([[rows.start], [columns.start]]), sums, len(planes)

        # A small flatten kernel would be one task, and leave the other cores idle.
        shares = math.ceil(self.runner.threads * self.plan.batch_size / self.plan.plane_count)
        size = min(self.runner.tile, max(-(-max(len(left), len(right)) // shares), 8))
        tasks = (
            (planes, *tile)
            for planes in self.plan.batches()
            for tile in _tiles(len(left), len(right), size, upper=same)
        )
        total = np.zeros((len(self.plan.results), len(left), len(right)))
        # Results arrive in the order of the tasks, so the sum does not depend on the threads.
        for pairs, sums, planes in machine.in_parallel(one_task, tasks, self.runner.threads):
            with np.errstate(all="ignore"):
                total[:, pairs[0], pairs[1]] += sums
            self.bar.advance(pairs.shape[1] * planes)
        return total


def _tiles(height: int, width: int, size: int, *, upper: bool) -> Iterator[tuple[slice, slice]]:
    for rows, columns in itertools.product(slices(0, height, size), slices(0, width, size)):
        if not upper or columns.start >= rows.start:
            yield rows, columns
