"""The source that users read."""

import ast
import itertools
import re

import numpy as np
import pytest
import sympy as sp

import widelimit as wl
from widelimit.kernels.backends.numba import runner as numba

from helpers import EVERY_LAYER, assert_close, normal

CALL = re.compile(r"^#   (.*): ([\w' ]+) = (step\d+)\((.*)\)$", re.MULTILINE)
TERM = re.compile(r"^# In (step\d+), left\[\d+\] = (.*); right", re.MULTILINE)


def functions_in(source):
    nodes = ast.parse(source).body
    return [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name.startswith("step")]


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_every_layer_calls_code_that_is_listed_once(backend):
    source = wl.generated_source(EVERY_LAYER, normal(3, 5, 2), backend=backend, ntk=True)
    calls = CALL.findall(source)
    layers = [
        *("1 (conv)", "2.1 (relu)", "2.2 (local)", "2 (residual)"),
        *("3 (layer_norm)", "4 (hard_tanh)", "5 (dropout)", "6 (avg_pool)", "7 (global_avg_pool)"),
        *("8 (dense)", "9 (tanh)", "10 (dense)", "11 (gelu)"),
    ]
    written = [
        (label, {target.rstrip("'") for _, target, _, _ in own} & {"K", "NTK"})
        for label, own in itertools.groupby(calls, lambda call: call[0])
    ]
    labels = ["the input", *(f"layer {layer}" for layer in layers)]
    assert written == [(label, {"K", "NTK"}) for label in labels]
    called = list(dict.fromkeys(name for _, _, name, _ in calls))
    assert [function.name for function in functions_in(source)] == called


def test_the_numba_source_is_the_code_that_runs(monkeypatch):
    x, loaded, load = normal(3, 5, 2), [], numba.load
    source = wl.generated_source(EVERY_LAYER, x, backend="numba")
    monkeypatch.setattr(numba, "load", lambda text: loaded.append(text) or load(text))
    wl.nngp(EVERY_LAYER, x, backend="numba")

    def bodies(text):
        return {ast.unparse(function.body) for function in functions_in(text)}

    assert bodies(source) <= bodies("\n".join(loaded))
    assert len(bodies(source)) == len(functions_in(source))


def test_a_reader_who_follows_the_numpy_source_gets_the_kernels():
    """Only the text is used: its steps in order, on the pairs (x, x), (y, y) and (x, y)."""
    layers = wl.Dense(weight_var=2, bias_var=0.5), wl.Activation("relu"), wl.Dense(weight_var=3)
    x = np.array([[1.0, 2.0], [-2.0, 0.5]])
    source, module = wl.generated_source(wl.Network(*layers), x, backend="numpy", ntk=True), {}
    exec(source, module)
    held = {"K": (x @ x.T / 2)[[0, 1, 0], [0, 1, 1]], "NTK": np.zeros(3)}
    for _, target, name, listed in CALL.findall(source):
        first, *rest = listed.split(", ")
        named = dict(argument.split("=") for argument in rest)
        other = held.get(named.pop("other", None))
        terms = [
            sp.lambdify("k11", sp.S(term)) for step, term in TERM.findall(source) if step == name
        ]
        left, right = ([f(held["K"][side]) for f in terms] for side in ([0, 1, 0], [0, 1, 1]))
        constants = {key: float(value) for key, value in named.items()}
        held[target] = module[name](held[first], None, other, left, right, **constants)

    k11, k22, k12 = 5.5, 4.75, -0.5
    angle = np.arccos(k12 / np.sqrt(k11 * k22))
    nngp = 3 * np.sqrt(k11 * k22) * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / (2 * np.pi)
    ntk = nngp + 3 * k12 * (np.pi - angle) / (2 * np.pi)
    assert_close(held["K"], [1.5 * k11, 1.5 * k22, nngp], 1e-14)
    assert_close(held["NTK"], [3 * k11, 3 * k22, ntk], 1e-14)


def test_the_numpy_source_runs():
    module = {}
    exec(wl.generated_source(wl.Network(wl.Dense()), [[1.0]], backend="numpy"), module)
    assert module["step1"](3.0, None, None, None, None, bias_var=1, weight_var=2) == 7


def test_the_guide_to_the_compiler_quotes_what_is_printed(request, capsys):
    page = (request.config.rootpath / "docs/compiler.md").read_text()
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    output = capsys.readouterr().out + wl.generated_source(names["net"], names["x"])
    quoted = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(quoted) > 20
    assert [line for line in quoted if line not in output] == []
