"""Intervals miss a known truth as often as their error rate says, and no more.

The misses are counted, and judged by exact binomial intervals, which take nothing from the
standard errors and critical values that are on trial.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import stats

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.statistics import gaussianity, rates
from widelimit.verify.claims.self_checks import rules
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Findings, Verdict
from widelimit.verify.engine.statistical_tests import Examiner

_RATE = 0.2  # large, so that misses are many. rules.py holds the far tails
_DRAWS = decide.FEWEST_DRAWS
_WIDTHS = (8, 16, 32, 64)
_COMPONENTS = 4

# Each makes so many independent estimates of a truth, and returns their errors as a Fit.
_Experiment = Callable[[np.random.Generator, int], rates.Fit]


def _alone(estimate: rates.Estimate, truth: float) -> rates.Fit:
    return rates.combine(np.ones(1), [estimate._replace(value=estimate.value - truth)])


def _stacked(estimates: list[rates.Estimate]) -> rates.Estimate:
    return rates.Estimate(*map(np.concatenate, zip(*estimates, strict=True)))


def _mean(generator: np.random.Generator, count: int) -> rates.Fit:
    return _alone(rates.mean(generator.normal(3, 2, (_DRAWS, count))), 3)


def _limit(generator: np.random.Generator, count: int) -> rates.Fit:
    means = [rates.mean(generator.normal(3 + 5 / n, n**-0.5, (_DRAWS, count))) for n in _WIDTHS]
    fit = rates.extrapolate(_WIDTHS, means)
    return fit._replace(value=fit.value - 3)


def _exponent(generator: np.random.Generator, count: int) -> rates.Fit:
    means = [rates.mean(generator.normal(5, 1, (_DRAWS, count)) * n**-0.7) for n in _WIDTHS]
    fit = rates.exponent(_WIDTHS, means)
    return fit._replace(value=fit.value + 0.7)


def _variance(generator: np.random.Generator, count: int) -> rates.Fit:
    samples = generator.uniform(1, 7, (count, _DRAWS, 2))  # each of variance 3
    return _alone(_stacked([*map(rates.total_variance, samples)]), 6)


def _gap(generator: np.random.Generator, count: int) -> rates.Fit:
    """For variances uniform on (0, 2), the mean of exp(-s/2) is 1 - 1/e."""
    samples = generator.uniform(0, 2, (count, _DRAWS, 1, 1))
    gaps = [gaussianity.characteristic_gap(kernels, np.ones((1, 1))) for kernels in samples]
    return _alone(_stacked(gaps), 1 - math.exp(-1) - math.exp(-0.5))


def _denoised(generator: np.random.Generator, count: int) -> rates.Fit:
    regressors = generator.normal(size=(count, _DRAWS, 1))
    targets = 3 + 2 * regressors[..., 0] + generator.normal(size=(count, _DRAWS))
    residuals = np.array([*map(control_variates.residuals, targets, regressors)])
    return _alone(rates.mean(residuals.T), 3)


def _monte_carlo(generator: np.random.Generator, count: int) -> rates.Fit:
    """On orthogonal inputs a linear network's variances are independent, and tend to 2."""
    inputs = 16
    network = Network(nn.Dense(weight_var=2), nn.Dense())
    x = math.sqrt(inputs) * np.eye(inputs)
    estimates = []
    for seed in generator.integers(2**62, size=count // inputs).tolist():
        found = monte_carlo(network, x, width=8, draws=_DRAWS, seed=seed, progress=False)
        estimates.append(rates.Estimate(np.diag(found.mean), np.diag(found.stderr) ** 2))
    return _alone(_stacked(estimates), 2)


_EXPERIMENTS: dict[str, _Experiment] = {
    "a mean": _mean,
    "a limit in 1/n": _limit,
    "an exponent": _exponent,
    "a variance": _variance,
    "a distance from Gaussian": _gap,
    "a mean with control variates": _denoised,
    "monte_carlo's kernel": _monte_carlo,
}
_MARGIN = 0.06  # of the share that miss. It allows standard errors to be off by about an eighth
_SHORTENED = 0.77  # which makes 32% miss, a whole margin past its edge


def _misses(fit: rates.Fit, shortened: float) -> Array:
    """Each component is an experiment of its own, so the rate is not split between them."""
    half = shortened * decide.radius(fit, _RATE * len(fit.value))
    return np.asarray(abs(fit.value) > half)


def _refutations(fit: rates.Fit, shortened: float) -> Array:
    """Whether a whole check refutes the truth, on a few components at a time."""
    values = fit.value.reshape(-1, _COMPONENTS)
    variances = shortened**2 * fit.variances.reshape(-1, 1, _COMPONENTS)
    fits = map(rates.Fit, values, variances)
    # Independent components miss together a little less often than Bonferroni allows.
    rate = _COMPONENTS * (1 - (1 - _RATE) ** (1 / _COMPONENTS))
    checks = (decide.statistical("", each, rate, (0, 0)) for each in fits)
    return np.array([check.verdict is Verdict.REFUTED for check in checks])


def _judged(name: str, missed: Array, error_rate: float) -> Check:
    found = stats.binomtest(int(missed.sum()), len(missed))
    ends = found.proportion_ci(1 - error_rate)
    margin = (_RATE - _MARGIN, _RATE + _MARGIN)
    detail = f"{len(missed):,} experiments of {_DRAWS} draws, at an error rate of {_RATE:g}"
    return decide.from_interval(name, found.statistic, ends, margin, detail)


def _examine(examiner: Examiner) -> Findings:
    generator = np.random.default_rng([examiner.seed_for("coverage"), examiner.widening])
    error_rate = examiner.error_rate / (len(_EXPERIMENTS) + 1)
    # A fifth of the margin is left for the normal approximation at so few draws.
    sigmas = stats.norm.isf(error_rate / 2) + stats.norm.isf(decide.MISS_RATE)
    count = math.ceil((sigmas / (0.8 * _MARGIN)) ** 2 * (_RATE + _MARGIN) * (1 - _RATE - _MARGIN))

    findings = Findings()

    def add(name: str, fit: rates.Fit, missed: Callable[[rates.Fit, float], Array]) -> None:
        findings.evidence.append(_judged(f"{name}: share missed", missed(fit, 1), error_rate))
        control = f"{name}: intervals {1 - _SHORTENED:.0%} too short"
        findings.controls.append(_judged(control, missed(fit, _SHORTENED), error_rate))

    for name, experiment in _EXPERIMENTS.items():
        add(name, experiment(generator, count), _misses)
    add(f"a check of {_COMPONENTS} means", _mean(generator, _COMPONENTS * count), _refutations)
    return findings + rules.critical_values() + rules.directions() + rules.verdicts()


CLAIM = Claim(
    id="intervals-cover",
    source="widelimit's statistics",
    section="Intervals",
    statement="Each kind of interval that the claims use, and monte_carlo's standard error, misses "
    "a known truth as often as its error rate says. The critical values hold far into the tails, "
    "and the verdicts follow from the intervals.",
    formula=r"P(|\hat\theta - \theta| > t_{\alpha/2}\, \mathrm{se}) = \alpha",
    methods=("exact", "statistical"),
    calls=("monte_carlo",),
    examine=_examine,
    order=1,
)
