"""Bugs in the inducing posterior. Each leaves a plausible result, and the claim must catch it."""

import numpy as np
import pytest

from widelimit.kernels.inference import inducing, inducing_sums
from widelimit.kernels.inference.inducing_sums import Projection, Sums
from widelimit.kernels.inference.training_rows import TrainingRows

from planting import assert_caught, changed_result, replaced

PLANTED = {
    "the bound forgets the missed trace": changed_result(
        inducing,
        "_solved",
        lambda found, _, sums, y, *rest: (
            found[0],
            found[1] + y.shape[1] * sums.missed / (2 * found[0].noise_var),
        ),
    ),
    "the variance takes the inducing values for known": changed_result(
        inducing, "InducingSystem", lambda system, *_: system._replace(shift=0)
    ),
    "a block's targets replace those before it": changed_result(
        Sums, "plus", lambda total, _, last: total._replace(projected=last.projected)
    ),
    "the last of several blocks is lost": changed_result(
        TrainingRows, "blocks", lambda blocks, *_: iter([*blocks][:2])
    ),
    "the trace is of the inducing inputs alone": changed_result(
        Sums, "plus", lambda total, first, _: total._replace(trace=first.trace)
    ),
    "a block shares dropout masks with the inducing points": changed_result(
        Projection, "_sides", lambda sides, *_: (sides[0]._replace(first=1), sides[1])
    ),
    "the labelled pixels are taken for each input's first": changed_result(
        TrainingRows,
        "of",
        lambda rows, *_: rows._replace(
            offsets=np.arange(len(rows.y)) - np.searchsorted(rows.owners, rows.owners)
        ),
    ),
    "weak inducing points are dropped": replaced(inducing_sums, "_ROUNDINGS", 1e14),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_claim_catches(bug, monkeypatch):
    assert_caught(PLANTED[bug], "inducing-posterior-matches-titsias", monkeypatch)
