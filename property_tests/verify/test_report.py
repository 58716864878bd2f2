"""The reports, on findings that are made up so that no network is drawn."""

import dataclasses
import html
import json
import math
import re

import numpy as np
import pytest

from widelimit.verify.engine.choice_of_networks import chosen_networks
from widelimit.verify.engine.claim import Change, Check, Claim, Differences, Findings, Verdict
from widelimit.verify.report import figures, html_report, json_report, summary, terminal
from widelimit.verify.suite import catalog
from widelimit.verify.suite.run import ClaimResult, Report

CONFIRMED, REFUTED, INCONCLUSIVE = Verdict
HEADLINE, PRINTED, CORRECTED = "pooling-invariance", "figure-2-as-printed", "figure-2-corrected"
OTHER = "moment-bound"
OWN = Claim(
    id="mine",
    source="mine.py",
    statement="My `kernel` is <i>right</i>.",
    formula="",
    methods=("statistical",),
    examine=None,
    file="mine.py",
)


def outcome(claim, verdict=None, changes=(), plot=None, **fields):
    claim = catalog.catalog()[claim] if isinstance(claim, str) else claim
    claim = dataclasses.replace(claim, **{"formula": "", "in_words": None, **fields})
    method = claim.methods[-1]
    check = Check("the gap", method, verdict or claim.expected, 0.25, margin=(-1, 1), plot=plot)
    return ClaimResult(
        claim, Findings([check], [Check("a slip", method, REFUTED)], list(changes)), 0
    )


def report(*outcomes, used=()):
    return Report(7, "quick", "numpy", list(used), list(outcomes), {})


def in_terminal(run):
    console = terminal.PlainConsole()
    with console.capture() as captured:
        terminal.show(run, console)
    return " ".join(captured.get().partition("What was found")[2].split())


def on_page(run, options=()):
    body = html_report.to_html(run, options).partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", body)).split())


in_both = pytest.mark.parametrize("shown", [in_terminal, on_page])


@in_both
def test_the_unexpected_comes_first_then_the_headline_the_errata_and_the_rest(shown):
    run = report(
        outcome(OTHER, REFUTED, statement="A surprise."),
        outcome(PRINTED),
        outcome(CORRECTED),
        outcome(HEADLINE, in_words=lambda f: f"{f.evidence[0].estimate}."),
        outcome(OWN),
    )
    text = shown(run)
    order = [
        f"{OTHER}: refuted, expected confirmed A surprise. Refuted: the gap; estimate 0.250",
        f"{HEADLINE}: confirmed",
        " 0.25.",
        "misprint",
        "Your own claims",
    ]
    places = [text.index(words) for words in order]
    assert places == sorted(places)
    assert "Claims with the expected verdict: 4 of 5." in text


@in_both
def test_nothing_is_called_unexpected_in_a_clean_run(shown):
    assert "not as expected" not in shown(report(outcome(PRINTED), outcome(OTHER))).lower()


@in_both
def test_an_erratum_that_holds_and_a_control_that_slips_are_unexpected(shown):
    weak = outcome(OTHER)
    weak.findings.controls.append(Check("a wrong bound", "exact", CONFIRMED))
    text = shown(report(weak, outcome(PRINTED, CONFIRMED)))
    wrong = text.index(f"{PRINTED}: confirmed, expected refuted")
    assert wrong < text.index(f"{OTHER}: inconclusive, expected confirmed")
    assert "Not caught: a wrong bound" in text
    assert "not examine" in text  # the correction


@in_both
@pytest.mark.parametrize("name", [HEADLINE, PRINTED, OTHER])
def test_a_row_says_what_was_changed(shown, name):
    change = Change("circular padding", "a shift moves it by 4%")
    text = shown(report(outcome(name, changes=[change, change])))
    assert re.search(f"{name}: [a-z, ]+, with changes", text)
    assert text.count("Changed: circular padding. Effect: a shift moves it by 4%.") == 1


