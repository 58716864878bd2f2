"""Examine claims on networks, and collect the verdicts."""

import dataclasses
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.verify.engine import decide
from widelimit.verify.engine.changes import on_each
from widelimit.verify.engine.choice_of_networks import chosen_networks
from widelimit.verify.engine.claim import Change, Check, Claim, Findings, Verdict
from widelimit.verify.engine.effort import EFFORTS, Effort
from widelimit.verify.engine.examined_networks import ExaminedNetwork
from widelimit.verify.engine.statistical_tests import Examiner
from widelimit.verify.suite import own_claims, workers
from widelimit.verify.suite.catalog import catalog

_OWN_NETWORKS = "the networks and inputs are fixed, so leave out --model and --data"


@dataclass(frozen=True)
class ClaimResult:
    """What examining one claim found. `crash` is the exception that ended that, if one did."""

    claim: Claim
    findings: Findings
    seconds: float
    crash: str | None = None

    @property
    def verdict(self) -> Verdict:
        return decide.conclude(self.findings, needs_controls=self.claim.file is None)


@dataclass(frozen=True)
class Report:
    """A run of the suite: its settings, the headline claims' networks, and each result."""

    seed: int
    effort: str
    backend: str
    subjects: list[ExaminedNetwork]
    outcomes: list[ClaimResult]
    skipped: dict[str, str]  # why each claim that does not apply does not
    inputs: int | None = None  # as they were asked for; see `run`
    pixels: int | None = None

    @property
    def exit_status(self) -> int:
        return decide.exit_status((o.verdict, o.claim.expected) for o in self.outcomes)


def run(
    ids: Sequence[str] = (),
    *,
    model: Network | None = None,
    data: Array | None = None,
    effort: str = "standard",
    seed: int = 0,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = False,
    inputs: int | None = None,
    pixels: int | None = None,
) -> Report:
    """Examine the named claims, or all that apply. A name that ends in .py is a file of claims.

    The headline claims draw finite networks on `inputs` inputs, with at most `pixels` pixels along
    each axis. By default those are 3, and the fewest from 4 up that the model fits.
    """
    settings = EFFORTS[one_of("effort", effort, EFFORTS)]
    seed = whole_number("seed", seed, least=0)
    resolved = devices.resolve(backend)
    chosen = chosen_networks(model, data, seed, inputs, pixels)
    users = model is not None or data is not None
    claims, skipped = _select(ids, chosen, users=users)
    # The other claims' evidence must not depend on `inputs` and `pixels`.
    usual = (
        chosen[0] if inputs is None and pixels is None else chosen_networks(model, data, seed)[0]
    )

    # A claim's own inputs are tiny, and compiling for them would take longer than NumPy does.
    small = "numpy" if backend.strip().lower() == "auto" else backend
    headline = [claim for claim in claims if claim.is_headline]
    apart = [claim for claim in claims if not claim.is_headline and not claim.file]
    own = [claim for claim in claims if claim.file]
    stages = len(chosen) * len(headline) + len(apart) + len(own)
    with (
        hardware.using(threads),
        workers.pool(len(apart), uses_gpu=resolved == "cupy") as pool,
        Progress("", stages, show=progress, delay=0) as bar,
    ):
        shared = [Examiner(examined, settings, seed, backend, 0, bar) for examined in chosen]
        setting = _Setting(usual, settings, seed, small)
        if pool:
            found = pool.map(setting.in_a_worker, [claim.id for claim in apart])
            with hardware.using(workers.spare_threads(len(apart))):
                outcomes = [_examine(claim, shared, users=users) for claim in headline]
            for claim in apart:
                with bar.stage(claim.id):
                    outcomes.append(ClaimResult(claim, *next(found)))
        else:
            outcomes = [_examine(claim, shared, users=users) for claim in headline]
            outcomes += [setting.examine(claim, bar) for claim in apart]
        outcomes += [setting.examine(claim, bar) for claim in own]
    used = chosen if any(claim.is_headline for claim in claims) else []
    return Report(seed, settings.name, resolved, used, outcomes, skipped, inputs, pixels)


