"""The rewrites that make the compiled back ends fast cost no accuracy."""

import functools
import threading
from unittest import mock

import mpmath
import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings

import widelimit as wl
from widelimit.kernels.backends.numba import elementary
from widelimit.kernels.backends.numba import runner as numba
from widelimit.kernels.compiler import stages
from widelimit.kernels.runtime import fitting
from widelimit.kernels.support.formulas.lowering import Formula
from widelimit.verify.checks.strategies import EXTRAS, networks_with_inputs

from helpers import POOLING, assert_close, cnn, fcn, normal

PROMISED = {"float64": 1e-12, "float32": 1e-5}
dtypes = pytest.mark.parametrize("dtype", PROMISED)
VARIANCES = {"relu": (2, 0.01), "erf": (1.7562, 0.1841)}


def near_copies(*shape):
    """One input, and others that differ from it by 1, 0.1, ..., 1e-9 and not at all."""
    first, change = normal(2, *shape)
    return np.array([first + size * change for size in (0, *10.0 ** -np.arange(10), 0)])


def activated(activation, p, c, q):
    """A dense layer and the map, written out here so that they share nothing with the lowering."""
    weight_var, bias_var = map(mpmath.mpf, VARIANCES[activation])
    p, c, q = (weight_var * k + bias_var for k in (p, c, q))
    if activation == "erf":
        return 2 / mpmath.pi * mpmath.asin(2 * c / mpmath.sqrt((1 + 2 * p) * (1 + 2 * q)))
    angle = mpmath.acos(min(c / mpmath.sqrt(p * q), 1))
    return (mpmath.sqrt(p * q) * mpmath.sin(angle) + (mpmath.pi - angle) * c) / (2 * mpmath.pi)


def in_high_precision(activation, x, depth):
    step = functools.partial(activated, activation)

    def entry(a, b):
        p, c, q = (mpmath.fdot(u, v) / len(a) for u, v in ((a, a), (a, b), (b, b)))
        for _ in range(depth):
            p, c, q = step(p, p, p), step(p, c, q), step(q, q, q)
        return float(c)

    with mpmath.workdps(50):
        return np.array([entry(x[0], other) for other in x])


@functools.cache
def stripes_in_high_precision(activation, depth):
    """Signals of period 4, and for each its covariance with the first, between any two pixels."""
    x, step = near_copies(4)[::2], np.frompyfunc(functools.partial(activated, activation), 3, 1)

    def filtered(k):
        return sum(np.roll(k, shift, range(k.ndim)) for shift in (-1, 0, 1)) / 3

    def entry(a, b):
        p, c, q = a * a, np.outer(a, b), b * b
        for _ in range(depth):
            p, c, q = map(filtered, (p, c, q))
            p, c, q = step(p, p, p), step(p[:, None], c, q), step(q, q, q)
        return c

    with mpmath.workdps(30):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)(x)
        return x, np.array([entry(exact[0], other) for other in exact], float)


@dtypes
@pytest.mark.parametrize("activation", VARIANCES)
def test_dense_networks_at_depth_100(backend, activation, dtype):
    (weight_var, bias_var), x = VARIANCES[activation], near_copies(20)
    net = fcn(activation, 100, weight_var=weight_var, bias_var=bias_var)
    found = wl.nngp(net, x, backend=backend, dtype=dtype)[0]
    assert_close(found, in_high_precision(activation, x, 100), PROMISED[dtype])


