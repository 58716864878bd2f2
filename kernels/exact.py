"""`nngp` and `ntk`: the exact kernels."""

from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.store import Folder
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime import gram, memory
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support import devices, full_gpu, hardware
from widelimit.kernels.support.arrays import Array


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


def _matrix(exact: Exact, x1: ArrayLike, x2: ArrayLike | None, resources: Resources) -> Array:
    backend, home = devices.resolve(exact.backend, x1, x2), devices.of(x1, x2)
    arrays = gram.arrays_of(exact.net, x1, x2)
    memory.require_result(arrays, exact.dtype, home)
    if resources.store is None and resources.scheduler is None:
        with hardware.using(resources.threads):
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
