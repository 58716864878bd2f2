import copy
import functools
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.inference import cholesky, tiles
from widelimit.kernels.support import hardware
from widelimit.verify.claims.functions.inducing import titsias

from helpers import assert_close, fcn, normal, random_graphs

NET = fcn(depth=2, bias_var=0.1)
X = normal(36, 3)
NEW = X[30:]
Y = np.column_stack([np.sin(X[:, 0]), 5 * X[:, 1]])

fitted = functools.partial(wl.posterior, backend="numpy")
noises = st.floats(1e-3, 10)
with_repeats = st.lists(st.integers(0, 29), min_size=1, max_size=30)


def rbf(x1, x2):
    return np.exp(-np.square(x1[:, None] - x2).sum(axis=2))


def assert_titsias(found, kernel, y, new, tolerance=1e-8, rows=None):
    """`kernel` has the labelled `rows`, and then those of `new`."""
    points = found.inducing_rows if rows is None else np.searchsorted(rows, found.inducing_rows)
    true, missed = titsias(kernel, y.reshape(len(y), -1), points, found.noise_var)
    joint = found.predict(new, covariance=True)
    assert_close(np.reshape(joint.mean, true.mean.shape), true.mean, tolerance)
    assert_close(joint.covariance, true.covariance, tolerance)
    assert_close(np.ravel(found.predict(new).variance), true.covariance.diagonal(), tolerance)
    assert found.evidence_bound == pytest.approx(true.log_evidence, rel=tolerance)
    assert found.missed_trace == pytest.approx(missed, abs=tolerance)


@given(st.integers(1, 30), st.integers(1, 35), st.integers(4, 40), st.integers(2, 40), noises)
def test_any_blocks_and_panels_give_the_formulas(count, points, block, panel, noise):
    kernel = wl.nngp(NET, np.concatenate([X[:count], NEW]), backend="numpy")
    with (
        mock.patch.object(tiles, "LARGEST_TILE", block),
        mock.patch.object(cholesky, "PANEL", panel),
    ):
        found = fitted(NET, X[:count], Y[:count], noise_var=noise, inducing=points)
        assert_titsias(found, kernel, Y[:count], NEW, 1e-7)
    assert len(found.inducing_rows) == min(points, count)


@given(with_repeats, st.integers(1, 30), st.integers(0, 10), noises)
def test_more_points_raise_the_bound_but_not_past_the_evidence(rows, points, more, noise):
    few, many, exact = (
        fitted(NET, X[rows], Y[rows], noise_var=noise, inducing=count)
        for count in (points, points + more, None)
    )
    rounding = 1e-8 * (1 + abs(exact.log_evidence))
    assert set(few.inducing_rows) <= set(many.inducing_rows)
    assert few.evidence_bound - rounding <= many.evidence_bound <= exact.log_evidence + rounding
    assert 0 <= many.missed_trace <= few.missed_trace + 1e-12 < 1


@given(with_repeats, noises, st.sampled_from([NET, wl.Network(wl.Dense())]))
def test_with_every_row_it_is_exact_even_if_the_kernel_is_singular(rows, noise, net):
    found, exact = (fitted(net, X[rows], Y[rows], noise_var=noise, inducing=m) for m in (30, None))
    assert found.evidence_bound == pytest.approx(exact.log_evidence)
    assert found.missed_trace < 1e-12
    ours, true = (each.predict(NEW, covariance=True) for each in (found, exact))
    assert_close(ours.mean, true.mean, 1e-8)
    assert_close(ours.covariance, true.covariance, 1e-8)


@given(with_repeats, st.integers(1, 30), st.floats(-8, 2))
def test_the_variance_lies_between_0_and_the_priors_with_no_clipping(rows, points, power):
    found = fitted(NET, X[rows], Y[rows], noise_var=10**power, inducing=points)
    with mock.patch.object(wl.Posterior, "_clipped", lambda _, variances, prior: variances):
        share = found.predict(X).variance / wl.nngp(NET, X, backend="numpy").diagonal()
    assert ((share > -1e-12) & (share < 1 + 1e-12)).all()


@given(st.integers(-1000, 300))
def test_each_output_keeps_its_digits_at_any_scale(power):
    scales = np.ldexp(1.0, [power, 0])
    plain, scaled = (fitted(NET, X, y, noise_var=0.1, inducing=9) for y in (Y, Y * scales))
    assert_close(scaled.predict(NEW).mean / scales, plain.predict(NEW).mean, 1e-12)
    assert np.isfinite(scaled.evidence_bound)


