"""Inputs at the edges of each route, with their right values. None may need a warning."""

import math

import numpy as np
import pytest
from scipy import special

import widelimit as wl

import referee
from helpers import assert_close, cnn, fcn, normal

pytestmark = pytest.mark.filterwarnings("error")

RELU6 = "Min(Max(x, 0), 6)"
WRITTEN_OUT = {
    "exp(x)/(1 + exp(x))": "sigmoid",
    "log(1 + exp(2*x))/2 - log(1 + exp(-2*x))/2": "identity",
    "log(exp(x) + exp(2*x)) - x": "softplus",
    "(exp(x) - exp(-x))/(exp(x) + exp(-x))": "tanh",
    "2/(1 + exp(-2*x)) - 1": "tanh",
    "sinh(x)/cosh(x)": "tanh",
}
RAW_PIXELS = wl.fashion_mnist()[:2].reshape(2, -1).astype(float)


def assert_refereed(kernel, text, x, tolerance):
    true = referee.kernel(referee.function_of(text), x, referee.places_in(text)).astype(float)
    norms = np.sqrt(np.diag(true))
    assert np.abs((kernel - true) / norms / norms[:, None]).max() < tolerance


@pytest.mark.parametrize(
    ("text", "x", "dtype", "right"),
    [
        ("exp(2*x)*tanh(x)", [3], "float64", math.exp(72)),
        ("exp(x)*tanh(x)", [4], "float64", math.exp(32)),
        ("sin", [10000, 2000, 3.3], "float32", 0.5),
        ("sin", [1e5, 2e4, 3.3], "float64", 0.5),
        (RELU6, [1e10], "float64", 18 - 144 / math.sqrt(2 * math.pi) / 1e10),
        (RELU6, [1e3], "float32", 18 - 144 / math.sqrt(2 * math.pi) / 1e3),
        ("Max(x - 1, 0)", [0.1], "float64", 1.452927695712e-27),
        ("1 if x >= 0 else 0", [0], "float64", 1),
        ("2 if x > 0 else -1", [0], "float32", 1),
        ("gelu", [3e-7], "float64", 9e-14 / 4),
        ("erf", [1e8], "float64", 1 - 2 / math.pi / 1e8),
    ],
)
def test_one_input(backend, text, x, dtype, right):
    found = wl.nngp(fcn(text), [x], dtype=dtype, backend=backend)
    assert found.dtype == dtype
    assert found.item() == pytest.approx(right, rel=1e-9 if dtype == "float64" else 1e-4, abs=0)


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("exp(2*x)*tanh(x)", [[3, 3], [1, 2]]),
        ("exp(x)/(1 + exp(x))", [[70, 70], [70, 0]]),
        ("log(cosh(x))", [[255, 255], [100, -20]]),
        ("sin(30*x)", [[1, 0.5], [1.01, 0.5]]),
        ("sin(30*x)", [[1e-16, 0], [0.1, 0.2]]),
        ("(exp(x) - 1 - x)/x**2", [[1e-9, 0], [1, 2]]),
        ("x - tanh(x)", [[1e-6, 0], [1e-6, 1e-6]]),
        ("1 if abs(250*(x - 0.705)) < 1 else 0", [[1, 1], [1, 0.9]]),
        ("Max(x, tanh(x))", [[1, 1], [2, -0.9]]),
        ("gelu(x) + relu(x)", [[1, 0.3], [1.7, 0.51]]),
        (RELU6, RAW_PIXELS),
        ("gelu(x)", RAW_PIXELS),
    ],
)
def test_two_inputs(text, x):
    x = np.array(x, float)
    assert_refereed(wl.nngp(fcn(text), x, backend="numpy"), text, x, 1e-9)


def test_a_blank_input_takes_the_value_at_a_jump(backend):
    kernel = wl.nngp(fcn("1 if x >= 0 else 0"), [[0.0], [1.0]], backend=backend)
    assert_close(kernel, [[1, 0.5], [0.5, 0.5]], 1e-12)


@pytest.mark.parametrize(("text", "name"), WRITTEN_OUT.items())
@pytest.mark.parametrize("scale", [1e-9, 1, 15])
@pytest.mark.thinned
def test_an_activation_that_is_written_out(text, name, scale):
    x = scale * normal(3, 4)
    for function, tolerance in ((wl.nngp, 1e-9), (wl.ntk, 1e-7)):
        found, named = (function(fcn(each), x, backend="numpy") for each in (text, name))
        assert_close(found, named, tolerance)


