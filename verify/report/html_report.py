"""The report as one page that needs no network and runs no script."""

import math
import shlex
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from widelimit.kernels.progress import Progress
from widelimit.kernels.visible import visible
from widelimit.verify import decide
from widelimit.verify.claim import Check
from widelimit.verify.report import figures, json_report, ledger, terminal
from widelimit.verify.run import Outcome, Report


def to_html(report: Report, options: Sequence[str] = (), *, progress: bool = False) -> str:
    """`options` are those that named the user's model and data."""
    options = [*options, "--seed", str(report.seed), "--effort", report.effort]
    sections = []
    with Progress("plots", len(report.outcomes), show=progress) as bar:
        for outcome in report.outcomes:
            sections.append(_section(outcome, options))
            bar.advance(1)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        number=terminal.number, interval=terminal.interval, margin=terminal.margin
    )
    environment.tests["caught"] = decide.caught
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        sections=sections, closing=terminal.closing_lines(report), versions=json_report.versions()
    )
    return visible(page)


def _section(outcome: Outcome, options: Sequence[str]) -> dict[str, Any]:
    claim, findings = outcome.claim, outcome.findings
    plots = [
        (_title(check), figures.data_url(figures.draw(check.plot)))
        for check in findings.evidence
        if check.plot
    ]
    rows = [(_title(check), check) for check in findings.evidence if _has_scale(check)]
    rows += [
        (f"control: {_title(check)}", check) for check in findings.controls if _has_scale(check)
    ]
    if rows:
        caption = "Each estimate against its margin. A control should lie outside."
        plots.append((caption, figures.data_url(figures.intervals(rows))))
    return {
        "outcome": outcome,
        "claim": claim,
        "methods": ledger.methods(claim),
        "formula": claim.formula and figures.formula(claim.formula),
        "plots": plots,
        "command": shlex.join(["widelimit", "verify", claim.file or claim.id, *options]),
    }


def _title(check: Check) -> str:
    return check.name + f" ({check.network})" * bool(check.network)


def _has_scale(check: Check) -> bool:
    numbers = (check.estimate, *(check.margin or [None]), *(check.interval or ()))
    return all(number is not None and math.isfinite(number) for number in numbers)
