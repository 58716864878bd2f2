"""Each layer's rule."""

import functools
import math
from typing import assert_never

import numpy as np
import sympy as sp

from widelimit.kernels.expectations.closed_form import closed_form
from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules


def rule(layer: nn.Layer) -> sp.Expr:
    """The layer's covariance step."""
    match layer:
        case nn.Dense():
            return rules.DENSE
        case nn.Conv():
            return rules.CONV
        case nn.Local():
            return rules.LOCAL
        case nn.Activation():
            form = closed_form(layer.function)
            return rules.EXPECTATION if form is None else form
        case nn.AvgPool():
            return rules.POOL
        case nn.LayerNorm():
            return rules.LAYER_NORM
        case nn.Dropout():
            return rules.DROPOUT
        case nn.Residual():
            return rules.RESIDUAL
        case nn.Flatten():
            return rules.FLATTEN
        case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
            return rules.PROJECT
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
    carried = step.xreplace(
        {k: size * k for k in (rules.k12, rules.other, rules.window[rules.beta])}
    )
    carried = carried.diff(size)
    return carried + rules.other * int(step.has(rules.weight_var))


def constants(layer: nn.Layer, shape: tuple[int, ...]) -> dict[str, float | list[float]]:
    """The values of the rule's remaining symbols, by name, on pixels of the given shape."""
    if isinstance(layer, nn.Dropout):
        return {"rate": layer.rate}
    if not isinstance(layer, nn.WithWeights):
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
