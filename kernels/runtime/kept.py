"""What compiling a network gives, kept for the next call and the next tile.

A graph holds no inputs, and a plan holds only the range of their variances.
"""

import functools
from collections.abc import Hashable

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler import plan as plans
from widelimit.kernels.compiler.graph import Graph, NotOnPlanes
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.support import devices

_GRAPHS = _RUNNERS = 4
_MOST_TABLE_SLOTS = 2**19  # of a runner that is kept; about 30 MB


@functools.lru_cache(1)
def recursion(net: Network) -> Recursion:
    """A list of inputs asks about each of its shapes, and each tile asks again."""
    return Recursion(net)


@functools.lru_cache(_GRAPHS)
def graph(net: Network, shape: tuple[int, ...]) -> Graph | None:
    """On inputs of that shape, or None if planes cannot run it."""
    try:
        return Graph(net, shape)
    except NotOnPlanes:
        return None


def runner_of(plan: Plan, backend: str) -> runner.Runner:
    """For one job. A GPU's keeps its compiled code and its tables on that GPU."""
    found = _runner(plan, backend, devices.place(devices.for_backend(backend)))
    if not plans.is_worth_keeping(plan.graph) or found.route.table_slots > _MOST_TABLE_SLOTS:
        _runner.cache_clear()
    return found.for_a_new_job()


def forget() -> None:
    """For what changes the compiler, or measures it."""
    for cached in (recursion, graph, plans.kept_plan, _runner):
        cached.cache_clear()


@functools.lru_cache(_RUNNERS)
def _runner(plan: Plan, backend: str, place: Hashable) -> runner.Runner:
    found: runner.Runner = runner.module(backend).RUNNER(plan)
    return found
