"""The steps that stand for an expectation, once the variances that reach it are known."""

import math
from dataclasses import replace

import numpy as np

from widelimit.kernels.expectations import activation_maps
from widelimit.kernels.expectations.activation_maps import Map, Range
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import Step


def chosen_map(equation: Equation, variances: Range | None, dtype: np.dtype) -> Map:
    """The closed form or series of an expectation whose two functions are the same."""
    assert equation.functions is not None
    function = equation.functions[0]
    if not equation.is_slope:
        return activation_maps.choose(function, variances, dtype)
    if variances is not None:  # where a variance is 0 the NTK is too, whatever the slope
        variances = replace(variances, has_zero=False)
    slack = math.sqrt(activation_maps.TANGENT_SLACK[dtype.itemsize])
    return activation_maps.choose(function, variances, dtype, slack)


def steps_before(register: int, *, pinned: bool, jitter: float) -> list[Step]:
    """What is first done to the covariance. See runtime/equal_inputs.py and runtime/probe.py."""
    steps = []
    if jitter:
        steps.append(Step(lower(rules.JITTERED), register, register, None, {"jitter": jitter}))
    if pinned:
        steps.append(Step(lower(rules.PINNED), register, register))
    return steps
