"""Targets for some of a graph's nodes, against plain linear algebra on that part of the kernel."""

from unittest import mock

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, special, stats

import widelimit as wl
from widelimit.kernels.inference import tiles
from widelimit.kernels.inference.criteria import CRITERIA, Problem
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.inference.tuning_objective import Objective
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.runtime.exact_covariance import Exact, covariance_of

from helpers import assert_close, random_graphs
from planting import changed_result, replaced

DENSE = wl.Dense(weight_var=2, bias_var=0.1)
NET = wl.Network(
    wl.Aggregate(), DENSE, wl.Activation("erf"), wl.Aggregate(), DENSE, wl.KeepPixels()
)
(GRAPH,) = random_graphs([7])
GRAPHS = random_graphs([3, 4])
Y = np.cos(2 * np.arange(7))
KNOWN = [0, 2, 5, 6]
MASK = np.isin(range(7), KNOWN)
WITH_GAPS = np.where(MASK, Y, np.nan)
OPTIONS = {"noise_var": 0.1, "backend": "numpy"}


def noisy(kernel, known):
    return kernel[np.ix_(known, known)] + 0.1 * np.eye(len(known))


def by_the_book(kernel, known, y):
    """The mean and the covariance on every row, from the targets `y[known]`."""
    weights = np.linalg.solve(noisy(kernel, known), kernel[known]).T
    return weights @ y[known], kernel - weights @ kernel[known]


@st.composite
def partly_labelled(draw):
    sizes = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    known = draw(st.sets(st.integers(0, sum(sizes) - 1), min_size=1))
    return random_graphs(sizes), sorted(known), np.cos(2 * np.arange(sum(sizes)))


@settings(max_examples=15)
@given(partly_labelled(), st.integers(1, 9))
def test_any_labelled_nodes_in_any_tiles_give_the_posterior_of_their_submatrix(problem, tile):
    x, known, y = problem
    kernel = wl.nngp(NET, x, backend="numpy")
    mean, covariance = by_the_book(kernel, known, y)
    with mock.patch.object(tiles, "LARGEST_TILE", tile):
        fitted = wl.posterior(NET, x, y, labelled=known, **OPTIONS)
        marginal = fitted.predict()
        joint = fitted.predict(x, covariance=True)
    evidence = stats.multivariate_normal(cov=noisy(kernel, known)).logpdf(y[known])
    assert fitted.log_evidence == pytest.approx(evidence)
    assert_close(joint.covariance, covariance, 1e-8)
    for found in (marginal, joint):
        assert_close(np.ravel(found.mean), mean, 1e-8)
        assert_close(np.ravel(found.variance), covariance.diagonal(), 1e-8)


@settings(max_examples=15)
@given(partly_labelled(), st.integers(1, 9))
def test_training_on_labelled_nodes_is_lee_et_als_formula(problem, tile):
    x, known, y = problem
    prior, tangent = wl.nngp(NET, x, backend="numpy"), wl.ntk(NET, x, backend="numpy")
    square = noisy(tangent, known)
    learned = np.eye(len(known)) - linalg.expm(-0.3 * square / len(known))
    influence = tangent[:, known] @ np.linalg.solve(square, learned)
    left = np.eye(len(y)) - influence @ np.eye(len(y))[known]
    covariance = left @ prior @ left.T
    with mock.patch.object(tiles, "LARGEST_TILE", tile):
        training = wl.gradient_descent(NET, x, y, labelled=known, **OPTIONS)
        for inputs in (None, x):
            found = training.predict(inputs, time=0.3, covariance=True)
            assert_close(np.ravel(found.mean), influence @ y[known], 1e-8)
            assert_close(found.covariance, covariance, 1e-8)
        assert_close(np.ravel(training.predict(time=0.3).variance), covariance.diagonal(), 1e-8)
    squares = (influence @ y[known] - y) ** 2 + covariance.diagonal()
    assert training.training_loss(0.3) == pytest.approx(squares[known].mean() / 2)


