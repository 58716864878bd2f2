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

import functools
import math
from typing import assert_never

import numpy as np
import sympy as sp

from widelimit.kernels import layers as nn
from widelimit.kernels.activations import k11, k12, k22
from widelimit.kernels.errors import InputError
from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.inputs import Array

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


def rule(layer: nn.Primitive) -> sp.Expr:
    """The layer's covariance step."""
    match layer:
        case nn.Dense():
            return DENSE
        case nn.Conv():
            return CONV
        case nn.Local():
            return LOCAL
        case nn.Activation():
            form = closed_form(layer.function)
            return EXPECTATION if form is None else form
        case nn.AvgPool():
            return POOL
        case nn.LayerNorm():
            return LAYER_NORM
        case nn.Dropout():
            return DROPOUT
        case nn.Residual():
            return RESIDUAL
        case nn.Flatten():
            return FLATTEN
        case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
            return PROJECT
        case nn.MaxPool():
            raise InputError(
                "max pooling has no exact kernel. Estimate it with widelimit.monte_carlo, or use "
                "avg_pool"
            )
        case _:
            assert_never(layer)


@functools.cache
def tangent(step: sp.Expr) -> sp.Expr:
    """The NTK's step, for a rule that is affine in the covariances (Jacot et al. 2018).

    Here k12 and window hold the NTK, which the rule's derivative carries forward. A layer's own
    weights and biases add their variances times its derivatives in them. That comes to the new
    covariance, which `other` then holds.
    """
    size = sp.Dummy()
    carried = step.xreplace({k: size * k for k in (k12, other, window[beta])})
    carried = carried.diff(size)
    return carried + other * int(step.has(weight_var))


def constants(layer: nn.Primitive, shape: tuple[int, ...]) -> dict[str, float | list[float]]:
    """The values of the rule's remaining symbols, by name, on pixels of the given shape."""
    if isinstance(layer, nn.Dropout):
        return {"rate": layer.rate}
    if not isinstance(layer, nn.Affine):
        return {"pixels": math.prod(shape)} if isinstance(layer, nn.Flatten) else {}
    values: dict[str, float | list[float]] = {
        "weight_var": layer.weight_var,
        "bias_var": layer.bias_var,
    }
    if isinstance(layer, nn.Filtered):
        size = values["filter_size"] = math.prod(layer.filter)
        uniform = layer.filter_var is None
        values["filter_var"] = (
            [1 / size] * size if uniform else np.asarray(layer.filter_var).ravel().tolist()
        )
    return values


def projection(layer: nn.GlobalAvgPool | nn.Pixel | nn.Project, shape: tuple[int, ...]) -> Array:
    """The weights h that make the layer a case of Eq. 18."""
    match layer:
        case nn.GlobalAvgPool():
            return np.full(shape, 1 / math.prod(shape))  # Eq. 19
        case nn.Pixel():
            weights = np.zeros(shape)
            weights[tuple(layer.index)] = 1  # Eq. 20
            return weights
        case nn.Project():
            return np.asarray(layer.weights)
        case _:
            assert_never(layer)
