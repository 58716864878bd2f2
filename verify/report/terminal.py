"""The report as tables."""

import math

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from widelimit.verify import decide
from widelimit.verify.claim import Check, Verdict
from widelimit.verify.run import Outcome, Report

_COLOURS = {Verdict.CONFIRMED: "green", Verdict.REFUTED: "red", Verdict.INCONCLUSIVE: "yellow"}


def show(report: Report, console: Console) -> None:
    """Each claim's evidence, and last the summary, which is then what stays on the screen."""
    for outcome in report.outcomes:
        _show_claim(outcome, console)
    summary = table("claim", "verdict", "checks passed", "controls caught", "seconds")
    for outcome in report.outcomes:
        judged = [check.verdict for check in outcome.findings.evidence if check.verdict]
        controls = outcome.findings.controls
        summary.add_row(
            outcome.claim.id,
            _verdict(outcome.verdict),
            f"{judged.count(Verdict.CONFIRMED)} of {len(judged)}",
            f"{sum(map(decide.caught, controls))} of {len(controls)}",
            f"{outcome.seconds:.1f}",
        )
    console.print(summary)
    for name, reason in report.skipped.items():
        console.print(f"{name} does not apply: {reason}.")
    console.print(
        f"Seed {report.seed}, {report.effort} effort, {report.backend} back end. A run wrongly "
        f"refutes at most once in {1 / decide.FALSE_REFUTATION_RATE:,.0f}."
    )


def table(*headers: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(header, overflow="fold")
    return result


def _show_claim(outcome: Outcome, console: Console) -> None:
    claim, findings = outcome.claim, outcome.findings
    console.print(Text.assemble((claim.id, "bold"), ": ", _verdict(outcome.verdict)))
    console.print(f"{claim.statement} ({claim.source})")
    for network in dict.fromkeys(check.network for check in findings.evidence):
        notes: dict[str, int] = {}
        rows = table(f"on {network}", "estimate", "interval", "margin", "result", "")
        for checks, is_control in ((findings.evidence, False), (findings.controls, True)):
            for check in (check for check in checks if check.network == network):
                rows.add_row(
                    "control: " * is_control + check.name,
                    _number(check.estimate),
                    _range(check.interval),
                    _margin(check.margin),
                    _caught(check) if is_control else _verdict(check.verdict),
                    f"[{notes.setdefault(check.detail, len(notes) + 1)}]",
                )
        console.print()
        console.print(rows)
        for note, number in notes.items():
            console.print(f"[{number}] {note}", style="dim")
    console.print()


def _verdict(verdict: Verdict | None) -> Text:
    return Text(verdict.value, _COLOURS[verdict]) if verdict else Text("measured")


def _caught(control: Check) -> Text:
    return Text("caught", "green") if decide.caught(control) else Text("not caught", "yellow")


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if math.isnan(value):
        return "undefined"
    size = abs(value)
    return format(value, ".4f" if 1e-4 <= size < 0.1 else ".3f" if 0.1 <= size < 100 else ".1g")


def _range(ends: tuple[float, float] | None) -> str:
    return " .. ".join(map(_number, ends)) if ends else ""


def _margin(ends: tuple[float, float] | None) -> str:
    if ends and ends[0] == -ends[1]:
        return f"+-{ends[1]:.3g}"
    return " .. ".join(f"{end:.3g}" for end in ends or ())
