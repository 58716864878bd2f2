"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import backends, machine
from widelimit.kernels import layers as nn
from widelimit.kernels.backends.numpy import term_starts
from widelimit.kernels.errors import InputError, shown
from widelimit.kernels.inputs import Array, as_inputs
from widelimit.kernels.network import Network
from widelimit.kernels.plan import Plan
from widelimit.kernels.planes import Plane
from widelimit.kernels.progress import Progress
from widelimit.kernels.variances import Variances

BYTES_IN_A_BLOCK = 2**27  # of terms; two blocks are held at a time
LARGEST_BLOCK = 2048
_MATRIX_TILE = 256  # for the work that is done on matrices: inputs without pixels, and the head
_VALUES_IN_A_PASS = 2**16  # of inputs, when computing their variances


def nngp(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    progress: bool = True,
) -> Array:
    """The covariance of the infinitely wide network's output (Eq. 12), with shape (N1, N2).

    Inputs are (count, *pixels, channels) and are never rescaled; `x2` defaults to `x1`. `backend`
    is "numpy", "numba", "cupy", or "auto" for CuPy where a GPU works and Numba elsewhere. With
    `progress`, work that lasts over two seconds is shown on standard error.

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
    >>> nngp(net, [[1, 1], [1, -1]]).round(4).tolist()  # 1/pi at right angles
    [[1.0, 0.3183], [0.3183, 1.0]]
    """
    real = _real_type(dtype)
    first = as_inputs(x1, "x1", net)
    second = first if x2 is None else as_inputs(x2, "x2", net)
    if first.shape[1:] != second.shape[1:]:
        raise InputError(
            f"x1 has shape {first.shape} and x2 has shape {second.shape}; they must agree after "
            "the first axis"
        )
    plan = Plan(net, first.shape[1:])
    row_bytes = real.itemsize * (
        max(term_starts(plan.body)[-1], first[0].size) + term_starts(plan.head)[-1]
    )
    block = min(max(BYTES_IN_A_BLOCK // row_bytes, 1), LARGEST_BLOCK)
    working = row_bytes * (min(block, len(first)) + min(block, len(second)) + 4 * machine.cores())
    machine.require_memory(
        len(first) * len(second) * real.itemsize + working,
        f"the {len(first):,} x {len(second):,} kernel of inputs of shape {first.shape[1:]}",
        "Use float32, smaller inputs, or slices of x1 against x2 one at a time",
    )
    runner = backends.load(backend)(plan, real)

    symmetric = x2 is None
    pairs = len(first) * (len(first) + 1) // 2 if symmetric else len(first) * len(second)
    kernel = np.empty((len(first), len(second)), real)
    with Progress("kernel", pairs * plan.plane_count, show=progress) as bar:
        job = _Job(plan, runner, real, bar)
        for rows in _slices(0, len(first), block):
            left = job.prepare(first[rows])
            for columns in _slices(rows.start if symmetric else 0, len(second), block):
                same = symmetric and rows == columns
                tile = kernel[rows, columns]
                job.fill(tile, left, left if same else job.prepare(second[columns]))
                if symmetric:
                    _mirror(tile, kernel[columns, rows], same=same)
            del left  # before the next is made
    return kernel


def _real_type(dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype) in (np.float64, np.float32):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InputError(f"dtype must be 'float64' or 'float32'; got {shown(dtype)}")


def _slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _mirror(upper: Array, lower: Array, *, same: bool) -> None:
    for rows in _slices(0, len(upper), _MATRIX_TILE):
        start = rows.stop if same else 0
        lower[start:, rows] = upper[rows, start:].T
        if same:
            corner = upper[rows, rows]
            corner[:] = np.where(np.tri(len(corner), dtype=bool), corner.T, corner)


class _Terms(NamedTuple):
    """What the back end needs to know of each input in a block."""

    body: Array
    head: Array


class _Job:
    def __init__(self, plan: Plan, runner: backends.Backend, real: np.dtype, bar: Progress) -> None:
        self.plan, self.runner, self.real, self.bar = plan, runner, real, bar

    def prepare(self, x: Array) -> _Terms:
        plan = self.plan
        terms = _Terms(
            np.empty((len(x), term_starts(plan.body)[-1] or x[0].size), self.real),
            np.empty((len(x), term_starts(plan.head)[-1]), self.real),
        )
        # An activation after pooling needs each input's whole pooled variance, not one plane's.
        pooled = plan.crosses_pixels and any(isinstance(s.layer, nn.Activation) for s in plan.head)

        def one_part(part: slice) -> None:
            variances = Variances(plan, x[part], self.real)
            terms.body[part] = variances.body()
            if pooled:
                variances.k = np.maximum(self._with_itself(terms.body[part]), 0)
            terms.head[part] = variances.head()

        size = self.runner.tile if pooled else max(_VALUES_IN_A_PASS // x[0].size, 1)
        for _ in machine.in_parallel(one_part, _slices(0, len(x), size), self.runner.threads):
            self.bar.advance(0)
        return terms

    def _with_itself(self, terms: Array) -> Array:
        pairs = np.tile(np.arange(len(terms)), (2, 1))
        with np.errstate(all="ignore"):
            return np.asarray(
                sum(self.runner.body(planes, terms, terms, pairs) for planes in self.plan.batches())
            )

    def fill(self, out: Array, left: _Terms, right: _Terms) -> None:
        """Write one block of the kernel; of a block with itself, at least the upper triangle."""
        same = left is right
        readout = self._readout(left.body, right.body) if self.plan.body else None

        def one_tile(tile: tuple[slice, slice]) -> int:
            rows, columns = tile
            with np.errstate(all="ignore"):
                if readout is None:
                    k = self.runner.inputs(left.body[rows], right.body[columns])
                else:
                    k = readout[tile].astype(self.real)
                out[tile] = self.runner.head(k, left.head[rows], right.head[columns])
            if not np.isfinite(out[tile]).all():
                raise InputError(
                    f"the kernel is too large for {self.real}. Bring the inputs, variances and "
                    "projection weights nearer to 1"
                )
            return len(k) * (len(k) + 1) // 2 if same and rows == columns else k.size

        tiles = _tiles(len(left.head), len(right.head), _MATRIX_TILE, upper=same)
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
        total = np.zeros((len(left), len(right)))
        # Results arrive in the order of the tasks, so the sum does not depend on the threads.
        for pairs, sums, planes in machine.in_parallel(one_task, tasks, self.runner.threads):
            with np.errstate(all="ignore"):
                total[pairs[0], pairs[1]] += sums
            self.bar.advance(len(sums) * planes)
        return total


def _tiles(height: int, width: int, size: int, *, upper: bool) -> Iterator[tuple[slice, slice]]:
    for rows, columns in itertools.product(_slices(0, height, size), _slices(0, width, size)):
        if not upper or columns.start >= rows.start:
            yield rows, columns
