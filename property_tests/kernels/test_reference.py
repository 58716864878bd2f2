import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close

CASES = json.loads((Path(__file__).parents[1] / "reference/kernels.json").read_text())
BY_SERIES = ("silu", "sigmoid", "softplus", "tanh")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_cases(case, backend):
    net, x = wl.Network.from_dict(case["model"]), case["x"]
    exact = not any(name in json.dumps(case["model"]) for name in BY_SERIES)
    assert_close(wl.nngp(net, x, backend=backend), case["nngp"], 1e-11 if exact else 1e-8)
    assert_close(wl.ntk(net, x, backend=backend), case["ntk"], 1e-6)
    single = wl.nngp(net, x, backend=backend, dtype="float32")
    assert single.dtype == np.float32
    assert_close(single, case["nngp"], 1e-5)
