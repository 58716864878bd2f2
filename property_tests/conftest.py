import ctypes
import functools
import gc
import os
import shutil
import sys
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from widelimit.cli import main
from widelimit.kernels.runtime import kept
from widelimit.kernels.support import devices

import emulator
import thinning

# SymPy and Numba make millions of objects, and at the usual threshold collecting takes 5% of a run.
gc.set_threshold(50_000, 10, 10)

# Idle threads of OpenMP and OpenBLAS spin, on a core that another of xdist's workers needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# Numba colours the message of every typing rule that it tries in vain.
os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")

# No deadlines: the first example to use a rule compiles it.
_common = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=24, derandomize=True, **_common)
settings.register_profile("deep", max_examples=1000, derandomize=False, **_common)
settings.load_profile("quick")

# `make test-quick` runs the doctests, and the first case on each back end of every test in these
# files. They are the ones that compile little and draw few networks.
QUICK = {
    *("model_file", "pitfalls", "reference", "symbolic", "propagation"),
    *("cupy", "devices", "machine", "memory"),
    *("posterior", "scales", "store", "given_kernels", "gradient_descent"),
    *("statistics", "pytorch_reading", "decide", "findings", "promises"),
    *("data", "images", "tables", "kernel_command"),
}


def pytest_addoption(parser):
    parser.addoption("--emulate-gpu", action="store_true", help="even where a GPU works")
    parser.addoption(
        "--suite-report",
        type=Path,
        help="a folder with r.json, r.html and out.txt from a passing run of the quick suite",
    )


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    first_cases, products = {}, defaultdict(list)
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "cupy" or {"cupy", "real_cupy", "torch_gpu"} & set(item.fixturenames):
            item.add_marker("gpu")
        if isinstance(item, pytest.DoctestItem) or item.path.stem.removeprefix("test_") in QUICK:
            first_cases.setdefault((item.nodeid.partition("[")[0], backend), item)
        if item.path.stem.startswith("test_planted_"):
            item.add_marker("planted")
        if item.get_closest_marker("thinned"):
            products[item.nodeid.partition("[")[0]].append(item)
    for item in first_cases.values():
        item.add_marker("quick")
    for cases in products.values():
        for item in thinning.left_out(cases):
            item.add_marker("deep")


def pytest_collection_finish():
    """The libraries and the tests live to the end, so the garbage collector need not walk them."""
    gc.collect()
    gc.freeze()


def _in_a_large_frame(call):
    """Leaves half a megabyte of Python's stack free, in one piece, for the frames of `call`.

    CPython maps that stack 16 kB at a time, and unmaps a piece as soon as it is left. Recursion in
    SymPy and Numba crosses such an edge millions of times. A larger frame gets the next power of 2.
    """
    return call()


_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**16)


def pytest_itemcollected(item):
    item.runtest = functools.partial(_in_a_large_frame, item.runtest)


def _forgetting_plans(change):
    @functools.wraps(change)
    def changed(*arguments, **keys):
        kept.forget()
        return change(*arguments, **keys)

    return changed


# A patch may change what is compiled, and a plan that was kept would hide that.
for _name in ("setattr", "setitem", "undo"):
    setattr(pytest.MonkeyPatch, _name, _forgetting_plans(getattr(pytest.MonkeyPatch, _name)))


@pytest.fixture(autouse=True)
def _fresh_plans():
    kept.forget()


@pytest.fixture
def emulated(monkeypatch):
    if not shutil.which("c++"):
        pytest.skip("emulating a GPU needs a C++ compiler")
    emulator.install(monkeypatch)
    return emulator.cupy


@pytest.fixture
def cupy(request):
    """CuPy itself where a GPU works, and the emulator elsewhere."""
    if request.config.getoption("--emulate-gpu") or devices.what_is_missing():
        return request.getfixturevalue("emulated")
    return devices.for_backend("cupy")


@pytest.fixture
def real_cupy():
    if missing := devices.what_is_missing():
        pytest.skip(f"only a real GPU can show this, and that {missing}")
    return devices.for_backend("cupy")


@pytest.fixture(scope="session")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc-cu12")
    except metadata.PackageNotFoundError:
        pytest.skip("NVRTC comes with the test extra on Linux")
    return ctypes.CDLL(next(f.locate() for f in files if f.name.startswith("libnvrtc.so")))


@pytest.fixture
def torch_gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return "cuda"


@pytest.fixture(params=["numpy", "numba", "cupy"])
def backend(request):
    """Every test that takes this is part of the back ends' conformance suite."""
    if request.param == "cupy":
        request.getfixturevalue("cupy")
    return request.param


@pytest.fixture
def widelimit(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["widelimit", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
