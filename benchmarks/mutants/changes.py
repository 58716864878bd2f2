"""What it means for a call's result to change."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

FALSE_ALARM = 1e-7  # for one number of a random result: 6 standard errors, with 64 seeds
LEAST_CHANGE = 1e-3  # of a random result's mean or spread, relative to its size


class Numbers(NamedTuple):
    values: np.ndarray
    sizes: np.ndarray  # what the accuracy is relative to
    accuracy: float


def numbers(values, accuracy=1e-9, sizes=None):
    """By default, the accuracy is relative to the largest finite value. None is taken as NaN."""
    values = np.array(values, float)
    if sizes is None:
        sizes = abs(values[np.isfinite(values)]).max(initial=0)
    return Numbers(values, np.broadcast_to(sizes, values.shape), accuracy)


def kernel(values, accuracy=1e-9, like=None):
    """The accuracy is relative to the diagonal, of `like` if that is given."""
    deviations = np.sqrt(abs(np.diag(values if like is None else like).astype(float)))
    return numbers(values, accuracy, np.outer(deviations, deviations))


def words(*values):
    """Labels and flags, which must not change at all."""
    return numbers(list(" ".join(map(str, values)).encode()), accuracy=0)


class Call(NamedTuple):
    """`run` returns a list of Numbers. If they are random it takes a seed, and `seeds` is not 0."""

    run: Callable
    seeds: int = 0
    is_slow: bool = False  # it spends its time in SymPy, and has many like it

    def observe(self):
        return self.run(0) if self.seeds else self.run()

    def differs(self, expected):
        found = self.observe()
        return len(found) != len(expected) or not all(map(_agree, found, expected))

    def replicate(self):
        """For each seed, a row of all the values, and one of their sizes."""
        results = [self.run(seed) for seed in range(self.seeds)]
        values = [np.hstack([each.values.ravel() for each in result]) for result in results]
        sizes = [np.hstack([each.sizes.ravel() for each in result]) for result in results]
        return np.array(values), np.array(sizes)

    def differs_in_law(self, expected):
        """Whether the mean or the spread over seeds has moved.

        The test pairs equal seeds. That is valid if the bug changes the random stream, and far
        more powerful if it does not.
        """
        (clean, sizes), (found, _) = expected, self.replicate()
        if found.shape != clean.shape or not np.isfinite(found).all():
            return True
        spreads = abs(found - found.mean(axis=0)) - abs(clean - clean.mean(axis=0))
        critical = -special.stdtrit(self.seeds - 1, FALSE_ALARM / 2)
        for gaps in (found - clean, spreads):
            noise = critical * gaps.std(axis=0, ddof=1) / np.sqrt(self.seeds)
            if (abs(gaps.mean(axis=0)) > noise + LEAST_CHANGE * sizes.mean(axis=0)).any():
                return True
        return False


def _agree(found, expected):
    if found.values.shape != expected.values.shape:
        return False
    allowed = expected.accuracy * expected.sizes
    return np.isclose(found.values, expected.values, rtol=0, atol=allowed, equal_nan=True).all()
