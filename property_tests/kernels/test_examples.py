"""The example models for sequences and graphs, against a plain recursion."""

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close, edited, normal
from plain_recursion import PlainRecursion


def without_gelu(table):
    """The plain recursion has only ReLU and erf."""
    return {"type": "erf"} if table["type"] == "gelu" else table


@pytest.mark.parametrize("name", ["transformer", "rnn", "gnn"])
def test_the_examples(name, backend, request):
    net = edited(wl.load_model(request.config.rootpath / f"examples/{name}.toml"), without_gelu)
    features = np.split(normal(7, 2), [3, 4])
    paths = [np.eye(len(each), k=1) + np.eye(len(each), k=-1) for each in features]
    x = list(map(wl.Graph, features, paths)) if name == "gnn" else features
    _, tangent = PlainRecursion(features, paths).kernels(net.to_dict()["layers"])
    assert_close(wl.ntk(net, x, backend=backend), tangent, 1e-6)
