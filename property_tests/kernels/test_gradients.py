"""The kernels' gradients are those of the kernels, and are finite where a formula's are not."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import sympy as sp
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit import torch as bridge
from widelimit.kernels.gradients import loop_runs
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.model.network import with_layers_changed, with_values
from widelimit.kernels.support import cache
from widelimit.verify.checks.strategies import (
    EXTRAS,
    generators,
    networks_with_inputs,
    networks_with_ragged_inputs,
)

from helpers import EVERY_LAYER, assert_close, cnn, fcn, normal

w, b, s = sp.symbols("w b s", real=True)
AT = {"w": 1.3, "b": 0.4, "s": -0.7, "a": 0.3}
JOINS = ["sum", "concat", "product", "avg_pool", "resize", "dropout"]
NO_READOUT = [extra for extra in EXTRAS if extra != "global_sum_pool"]
PROBLEMS = (
    networks_with_inputs(extras=EXTRAS)
    | networks_with_inputs(extras=JOINS)
    | networks_with_inputs(extras=NO_READOUT, readouts=["keep_pixels"], axes=[1, 2])
    | networks_with_ragged_inputs()
)
KERNELS = pytest.mark.parametrize("kernel", [bridge.nngp, bridge.ntk])
BOTH = pytest.mark.parametrize("tangent", [False, True])
ON_CPU = pytest.mark.parametrize("route", ["numpy", "numba"])


def with_symbols_in(net):
    """Each variance and factor times a symbol, which leaves a bias of 0 at 0."""
    symbols = {"weight_var": w, "bias_var": b, "factor": s, "rate": b}

    def change(layer):
        keys = [key for key in symbols if hasattr(layer, key)]
        scaled = {key: symbols[key] * getattr(layer, key) for key in keys}
        return dataclasses.replace(layer, **scaled) if scaled else layer

    return with_layers_changed(net, change)


def values_of(net):
    return {name: AT[name] for name in net.parameters}


def with_activation(expr, depth=1, bias_var=b):
    activation = wl.Activation(expr, parameters=["a"] if "a*" in expr or "-a" in expr else [])
    return wl.Network(
        wl.Repeat(depth, wl.Dense(weight_var=w, bias_var=bias_var), activation), wl.Dense()
    )


def slope(function, step=1e-3):
    """At 0, by central differences of fourth order."""
    near, far = (function(h) - function(-h) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def assert_matches_differences(net, x1, x2, tangent, route, *, values=None, step=1e-3, within=1e-7):
    values = values or values_of(net)
    kernel = wl.ntk if tangent else wl.nngp
    value = kernel(net.bind(**values), x1, x2, backend="numpy")
    cotangent = normal(*value.shape)
    found = pullback(net, values, x1, x2, cotangent, tangent=tangent, backend=route)

    def loss(first=x1, second=x2, **changed):
        bound = net.bind(**values | changed)
        return (cotangent * kernel(bound, first, second, backend="numpy")).sum()

    way = np.random.default_rng(1).normal(size=x1.shape)
    expected = {"x1": slope(lambda h: loss(first=x1 + h * way), step)}
    actual = {"x1": (found.x1 * way).sum(), **found.parameters}
    for name, at in values.items():
        expected[name] = slope(lambda h, name=name, at=at: loss(**{name: at + h}), step)
    assert actual == pytest.approx(expected, abs=within * np.abs(value).max() * value.size)


@pytest.mark.thinned("ntk")
@KERNELS
@settings(max_examples=settings().max_examples // 2)
@given(problem=PROBLEMS, generator=generators, two_sets=st.booleans())
def test_gradcheck_passes_on_drawn_networks(kernel, problem, generator, two_sets):
    """The inputs are drawn anew, since differences do not converge across a cusp."""
    net, like = with_symbols_in(problem[0]), problem[1]
    given = [*(generator.normal(size=one.shape) for one in like), *values_of(net).values()]
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in given]

    def function(*tensors):
        x = list(tensors[: len(like)])
        values = dict(zip(net.parameters, tensors[len(like) :], strict=True))
        sides = (x[:1], x[1:]) if two_sets else (x, None)
        return kernel(net, *sides, values, backend="numpy")

    size = function(*tensors).abs().max().item() or 1
    scaled = lambda *tensors: function(*tensors) / size  # noqa: E731
    assert torch.autograd.gradcheck(scaled, tensors, eps=1e-5, atol=1e-6, rtol=1e-4, fast_mode=True)


@settings(max_examples=settings().max_examples // 2)
@given(networks_with_inputs(extras=EXTRAS), st.booleans(), st.booleans())
def test_the_compiled_pass_equals_numpys(problem, tangent, two_sets):
    """Some inputs are equal, opposite or blank. `pullback` itself refuses what is not finite."""
    net, x = with_symbols_in(problem[0]), problem[1]
    other = x[::-1][:-1] if two_sets else None
    cotangent = normal(len(x), len(x) - two_sets)
    found = [
        pullback(net, values_of(net), x, other, cotangent, tangent=tangent, backend=route)
        for route in ("numba", "numpy")
    ]
    first, second = (
        np.concatenate(
            [[*each.parameters.values()], each.x1.ravel(), np.ravel(each.x2 if two_sets else [])]
        )
        for each in found
    )
    assert_close(first, second, 1e-6 if tangent else 1e-10)


@given(networks_with_inputs(activations=["relu", "abs"], biases=False), st.booleans())
def test_eulers_identity_holds_for_a_scale_free_network(problem, tangent):
    """K(t x, x') = t K(x, x'), also where the inputs are equal, opposite or blank."""
    net, x = problem
    kernel = (wl.ntk if tangent else wl.nngp)(net, x, x[:-1], backend="numpy")
    cotangent = normal(*kernel.shape)
    found = pullback(net, {}, x, x[:-1], cotangent, tangent=tangent, backend="numpy")
    along = (found.x1 * x).reshape(len(x), -1).sum(axis=1)
    assert along == pytest.approx((cotangent * kernel).sum(axis=1), abs=1e-6 * np.abs(kernel).max())


@given(networks_with_inputs(extras=JOINS), st.booleans())
def test_the_gradient_in_one_set_is_the_sum_of_those_in_two_copies(problem, tangent):
    net, x = problem
    cotangent = normal(len(x), len(x))
    one, two = (
        pullback(net, {}, x, other, cotangent, tangent=tangent, backend="numpy")
        for other in (None, x.copy())
    )
    assert one.x1 == pytest.approx(two.x1 + two.x2, abs=1e-9 * (np.abs(two.x1).max() + 1))


@BOTH
@pytest.mark.parametrize(
    "expr",
    [
        *("gelu", "tanh", "elu", "selu", "hard_tanh", "relu(x) + erf(x)"),
        *("Max(x, a*x)", "sin(a*x)", "tanh(a*x)", "Max(x-a, 0)", "Max(-a, Min(x, 1))"),
    ],
)
@pytest.mark.thinned
def test_closed_forms_series_and_their_parameters(expr, tangent):
    assert_matches_differences(with_activation(expr), normal(3, 4), None, tangent, "numpy")


@pytest.mark.parametrize("net", [EVERY_LAYER, with_activation("Max(x-a, 0)")], ids=["all", "kink"])
def test_compiled_series(net):
    shape = (4,) if "a" in net.parameters else (7, 2)
    net = net if net.parameters else with_symbols_in(net)
    assert_matches_differences(net, normal(3, *shape), None, True, "numba")


@BOTH
def test_correlated_branches_with_parameters(tangent):
    """They need the activations' means, their gains and the covariance of two different ones."""
    leaky = wl.Activation("Max(x, a*x)", parameters=["a"])
    pooled = wl.AvgPool([2], stride=1, padding="same")
    branches = [leaky, wl.Scale(s)], [pooled, wl.Activation("erf")], [wl.Conv([2]), leaky], [pooled]
    net = wl.Network(wl.Conv([3], weight_var=w, bias_var=b), wl.Sum(*branches), wl.Flatten())
    assert_matches_differences(net, normal(3, 4, 2), None, tangent, "numba")


