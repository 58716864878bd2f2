"""Solves at the ends of floating point, and what is said of a singular kernel."""

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close, fcn, normal

X, NEW = normal(16, 3), -normal(3, 3)
Y = np.column_stack([np.sin(X[:, 0]), X[:, 1]])
NET = fcn()  # with no bias, so inputs times s give the kernel times s^2
OPTIONS = {"backend": "numpy", "progress": False}


@pytest.fixture(params=["cholesky", "conjugate-gradients"])
def solver(request, tmp_path):
    return {"solver": request.param, "store": tmp_path, **OPTIONS}


def textbook(kernel, cross, noise_var):
    """The mean, and the variance that is explained."""
    solved = np.linalg.solve(kernel + noise_var * np.eye(len(kernel)), cross.T).T
    return solved @ Y, (solved * cross).sum(axis=1)


@pytest.mark.parametrize("kernel_scale", [1e-90, 1, 1e90])
@pytest.mark.parametrize("scales", [(1e-170, 1e-170), (1e-300, 1e99), (1, 1e-160)])
def test_the_mean_scales_with_each_output(solver, scales, kernel_scale):
    root = kernel_scale**0.5
    found = wl.posterior(NET, root * X, Y * scales, noise_var=0.1 * kernel_scale, **solver)
    mean, explained = textbook(wl.nngp(NET, X, **OPTIONS), wl.nngp(NET, NEW, X, **OPTIONS), 0.1)
    variance = wl.nngp(NET, NEW, **OPTIONS).diagonal() - explained
    for joint in (False, True):
        prediction = found.predict(root * NEW, covariance=joint)
        assert_close(prediction.mean / scales, mean, 1e-6)
        assert_close(prediction.variance / kernel_scale, variance, 1e-6)


def test_the_variance_at_inputs_far_smaller_than_the_training_inputs(solver):
    found = wl.posterior(NET, 1e-45 * X, Y, noise_var=1e-91, **solver)
    _, explained = textbook(wl.nngp(NET, X, **OPTIONS), wl.nngp(NET, NEW, X, **OPTIONS), 0.1)
    variance = wl.nngp(NET, NEW, **OPTIONS).diagonal() - explained
    assert_close(found.predict(1e-125 * NEW).variance / 1e-250, variance, 1e-6)


def test_a_kernel_far_below_the_noise(solver):
    found = wl.posterior(NET, 1e-120 * X, 1e90 * Y, noise_var=1e90, **solver)
    mean = wl.nngp(NET, NEW, X, **OPTIONS) @ Y
    assert_close(found.predict(1e-120 * NEW).mean / 1e-240, mean, 1e-6)


@pytest.mark.parametrize("by", ["leave-one-out", "validation"])
def test_the_choice_does_not_depend_on_the_targets_scale(by):
    def order(scale):
        held = {"validation": (X[12:], scale * Y[12:])} if by == "validation" else {}
        noises = [100, 1, 0.01]
        found = wl.select(NET, X[:12], scale * Y[:12], by=by, noise_var=noises, **held, **OPTIONS)
        return [trial.settings["noise_var"] for trial in found.trials]

    assert order(1e-170) == order(1) != [100, 1, 0.01]


LINE = np.linspace(-2, 2, 60)[:, None]
DEEP = fcn("erf", depth=12, weight_var=3, bias_var=0.1)
CAUSES = {"float32", "repeated inputs", "Monte Carlo", "hardly tells"}


@pytest.mark.parametrize(
    ("net", "x", "noise_var", "dtype", "causes"),
    [
        (DEEP, LINE, 1e-6, "float32", {"float32"}),
        (fcn("erf"), LINE, 0, "float64", {"hardly tells"}),
        (NET, X[[0, 1, 2, 1]], 0, "float64", {"repeated inputs"}),
        (NET, X[[0, 1, 2, 1]], 0, "float32", {"repeated inputs", "float32"}),
        (wl.RandomNetworks(NET, width=4, draws=1, seed=0), X, 0, "float64", {"Monte Carlo"}),
    ],
)
def test_the_jitter_warning_names_the_causes_that_are_present(net, x, noise_var, dtype, causes):
    with pytest.warns(wl.AccuracyWarning, match="jitter") as caught:
        wl.posterior(net, x, np.sin(x[:, 0]), noise_var=noise_var, dtype=dtype, **OPTIONS)
    (text,) = (str(each.message) for each in caught if "jitter" in str(each.message))
    assert {cause for cause in CAUSES if cause in text} == causes
