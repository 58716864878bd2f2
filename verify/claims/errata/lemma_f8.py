"""The exponential tail bound has a factor n too many."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import sympy as sp

from widelimit.verify.claims.errata import sections
from widelimit.verify.engine import decide, tails
from widelimit.verify.engine.claim import Check, Claim, Curves, Erratum, Findings, Series, Verdict
from widelimit.verify.engine.statistical_tests import Examiner

# Eq. 117 gives E|X|^p <= (2 kappa p)^p <= p! (2 e kappa)^p, and Bernstein's inequality then this c.
_GENERAL_C = 1 / (8 * math.e**2)
# That leaves the bound above 1 nearly everywhere. For ReLU, E exp(t X) = (1 + (1 - 2t)^(-1/2)) / 2,
# and with it Chernoff's bound holds at every n for c up to 0.53.
_RELU_C = 1 / 2
_WIDE = (10**2, 10**4, 10**6)
# (n, epsilon) on each side of epsilon = 2 kappa. From there -log P is 40 or more, so that the
# factors in front of the exponential move its powers by about 0.1 at most.
_REGIMES = {"small epsilon": (250_000, 0.02), "large epsilon": (4, 50.0)}
_POWER_MARGIN = 0.2

_Exponent: TypeAlias = Callable[[int, float], float]  # of n and epsilon / (2 kappa), without c


def _printed_exponent(n: int, scaled: float) -> float:
    return min(n**2 * scaled**2, n * scaled)


def _corrected_exponent(n: int, scaled: float) -> float:
    return min(n * scaled**2, n * scaled)


def _bound(exponent: _Exponent, c: float, n: int, deviation: float) -> float:
    return 2 * math.exp(-c * exponent(n, deviation / (2 * tails.KAPPA)))


def _holds(name: str, exponent: _Exponent, c: float) -> Check:
    """On the points at which the bound says something, since it is below 1."""
    grid = itertools.product(tails.WIDTHS, tails.DEVIATIONS)
    points = [point for point in grid if _bound(exponent, c, *point) < 1]
    exact = np.array([tails.probability(*point) for point in points])
    bounds = np.array([_bound(exponent, c, *point) for point in points])
    ratios = exact / np.maximum(bounds, np.finfo(float).tiny)
    detail = (
        f"{tails.SET_UP}; c = {c:.2g}; {len(points)} pairs of n and epsilon with a bound below 1"
    )
    return decide.bounded(name, ratios, detail)


def _has_the_powers(name: str, exponent: _Exponent, regime: str) -> Check:
    """A constant can hide a wrong power on any grid, so this doubles n, and then epsilon."""

    def constant(n: int, deviation: float) -> float:
        """The c at which the bound would be the probability."""
        exact = -math.log(tails.probability(n, deviation) / 2)
        return exact / exponent(n, deviation / (2 * tails.KAPPA))

    n, deviation = _REGIMES[regime]
    doubled = np.array([constant(2 * n, deviation), constant(n, 2 * deviation)])
    gap = np.abs(np.log2(doubled / constant(n, deviation))).max()
    detail = f"{tails.SET_UP}; from n = {n:,} and epsilon = {deviation:g}"
    return decide.between(f"{regime}: {name}", gap, (0, _POWER_MARGIN), detail)


def _corrected(_: Examiner) -> Findings:
    small, large = _REGIMES
    powers = "exact powers of n and epsilon - the exponent's"
    evidence = [
        _holds("probability / bound", _corrected_exponent, _RELU_C),
        *(_has_the_powers(powers, _corrected_exponent, regime) for regime in _REGIMES),
    ]
    controls = [
        _holds("the bound with twice the c", _corrected_exponent, 2 * _RELU_C),
        _has_the_powers("the exponent as printed", _printed_exponent, small),
        _has_the_powers("n epsilon^1.5", lambda n, scaled: n * scaled**1.5, small),
        _has_the_powers("n epsilon^1.5", lambda n, scaled: n * scaled**1.5, large),
        _has_the_powers("n^1.5 epsilon", lambda n, scaled: n**1.5 * scaled, large),
    ]
    return Findings(evidence, controls)


def _along_the_central_limit() -> Check:
    exact = np.array([tails.probability(n, n**-0.5) for n in _WIDE])
    bounds = np.array([_bound(_printed_exponent, _GENERAL_C, n, n**-0.5) for n in _WIDE])
    detail = f"{tails.SET_UP}; epsilon = 1/sqrt(n), up to n = {_WIDE[-1]:,}"
    series = [Series("exact", _WIDE, exact), Series("the bound", _WIDE, bounds, line=True)]
    plot = Curves("n, with epsilon = 1/sqrt(n)", "probability", series, logarithmic=True)
    check = decide.bounded("probability / bound", exact / bounds, detail)
    return dataclasses.replace(check, plot=plot)


def _as_printed(_: Examiner) -> Findings:
    """At epsilon = 1/sqrt(n), the central limit theorem keeps the probability from 0."""
    n, c, kappa = sp.symbols("n c kappa", positive=True)
    scaled = 1 / sp.sqrt(n) / (2 * kappa)
    limits = [
        sp.limit(2 * sp.exp(-c * branch), n, sp.oo) for branch in (n**2 * scaled**2, n * scaled)
    ]
    probability = sp.erfc(1 / sp.sqrt(2 * sp.Rational(tails.VARIANCE)))
    name = f"the bound stays above the probability's limit, {float(probability):.4f}"
    proof = decide.holds(name, sp.Max(*limits) >= probability, "for any c and kappa")
    return Findings([proof, _along_the_central_limit()])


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
    examine=_corrected,
)
