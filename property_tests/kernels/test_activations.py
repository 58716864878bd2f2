import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import widelimit as wl

from helpers import fcn

# Written out again, so that a slip in the catalogue cannot hide on both sides.
FUNCTIONS = {"relu": lambda x: max(x, 0), "erf": math.erf}


def pair(k11, k22, correlation):
    """Two vectors whose input kernel has these variances and this correlation."""
    sine = math.sqrt((1 - correlation) * (1 + correlation))
    return np.sqrt([[2 * k11], [2 * k22]]) * [[1, 0], [correlation, sine]]


def by_quadrature(phi, k11, k22, correlation):
    """In polar coordinates, where a kink at 0 lies along fixed angles."""
    angle = math.acos(correlation)

    def along(alpha):
        a, b = math.sqrt(k11) * math.cos(alpha), math.sqrt(k22) * math.cos(alpha - angle)

        def integrand(r):
            return r * math.exp(-r * r / 2) * phi(a * r) * phi(b * r)

        return integrate.quad(integrand, 0, 12, epsabs=1e-13, epsrel=1e-12)[0]

    kinks = [
        (start + turn * math.pi / 2) % (2 * math.pi) for start in (0, angle) for turn in (1, 3)
    ]
    edges = sorted({0, *kinks, 2 * math.pi})
    pieces = itertools.pairwise(edges)
    return sum(integrate.quad(along, *ends, epsabs=1e-12)[0] for ends in pieces) / (2 * math.pi)


@pytest.mark.parametrize("name", FUNCTIONS)
@given(st.floats(0.01, 9), st.floats(0.01, 9), st.floats(-1, 1))
def test_closed_form_against_quadrature(name, k11, k22, correlation):
    kernel = wl.nngp(fcn(name), pair(k11, k22, correlation))
    expected = by_quadrature(FUNCTIONS[name], k11, k22, correlation)
    assert kernel[0, 1] == pytest.approx(expected, abs=1e-10)
