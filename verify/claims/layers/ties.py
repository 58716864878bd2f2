"""Layers that share their weights: side by side, which is exact, and one after another."""

from collections.abc import Iterator

import numpy as np

from widelimit.kernels.exact import nngp
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import LAYER_TYPES, trials
from widelimit.kernels.model.network import Network
from widelimit.verify.claims.layers import by_cubature, by_extrapolation, cases
from widelimit.verify.claims.layers.by_extrapolation import Problem
from widelimit.verify.claims.layers.cases import Case, Table
from widelimit.verify.claims.layers.polynomial_cases import QUADRATIC, blur
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.setups import ERF, dense
from widelimit.verify.engine.statistical_tests import Examiner

_WIDTHS = 4, 16  # see `Problem`
_NEGATED: Table = {"type": "scale", "factor": -0.7}


def _in_two_branches(name: str, *, tied: bool) -> Case:
    """The layer with all its keys, on a value and on a linear function of that."""
    table = max(cases.tables(name, 1), key=len)
    if tied:
        table["tie"] = "both"
    if LAYER_TYPES[name].trials.polynomial:
        before, other = [cases.stem(1), QUADRATIC], blur(1)
    else:
        before, other = [], _NEGATED
    return Case({"type": "sum", "branches": [[table], [other, table]]}, before, [], "project")


def _types(*, polynomial: bool) -> list[str]:
    return [
        name
        for name, kind in LAYER_TYPES.items()
        if trials.SharedName() in kind.trials.keys.values() and kind.trials.polynomial == polynomial
    ]


def _held_exactly(lab: Examiner) -> Findings:
    generator = np.random.default_rng(lab.seed_for("inputs"))
    all_averaged = []
    controls = []
    for name in _types(polynomial=True):
        each = by_cubature.averaged(_in_two_branches(name, tied=True), 1, generator)
        untied = _in_two_branches(name, tied=False).network(each.x[0].shape[:-1])
        assert untied is not None
        difference = decide.relative_difference(each.means[nngp], lab.kernel(untied, each.x))
        margin = 0, by_cubature.MARGINS[nngp]
        controls.append(decide.between("the untied kernel", difference, margin, str(each.case)))
        all_averaged.append(each)
    return Findings(list(by_cubature.evidence(lab, 1, all_averaged)), controls)


def _problems(lab: Examiner) -> Iterator[Problem]:
    """Each with the untied network for its rival."""
    block = nn.Residual(ERF, dense(weight_var=1))
    networks = [Network(dense(), nn.Repeat(2, block, tied=tied), dense()) for tied in (True, False)]
    found = {"a residual block, twice": (networks, by_extrapolation.inputs((), ()))}
    for name in _types(polynomial=False):
        both = (_in_two_branches(name, tied=tied).network((2,)) for tied in (True, False))
        x = by_extrapolation.inputs((2,), (2,))
        found[f"`{name}` in two branches"] = [network for network in both if network], x

    for name, (networks, x) in found.items():
        limits, untied = (by_extrapolation.exact(lab, network, x) for network in networks)
        yield Problem(name, networks[0], x, limits, {"against the untied kernel": untied}, _WIDTHS)


def _examine(lab: Examiner) -> Findings:
    return _held_exactly(lab) + by_extrapolation.held(lab, list(_problems(lab)))


TIED_WEIGHTS = Claim(
    id="tied-weights",
    source="Yang 2019, Tensor Programs I; widelimit's model files",
    section="Whole networks",
    statement="Layers of any type with one `tie`, and a `tied` repeat, have the NNGP and the NTK "
    "of finite networks that draw those weights once. Those are not the untied kernels.",
    formula="",
    methods=("exact", "statistical"),
    calls=("nngp", "ntk"),
    examine=_examine,
    order=1,
)