def test_each_claim_is_counted_once_under_its_least_certain_evidence():
    run = report(
        outcome(OTHER, methods=("symbolic",), calls=("derive",)),
        outcome(CORRECTED, REFUTED, methods=("symbolic", "exact"), calls=("nngp",)),
        outcome(HEADLINE, methods=("exact", "statistical"), changes=[Change("less", "none")]),
        outcome(OWN),
        outcome(PRINTED, methods=("exact",), calls=(), section="Figures"),
    )
    document = json.loads(json_report.to_json(run))
    assert document["counts"] == {
        "proofs": {"as_expected": 1, "claims": 1},
        "exact_computations": {"as_expected": 0, "claims": 1},
        "experiments": {"as_expected": 2, "claims": 2},
        "identities": {"as_expected": 1, "claims": 1},
    }
    assert (document["inputs"], document["pixels"]) == (None, None)
    proof, _, changed, _, identity = document["claims"]
    assert (proof["calls"], proof["identity"], proof["changes"]) == (["derive"], False, [])
    assert changed["changes"] == [{"what": "less", "effect": "none"}]
    assert (identity["identity"], identity["section"]) == (True, "Figures")
    kinds = "proofs 1 of 1, exact computations 0 of 1, experiments 2 of 2, identities 1 of 1."
    assert kinds in in_terminal(run)
    assert kinds in on_page(run)
    assert "Calls: derive." in on_page(run)


def test_the_error_rate_is_stated_only_for_the_claims_that_have_it():
    exact = outcome(OTHER, methods=("exact",))
    drawn = outcome(HEADLINE, methods=("statistical",))
    for outcomes, has_ours, has_theirs in [
        ([exact], False, False),
        ([exact, drawn], True, False),
        ([exact, outcome(OWN)], False, True),
        ([drawn, outcome(OWN)], True, True),
    ]:
        sentence = summary.error_rate(report(*outcomes))
        assert ("once in 1,000" in sentence) == has_ours
        assert ("its own error rate" in sentence) == has_theirs
        assert ("a built-in claim" in sentence) == (has_ours and has_theirs)


def test_the_page_has_every_statement_once_and_no_broken_link():
    run = report(*map(outcome, catalog.catalog()), outcome(OWN))
    page, text = html_report.to_html(run), on_page(run)
    anchors = re.findall(' id="([^"]*)"', page)
    assert len(set(anchors)) == len(anchors)
    assert set(re.findall('href="#([^"]*)"', page)) <= set(anchors)
    assert page.count("<section") == len(run.outcomes)
    for each in run.outcomes:
        assert " ".join(each.claim.statement.replace("`", "").split()) in text
    assert "My <code>kernel</code> is &lt;i&gt;" in page


def test_the_page_says_what_was_examined_and_how_to_repeat_it():
    used = chosen_networks(None, np.arange(48.0).reshape(3, 4, 4, 1), 0)
    text = on_page(report(outcome(HEADLINE), used=used), ["--data", "my x.npy"])
    examined = text.rpartition("What was examined")[2]
    assert "Activation('erf')" in examined
    assert "3 inputs of 4x4x1, picked by the seed from my x.npy" in examined
    assert f"widelimit verify {HEADLINE} --data 'my x.npy' --seed 7 --effort quick" in examined
    assert "with seed 7 at quick effort" in examined
    assert "widelimit verify --seed 7" in on_page(report(*map(outcome, catalog.catalog())))


@pytest.mark.parametrize(
    "claim", [c for c in catalog.catalog().values() if c.in_words], ids=lambda claim: claim.id
)
def test_a_claim_that_could_not_be_decided_is_still_reported(claim):
    check = Check("finite networks", "statistical", INCONCLUSIVE, detail="too deep")
    assert "too deep" in in_terminal(report(ClaimResult(claim, Findings([check]), 0)))


def test_a_sections_claims_are_gathered_under_one_subheading():
    first, second, third = (dataclasses.replace(OWN, section=name) for name in ("B", "A", "B"))
    headline = catalog.catalog()[HEADLINE]
    found = catalog.by_section([headline, first, second, third])
    assert list(found) == ["Headline claims", "B", "A"]
    assert found["B"] == [first, third]


def test_an_interval_is_drawn_against_its_margin():
    check = Check("", "statistical", REFUTED, 4, (2.5, 100), (1, 3))
    assert figures.bar(check) == (2, 0.5, 4)
    for margin in (None, (1, math.inf), (1, 1)):
        assert figures.bar(dataclasses.replace(check, margin=margin)) is None


@pytest.mark.parametrize(("inputs", "drawn_as"), [(2, ">+5.00</td>"), (7, "<img")])
def test_a_matrix_of_differences_is_shown_where_it_is_more_than_noise(inputs, drawn_as):
    plot = Differences(np.where(np.eye(inputs), math.nan, 0.05))
    assert drawn_as in html_report.to_html(report(outcome(OTHER, REFUTED, plot=plot)))
    assert drawn_as not in html_report.to_html(report(outcome(OTHER, plot=plot)))


def test_numbers_keep_the_digits_that_matter():
    assert terminal.margin((0.9999, 1.0001)) == "1 +-0.0001"
    assert terminal.number(149.0) == "149"
    assert terminal.number(1.4e-9) == "1.4e-09"  # which is outside a margin of 1e-9
