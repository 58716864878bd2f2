"""Stores, posteriors and selection where pixels are kept, or inputs differ in their pixels."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.estimators import NNGPClassifier, NNGPRegressor
from widelimit.kernels.inference import cholesky, tiles
from widelimit.kernels.inference.selection import changed
from widelimit.kernels.runtime.exact_covariance import Exact

from helpers import assert_close, normal

RELU = wl.Activation("relu")
CONV = wl.Conv([3], weight_var=2, bias_var=0.1)
KEEPING = wl.Network(CONV, RELU, wl.Conv([2], stride=2), wl.KeepPixels())  # halves the pixels
POOLED = wl.Network(CONV, RELU, wl.GlobalAvgPool(), wl.Dense())
ON_IMAGES = wl.Network(wl.Conv((2, 2), bias_var=0.1), RELU, wl.KeepPixels(), wl.Dense())
IMAGES = normal(6, 2, 3, 2)
OPTIONS = {"noise_var": 0.1, "backend": "numpy"}


def signals(lengths):
    return np.split(normal(sum(lengths), 2), np.cumsum(lengths)[:-1])


def targets_for(x):
    """Two outputs at each pixel that KEEPING keeps."""
    return [np.sin(3 * one[::2]) for one in x]


def by_the_book(kernel, y, noise=0.1):
    """The mean, the covariance and the log evidence, from the kernel of old rows and then new."""
    n = len(y)
    noisy = kernel[:n, :n] + noise * np.eye(n)
    weights = np.linalg.solve(noisy, kernel[:n, n:]).T
    evidence = np.sum(stats.multivariate_normal(cov=noisy).logpdf(y.T))
    return weights @ y, kernel[n:, n:] - weights @ kernel[:n, n:], evidence


LENGTHS = st.lists(st.integers(1, 7), min_size=1, max_size=4)


@settings(max_examples=12)
@given(LENGTHS, LENGTHS, st.booleans(), st.integers(1, 12), st.integers(2, 12))
def test_any_inputs_in_any_tiles_give_a_dense_solve(old, new, keeps, tile, panel):
    inputs = signals(old + new)
    x, new_x = inputs[: len(old)], inputs[len(old) :]
    if keeps:
        net, y = KEEPING, targets_for(x)
    else:
        net, y = POOLED, np.array([one[0] for one in x])
    kernel = wl.nngp(net, inputs, backend="numpy")
    mean, covariance, evidence = by_the_book(kernel, np.vstack(y))
    with (
        mock.patch.object(tiles, "LARGEST_TILE", tile),
        mock.patch.object(cholesky, "PANEL", panel),
    ):
        found = wl.posterior(net, x, y, **OPTIONS)
        marginal = found.predict(new_x)
        joint = found.predict(new_x, covariance=True)
    assert found.log_evidence == pytest.approx(evidence)
    assert_close(joint.covariance, covariance, 1e-7)
    for prediction in (marginal, joint):
        assert_close(np.vstack(prediction.mean), mean, 1e-7)
        assert_close(np.hstack(prediction.variance), covariance.diagonal(), 1e-7)
    if keeps:
        assert [one.shape for one in joint.mean] == [one.shape for one in targets_for(new_x)]


@pytest.mark.parametrize(
    ("given_as", "mean_shape", "variance_shape"),
    [
        ((4, 2, 3), (2, 2, 3), (2, 2, 3)),
        ((4, 2, 3, 2), (2, 2, 3, 2), (2, 2, 3)),
        ((24,), (12,), (12,)),
        ((24, 2), (12, 2), (12,)),
    ],
)
def test_predictions_are_held_as_the_targets_were(given_as, mean_shape, variance_shape):
    y = np.cos(np.arange(math.prod(given_as))).reshape(given_as)
    kernel = wl.nngp(ON_IMAGES, IMAGES, backend="numpy")
    mean, covariance, _ = by_the_book(kernel, y.reshape(24, -1))
    fitted = wl.posterior(ON_IMAGES, IMAGES[:4], y, **OPTIONS)
    found = fitted.predict(IMAGES[4:], covariance=True)
    assert_close(found.mean, mean.reshape(mean_shape), 1e-7)
    assert_close(found.variance, covariance.diagonal().reshape(variance_shape), 1e-7)
    assert_close(found.covariance, covariance, 1e-7)
    assert found.sample(5, seed=0).shape == (5, *mean_shape)
    assert "24 pixels of 4 inputs" in repr(fitted)


def test_the_samples_of_a_list_are_those_of_its_rows():
    x = signals([3, 6, 4, 7])
    y = targets_for(x[:2])
    listed, flat = (
        wl.posterior(KEEPING, x[:2], held, **OPTIONS).predict(x[2:], covariance=True)
        for held in (y, np.vstack(y))
    )
    samples = listed.sample(3, seed=1)
    assert [one.shape for one in samples] == [(3, 2, 2), (3, 4, 2)]
    assert (np.concatenate(samples, axis=1) == flat.sample(3, seed=1)).all()
    assert "at 2 inputs" in repr(listed)


def test_each_pixel_gets_a_class():
    x = signals([3, 6, 4])
    labels = [np.where(one[::2, 0] > 0, "up", "down") for one in x]
    fitted = wl.posterior(KEEPING, x, labels, classify=True, noise_var=1e-8, backend="numpy")
    found = fitted.predict(x)
    assert [one.tolist() for one in found.labels] == [one.tolist() for one in labels]
    assert [one.shape for one in found.mean] == [(2, 2), (3, 2), (2, 2)]


def test_later_changes_to_a_list_do_not_reach_the_posterior():
    x = signals([3, 6])
    fitted = wl.posterior(POOLED, x, [1, 2], **OPTIONS)
    before = fitted.predict(signals([4])).mean
    x[0][:] = 0
    assert (fitted.predict(signals([4])).mean == before).all()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (signals([4, 4]), np.ones(2), r"keeps 2 pixels of each of 2 inputs.*\(2, 2\).*\(4,\)"),
        (signals([4, 4]), np.ones((2, 4)), "keeps 2 pixels"),
        (signals([4, 4]), [[1, 2], [3, np.inf]], r"y\[1, 1\] is inf"),
        (signals([4, 6]), [[1, 2], [3, 4, np.inf]], r"y\[1\]\[2\] is inf"),
        (signals([4, 6]), [1, 2], r"y\[0\] has shape \(\).*keeps 2 pixels"),
        (signals([4, 6]), [[1, 2], [3, 4]], r"y\[1\] has shape \(2,\).*keeps 3 pixels"),
        (signals([4, 6]), [np.ones(2), np.ones((3, 2))], "after their pixels, they must agree"),
        (signals([4, 6]), [[1, 2], ["a", "b", "c"]], "one holds text"),
        (signals([4, 6]), np.ones(4), "keeps 5 pixels of 2 inputs"),
        (signals([4, 6]), 1.0, "keeps 5 pixels of 2 inputs"),
    ],
)
def test_targets_that_do_not_fit_the_pixels(x, y, message):
    with pytest.raises(wl.InputError, match=message):
        wl.posterior(KEEPING, x, y, **OPTIONS)


def test_inputs_with_no_kernel_together_are_refused_before_a_store_is_made(tmp_path):
    net = wl.Network(CONV, RELU, wl.Flatten(), wl.Dense())
    with pytest.raises(wl.InputError, match="same pixels"):
        wl.nngp(net, signals([3, 4]), store=tmp_path / "store")
    assert not (tmp_path / "store").exists()
    fitted = wl.posterior(net, signals([3, 3]), [1, 2], **OPTIONS)
    with pytest.raises(wl.InputError, match="same pixels"):
        fitted.predict(signals([4]))
    with pytest.raises(wl.InputError, match="channels"):
        fitted.predict(np.ones((1, 3, 5)))


def test_a_network_with_no_formula_is_sent_to_random_networks():
    net = wl.Network(wl.Dense(), RELU, wl.Residual(wl.Dense()), RELU, wl.Dense())
    x, y = normal(3, 2), [1, 2, 3]
    for function in (wl.posterior, wl.select):
        with pytest.raises(wl.InputError, match=r"layer 4.*no formula.*RandomNetworks\(net"):
            function(net, x, y, **OPTIONS)
    drawn = {"width": 4, "draws": 8, "seed": 0}
    *_, evidence = by_the_book(wl.monte_carlo(net, x, **drawn).mean, np.array(y))
    found = wl.posterior(wl.RandomNetworks(net, **drawn), x, y, noise_var=0.1)
    assert found.log_evidence == pytest.approx(evidence)


@pytest.mark.parametrize("lengths", [[4, 4, 4, 4], [3, 6, 4, 5]])
def test_a_monte_carlo_kernel_keeps_pixels_too(lengths, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 4)
    x = signals(lengths)
    y = targets_for(x[:3])
    drawn = {"width": 3, "draws": 20, "seed": 5}
    mean, covariance, _ = by_the_book(wl.monte_carlo(KEEPING, x, **drawn).mean, np.vstack(y))
    found = wl.posterior(wl.RandomNetworks(KEEPING, **drawn), x[:3], y, noise_var=0.1)
    prediction = found.predict(x[3:])
    assert_close(prediction.mean[0], mean, 1e-10)
    assert_close(prediction.variance[0], covariance.diagonal(), 1e-10)


@pytest.fixture
def blocks(monkeypatch):
    """The shape of each tile that is computed, where a tile has 5 rows."""
    monkeypatch.setattr(tiles, "LARGEST_TILE", 5)
    shapes = []
    block = Exact.block

    def recorded(*arguments):
        values = block(*arguments)
        shapes.append(values.shape)
        return values

    monkeypatch.setattr(Exact, "block", recorded)
    return shapes


@pytest.mark.parametrize(
    ("net", "first", "second", "most_rows"),
    [
        (KEEPING, [4] * 5, None, 4),
        (KEEPING, [4] * 3, [6] * 2, 3),
        (KEEPING, [3, 1, 6, 2, 14, 4], None, 7),  # one input has more than 5
        (POOLED, [3, 1, 6, 2, 5, 4, 3], [2, 7], 5),
    ],
)
def test_a_store_has_bounded_tiles_and_resumes(tmp_path, blocks, net, first, second, most_rows):
    sides = signals(first), second and signals(second)
    stored = wl.ntk(net, *sides, store=tmp_path, backend="numpy")
    assert_close(stored, wl.ntk(net, *sides, backend="numpy"), 1e-7)
    assert max(map(max, blocks)) == most_rows
    blocks.clear()
    (tmp_path / "kernel/c/1/0").unlink()
    with mock.patch.object(tiles, "LARGEST_TILE", 100):  # the store keeps its own size
        assert (wl.ntk(net, *sides, store=tmp_path, backend="numpy") == stored).all()
    assert len(blocks) == 1


def test_a_store_knows_where_a_list_was_cut(tmp_path):
    wl.nngp(POOLED, signals([2, 3]), store=tmp_path, backend="numpy")
    with pytest.raises(wl.InputError, match="other inputs"):
        wl.nngp(POOLED, signals([3, 2]), store=tmp_path, backend="numpy")


def test_a_store_knows_the_standard_parameterization(tmp_path):
    zarr = pytest.importorskip("zarr")
    x = normal(3, 4, 2)
    options = {"parameterization": "standard", "backend": "numpy"}
    stored = wl.ntk(POOLED, x, width=[8], store=tmp_path, **options)
    assert_close(stored, wl.ntk(POOLED, x, width=8, **options), 1e-12)
    key = zarr.open_group(tmp_path).attrs["widelimit"]["settings"]
    assert key == {"kernel": "ntk", "parameterization": "standard", "width": [8]}
    for other in ({}, options | {"width": [9]}):
        with pytest.raises(wl.InputError, match="another kind of kernel"):
            wl.ntk(POOLED, x, store=tmp_path, **other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 8}, "only the parameterization 'standard' takes a width"),
        ({"parameterization": "standard"}, "needs a width"),
        ({"parameterization": "standart", "width": 8}, "Did you mean 'standard'"),
        ({"parameterization": "standard", "width": 2.5}, "whole number"),
        ({"parameterization": "standard", "width": [0]}, "whole number"),
        ({"parameterization": "standard", "width": [8, 8]}, "hidden layers"),
    ],
)
def test_a_bad_parameterization_leaves_no_store(tmp_path, options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.ntk(POOLED, normal(3, 4, 2), store=tmp_path / "store", backend="numpy", **options)
    assert not (tmp_path / "store").exists()


def test_conjugate_gradients_read_tiles_of_different_sizes(tmp_path, blocks):
    x = signals([3, 1, 6, 2, 7, 4])
    y = targets_for(x[:4])
    mean, covariance, _ = by_the_book(wl.nngp(KEEPING, x, backend="numpy"), np.vstack(y))
    found = wl.posterior(KEEPING, x[:4], y, solver="conjugate-gradients", store=tmp_path, **OPTIONS)
    prediction = found.predict(x[4:])
    assert len(set(blocks)) > 1
    assert_close(np.vstack(prediction.mean), mean, 1e-6)
    assert_close(np.hstack(prediction.variance), covariance.diagonal(), 1e-6)


@pytest.mark.parametrize("panel", [2, 512])
@pytest.mark.parametrize("lengths", [[6, 6, 6], [1, 2, 6, 3, 8]])
def test_leave_one_out_leaves_out_whole_inputs(lengths, panel, monkeypatch):
    monkeypatch.setattr(cholesky, "PANEL", panel)
    x = signals(lengths)
    y = targets_for(x)
    gaps = []
    for out in range(len(x)):
        others = wl.posterior(KEEPING, x[:out] + x[out + 1 :], y[:out] + y[out + 1 :], **OPTIONS)
        gaps.append(others.predict([x[out]], variance=False).mean[0] - y[out])
    (trial,) = wl.select(KEEPING, x, y, **OPTIONS).trials
    assert trial.mean_squared_error == pytest.approx(np.mean(np.vstack(gaps) ** 2))


def test_validation_counts_wrong_pixels():
    x = signals([5, 8, 6, 9, 7])
    labels = [np.arange(len(one[::2])) % 2 for one in x]
    options = OPTIONS | {"classify": True}
    held = x[3:], labels[3:]
    found = wl.select(KEEPING, x[:3], labels[:3], by="validation", validation=held, **options)
    predicted = wl.posterior(KEEPING, x[:3], labels[:3], **options).predict(x[3:]).labels
    assert 0 < found.trials[0].error_rate == np.mean(np.hstack(predicted) != np.hstack(labels[3:]))


def test_variances_and_depth_are_set_inside_joins():
    def network(depth, **variances):
        dense = wl.Dense(**variances)
        frozen = wl.Dense(trainable=False, **variances)
        joined = wl.Concat([], [wl.Repeat(depth, RELU, frozen)], shares=[1, 3])
        return wl.Network(dense, wl.Product([RELU, dense], [dense]), dense, joined, dense)

    assert changed(network(1), 3, weight_var=2, bias_var=5) == network(3, weight_var=2, bias_var=5)


def test_the_regressor_has_a_column_for_each_pixel_and_output():
    rows, y = IMAGES.reshape(6, -1), np.sin(IMAGES)
    estimator = NNGPRegressor(ON_IMAGES, input_shape=(2, 3, 2), **OPTIONS)
    mean, sd = estimator.fit(rows[:4], y[:4].reshape(4, -1)).predict(rows[4:], return_std=True)
    expected = wl.posterior(ON_IMAGES, IMAGES[:4], y[:4], **OPTIONS).predict(IMAGES[4:])
    assert (mean == expected.mean.reshape(2, 12)).all()
    assert (sd.reshape(2, 2, 3, 2) == np.sqrt(expected.variance)[..., None]).all()
    with pytest.raises(wl.InputError, match="covariance between pixels"):
        estimator.predict(rows, return_cov=True)
    with pytest.raises(wl.InputError, match="a multiple of 6 values"):
        estimator.fit(rows, rows[:, 0])
    with pytest.raises(wl.InputError, match="one label for each input"):
        NNGPClassifier(ON_IMAGES, input_shape=(2, 3, 2)).fit(rows, [0, 1] * 3)
    with pytest.raises(wl.InputError, match="or inputs of different sizes, use"):
        NNGPRegressor(KEEPING).fit(signals([2, 3]), [1, 2])
