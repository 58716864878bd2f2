"""Posteriors and model selection, against plain dense linear algebra."""

import importlib.util
import itertools
import math
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.inference.selection import select
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.posterior import finite_posterior
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.sampling.random_networks import RandomNetworks
from widelimit.verify.claims.functions.comparison import Comparison, compared, fact, normals
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

SECTION = "Inference"
_SOLVE = 1e-9  # rounding, times the condition numbers here
_ITERATIVE_SOLVE = 1e-6  # the residual above which conjugate gradients warn
_NOISE = 0.37
_KEYS: dict[str, Any] = {"backend": "numpy", "progress": False}
_RELU = nn.Activation("relu")


class Gaussian(NamedTuple):
    """Eq. 23 and 24, and log p(y)."""

    mean: Array
    covariance: Array
    log_evidence: float

    @classmethod
    def given(cls, kernel: Array, y: Array, noise_var: float) -> "Gaussian":
        """`kernel` has the training inputs first. `y` is (inputs, outputs)."""
        count, outputs = y.shape
        noisy = kernel[:count, :count] + noise_var * np.eye(count)
        inverse = np.linalg.inv(noisy)
        cross = kernel[count:, :count]
        volume = np.linalg.slogdet(2 * np.pi * noisy)[1]
        log_evidence = -(np.vdot(y, inverse @ y) + outputs * volume) / 2
        covariance = kernel[count:, count:] - cross @ inverse @ cross.T
        return cls(cross @ inverse @ y, covariance, float(log_evidence))


def _network(depth: int = 2, weight_var: float = 1.7, bias_var: float = 0.13) -> Network:
    dense = nn.Dense(weight_var=weight_var, bias_var=bias_var)
    return Network(nn.Repeat(depth, dense, _RELU), nn.Residual(dense, shortcut=dense))


def _kernel(net: Network, x: Array) -> Array:
    return State.of(x).through(net.layers).nngp


def _labels(count: int) -> Array:
    return np.array([["coat", "bag", "shirt"][row.argmax()] for row in normals(count, 3)])


def _encoded(labels: Array) -> Array:
    """The targets of Appendix G, for three classes in alphabetical order."""
    return np.where(labels[:, None] == ["bag", "coat", "shirt"], 2 / 3, -1 / 3)


def _predictions(
    what: str, found: Posterior, new: Array, true: Gaussian, margin: float = _SOLVE
) -> Iterator[Comparison]:
    apart = found.predict(new)
    jointly = found.predict(new, covariance=True)
    means = [apart.mean, jointly.mean, found.predict(new, variance=False).mean]
    yield Comparison(f"{what}: mean", means, [true.mean] * 3, margin)
    variances = np.array([apart.variance, jointly.variance])
    yield Comparison(f"{what}: variance", variances, [np.diag(true.covariance)] * 2, margin)
    yield Comparison(f"{what}: covariance", jointly.covariance, true.covariance, margin)
    if found.residual is None:
        yield Comparison(f"{what}: log evidence", found.log_evidence, true.log_evidence, margin)


def _regression() -> Iterator[Comparison]:
    net = _network()
    both = normals(44, 3)
    x = both[:40]
    new = both[40:]
    y = normals(40, 2) * [0.3, 7]
    kernel = _kernel(net, both)
    true = Gaussian.given(kernel, y, _NOISE)
    found = posterior(net, x, y, noise_var=_NOISE, backend="numpy")
    yield from _predictions("two outputs", found, new, true)
    yield Comparison("the noise and the jitter", [found.noise_var, found.jitter], [_NOISE, 0])
    if importlib.util.find_spec("zarr"):  # the extra `scale`
        with tempfile.TemporaryDirectory() as store:
            keys: dict[str, Any] = {"solver": "conjugate-gradients", "store": store} | _KEYS
            found = posterior(net, x, y, noise_var=_NOISE, **keys)
            yield from _predictions("conjugate gradients", found, new, true, _ITERATIVE_SOLVE)

    labels = _labels(40)
    true = Gaussian.given(kernel, _encoded(labels), 0.02 * np.diag(kernel)[:40].mean())
    found = posterior(net, x, labels, relative_noise=0.02, classify=True, **_KEYS)
    yield from _predictions("classes, with relative noise", found, new, true)
    winners = np.unique(labels)[true.mean.argmax(axis=1)]
    yield fact(
        "the labels are those of the largest means", all(found.predict(new).labels == winners)
    )


