"""Measure a kernel's error on the inputs where it is likely to be largest.

Bounds hold for any inputs, so they are far too large for most. Where one exceeds the promise, a few
inputs are run twice: as usual, and with every map's error and some rounding put in on purpose.
They are the smallest, the largest, and the pairs that are most nearly parallel.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.runtime import equal_inputs
from widelimit.kernels.runtime.evaluation import Job
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas.lowering import SATURATION
from widelimit.kernels.support.progress import Progress

_EPS = float(np.finfo(float).eps)
JITTER = 2 * _EPS  # on a covariance, at each activation
_PARALLEL = 8 * _EPS  # an angle that comes of rounding the inputs themselves
_UNSEEN = math.sqrt(2 * SATURATION * _EPS)  # an angle that is taken as 0
_CANDIDATES, _PAIRS = 64, 2
_VALUES_IN_A_BLOCK, _LARGEST_BLOCK = 2**21, 1024


class Finding(NamedTuple):
    error: float  # relative to the diagonal
    row: int
    column: int


def worst_entry(plan: Plan, sides: Sequence[Inputs], backend: str, *, diagonal: bool) -> Finding:
    """Of the kernel between the first side and the last, or of its diagonal alone."""
    sides = equal_inputs.with_duplicates_joined(plan.graph.recursion, sides)
    first, last = sides[0], sides[-1]
    rows = extreme_inputs(first.x)
    columns = list(rows) if last is first else extreme_inputs(last.x)
    jitter = JITTER
    if not diagonal:
        for angle, row, column in _closest(plan, first, last, devices.for_backend(backend)):
            rows.append(row)
            columns.append(column)
            if _PARALLEL < angle < _UNSEEN:
                jitter = 2 * SATURATION * _EPS
    if len(sides) == 1:
        rows = columns = rows + columns
    rows, columns = sorted(set(rows)), sorted(set(columns))
    picked = [(first, rows)] if len(sides) == 1 else [(first, rows), (last, columns)]
    inputs = Inputs(
        np.concatenate([devices.on_host(side.x[chosen]) for side, chosen in picked]),
        np.concatenate([side.numbers[chosen] for side, chosen in picked]),
    )
    errors = _changes(plan, jitter, inputs, backend)[: len(rows), -len(columns) :]
    if diagonal:
        errors = np.diag(np.diag(errors))
    row, column = divmod(int(errors.argmax()), len(columns))
    return Finding(float(errors[row, column]), rows[row], columns[column])


def extreme_inputs(x: Array) -> list[int]:
    """The input with the largest value, and that with the smallest largest, but for blank ones."""
    peaks = np.empty(len(x))
    for rows in slices(0, len(x), max(_VALUES_IN_A_BLOCK // x[0].size, 1)):
        axes = tuple(range(1, x.ndim))
        ends = (
            devices.on_host(end).astype(float) for end in (x[rows].min(axes), x[rows].max(axes))
        )
        peaks[rows] = np.abs(list(ends)).max(axis=0)
    return [int(peaks.argmax()), int(np.where(peaks > 0, peaks, np.inf).argmin())]


def _changes(plan: Plan, jitter: float, inputs: Inputs, backend: str) -> Array:
    """For each pair of inputs, the most that an entry moves, relative to the diagonal."""
    usual = _kernel(plan, inputs, backend)
    count = len(inputs.x)
    try:
        disturbed = _kernel(plan.changed(jitter=jitter), inputs, backend)
    except InputError:  # the disturbance took it out of range
        return np.ones((count, count))
    sd = np.sqrt(np.abs(np.diag(usual)))
    with np.errstate(all="ignore"):
        changes = np.where(disturbed == usual, 0, np.abs(disturbed - usual) / sd / sd[:, None])
    size = len(usual) // count
    return np.asarray(changes.reshape(count, size, count, size).max(axis=(1, 3)))


def _kernel(plan: Plan, inputs: Inputs, backend: str) -> Array:
    job = Job(plan, backend)
    kernel = np.zeros((len(inputs.x) * job.rows_in_an_input,) * 2)
    with Progress("kernel", 1, show=False) as bar:
        terms = job.prepare(inputs, bar)
        job.fill(kernel, terms, terms, bar)
    return np.triu(kernel) + np.triu(kernel, 1).T


def _closest(plan: Plan, first: Inputs, last: Inputs, xp: Any) -> list[tuple[float, int, int]]:
    """A few pairs of different inputs, with their angle: the least that is not 0, and the least."""
    weights = next((node.weights for node in plan.graph.nodes if node.weights), None)
    bias = math.sqrt(weights.bias_var / weights.weight_var) if weights and weights.weight_var else 0

    def directions(x: Array) -> Any:
        """Unit vectors, at the angles that the first layer's outputs have."""
        values = xp.asarray(x, float).reshape(len(x), -1) / math.sqrt(x[0].size)
        values = xp.concatenate([values, xp.full((len(x), 1), bias)], axis=1)
        values /= xp.maximum(xp.abs(values).max(axis=1, keepdims=True), np.finfo(float).tiny)
        return values / xp.maximum(xp.sqrt((values * values).sum(axis=1, keepdims=True)), 1)

    size = min(max(_VALUES_IN_A_BLOCK // first.x[0].size, 1), _LARGEST_BLOCK)
    found: list[tuple[float, int, int]] = []
    for rows, columns in itertools.product(*(slices(0, len(s.x), size) for s in (first, last))):
        if first is last and columns.start < rows.start:
            continue
        left, right = directions(first.x[rows]), directions(last.x[columns])
        cosines = devices.on_host(left @ right.T)
        closeness = np.abs(cosines)
        closeness[first.numbers[rows, None] == last.numbers[columns]] = -1
        # The closest of those that a cosine tells apart, and some of those that it does not.
        unseen = closeness > 1 - _UNSEEN**2
        places = np.flatnonzero(unseen)
        places = places[:: 1 + len(places) // _CANDIDATES].tolist()
        places.append(int(np.where(unseen, -1, closeness).argmax()))
        for i, j in (divmod(place, len(right)) for place in places):
            if closeness[i, j] > 0:
                gap = left[i] - math.copysign(1, cosines[i, j]) * right[j]
                found.append((math.sqrt(float(gap @ gap)), rows.start + i, columns.start + j))
    found.sort()
    return found[:1] + [pair for pair in found if pair[0] > _PARALLEL][:_PAIRS]
