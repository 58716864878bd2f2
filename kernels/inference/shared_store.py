"""A stored matrix as a cluster's workers reach it, if they share the client's disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from widelimit.kernels.inference import drafts
from widelimit.kernels.inference.store import PROBE, Store, StoredMatrix
from widelimit.kernels.runtime.covariance import InputRange, TileSource
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError


class SharedMatrix(NamedTuple):
    """Where a worker may find the matrix.

    It may have another folder at that path, even a copy of the store. But only the store itself
    has the `probe`, a file with a random name that the client has just made.
    """

    probe: Path
    identity: dict[str, Any]
    name: str

    def renew(self) -> None:
        """On the client. A job that starts removes the probe, as it does those of killed jobs."""
        with contextlib.suppress(OSError):  # then no worker finds it
            self.probe.touch()

    def opened(self) -> StoredMatrix | None:
        """On a worker. None if it has not that folder, or may not read it, or has no Zarr."""
        with contextlib.suppress(InputError, OSError, KeyError):
            if self.probe.exists():
                return Store(self.probe.parent, self.identity).existing(self.name)
        return None


@contextlib.contextmanager
def shared(matrix: StoredMatrix) -> Iterator[SharedMatrix]:
    """Within it, workers can tell whether they see this matrix."""
    store = matrix.store
    found = SharedMatrix(drafts.draft_of(store.folder / PROBE), store.identity, matrix.name)
    try:
        found.renew()
        yield found
    finally:
        drafts.remove([found.probe])


def stored_or_returned(
    matrix: SharedMatrix,
    place: tuple[slice, slice],
    covariance: TileSource,
    left: InputRange,
    right: InputRange,
) -> Array | None:
    """On a worker, compute a tile and store it. One that cannot be stored goes to the client."""
    values = covariance.block(left, right, 0)
    for part in range(1, covariance.parts):
        values = values + covariance.block(left, right, part)
    values = values.astype(covariance.dtype, copy=False)
    stored = matrix.opened()
    if stored is not None:
        with contextlib.suppress(InputError):  # it may be mounted read-only
            stored.write(*place, values)
            return None
    return values
