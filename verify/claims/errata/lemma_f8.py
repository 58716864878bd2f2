"""The exponential tail bound has a factor n too many."""

import dataclasses
import itertools
import math

import numpy as np
import sympy as sp

from widelimit.verify import decide, tails
from widelimit.verify.claim import Check, Claim, Curves, Erratum, Findings, Series, Verdict
from widelimit.verify.claims.errata import sections
from widelimit.verify.lab import Lab

# Eq. 117 gives E|X|^p <= (2 kappa p)^p <= p! (2 e kappa)^p, and Bernstein's inequality then this c.
_C = 1 / (8 * math.e**2)
_WIDE = (10**2, 10**4, 10**6)


def _bound(n: int, deviation: float, power: int) -> float:
    scaled = deviation / (2 * tails.KAPPA)
    return 2 * math.exp(-_C * min(n**power * scaled**2, n * scaled))


def _holds(name: str, power: int) -> Check:
    grid = [*itertools.product(tails.WIDTHS, tails.DEVIATIONS), *((n, n**-0.5) for n in _WIDE)]
    found = np.array([(tails.probability(*point), _bound(*point, power)) for point in grid])
    ratios = found[:, 0] / np.maximum(found[:, 1], np.finfo(float).tiny)
    check = decide.bounded(name, ratios, f"{tails.SET_UP}; {len(grid)} pairs of n and epsilon")
    exact, bound = found[-len(_WIDE) :].T
    series = [Series("exact", _WIDE, exact), Series("the bound", _WIDE, bound, line=True)]
    return dataclasses.replace(
        check, plot=Curves("n, with epsilon = 1/sqrt(n)", "probability", series, True)
    )


def _as_printed(_: Lab) -> Findings:
    """At epsilon = 1/sqrt(n), the central limit theorem keeps the probability from 0."""
    n, c, kappa = sp.symbols("n c kappa", positive=True)
    scaled = 1 / sp.sqrt(n) / (2 * kappa)
    limits = [
        sp.limit(2 * sp.exp(-c * branch), n, sp.oo) for branch in (n**2 * scaled**2, n * scaled)
    ]
    probability = sp.erfc(1 / sp.sqrt(2 * sp.Rational(tails.VARIANCE)))
    name = f"the bound stays above the probability's limit, {float(probability):.4f}"
    proof = decide.holds(name, sp.Max(*limits) >= probability, "for any c and kappa")
    return Findings([proof, _holds("probability / bound", 2)])


AS_PRINTED = Claim(
    id="lemma-f8-as-printed",
    section=sections.PROOFS,
    order=245,
    source="Novak et al. 2019, Lemma F.8, Eq. 115 and 118",
    statement="With a linear envelope, one layer's kernel has tails whose exponent grows as the "
    "smaller of n^2 epsilon^2 and n epsilon.",
    formula=r"\rho_n = 2 \exp(-c \min\{n^2 \epsilon^2 / (2\kappa)^2,\ n \epsilon / (2\kappa)\})",
    methods=("symbolic", "exact"),
    examine=_as_printed,
    expected=Verdict.REFUTED,
    erratum=Erratum(
        "substantive",
        "At epsilon = 1/sqrt(n) the bound tends to 0 and the probability does not, so no constants "
        "repair it. Bernstein's inequality has n, not n^2. The main theorem uses Chebyshev's bound "
        "and never this one.",
    ),
)
CORRECTED = Claim(
    id="lemma-f8-corrected",
    section=sections.PROOFS,
    order=250,
    source="Novak et al. 2019, Lemma F.8, corrected",
    statement="With a linear envelope, one layer's kernel has tails whose exponent grows as the "
    "smaller of n epsilon^2 and n epsilon.",
    formula=r"\rho_n = 2 \exp(-c \min\{n \epsilon^2 / (2\kappa)^2,\ n \epsilon / (2\kappa)\})",
    methods=("exact",),
    examine=lambda _: Findings([_holds("probability / bound", 1)], [_holds("with n^2", 2)]),
)
