"""Bugs in the series of long jobs, and in the kinks' closed form, which a claim must catch."""

import numpy as np
import pytest

from widelimit.kernels.expectations import activation_maps, angle_series, kinks
from widelimit.kernels.runtime import kept
from widelimit.kernels.support.formulas import bilinear_forms

from planting import assert_caught, changed_result, replaced

LONG_JOBS, NAMED = "long-jobs-match-quadrature", "named-activations-match-quadrature"


def _with_the_bulk_alone(patch):
    steps = angle_series._steps
    patch.setattr(angle_series, "_steps", lambda function, fits: steps(function, fits)[:-2])


def _with_another_squeeze(patch):
    steps = angle_series._steps

    def squeezed(function, fits):
        return steps(function, [fit._replace(squeeze=fit.squeeze - 1e-9) for fit in fits])

    patch.setattr(angle_series, "_steps", squeezed)


PLANTED = {
    "an outlier's own fit is left out": (_with_the_bulk_alone, LONG_JOBS),
    "the angle is squeezed by another factor than was fitted": (_with_another_squeeze, LONG_JOBS),
    "the polynomials are rounded to float32": (
        changed_result(bilinear_forms, "packed", lambda found, *_: np.float32(found).tolist()),
        LONG_JOBS,
    ),
    "two kinks meet one way only": (replaced(kinks, "_both_ways", lambda formula: formula), NAMED),
    "the orthant's series is cut short": (replaced(kinks, "_LAGUERRE_TERMS", 8), NAMED),
}


@pytest.fixture(autouse=True)
def _fresh_maps():
    def forget():
        for cached in (activation_maps._choose, kinks._formula, kinks._arctangent_series):
            cached.cache_clear()
        kept.forget()

    forget()
    yield
    forget()


@pytest.mark.parametrize("bug", PLANTED)
def test_a_claim_catches(bug, monkeypatch):
    assert_caught(*PLANTED[bug], monkeypatch)
