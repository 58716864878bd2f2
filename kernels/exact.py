"""`nngp` and `ntk`: the exact kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.store import Folder
from widelimit.kernels.inference.tiles import Resources, Tiles, require_room_for_kernel
from widelimit.kernels.model.inputs import InputsLike, real_type
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime import memory
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.runtime.sides import arrays_of, numbered
from widelimit.kernels.support import devices, full_gpu, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, whole_number

PARAMETERIZATIONS = ("ntk", "standard")


def nngp(
    net: Network,
    x1: InputsLike,
    x2: InputsLike | None = None,
    *,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """K(x, x') = E[f(x) f(x')], for each output f of the infinitely wide network (Eq. 12).

    Args:
        net: The network. One whose limit has no formula is refused: use `monte_carlo`.
        x1: N1 inputs x: an array (N1, *pixels, channels), a list of inputs whose pixels may
            differ, a list of `Graph`s, or one `Graph`. They are never rescaled.
        x2: N2 inputs x', whose pixels may differ from those of `x1`. By default, `x1`.
        backend: "numpy", "numba", "cupy", or "auto": CuPy where a GPU works, and elsewhere Numba,
            or NumPy for a job that is over before Numba would have loaded.
        dtype: "float64" or "float32".
        store: A folder in which finished tiles are kept. The same call goes on from them.
        scheduler: The address or the client of a Dask cluster, on which to compute the tiles.
        threads: How many; one for each core by default.
        progress: Whether to show work that lasts over two seconds, on standard error.

    Returns:
        K, with shape (N1, N2). With `keep_pixels` it has a row for each output pixel or node of
        each of `x1` in C order, and a column for each of `x2`'s. CuPy inputs give a CuPy result.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
        >>> nngp(net, [[1, 1], [1, -1]]).round(4).tolist()  # 1/pi at right angles
        [[1.0, 0.3183], [0.3183, 1.0]]
    """
    exact = Exact(net, backend, real_type(dtype), tangent=False)
    return matrix(exact, x1, x2, Resources(store, scheduler, threads, progress))


def ntk(
    net: Network,
    x1: InputsLike,
    x2: InputsLike | None = None,
    *,
    parameterization: str = "ntk",
    width: int | Sequence[int] | None = None,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    store: Folder | None = None,
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """T(x, x') = sum over p of df(x)/dp df(x')/dp, for the infinitely wide network f.

    That is the neural tangent kernel (Jacot et al. 2018). The parameters p are those of the
    `trainable` layers.

    Args:
        net: As for `nngp`.
        x1: As for `nngp`.
        x2: As for `nngp`.
        parameterization: With "ntk", p are the standard normals that the variances scale. With
            "standard", p are the weights and biases themselves, as in PyTorch. Then a layer's own
            term is fan-in K + 1, for the kernel K of what it reads, in place of weight_var K +
            bias_var. A layer whose `bias_var` is 0 has no bias, and so no 1.
        width: The channels of the hidden layers, which set the fan-ins: one number, or one for each
            hidden layer as in `monte_carlo`. Only "standard" takes it, and needs it.
        backend: As for `nngp`.
        dtype: As for `nngp`.
        store: As for `nngp`.
        scheduler: As for `nngp`.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        T, with the shape that `nngp` gives.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
        >>> ntk(net, [[1, 1], [1, -1]]).round(4).tolist()
        [[2.0, 0.3183], [0.3183, 2.0]]
    """
    widths = standard_width(parameterization, width)
    exact = Exact(net, backend, real_type(dtype), tangent=True, standard_width=widths)
    return matrix(exact, x1, x2, Resources(store, scheduler, threads, progress))


def standard_width(parameterization: object, width: object) -> int | tuple[int, ...] | None:
    """The checked `width` of the standard parameterisation, or None for the NTK's own."""
    if one_of("parameterization", parameterization, PARAMETERIZATIONS) == "ntk":
        if width is not None:
            raise InputError(
                "only the parameterization 'standard' takes a width: in the parameterization "
                "'ntk', the kernel does not depend on one"
            )
        return None
    if width is None:
        raise InputError(
            "the parameterization 'standard' needs a width, since its kernel grows with each "
            "layer's fan-in. Give one number, or one for each hidden layer"
        )
    if isinstance(width, np.ndarray):
        width = width.tolist()
    if isinstance(width, list | tuple | range):
        return tuple(whole_number("each width", each) for each in width)
    return whole_number("width", width)


def matrix(exact: Exact, x1: InputsLike, x2: InputsLike | None, resources: Resources) -> Array:
    """The whole kernel, in tiles only if a store or a cluster needs them."""
    home = devices.of(x1, x2)
    arrays = arrays_of(exact.net, x1, x2)
    memory.require_result(arrays, exact.dtype, home)
    if resources.store is None and resources.scheduler is None:
        with hardware.using(resources.threads):
            return exact.between(numbered(arrays), home, None, progress=resources.progress)

    devices.resolve(exact.backend, x1, x2)  # refuses before a store is made
    arrays = [devices.on_host(x) for x in arrays]
    height, width = (int(exact.row_counts(x).sum()) for x in (arrays[0], arrays[-1]))
    require_room_for_kernel((height, width), exact, "Use float32, or fewer inputs")
    tiles = Tiles.of(exact, arrays[0], arrays[1] if len(arrays) == 2 else None, resources)
    if resources.progress and forecast.is_long([tiles]):
        forecast.announce([tiles], tiles.nbytes)
    with full_gpu.explained():
        kernel: Array = home.asarray(tiles.assemble())
    return kernel
