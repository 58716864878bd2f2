"""Polynomial layers, held exactly: the mean of a kernel over the weights is then a cubature."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.channels import width_step
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import cubature
from widelimit.verify.claims.layers import cases, polynomial_cases
from widelimit.verify.claims.layers.cases import Case
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings
from widelimit.verify.engine.statistical_tests import Examiner

Kernel = Callable[..., Array]
MARGINS: dict[Kernel, float] = {nngp: 1e-9, ntk: 1e-7}  # their documented accuracies
_SHAPES: dict[int, list[tuple[int, ...]]] = {
    0: [(3,)],
    1: [(9, 2), (5, 1)],
    2: [(6, 7, 2), (4, 5, 1), (3, 4, 1), (2, 3, 1)],
}
_SMALL_IMAGE = 20  # pixels
_MOST_NORMALS = 48  # the cubature's points grow as the square of this


class Averaged(NamedTuple):
    """A case on some inputs, and the exact means of its finite networks' kernels."""

    case: Case
    network: Network
    x: Array
    means: dict[Kernel, Array]  # by the function that claims each


def examine(name: str, lab: Examiner) -> Findings:
    """Hold one type of layer to its finite networks, on each number of pixel axes."""
    generator = np.random.default_rng(lab.seed_for("inputs"))
    exhaustive = LAYER_TYPES[name].trials.exhaustive or lab.effort.name != "quick"
    cases_of = polynomial_cases.around if exhaustive else polynomial_cases.in_turn
    findings = Findings()
    *_, most_axes = cases.axes_of(name)
    for axes in cases.axes_of(name):
        chosen = list(cases_of(name, axes))
        switches = dict(polynomial_cases.switched(name, axes))
        fullest = polynomial_cases.fullest(name, axes)
        if axes == most_axes and fullest not in chosen:
            chosen.append(fullest)
        chosen += switches.values()
        small = not exhaustive and not LAYER_TYPES[name].is_readout
        all_averaged = [averaged(case, axes, generator, small=small) for case in chosen]
        findings.evidence += evidence(lab, axes, all_averaged)
        if axes != most_axes:
            continue

        findings.controls += _controls(lab, all_averaged[chosen.index(fullest)])
        for key, case in switches.items():
            each = all_averaged[chosen.index(case)]
            ignored = cases.without(case.table, key)
            findings.controls += _mistaken(lab, each, f"{key} ignored", ignored)
    return findings


def _controls(lab: Examiner, each: Averaged) -> Iterator[Check]:
    yield just_past(lab, each)
    for mistake, table in cases.mistakes(each.case.table):
        yield from _mistaken(lab, each, mistake, table)


def averaged(
    case: Case,
    axes: int,
    generator: np.random.Generator,
    *,
    nominal_width: int | None = None,
    small: bool = False,
) -> Averaged:
    """The case on the largest inputs that the cubature can afford, or on `small` images.

    With a `nominal_width`, the NTK is that of the standard parameterisation.
    """
    for shape in _SHAPES[axes]:
        if small and math.prod(shape[:-1]) > _SMALL_IMAGE:
            continue
        network = written_out = case.network(shape[:-1])
        if LAYER_TYPES[case.table["type"]].nested_keys:
            written_out = case.network(shape[:-1], written_out=True)
        if network is None or written_out is None:
            continue
        finite = _narrowest(written_out, shape)
        if finite.normals - finite.readout_normals <= _MOST_NORMALS:
            x = cases.inputs_for(network, generator.normal(size=(2, *shape)))
            kernel, tangent = exact_means(written_out, x, nominal_width)
            return Averaged(case, network, x, {nngp: kernel, ntk: tangent})
    raise LookupError(f"no inputs suit the network {case}")


def exact_means(
    network: Network, x: Array, nominal_width: int | None = None
) -> tuple[Array, Array]:
    """The means of the NNGP kernel and of the NTK, over the narrowest networks of a case."""
    finite = _narrowest(network, x[0].shape)
    return cubature.mean_kernels(finite, x, _quartic_layers(network), nominal_width=nominal_width)


def _narrowest(network: Network, shape: tuple[int, ...]) -> FiniteNetwork:
    return FiniteNetwork(network, shape, width=width_step(network))


def _quartic_layers(network: Network) -> int:
    """How many sets of weights act before the last activation. The cubature needs one."""
    seen: set[object] = set()
    quartic = 1
    for number, layer in enumerate(every_layer(network)):
        if "trainable" in layer.trials.keys:
            seen.add(layer.tied_to or number)
        elif layer.is_activation:
            quartic = len(seen)
    return quartic


def evidence(lab: Examiner, axes: int, all_averaged: Sequence[Averaged]) -> Iterator[Check]:
    """For the NNGP kernel and for the NTK, the check of the case that is furthest off."""
    for function, margin in MARGINS.items():
        differences = [_difference(lab, function, each, each.network) for each in all_averaged]
        worst = int(np.argmax(differences))
        name = f"{axes} pixel axes: {function.__name__} - the networks' mean"
        detail = (
            f"architectures tried: {len(all_averaged)}. The worst is {all_averaged[worst].case}"
        )
        yield decide.between(name, differences[worst], (0, margin), detail)


def just_past(lab: Examiner, each: Averaged) -> Check:
    """The control whose kernel is too large by one and a half margins."""
    margin = MARGINS[nngp]
    wrong = (1 + 1.5 * margin) * lab.kernel(each.network, each.x)
    difference = decide.relative_difference(each.means[nngp], wrong)
    return decide.between("a kernel just past the margin", difference, (0, margin), str(each.case))


def _mistaken(lab: Examiner, each: Averaged, mistake: str, table: cases.Table) -> Iterator[Check]:
    """The control that takes the kernels of another layer, if that fits the inputs.

    It is on the NTK, since training a frozen layer changes nothing else.
    """
    network = dataclasses.replace(each.case, table=table).network(each.x[0].shape[:-1])
    if network is not None:
        difference = _difference(lab, ntk, each, network)
        yield decide.between(mistake, difference, (0, MARGINS[ntk]), str(each.case))


def _difference(lab: Examiner, function: Kernel, each: Averaged, network: Network) -> float:
    claimed = function(network, each.x, backend=lab.backend, progress=False)
    if claimed.shape != each.means[function].shape:
        return np.inf
    return decide.relative_difference(each.means[function], claimed)
