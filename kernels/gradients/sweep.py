"""Equations forward and then backward on whole arrays, NumPy's or a GPU's, at any pairs of pixels.

It serves every recursion, and is the reference for the compiled loops. A covariance lies as
layouts.py says.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy as sp

from widelimit.kernels.gradients.batches import Batch
from widelimit.kernels.gradients.layouts import Layout, times
from widelimit.kernels.gradients.loop_runs import Head
from widelimit.kernels.gradients.operations import Operations, after_its_sum
from widelimit.kernels.gradients.runs import (
    Entrywise,
    FedBack,
    InTurn,
    OnArrays,
    OnLoops,
    OwnMixing,
    Run,
    Sides,
    added,
)
from widelimit.kernels.gradients.slots import Slots, has_own_maps
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas.rules import k12


def rule_after_reading(equation: Equation) -> sp.Expr:
    """What is left of its rule once its sum over pixels has been taken."""
    if isinstance(equation.reads, Mixing | Contraction):
        return k12
    return after_its_sum(equation.rule)


class Sweep:
    """The batch `left` against `right`. If that is None, each input meets itself alone.

    Between two batches, the equations that have `heads` run on those compiled loops. The others
    run by `in_turn`, which must suit the slots' arrays.
    """

    def __init__(
        self,
        slots: Slots,
        operations_of: Callable[[Equation], Operations],
        left: Batch,
        right: Batch | None,
        heads: Mapping[Equation, Head] | None = None,
        in_turn: Callable[..., InTurn] = OnArrays,
    ) -> None:
        self._in_turn = in_turn
        self._heads = heads or {}
        self._slots = slots
        self._operations_of = operations_of
        self._batches = left, right
        self._runs: dict[Equation, tuple[Run, Sides]] = {}

    def forward(self) -> Iterator[tuple[Equation, Array]]:
        """Each equation with its covariance, in order."""
        layouts = self._slots.layouts
        for equation in self._slots.equations:
            sides = Sides(layouts[equation], *self._batches)
            operands: list[Any] = [None, None]
            if equation.reads is Contraction.CHANNELS:
                first, second = (sides.xp.asarray(batch.x) for batch in sides.batches)
                operands[0] = sides.layout.inner_products(first, second, alone=sides.alone)
            readings = zip(equation.operands, self._slots.matrices[equation], strict=True)
            for number, (operand, matrix) in enumerate(readings):
                k = self._runs[operand][0].result
                operands[number] = _moved(k, matrix, layouts[operand], sides.layout)
            run = self._run(equation, operands, sides)
            self._runs[equation] = run, sides
            yield equation, run.result

    def backward(self, seed_of: Callable[[Equation, Array], Array | None]) -> None:
        """Give the batches their gradients.

        `seed_of` takes an equation and its covariance, and gives what that gets from outside.
        """
        gradients: dict[Equation, Any] = {}
        for equation in reversed(self._slots.equations):
            run, sides = self._runs.pop(equation)
            gradient = added(gradients.pop(equation, None), seed_of(equation, run.result))
            if gradient is None:
                continue
            in_operands = run.undone(gradient)
            sides.hand_in()
            if equation.reads is Contraction.CHANNELS:
                _to_inputs(gradient, sides)
            matrices = self._slots.matrices[equation]
            for operand, matrix, found in zip(
                equation.operands, matrices, in_operands, strict=False
            ):
                if found is not None:
                    transposed = None if matrix is None else matrix.T
                    found = _moved(found, transposed, sides.layout, self._slots.layouts[operand])
                    gradients[operand] = added(gradients.get(operand), found)

    def _run(self, equation: Equation, operands: list[Any], sides: Sides) -> Run:
        if has_own_maps(equation):
            return OwnMixing(equation.moments, operands[0], sides)
        operations = self._operations_of(equation)
        entrywise: Callable[..., Entrywise] = functools.partial(self._in_turn, operations)
        if equation in self._heads and sides.layout.rows:
            entrywise = functools.partial(OnLoops, self._heads[equation])
        if operations.feeding is not None:
            return FedBack(operations.feeding, self._in_turn, entrywise, operands, sides)
        return entrywise(operands, sides)


def _moved(k: Array, matrix: Any, before: Layout, after: Layout) -> Array:
    """Through a matrix from the one's slots to the other's. With None they lie alike."""
    if matrix is None:
        return k
    return after.laid_out(times(matrix, before.by_slot(k)))


def _to_inputs(gradient: Array, sides: Sides) -> None:
    """The rule is bilinear, so each side's gradient is the rule on the other's channels."""
    for side, batch in enumerate(sides.batches):
        if batch.in_x is not None:
            partner = sides.xp.asarray(sides.batches[1 - side].x)
            found = sides.layout.in_channels(gradient, partner, side, alone=sides.alone)
            batch.in_x += devices.on_host(found) / partner.shape[-1]
