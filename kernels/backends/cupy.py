"""The NumPy back end's generated functions, run on a GPU by CuPy."""

import functools
import math
from typing import Any

import numpy as np

from widelimit.kernels.backends import numpy
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan

_TEMPORARIES = 32  # arrays of one tile's size that may be alive at once, with room to spare
_LARGEST_TILE = 256


@functools.cache
def what_is_missing() -> str | None:
    """Why this back end cannot run here, or None if it can."""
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


class Runner(numpy.Runner):
    def __init__(self, plan: Plan, dtype: np.dtype) -> None:
        import cupy

        super().__init__(plan, dtype)
        self.xp, self.threads = cupy, 1
        free, _ = cupy.cuda.runtime.memGetInfo()
        pairs = free // (_TEMPORARIES * dtype.itemsize * math.prod(plan.input_shape))
        self.tile = min(max(1, math.isqrt(pairs)), _LARGEST_TILE)

    def to_host(self, array: Any) -> Array:
        return np.asarray(self.xp.asnumpy(array))
