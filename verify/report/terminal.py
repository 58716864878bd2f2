"""The report in a terminal: each claim's evidence, and then what was found."""

import math
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from widelimit.kernels.support.visible import visible
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings, Verdict
from widelimit.verify.report import summary
from widelimit.verify.suite.run import ClaimResult, Report

_COLOURS = {Verdict.CONFIRMED: "green", Verdict.REFUTED: "red", Verdict.INCONCLUSIVE: "yellow"}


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
    found = summary.summarise(report)
    console.rule("What was found", style="none", align="left")
    if found.unexpected:
        _show_unexpected(found.unexpected, console)
    if found.headline:
        for outcome in found.headline:
            _show_row(outcome, console)
        console.print()
    if found.errata:
        _show_errata(found.errata, console)
    if found.groups:
        _show_groups(found.groups, console)
    _show_closing(report, found.unexpected, console)


def _show_unexpected(outcomes: list[ClaimResult], console: Console) -> None:
    console.print("NOT AS EXPECTED", style="bold reverse red")
    for outcome in outcomes:
        console.print(Text.assemble(_heading(outcome), f", expected {outcome.claim.expected}"))
        _indented(outcome.claim.statement, console)
        if outcome.crash:
            _indented(f"{outcome.claim.id} crashed: {outcome.crash}", console)
        elif reasons := summary.reasons(outcome):
            _indented(reason(*reasons[0]), console)
    console.print()


def _show_row(outcome: ClaimResult, console: Console) -> None:
    changes = summary.changes(outcome)
    caveat = ", with changes" if changes else ""
    console.print(Text.assemble(_heading(outcome), (caveat, "yellow")))
    # The words restate the claim, so one of the two is enough for a screen.
    _indented(summary.in_words(outcome) or outcome.claim.statement, console)
    for what, effect in changes:
        _indented(f"Changed: {what}. Effect: {effect.rstrip('.')}.", console)


def _show_errata(errata: list[summary.Correction], console: Console) -> None:
    rows = table("errata: false as printed", "kind", "as printed", "corrected")
    outcomes = []
    for printed, _, corrected in errata:
        assert printed.claim.erratum
        rows.add_row(
            printed.claim.source,
            printed.claim.erratum.kind,
            _outcome(printed),
            _outcome(corrected) if corrected else "not examined",
        )
        outcomes += [printed, corrected] if corrected else [printed]
    console.print(rows)
    _show_changed(outcomes, console)
    console.print()


def _show_groups(groups: dict[str, list[ClaimResult]], console: Console) -> None:
    rows = table("claims as expected", *summary.KINDS.values())
    for title, outcomes in groups.items():
        rows.add_row(title, *map(_count, summary.counts(outcomes).values()))
    console.print(rows)
    for outcomes in groups.values():
        _show_changed(outcomes, console)
    console.print()


def _show_changed(outcomes: list[ClaimResult], console: Console) -> None:
    """A table of counts must not hide that something else was examined."""
    for outcome in outcomes:
        if outcome.findings.changes:
            _show_row(outcome, console)


def _show_closing(report: Report, unexpected: list[ClaimResult], console: Console) -> None:
    for line in [*summary.skipped(report), *summary.tally(report)]:
        console.print(line)
    console.print(f"{summary.settings(report)} {summary.error_rate(report)}")
    if unexpected:  # again, since their list may have left the screen
        names = summary.listed([outcome.claim.id for outcome in unexpected])
        console.print(f"NOT AS EXPECTED: {names}.", style="bold red")


def _indented(text: str, console: Console) -> None:
    console.print(Padding(Text(visible(text)), (0, 0, 0, 2), expand=False))


def _count(count: summary.Count) -> Text:
    if not count.claims:
        return Text()
    return Text(str(count), "green" if count.as_expected == count.claims else "red")


def reason(result: str, check: Check) -> str:
    """One check in a line, as the reason for a verdict."""
    figures = {
        "estimate": number(check.estimate),
        "interval": interval(check.interval),
        "margin": margin(check.margin),
    }
    parts = [f"{name} {figure}" for name, figure in figures.items() if figure]
    if check.detail:
        parts.append(check.detail)
    line = f"{result.capitalize()}: {summary.title(check)}"
    return f"{line}; {'; '.join(parts)}" if parts else line


def table(*headers: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        result.add_column(header, overflow="fold")
    return result


def _show_claim(outcome: ClaimResult, console: Console) -> None:
    claim = outcome.claim
    console.print(_heading(outcome))
    console.print(f"{claim.statement} ({claim.source})")
    console.print(f"{summary.basis(claim)} {outcome.seconds:.1f} s.", style="dim")
    if claim.erratum:
        console.print(f"Expected to be refuted ({claim.erratum.kind}). {claim.erratum.explanation}")
    for network in dict.fromkeys(check.network for check in outcome.findings.evidence):
        _show_checks(outcome.findings, network, console)
    console.print()


def _show_checks(findings: Findings, network: str, console: Console) -> None:
    """Those on one network, with each distinct detail as a numbered note under them."""
    title = f"on {network}" if network else "check"
    rows = table(title, "estimate", "interval", "margin", "result", "")
    notes: dict[str, int] = {}
    results = [(check.name, check, coloured(check.verdict)) for check in findings.evidence]
    results += [(f"control: {check.name}", check, _caught(check)) for check in findings.controls]
    for name, check, result in results:
        if check.network != network:
            continue
        mark = ""
        if check.detail:
            notes.setdefault(check.detail, len(notes) + 1)
            mark = f"[{notes[check.detail]}]"
        figures = number(check.estimate), interval(check.interval), margin(check.margin)
        rows.add_row(name, *figures, result, mark)
    console.print()
    console.print(rows)
    for note, place in notes.items():
        console.print(f"[{place}] {note}", style="dim")


def _heading(outcome: ClaimResult) -> Text:
    return Text.assemble((visible(outcome.claim.id), "bold"), ": ", _outcome(outcome))


def _outcome(outcome: ClaimResult) -> Text:
    """Green where it is the expected verdict, which for an erratum is a refutation."""
    if outcome.verdict is Verdict.INCONCLUSIVE:
        return Text(summary.verdict(outcome), "yellow")
    return Text(outcome.verdict.value, "green" if summary.is_as_expected(outcome) else "red")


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
    if size < 1e-4:
        return f"{value:.2g}"
    if size < 0.1:
        return f"{value:.4f}"
    if size < 100:
        return f"{value:.3f}"
    return f"{value:.4g}"


def interval(ends: tuple[float, float] | None) -> str:
    return " .. ".join(map(number, ends)) if ends else ""


def margin(ends: tuple[float, float] | None) -> str:
    if not ends:
        return ""
    low, high = ends
    if low == -high:
        return f"+-{high:.3g}"
    if low != high and f"{low:.3g}" == f"{high:.3g}":  # too narrow to tell its ends apart
        return f"{(low + high) / 2:.6g} +-{(high - low) / 2:.2g}"
    return f"{low:.3g} .. {high:.3g}"