@pytest.mark.parametrize(("text", "name"), WRITTEN_OUT.items())
def test_finite_networks_do_not_overflow_on_it(text, name):
    torch = pytest.importorskip("torch")
    from widelimit.torch import to_module

    x, outputs, gradients = [[100.0], [-1000.0], [0.5]], [], []
    samples = [wl.sample(fcn(each), x, width=16, draws=2, seed=0) for each in (text, name)]
    assert_close(*samples, 1e-12)
    for each in (text, name):
        inputs = torch.tensor(x, requires_grad=True)
        output = to_module(fcn(each), (1,), width=16, seed=0)(inputs)
        outputs.append(output.detach().numpy())
        gradients.append(torch.autograd.grad(output.sum(), inputs)[0].numpy())
    assert_close(*outputs, 1e-4)
    assert_close(*gradients, 1e-3)


def test_a_softplus_module_has_the_value_of_a_sample():
    torch = pytest.importorskip("torch")
    from widelimit.torch import to_module

    net = fcn("log(1 + exp(x))")
    found = to_module(net, (1,), width=16, seed=0)(torch.tensor([[100.0]])).item()
    assert found == pytest.approx(wl.sample(net, [[100.0]], width=16, draws=1, seed=0).item(), 1e-5)


@pytest.mark.parametrize(("depth", "weight_var"), [(20, 1), (60, 4)])
def test_deep_gelu(backend, depth, weight_var):
    x = RAW_PIXELS / 255
    found = wl.nngp(fcn("gelu", depth, weight_var=weight_var), x, backend=backend)
    right = referee.deep_kernel("gelu", x, depth, weight_var, 0)
    np.testing.assert_allclose(found, right.astype(float), rtol=1e-9)


@pytest.mark.parametrize("text", [RELU6, "sin", "sin(30*x)", "gelu", "erf"])
@pytest.mark.parametrize(("function", "tolerance"), [(wl.nngp, 1e-9), (wl.ntk, 1e-7)])
@pytest.mark.thinned
def test_cnns_on_raw_pixels(text, function, tolerance):
    net, x = cnn(text, bias_var=0.1), wl.fashion_mnist()[:3, ::3, ::3]
    found = function(net, x, backend="numpy")
    assert_close(function(net, x, backend="numba"), found, tolerance)
    assert_close(function(net, x, backend="numba", dtype="float32"), found, 1e-4)


def test_the_sine_kernel_of_raw_pixels(backend):
    x = np.vstack([RAW_PIXELS, RAW_PIXELS[0] + 1])
    apart = np.square(x[:, None] - x).mean(axis=-1)
    assert_close(wl.nngp(fcn("sin"), x, backend=backend), np.exp(-apart / 2) / 2, 1e-9)


def test_the_erf_ntk_in_float32(backend):
    q, x = 1e7, [[1000, 2000, 5000]]
    right = 2 / math.pi * math.asin(2 * q / (1 + 2 * q)) + 4 / math.pi * q / math.sqrt(1 + 4 * q)
    found = wl.ntk(fcn("erf"), x, dtype="float32", backend=backend)
    assert found.item() == pytest.approx(right, rel=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-11)])
def test_the_diagonal_does_not_drift(dtype, tolerance):
    dense = wl.Dense(weight_var=2, bias_var=0.1)
    net = wl.Network(wl.Repeat(1000, dense, wl.Activation("relu")), dense)
    found = wl.ntk(net, [[1, 0.5, -0.25]], dtype=dtype, backend="numba")
    assert found.item() == pytest.approx(1001 * 0.975 + 0.1 * 1000 * 1001 / 2, rel=tolerance)


def test_the_relu_ntk_of_nearly_equal_inputs_in_float32(backend):
    angle = 1e-3
    x = math.sqrt(2) * np.array([[1, 0], [math.cos(angle), math.sin(angle)]])
    right = (math.sin(angle) + 2 * (math.pi - angle) * math.cos(angle)) / (2 * math.pi)
    assert wl.ntk(fcn(), x, dtype="float32", backend=backend)[0, 1] == pytest.approx(right, 1e-6)


def test_jumps_after_blank_patches_need_no_warning():
    net, x = cnn("sign", depth=3, bias_var=0.1), wl.fashion_mnist()[:3, ::3, ::3] / 255
    assert_close(wl.nngp(net, x, backend="numba"), wl.nngp(net, x, backend="numpy"), 1e-9)


