"""What goes wrong in tools of this kind: NaN, overflow, exhausted memory, silent misreading."""

import collections
import functools
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.runtime import gram
from widelimit.kernels.support import hardware

from helpers import assert_close, cnn, fcn, normal


@pytest.mark.parametrize("activation", ["relu", "erf", "gelu", "sign", "sin", "tanh", "hard_tanh"])
@pytest.mark.parametrize("readout", [wl.Flatten(), wl.GlobalAvgPool()])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.thinned
def test_blank_images_and_patches(backend, activation, readout, dtype):
    x = np.zeros((3, 8, 8, 1))
    x[1, 0, 0], x[2] = 1, normal(8, 8, 1)
    kernel = wl.nngp(cnn(activation, readout), x, backend=backend, dtype=dtype)
    assert (kernel[0] == 0).all()
    assert (np.diag(kernel)[1:] > 0).all()


def test_identical_and_opposite_inputs(backend):
    v = normal(7)
    kernel = wl.nngp(fcn(), [v, v, -v], backend=backend)
    assert_close(kernel[0], np.mean(v**2) * np.array([0.5, 0.5, 0]), 1e-14)


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e150, "float64"), (1e-150, "float64"), (1e17, "f4"), (1e-17, "f4")]
)
def test_extreme_variances_that_fit(backend, scale, dtype):
    x = normal(3, 4, 4, 2)
    kernel = wl.nngp(cnn(), x * scale, backend=backend, dtype=dtype)
    assert_close(kernel / scale**2, wl.nngp(cnn(), x), 50 * np.finfo(dtype).eps)


def test_erf_is_linear_at_tiny_variance(backend):
    x = normal(3, 5)
    kernel = wl.nngp(fcn("erf"), x * 1e-100, backend=backend)
    assert_close(kernel * 1e200, 4 / np.pi * x @ x.T / 5, 1e-14)


@pytest.mark.parametrize(
    ("net", "scale", "dtype", "message"),
    [
        (fcn(), 1e160, "float64", "too large for float64"),
        (fcn(), 1e-170, "float64", "too small for float64"),
        (fcn(), 1e25, "float32", "use float64"),
        (
            fcn(depth=400, weight_var=0.1),
            1,
            "float64",
            r"layer 1\.1 \(dense, pass \d+\).*too small",
        ),
    ],
)
def test_variances_that_do_not_fit(net, scale, dtype, message):
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(net, normal(2, 3) * scale, dtype=dtype)


def test_a_kernel_that_cannot_fit_is_refused_with_its_size():
    x = np.broadcast_to(np.ones(1, np.uint8), (3_000_000, 1))
    with pytest.raises(wl.InputError, match=r"needs 72,000,\d{3},\d{3},\d{3} bytes.*float32"):
        wl.nngp(fcn(), x)


def working_memory(net, x1, x2=None):
    wl.nngp(net, normal(1, *x1.shape[1:]), backend="numba")  # compiles
    tracemalloc.start()
    kernel = wl.nngp(net, x1, x2, backend="numba")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - kernel.nbytes


def test_working_memory_does_not_grow_with_the_inputs(monkeypatch):
    monkeypatch.setattr(gram, "BYTES_IN_A_BLOCK", 2**20)
    monkeypatch.setattr(hardware, "cores", lambda: 1)
    x = normal(2000, 16, 16, 3)
    assert working_memory(cnn(), x, x[:3]) < 1.2 * working_memory(cnn(), x[:200], x[:3])


def test_pooling_never_holds_all_pixel_pairs(monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 1)
    all_pairs = 8 * 64**4
    assert working_memory(cnn(readout=wl.GlobalAvgPool()), normal(1, 64, 64, 3)) < all_pairs / 10


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.full((2, 4, 4, 1), np.nan), "x1[0, 0, 0, 0] is NaN"),
        (np.full((2, 4, 4, 1), np.inf), "is infinite"),
        (np.zeros((0, 4, 4, 1)), "is empty"),
        (np.zeros((2, 4, 4)), "x1[..., None]"),
        (np.zeros(4), "(count, *pixels, channels)"),
        (np.zeros((2, 4, 4, 1), complex), "real numbers"),
        ([[1, 2], [3]], "not a rectangular array"),
        (np.ma.masked_all((2, 4, 4, 1)), "masked"),
    ],
)
def test_bad_inputs(x, message):
    with pytest.raises(wl.InputError, match=re.escape(message)):
        wl.nngp(cnn(), x)


ROW = np.ma.array([1.0, 99.0], mask=[False, True])


