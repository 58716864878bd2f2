"""A claim, and the records of what was found about it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from widelimit.verify.engine.examined_networks import ExaminedNetwork
    from widelimit.verify.engine.statistical_tests import Examiner

Method: TypeAlias = Literal["symbolic", "exact", "statistical"]
METHODS = {"symbolic": "symbolic proof", "exact": "exact computation", "statistical": "statistics"}


class Verdict(StrEnum):
    CONFIRMED = "confirmed"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"


class Series(NamedTuple):
    """Points with intervals of half-length `error`, or else a line that they should follow."""

    label: str
    x: ArrayLike
    y: ArrayLike
    error: ArrayLike | None = None
    line: bool = False


class Curves(NamedTuple):
    x_label: str
    y_label: str
    series: list[Series]
    logarithmic: bool = False


class Differences(NamedTuple):
    matrix: ArrayLike  # relative to the diagonal


Plot: TypeAlias = Curves | Differences


@dataclass(frozen=True)
class Check:
    """One piece of evidence. Of several components, it shows the one that decides.

    `verdict` is None for a quantity that is only measured.
    """

    name: str
    method: Method
    verdict: Verdict | None
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    margin: tuple[float, float] | None = None
    detail: str = ""
    network: str = ""
    plot: Plot | None = field(default=None, compare=False, repr=False)


class Change(NamedTuple):
    """A way in which the examined model or data differ from those that were given."""

    what: str  # such as "circular padding in place of zeros"
    effect: str  # as measured on the model and data as they were given


@dataclass
class Findings:
    """`controls` are checks run on something known to be false, which they must refute."""

    evidence: list[Check] = field(default_factory=list)
    controls: list[Check] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def __add__(self, other: "Findings") -> "Findings":
        return Findings(
            self.evidence + other.evidence,
            self.controls + other.controls,
            self.changes + other.changes,
        )


class Erratum(NamedTuple):
    kind: Literal["misprint", "substantive"]
    explanation: str


@dataclass(frozen=True, kw_only=True)
class Claim:
    """A statement, and how to examine it. `formula` is in the LaTeX that Matplotlib knows.

    A claim with an `objection` is examined on each chosen network, unless that gives a reason why
    it is not about it. One without brings its own networks and inputs.
    """

    id: str
    source: str
    statement: str
    formula: str
    methods: tuple[Method, ...]
    examine: Callable[["Examiner"], Findings]
    calls: tuple[str, ...] = ()  # the public functions whose results it judges, such as "nngp"
    section: str = ""  # of its paper, or its topic; the report groups by it
    in_words: Callable[[Findings], str] | None = None  # what was measured, for the report's opening
    objection: Callable[["ExaminedNetwork"], str | None] | None = None
    erratum: Erratum | None = None  # why the statement is false as printed
    expected: Verdict = Verdict.CONFIRMED
    order: float = math.inf  # within its section; then by file
    file: str | None = None  # a user's, for a claim of their own

    @property
    def is_headline(self) -> bool:
        return self.objection is not None

    @property
    def is_identity(self) -> bool:
        """Mathematics alone: it runs no kernel and no network, so no bug in them can fail it."""
        return not self.calls and "statistical" not in self.methods
