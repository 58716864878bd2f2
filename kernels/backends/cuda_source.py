"""A step as a CUDA device function of one slot's values."""

import functools
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels import rules
from widelimit.kernels.activations import k12
from widelimit.kernels.backends.lowering import SATURATION, Formula, constants, left, saturate
from widelimit.kernels.backends.printing import LARGEST_UNROLLED_FILTER, Dialect
from widelimit.kernels.steps import Step

_CUDA = Dialect(
    number="real({})",
    element="{}_{}".format,
    declaration="const real ",
    calls={
        **{name: name + "({})" for name in ("sqrt", "exp", "sin", "cos", "erf", "acos", "asin")},
        "Abs": "fabs({})",
        "nonnegative": "fmax({}, real(0))",
        "clip": "fmin(fmax({}, real(-1)), real(1))",
        "saturate": "({0} > edge ? real(1) : {0} < -edge ? real(-1) : {0})",
        "KroneckerDelta": "real({} == {})",
        "Piecewise": "({1} ? {0} : {2})",
    },
)


class Kernel(NamedTuple):
    source: str
    reads: tuple[tuple[str, int | None], ...]  # each argument's name, and its index if it has one

    @property
    def arguments(self) -> list[str]:
        return [name if at is None else f"{name}_{at}" for name, at in self.reads]


def kernel(step: Step, dtype: np.dtype) -> Kernel | None:
    """None for a sum too long to pass as arguments."""
    length = step.constants.get("channels") or step.constants.get("filter_size") or 0
    assert isinstance(length, int)
    return _kernel(step.formula, length, dtype) if length <= LARGEST_UNROLLED_FILTER else None


@functools.cache
def _kernel(formula: Formula, length: int, dtype: np.dtype) -> Kernel:
    sizes = dict.fromkeys((rules.channels, rules.filter_size), length)
    sums = {total: total.subs(sizes).doit() for total in formula.result.atoms(sp.Sum)}
    formula = Formula(formula.lines, formula.result.xreplace(sums))
    used = formula.expressions
    indexed = sorted((str(item.base), int(item.indices[0])) for item in used.atoms(sp.Indexed))
    # A constant formula takes k12 too, which gives its result a shape.
    plain = ["k12"] * (used.has(k12) or not used.has(left, rules.window))
    plain += ["other"] * used.has(rules.other)
    plain += [name for name in constants(formula) if name != "filter_var"]
    unnamed = Kernel("", (*((name, None) for name in plain), *indexed))

    real = "double" if dtype == np.float64 else "float"
    edge = f"const real edge = real({1 - SATURATION * float(np.finfo(dtype).eps)!r})"
    lines = [f"typedef {real} real", *[edge] * used.has(saturate), *_CUDA.body(formula, "return")]
    parameters = ", ".join(f"{real} {name}" for name in unnamed.arguments)
    body = "".join(f"    {line};\n" for line in lines)
    return unnamed._replace(source=f"__device__ {real} widelimit_step({parameters}) {{\n{body}}}\n")
