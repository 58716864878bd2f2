"""The source that users read, and the CuPy back end with its CUDA compiled for the CPU."""

import ast
import ctypes
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.backends import cupy

from helpers import assert_close, normal

NET = wl.Network(
    wl.Conv([3], bias_var=0.1),
    wl.Residual(wl.Activation("relu"), wl.Local([2])),
    wl.LayerNorm(),
    wl.Activation("hard_tanh"),
    wl.Dropout(0.2),
    wl.AvgPool([6], stride=2, padding="same"),  # too long a sum for a CUDA kernel's arguments
    wl.GlobalAvgPool(),
    wl.Dense(),
    wl.Activation("tanh"),
    wl.Dense(),
    wl.Activation("gelu"),
)
X = normal(3, 5, 2)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_python_source_names_every_layer(backend):
    source = wl.generated_source(NET, X, backend=backend, ntk=True)
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    assert len({function.name for function in functions}) == len(functions) > 10
    assert "layer 2.1 (relu): K' = step" in source


def test_the_numpy_source_runs():
    module = {}
    exec(wl.generated_source(wl.Network(wl.Dense()), [[1.0]], backend="numpy"), module)
    assert module["step1"](3.0, None, None, None, None, bias_var=1, weight_var=2) == 7


needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


def compile_as_cpp(source, folder):
    path = folder / f"{len(list(folder.iterdir()))}.cpp"
    path.write_text(f"#include <math.h>\n#define __device__\n{source}")
    subprocess.run(["c++", "-shared", "-fPIC", path, "-o", path.with_suffix(".so")], check=True)
    return ctypes.CDLL(path.with_suffix(".so"))


@needs_compiler
def test_the_cuda_source_compiles_without_a_gpu(tmp_path):
    source = wl.generated_source(NET, X, backend="cuda", dtype="float32")
    assert source.count("__device__ float step") > 10
    compile_as_cpp(source, tmp_path)


@needs_compiler
def test_the_cupy_back_end_on_a_stand_in(tmp_path, monkeypatch):
    def elementwise(inputs, output, operation, name, preamble):
        names = [parameter.split()[1] for parameter in inputs.split(",")]
        loads = "".join(f"double {n} = in[{k} * count + i];" for k, n in enumerate(names))
        loop = (
            f"for (long i = 0; i < count; i++) {{ {loads} double out; {operation}; to[i] = out; }}"
        )
        source = f'{preamble} extern "C" void run(long count, double *in, double *to) {{ {loop} }}'
        library = compile_as_cpp(source, tmp_path)

        def call(*arguments):
            assert all(argument.dtype == np.float64 for argument in arguments)  # as CuPy demands
            values = np.array(np.broadcast_arrays(*arguments), order="C")
            out = np.empty(values.shape[1:])
            library.run(ctypes.c_long(out.size), values.ctypes, out.ctypes)
            return out

        return call

    stand_in = types.ModuleType("cupy")
    for name in ("asarray", "take", "zeros", "sum", "full_like"):
        setattr(stand_in, name, getattr(np, name))
    stand_in.asnumpy, stand_in.ElementwiseKernel = np.asarray, elementwise
    stand_in.cuda = types.SimpleNamespace(
        runtime=types.SimpleNamespace(memGetInfo=lambda: (2**30, 0))
    )
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    monkeypatch.setattr(cupy, "what_is_missing", lambda: None)
    assert_close(wl.nngp(NET, X, backend="cupy"), wl.nngp(NET, X, backend="numpy"), 1e-12)
    assert_close(wl.ntk(NET, X, backend="cupy"), wl.ntk(NET, X, backend="numpy"), 1e-7)
