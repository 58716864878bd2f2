"""The report as one page that needs no network and runs no script."""

import datetime
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.support.errors import by
from widelimit.kernels.support.progress import Progress
from widelimit.kernels.support.visible import visible
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Differences, Verdict
from widelimit.verify.report import citation, figures, json_report, summary, terminal
from widelimit.verify.suite import catalog
from widelimit.verify.suite.run import ClaimResult, Report


class _Picture(NamedTuple):
    caption: str
    cells: list[list[figures.Cell]] | None = None
    image: str | None = None


class _Entry(NamedTuple):
    """What the page needs of a claim, beyond its outcome."""

    outcome: ClaimResult
    anchor: str
    formula: str  # an image, or empty
    pictures: list[_Picture]
    command: str


def to_html(report: Report, options: Sequence[str] = (), *, progress: bool = False) -> str:
    """`options` are those that named the user's model and data."""
    options = [*options, "--seed", str(report.seed), "--effort", report.effort]
    entries = {}
    with Progress("plots", len(report.outcomes), show=progress) as bar:
        for number, outcome in enumerate(report.outcomes, 1):
            entries[outcome.claim.id] = _entry(outcome, number, options)
            bar.advance(1)
    today = datetime.date.today()
    template = _environment().get_template("page.html")
    page = template.render(
        report=report,
        found=summary.summarise(report),
        entries=entries,
        data=options[options.index("--data") + 1] if "--data" in options else None,
        command=_command(_asked_for(report), options),
        versions=json_report.versions(),
        today=today,
    )
    return visible(page)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        summary=summary, citation=citation, by_section=catalog.by_section, reason=terminal.reason
    )
    environment.filters.update(
        number=terminal.number,
        interval=terminal.interval,
        margin=lambda ends: terminal.margin(ends).replace("+-", "±"),
        bar=figures.bar,
        prose=_prose,
        by=by,
        fingerprint=fingerprint,
    )
    environment.tests["caught"] = decide.caught
    return environment


def _prose(text: str) -> Markup:
    """Escaped, with what is between backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _entry(outcome: ClaimResult, number: int, options: Sequence[str]) -> _Entry:
    claim = outcome.claim
    # A user's id may hold anything, so it does not go into a link.
    anchor = f"own-claim-{number}" if claim.file else claim.id
    formula = figures.formula(claim.formula) if claim.formula else ""
    command = _command([claim.file or claim.id], options)
    return _Entry(outcome, anchor, formula, _pictures(outcome), command)


def _pictures(outcome: ClaimResult) -> list[_Picture]:
    is_featured = outcome.claim.is_headline or outcome.claim.file
    pictures = []
    for check in outcome.findings.evidence:
        if check.plot is None:
            continue
        is_noise = isinstance(check.plot, Differences) and check.verdict is Verdict.CONFIRMED
        if is_noise and not is_featured:  # the suite has hundreds of these
            continue
        caption = summary.title(check)
        if cells := figures.cells(check.plot):
            pictures.append(_Picture(caption, cells=cells))
        else:
            pictures.append(_Picture(caption, image=figures.data_url(figures.draw(check.plot))))
    return pictures


def _asked_for(report: Report) -> list[str]:
    """The claims and files that repeat the run. None are needed for all that apply."""
    names = [outcome.claim.file or outcome.claim.id for outcome in report.outcomes]
    if {*names, *report.skipped} == set(catalog.catalog()):
        return []
    return list(dict.fromkeys(names))


def _command(names: Sequence[str], options: Sequence[str]) -> str:
    return shlex.join(["widelimit", "verify", *names, *options])
