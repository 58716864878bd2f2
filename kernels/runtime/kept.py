"""What compiling a network gives, kept for the next call and the next tile.

A graph holds no inputs, and a plan holds only the range of their variances.
"""

import functools
from typing import Any

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.graph import Graph, NotOnPlanes
from widelimit.kernels.compiler.plan import Plan, made
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices

_GRAPHS = _RUNNERS = 4
_MOST_SLOTS = 2**18  # of a plan whose runner is kept, with its tables


@functools.lru_cache(_GRAPHS)
def graph(net: Network, shape: tuple[int, ...]) -> Graph | None:
    """On inputs of that shape, or None if planes cannot run it."""
    try:
        return Graph(net, shape)
    except NotOnPlanes:
        return None


def runner_of(plan: Plan, backend: str) -> runner.Runner:
    """For one job. A GPU's keeps its compiled code and its tables on that GPU."""
    if sum(plan.slots) > _MOST_SLOTS:
        return _new_runner(plan, backend)
    gpu = devices.for_backend(backend).cuda.Device().id if backend == "cupy" else None
    return _kept_runner(plan, backend, gpu).for_a_new_job()


def forget() -> None:
    """For tests that change what is compiled."""
    for cached in (graph, made, _kept_runner):
        cached.cache_clear()


def _new_runner(plan: Plan, backend: str) -> runner.Runner:
    found: runner.Runner = runner.module(backend).RUNNER(plan)
    return found


@functools.lru_cache(_RUNNERS)
def _kept_runner(plan: Plan, backend: str, gpu: Any) -> runner.Runner:
    return _new_runner(plan, backend)
