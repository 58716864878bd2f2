"""The four headline claims fail when what they name is broken, and take any model with pixels."""

import dataclasses
import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.limits.networks import weighted
from widelimit.limits.sampling.drawing import Drawing
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.novak2019.convergence_in_distribution import sampled_distance
from widelimit.verify.engine import decide, effort, sampled
from widelimit.verify.engine.choice_of_networks import chosen_networks
from widelimit.verify.engine.claim import Change, Check, Findings, Verdict
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

from helpers import normal, z_limit

monte_carlo = importlib.import_module("widelimit.limits.sampling.monte_carlo")

ROOT = Path(__file__).parents[2]
IDS = ["convergence-in-distribution", "mc-variance-rate", "cnn-equals-lcn", "pooling-invariance"]
RELU, ERF = wl.Activation("relu"), wl.Activation("erf")
DENSE = wl.Network(wl.Dense(weight_var=2, bias_var=0.1), RELU, wl.Dense())
ZERO_PADDED = wl.Network(wl.Conv([3, 3], bias_var=0.1), RELU, wl.GlobalAvgPool(), wl.Dense())
VECTORS, IMAGES = normal(3, 4), normal(3, 4, 4, 1)


def result_of(claim, model, data, **keys):
    (outcome,) = run([claim], model=model, data=data, effort="quick", **keys).outcomes
    assert outcome.crash is None
    return outcome


def refuted(outcome):
    assert outcome.verdict is Verdict.REFUTED
    names = [check.name for check in outcome.findings.evidence if check.verdict == "refuted"]
    assert names[0] in outcome.claim.in_words(outcome.findings)
    return names


@pytest.fixture
def no_budget(monkeypatch):
    """It leaves the symbolic and exact evidence."""
    poor = dataclasses.replace(effort.EFFORTS["quick"], budget=1e-9)
    monkeypatch.setitem(effort.EFFORTS, "quick", poor)


def test_monte_carlo_that_reuses_its_first_block_is_refuted(monkeypatch):
    draw = Drawing.draw
    monkeypatch.setattr(Drawing, "draw", lambda job, block: draw(job, block._replace(number=0)))
    names = refuted(result_of("mc-variance-rate", DENSE, VECTORS))
    assert names == ["M = 2,000: M x variance over seeds / one network's"]


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_wrong_standard_error_is_refuted(monkeypatch, factor):
    estimate = monte_carlo._estimate

    def wrong(*given):
        found = estimate(*given)
        return dataclasses.replace(found, stderr=factor * found.stderr)

    monkeypatch.setattr(monte_carlo, "_estimate", wrong)
    names = refuted(result_of("mc-variance-rate", DENSE, VECTORS))
    assert names == ["M = 128: reported / true stderr", "M = 2,000: reported / true stderr"]


def test_monte_carlo_that_ignores_the_width_is_refuted(monkeypatch):
    monkeypatch.setattr(monte_carlo, "Drawing", lambda net, x, _, *rest: Drawing(net, x, 8, *rest))
    assert refuted(result_of("mc-variance-rate", DENSE, VECTORS))


def test_samples_that_stay_far_from_gaussian_are_refuted(monkeypatch):
    def with_a_random_scale(*given, draws, seed, **keys):
        scales = np.random.default_rng(seed).choice([0.5, 1.5], (draws, 1, 1)) ** 0.5
        return scales * wl.sample(*given, draws=draws, seed=seed, **keys)

    monkeypatch.setattr(sampled, "sample", with_a_random_scale)
    names = refuted(result_of("convergence-in-distribution", DENSE, VECTORS))
    assert "sampled outputs' distance from Gaussian: wide / narrow" in names


@pytest.mark.parametrize("variances", [(1, 1), (0.5, 1.5)])
def test_the_sampled_distance_of_a_known_law(variances):
    count, outputs = 20_000, 8
    x = normal(count, 1, outputs) * np.resize(variances, count)[:, None, None] ** 0.5
    draws = Draws(x @ x.swapaxes(1, 2) / outputs, x, None, None)
    value, variance = sampled_distance(draws, np.ones((1, 1)))
    mixture, gaussian = ((1 + np.array(s) / outputs) ** (-outputs / 2) for s in (variances, 1))
    assert abs(value - (mixture.mean() - gaussian)) < z_limit(2) * np.sqrt(variance)


