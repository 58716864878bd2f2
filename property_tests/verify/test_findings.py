"""The statistics behind the experiments' verdicts."""

import math

import numpy as np
import pytest
from scipy import stats

from widelimit.verify.reproductions import findings
from widelimit.verify.reproductions.findings import Measured, PaperFinding, contrast, judged

from helpers import FALSE_ALARM, normal


def test_paired_images_give_students_interval():
    first, second = normal(2, 30)
    low, high = stats.ttest_rel(first, second).confidence_interval(0.99)
    found = contrast(first, second)
    assert (found.value, found.radius(0.01)) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_independent_means_give_welchs_interval():
    first, second = normal(5), 3 * normal(12)
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval(0.99)
    found = Measured.mean(first) - Measured.mean(second)
    assert found.radius(0.01) == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("by_seed", [0, 1])
def test_equal_models_rarely_get_a_verdict_whether_images_or_seeds_vary_most(by_seed):
    generator, runs = np.random.default_rng(0), 2000

    def scores():
        seeds, images = by_seed * generator.normal(size=(4, 1)), generator.normal(size=50)
        return seeds + images + generator.normal(size=(4, 50))

    verdicts = [judged([findings.beats("", scores(), scores())])[0].verdict for _ in range(runs)]
    wrong = runs - verdicts.count("inconclusive")
    assert wrong <= stats.binom.isf(FALSE_ALARM, runs, findings.ERROR_RATE)


@pytest.mark.parametrize(
    ("value", "stderr", "keys", "verdict"),
    [
        (1, 0.1, {}, "confirmed"),
        (-1, 0.1, {}, "refuted"),
        (1, 1, {}, "inconclusive"),
        (0, 0, {}, "inconclusive"),
        (math.nan, 0.1, {}, "inconclusive"),
        (1, 0.1, {"doubt": "the chains disagree"}, "inconclusive"),
        (1, 0.1, {"margin": (-2, 2)}, "confirmed"),
        (0, 1, {"margin": (-2, 2)}, "inconclusive"),
        (3, 0.1, {"margin": (-2, 2)}, "refuted"),
    ],
)
def test_verdicts(value, stderr, keys, verdict):
    finding = PaperFinding("", "", Measured(value, ((stderr**2, 100),)), **keys)
    assert judged([finding])[0].verdict == verdict


def test_more_findings_share_the_error_rate():
    finding = PaperFinding("", "", Measured(3, ((1, 1000),)))
    assert [judged([finding] * n)[0].verdict for n in (1, 20)] == ["confirmed", "inconclusive"]


@pytest.mark.parametrize(
    ("value", "control", "verdict"),
    [
        (0, 2, "confirmed"),
        (0, 1.1, "inconclusive"),
        (0, math.nan, "inconclusive"),
        (2, 0, "refuted"),
    ],
)
def test_a_control_that_slips_voids_only_a_confirmation(value, control, verdict):
    measured, control = (Measured(each, ((0.01, 100),)) for each in (value, control))
    assert judged([PaperFinding("", "", measured, (-1, 1), control=control)])[0].verdict == verdict


def test_what_seeds_share_between_two_models_is_no_error():
    shared = 10 * normal(4, 1) + normal(4, 50)
    assert contrast(shared + 1, shared).stderr < 1e-12


@pytest.mark.parametrize("value", [-5, 5])
def test_a_failed_precondition_leaves_no_verdict(value):
    finding = PaperFinding("", "gain", Measured(value, ((0.01, 100),)), untested="it underfits")
    (check,) = judged([finding])
    assert (check.verdict, check.detail) == (None, "gain; it underfits")


@pytest.mark.parametrize(("value", "margin"), [(0.5, findings.POSITIVE), (-2.5, (-2, 2))])
def test_the_size_that_would_decide_has_its_power(value, margin):
    generator, runs = np.random.default_rng(0), 2000
    unsure = PaperFinding("", "", Measured(value, ((1.0, 10**6),)), margin)
    variance = 1 / findings.growth_to_decide([unsure])[0]
    decided = 0
    for estimate in generator.normal(value, math.sqrt(variance), runs):
        larger = unsure._replace(measured=Measured(estimate, ((variance, 10**6),)))
        decided += judged([larger])[0].verdict != "inconclusive"
    assert stats.binomtest(decided, runs, findings.POWER).pvalue > FALSE_ALARM
