"""The parts of the statistics that can be checked exactly."""

import math

import mpmath
import numpy as np

from widelimit.limits.statistics import gaussianity
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings, Verdict

_RATES = (0.2, 0.05, 1e-3, 1e-6, 1e-9, 1e-12)
_MARGIN = (0, 1e-6)
_YES, _NO, _UNSURE = Verdict.CONFIRMED, Verdict.REFUTED, Verdict.INCONCLUSIVE


def _both_tails(t: float) -> float:
    """P(|T| > t) for Student's T, by the incomplete beta function and without SciPy."""
    freedom = decide.FEWEST_DRAWS - 1
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True))


def critical_values() -> Findings:
    detail = f"error rates from {_RATES[0]:g} to {_RATES[-1]:g}"

    def tails(name: str, factor: float) -> Check:
        ratios = [_both_tails(factor * decide.critical_value(rate)) / rate for rate in _RATES]
        return decide.between(name, max(abs(ratio - 1) for ratio in ratios), _MARGIN, detail)

    def power(name: str, factor: float) -> Check:
        """A truth that lies `room` inside the margin is missed if its interval reaches the edge."""
        room = 0.3
        ratios = []
        for rate in _RATES:
            stderr = factor * decide.stderr_needed(room, rate)
            slack = room / stderr - decide.critical_value(rate)
            ratios.append(math.erfc(slack / math.sqrt(2)) / 2 / decide.MISS_RATE)
        return decide.between(name, max(abs(ratio - 1) for ratio in ratios), _MARGIN, detail)

    return Findings(
        [tails("Student's tails / the error rate - 1", 1), power("miss rate / planned - 1", 1)],
        [
            tails("critical values 0.001% too small", 1 - 1e-5),
            power("standard errors 0.001% too large", 1 + 1e-5),
        ],
    )


def directions() -> Findings:
    """Laws are compared along each output, and along the difference of two standardised ones."""
    found = gaussianity.directions(np.array([[4, 3.0], [3, 9]]))  # a correlation of 1/2

    def check(name: str, last: list[float]) -> Check:
        difference = np.abs(found - [[1 / 2, 0], [0, 1 / 3], last]).max()
        return decide.equal(name, difference, "two outputs")

    return Findings(
        [check("directions of comparison - those by hand", [1 / 2, -1 / 3])],
        [check("their sum for their difference", [1 / 2 / 3**0.5, 1 / 3 / 3**0.5])],
    )


# Intervals against the margin (-1, 2), and their verdict.
_INTERVALS: tuple[tuple[list[tuple[float, float]], Verdict], ...] = (
    ([(-0.9, 1.9), (0, 0)], _YES),
    ([(-1, 2)], _YES),
    ([(0, 1), (-1.1, 0)], _UNSURE),
    ([(0, 2.1), (0, 1)], _UNSURE),
    ([(2, 3)], _UNSURE),
    ([(-9, 9)], _UNSURE),
    ([(0, 1), (math.nan, math.nan)], _UNSURE),
    ([(-9, 9), (2.1, 3)], _NO),
    ([(-3, -1.1), (0, 1)], _NO),
)
# The verdicts of the evidence and of the controls, and that of their claim.
_CLAIMS: tuple[tuple[list[Verdict | None], list[Verdict | None], Verdict], ...] = (
    ([_YES, None], [_NO], _YES),
    ([_YES], [_NO, _UNSURE], _UNSURE),
    ([_YES], [_YES], _UNSURE),
    ([_YES], [], _UNSURE),
    ([None], [_NO], _UNSURE),
    ([_YES, _UNSURE], [_NO], _UNSURE),
    ([_YES, _NO], [_YES], _NO),
)


def verdicts() -> Findings:
    def judged(intervals: list[tuple[float, float]], margin: tuple[float, float]) -> Verdict:
        low, high = np.transpose(intervals)
        return decide.judge(low, high, margin)[0]

    def concluded(*groups: list[Verdict | None], needs_controls: bool) -> Verdict:
        evidence, controls = ([Check("", "exact", each) for each in group] for group in groups)
        return decide.conclude(Findings(evidence, controls), needs_controls=needs_controls)

    def counted(name: str, wrong: list[bool]) -> Check:
        """With no use of `judge`, which is on trial."""
        verdict = _NO if any(wrong) else _YES
        return Check(name, "exact", verdict, sum(wrong), detail=f"{len(wrong)} cases")

    def checks(name: str, margin: tuple[float, float]) -> Check:
        return counted(name, [judged(given, margin) is not right for given, right in _INTERVALS])

    def claims(name: str, needs_controls: bool) -> Check:
        found = (concluded(*case[:2], needs_controls=needs_controls) for case in _CLAIMS)
        return counted(name, [a is not case[2] for a, case in zip(found, _CLAIMS, strict=True)])

    return Findings(
        [checks("checks judged wrongly", (-1, 2)), claims("claims judged wrongly", True)],
        [checks("a wider margin", (-1.2, 2.2)), claims("a claim that needs no control", False)],
    )
