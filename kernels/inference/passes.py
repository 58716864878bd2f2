"""A pass over the stored tiles of a symmetric matrix, by the workers that see the store."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.shared_store import SharedMatrix, shared
from widelimit.kernels.inference.strips import Kept, Place, Tile, kept_of
from widelimit.kernels.inference.tiles import Tiles
from widelimit.kernels.support.arrays import Array

Result = TypeVar("Result")
Work: TypeAlias = Callable[[Iterable[Tile], Array], Result]

# A task reads a square of tiles, since its result grows only with the square's side.
_TILES_ON_A_SIDE = 4


class _Unreadable(Exception):
    """A tile is missing or damaged, which is for the client to report and to mend."""


def over_tiles(
    tiles: Tiles, work: Work[Result], argument: Array, text: str | None = None
) -> Iterator[Result]:
    """`work(some tiles, argument)`, for groups that hold each tile of the triangle once.

    The groups come in a fixed order. `text` names the progress bar of tiles yet to be computed.
    """
    scheduler = tiles.resources.scheduler
    if scheduler is not None and tiles.stored is not None:
        tiles.store_missing(text)
        with cluster.connected(scheduler) as client, shared(tiles.stored) as matrix:
            if workers := cluster.workers_that_see(client, matrix.probe):
                squares = _squares(tiles)
                common = functools.partial(_on_a_worker, matrix, tiles.kept, work, argument)
                tasks = ((places,) for places in squares)
                results = cluster.in_order(client, common, tasks, send_once=True, prefer=workers)
                for places, result in zip(squares, results, strict=True):
                    if result is None:
                        matrix.renew()
                        result = work(tiles.each(None, places=places), argument)
                    yield result
                return
    yield work(tiles.each(text), argument)


def _squares(tiles: Tiles) -> list[list[Place]]:
    side = _TILES_ON_A_SIDE * tiles.size
    found: dict[tuple[int, int], list[Place]] = {}
    for down, across in tiles.places():
        corner = down.stored.start // side, across.stored.start // side
        found.setdefault(corner, []).append((down, across))
    return list(found.values())


def _on_a_worker(
    matrix: SharedMatrix, kept: Kept, work: Work[Result], argument: Array, places: list[Place]
) -> Result | None:
    """None leaves these tiles to the client."""
    stored = matrix.opened()
    if stored is None:
        return None

    def read(place: Place) -> Tile:
        down, across = place
        values = stored.if_sound(down.stored, across.stored)
        if values is None:
            raise _Unreadable
        return kept_of(kept, down, across, values)

    try:
        return work(map(read, places), argument)
    except _Unreadable:
        return None
