"""E[phi(u) psi(v)] for two different functions, as correlated branches need it.

It is Mehler's series with the kinks taken out, as in series.py: with c the correlation, the sum of
(a_n a'_n - s_n s'_n) c^n, plus the closed form for each pair of kinks. Every entry has a bound on
its error, and those that the series cannot serve go to adaptive quadrature, one at a time.
"""

import itertools
import math
import warnings
from typing import Any

import numpy as np
import sympy as sp
from numpy.polynomial.polynomial import polyval

from widelimit.kernels.expectations import faithful, hermite, kinks, moments, octaves, quadrature
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import AccuracyWarning, shown
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.lowering import SATURATION

TOLERANCE = 1e-10
SLOPE_TOLERANCE = 1e-8  # for the NTK: a slope is rougher than its function
_AIM = 0.02  # of the tolerance, for each source of error
_BLOCK = hermite.FEWEST  # orders that are summed together
_AT_ONCE = 2**13  # entries
_MOST_INTEGRALS = 4096  # distinct entries that are left to quadrature
_EPS = float(np.finfo(float).eps)


def expectation(
    first: sp.Expr,
    second: sp.Expr,
    k11: Array,
    k12: Array,
    k22: Array,
    tolerance: float = TOLERANCE,
) -> Any:
    """E[phi(u) psi(v)], for centred Gaussians with covariance [[k11, k12], [k12, k22]].

    A correlation within rounding of +-1 is taken to be +-1. The work is done on the host.

    Args:
        first: phi, an expression in x.
        second: psi, an expression in x.
        k11: The variance of u, which may be 0.
        k12: The covariance. The three arrays are NumPy's or CuPy's, and broadcast together.
        k22: The variance of v, which may be 0.
        tolerance: The error allowed, as a share of sqrt(E phi^2 E psi^2).

    Returns:
        A float64 array of the common shape, on the arguments' device. If an entry may be off by
        more than the tolerance, an AccuracyWarning says by how much.
    """
    xp = devices.of(k11, k12, k22)
    k11, k12, k22 = (np.asarray(devices.on_host(k), float) for k in (k11, k12, k22))
    k11, k22 = np.maximum(k11, 0), np.maximum(k22, 0)
    correlation = _correlation(k11, k12, k22)
    shape = correlation.shape
    c = correlation.ravel()
    if not c.size:
        return xp.zeros(shape)

    aim = _AIM * tolerance
    strongest = float(np.abs(c).max())
    left = _Side(first, k11, shape, strongest, aim)
    right = _Side(second, k22, shape, strongest, aim)
    values, errors = _series(left, right, c, aim)
    values += _of_kinks(left, right, c)

    doubtful = np.flatnonzero(~(errors <= tolerance))
    if doubtful.size:
        _mend_by_quadrature(left, right, c, doubtful, values, errors)
    if not errors.max() <= tolerance:
        worst = errors.argmax()
        variance = max(side.variances[side.places[worst]] for side in (left, right))
        warnings.warn(
            f"at variance {variance:.3g} the covariance of {shown(str(first))} and "
            f"{shown(str(second))} may be off by {min(1, errors[worst]):.0e} of the diagonal. "
            "Bring the inputs and variances nearer to 1, or use smoother activations",
            AccuracyWarning,
            stacklevel=2,
        )
    return xp.asarray(values.reshape(shape))


def _correlation(k11: Array, k12: Array, k22: Array) -> Array:
    """It is 0 against a variance of 0."""
    scale = np.sqrt(k11) * np.sqrt(k22)
    ratio = k12 / np.where(scale > 0, scale, np.inf)
    return np.where(np.abs(ratio) > 1 - SATURATION * _EPS, np.sign(ratio), ratio)


