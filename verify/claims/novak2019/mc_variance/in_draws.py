"""The variance of `monte_carlo` falls as 1/M, and is the one that it reports."""

import dataclasses
import math

import numpy as np
from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.limits.statistics import rates
from widelimit.verify.claims.novak2019.mc_variance.calls import (
    CHECKS,
    PILOT,
    Calls,
    afford,
    call,
    draws_needed,
    noise_of_variance,
    pilot_entries,
    with_interval,
)
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner

FEW, MANY = 128, 2000  # the values of M; the first is one block of a random stream
_DIRECTIONS, _FAINTEST = 12, 1e-4  # principal components of K_n; the least variance, relatively


def scatter_name(draws: int) -> str:
    return f"M = {draws:,}: M x variance over seeds / one network's"


def stderr_name(draws: int) -> str:
    return f"M = {draws:,}: reported / true stderr"


def examine(examiner: Examiner, rung: Rung, limit: Array) -> tuple[Findings, Calls]:
    """The scatter over seeds, and the reported error, against K_n drawn without `monte_carlo`."""
    rate = examiner.error_rate / CHECKS
    # The ratios that an exponent at the edge of its margin builds up over two decades, and one.
    scatter_margin = 100**examiner.effort.exponent
    variance_margin = 10**examiner.effort.exponent

    # A pilot may miss the rare draws that make the noise of a variance, so a second look has more.
    pilot = pilot_entries(examiner, rung, limit, PILOT * examiner.widening)
    noise = noise_of_variance(pilot)
    # Half of the variance allowed goes to the reference, and half to the calls.
    room = min(math.log(variance_margin), math.log(4 / variance_margin))
    networks = examiner.widening * max(draws_needed(2 * noise, room, rate), 2 * PILOT)
    directions = _whitening(pilot).shape[1]
    calls = 1 + math.ceil(_freedom_needed(scatter_margin, rate) / directions)
    more_calls = max(calls, math.ceil(networks / FEW))
    afford(examiner, {rung: networks + more_calls * FEW + calls * MANY}, share=0.5)

    reference = experiments.relative(examiner.draw({rung: networks})[0].kernels, limit)
    true_variance = rates.total_variance(reference)
    whitening = _whitening(reference)
    few = call(examiner, rung, limit, FEW, more_calls, share=0.1)
    many = call(examiner, rung, limit, MANY, calls, share=0.6)

    def scatter(runs: Calls) -> tuple[float, int]:
        """Means of many draws are Gaussian, so this is chi-squared over its degrees of freedom."""
        deviations = (runs.errors - runs.errors.mean(axis=0)) @ whitening
        freedom = (len(deviations) - 1) * whitening.shape[1]
        return float(np.square(deviations).sum() / freedom), freedom

    def scatter_check(name: str, runs: Calls, draws: int) -> Check:
        variance, freedom = scatter(runs)
        quantiles = special.chdtri(freedom, [rate / 2, 1 - rate / 2]) / freedom
        ratio = draws * variance
        margin = (1 / scatter_margin, scatter_margin)
        return decide.from_interval(name, ratio, ratio / quantiles, margin, runs.detail)

    def stderr_check(name: str, runs: Calls, factor: float = 1) -> Check:
        reported = runs.variance_of_one(noise_of_variance(reference))
        fit = rates.combine(np.array([0.5, -0.5]), [reported.log(), true_variance.log()])
        ratios = factor * np.exp(with_interval(fit, rate))
        margin = (variance_margin**-0.5, variance_margin**0.5)
        detail = f"{runs.detail}; against {networks:,} other networks"
        return decide.from_interval(name, ratios[0], ratios[1:], margin, detail)

    points = [(1.0, len(reference) * whitening.shape[1]), scatter(few), scatter(many)]
    estimates = [rates.Estimate(np.array([v]), np.array([2 * v**2 / f])) for v, f in points]
    plot = experiments.power_law("draws M", "variance over seeds", [1, FEW, MANY], estimates)
    evidence = [
        scatter_check(scatter_name(FEW), few, FEW),
        dataclasses.replace(scatter_check(scatter_name(MANY), many, MANY), plot=plot),
        stderr_check(stderr_name(FEW), few),
        stderr_check(stderr_name(MANY), many),
    ]
    controls = [
        scatter_check(f"{FEW} networks reused for M = {MANY:,}", few, MANY),
        stderr_check("stderr halved", many, 0.5),
    ]
    return Findings(evidence, controls), many


def _whitening(entries: Array) -> Array:
    """Columns that turn K_n's entries into uncorrelated numbers of variance 1."""
    variances, directions = np.linalg.eigh(np.cov(entries.T))
    kept = np.flatnonzero(variances > _FAINTEST * variances[-1])[-_DIRECTIONS:]
    return np.asarray(directions[:, kept] / np.sqrt(variances[kept]))


def _freedom_needed(margin: float, rate: float) -> int:
    """The degrees of freedom at which a true ratio is confirmed, and the control's refuted."""
    room = min(margin, MANY / FEW / margin)
    freedom = np.arange(1, 10_000)
    high, low = (special.chdtri(freedom, p) for p in (rate / 2, 1 - rate / 2))
    above, below = (special.chdtri(freedom, p) for p in (decide.MISS_RATE, 1 - decide.MISS_RATE))
    return int(freedom[np.argmax(np.maximum(high / below, above / low) <= room)])
