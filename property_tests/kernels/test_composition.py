"""Activations in a row, whose compositions are often flat on a half-line."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.functions.composition import composed
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.functions.expressions import parse

pytestmark = pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")

NAMES = ["relu", "leaky_relu", "abs", "sign", "step", "elu", "hard_tanh", "tanh", "-x"]
POINTS = np.append(np.linspace(-3, 3, 40), 0)


def in_a_row(names):
    return functools.reduce(lambda inner, outer: composed(outer, inner), map(parse, names))


def network(text):
    dense = wl.Dense(weight_var=1, bias_var=0)
    return wl.Network(dense, wl.Activation(text), dense)


@settings(max_examples=30, deadline=None)
@given(st.lists(st.sampled_from(NAMES), min_size=2, max_size=3))
def test_a_composition_has_the_values_of_its_parts_in_turn(names):
    expected = POINTS
    for name in names:
        expected = on_arrays(parse(name))(expected)
    np.testing.assert_allclose(on_arrays(in_a_row(names))(POINTS), expected, atol=1e-15)


def test_a_run_of_scale_free_activations_does_not_grow():
    assert in_a_row(["leaky_relu(x, 0.5)"] * 12) == parse("Max(x, 0) + Min(x, 0)/4096")
    assert in_a_row(["leaky_relu", "relu"]) == parse("relu")


@pytest.mark.parametrize(
    ("names", "exists"),
    [
        (["relu", "x if x >= 0 else 5"], True),
        (["sigmoid", "sign"], True),
        (["relu", "sign"], False),
        (["sign", "relu"], False),
    ],
)
def test_only_a_jump_that_is_reached_rules_out_the_ntk(names, exists):
    assert has_tangent_kernel(in_a_row(names)) == exists


def test_a_form_that_is_0_over_0_at_a_blank_input_gives_0_there(backend):
    net = network("sign(x)*gaussian(x)")
    x = np.array([[1, 0.5], [-0.3, 2], [0, 0]])
    expected = np.pad(wl.nngp(net, x[:2], backend="numpy"), (0, 1))
    np.testing.assert_allclose(wl.nngp(net, x, backend=backend), expected, atol=1e-12)


def test_a_slope_whose_form_is_0_over_0_at_a_blank_input_adds_nothing_there():
    net = network("erf(relu(x))")
    x = np.array([[1, 0.5], [-0.3, 2], [0, 0]])
    expected = np.pad(wl.ntk(net, x[:2], backend="numpy"), (0, 1))
    np.testing.assert_allclose(wl.ntk(net, x, backend="numpy"), expected, atol=1e-10)


@pytest.mark.parametrize("text", ["gaussian(relu(x))", "relu(x)*gaussian(x)"])
def test_inputs_that_differ_by_rounding_have_the_kernel_of_equal_ones(text):
    """The form's arc and root are each infinitely steep at correlation 1."""
    angles = np.array([0, 3e-8, 6e-8, 1e-7])
    x = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    found = wl.nngp(network(text), x, backend="numpy")
    np.testing.assert_allclose(found, found[0, 0], rtol=1e-9)


def test_a_step_after_relu_keeps_its_value_at_the_jump():
    """step(relu(x)) is 3/4 + sign(x)/4, but for a blank input, where it is 1/2."""
    x = np.array([[1, 0], [0.6, 0.8], [0, 0]])
    apart = 9 / 16 + math.asin(0.6) / (8 * math.pi)
    expected = [[5 / 8, apart, 3 / 8], [apart, 5 / 8, 3 / 8], [3 / 8, 3 / 8, 1 / 4]]
    found = wl.nngp(network("step(relu(x))"), x, backend="numpy")
    np.testing.assert_allclose(found, expected, atol=1e-10)