@pytest.mark.parametrize("at", [0.0, 1.0])
def test_parameters_at_values_that_simplify_the_network(at):
    leaky = wl.Activation("relu(x) + a*Min(x, 0)", parameters=["a"])
    net = wl.Network(wl.Dense(), wl.Sum([], [leaky, wl.Dense(), wl.Scale(s)]), leaky, wl.Dense())
    x = normal(3, 4)
    assert_matches_differences(net, x, None, True, "numpy", values={"a": at, "s": at})
    assert_matches_differences(net, x, None, True, "numpy", values={"a": at, "s": 0.5})


def test_the_standard_parameterization():
    net = with_symbols_in(cnn(bias_var=0.3, depth=1))
    x = torch.tensor(normal(2, 3, 3, 2), requires_grad=True)
    weight_var = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def kernel(x, weight_var, bias_var=0.5):
        values = {"w": weight_var, "b": bias_var}
        return bridge.ntk(net, x, None, values, parameterization="standard", width=7)

    assert torch.autograd.gradcheck(kernel, (x, weight_var), fast_mode=True)
    with pytest.raises(wl.InputError, match="jumps there"):
        kernel(x, weight_var, torch.zeros((), requires_grad=True)).sum().backward()


@ON_CPU
def test_relu_at_equal_opposite_and_blank_inputs(route):
    """With 3 features, K = |x||x'| J(angle) / 3 and T = K + x.x' J'(angle) / 3."""
    x = np.array([[1.0, -1.0, 1.0]])

    def gradient(first, second, tangent):
        return pullback(fcn(), {}, first, second, [[1.0]], tangent=tangent, backend=route).x1

    assert gradient(x, x.copy(), False) == pytest.approx(x / 6)
    assert gradient(x, -x, False) == pytest.approx(0 * x, abs=1e-15)
    # Those of T are cusps, at which the slopes across x on opposite sides cancel.
    assert gradient(x, x.copy(), True) == pytest.approx(x / 3)
    assert gradient(x, None, True) == pytest.approx(2 * x / 3)
    assert gradient(x, -x, True) == pytest.approx(0 * x, abs=1e-15)
    # At a blank input, the part of each that is odd in it.
    assert gradient(0 * x, x, False) == pytest.approx(x / 12)
    assert gradient(0 * x, x, True) == pytest.approx(x / 6)
    assert gradient(0 * x, None, True) == pytest.approx(0 * x)


