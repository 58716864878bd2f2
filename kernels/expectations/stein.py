"""E[f(u) g(v)] for two atoms, by three facts about Gaussians.

1. An exponential or Gaussian factor only moves and rescales the density. For an imaginary rate
   this is the characteristic function.
2. Stein's lemma, E[u F] = E[u] E[F] + Var(u) E[dF/du] + Cov(u, v) E[dF/dv], lowers a power. On
   polynomials it gives the Gaussian moments; on erf it leaves a Gaussian factor, for fact 1.
3. Price's theorem, d/dCov(u, v) E[f g] = E[f' g'], gives E[erf erf] by fact 1 and one integral.
"""

import functools
from typing import NamedTuple

import sympy as sp

from widelimit.kernels.expectations.atoms import Atom, NoClosedFormError
from widelimit.kernels.expectations.terms import Terms, combined, root
from widelimit.kernels.support.formulas.rules import k11, k12, k22


class _Gaussian(NamedTuple):
    """The law of (u, v). Methods act on u; `swapped` reaches v."""

    mean_u: sp.Expr
    mean_v: sp.Expr
    uu: sp.Expr
    uv: sp.Expr
    vv: sp.Expr

    def swapped(self) -> "_Gaussian":
        return _Gaussian(self.mean_v, self.mean_u, self.vv, self.uv, self.uu)

    def tilted(self, rate: sp.Expr) -> tuple[sp.Expr, "_Gaussian"]:
        """The density times exp(rate u), as a constant times another Gaussian density."""
        mean_u, mean_v, uu, uv, _ = self
        moved = self._replace(mean_u=mean_u + rate * uu, mean_v=mean_v + rate * uv)
        return sp.exp(sp.cancel(rate * mean_u + rate**2 * uu / 2)), moved

    def observed(self, noise: sp.Expr) -> tuple[sp.Expr, "_Gaussian"]:
        """The same for the factor N(u; 0, noise), which for no noise is a delta function."""
        mean_u, mean_v, uu, uv, vv = self
        total = uu + noise
        weight = sp.exp(sp.cancel(-(mean_u**2) / (2 * total))) / root(2 * sp.pi * total)
        means = (mean_u * noise, mean_v * total - mean_u * uv)
        covariances = (uu * noise, uv * noise, vv * total - uv**2)
        return weight, _Gaussian(*(sp.cancel(n / total) for n in (*means, *covariances)))


def expectation(f: Atom, g: Atom) -> Terms:
    """E[f(u) g(v)], in k11, k12 and k22.

    Raises:
        NoClosedFormError: If it needs the bivariate normal distribution function.
    """
    weight = sp.S.One
    law = _Gaussian(sp.S.Zero, sp.S.Zero, k11, k12, k22)
    for atom in (f, g):
        if atom.curvature != 0:
            factor, law = law.observed(1 / (2 * atom.curvature))
            weight *= factor * root(sp.pi / atom.curvature)
        factor, law = law.tilted(atom.rate)
        weight *= factor
        law = law.swapped()
    return combined([(weight, _moment(law, f.power, g.power, f.blur, g.blur))])


@functools.lru_cache(4096)
def _moment(law: _Gaussian, m: int, n: int, s: sp.Expr | None, t: sp.Expr | None) -> Terms:
    """E[u^m v^n erf(u / sqrt(2 s)) erf(v / sqrt(2 t))]. A blur of None leaves its erf out."""
    if m == 0:
        return _moment(law.swapped(), n, m, t, s) if n else _without_powers(law, s, t)
    m -= 1
    parts = [(law.mean_u, _moment(law, m, n, s, t))] if law.mean_u != 0 else []
    if m:
        parts.append((m * law.uu, _moment(law, m - 1, n, s, t)))
    if n:
        parts.append((n * law.uv, _moment(law, m, n - 1, s, t)))
    # The derivative of erf(u / sqrt(2 s)) is 2 N(u; 0, s).
    if s is not None and law.uu != 0:
        weight, given = law.observed(s)
        parts.append((2 * law.uu * weight, _moment(given, m, n, None, t)))
    if t is not None and law.uv != 0:
        weight, given = law.swapped().observed(t)
        parts.append((2 * law.uv * weight, _moment(given.swapped(), m, n, s, None)))
    return combined(parts)


def _without_powers(law: _Gaussian, s: sp.Expr | None, t: sp.Expr | None) -> Terms:
    if s is None:
        return {sp.S.One: sp.S.One} if t is None else _without_powers(law.swapped(), t, s)
    if t is None:
        score = sp.factor(law.mean_u) / root(2 * (law.uu + s))
        value = sp.erf(score) if (score / sp.I).has(sp.I) else sp.I * sp.erfi(score / sp.I)
    elif law.mean_u == law.mean_v == 0:
        # E[f' g'] is (2/pi) / sqrt((uu + s)(vv + t) - uv^2), and E[f g] is 0 at uv = 0.
        value = 2 / sp.pi * sp.asin(sp.factor(law.uv) / root(law.uu + s) / root(law.vv + t))
    else:
        raise NoClosedFormError("its expectation needs the bivariate normal distribution function")
    return combined([(value, {sp.S.One: sp.S.One})])
