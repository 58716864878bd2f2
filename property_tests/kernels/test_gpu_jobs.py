"""Whole jobs on a GPU that flushes denormals, fills up, or is not the first."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.runtime.covariance import InputRange
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices

from emulator import device
from helpers import POOLING, assert_close, cnn, fcn, normal

SMALL = {
    "pooled": (cnn(readout=wl.GlobalAvgPool(), depth=1), 1e-17 * normal(2, 12, 12, 1)),
    "flattened": (cnn(depth=1), 1e-18 * normal(2, 12, 12, 1)),
    "dense": (fcn("erf"), 4e-19 * normal(20, 30)),
    "small weights": (
        wl.Network(wl.Conv([1], weight_var=1e-35), wl.GlobalAvgPool(), wl.Dense(weight_var=1e20)),
        1 + normal(2, 50, 1),
    ),
    "one small input": (fcn(), normal(9, 30) * np.array([[1]] + [[4e-19]] * 8)),
}


@pytest.mark.parametrize("case", SMALL)
@pytest.mark.parametrize("function", [wl.nngp, wl.ntk])
def test_float32_is_right_near_denormals(cupy, function, case):
    net, x = SMALL[case]
    expected = function(net, x, backend="numpy")
    scales = np.sqrt(np.outer(*[np.diag(expected)] * 2))
    found = function(net, cupy.asarray(x), dtype="float32").get()
    assert found.dtype == np.float32
    assert_close(found / scales, expected / scales, 1e-5)


def test_a_denormal_entry_survives_rounding_to_float32(cupy):
    x = cupy.asarray(1e-18 * np.array([[1, 0], [1e-4, 1]]))
    found = wl.nngp(wl.Network(wl.Dense()), x, dtype="float32").get()
    assert float(found[0, 1]) == pytest.approx(5e-41, rel=1e-4, abs=0)


def test_tiles_and_variances_are_right_near_denormals(cupy):
    net, x = SMALL["pooled"]
    covariance, expected = covariance_of(net, "cupy", "float32"), wl.nngp(net, x, backend="numpy")
    assert_close(covariance.block(InputRange(x), InputRange(x), 0), expected, 1e-5)
    assert_close(covariance.diagonal(InputRange(x), progress=False), np.diag(expected), 1e-5)


@pytest.mark.parametrize(("gain", "message"), [(1e-20, "too small"), (1e37, "too large")])
def test_a_kernel_that_float32_cannot_hold_is_still_refused(cupy, gain, message):
    net = wl.Network(wl.Dense(), wl.Activation("relu"), wl.Repeat(3, wl.Dense(weight_var=gain)))
    with pytest.raises(wl.InputError, match=f"{message} for float32"):
        wl.nngp(net, 1e-17 * normal(2, 3), backend="cupy", dtype="float32")


def test_float32_networks_are_right_on_small_inputs(cupy):
    x, keys = normal(3, 6, 6, 1), {"width": 8, "draws": 4, "seed": 0, "dtype": "float32"}
    net = cnn(readout=wl.GlobalAvgPool())
    found = wl.monte_carlo(net, 1e-17 * x, backend="cupy", **keys).mean
    assert_close(1e34 * found, wl.monte_carlo(net, x, **keys).mean, 1e-5)


DRAWN = {"width": 4, "draws": 600, "seed": 0}


@pytest.mark.parametrize(
    "job",
    [
        lambda x: wl.nngp(POOLING, x),
        lambda x: wl.posterior(POOLING, x, x[:, 0, 0, 0], noise_var=1),
        lambda x: wl.sample(POOLING, x, backend="cupy", **DRAWN),
        lambda x: wl.monte_carlo(POOLING, x, backend="cupy", **DRAWN),
        lambda x: wl.posterior(
            wl.RandomNetworks(POOLING, **DRAWN), x, x[:, 0, 0, 0], noise_var=1, backend="cupy"
        ),
        lambda x: wl.check_kernel(POOLING, x, np.eye(3), seed=0, backend="cupy"),
    ],
    ids=["nngp", "posterior", "sample", "monte_carlo", "networks", "check_kernel"],
)
def test_memory_that_another_program_takes_midway(emulated, monkeypatch, job):
    monkeypatch.setattr(devices, "free_memory", lambda xp: 2**31)
    monkeypatch.setattr(device.memory, "free", 100)
    with pytest.raises(wl.InputError, match="the GPU ran out of memory"):
        job(normal(3, 6, 6, 1))


def test_threads_keep_to_the_current_gpu_and_stream(emulated):
    x, networks = normal(4, 6, 6, 1), wl.RandomNetworks(POOLING, **DRAWN)
    with emulated.cuda.Device(2), emulated.cuda.Stream() as stream:
        for net in (POOLING, networks):
            fitted = wl.posterior(net, x, x[:, 0, 0, 0], noise_var=1, backend="cupy", threads=2)
            assert fitted.predict(x[:1] / 2).variance > 0
        wl.monte_carlo(POOLING, x, backend="cupy", threads=2, **DRAWN)
    assert device.places == {(2, stream)}