@pytest.mark.parametrize(
    "x",
    [
        [ROW, ROW],
        ([1.0, 2.0], ROW),
        [[np.ones(2), np.ones(2)], [np.ones(2), ROW]],
        [[1.0, np.ma.masked]],
        collections.deque([np.ones(2), ROW.astype(int)]),
    ],
)
def test_masked_rows_are_refused_at_any_depth(x):
    net = wl.Network(wl.Flatten(), wl.Dense())
    for run in (wl.nngp, functools.partial(wl.sample, width=2, draws=1, seed=0)):
        with pytest.raises(wl.InputError, match="has masked entries"):
            run(net, x)


def test_masked_rows_of_targets_are_refused():
    with pytest.raises(wl.InputError, match="y has masked entries"):
        wl.posterior(fcn(), normal(2, 3), [ROW, ROW], noise_var=1)


def test_rows_whose_masks_hide_nothing_are_read():
    rows = [np.ma.array([1.0, 3.0], mask=False), np.ma.array([2.0, 0.0])]
    assert_close(wl.nngp(wl.Network(wl.Dense()), rows), [[5, 1], [1, 2]], 1e-15)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"x2": np.ones((2, 5, 5, 1))}, "must agree"),
        ({"backend": "numbaa"}, "Did you mean 'numba'"),
        ({"dtype": "int8"}, "dtype must be"),
    ],
)
def test_bad_arguments(keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(cnn(), np.ones((2, 4, 4, 1)), **keys)


def test_a_valid_filter_larger_than_its_input():
    with pytest.raises(wl.InputError, match=r"layer 1\.1 \(conv, pass 2\).*3x3 filter.*2x2 input"):
        wl.nngp(cnn(padding="valid"), normal(2, 4, 4, 1))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (wl.AvgPool([5]), "layer 2 (avg_pool): its 5 window is larger than its 4 input"),
        (wl.Conv([3], dilation=2, padding="valid"), "its 5 dilated filter is larger than its 4"),
        (wl.Residual(wl.Conv([3], stride=2)), "its layers give 2 pixels and its shortcut 4"),
    ],
)
def test_layers_that_do_not_fit(layer, message):
    net = wl.Network(wl.Dense(), layer, wl.Flatten())
    for run in (wl.nngp, functools.partial(wl.sample, width=2, draws=1, seed=0)):
        with pytest.raises(wl.InputError, match=re.escape(message)):
            run(net, normal(2, 4, 1))


def test_the_relu_slope_at_identical_and_opposite_inputs(backend):
    v = normal(7)
    x, k = [v, v, -v], np.mean(v**2)
    slopes = (wl.ntk(fcn(), x, backend=backend) - wl.nngp(fcn(), x, backend=backend))[0] / k
    assert_close(slopes, [0.5, 0.5, 0], 1e-14)


def test_identical_inputs_stay_identical_through_jumps(backend):
    x = normal(1, 5, 5, 3).repeat(2, axis=0)
    net = cnn("sign", depth=6, bias_var=0.3)
    assert_close(wl.nngp(net, x, backend=backend), np.ones((2, 2)), 1e-13)
    with pytest.raises(wl.InputError, match="NTK is infinite"):
        wl.ntk(net, x, backend=backend)


def test_dropout_scales_only_an_input_with_itself(backend):
    net, x = wl.Network(wl.Dense(), wl.Dropout(0.75)), np.ones((2, 1))
    assert_close(wl.nngp(net, x, backend=backend), [[4, 1], [1, 4]], 1e-15)
    assert_close(wl.nngp(net, x, x.copy(), backend=backend), [[4, 1], [1, 4]], 1e-15)
    assert_close(wl.nngp(net, x, x[:1], backend=backend), [[1], [1]], 1e-15)


def test_any_real_array_is_read_as_its_values():
    x = np.random.default_rng(0).integers(256, size=(3, 4, 4, 2))
    expected = wl.nngp(cnn(), x.astype(float))
    for same in (x.astype(np.uint8), x.astype(">f2"), np.asfortranarray(x), x.tolist()):
        assert (wl.nngp(cnn(), same) == expected).all()


def test_importing_compiles_nothing_and_opens_no_gpu():
    code = "import sys, widelimit; print(sorted({'numba', 'cupy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_the_command_needs_no_extra_and_a_missing_one_is_named():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['torch', 'dask', 'zarr', 'sklearn']))"
    code = f"{hidden}; import widelimit.cli; import widelimit.torch"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.strip().endswith("pip install '.[torch]'")