def test_inputs_of_very_different_sizes_all_count():
    x = np.diag([1e-9, 1, 1e9])
    found = fitted(wl.Network(wl.Dense()), x, [1, 2, 3], noise_var=1e9, inducing=3)
    exact = fitted(wl.Network(wl.Dense()), x, [1, 2, 3], noise_var=1e9)
    np.testing.assert_allclose(found.predict().mean, exact.predict().mean, rtol=1e-9)


def test_sorted_classes_all_get_points_and_labels():
    labels = np.repeat(["a", "b", "c"], 200)
    x = np.repeat(np.eye(3), 200, axis=0) + 0.05 * normal(600, 3)
    found = fitted(NET, x, labels, relative_noise=0.01, classify=True, inducing=30)
    assert set(labels[found.inducing_rows]) == {"a", "b", "c"}
    assert (found.predict().labels == labels).all()
    exact = fitted(NET, x, labels, relative_noise=0.01, classify=True)
    assert found.noise_var == pytest.approx(exact.noise_var)


DROPOUT = wl.Network(wl.Dense(), wl.Activation("relu"), wl.Dropout(0.3), wl.Dense())
DRAWN = {"width": 8, "draws": 200, "seed": 1}


@pytest.mark.parametrize(
    ("net", "options", "kernel", "tolerance"),
    [
        (NET, {"kernel": "ntk"}, lambda: wl.ntk(NET, X, backend="numpy"), 1e-6),
        (NET, {"dtype": "float32"}, lambda: wl.nngp(NET, X, backend="numpy"), 1e-3),
        (DROPOUT, {}, lambda: wl.nngp(DROPOUT, X, backend="numpy"), 1e-8),
        (wl.RandomNetworks(NET, **DRAWN), {}, lambda: wl.monte_carlo(NET, X, **DRAWN).mean, 1e-8),
        (rbf, {}, lambda: rbf(X, X), 1e-8),
    ],
    ids=["ntk", "float32", "dropout", "random networks", "a function"],
)
def test_every_kind_of_kernel(monkeypatch, net, options, kernel, tolerance):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 8)
    found = fitted(net, X[:30], Y[:30], noise_var=0.1, inducing=11, **options)
    assert_titsias(found, kernel(), Y[:30], NEW, tolerance)


def test_on_each_back_end(backend):
    found = wl.posterior(NET, X[:30], Y[:30], noise_var=0.1, inducing=11, backend=backend)
    assert_titsias(found, wl.nngp(NET, X, backend="numpy"), Y[:30], NEW)


ON_NODES = wl.Aggregate(), wl.Dense(), wl.Activation("erf"), wl.Dropout(0.1)
GRAPHS = random_graphs([3, 6, 2, 5, 4, 3])


@functools.cache
def between_nodes():
    return wl.nngp(wl.Network(*ON_NODES, wl.KeepPixels()), GRAPHS, backend="numpy")


@given(st.sets(st.integers(0, 19), min_size=1, max_size=19), st.integers(1, 20), st.integers(6, 20))
def test_any_labelled_nodes_of_graphs_of_different_sizes(labelled, points, block):
    rows = sorted(labelled)
    net = wl.Network(*ON_NODES, wl.KeepPixels())
    kernel = between_nodes()[np.ix_([*rows, 20, 21, 22], [*rows, 20, 21, 22])]
    with mock.patch.object(tiles, "LARGEST_TILE", block):
        found = fitted(net, GRAPHS[:5], Y[:20, 0], labelled=rows, noise_var=0.1, inducing=points)
        assert_titsias(found, kernel, Y[rows, 0], GRAPHS[5:], rows=rows)


def test_whole_graphs():
    net = wl.Network(*ON_NODES, wl.GlobalAvgPool())
    found = fitted(net, GRAPHS[:5], Y[:5], noise_var=0.1, inducing=2)
    assert_titsias(found, wl.nngp(net, GRAPHS, backend="numpy"), Y[:5], GRAPHS[5:])


def test_random_networks_on_graphs():
    net = wl.Network(*ON_NODES[:3], wl.GlobalAvgPool(), wl.Dense())
    drawn = DRAWN | {"draws": 10}
    found = fitted(wl.RandomNetworks(net, **drawn), GRAPHS[:5], Y[:5], noise_var=0.1, inducing=2)
    assert_titsias(found, wl.monte_carlo(net, GRAPHS, **drawn).mean, Y[:5], GRAPHS[5:])


