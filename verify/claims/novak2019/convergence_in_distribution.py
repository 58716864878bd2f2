"""Outputs tend in distribution to the GP, at the rate 1/n."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import gaussianity, rates
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import changes, decide, experiments, in_words
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.experiments import in_the_limit
from widelimit.verify.engine.rungs import Rung, pilot_of
from widelimit.verify.engine.statistical_tests import Examiner, Test

_FEWEST_OUTPUTS, _MOST_OUTPUTS = 32, 1024  # of each sampled network
_PAIRED_OUTPUTS = 128  # where only narrow networks are drawn, which makes outputs cheap
_HEAVY_OUTPUTS = 16  # where their weights have heavy tails
_COVARIANCE = "covariance K_n - GP's"
_EXPONENT = "distance from Gaussian: exponent"
_SAMPLED_RATIO = "sampled outputs' distance from Gaussian: wide / narrow"


def examine(examiner: Examiner) -> Findings:
    changed = changes.to_run_on(examiner.examined, examiner.backend, examiner.x.shape[1:-1])
    return changed + examiner.attempt(_finite)


def _finite(examiner: Examiner) -> Findings:
    network = examiner.examined.fitted(examiner.x.shape[1:-1]).network
    limit = examiner.limit(network)
    ladder = examiner.ladder(network, limit)
    return examiner.run(
        [*_on_kernels(examiner, ladder, limit), *_on_outputs(examiner, ladder, limit)]
    )


def _on_kernels(examiner: Examiner, ladder: Sequence[Rung], limit: Array) -> list[Test]:
    """Given K_n the outputs are Gaussian, so K_n gives their law with the least noise."""
    directions = gaussianity.directions(limit)
    rate = experiments.rate_test(
        examiner,
        _EXPONENT,
        ladder,
        lambda draws: gaussianity.characteristic_gap(draws.kernels, directions),
    )
    covariance = experiments.kernel_test(examiner, _COVARIANCE, ladder, limit)
    controls = [experiments.just_past(covariance), experiments.narrow_layer_control(rate)]
    return [covariance, rate, *controls]


def _on_outputs(examiner: Examiner, ladder: Sequence[Rung], limit: Array) -> list[Test]:
    """Tests of what `sample` returns at two widths. Outputs are dear, so neither is the widest."""
    directions = gaussianity.directions(limit)
    pair = [ladder[0], ladder[2]]
    outputs = _outputs_needed(examiner, pair[1], directions)
    sampled = [
        dataclasses.replace(rung, stream="sample", sampled=True, channels=outputs) for rung in pair
    ]
    sampled[1] = dataclasses.replace(sampled[1], in_span=True)
    few_outputs = [dataclasses.replace(rung, channels=_HEAVY_OUTPUTS) for rung in pair]
    # The shift of the mean, and the change of variance, that the margin on the law would allow.
    mean_margin = 2.5 * examiner.effort.probability
    variance_margin = 2 * examiner.effort.probability

    def mean_test(name: str, shift: float, room: float | None = None) -> Test:
        def mean(draws: Draws) -> rates.Estimate:
            return rates.mean(draws.outputs.mean(axis=2) / np.sqrt(np.diag(limit)) + shift)

        measure = in_the_limit(sampled, mean)
        return Test(name, sampled, measure, mean_margin, room=room, asymptotic=False)

    shift = 2 * mean_margin
    return [
        mean_test("mean / GP's sd", 0),
        _covariance_test(sampled[0], limit, variance_margin),
        experiments.law_test(examiner, sampled, limit),
        *_distance_tests(examiner, sampled, directions),
        mean_test(f"mean {shift:.2g} sd off", shift, room=mean_margin),
        experiments.heavy_tail_control(experiments.law_test(examiner, few_outputs, limit)),
    ]


def _outputs_needed(examiner: Examiner, rung: Rung, directions: Array) -> int:
    """So many that a sample variance's own noise, 2 / outputs, is no more than that of K_n."""
    (pilot,) = examiner.draw({pilot_of(rung): decide.FEWEST_DRAWS})
    variances = gaussianity.projected(pilot.kernels, directions)
    noise = float(variances.var(axis=0).sum() / np.square(variances.mean(axis=0)).sum())
    return max(math.ceil(2 / max(noise, 2 / _MOST_OUTPUTS)), _FEWEST_OUTPUTS)


