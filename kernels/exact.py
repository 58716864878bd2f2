"""The exact kernels: whole, or as the source of tiles."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import devices, full_gpu, gram, machine, memory, workload
from widelimit.kernels.cluster import Scheduler
from widelimit.kernels.errors import AccuracyWarning, one_of
from widelimit.kernels.graph import Graph
from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.covariance import Covariance, Rows
from widelimit.kernels.inference.store import Folder
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.inputs import Array, real_type
from widelimit.kernels.job import Inputs, Job
from widelimit.kernels.network import Network, require_numbers
from widelimit.kernels.plan import Plan
from widelimit.kernels.progress import Report
from widelimit.kernels.survey import fitted_plan


def nngp(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """The covariance of the infinitely wide network's output (Eq. 12), with shape (N1, N2).

    Inputs are (count, *pixels, channels) and are never rescaled; `x2` defaults to `x1`. `backend`
    is "numpy", "numba", "cupy", or "auto" for CuPy where a GPU works and Numba elsewhere. CuPy
    inputs give a CuPy result. `threads` defaults to one for each core. With `progress`, work that
    lasts over two seconds is shown on standard error.

    Finished tiles are kept in the folder `store`, and the same call goes on from them. They are
    computed on a Dask cluster if `scheduler` is its address or a client.

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
    >>> nngp(net, [[1, 1], [1, -1]]).round(4).tolist()  # 1/pi at right angles
    [[1.0, 0.3183], [0.3183, 1.0]]
    """
    exact = Exact(net, backend, real_type(dtype), tangent=False)
    return _matrix(exact, x1, x2, Resources(store, scheduler, threads, progress))


def ntk(
    net: Network,
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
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
    exact = Exact(net, backend, real_type(dtype), tangent=True)
    return _matrix(exact, x1, x2, Resources(store, scheduler, threads, progress))


def _matrix(exact: "Exact", x1: ArrayLike, x2: ArrayLike | None, resources: Resources) -> Array:
    backend, home = devices.resolve(exact.backend, x1, x2), devices.of(x1, x2)
    arrays = gram.arrays_of(exact.net, x1, x2)
    memory.require_result(arrays, exact.dtype, home)
    if resources.store is None and resources.scheduler is None:
        with machine.using(resources.threads):
            options = {"tangent": exact.tangent, "progress": resources.progress}
            sides = gram.numbered(arrays)
            return gram.between(exact.net, sides, home, backend, exact.dtype, None, **options)
    first, *others = map(devices.on_host, arrays)
    tiles = Tiles.of(exact, first, others[0] if others else None, resources)
    if resources.progress and forecast.is_long([tiles]):
        forecast.announce([tiles], tiles.nbytes)
    with full_gpu.explained():
        kernel: Array = home.asarray(tiles.assemble())
    return kernel


@dataclass(frozen=True)
class Exact(Covariance):
    """A back end of "auto" is resolved where each tile is computed."""

    net: Network
    backend: str
    dtype: np.dtype
    tangent: bool = False

    def block(self, left: Rows, right: Rows, part: int, report: Report | None = None) -> Array:
        sides = [*map(_numbered, [left] if left.first == right.first else [left, right])]
        backend = devices.resolve(self.backend)
        return gram.between(
            self.net, sides, np, backend, self.dtype, report, tangent=self.tangent, progress=False
        )

    def diagonal(self, rows: Rows, progress: bool) -> Array:
        backend = devices.resolve(self.backend)
        return gram.diagonal(self.net, _numbered(rows), backend, self.dtype, progress=progress)

    def work(self, shape: tuple[int, ...]) -> float:
        one_of("backend", self.backend, devices.BACKENDS)
        graph = Graph(self.net, shape, crop=True)
        workload.require_end(graph, 1)
        power = 2 if Plan(graph, self.dtype, tangent=self.tangent).crosses_pixels else 1
        layers = sum(math.prod(node.shape) ** power for node in graph.nodes)
        return float(layers + math.prod(shape) / 32)

    def working_bytes(self, rows: Rows) -> int:
        backend = devices.resolve(self.backend)
        if backend == "cupy":
            return 0
        graph, sides = Graph(self.net, rows.x.shape[1:], crop=True), [_numbered(rows)]
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the job warns
            plan = fitted_plan(
                graph, sides, self.dtype, backend, tangent=self.tangent, progress=False
            )
        return memory.working_bytes(
            Job(plan, backend), [len(rows.x)] * 2, gram.block_size(plan, np)
        )

    def settings(self) -> dict[str, Any]:
        return {"kernel": "ntk" if self.tangent else "nngp"}

    def warn_of_errors(self, sides: list[Rows]) -> None:
        graph = Graph(self.net, sides[0].x.shape[1:], crop=True)
        inputs = [*map(_numbered, sides)]
        with machine.using(None):
            fitted_plan(graph, inputs, self.dtype, "numba", tangent=self.tangent, progress=False)


def _numbered(rows: Rows) -> Inputs:
    return Inputs(rows.x, rows.first + np.arange(len(rows.x)))


def covariance_of(net: Any, backend: str, dtype: DTypeLike) -> Covariance:
    """The exact kernel of a network. Random networks are left as they are, but for the options."""
    real = real_type(dtype)
    require_numbers(net.net if isinstance(net, Covariance) else net)
    if not isinstance(net, Covariance):
        return Exact(net, backend, real)
    options = {"backend": backend} if backend != "auto" else {}
    changed: Any = net
    found: Covariance = replace(
        changed, **options | ({"dtype": real} if real != np.float64 else {})
    )
    return found
