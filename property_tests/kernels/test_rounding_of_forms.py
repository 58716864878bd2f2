"""A closed form that is respelt to cancel less keeps its value."""

import pytest
import sympy as sp

from widelimit.kernels.expectations import rounding
from widelimit.kernels.support.formulas.rules import k11, k12, k22


@pytest.mark.parametrize("covariance", [-0.9, 1e-3, 0.2, 0.9])
def test_both_spellings_of_the_sines_kernel_are_equal(covariance):
    exponent = -(k11 + k22) / 2
    form = sp.exp(exponent + k12) / 2 - sp.exp(exponent - k12) / 2
    at = {k11: 1.0, k22: 2.0, k12: covariance}
    _, respelt = rounding.spellings(form)
    assert float(respelt.subs(at)) == pytest.approx(float(form.subs(at)), rel=1e-11)
