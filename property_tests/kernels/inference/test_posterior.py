from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.kernels.inference import cholesky, tiles
from widelimit.kernels.support import hardware
from widelimit.verify import datasets

from helpers import EVERY_LAYER, POOLING, assert_close, cnn, fcn, normal, z_limit

REFERENCE = datasets.matthews_posteriors()
NET, X = fcn(depth=2, weight_var=2, bias_var=0.1), normal(40, 3)
Y = np.sin(X @ [[1, 0], [2, 1], [0, 3]])


def by_the_book(kernel, y, noise):
    """Eq. 23 and 24, from the joint kernel of the training inputs and then the new ones."""
    n = len(y)
    weights = np.linalg.solve(kernel[:n, :n] + noise * np.eye(n), kernel[:n, n:]).T
    return weights @ y, kernel[n:, n:] - weights @ kernel[:n, n:]


@pytest.mark.parametrize("problem", ["line", "xor"])
def test_the_posteriors_of_matthews_et_al(problem):
    net, data = wl.Network.from_dict(REFERENCE["model"]), REFERENCE[problem]
    found = wl.posterior(net, data["x_train"], data["y_train"], noise_var=REFERENCE["noise_var"])
    prediction = found.predict(data["x_test"])
    np.testing.assert_allclose(prediction.mean, data["gp_mean"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(prediction.variance, data["gp_var"], rtol=0, atol=1e-6)


def test_absolute_and_relative_noise():
    net, x = wl.Network(wl.Dense(weight_var=3)), [[1, 1, 0], [1, 0, 1]]  # K = [[2, 1], [1, 2]]
    absolute = wl.posterior(net, x, [1, 0], noise_var=0.5)
    assert absolute.predict(x).mean[0] == pytest.approx(0.761905, abs=1e-6)
    assert absolute.log_evidence == pytest.approx(-2.905086, abs=1e-6)
    assert wl.posterior(net, x, [1, 0], relative_noise=0.5).predict(x).mean[0] == pytest.approx(
        0.625
    )


@given(st.integers(1, 30), st.integers(3, 40), st.integers(2, 40), st.floats(1e-4, 10))
def test_any_tiles_and_panels_give_the_equations(count, tile, panel, noise):
    x, y, new = X[:count], Y[:count], X[30:]
    kernel = wl.nngp(NET, np.concatenate([x, new]))
    mean, covariance = by_the_book(kernel, y, noise)
    with (
        mock.patch.object(tiles, "LARGEST_TILE", tile),
        mock.patch.object(cholesky, "PANEL", panel),
    ):
        found = wl.posterior(NET, x, y, noise_var=noise)
        marginal, joint = found.predict(new), found.predict(new, covariance=True)
    for prediction in (marginal, joint, found.predict(new, variance=False)):
        assert_close(prediction.mean, mean, 1e-8)
    assert_close(joint.covariance, covariance, 1e-8)
    assert_close(marginal.variance, covariance.diagonal(), 1e-8)
    prior = stats.multivariate_normal(cov=kernel[:count, :count] + noise * np.eye(count))
    assert found.log_evidence == pytest.approx(sum(map(prior.logpdf, y.T)))


@pytest.mark.parametrize(
    ("net", "shape"), [(cnn(), (4, 4, 2)), (POOLING, (4, 4, 1)), (EVERY_LAYER, (6, 2))]
)
def test_images_pooling_and_dropout(backend, net, shape, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 3)
    x = np.tile(normal(3, *shape), (3, *[1] * len(shape)))  # equal tiles, of different inputs
    mean, covariance = by_the_book(wl.nngp(net, x, backend="numpy"), Y[:6], 0.1)
    found = wl.posterior(net, x[:6], Y[:6], noise_var=0.1, backend=backend).predict(x[6:])
    assert_close(found.mean, mean, 1e-7)
    assert_close(found.variance, covariance.diagonal(), 1e-7)


@pytest.mark.parametrize(
    "net",
    [
        wl.Network(wl.Conv([2]), wl.MaxPool([2]), wl.Flatten(), wl.Dense(bias_var=0.3)),
        wl.Network(wl.Conv([2]), wl.Dropout(0.3), wl.GlobalAvgPool()),
    ],
)
def test_a_monte_carlo_kernel_is_that_of_monte_carlo(net, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_TILE", 4)
    x, drawn = normal(9, 4, 2), {"width": 3, "draws": 300, "seed": 5}
    mean, covariance = by_the_book(wl.monte_carlo(net, x, **drawn).mean, Y[:6], 0.1)
    found = wl.posterior(wl.RandomNetworks(net, **drawn), x[:6], Y[:6], noise_var=0.1)
    assert_close(found.predict(x[6:]).mean, mean, 1e-10)
    assert_close(found.predict(x[6:]).variance, covariance.diagonal(), 1e-10)
    assert_close(found.predict(x[6:], covariance=True).covariance, covariance, 1e-10)


@pytest.mark.parametrize(
    ("net", "x", "dtype"),
    [
        (NET, X[[*range(19), 3]], "float64"),
        (NET, X[[*range(19), 3]], "float32"),
        (fcn(), X[:20] * (np.arange(20) != 17)[:, None], "float64"),
        (wl.RandomNetworks(NET, width=8, draws=1, seed=0), X[:20], "float64"),
    ],
)
def test_a_singular_kernel_gets_a_reported_jitter(net, x, dtype, monkeypatch):
    monkeypatch.setattr(cholesky, "PANEL", 4)
    with pytest.warns(wl.AccuracyWarning, match="jitter"):
        found = wl.posterior(net, x, Y[:20], noise_var=0, dtype=dtype)
    prediction = found.predict(X)
    prior = wl.posterior(net, x, Y[:20], noise_var=1e30, dtype=dtype).predict(X).variance
    assert 0 < found.jitter < 1e-4
    assert np.isfinite([*prediction.mean.ravel(), found.log_evidence]).all()
    assert ((prediction.variance >= 0) & (prediction.variance <= prior)).all()


def test_a_failed_factor_leaves_the_matrix(monkeypatch):
    monkeypatch.setattr(cholesky, "PANEL", 4)
    matrix, triangle = wl.nngp(NET, X[:18]) + np.eye(18), cholesky.Triangle(18)
    matrix[17, 17] = -5
    triangle.put(slice(0, 18), slice(0, 18), matrix)
    assert [triangle.factor(shift, 0, False) for shift in (0, 1, 10)] == [False, False, True]
    assert_close(triangle.solve(Y[:18]), np.linalg.solve(matrix + 10 * np.eye(18), Y[:18]), 1e-13)


def test_fifty_thousand_inputs_need_half_the_square():
    assert cholesky.bytes_needed(50_000) < 0.52 * 8 * 50_000**2


def test_classes_get_zero_mean_targets():
    labels = np.array(["b", "a", "c"])[np.arange(40) % 3]
    found = wl.posterior(NET, X, labels.astype(object), noise_var=0, classify=True)
    prediction = found.predict(X)
    assert found.classes.tolist() == ["a", "b", "c"]
    assert (prediction.labels == labels).all()
    np.testing.assert_allclose(prediction.mean[0], [-1 / 3, 2 / 3, -1 / 3], atol=1e-8)
    assert "3 classes on 40 inputs" in repr(found)


def test_samples_follow_the_posterior():
    found = wl.posterior(NET, X[:9], Y[:9], noise_var=0.1).predict(X[9:12], covariance=True)
    draws = found.sample(20_000, seed=0)
    white = np.linalg.solve(np.linalg.cholesky(found.covariance), draws - found.mean).reshape(-1, 6)
    limit = z_limit(6 + 21) / np.sqrt(len(draws))
    assert np.abs(white.mean(axis=0)).max() < limit
    assert np.abs(white.T @ white / len(draws) - np.eye(6)).max() < np.sqrt(2) * limit


def test_later_changes_to_the_inputs_do_not_reach_it():
    x = X.copy()
    found = wl.posterior(NET, x, Y, noise_var=0.1)
    before = found.predict(X).mean
    x[:] = 0
    assert (found.predict(X).mean == before).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"noise_var": None}, "give one of noise_var"),
        ({"relative_noise": 1}, "give one of noise_var"),
        ({"noise_var": -1}, "noise_var is a variance"),
        ({"y": Y[:5]}, "there are 40 inputs"),
        ({"y": Y * np.nan}, r"y\[0\].*finite"),
        ({"y": ["a"] * 40}, "classify=True"),
        ({"y": ["a"] * 40, "classify": True}, "only one class"),
        ({"classify": True}, "argmax"),
        ({"net": fcn(), "x": 0 * X, "noise_var": 0}, "singular"),
        ({"solver": "conjugate-gradients"}, "store"),
        ({"net": "relu"}, "must be a Network"),
    ],
)
def test_bad_arguments(keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.posterior(**{"net": NET, "x": X, "y": Y, "noise_var": 0.1} | keys)


def test_what_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 10**9)
    with pytest.raises(wl.InputError, match=r"bytes of memory.*inducing=.*conjugate gradients"):
        wl.posterior(NET, np.ones((50_000, 1)), np.ones(50_000), noise_var=1)
