"""The variance of `monte_carlo` is proportional to 1/(M n), and is the one that it reports.

Variances are summed over the kernel's entries, each relative to the limit's diagonal (Eq. 126).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.statistics import rates
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import changes, decide, experiments, in_words
from widelimit.verify.engine.claim import Check, Claim, Findings, Plot, Verdict
from widelimit.verify.engine.rungs import Rung, pilot_of
from widelimit.verify.engine.statistical_tests import TRUNCATION, Examiner
from widelimit.verify.engine.undecidable import UndecidableError

_FEW, _MANY = 128, 2000  # the values of M; the first is one block of a random stream
_CHECKS = 6  # that share the error rate
_PILOT = 1024  # networks of the narrowest width
_PILOT_ERROR = 1.25  # a pilot may underestimate a variance
_DIRECTIONS, _FAINTEST = 12, 1e-4  # principal components of K_n; the least variance, relatively
_EXPONENT = "reported variance: exponent in n"


class _Runs(NamedTuple):
    """What calls of `monte_carlo` with independent seeds returned: (calls, entries)."""

    rung: Rung
    draws: int
    errors: Array  # the mean, less the limit
    variances: Array  # the square of the standard error
    detail: str

    @property
    def networks(self) -> int:
        return self.draws * len(self.errors)

    def variance_of_one(self, noise: float) -> rates.Estimate:
        """M times the reported variance. `noise` is the relative variance of one draw's share."""
        value = self.draws * self.variances.sum(axis=1).mean(keepdims=True)
        return rates.Estimate(value, value**2 * noise / self.networks)


def _scatter_name(draws: int) -> str:
    return f"M = {draws:,}: M x variance over seeds / one network's"


def _stderr_name(draws: int) -> str:
    return f"M = {draws:,}: reported / true stderr"


def examine(examiner: Examiner) -> Findings:
    return changes.to_run_on(
        examiner.examined, examiner.backend, examiner.x.shape[1:-1]
    ) + examiner.attempt(_finite)


