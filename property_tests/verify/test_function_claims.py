"""The claims that hold each public function to a second route."""

import inspect
import warnings

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.analysis import propagation, symbolic_expectations
from widelimit.kernels.corrections import influence
from widelimit.kernels.inference import cholesky
from widelimit.limits.bayesian import problem
from widelimit.limits.networks import normals, weighted
from widelimit.verify.claims.functions import plain_integrals
from widelimit.verify.claims.functions.comparison import Comparison, compared
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

UNCLAIMED = {
    "fashion_mnist": "it reads a file, and computes nothing",
    "read_graphs": "it reads files, and computes nothing",
}


def test_every_public_function_is_judged_by_a_claim():
    functions = {name for name in wl.__all__ if not inspect.isclass(getattr(wl, name))}
    functions = {name for name in functions if callable(getattr(wl, name))}
    judged = {name for claim in catalog().values() for name in claim.calls}
    assert functions - judged <= set(UNCLAIMED) <= functions


def scaled(owner, name, factor):
    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *given: factor * original(*given))

    return plant


def one_stream_for_all_blocks(patch):
    original = normals.Block.generator
    patch.setattr(normals.Block, "generator", lambda block: original(block._replace(number=0)))


def steeper_symbolic_slopes(patch):
    original = symbolic_expectations.of_equation

    def steeper(equation):
        return original(equation) * (1.001 if equation.is_slope else 1)

    patch.setattr(symbolic_expectations, "of_equation", steeper)


PLANTED = {
    "symbolic-kernel-matches-the-recursion": steeper_symbolic_slopes,
    "monte-carlo-averages-its-networks": one_stream_for_all_blocks,
    "samplers-have-their-laws": scaled(weighted, "_in_own_span", 1.05),
    "posterior-matches-linear-algebra": scaled(cholesky.Triangle, "log_determinant", 1.000001),
    "selection-matches-refitting": scaled(cholesky.Triangle, "left_out", 1.0001),
    "finite-posterior-is-a-mixture": scaled(problem.Problem, "log_likelihood", 1.0001),
    "fixed-points-match-iteration": scaled(propagation, "_depth_scale", 1.0001),
    "finite-width-matches-differences": scaled(influence, "_covariance", 1.001),
}


@pytest.mark.parametrize("claim", PLANTED)
def test_a_small_planted_bug_is_refuted(claim, monkeypatch):
    def verdict():
        return run([claim], effort="quick").outcomes[0].verdict

    assert verdict() is Verdict.CONFIRMED
    PLANTED[claim](monkeypatch)
    assert verdict() is Verdict.REFUTED


@pytest.mark.parametrize("found", [[1, np.nan], [1, np.inf], [[1, 2]], None, [1, 2 + 1e-9]])
def test_a_result_that_is_not_the_true_one_is_refuted(found):
    assert Comparison("a result", found, [1, 2]).check().verdict is Verdict.REFUTED


def test_a_right_result_that_warns_is_refuted():
    @compared
    def examine(_):
        warnings.warn("it may be off", wl.AccuracyWarning, stacklevel=1)
        yield Comparison("a result", 1, 1)

    assert decide.conclude(examine(None)) is Verdict.REFUTED


@pytest.mark.parametrize("name", ["hard_tanh", "elu", "mish"])
def test_an_activation_that_is_not_written_out_is_read_from_its_expression(name, monkeypatch):
    written = plain_integrals.NAMED[name]
    monkeypatch.delitem(plain_integrals.NAMED, name)
    covariance = np.array([[1.3, 0.4], [0.4, 0.7]])
    found, true = (
        plain_integrals.maps(f, covariance) for f in (plain_integrals.named(name), written)
    )
    np.testing.assert_allclose(found, true, rtol=1e-9)