@dataclass(frozen=True)
class _Setting:
    """All that a claim needs if it brings its own networks."""

    examined: ExaminedNetwork
    effort: Effort
    seed: int
    backend: str

    def examine(self, claim: Claim, bar: Progress) -> ClaimResult:
        examined = dataclasses.replace(self.examined, name=claim.id)
        examiner = Examiner(examined, self.effort, self.seed, self.backend, 0, bar)
        return _examine(claim, [examiner], users=False)

    def in_a_worker(self, name: str) -> tuple[Findings, float, str | None]:
        """An outcome without its claim, whose functions cannot be sent between processes."""
        with hardware.using(1):
            outcome = self.examine(catalog()[name], Progress("", 1, show=False))
        return outcome.findings, outcome.seconds, outcome.crash


def _select(
    ids: Sequence[str], chosen: Sequence[ExaminedNetwork], *, users: bool
) -> tuple[list[Claim], dict[str, str]]:
    """The claims to examine, and why each of the others does not apply."""
    files = [name for name in dict.fromkeys(ids) if name.lower().endswith(".py")]
    named = {_known(name) for name in ids if name not in files}
    claims = []
    skipped = {}
    wanted = [claim for claim in catalog().values() if claim.id in named or not ids]
    for claim in wanted:
        reason = _objection(claim, chosen, users=users)
        if reason and ids:
            raise InputError(f"{claim.id} does not apply: {reason}")
        if reason:
            skipped[claim.id] = reason
        else:
            claims.append(claim)
    claims += own_claims.load(files, taken=catalog())
    if not claims:
        why = dict.fromkeys(reason for reason in skipped.values() if reason != _OWN_NETWORKS)
        raise InputError(f"no claim applies: {'; '.join(why)}")
    return claims, skipped


def _objection(claim: Claim, chosen: Sequence[ExaminedNetwork], *, users: bool) -> str | None:
    if claim.objection:
        return next(filter(None, map(claim.objection, chosen)), None)
    return _OWN_NETWORKS if users else None


def _known(name: str) -> str:
    try:
        return one_of("claim", name, catalog())
    except InputError as error:  # the list is too long for one message
        hint = str(error).partition("Choose from")[0]
        raise InputError(
            f"{hint}`widelimit claims` lists them; a file of claims ends in .py"
        ) from None


def error_rate(claim: Claim) -> float:
    """The headline claims share half of a run's rate, and the other statistical ones the rest.

    It is split over the whole catalogue, so that a claim's evidence is the same when it runs alone.
    """
    peers = [other for other in catalog().values() if other.is_headline == claim.is_headline]
    if not claim.is_headline:
        peers = [other for other in peers if "statistical" in other.methods]
    return decide.FALSE_REFUTATION_RATE / 2 / max(len(peers), 1)


def _examine(claim: Claim, examiners: Sequence[Examiner], *, users: bool) -> ClaimResult:
    start = time.perf_counter()
    findings = Findings()
    crash = None
    changes: dict[str, list[Change]] = {}
    for examiner in examiners:
        examiner.error_rate = error_rate(claim) / len(examiners)
        name = examiner.examined.name if claim.is_headline else ""
        # A statement that should fail is examined where it is exact at every width.
        may_widen = claim.expected is Verdict.CONFIRMED and not claim.file
        look = examiner.settle if may_widen else examiner.attempt
        with examiner.bar.stage(f"{claim.id} ({name})" if name else claim.id):
            try:
                found = look(claim.examine)
            except Exception as error:
                if isinstance(error, InputError) and users and claim.objection:
                    raise  # the user's model or data is at fault
                place = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{Path(place.filename).name}, line {place.lineno}"
                crash = f"{type(error).__name__}: {error} ({where})"
                check = Check("crashed", claim.methods[0], Verdict.INCONCLUSIVE, detail=crash)
                found = Findings([check])
        findings += _labelled(found, name)
        changes[name] = found.changes
    if len(examiners) > 1:
        findings.changes = _merged(changes)
    return ClaimResult(claim, findings, time.perf_counter() - start, crash)


def _labelled(findings: Findings, name: str) -> Findings:
    evidence, controls = (
        [dataclasses.replace(check, network=name) for check in checks]
        for checks in (findings.evidence, findings.controls)
    )
    return Findings(evidence, controls, findings.changes)


def _merged(changes: dict[str, list[Change]]) -> list[Change]:
    """Each change once, with its effect on each network."""
    effects: dict[str, dict[str, str]] = {}
    for name, found in changes.items():
        for what, effect in found:
            effects.setdefault(what, {})[name] = effect
    return [Change(what, on_each(by_network)) for what, by_network in effects.items()]
