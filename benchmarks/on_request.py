"""Run one job each time that a line arrives, and print its seconds. See against_commit.py."""

import ast
import json
import sys
import timeit
from pathlib import Path

import numpy as np

import widelimit as wl

job = json.loads(Path(sys.argv[1]).read_text())
net = wl.Network.from_dict({"layers": job["layers"]})
inputs = [np.load(path).astype(job["dtype"]) for path in job["inputs"]]
options = {"dtype": job["dtype"], "progress": False}


def run():
    if "width" in job:
        keys = {key: job[key] for key in ("width", "draws", "weight_free")}
        return wl.monte_carlo(net, *inputs, seed=0, **keys, **options).mean
    return getattr(wl, job["kind"])(net, *inputs, backend="numba", **options)


def operations():
    """The arithmetic and the calls in the generated code, whatever its names."""
    if "width" in job:
        return "-"
    source = wl.generated_source(net, inputs[0][:2], dtype=job["dtype"], ntk=job["kind"] == "ntk")
    return sum(isinstance(node, ast.BinOp | ast.Call) for node in ast.walk(ast.parse(source)))


np.save(sys.argv[2], run())
print(operations(), flush=True)
for _ in sys.stdin:
    print(timeit.timeit(run, number=1), flush=True)
