"""Sum a long series from few of its terms.

Far out, a term of Mehler's series changes slowly with its order. So a few terms from each doubling
of the order, with weights, give the whole sum: a quadrature rule over the integers. The weights
are fitted at some variances and correlations, and accepted only if they hold at others.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.expectations.uncertainty import SQUARINGS
from widelimit.kernels.support.arrays import Array

GROUP = 8  # consecutive terms that lie equally far apart
_DENSITIES = (8, 16, 32)  # terms in each doubling
_TOO_SHORT = 24


class ChosenTerms(NamedTuple):
    """The terms that stand for a whole series, each with its weight."""

    indices: Array
    weights: Array
    error: float = 0  # as a share of what was allowed


class _Samples(NamedTuple):
    terms: Array  # (pairs of variances, orders)
    powers: Array  # (orders, values of y), each over the error that is allowed there


def whole(count: int) -> ChosenTerms:
    """All of the first `count` terms."""
    return ChosenTerms(np.arange(count), np.ones(count))


def thinned(
    tables: Sequence[tuple[int, Array]], count: int, aim: float, near: float
) -> ChosenTerms:
    """A rule for the sum over m < count of sign table[m, a] table[m, b] y^m, over all `tables`.

    It must hold for every two columns a and b, and for y from 0 to 1, to within `aim`. Near
    y = 1, where a series that was cut short is off anyway, `near` more is allowed.
    """
    if count <= _TOO_SHORT:
        return whole(count)
    length = len(tables[0][1])

    def samples(columns: slice, powers: int) -> _Samples:
        a, b = np.triu_indices(tables[0][1][:, columns].shape[1])
        products = sum(sign * t[:, columns][:, a] * t[:, columns][:, b] for sign, t in tables)
        y = np.append(1 - np.geomspace(0.03 / count, 1, powers), 1)
        allowed = aim + near * y ** (2 ** (SQUARINGS - 1))
        return _Samples(np.transpose(products), y ** np.arange(length)[:, None] * (aim / allowed))

    fit = samples(slice(0, None, 2), 30)
    check = samples(slice(1, None, 2), 43)
    for density in _DENSITIES:
        gaps = _gaps(density, count)
        indices = np.cumsum(gaps) - gaps
        if len(indices) > 0.8 * count:
            break
        known = indices[indices < length]
        design = (fit.terms[:, None, known] * fit.powers[known].T).reshape(-1, len(known))
        start = gaps[: len(known)].astype(float)
        # The least change that fits keeps the weights near the gaps, and so keeps rounding small.
        residual = (fit.terms @ fit.powers).ravel() - design @ start
        cut = aim / 100 / np.linalg.norm(design * start, 2)
        weights = start * (1 + np.linalg.lstsq(design * start, residual, rcond=cut)[0])
        error = max(
            np.abs(terms[:, known] * weights @ powers[known] - terms @ powers).max()
            for terms, powers in (fit, check)
        )
        thinned_size = np.abs(design * weights).sum(axis=1).max()
        whole_size = np.abs(fit.terms).sum(axis=1).max()
        if error <= aim and thinned_size < 4 * whole_size:
            return ChosenTerms(known, weights, error / aim)
    return whole(count)


def _gaps(density: int, count: int) -> Array:
    """From each term to the next: 1 at first, and twice as far after every `density` terms."""
    gaps: list[int] = []
    for group in itertools.count():
        if sum(gaps) >= count:
            break
        gaps += [2 ** max(group * GROUP // density - 1, 0)] * GROUP
    return np.array(gaps)
