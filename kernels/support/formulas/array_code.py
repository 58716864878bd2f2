"""A formula as one vectorised function of whole arrays.

The code uses only what NumPy and CuPy share, and reaches it through `xp`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import bilinear_forms, rules
from widelimit.kernels.support.formulas.lowering import SATURATION, Formula, constants
from widelimit.kernels.support.formulas.printing import Dialect
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import Step

ARRAYS = Dialect(
    number="{}",
    element="{}[{}]".format,
    calls={
        **{name: f"xp.{name}({{}})" for name in ("sqrt", "exp", "sin", "cos")},
        **{name: f"special.{name}({{}})" for name in ("erf", "erfi")},
        "acos": "xp.arccos({})",
        "asin": "xp.arcsin({})",
        "Abs": "xp.abs({})",
        "nonnegative": "xp.maximum({}, 0.0)",
        "clip": "xp.clip({}, -1.0, 1.0)",
        "saturate": "saturate({})",
        "squared": "{} ** 2**{}",
        "bilinear": "bilinear({}, {}, {}, left, right, coefficients)",
        "KroneckerDelta": "({} == {})",
        "Piecewise": "xp.where({1}, {0}, {2})",
        "Sum": "sum({} for {} in range({}))",
    },
)
SATURATE = f"""\
def saturate(c):
    return xp.where(xp.abs(c) > 1 - {SATURATION} * xp.finfo(c.dtype).eps, xp.sign(c), c)
"""
_AFTER_INNER_PRODUCT = Formula((), rules.INPUT.replace(sp.Sum, lambda *_: k12))
_ONE_SIDED = ("k11", "h1", "alpha1", "input1")


def arguments(formula: Formula) -> tuple[str, ...]:
    return ("k12", "window", "other", "left", "right", *constants(formula))


def source(formula: Formula, names: Sequence[str]) -> str:
    lines = [f"def step({', '.join(names)}):", *ARRAYS.body(formula, "return")]
    return "\n    ".join(lines) + "\n"


@functools.cache
def function(formula: Formula, names: tuple[str, ...], xp: Any = np) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"xp": xp, "special": devices.special(xp)}
    namespace["bilinear"] = bilinear_forms.on_arrays
    exec(SATURATE + source(formula, names), namespace)  # the printer passes on no user's text
    compiled: Callable[..., Any] = namespace["step"]
    return compiled


def apply(step: Step, window: Sequence[Any], other: Any, left: Any, right: Any) -> Any:
    """One step. `window` is the source under each filter position, or else just the source."""
    first = window[0]
    xp = devices.of(left if first is None else first)
    if step.formula.result.is_number:
        return xp.full_like(first, float(step.formula.result))
    values = (step.constants[name] for name in constants(step.formula))
    compiled = function(step.formula, arguments(step.formula), xp)
    result = compiled(first, window, other, left, right, *values)
    return result if first is None else result.astype(first.dtype, copy=False)


def terms(formula: Formula, dtype: np.dtype, variances: Array, *others: Array | None) -> Any:
    """The formula's one-sided terms, given k11 and perhaps h1, alpha1 and input1."""
    xp = devices.of(variances)
    table = xp.empty((len(formula.terms), *variances.shape))
    with np.errstate(all="ignore"):
        for row, term in zip(table, formula.terms, strict=True):
            names = _ONE_SIDED[: 1 + len(others)]
            row[:] = function(Formula((), term), names, xp)(variances, *others)
        # 1/0 at zero variance. The covariance is 0 there too, so any finite value serves.
        table[~(xp.abs(table) <= float(np.finfo(dtype).max)) & (variances < 1)] = 0
    return table


def terms_of(step: Step, moment: Array, pixels: Array, inputs: Array) -> Any:
    """What the step needs of one side, in float64, with a first axis for its terms."""
    if step.table:
        return step.table(moment)[step.rows.start : step.rows.stop]
    return terms(step.formula, np.dtype(np.float64), moment, moment, pixels, inputs)


def input_kernel(x1: Array, x2: Array) -> Any:
    """The input rule on vectors, with its sum of products left to BLAS."""
    return function(_AFTER_INNER_PRODUCT, ("k12", "channels"))(
        x1 @ x2.swapaxes(-1, -2), x1.shape[-1]
    )
