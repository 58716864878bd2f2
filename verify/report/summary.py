"""What a run found, in the order and the words that all its reports share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import METHODS, Change, Check, Claim, Verdict
from widelimit.verify.suite import catalog
from widelimit.verify.suite.run import ClaimResult, Report

Kind: TypeAlias = Literal["proofs", "exact_computations", "experiments", "identities"]
KINDS: dict[Kind, str] = {  # the key in JSON, and the words
    "proofs": "proofs",
    "exact_computations": "exact computations",
    "experiments": "experiments",
    "identities": "identities",
}
OWN_CLAIMS = "Your own claims"
_NAMED = 4  # claims, up to which a sentence lists them


class Count(NamedTuple):
    as_expected: int
    claims: int

    def __str__(self) -> str:
        return f"{self.as_expected} of {self.claims}"


class Correction(NamedTuple):
    """A statement that is false as printed, and its true form, which the run may have left out."""

    printed: ClaimResult
    claim: Claim
    outcome: ClaimResult | None


class Summary(NamedTuple):
    """Each outcome is in one of `headline`, `errata` and `groups`, and may be `unexpected` too."""

    unexpected: list[ClaimResult]
    headline: list[ClaimResult]
    errata: list[Correction]
    groups: dict[str, list[ClaimResult]]  # by title


def summarise(report: Report) -> Summary:
    left = {outcome.claim.id: outcome for outcome in report.outcomes}
    headline = []
    errata = []
    for outcome in report.outcomes:
        if outcome.claim.is_headline:
            headline.append(left.pop(outcome.claim.id))
        elif outcome.claim.erratum and not outcome.claim.file:
            true = catalog.correction(outcome.claim)
            errata.append(Correction(left.pop(outcome.claim.id), true, left.pop(true.id, None)))

    groups = {}
    for title, claims in catalog.sections().items():
        groups[title] = [left.pop(claim.id) for claim in claims if claim.id in left]
    groups = {OWN_CLAIMS: list(left.values()), **groups}

    unexpected = [outcome for outcome in report.outcomes if not is_as_expected(outcome)]
    unexpected.sort(key=lambda outcome: outcome.verdict is Verdict.INCONCLUSIVE)  # wrong ones first
    filled = {title: outcomes for title, outcomes in groups.items() if outcomes}
    return Summary(unexpected, headline, errata, filled)


def kind(claim: Claim) -> Kind:
    """A claim counts once, under the least certain kind of evidence that it needs."""
    if claim.is_identity:
        return "identities"
    if "statistical" in claim.methods:
        return "experiments"
    if "exact" in claim.methods:
        return "exact_computations"
    return "proofs"


def is_as_expected(outcome: ClaimResult) -> bool:
    return outcome.verdict is outcome.claim.expected


def count(outcomes: Sequence[ClaimResult]) -> Count:
    return Count(sum(map(is_as_expected, outcomes)), len(outcomes))


def counts(outcomes: Sequence[ClaimResult]) -> dict[Kind, Count]:
    return {each: count([o for o in outcomes if kind(o.claim) == each]) for each in KINDS}


def methods(claim: Claim) -> str:
    """The kinds of evidence that it rests on, in words."""
    words = ", ".join(METHODS[method] for method in claim.methods)
    return f"identity, by {words}" if claim.is_identity else words


def basis(claim: Claim) -> str:
    """What it rests on, and which public functions it judges."""
    if claim.calls:
        return f"Evidence: {methods(claim)}. Calls: {', '.join(claim.calls)}."
    return f"Evidence: {methods(claim)}."


def verdict(outcome: ClaimResult) -> str:
    return "crashed" if outcome.crash else outcome.verdict.value


def in_words(outcome: ClaimResult) -> str:
    """What was measured, if the claim can say so."""
    if outcome.crash or not outcome.claim.in_words:
        return ""
    return outcome.claim.in_words(outcome.findings)


def changes(outcome: ClaimResult) -> list[Change]:
    """Each once, though several networks may have had the same."""
    return list(dict.fromkeys(outcome.findings.changes))


def title(check: Check) -> str:
    return f"{check.name} ({check.network})" if check.network else check.name


def reasons(outcome: ClaimResult) -> list[tuple[str, Check]]:
    """The checks that kept a claim from its expected verdict, each with what became of it."""
    evidence = outcome.findings.evidence
    controls = outcome.findings.controls
    deciding = [
        (outcome.verdict.value, check) for check in evidence if check.verdict is outcome.verdict
    ]
    if outcome.verdict is not Verdict.INCONCLUSIVE:
        return deciding
    return deciding + [("not caught", check) for check in controls if not decide.caught(check)]


def tally(report: Report) -> list[str]:
    """The run's count, and the counts of its kinds of claim."""
    kinds = [
        f"{KINDS[each]} {found}" for each, found in counts(report.outcomes).items() if found.claims
    ]
    return [
        f"Claims with the expected verdict: {count(report.outcomes)}.",
        f"By kind: {', '.join(kinds)}.",
    ]


def skipped(report: Report) -> list[str]:
    """A sentence for each reason why claims do not apply."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    return [
        f"{listed(names)} {'does' if len(names) == 1 else 'do'} not apply: {reason}."
        for reason, names in by_reason.items()
    ]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _NAMED else f"{len(names)} claims"


def settings(report: Report) -> str:
    return f"Seed {report.seed}, {report.effort} effort, {report.backend} back end."


def error_rate(report: Report) -> str:
    """How often such a run refutes something true. Our rate does not cover users' claims."""
    has_own = any(outcome.claim.file for outcome in report.outcomes)
    has_statistics = any(
        check.method == "statistical"
        for outcome in report.outcomes
        if not outcome.claim.file
        for check in outcome.findings.evidence
    )
    bound = f"at most once in {1 / decide.FALSE_REFUTATION_RATE:,.0f}"
    own = "Each check of your own claims has its own error rate, given with its evidence."
    if has_statistics and has_own:
        return f"A run wrongly refutes a built-in claim {bound}. {own}"
    if has_statistics:
        return f"A run wrongly refutes {bound}."
    if has_own:
        return own
    return "No verdict rests on statistics."
