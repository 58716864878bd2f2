"""Sentences about findings, for the opening of a report."""

from collections.abc import Callable

from widelimit.verify.engine import decide
from widelimit.verify.engine.changes import listed
from widelimit.verify.engine.claim import Check, Findings, Verdict


def by_verdict(question: str, confirmed: Callable[[Findings], str]) -> Callable[[Findings], str]:
    """A claim's `in_words`. `question` is its statement as a clause, to follow "whether"."""

    def in_words(findings: Findings) -> str:
        verdict = decide.conclude(findings)
        if verdict is Verdict.CONFIRMED:
            return confirmed(findings)
        deciding = next((check for check in findings.evidence if check.verdict is verdict), None)
        if verdict is Verdict.REFUTED and deciding:
            return f"The evidence denies that {question}: {_result(deciding)}."
        return f"It was not decided whether {question}: {_obstacle(findings, deciding)}."

    return in_words


def each(findings: Findings, name: str, form: str) -> str:
    """The estimate of the check of that name on each network."""
    checks = [check for check in findings.evidence if check.name == name]
    if len(checks) == 1:
        return format(checks[0].estimate, form)
    return listed([f"{check.estimate:{form}} ({check.network})" for check in checks])


def largest(findings: Findings, *names: str) -> float:
    """The furthest from 0 that the checks of those names leave room for, on any network."""
    checks = [check for check in findings.evidence if check.name in names]
    return max(abs(end) for check in checks for end in check.interval or [check.estimate or 0])


def _obstacle(findings: Findings, undecided: Check | None) -> str:
    if undecided is None:
        slipped = [control for control in findings.controls if not decide.caught(control)]
        return f"the control {_named(slipped[0])} slipped" if slipped else "nothing was tested"
    if undecided.name == "crashed":
        return f"the examination crashed with {undecided.detail}"
    if undecided.estimate is None or "budget" in undecided.detail:
        return undecided.detail
    return _result(undecided)


def _result(check: Check) -> str:
    if check.estimate is None or check.margin is None:
        return f"the check {_named(check)} failed"
    text = f"{_named(check)} is {check.estimate:.3g}"
    if check.interval:
        text += f" (from {check.interval[0]:.3g} to {check.interval[1]:.3g})"
    return text + f", where the margin is {check.margin[0]:.3g} to {check.margin[1]:.3g}"


def _named(check: Check) -> str:
    return f'"{check.name}" ({check.network})' if check.network else f'"{check.name}"'