@dtypes
@pytest.mark.parametrize("activation", VARIANCES)
@pytest.mark.parametrize(("readout", "side"), [(wl.Flatten(), 12), (wl.GlobalAvgPool(), 4)])
@pytest.mark.thinned
def test_cnns_at_depth_100(backend, activation, readout, side, dtype):
    """With circular padding, an image of stripes is the signal that runs across them."""
    weight_var, bias_var = VARIANCES[activation]
    signals, covariances = stripes_in_high_precision(activation, 100)
    x = np.tile(signals[:, None, :, None], (1, side, side // 4, 1))
    keys = {"weight_var": weight_var, "bias_var": bias_var, "padding": "circular"}
    found = wl.nngp(cnn(activation, readout, 100, **keys), x, backend=backend, dtype=dtype)
    pairs = np.eye(4) / 4 if isinstance(readout, wl.Flatten) else np.full((4, 4), 1 / 16)
    assert_close(found[0], (covariances * pairs).sum(axis=(1, 2)), PROMISED[dtype])


@dtypes
@pytest.mark.parametrize("readout", [None, wl.Flatten(), wl.GlobalAvgPool()], ids=str)
@pytest.mark.thinned
def test_chaos_leaves_an_input_with_itself_exact(backend, readout, dtype):
    """chi^100 is 1e18 here. On constant images a circular CNN's own pixel is a dense network."""
    keys, x = {"weight_var": 4, "bias_var": 0.05}, normal(3, 5)
    point, net = wl.fixed_point("erf", **keys), fcn("erf", 100, **keys)
    expected = (point.variance - 0.05) / 4
    if readout:
        layers = wl.Repeat(100, wl.Conv((3,), padding="circular", **keys), wl.Activation("erf"))
        net, x = wl.Network(layers, readout), normal(3, 4, 2)
    if isinstance(readout, wl.GlobalAvgPool):  # different pixels reach the fixed correlation
        expected = expected / 4 + 3 / 4 * (point.correlation * point.variance - 0.05) / 4
    whole = wl.nngp(net, x[[0, 1, 0]], backend=backend, dtype=dtype)
    across = wl.nngp(net, x, x[1:], backend=backend, dtype=dtype)
    found = [*np.diag(whole), whole[0, 2], across[1, 0], across[2, 1]]
    # The other pixels are within exp(-100 / 5.4) of their fixed point.
    slack = 1e-7 * isinstance(readout, wl.GlobalAvgPool)
    np.testing.assert_allclose(found, expected, rtol=PROMISED[dtype] + slack)


@pytest.mark.parametrize(
    "readout",
    [
        [wl.Flatten()],
        [wl.AvgPool((2,)), wl.Conv((1,)), wl.Activation("erf"), wl.Flatten()],
        [wl.GlobalAvgPool(), wl.Dense(), wl.Activation("erf")],
    ],
    ids=["flatten", "avg_pool", "global_avg_pool"],
)
@pytest.mark.thinned
def test_a_chaotic_block_of_distinct_inputs_is_that_of_the_whole_kernel(backend, readout):
    conv = wl.Conv((3,), weight_var=4, bias_var=0.05, padding="circular")
    net, x = wl.Network(wl.Repeat(100, conv, wl.Activation("erf")), *readout), normal(4, 4, 2)
    block = wl.nngp(net, x[:2], x[2:], backend=backend)
    np.testing.assert_allclose(block, wl.nngp(net, x, backend=backend)[:2, 2:], rtol=1e-12)


def test_the_chaotic_tangent_kernel_grows_by_chi(backend):
    keys = {"weight_var": 4, "bias_var": 0.05}
    found = [wl.ntk(fcn("erf", n, **keys), normal(2, 5), backend=backend)[0, 0] for n in (99, 100)]
    assert found[1] / found[0] == pytest.approx(wl.fixed_point("erf", **keys).chi, rel=1e-10)


@settings(max_examples=settings().max_examples // 2)
@given(networks_with_inputs(extras=EXTRAS))
def test_pinning_changes_nothing_in_shallow_networks(problem):
    with mock.patch.dict(fitting._PINNED_FROM, {8: 0}):
        pinned = wl.nngp(*problem, backend="numba")
    assert_close(pinned, wl.nngp(*problem, backend="numpy"), 1e-9)


@dtypes
@pytest.mark.parametrize(
    ("function", "end"), [(sp.exp, 80), (sp.erf, 7), (sp.asin, 1), (sp.acos, 1)], ids=str
)
def test_the_fitted_elementary_functions(function, end, dtype):
    call = Formula((), function(elementary.argument))
    formula = elementary.needed_by(call, np.dtype(dtype))[function.__name__]
    own = {"rint": mpmath.nint, "power_of_two": lambda n: 2**n}
    names = [elementary.argument, *(name for name, _ in formula.lines)]
    steps = [value for _, value in formula.lines] + [formula.result]
    steps = [
        sp.lambdify([*dict.fromkeys(names[: n + 1])], step, [own, "mpmath"])
        for n, step in enumerate(steps)
    ]
    with mpmath.workdps(30):
        for point in (*np.linspace(-end, end, 101), 1e-9):
            known = {names[0]: mpmath.mpf(point)}
            for name, step in zip([*names[1:], "result"], steps, strict=True):
                known[name] = step(*known.values())
            exact = getattr(mpmath, function.__name__)(point)
            scale = 1 if function is sp.acos else abs(exact)
            assert abs(known["result"] - exact) <= 2 * float(np.finfo(dtype).eps) * scale + 1e-29


@settings(max_examples=settings().max_examples // 2)
@given(networks_with_inputs(extras=EXTRAS))
def test_fusing_a_filter_with_its_activation_changes_nothing(problem):
    with mock.patch.multiple(numba, FUSED_SLOTS=1, _FLOATS_IN_AVX_512=1):
        fused = wl.nngp(*problem, backend="numba")
    assert_close(fused, wl.nngp(*problem, backend="numpy"), 1e-12)


@pytest.mark.parametrize("floats_to_fuse", [1, 99], ids=["with its filter", "alone"])
@pytest.mark.parametrize("activation", ["relu", "abs", "leaky_relu", "Max(x, 0)**2"])
def test_a_map_that_shares_its_slopes_arc(monkeypatch, activation, floats_to_fuse):
    monkeypatch.setattr(numba, "_FLOATS_IN_AVX_512", floats_to_fuse)
    net, x = cnn(activation, depth=3), normal(3, 12, 12, 1)
    x = np.concatenate([x, -x[:1], 3 * x[:1], 0 * x[:1]])  # opposite, parallel and blank
    assert_close(wl.ntk(net, x, backend="numba"), wl.ntk(net, x, backend="numpy"), 1e-12)


def test_relus_ntk_takes_one_root_for_its_map_and_its_slope():
    source = wl.generated_source(cnn(), normal(1, 12, 12, 1), ntk=True)
    code = [line for line in source.splitlines() if not line.startswith("#")]
    assert "\n".join(code).count("sqrt(") == 1


@pytest.mark.parametrize("function", [wl.nngp, wl.ntk])
def test_pooling_in_stages_changes_nothing(monkeypatch, function):
    x = normal(3, 13, 12, 2)
    staged = function(POOLING, x, backend="numba")
    monkeypatch.setattr(stages, "_MOST_KEPT", 0)
    assert_close(function(POOLING, x, backend="numba"), staged, 1e-13)


def test_the_thread_count_is_kept_to_and_changes_no_bit(monkeypatch):
    net, x, body, used = cnn(), normal(40, 6, 6, 1), numba.NumbaRunner.body, set()

    def watched(*arguments):
        used.add(threading.current_thread())
        return body(*arguments)

    monkeypatch.setattr(numba.NumbaRunner, "body", watched)
    alone = wl.nngp(net, x, backend="numba", threads=1)
    assert used == {threading.main_thread()}
    assert (wl.nngp(net, x, backend="numba", threads=3) == alone).all()
    assert 1 < len(used) <= 4
    with pytest.raises(wl.InputError, match="threads must be"):
        wl.nngp(net, x, threads=0)
