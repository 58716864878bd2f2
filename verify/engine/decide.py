"""From intervals to verdicts, and from error rates to sample sizes. See docs/statistics.md."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike
from scipy import special

from widelimit.kernels.support.arrays import Array
from widelimit.limits.statistics.rates import Fit
from widelimit.verify.engine.claim import Check, Findings, Verdict

FALSE_REFUTATION_RATE = 1e-3  # of a whole run
MISS_RATE = 1e-4  # of one check: a true statement left unconfirmed, or a control not caught
FEWEST_DRAWS = 128
ROUNDING = 1e-11  # the margin of exact checks, relative to the diagonal


def critical_value(error_rate: float) -> float:
    """Half the length of a two-sided interval, in standard errors. Valid from FEWEST_DRAWS up."""
    return -float(special.stdtrit(FEWEST_DRAWS - 1, error_rate / 2))


def radius(fit: Fit, error_rate: float) -> Array:
    """Half the lengths of intervals that hold for all components together (Bonferroni)."""
    return critical_value(error_rate / len(fit.value)) * fit.stderr


def stderr_needed(room: float, error_rate: float) -> float:
    """The standard error at which an interval clears an edge `room` away from the truth."""
    return room / (critical_value(error_rate) - float(special.ndtri(MISS_RATE)))


def judge(low: Array, high: Array, margin: tuple[float, float]) -> tuple[Verdict, int]:
    """The verdict on simultaneous intervals, and which of them decides it.

    All must lie inside the margin to confirm; one wholly outside refutes. NaN does neither.
    """
    outside = np.nan_to_num(np.maximum(low - margin[1], margin[0] - high), nan=-math.inf)
    if outside.max() > 0:
        return Verdict.REFUTED, int(outside.argmax())
    overhang = np.nan_to_num(np.maximum(high - margin[1], margin[0] - low), nan=math.inf)
    verdict = Verdict.CONFIRMED if overhang.max() <= 0 else Verdict.INCONCLUSIVE
    return verdict, int(overhang.argmax())


def statistical(name: str, fit: Fit, error_rate: float, margin: tuple[float, float]) -> Check:
    """The check that every component lies within the margin. It shows the one that decides."""
    half = radius(fit, error_rate)
    low, high = fit.value - half, fit.value + half
    verdict, at = judge(low, high, margin)
    interval = float(low[at]), float(high[at])
    return Check(name, "statistical", verdict, float(fit.value[at]), interval, margin)


def from_interval(
    name: str, value: float, ends: Array | Sequence[float], margin: tuple[float, float], detail: str
) -> Check:
    """A statistical check of one number, whose interval was found by other means."""
    low, high = map(float, ends)
    verdict, _ = judge(np.array([low]), np.array([high]), margin)
    return Check(name, "statistical", verdict, float(value), (low, high), margin, detail)


def between(name: str, value: float, margin: tuple[float, float], detail: str = "") -> Check:
    """An exact check that a computed number lies in a range."""
    verdict, _ = judge(np.array([value]), np.array([value]), margin)
    return Check(name, "exact", verdict, float(value), margin=margin, detail=detail)


def equal(name: str, difference: float, detail: str) -> Check:
    """An exact check that a relative difference is rounding error."""
    return between(name, difference, (0.0, ROUNDING), detail)


def bounded(name: str, ratios: ArrayLike, detail: str = "") -> Check:
    """An exact check that quantities are within their bounds, given their ratios to them."""
    return between(name, np.max(np.asarray(ratios)), (0.0, 1 + ROUNDING), detail)


def holds(name: str, truth: object, detail: str = "") -> Check:
    """A symbolic check, which is inconclusive if SymPy left `truth` undecided."""
    verdict = Verdict.INCONCLUSIVE
    if truth in (sp.true, sp.false):
        verdict = Verdict.CONFIRMED if truth else Verdict.REFUTED
    return Check(name, "symbolic", verdict, detail=detail)


def identity(name: str, left: sp.Expr, right: sp.Expr, detail: str = "") -> Check:
    """A symbolic check of two formulas. To refute it takes a point at which they differ."""
    difference = sp.expand(left - right)
    symbols = sorted(difference.free_symbols, key=str)
    point = {s: n + 2 if s.is_integer else sp.Rational(n + 2, n + 7) for n, s in enumerate(symbols)}
    if abs(difference.xreplace(point).evalf(50)) > 1e-30:
        return holds(name, False, detail)
    return holds(name, sp.simplify(difference) == 0 or None, detail)


def relative_difference(a: Array, b: Array) -> float:
    """The largest difference between two kernels, relative to the diagonal of the first."""
    scale = np.sqrt(np.diag(a))
    with np.errstate(all="ignore"):
        return float(np.where(a == b, 0, np.abs(a - b) / scale[:, None] / scale).max())


def caught(control: Check) -> bool:
    return control.verdict is Verdict.REFUTED


def conclude(findings: Findings, *, needs_controls: bool = True) -> Verdict:
    """A control that slips shows a lack of power. That voids a confirmation, not a refutation."""
    verdicts = {check.verdict for check in findings.evidence} - {None}
    if Verdict.REFUTED in verdicts:
        return Verdict.REFUTED
    if needs_controls and not findings.controls:
        return Verdict.INCONCLUSIVE
    if verdicts == {Verdict.CONFIRMED} and all(map(caught, findings.controls)):
        return Verdict.CONFIRMED
    return Verdict.INCONCLUSIVE


def exit_status(outcomes: Iterable[tuple[Verdict, Verdict]]) -> int:
    """From (verdict, expected) pairs: 1 if one is wrong, else 3 if one is inconclusive, else 0."""
    unexpected = {verdict for verdict, expected in outcomes if verdict is not expected}
    if not unexpected:
        return 0
    return 3 if unexpected == {Verdict.INCONCLUSIVE} else 1