def _other_kernels() -> Iterator[Comparison]:
    both = normals(9, 5, 2)
    y = normals(6)
    conv = nn.Conv((3,), weight_var=1.9, bias_var=0.07)
    net = Network(conv, _RELU, nn.Dropout(0.3), nn.GlobalAvgPool(), nn.Dense(bias_var=0.2))
    keys: dict[str, Any] = {"width": 3, "draws": 300, "seed": 5}
    sources: dict[str, tuple[Network | RandomNetworks, Array]] = {
        "pooling and dropout": (net, _kernel(net, both)),
        "random networks": (
            RandomNetworks(net, **keys),
            monte_carlo(net, both, **keys, **_KEYS).mean,
        ),
    }
    for what, (source, kernel) in sources.items():
        true = Gaussian.given(kernel, y[:, None], _NOISE)
        found = posterior(source, both[:6], y, noise_var=_NOISE, **_KEYS)
        yield from _predictions(what, found, both[6:], true._replace(mean=true.mean[:, 0]))


def _kept_pixels() -> Iterator[Comparison]:
    """The plain recursion has a row for each pixel, until a readout removes them."""
    both = normals(5, 2, 3, 2)
    y = normals(3, 2, 3)
    conv = nn.Conv((2, 2), weight_var=1.9, bias_var=0.07)
    layers = conv, _RELU, conv
    true = Gaussian.given(State.of(both).through(layers).nngp, y.reshape(-1, 1), _NOISE)
    found = posterior(Network(*layers, nn.KeepPixels()), both[:3], y, noise_var=_NOISE, **_KEYS)
    new = found.predict(both[3:], covariance=True)
    yield Comparison("kept pixels: mean", new.mean, true.mean.reshape(2, 2, 3), _SOLVE)
    yield Comparison("kept pixels: covariance", new.covariance, true.covariance, _SOLVE)
    yield Comparison("kept pixels: log evidence", found.log_evidence, true.log_evidence, _SOLVE)


def _many_inputs(count: int) -> Iterator[Comparison]:
    """A linear network's posterior is that of its few weights, however many the inputs."""
    x = normals(count, 4)
    new = normals(3, 4)
    y = normals(count, 2)
    features = x / 2
    new_features = new / 2
    precision = np.eye(4) + features.T @ features / _NOISE
    weights = np.linalg.solve(precision, features.T @ y / _NOISE)
    misfit = np.vdot(y, y - features @ weights) / _NOISE
    volume = np.linalg.slogdet(precision)[1] + count * math.log(2 * math.pi * _NOISE)
    covariance = new_features @ np.linalg.solve(precision, new_features.T)
    true = Gaussian(new_features @ weights, covariance, float(-misfit / 2 - volume))
    found = posterior(Network(nn.Dense()), x, y, noise_var=_NOISE, **_KEYS)
    yield from _predictions(f"{count:,} inputs", found, new, true)


def _jitter() -> Iterator[Comparison]:
    """The repeated input comes late, so that the factor is half made when it fails."""
    net = _network(depth=1)
    both = normals(523, 9)
    y = normals(520, 1)
    kernel = _kernel(net, both)
    rows = [*range(520), 7]
    with warnings.catch_warnings(record=True, action="always", category=AccuracyWarning) as caught:
        found = posterior(net, both[rows], y[rows], noise_var=0, **_KEYS)
    yield fact("a singular kernel warns", caught)
    jitter = 1e-10 * np.diag(kernel)[rows].mean()
    yield Comparison("the first jitter of Appendix G.4", found.jitter, jitter)
    mean = found.predict(both[520:], variance=False).mean
    true = Gaussian.given(kernel, y, jitter).mean
    yield Comparison("a repeated input changes no mean", mean, true, _ITERATIVE_SOLVE)


