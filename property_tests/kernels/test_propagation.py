import math

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.analysis import phase

from helpers import fcn


def test_the_critical_erf_point():
    point = wl.critical_point("erf", 1)
    assert point.weight_var == pytest.approx(math.pi * math.sqrt(5) / 4, rel=1e-12)
    assert point.bias_var == pytest.approx(0.1841397, abs=5e-8)
    assert point.stable
    fixed = wl.fixed_point("erf", weight_var=point.weight_var, bias_var=point.bias_var)
    assert (fixed.phase, fixed.correlation_depth_scale) == ("critical", math.inf)


def test_critical_points_of_other_activations():
    relu = wl.critical_point("relu", 7)
    assert (relu.weight_var, relu.bias_var) == (pytest.approx(2), 0)
    assert not wl.critical_point("silu").stable
    for name, message in (("sigmoid", "bias variance"), ("sign", "is inf")):
        with pytest.raises(wl.InputError, match=message):
            wl.critical_point(name)


@pytest.mark.parametrize(
    ("name", "weight_var", "bias_var", "expected"),
    [("erf", 3, 0.1, "chaotic"), ("tanh", 1.2, 0.3, "ordered"), ("tanh", 4, 0, "chaotic")],
)
def test_deep_kernels_approach_the_fixed_point_at_its_rate(name, weight_var, bias_var, expected):
    point = wl.fixed_point(name, weight_var=weight_var, bias_var=bias_var)
    assert point.phase == expected

    def at(depth):
        layers = fcn(name, depth, weight_var=weight_var, bias_var=bias_var).layers[0]
        net = wl.Network(layers, wl.Dense(weight_var=weight_var, bias_var=bias_var))
        kernel = wl.nngp(net, [[1, 1], [1.4, 0.2]], backend="numpy")
        return kernel[0, 0] - point.variance, kernel[0, 1] / kernel[0, 0] - point.correlation

    scales = point.variance_depth_scale, point.correlation_depth_scale
    for which, scale in enumerate(scales):
        depth = round(9 * scale)
        assert at(depth + 1)[which] / at(depth)[which] == pytest.approx(
            math.exp(-1 / scale), rel=0.01
        )


@pytest.mark.parametrize(
    ("weight_var", "bias_var", "variance"),
    [(1, 0, 0), (2, 0, 1), (2, 0.1, math.inf), (3, 0, math.inf)],
)
def test_relu_variances_vanish_stay_or_explode(weight_var, bias_var, variance):
    point = wl.fixed_point("relu", weight_var=weight_var, bias_var=bias_var)
    assert (point.variance, point.correlation) == (variance, 1)
    assert point.chi == pytest.approx(weight_var / 2)


@pytest.mark.parametrize("name", ["tanh", "elu", "sin"])
def test_the_diagram_agrees_with_single_points(name):
    weights, biases = np.array([0.5, 1.4, 3]), np.array([0, 0.4])
    fixed, chi = phase.phases(wl.Activation(name).function, weights, biases)
    for (row, column), q in np.ndenumerate(fixed):
        point = wl.fixed_point(name, weight_var=weights[column], bias_var=biases[row])
        assert (q, chi[row, column]) == pytest.approx((point.variance, point.chi), rel=0.01)
