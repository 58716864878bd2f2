"""The claims on the layers are complete, and their tools are right."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.kernels.model.layer_tables import keys_of
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.tangent import hidden_response
from widelimit.limits.sampling import cubature
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.statistics import rates
from widelimit.verify.claims.layers import cases
from widelimit.verify.engine import experiments
from widelimit.verify.engine.statistical_tests import Test as Statement
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

from helpers import fcn, normal, z_limit


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_every_type_has_a_claim_that_sets_every_key(name):
    spelled = name.replace("_", "-")
    assert {f"layer-{spelled}", f"activation-{spelled}"} & set(catalog())
    for axes in cases.axes_of(name):
        tried = {key for table in cases.tables(name, axes) for key in table}
        assert tried == {"type", *keys_of(name)}


def test_a_new_option_cannot_go_unchecked(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Norm(wl.LayerNorm):
        epsilon: float = 0

    monkeypatch.setitem(LAYER_TYPES, "layer_norm", Norm)
    report = run(["layer-layer-norm"], effort="quick")
    assert report.exit_status == 3
    assert "'epsilon' has no trial value" in report.outcomes[0].crash


@given(st.integers(1, 6), st.lists(st.integers(0, 5), max_size=5))
def test_the_cubatures_give_gaussian_moments(dimension, factors):
    powers = np.bincount(np.array(factors, int) % dimension, minlength=dimension)
    moment = math.prod(stats.norm.moment(int(power)) for power in powers)
    for degree, rule in ((3, cubature.degree_3), (5, cubature.degree_5)):
        if len(factors) <= degree:
            points, weights = rule(dimension)
            assert weights @ (points**powers).prod(axis=1) == pytest.approx(moment, abs=1e-12)


def test_the_finite_ntk_is_that_of_the_weights_gradients():
    """For f = sum_j a_j tanh(w_j . x) / sqrt(n), with the mean over a taken."""
    x, width = normal(3, 2), 4
    network = FiniteNetwork(fcn("tanh"), (2,), width)
    normals = np.tile(normal(network.normals), (network.normals, 1))
    found = hidden_response(network, x, normals, np.eye(network.normals)).sum(axis=0)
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
