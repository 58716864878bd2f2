import numpy as np
import pytest

from widelimit.verify import decide
from widelimit.verify.claim import Check, Findings, Verdict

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
