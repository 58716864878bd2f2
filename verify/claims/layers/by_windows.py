"""A layer that takes maxima has no exact kernel. It is held to the windows of one that has."""

import math

import numpy as np

from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Table
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Findings
from widelimit.verify.engine.statistical_tests import Examiner

_PIXELS = {1: (8,), 2: (5, 7)}


def examine(name: str, lab: Examiner) -> Findings:
    """Hold one type of layer to the windows of the type that its `largest_of` names."""
    generator = np.random.default_rng(lab.seed_for("inputs"))
    findings = Findings()
    for axes in cases.axes_of(name):
        # Negative, so that padding with zeros would show.
        x = -generator.uniform(1, 2, (2, *_PIXELS[axes], 1))
        tables = list(cases.tables(name, axes))
        worst = max(_difference(lab, table, table, x) for table in tables)
        check = f"{axes} pixel axes: the layer - each window's largest value"
        findings.evidence.append(decide.equal(check, worst, f"{len(tables)} sets of options"))
    for mistake, other in cases.mistakes(tables[-1]):
        findings.controls.append(decide.equal(mistake, _difference(lab, other, tables[-1], x), ""))
    return findings


def _difference(lab: Examiner, table: Table, windows_of: Table, x: Array) -> float:
    pixels = math.prod(x.shape[1:])
    lit_in_turn = np.eye(pixels).reshape(pixels, *x.shape[1:])
    averaging = windows_of | {"type": LAYER_TYPES[table["type"]].trials.largest_of}
    inside = _pooled(lab, averaging, lit_in_turn) > 0  # (pixels, windows)
    largest = np.where(inside, x.reshape(len(x), pixels, 1), -np.inf).max(axis=1)
    found = _pooled(lab, table, x)
    return float(np.abs(found - largest).max()) if found.shape == largest.shape else math.inf


def _pooled(lab: Examiner, table: Table, x: Array) -> Array:
    network = Network.from_dict({"layers": [table, {"type": "flatten"}]})
    outputs = sample(network, x, width=1, draws=1, seed=0, backend=lab.backend, progress=False)
    return np.asarray(outputs[0])
