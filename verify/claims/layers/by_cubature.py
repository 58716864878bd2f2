"""Linear layers, held exactly: beside a quadratic activation, a mean over weights is a cubature."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import cubature
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Case, Table
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings
from widelimit.verify.engine.statistical_tests import Examiner

# Its map C reads both variances and the covariance, so a mistake in any of the three shows.
_QUADRATIC: Table = {"type": "activation", "expr": "x + x**2/2"}
_Kernel = Callable[..., Array]
_MARGINS: dict[_Kernel, float] = {nngp: 1e-9, ntk: 1e-7}  # their documented accuracies
_SHAPES: dict[int, list[tuple[int, ...]]] = {
    0: [(3,)],
    1: [(9, 2), (5, 1)],
    2: [(6, 7, 2), (4, 5, 1), (3, 4, 1), (2, 3, 1)],
}
_MOST_NORMALS = 48  # the cubature's points grow as the square of this


class _Trial(NamedTuple):
    case: Case
    network: Network
    x: Array
    means: dict[_Kernel, Array]  # of the finite networks' kernels, by the function that claims each


def examine(name: str, lab: Examiner) -> Findings:
    generator = np.random.default_rng(lab.seed_for("inputs"))
    findings = Findings()
    for axes in cases.axes_of(name):
        trials = [_run(case, axes, generator) for case in _cases(name, axes)]
        for function in _MARGINS:
            findings.evidence.append(_worst(lab, function, axes, trials))
    # The last to follow the activation has every key set, and stays valid without any one.
    full = [trial for trial in trials if _QUADRATIC in trial.case.before][-1]
    findings.controls.extend(_controls(lab, full))
    return findings


def _cases(name: str, axes: int) -> Iterator[Case]:
    """The layer on either side of the activation.

    Layers with weights may not follow each other before it, or narrow networks would be biased.
    """
    stem = cases.stem(axes)
    for table in cases.tables(name, axes):
        for readout in cases.readouts_after(name, axes):
            yield Case(table, [stem, _QUADRATIC], [], readout)
            if issubclass(LAYER_TYPES[name], nn.WithWeights) or "shortcut" in table:
                yield Case(table, [], [_QUADRATIC], readout)
            elif "layers" not in table:
                yield Case(table, [stem], [_QUADRATIC], readout)
            elif name == "residual":
                block = table | {"layers": [_QUADRATIC, *table["layers"]]}
                yield Case(block, [stem], [], readout)


def _run(case: Case, axes: int, generator: np.random.Generator) -> _Trial:
    """On the largest inputs that the cubature can afford."""
    for shape in _SHAPES[axes]:
        network = case.network(shape[:-1])
        if network is None:
            continue
        finite = FiniteNetwork(_written_out(network), shape, width=1)
        if finite.normals - finite.readout_normals <= _MOST_NORMALS:
            x = generator.normal(size=(2, *shape))
            side_by_side = 2 if "shortcut" in case.table and not case.before else 1
            kernel, tangent = cubature.mean_kernels(finite, x, side_by_side)
            return _Trial(case, network, x, {nngp: kernel, ntk: tangent})
    raise LookupError(f"no inputs suit the network {case}")


def _written_out(network: Network) -> Network:
    """Kernels and finite networks share the code that unrolls a repeat, so this does it again."""
    layers: list[nn.Layer] = []
    for layer in network.layers:
        if isinstance(layer, nn.Repeat):
            layers += layer.layers * layer.times
        else:
            layers.append(layer)
    return Network(*layers)


def _worst(lab: Examiner, function: _Kernel, axes: int, trials: list[_Trial]) -> Check:
    differences = [_difference(lab, function, trial, trial.network) for trial in trials]
    worst = int(np.argmax(differences))
    name = f"{axes} pixel axes: {function.__name__} - the networks' mean"
    detail = f"architectures tried: {len(trials)}. The worst is {trials[worst].case}"
    return decide.between(name, differences[worst], (0, _MARGINS[function]), detail)


def _difference(lab: Examiner, function: _Kernel, trial: _Trial, network: Network) -> float:
    claimed = function(network, trial.x, backend=lab.backend, progress=False)
    return decide.relative_difference(trial.means[function], claimed)


def _controls(lab: Examiner, trial: _Trial) -> Iterator[Check]:
    margin, detail = (0, _MARGINS[nngp]), str(trial.case)
    wrong = (1 + 1.5 * margin[1]) * lab.kernel(trial.network, trial.x)
    difference = decide.relative_difference(trial.means[nngp], wrong)
    yield decide.between("a kernel just past the margin", difference, margin, detail)
    for mistake, table in cases.mistakes(trial.case.table):
        case = dataclasses.replace(trial.case, table=table)
        if network := case.network(trial.x.shape[1:-1]):
            yield decide.between(mistake, _difference(lab, nngp, trial, network), margin, detail)
