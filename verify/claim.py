"""A claim, and the records of what was found about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from widelimit.verify.lab import Lab
    from widelimit.verify.subjects import Subject


class Verdict(StrEnum):
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Check:
    """One piece of evidence. Of several components, it shows the one that decides.

    `verdict` is None for a quantity that is only measured.
    """

    name: str
    method: Literal["symbolic", "exact", "statistical"]
    verdict: Verdict | None
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    margin: tuple[float, float] | None = None
    detail: str = ""
    network: str = ""


@dataclass
class Findings:
    """`controls` are checks run on something known to be false, which they must refute."""

    evidence: list[Check] = field(default_factory=list)
    controls: list[Check] = field(default_factory=list)

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(self.evidence + other.evidence, self.controls + other.controls)


@dataclass(frozen=True)
class Claim:
    """`objection` says why the claim is not about a subject, or returns None if it is."""

    id: str
    order: int
    source: str
    statement: str
    objection: Callable[["Subject"], str | None]
    examine: Callable[["Lab"], Findings]
    expected: Verdict = Verdict.CONFIRMED