def test_lcns_that_share_their_weights_slip_the_control(monkeypatch):
    original = weighted.weighted

    def shared(layer, *rest):
        return original(wl.Conv(**vars(layer)) if isinstance(layer, wl.Local) else layer, *rest)

    monkeypatch.setattr(weighted, "weighted", shared)
    model = wl.Network(wl.Conv([2], stride=2, bias_var=0.1), RELU, wl.Flatten(), wl.Dense())
    outcome = result_of("cnn-equals-lcn", model, normal(3, 4, 2))
    slipped = [check.name for check in outcome.findings.controls if not decide.caught(check)]
    assert slipped == ["finite LCNs: outputs' difference at equal patches"]
    assert outcome.verdict is Verdict.INCONCLUSIVE
    assert slipped[0] in outcome.claim.in_words(outcome.findings)


def test_a_pooled_kernel_of_the_wrong_size_is_refuted(monkeypatch):
    monkeypatch.setattr(wl.GlobalAvgPool, "build", wl.GlobalSumPool.build)
    # No other test has this network, so no equations that were kept for it can be in the way.
    model = wl.Network(wl.Conv([3, 3], bias_var=0.1009), RELU, wl.GlobalAvgPool(), wl.Dense())
    assert refuted(result_of("pooling-invariance", model, IMAGES[:, :2], backend="numpy")) == [
        "pooled kernel - flatten kernel's mean over shifts",
        "finite pooled networks - pooled kernel",
    ]


def test_zero_padding_is_reported_with_its_effect(widelimit):
    Path("m.json").write_text(json.dumps(ZERO_PADDED.to_dict()))
    np.save("x.npy", IMAGES[:2])
    given = "--model m.json --data x.npy --inputs 2 --pixels 4"
    command = f"verify pooling-invariance {given} --effort quick --json r.json --html r.html"
    status, out, _ = widelimit(*command.split())

    x = IMAGES[:2]
    kernel = wl.nngp(ZERO_PADDED, x)
    moved = (wl.nngp(ZERO_PADDED, np.roll(x, 1, axis), x) for axis in (1, 2))
    change = max(decide.relative_difference(kernel, other) for other in moved)
    report = json.loads(Path("r.json").read_text())
    ((what, effect),) = (each.values() for each in report["claims"][0]["changes"])
    assert status == 0
    assert what == "circular padding in place of zeros"
    assert what in " ".join(out.split())
    assert float(effect.split()[-1].rstrip("%")) == pytest.approx(100 * change, rel=0.05)
    assert given in Path("r.html").read_text()
    assert (report["inputs"], report["pixels"]) == (2, 4)


