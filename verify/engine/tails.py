"""How often a mean of n products phi(x) phi(y) is far from its expectation (Eq. 62), exactly."""

import functools

import numpy as np
from scipy import stats

# For ReLU with x = y standard normal. Then phi(x) phi(y) has these moments, and meets Eq. 116
# with kappa = 1, since E x^2p = (2p - 1)!! is at most p^p.
MEAN, VARIANCE, FOURTH_MOMENT, KAPPA = 0.5, 1.25, 1.5, 1
SET_UP = "ReLU, with x = y standard normal"
WIDTHS, DEVIATIONS = (1, 3, 10, 100, 1000, 10_000), (0.01, 0.03, 0.1, 0.3, 1, 3, 20)


@functools.cache
def probability(n: int, deviation: float) -> float:
    """The sum is chi-squared, with as many degrees of freedom as there are positive units."""
    reach = min(20 * int(n**0.5), n // 2 + 1)  # the binomial's mass beyond this underflows
    active = np.arange(max(n // 2 - reach, 1), min(n // 2 + reach, n) + 1)
    below = stats.chi2.cdf(n * (MEAN - deviation), active)
    above = stats.chi2.sf(n * (MEAN + deviation), active)
    total = float(stats.binom.pmf(active, n, 0.5) @ (below + above))
    if deviation < MEAN:  # with no positive unit the sum is 0, which is then too far as well
        total += 0.5**n
    return total
