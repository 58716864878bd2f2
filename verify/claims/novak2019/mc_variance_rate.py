"""The variance of `monte_carlo` is proportional to 1/(M n), and is the one that it reports.

Variances are summed over the kernel's entries, each relative to the limit's diagonal (Eq. 126).
"""

import dataclasses

from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.claims.novak2019.mc_variance import in_draws, in_width
from widelimit.verify.claims.novak2019.mc_variance.in_draws import MANY, scatter_name, stderr_name
from widelimit.verify.claims.novak2019.mc_variance.in_width import EXPONENT
from widelimit.verify.engine import changes, decide, experiments, in_words
from widelimit.verify.engine.claim import Claim, Findings, Verdict
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner


def examine(examiner: Examiner) -> Findings:
    changed = changes.to_run_on(examiner.examined, examiner.backend, examiner.x.shape[1:-1])
    return changed + examiner.attempt(_finite)


def _finite(examiner: Examiner) -> Findings:
    network = examiner.examined.fitted(examiner.x.shape[1:-1]).network
    limit = examiner.limit(network)
    ladder = examiner.ladder(network, limit)
    # The law in M is exact at every width, so a second look takes more networks, not wider ones.
    narrowest = Rung.of(network, ladder[0].width // examiner.widening)
    narrowest = dataclasses.replace(narrowest, explicit=ladder[0].explicit)
    findings, drawn = in_draws.examine(examiner, narrowest, limit)
    if decide.conclude(findings) is Verdict.REFUTED:
        return findings
    return findings + examiner.attempt(lambda _: in_width.examine(examiner, ladder, limit, drawn))


def _confirmed(findings: Findings) -> str:
    return (
        "The Monte Carlo kernel's variance falls as 1/(Mn): over seeds, that of "
        f"{MANY:,} networks is {in_words.each(findings, scatter_name(MANY), '.2f')} times "
        f"what 1/M predicts, and its exponent in the width n is "
        f"{in_words.each(findings, EXPONENT, '.2f')}. The standard error that it reports is "
        f"{in_words.each(findings, stderr_name(MANY), '.2f')} times the true one."
    )


CLAIM = Claim(
    id="mc-variance-rate",
    order=2,
    source="Novak et al. 2019, Section 4, Eq. 21 and 126",
    section=sections.MONTE_CARLO,
    statement="The Monte Carlo kernel of M networks of width n has variance proportional to "
    "1/(Mn), so its error is nearly constant at constant Mn.",
    formula=r"\mathrm{Var}\, K_{n,M} \propto 1/(Mn)",
    methods=("statistical",),
    calls=("monte_carlo", "nngp"),
    in_words=in_words.by_verdict(
        "the Monte Carlo kernel has the variance that it reports, falling as 1/(Mn)", _confirmed
    ),
    objection=experiments.needs_hidden_layer,
    examine=examine,
)
