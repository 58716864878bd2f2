"""The claims on the layers are complete, and their tools are right."""

import dataclasses
import math
import re

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit import strategies
from widelimit.kernels.model.layer_tables import keys_of
from widelimit.kernels.model.layers import LAYER_TYPES, Layer
from widelimit.kernels.model.layers.trials import Between, PerAxis, Trials
from widelimit.kernels.model.network import every_layer
from widelimit.kernels.model.primitives import Combination, Mix, Pooling
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.steps import MEANINGS
from widelimit.limits.sampling import cubature
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.statistics import rates
from widelimit.verify.claims.layers import cases, generated, polynomial_cases
from widelimit.verify.engine import experiments
from widelimit.verify.engine.statistical_tests import Test as Statement
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

from helpers import fcn, normal, z_limit

# A search ends at its first find. The rarest takes about 75 draws, so it fails with chance e^-26.
SEARCH = settings(max_examples=2000, phases=[Phase.generate], database=None)


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_every_type_has_a_claim_that_sets_every_key(name):
    spelled = name.replace("_", "-")
    assert {f"layer-{spelled}", f"activation-{spelled}"} & set(catalog())
    for axes in cases.axes_of(name):
        if LAYER_TYPES[name].trials.polynomial:
            tables = [case.table for case in polynomial_cases.around(name, axes)]
            tables += [case.table for _, case in polynomial_cases.switched(name, axes)]
        else:
            tables = [*cases.tables(name, axes), *dict(cases.switched(name, axes)).values()]
        assert {key for table in tables for key in table} == {"type", *cases.tried_keys(name)}
    by_hand = {"tie", "tied", "scaling"}  # in tied-weights and sqrt-attention
    assert set(keys_of(name)) - by_hand == set(cases.tried_keys(name))


@pytest.fixture
def register_leak(monkeypatch):
    """Registers z -> z + rate times the mean over a window, whose `build` may be wrong."""

    def register(*, kernel_rate_factor=1):
        @dataclasses.dataclass(frozen=True, repr=False)
        class Leak(Layer):
            _type_name = "leak"
            trials = Trials(
                {"window": PerAxis(1, 3, tried=([3], [2, 3])), "rate": Between(0, 1, tried=0.4)}
            )

            window: tuple
            rate: float = 1.0

            def __post_init__(self):
                self._store(window=tuple(self.window))

            @property
            def pixel_axes(self):
                return len(self.window)

            def build(self, site):
                pooling = Pooling(self.window, (1,) * self.pixel_axes, "same", "window")
                mean = Mix(site.label, (site.source,), pooling)
                factors = 1, kernel_rate_factor * self.rate
                return Combination(site.label, (site.source, mean), factors)

        def at_finite_width(layer, place):
            pool = wl.AvgPool(layer.window, stride=1, padding="same")
            mean, shape = MEANINGS[wl.AvgPool](pool, place)
            return lambda y, state: y + layer.rate * mean(y, state), shape

        monkeypatch.setitem(LAYER_TYPES, "leak", Leak)
        monkeypatch.setitem(MEANINGS, Leak, at_finite_width)
        monkeypatch.setitem(catalog(), "layer-leak", generated.claim_of("leak"))

    return register


@pytest.mark.parametrize(("factor", "verdict"), [(1, "confirmed"), (1.001, "refuted")])
def test_a_new_layers_claim_follows_from_its_declaration(register_leak, factor, verdict):
    register_leak(kernel_rate_factor=factor)
    (outcome,) = run(["layer-leak"], effort="quick", backend="numpy").outcomes
    assert (outcome.verdict, outcome.crash) == (verdict, None)


def drawn(wanted, **options):
    """Some network and inputs that the strategy draws, and of whose layers `wanted` is true."""
    problems = strategies.networks_with_inputs(**options)
    return find(problems, lambda problem: wanted(every_layer(problem[0])), settings=SEARCH)


def test_a_new_layers_strategy_follows_from_its_declaration(register_leak):
    register_leak()
    net, x = drawn(lambda layers: "leak" in [each.type_name for each in layers], extras="all")
    assert wl.nngp(net, x, backend="numpy").shape == (len(x), len(x))


def outline(layer):
    branches = ("[" + " ".join(map(outline, branch)) + "]" for branch in layer.inner.values())
    return layer.type_name + "".join(branches)


