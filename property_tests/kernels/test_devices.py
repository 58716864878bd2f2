"""Finding a GPU and sharing it. What takes `cupy` also holds the emulator to a real one."""

import os
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.support import devices, full_gpu

from emulator import device
from helpers import POOLING, assert_close, fcn, normal

DENORMAL = np.float32(1e-39)


@pytest.mark.parametrize(
    ("expression", "kept"),
    [
        ("single * 1e10", False),
        ("single > 0", False),
        ("xp.sqrt(single)", False),
        ("single.astype(float)", False),
        ("double.astype('float32')", False),
        ("(1e10 * double).astype('float32') / 1e10", False),
        ("single.copy()", True),
        ("xp.concatenate([single, single])", True),
        ("single[None] @ xp.ones((1, 1), 'float32')", False),
        ("xp.stack([single, single]) @ xp.ones((1, 2), 'float32')", True),
        ("double * 1e-280", True),
    ],
)
def test_array_operations_flush_float32_denormals(cupy, expression, kept):
    single, double = (cupy.asarray(np.array([DENORMAL], dtype)) for dtype in ("f4", "f8"))
    assert eval(expression, {"xp": cupy, "single": single, "double": double}).get().all() == kept


@pytest.mark.parametrize(("real", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_raw_kernels_flush_float32_denormals_and_have_the_usual_functions(cupy, real, dtype):
    code = f"""
        typedef {real} real;
        struct Pack {{ real value; }};
        extern "C" __global__ void body(real* x) {{ x[0] = x[0] * x[1]; }}
        extern "C" __global__ void head(real* x) {{
            x[1] = log1p(expm1(x[1])) + tan(atan(x[1])) + erf(x[1]) + erfc(x[1]) + rsqrt(x[1]);
        }}
    """
    values = cupy.asarray(np.array([np.finfo(dtype).tiny, 0.25], dtype))
    for name in ("body", "head"):
        cupy.RawModule(code=code).get_function(name)((1,), (1,), (values,), shared_mem=0)
    assert values.get()[0] == (0 if real == "float" else np.finfo(dtype).tiny / 4)
    assert values.get()[1] == pytest.approx(3.5)


def test_the_limit_of_cupys_pool_is_kept_to(emulated, monkeypatch):
    x = normal(12, 12, 12, 1)
    monkeypatch.setattr(device.memory, "used", 2**30)
    monkeypatch.setattr(device.memory, "limit", 2**30 + 2**20)
    assert devices.free_memory(emulated) == 2**20
    assert_close(wl.nngp(POOLING, x), wl.nngp(POOLING, x, backend="numpy"), 1e-12)
    with pytest.raises(wl.InputError, match=r"needs 8,000,000 bytes of GPU memory, and 1,048,576"):
        wl.nngp(fcn(), emulated.asarray(normal(1000, 2)))


def test_the_limit_is_read_from_the_environment(real_cupy):
    program = (
        "import cupy, widelimit as wl; net = wl.Network(wl.Dense());"
        "print(wl.nngp(net, cupy.ones((5000, 2)).get(), backend='cupy').min(), flush=True);"
        "wl.nngp(net, cupy.ones((5000, 2)))"
    )
    limited = os.environ | {"CUPY_GPU_MEMORY_LIMIT": "150000000"}
    ran = subprocess.run([sys.executable, "-c", program], env=limited, capture_output=True)
    assert ran.stdout.split() == [b"1.0"]
    assert b"needs 200,000,000 bytes of GPU memory" in ran.stderr


def test_only_a_full_gpu_is_explained_as_one(cupy):
    explained, held = full_gpu.explained(), weakref.WeakValueDictionary()

    def job():
        held["array"] = array = cupy.empty(10)
        return array, cupy.empty(2**40)

    with pytest.raises(wl.InputError, match=r"GPU ran out of memory.* allocating") as raised:
        explained(job)()
    assert raised.value
    assert not held  # though the error is still about, as it is in a notebook
    with pytest.raises(MemoryError), full_gpu.explained():
        raise MemoryError


def test_other_threads_can_be_given_the_current_gpu_and_stream(cupy):
    def current():
        return cupy.cuda.Device().id, cupy.cuda.get_current_stream()

    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last), cupy.cuda.Stream() as stream, ThreadPoolExecutor(1) as pool:
        assert pool.submit(devices.for_other_threads(cupy, current)).result() == (last, stream)
        assert pool.submit(current).result() != (last, stream)


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Puts a CuPy with the given source on the path, or with None takes CuPy away."""

    def install(source):
        monkeypatch.setitem(sys.modules, "cupy", None)
        monkeypatch.setattr(devices, "what_is_missing", devices.what_is_missing.__wrapped__)
        if source is not None:
            del sys.modules["cupy"]
            (tmp_path / "cupy.py").write_text(source)
            monkeypatch.syspath_prepend(tmp_path)

    return install


NO_CUBLAS = """
class ndarray:
    def __matmul__(self, other):
        raise ImportError("libcublas.so: cannot open shared object file")
ones = zeros = sqrt = asnumpy = lambda *_: ndarray()
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import cupy_backends_of_another_version", "cupy_backends_of_another_version"),
        ("raise OSError('libcuda.so.1 is not there')", "libcuda"),
        ("def sqrt(_): raise RuntimeError('no libnvrtc.so')\nones = len", "libnvrtc"),
        (NO_CUBLAS, "libcublas"),
    ],
    ids=["module", "driver", "nvrtc", "cublas"],
)
def test_auto_says_why_an_installed_cupy_is_not_used(installed, source, cause):
    installed(source)
    with pytest.warns(UserWarning, match=f"'auto' runs on the CPU.*{cause}.*cuda12"):
        assert devices.resolve("auto") == "numba"
    with pytest.raises(wl.InputError, match=cause):
        devices.resolve("cupy")


def test_auto_is_silent_without_cupy(installed):
    installed(None)
    with warnings.catch_warnings(action="error"):
        assert devices.resolve("auto") == "numba"
    with pytest.raises(wl.InputError, match="not installed"):
        devices.resolve("cupy")


def test_a_cupy_that_another_thread_is_still_importing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", ModuleType("cupy"))
    assert wl.nngp(fcn(), [[2.0]], backend="numpy") == pytest.approx(2)
