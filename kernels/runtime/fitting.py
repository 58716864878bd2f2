"""Fit the plan to the inputs: to the variances that reach each activation, and to the promise."""

import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.compiler.plan import Plan, plan_of
from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.model.functions.pieces import is_scale_free, pieces
from widelimit.kernels.recursion import conditioning
from widelimit.kernels.recursion.parameterization import NominalWidth
from widelimit.kernels.runtime import memory, probe
from widelimit.kernels.runtime.evaluation import Job, inputs_in_a_pass
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.runtime.variances import Variances
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import slices
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.kernels.support.progress import Progress

_DOUBLE = np.dtype(np.float64)
_PINNED_FROM = {8: 1e-12, 4: 1e-5}  # a bound on rounding, by bytes in a float
_STORED_GAIN = 100  # up to which a stored closed form needs no examination
# The entries of one activation from which the series in the angle repays its fit.
LONG_JOB, LONG_JOB_WITH_A_KINK = 2**24, 2**20


def fitted_plan(
    graph: Graph,
    sides: Sequence[Inputs],
    dtype: np.dtype,
    backend: str,
    *,
    tangent: bool,
    progress: bool,
    standard_width: NominalWidth | None = None,
    diagonal: bool = False,
    wide: bool = False,
) -> Plan:
    """A plan that keeps the promised accuracy, in float64 if that takes it, or else a warning.

    With `diagonal`, only each input against itself is wanted. With `wide`, it runs in float64.
    """
    if graph.recursion.correlated_sums:  # their terms may cancel
        wide = True
    plan = plan_of(
        graph,
        dtype=_DOUBLE if wide else dtype,
        tangent=tangent,
        standard_width=standard_width,
        result_dtype=dtype,
    )
    memory.require_room(plan, devices.for_backend(backend))
    if not any(node.functions for node in graph.nodes):
        return plan
    pairs = len(sides[0].x) * (1 if diagonal else len(sides[-1].x))
    plan, ranges = _with_ranges(plan, sides, backend, progress, pairs)
    bound = plan.bound(ranges)
    if plan.dtype != _DOUBLE and not _is_within_promise(plan, bound):
        plan = plan.changed(dtype=_DOUBLE)
        bound = plan.bound(ranges)
    doubtful = not _is_within_promise(plan, bound)
    if doubtful or bound.reaches_steep or bound.kernel > _PINNED_FROM[plan.dtype.itemsize]:
        plan = plan.changed(pinned=True)
    memory.require_room(plan, devices.for_backend(backend))
    if doubtful:
        _warn_if_off(plan, sides, probe.worst_entry(plan, sides, backend, diagonal=diagonal))
    return plan


def _with_ranges(
    plan: Plan, sides: Sequence[Inputs], backend: str, progress: bool, pairs: int
) -> tuple[Plan, dict[Node, activation_maps.Range]]:
    """The plan with every step in place, and the ranges of all maps that depend on the scale."""
    plan = _surveyed(plan, sides, backend, progress, pairs)
    stored = {
        node: node.functions[0]
        for node in plan.graph.nodes
        if node.functions and node not in plan.ranges and not is_scale_free(node.functions[0])
    }
    if not stored:
        return plan, dict(plan.ranges)
    if not plan.tangent:  # only the map itself is stored
        peaks = _at_the_largest(plan, sides, backend, in_head=bool(stored.keys() & plan.graph.head))
        gains = (conditioning.slope(stored[node], peaks[node]).gain for node in stored)
        if max(gains) <= _STORED_GAIN:
            return plan, peaks | dict(plan.ranges)
    plan = _surveyed(plan.changed(wary=True, ranges={}), sides, backend, progress, pairs)
    return plan, dict(plan.ranges)


