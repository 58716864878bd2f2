"""An activation's steps: its closed form where that keeps its digits, and otherwise a series."""

import functools
import itertools
import math
import threading
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp

from widelimit.kernels.activations import k11, k12, k22, on_arrays
from widelimit.kernels.backends import arrays
from widelimit.kernels.backends.lowering import Formula, can_lower, left, lower, right
from widelimit.kernels.errors import InputError
from widelimit.kernels.expectations import hermite, series
from widelimit.kernels.expectations.closed_form import closed_form, stored
from widelimit.kernels.inputs import Array
from widelimit.kernels.steps import KERNEL, TANGENT, Step

# Relative to the diagonal, by bytes in a float: the error aimed at, and the one that is warned of.
AIM = {8: 2e-11, 4: 1e-6}
PROMISE = {8: 1e-9, 4: 1e-4}
TANGENT_SLACK = {8: 100, 4: 1}  # the slope is rougher than the function, so its series is slower
_ROUNDING = {8: 1e-12, 4: 4e-6}  # that a closed form may have
ROUGH = 1e6  # a slack that is enough to find the range of the variances further on

# A closed form's terms cancel against a blank input only to within rounding.
_ZERO_IF_BLANK = Step(
    Formula((), k12 * left[0] * right[0]),
    TANGENT,
    TANGENT,
    table=lambda variances: (variances > 0)[None].astype(float),
    rows=range(1),
)

_lock = threading.RLock()  # mpmath's precision is global


@dataclass(frozen=True)
class Range:
    """Variances from 2^low up to 2^(high + 1), and perhaps exactly 0."""

    low: int
    high: int
    has_zero: bool

    @classmethod
    def of(cls, variances: Array) -> "Range":
        positive = variances[variances > 0]
        ends = (positive.min(), positive.max()) if positive.size else (1, 1)
        low, high = (math.frexp(float(end))[1] - 1 for end in ends)
        # Small variances cost little, and a coarse lower end lets layers share their series.
        return cls(low // 4 * 4, high, positive.size < variances.size)

    def __str__(self) -> str:
        return f"variances from {2.0**self.low:.2g} to {2.0 ** (self.high + 1):.2g}"

    def __or__(self, other: "Range") -> "Range":
        has_zero = self.has_zero or other.has_zero
        return Range(min(self.low, other.low), max(self.high, other.high), has_zero)


@dataclass(frozen=True)
class Map:
    """Steps that read the register KERNEL and leave their result in TANGENT, until moved."""

    steps: tuple[Step, ...]
    error: float

    def on(self, source: int, target: int) -> list[Step]:
        moved = {KERNEL: source, TANGENT: target}
        return [
            replace(
                step,
                source=moved.get(step.source, step.source),
                target=moved.get(step.target, step.target),
            )
            for step in self.steps
        ]


@functools.lru_cache(256)
def depends_on_range(function: sp.Expr) -> bool:
    """Stored forms are written to hold at every variance."""
    return stored(function) is None


def choose(function: sp.Expr, variances: Range | None, dtype: np.dtype, slack: float = 1) -> Map:
    """The map whose error is within `slack` times the usual, or else the best there is."""
    with _lock:
        return _choose(function, variances, dtype, slack)


@functools.lru_cache(256)
def _choose(function: sp.Expr, variances: Range | None, dtype: np.dtype, slack: float) -> Map:
    form, exact = closed_form(function), None
    if form is not None and can_lower(form):
        error = _rounding(function, form, variances, dtype) if variances else 0
        blank = variances and variances.has_zero and hermite.at_zero(function) == 0
        exact = Map((Step(lower(form), KERNEL, TANGENT), *[_ZERO_IF_BLANK] * bool(blank)), error)
        if error <= slack * _ROUNDING[dtype.itemsize]:
            return exact
    variances = variances or Range(-4, 3, has_zero=True)
    aim, eps = slack * AIM[dtype.itemsize], float(np.finfo(dtype).eps)
    try:
        octaves = variances.low, variances.high
        summed = Map(*series.steps(function, *octaves, aim, eps, thin=slack < ROUGH))
    except InputError:
        if exact is None:
            raise
        return exact
    return exact if exact and exact.error <= summed.error else summed


def _rounding(function: sp.Expr, form: sp.Expr, variances: Range, dtype: np.dtype) -> float:
    """The form's error in floating point, at the ends of the range. Its terms may cancel."""
    # Even powers of 2 have exact roots, so correlations of +-1 stay exact.
    ends = sorted({variances.low // 2 * 2, (variances.high + 2) // 2 * 2})
    errors = [
        _rounding_at(form, *pair, dtype)
        for pair in itertools.combinations_with_replacement(ends, 2)
    ]
    if variances.has_zero:  # a closed form cannot know phi(0) at a jump
        at_zero = float(on_arrays(function)(np.zeros(()))) ** 2
        errors.append(abs(_in_floats(form, 0, 0, 0, dtype) - at_zero) / (at_zero or 1))
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


@functools.lru_cache(4096)
def _rounding_at(form: sp.Expr, first: int, second: int, dtype: np.dtype) -> float:
    def exactly(*point: sp.Expr) -> sp.Expr:
        value = form.xreplace(dict(zip((k11, k12, k22), point, strict=True)))
        return sp.re(value.evalf(20, maxn=2000))

    a, b = sp.S(2) ** first, sp.S(2) ** second
    scale = sp.sqrt(exactly(a, a, a) * exactly(b, b, b)) or 1
    points = [(a, sp.sqrt(a * b) * sixteenths / 16, b) for sixteenths in (-16, -9, 5, 15, 16)]
    found = (_in_floats(form, float(a), float(k), float(b), dtype) for _, k, _ in points)
    errors = (abs(f - exactly(*point)) / scale for f, point in zip(found, points, strict=True))
    return float(np.max([float(error) for error in errors]))


def _in_floats(form: sp.Expr, first: float, k: float, second: float, dtype: np.dtype) -> float:
    step = Step(lower(form), KERNEL, KERNEL)
    with np.errstate(all="ignore"):
        on_left, on_right = (
            arrays.terms(step.formula, dtype, np.array([variance], float)).astype(dtype)
            for variance in (first, second)
        )
        return float(arrays.apply(step, [np.array([k]).astype(dtype)], None, on_left, on_right)[0])
