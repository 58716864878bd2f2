"""A stand-in for CuPy and a GPU, which runs the generated CUDA source on the CPU."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.special

from widelimit.kernels.support import devices

from . import arrays, device, kernels

# Only names that CuPy has too.
_COPYING = """
    arange ascontiguousarray broadcast_arrays broadcast_to concatenate diag diagonal eye full
    full_like linspace moveaxis ones ones_like repeat stack take take_along_axis tile tri
    where zeros zeros_like
"""
_COMPUTING = """
    abs all any arccos arccosh arcsin arcsinh arctan arctan2 arctanh argsort cbrt ceil clip copysign
    cos cosh count_nonzero cumprod cumsum einsum equal exp exp2 expm1 flatnonzero floor fmax fmin
    frexp greater greater_equal hypot isfinite isinf isnan ldexp less less_equal log log10 log1p
    log2 logaddexp logical_and logical_not logical_or max maximum min minimum multiply
    nan_to_num nonzero not_equal outer power reciprocal rint searchsorted sign signbit sin sinc sinh
    sort sqrt square sum tan tanh unique bincount
"""
_SPECIAL = """
    erf erfc erfcinv erfcx erfinv expit expm1 exprel gamma gammaln log1p log_expit log_ndtr logit
    logsumexp ndtr ndtri
"""


def _module(name, source, computing):
    module = ModuleType(name)
    vars(module).update({n: arrays.computing(getattr(source, n)) for n in computing.split()})
    return module


special = _module("cupyx.scipy.special", scipy.special, _SPECIAL)
sparse = ModuleType("cupyx.scipy.sparse")
sparse.csr_matrix = arrays.csr_matrix
cupy = _module("cupy", np, _COMPUTING)
vars(cupy).update({name: arrays.copying(getattr(np, name)) for name in _COPYING.split()})
vars(cupy).update(
    ndarray=arrays.ndarray,
    asarray=arrays.asarray,
    asnumpy=arrays.ndarray.get,
    empty=arrays.empty,
    matmul=arrays.matmul,
    empty_like=lambda array: arrays.empty(array.shape, array.dtype),
    finfo=np.finfo,
    inf=np.inf,
    nan=np.nan,
    pi=np.pi,
    linalg=SimpleNamespace(cholesky=arrays.copying(np.linalg.cholesky)),
    RawModule=lambda *, code: SimpleNamespace(get_function=lambda name: kernels.Kernel(code, name)),
    get_default_memory_pool=lambda: device.pool,
    cuda=SimpleNamespace(
        Device=device.Device,
        Stream=device.Stream,
        get_current_stream=device.get_current_stream,
        memory=SimpleNamespace(OutOfMemoryError=device.OutOfMemoryError),
        runtime=device.runtime,
    ),
)


def install(monkeypatch):
    """From now on this machine seems to have a GPU."""
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda.memory", cupy.cuda.memory)
    monkeypatch.setitem(sys.modules, special.__name__, special)
    monkeypatch.setitem(sys.modules, sparse.__name__, sparse)
    monkeypatch.setattr(devices, "what_is_missing", lambda: None)
    arrays.copied_to_host.clear()
    device.places.clear()
    kernels.launches.clear()
