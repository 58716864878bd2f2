"""The series in the angle, which long jobs take in place of Mehler's."""

import functools
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.expectations import activation_maps, wedges
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.model.functions.expressions import parse
from widelimit.kernels.runtime import fitting, kept
from widelimit.kernels.support.formulas import array_code, bilinear_forms
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT

from helpers import assert_close, cnn, fcn, normal
from nvidia_compiler import compile_for_an_h100

DOUBLE = np.dtype(float)
# Variances below 4, and a few up to 32.
WITH_OUTLIERS = Range(frozenset(range(-8, 5)), has_zero=True, bulk=1)
IMAGES = normal(60, 3, 3, 2) / 2
IMAGES[0] *= 7
IMAGES[1] = 0


def as_a_long_job(function, *arguments, **keys):
    kept.forget()
    with mock.patch.object(fitting, "_is_long", return_value=True):
        return function(*arguments, **keys)


def is_in_the_angle(chosen):
    return any(step.formula.result.has(bilinear_forms.bilinear) for step in chosen.steps)


def evaluated(chosen, first, correlation, second):
    sides = np.array([first]), np.array([second])
    held = {KERNEL: correlation * np.sqrt(sides[0]) * np.sqrt(sides[1])}
    for step in chosen.steps:
        terms = (array_code.terms_of(step, side, 0, number) for number, side in enumerate(sides))
        held[step.target] = array_code.apply(
            step, [held[step.source]], held.get(step.other), *terms
        )
    return held[TANGENT][0]


@functools.cache
def both_series(name):
    short, mehler = (
        activation_maps.choose(parse(name), variances, DOUBLE)
        for variances in (WITH_OUTLIERS, Range(WITH_OUTLIERS.octaves, has_zero=True))
    )
    assert is_in_the_angle(short)
    assert not is_in_the_angle(mehler)
    return short, mehler


names = st.sampled_from(["tanh", "sigmoid", "elu"])
variances = st.floats(-8, 5).map(np.exp2) | st.sampled_from([0.0, 4.04, 4.0400001, 32.0])
correlations = st.floats(-1, 1) | st.integers(1, 16).map(lambda decade: 1 - 10.0**-decade)


@given(names, variances, correlations, variances)
def test_it_is_within_its_stated_error_of_mehlers(name, first, correlation, second):
    short, mehler = both_series(name)
    scale = np.sqrt(evaluated(mehler, first, 1, first) * evaluated(mehler, second, 1, second))
    found, true = (evaluated(each, first, correlation, second) for each in (short, mehler))
    assert abs(found - true) <= (short.error + mehler.error) * scale
    assert short.error <= 5e-10


@given(names, variances, correlations, variances)
def test_it_is_symmetric(name, first, correlation, second):
    short, _ = both_series(name)
    mirrored = evaluated(short, second, correlation, first)
    assert evaluated(short, first, correlation, second) == pytest.approx(mirrored, abs=1e-13)


@given(variances, correlations, variances)
def test_an_odd_function_has_an_odd_map(first, correlation, second):
    short, _ = both_series("tanh")
    opposite = evaluated(short, first, -correlation, second)
    assert evaluated(short, first, correlation, second) == -opposite


@pytest.mark.parametrize(
    ("name", "function", "dtype", "promise"),
    [("elu", wl.nngp, "float64", 1e-9), ("tanh", wl.ntk, "float32", 1e-4)],
)
@pytest.mark.thinned
def test_every_back_end_runs_it(backend, name, function, dtype, promise):
    net = cnn(name, depth=1)
    found = as_a_long_job(function, net, IMAGES, backend=backend, dtype=dtype)
    true = function(net, IMAGES, backend="numpy")
    scale = np.sqrt(np.outer(np.diag(true), np.diag(true)))
    assert (abs(found - true) <= promise * scale).all()


def test_it_runs_in_the_head_and_across_pixels(backend):
    body = wl.Conv((3, 3), weight_var=2), wl.Activation("elu"), wl.GlobalAvgPool()
    net = wl.Network(*body, wl.Dense(), wl.Activation("elu"))
    found = as_a_long_job(wl.nngp, net, IMAGES[2:8], backend=backend)
    assert_close(found, wl.nngp(net, IMAGES[2:8], backend="numpy"), 2e-9)


def test_its_cuda_compiles(nvrtc):
    source = as_a_long_job(wl.generated_source, cnn("elu", depth=1), IMAGES, backend="cuda")
    assert source.count("bilinear(") > 4  # two parts of two fits
    assert not compile_for_an_h100(nvrtc, source)


def test_the_numpy_listing_runs_on_its_own():
    source = as_a_long_job(wl.generated_source, cnn("elu", depth=1), IMAGES, backend="numpy")
    names = {}
    exec(source, names)
    assert names["bilinear"] is bilinear_forms.on_arrays


def test_the_size_of_the_job_picks_the_route():
    sources = [wl.generated_source(fcn("elu"), normal(count, 3)) for count in (1023, 1024)]
    assert ["squeeze" in source for source in sources] == [False, True]


@pytest.mark.parametrize(
    ("text", "octaves", "has_zero"),
    [
        ("hard_tanh", [0], False),  # kinks away from 0
        ("sqrt(abs(x))", [0], False),  # infinitely steep
        ("sigmoid(x - 900)", [0], False),  # nothing to fit
        ("tanh(x)", [20], False),  # nearly a jump
        ("tanh(x) + 1e-9", [-70, 0], False),  # another shape at a tiny variance
        ("tanh(x) + 1e-4*exp(-(1000*(x - 0.7))**2)", [0], False),  # a bump between the nodes
        ("Piecewise((tanh(x) + 1, x > 0), (0.3, True))", [0], True),  # a jump at a blank input
    ],
)
def test_what_has_no_short_fit_keeps_mehlers_series(text, octaves, has_zero):
    reached = Range(frozenset(octaves), has_zero, bulk=max(octaves))
    assert activation_maps._in_the_angle(parse(text), reached, DOUBLE, 1) is None


def test_a_variance_beyond_the_fit_warns():
    with pytest.warns(wl.AccuracyWarning, match="above those that an activation's series"):
        evaluated(both_series("tanh")[0], 40.0, 0.5, 1.0)


def test_the_bulk_leaves_out_the_rarest_variances():
    parts = Range.of(np.full(990, 1.5)), Range.of(np.array([0, *[5.0] * 7, *[100.0] * 3]))
    assert (parts[0] | parts[1]).counts == Counter({0: 990, 2: 7, 6: 3})
    assert (parts[0] | parts[1]).in_a_long_job().bulk == 0
    assert parts[1].in_a_long_job().bulk == 6


@given(st.floats(0, 1), st.floats(0.01, 100))
def test_the_wedges_give_relus_formula(correlation, variance):
    found = wedges.expectations(parse("relu"), np.array([1, variance]), np.array([correlation]), 48)
    angles = np.arccos([correlation, -correlation])
    true = (np.sin(angles) + (np.pi - angles) * np.cos(angles)) / (2 * np.pi)
    np.testing.assert_allclose(found[:, 0, 1, 0] / np.sqrt(variance), true, atol=1e-13)
