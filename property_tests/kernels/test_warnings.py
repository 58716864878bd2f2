"""What no route gets right is warned of or refused, with its cause."""

import math
import re

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.runtime import evaluation
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT, Step

from helpers import cnn, fcn, normal


def estimate_in(caught):
    return float(re.search(r"off by (\S+)", str(caught[0].message))[1])


def test_kinks_that_cancel_keep_the_bound_and_name_their_layer(backend):
    with pytest.warns(wl.AccuracyWarning, match=r"layer 1\.2 .* variances from .* nearer to 1"):
        kernel = wl.nngp(fcn("Min(Max(x, 0), 6)"), 1e10 * normal(4, 3), backend=backend)
    assert np.diag(kernel) == pytest.approx(18, rel=1e-8)
    assert np.abs(kernel).max() <= 18


@pytest.mark.parametrize("angle", [1e-5, 1e-7, 1e-9])
@pytest.mark.parametrize("crowd", [0, 300])
def test_jumps_magnify_the_rounding_of_a_nearly_equal_pair(angle, crowd):
    pair = [[1, 0, 0], [math.cos(angle), math.sin(angle), 0]]
    x = np.insert(normal(crowd, 3), crowd // 2, pair, axis=0)
    row = crowd // 2
    with pytest.warns(wl.AccuracyWarning, match=rf"nearly equal .* \[{row}, {row + 1}\]") as caught:
        kernel = wl.nngp(fcn("sign", 4), x, backend="numpy")
    for _ in range(3):
        angle = 2 * math.asin(math.sqrt(angle / math.pi))
    assert abs(kernel[row, row + 1] - (1 - 2 * angle / math.pi)) < 2 * estimate_in(caught)


def test_so_does_chaos_and_between_two_sets():
    net, x = fcn("erf", 60, weight_var=4, bias_var=0.05), normal(5, 4)
    with pytest.warns(wl.AccuracyWarning, match=r"nearly equal .* \[3, 1\]"):
        wl.nngp(net, x, [x[0] + 1, x[3] + 1e-6], backend="numpy")


def test_a_variance_that_vanishes_is_refused_only_where_it_would_show():
    layers = wl.Dense(), wl.Activation("Max(x - 1, 0)"), wl.Dense()
    assert wl.nngp(wl.Network(*layers), [[0.01]]).item() == 0
    for last in (wl.LayerNorm(), wl.Activation("sign")):
        with pytest.raises(wl.InputError, match="too small"):
            wl.nngp(wl.Network(*layers, last), [[0.01]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.nngp(fcn("exp(x)*tanh(x)"), [[30.0]]), "layer 1.2 .* overflows"),
        (lambda: wl.nngp(fcn("sqrt(100 - x)"), [[30.0]]), "no real value"),
        (lambda: wl.nngp(fcn("abs(x)**-0.25"), [[0.0]]), "no finite value at 0"),
        (lambda: wl.ntk(fcn("x**2"), [[1e10]], dtype="float32"), "too large for float32"),
        (lambda: wl.derive("exp").quadrature(1e3, 0, 1), "overflows"),
        (lambda: wl.finite_width(fcn(), [[1e-100]]), "underflows"),
        (lambda: wl.finite_width(fcn("sin"), [[1e5, 0], [0, 1e5]]), "varies too fast"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.derive("tanh(sin(x))").quadrature(1e12, 1e12, 1e12), "too rough"),
        (lambda: wl.critical_point("x + tanh(sin(x))", 1e12), "too rough"),
        (lambda: wl.finite_width(cnn("exp", depth=1), np.ones((1, 2, 2, 1))), "points=2\\*\\*"),
        (lambda: wl.finite_width(fcn("sign", 2), [[1, 0], [1, 1e-6]]), "nearly parallel"),
    ],
)
def test_other_warnings(call, message):
    with pytest.warns(wl.AccuracyWarning, match=message):
        call()


def test_pixels_that_never_fire_are_no_obstacle_at_finite_width():
    net = wl.Network(wl.Conv([1]), wl.Activation("Max(x - 1, 0)"), wl.Flatten(), wl.Dense())
    pixels = np.append(1 / np.arange(25, 60, 2), 3)[None, :, None]
    alone = wl.finite_width(fcn("Max(x - 1, 0)"), [[3]]).variance / pixels.size**2
    with pytest.warns(wl.AccuracyWarning, match="Gaussian expectation"):
        assert wl.finite_width(net, pixels).variance == pytest.approx(alone, rel=0.01)


def test_printed_code_warns_where_its_form_cancels():
    module = {}
    exec(wl.derive("1 - cos(x)").code(), module)
    assert module["expectation"](1, 1, 1) == pytest.approx(1.5 - 2 / math.e**0.5 + 0.5 / math.e**2)
    with pytest.warns(wl.AccuracyWarning, match="may lose digits"):
        module["expectation"](1e-6, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        (wl.nngp, lambda out: np.multiply(out, 0.99, out), "diagonal has .* for a variance"),
        (wl.nngp, lambda out: out[:1, 1:].fill(50), "variances allow"),
        (wl.ntk, lambda out: out[:1, 1:].fill(50), "variances allow"),
        (wl.ntk, lambda out: np.negative(out, out), "negative entry"),
    ],
)
def test_the_invariants_catch_a_planted_fault(monkeypatch, function, fault, message):
    fill = evaluation.Job.fill

    def faulty(self, out, *others):
        fill(self, out, *others)
        fault(out)

    monkeypatch.setattr(evaluation.Job, "fill", faulty)
    with pytest.warns(wl.AccuracyWarning, match=message):
        function(fcn(), normal(3, 4), backend="numpy")


def test_a_map_beyond_its_activations_bound_is_caught(monkeypatch):
    def linear(function, *_):
        return activation_maps.Map(function, (Step(lower(activation_maps.k12), KERNEL, TANGENT),))

    monkeypatch.setattr(activation_maps, "choose", linear)
    with pytest.warns(wl.AccuracyWarning, match="variance of 100, though its size is at most 6"):
        wl.nngp(fcn("Min(Max(x, 0), 6)"), [[10.0]], backend="numpy")
