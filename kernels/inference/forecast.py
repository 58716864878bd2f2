"""What a job will take, from nominal rates or, if it is long, a short trial on this machine."""

import functools
import shutil
import sys
import timeit
from collections.abc import Callable, Sequence

import numpy as np
import psutil
from rich.filesize import decimal

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.runtime.covariance import InputRange
from widelimit.kernels.support import hardware

_WORK_A_SECOND = 7e8  # of one core, nominally
_OPERATIONS_A_SECOND = 2.5e10
_LONG = 30  # nominal core-seconds
_SECONDS_IN_A_TRIAL = 0.5


def is_long(matrices: Sequence[Tiles], operations: float = 0) -> bool:
    """Whether these tiles, and so many operations of linear algebra, deserve a forecast."""
    return _nominal(matrices) + operations / _OPERATIONS_A_SECOND > _LONG


def announce(matrices: Sequence[Tiles], memory: int, operations: float = 0, note: str = "") -> None:
    """Print one line. `memory` is what the job holds, and `operations` its linear algebra."""
    first = matrices[0]
    resources = first.resources
    pairs = sum(tiles.pairs(place) for tiles in matrices for place in tiles.missing())
    with hardware.using(resources.threads):
        cores = hardware.cores()
        nominal = _nominal(matrices)
        # A trial must be a small part of the job, and its cost must lie in the pairs.
        worth_a_trial = nominal > _LONG and pairs > 1000 and not first.costs[1].alone.any()
        seconds = _seconds_by_trial(matrices) if worth_a_trial else nominal / cores
        if pairs and resources.scheduler is None:
            memory += first.covariance.working_bytes(first.dearest_side())

    where = ""
    if pairs and resources.scheduler is not None:
        with cluster.connected(resources.scheduler) as client:
            threads = max(cluster.threads(client), 1)
        seconds *= cores / threads
        where = f" on {threads} of the cluster's threads"

    if operations / _OPERATIONS_A_SECOND > _LONG:
        with hardware.algebra(resources.threads):
            seconds += operations * _seconds_an_operation()
    else:
        seconds += operations / _OPERATIONS_A_SECOND / cores

    in_a_tile = min(first.size, first.shape[0]) * min(first.size, first.shape[1])
    memory += psutil.Process().memory_info().rss + 32 * in_a_tile
    print(
        f"Estimated time {_duration(seconds)}{where}{note}, {decimal(memory)} of memory, "
        f"{_disk(matrices)}",
        file=sys.stderr,
    )


def _nominal(matrices: Sequence[Tiles]) -> float:
    return _work(matrices) / _WORK_A_SECOND


def _work(matrices: Sequence[Tiles]) -> float:
    return sum(tiles.work_in(place) for tiles in matrices for place in tiles.missing())


def _disk(matrices: Sequence[Tiles]) -> str:
    if matrices[0].stored is None:
        return "no disk for tiles"
    size = total = missing = 0
    for tiles in matrices:
        assert tiles.stored is not None
        count = len(tiles.missing())
        missing += count
        size += count * tiles.stored.bytes_in_a_tile
        total += len(list(tiles.places()))
    free = shutil.disk_usage(matrices[0].stored.store.folder).free
    return (
        f"{decimal(size)} of disk ({decimal(free)} free; {total - missing:,} of {total:,} tiles "
        "are stored already)"
    )


def _seconds_by_trial(matrices: Sequence[Tiles]) -> float:
    """Blocks of growing size, less the cost of the smallest, which is all overhead."""
    tiles = matrices[0]
    x = tiles.right.x
    costs = tiles.costs[1].in_pairs
    by_cost = np.argsort(costs, kind="stable")

    def trial(side: int) -> tuple[float, float]:
        """The seconds and the work of a block of middling inputs."""
        # Different inputs on the two sides, as in most tiles; equal ones can cost more.
        chosen = by_cost[(len(x) // 2 - side + np.arange(2 * side)) % len(x)]
        left, right = chosen[0::2], chosen[1::2]
        sides = InputRange(x[left]), InputRange(x[right], side)
        block = functools.partial(tiles.covariance.block, *sides, 0)
        seconds = _seconds(block)
        if seconds > _SECONDS_IN_A_TRIAL:  # it may be the first to compile, or to fit a series
            seconds = _seconds(block)
        return seconds, float(costs[left].sum() * costs[right].sum())

    trial(1)  # plans
    overhead, least_work = trial(1)
    side = 2
    taken, work = trial(side)
    while side < len(tiles.dearest_side().x) and taken < _SECONDS_IN_A_TRIAL + overhead:
        side *= 2
        taken, work = trial(side)
    rate = max(taken - overhead, 0) / (work - least_work)
    return rate * _work(matrices) + overhead * sum(len(each.missing()) for each in matrices)


def _seconds_an_operation() -> float:
    rows = np.ones((512, 4096))
    product = functools.partial(np.matmul, rows, rows.copy().T)
    return min(_seconds(product) for _ in range(3)) / (2 * len(rows) * rows.size)


def _seconds(work: Callable[[], object]) -> float:
    return timeit.timeit(work, number=1)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return "a few seconds"
