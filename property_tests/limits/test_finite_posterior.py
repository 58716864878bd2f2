"""The posterior of a finite network, by both methods."""

import functools

import numpy as np
import pytest
import torch
from scipy import stats

import widelimit as wl
from widelimit.limits.posterior import GROUPS
from widelimit.limits.pytorch import nuts
from widelimit.verify.reproductions import posteriors

from helpers import FALSE_ALARM, cnn, fcn, normal, z_limit

XOR = posteriors.problems(None, None, 0)["XOR"]
LINEAR = wl.Network(wl.Dense(), wl.Dense())
finite_posterior = functools.partial(wl.finite_posterior, seed=0, noise_var=0.1, progress=False)


def t_limit(comparisons):
    return stats.t.isf(FALSE_ALARM / (2 * comparisons), GROUPS - 1)


def test_xor_has_the_evidence_and_the_means_that_the_authors_found():
    found = finite_posterior(posteriors.network(0.8, 0.2), *XOR.train, width=50)
    assert z_limit(1) * found.log_evidence_stderr < 0.05
    assert found.log_evidence == pytest.approx(-11.74, abs=0.05)
    assert not found.doubts
    assert np.abs(found.predict(XOR.test_x).mean - XOR.stored["hmc_mean"]).mean() < 0.03


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
@pytest.mark.parametrize(("method", "draws"), [("importance", 100_000), ("nuts", 400)])
@pytest.mark.parametrize("count", [1, 3], ids=["fewer inputs than features", "more"])
@pytest.mark.thinned
def test_a_network_of_one_unit_has_the_posterior_that_quadrature_gives(method, draws, count):
    """f(x) = v w x, so the two weights' posterior can be summed on a grid."""
    x, y = np.array([[1.0], [-0.5], [0.2]])[:count], np.array([8.0, -3.0, 2.0])[:count]
    grid, step = np.linspace(-7, 7, 1401, retstep=True)
    slopes = np.outer(grid, grid)
    mass = np.outer(*[stats.norm.pdf(grid) * step] * 2)
    mass *= stats.norm.pdf(y, slopes[..., None] * x[:, 0], 2).prod(axis=2)
    mean, square = ((mass * slopes**power).sum() / mass.sum() for power in (1, 2))

    keys = {"method": method, "draws": draws, "chains": 2, "warmup": 50}
    found = finite_posterior(LINEAR, x, y, width=1, noise_var=4, **keys)
    at = found.predict([[2.0]])
    gp = wl.posterior(LINEAR, x, y, noise_var=4, backend="numpy").predict([[2.0]])
    assert abs(at.mean - 2 * mean) < t_limit(1) * at.stderr < abs(gp.mean - 2 * mean)
    if method == "importance":  # the methods share the variance's code
        error = (2 / found.effective_size) ** 0.5  # of a variance from as many draws of f itself
        assert at.variance == pytest.approx(4 * (square - mean**2), rel=z_limit(1) * error)
        reach = z_limit(1) * found.log_evidence_stderr
        assert found.log_evidence == pytest.approx(np.log(mass.sum()), abs=reach)


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_the_methods_agree_on_a_classifier_of_images():
    x, given = normal(5, 3, 3, 1), {"width": 3, "classify": True, "noise_var": 0.3}
    train = cnn("erf", depth=1, bias_var=0.2), x[:3], ["a", "b", "c"]
    first = finite_posterior(*train, draws=20_000, **given).predict(x)
    second = finite_posterior(*train, method="nuts", draws=160, chains=2, warmup=40, **given)
    second = second.predict(x)
    assert first.labels[:3].tolist() == second.labels[:3].tolist() == ["a", "b", "c"]
    reach = t_limit(15) * np.hypot(first.stderr, second.stderr)
    assert (abs(first.mean - second.mean) < reach).all()


def test_a_wide_network_nears_its_gp():
    x, y, net = normal(6, 2), np.array([0.5, -1.0, 0.2]), fcn("erf", bias_var=0.2)
    gp = wl.posterior(net, x[:3], y, noise_var=0.1, backend="numpy")
    narrow, wide = (finite_posterior(net, x[:3], y, width=n, draws=4000) for n in (4, 512))
    gaps = [abs(each.predict(x).variance - gp.predict(x).variance).max() for each in (narrow, wide)]
    assert gaps[1] < gaps[0] / 10
    assert wide.log_evidence == pytest.approx(gp.log_evidence, abs=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"draws": 1000}, "effective sample size is .*method='nuts'"),
        ({"method": "nuts", "draws": 16, "chains": 2, "warmup": 5}, "effective sample size"),
    ],
)
def test_it_warns_when_it_cannot_be_trusted(keys, message):
    x = normal(12, 3)
    with pytest.warns(wl.AccuracyWarning, match=message):
        found = finite_posterior(fcn(), x, x[:, 0] ** 2, width=3, **keys)
    assert "Not to be trusted" in repr(found)


@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_nuts_runs_on_the_threads_asked_for_and_gives_them_back(monkeypatch):
    before, seen, run = torch.get_num_threads(), [], nuts.Chains._run

    def watched(*arguments):
        seen.append(torch.get_num_threads())
        return run(*arguments)

    monkeypatch.setattr(nuts.Chains, "_run", watched)
    keys = {"method": "nuts", "draws": 16, "chains": 2, "warmup": 1, "threads": before + 1}
    finite_posterior(LINEAR, [[1.0]], [1.0], width=1, **keys)
    assert seen == [before + 1] * 2
    assert torch.get_num_threads() == before


def test_divergences_and_chains_that_disagree_are_reported():
    """A step's gradient is 0, so the sampler is blind to the walls of the likelihood."""
    x = normal(12, 2)
    keys = {"method": "nuts", "draws": 16, "warmup": 1, "noise_var": 1e-5}
    with pytest.warns(wl.AccuracyWarning, match="R-hat.*diverged"):
        found = finite_posterior(fcn("step"), x, x[:, 0] > 0, width=1, **keys)
    assert found.divergences > 0


@pytest.mark.parametrize(
    ("net", "count", "keys", "message"),
    [
        (fcn(), 3, {"method": "hmcc"}, "unknown method"),
        (fcn(), 3, {"noise_var": 0}, "needs some noise"),
        (fcn(), 3, {"method": "nuts", "chains": 1}, "chains"),
        (fcn(), 300, {}, "limit for reweighted prior draws is 256"),
        (wl.Network(wl.Dense()), 3, {}, "no hidden layer"),
        (wl.Network(wl.Dense(), wl.Activation("relu")), 3, {}, "ends in a dense layer"),
        (wl.Network(wl.Dense(), wl.Activation("relu"), wl.Dropout(0.5), wl.Dense()), 3, {}, "drop"),
    ],
)
def test_bad_input_is_named(net, count, keys, message):
    with pytest.raises(wl.InputError, match=message):
        finite_posterior(net, normal(count, 2), np.ones(count), width=4, **keys)