@compared
def _posterior(_: Examiner) -> Iterator[Comparison]:
    yield from _regression()
    yield from _other_kernels()
    yield from _kept_pixels()
    yield from _many_inputs(2100)  # more than one tile, and several panels of the factor
    yield from _jitter()


POSTERIOR = Claim(
    id="posterior-matches-linear-algebra",
    source="Novak et al. 2019, Eq. 23 and 24; docs/inference.md",
    statement="A posterior's mean, covariance, evidence and labels are those of plain linear "
    "algebra: with either kind of noise, each solver, jitter, kept pixels, and a Monte Carlo "
    "kernel.",
    formula=r"\mu_* = k_*^T (K + \sigma^2 I)^{-1} y",
    methods=("exact",),
    examine=_posterior,
    calls=("posterior", "monte_carlo"),
    section=SECTION,
    order=20,
)


def left_out(kernel: Array, y: Array, noise_var: float) -> Array:
    """Each target's prediction from all of the others, by solving again."""
    means = []
    for row in range(len(y)):
        order = [*range(row), *range(row + 1, len(y)), row]
        means.append(Gaussian.given(kernel[np.ix_(order, order)], y[order[:-1]], noise_var).mean)
    return np.concatenate(means)


def _selection(by: str, *, classify: bool) -> Iterator[Comparison]:
    both = normals(19, 3)
    count = 12
    y = _labels(19) if classify else 5 * normals(19, 2)
    targets = _encoded(y) if classify else y
    grid: dict[str, Any] = {"depth": [1, 3], "weight_var": [0.9, 2.3], "bias_var": [0.4]}
    noise = "relative_noise" if classify else "noise_var"
    grid[noise] = [0.03, 0.6]

    trials = []
    for values in itertools.product(*grid.values()):
        *settings, noise_var = values
        kernel = _kernel(_network(*settings), both)
        if classify:
            noise_var *= np.diag(kernel)[:count].mean()
        mean, _, log_evidence = Gaussian.given(kernel, targets[:count], noise_var)
        wanted = targets[count:]
        if by == "leave-one-out":
            mean = left_out(kernel, targets[:count], noise_var)
            wanted = targets[:count]
        scores = [np.mean((mean - wanted) ** 2)]
        if classify:
            scores.insert(0, np.mean(mean.argmax(axis=1) != wanted.argmax(axis=1)))
        if by == "evidence":
            scores = []
        trials.append([*scores, -log_evidence, *values])
    trials.sort()

    keys: dict[str, Any] = {"by": by, "classify": classify} | grid | _KEYS
    if by == "validation":
        keys["validation"] = both[count:], y[count:]
    chosen = select(_network(), both[:count], y[:count], **keys)
    found = []
    for trial in chosen.trials:
        given = [each for each in (trial.error_rate, trial.mean_squared_error) if each is not None]
        found.append([*given, -trial.log_evidence, *trial.settings.values()])
    what = f"{'classes' if classify else 'regression'}, by {by}"
    yield Comparison(f"{what}: every trial's scores, in order", found, trials, _SOLVE)
    *settings, noise_var = trials[0][-len(grid) :]
    is_best = chosen.net == _network(*settings) and chosen.noise == {noise: noise_var}
    yield fact(f"{what}: the best network and noise", is_best)