class _Side:
    """One function's Hermite coefficients, relative to its norm, over the octaves that occur.

    There are enough of them to meet the `aim` at the `strongest` correlation, if any number can.

    Attributes:
        variances: The distinct variances, in order.
        places: For each entry, the place of its variance among those.
        rows: For each entry, its row in the arrays below. Row 0 is for a variance of 0, and the
            others are octaves.
        counts: How many coefficients of the smooth rest were integrated.
        tails: The norm of those that were not.
        errors: The error that no length of series would remove.
    """

    def __init__(
        self,
        function: sp.Expr,
        variances: Array,
        shape: tuple[int, ...],
        strongest: float,
        aim: float,
    ) -> None:
        self.function = function
        self.variances, places = np.unique(variances, return_inverse=True)
        self.places = np.broadcast_to(places.reshape(variances.shape), shape).ravel()

        positive = self.variances > 0
        octave_of = np.frexp(self.variances)[1] - 1
        reached = np.unique(octave_of[positive])
        self.rows = np.where(positive, 1 + np.searchsorted(reached, octave_of), 0)[self.places]
        self._reached: list[int] = reached.tolist()

        self.kinks = _kinks_to_take_out(function, self._reached, aim)
        self._rests = [self._converged(octave, strongest, aim) for octave in self._reached]
        self.counts = np.array([_BLOCK, *(len(rest.smooth) for rest in self._rests)])
        self.tails = np.array([0.0, *map(_tail, self._rests)])
        self.errors = np.array([0.0, *map(_lasting_error, self._rests)])

    def _converged(self, octave: int, strongest: float, aim: float) -> hermite.Octave:
        count = hermite.FEWEST
        while True:
            found = hermite.integrate(self.function, self.kinks, octave, count)
            if _tail(found) * strongest**count <= aim or count == hermite.MOST:
                return found
            count *= 2

    def samples(self, length: int) -> Array:
        """The coefficients of the rest and of the kinks, as (2, rows, length, points)."""
        found = np.zeros((2, len(self.counts), length, len(octaves.POINTS)))
        found[0, 0, 0] = 1
        for row, (octave, rest) in enumerate(zip(self._reached, self._rests, strict=True), 1):
            found[0, row, : len(rest.smooth)] = rest.smooth
            found[1, row] = hermite.of_kinks(self.function, self.kinks, octave, length)
        return found

    def interpolated(self, samples: Array, entries: Array, *, first_block: bool) -> Array:
        """From a block of the samples, the coefficients at some entries: (2, orders, entries)."""
        needed, places = np.unique(self.places[entries], return_inverse=True)
        at_zero = np.zeros(2 * _BLOCK)
        if first_block:
            at_zero[0] = faithful.against_blank(self.function)

        def shapes(octave: int) -> Array:
            row = 1 + self._reached.index(octave)
            return octaves.series(samples[:, row].reshape(2 * _BLOCK, -1))

        def norms(octave: int) -> Array:
            return moments.norms(self.function, octave).values

        table: Array = octaves.interpolate(shapes, norms, self.variances[needed], at_zero)
        return table.take(places, axis=1).reshape(2, _BLOCK, -1)


def _kinks_to_take_out(function: sp.Expr, reached: list[int], aim: float) -> tuple[kinks.Kink, ...]:
    """More orders make the rest smoother, but at large variance both parts grow and cancel."""
    for order in range(kinks.HIGHEST_ORDER, -1, -1):
        found = kinks.find(function, order)
        with_them = (hermite.integrate(function, found, n, hermite.FEWEST) for n in reached)
        without = (hermite.integrate(function, (), n, hermite.FEWEST) for n in reached)
        pairs = zip(with_them, without, strict=True)
        if all(_lasting_error(a) <= _lasting_error(b) + aim for a, b in pairs):
            return found
    return ()


def _lasting_error(rest: hermite.Octave) -> float:
    return rest.error + _EPS * rest.cancellation