def _covariance_test(sampled: Rung, limit: Array, margin: float) -> Test:
    """That K_n is the covariance of what `sample` returns, for the same networks on both sides."""
    public = dataclasses.replace(sampled, stream="paired", channels=_PAIRED_OUTPUTS)
    own = dataclasses.replace(public, sampled=False)

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        excess = rates.mean(experiments.relative(draws[0].kernels - draws[1].kernels, limit))
        # Each rung is given half of the variance, so that both are drawn equally far.
        return rates.Fit(excess.value, np.array([excess.variance / 2] * 2))

    return Test("sampled covariance - K_n", [public, own], measure, margin, asymptotic=False)


def sampled_distance(draws: Draws, directions: Array) -> rates.Estimate:
    """E cos(t . f / sd f) less its value for a Gaussian f, from sampled outputs alone.

    Here f holds a network's C outputs along one direction, and t is N(0, I / C). The mean over t is
    exp(-|f|^2 / (2 C Var f)), and for a Gaussian f the mean of that is (1 + 1/C)^(-C/2).
    """
    outputs = draws.outputs.shape[2]
    gap = gaussianity.characteristic_gap(draws.kernels, directions)
    of_a_gaussian = (1 + 1 / outputs) ** (-outputs / 2) - math.exp(-0.5)
    return rates.Estimate(gap.value - of_a_gaussian, gap.variance)


def _distance_tests(examiner: Examiner, sampled: Sequence[Rung], directions: Array) -> list[Test]:
    """That the distance falls, and a control. Noise can make it negative, so no log is taken."""
    widths = [rung.width for rung in sampled]

    def distances(draws: Sequence[Draws]) -> list[rates.Estimate]:
        return [sampled_distance(each, directions) for each in draws]

    def ratio(draws: Sequence[Draws]) -> rates.Fit:
        narrow, wide = distances(draws)
        value = wide.value / narrow.value
        variances = np.array([narrow.variance * value**2, wide.variance]) / narrow.value**2
        return rates.Fit(value, variances)

    # Outputs are noisier than K_n, so the exponent is allowed twice its usual margin.
    target = widths[0] / widths[1]
    most = target ** (1 - 2 * examiner.effort.exponent)
    test = Test(
        _SAMPLED_RATIO,
        sampled,
        ratio,
        most - target,
        target,
        picture=lambda draws, _: experiments.power_law(
            "width n", "sampled distance from Gaussian", widths, distances(draws)
        ),
    )
    control = dataclasses.replace(
        test,
        name="sampled networks that do not widen",
        rungs=[sampled[0], dataclasses.replace(sampled[0], stream="sample again")],
        room=1 - most,
        picture=None,
    )
    return [test, control]


def _confirmed(findings: Findings) -> str:
    covariance = changes.percent(in_words.largest(findings, _COVARIANCE))
    return (
        "Wide networks' outputs tend to the Gaussian process: in the limit their covariance is "
        f"within {covariance} of its kernel, and their distance from Gaussian falls as the width "
        f"to the power {in_words.each(findings, _EXPONENT, '.2f')}. On sampled outputs, 4 times "
        f"the width leaves {in_words.each(findings, _SAMPLED_RATIO, '.0%')} of that distance."
    )


CLAIM = Claim(
    id="convergence-in-distribution",
    order=1,
    source="Novak et al. 2019, Eq. 12 and 16",
    section=sections.LIMIT,
    statement="As width n grows, the outputs' mean, covariance and law approach the GP's, and "
    "their distance from Gaussian falls as 1/n.",
    formula=r"z^L \to \mathcal{N}(0, \mathcal{A}(K_\infty^L)), \quad K_\infty^L "
    r"= (\mathcal{C} \circ \mathcal{A})^L K^0",
    methods=("statistical",),
    calls=("nngp", "sample"),
    in_words=in_words.by_verdict("wide networks' outputs tend to the Gaussian process", _confirmed),
    objection=experiments.needs_hidden_layer,
    examine=examine,
)