@pytest.mark.parametrize(
    ("plant", "law"),
    [
        (
            changed_result(tiles.Tiles, "_kept_of", lambda kept, *_: (*kept[:2], kept[2][::-1])),
            test_any_labelled_nodes_in_any_tiles_give_the_posterior_of_their_submatrix,
        ),
        (
            replaced(Targets, "of_labelled", lambda targets, rows: rows[: len(targets.values)]),
            test_training_on_labelled_nodes_is_lee_et_als_formula,
        ),
    ],
    ids=["rows out of order", "the first rows for the labelled"],
)
@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_the_laws_catch_a_planted_bug(plant, law, monkeypatch):
    example = (GRAPHS, KNOWN, Y), 4
    law.hypothesis.inner_test(*example)
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        law.hypothesis.inner_test(*example)


def test_one_network_starts_from_its_outputs_on_every_node():
    labels, initial = np.arange(7) % 3, np.sin(np.arange(21)).reshape(7, 3)
    options = {"classify": True, "loss": "cross-entropy", "backend": "numpy"}
    training = wl.gradient_descent(
        NET, GRAPH, labels, labelled=[0, 2, 4], initial=initial, **options
    )
    errors = (np.eye(3)[labels] - special.softmax(initial, axis=1))[[0, 2, 4]]
    step = wl.ntk(NET, GRAPH, backend="numpy")[:, [0, 2, 4]] @ errors / 3
    assert_close(training.predict(steps=1).mean, initial + step, 1e-12)


def parts(values):
    return [values[:3], values[3:]]


@pytest.mark.parametrize(
    ("x", "y", "labelled"),
    [
        (GRAPH, WITH_GAPS, None),
        (GRAPH, WITH_GAPS.tolist(), None),
        (GRAPH, WITH_GAPS[:, None], None),
        (GRAPH, np.where(MASK, Y, None), None),
        (GRAPH, np.ma.array(Y, mask=~MASK), None),
        (GRAPH, list(np.ma.array(Y, mask=~MASK)), None),
        ([GRAPH], [np.ma.array(Y, mask=~MASK)], None),
        (GRAPH, Y, MASK),
        (GRAPH, Y, np.nonzero(MASK)),
        (GRAPH, np.where(MASK, Y, np.inf), [-1, 0, 5, 2]),
        (GRAPH, WITH_GAPS, KNOWN),
        (GRAPH, Y[MASK], MASK.tolist()),
        (GRAPH, Y[[5, 0, 6, 2]], np.array([5, 0, 6, 2], np.uint8)),
        ([GRAPH], [Y], [MASK]),
        (GRAPHS, parts(WITH_GAPS), None),
        (GRAPHS, parts(np.ma.array(Y, mask=~MASK)), None),
        (GRAPHS, parts(Y), parts(MASK)),
        (GRAPHS, parts(Y), KNOWN),
        (GRAPHS, Y[KNOWN], parts(MASK)),
    ],
)
def test_every_way_to_say_which_nodes_are_labelled(x, y, labelled):
    mean, _ = by_the_book(wl.nngp(NET, x, backend="numpy"), KNOWN, Y)
    fitted = wl.posterior(NET, x, y, labelled=labelled, **OPTIONS)
    assert_close(np.hstack([*fitted.predict().mean]), mean, 1e-9)
    assert "4 labelled rows of" in repr(fitted)


def test_two_labels_for_two_graphs_are_not_taken_for_a_list_of_their_nodes():
    kernel = wl.nngp(NET, GRAPHS, backend="numpy")
    mean, _ = by_the_book(kernel, [1, 4], Y)
    for y in (Y[[1, 4]], parts(Y)):
        found = wl.posterior(NET, GRAPHS, y, labelled=[1, 4], **OPTIONS).predict()
        assert_close(np.hstack([*found.mean]), mean, 1e-9)


