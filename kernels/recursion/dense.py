"""The plain executor: every equation on whole covariances, in float64. It is the reference.

It runs any recursion, on inputs of any two shapes. A covariance is an array of shape
(left inputs, right inputs, left pixels, right pixels), so time and memory go as pixels squared.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.expectations import cross
from widelimit.kernels.model.primitives import Filter, OwnMap, Sizes, Value
from widelimit.kernels.recursion import geometry, own_maps
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.moment_values import MomentValues, mixed
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas import array_code, rules
from widelimit.kernels.support.formulas.lowering import lower
from widelimit.kernels.support.formulas.steps import KERNEL, SLOPE, TANGENT, Step, Table

_ENTRIES_AT_ONCE = 2**17  # so that the temporaries of a formula stay small

_TEMPORARIES = 14  # that one formula has alive at once, at most

_Terms = Sequence[Sequence[Any]]  # for each step, the two sides'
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
    number: int  # 0 on the left
    inputs_axis: int
    pixels_axis: int

    def placed(self, values: Array) -> Array:
        """From (inputs or 1, pixels or 1) to the axes of a covariance."""
        shape = [1] * 4
        shape[self.inputs_axis], shape[self.pixels_axis] = values.shape
        return values.reshape(shape)

    def pixels(self, equation: Equation) -> Sizes:
        return self.batch.shapes[equation.values[self.number]]

    def moment(self, equation: Equation) -> Array | None:
        moment = equation.moments[self.number]
        if moment is None:
            return None
        return self.placed(self.batch.moments[moment].reshape(len(self.batch.x), -1))


def run(
    equations: Sequence[Equation],
    left: Batch,
    right: Batch | None,
    steps_of: StepsOf,
    errors: Callable[[Equation], np.errstate] = lambda _: np.errstate(all="ignore"),
    *,
    aligned: bool = False,
) -> Iterator[tuple[Equation, Array]]:
    """Each equation with its covariance, in order.

    With no `right`, each input meets itself alone, and the second axis has length 1. The caller
    then notes the variances in the batch's moments, before it asks for the next equation.
    If those equations are `aligned`, each pixel also meets itself alone, and so the last axis has
    length 1 too. `errors` says what NumPy does at an underflow in each equation.
    """
    if right is None:
        sides = _Side(left, 0, 0, 2), _Side(left, 1, 0, 2 if aligned else 3)
    else:
        sides = _Side(left, 0, 0, 2), _Side(right, 1, 1, 3)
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


def entries_held(equations: Sequence[Equation], entries: int) -> int:
    """How many numbers `run` holds at once, at most, if a covariance has so many `entries`."""
    last_reader = {operand: equation for equation in equations for operand in equation.operands}
    held = most = 0
    for equation in equations:
        most = max(most, held + 1)
        held += 1 - sum(last_reader[operand] is equation for operand in set(equation.operands))
    if any(each.functions and each.functions[0] != each.functions[1] for each in equations):
        return (most + _TEMPORARIES) * entries
    copies = 5 if any(isinstance(each.reads, Filter) for each in equations) else 3
    return (most + copies) * entries + _TEMPORARIES * _ENTRIES_AT_ONCE


def _evaluated(
    equation: Equation, k: Any, other: Any, sides: tuple[_Side, _Side], steps_of: StepsOf
) -> Any:
    if equation.feedback:
        return _fed_back(equation, k, other, sides, steps_of)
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
    terms = [_terms(step, equation, side) for side in sides]
    if equation.reads is None and k is not None:
        return _through_steps([replace(step, target=TANGENT, other=SLOPE)], [terms], k, other)
    result = array_code.apply(step, window, other, *terms)
    if equation.reads is Contraction.TRACE:
        return result.sum(axis=2)[:, :, None, None]
    return result


def _inner_products(left: _Side, right: _Side) -> Any:
    first, second = (
        side.batch.x.reshape(len(side.batch.x), -1, side.batch.x.shape[-1])
        for side in (left, right)
    )
    if right.pixels_axis == left.pixels_axis:
        return array_code.input_kernel(first[:, :, None], second[:, :, None]).swapaxes(1, 2)
    if right.inputs_axis == 0:
        return array_code.input_kernel(first, second)[:, None]
    channels = first.shape[-1]
    products = array_code.input_kernel(first.reshape(-1, channels), second.reshape(-1, channels))
    return products.reshape(*first.shape[:2], *second.shape[:2]).swapaxes(1, 2)


def _mixing(equation: Equation, maps: Mixing, k: Array, sides: tuple[_Side, _Side]) -> Any:
    """A K B^T, a side at a time."""
    assert equation.source is not None
    for pixel_map, matrix, side in zip(maps, equation.moments, sides, strict=True):
        if isinstance(pixel_map, OwnMap):
            assert matrix is not None
            axes = side.inputs_axis, side.pixels_axis
            k = own_maps.times(side.batch.moments[matrix], np.moveaxis(k, axes, (0, 1)))
            k = np.moveaxis(k, (0, 1), axes)
        elif pixel_map is not None:
            if side.number and side.pixels_axis == 2:  # the left has moved this pixel already
                continue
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
        self._padded = np.zeros((*k.shape[:2], k.shape[2] + 1, k.shape[3] + 1))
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
            k = np.take(k, pixels.ravel(), axis)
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
    steps = steps_of(equation)
    return _through_steps(steps, _terms_of_all(steps, equation, sides), k, None)


def _through_steps(steps: Sequence[Step], terms: _Terms, k: Array, other: Any) -> Any:
    """From KERNEL and SLOPE to TANGENT. A large covariance goes a few rows at a time."""
    if k.size > _ENTRIES_AT_ONCE and k.shape[2] > 1:
        result = np.empty(k.shape)
        for rows in slices(0, k.shape[2], max(_ENTRIES_AT_ONCE * k.shape[2] // k.size, 1)):
            result[:, :, rows] = _through_steps(steps, *_at_rows(rows, terms, k, other))
        return result
    held: dict[int | None, Any] = {KERNEL: k, SLOPE: other}
    for step, of_sides in zip(steps, terms, strict=True):
        operands = [held[step.source]], held.get(step.other)
        held[step.target] = array_code.apply(step, *operands, *of_sides)
    return held[TANGENT]


def _at_rows(rows: slice, terms: _Terms, k: Array, other: Any) -> tuple[_Terms, Any, Any]:
    """The three, for some of the left pixels."""

    def part(array: Any) -> Any:
        if array is None or array.shape[-2] == 1:
            return array
        return array[..., rows, :]

    return [[*map(part, of_sides)] for of_sides in terms], part(k), part(other)


def _fed_back(
    equation: Equation, k: Array, other: Any, sides: tuple[_Side, _Side], steps_of: StepsOf
) -> Any:
    """A step of the left inputs at a time, against all the steps of the right that it meets."""
    feeding = Step(lower(rules.FED_BACK), KERNEL, KERNEL, SLOPE, equation.numbers())
    if equation.functions:
        steps = steps_of(equation)
    else:
        steps = [Step(lower(equation.rule), KERNEL, TANGENT, SLOPE)]
    terms = _terms_of_all(steps, equation, sides)

    result = np.empty(k.shape)
    earlier = np.zeros((*k.shape[:2], 1, k.shape[3]))
    for now in slices(0, k.shape[2], 1):
        terms_now, driven, other_now = _at_rows(now, terms, k, other)
        read = array_code.apply(feeding, [driven], earlier, None, None)
        result[:, :, now] = _through_steps(steps, terms_now, read, other_now)
        if sides[1].pixels_axis == 2:
            earlier = result[:, :, now]
        else:
            earlier[..., 1:] = result[:, :, now, :-1]
    return result


def _terms_of_all(steps: Sequence[Step], equation: Equation, sides: tuple[_Side, _Side]) -> _Terms:
    """The steps of a series share a table, which is made once."""
    tables: dict[tuple[Table, int], Array] = {}

    def of_side(step: Step, side: _Side) -> Any:
        moment = side.moment(equation)
        if step.table is None or moment is None:
            return _terms(step, equation, side)
        if (step.table, side.number) not in tables:
            tables[step.table, side.number] = step.table(moment)
        return tables[step.table, side.number][step.rows.start : step.rows.stop]

    return [[of_side(step, side) for side in sides] for step in steps]


def _terms(step: Step, equation: Equation, side: _Side) -> Any:
    """What the step needs of one side, with a first axis for its terms."""
    if not step.terms:
        return None
    count = math.prod(side.pixels(equation))
    moment = side.moment(equation)
    if moment is None:
        moment = side.placed(np.ones((len(side.batch.x), count)))
    pixels = side.placed(np.arange(count)[None])
    inputs = side.placed(side.batch.numbers[:, None])
    if not equation.is_own:  # two values have no unit in common
        inputs = np.full_like(inputs, side.number)
    return array_code.terms_of(step, moment, pixels, inputs)
