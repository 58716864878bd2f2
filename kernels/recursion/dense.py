"""The plain executor: every equation on whole covariances, in float64. It is the reference.

It runs any recursion, on inputs of any two shapes. A covariance is an array of shape
(left inputs, right inputs, left pixels, right pixels), so time and memory go as pixels squared.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.expectations import cross
from widelimit.kernels.model.primitives import Filter, Sizes, Value
from widelimit.kernels.recursion import geometry
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.moment_values import MomentValues, mixed
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import KERNEL, TANGENT, Step

_DOUBLE = np.dtype(np.float64)

# The steps of an expectation of one function, from the register KERNEL to TANGENT.
StepsOf = Callable[[Equation], Sequence[Step]]


class Batch(NamedTuple):
    """Inputs of one shape, as (count, *pixels, channels). `numbers` tell them apart."""

    x: Array
    numbers: Array
    shapes: Mapping[Value, Sizes]
    moments: MomentValues


class _Side(NamedTuple):
    """A batch, with the axes of a covariance along which its inputs and its pixels lie."""

    batch: Batch
    inputs_axis: int
    pixels_axis: int

    def placed(self, values: Array) -> Array:
        """From (inputs or 1, pixels or 1) to the axes of a covariance."""
        shape = [1] * 4
        shape[self.inputs_axis], shape[self.pixels_axis] = values.shape
        return values.reshape(shape)

    def pixels(self, equation: Equation) -> Sizes:
        return self.batch.shapes[equation.values[self.pixels_axis - 2]]

    def moment(self, equation: Equation) -> Array | None:
        moment = equation.moments[self.pixels_axis - 2]
        if moment is None:
            return None
        return self.placed(self.batch.moments[moment].reshape(len(self.batch.x), -1))


def run(
    equations: Sequence[Equation],
    left: Batch,
    right: Batch | None,
    steps_of: StepsOf,
    errors: Callable[[Equation], np.errstate] = lambda _: np.errstate(all="ignore"),
) -> Iterator[tuple[Equation, Array]]:
    """Each equation with its covariance, in order.

    With no `right`, each input meets itself alone, and the second axis has length 1. The caller
    then notes the variances in the batch's moments, before it asks for the next equation.
    `errors` says what NumPy does at an underflow in each equation.
    """
    sides = _Side(left, 0, 2), (_Side(left, 0, 3) if right is None else _Side(right, 1, 3))
    last_reader = {operand: equation for equation in equations for operand in equation.operands}
    held: dict[Equation | None, Any] = {}
    for equation in equations:
        operands = held.get(equation.source), held.get(equation.other)
        with blamed_on(equation.label), errors(equation):
            covariance = _evaluated(equation, *operands, sides, steps_of)
        for operand in set(equation.operands):
            if last_reader[operand] is equation:
                del held[operand]
        if equation in last_reader:
            held[equation] = covariance
        yield equation, covariance


def most_held(equations: Sequence[Equation]) -> int:
    """How many covariances `run` holds at once, at most."""
    last_reader = {operand: equation for equation in equations for operand in equation.operands}
    held = most = 0
    for equation in equations:
        most = max(most, held + 1)
        held += 1 - sum(last_reader[operand] is equation for operand in set(equation.operands))
    return most


def _evaluated(
    equation: Equation, k: Any, other: Any, sides: tuple[_Side, _Side], steps_of: StepsOf
) -> Any:
    if equation.functions:
        return _expectation(equation, k, sides, steps_of)
    if equation.reads is Contraction.CHANNELS:
        return _inner_products(*sides)
    if isinstance(equation.reads, Mixing):
        return _mixing(equation, equation.reads, k, sides)

    constants = equation.numbers()
    window: Sequence[Any] = [k]
    if equation.reads is Contraction.TRACE:
        constants["pixels"] = k.shape[2]
        window = [k.diagonal(axis1=2, axis2=3)]
    elif isinstance(equation.reads, Filter):
        window = _UnderFilter(equation, equation.reads, k, sides)
    step = Step(lower(equation.rule), KERNEL, KERNEL, None, constants)
    result = array_code.apply(step, window, other, *(_terms(step, equation, s) for s in sides))
    if equation.reads is Contraction.TRACE:
        return result.sum(axis=2)[:, :, None, None]
    return result


def _inner_products(left: _Side, right: _Side) -> Any:
    first, second = (
        side.batch.x.reshape(len(side.batch.x), -1, side.batch.x.shape[-1])
        for side in (left, right)
    )
    if right.inputs_axis == 0:
        return array_code.input_kernel(first, second)[:, None]
    channels = first.shape[-1]
    products = array_code.input_kernel(first.reshape(-1, channels), second.reshape(-1, channels))
    return products.reshape(*first.shape[:2], *second.shape[:2]).swapaxes(1, 2)


def _mixing(equation: Equation, maps: Mixing, k: Array, sides: tuple[_Side, _Side]) -> Any:
    """A K B^T, a side at a time."""
    assert equation.source is not None
    for pixel_map, side in zip(maps, sides, strict=True):
        if pixel_map is not None:
            axis = side.pixels_axis
            pixels = side.pixels(equation.source)
            before, after = k.shape[:axis], k.shape[axis + 1 :]
            k = mixed(k.reshape(*before, *pixels, *after), pixel_map, pixels, axis)
            k = k.reshape(*before, -1, *after)
    return k


class _UnderFilter(Sequence[Any]):
    """The covariance under each position of a filter, made when a rule asks for it."""

    def __init__(
        self, equation: Equation, filter: Filter, k: Array, sides: tuple[_Side, _Side]
    ) -> None:
        assert equation.source is not None
        self._xp = xp = devices.of(k)
        self._padded = xp.zeros((*k.shape[:2], k.shape[2] + 1, k.shape[3] + 1))
        self._padded[:, :, :-1, :-1] = k
        self._size = filter.size
        self._shapes = [side.pixels(equation.source) for side in sides]
        self._sources = [
            [
                window.sources(np.arange(window.outputs))
                for window in geometry.windows(filter, shape)
            ]
            for shape in self._shapes
        ]

    def __len__(self) -> int:
        return math.prod(self._size)

    def __getitem__(self, position: Any) -> Any:
        along_axes = np.unravel_index(position, self._size)
        k = self._padded
        for axis, shape, sources in zip((2, 3), self._shapes, self._sources, strict=True):
            read = np.ix_(*(table[:, at] for table, at in zip(sources, along_axes, strict=True)))
            pixels = np.ravel_multi_index(read, shape, mode="clip")
            for index in read:  # padding reads the zero after the last pixel
                pixels = np.where(index == geometry.NOTHING, math.prod(shape), pixels)
            k = self._xp.take(k, self._xp.asarray(pixels.ravel()), axis)
        return k


def _expectation(
    equation: Equation, k: Array, sides: tuple[_Side, _Side], steps_of: StepsOf
) -> Any:
    assert equation.functions is not None
    first, second = equation.functions
    if first != second:
        k11, k22 = (side.moment(equation) for side in sides)
        assert k11 is not None
        assert k22 is not None
        tolerance = cross.SLOPE_TOLERANCE if equation.is_slope else cross.TOLERANCE
        return cross.expectation(first, second, k11, k, k22, tolerance)
    held: dict[int | None, Any] = {KERNEL: k}
    for step in steps_of(equation):
        terms = (_terms(step, equation, side) for side in sides)
        held[step.target] = array_code.apply(
            step, [held[step.source]], held.get(step.other), *terms
        )
    return held[TANGENT]


def _terms(step: Step, equation: Equation, side: _Side) -> Any:
    """What the step needs of one side, with a first axis for its terms."""
    xp = devices.of(side.batch.x)
    moment = side.moment(equation)
    if step.table:
        assert moment is not None
        return step.table(moment)[step.rows.start : step.rows.stop]
    if not step.formula.terms:
        return None
    count = math.prod(side.pixels(equation))
    if moment is None:
        moment = side.placed(xp.ones((len(side.batch.x), count)))
    pixels = side.placed(xp.arange(count)[None])
    inputs = side.placed(xp.asarray(side.batch.numbers)[:, None])
    if not equation.is_own:  # two values have no unit in common
        inputs = xp.full_like(inputs, side.pixels_axis)
    return array_code.terms(step.formula, _DOUBLE, moment, moment, pixels, inputs)
