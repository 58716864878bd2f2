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
from widelimit.kernels.runtime.covariance import Rows
from widelimit.kernels.support import hardware

_WORK_A_SECOND = 7e8  # of one core, nominally
_OPERATIONS_A_SECOND = 2.5e10
_LONG = 30  # nominal core-seconds
_SECONDS_IN_A_TRIAL = 0.5


def is_long(matrices: Sequence[Tiles], operations: float = 0) -> bool:
    return _nominal(matrices) + operations / _OPERATIONS_A_SECOND > _LONG


def _nominal(matrices: Sequence[Tiles]) -> float:
    return sum(t.work_in(place) for t in matrices for place in t.missing()) / _WORK_A_SECOND


def announce(matrices: Sequence[Tiles], memory: int, operations: float = 0, note: str = "") -> None:
    """Print one line. `memory` is what the job holds, and `operations` its linear algebra."""
    first, missing = matrices[0], [(tiles, tiles.missing()) for tiles in matrices]
    pairs = sum(tiles.pairs(place) for tiles, places in missing for place in places)
    with hardware.using(first.resources.threads):
        cores, nominal, where = hardware.cores(), _nominal(matrices), ""
        # A trial must be a small part of the job, and its cost must lie in the pairs.
        worth_a_trial = nominal > _LONG and pairs > 1000 and not first.input_work
        seconds = pairs * _seconds_a_pair(first) if worth_a_trial else nominal / cores
        if pairs and first.resources.scheduler is None:
            memory += first.covariance.working_bytes(first.right.part(slice(0, first.size)))
    if first.resources.scheduler is not None and pairs:
        with cluster.connected(first.resources.scheduler) as client:
            threads = max(cluster.threads(client), 1)
        seconds *= cores / threads
        where = f" on {threads} of the cluster's threads"
    if operations / _OPERATIONS_A_SECOND > _LONG:
        with hardware.algebra(first.resources.threads):
            seconds += operations * _seconds_an_operation()
    else:
        seconds += operations / _OPERATIONS_A_SECOND / cores
    in_a_tile = min(first.size, first.shape[0]) * min(first.size, first.shape[1])
    memory += psutil.Process().memory_info().rss + 32 * in_a_tile
    disk = "no disk for tiles"
    if first.stored:
        size = sum(len(places) * t.stored.bytes_in_a_tile for t, places in missing if t.stored)
        total = sum(1 for tiles in matrices for _ in tiles.places())
        disk = (
            f"{decimal(size)} of disk ({decimal(shutil.disk_usage(first.stored.store.folder).free)}"
            f" free; {total - sum(len(places) for _, places in missing):,} of {total:,} tiles are "
            "stored already)"
        )
    print(
        f"Estimated time {_duration(seconds)}{where}{note}, {decimal(memory)} of memory, {disk}",
        file=sys.stderr,
    )


def _seconds_a_pair(tiles: Tiles) -> float:
    """Blocks of growing size, less the cost of the smallest, which is all overhead."""

    def seconds(side: int) -> float:
        # Different inputs on the two sides, as in most tiles; equal ones can cost more.
        x = tiles.right.x[np.arange(2 * side) % tiles.shape[1]]
        return _seconds(lambda: tiles.covariance.block(Rows(x[:side]), Rows(x[side:], side), 0))

    seconds(1)  # compiles
    side, overhead, taken = 1, seconds(1), 0.0
    while side < max(tiles.size, 2) and taken < _SECONDS_IN_A_TRIAL + overhead:
        side *= 2
        taken = seconds(side)
    return max(taken - overhead, 0) / (side**2 - 1) + overhead / tiles.size**2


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