@pytest.mark.parametrize(
    ("x", "y", "classes"),
    [
        (GRAPH, ["a", None, "b", None, None, "a", "b"], ["a", "b"]),
        (GRAPH, ["a", np.nan, "b", np.nan, np.nan, "a", "b"], ["a", "b"]),
        (GRAPH, np.ma.array(list("azbzzab"), mask=~MASK), ["a", "b"]),
        (GRAPH, np.ma.masked_equal([3, -1, 4, -1, -1, 3, 4], -1), [3, 4]),
        (GRAPH, np.array([3, np.nan, 4, np.nan, np.nan, 3, 4]), [3, 4]),
        (GRAPHS, [["a", None, "b"], np.ma.array(list("zzab"), mask=[1, 1, 0, 0])], ["a", "b"]),
    ],
)
def test_what_stands_for_no_label_is_no_class(x, y, classes):
    second = np.array([-0.5, 0, 0.5, 0, 0, -0.5, 0.5])
    mean, _ = by_the_book(wl.nngp(NET, x, backend="numpy"), KNOWN, second)
    fitted = wl.posterior(NET, x, y, classify=True, **OPTIONS)
    assert fitted.classes.tolist() == classes
    assert (np.hstack([*fitted.predict().labels]) == np.array(classes)[1 * (mean > 0)]).all()


@pytest.mark.parametrize(
    ("y", "labelled", "message"),
    [
        (np.full(7, np.nan), None, "masked, NaN or None everywhere"),
        (np.stack([Y, WITH_GAPS], axis=1), None, r"y\[1\] has only some of its outputs"),
        (np.where(np.arange(7) == 5, np.inf, WITH_GAPS), None, r"y\[5\] is inf"),
        (WITH_GAPS, [0, 3], r"y\[3\] is masked, NaN or None, but labelled names"),
        ([np.nan, 1], [3, 0], r"y\[0\] is masked"),
        (Y[:3], KNOWN, "keeps 7 pixels"),
        (Y, [], "names no row"),
        (Y, np.zeros(7, bool), "names no row"),
        (Y, [0, 7], "the row 7, but the rows are 0 to 6"),
        (Y, [0, -7], "the row 0 more than once"),
        (Y, MASK.astype(int), "give it as Booleans"),
        (Y, MASK[:6], r"labelled has shape \(6,\)"),
        (Y, np.ones((7, 2), bool), "one Boolean for each row"),
        (Y, [0.0, 2.0], "flat list of the numbers of rows"),
        (Y, 3, "flat list of the numbers of rows"),
        (Y, range(6, -1, -1), "unclear which order"),
    ],
)
def test_labels_that_are_wrong_or_unclear(y, labelled, message):
    with pytest.raises(wl.InputError, match=message):
        wl.posterior(NET, GRAPH, y, labelled=labelled, **OPTIONS)


def test_a_whole_input_goes_without_a_target_only_by_labelled():
    kernel = wl.nngp(NET, GRAPH, backend="numpy")
    for y, message in ((WITH_GAPS, "is nan"), (np.ma.array(Y, mask=~MASK), "masked entries")):
        with pytest.raises(wl.InputError, match=message):
            wl.posterior("precomputed", kernel, y, noise_var=0.1)
    fitted = wl.posterior("precomputed", kernel, WITH_GAPS, labelled=MASK, noise_var=0.1)
    mean, covariance = by_the_book(kernel, KNOWN, Y)
    found = fitted.predict(kernel, prior=kernel)
    assert_close(found.mean, mean, 1e-12)
    assert_close(found.variance, covariance.diagonal(), 1e-12)
    with pytest.raises(wl.InputError, match="between new and training inputs"):
        fitted.predict()


