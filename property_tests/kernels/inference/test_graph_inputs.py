"""Graphs and sequences of any lengths, in stores, posteriors, selection and the estimators."""

import hashlib
import pickle

import networkx as nx
import numpy as np
import pytest
from scipy import sparse
from sklearn.model_selection import KFold, cross_val_score

import widelimit as wl
from widelimit.estimators import NNGPClassifier, NNGPRegressor
from widelimit.kernels.inference import forecast, tiles
from widelimit.kernels.inference.selection import changed
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.inference.tuning_space import space_of
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.runtime.exact_covariance import Exact

from helpers import assert_close, normal, random_graphs

DENSE = wl.Dense(weight_var=2, bias_var=0.1)
ON_GRAPHS = wl.Network(
    wl.Aggregate(), DENSE, wl.Activation("erf"), wl.Aggregate(), wl.GlobalAvgPool(), DENSE
)
RECURRENT = wl.Network(wl.Recurrent("erf", bias_var=0.1), wl.LastStep(), DENSE)
# Pairs of graphs have the same features, so only their adjacencies tell them apart.
GRAPHS = [
    wl.Graph(normal(*graph.shape), graph.adjacency) for graph in random_graphs([4, 4, 6, 1, 6, 3])
]
SEQUENCES = [graph.features for graph in random_graphs([4, 4, 6, 1, 6, 3])]
Y = np.cos(2 * np.arange(6))
OPTIONS = {"noise_var": 0.1, "backend": "numpy"}
both_kinds = pytest.mark.parametrize(
    ("net", "x"), [(ON_GRAPHS, GRAPHS), (RECURRENT, SEQUENCES)], ids=["graphs", "sequences"]
)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 2)


def by_the_book(kernel, known, new):
    weights = np.linalg.solve(
        kernel[np.ix_(known, known)] + 0.1 * np.eye(len(known)), kernel[np.ix_(known, new)]
    )
    return weights.T @ Y[known], kernel[np.ix_(new, new)] - kernel[np.ix_(new, known)] @ weights


@both_kinds
def test_a_store_gives_the_same_kernel_and_then_computes_nothing(net, x, tmp_path, monkeypatch):
    whole = wl.ntk(net, x, backend="numpy")
    stored = wl.ntk(net, x, store=tmp_path, backend="numpy")
    assert_close(stored, whole, 1e-12)
    monkeypatch.setattr(Exact, "block", lambda *_: pytest.fail("a tile was computed"))
    assert (wl.ntk(net, x, store=tmp_path, backend="numpy") == stored).all()


def test_a_store_knows_each_edge_and_its_weight(tmp_path):
    path = np.array([[0, 1, 0], [0, 0, 1], [0, 0, 0]])
    features = normal(3, 2)
    wl.nngp(ON_GRAPHS, wl.Graph(features, path), store=tmp_path, backend="numpy")
    same = wl.Graph(features, sparse.coo_array(([1, 0, 1], ([1, 2, 0], [2, 0, 1]))))
    wl.nngp(ON_GRAPHS, [same], store=tmp_path, backend="numpy")
    for other in (path.T, 2 * path, path[[0, 2, 1]], path[:, [0, 2, 1]], 0 * path):
        with pytest.raises(wl.InputError, match="other inputs"):
            wl.nngp(ON_GRAPHS, wl.Graph(features, other), store=tmp_path, backend="numpy")


def test_a_graphs_fingerprint_is_the_documented_one():
    def sha(data):
        return hashlib.sha256(data).hexdigest()

    features = sha(b"(2, 1)" + np.array([5, 7], "<f8").tobytes())
    own = sha(features.encode() + np.array([0, 1, 1, 1, 3], "<f8").tobytes())
    x = as_inputs(wl.Graph([[5], [7]], [[0, 3], [0, 0]]), "x", ragged=True)
    assert fingerprint(x) == sha(own.encode())


