"""The Gram matrix, in blocks and tiles, so that working memory does not grow with the inputs."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import backends, machine
from widelimit.kernels.errors import InputError, shown
from widelimit.kernels.graph import Graph
from widelimit.kernels.inputs import Array, as_inputs
from widelimit.kernels.job import MATRIX_TILE, Inputs, Job, slices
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
    return _gram(net, x1, x2, backend, dtype, tangent=False, progress=progress)


def ntk(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    progress: bool = True,
) -> Array:
    """The neural tangent kernel of the infinitely wide network, with the arguments of `nngp`.

    Gradients are taken in the standard normals that the variances scale (Jacot et al. 2018).

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
    >>> ntk(net, [[1, 1], [1, -1]]).round(4).tolist()
    [[2.0, 0.3183], [0.3183, 2.0]]
    """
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
    real, backend, sides = real_type(dtype), backends.resolve(backend), sides_of(net, x1, x2)
    first, second, symmetric = sides[0], sides[-1], len(sides) == 1
    height, width, shape = len(first.x), len(second.x), first.x.shape[1:]

    def require_room(working: int) -> None:
        machine.require_memory(
            height * width * real.itemsize + working,
            f"the {height:,} x {width:,} kernel of inputs of shape {shape}",
            "Use float32, smaller inputs, or slices of x1 against x2 one at a time",
        )

    require_room(0)
    plan = fitted_plan(Graph(net, shape), sides, real, backend, tangent=tangent, progress=progress)
    row_bytes = real.itemsize * (
        max(row_length(plan.body), first.x[0].size) + row_length(plan.head)
    )
    fits = BYTES_IN_A_BLOCK // row_bytes
    block = min(max(fits, min(_MORE_ROOM * fits, _SHORT_BLOCK), 1), LARGEST_BLOCK)
    require_room(row_bytes * (min(block, height) + min(block, width) + 4 * machine.cores()))

    pairs = height * (height + 1) // 2 if symmetric else height * width
    kernel = np.empty((height, width), real)
    with Progress("kernel", pairs * plan.plane_count, show=progress) as bar:
        job = Job(plan, backend, bar)
        for rows in slices(0, height, block):
            left = job.prepare(first.part(rows))
            for columns in slices(rows.start if symmetric else 0, width, block):
                same = symmetric and rows == columns
                tile = kernel[rows, columns]
                job.fill(tile, left, left if same else job.prepare(second.part(columns)))
                if symmetric:
                    _mirror(tile, kernel[columns, rows], same=same)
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
    same = first is second or (
        len(first) == len(second) and all(map(np.array_equal, first, second))
    )
    return sides[:1] if same else sides


def real_type(dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype) in (np.float64, np.float32):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise InputError(f"dtype must be 'float64' or 'float32'; got {shown(dtype)}")


def _mirror(upper: Array, lower: Array, *, same: bool) -> None:
    for rows in slices(0, len(upper), MATRIX_TILE):
        start = rows.stop if same else 0
        lower[start:, rows] = upper[rows, start:].T
        if same:
            corner = upper[rows, rows]
            corner[:] = np.where(np.tri(len(corner), dtype=bool), corner.T, corner)