def _surveyed(
    plan: Plan, sides: Sequence[Inputs], backend: str, progress: bool, pairs: int
) -> Plan:
    xp = devices.for_backend(backend)

    def in_body(inputs: Inputs) -> Variances:
        variances = Variances(plan, *inputs, xp)
        variances.body()
        return variances

    def survey(measure: Callable[[Inputs], Variances], size: int, threads: int) -> Plan:
        parts = [side.part(rows) for side in sides for rows in slices(0, len(side.x), size)]
        found = dict(plan.ranges)
        with Progress("variances", len(parts), show=progress) as bar:
            for variances in hardware.in_parallel(measure, parts, threads):
                for node, seen in variances.ranges.items():
                    found[node] = found.get(node, seen) | seen
                bar.advance(1)
        for node in found:
            if _is_long(plan.graph, node, pairs):
                found[node] = found[node].in_a_long_job()
        if plan.dtype != _DOUBLE and _is_too_steep(plan, plan.bound(found)):
            return plan.changed(ranges=found, dtype=_DOUBLE)  # spares fitting the maps twice
        return plan.changed(ranges=found)

    if any(map(plan.awaits_range, plan.graph.body)):
        plan = survey(in_body, max(inputs_in_a_pass(plan, xp) // 4, 1), devices.threads(xp))
        memory.require_room(plan, xp)
    if any(map(plan.awaits_range, plan.graph.head)):  # after pooling, these need the finished body
        job = Job(plan, backend)
        plan = survey(
            lambda inputs: job.variances(inputs)[0], min(job.part_size, 4096), job.sharers
        )
    return plan


def _is_long(graph: Graph, node: Node, pairs: int) -> bool:
    assert node.functions is not None
    entries = pairs * math.prod(node.shape) ** (2 if graph.crosses_pixels else 1)
    if pieces(node.functions[0]).edges:
        return entries >= LONG_JOB_WITH_A_KINK
    # In the head, the terms of Mehler's series stay in the cache, and it is the quicker.
    return bool(node.shape) and entries >= LONG_JOB


def _at_the_largest(
    plan: Plan, sides: Sequence[Inputs], backend: str, *, in_head: bool
) -> dict[Node, activation_maps.Range]:
    """The variances of each side's largest input, where erf is steepest."""
    found: dict[Node, activation_maps.Range] = {}
    for side in sides:
        largest = probe.extreme_inputs(side.x)[0]
        inputs = side.part(slice(largest, largest + 1))
        if plan.graph.crosses_pixels and in_head:
            variances, _ = Job(plan, backend).variances(inputs)
        else:
            variances = Variances(plan, *inputs, devices.for_backend(backend))
            variances.body()
            variances.head()
        for node, peak in variances.peaks.items():
            seen = activation_maps.Range.of(np.array([float(peak)]))
            found[node] = found.get(node, seen) | seen
    return found


def _is_too_steep(plan: Plan, bound: conditioning.Bound) -> bool:
    return max(bound.kernel, bound.tangent) > activation_maps.promise(
        plan.dtype, tangent=plan.tangent
    )


def _is_within_promise(plan: Plan, bound: conditioning.Bound) -> bool:
    """Whether it is so for any inputs with the variances that it was fitted to."""
    chosen = [each for pair in plan.maps.values() for each in pair]
    summed = sum(each.error for each in chosen)
    if plan.dtype != _DOUBLE and summed > activation_maps.promise(plan.dtype, tangent=plan.tangent):
        return False
    return not any(each.guarded for each in chosen) and not _is_too_steep(plan, bound)


def _warn_if_off(plan: Plan, sides: Sequence[Inputs], found: probe.Finding) -> None:
    promise = activation_maps.promise(plan.result_dtype, tangent=plan.tangent)
    if found.error <= promise:
        return
    # A tile's inputs are numbered on from those before it.
    is_tile = max(side.numbers[0] for side in sides) > 0
    place = (
        "" if is_tile or plan.graph.output_pixels else f", such as [{found.row}, {found.column}],"
    )
    size = (
        f"some entries{place} may be off by {min(found.error, 2):.0e} of the diagonal, where "
        f"{promise:.0e} is promised"
    )
    errors = {n: each.error for n, pair in plan.maps.items() for each in pair if each.guarded}
    if errors:
        node = max(errors, key=errors.__getitem__)
        cause = (
            f"{node.label}: its Gaussian expectation loses digits at {plan.ranges[node]}, so "
            f"{size}. Variances nearer to 1, or a smoother activation, do better"
        )
    else:
        cause = (
            f"the network is so steep that it magnifies rounding between nearly equal inputs, so "
            f"{size}. Merge such inputs, or use fewer layers, smaller variances or a smoother "
            "activation"
        )
    warnings.warn(cause, AccuracyWarning, stacklevel=7)
