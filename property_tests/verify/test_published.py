"""The verdict on an accuracy against a published one."""

import numpy as np
import pytest
from scipy import stats

from widelimit.verify.engine.claim import Verdict
from widelimit.verify.reproductions import findings, svm_folds, table_1_search
from widelimit.verify.reproductions.published import POWER, Comparison, Published

THEIRS = Published(90, 10_000, 10)


def check(right, count, theirs=THEIRS, untested=""):
    finding = Comparison("GP", np.arange(count) < right, theirs, untested).finding(1)
    return findings.judged([finding])[0]


def test_on_the_whole_test_set_the_margin_is_what_chance_allows_two_figures():
    margin = stats.norm.isf(0.005) * np.sqrt(2) * 0.3
    assert check(9000, 10_000).margin == pytest.approx((-margin, margin), abs=0.005)
    assert check(9000, 10_000).name == "GP: within 1.09 points of the published 90%"
    verdicts = [check(right, 10_000).verdict for right in (8880, 8900, 9100, 9120)]
    assert verdicts == ["refuted", "confirmed", "confirmed", "refuted"]


@pytest.mark.parametrize("published", [9000, 9178])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_gap_that_equals_the_margin_is_not_decided_by_rounding(published, side):
    theirs = Published(published / 100, 10_000, 10)
    edge = round(100 * check(published, 10_000, theirs).margin[1])
    checks = [check(published + side * (edge + more), 10_000, theirs) for more in (-1, 0, 1)]
    assert [each.verdict for each in checks] == ["confirmed", "inconclusive", "refuted"]
    tie = Comparison("GP", np.arange(10_000) < published + side * edge, theirs).finding(1)
    assert findings.growth_to_decide([tie]) == [np.inf]


def test_on_a_part_it_has_all_three_verdicts_and_one_margin():
    checks = [check(right, 1000) for right in (900, 860, 800)]
    assert [each.verdict for each in checks] == ["confirmed", "inconclusive", "refuted"]
    assert len({each.margin for each in checks}) == 1


@pytest.mark.parametrize("accuracy", [41, 90])
def test_on_a_part_it_has_its_power_and_its_error_rate(accuracy):
    theirs = Published(accuracy, 10_000, 10)
    rights = np.arange(10 * accuracy - 150, min(10 * accuracy + 150, 1001))
    checks = [check(right, 1000, theirs) for right in rights]

    def chance(verdict, whole):
        weights = stats.hypergeom.pmf(rights, 10_000, round(100 * whole), 1000)
        return weights @ [each.verdict is verdict for each in checks]

    assert chance(Verdict.CONFIRMED, accuracy) == pytest.approx(POWER, abs=0.04)
    for end in checks[0].margin:
        assert chance(Verdict.CONFIRMED, accuracy + end) < findings.ERROR_RATE
        assert chance(Verdict.REFUTED, accuracy + end) < findings.ERROR_RATE


def test_agreement_that_could_not_have_failed_confirms_nothing():
    assert check(90, 100).verdict is None
    assert check(9000, 10_000, untested="too few").verdict is None
    assert check(12, 20, Published(60, 20, 2)).verdict == "inconclusive"  # guessing would pass


def test_a_choice_is_beyond_its_noise_if_every_other_network_is_clearly_behind():
    def trial(depth, behind):
        setting = {"activation": "relu", "depth": depth, "variance": 1}
        return setting | {"behind": {"value": behind, "stderr": 0.001 * bool(behind)}}

    clear = [trial(1, 0), trial(1, 0), trial(2, 0.01)]  # another noise is no rival
    assert table_1_search.clarity(clear, 1000)["beyond_noise"]
    close = table_1_search.clarity([trial(1, 0), trial(3, 0.002), trial(2, 0.01)], 1000)
    assert (close["beyond_noise"], close["rivals"], close["rivals_within_noise"]) == (False, 2, 1)
    assert table_1_search.clarity(clear[:2], 1000) is None


def test_a_nested_choice_never_sees_its_test_fold():
    pytest.importorskip("sklearn")
    generator = np.random.default_rng(0)
    y = np.arange(40) % 2
    folds = svm_folds.stratified(y, 0)
    assert np.bincount(2 * folds + y)[2:].tolist() == [2] * 20
    x = generator.normal(size=(40, 5))
    first, second = (
        svm_folds.scores(x @ x.T, labels, folds, 1, inner=True)["inner"]
        for labels in (y, np.where(folds == 3, 1 - y, y))
    )
    assert (first[2] == second[2]).all()
    assert (first != second).any()

    # Each trial is right on one fold alone, where the other folds cannot recommend it.
    outside = folds != np.arange(1, 11)[:, None]
    lucky = [{"right": folds == n, "inner": outside & (folds == n)} for n in range(1, 11)]
    assert not svm_folds.nested(lucky, folds).any()
