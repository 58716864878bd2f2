"""Each primitive's covariance step, as a SymPy expression. The recursion is stated only here.

A rule gives the covariance between pixel alpha1 of one input and pixel alpha2 of another, from:

    k12          an earlier covariance of the same two pixels
    other        a second one
    window[beta] the earlier covariance of the two pixels under filter position beta
    k11, k22     the variances of the two pixels
    h1, h2       other numbers that each depend on one input alone
    x1[i], x2[i] several such numbers, as the inputs' channels
    input1, input2  numbers that are equal if the two inputs are one

The rule of a sum over pixels is the term that one pair of pixels adds to it.
"""

import sympy as sp


class Constant(sp.Symbol):  # type: ignore[misc]
    """A number that is the same for all inputs. Code takes it as an argument, so is reused."""


k11, k22 = sp.symbols("k11 k22", positive=True)
k12, other, h1, h2 = sp.symbols("k12 other h1 h2", real=True)
alpha1, alpha2, beta, i = sp.symbols("alpha1 alpha2 beta i", integer=True)
input1, input2 = sp.symbols("input1 input2", integer=True)
x1, x2, window = map(sp.IndexedBase, ("x1", "x2", "window"))

weight_var, bias_var, state_var = sp.symbols(
    "weight_var bias_var state_var", cls=Constant, nonnegative=True
)
channels, filter_size, pixels = sp.symbols(
    "channels filter_size pixels", cls=Constant, positive=True
)
share, other_share, rate, jitter = sp.symbols(
    "share other_share rate jitter", cls=Constant, real=True
)
coefficients = sp.IndexedBase("coefficients")  # a list of constants: a filter's, or a series'

_OVER_FILTER = (beta, 0, filter_size - 1)

INPUT = sp.Sum(x1[i] * x2[i], (i, 0, channels - 1)) / channels  # Eq. 5
DENSE = bias_var + weight_var * k12
CONV = DENSE.subs(k12, sp.Sum(coefficients[beta] * window[beta], _OVER_FILTER))  # Eq. 7
LOCAL = sp.KroneckerDelta(alpha1, alpha2) * CONV  # Appendix F
POSITIONS = sp.KroneckerDelta(alpha1, alpha2) * DENSE  # each pixel has a bias of its own
EXPECTATION = sp.Function("C")(k11, k12, k22)  # Eq. 10; expectations/ finds its form

FLATTEN = k12 / pixels  # Eq. 16, over the pairs with alpha1 = alpha2
PROJECT = h1 * h2 * k12  # Eq. 18, over all pairs. With h from its matrix, it is any linear map
POOL = sp.Sum(window[beta], _OVER_FILTER) / filter_size  # Eq. 22; beta is a pair of positions
POOL_TERM = POOL.replace(sp.Sum, lambda *_: k12)  # what one pixel pair adds to that
# Two pixels on each side make four pairs. Their weights are x1[0:4] and x2[4:8].
INTERPOLATE = sp.Sum(x1[beta] * x2[beta + 4] * window[beta], _OVER_FILTER)

SCALE = share * k12
SUM = k12 + other
WEIGHTED_SUM = share * k12 + other_share * other
FED_BACK = k12 + state_var * other  # `other` is a recurrent state's, a step earlier on both sides
PRODUCT = k12 * other  # of two independent values
MEANS = h1 * h2  # all that two independent values have in common
PLUS_MEANS = k12 + share * MEANS
TIMES_MEANS = k12 * MEANS

LAYER_NORM = k12 / (sp.sqrt(k11) * sp.sqrt(k22))
SAME_UNIT = sp.KroneckerDelta(alpha1, alpha2) * sp.KroneckerDelta(input1, input2)
DROPOUT = k12 * (1 + SAME_UNIT * rate / (1 - rate))

PINNED = k12 * (1 - SAME_UNIT) + k11 * SAME_UNIT  # k12 again, but for rounding; see equal_inputs.py
JITTERED = k12 * (1 - jitter)  # rounding, put in on purpose; see probe.py
