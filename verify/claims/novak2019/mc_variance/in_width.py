"""The variance of `monte_carlo` falls as 1/n, so its error is steady at constant Mn."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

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
    width_in_words,
    with_interval,
)
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Findings, Plot
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import TRUNCATION, Examiner

EXPONENT = "reported variance: exponent in n"


def examine(examiner: Examiner, ladder: Sequence[Rung], limit: Array, drawn: Calls) -> Findings:
    """A call at each of three widths, unless `drawn` serves. The middle one is for the control."""
    rate = examiner.error_rate / CHECKS
    margin = examiner.effort.exponent
    rungs = [dataclasses.replace(ladder[at], in_span=at > 0) for at in (0, 1, -1)]
    widths = [rung.width for rung in rungs]
    growth = widths[-1] // widths[0]
    span = math.log(growth)

    noises = [
        noise_of_variance(
            pilot_entries(examiner, rung, limit, max(PILOT * widths[0] // rung.width, PILOT // 4))
        )
        for rung in (ladder[0], ladder[1], ladder[-1])
    ]
    # A third of the variance allowed goes to the cheap narrow networks.
    room = margin * (1 - TRUNCATION) * span
    counts = [
        max(draws_needed(noise / share, room, rate), decide.FEWEST_DRAWS)
        for noise, share in zip(noises, (1 / 3, 2, 2 / 3), strict=True)
    ]
    needed = dict(zip(rungs, counts, strict=True))
    runs = []
    if drawn.rung == rungs[0] and drawn.networks >= counts[0]:
        runs.append(drawn)
        del needed[drawn.rung]
    afford(examiner, needed, share=0.5)
    runs += [call(examiner, rung, limit, count, 1, share=0.1) for rung, count in needed.items()]
    variances = [each.variance_of_one(noise) for each, noise in zip(runs, noises, strict=True)]

    def detail(other: int) -> str:
        narrow, wide = (
            f"{runs[at].networks:,} networks of width {width_in_words(examiner, rungs[at])}"
            for at in (0, other)
        )
        return f"monte_carlo with {narrow} and {wide}, on {examiner.examined.describe(examiner.x)}"

    def exponent_check(name: str, other: int, plot: Plot | None = None) -> Check:
        fit = rates.exponent([1, growth], [variances[0], variances[other]])
        value, *ends = with_interval(fit, rate)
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
    ratio, *ends = np.exp(with_interval(rates.combine(np.array([1, -1]), errors), rate))
    edges = (growth**-margin, growth**margin)
    plot = experiments.power_law("width n", "M x reported variance", widths, variances)
    evidence = [
        exponent_check(EXPONENT, -1, plot),
        decide.from_interval("error ratio at constant Mn", ratio, ends, edges, detail(-1)),
    ]
    return Findings(evidence, [exponent_check(f"twice the width taken for {growth} times", 1)])
