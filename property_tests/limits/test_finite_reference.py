"""Finite networks tend to the reference kernels, which neither side of this package computed."""

import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.limits.networks.channels import width_step
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling.ensemble import Ensemble

from helpers import z_limit

CASES = json.loads((Path(__file__).parents[1] / "reference/architectures.json").read_text())
ARRAYS = [case for case in CASES if len({np.shape(one) for one in case["x"]}) == 1]
WIDTH = 16
DRAWS = 256


def inputs_of(case):
    return [*map(wl.Graph, case["x"], case["adjacency"])] if "adjacency" in case else case["x"]


def assert_near(mean, stderr, expected):
    """2 K_2n - K_n has no bias of order 1/n. The allowance is for that of order 1/n^2."""
    allowed = z_limit(2 * len(CASES) * mean.size) * stderr + 10 / WIDTH**2 * np.max(expected)
    assert (np.abs(mean - expected) <= allowed).all()


@pytest.mark.parametrize(
    ("case", "kernel"),
    [(case, "nngp") for case in CASES if "nngp" in case]
    + [(case, "ntk") for case in CASES if case not in ARRAYS and "width" not in case],
    ids=lambda value: value if isinstance(value, str) else value["name"],
)
def test_monte_carlo(case, kernel):
    net = wl.Network.from_dict(case["model"])
    width = WIDTH + -WIDTH % width_step(net)
    keys = {"width": width, "draws": 2 * DRAWS, "seed": 0, "kernel": kernel}
    found = wl.monte_carlo(net, inputs_of(case), remove_bias="extrapolation", **keys)
    assert_near(found.mean, found.stderr, case[kernel])


@pytest.mark.parametrize("case", ARRAYS, ids=lambda case: case["name"])
def test_the_finite_ntk(case):
    net, x = wl.Network.from_dict(case["model"]), np.array(case["x"])

    def tangents(width):
        network = FiniteNetwork(net, x.shape[1:], width)
        keys = {"statistics": None, "tangent": True, "nominal_width": case.get("width")}
        return Ensemble(network, x, seed=width, **keys).first(DRAWS).tangents

    width = WIDTH + -WIDTH % width_step(net)
    extrapolated = 2 * tangents(2 * width) - tangents(width)
    stderr = extrapolated.std(axis=0, ddof=1) / np.sqrt(DRAWS)
    assert_near(extrapolated.mean(axis=0), stderr, case["ntk"])
