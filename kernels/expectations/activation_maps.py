"""An activation's steps: its closed form where that keeps its digits, and otherwise a series."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import sympy as sp

from widelimit.kernels.expectations import (
    angle_series,
    faithful,
    form_steps,
    guards,
    rounding,
    series,
)
from widelimit.kernels.expectations.closed_form import closed_form, stored
from widelimit.kernels.expectations.uncertainty import Uncertainty
from widelimit.kernels.model.functions.pieces import is_scale_free
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas.lowering import Formula, can_lower, left, right
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT, Step
from widelimit.kernels.support.locks import fork_safe_lock

# Relative to the diagonal, by bytes in a float: the error aimed at, and the one that is warned of.
AIM = {8: 2e-11, 4: 1e-6}
_AIM_IN_THE_ANGLE = {8: 1e-10, 4: 1e-6}
PROMISE = {8: 1e-9, 4: 1e-4}
TANGENT_SLACK = {8: 100, 4: 1}  # the slope is rougher than the function, so its series is slower
_ROUNDING = {8: 1e-11, 4: 1e-5}  # that a closed form may have
_LEAST_OCTAVE = 1074  # the smallest float is 2 to minus this
_NARROW_GAP = 4  # octaves
_LARGE_OCTAVE = 6  # above it, a series is no better than a closed form near correlation +-1
_GUARDED_FROM = 0.5  # of the promise
_RARE = 0.02  # of the variances
ROUGH = 1e6  # a slack that is enough to find the range of the variances further on

# A closed form's terms cancel against a blank input only to within rounding.
_ZERO_IF_BLANK = Step(
    Formula((), k12 * left[0] * right[0]),
    TANGENT,
    TANGENT,
    table=lambda variances: (variances > 0)[None].astype(float),
    rows=range(1),
)

_lock = fork_safe_lock()  # mpmath's precision is global


@dataclass(frozen=True)
class Range:
    """Variances in some octaves, each from 2^n up to 2^(n + 1), and perhaps exactly 0."""

    octaves: frozenset[int]
    has_zero: bool = False
    peak: float = 1  # the largest
    counts: Counter[int] = field(default_factory=Counter, compare=False)  # in each octave
    bulk: int | None = None  # see `in_a_long_job`

    @classmethod
    def of(cls, variances: Array) -> "Range":
        """The octaves that an array of variances reaches."""
        xp = devices.of(variances)
        positive = variances[variances > 0]
        if not positive.size:
            return cls(frozenset(), has_zero=True, peak=0)
        counts = xp.bincount(xp.frexp(positive)[1] + (_LEAST_OCTAVE - 1))
        places = xp.flatnonzero(counts)
        octaves = (places - _LEAST_OCTAVE).tolist()
        in_each = Counter(dict(zip(octaves, counts[places].tolist(), strict=True)))
        has_zero = positive.size < variances.size
        return cls(frozenset(octaves), has_zero, float(positive.max()), in_each)

    def in_a_long_job(self) -> "Range":
        """With the octave that few variances exceed, which asks for the series in the angle."""
        above = 0
        for octave in sorted(self.counts, reverse=True):
            above += self.counts[octave]
            if above > _RARE * self.counts.total():
                return replace(self, bulk=octave)
        return self

    @property
    def low(self) -> int:
        """The lowest octave."""
        return min(self.octaves, default=0)

    @property
    def high(self) -> int:
        """The highest octave."""
        return max(self.octaves, default=0)

    def filled(self) -> "Range":
        """Without narrow gaps, and with a coarse lower end, so that layers share their series."""
        found = {self.high, *range(self.low // 4 * 4, min(self.low, 0))}  # small ones cost little
        for low, high in itertools.pairwise(sorted(self.octaves)):
            found.add(low)
            if high - low <= _NARROW_GAP:
                found.update(range(low, high))
        return Range(frozenset(found), self.has_zero, bulk=self.bulk)

    def __str__(self) -> str:
        return f"variances from {2.0**self.low:.2g} to {2.0**self.high * 2:.2g}"

    def __or__(self, other: "Range") -> "Range":
        return Range(
            self.octaves | other.octaves,
            self.has_zero or other.has_zero,
            max(self.peak, other.peak),
            self.counts + other.counts,
        )


@dataclass(frozen=True)
class Map:
    """Steps that read the register KERNEL and leave their result in TANGENT, until moved.

    A map that may be off by more than is promised is `guarded`; see guards.py.
    """

    function: sp.Expr
    steps: tuple[Step, ...]
    uncertainty: Uncertainty | None = None  # None for a form that holds at every variance
    guarded: bool = False

    @property
    def error(self) -> float:
        """The most that it may be off, relative to the diagonal."""
        return self.uncertainty.worst if self.uncertainty else 0

    @property
    def noise(self) -> float:
        """The most that rounding alone does at correlation 1, relative to the diagonal."""
        return float(self.uncertainty.noise.max()) if self.uncertainty else 0

    def doubted(self) -> "Map":
        """With its error put in on purpose, to see what that does to the kernel."""
        if self.uncertainty is None:
            return self
        doubt = guards.doubt(self.function, self.uncertainty, in_full=self.guarded)
        return replace(self, steps=(series.correlation_step(), *self.steps, *doubt))

    def on(self, source: int, target: int) -> list[Step]:
        """Its steps, reading the register `source` and leaving their result in `target`."""
        moved = {KERNEL: source, TANGENT: target}
        return [
            replace(
                step,
                source=moved.get(step.source, step.source),
                target=moved.get(step.target, step.target),
            )
            for step in self.steps
        ]


def promise(dtype: np.dtype, *, tangent: bool) -> float:
    """The error of a kernel, relative to its diagonal, above which there is a warning."""
    return PROMISE[dtype.itemsize] * (TANGENT_SLACK[dtype.itemsize] if tangent else 1)


@functools.lru_cache(256)
def depends_on_range(function: sp.Expr) -> bool:
    """A stored form holds wherever the map is well conditioned, and a scale-free one everywhere."""
    return stored(function) is None and not is_scale_free(function)


def choose(function: sp.Expr, variances: Range | None, dtype: np.dtype, slack: float = 1) -> Map:
    """K -> E[phi(u) phi(v)], within `slack` times the usual error, or else the best there is.

    Args:
        function: phi, an expression in x.
        variances: Those that the map will meet. It may be None unless `depends_on_range`.
        dtype: Of the floats that will run the steps.
        slack: How many times the usual error is acceptable.
    """
    if variances is not None:
        variances = variances.filled()
    with _lock:
        return _choose(function, variances, dtype, slack)


@functools.lru_cache(1024)
def _choose(function: sp.Expr, variances: Range | None, dtype: np.dtype, slack: float) -> Map:
    if variances and variances.has_zero and not math.isfinite(faithful.at_zero(function)):
        raise InputError("it has no finite value at 0, and an input is blank there. Add a bias")
    found = _best(function, variances, dtype, slack)
    if found.error <= _tolerable(dtype, slack):
        return found
    return replace(found, steps=found.steps + guards.steps(function), guarded=True)


def _tolerable(dtype: np.dtype, slack: float) -> float:
    """The error up to which a map needs no guard."""
    return _GUARDED_FROM * slack * PROMISE[dtype.itemsize]


def _best(function: sp.Expr, variances: Range | None, dtype: np.dtype, slack: float) -> Map:
    if leaky := form_steps.by_relu(function):
        return Map(function, leaky)
    form = closed_form(function)
    candidates = []
    tolerable = _tolerable(dtype, slack)
    if form is not None and can_lower(form):
        if variances is None:
            return Map(function, (form_steps.step(function, form),))
        for spelling in rounding.spellings(form):
            candidates.append(_closed(function, spelling, variances, dtype))
            error = _errors(candidates[-1])
            # What is lost near correlation +-1 alone, at large variance, a series would lose too.
            unbeaten = variances.high > _LARGE_OCTAVE or error.near.min() <= tolerable
            if unbeaten and error.anywhere.max() <= slack * _ROUNDING[dtype.itemsize]:
                return candidates[-1]
    variances = variances or Range(frozenset(range(-4, 4)), has_zero=True)
    try:
        short = _in_the_angle(function, variances, dtype, slack)
        candidates.append(short or _by_series(function, variances, dtype, slack))
    except InputError:
        if not candidates:
            raise
    # An error at any correlation is worse than one near +-1.
    return min(candidates, key=lambda c: (max(_errors(c).anywhere.max(), tolerable), c.error))


def _by_series(function: sp.Expr, variances: Range, dtype: np.dtype, slack: float) -> Map:
    aim = slack * AIM[dtype.itemsize]
    eps = float(np.finfo(dtype).eps)
    octaves = sorted(variances.octaves)
    steps, uncertainty = series.steps(function, octaves, aim, eps, thin=slack < ROUGH)
    return Map(function, steps, uncertainty)


def _in_the_angle(function: sp.Expr, variances: Range, dtype: np.dtype, slack: float) -> Map | None:
    """None unless the job is long enough, and the series needs no guard."""
    if variances.bulk is None:
        return None
    aim = slack * _AIM_IN_THE_ANGLE[dtype.itemsize]
    eps = float(np.finfo(dtype).eps)
    octaves = sorted(variances.octaves)
    found = angle_series.steps(
        function, octaves, variances.bulk, aim, eps, has_zero=variances.has_zero
    )
    if found is None or found[1].worst > _tolerable(dtype, slack):
        return None
    return Map(function, *found)


def _closed(function: sp.Expr, form: sp.Expr, variances: Range, dtype: np.dtype) -> Map:
    steps = [form_steps.step(function, form)]
    uncertainty = rounding.uncertainty(function, form, sorted(variances.octaves), dtype)
    if variances.has_zero and faithful.at_zero(function) == 0:
        steps.append(_ZERO_IF_BLANK)
    elif variances.has_zero:
        blank = rounding.against_blank(function, form, variances.high, dtype)
        uncertainty = replace(uncertainty, anywhere=uncertainty.anywhere + blank)
    return Map(function, tuple(steps), uncertainty)


def _errors(candidate: Map) -> Uncertainty:
    assert candidate.uncertainty is not None
    return candidate.uncertainty