MODELS = {
    "a pixel far from the corner": (
        wl.Network(wl.Conv([3], stride=2), ERF, wl.Pixel([11])),
        (24, 1),
        ["readout scaled to match", "final dense layer", "global_avg_pool in place of pixel"],
    ),
    "a projection, local layers, dropout and a dense head": (
        wl.Network(
            wl.Local([2], padding="valid", dilation=2),
            ERF,
            wl.Dropout(0.2),
            wl.Project([1, -1] * 4),
            wl.Dense(),
            ERF,
            wl.Dense(),
        ),
        (10, 2),
        ["flatten in place of project", "in place of valid", "conv in place of local", "dropout"],
    ),
    "pooling inside a residual": (
        wl.Network(
            wl.Conv([2, 1]),
            wl.Residual(ERF, wl.Conv([1, 2], stride=2), shortcut=wl.AvgPool([2, 2])),
            wl.GlobalAvgPool(),
            wl.Residual(ERF, wl.Dense()),
        ),
        (4, 4, 1),
        ["filters in place of avg_pool", "flatten in place of global_avg_pool"],
    ),
    "dense layers on pixels": (
        wl.Network(wl.Dense(), ERF, wl.Flatten(), wl.Dense()),
        (4, 2),
        ["global_avg_pool in place of flatten"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("no_budget")
def test_one_model_gets_all_four_claims(name):
    model, shape, expected = MODELS[name]
    report = run(model=model, data=normal(3, *shape), effort="quick", backend="numpy")
    assert [(o.claim.id, o.crash) for o in report.outcomes] == [(claim, None) for claim in IDS]
    for outcome in report.outcomes:
        findings = outcome.findings
        exact = {check.verdict for check in findings.evidence if check.method != "statistical"}
        assert exact <= {Verdict.CONFIRMED, None}
        assert all(map(decide.caught, findings.controls))
        assert outcome.verdict is Verdict.INCONCLUSIVE
        assert "budget" in outcome.claim.in_words(findings)
    said = " ".join(change.what for o in report.outcomes for change in o.findings.changes)
    assert [words for words in expected if words not in said] == []


@pytest.mark.usefixtures("no_budget")
def test_a_change_to_both_built_in_networks_is_given_once():
    (outcome,) = run(["mc-variance-rate"], data=normal(5, 6, 6, 1), effort="quick").outcomes
    figures = []
    for examined in chosen_networks(None, normal(5, 6, 6, 1), 0):
        kernels = (wl.nngp(examined.network, examined.at(size)) for size in ((4, 4), (6, 6)))
        small, full = (k / np.sqrt(np.outer(np.diag(k), np.diag(k))) for k in kernels)
        figures.append(f"{np.abs(small - full).max():.2g} ({examined.name})")
    effect = f"against 6x6, the kernel's correlations move by up to {' and '.join(figures)}"
    assert outcome.findings.changes == [
        Change("finite networks on inputs downsampled to 4x4", effect)
    ]


@pytest.mark.parametrize("name", ["examples/resnet.toml", "benchmarks/models/myrtle5.json"])
def test_no_headline_claim_objects_to_the_example_models(name):
    (examined,) = chosen_networks(wl.load_model(ROOT / name), None, 0)
    assert [catalog()[claim].objection(examined) for claim in IDS] == [None] * 4


def test_a_model_with_no_pixels_is_told_why_two_claims_do_not_apply():
    (examined,) = chosen_networks(wl.load_model(ROOT / "benchmarks/models/fcn8_relu.json"), None, 0)
    reasons = [catalog()[claim].objection(examined) for claim in IDS]
    assert reasons[:2] == [None, None]
    assert all("no layer with weights sees pixels" in reason for reason in reasons[2:])


def test_the_options_set_the_inputs_and_pixels():
    outcome = result_of("mc-variance-rate", ZERO_PADDED, normal(9, 6, 2, 1), inputs=7, pixels=3)
    assert outcome.verdict is Verdict.CONFIRMED
    for check in outcome.findings.evidence:
        assert "7 inputs of 6x2x1 downsampled to 3x2" in check.detail


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": 1}, "2 or more"),
        ({"inputs": 17}, "the limit is 16"),
        ({"inputs": 4, "data": IMAGES}, "only 3 different inputs"),
        ({"pixels": 1}, "2 or more"),
        ({"pixels": 33, "data": normal(2, 40, 40, 1)}, "1,024 pixels in all"),
        ({"pixels": 4, "model": DENSE}, "no pixel axes"),
        (
            {"pixels": 4, "model": wl.Network(wl.Conv([5, 5], padding="valid"), wl.Flatten())},
            "larger --pixels, such as 6",
        ),
    ],
)
def test_bad_sizes(keys, message):
    with pytest.raises(wl.InputError, match=message):
        run(**keys)


@pytest.mark.parametrize("claim", IDS)
def test_a_crash_is_put_in_words(claim):
    crash = Check("crashed", "exact", Verdict.INCONCLUSIVE, detail="KeyError: 3")
    words = catalog()[claim].in_words(Findings([crash]))
    assert words.startswith("It was not decided")
    assert words.endswith("crashed with KeyError: 3.")
