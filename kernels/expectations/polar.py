"""E[u^m sign(u) v^n sign(v)] in polar coordinates, after Cho and Saul (2009).

With u = sqrt(k11) r sin(psi) and v = sqrt(k22) r sin(psi - theta), where cos(theta) is the
correlation, the radius separates, and the two signs differ only for psi in (0, theta), modulo pi.
"""

import sympy as sp

from widelimit.kernels.expectations.terms import Terms, combined
from widelimit.kernels.support.formulas.rules import k11, k12, k22

_angle, _sine, _cosine = sp.symbols("angle sine cosine")


def expectation(m: int, n: int) -> Terms:
    """E[u^m sign(u) v^n sign(v)], in k11, k12 and k22."""
    if (m + n) % 2:
        return {}
    radial = 2 ** ((m + n) // 2) * sp.factorial((m + n) // 2)
    angular = sp.S.Zero
    for j in range(n + 1):  # sin(psi - theta)^n, by the binomial theorem
        wedge = _integral(m + n - j, j)
        half_turn = wedge.subs({_angle: sp.pi, _sine: 0, _cosine: -1})
        angular += sp.binomial(n, j) * _cosine ** (n - j) * (-_sine) ** j * (half_turn - 2 * wedge)
    angular = sp.rem(angular.expand(), _sine**2 + _cosine**2 - 1, _sine).expand()

    correlation = k12 / (sp.sqrt(k11) * sp.sqrt(k22))
    at = {_angle: sp.acos(correlation), _sine: sp.sqrt(1 - correlation**2), _cosine: correlation}
    scale = radial / sp.pi * sp.sqrt(k11) ** m * sp.sqrt(k22) ** n
    one = {sp.S.One: sp.S.One}
    return combined((scale * term.xreplace(at), one) for term in sp.Add.make_args(angular))


def _integral(p: int, q: int) -> sp.Expr:
    """The integral of sin^p cos^q from 0 to the angle, by parts."""
    if p == q == 0:
        return _angle
    if p == 0:
        return (_sine * _cosine ** (q - 1) + (q - 1) * _integral(0, q - 2)) / q
    if p == 1:
        return (1 - _cosine ** (q + 1)) / (q + 1)
    return ((p - 1) * _integral(p - 2, q) - _sine ** (p - 1) * _cosine ** (q + 1)) / (p + q)