@compared
def _select(_: Examiner) -> Iterator[Comparison]:
    yield from _selection("evidence", classify=False)
    yield from _selection("leave-one-out", classify=False)
    yield from _selection("leave-one-out", classify=True)
    yield from _selection("validation", classify=True)
    yield from _selection("validation", classify=False)

    nets = [_network(1), _network(2)]
    x = normals(6, 3)
    y = normals(6, 1)
    trials = select(nets, x, y, by="evidence", **_KEYS).trials
    true = []
    for number, share in itertools.product((0, 1), (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1)):
        kernel = _kernel(nets[number], x)
        true.append([number, share, Gaussian.given(kernel, y, share * kernel.trace() / 6)[2]])
    found = sorted([*trial.settings.values(), trial.log_evidence] for trial in trials)
    yield Comparison("a list of networks, with the default noises", found, true, _SOLVE)


SELECTION = Claim(
    id="selection-matches-refitting",
    source="Rasmussen and Williams 2006, Eq. 5.12; docs/inference.md",
    statement="The scores by which a model is chosen are those of fitting each candidate anew, "
    "with each input really left out, and the best comes first.",
    formula=r"\mu_{-i} = y_i - [K^{-1} y]_i / [K^{-1}]_{ii}",
    methods=("exact",),
    examine=_select,
    calls=("select",),
    section=SECTION,
    order=21,
)


def _reweighted(y: Array, width: int, *, classify: bool) -> Iterator[Comparison]:
    dense = nn.Dense(weight_var=1.7, bias_var=0.13)
    both = normals(7, 2)
    draws = 480
    groups = 16
    net = Network(dense, _RELU, dense)
    noise_var = 2.3
    seed = 5
    targets = _encoded(y) if classify else y.reshape(len(y), -1)
    drawn = Ensemble(FiniteNetwork(net, (2,), width), both, seed).first(draws).kernels
    given = [Gaussian.given(kernel, targets, noise_var) for kernel in drawn]
    means, covariances, logs = map(np.array, zip(*given, strict=True))
    likelihoods = np.exp(logs)
    weights = (likelihoods / likelihoods.sum())[:, None, None]
    mean = (weights * means).sum(axis=0)
    spreads = np.diagonal(covariances, axis1=1, axis2=2)[..., None] + (means - mean) ** 2
    by_group = (weights * (means - mean)).reshape(groups, -1, *mean.shape).sum(axis=1)
    true = {
        "mean": mean,
        "variance": (weights * spreads).sum(axis=0),
        "stderr": by_group.std(axis=0, ddof=1) * math.sqrt(groups),
    }

    keys: dict[str, Any] = {"width": width, "draws": draws, "seed": seed, "classify": classify}
    found = finite_posterior(net, both[:5], y, noise_var=noise_var, progress=False, **keys)
    prediction = found.predict(both[5:])
    for name, values in true.items():
        shaped = values if classify else values[:, 0]
        yield Comparison(f"width {width}: {name}", getattr(prediction, name), shaped, _SOLVE)
    summary = {
        "log_evidence": np.log(likelihoods.mean()),
        "log_evidence_stderr": likelihoods.std(ddof=1) / likelihoods.mean() / math.sqrt(draws),
        "effective_size": 1 / np.square(weights).sum(),
    }
    for name, value in summary.items():
        yield Comparison(f"width {width}: {name}", getattr(found, name), value, _SOLVE)
    if classify:
        winners = np.unique(y)[mean.argmax(axis=1)]
        yield fact(f"width {width}: labels", all(prediction.labels == winners))


@compared
def _finite(_: Examiner) -> Iterator[Comparison]:
    yield from _reweighted(normals(5), 2, classify=False)  # fewer features than inputs
    yield from _reweighted(np.array(["coat", "bag", "shirt", "bag", "coat"]), 7, classify=True)


FINITE_POSTERIOR = Claim(
    id="finite-posterior-is-a-mixture",
    source="docs/inference.md",
    statement="A finite network's posterior by importance sampling is the mixture of each drawn "
    "network's own GP posterior, weighted by its evidence.",
    formula=r"p(f_* | y) \propto \sum_m p(y | K_m) \, p(f_* | y, K_m)",
    methods=("exact",),
    examine=_finite,
    calls=("finite_posterior",),
    section=SECTION,
    order=22,
)
