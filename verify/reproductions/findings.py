"""From scores on test images, over seeds, to verdicts. See docs/reproductions.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Verdict

ERROR_RATE = 0.01  # that any verdict of one experiment is wrong
POWER = 0.8  # of the size that would decide an inconclusive claim
UNTESTED = "not tested at this size"
POSITIVE = (0.0, math.inf)
SAME_ACCURACY = (-2.0, 2.0)  # percentage points


@dataclass(frozen=True)
class Measured:
    """A value, and for each independent source of error its variance and degrees of freedom."""

    value: float
    errors: tuple[tuple[float, int], ...] = ()

    @classmethod
    def mean(cls, samples: Array) -> "Measured":
        count = len(samples)
        return cls(float(samples.mean()), ((float(samples.var(ddof=1)) / count, count - 1),))

    def __sub__(self, other: "Measured") -> "Measured":
        return Measured(self.value - other.value, self.errors + other.errors)

    def times(self, factor: float) -> "Measured":
        errors = tuple((factor**2 * variance, count) for variance, count in self.errors)
        return Measured(factor * self.value, errors)

    def log(self) -> "Measured":
        """By the delta method. It is undefined, and so inconclusive, for a value below 0."""
        if not self.value > 0:
            return Measured(math.nan)
        errors = tuple((variance / self.value**2, count) for variance, count in self.errors)
        return Measured(math.log(self.value), errors)

    @property
    def stderr(self) -> float:
        return math.sqrt(sum(variance for variance, _ in self.errors))

    def radius(self, error_rate: float) -> float:
        """Student's t, with Welch and Satterthwaite's degrees of freedom."""
        if not self.stderr > 0:
            return self.stderr
        freedom = 1 / sum((v / self.stderr**2) ** 2 / count for v, count in self.errors)
        return -float(special.stdtrit(freedom, error_rate / 2)) * self.stderr

    def numbers(self) -> dict[str, float]:
        return {"value": self.value, "stderr": self.stderr}


def contrast(first: Array, second: Array | None = None) -> Measured:
    """The mean of `first`, less that of `second`. Each is (images,) or (seeds, images).

    The images and the seeds are the same on both sides, so both are paired.
    """
    differences = np.atleast_2d(first if second is None else first - second)
    by_image = Measured.mean(differences.mean(axis=0))
    if len(differences) == 1:
        return by_image
    by_seed = Measured.mean(differences.mean(axis=1))
    return Measured(by_image.value, by_image.errors + by_seed.errors)


class PaperFinding(NamedTuple):
    """`statement` holds if `quantity`, which is `measured`, lies within `margin`."""

    statement: str
    quantity: str
    measured: Measured
    margin: tuple[float, float] = POSITIVE
    doubt: str = ""  # why the measurement cannot be relied on
    control: Measured | None = None  # the same quantity where the statement is false
    untested: str = ""  # a precondition of the statement that fails at this size


def beats(statement: str, first: Array, second: Array, untested: str = "") -> PaperFinding:
    gain = contrast(first, second)
    return PaperFinding(statement, "gain in accuracy, points", gain, untested=untested)


def matches(statement: str, first: Array, second: Array, untested: str = "") -> PaperFinding:
    return beats(statement, first, second, untested)._replace(margin=SAME_ACCURACY)


def judged(findings: Sequence[PaperFinding]) -> list[Check]:
    """The error rate is split evenly among them (Bonferroni).

    A control that is not refuted shows a lack of power, which voids a confirmation. A finding
    that is untested gets no verdict.
    """
    error_rate = ERROR_RATE / len(findings)
    checks = []
    for statement, quantity, measured, margin, doubt, control, untested in findings:
        verdict: Verdict | None
        verdict, low, high = _judged(measured, margin, error_rate)
        if control:
            quantity += f" (control: {control.value:.2f})"
            is_caught = _judged(control, margin, error_rate)[0] is Verdict.REFUTED
            if verdict is Verdict.CONFIRMED and not is_caught:
                doubt = doubt or "its control was not caught"
        tie = margin == POSITIVE and low == high == 0  # as when two models agree on every image
        if doubt or tie:
            verdict = Verdict.INCONCLUSIVE
        if untested:
            verdict, doubt = None, untested
        detail = f"{quantity}; {doubt}" if doubt else quantity
        checks.append(
            Check(statement, "statistical", verdict, measured.value, (low, high), margin, detail)
        )
    return checks


def growth_to_decide(findings: Sequence[PaperFinding]) -> list[float]:
    """For each, how many times the images and seeds would decide it, if its estimate were true.

    That is ((z + z') stderr / distance)^2, for the distance to the margin's nearer end and the
    normal quantiles of the error rate and the power. It is infinite at that end, and for a
    measurement that is in doubt.
    """
    needed = special.ndtri(POWER) - special.ndtri(ERROR_RATE / len(findings) / 2)
    found = []
    for finding in findings:
        distance = min(abs(finding.measured.value - end) for end in finding.margin)
        if finding.doubt or not distance:
            found.append(math.inf)
        else:
            found.append((needed * finding.measured.stderr / distance) ** 2)
    return found


def _judged(
    measured: Measured, margin: tuple[float, float], error_rate: float
) -> tuple[Verdict, float, float]:
    """The verdict, and the ends of the interval."""
    radius = measured.radius(error_rate)
    low, high = measured.value - radius, measured.value + radius
    with np.errstate(invalid="ignore"):
        verdict, _ = decide.judge(np.array([low]), np.array([high]), margin)
    return verdict, low, high
