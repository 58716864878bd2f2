"""Inputs of one shape, with their moments and the gradients that flow back into both.

A moment is an array (pixels, inputs), but for the matrices that `times` applies.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from widelimit.kernels.backends.cuda.sparse_matrix import for_arrays_of
from widelimit.kernels.expectations import means
from widelimit.kernels.gradients import one_sided
from widelimit.kernels.gradients.own_moments import OwnMoment
from widelimit.kernels.gradients.slots import Shapes
from widelimit.kernels.gradients.values import (
    InParameters,
    constant_at,
    constant_slopes,
    function_slopes,
)
from widelimit.kernels.model.parameters import Values, in_function
from widelimit.kernels.model.primitives import Sizes
from widelimit.kernels.recursion import equations, own_maps
from widelimit.kernels.recursion.equations import Moment
from widelimit.kernels.recursion.readings import Reading
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array


@dataclass(eq=False)
class Group:
    """All of one side's inputs that have one shape.

    Attributes:
        indices: Their places among that side's inputs.
        x: The inputs, as (count, *pixels, channels).
        numbers: Equal for two inputs that are one.
        shapes: The pixels of each value of the network.
        rows: The rows of the kernel that each has, as (count, output pixels).
        in_x: The gradient in x, unless that is not wanted.
        adjacencies: The sparse matrix of each, with a block for each input.
        moments: Those that are found once, as own_moments.py has them.
        in_moments: The gradient in those.
    """

    indices: Array
    x: Array
    numbers: Array
    shapes: Shapes
    rows: Array
    in_x: Array | None
    adjacencies: dict[Moment, Any]
    moments: dict[Moment, Array] = field(default_factory=dict)
    in_moments: dict[Moment, Array] = field(default_factory=dict)


class Batch:
    """Some inputs of a group. It gathers gradients of its own, so threads share nothing."""

    def __init__(self, group: Group, part: slice, values: Values) -> None:
        self.group = group
        self.part = part
        self.numbers = group.numbers[part]
        self.rows = group.rows[part]
        x = np.asarray(group.x[part], float)
        self.x = x.reshape(len(x), -1, x.shape[-1])  # (inputs, pixels, channels)
        self.in_x = None if group.in_x is None else np.zeros_like(self.x)
        self.in_moments: dict[Moment, Array] = {}
        self.in_parameters = InParameters()
        self._values = values
        self._known: dict[Moment, Array] = {}  # each after those that it is made of
        self._waiting: dict[Moment, Array] = {}  # gradients that have not yet reached an own moment
        self._matrices: dict[tuple[Moment, Any], Any] = {}  # as own_maps.py has them, by device

    def __len__(self) -> int:
        return len(self.numbers)

    def moment(self, moment: Moment) -> Array:
        if isinstance(moment, OwnMoment):
            return self.group.moments[moment][..., self.part]
        if isinstance(moment, equations.Fixed):
            return np.tile(moment.values().reshape(-1, 1), len(self))
        if moment not in self._known:
            self._known[moment] = self._computed(moment, *map(self.moment, _parts(moment)))
        return self._known[moment]

    def receive(self, moment: Moment, gradient: Array) -> None:
        """Add to the gradient in a moment."""
        gradients = self.in_moments if isinstance(moment, OwnMoment) else self._waiting
        gradients[moment] = gradients.get(moment, 0) + gradient

    def times(self, matrix: Moment, array: Array) -> Array:
        """Each input's own matrix times its part of the array, which is (inputs, pixels, ...)."""
        return own_maps.times(self._own_matrices(matrix, devices.of(array)), array)

    def undo_times(self, matrix: Moment, array: Array, gradient: Array) -> Array:
        """The gradient in the array, from that in the product. Attention's weights get theirs."""
        matrices = self._own_matrices(matrix, devices.of(array))
        if isinstance(matrix, equations.Adjacency):
            return own_maps.times(matrices.T, gradient)
        before, after = (each.reshape(*each.shape[:2], -1) for each in (array, gradient))
        self.receive(matrix, np.moveaxis(devices.on_host(after @ before.swapaxes(1, 2)), 0, -1))
        return own_maps.times(matrices.swapaxes(1, 2), gradient)

    def settle(self) -> None:
        """Carry the gradients in all other moments back to the own ones and the parameters."""
        for moment in reversed(self._known):
            if not self._waiting:
                return
            if moment in self._waiting:
                gradient = self._waiting.pop(moment)
                parts = [*map(self.moment, _parts(moment))]
                for part, found in zip(
                    _parts(moment), self._in_parts(moment, gradient, parts), strict=True
                ):
                    self.receive(part, found)
                self._to_parameters(moment, gradient, parts)

    def hand_in(self, in_parameters: InParameters) -> None:
        """Add what it has gathered to its group's gradients, and to the parameters'."""
        self.settle()
        in_parameters.add(self.in_parameters)
        for moment, gradient in self.in_moments.items():
            self.group.in_moments[moment][..., self.part] += gradient
        if self.group.in_x is not None and self.in_x is not None:
            self.group.in_x[self.part] += self.in_x.reshape(-1, *self.group.x.shape[1:])

    def _own_matrices(self, matrix: Moment, xp: Any) -> Any:
        if (matrix, xp) in self._matrices:
            return self._matrices[matrix, xp]
        if isinstance(matrix, equations.Adjacency):
            nodes = slice(self.part.start * self.x.shape[1], self.part.stop * self.x.shape[1])
            found = for_arrays_of(xp, self.group.adjacencies[matrix][nodes, nodes])
        else:
            found = xp.asarray(np.ascontiguousarray(np.moveaxis(self.moment(matrix), -1, 0)))
        return self._matrices.setdefault((matrix, xp), found)

    def _computed(self, moment: Moment, first: Array, *others: Array) -> Any:
        match moment:
            case equations.PixelAverage():
                return np.broadcast_to(first.mean(axis=0), first.shape)
            case equations.MeanOfActivation():
                return means.mean(in_function(moment.function, self._values), first)
            case equations.Gain():
                return one_sided.gain(in_function(moment.function, self._values), first)
            case equations.Mixed():
                return self._matrix(moment) @ first
            case equations.MatrixTimes():
                return self.times(moment.of[0], first.T).T
            case equations.Added():
                terms = zip(moment.factors, (first, *others), strict=True)
                return sum(constant_at(factor, self._values) * part for factor, part in terms)
        assert isinstance(moment, equations.Times)
        return first * others[0]

    def _in_parts(self, moment: Moment, gradient: Array, parts: list[Array]) -> Iterator[Array]:
        match moment:
            case equations.PixelAverage():
                yield np.broadcast_to(gradient.mean(axis=0), gradient.shape)
            case equations.MeanOfActivation():
                function = in_function(moment.function, self._values)
                yield gradient * one_sided.mean_slope(function, parts[0])
            case equations.Gain():
                function = in_function(moment.function, self._values)
                yield gradient * one_sided.gain_slope(function, parts[0])
            case equations.Mixed():
                yield self._matrix(moment).T @ gradient
            case equations.MatrixTimes():
                yield self.undo_times(moment.of[0], parts[0].T, gradient.T).T
            case equations.Added():
                yield from (constant_at(each, self._values) * gradient for each in moment.factors)
            case equations.Times():
                yield from (gradient * part for part in reversed(parts))

    def _to_parameters(self, moment: Moment, gradient: Array, parts: list[Array]) -> None:
        match moment:
            case equations.Added():
                for factor, part in zip(moment.factors, parts, strict=True):
                    slopes = constant_slopes(factor, self._values)
                    self.in_parameters.add(slopes, float((gradient * part).sum()))
            case equations.MeanOfActivation() | equations.Gain():
                linear = one_sided.gain if isinstance(moment, equations.Gain) else means.mean
                for name, slope in function_slopes(moment.function, self._values).items():
                    self.in_parameters[name] += float((gradient * linear(slope, parts[0])).sum())

    def _matrix(self, moment: equations.Mixed) -> Any:
        shape = self._shape(moment.of[0])
        return Reading.of_map(moment.pixel_map, shape).matrix(math.prod(shape))

    def _shape(self, moment: Moment) -> Sizes:
        """Of its pixels."""
        maps = []
        while not isinstance(moment, equations.Variance):
            if isinstance(moment, equations.Mixed):
                maps.append(moment.pixel_map)
            moment = _parts(moment)[0]
        shape = self.group.shapes[moment.equation.values[0]]
        for pixel_map in reversed(maps):
            shape = Reading.shape_after(pixel_map, shape)
        return shape


def _parts(moment: Moment) -> tuple[Moment, ...]:
    """Those that it is made of, but for a matrix."""
    return moment.of[1:] if isinstance(moment, equations.MatrixTimes) else moment.of
