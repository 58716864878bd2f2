"""The JSON report. Users store these, so a key once released keeps its meaning."""

import json
import math
import platform
from importlib import metadata
from typing import Any

from widelimit._version import __version__
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check
from widelimit.verify.report import summary
from widelimit.verify.suite.run import ClaimResult, Report

FORMAT = 1


def to_json(report: Report) -> str:
    document = {
        "format": FORMAT,
        "seed": report.seed,
        "effort": report.effort,
        "backend": report.backend,
        "inputs": report.inputs,
        "pixels": report.pixels,
        "versions": versions(),
        "false_refutation_rate": decide.FALSE_REFUTATION_RATE,
        "networks": {examined.name: examined.network.to_dict() for examined in report.subjects},
        "counts": {kind: n._asdict() for kind, n in summary.counts(report.outcomes).items()},
        "claims": list(map(_claim, report.outcomes)),
        "skipped": [{"id": name, "reason": reason} for name, reason in report.skipped.items()],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "widelimit": __version__}
    for name in ("numpy", "scipy", "sympy", "numba"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


def _claim(outcome: ClaimResult) -> dict[str, Any]:
    claim = outcome.claim
    findings = outcome.findings
    return {
        "id": claim.id,
        "source": claim.source,
        "section": claim.section,
        "statement": claim.statement,
        "methods": claim.methods,
        "calls": claim.calls,
        "identity": claim.is_identity,
        "verdict": outcome.verdict,
        "expected": claim.expected,
        "erratum": claim.erratum and claim.erratum._asdict(),
        "crash": outcome.crash,
        "changes": [change._asdict() for change in findings.changes],
        "evidence": [_check(check, verdict=check.verdict) for check in findings.evidence],
        "controls": [_check(check, caught=decide.caught(check)) for check in findings.controls],
        "seconds": round(outcome.seconds, 3),
    }


def _check(check: Check, **outcome: object) -> dict[str, Any]:
    return {
        "name": check.name,
        "network": check.network,
        "method": check.method,
        **outcome,
        "estimate": _number(check.estimate),
        "interval": check.interval and list(map(_number, check.interval)),
        "margin": check.margin and list(map(_number, check.margin)),
        "detail": check.detail,
    }


def _number(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
