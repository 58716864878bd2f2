"""The NumPy back end's walk over the planes, on a GPU, with each step as one CUDA kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widelimit.kernels.backends import arrays, cuda_source, numpy
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Placed, Plan
from widelimit.kernels.steps import Step

_TEMPORARIES = 64  # arrays of one tile's size that may be alive at once, with room to spare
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


def source(placed: Placed, dtype: np.dtype) -> str:
    kernel = cuda_source.kernel(placed.step, dtype)
    if kernel:
        return kernel.source
    lines = [
        "A long sum, which CuPy runs as array code:",
        *numpy.source(placed, dtype).splitlines(),
    ]
    return "".join(f"// {line}\n" for line in lines)


@functools.cache
def _compiled(kernel: cuda_source.Kernel, dtype: np.dtype, cupy: Any) -> Any:
    return cupy.ElementwiseKernel(
        ", ".join(f"{dtype.name} {name}" for name in kernel.arguments),
        f"{dtype.name} out",
        f"out = widelimit_step({', '.join(kernel.arguments)})",
        "widelimit_kernel",
        preamble=kernel.source,
    )


class Runner(numpy.Runner):
    def __init__(self, plan: Plan) -> None:
        import cupy

        super().__init__(plan)
        self.xp, self.threads = cupy, 1
        free, _ = cupy.cuda.runtime.memGetInfo()
        pairs = free // (_TEMPORARIES * plan.dtype.itemsize * max(plan.slots, default=1))
        self.tile = min(max(1, math.isqrt(pairs)), _LARGEST_TILE)

    def apply(self, step: Step, window: Sequence[Any], other: Any, left: Any, right: Any) -> Any:
        dtype = self.plan.dtype
        kernel = cuda_source.kernel(step, dtype)
        if kernel is None:
            return arrays.apply(step, window, other, left, right, self.xp)
        named = {"k12": window[0], "window": window, "other": other, "left": left, "right": right}
        named |= {name: np.array(value, dtype)[()] for name, value in step.constants.items()}
        values = (named[name] if at is None else named[name][at] for name, at in kernel.reads)
        return _compiled(kernel, dtype, self.xp)(*values)

    def to_host(self, array: Any) -> Array:
        return np.asarray(self.xp.asnumpy(array))
