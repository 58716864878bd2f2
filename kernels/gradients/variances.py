"""Each input against itself: its own moments, and the way from their gradients to its own."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.gradients import expectations, own_moments
from widelimit.kernels.gradients.batches import Batch, Group
from widelimit.kernels.gradients.operations import Operations
from widelimit.kernels.gradients.own_moments import OwnMoment
from widelimit.kernels.gradients.program import Program
from widelimit.kernels.gradients.slots import Slots
from widelimit.kernels.gradients.sweep import Sweep, rule_after_reading
from widelimit.kernels.gradients.values import InParameters, with_functions_at
from widelimit.kernels.recursion.equations import (
    AttentionWeights,
    Equation,
    Moment,
    RecurrentVariance,
    moments_in,
)
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.progress import Progress

_ENTRIES_IN_A_BATCH = 2**15  # of one covariance, which should stay in the cache
_ENTRIES_OF_ALL = 2**20  # a series has hundreds of terms for each
_BYTES_IN_A_SLOT = 32  # a few values for each equation


class OwnPass:
    """For all the inputs of both sides."""

    def __init__(self, program: Program, groups: Sequence[Group]) -> None:
        self._program = program
        self._groups = groups
        equations = program.recursion.equations
        bound = with_functions_at(equations, program.values)
        self._equations = list(bound.values())
        self._made_at: dict[Equation, list[OwnMoment]] = {}
        for moment in moments_in(equations):
            if isinstance(moment, OwnMoment):  # it names one of the recursion's own equations
                self._made_at.setdefault(bound[own_moments.equation_of(moment)], []).append(moment)
        self._read = {
            moment
            for equation in equations
            for moment in equation.moments
            if equation.functions and moment
        }
        self._slots = {group: self._slots_of(group) for group in groups}

    def forward(self, *, progress: bool) -> None:
        """Fill in the groups' moments."""
        for group, slots in self._slots.items():
            shapes = {
                moment: slots.sizes(equation)[: 2 if isinstance(moment, AttentionWeights) else 1]
                for equation, moments in self._made_at.items()
                for moment in moments
            }
            size = 16 * sum(map(math.prod, shapes.values())) * len(group.x)
            size += _BYTES_IN_A_SLOT * sum(map(len, slots.pairs.values()))
            if size > hardware.FEW_BYTES:
                advice = "Use fewer or smaller inputs"
                hardware.require_memory(size, "the gradient's variances", advice)
            for moment, shape in shapes.items():
                group.moments[moment] = np.empty((*shape, len(group.x)))
                group.in_moments[moment] = np.zeros((*shape, len(group.x)))

        parts = self._parts()
        with Progress("variances", len(parts), show=progress) as bar, np.errstate(all="ignore"):
            for group, part in parts:
                self._fill_in(Batch(group, part, self._program.values))
                bar.advance(1)

    def ranges(self) -> dict[Moment, Range]:
        """The variances that reach each activation."""
        return {
            moment: functools.reduce(
                operator.or_, (Range.of(group.moments[moment]) for group in self._groups)
            )
            for moment in self._read
        }

    def backward(self, in_parameters: InParameters, *, progress: bool) -> None:
        """Carry the gradients in the moments to the inputs and the parameters."""
        operations = {
            group: {
                each: self._operations(each, slots, self._program.ranges)
                for each in slots.equations
            }
            for group, slots in self._slots.items()
        }

        def one_part(task: tuple[Group, slice]) -> Batch:
            group, part = task
            batch = Batch(group, part, self._program.values)
            sweep = Sweep(self._slots[group], operations[group].__getitem__, batch, None)
            with np.errstate(all="ignore"):
                for _ in sweep.forward():
                    pass
                sweep.backward(functools.partial(self._seed, batch))
            return batch

        parts = self._parts()
        with Progress("gradient in the variances", len(parts), show=progress) as bar:
            for batch in hardware.in_parallel(one_part, parts, hardware.cores()):
                batch.hand_in(in_parameters)
                bar.advance(1)

    def _fill_in(self, batch: Batch) -> None:
        slots = self._slots[batch.group]

        def operations_of(equation: Equation) -> Operations:
            read = self._read.intersection(equation.moments)
            return self._operations(equation, slots, {m: Range.of(batch.moment(m)) for m in read})

        for equation, covariance in Sweep(slots, operations_of, batch, None).forward():
            for moment in self._made_at.get(equation, ()):
                k = slots.layouts[equation].by_slot(covariance)[..., 0]
                diagonal = slots.diagonal(equation)
                with blamed_on(equation.label):
                    found = own_moments.value(moment, k, diagonal, self._program.values)
                batch.group.moments[moment][..., batch.part] = found

    def _seed(self, batch: Batch, equation: Equation, covariance: Array) -> Array | None:
        """All that read the equation's moments come after it, so their gradients have arrived."""
        if equation not in self._made_at:
            return None
        batch.settle()
        slots = self._slots[batch.group]
        k = slots.layouts[equation].by_slot(covariance)[..., 0]
        parameters = self._program.values, batch.in_parameters
        seed = np.zeros(k.shape)
        for moment in self._made_at[equation]:
            found = batch.moment(moment)
            from_pairs = batch.group.in_moments[moment][..., batch.part]
            gradient = from_pairs + batch.in_moments.pop(moment, 0)
            if isinstance(moment, AttentionWeights):
                seed += own_moments.through_softmax(moment, found, gradient, k, *parameters)
                continue
            if isinstance(moment, RecurrentVariance):
                gradient = own_moments.through_time(moment, found, gradient, *parameters)
            seed[slots.diagonal(equation)] += gradient
        return slots.layouts[equation].laid_out(seed[..., None])

    def _operations(
        self, equation: Equation, slots: Slots, ranges: Mapping[Moment, Range]
    ) -> Operations:
        # Its states must keep to the variances that were found a step at a time.
        pinned = equation.feedback is not None
        if equation.functions and not pinned and slots.has_only_variances(equation):
            short = expectations.of_second_moment(equation)
            if short is not None:
                return short
        rule = rule_after_reading(equation)
        return self._program.operations(equation, rule, ranges, pinned=pinned)

    def _slots_of(self, group: Group) -> Slots:
        wanted: dict[Equation, Array | None] = {}
        for equation, moments in self._made_at.items():
            pixels = math.prod(group.shapes[equation.values[0]])
            is_scored = any(isinstance(moment, AttentionWeights) for moment in moments)
            wanted[equation] = None if is_scored else np.arange(pixels) * (pixels + 1)
        return Slots(self._equations, wanted, (group.shapes, group.shapes))

    def _parts(self) -> list[tuple[Group, slice]]:
        parts = []
        for group, slots in self._slots.items():
            counts = [len(pairs) for pairs in slots.pairs.values()]
            if not counts:
                continue
            widest = max(*counts, group.x[0].size // 8)
            size = min(_ENTRIES_IN_A_BATCH // widest, _ENTRIES_OF_ALL // sum(counts))
            parts += [(group, part) for part in slices(0, len(group.x), max(size, 1))]
        return parts
