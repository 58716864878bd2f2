import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close

CASES = json.loads((Path(__file__).parents[1] / "reference/kernels.json").read_text())
CORE = [case for case in CASES if case["group"] == "core"]


@pytest.mark.parametrize("case", CORE, ids=lambda case: case["name"])
def test_core_cases(case, backend):
    net = wl.Network.from_dict(case["model"])
    assert_close(wl.nngp(net, case["x"], backend=backend), case["nngp"], 1e-11)
    single = wl.nngp(net, case["x"], backend=backend, dtype="float32")
    assert single.dtype == np.float32
    assert_close(single, case["nngp"], 1e-5)
