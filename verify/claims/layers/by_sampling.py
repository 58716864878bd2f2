"""Layers that are not polynomial, held to random networks of one hidden layer."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit.kernels.exact import ntk
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network, every_layer, program_of
from widelimit.kernels.model.primitives import Pointwise
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Case, Table
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner, Test

_ERF: Table = {"type": "erf"}
_SHAPES = {0: (2,), 1: (2, 1), 2: (2, 2, 1)}
# The two inputs. They give variances under 1/2, since exp's tails grow as e^(4 variance).
_VALUES = np.array([[0.75, 0.35, -0.45, 0.6], [0.25, -0.7, 0.5, 0.2]])
_WIDTH = 256


def examine(name: str, lab: Examiner) -> Findings:
    """Hold one type of layer to its finite networks, on each number of pixel axes."""
    every_case = [(axes, case) for axes in cases.axes_of(name) for case in _cases(name, axes)]
    return examine_cases(lab, every_case)


def examine_cases(lab: Examiner, every_case: Sequence[tuple[int, Case]]) -> Findings:
    """Each case has its number of pixel axes. Together they spend one claim's error rate."""
    findings = Findings()
    for axes, case in every_case:
        own = lab.on(_inputs(_SHAPES[axes]), share=1 / len(every_case))
        findings += own.run(list(_tests(own, case, axes)))
    return findings


def has_ntk(network: Network) -> bool:
    """It has none if an activation jumps."""
    activations = [value for value in program_of(network).values if isinstance(value, Pointwise)]
    return all(has_tangent_kernel(each.function) for each in activations)


def _inputs(shape: tuple[int, ...]) -> Array:
    return _VALUES[:, : np.prod(shape)].reshape(-1, *shape)


def _cases(name: str, axes: int) -> Iterator[Case]:
    """The layer before an activation if it may stand there, and after one if it must not."""
    kind = LAYER_TYPES[name]
    before = [cases.stem(axes)]
    after = []
    if kind.trials.keeps_gaussian:
        after.append(_ERF)
    elif kind.trials.follows != "gaussian":
        before.append(_ERF)

    readouts = cases.readouts_after(name, axes)
    one_readout = cases.one_readout(name, axes)
    if kind.is_activation:  # it knows nothing of pixels
        readouts = [one_readout]
    for table in cases.tables(name, axes):
        for readout in readouts:
            yield Case(table, before, after, readout)
    if axes:
        for _, table in cases.switched(name, axes):
            yield Case(table, before, after, one_readout)


def _tests(lab: Examiner, case: Case, axes: int) -> Iterator[Test]:
    network = case.network(lab.x.shape[1:-1])
    assert network is not None
    name = f"{axes} pixel axes, {case}"
    tangent = has_ntk(network)
    width = _WIDTH * lab.widening
    rung = Rung(network, (width,), channels=1, statistics=None, tangent=tangent, stratified=True)
    tests = [_mean_test(lab, f"{name}: K_n - nngp", rung, "kernels", lab.limit(network))]
    if tangent:
        limit = ntk(network, lab.x, backend=lab.backend, progress=False)
        tests.append(_mean_test(lab, f"{name}: finite NTK - ntk", rung, "tangents", limit))
    for test in tests:
        yield test
        yield experiments.just_past(test)


def _mean_test(lab: Examiner, name: str, rung: Rung, field: str, limit: Array) -> Test:
    """Of the kernels as they were drawn: control variates would hide a layer of the wrong scale."""

    def error(draws: Draws) -> Array:
        return experiments.relative(getattr(draws, field) - limit, limit)

    test = experiments.mean_test(name, [rung], error, lab.effort.covariance)
    biased = any(layer.trials.couples_channels for layer in every_layer(rung.network))
    return dataclasses.replace(test, asymptotic=biased)
