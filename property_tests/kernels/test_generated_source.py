"""The source that users read."""

import ast

import pytest

import widelimit as wl

from helpers import EVERY_LAYER, normal


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_python_source_names_every_layer(backend):
    source = wl.generated_source(EVERY_LAYER, normal(3, 5, 2), backend=backend, ntk=True)
    names = [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    steps = [name for name in names if name.startswith("step")]
    assert len(set(steps)) == len(steps) > 10
    assert "layer 2.1 (relu): K' = step" in source


def test_the_numpy_source_runs():
    module = {}
    exec(wl.generated_source(wl.Network(wl.Dense()), [[1.0]], backend="numpy"), module)
    assert module["step1"](3.0, None, None, None, None, bias_var=1, weight_var=2) == 7
