"""Where an array lives: with NumPy on the host, or with CuPy on a GPU. `xp` is that module."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np
import scipy

from widelimit.kernels.support import extras, hardware
from widelimit.kernels.support.errors import InputError, one_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

BACKENDS = ("auto", "numpy", "numba", "cupy")
_BYTES_IN_A_SHARE = 2**31
_MOST_SHARES = 64
_LEAST_FLOAT32_VARIANCE = 1e-19
_INSTALL = f"{extras.advice('cuda12')} (or cuda13, for CUDA 13)"
_NOT_INSTALLED = f"needs CuPy, which is not installed. {_INSTALL}"

# Within `on_gpu`: the GPU's number, and what will restore the current one.
_assigned: ContextVar[tuple[int, contextlib.ExitStack] | None] = ContextVar("gpu", default=None)


@functools.cache
def what_is_missing() -> str | None:
    """Why CuPy cannot run here, or None if it can."""
    try:
        import cupy
    except Exception as error:  # a broken install can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return _NOT_INSTALLED
        return f"needs CuPy, which cannot be imported ({_in_brief(error)}). {_INSTALL}"
    try:
        matrix = cupy.sqrt(cupy.ones((2, 2)))  # needs a driver, a device and NVRTC
        cupy.asnumpy(matrix @ matrix)  # and this, cuBLAS
    except Exception as error:  # CuPy's errors for these have no common base
        return (
            "needs a working NVIDIA GPU, driver and CUDA toolkit, and CuPy reports: "
            f"{_in_brief(error)}. The extras cuda12 and cuda13 bring the toolkit. Without a GPU, "
            "use backend 'numba'"
        )
    return None


def _in_brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200].rstrip(".")


def resolve(backend: str, *inputs: object) -> str:
    """The back end that the name stands for, on this machine and for these inputs."""
    backend = one_of("backend", backend, BACKENDS)
    if backend in ("numpy", "numba"):
        if of(*inputs) is not np:
            raise InputError(
                f"the inputs are on a GPU, and backend {backend!r} runs on the CPU. Use backend "
                "'cupy', or copy them with .get()"
            )
        return backend
    missing = what_is_missing()
    if not missing:
        _take_the_assigned_gpu()
        return "cupy"
    if backend == "cupy" or of(*inputs) is not np:
        raise InputError(f"backend 'cupy' {missing}")
    if missing != _NOT_INSTALLED:
        warnings.warn(f"backend 'auto' runs on the CPU, since 'cupy' {missing}", stacklevel=1)
    return "numba"


@contextlib.contextmanager
def on_gpu(number: int) -> Iterator[None]:
    """Within it, jobs that resolve to CuPy run on that GPU, counted round those that are visible.

    Other jobs neither import CuPy nor touch a GPU.
    """
    with contextlib.ExitStack() as restore:
        restore.callback(_assigned.reset, _assigned.set((number, restore)))
        yield


def _take_the_assigned_gpu() -> None:
    if assigned := _assigned.get():
        number, restore = assigned
        cuda = for_backend("cupy").cuda
        restore.enter_context(cuda.Device(number % cuda.runtime.getDeviceCount()))
        _assigned.set(None)


def for_other_threads(xp: Any, work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`work` on this thread's current GPU and stream, which a new thread does not inherit."""
    if xp is np:
        return work
    number, stream = xp.cuda.Device().id, xp.cuda.get_current_stream()

    def there(*arguments: Arguments.args, **keys: Arguments.kwargs) -> Result:
        with xp.cuda.Device(number), stream:
            return work(*arguments, **keys)

    return there


def place(xp: Any) -> Hashable:
    """The current GPU and stream, to which arrays that are kept between calls belong."""
    if xp is np:
        return None
    return xp.cuda.Device().id, xp.cuda.get_current_stream().ptr


def for_backend(backend: str) -> Any:
    """The array module of a back end that `resolve` returned."""
    return importlib.import_module("cupy") if backend == "cupy" else np


def of(*arrays: object) -> Any:
    """CuPy if any of them is its array, and otherwise NumPy."""
    cupy = sys.modules.get("cupy")
    kind = getattr(cupy, "ndarray", None)  # another thread may be halfway through importing it
    return cupy if kind and any(isinstance(array, kind) for array in arrays) else np


def on_host(array: Any) -> Any:
    """The array as NumPy's, copied from the GPU if it is there."""
    return array if of(array) is np else array.get()


def narrowed(array: Any, dtype: np.dtype) -> Any:
    """Cast where it lies, but on the host if a GPU would flush some of it to 0."""
    if of(array) is not np and ((abs(array) < float(np.finfo(dtype).tiny)) & (array != 0)).any():
        array = on_host(array)
    with np.errstate(all="ignore"):
        return array.astype(dtype)


def special(xp: Any) -> Any:
    """SciPy's special functions, for the arrays of `xp`."""
    return scipy.special if xp is np else importlib.import_module("cupyx.scipy.special")


def free_memory(xp: Any) -> int:
    """The bytes that can still be allocated on the device."""
    if xp is np:
        return hardware.free_memory()
    pool = xp.get_default_memory_pool()
    free = xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    if limit := pool.get_limit():  # from CUPY_GPU_MEMORY_LIMIT, or set_limit
        free = min(free, max(limit - pool.used_bytes(), 0))
    return int(free)


def require_memory(xp: Any, size: int, what: str, alternatives: str) -> None:
    """Refuse `what`, if its `size` in bytes is more than the device has free."""
    if xp is np:
        hardware.require_memory(size, what, alternatives)
    elif size > (available := free_memory(xp)):
        raise InputError(
            f"{what} needs {size:,} bytes of GPU memory, and {available:,} are free. {alternatives}"
        )


class NearDenormals(InputError):
    """float32 is not accurate on a GPU at these variances, and float64 is."""


def require_no_flushing(xp: Any, dtype: np.dtype, variances: Any, gain: float) -> None:
    """CuPy compiles with -ftz=true, so on a GPU a float32 below 1.2e-38 becomes 0.

    A map may multiply two covariances, and pooling divides each by the number of pixel pairs, so
    variances must stay above the root of that. The layer multiplied them by `gain`.
    """
    if xp is np or dtype != np.float32:
        return
    if ((variances > 0) & (variances < _LEAST_FLOAT32_VARIANCE * gain)).any():
        raise NearDenormals(
            f"a variance is below {_LEAST_FLOAT32_VARIANCE:g}, too small for float32 on a GPU. "
            "Bring the inputs and variances nearer to 1, or use float64"
        )


def threads(xp: Any) -> int:
    """A GPU is fed from the calling thread, since CuPy's current device and stream belong to it."""
    return hardware.cores() if xp is np else 1


def shares(xp: Any) -> int:
    """How many times more than a CPU core the device should be given at once."""
    if xp is np:
        return 1
    return min(max(free_memory(xp) // _BYTES_IN_A_SHARE, 1), _MOST_SHARES)