def _tail(rest: hermite.Octave) -> float:
    """The norm of the coefficients beyond those that were integrated.

    Parseval's identity cannot see less than rounding. There the last quarter stands in for them.
    """
    last_quarter = np.square(rest.smooth[3 * len(rest.smooth) // 4 :]).sum(axis=0).max()
    return math.sqrt(max(rest.missing, last_quarter))


def _series(left: _Side, right: _Side, c: Array, aim: float) -> tuple[Array, Array]:
    """The sum of (a_n a'_n - s_n s'_n) c^n for each entry, and a bound on its relative error."""
    length = int(max(left.counts.max(), right.counts.max()))
    of_left, of_right = left.samples(length), right.samples(length)
    sizes = [np.abs(samples).max(axis=-1) for samples in (of_left, of_right)]
    slips = [octaves.error(samples) for samples in (of_left, of_right)]
    # Each of these is by block, row of the left, and row of the right.
    remaining = np.cumsum(_bound_by_block(*sizes)[::-1], axis=0)[::-1]
    slipped = _bound_by_block(slips[0], sizes[1]) + _bound_by_block(sizes[0], slips[1])

    values = np.zeros_like(c)
    errors = left.errors[left.rows] + right.errors[right.rows]
    errors += _truncation(left, right, of_right, c) + _truncation(right, left, of_left, c)
    active = np.arange(len(c))
    for block, orders in enumerate(slices(0, length, _BLOCK)):
        power = c[active] ** orders.start
        at = block, left.rows[active], right.rows[active]
        rest_of_sum = np.abs(power) * remaining[at]
        # The first block is always summed, so that small correlations keep their digits.
        finished = (rest_of_sum <= aim) & (block > 0)
        errors[active] += np.where(finished, rest_of_sum, np.abs(power) * slipped[at])
        active, power = active[~finished], power[~finished]
        for part in slices(0, len(active), _AT_ONCE):
            entries = active[part]
            r1, s1 = left.interpolated(of_left[:, :, orders], entries, first_block=block == 0)
            r2, s2 = right.interpolated(of_right[:, :, orders], entries, first_block=block == 0)
            terms = r1 * (r2 + s2) + s1 * r2
            values[entries] += power[part] * polyval(c[entries], terms, tensor=False)
    return values, errors


def _bound_by_block(left: Array, right: Array) -> Array:
    """The sum of r r' + r s' + s r' over each block, from two arrays (2, rows, orders)."""
    r1, s1 = left.reshape(2, left.shape[1], -1, _BLOCK).transpose(0, 2, 1, 3)
    r2, s2 = right.reshape(2, right.shape[1], -1, _BLOCK).transpose(0, 2, 3, 1)
    return np.asarray(r1 @ (r2 + s2) + s1 @ r2)


def _truncation(side: _Side, other: _Side, other_samples: Array, c: Array) -> Array:
    """By Cauchy and Schwarz, what the coefficients that `side` lacks could add to each entry."""
    explained = np.cumsum(np.square(other_samples.sum(axis=0)), axis=1).min(axis=-1)
    # What the other has left from each order on, by Parseval's identity.
    left_over = np.sqrt(np.abs(1 - explained) + other.errors[:, None])
    counts = side.counts[side.rows]
    return np.asarray(
        side.tails[side.rows] * left_over[other.rows, counts - 1] * np.abs(c) ** counts
    )


def _of_kinks(left: _Side, right: _Side, c: Array) -> Array:
    """E[S(u) S'(v)], where S and S' are the parts that were taken out."""
    total = np.zeros_like(c)
    for a, b in itertools.product(left.kinks, right.kinks):
        arguments = ("k12", "other", "left", "right", "orientation")
        add = array_code.function(kinks.formula(a, b), arguments)
        for part in slices(0, len(c), _AT_ONCE):
            of_u = kinks.terms_of_both(a, b, left.variances[left.places[part]])
            of_v = kinks.terms_of_both(a, b, right.variances[right.places[part]])
            total[part] = add(total[part], c[part], of_u, of_v, a.facing * b.facing)
    return total


def _mend_by_quadrature(
    left: _Side, right: _Side, c: Array, entries: Array, values: Array, errors: Array
) -> None:
    """Replace the values and errors of those entries, or of the worst, where it does better."""
    cases = np.stack([left.variances[left.places], c, right.variances[right.places]], axis=1)
    distinct, examples, places = np.unique(
        cases[entries], axis=0, return_index=True, return_inverse=True
    )
    found, bounds = values[entries[examples]], errors[entries[examples]]
    for number in np.argsort(bounds)[::-1][:_MOST_INTEGRALS].tolist():
        k11, cosine, k22 = distinct[number].tolist()
        u = quadrature.Unit(left.function, math.sqrt(k11))
        v = quadrature.Unit(right.function, math.sqrt(k22))
        larger, smaller = (u, v) if k11 >= k22 else (v, u)
        sine = math.sqrt((1 - cosine) * (1 + cosine))
        integral = quadrature.of_product(larger, smaller, cosine, sine)
        error = integral.error / (u.mesh.norm * v.mesh.norm or 1)
        if error < bounds[number] or math.isnan(bounds[number]):
            found[number], bounds[number] = integral.value, error
    values[entries], errors[entries] = found[places.ravel()], bounds[places.ravel()]