@ON_CPU
@BOTH
@pytest.mark.parametrize("expr", ["tanh", "gelu", "softplus"])
@pytest.mark.thinned
def test_a_smooth_activation_has_its_true_gradient_at_special_inputs(expr, tangent, route):
    first, second = normal(2, 3)
    x = np.array([first, first, -first, 0 * first, second])
    net = with_activation(expr, depth=2, bias_var=0)
    assert_matches_differences(net, x, None, tangent, route, step=1e-2, within=1e-6)


@pytest.mark.parametrize("expr", ["relu", "tanh", "elu"])
def test_a_bias_of_zero_has_its_one_sided_derivative(expr):
    """Scalars all have correlation +-1 there, which the bias alone can change."""
    net, x = with_activation(expr), np.array([[1.0], [2.0], [-0.5]])
    found = pullback(net, {"w": 1, "b": 0}, x, None, np.ones((3, 3)), tangent=False)
    step = 1e-7
    before, after = (wl.nngp(net.bind(w=1, b=at), x).sum() for at in (0, step))
    assert found.parameters["b"] == pytest.approx((after - before) / step, rel=2e-3)


def test_a_chaotic_network_keeps_the_gradient_on_its_diagonal():
    """Rounding in k12 would grow by 1.7 times in each of these layers."""
    net, x = fcn("erf", depth=100, weight_var=8), normal(2, 5)
    found = pullback(net, {}, x, None, np.eye(2), tangent=False)
    assert np.abs(found.x1).max() < 1e-12  # the variance has forgotten the input


@ON_CPU
def test_tiles_and_threads_do_not_change_it(route, monkeypatch):
    net, x = with_symbols_in(cnn(bias_var=0.2, depth=1)), normal(23, 3, 3, 1)

    def found(threads):
        options = {"tangent": True, "backend": route, "threads": threads}
        return pullback(net, values_of(net), x, None, normal(23, 23), **options)

    whole = found(1)
    monkeypatch.setattr("widelimit.kernels.gradients.pairs._ENTRIES_IN_A_TILE", 9 * 25)
    monkeypatch.setattr(loop_runs, "_LARGEST_TILE", 5)
    for tiled in (found(1), found(3)):
        assert_close(tiled.x1, whole.x1, 1e-13)
        assert tiled.parameters == pytest.approx(whole.parameters, rel=1e-12)


