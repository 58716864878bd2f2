"""The coefficients of an activation's series: how many are needed, their error, and their table.

They are the Hermite coefficients s_n of the kinks (`sharp`) and r_n of the `rest`, so a_n is
r_n + s_n. series.py turns them into steps.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import faithful, hermite, kinks, moments, octaves
from widelimit.kernels.expectations.uncertainty import Uncertainty, spread_over
from widelimit.kernels.support.arrays import Array

_CHEAP = 8  # up to that octave series are short, and so many octaves are examined
_MOST_OCTAVES = 64
_CANCELLED = 1e-3  # a rounding error at which a longer series would gain nothing
_COLUMNS = 64  # about as many variances are sampled for thinning


class Coefficients:
    """Finds how many coefficients are needed. Called, it gives those that the steps asked for.

    Args:
        function: phi, an expression in x.
        reached: The octaves of the variance that occur, lowest first.
        aim: The error aimed at, relative to the diagonal.
        eps: The spacing of the floats that will sum the series.

    Attributes:
        kinks: Those that are taken out of phi.
        counts: How many terms of even order, and of odd order, the series needs.
        uncertainty: The error of a series of that length.
        samples: Pairs of a sign and a table (orders, variances): 1 with a_n, and -1 with s_n.
    """

    def __init__(self, function: sp.Expr, reached: Sequence[int], aim: float, eps: float) -> None:
        self._function = function
        self._high = reached[-1]
        self._aim = aim
        self._eps = eps
        self._rows: list[tuple[int, int]] = []
        self._tables: dict[int, Array] = {}
        self._found: dict[int, hermite.Octave] = {}
        self.kinks = self._kinks_to_take_out()

        # The error is largest near the top of the range, where phi varies fastest.
        spread = {*reached[-14:], *spread_over(reached, 6)}
        cheap = spread_over([n for n in reached if n <= _CHEAP], _MOST_OCTAVES)
        examined = sorted({*spread, *cheap})
        length = max(self._length(n) for n in examined)
        sound = [n for n in examined if self._is_sound(n)] or [self._high]

        self.counts, dropped = self._truncated(sound, length)
        anywhere, near, noise = np.transpose([self._errors(n, length) for n in examined])
        self.uncertainty = Uncertainty(np.array(examined), anywhere + dropped, near, noise)

        telling = [n for n in sound if n in spread or self._length(n) > 2 * hermite.FEWEST]
        self.samples = self._sampled(telling or sound, length)

    def add_rows(self, sign: int, orders: Array) -> range:
        """Where those orders of a, or for sign -1 of s, will be in the table."""
        self._rows += [(sign, order) for order in orders.tolist()]
        return range(len(self._rows) - len(orders), len(self._rows))

    def __call__(self, variances: Array) -> Any:
        """The table, as (rows, *variances.shape)."""
        blank = faithful.against_blank(self._function)
        at_zero = np.array([blank if row == (1, 0) else 0.0 for row in self._rows])
        return octaves.interpolate(self._table, self._norms, variances, at_zero)

    # How many terms

    def _kinks_to_take_out(self) -> tuple[kinks.Kink, ...]:
        """More orders make the rest smoother, but at large variance both parts grow and cancel."""
        for order in range(kinks.HIGHEST_ORDER, 0, -1):
            found = kinks.find(self._function, order)
            top = hermite.integrate(self._function, found, self._high, hermite.FEWEST)
            if self._eps * top.cancellation <= 5 * self._aim:
                break
        return found

    def _truncated(self, sound: Sequence[int], length: int) -> tuple[list[int], float]:
        """The counts of even and of odd terms, and a bound on the terms that they drop."""
        rest, sharp = np.max([np.abs(self._both(n, length)).max(axis=2) for n in sound], axis=0)
        bounds = rest * (rest + 2 * sharp)  # on the terms, at any correlation
        counts = []
        dropped = 0.0
        for parity in (0, 1):
            tails = np.cumsum(bounds[parity::2][::-1])[::-1]
            counts.append(int(np.count_nonzero(tails > self._aim / 2)))
            dropped += tails[counts[-1] :].max(initial=0)
        if faithful.at_zero(self._function) != 0:  # the first term carries phi(0) for a blank input
            counts[0] = max(counts[0], 1)
        return counts, dropped

    def _sampled(self, shown: Sequence[int], length: int) -> list[tuple[int, Array]]:
        """At variances spread over those octaves, from the largest down."""
        stride = max(len(shown) * len(octaves.POINTS) // _COLUMNS, 1)
        both = np.concatenate([self._both(n, length) for n in shown], axis=2)
        rest, sharp = both[..., ::-stride]
        if self.kinks:
            return [(1, rest + sharp), (-1, sharp)]
        return [(1, rest + sharp)]

    # One octave

    def _converged(self, octave: int) -> hermite.Octave:
        if octave not in self._found:
            self._found[octave] = self._doubled_until_converged(octave)
        return self._found[octave]

    def _doubled_until_converged(self, octave: int) -> hermite.Octave:
        count = hermite.FEWEST
        last_tail = np.inf
        while True:
            found = hermite.integrate(self._function, self.kinks, octave, count)
            tail = self._tail(found)
            # A tail that is small and has stopped falling is rounding in phi itself.
            stalled = 0.9 * last_tail < tail < 5 * self._aim
            drowned = tail <= self._eps * found.cancellation / 100
            if tail <= self._aim or count == hermite.MOST or stalled or drowned:
                return found
            count *= 2
            last_tail = tail

    def _tail(self, octave: hermite.Octave) -> float:
        """An estimate of the terms that were not computed.

        It is the last quarter of those that were, or by Parseval's identity what the coefficients
        leave of the mean square.
        """
        count = len(octave.smooth)
        # Its terms are largest against the other side's slowest coefficients.
        top_rest = hermite.integrate(self._function, self.kinks, self._high, count).smooth
        top_sharp = hermite.of_kinks(self._function, self.kinks, self._high, count)
        slowest = (np.abs(top_rest) + 2 * np.abs(top_sharp)).max(axis=1)
        rest = np.abs(octave.smooth).max(axis=1)
        last_quarter = (rest * np.maximum(rest, slowest))[3 * count // 4 :].sum()
        return float(max(last_quarter, octave.missing))

    def _length(self, octave: int) -> int:
        return len(self._converged(octave).smooth)

    def _is_sound(self, octave: int) -> bool:
        found = self._converged(octave)
        return self._eps * found.cancellation < _CANCELLED and found.error < _CANCELLED

    def _both(self, octave: int, length: int) -> Array:
        """The coefficients of the rest and of the kinks, as (2, length, points)."""
        rest = self._converged(octave).smooth[:length]
        rest = np.pad(rest, ((0, length - len(rest)), (0, 0)))
        return np.stack([rest, hermite.of_kinks(self._function, self.kinks, octave, length)])

    def _errors(self, octave: int, length: int) -> tuple[float, float, float]:
        """Those of `Uncertainty`."""
        found = self._converged(octave)
        both = self._both(octave, length)
        rest, sharp = np.abs(both).max(axis=2)
        between_rest, between_sharp = octaves.error(both)
        between = between_rest @ (rest + 2 * sharp) + between_sharp @ rest
        noise = self._eps * found.cancellation
        anywhere = noise + found.error + between
        tail = self._tail(found)
        if self._length(octave) == hermite.MOST:  # each term left out has a higher power of c
            return anywhere, tail, noise
        return anywhere + tail, 0, noise

    def _norms(self, octave: int) -> Array:
        return moments.norms(self._function, octave).values

    def _table(self, octave: int) -> Array:
        if octave not in self._tables:
            signs, orders = np.array(self._rows).T
            rest, sharp = self._both(octave, max(orders.max() + 1, hermite.FEWEST))[:, orders]
            self._tables[octave] = octaves.series(np.where(signs[:, None] > 0, sharp + rest, sharp))
        return self._tables[octave]
