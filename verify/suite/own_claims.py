"""Claims that users write in a file of their own."""

import dataclasses
import runpy
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from widelimit.kernels.support.errors import InputError, one_of, shown
from widelimit.verify.engine.claim import Check, Claim, Differences, Findings, Verdict
from widelimit.verify.engine.sequential import KernelCheck

if TYPE_CHECKING:
    from widelimit.verify.engine.statistical_tests import Examiner

_Examine = Callable[[int], KernelCheck | Sequence[KernelCheck]]


def claim(
    id: str,
    statement: str,
    *,
    expected: str = "confirmed",
    control: _Examine | None = None,
    source: str = "",
) -> Callable[[_Examine], Claim]:
    """Decorates a function of the seed, so that `widelimit verify FILE.py` examines it.

    The function returns a result of `check_kernel` or `check_sampler`, or a list of them.

    Args:
        id: What reports call the claim. No other may have it.
        statement: What it says, in a sentence.
        expected: "confirmed", or "refuted" for a statement that should fail. Any other verdict
            makes the command fail.
        control: Another such function, of something known to be false, which must be refuted.
        source: Where the statement is made. By default, the file's name.

    Returns:
        A decorator, which turns the function into the claim.
    """
    for name, text in {"id": id, "statement": statement}.items():
        if not (isinstance(text, str) and text.strip()):
            raise InputError(f"a claim's {name} must be text; got {shown(text)}")
    verdict = Verdict(one_of("expected verdict", expected, ("confirmed", "refuted")))

    def decorate(function: _Examine) -> Claim:
        def examine(examiner: "Examiner") -> Findings:
            evidence = _checks(function, examiner.seed)
            controls = _checks(control, examiner.seed) if control else []
            return Findings(evidence, controls)

        return Claim(
            id=id,
            source=str(source),
            statement=statement,
            formula="",
            methods=("statistical",),
            examine=examine,
            expected=verdict,
        )

    return decorate


def load(files: Sequence[str], taken: Collection[str]) -> list[Claim]:
    """Runs each file, as Python would, and collects the claims that it names."""
    claims: dict[str, Claim] = {}
    for file in files:
        try:
            names = runpy.run_path(file)
        except Exception as error:
            raise InputError(f"cannot run {file}: {type(error).__name__}: {error}") from None
        found = dict.fromkeys(value for value in names.values() if isinstance(value, Claim))
        if not found:
            raise InputError(
                f"{file} has no claims; decorate a function with widelimit.testing.claim"
            )
        for each in found:
            if each.id in taken or each.id in claims:
                raise InputError(f"{file}: there is another claim with the id {shown(each.id)}")
            claims[each.id] = dataclasses.replace(
                each, file=file, source=each.source or Path(file).name
            )
    return list(claims.values())


def _checks(function: _Examine, seed: int) -> list[Check]:
    returned = function(seed)
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not results or not all(isinstance(result, KernelCheck) for result in results):
        raise InputError(
            f"a claim must return results of check_kernel or check_sampler; got {shown(returned)}"
        )
    return [_check(result) for result in results if isinstance(result, KernelCheck)]


def _check(result: KernelCheck) -> Check:
    reach = np.nan_to_num(abs(result.difference) + result.radius)
    i, j = result.off[0] if result.off else np.unravel_index(reach.argmax(), reach.shape)
    value = float(result.difference[i, j])
    radius = float(result.radius[i, j])
    return Check(
        f"difference in K[{i}, {j}]",
        "statistical",
        Verdict(result.verdict),
        value,
        (value - radius, value + radius),
        (-result.tolerance, result.tolerance),
        f"{result.draws:,} networks; error rate {result.error_rate:g}. {result.detail}".strip(),
        plot=Differences(result.difference) if result.draws else None,
    )
