"""Users' own kernels and samplers."""

import numpy as np
import pytest
import sympy as sp
from hypothesis import given
from scipy.special import erf

import widelimit as wl
from widelimit import strategies, testing
from widelimit.kernels.support.formulas import rules

from helpers import cnn, fcn, normal

NET, X = fcn("erf", 2, weight_var=2), normal(3, 4)


def kernel(x):
    return wl.nngp(NET, x, backend="numpy")


def test_a_deep_cnn():
    net, x = cnn(depth=3, bias_var=0.01), normal(3, 4, 4, 1)
    true = wl.nngp(net, x, backend="numpy")
    one_pair = true.copy()
    one_pair[[0, 2], [2, 0]] += 0.05 * np.sqrt(true[0, 0] * true[2, 2])
    assert wl.check_kernel(net, x, true, seed=0).verdict == "confirmed"
    result = wl.check_kernel(net, x, one_pair, seed=0)
    assert (result.verdict, result.off) == ("refuted", [(0, 2)])
    assert abs(result.difference[0, 2] - 0.05) < result.radius[0, 2] + 0.004


def test_our_own_formula_plays_no_part(monkeypatch):
    true = kernel(X)
    monkeypatch.setattr(rules, "DENSE", 1.03 * rules.DENSE)
    assert wl.check_kernel(NET, X, true, seed=0)
    assert wl.check_kernel(NET, X, kernel, seed=0).verdict == "refuted"


def test_a_function_of_two_inputs_and_any_number_of_threads():
    results = [
        wl.check_kernel(NET, X, lambda a, b: wl.nngp(NET, a, b, backend="numpy"), seed=1, threads=n)
        for n in (1, 3)
    ]
    assert all(results)
    assert (results[0].difference == results[1].difference).all()


def test_one_triangle_is_enough_to_refute():
    claimed = kernel(X)
    claimed[2, 0] += 0.2
    assert wl.check_kernel(NET, X, claimed, seed=0).off == [(2, 0)]


def test_blank_and_repeated_inputs():
    x = np.array([X[0], X[0], 0 * X[0]])
    assert wl.check_kernel(NET, x, kernel, seed=0)
    assert wl.check_kernel(
        NET, x, kernel(x) + 0.1 * (np.arange(9) == 8).reshape(3, 3), seed=0
    ).off == [(2, 2)]


def test_a_network_with_no_hidden_layer():
    assert wl.check_kernel(wl.Network(wl.Dense()), X, X @ X.T / 4, seed=0)
    result = wl.check_kernel(wl.Network(wl.Dense()), X, sp.Matrix(X @ X.T), seed=0)
    assert not result
    assert "+3 times the diagonal" in repr(result)


@pytest.mark.parametrize("budget", [0, 1])
def test_the_end_of_the_budget_is_inconclusive(budget):
    result = wl.check_kernel(NET, X, kernel(X), seed=0, tolerance=0.004, budget=budget)
    assert result.verdict == "inconclusive"
    assert "budget" in repr(result)


@pytest.mark.parametrize(
    ("claimed", "keys", "message"),
    [
        (np.eye(2), {}, r"must be \(3, 3\)"),
        (0.5, {}, r"must be \(3, 3\)"),
        (np.ones(3), {}, r"must be \(3, 3\)"),
        (np.full((3, 3), np.nan), {}, "NaN"),
        ("kernel.npy", {}, "real numbers"),
        (np.eye(3), {"tolerance": 5}, "fraction"),
        (np.eye(3), {"budget": -1}, "seconds"),
    ],
)
def test_bad_requests(claimed, keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.check_kernel(NET, X, claimed, seed=0, **keys)


def sampler(scale=2**0.5, shift=0, last=None):
    def outputs(x, width, seed):
        generator = np.random.default_rng(seed)
        for _ in range(2):
            x = erf(x @ generator.normal(0, scale, (x.shape[1], width)) / x.shape[1] ** 0.5)
        for size in [last, 16] if last else [16]:
            x = x @ generator.normal(size=(x.shape[1], size)) / x.shape[1] ** 0.5
        return x + shift

    return outputs


def test_a_right_sampler_is_confirmed():
    testing.assert_sampler(NET, X, sampler())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"scale": 2}, r"K\[\d, \d\] is off: \+"),
        ({"shift": 0.1}, "has mean"),
        ({"last": 1}, "quartiles"),
    ],
)
def test_a_wrong_sampler_is_refuted(wrong, message):
    with pytest.raises(AssertionError, match=f"(?s)refuted.*{message}"):
        testing.assert_sampler(NET, X, sampler(**wrong))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x, width, seed: np.ones(3), "every seed"),
        (lambda x, width, seed: np.ones((1, 3)), "shape"),
        (lambda x, width, seed: np.full(3, np.nan), "not finite"),
        (None, "must be a function"),
    ],
)
def test_a_broken_sampler_is_named(bad, message):
    with pytest.raises(wl.InputError, match=message):
        wl.check_sampler(NET, X, bad, seed=0)


def test_a_failed_assertion_says_which_entries_and_by_how_much():
    with pytest.raises(
        AssertionError, match=r"(?s)seed 0.*refuted.*K\[\d, \d\] is off: \+\d+\.\d+% \+-"
    ):
        testing.assert_kernel(NET, X, 1.1 * kernel(X))


@given(strategies.networks((4, 3), extras=["residual"]), strategies.inputs((4, 3), channels=2))
def test_the_public_strategies_fit_each_other(net, x):
    assert x.shape[1:] == (4, 3, 2)
    assert wl.sample(net, x, width=2, draws=1, seed=0).shape == (1, len(x), 1)
