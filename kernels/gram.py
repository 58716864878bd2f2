"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import chaos, devices, machine
from widelimit.kernels import layers as nn
from widelimit.kernels.errors import InputError
from widelimit.kernels.graph import Graph
from widelimit.kernels.inputs import Array, as_inputs, real_type
from widelimit.kernels.job import Inputs, Job, slices
from widelimit.kernels.network import Network, require_numbers
from widelimit.kernels.plan import row_length
from widelimit.kernels.progress import Progress
from widelimit.kernels.survey import fitted_plan

BYTES_IN_A_BLOCK = 2**27  # of terms; two blocks are held at a time
LARGEST_BLOCK = 2048
# A block's terms are made again for each block that it meets, so long rows get more room.
_SHORT_BLOCK, _MORE_ROOM = 256, 4


def nngp(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """The covariance of the infinitely wide network's output (Eq. 12), with shape (N1, N2).

    Inputs are (count, *pixels, channels) and are never rescaled; `x2` defaults to `x1`. `backend`
    is "numpy", "numba", "cupy", or "auto" for CuPy where a GPU works and Numba elsewhere. CuPy
    inputs give a CuPy result. `threads` defaults to one for each core. With `progress`, work that
    lasts over two seconds is shown on standard error.

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
    >>> nngp(net, [[1, 1], [1, -1]]).round(4).tolist()  # 1/pi at right angles
    [[1.0, 0.3183], [0.3183, 1.0]]
    """
    with machine.using(threads):
        return _gram(net, x1, x2, backend, dtype, tangent=False, progress=progress)


def ntk(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """The neural tangent kernel of the infinitely wide network, with the arguments of `nngp`.

    Gradients are taken in the standard normals that the variances scale (Jacot et al. 2018).

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
    >>> ntk(net, [[1, 1], [1, -1]]).round(4).tolist()
    [[2.0, 0.3183], [0.3183, 2.0]]
    """
    with machine.using(threads):
        return _gram(net, x1, x2, backend, dtype, tangent=True, progress=progress)


def _gram(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None,
    backend: str,
    dtype: DTypeLike,
    *,
    tangent: bool,
    progress: bool,
) -> Array:
    real, backend = real_type(dtype), devices.resolve(backend, x1, x2)
    sides, home, xp = sides_of(net, x1, x2), devices.of(x1, x2), devices.for_backend(backend)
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
    with Progress("kernel", pairs * job.runner.route.part_count, show=progress) as bar:
        for rows in slices(0, height, block):
            left = job.prepare(first.part(rows), bar)
            for columns in slices(rows.start if symmetric else 0, width, block):
                same, tile = symmetric and rows == columns, kernel[rows, columns]
                job.fill(tile, left, left if same else job.prepare(second.part(columns), bar), bar)
                if symmetric:
                    _mirror(tile, kernel[columns, rows], job.matrix_tile, same=same)
            del left  # before the next is made
    return kernel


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
