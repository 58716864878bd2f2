"""The statistics' own functions, and experiments that go through them."""

import itertools
from functools import partial

import numpy as np
import sympy as sp

import widelimit as wl
from benchmarks.mutants.changes import Call, kernel, numbers, words
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Ensemble
from widelimit.limits.statistics import gaussianity, mmd, rates
from widelimit.verify.engine import decide
from widelimit.verify.engine.choice_of_networks import chosen_networks
from widelimit.verify.engine.claim import Check, Findings, Verdict
from widelimit.verify.engine.effort import EFFORTS
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner, Test

from .models import VECTORS, hidden, inputs

_NET, _X = hidden("erf", depth=1), VECTORS[:2]


def _limit(x=_X):
    return wl.nngp(_NET, x, backend="numpy")


def _verdicts(*verdicts):
    """As numbers, so that their frequencies over seeds can be compared."""
    return numbers([[verdict == each for each in Verdict] for verdict in verdicts], sizes=1)


def critical_values():
    rates_ = (0.05, 1e-3, 1e-6)
    return [
        numbers([decide.critical_value(rate) for rate in rates_]),
        numbers([decide.stderr_needed(0.02, rate) for rate in rates_]),
    ]


def intervals():
    ends = itertools.combinations((-3.1, -1.4, -0.7, 0.2, 1.9, 2.3, 4.5), 2)
    found = [decide.judge(np.array([0.1, a]), np.array([0.3, b]), (-1, 2)) for a, b in ends]
    return [words(found)]


def exact_checks():
    t, limit = sp.Symbol("t", positive=True), _limit()
    checks = [
        *(decide.between("", value, (1, 2)) for value in (0.5, 1.5, 2.5)),
        *(decide.equal("", difference, "") for difference in (0, 1e-14, 1e-6)),
        *(decide.bounded("", [0.2, ratio]) for ratio in (0.9, 1, 1.1)),
        *(decide.holds("", truth) for truth in (True, False, t > 1)),
        *(decide.identity("", (t + 1) ** 2, t**2 + n * t + 1) for n in (2, 3)),
    ]
    difference = decide.relative_difference(limit, limit + np.array([[0, 0.1], [0.1, 0.01]]))
    return [words([check.verdict for check in checks]), numbers(difference)]


def conclusions():
    pairs = [*itertools.combinations_with_replacement(Verdict, 2), ()]
    lists = [[Check("", "exact", verdict) for verdict in pair] for pair in pairs]
    verdicts = [decide.conclude(Findings(*both)) for both in itertools.product(lists, repeat=2)]
    runs = itertools.combinations(itertools.product(Verdict, list(Verdict)[:2]), 2)
    return [words(verdicts, [decide.exit_status(run) for run in runs])]


def fits():
    widths = [4, 8, 16, 32]
    samples = [1 + abs(inputs(40, 2, n))[:, :, :2] / n for n in widths]
    means = [rates.mean(each) for each in samples]
    found = [*means[0], *rates.total_variance(samples[0])]
    for fit in (rates.extrapolate(widths, means), rates.exponent(widths, means)):
        found += [fit.value, fit.stderr]
    return [numbers(each) for each in found]


def _draws(seed, **options):
    return Ensemble(FiniteNetwork(_NET, (3,), 4, outputs=4), _X, seed, **options).first(512)


def distances(seed):
    draws, limit = _draws(seed), _limit()
    directions = gaussianity.directions(limit)
    found = [
        *gaussianity.characteristic_gap(draws.kernels, directions),
        *gaussianity.distribution_gap(draws.outputs, directions),
        mmd.squared(draws.kernels, limit, length=0.7, noise_var=0.1).mean(),
    ]
    return [numbers(each) for each in found]


def ensembles(seed):
    draws = _draws(seed)
    return [
        kernel(control_variates.denoised(draws.kernels, draws.surprises).mean(axis=0)),
        kernel(_draws(seed, tangent=True).tangents.mean(axis=0), 1e-6),
        numbers(np.mean(_draws(seed, law="uniform").outputs ** 2)),
        numbers(np.median(abs(_draws(seed, tail_index=1.5).outputs))),
    ]


def examiner(seed):
    """The error in half-lengths of its interval, whose law does not depend on the sample's size."""
    examined = chosen_networks(_NET, _X, 0)[0]
    examiner = Examiner(
        examined, EFFORTS["quick"], seed, "numpy", 1e-3, Progress("", 1, show=False)
    )
    truth, ladder = examiner.limit(_NET)[0, 0], examiner.ladder(_NET)

    def measure(draws):
        means = [rates.mean(each.kernels[:, 0, 0] / truth) for each in draws]
        return rates.extrapolate([rung.width for rung in ladder], means)

    def at_one_width(draws):
        return rates.combine(np.ones(1), [rates.mean(draws[0].kernels[:, 0, 0] / truth)])

    tests = [
        Test("true", ladder, measure, 0.1, 1),
        Test("false", [Rung.of(_NET, 8)], at_one_width, 0.1, 1.3, asymptotic=False),
        Test("control", ladder, measure, 0.1, 0.8, room=0.06),
    ]
    findings = examiner.settle(lambda examiner: examiner.run(tests))
    checks = findings.evidence + findings.controls
    errors = [2 * (check.estimate - 1) / np.ptp(check.interval) for check in checks]
    margins = [check.margin for check in checks]
    return [_verdicts(*(check.verdict for check in checks)), numbers(errors), numbers(margins)]


def check_kernel(factor, seed):
    limit = _limit()
    found = wl.check_kernel(_NET, _X, factor * limit, seed=seed, tolerance=0.05, backend="numpy")
    results = [
        _verdicts(found.verdict, "confirmed" if found else "refuted"),
        numbers(len(found.off)),
    ]
    if factor == 1:
        results.append(numbers(found.difference / found.radius))
    return results


CALLS = {
    "decide: critical values": Call(critical_values),
    "decide: intervals": Call(intervals),
    "decide: exact checks": Call(exact_checks),
    "decide: conclusions": Call(conclusions),
    "rates": Call(fits),
    "distances from the GP": Call(distances, seeds=64),
    "Ensemble": Call(ensembles, seeds=64),
    "Examiner": Call(examiner, seeds=32),
    "check_kernel: a true kernel": Call(partial(check_kernel, 1), seeds=32),
    "check_kernel: a false kernel": Call(partial(check_kernel, 1.2), seeds=32),
}
