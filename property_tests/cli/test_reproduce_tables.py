"""Tiny runs of the experiments that are judged against published accuracies."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import signal

import widelimit as wl
from widelimit.cli.reproduce.steps import Steps
from widelimit.verify import datasets
from widelimit.verify.reproductions import (
    classifiers,
    cntk,
    graph_ntk,
    lee_2018,
    table_1,
    table_1_search,
)

from helpers import assert_close, normal

Y = np.arange(300) % 10
X = normal(10, 4, 4, 2)[Y] + 0.4 * np.random.default_rng(1).normal(size=(300, 4, 4, 2))
DATA = "--data", "d.npz", "--backend", "numpy"
GRAPHS = "--mutag", "g", "--layers", "1", "--backend", "numpy"


@pytest.fixture(autouse=True)
def tiny(widelimit, monkeypatch):
    """Easy problems, with published figures to match."""
    np.savez("d.npz", x_train=X[:100], y_train=Y[:100], x_test=X[100:], y_test=Y[100:])
    rows = {(name, 30): lee_2018.Row(99, 2, 1.5, 0.1) for name in lee_2018.ACTIVATIONS}
    constants = {
        lee_2018: {"TABLE": rows, "COUNTS": (30,), "TRAINING_SET": 100, "HELD_OUT": 20},
        cntk: {"FLATTENED": {3: 99}, "POOLED": {3: 99}, "COUNT": 30, "BLOCK": 20},
        table_1: {"PUBLISHED": {"mnist": {"fcn": 1, "cnn": 1}}, "COUNTS": {"mnist": 90}},
    }
    for module, values in constants.items():
        for name, value in (values | {"TEST_SET": 200}).items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setitem(graph_ntk.TABLE, "MUTAG", graph_ntk.Row(98, 40, (1,)))
    monkeypatch.setattr(graph_ntk, "COSTS", 1)


def write_graphs(count=40):
    """Paths of three nodes, whose class is the label of the middle one."""
    Path("g").mkdir()
    y = np.arange(count) % 2
    edges = (3 * np.arange(count)[:, None, None] + [[1, 2], [2, 1], [2, 3], [3, 2]]).reshape(-1, 2)
    parts = {
        "A": edges,
        "graph_indicator": np.repeat(np.arange(count), 3) + 1,
        "graph_labels": y,
        "node_labels": np.stack([1 - y, y, y * 0 + 2], axis=1).ravel(),
        "folds": np.arange(count) // 2 % 10 + 1,
    }
    for name, values in parts.items():
        np.savetxt(f"g/G_{name}.txt", values, "%d", ",")


def run(widelimit, name, *options):
    status, _, err = widelimit("reproduce", name, *options, "--json", "r.json")
    assert status != 2, err
    found = json.loads(Path("r.json").read_text())
    return status, [claim["verdict"] for claim in found["claims"]], found


def forbid_computing(monkeypatch):
    remembered = Steps.remembered
    monkeypatch.setattr(Steps, "remembered", lambda self, key, _: remembered(self, key, None))


def blind(*_, **__):
    """A wrong network, whose kernel is a constant."""
    return wl.Network(wl.Flatten(), wl.Dense(weight_var=0, bias_var=1), wl.Dense())


def test_lee_takes_the_authors_rows_and_resumes(widelimit, monkeypatch):
    assert lee_2018.subset(Y[:100], 30).tolist() == [*range(20, 50)]
    assert lee_2018.subset(np.sort(Y[:100]), 80).tolist() == [*range(20, 100)]
    status, verdicts, found = run(widelimit, "lee-2018", *DATA, "--only", "relu")
    assert (status, verdicts) == (0, ["confirmed"])
    forbid_computing(monkeypatch)
    again = run(widelimit, "lee-2018", *DATA, "--only", "relu", "--count", "30")[2]
    assert again["numbers"] == found["numbers"]


def test_lee_refutes_a_wrong_kernel(widelimit, monkeypatch):
    monkeypatch.setattr(classifiers, "network", blind)
    assert run(widelimit, "lee-2018", *DATA)[:2] == (1, ["refuted"] * 2)


def relu_maps(k, first, second):
    """Twice the expectations of ReLU and of its slope."""
    lengths = np.sqrt(np.multiply.outer(first, second))
    cosine = np.clip(k / lengths, -1, 1)
    slope = 1 - np.arccos(cosine) / np.pi
    return lengths * (cosine * slope + np.sqrt(1 - cosine**2) / np.pi), slope


@pytest.mark.parametrize("pooled", [False, True])
def test_the_cntk_is_that_of_the_authors_recursion(pooled):
    window = np.eye(9).reshape(3, 3, 3, 3) / 9

    def between(a, b, variances=None):
        k = signal.convolve(np.einsum("ijc,klc->ijkl", a, b), window, "same", "direct")
        tangent = 0 if pooled else k
        own = []
        for layer in range(3):
            own.append(np.einsum("ijij->ij", k))
            pair = [side[layer] for side in variances] if variances else [own[-1]] * 2
            k, slope = relu_maps(k, *pair)
            tangent = tangent * slope + k
            if layer < 2:
                k, tangent = (signal.convolve(m, window, "same", "direct") for m in (k, tangent))
        return (tangent - k).mean() if pooled else np.einsum("ijij", tangent), own

    variances = [between(x, x)[1] for x in X[:3]]
    expected = np.array([between(X[0], X[n], (variances[0], variances[n]))[0] for n in range(3)])
    found = wl.ntk(cntk.network(4, pooled=pooled), X[:1], X[:3], backend="numpy")[0]
    assert_close(found / found[0], expected / expected[0], 1e-6)


def test_cntk_is_the_posterior_and_keeps_its_blocks(widelimit, monkeypatch):
    options = *DATA, "--count", "30", "--test-count", "40", "--pooled-count"
    _, verdicts, found = run(widelimit, "cntk", *options, "30")
    x = (X - X[:100].mean(axis=(0, 1, 2))) / X[:100].std(axis=(0, 1, 2))
    net = cntk.network(3, pooled=True)
    fitted = wl.posterior(net, x[:30], Y[:30], kernel="ntk", noise_var=0, classify=True)
    right = fitted.predict(x[100:140], variance=False).labels == Y[100:140]
    assert found["numbers"]["rows"][1]["accuracy"]["value"] == pytest.approx(100 * right.mean())
    assert verdicts[0] == "confirmed"

    def flattened_only(net, *inputs, **options):
        assert net == cntk.network(3, pooled=False)
        return wl.ntk(net, *inputs, **options)

    monkeypatch.setattr(cntk, "ntk", flattened_only)
    assert run(widelimit, "cntk", *options, "20")[1][1] == "not tested at this size"


def test_cntk_refutes_a_wrong_kernel(widelimit, monkeypatch):
    monkeypatch.setattr(cntk, "network", blind)
    assert run(widelimit, "cntk", *DATA, "--count", "30")[:2] == (1, ["refuted"])


@pytest.mark.parametrize("normalize", ["none", "mean"])
def test_the_graph_ntk_is_that_of_the_authors_recursion(normalize):
    adjacency = np.zeros((7, 7))
    adjacency[[0, 1, 3, 3, 3], [1, 2, 4, 5, 6]] = 1
    adjacency += adjacency.T
    x = np.eye(3)[[0, 1, 2, 0, 0, 1, 1]]
    spans = slice(3), slice(3, 7)
    graphs = [wl.Graph(x[span], adjacency[span, span]) for span in spans]
    mix = adjacency + np.eye(7)
    if normalize == "mean":
        mix /= mix.sum(axis=1, keepdims=True)
    total = tangent = k = x @ x.T
    for _ in range(2):
        k, tangent = mix @ k @ mix.T, mix @ tangent @ mix.T
        for _ in range(3):
            k, slope = relu_maps(k, k.diagonal(), k.diagonal())
            tangent = tangent * slope + k
        total = total + tangent
    expected = [[total[a, b].sum() for b in spans] for a in spans]
    net = graph_ntk.network(graph_ntk.Model(2, 3, normalize), 3)
    assert_close(wl.ntk(net, graphs, backend="numpy"), np.array(expected), 1e-6)


def test_graph_ntk_confirms_resumes_and_refutes_a_wrong_kernel(widelimit, monkeypatch):
    pytest.importorskip("sklearn")
    write_graphs()
    status, verdicts, found = run(widelimit, "graph-ntk", *GRAPHS)
    assert (status, verdicts) == (0, ["confirmed"])
    assert found["numbers"]["MUTAG"]["nested_accuracy"]["value"] == 100
    with monkeypatch.context() as patch:
        forbid_computing(patch)
        assert run(widelimit, "graph-ntk", *GRAPHS)[2]["numbers"] == found["numbers"]

    Path("g/G_folds.txt").unlink()  # so the folds are random, and no step is reused
    without_edges = wl.Network(wl.Dense(), wl.GlobalSumPool())
    monkeypatch.setattr(graph_ntk, "network", lambda *_: without_edges)
    assert run(widelimit, "graph-ntk", *GRAPHS)[:2] == (1, ["refuted"])


TABLE_1 = *DATA, "--dataset", "mnist", "--only", "fcn", "--depth", "2", "--search-count", "20"


def test_table_1_chooses_in_two_rounds_and_keeps_its_steps_without_zarr(widelimit, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    options = *TABLE_1, "--final-count", "50", "--finalists", "2", "--steps", "s"
    _, verdicts, found = run(widelimit, "table-1", *options)
    result = found["results"]["FCN-GP"]
    assert verdicts == ["confirmed"]
    finalists = table_1_search.by_network(result["final_search"])
    assert set(finalists) == set([*table_1_search.by_network(result["search"])][:2])
    assert (result["choice"]["rivals"], result["choice"]["beyond_noise"]) == (1, False)

    x = datasets.standardise(X)
    chosen = wl.select(
        [table_1.network("fcn", *setting) for setting in finalists],
        x[:50],
        Y[:50],
        by="validation",
        validation=(x[90:100], Y[90:100]),
        relative_noise=table_1_search.RELATIVE_NOISES,
        classify=True,
    )
    assert chosen.net == wl.Network.from_dict(result["model"])
    assert chosen.noise == {"relative_noise": result["relative_noise"]}
    labels = (
        wl.posterior(chosen.net, x[:90], Y[:90], classify=True, **chosen.noise).predict(x).labels
    )
    assert result["validation_wrong"] == np.sum((labels != Y)[90:100])

    forbid_computing(monkeypatch)
    assert run(widelimit, "table-1", *options)[2] == found


def test_table_1_refutes_a_wrong_kernel_only_at_the_papers_size(widelimit, monkeypatch):
    monkeypatch.setattr(classifiers, "network", blind)
    assert run(widelimit, "table-1", *TABLE_1)[:2] == (0, ["refuted"])
    assert run(widelimit, "table-1", *TABLE_1, "--count", "50")[1] == ["not tested at this size"]


def test_table_1_estimates_its_training_test_and_validation_kernels(widelimit):
    pytest.importorskip("zarr")
    command = "reproduce", "table-1", *TABLE_1, "--store", "s"
    assert "0 of 3 tiles are stored" in widelimit(*command)[2]
    assert "3 of 3 tiles are stored" in widelimit(*command)[2]


def test_table_1_prints_the_validation_error_before_it_predicts_the_test_set(
    widelimit, monkeypatch
):
    predict = wl.Posterior.predict

    def announced(self, x, **options):
        print(f"predicting {len(x)}", file=sys.stderr)
        return predict(self, x, **options)

    monkeypatch.setattr(wl.Posterior, "predict", announced)
    monkeypatch.setattr(classifiers, "network", blind)
    err = widelimit("reproduce", "table-1", *TABLE_1)[2]
    assert err.splitlines()[-4:] == [  # a constant is right on one class of the ten
        "predicting 10",
        "FCN-GP, validation: 9 wrong of 10",
        "predicting 200",
        "FCN-GP, test: 180 wrong of 200",
    ]


def test_table_1_takes_a_stored_search_that_has_no_paired_errors(widelimit):
    pytest.importorskip("zarr")
    run(widelimit, "table-1", *TABLE_1, "--store", "s")
    (saved,) = Path("s").glob("search-*.json")
    trials = json.loads(saved.read_text())
    for trial in trials:
        del trial["behind"]
    saved.write_text(json.dumps(trials))
    result = run(widelimit, "table-1", *TABLE_1, "--store", "s")[2]["results"]["FCN-GP"]
    assert (result["search"], result["choice"]) == (trials, None)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("lee-2018 --data d.npz --count 7", "no figure for --count 7; it has 30"),
        ("lee-2018 --data d.npz --only erf", "relu"),
        ("lee-2018 --data short.npz", "100 training images, and short.npz has 50"),
        ("cntk --data two.npz", "needs 10 classes"),
        ("cntk --data flat.npz", "a channel is the same in all training images"),
        ("cntk --data d.npz --depth 5", "no figure for --depth 5"),
        ("cntk --data d.npz --pooled-depth 3", "--pooled-count"),
        ("table-1 --data d.npz --final-count 3", "raise --final-count"),
        ("table-1 --data d.npz --finalists 0", "finalists"),
        ("graph-ntk", "at least one of --mutag"),
        ("graph-ntk --ptc g", "PTC has 344 graphs, and g has 40"),
        ("graph-ntk --mutag g", "leave no fold empty"),
        ("graph-ntk --mutag d.npz", "names no graphs"),
    ],
)
def test_bad_data_and_options_are_explained(widelimit, command, words):
    if command.startswith("graph-ntk"):
        pytest.importorskip("sklearn")
    write_graphs()
    np.savetxt("g/G_folds.txt", np.ones(40), "%d")
    sets = {"short": (X[:50], Y[:50]), "two": (X, Y % 2), "flat": (X * [1, 0], Y)}
    for name, (x, y) in sets.items():
        np.savez(f"{name}.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    status, _, err = widelimit("reproduce", *command.split())
    assert status == 2
    assert words in err