@both_kinds
@pytest.mark.parametrize("solver", ["cholesky", "conjugate-gradients"])
def test_a_posterior_is_a_dense_solve_and_survives_pickling(net, x, solver, tmp_path):
    mean, covariance = by_the_book(wl.nngp(net, x, backend="numpy"), [0, 1, 2, 3], [4, 5])
    fitted = wl.posterior(net, x[:4], Y[:4], solver=solver, store=tmp_path, **OPTIONS)
    for each in (fitted, pickle.loads(pickle.dumps(fitted))):
        found = each.predict(x[4:], covariance=True)
        assert_close(found.mean, mean, 1e-6)
        assert_close(found.covariance, covariance, 1e-6)
        assert_close(each.predict(x[4:]).variance, covariance.diagonal(), 1e-6)
    assert found.sample(3, seed=0).shape == (3, 2)


def test_random_networks_get_the_edges_in_every_tile():
    drawn = {"width": 3, "draws": 20, "seed": 5}
    kernel = wl.monte_carlo(ON_GRAPHS, GRAPHS, **drawn).mean
    mean, covariance = by_the_book(kernel, [0, 1, 2, 3], [4, 5])
    fitted = wl.posterior(wl.RandomNetworks(ON_GRAPHS, **drawn), GRAPHS[:4], Y[:4], noise_var=0.1)
    found = fitted.predict(GRAPHS[4:])
    assert_close(found.mean, mean, 1e-9)
    assert_close(found.variance, covariance.diagonal(), 1e-9)


def test_each_test_set_in_a_store_is_known_by_its_edges(tmp_path):
    mean, _ = by_the_book(wl.nngp(ON_GRAPHS, GRAPHS, backend="numpy"), [2, 3, 4, 5], [0, 1])
    fitted = wl.posterior(ON_GRAPHS, GRAPHS[2:], Y[2:], store=tmp_path, **OPTIONS)
    assert_close(np.hstack([fitted.predict(graph).mean for graph in GRAPHS[:2]]), mean, 1e-9)
    with pytest.raises(wl.InputError, match="both be graphs"):
        fitted.predict([GRAPHS[0].features])


def test_only_equal_graphs_are_called_repeated():
    with pytest.warns(wl.AccuracyWarning, match=r"repeated inputs \(1 of 3\)"):
        wl.posterior(ON_GRAPHS, [*GRAPHS[:2], GRAPHS[0]], Y[:3], noise_var=0, backend="numpy")


@both_kinds
def test_leave_one_out(net, x):
    kernel = wl.nngp(net, x, backend="numpy")
    means = [by_the_book(kernel, np.delete(range(6), out), [out])[0] for out in range(6)]
    (trial,) = wl.select(net, x, Y, **OPTIONS).trials
    assert trial.mean_squared_error == pytest.approx(np.mean((np.hstack(means) - Y) ** 2))


@both_kinds
def test_training_ends_at_the_mean_of_the_ntk(net, x):
    mean, _ = by_the_book(wl.ntk(net, x, backend="numpy"), [0, 1, 2, 3], [4, 5])
    assert_close(wl.gradient_descent(net, x[:4], Y[:4], **OPTIONS).predict(x[4:]).mean, mean, 1e-9)


@both_kinds
def test_scikit_learn_cross_validates_a_list(net, x):
    kernel = wl.nngp(net, x, backend="numpy")
    folds = list(KFold(3).split(Y))  # the first holds out two inputs of one shape
    errors = [np.mean((by_the_book(kernel, *fold)[0] - Y[fold[1]]) ** 2) for fold in folds]
    options = {"cv": folds, "scoring": "neg_mean_squared_error", "error_score": "raise"}
    assert_close(-cross_val_score(NNGPRegressor(net, **OPTIONS), x, Y, **options), errors, 1e-9)

    labels = np.where(Y > 0, "up", "down")
    classifier = NNGPClassifier(net, noise_var=1e-9, backend="numpy").fit(x, labels)
    assert (classifier.predict(x) == labels).all()
    with pytest.raises(wl.InputError, match="input_shape is for flat rows"):
        NNGPRegressor(net, input_shape=(4, 2)).fit(x, Y)


def test_an_estimator_drops_no_edges():
    with pytest.raises(wl.InputError, match="default network would ignore the edges"):
        NNGPRegressor().fit(GRAPHS[:2], Y[:2])
    with pytest.raises(wl.InputError, match="holds a NetworkX graph"):
        NNGPRegressor().fit([nx.path_graph(3), nx.cycle_graph(3)], Y[:2])


