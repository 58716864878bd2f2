"""The report as tables."""

import math
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from widelimit.kernels.visible import visible
from widelimit.verify import decide
from widelimit.verify.claim import Check, Verdict
from widelimit.verify.run import Outcome, Report

_COLOURS = {Verdict.CONFIRMED: "green", Verdict.REFUTED: "red", Verdict.INCONCLUSIVE: "yellow"}
_NAMED = 4


class PlainConsole(Console):
    """Prints text as it is, with no markup and with control characters spelled out."""

    def __init__(self, width_of_a_log: int | None = None) -> None:
        width = None if sys.stdout.isatty() else width_of_a_log
        super().__init__(markup=False, highlight=False, emoji=False, width=width)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(visible(text), **options)


def show(report: Report, console: Console) -> None:
    """Each claim's evidence, and last the summary, which is then what stays on the screen."""
    for outcome in report.outcomes:
        _show_claim(outcome, console)
    summary = table("claim", "verdict", "expected", "checks passed", "controls caught", "seconds")
    for outcome in report.outcomes:
        judged = [check.verdict for check in outcome.findings.evidence if check.verdict]
        controls = outcome.findings.controls
        summary.add_row(
            outcome.claim.id,
            _outcome(outcome),
            outcome.claim.expected.value,
            f"{judged.count(Verdict.CONFIRMED)} of {len(judged)}",
            f"{sum(map(decide.caught, controls))} of {len(controls)}" * bool(controls),
            f"{outcome.seconds:.1f}",
        )
    console.print(summary)
    console.print("\n".join(closing_lines(report)))


def closing_lines(report: Report) -> list[str]:
    skipped: dict[str, list[str]] = {}
    for name, reason in report.skipped.items():
        skipped.setdefault(reason, []).append(name)
    lines = []
    for reason, names in skipped.items():
        which = ", ".join(names) if len(names) <= _NAMED else f"{len(names)} claims"
        lines.append(f"{which} {'do' if names[1:] else 'does'} not apply: {reason}.")
    lines += [f"{o.claim.id} crashed: {o.crash}" for o in report.outcomes if o.crash]
    expected = sum(outcome.verdict is outcome.claim.expected for outcome in report.outcomes)
    return [
        *lines,
        f"Claims with the expected verdict: {expected} of {len(report.outcomes)}.",
        f"Seed {report.seed}, {report.effort} effort, {report.backend} back end. A run wrongly "
        f"refutes at most once in {1 / decide.FALSE_REFUTATION_RATE:,.0f}.",
    ]


def table(*headers: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(header, overflow="fold")
    return result


def _show_claim(outcome: Outcome, console: Console) -> None:
    claim, findings = outcome.claim, outcome.findings
    console.print(Text.assemble((visible(claim.id), "bold"), ": ", _outcome(outcome)))
    console.print(f"{claim.statement} ({claim.source})")
    if claim.erratum:
        console.print(f"Expected to be refuted ({claim.erratum.kind}). {claim.erratum.explanation}")
    for network in dict.fromkeys(check.network for check in findings.evidence):
        notes: dict[str, int] = {}
        rows = table(
            f"on {network}" if network else "check", "estimate", "interval", "margin", "result", ""
        )
        for checks, is_control in ((findings.evidence, False), (findings.controls, True)):
            for check in (check for check in checks if check.network == network):
                rows.add_row(
                    "control: " * is_control + check.name,
                    number(check.estimate),
                    interval(check.interval),
                    margin(check.margin),
                    _caught(check) if is_control else coloured(check.verdict),
                    f"[{notes.setdefault(check.detail, len(notes) + 1)}]" if check.detail else "",
                )
        console.print()
        console.print(rows)
        for note, mark in notes.items():
            console.print(f"[{mark}] {note}", style="dim")
    console.print()


def _outcome(outcome: Outcome) -> Text:
    """Green where it is the expected verdict, which for an erratum is a refutation."""
    if outcome.verdict is Verdict.INCONCLUSIVE:
        return Text("crashed" if outcome.crash else outcome.verdict.value, "yellow")
    return Text(
        outcome.verdict.value, "green" if outcome.verdict is outcome.claim.expected else "red"
    )


def coloured(verdict: Verdict | None) -> Text:
    return Text(verdict.value, _COLOURS[verdict]) if verdict else Text("measured")


def _caught(control: Check) -> Text:
    return Text("caught", "green") if decide.caught(control) else Text("not caught", "yellow")


def number(value: float | None) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "undefined"
    size = abs(value)
    return format(value, ".4f" if 1e-4 <= size < 0.1 else ".3f" if 0.1 <= size < 100 else ".1g")


def interval(ends: tuple[float, float] | None) -> str:
    return " .. ".join(map(number, ends)) if ends else ""


def margin(ends: tuple[float, float] | None) -> str:
    if ends and ends[0] == -ends[1]:
        return f"+-{ends[1]:.3g}"
    return " .. ".join(f"{end:.3g}" for end in ends or ())
