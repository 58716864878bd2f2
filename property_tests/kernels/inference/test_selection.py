import numpy as np
import pytest
from sklearn.utils.estimator_checks import check_estimator

import widelimit as wl
from widelimit.estimators import NNGPClassifier, NNGPRegressor

from helpers import cnn, fcn, normal

NET, X = fcn(bias_var=0.1), normal(30, 2)
Y = np.sin(2 * X[:, 0]) + X[:, 1]


def test_leave_one_out_is_that_of_refitting():
    def without(row):
        rest = np.arange(12) != row
        return (
            wl.posterior(NET, X[:12][rest], Y[:12][rest], noise_var=0.1).predict(X[[row]]).mean[0]
        )

    (trial,) = wl.select(NET, X[:12], Y[:12], noise_var=0.1).trials
    gaps = [*map(without, range(12))] - Y[:12]
    assert trial.mean_squared_error == pytest.approx(np.mean(gaps**2))


def test_evidence_takes_the_best_of_the_grid():
    grid = {"depth": [1, 3], "weight_var": [1, 4], "bias_var": 0.5, "noise_var": [1e-3, 1]}
    found = wl.select(NET, X, Y, by="evidence", **grid)
    evidence = [
        wl.posterior(trial.net, X, Y, noise_var=trial.settings["noise_var"]).log_evidence
        for trial in found.trials
    ]
    assert len(set(evidence)) == 8
    assert wl.posterior(found.net, X, Y, **found.noise).log_evidence == max(evidence)
    repeat, dense = found.net.layers
    chosen = {"depth": repeat.times, "weight_var": dense.weight_var, "bias_var": dense.bias_var}
    assert found.trials[0].settings == chosen | found.noise


def test_validation_counts_wrong_labels():
    labels, nets = X[:, 0] * X[:, 1] > 0, [wl.Network(wl.Dense()), NET]
    held = X[20:], labels[20:]
    found = wl.select(nets, X[:20], labels[:20], by="validation", validation=held, classify=True)
    fitted = wl.posterior(found.net, X[:20], labels[:20], classify=True, **found.noise)
    rates = [trial.error_rate for trial in found.trials]
    assert np.mean(fitted.predict(held[0]).labels != held[1]) == rates[0] == min(rates) < max(rates)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"by": "validation"}, "go together"),
        ({"by": "evidnce"}, "Did you mean 'evidence'"),
        ({"depth": []}, "nothing to try"),
        ({"depth": [0]}, "times"),
        ({"net": wl.Network(wl.Dense()), "depth": 2}, "has 0"),
        ({"depth": range(1, 1000), "bias_var": range(1000)}, "limit"),
    ],
)
def test_bad_arguments(keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.select(**{"net": NET, "x": X, "y": Y} | keys)


@pytest.mark.parametrize("estimator", [NNGPRegressor, NNGPClassifier])
def test_scikit_learn_accepts_the_estimators(estimator):
    assert "passed" in {check["status"] for check in check_estimator(estimator(), on_skip=None)}


def test_an_estimator_on_images_is_the_posterior():
    x = normal(8, 4, 4, 1)
    estimator = NNGPRegressor(cnn(), noise_var=0.1, input_shape=(4, 4, 1))
    mean, sd = estimator.fit(x[:5].reshape(5, -1), Y[:5]).predict(x.reshape(8, -1), return_std=True)
    expected = wl.posterior(cnn(), x[:5], Y[:5], noise_var=0.1).predict(x)
    assert (mean == expected.mean).all()
    assert (sd == np.sqrt(expected.variance)).all()