def test_a_users_function_gets_whole_graphs_that_it_may_change():
    def by_walks(x1, x2):
        left, right = ([(g.adjacency @ g.features).sum(axis=0) for g in x] for x in (x1, x2))
        return np.inner(left, right) + 1

    def careless(x1, x2):
        values = by_walks(x1, x2)
        x1[0].adjacency.data[:] = 0
        return values

    mean, covariance = by_the_book(by_walks(GRAPHS, GRAPHS), [0, 1, 2, 3], [4, 5])
    found = wl.posterior(careless, GRAPHS[:4], Y[:4], noise_var=0.1).predict(GRAPHS[4:])
    assert_close(found.mean, mean, 1e-12)
    assert_close(found.variance, covariance.diagonal(), 1e-12)


def tiles_of(sizes):
    x = as_inputs([wl.Graph(np.ones((n, 1)), sparse.eye_array(n)) for n in sizes], "x", ragged=True)
    return tiles.Tiles.of(Exact(ON_GRAPHS, "numpy", np.dtype(float)), x, None, tiles.Resources())


def test_one_large_graph_does_not_shrink_every_tile(monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 2048)
    monkeypatch.setattr(tiles, "_WORK_IN_A_TILE", 2**28)
    mixed = tiles_of([600] + [20] * 999)
    assert max(map(mixed.work_in, mixed.places())) <= 2**28
    # The large graph is as 30 small ones, so it costs a tile one halving at most.
    assert mixed.size >= tiles_of([20] * 1000).size / 2 > 4 * tiles_of([600] * 10).size


def test_a_forecast_counts_each_graphs_own_nodes(capsys):
    sizes = np.array([2, 90, 3, 5, 5, 7, 40, 11, 13, 17, 19, 60])
    found = tiles_of(sizes)
    roots = np.sqrt([found.covariance.work((n, 1)) for n in sizes])
    above_the_diagonal = np.triu(np.outer(roots, roots), 1).sum()
    total = sum(map(found.work_in, found.places()))
    assert above_the_diagonal < total < above_the_diagonal + (roots**2).sum()
    assert forecast._seconds_by_trial([found]) > 0
    forecast.announce([found], 0)
    assert "Estimated time" in capsys.readouterr().err


def test_select_sets_the_variances_that_a_layer_has():
    leaky = wl.Activation("Max(x, a*x)", parameters=["a"])

    def network(depth, bias_var):
        repeat = wl.Repeat(depth, wl.Recurrent(leaky, bias_var=bias_var), tied=True)
        return wl.Network(wl.Dense(bias_var=bias_var), wl.Attention(), repeat, wl.LastStep())

    assert changed(network(1, 0), 3, bias_var=2) == network(3, 2)
    with pytest.raises(wl.InputError, match="no layer has a weight_var"):
        changed(wl.Network(wl.Recurrent("erf"), wl.LastStep()), weight_var=2)


@both_kinds
def test_tune_raises_the_evidence_to_what_the_posterior_then_has(net, x, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 8)
    bounds = dict.fromkeys(space_of(net, None, None).start, (0.1, 2))  # erf would saturate
    tuned = wl.tune(net, x, Y, bounds=bounds, **OPTIONS)
    before, after = (wl.posterior(each, x, Y, **OPTIONS).log_evidence for each in (net, tuned.net))
    assert tuned.converged
    assert tuned.log_evidence == pytest.approx(after)
    assert after > before


def test_tune_frees_every_variance_and_keeps_ties():
    tied = wl.Dense(weight_var=3, tie="shared")
    layers = wl.Recurrent("erf", state_var=2), wl.PositionEmbedding(), tied, wl.Attention(), tied
    space = space_of(wl.Network(*layers, wl.LastStep()), None, None)
    assert space.start == {
        **{"input_var_1": 1, "state_var_1": 2, "bias_var_1": 0, "embedding_var_2": 1},
        **{"weight_var_3": 3, "bias_var_3": 0, "score_var_4": 1, "weight_var_4": 1},
    }
    assert all(axis.low >= 0 for axis in space.axes.values())
    assert space.gains == ()  # the last layer's variances act twice
