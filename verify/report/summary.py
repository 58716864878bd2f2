"""What a run found, in the order and the words that all its reports share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from widelimit.verify.claim import Claim
from widelimit.verify.run import Outcome

Kind: TypeAlias = Literal["proofs", "exact_computations", "experiments", "identities"]
KINDS: tuple[Kind, ...] = ("proofs", "exact_computations", "experiments", "identities")


class Count(NamedTuple):
    as_expected: int
    claims: int


def kind(claim: Claim) -> Kind:
    """A claim counts once, under the least certain kind of evidence that it needs."""
    if claim.is_identity:
        return "identities"
    if "statistical" in claim.methods:
        return "experiments"
    if "exact" in claim.methods:
        return "exact_computations"
    return "proofs"


def is_as_expected(outcome: Outcome) -> bool:
    return outcome.verdict is outcome.claim.expected


def count(outcomes: Sequence[Outcome]) -> Count:
    return Count(sum(map(is_as_expected, outcomes)), len(outcomes))


def counts(outcomes: Sequence[Outcome]) -> dict[Kind, Count]:
    return {each: count([o for o in outcomes if kind(o.claim) == each]) for each in KINDS}
