"""A stand-in for CuPy and a GPU, which runs the generated CUDA source on the CPU."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special

from widelimit.kernels import devices

from . import arrays, kernels

# Only names that CuPy has too.
_SHARED = """
    abs arange arccos arcsin arcsinh arctan argsort ascontiguousarray broadcast_to clip concatenate
    cos cosh equal exp expm1 flatnonzero frexp full_like greater greater_equal isfinite isnan less
    less_equal log log1p log2 logaddexp logical_and logical_not logical_or maximum minimum nonzero
    not_equal ones sign sin sinh sqrt square stack take tanh tile tri where zeros zeros_like
"""

# Few threads, and no power of 2, so that tests are quick and every loop has a remainder.
device = {"MaxThreadsPerBlock": 3, "MaxSharedMemoryPerBlockOptin": 2**16, "MultiProcessorCount": 1}
memory = SimpleNamespace(free=2**31)

cupy, special = ModuleType("cupy"), ModuleType("cupyx.scipy.special")
vars(special).update(
    {name: arrays.lifted(getattr(scipy.special, name)) for name in ("erf", "erfc")}
)
vars(cupy).update({name: arrays.lifted(getattr(np, name)) for name in _SHARED.split()})
vars(cupy).update(
    ndarray=arrays.ndarray,
    asarray=arrays.asarray,
    asnumpy=arrays.ndarray.get,
    empty=arrays.empty,
    empty_like=lambda array: arrays.empty(array.shape, array.dtype),
    finfo=np.finfo,
    inf=np.inf,
    nan=np.nan,
    linalg=SimpleNamespace(cholesky=arrays.lifted(np.linalg.cholesky)),
    RawModule=lambda *, code: SimpleNamespace(
        get_function=lambda name: kernels.Kernel(code, name, device)
    ),
    get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
    cuda=SimpleNamespace(
        Device=lambda: SimpleNamespace(attributes=dict(device)),
        get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
        runtime=SimpleNamespace(memGetInfo=lambda: (memory.free, memory.free)),
    ),
)


def install(monkeypatch):
    """From now on this machine seems to have a GPU."""
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, special.__name__, special)
    monkeypatch.setattr(devices, "what_is_missing", lambda: None)
    arrays.copied_to_host.clear()
    kernels.launches.clear()
