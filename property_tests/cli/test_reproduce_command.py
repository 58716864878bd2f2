"""A tiny run of each experiment."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import widelimit as wl
from widelimit.cli.reproduce import sets
from widelimit.cli.reproduce.steps import Steps
from widelimit.verify.reproductions import (
    classifiers,
    figure_1,
    figure_4,
    figure_5,
    figure_6,
    figure_7,
    figure_11,
    finite_classifiers,
    mmd,
    posteriors,
    trained_classifiers,
    training,
)
from widelimit.verify.reproductions.experiment import Run
from widelimit.verify.reproductions.findings import UNTESTED

from helpers import assert_close, normal

SEARCH = trained_classifiers.Search((1e-2, 1e-9), (0,), (10,), 30, 2, 10, 2)
TINY = {
    figure_1: figure_1.Figure1Size(20, 20, 20, 4, 1, (8, 4, 4), SEARCH),
    figure_4: figure_4.Figure4Size(20, 40, 3, (1, 2), 2, 4),
    figure_5: figure_5.Figure5Size(20, 20, 8, 2, 2),
    figure_6: figure_6.Figure6Size(20, 20, 20, 7, (2, 4), 8, SEARCH._replace(rates=(1e-2,))),
    figure_7: figure_7.Figure7Size(
        20, 20, 20, 3, (1,), (1,), (2, 4), 1e-9, SEARCH._replace(steps=8)
    ),
    figure_11: figure_11.Figure11Size(20, 20, 3, (3, 2), (1, 2), (1, 400)),
    mmd: mmd.Size(50, 200),
    posteriors: posteriors.PosteriorsSize(200, *[posteriors.ChainLengths(2, 1, 16)] * 2),
    training: training.TrainingSize((16, 64), 25, 3, 64, 2.0),
}
DATA = "--data", "d.npz", "--backend", "numpy"


@pytest.fixture(autouse=True)
def tiny(widelimit, monkeypatch):
    for module, size in TINY.items():
        monkeypatch.setattr(module, "DEFAULT", size)
    monkeypatch.setattr(posteriors, "_WIDTH", 3)
    y = np.arange(80) % 2  # bright above, or bright below
    x = normal(80, 8, 8) + (2 * y - 1)[:, None, None] * np.linspace(-3, 3, 8)[:, None]
    np.savez("d.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])


def report(name):
    found = json.loads(Path(f"{name}.json").read_text())
    del found["seconds"]
    return found


def verdicts(name):
    return {claim["statement"]: claim["verdict"] for claim in report(name)["claims"]}


def assert_follows_from_its_interval(claim):
    """As docs/reproductions.md has it. A tie, or a doubt about the measurement, decides nothing."""
    (low, high), (least, most) = claim["interval"], claim["margin"]
    least = -math.inf if least is None else least
    most = math.inf if most is None else most
    expected = "inconclusive"
    if "training set" in claim["quantity"]:
        expected = UNTESTED
    if ";" not in claim["quantity"] and not low == high == least == 0:
        assert claim["estimate"] == pytest.approx((low + high) / 2)
        if least <= low and high <= most:
            expected = "confirmed"
        elif high < least or most < low:
            expected = "refuted"
    assert claim["verdict"] == expected, claim


def run_twice(widelimit, monkeypatch, name, *options, claims):
    """It must judge so many `claims`. The second run must compute nothing, and report the same."""
    status, out, err = widelimit("reproduce", name, *options)
    assert f"Wrote {name}.png and {name}.json" in err
    found, judged = report(name), [*verdicts(name).values()]
    assert len(judged) == claims
    for claim in found["claims"]:
        assert_follows_from_its_interval(claim)
    assert re.findall("confirmed|refuted|inconclusive|not tested", out) == [
        v.removesuffix(" at this size") for v in judged
    ]
    assert status == (1 if "refuted" in judged else 0 if set(judged) == {"confirmed"} else 3)
    with Image.open(f"{name}.png") as picture:
        pixels = np.asarray(picture.convert("RGB"))
    assert (np.ptp(pixels, axis=-1) > 50).sum() > 100  # empty axes and their labels are grey

    remembered = Steps.remembered
    monkeypatch.setattr(Steps, "remembered", lambda self, key, _: remembered(self, key, None))
    assert widelimit("reproduce", name, *options)[:2] == (status, out)
    assert report(name) == found
    return found["numbers"]


def test_figure_1(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "figure-1", *DATA, claims=11)
    assert list(numbers) == list(classifiers.ARCHITECTURES)
    assert numbers["FCN"]["trained"]["rate"] == 1e-2
    assert min(numbers["CNN"][kind]["accuracy"]["value"] for kind in ("gp", "trained")) > 90
    assert verdicts("figure-1")["Weight sharing does nothing for a GP"] == "confirmed"
    assert "refuted" not in verdicts("figure-1").values()


def test_figure_4(widelimit, monkeypatch):
    curves = run_twice(widelimit, monkeypatch, "figure-4", *DATA, claims=7)["accuracy"]
    assert [point["depth"] for point in curves[figure_4.UNPADDED]] == [1]
    assert curves[figure_4.PADDED][1]["value"] > 90
    # Every model gets every image right, so none beats another.
    decided = {claim: v for claim, v in verdicts("figure-4").items() if v != "inconclusive"}
    assert decided == {"Monte Carlo pooling matches exact": "confirmed"}


def test_figure_5(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "figure-5", *DATA, claims=22)["architectures"]
    assert numbers["CNN"]["features_of_a_network"] == [4, 8]
    assert np.shape(numbers["LCN, pooled"]["distance"]) == (2, 2)
    assert verdicts("figure-5")["CNN: it reaches the exact GP's"] == "confirmed"
    falls = [c for c in report("figure-5")["claims"] if "distance falls" in c["statement"]]
    assert [claim["estimate"] > 0 for claim in falls] == [True] * 5


def test_figure_6(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "figure-6", *DATA, claims=20)
    assert [point["width"] for point in numbers["LCN"]["trained"]] == [2, 4]
    assert numbers["LCN"]["gp"] == numbers["CNN"]["gp"]
    assert verdicts("figure-6")["FCN: the narrowest does not underfit"] == "confirmed"
    assert "refuted" not in verdicts("figure-6").values()


def test_figure_7(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "figure-7", *DATA, claims=10)
    assert [[point["width"] for point in d["trained"]] for d in numbers["designs"]] == [[2, 4]] * 4
    fast, slow = (numbers["families"][f"CNN, {name} rate"] for name in ("ReLU, large", "small"))
    assert (fast["fitting"]["activation"], fast["fitting"]["rate"]) == ("relu", 1e-2)
    assert slow["fitting"]["rate"] == 1e-9
    untested = {claim for claim, verdict in verdicts("figure-7").items() if verdict == UNTESTED}
    assert {claim for claim in verdicts("figure-7") if "small rate" in claim} <= untested
    assert "7: pooling helps the best CNN-GP" not in untested


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("figure-1", "A trained FCN matches its GP"),
        ("figure-6", "FCN: the widest has its GP's accuracy"),
    ],
)
def test_networks_that_do_not_fit_refute_nothing(widelimit, monkeypatch, name, claim):
    idle = SEARCH._replace(rates=(1e-9,), steps=1, seeds=12)
    for module in (figure_1, figure_6):
        monkeypatch.setattr(module, "DEFAULT", TINY[module]._replace(search=idle, test_count=40))
    widelimit("reproduce", name, *DATA)
    found = next(each for each in report(name)["claims"] if each["statement"] == claim)
    assert found["estimate"] < -20
    assert found["verdict"] == UNTESTED
    assert "fits only" in found["quantity"]


@pytest.mark.parametrize(
    ("counts", "sizes", "from_training"),
    [
        ((20, 10, 30), (20, 10, 30), (20, 10, 0)),
        ((20, 10, 999), (20, 10, 50), (20, 10, 10)),
        ((40, 999, 999), (40, 20, 20), (40, 0, 0)),
    ],
)
def test_no_image_both_chooses_and_is_scored(counts, sizes, from_training):
    whole = sets.task(Path("d.npz"), (None, None), None, seed=1)
    known = {
        x.tobytes(): (side is whole.train, y) for side in whole for x, y in zip(*side, strict=True)
    }
    split = sets.split(Path("d.npz"), counts, None, seed=0)
    assert tuple(len(part.x) for part in split) == sizes
    assert len({x.tobytes() for part in split for x in part.x}) == sum(sizes)
    for part, count in zip(split, from_training, strict=True):
        sources, labels = zip(*(known[x.tobytes()] for x in part.x), strict=True)
        assert (sum(sources), list(labels)) == (count, part.y.tolist())


def test_the_choice_does_not_depend_on_the_scored_images(widelimit):
    """Their labels are reversed, so what is right on the validation images is wrong on them."""
    data = dict(np.load("d.npz"))
    np.savez("d.npz", **data | {"y_test": 1 - data["y_test"]})
    widelimit("reproduce", "figure-1", *DATA)
    trained = report("figure-1")["numbers"]["FCN"]["trained"]
    assert (trained["rate"], trained["accuracy"]["value"] < 10) == (1e-2, True)

    # That rate would win on its fit alone, so look at the scores that choose.
    run = Run(0, "numpy", lambda _, compute: compute())
    split = sets.split(Path("d.npz"), (20, 20, 20), 4, seed=0)
    net = classifiers.network("FCN", 1)
    tried = trained_classifiers.Trainer(run, split, SEARCH).tried([(net, 8)])
    assert tried[net, 8, 1e-2, 0, 10]["accuracy"].mean() > 50
    assert split.gp_scores(net, run, [1e-4])["validation_accuracy"] > 50


def test_figure_11(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "figure-11", *DATA, claims=4)
    assert numbers["critical_weight_vars"][0] == pytest.approx(np.pi / 4, abs=1e-3)
    shallow, deep = (each["grid"][0][0] for each in numbers["accuracy"][2:])
    assert (shallow > 90, deep) == (True, 50)  # its variance has underflowed
    shallow_cnn = [v for claim, v in verdicts("figure-11").items() if claim.startswith("CNN")]
    assert shallow_cnn == ["inconclusive"] * 2  # it gets every image right, in either phase


def test_mmd(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "mmd", claims=9)
    assert numbers["between_two_rbf_gps"] == pytest.approx(0.00775, rel=0.05)
    first, *_, last = numbers["mmd2"]["identity"][2]
    assert last["value"] < first["value"] / 10
    # For each way to grow: it falls, and depth slows it. So few draws cannot match the authors'.
    assert [*verdicts("mmd").values()] == ["confirmed", "confirmed", "inconclusive"] * 3


@pytest.mark.parametrize("text", ["1,2\n3,4\n", "x,z\n1,2\n3,4\n", "Y,x\n2,1\n4,3\n"])
def test_a_tables_target_is_named_y_or_comes_last(text):
    Path("s.csv").write_text(text)
    assert [part.tolist() for part in sets.table(Path("s.csv"))] == [[[1], [3]], [2, 4]]


def test_posteriors(widelimit, monkeypatch):
    x = normal(104, 6)
    np.savetxt("s.csv", np.c_[x[:12, 0], np.sin(x[:12, 0]) + x[:12, 1]], delimiter=",")
    np.savetxt("y.csv", np.c_[x, x[:, 0] + normal(105)[1:]], delimiter=",")
    tables = "--snelson", "s.csv", "--yacht", "y.csv"
    numbers = run_twice(widelimit, monkeypatch, "posteriors", *tables, claims=12)
    assert list(numbers) == ["1-D", "XOR", "Snelson", "yacht"]
    assert numbers["XOR"]["gp"]["log_evidence"] == pytest.approx(-11.897, abs=1e-3)
    assert {claim["verdict"] for claim in report("posteriors")["claims"]} == {"inconclusive"}


def test_an_interrupted_run_with_a_damaged_step_ends_as_a_whole_one(widelimit, monkeypatch):
    command = "reproduce", "figure-4", *DATA
    widelimit(*command, "--json", "whole.json", "--store", "whole")
    exact, calls = classifiers.Task.exact, []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return exact(*arguments)

    monkeypatch.setattr(classifiers.Task, "exact", interrupted)
    assert widelimit(*command)[0] == 130
    steps = sorted(Path("figure-4.store").rglob("*.npz"))
    assert len(steps) == 5
    steps[0].write_bytes(steps[0].read_bytes()[:-40])
    assert "is damaged" in widelimit(*command)[2]
    assert report("figure-4") == report("whole")


def test_a_short_search_trains_with_cooling_and_no_other_cut(widelimit, monkeypatch):
    short = trained_classifiers.Search.short((1e-2,), (0,), batch=10, steps=30, seeds=2)
    monkeypatch.setattr(figure_1, "DEFAULT", TINY[figure_1]._replace(search=short))
    recipes = set()
    monkeypatch.setattr(
        "widelimit.limits.pytorch.training.train",
        lambda module, x, targets, recipe, seed: recipes.add(recipe),
    )
    widelimit("reproduce", "figure-1", *DATA)
    (recipe,) = recipes
    assert (recipe.steps, recipe.cooling) == (30, 6)
    assert min(recipe.slow_after, recipe.stop_after) >= recipe.steps


@pytest.mark.parametrize("other", [("--seed", "1"), ("--count", "30")])
def test_a_store_is_not_reused_for_another_run(widelimit, other):
    for options in ((), other):
        widelimit("reproduce", "figure-4", *DATA, *options)
    assert len([*Path("figure-4.store").iterdir()]) == 2


def test_the_full_size_keeps_the_tiles_of_its_kernels(widelimit, monkeypatch):
    monkeypatch.setattr(figure_4, "FULL", TINY[figure_4]._replace(depths=(1,), pooled_depth=1))
    widelimit("reproduce", "figure-4", "--full", *DATA)
    assert report("figure-4")["size"]["depths"] == [1]
    assert [*Path("figure-4.store").glob("*/tiles/*-cross")]


def test_the_experiments_estimate_is_that_of_monte_carlo():
    net, x = classifiers.network("LCN, pooled", 1), normal(5, 4, 4, 2)
    ours = next(finite_classifiers.estimates(net, x[:3], x[3:], 4, [2], seed=6))
    theirs = [wl.monte_carlo(net, x, width=4, draws=1, seed=seed).mean for seed in (7, 8)]
    assert_close(np.vstack(ours), np.mean(theirs, axis=0)[:, :3], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("figure-4", "--data", "none.npz"), "none.npz"),
        (("figure-10", *DATA, "--count", "4"), "two classes and 10 images"),
        (("figure-8", *DATA, "--plot", "f.gif"), "unknown plot format"),
        (("figure-1", *DATA, "--json", "d.npz"), "is also an input"),
        (("figure-7", *DATA, "--wide", "--full"), "two sizes"),
        (("figure-7", *DATA, "--test-count", "4"), "Each needs 10"),
        (("mmd", "--store", "d.npz"), "cannot write"),
        (("mmd", "--store", "s3://bucket/s"), "the store is a URL"),
        (("table-1", *DATA, "--store", "s3://bucket/s"), "the store is a URL"),
        (("figure-4", "--data", "first.npz"), "either way. Save small images"),
        (("table-1", "--data", "first.npz"), "either way. Save small images"),
        (("mmd", "--seed", "-1"), "seed"),
        (("posteriors", "--yacht", "short.csv"), "the yacht set is 308 rows"),
        (("posteriors", "--yacht", "narrow.csv"), "rows of 7 numbers"),
        (("posteriors", "--snelson", "short.csv"), "Snelson's set is 200 rows"),
    ],
)
def test_bad_input_is_named_before_any_work(widelimit, arguments, message):
    x, y = normal(40, 3, 8, 8), np.arange(40) % 2
    np.savez("first.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    np.savetxt("short.csv", normal(8, 7), delimiter=",")
    np.savetxt("narrow.csv", normal(308, 6), delimiter=",")
    status, out, err = widelimit("reproduce", *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_training(widelimit, monkeypatch):
    numbers = run_twice(widelimit, monkeypatch, "training", claims=training.ensemble.FINDINGS)
    narrow, wide = numbers["against_width"]["variance"]["measured"]
    assert narrow["value"] > wide["value"]
    assert all("(control: " in claim["quantity"] for claim in report("training")["claims"])


def test_training_refutes_a_prediction_at_the_wrong_rate(widelimit, monkeypatch):
    """After 5 steps, a twentieth of the rate leaves a variance near the prior's."""
    monkeypatch.setattr(training, "DEFAULT", TINY[training]._replace(ensemble_margin=0.7))
    monkeypatch.setattr(
        training.ensemble,
        "gradient_descent",
        lambda net, x, y, rate, **keys: wl.gradient_descent(net, x, y, rate / 20, **keys),
    )
    assert widelimit("reproduce", "training")[0] == 1
    statement = "The ensemble has the predicted variance after 5 steps, at angle -0.9"
    assert verdicts("training")[statement] == "refuted"