def test_a_store_serves_other_labels_and_skips_graphs_that_have_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 4)
    kernel = wl.nngp(NET, GRAPHS, backend="numpy")
    options = OPTIONS | {"solver": "conjugate-gradients", "store": tmp_path}
    wl.posterior(NET, GRAPHS, Y, labelled=[3, 5], **options)
    assert [path.parts[-2:] for path in tmp_path.glob("kernel/c/*/*")] == [("1", "1")]
    wl.posterior(NET, GRAPHS, Y, labelled=[1, 3], **options).predict(variance=False)

    monkeypatch.setattr(Exact, "block", lambda *_: pytest.fail("a tile was computed"))
    found = wl.posterior(NET, GRAPHS, Y, labelled=KNOWN, **options).predict(variance=False)
    assert_close(found.mean, by_the_book(kernel, KNOWN, Y)[0], 1e-6)


@pytest.mark.parametrize(
    ("x", "groups"),
    [
        (GRAPH, [[0], [2], [5], [6]]),
        (GRAPH, [[row] for row in range(7)]),
        (GRAPHS, [[0], [2], [5], [6]]),
        (random_graphs([2, 2, 3]), [[0, 1], [4, 5, 6]]),
    ],
)
def test_leave_one_out_leaves_out_nodes_unless_whole_graphs_are_labelled(x, groups):
    kernel = wl.nngp(NET, x, backend="numpy")
    known = np.concatenate(groups)
    gaps = [(by_the_book(kernel, np.setdiff1d(known, out), Y)[0] - Y)[out] for out in groups]
    (trial,) = wl.select(NET, x, Y, labelled=known, **OPTIONS).trials
    assert trial.mean_squared_error == pytest.approx(np.mean(np.concatenate(gaps) ** 2))


@pytest.mark.parametrize("held_out", [(np.where(MASK, np.nan, Y),), (Y, ~MASK)])
def test_other_nodes_of_the_graph_validate(held_out):
    mean, _ = by_the_book(wl.nngp(NET, GRAPH, backend="numpy"), KNOWN, Y)
    chosen = wl.select(
        NET, GRAPH, WITH_GAPS, by="validation", validation=(GRAPH, *held_out), **OPTIONS
    )
    assert chosen.trials[0].mean_squared_error == pytest.approx(np.mean((mean - Y)[~MASK] ** 2))


@pytest.mark.parametrize("by", CRITERIA)
def test_the_gradient_that_tune_follows_is_that_of_the_labelled_nodes(by):
    net = wl.Network(wl.Dense(weight_var=sp.Symbol("w")), *NET.layers[2:])
    covariance = covariance_of(net.bind(w=1), "numpy", "float64")
    x = as_inputs(GRAPHS, "x", ragged=True)
    problem = Problem.of(covariance, x, WITH_GAPS, by, (GRAPH, Y, ~MASK), classify=False)
    objective = Objective(net, problem, tangent=False, free_gain=False, backend="numpy", threads=1)

    def at(w):
        matrices = objective.matrices({"w": w}, lambda _: None)
        return objective.point({"w": w}, Noise(0.1, relative=True), matrices)

    slope = (at(1 + 1e-5).loss - at(1 - 1e-5).loss) / 2e-5
    assert objective.gradient(at(1), in_values=True)[0]["w"] == pytest.approx(slope, rel=1e-6)


def test_tune_ends_with_the_evidence_of_the_labelled_nodes():
    net = wl.Network(*NET.layers[:4], wl.Dense(weight_var=sp.Symbol("w")), wl.KeepPixels())
    tuned = wl.tune(net, GRAPH, Y, labelled=KNOWN, start={"w": 1}, **OPTIONS)

    def evidence(w):
        kernel = wl.nngp(net.bind(w=w), GRAPH, backend="numpy")
        return stats.multivariate_normal(cov=noisy(kernel, KNOWN)).logpdf(Y[KNOWN])

    best = tuned.values["w"]
    assert tuned.log_evidence == pytest.approx(evidence(best))
    assert evidence(best) > max(evidence(0.9 * best), evidence(1.1 * best))
