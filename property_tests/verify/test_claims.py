import dataclasses
from unittest import mock

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.recursion import geometry
from widelimit.kernels.support.formulas import rules
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.verify import datasets
from widelimit.verify.claims.matthews2018 import mmd
from widelimit.verify.engine import effort
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.statistical_tests import Examiner
from widelimit.verify.suite import workers
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import error_rate, run

from helpers import cnn, fcn, normal, z_limit

SMALL = wl.Network(wl.Conv([3], bias_var=0.2), wl.Activation("erf"), wl.GlobalAvgPool(), wl.Dense())


def verdicts(*ids, **keys):
    return {o.claim.id: o.verdict for o in run(ids, effort="quick", **keys).outcomes}


def test_the_four_headline_claims_run_on_a_users_network_and_data():
    report = run(model=SMALL, data=normal(5, 6, 2), effort="quick")
    assert [o.verdict for o in report.outcomes] == [Verdict.CONFIRMED] * 4
    assert not any(catalog()[claim].is_headline for claim in report.skipped)
    for outcome in report.outcomes:
        assert "not decided" not in outcome.claim.in_words(outcome.findings)


def test_the_suite_takes_the_whole_layer_language(monkeypatch):
    # Pooled networks are noisy, and the draws needed grow as the inverse square of this margin.
    coarse = dataclasses.replace(effort.EFFORTS["quick"], covariance=0.05)
    monkeypatch.setitem(effort.EFFORTS, "quick", coarse)
    block = wl.Residual(wl.Activation("tanh"), wl.Conv([2], dilation=2), shortcut=wl.Dense())
    net = wl.Network(wl.Conv([3]), block, wl.LayerNorm(), wl.AvgPool([2]), wl.GlobalAvgPool())
    assert set(verdicts(model=net, data=normal(5, 8, 2)).values()) == {Verdict.CONFIRMED}


def test_a_claim_gives_the_same_evidence_alone():
    keys = {"model": fcn("erf"), "data": normal(4, 3), "effort": "quick"}
    together, alone = run(**keys).outcomes[1], run(["mc-variance-rate"], **keys).outcomes[0]
    assert together.findings == alone.findings


def test_the_evidence_does_not_depend_on_the_threads():
    ids = ["dense-head", "mmd-against-width", "finite-width-variance", "mc-rank"]
    one, three = (run(ids, effort="quick", seed=7, threads=n).outcomes for n in (1, 3))
    assert [o.findings for o in one] == [o.findings for o in three]


@pytest.mark.parametrize("other_threads", [0, 1], ids=["forked", "spawned"])
def test_processes_find_what_one_does(monkeypatch, other_threads):
    ids = ["mc-rank", "pixel-readout", "lemma-f8-corrected", "layer-pixel"]
    alone = run(ids, effort="quick", threads=1).outcomes
    monkeypatch.setattr(workers, "_TASKS_FOR_A_PROCESS", 2)
    monkeypatch.setattr(workers.threading, "active_count", lambda: 1 + other_threads)
    settle = mock.create_autospec(Examiner.settle, side_effect=Examiner.settle)
    monkeypatch.setattr(Examiner, "settle", settle)
    shared = run(ids, effort="quick", threads=2).outcomes
    settle.assert_not_called()  # in this process
    assert [(o.claim, o.findings) for o in shared] == [(o.claim, o.findings) for o in alone]


def test_the_error_rates_add_up_to_the_promise():
    drawing = [c for c in catalog().values() if c.objection or "statistical" in c.methods]
    assert sum(map(error_rate, drawing)) == pytest.approx(1e-3)


@pytest.mark.parametrize("function", ["identity", "largest_first", "largest_last"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_mmd_agrees_with_the_authors_within_the_errors(function, depth):
    stored = datasets.matthews_mmd()
    x, curves = np.array(stored["x"]), stored[function]
    for index in (2, 5, 10, 30):
        rung, at = mmd.rung(function, depth, index), (depth - 1, stored["H"].index(index))
        network = FiniteNetwork(rung.network, x.shape[1:], rung.widths, span=len(x))
        kernels = Ensemble(network, x, seed=index).first(2048).kernels
        value, variance = mmd.estimate(kernels, wl.nngp(rung.network, x, backend="numpy"))
        mean, stderr = (np.array(curves[key])[at] for key in ("mmd2_mean", "mmd2_se"))
        assert abs(value - mean) < z_limit(36) * np.sqrt(variance + stderr**2)


def test_a_dropped_bias_in_the_kernel_is_refuted(monkeypatch):
    monkeypatch.setattr(rules, "CONV", rules.CONV - rules.bias_var)
    net = wl.Network(wl.Conv([3], bias_var=0.2), wl.Activation("relu"), wl.Flatten(), wl.Dense())
    found = verdicts("convergence-in-distribution", model=net, data=normal(5, 4, 2))
    assert found == {"convergence-in-distribution": Verdict.REFUTED}


def test_padding_that_does_not_wrap_is_refuted(monkeypatch):
    sources = geometry.Window.sources

    def zero_padded(window, outputs):
        return sources(dataclasses.replace(window, padding="same"), outputs)

    monkeypatch.setattr(geometry.Window, "sources", zero_padded)
    net, x = cnn(readout=wl.GlobalAvgPool()), normal(3, 6, 6, 1)
    assert (
        verdicts("pooling-invariance", model=net, data=x)["pooling-invariance"] is Verdict.REFUTED
    )


def test_a_control_that_slips_makes_the_claim_inconclusive():
    constant = np.arange(1.0, 4).reshape(3, 1, 1, 1) * np.ones((6, 6, 1))  # shifts change nothing
    assert (
        verdicts("pooling-invariance", data=constant)["pooling-invariance"] is Verdict.INCONCLUSIVE
    )


def test_too_small_a_budget_is_inconclusive_and_says_so(monkeypatch):
    poor = dataclasses.replace(effort.EFFORTS["quick"], budget=1e-3)
    monkeypatch.setitem(effort.EFFORTS, "quick", poor)
    report = run(["mc-variance-rate"], effort="quick")
    assert report.exit_status == 3
    assert "budget" in report.outcomes[0].findings.evidence[0].detail


@pytest.mark.parametrize(
    ("ids", "keys", "message"),
    [
        (["pooling"], {}, "unknown claim"),
        (["dropout"], {"model": fcn()}, "leave out --model"),
        (["cnn-equals-lcn"], {"model": fcn()}, "does not apply"),
        ([], {"model": wl.Network(wl.Dense())}, "no claim applies"),
        ([], {"data": np.zeros((5, 4, 4, 1))}, "not all zero"),
        ([], {"data": normal(5, 4, 4)}, "no channel axis"),
    ],
)
def test_bad_requests(ids, keys, message):
    with pytest.raises(wl.InputError, match=message):
        run(ids, **keys)