@pytest.mark.parametrize(
    "pattern",
    [
        r"sum\[\]\[\]",
        r"sum\S*\[(relu|erf)\]",
        r"sum\S*\[avg_pool\]",
        r"\[avg_pool (relu|erf)\]",
        r"\[conv\w* (relu|erf)\]",
        r"\[(sum|concat)",
        r"concat.* sum",
        r"\[\w+ (relu|erf) conv_transpose\]",
        r"relu erf",
    ],
)
def test_the_strategy_reaches_correlated_and_nested_branches(pattern):
    extras = ["sum", "concat", "avg_pool", "conv_transpose", "composition"]
    networks = strategies.networks((4,), kinds=["conv"], extras=extras)
    outlines = networks.map(lambda net: " ".join(map(outline, net.layers)))
    assert find(outlines, re.compile(pattern).search, settings=SEARCH)  # or NoSuchExample


@given(strategies.networks_with_inputs())
def test_the_strategy_draws_no_newer_layer_or_key_unless_asked(problem):
    released = {"conv", "local", "dense", "relu", "erf"}
    released |= {"flatten", "global_avg_pool", "pixel", "project"}
    for layer in every_layer(problem[0]):
        assert layer.type_name in released
        assert "trainable" not in layer.settings()


def test_a_new_option_cannot_go_unchecked(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Norm(wl.LayerNorm):
        epsilon: float = 0

    monkeypatch.setitem(LAYER_TYPES, "layer_norm", Norm)
    report = run(["layer-layer-norm"], effort="quick")
    assert report.exit_status == 3
    assert "'epsilon' has no trial value" in report.outcomes[0].crash


@given(st.integers(2, 6), st.lists(st.integers(0, 5), max_size=5))
def test_the_cubatures_give_gaussian_moments(dimension, factors):
    powers = np.bincount(np.array(factors, int) % dimension, minlength=dimension)
    moment = math.prod(stats.norm.moment(int(power)) for power in powers)
    for degree, rule in ((2, cubature.degree_2), (5, cubature.degree_5)):
        if len(factors) <= degree:
            points, weights = rule(dimension)
            assert weights @ (points**powers).prod(axis=1) == pytest.approx(moment, abs=1e-12)


def test_the_finite_ntk_is_that_of_the_weights_gradients():
    """For f = sum_j a_j tanh(w_j . x) / sqrt(n), with the mean over a taken."""
    x, width = normal(3, 2), 4
    network = FiniteNetwork(fcn("tanh"), (2,), width)
    normals = np.tile(normal(network.normals), (network.normals, 1))
    responses = network.tangent_pass(x, normals, np.eye(network.normals))[1].features
    found = (responses @ responses.swapaxes(1, 2)).sum(axis=0)
    slopes = np.cosh(x @ normals[0, : 2 * width].reshape(2, width) / 2**0.5) ** -2
    np.testing.assert_allclose(found, (slopes @ slopes.T / width) * (x @ x.T / 2), rtol=1e-8)


def test_stratified_units_keep_the_mean_and_lose_noise():
    net, x = fcn("erf", bias_var=0.2), normal(2, 2)
    network = FiniteNetwork(net, (2,), 64)
    plain = Ensemble(network, x, 0, tangent=True).first(2048)
    even = Ensemble(network, x, 0, tangent=True, stratified=True).first(2048)
    for field, kernel in (("kernels", wl.nngp), ("tangents", wl.ntk)):
        drawn = getattr(even, field)
        assert (drawn.var(axis=0) < getattr(plain, field).var(axis=0)).all()
        error = abs(drawn.mean(axis=0) - kernel(net, x, backend="numpy"))
        assert (error < z_limit(6) * stats.sem(drawn)).all()


@pytest.mark.parametrize(("asymptotic", "target"), [(False, 0.0175), (True, 0.02)])
def test_a_control_is_judged_on_the_noisiest_entry(asymptotic, target):
    fit = rates.Fit(np.array([1.0, 2, 3]), np.array([[0, 9.0, 4]]))
    control = experiments.just_past(Statement("", [], lambda _: fit, 0.01, asymptotic=asymptotic))
    assert control.target == pytest.approx(target)
    assert control.measure([]).value.tolist() == [2]
