"""What a first call has to load and to compile, and what the next call can use again."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.backends import runner
from widelimit.kernels.compiler import plan as plans
from widelimit.kernels.runtime import gram, kept, variances
from widelimit.kernels.runtime.sides import sides_of

from emulator import device
from helpers import assert_close, cnn, fcn, normal


def loaded_by(code, **environment):
    """The modules that a new process has at its end."""
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules))\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return set(done.stdout.split())


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_imports_no_mathematics(flag):
    loaded = loaded_by(f"sys.argv.append('{flag}'); from widelimit.cli import main; main()")
    assert "typer" in loaded
    assert not loaded & {"numpy", "sympy", "scipy"}


def test_a_small_kernel_compiles_nothing(tmp_path):
    code = """
import numpy as np, widelimit as wl
net = wl.Network(wl.Repeat(8, wl.Conv((3, 3)), wl.Activation("relu")), wl.Flatten())
x = np.random.default_rng(0).normal(size=(3, 28, 28, 1))
wl.ntk(net, x)
wl.posterior(net, x, [1, 2, 3], noise_var=1).predict(x[:1])
"""
    loaded = loaded_by(code, WIDELIMIT_CACHE=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert "sympy" in loaded
    assert "numba" not in loaded
    assert not any(tmp_path.iterdir())


def test_a_cluster_that_starts_after_the_import_takes_no_threads_from_its_client():
    code = """
import os
os.environ.pop("OMP_NUM_THREADS", None)
import widelimit
os.environ["OMP_NUM_THREADS"] = "1"
from widelimit.kernels.support import hardware
assert hardware._OPENMP_THREADS > 1
"""
    assert "widelimit._public" not in loaded_by(code)


def test_the_public_names_are_there_to_be_found():
    code = """
import widelimit
assert "nngp" in dir(widelimit)
assert not hasattr(widelimit, "nngpp")
from widelimit import *
assert Dense is widelimit.Dense
"""
    assert "widelimit._public" in loaded_by(code)


@pytest.mark.parametrize(
    ("net", "shape", "is_small"),
    [
        (fcn(depth=8), (100, 784), True),
        (fcn(depth=8), (1000, 784), False),
        (cnn(depth=8), (10, 28, 28, 1), True),
        (cnn("tanh", depth=8), (10, 28, 28, 1), False),
        (cnn(readout=wl.GlobalAvgPool()), (2, 28, 28, 1), False),
        (wl.Network(wl.Recurrent("erf"), wl.LastStep()), (5, 8, 2), True),
        (wl.Network(wl.Recurrent("erf"), wl.LastStep()), (5, 500, 2), False),
    ],
)
def test_which_jobs_are_small(net, shape, is_small):
    assert gram.is_small(net, sides_of(net, normal(*shape), None)) == is_small


def test_a_back_end_that_is_named_is_kept_to():
    with mock.patch.object(runner, "module", wraps=runner.module) as module:
        wl.nngp(fcn(), normal(2, 3), backend="numba")
    assert {call.args for call in module.call_args_list} == {("numba",)}


def test_the_next_call_makes_no_plan_and_no_runner(backend):
    x = normal(6, 4, 4, 1)
    wl.ntk(cnn(), x[:3], backend=backend)
    expected = wl.ntk(cnn(), x[2:], backend="numpy")
    refused = {"side_effect": AssertionError, "autospec": True}
    with (
        mock.patch.object(plans.Plan, "__init__", **refused),
        mock.patch.object(runner.module(backend).RUNNER, "__init__", **refused),
    ):
        assert_close(wl.ntk(cnn(), x[2:], backend=backend), expected, 1e-12)


def test_the_tables_of_large_inputs_are_not_kept():
    wl.nngp(cnn(depth=1), normal(1, 512, 512, 1), backend="numpy")
    assert plans.kept_plan.cache_info().currsize == kept._runner.cache_info().currsize == 0


def test_jobs_on_threads_share_a_plan():
    net, x = cnn(readout=wl.GlobalAvgPool()), normal(8, 2, 5, 5, 1)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(wl.ntk, net, backend="numba"), x))
    assert_close(np.array(found), [wl.ntk(net, each, backend="numpy") for each in x], 1e-12)


def test_a_kept_plan_does_not_serve_other_variances_or_values():
    x = normal(4, 3)
    for scale, weight_var in [(0.1, 1), (9, 1), (9, 2), (0.1, 1)]:
        found = wl.nngp(fcn("tanh", weight_var=weight_var), scale * x)
        q = weight_var * scale**2 * np.mean(x[0] ** 2)
        assert found[0, 0] == pytest.approx(wl.derive("tanh").quadrature(q, q, q).value, rel=1e-9)


def test_each_gpu_has_a_runner_of_its_own(emulated):
    made = mock.Mock(wraps=runner.module("cupy").RUNNER)
    with mock.patch.object(runner.module("cupy"), "RUNNER", made):
        for number in (0, 1, 0):
            device.places.clear()
            with emulated.cuda.Device(number):
                wl.nngp(cnn(), normal(2, 4, 4, 1), backend="cupy")
            assert {gpu for gpu, _ in device.places} == {number}
    tables = [key[1] for known in variances._known.values() for key in known if key[0] is emulated]
    assert {gpu for gpu, _ in tables} == {0, 1}
    assert made.call_count == 2
