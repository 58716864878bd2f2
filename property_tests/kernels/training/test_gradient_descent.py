"""The ensemble: reference values, laws, and what users may pass."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import linalg

import widelimit as wl
from widelimit import strategies
from widelimit.kernels.support import hardware

from helpers import assert_close, fcn, normal

CASES = json.loads((Path(__file__).parents[2] / "reference/training.json").read_text())
NET = fcn(depth=2, weight_var=2, bias_var=0.1)
X, NEW, Y = normal(9, 3)[:6], normal(9, 3)[6:], np.cos(normal(6, 2))
PROBLEMS = strategies.networks_with_inputs(activations=["relu", "erf"])
TIMES = st.floats(0, 1000)
FEWER = settings(max_examples=settings().max_examples // 2)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thinned
def test_reference_values(case, backend):
    net = wl.Network.from_dict(case["model"])
    options = {key: case[key] for key in ("learning_rate", "relative_noise")}
    training = wl.gradient_descent(net, case["x"], case["y"], backend=backend, **options)
    times = [float(expected["time"]) for expected in case["predictions"]]
    together = training.predict(case["new"], time=times, covariance=True)
    for time, listed, expected in zip(times, together, case["predictions"], strict=True):
        for found in (listed, training.predict(case["new"], time=time, covariance=True)):
            np.testing.assert_allclose(found.mean, expected["mean"], rtol=0, atol=1e-10)
            assert_close(found.covariance, expected["covariance"], 1e-10)
        variance = training.predict(case["new"], time=time).variance
        assert_close(variance, np.diag(expected["covariance"]), 1e-10)


def trained(problem, **options):
    """Noise keeps the equal and the blank inputs among those drawn from making T singular."""
    net, x = problem
    assume(wl.ntk(net, x, backend="numpy").max() > 1e-50)
    y = np.cos(normal(len(x), 2))
    return wl.gradient_descent(net, x, y, relative_noise=0.1, backend="numpy", **options), y


@given(PROBLEMS)
def test_training_starts_at_the_prior(problem):
    training, y = trained(problem)
    prior = wl.nngp(*problem, backend="numpy")
    found = training.predict(time=0, covariance=True)
    assert not found.mean.any()
    assert_close(found.covariance, prior, 1e-12)
    expected = (np.square(y).sum() + 2 * prior.trace()) / (2 * len(y))
    assert training.training_loss(0) == pytest.approx(expected)


@FEWER
@given(PROBLEMS, TIMES)
def test_the_loss_falls_and_is_that_of_the_predictions(problem, time):
    training, y = trained(problem)
    losses = training.training_loss([0, time, 2 * time, math.inf])
    assert (np.diff(losses) <= 1e-12 * losses[0]).all()
    found = training.predict(time=time, covariance=True)
    expected = (np.square(found.mean - y).sum() + 2 * found.variance.sum()) / (2 * len(y))
    assert losses[1] == pytest.approx(expected, abs=1e-10 * losses[0])
    prior = training.predict(time=0).variance
    assert linalg.eigvalsh(found.covariance)[0] >= -1e-10 * prior.max()


@FEWER
@given(PROBLEMS, TIMES, st.floats(0.01, 100))
def test_only_the_product_of_rate_and_time_counts(problem, time, rate):
    slow = trained(problem)[0].predict(problem[1], time=time * rate)
    fast = trained(problem, learning_rate=rate)[0].predict(problem[1], time=time)
    np.testing.assert_allclose(fast.mean, slow.mean, atol=1e-10)


@FEWER
@given(PROBLEMS, st.sampled_from([0, 0.5, 0.9]))
def test_flow_and_steps_end_at_the_mean_of_the_ntks_posterior(problem, momentum):
    net, x = problem
    training, y = trained(problem, momentum=momentum)
    rate = training.max_learning_rate / 2
    training, _ = trained(problem, momentum=momentum, learning_rate=rate)
    fitted = wl.posterior(net, x, y, kernel="ntk", relative_noise=0.1, backend="numpy")
    expected = fitted.predict(x / 2).mean
    for end in ({}, {"time": 1e6}, {"steps": 10**6}):
        np.testing.assert_allclose(training.predict(x / 2, **end).mean, expected, atol=1e-8)


@FEWER
@given(PROBLEMS, TIMES, st.randoms())
def test_the_order_of_the_training_inputs_does_not_count(problem, time, random):
    net, x = problem
    training, y = trained(problem)
    order = random.sample(range(len(x)), len(x))
    shuffled = wl.gradient_descent(net, x[order], y[order], relative_noise=0.1, backend="numpy")
    first, second = (each.predict(x / 2, time=time) for each in (training, shuffled))
    np.testing.assert_allclose(first.mean, second.mean, atol=1e-6)
    prior = training.predict(x / 2, time=0).variance.max()
    np.testing.assert_allclose(first.variance, second.variance, atol=1e-6 * prior)


@pytest.mark.parametrize("count", [6, 80])  # the second is found by Lanczos's method
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_steps_converge_just_under_the_largest_rate_and_diverge_just_above(count, momentum):
    x, y = normal(count, 3), np.cos(normal(count))
    largest = wl.gradient_descent(NET, x, y, momentum=momentum).max_learning_rate
    stable = wl.gradient_descent(NET, x, y, 0.999 * largest, momentum=momentum)
    assert stable.training_loss(steps=10**7) < 1e-12
    unstable = wl.gradient_descent(NET, x, y, 1.001 * largest, momentum=momentum)
    with pytest.warns(wl.AccuracyWarning, match="steps diverge"):
        assert unstable.training_loss(steps=3000) > 100 * unstable.training_loss(0)
    with pytest.warns(wl.AccuracyWarning), pytest.raises(wl.InputError, match="overflows"):
        unstable.predict(steps=10**9)


def test_training_the_last_layer_alone_samples_the_posterior():
    frozen = wl.Network(wl.Dense(trainable=False), wl.Activation("relu"), wl.Dense())
    expected = wl.posterior(fcn(), X, Y, noise_var=0).predict(NEW, covariance=True)
    for training in (
        wl.gradient_descent(frozen, X, Y),
        wl.gradient_descent(fcn(), X, Y, kernel="nngp"),
    ):
        found = training.predict(NEW, covariance=True)
        assert_close(found.mean, expected.mean, 1e-10)
        assert_close(found.covariance, expected.covariance, 1e-9)
    assert (wl.gradient_descent(fcn(), X, Y).predict(NEW).variance > expected.variance).all()


def test_one_eigendecomposition_serves_all_times_and_the_end_needs_none(monkeypatch):
    calls = []
    eigh = linalg.eigh
    monkeypatch.setattr(linalg, "eigh", lambda *a, **k: calls.append(1) or eigh(*a, **k))
    training = wl.gradient_descent(NET, X, Y)
    assert_close(training.predict().mean, Y, 1e-12)
    assert training.training_loss() == 0
    assert not calls
    training.predict(NEW, time=[1, 2, math.inf])
    training.training_loss(steps=range(50))
    assert len(calls) == 1


@pytest.mark.parametrize("time", [math.inf, 1e20])
def test_repeated_inputs_end_at_the_mean_of_their_targets_with_a_warning(time):
    x, y = np.vstack([X, X[:1]]), np.append(Y[:, 0], 5)
    merged = np.append((y[0] + 5) / 2, y[1:-1])
    expected = wl.gradient_descent(NET, X, merged).predict(NEW)
    training = wl.gradient_descent(NET, x, y)
    with pytest.warns(wl.AccuracyWarning, match="1 of its 7 directions cannot be told from 0"):
        found = training.predict(NEW, time=time)
    with warnings.catch_warnings(action="error"):
        earlier = training.predict(NEW, time=1e6)
    for each in (found, earlier):
        assert_close(each.mean, expected.mean, 1e-8)
        assert_close(each.variance, expected.variance, 1e-8)


def test_a_linear_network_ends_at_least_squares():
    with pytest.warns(wl.AccuracyWarning, match="3 of its 6 directions"):
        found = wl.gradient_descent(wl.Network(wl.Dense()), X, Y).predict(NEW)
    assert_close(found.mean, NEW @ np.linalg.lstsq(X, Y)[0], 1e-12)
    assert found.variance.max() < 1e-12


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("count", range(4, 17, 2))
def test_a_smooth_kernel_fits_its_targets_or_warns(count, dtype):
    """Its condition number grows some thirtyfold with each two inputs."""
    x = np.linspace(-1, 1, count)[:, None]
    y = (-1.0) ** np.arange(count)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = wl.gradient_descent(fcn("erf", bias_var=0.5), x, y, dtype=dtype).predict(x)
    is_right = np.abs(found.mean - y).max() < {"float64": 1e-6, "float32": 1e-2}[dtype]
    assert is_right or any("near its rounding" in str(each.message) for each in caught)
    if count == 4:
        assert not caught


def test_a_list_of_times_gives_a_trajectory_in_the_order_asked():
    training = wl.gradient_descent(NET, X, list("abcabc"), classify=True)
    found = training.predict(NEW, time=(5, 0.5, 5), covariance=True)
    assert isinstance(found, wl.Prediction)
    assert found.times.tolist() == [5, 0.5, 5]
    shapes = [each.shape for each in (found.mean, found.variance, found.covariance, found.labels)]
    assert shapes == [(3, 3, 3), (3, 3), (3, 3, 3), (3, 3)]
    assert_close(found[1].mean, training.predict(NEW, 0.5).mean, 1e-14)
    assert found[-1].sample(4, seed=0).shape == (4, 3, 3)
    assert training.predict().labels.tolist() == list("abcabc")
    assert training.predict(NEW, [1], variance=False).variance is None
    assert "times [5.  0.5 5. ]" in repr(found)
    with pytest.raises(wl.InputError, match=r"trajectory\[i\].sample"):
        found.sample(1, seed=0)


def test_kept_pixels_of_different_sizes_train_as_inputs_of_their_own():
    net = wl.Network(wl.Dense(), wl.Activation("relu"), wl.KeepPixels(), wl.Dense())
    signals, targets = np.split(X, [2]), np.split(Y, [2])
    found = wl.gradient_descent(net, signals, targets).predict(np.split(NEW, [1]), time=[1, 9])
    expected = wl.gradient_descent(fcn(), X, Y).predict(NEW, time=[1, 9])
    assert_close(np.concatenate(found.mean, axis=1), expected.mean, 1e-10)
    assert_close(np.concatenate(found[1].variance), expected.variance[1], 1e-10)


def test_the_standard_parameterization_trains_with_its_own_ntk():
    options = {"parameterization": "standard", "width": 50}
    tangent = wl.ntk(NET, X, **options)
    training = wl.gradient_descent(NET, X, Y, 0.01, **options)
    assert_close(training.predict(steps=1).mean, 0.01 * tangent @ Y / 6, 1e-12)
    assert_close(training.predict(time=0).variance, wl.nngp(NET, X).diagonal(), 1e-12)


def test_random_networks_give_both_kernels():
    keys = {"width": 16, "draws": 5, "seed": 0}
    training = wl.gradient_descent(wl.RandomNetworks(NET, **keys), X, Y)
    both = np.vstack([X, NEW])
    tangent = wl.monte_carlo(NET, both, kernel="ntk", **keys).mean
    found = training.predict(NEW, steps=[0, 1])
    assert_close(found.variance[0], wl.monte_carlo(NET, NEW, **keys).mean.diagonal(), 1e-10)
    assert_close(found.mean[1], tangent[6:, :6] @ Y / 6, 1e-6)


def test_each_kernel_has_a_store_of_its_own(tmp_path):
    expected = wl.gradient_descent(NET, X, Y).predict(NEW, time=3)
    for _ in range(2):
        found = wl.gradient_descent(NET, X, Y, store=tmp_path).predict(NEW, time=3)
        assert_close(found.variance, expected.variance, 1e-12)
    assert_close(wl.ntk(NET, X, store=tmp_path / "ntk"), wl.ntk(NET, X), 1e-12)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["nngp", "ntk"]


def test_later_changes_of_the_data_change_nothing():
    x, y = X.copy(), Y.copy()
    training = wl.gradient_descent(NET, x, y)
    x[:] = y[:] = 0
    expected = wl.gradient_descent(NET, X, Y).predict(NEW, 2)
    assert_close(training.predict(NEW, 2).variance, expected.variance, 1e-14)
    assert_close(training.predict(NEW, 2).mean, expected.mean, 1e-14)


@pytest.mark.parametrize("size", [1e-40, 1e40])
def test_the_scale_of_the_inputs_only_changes_the_clock(size):
    x, y = normal(40, 3), np.cos(normal(40))
    plain, scaled = (wl.gradient_descent(fcn(), s * x, y, s**-2.0) for s in (1, size))
    assert scaled.max_learning_rate * size**2 == pytest.approx(plain.max_learning_rate)
    for when in ({}, {"time": 7}, {"steps": 7}):
        assert_close(scaled.predict(size * NEW, **when).mean, plain.predict(NEW, **when).mean, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0}, "learning_rate must be from"),
        ({"learning_rate": math.nan}, "learning_rate must be from"),
        ({"learning_rate": "0.1"}, "got the text '0.1'"),
        ({"momentum": 1}, "momentum must be 0 or more, and under 1"),
        ({"relative_noise": 0.1, "noise_var": 0.1}, "give one of"),
        ({"relative_noise": -1}, "is a variance"),
        ({"loss": "crossentropy"}, "Did you mean 'cross-entropy'"),
        ({"loss": "cross-entropy"}, "not Gaussian, so give initial"),
        ({"kernel": "tangent"}, "unknown kernel"),
        ({"parameterization": "standard"}, "needs a width"),
        ({"parameterization": "standard", "width": 8, "kernel": "nngp"}, "exact NTK"),
        ({"net": fcn("sign")}, "NTK is infinite"),
        ({"net": wl.Network(wl.Dense(trainable=False))}, "the NTK is 0"),
        ({"y": Y[:5]}, "there are 6 inputs"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.gradient_descent(**{"net": NET, "x": X, "y": Y} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": -1}, "0 or more"),
        ({"time": [1, math.nan]}, "0 or more"),
        ({"time": [[1]]}, "or a list"),
        ({"time": []}, "time is empty"),
        ({"time": None}, "real numbers"),
        ({"time": np.ones(100_001)}, "the limit is 100,000"),
        ({"steps": range(10**30)}, "the limit is 100,000"),
        ({"time": 1, "steps": 1}, "not both"),
        ({"steps": 1.5}, "whole numbers"),
        ({"steps": math.inf}, "whole numbers"),
        ({"x": NEW[:, :2]}, "must agree"),
        ({"x": NEW, "initial": 0}, "gradient_descent needs it too"),
    ],
)
def test_bad_predictions(options, message):
    with pytest.raises(wl.InputError, match=message):
        wl.gradient_descent(NET, X, Y).predict(**options)


def test_what_does_not_fit_in_memory_is_refused(monkeypatch):
    training = wl.gradient_descent(NET, normal(300, 3), np.ones(300))
    monkeypatch.setattr(hardware, "free_memory", lambda: 2 * 8 * 300**2)
    with pytest.raises(wl.InputError, match="the eigenvectors of 300 rows"):
        training.predict(time=1)
    with pytest.raises(wl.InputError, match="at 1,000 times"):
        training.predict(time=range(1000))
