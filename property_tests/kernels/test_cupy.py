"""What the CuPy back end promises beyond the conformance suite."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.model.functions.activations import ACTIVATIONS

from helpers import EVERY_LAYER, assert_close, cnn, fcn, normal


@pytest.mark.parametrize(("net", "shape"), [(EVERY_LAYER, (5, 2)), (fcn("tanh"), (7,))])
def test_the_result_lies_where_the_inputs_do(cupy, net, shape):
    x = normal(3, *shape)
    expected = wl.nngp(net, x, x[:2], backend="numpy")
    assert isinstance(wl.nngp(net, x, backend="cupy"), np.ndarray)
    for second in (x[:2], cupy.asarray(x[:2])):
        assert_close(wl.nngp(net, cupy.asarray(x), second).get(), expected, 1e-12)


def test_bad_inputs_on_the_device(cupy):
    x = normal(3, 5)
    with pytest.raises(wl.InputError, match="on a GPU"):
        wl.nngp(fcn(), cupy.asarray(x), backend="numba")
    for scale, message in ((np.nan, "is NaN"), (1e160, "too large"), (1e-170, "too small")):
        with pytest.raises(wl.InputError, match=message):
            wl.nngp(fcn(), cupy.asarray(x * scale))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_relu_is_right_to_rounding_at_every_angle(cupy, dtype):
    """Its square root is not CUDA's own, and gets arguments from 0 to 1."""
    near = np.geomspace(1e-9, 1, 200)
    angles = np.concatenate([[0, np.pi], near, np.pi - near, np.linspace(1, 2.2, 100)])
    x = np.sqrt(2) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    net = wl.Network(wl.Dense(), wl.Activation("relu"), wl.Dense(weight_var=2))
    expected = (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / np.pi
    found = wl.nngp(net, x[:1], x, backend="cupy", dtype=dtype)[0]
    assert_close(found, expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("weight_free", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_a_seed_gives_the_same_networks_on_the_device(cupy, weight_free, dtype, tolerance):
    keys = {"width": 16, "draws": 5, "seed": 0, "weight_free": weight_free, "dtype": dtype}
    pooled = wl.Network(wl.Conv([2], filter_var=[0.2, 0.8]), wl.MaxPool([2]), wl.Flatten())
    for net in (EVERY_LAYER, pooled):
        x = normal(3, 5, 2)
        found = wl.sample(net, cupy.asarray(x), **keys).get()
        assert_close(found, wl.sample(net, x, **keys), tolerance)
        found = wl.monte_carlo(net, x, backend="cupy", **keys)
        assert_close(found.mean, wl.monte_carlo(net, x, **keys).mean, tolerance)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "atan(x) if -1 < x < 1 else erfc(asinh(x))"])
def test_every_activation_runs_in_finite_networks(cupy, name):
    net, x, keys = cnn(name, depth=1), normal(2, 3, 3, 1), {"width": 4, "draws": 2, "seed": 0}
    assert_close(wl.sample(net, x, backend="cupy", **keys), wl.sample(net, x, **keys), 1e-12)
