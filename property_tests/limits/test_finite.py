import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.support import hardware
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import drawing
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.verify.checks.strategies import EXTRAS, inputs, networks_with_inputs

from helpers import FALSE_ALARM, assert_close, cnn, fcn, normal, z_limit

DEEPEST_RUN = 1000  # examples in the deep profile


def assert_tends_to(expected, net, x, width=32, draws=400):
    """2 K_2n - K_n has no bias of order 1/n. The allowance is for that of order 1/n^2."""
    narrow = wl.monte_carlo(net, x, width=width, draws=draws, seed=1)
    # Drawing the wide networks' weights is most of the work, and is far quicker in float32.
    wide = wl.monte_carlo(net, x, width=2 * width, draws=draws, seed=2, dtype="float32")
    stderr = np.hypot(2 * wide.stderr, narrow.stderr)
    allowed = z_limit(DEEPEST_RUN * expected.size) * stderr + 10 / width**2 * expected.max()
    assert (np.abs(2 * wide.mean - narrow.mean - expected) <= allowed).all()


@given(networks_with_inputs(extras=EXTRAS, activations=["relu", "erf", "gelu", "cos", "tanh"]))
def test_finite_networks_tend_to_the_kernel(problem):
    assert_tends_to(wl.nngp(*problem), *problem)


def assert_one_layer_matches(net, x):
    """With one hidden layer E K_n = K at every width, so nothing is allowed for bias."""
    finite = wl.monte_carlo(net, x, width=512, draws=300, seed=0)
    allowed = z_limit(DEEPEST_RUN * len(x) ** 2) * finite.stderr + 1e-9
    assert (np.abs(finite.mean - wl.nngp(net, x)) <= allowed).all()


