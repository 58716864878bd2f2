"""Fit the plan to the inputs, by finding the variances that reach each activation."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from widelimit.kernels import chaos, devices, machine, maps, memory
from widelimit.kernels import layers as nn
from widelimit.kernels.errors import AccuracyWarning
from widelimit.kernels.graph import Graph, Node
from widelimit.kernels.job import Inputs, Job, inputs_in_a_pass, slices
from widelimit.kernels.plan import Plan
from widelimit.kernels.progress import Progress
from widelimit.kernels.variances import Variances

_PROBED = 4


def fitted_plan(
    graph: Graph,
    sides: Sequence[Inputs],
    dtype: np.dtype,
    backend: str,
    *,
    tangent: bool,
    progress: bool,
) -> Plan:
    ranges: dict[Node, maps.Range] = {}
    plan = Plan(graph, dtype, tangent=tangent)
    xp = devices.for_backend(backend)
    memory.require_room(plan, xp)

    def in_body(inputs: Inputs) -> Variances:
        variances = Variances(plan, *inputs, xp)
        variances.body()
        return variances

    def survey(measure: Callable[[Inputs], Variances], size: int, threads: int) -> Plan:
        parts = [side.part(rows) for side in sides for rows in slices(0, len(side.x), size)]
        found = dict(ranges)
        with Progress("variances", len(parts), show=progress) as bar:
            for variances in machine.in_parallel(measure, parts, threads):
                for node, seen in variances.ranges.items():
                    found[node] = found.get(node, seen) | seen
                bar.advance(1)
        ranges.update(found)
        return Plan(graph, dtype, tangent=tangent, ranges=found)

    if any(map(plan.awaits_range, graph.body)):
        plan = survey(in_body, max(inputs_in_a_pass(plan, xp) // 4, 1), devices.threads(xp))
        memory.require_room(plan, xp)
    if any(map(plan.awaits_range, graph.head)):  # after pooling, these need the finished body
        job = Job(plan, backend)
        plan = survey(
            lambda inputs: job.variances(inputs)[0], min(job.part_size, 4096), job.sharers
        )
    _warn_of_errors(plan)
    if _is_chaotic(plan, sides, backend):
        return Plan(graph, dtype, tangent=tangent, ranges=ranges, pinned=True)
    return plan


def _is_chaotic(plan: Plan, sides: Sequence[Inputs], backend: str) -> bool:
    """Judged on a few inputs, since a layer or two make variances alike."""
    functions = {
        node: node.layer.function
        for node in plan.graph.nodes
        if isinstance(node.layer, nn.Activation)
    }
    if len(functions) < 2 or not any(map(chaos.can_amplify, functions.values())):
        return False
    xp, side = devices.for_backend(backend), max(sides, key=lambda side: len(side.x))
    count = min(_PROBED, inputs_in_a_pass(plan, xp))
    sample = side.part(slice(None, None, -(-len(side.x) // count)))
    if plan.crosses_pixels and functions.keys() & plan.graph.head:
        variances, _ = Job(plan, backend).variances(sample)
    else:
        variances = Variances(plan, *sample, xp)
        variances.body()
        variances.head()
    return chaos.is_chaotic(
        chaos.gain(function, float(variances.means[node].max()))
        for node, function in functions.items()
    )


def _warn_of_errors(plan: Plan) -> None:
    node = max(plan.errors, key=plan.errors.__getitem__, default=None)
    slack = maps.TANGENT_SLACK[plan.dtype.itemsize] if plan.tangent else 1
    promise = slack * maps.PROMISE[plan.dtype.itemsize]
    if node and not (error := slack * plan.errors[node]) <= promise:
        warnings.warn(
            f"{node.label}: its Gaussian expectation may be off by {error:.0e} of the diagonal, "
            f"where {promise:.0e} is usual, at {plan.ranges.get(node)}. Variances nearer to 1, or "
            "a smoother activation, do better",
            AccuracyWarning,
            stacklevel=5,
        )
