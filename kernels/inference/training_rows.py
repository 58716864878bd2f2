"""Labelled rows of a kernel with their inputs, from which parts are taken without a whole copy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit.kernels.inference.strips import strips
from widelimit.kernels.support.arrays import Array

_SEED = 0


class TrainingRows(NamedTuple):
    """Some rows of the kernel of `x`, in rising order. A *place* counts among these.

    Attributes:
        x: Whole inputs, since a row depends on all of its input.
        counts: How many rows of the kernel each has.
        owners: The input of each row.
        offsets: Which of its input's rows it is.
        y: The rows' targets, (rows, outputs).
    """

    x: Array
    counts: Array
    owners: Array
    offsets: Array
    y: Array

    @classmethod
    def of(cls, x: Array, counts: Array, labelled: Array | None, y: Array) -> "TrainingRows":
        rows = np.arange(len(y)) if labelled is None else labelled
        starts = np.cumsum(counts) - counts
        owners = np.searchsorted(starts, rows, side="right") - 1
        return cls(x, counts, owners, rows - starts[owners], y)

    @property
    def rows(self) -> Array:
        """Their numbers in the kernel of `x`."""
        starts = np.cumsum(self.counts) - self.counts
        return np.asarray(starts[self.owners] + self.offsets)

    def only(self, places: Array | slice) -> "TrainingRows":
        """Some of the rows, of the same inputs."""
        owners, offsets, y = (each[places] for each in (self.owners, self.offsets, self.y))
        return TrainingRows(self.x, self.counts, owners, offsets, y)

    def gathered(self) -> "TrainingRows":
        """The same rows, with a copy of just their own inputs."""
        inputs, owners = np.unique(self.owners, return_inverse=True)
        return self._replace(x=self.x[inputs], counts=self.counts[inputs], owners=owners)

    def blocks(self, size: int) -> Iterator["TrainingRows"]:
        """In order and gathered, as many inputs at a time as have `size` rows in the kernel."""
        inputs, starts = np.unique(self.owners, return_index=True)
        starts = np.append(starts, len(self.y))
        for some, _, _ in strips(self.counts[inputs], size):
            yield self.only(slice(starts[some.start], starts[some.stop])).gathered()

    def sample(self, count: int) -> Array:
        """The rising places of `count` random rows. They include those of any smaller count.

        The rows of an input come together, since its tile computes them all.
        """
        generator = np.random.default_rng(_SEED)
        of_inputs = generator.permutation(len(self.x))
        of_rows = generator.permutation(len(self.y))
        return np.sort(np.lexsort([of_rows, of_inputs[self.owners]])[:count])