@pytest.mark.parametrize(
    "name", [*ACTIVATIONS, "x*tanh(x)", "Max(x, 0) + sin(x)", "1 if x > 0 else 0"]
)
@settings(max_examples=settings().max_examples // 6)
@given(inputs(pixels=()), st.floats(0.5, 2.5), st.sampled_from([0, 0.01, 0.5]))
def test_every_activation_matches_finite_networks(name, x, weight_var, bias_var):
    dense = wl.Dense(weight_var=weight_var, bias_var=bias_var)
    assert_one_layer_matches(wl.Network(dense, wl.Activation(name)), x / 4)


@pytest.mark.parametrize("extra", [extra for extra in EXTRAS if extra in LAYER_TYPES])
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_every_layer_matches_finite_networks(extra, data):
    def has_it(problem):
        return extra in str(problem[0].to_dict())

    problem = data.draw(networks_with_inputs(extras=[extra], axes=[1, 2]).filter(has_it))
    assert_tends_to(wl.nngp(*problem), *problem)


def test_max_pooling_goes_through_monte_carlo():
    def model(pool):
        return wl.Network(wl.Dense(), pool, wl.Pixel([1]))

    x = np.sqrt(3) * np.eye(3)[None]  # three independent standard normal pixels
    with pytest.raises(wl.InputError, match=r"layer 2 \(max_pool\).*monte_carlo"):
        wl.nngp(model(wl.MaxPool([2])), x)
    # E max(a, b, c)^2 = 1 + sqrt(3)/(2 pi). Padding never wins, so max(c) has mean square 1.
    for pool, expected in (
        (wl.MaxPool([3], stride=1, padding="same"), 1 + np.sqrt(3) / (2 * np.pi)),
        (wl.MaxPool([2], padding="same"), 1),
    ):
        result = wl.monte_carlo(model(pool), x, width=256, draws=400, seed=0)
        assert abs(result.mean - expected) < z_limit(2) * result.stderr < 0.05


def test_dropout_masks_do_not_depend_on_batches(monkeypatch):
    net, x = wl.Network(wl.Dense(), wl.Dropout(0.5)), np.ones((3, 2))
    outputs = wl.sample(net, x, width=64, draws=5, seed=0)
    assert (outputs[:, 0] != outputs[:, 1]).any(axis=1).all()
    monkeypatch.setattr(drawing, "VALUES_IN_A_BATCH", 1)
    assert_close(wl.sample(net, x, width=64, draws=5, seed=0), outputs, 1e-14)


def test_added_layers_need_one_width():
    net = wl.Network(wl.Dense(), wl.Residual(wl.Dense()), wl.Dense())
    with pytest.raises(wl.InputError, match=r"layer 2 \(residual\).*same width"):
        wl.sample(net, [[1.0]], width=[4, 5], draws=1, seed=0)


def test_that_comparison_can_fail():
    net, x = cnn("erf"), normal(2, 4, 4, 1)
    with pytest.raises(AssertionError):
        assert_tends_to(wl.nngp(cnn("erf", padding="circular"), x), net, x)


@pytest.mark.parametrize("width", [4, 16])
def test_the_variance_is_right_at_every_width_but_the_law_is_not(width):
    net = wl.Network(wl.Dense(), wl.Activation("relu"), wl.Dense(weight_var=2))
    outputs = wl.sample(net, [[1.0]], width=width, draws=1_000_000, seed=0).ravel()
    for power, moment in ((2, 1), (4, 3 + 15 / width)):
        values = outputs**power
        assert abs(values.mean() - moment) < z_limit(4) * stats.sem(values) < 0.5 * 15 / width


def test_the_seed_alone_fixes_the_networks(monkeypatch):
    net, x = cnn(bias_var=0.1), normal(3, 4, 4, 2)
    outputs = wl.sample(net, x, width=(3, 5), draws=300, seed=7, outputs=2)
    assert outputs.shape == (300, 3, 2)
    assert (outputs != wl.sample(net, x, width=(3, 5), draws=300, seed=8, outputs=2)).all()
    monkeypatch.setattr(hardware, "cores", lambda: 3)
    monkeypatch.setattr(drawing, "VALUES_IN_A_BATCH", 1)
    fewer = wl.sample(net, x[1:], width=(3, 5), draws=150, seed=7, outputs=2)
    assert_close(fewer, outputs[:150, 1:], 1e-13)


def test_the_standard_error_is_that_of_the_mean():
    # K_n is chi-squared with n degrees of freedom, over n. Its excess kurtosis is 12/n.
    width, draws = 8, 20_000
    net = wl.Network(wl.Dense(), wl.Dense())
    result = wl.monte_carlo(net, [[1.0]], width=width, draws=draws, seed=0)
    ratio = result.stderr.item() ** 2 / (2 / width / draws)
    assert abs(ratio - 1) < z_limit(1) * np.sqrt((2 + 12 / width) / draws)
    assert np.isinf(wl.monte_carlo(net, [[1.0]], width=width, draws=1, seed=0).stderr).all()


@pytest.mark.parametrize("kind", [wl.Conv, wl.Local])
def test_drawing_within_the_span_keeps_the_law(kind):
    layers = kind([3], bias_var=0.1), wl.Activation("relu")
    net, x = wl.Network(wl.Repeat(3, *layers), wl.GlobalAvgPool(), wl.Dense()), normal(2, 3, 2)
    networks = [FiniteNetwork(net, x.shape[1:], 4, span=span) for span in (None, len(x))]
    assert [network.explicit for network in networks] == [True, False]
    a, b = (Ensemble(n, x, seed).first(20_000).kernels for seed, n in enumerate(networks))
    assert stats.ks_2samp(a, b).pvalue.min() > FALSE_ALARM / 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"width": 0}, "width must be"),
        ({"width": [4, 4, 4]}, "each of the 2 hidden layers"),
        ({"width": 10**7}, "bytes of memory"),
        ({"draws": 0}, "draws must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
@pytest.mark.parametrize("function", [wl.sample, wl.monte_carlo])
def test_bad_arguments(function, keys, message):
    with pytest.raises(wl.InputError, match=message):
        function(fcn(depth=2), normal(2, 3), **{"width": 4, "draws": 2, "seed": 0} | keys)