def _finite(examiner: Examiner) -> Findings:
    network = examiner.examined.fitted(examiner.x.shape[1:-1]).network
    limit = examiner.limit(network)
    ladder = examiner.ladder(network, limit)
    # The law in M is exact at every width, so a second look takes more networks, not wider ones.
    narrowest = Rung.of(network, ladder[0].width // examiner.widening)
    narrowest = dataclasses.replace(narrowest, explicit=ladder[0].explicit)
    findings, drawn = _in_draws(examiner, narrowest, limit)
    if decide.conclude(findings) is Verdict.REFUTED:
        return findings
    return findings + examiner.attempt(lambda _: _in_width(examiner, ladder, limit, drawn))


def _in_draws(examiner: Examiner, rung: Rung, limit: Array) -> tuple[Findings, _Runs]:
    """The scatter over seeds, and the reported error, against K_n drawn without `monte_carlo`."""
    rate = examiner.error_rate / _CHECKS
    # The ratios that an exponent at the edge of its margin builds up over two decades, and one.
    scatter_margin = 100**examiner.effort.exponent
    variance_margin = 10**examiner.effort.exponent

    # A pilot may miss the rare draws that make the noise of a variance, so a second look has more.
    pilot = _pilot(examiner, rung, limit, _PILOT * examiner.widening)
    noise = _noise(pilot)
    # Half of the variance allowed goes to the reference, and half to the calls.
    room = min(math.log(variance_margin), math.log(4 / variance_margin))
    networks = examiner.widening * max(_draws_needed(2 * noise, room, rate), 2 * _PILOT)
    directions = _whitening(pilot).shape[1]
    calls = 1 + math.ceil(_freedom_needed(scatter_margin, rate) / directions)
    more_calls = max(calls, math.ceil(networks / _FEW))
    _afford(examiner, {rung: networks + more_calls * _FEW + calls * _MANY}, share=0.5)

    reference = experiments.relative(examiner.draw({rung: networks})[0].kernels, limit)
    true_variance, whitening = rates.total_variance(reference), _whitening(reference)
    few = _call(examiner, rung, limit, _FEW, more_calls, share=0.1)
    many = _call(examiner, rung, limit, _MANY, calls, share=0.6)

    def scatter(runs: _Runs) -> tuple[float, int]:
        """Means of many draws are Gaussian, so this is chi-squared over its degrees of freedom."""
        deviations = (runs.errors - runs.errors.mean(axis=0)) @ whitening
        freedom = (len(deviations) - 1) * whitening.shape[1]
        return float(np.square(deviations).sum() / freedom), freedom

    def scatter_check(name: str, runs: _Runs, draws: int) -> Check:
        variance, freedom = scatter(runs)
        quantiles = special.chdtri(freedom, [rate / 2, 1 - rate / 2]) / freedom
        ratio = draws * variance
        margin = (1 / scatter_margin, scatter_margin)
        return decide.from_interval(name, ratio, ratio / quantiles, margin, runs.detail)

    def stderr_check(name: str, runs: _Runs, factor: float = 1) -> Check:
        reported = runs.variance_of_one(_noise(reference))
        fit = rates.combine(np.array([0.5, -0.5]), [reported.log(), true_variance.log()])
        ratios = factor * np.exp(_with_interval(fit, rate))
        margin = (variance_margin**-0.5, variance_margin**0.5)
        detail = f"{runs.detail}; against {networks:,} other networks"
        return decide.from_interval(name, ratios[0], ratios[1:], margin, detail)

    points = [(1.0, len(reference) * whitening.shape[1]), scatter(few), scatter(many)]
    estimates = [rates.Estimate(np.array([v]), np.array([2 * v**2 / f])) for v, f in points]
    plot = experiments.power_law("draws M", "variance over seeds", [1, _FEW, _MANY], estimates)
    evidence = [
        scatter_check(_scatter_name(_FEW), few, _FEW),
        dataclasses.replace(scatter_check(_scatter_name(_MANY), many, _MANY), plot=plot),
        stderr_check(_stderr_name(_FEW), few),
        stderr_check(_stderr_name(_MANY), many),
    ]
    controls = [
        scatter_check(f"{_FEW} networks reused for M = {_MANY:,}", few, _MANY),
        stderr_check("stderr halved", many, 0.5),
    ]
    return Findings(evidence, controls), many


def _in_width(examiner: Examiner, ladder: Sequence[Rung], limit: Array, drawn: _Runs) -> Findings:
    """A call at each of three widths, unless `drawn` serves. The middle one is for the control."""
    rate, margin = examiner.error_rate / _CHECKS, examiner.effort.exponent
    rungs = [dataclasses.replace(ladder[at], in_span=at > 0) for at in (0, 1, -1)]
    widths = [rung.width for rung in rungs]
    growth = widths[-1] // widths[0]
    span = math.log(growth)

    noises = [
        _noise(_pilot(examiner, rung, limit, max(_PILOT * widths[0] // rung.width, _PILOT // 4)))
        for rung in (ladder[0], ladder[1], ladder[-1])
    ]
    # A third of the variance allowed goes to the cheap narrow networks.
    room = margin * (1 - TRUNCATION) * span
    counts = [
        max(_draws_needed(noise / share, room, rate), decide.FEWEST_DRAWS)
        for noise, share in zip(noises, (1 / 3, 2, 2 / 3), strict=True)
    ]
    needed = dict(zip(rungs, counts, strict=True))
    runs = []
    if drawn.rung == rungs[0] and drawn.networks >= counts[0]:
        runs.append(drawn)
        del needed[drawn.rung]
    _afford(examiner, needed, share=0.5)
    runs += [_call(examiner, rung, limit, count, 1, share=0.1) for rung, count in needed.items()]
    variances = [each.variance_of_one(noise) for each, noise in zip(runs, noises, strict=True)]

    def detail(other: int) -> str:
        return (
            f"monte_carlo with {runs[0].networks:,} networks of width {_width(examiner, rungs[0])} "
            f"and {runs[other].networks:,} of width {_width(examiner, rungs[other])}, on "
            f"{examiner.examined.describe(examiner.x)}"
        )

    def exponent_check(name: str, other: int, plot: Plot | None = None) -> Check:
        fit = rates.exponent([1, growth], [variances[0], variances[other]])
        value, *ends = _with_interval(fit, rate)
        check = decide.from_interval(name, value, ends, (-1 - margin, -1 + margin), detail(other))
        return dataclasses.replace(check, plot=plot)

    def squared_error(at: int, draws: int) -> rates.Estimate:
        """Eq. 126 for M = `draws`: the variance, and the square of the bias."""
        noise = variances[at].value[0] / runs[at].networks
        bias = np.square(runs[at].errors.mean(axis=0)).sum() - noise
        return rates.Estimate(
            variances[at].value / draws + bias,
            variances[at].variance / draws**2 + 4 * max(bias, 0) * noise + 2 * noise**2,
        )

    errors = [squared_error(0, growth).log(), squared_error(-1, 1).log()]
    ratio, *ends = np.exp(_with_interval(rates.combine(np.array([1, -1]), errors), rate))
    edges = (growth**-margin, growth**margin)
    plot = experiments.power_law("width n", "M x reported variance", widths, variances)
    evidence = [
        exponent_check(_EXPONENT, -1, plot),
        decide.from_interval("error ratio at constant Mn", ratio, ends, edges, detail(-1)),
    ]
    return Findings(evidence, [exponent_check(f"twice the width taken for {growth} times", 1)])


def _call(
    examiner: Examiner, rung: Rung, limit: Array, draws: int, calls: int, share: float
) -> _Runs:
    """`share` is that of the progress bar."""
    explicit = examiner.ensemble(rung).network.explicit
    errors, variances = [], []
    for call in range(calls):
        found = monte_carlo(
            rung.network,
            examiner.x,
            width=rung.widths,
            draws=draws,
            seed=examiner.seed_for(("monte_carlo", rung.widths, draws, calls, call)),
            weight_free=not explicit,
            backend=examiner.backend,
            progress=False,
        )
        errors.append(experiments.relative(found.mean - limit, limit))
        variances.append(experiments.relative(found.stderr, limit) ** 2)
        examiner.bar.advance(share / calls)
    detail = (
        f"{calls:,} calls of monte_carlo, each with {draws:,} networks of width "
        f"{_width(examiner, rung)}, on {examiner.examined.describe(examiner.x)}"
    )
    return _Runs(rung, draws, np.array(errors), np.array(variances), detail)


def _width(examiner: Examiner, rung: Rung) -> str:
    return (
        str(rung.width) if examiner.ensemble(rung).network.explicit else f"{rung.width} (in span)"
    )


def _pilot(examiner: Examiner, rung: Rung, limit: Array, count: int) -> Array:
    examiner.afford_pilot({rung: count})
    entries = experiments.relative(examiner.draw({pilot_of(rung): count})[0].kernels, limit)
    if entries.std(axis=0).max() <= decide.ROUNDING:
        raise UndecidableError("every network has the same kernel, so there is no variance to fall")
    return entries


def _noise(entries: Array) -> float:
    """The relative variance of an estimate of the total variance, times the draws behind it."""
    return float(rates.total_variance(entries).log().variance[0]) * len(entries)


def _whitening(entries: Array) -> Array:
    """Columns that turn K_n's entries into uncorrelated numbers of variance 1."""
    variances, directions = np.linalg.eigh(np.cov(entries.T))
    kept = np.flatnonzero(variances > _FAINTEST * variances[-1])[-_DIRECTIONS:]
    return np.asarray(directions[:, kept] / np.sqrt(variances[kept]))


def _draws_needed(noise: float, room: float, rate: float) -> int:
    return math.ceil(_PILOT_ERROR * noise / decide.stderr_needed(room, rate) ** 2)


def _freedom_needed(margin: float, rate: float) -> int:
    """The degrees of freedom at which a true ratio is confirmed, and the control's refuted."""
    room = min(margin, _MANY / _FEW / margin)
    freedom = np.arange(1, 10_000)
    high, low = (special.chdtri(freedom, p) for p in (rate / 2, 1 - rate / 2))
    above, below = (special.chdtri(freedom, p) for p in (decide.MISS_RATE, 1 - decide.MISS_RATE))
    return int(freedom[np.argmax(np.maximum(high / below, above / low) <= room)])


def _afford(examiner: Examiner, counts: dict[Rung, int], share: float) -> None:
    shortfall = examiner.cost(counts) / (share * examiner.effort.budget)
    if shortfall > 1:
        raise UndecidableError(f"deciding takes {shortfall:.1f} times this effort's budget")


def _with_interval(fit: rates.Fit, rate: float) -> Array:
    """The value, and the ends of its interval."""
    return np.asarray(fit.value + decide.radius(fit, rate) * np.array([0, -1, 1]))


def _confirmed(findings: Findings) -> str:
    return (
        "The Monte Carlo kernel's variance falls as 1/(Mn): over seeds, that of "
        f"{_MANY:,} networks is {in_words.each(findings, _scatter_name(_MANY), '.2f')} times "
        f"what 1/M predicts, and its exponent in the width n is "
        f"{in_words.each(findings, _EXPONENT, '.2f')}. The standard error that it reports is "
        f"{in_words.each(findings, _stderr_name(_MANY), '.2f')} times the true one."
    )


CLAIM = Claim(
    id="mc-variance-rate",
    order=2,
    source="Novak et al. 2019, Section 4, Eq. 21 and 126",
    section=sections.MONTE_CARLO,
    statement="The Monte Carlo kernel of M networks of width n has variance proportional to "
    "1/(Mn), so its error is nearly constant at constant Mn.",
    formula=r"\mathrm{Var}\, K_{n,M} \propto 1/(Mn)",
    methods=("statistical",),
    calls=("monte_carlo", "nngp"),
    in_words=in_words.by_verdict(
        "the Monte Carlo kernel has the variance that it reports, falling as 1/(Mn)", _confirmed
    ),
    objection=experiments.needs_hidden_layer,
    examine=examine,
)
