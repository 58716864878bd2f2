"""Each layer's covariance step, as a SymPy expression. The recursion is stated only here.

A rule gives the covariance between pixel alpha1 of one input and pixel alpha2 of another, after
the layer, from these before it:

    k12          the covariance of the same two pixels
    k11, k22     their variances
    window[beta] the covariance of the two pixels shifted by filter position beta
    x1[i], x2[i] channel i of the two inputs
    input1, input2  numbers that are equal if the two inputs are one
    other        in a residual layer, k12 of the other branch

A readout's rule is the term that one pixel pair adds to the kernel.
"""

import sympy as sp

k11, k22 = sp.symbols("k11 k22", positive=True)
k12 = sp.Symbol("k12", real=True)
weight_var, bias_var = sp.symbols("weight_var bias_var", nonnegative=True)
channels, filter_size, pixels = sp.symbols("channels filter_size pixels", positive=True)
alpha1, alpha2, beta, i = sp.symbols("alpha1 alpha2 beta i", integer=True)
input1, input2 = sp.symbols("input1 input2", integer=True)
h1, h2, other, rate, jitter = sp.symbols("h1 h2 other rate jitter", real=True)
x1, x2, window, filter_var = map(sp.IndexedBase, ("x1", "x2", "window", "filter_var"))

INPUT = sp.Sum(x1[i] * x2[i], (i, 0, channels - 1)) / channels  # Eq. 5
DENSE = bias_var + weight_var * k12
CONV = DENSE.subs(k12, sp.Sum(filter_var[beta] * window[beta], (beta, 0, filter_size - 1)))  # Eq. 7
LOCAL = sp.KroneckerDelta(alpha1, alpha2) * CONV  # Appendix F
FLATTEN = k12 / pixels  # Eq. 16, over the pairs with alpha1 = alpha2
PROJECT = h1 * h2 * k12  # Eq. 18, over all pairs
POOL = sp.Sum(window[beta], (beta, 0, filter_size - 1)) / filter_size  # Eq. 22; beta is a pair
POOL_TERM = POOL.replace(sp.Sum, lambda *_: k12)  # what one pixel pair adds to that
LAYER_NORM = k12 / (sp.sqrt(k11) * sp.sqrt(k22))
SAME_UNIT = sp.KroneckerDelta(alpha1, alpha2) * sp.KroneckerDelta(input1, input2)
DROPOUT = k12 * (1 + SAME_UNIT * rate / (1 - rate))
PINNED = k12 * (1 - SAME_UNIT) + k11 * SAME_UNIT  # k12 again, but for rounding; see chaos.py
JITTERED = k12 * (1 - jitter)  # rounding, put in on purpose; see probe.py
RESIDUAL = k12 + other  # the branches are uncorrelated; layer_order.py sees to that
EXPECTATION = sp.Function("C")(k11, k12, k22)  # stands for Eq. 10 where it has no closed form