@pytest.mark.parametrize(
    ("text", "x", "right"),
    [("exp", 3, math.exp(72) - math.exp(36)), ("sin(30*x)", 1, 0.125), ("relu", 1e-50, 1.25e-200)],
)
def test_the_variance_at_finite_width(text, x, right):
    found = wl.finite_width(fcn(text), [[x]]).variance
    assert found.item() == pytest.approx(right, rel=1e-6, abs=0)


def test_an_input_keeps_its_variance_beside_a_far_larger_one():
    found = wl.finite_width(fcn("x**2", 2), [[1, 0], [-1e6, 1e5]])
    alone = wl.finite_width(fcn("x**2", 2), [[1, 0]])
    assert found.variance[0, 0] == pytest.approx(alone.variance.item(), rel=1e-6)
    assert found.bias[0, 0] == pytest.approx(alone.bias.item(), rel=1e-6)


@pytest.mark.parametrize("scale", [1e60, 1e-60, 1e20])
def test_the_bias_of_a_scale_free_network_has_no_scale(scale):
    net, x = fcn("abs", 4), np.array([[1, 0], [0.3, 1]])
    scaled, plain = (wl.finite_width(net, size * x) for size in (scale, 1))
    assert_close(scaled.bias / scaled.kernel, plain.bias / plain.kernel, 1e-6)


def test_a_narrow_window():
    found = wl.derive("1 if Abs(x - 0.705) < 0.004 else 0").quadrature(1, 1, 1)
    assert found.value == pytest.approx(special.ndtr(0.709) - special.ndtr(0.701), rel=1e-12)
    assert 0 < found.error < 1e-15


def test_a_narrow_tent_sets_the_critical_point():
    point = wl.critical_point("tanh(x) + Max(0, 1 - 250*Abs(x - 0.705))")
    assert point.weight_var == pytest.approx(0.006408, abs=5e-7)


def test_a_narrow_bump_with_no_kink():
    """exp(-a (x - b)^2) has the mean square exp(-2 a b^2 / (1 + 4 a)) / sqrt(1 + 4 a)."""
    found = wl.derive("exp(-1e8*(x - 0.705)**2)").quadrature(1, 1, 1).value
    right = math.exp(-2e8 * 0.705**2 / (1 + 4e8)) / math.sqrt(1 + 4e8)
    assert found == pytest.approx(right, rel=1e-9)


def test_the_slope_beyond_the_kinks_that_are_listed():
    """|sin x| has infinitely many, and the square of its slope is cos(x)^2."""
    assert wl.critical_point("abs(sin(x)) + x/1e9", 1e4).weight_var == pytest.approx(2, rel=1e-6)


def test_a_fixed_point_that_attracts_from_one_side():
    point = wl.critical_point("Max(x - 1, 0)")
    assert not point.stable
    keys = {"weight_var": point.weight_var, "bias_var": point.bias_var}
    reached = [wl.fixed_point("Max(x - 1, 0)", initial_variance=q, **keys) for q in (0.95, 1.05)]
    assert [each.variance for each in reached] == [pytest.approx(1, rel=1e-9), math.inf]
    assert not wl.critical_point("gelu", 0).stable
    assert wl.critical_point("tanh", 0).stable


def test_fixed_points_of_a_fast_wave_and_at_far_scales():
    point = wl.fixed_point("sin(30*x)", weight_var=1, bias_var=0.1)
    assert (point.variance, point.chi, point.correlation) == pytest.approx((0.6, 450, 1 / 6))
    assert wl.critical_point("sin(30*x)").weight_var == pytest.approx(1 / 450)
    assert wl.fixed_point("sign", weight_var=1e40).variance == pytest.approx(1e40)
    tiny = wl.fixed_point("relu", weight_var=1, bias_var=1e-40)
    assert tiny.variance == pytest.approx(2e-40, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "text", ["1/(sin(x) - 1)", "1/(x**2 - 2)**2", "1 + 1e-20/x", "x/(x - 1e9)"]
)
def test_a_pole_is_refused_though_no_sign_changes(text):
    with pytest.raises(wl.InputError, match="has a pole"):
        wl.Activation(text)


def test_the_reason_for_no_closed_form_is_in_the_users_terms():
    assert wl.derive("x/(1 + Abs(x))").steps[0].reason.endswith("covers 1/(Abs(x) + 1)")


def test_the_code_of_a_constant_gives_an_array():
    module = {}
    exec(wl.derive("3").code(), module)
    assert module["expectation"](np.ones(3), np.zeros((2, 1)), 1).tolist() == [[9] * 3] * 2