def test_a_wide_matrix_is_run_in_parts():
    net, x = with_activation("tanh"), normal(700, 2)
    cotangent = normal(2, 700)
    first, second = (
        pullback(net, values_of(net), x[:2], x, cotangent, tangent=False, backend=route)
        for route in ("numba", "numpy")
    )
    assert_close(first.x2, second.x2, 1e-12)
    assert_close(first.x1, second.x1, 1e-12)


@pytest.mark.parametrize("expr", ["Max(x, a*x)", "tanh(a*x)"])
def test_a_new_value_compiles_nothing(expr):
    net, x = with_activation(expr), normal(3, 4)

    def loaded(values):
        with mock.patch.object(cache, "load", wraps=cache.load) as load:
            pullback(net, values, x, None, np.eye(3), tangent=True, backend="numba")
        return {call.args[0] for call in load.call_args_list}

    assert loaded(values_of(net)) >= loaded({"w": 0.9, "b": 0.1, "a": 0.45})


def test_tensors_keep_their_type_and_shape():
    net = with_values(with_activation("relu"), {"w": 2, "b": 0.1})
    x = torch.tensor(normal(3, 4), dtype=torch.float32, requires_grad=True)
    weight_var = torch.tensor([[2.0]], requires_grad=True)
    kernel = bridge.nngp(net, x, normal(2, 4), {w: weight_var})
    assert kernel.dtype == torch.float32
    assert_close(kernel.detach().numpy(), wl.nngp(net, normal(3, 4), normal(2, 4)), 1e-6)
    kernel.sum().backward()
    assert (x.grad.dtype, weight_var.grad.shape) == (torch.float32, (1, 1))
    by_func = torch.func.grad(lambda x: bridge.nngp(net, x, normal(2, 4)).sum())(x)
    assert torch.equal(by_func, x.grad)


def test_an_array_that_changes_before_the_backward_pass():
    x, weight_var = np.ones((1, 2)), torch.tensor(1.0, requires_grad=True)
    kernel = bridge.nngp(wl.Network(wl.Dense(weight_var=w)), x, values={"w": weight_var})
    x *= 2
    kernel.backward()
    assert weight_var.grad == 1


@ON_CPU
def test_tiny_inputs_are_right_or_warned_of_or_refused(route):
    x = normal(2, 3)

    def gradient(net, scale):
        return pullback(net, {}, scale * x, None, np.ones((2, 2)), tangent=True, backend=route).x1

    for scale in (1e-45, 1e45):
        assert_close(gradient(fcn(depth=2), scale) / scale, gradient(fcn(depth=2), 1), 1e-12)
    with pytest.raises(wl.InputError, match="over 1e-100"):
        gradient(fcn(depth=2), 1e-100)
    with pytest.warns(wl.AccuracyWarning, match="few digits or none"):
        gradient(fcn("sigmoid"), 1e-14)


def test_a_second_derivative_is_refused():
    with pytest.raises(wl.InputError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda x: bridge.nngp(fcn(), x).sum(), torch.ones(1, 2))


def test_a_jump_may_grow_with_a_parameter_but_not_move():
    x = normal(3, 4)
    assert_matches_differences(with_activation("a*sign(x) + x"), x, None, False, "numpy")
    moving = with_activation("Heaviside(x-a)")
    values = {name: torch.tensor(AT[name], requires_grad=True) for name in moving.parameters}
    with pytest.raises(wl.InputError, match="moves with a"):
        bridge.nngp(moving, x, values=values).sum().backward()
    bridge.nngp(moving, x, values=values | {"a": 0.3}).sum().backward()
    assert math.isfinite(values["w"].grad)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"w": 1}, "no value is given for b"),
        ({"w": 1, "b": 1, "c": 1}, "no parameter 'c'"),
        ({"w": torch.ones(2), "b": 1}, "w must be one number"),
        ({"w": torch.tensor(math.nan), "b": 1}, "w must be a finite number"),
        ({"w": torch.tensor(-1.0, requires_grad=True), "b": 1}, "weight_var"),
        ([1, 2], "values must be a dict"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(wl.InputError, match=message):
        bridge.nngp(with_activation("relu"), torch.ones(1, 2), values=values)


def test_a_loss_that_is_not_finite_is_named():
    x = torch.ones(1, 2, requires_grad=True)
    with pytest.raises(wl.InputError, match="from your loss"):
        (bridge.nngp(fcn(), x) * math.inf).sum().backward()