def test_a_mapped_file_is_read_in_blocks(tmp_path):
    np.save(tmp_path / "x.npy", normal(40_000, 200))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    y = x[:, 0].copy()
    fitted(NET, X, Y, noise_var=0.1, inducing=3)  # imports and compiles
    tracemalloc.start()
    try:
        fitted(NET, x, y, noise_var=0.1, inducing=20).predict()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3


@pytest.mark.parametrize(
    ("net", "original"),
    [
        (NET, X[:5]),
        (rbf, X[:5]),
        (wl.Network(wl.GlobalAvgPool(), wl.Dense()), np.split(X, [2, 5, 9, 20])),
    ],
    ids=["an array", "a function", "a list"],
)
def test_a_change_to_the_training_inputs_spoils_no_prediction(net, original):
    x = copy.deepcopy(original)
    found = fitted(net, x, Y[:5], noise_var=0.1, inducing=3)
    before = found.predict().mean
    for one in x:
        one[:] = 0
    assert (found.predict(original).mean == before).all()
    assert (pickle.loads(pickle.dumps(found)).predict(original).mean == before).all()
    with pytest.raises(wl.InputError, match="training inputs have changed"):
        found.predict()


def test_it_says_that_it_is_approximate():
    found = fitted(wl.Network(wl.Dense()), np.eye(4), np.ones(4), noise_var=1, inducing=3)
    assert found.log_evidence is None
    assert repr(found).startswith("Approximate GP posterior of 1 output on 4 inputs")
    assert f"log evidence at least {found.evidence_bound:.7g}" in repr(found)
    assert "3 inducing points miss 25% of the kernel's trace" in repr(found)
    exact = fitted(NET, X, Y, noise_var=1)
    assert exact.evidence_bound is exact.missed_trace is exact.inducing_rows is None


def test_a_noise_below_rounding_gets_a_jitter():
    with pytest.warns(wl.AccuracyWarning, match="jitter"):
        found = fitted(NET, X, Y, relative_noise=1e-20, inducing=9)
    assert found.jitter == pytest.approx(1e10 * found.noise_var)
    same = fitted(NET, X, Y, noise_var=found.noise_var + found.jitter, inducing=9)
    assert found.evidence_bound == pytest.approx(same.evidence_bound)


@pytest.mark.parametrize(
    ("net", "x", "options", "message"),
    [
        *((NET, X, {"inducing": bad}, "inducing must be") for bad in (0, 2.5, True, "9", X[:2])),
        (NET, X, {"noise_var": 0}, "noise above 0"),
        (NET, X, {"solver": "conjugate-gradients"}, "leave out solver"),
        (NET, X, {"solver": "lu"}, "solver"),
        ("precomputed", rbf(X, X), {}, "precomputed one is whole"),
        (rbf, X, {"store": "unused"}, "a store cannot tell"),
        (lambda a, b: 2 - rbf(a, b), X, {}, "not positive semidefinite"),
        (wl.RandomNetworks(DROPOUT, **DRAWN), X, {}, "masks belong to each input's place"),
        (wl.Network(wl.Dense()), 0 * X, {}, "no positive variance"),
    ],
)
def test_refusals(net, x, options, message):
    with pytest.raises(wl.InputError, match=message):
        fitted(net, x, Y, **{"noise_var": 0.1, "inducing": 9} | options)


def test_too_many_points_are_refused(monkeypatch):
    x = normal(50_000, 1)
    monkeypatch.setattr(hardware, "free_memory", lambda: 2**28)
    with pytest.raises(wl.InputError, match="9,000 inducing points needs"):
        fitted(NET, x, x, noise_var=0.1, inducing=9000)
    with pytest.raises(wl.InputError, match="at most 46,340"):
        fitted(NET, x, x, noise_var=0.1, inducing=50_000)


def test_the_estimators_take_it():
    pytest.importorskip("sklearn")
    from widelimit import estimators

    model = estimators.NNGPRegressor(NET, noise_var=0.1, inducing=9, backend="numpy").fit(X, Y)
    assert (
        model.predict(NEW) == fitted(NET, X, Y, noise_var=0.1, inducing=9).predict(NEW).mean
    ).all()
