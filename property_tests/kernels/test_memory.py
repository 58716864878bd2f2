"""Large jobs run in bounded memory, or are refused before they allocate."""

import contextlib
import functools
import re
import tracemalloc
import types

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels import exact
from widelimit.kernels.compiler import graph, stages
from widelimit.kernels.inference import forecast, tiles
from widelimit.kernels.recursion import geometry
from widelimit.kernels.runtime import kept, memory
from widelimit.kernels.support import hardware

from helpers import POOLING, assert_close, cnn, fcn, normal

RELU, MEGABYTE = wl.Activation("relu"), 2**20


def pooled(*filter_size, **keys):
    return wl.Network(wl.Conv(filter_size, **keys), RELU, wl.GlobalAvgPool())


def ones(*shape):
    return np.broadcast_to(1.0, shape)


@contextlib.contextmanager
def traced():
    """Gives a function that tells the peak so far."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def posterior(net, x):
    return wl.posterior(net, x, ones(len(x)), noise_var=1)


KERNELS = [wl.nngp, wl.ntk, posterior]
FINITE = [functools.partial(run, width=4, draws=2, seed=0) for run in (wl.sample, wl.monte_carlo)]


@pytest.mark.parametrize(
    ("net", "shape"),
    [
        pytest.param(fcn(), (1200, 50), id="many vectors"),
        pytest.param(fcn(), (4, 200_000), id="long vectors"),
        pytest.param(cnn(), (60, 16, 16, 3), id="many images"),
        pytest.param(cnn(), (2, 150, 150, 3), id="large images"),
        pytest.param(cnn(), (4, 12, 12, 300), id="many channels"),
        pytest.param(cnn(depth=30), (3, 32, 32, 1), id="many layers"),
        pytest.param(cnn("tanh"), (2, 48, 48, 1), id="a series"),
        pytest.param(POOLING, (12, 12, 12, 1), id="pooling in stages"),
        pytest.param(pooled(3), (1, 300, 1), id="a pooled signal"),
        pytest.param(wl.Network(wl.Conv([65]), wl.Flatten()), (2, 5000, 1), id="a long filter"),
    ],
)
@pytest.mark.parametrize(("kernel", "backend"), [(wl.nngp, "numpy"), (wl.ntk, "numba")])
def test_the_estimate_bounds_the_peak_closely(monkeypatch, net, shape, kernel, backend):
    estimates, estimate = [], memory.working_bytes

    def recorded(*arguments):
        estimates.append(estimate(*arguments))
        return estimates[-1]

    monkeypatch.setattr(memory, "working_bytes", recorded)
    run = functools.partial(kernel, net, normal(*shape), backend=backend, threads=2)
    run()  # compiles
    kept.forget()
    with traced() as peak:
        working = -run().nbytes + peak()
    # Two threads may happen never to peak together, and the reference's arrays are counted roughly.
    assert working <= estimates[-1] <= {"numba": 6, "numpy": 12}[backend] * working


@pytest.mark.parametrize(
    ("net", "shape", "width", "draws"),
    [
        pytest.param(fcn(), (300, 20), 32, 130, id="many vectors"),
        pytest.param(fcn(depth=2), (64, 10), 800, 20, id="many wide networks"),
        pytest.param(cnn(), (1, 100, 100, 3), 8, 1, id="a large image"),
        pytest.param(POOLING, (6, 12, 12, 1), 16, 8, id="pooling"),
        pytest.param(
            wl.Network(wl.Dense(), wl.Activation("gelu"), wl.Dropout(0.1), wl.GlobalAvgPool()),
            *((1, 30_000, 1), 16, 1),
            id="dropout on a long signal",
        ),
    ],
)
@pytest.mark.parametrize(("run", "dtype"), [(wl.sample, "float64"), (wl.monte_carlo, "float32")])
def test_finite_networks_ask_for_what_they_use(monkeypatch, net, shape, width, draws, run, dtype):
    asked, x = [], normal(*shape)
    run(net, x[:1], width=2, draws=1, seed=0, dtype=dtype)  # compiles
    monkeypatch.setattr(hardware, "require_memory", lambda size, *_: asked.append(size))
    with traced() as peak:
        run(net, x, width=width, draws=draws, seed=0, dtype=dtype, threads=1)
        assert peak() <= sum(asked) <= 5 * peak()


@pytest.mark.parametrize("run", [wl.sample, wl.monte_carlo])
def test_draws_without_end_are_refused(run):
    with pytest.raises(wl.InputError, match=r"more than the limit of .* operations"):
        run(fcn(), [[1.0]], width=4, draws=10**18, seed=0)


def test_a_job_shrinks_to_the_free_memory(monkeypatch):
    x, free = normal(300, 16, 16, 3), 8 * MEGABYTE
    with traced() as peak:
        expected = wl.nngp(cnn(), x, backend="numba", threads=4)
        assert peak() > free
    monkeypatch.setattr(hardware, "free_memory", lambda: free)
    with traced() as peak:
        kernel = wl.nngp(cnn(), x, backend="numba", threads=4)
        assert peak() < free
    assert_close(kernel, expected, 1e-14)


def test_the_forecast_counts_the_tables_of_a_long_signal(monkeypatch, capsys):
    covariance, x = exact.Exact(pooled(3), "numba", np.dtype(float)), normal(1, 2000, 1)
    used = types.SimpleNamespace(rss=0, vms=0, data=0)
    monkeypatch.setattr(forecast.psutil.Process, "memory_info", lambda _: used)
    forecast.announce([tiles.Tiles.of(covariance, x, None, tiles.Resources(threads=2))], 0)
    assert re.search(r", [12]\d\d\.\d MB of memory", capsys.readouterr().err)


class Enough(Exception):
    pass


@pytest.mark.parametrize(
    ("net", "length"),
    [
        (pooled(3), 20_000),
        (wl.Network(wl.Conv([3]), RELU, wl.AvgPool([4]), wl.GlobalAvgPool()), 6000),
    ],
)
def test_a_long_pooled_signal_holds_few_planes(monkeypatch, net, length):
    """All parts are alike, so the job is stopped once its queues have filled."""
    parts = stages.Route.parts

    def first_parts(route):
        yield from (part for _, part in zip(range(16), parts(route), strict=False))
        raise Enough

    monkeypatch.setattr(stages.Route, "parts", first_parts)
    with traced() as peak:
        with pytest.raises(Enough):
            wl.nngp(net, normal(1, length, 1), backend="numba", threads=2)
        assert peak() < 250 * MEGABYTE


@pytest.mark.parametrize("run", KERNELS)
@pytest.mark.parametrize(
    ("net", "shape"),
    [
        (pooled(3), (1, 120_000, 1)),
        (pooled(3), (1, 2**24, 1)),
        (pooled(3, 3), (1, 4096, 4096, 1)),
        (pooled(3, 3), (1, 200_000, 2, 1)),
        (pooled(3, 3, 3), (1, 256, 256, 256, 1)),
        (wl.Network(wl.Conv([3]), RELU, wl.AvgPool([2]), wl.GlobalAvgPool()), (1, 200_000, 1)),
    ],
)
def test_work_without_end_is_refused_before_it_allocates(run, net, shape):
    with traced() as peak:
        with pytest.raises(wl.InputError, match=r"operations or more; the limit is.*monte_carlo"):
            run(net, np.broadcast_to(np.uint8(1), shape))
        assert peak() < 50 * MEGABYTE


def test_a_window_whose_one_plane_has_no_end_is_refused():
    pool = wl.AvgPool([128, 512], stride=1, padding="circular")
    net = wl.Network(wl.Dense(), pool, wl.Flatten())
    with pytest.raises(wl.InputError, match=r"one offset.*smaller inputs, filters or pooling"):
        wl.nngp(net, normal(1, 8, 8, 1), backend="numba")


@pytest.mark.parametrize("run", KERNELS + FINITE)
@pytest.mark.parametrize("shape", [(1, 10**11), (10**3, 10**8), (10**5, 10**6), (10**11, 1)])
def test_a_broadcast_array_of_too_many_values_is_refused(run, shape):
    with pytest.raises(wl.InputError, match="a view that repeats its values, 100,000,000,000"):
        run(fcn(), ones(*shape))


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (fcn(), ones(1, 10**10)),
        (fcn(), ones(10**9, 1)),
        (fcn(), [[1.0] * 10**5] * 10**5),
        (cnn(), np.broadcast_to(np.uint8(1), (1, 4096, 4096, 1))),
        (wl.Network(wl.Conv([4001]), wl.Flatten()), ones(1, 10**6, 1)),
    ],
)
@pytest.mark.parametrize("run", KERNELS + FINITE)
def test_what_cannot_fit_is_refused_before_it_allocates(monkeypatch, run, net, x):
    monkeypatch.setattr(hardware, "free_memory", lambda: 10**9)
    with traced() as peak:
        with pytest.raises(wl.InputError, match=r"needs [\d,]+ bytes of memory"):
            run(net, x)
        assert peak() < 50 * MEGABYTE


def test_a_nan_is_found_in_a_row_longer_than_a_piece():
    x = np.ones((2, 3, 2**19 + 1), np.float16)
    x[1, 2, 7] = np.nan
    with pytest.raises(wl.InputError, match=r"x1\[1, 2, 7\] is NaN"):
        wl.nngp(wl.Network(wl.Flatten()), x)


def test_a_filter_far_larger_than_its_image(backend):
    """Every pair of pixels reads all the pairs at its offset, each with weight 1/256^2."""
    x = normal(2, 4, 4, 1)
    padded = np.pad(x[..., 0], [(0, 0), (3, 3), (3, 3)])
    shifted = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), axis=(1, 2))
    k = np.einsum("iab,jpqab->ijpq", x[..., 0], shifted) / 256**2
    scale = np.sqrt(np.outer(*[k[[0, 1], [0, 1], 3, 3]] * 2))[..., None, None]
    angle = np.arccos(np.clip(k / scale, -1, 1))
    after = scale * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
    pairs = np.outer(*[[1, 2, 3, 4, 3, 2, 1]] * 2)
    with traced() as peak:
        kernel = wl.nngp(pooled(256, 256), x, backend=backend)
        assert peak() < 200 * MEGABYTE
    assert_close(kernel, (after * pairs).sum(axis=(2, 3)) / 16**2, 1e-12)


def test_only_positions_that_meet_no_pixel_are_cropped():
    for size, span, stride, dilation in np.ndindex(6, 24, 4, 3):
        whole = geometry.Window(size + 1, span + 1, stride + 1, "same", dilation + 1)
        short = whole.cropped
        outputs = np.arange(whole.outputs)
        padded = np.pad(short.sources(outputs), [(0, 0), (whole.idle,) * 2], constant_values=-1)
        assert (padded == whole.sources(outputs)).all()


@pytest.mark.parametrize("layer", [wl.Conv, wl.Local])
def test_a_cropped_filter_keeps_its_variances(monkeypatch, layer):
    shares = np.abs(normal(20, 15))
    filtered = layer([20, 15], stride=[2, 1], dilation=[1, 2], filter_var=shares / shares.sum())
    net, x = wl.Network(filtered, RELU, wl.GlobalAvgPool()), normal(2, 4, 3, 2)
    cropped = wl.ntk(net, x, backend="numpy")
    monkeypatch.setattr(graph, "_FEWEST_CROPPED", 100)
    assert_close(cropped, wl.ntk(net, x, backend="numpy"), 1e-14)


@pytest.mark.parametrize("stride", [1, 3, 20])
def test_a_cropped_pooling_window_keeps_its_divisor(monkeypatch, backend, stride):
    pool = wl.AvgPool([20, 3], stride=[stride, 3], padding="same")
    net = wl.Network(wl.Conv([2, 2]), RELU, pool, wl.Dense(bias_var=1e-3), RELU, wl.GlobalAvgPool())
    x = normal(2, 4, 5, 1)
    cropped = wl.ntk(net, x, backend=backend)
    monkeypatch.setattr(graph, "_FEWEST_CROPPED", 100)
    assert_close(cropped, wl.ntk(net, x, backend="numpy"), 1e-7)


def test_local_layers_do_not_count_towards_the_limit():
    """They pass only the plane at offset 0, so such a signal takes minutes, not hours."""
    net = wl.Network(wl.Repeat(100, wl.Local([3]), RELU), wl.GlobalAvgPool())
    assert exact.Exact(net, "numba", np.dtype(float)).work((14_000, 1)) > 14_000**2
