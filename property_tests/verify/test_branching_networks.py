"""The headline claims and the checks, on networks that branch, resize, multiply or keep pixels."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.support.progress import Progress
from widelimit.verify.checks.check_kernel import effort_for
from widelimit.verify.engine import decide, effort, structure
from widelimit.verify.engine.choice_of_networks import chosen_networks
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.suite.catalog import catalog
from widelimit.verify.suite.run import run

from helpers import FALSE_ALARM, normal

OPTIONS = {"seed": 0, "error_rate": FALSE_ALARM, "progress": False}
check_kernel = functools.partial(wl.check_kernel, tolerance=0.05, budget=20, **OPTIONS)
nngp = functools.partial(wl.nngp, backend="numpy")

RELU, ERF = wl.Activation("relu"), wl.Activation("erf")
DENSE, CONV = wl.Dense(bias_var=0.1), wl.Conv([3], bias_var=0.1)
PAIR = 2**0.5 * np.array([[1, 0], [0.6, 0.8]])
POST_ACTIVATION = wl.Network(DENSE, RELU, wl.Residual(wl.Dense()), RELU, wl.Dense())


DOWN_AND_UP = [wl.AvgPool([2]), CONV, RELU, wl.Resize([8], "linear")]
MODELS = {
    "a U-Net that resizes": (
        wl.Network(CONV, RELU, wl.Concat([], DOWN_AND_UP), CONV, RELU, wl.GlobalAvgPool(), DENSE),
        ["resize scaled to match", "nearest in place of linear", "filters in place of avg_pool"],
    ),
    "a decoder that ends in upsampling": (
        wl.Network(wl.Conv([2], stride=2), RELU, wl.ConvTranspose([2], stride=2), wl.Flatten()),
        ["circular padding"],
    ),
    "a DenseNet with a frozen layer": (
        wl.Network(
            wl.Conv([2], trainable=False),
            wl.Repeat(2, wl.Concat([], [RELU, CONV], shares=[2, 1])),
            wl.SumPool([2]),
            wl.GlobalSumPool(),
        ),
        ["filters in place of sum_pool", "flatten in place of global_sum_pool", "final dense"],
    ),
    "a gate that keeps its pixels": (
        wl.Network(wl.Product([CONV, ERF], [CONV, wl.Scale(-2)]), wl.KeepPixels(), DENSE),
        ["the middle pixel in place of keep_pixels", "global_avg_pool in place of pixel"],
    ),
    "readouts in branches": (
        wl.Network(CONV, RELU, wl.Sum(wl.Pixel([7]), [wl.AvgPool([2]), wl.Pixel([0])]), DENSE),
        ["the readout scaled to match", "global_avg_pool in place of pixel"],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gets_all_four_claims(name, monkeypatch):
    """With no budget, the symbolic and exact evidence is left."""
    poor = dataclasses.replace(effort.EFFORTS["quick"], budget=1e-9)
    monkeypatch.setitem(effort.EFFORTS, "quick", poor)
    model, expected = MODELS[name]
    report = run(model=model, data=normal(3, 8, 2), effort="quick", backend="numpy")
    assert [outcome.crash for outcome in report.outcomes] == [None] * 4
    for outcome in report.outcomes:
        findings = outcome.findings
        exact = {check.verdict for check in findings.evidence if check.method != "statistical"}
        assert exact <= {Verdict.CONFIRMED, None}
        assert all(map(decide.caught, findings.controls))
    said = " ".join(change.what for o in report.outcomes for change in o.findings.changes)
    assert [words for words in expected if words not in said] == []


SHUFFLED = [wl.Resize([2]), wl.Resize([4])]


@pytest.mark.parametrize(
    ("middle", "mixes"),
    [
        (wl.Sum([], SHUFFLED), True),
        (wl.Product([], [*SHUFFLED, CONV]), False),
        (wl.Concat([], SHUFFLED), False),
        (wl.Resize([6], "linear"), True),
        (wl.ConvTranspose([3], stride=2), False),
        (wl.LayerNorm(over="all"), False),
    ],
)
def test_weight_sharing_matters_just_where_pixels_are_mixed(middle, mixes):
    x = normal(2, 4, 2)
    cnn, lcn = (wl.Network(first([3]), middle, wl.Flatten()) for first in (wl.Conv, wl.Local))
    assert structure.mixes_pixels(cnn) == mixes
    assert np.allclose(nngp(cnn, x), nngp(lcn, x)) != mixes


@pytest.mark.parametrize(
    ("claim", "layers", "reason"),
    [
        ("cnn-equals-lcn", [CONV, wl.Sum([], SHUFFLED)], "pooling by another name"),
        ("cnn-equals-lcn", [wl.ConvTranspose([2])], "has a locally connected form"),
        ("pooling-invariance", [CONV, wl.Conv([2], stride=4)], "no shift"),
    ],
)
def test_a_claim_that_does_not_apply_says_why(claim, layers, reason):
    (examined,) = chosen_networks(wl.Network(*layers, wl.Flatten()), normal(3, 4, 2), 0)
    assert reason in catalog()[claim].objection(examined)


def test_the_bundled_images_are_enlarged_for_a_model_that_needs_it():
    model = wl.Network(CONV, wl.Concat([], [wl.AvgPool([2]), wl.Resize([32])]), wl.Flatten())
    (examined,) = chosen_networks(model, None, 0)
    assert (examined.full_size, examined.small()) == ((32,), (4,))


def test_a_network_with_no_formula_is_sent_to_check_kernel():
    with pytest.raises(wl.InputError, match=r"no exact kernel to verify: layer 4.*widelimit check"):
        run(model=POST_ACTIVATION)


def test_a_network_with_no_formula_is_held_to_a_kernel_found_by_integration():
    """Its output is relu(h + g), for h = relu(z) and an independent g of the same mean square."""
    z, g = np.meshgrid(*[np.linspace(-8, 8, 801)] * 2)
    density = np.exp(-(z**2 + g**2) / 2)
    square = 1.1 * np.average(np.maximum(np.maximum(z, 0) + g / 2**0.5, 0) ** 2, weights=density)
    assert check_kernel(POST_ACTIVATION, PAIR[:1], [[square]])
    # What it would be if h + g were Gaussian
    assert check_kernel(POST_ACTIVATION, PAIR[:1], [[1.1 / 2]]).verdict == "refuted"


def ladder_of(net, tolerance=0.01):
    bar = Progress("", 1, show=False)
    return Ladders(PAIR, effort_for(tolerance, 300), (0,), "numpy", bar).ladder(net)


def concat(*shares):
    join = wl.Concat([DENSE, RELU], [DENSE, ERF, wl.Scale(3)], shares=shares)
    return wl.Network(join, wl.Dense())


@pytest.mark.parametrize("shares", [(1, 2), (0.37, 0.63), (1, 2**0.5), (1, 30)])
def test_every_rung_keeps_the_shares_of_a_concat(shares):
    for rung in ladder_of(concat(*shares)):
        assert rung.widths[0] / rung.widths[1] == pytest.approx(
            shares[0] / shares[1], rel=0.01 / 30
        )
        assert min(rung.widths) >= 8


@pytest.mark.parametrize(
    "net",
    [
        concat(2, 1),
        wl.Network(wl.Product([DENSE, ERF], DENSE), DENSE),
        wl.Network(DENSE, wl.Product([], [wl.Scale(2), ERF]), DENSE),
        wl.Network(DENSE, ERF, RELU, DENSE),
    ],
)
def test_the_kernels_of_ordinary_compounds_are_confirmed(net):
    assert check_kernel(net, PAIR, nngp(net, PAIR))


SATURATED = wl.Activation("Heaviside(x - 0.9999)")
RARE = "too few units fire"
UNDECIDABLE = {
    "a tiny share": ([concat(1, 1e-6).layers[0]], "a branch has only"),
    "two activations in a row": ([wl.Dense(), wl.Activation("tanh"), SATURATED], RARE),
    "a rare sum": (
        [wl.Sum(*[[wl.Dense(), wl.Activation("tanh"), wl.Scale(0.5)]] * 2), SATURATED],
        RARE,
    ),
    "many factors": ([wl.Product(*[wl.Dense()] * 14)], "at layer 1 (product)"),
    "a high power": ([wl.Dense(), wl.Product(*[[]] * 14)], "at layer 2 (product)"),
    "no variance": ([wl.Product(wl.Dense(), wl.Dense()), wl.Activation("exp(x/2)")], RARE),
}


@pytest.mark.parametrize(("layers", "reason"), UNDECIDABLE.values(), ids=UNDECIDABLE)
def test_what_narrow_networks_would_miss_is_inconclusive_with_its_reason(layers, reason):
    result = check_kernel(wl.Network(*layers, wl.Dense()), PAIR, np.zeros((2, 2)), budget=5)
    assert result.verdict == "inconclusive"
    assert reason in result.detail


KEPT = wl.Network(wl.Dense(), RELU, wl.KeepPixels(), wl.Dense())
SIGNALS = np.array([PAIR, PAIR[::-1] * [1, -1], PAIR])


def test_check_kernel_has_a_row_for_each_kept_pixel():
    kernel = nngp(KEPT, SIGNALS)
    assert check_kernel(KEPT, SIGNALS, kernel)
    kernel[2, 5] += 0.1
    assert check_kernel(KEPT, SIGNALS, kernel).off == [(2, 5)]
    with pytest.raises(wl.InputError, match=r"keeps 2 pixels, so it must be \(6, 6\)"):
        check_kernel(KEPT, SIGNALS, np.eye(3))
    with pytest.raises(wl.InputError, match="300 rows; the limit is 256"):
        check_kernel(KEPT, normal(3, 100, 1), np.eye(300))


def test_check_sampler_has_a_row_for_each_kept_pixel():
    def sampler(x, width, seed):
        generator = np.random.default_rng(seed)
        hidden = np.maximum(x.reshape(-1, 2) @ generator.normal(size=(2, width)) / 2**0.5, 0)
        return hidden @ generator.normal(size=(width, 32)) / width**0.5

    assert wl.check_sampler(KEPT, SIGNALS[:2], sampler, tolerance=0.15, **OPTIONS)


def test_the_command_picks_the_rows_of_the_inputs_that_it_picks(widelimit):
    Path("m.json").write_text(json.dumps(KEPT.to_dict()))
    np.save("x.npy", SIGNALS)
    np.save("k.npy", nngp(KEPT, SIGNALS))
    command = "check m.json x.npy --kernel k.npy --count 2 --tolerance 0.05 --error-rate 1e-6"
    assert widelimit(*command.split())[0] == 0


def test_inputs_of_different_sizes_are_checked():
    net, x = wl.Network(CONV, RELU, wl.GlobalAvgPool(), DENSE), [normal(4, 1), normal(5, 1)]
    for factor, verdict in (1, "confirmed"), (1.2, "refuted"):
        assert check_kernel(net, x, factor * nngp(net, x), tolerance=0.05).verdict == verdict
