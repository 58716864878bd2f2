import numpy as np
import pytest

from widelimit.limits.statistics.rates import Fit
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings, Verdict

YES, NO, UNSURE = Verdict.CONFIRMED, Verdict.REFUTED, Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("intervals", "verdict"),
    [
        ([(-0.5, 0.5), (0.2, 0.9)], YES),
        ([(-0.5, 0.5), (-9, 9)], UNSURE),  # not rejected is not confirmed
        ([(-9, 9), (1.1, 2)], NO),
        ([(np.nan, np.nan)], UNSURE),
    ],
)
def test_intervals_against_a_margin(intervals, verdict):
    assert decide.judge(*np.transpose(intervals), (-1, 1))[0] is verdict


@pytest.mark.parametrize(
    ("evidence", "controls", "verdict"),
    [
        ([YES, None], [NO], YES),
        ([YES], [NO, UNSURE], UNSURE),
        ([YES], [YES], UNSURE),
        ([YES], [], UNSURE),
        ([None], [NO], UNSURE),
        ([YES, UNSURE], [NO], UNSURE),
        ([YES, NO], [YES], NO),
    ],
)
def test_a_claim_needs_its_evidence_and_its_controls(evidence, controls, verdict):
    checks = ([Check("", "exact", each) for each in group] for group in (evidence, controls))
    assert decide.conclude(Findings(*checks)) is verdict


@pytest.mark.parametrize(
    ("verdicts", "status"), [([YES], 0), ([UNSURE, NO], 1), ([YES, UNSURE], 3)]
)
def test_exit_status(verdicts, status):
    assert decide.exit_status((verdict, YES) for verdict in verdicts) == status


@pytest.mark.parametrize(
    ("error_rate", "at_120", "normal"),
    [(0.2, 1.289, 1.282), (0.05, 1.980, 1.960), (0.01, 2.617, 2.576), (0.001, 3.373, 3.291)],
)
def test_critical_values_are_those_of_the_printed_tables(error_rate, at_120, normal):
    """Tables of Student's t are interpolated in 1 / degrees of freedom."""
    interpolated = normal + (at_120 - normal) * 120 / (decide.FEWEST_DRAWS - 1)
    assert decide.critical_value(error_rate) == pytest.approx(interpolated, abs=1e-3)


def test_a_sample_is_planned_for_its_power():
    z_of_the_miss_rate = 3.719  # 1e-4 in one tail
    assert decide.stderr_needed(2, 0.05) == pytest.approx(2 / (1.979 + z_of_the_miss_rate), 1e-3)


def test_the_error_rate_is_split_over_the_components():
    fit = Fit(np.zeros(5), np.full((2, 5), 4.5))
    assert decide.radius(fit, 0.05) == pytest.approx(3 * 2.615, abs=3e-3)
