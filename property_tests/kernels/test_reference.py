import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.runtime import dense_gram

from helpers import assert_close

CASES, ARCHITECTURES = (
    json.loads((Path(__file__).parents[1] / f"reference/{name}.json").read_text())
    for name in ("kernels", "architectures")
)
BY_SERIES = ("silu", "sigmoid", "softplus", "tanh")


def inputs_of(case):
    if "adjacency" in case:
        return [*map(wl.Graph, case["x"], case["adjacency"])]
    return [np.array(one) for one in case["x"]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.thinned
def test_reference_cases(case, backend):
    net, x = wl.Network.from_dict(case["model"]), case["x"]
    exact = not any(name in json.dumps(case["model"]) for name in BY_SERIES)
    assert_close(wl.nngp(net, x, backend=backend), case["nngp"], 1e-11 if exact else 1e-8)
    assert_close(wl.ntk(net, x, backend=backend), case["ntk"], 1e-6)
    single = wl.nngp(net, x, backend=backend, dtype="float32")
    assert single.dtype == np.float32
    assert_close(single, case["nngp"], 1e-5)


@pytest.mark.parametrize("case", ARCHITECTURES, ids=lambda case: case["name"])
@pytest.mark.thinned
def test_reference_architectures(case, backend):
    net, x = wl.Network.from_dict(case["model"]), inputs_of(case)
    standard = {"parameterization": "standard", "width": case["width"]} if "width" in case else {}
    assert_close(wl.ntk(net, x, backend=backend, **standard), case["ntk"], 1e-6)
    if "nngp" in case:  # gntk gives none
        assert_close(wl.nngp(net, x, backend=backend), case["nngp"], 1e-10)
        assert_close(wl.nngp(net, x, backend=backend, dtype="float32"), case["nngp"], 1e-5)


@pytest.mark.parametrize("case", CASES + ARCHITECTURES, ids=lambda case: case["name"])
def test_the_dense_executor_gives_the_reference_values(case):
    net, x = wl.Network.from_dict(case["model"]), inputs_of(case)
    exact = not any(name in json.dumps(case["model"]) for name in BY_SERIES)
    if "nngp" in case:
        assert_close(dense_gram.kernel(net, x), case["nngp"], 1e-10 if exact else 1e-8)
    tangent = dense_gram.kernel(net, x, tangent=True, standard_width=case.get("width"))
    assert_close(tangent, case["ntk"], 1e-6)
