"""Our accuracy against a published one, with a margin that follows from the sampling errors.

The margin depends on the published figure and on the sizes, and never on our result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions.experiment import figure
from widelimit.verify.reproductions.findings import ERROR_RATE, Measured, PaperFinding

POWER = 0.9  # that an exact reproduction is confirmed on a part of the test set
LEAST_SHARE = 0.1  # of the test set. On less, the margin is so wide that agreement says nothing


class Published(NamedTuple):
    accuracy: float  # percent
    tested: int  # inputs
    classes: int


class Comparison(NamedTuple):
    """`right` says for each of our test inputs whether it is classified correctly."""

    name: str
    right: Array
    published: Published
    untested: str = ""  # how our protocol falls short of theirs

    @property
    def accuracy(self) -> Measured:
        return Measured.mean(100.0 * self.right)

    def numbers(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy.numbers(),
            "test_inputs": len(self.right),
            "published_percent": self.published.accuracy,
        }

    def finding(self, claims: int) -> PaperFinding:
        """That on the whole test set we get their figure, as one of so many `claims`.

        The margin is the gap that chance allows between two figures, each from a test set of the
        published size. The interval is the error of scoring only a part of that set. Where that
        would leave no power to confirm, the margin is as wide as POWER needs, and the statement
        says how wide. The control is guessing: a test too small to refute it confirms nothing.
        """
        theirs, tested, classes = self.published
        ours = self.accuracy.value
        count = len(self.right)
        error_rate = ERROR_RATE / claims
        unscored = max(1 / count - 1 / tested, 0)  # the finite-population correction

        def gap(accuracy: float) -> Measured:
            # Our own variance alone would vanish where we get all right, or none.
            variance = max(_variance(accuracy), _variance(theirs)) * unscored
            return Measured(accuracy - theirs, ((variance, max(count - 1, 1)),))

        exact = gap(theirs)
        by_chance = _quantile(error_rate) * math.sqrt(2 * _variance(theirs) / tested)
        for_power = exact.radius(error_rate) + _quantile(1 - POWER) * exact.stderr
        margin = round(max(by_chance, for_power), 2)
        doubt = ""
        if round(abs(ours - theirs), 2) == margin:  # rounding alone would decide
            doubt = "the gap equals the margin"
        untested = self.untested
        if not untested and count < LEAST_SHARE * tested:
            untested = f"scored on {count:,} inputs, and theirs on {tested:,}"
        return PaperFinding(
            f"{self.name}: within {margin:g} points of the published {theirs:g}%",
            "our accuracy less theirs, points",
            gap(ours),
            (-margin, margin),
            doubt=doubt,
            untested=untested,
            control=gap(100 / classes),
        )


def drawn(comparisons: Sequence[Comparison], nested: Sequence[float] = ()) -> Any:
    """Our accuracies with their standard errors, beside the published ones."""
    picture = figure(7, 1.2 + 0.35 * len(comparisons))
    axes = picture.subplots()
    rows = range(len(comparisons))
    ours = [each.accuracy for each in comparisons]
    errors = [each.stderr for each in ours]
    axes.errorbar([each.value for each in ours], rows, xerr=errors, fmt="o", label="ours")
    theirs = [each.published.accuracy for each in comparisons]
    axes.plot(theirs, rows, "x", markersize=9, zorder=3, label="published")
    if nested:
        axes.plot(nested, rows, "s", label="ours, nested")
    axes.set_yticks(rows, [each.name for each in comparisons])
    axes.invert_yaxis()
    axes.set_xlabel("accuracy, %")
    picture.legend(loc="outside upper center", ncols=3)
    return picture


def _variance(percent: float) -> float:
    """Of one input's score, which is 0 or 100."""
    return percent * (100 - percent)


def _quantile(two_tails: float) -> float:
    return -float(special.ndtri(two_tails / 2))
