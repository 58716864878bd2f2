"""Examine claims on subjects, and collect the verdicts."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from widelimit.kernels import devices, machine
from widelimit.kernels.errors import InputError, one_of, whole_number
from widelimit.kernels.inputs import Array
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.verify import decide
from widelimit.verify.catalog import catalog
from widelimit.verify.claim import Claim, Findings, Verdict
from widelimit.verify.effort import EFFORTS
from widelimit.verify.lab import Lab
from widelimit.verify.subjects import Subject, subjects


@dataclass(frozen=True)
class Outcome:
    claim: Claim
    findings: Findings
    seconds: float

    @property
    def verdict(self) -> Verdict:
        return decide.conclude(self.findings)


@dataclass(frozen=True)
class Report:
    seed: int
    effort: str
    backend: str
    subjects: list[Subject]
    outcomes: list[Outcome]
    skipped: dict[str, str]  # why each claim that does not apply does not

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
) -> Report:
    """Examine the named claims, or all that apply."""
    named = {one_of("claim", name, catalog()) for name in ids}
    settings = EFFORTS[one_of("effort", effort, EFFORTS)]
    seed, resolved = whole_number("seed", seed, least=0), devices.resolve(backend)
    chosen = subjects(model, data, seed)

    claims, skipped = [], {}
    for claim in catalog().values():
        if claim.id in named or not named:
            reason = next(filter(None, map(claim.objection, chosen)), None)
            if reason and named:
                raise InputError(f"{claim.id} does not apply: {reason}")
            if reason:
                skipped[claim.id] = reason
            else:
                claims.append(claim)
    if not claims:
        raise InputError(f"no claim applies: {'; '.join(dict.fromkeys(skipped.values()))}")

    # Shared over the whole catalogue, so that a claim's evidence is the same when it runs alone.
    error_rate = decide.FALSE_REFUTATION_RATE / (len(catalog()) * len(chosen))
    outcomes = []
    bar = Progress("", len(claims) * len(chosen), show=progress, delay=0)
    with machine.using(threads), bar:
        labs = [Lab(subject, settings, seed, backend, error_rate, bar) for subject in chosen]
        for claim in claims:
            start, findings = time.perf_counter(), Findings()
            for lab in labs:
                with bar.stage(f"{claim.id} ({lab.subject.name})"):
                    findings += _labelled(lab.settle(claim.examine), lab.subject)
            outcomes.append(Outcome(claim, findings, time.perf_counter() - start))
    return Report(seed, settings.name, resolved, chosen, outcomes, skipped)


def _labelled(findings: Findings, subject: Subject) -> Findings:
    evidence, controls = (
        [dataclasses.replace(check, network=subject.name) for check in checks]
        for checks in (findings.evidence, findings.controls)
    )
    return Findings(evidence, controls)
