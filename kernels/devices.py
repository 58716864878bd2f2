"""Where an array lives: with NumPy on the host, or with CuPy on a GPU. `xp` is that module."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
import scipy

from widelimit.kernels import machine
from widelimit.kernels.errors import InputError, one_of

BACKENDS = ("auto", "numpy", "numba", "cupy")
_BYTES_IN_A_SHARE, _MOST_SHARES = 2**31, 64


@functools.cache
def what_is_missing() -> str | None:
    """Why CuPy cannot run here, or None if it can."""
    try:
        import cupy
    except ImportError as error:
        return (
            f"needs CuPy, which cannot be imported ({' '.join(str(error).split())[:200]}). In the "
            "widelimit checkout run: pip install '.[cuda12]' (or '.[cuda13]' for CUDA 13)"
        )
    try:
        cupy.asnumpy(cupy.sqrt(cupy.zeros(1, np.float64)))  # needs a driver, a device and NVRTC
    except Exception as error:  # CuPy's errors for these have no common base
        return (
            "needs a working NVIDIA GPU, driver and CUDA toolkit, and CuPy reports: "
            f"{' '.join(str(error).split())[:200]}. Use backend 'numba' on this machine"
        )
    return None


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
    if missing and backend == "cupy":
        raise InputError(f"backend 'cupy' {missing}")
    return "numba" if missing else "cupy"


def for_backend(backend: str) -> Any:
    return importlib.import_module("cupy") if backend == "cupy" else np


def of(*arrays: object) -> Any:
    """CuPy if any of them is its array, and otherwise NumPy."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy and any(isinstance(array, cupy.ndarray) for array in arrays) else np


def on_host(array: Any) -> Any:
    return array if of(array) is np else array.get()


def special(xp: Any) -> Any:
    return scipy.special if xp is np else importlib.import_module("cupyx.scipy.special")


def free_memory(xp: Any) -> int:
    if xp is np:
        return machine.free_memory()
    return int(xp.cuda.runtime.memGetInfo()[0] + xp.get_default_memory_pool().free_bytes())


def require_memory(xp: Any, size: int, what: str, alternatives: str) -> None:
    if xp is np:
        machine.require_memory(size, what, alternatives)
    elif size > (available := free_memory(xp)):
        raise InputError(
            f"{what} needs {size:,} bytes of GPU memory, and {available:,} are free. {alternatives}"
        )


def threads(xp: Any) -> int:
    """A GPU is fed from the calling thread, since CuPy's current device and stream belong to it."""
    return machine.cores() if xp is np else 1


def shares(xp: Any) -> int:
    """How many times more than a CPU core the device should be given at once."""
    return 1 if xp is np else min(max(free_memory(xp) // _BYTES_IN_A_SHARE, 1), _MOST_SHARES)
