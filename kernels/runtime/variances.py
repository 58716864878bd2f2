"""Each input on its own: its variance at every layer, and the one-sided terms that follow.

The work is linear in the number of inputs, and is done in float64 whatever the kernel's dtype.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from widelimit.kernels.backends.numpy import pixel_numbers, windows
from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Placed, Plan, row_length, term_length
from widelimit.kernels.compiler.planes import Level
from widelimit.kernels.expectations import activation_maps, moments
from widelimit.kernels.recursion import conditioning
from widelimit.kernels.recursion.equations import Equation, Moment
from widelimit.kernels.recursion.moment_values import MomentValues
from widelimit.kernels.runtime import invariants
from widelimit.kernels.runtime.float_range import FloatRange
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import blamed_on
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.steps import KERNEL, Step, Table

_ROUGHLY = 1e-8  # relative; enough to find the range of the variances further on


class _Slots(NamedTuple):
    """The pixels in the slots of one level of the plane at offset 0."""

    levels: list[Level]  # one for each axis
    left: Array
    right: Array
    in_use: Array
    own: Array  # in C order, the slots that pair a pixel with itself
    own_pixels: Array
    one_pixel: bool  # whether those are all


_known: WeakKeyDictionary[Plan, dict[object, _Slots]] = WeakKeyDictionary()


def _slots(plan: Plan, node: Node, xp: Any) -> _Slots:
    known = _known.setdefault(plan, {})
    key = (xp, devices.place(xp), node.level, node.shape)
    if key in known:
        return known[key]
    if node.shape:
        levels = [strand.levels[node.level] for strand in plan.own_plane]
        left, right = (pixel_numbers(levels, side, node.shape) for side in ("left", "right"))
        in_use = left > 0
    else:
        levels = []
        left = right = np.zeros((), int)
        in_use = np.ones((), bool)
    own = np.flatnonzero((left == right) & in_use)
    found = map(xp.asarray, (left, right, in_use, own, left.ravel()[own]))
    known[key] = _Slots._make([levels, *found, np.array_equal(left, right)])
    return known[key]


class Variances:
    """Carries a few inputs through the steps, first `body` and then `head`.

    `numbers` tell inputs apart, for dropout. Where the plan awaits the range of an activation's
    variances, it is noted in `ranges`, and a rough map carries on.
    """

    def __init__(self, plan: Plan, x: Array, numbers: Array, xp: Any) -> None:
        self._plan = plan
        self._xp = xp
        self._numbers = numbers
        with np.errstate(over="ignore"):
            self._x = xp.asarray(x, np.float64, order="C").reshape(len(x), *plan.graph.input_shape)
        self._range = FloatRange(self._x, plan.dtype, plan.result_dtype, plan.longest_sum)
        self._moments = MomentValues()
        self._is_read: dict[Equation, Array] = {}  # the pixels at which those variances are found
        self._held: dict[int | None, Any] = {}
        self.ranges: dict[Node, activation_maps.Range] = {}
        self.peaks: dict[Node, Array] = {}  # the largest variance that reaches each activation
        self.k: Array = np.empty(0)

    def body(self) -> Any:
        """A row of terms for each input. Afterwards `k` is the readout of the plane at offset 0.

        If the network keeps its pixels, `k` has an axis for them.
        """
        plan = self._plan
        x = self._x
        if not plan.graph.body:
            with self._range.watching():
                self.k = (x * x).mean(axis=1)
            self._range.check(plan.graph.input, self.k)
            return x.astype(plan.dtype, copy=False)
        rows = self._run(plan.graph.body, plan.body_registers, row_length(plan.body))
        self.k = self._held[KERNEL].reshape(len(x), -1)
        if not plan.graph.output_pixels:
            self.k = self.k.sum(axis=1)
        return rows

    def head(self) -> Any:
        """A row of terms for each input, given its variance `k` after the readout."""
        plan = self._plan
        graph = self._plan.graph
        self._held = {KERNEL: self.k}
        for equation in graph.variances_at.get(graph.body[-1] if graph.body else graph.input, ()):
            self._moments.variances[equation] = self._xp.maximum(self.k, 0)
            self._is_read[equation] = self._xp.ones(1, bool)
        rows = self._run(graph.head, plan.head_registers, row_length(plan.head))
        self._range.check_result(graph.nodes[-1], self._held[KERNEL])
        if self._xp is not np and self._range.vanished.any():
            self._repeat_on_host()
        return rows

    @property
    def output(self) -> Any:
        """After `head`, the variance of the network's output."""
        return self._xp.maximum(self._held[KERNEL], 0)

    def check_cancellation(self) -> None:
        """After `head`, warn if branches or pixels that cancel leave too few digits."""
        plan = self._plan
        if not plan.graph.differences:
            return
        maps = (chosen for pair in plan.maps.values() for chosen in pair)
        error = conditioning.error_of_terms(plan.graph.recursion.equations, maps)
        promise = activation_maps.promise(plan.result_dtype, tangent=plan.tangent)
        for difference in plan.graph.differences:
            is_read = self._is_read[difference.total]
            invariants.check_cancellation(difference, self._moments, error, promise, is_read)

    def _repeat_on_host(self) -> None:
        """A GPU does not report underflow, so the host tells whether a variance is truly 0."""
        (rows,) = self._xp.nonzero(self._range.vanished)
        again = Variances(self._plan, self._x[rows].get(), self._numbers[rows.get()], np)
        again.body()
        again.k = self.k[rows].get()
        again.head()

    def _run(self, nodes: list[Node], registers: Mapping[Equation, int], length: int) -> Any:
        rows = self._xp.empty((len(self._x), length), self._plan.dtype)
        for node in nodes:
            slots = _slots(self._plan, node, self._xp)
            target = registers[node]
            with blamed_on(node.label):
                moment = self._first_moment(node, slots, registers)
                if self._plan.awaits_range(node):
                    self._held[target] = self._roughly(node, slots, registers, moment)
                else:
                    tables = self._tables(node, moment)
                    self._write(rows, self._plan.steps[node], tables)
                    steps = zip((each.step for each in self._plan.steps[node]), tables, strict=True)
                    self._held[target] = self._advanced(node, slots, registers, moment, steps)
            self._range.check(node, self._held[target])
            self._note_variances(node, slots, self._held[target])
        return rows

    def _write(self, rows: Array, steps: list[Placed], tables: list[Array]) -> None:
        for placed, table in zip(steps, tables, strict=True):
            place = rows[:, placed.span].reshape(len(rows), *table[:, 0].shape)
            with np.errstate(over="ignore"):  # and then so does the kernel, which is checked
                place[:] = table.swapaxes(0, 1)

    def _variances(self, node: Node, slots: _Slots, k: Array) -> Any:
        """From slots to (inputs, 1 + pixels). A pixel that nothing reads is left at 0."""
        xp = self._xp
        own = xp.take(k.reshape(len(k), -1), slots.own, axis=1)
        variances = xp.zeros((len(k), term_length(node)))
        variances[:, slots.own_pixels] = xp.maximum(own, 0)
        return variances

    def _note_variances(self, node: Node, slots: _Slots, k: Array) -> None:
        if equations := self._plan.graph.variances_at.get(node):
            pixels = math.prod(node.shape)
            variances = self._variances(node, slots, k)[:, -pixels:]
            at_pixels = variances.reshape(len(k), *node.shape)
            self._moments.variances |= dict.fromkeys(equations, at_pixels)
            is_read = self._xp.zeros(term_length(node), bool)
            is_read[slots.own_pixels] = True
            self._is_read |= dict.fromkeys(equations, is_read[-pixels:])

    def _first_moment(self, node: Node, slots: _Slots, registers: Mapping[Equation, int]) -> Any:
        left, right = node.moments
        if node.source is None or node not in self._plan.graph.near_readers:
            return self._moment(node, left or right)
        variances = self._variances(node, slots, self._held[registers[node.source]])
        self.peaks[node] = variances.max()
        return variances

    def _moment(self, node: Node, moment: Moment | None) -> Any:
        """As terms lie: (inputs, 1 + pixels), with a zero first."""
        values = self._xp.zeros((len(self._x), term_length(node)))
        if moment is not None:
            found = self._xp.asarray(self._moments[moment])
            values[:, -math.prod(node.shape) :] = found.reshape(len(found), -1)
        return values

    def _roughly(
        self, node: Node, slots: _Slots, registers: Mapping[Equation, int], variances: Array
    ) -> Any:
        """Note the range of an activation's variances, and give its result to a few digits."""
        assert node.functions is not None
        assert node.source is not None
        xp = self._xp
        function = node.functions[0]
        self.ranges[node] = activation_maps.Range.of(xp.take(variances, slots.own_pixels, axis=1))
        if slots.one_pixel:
            with np.errstate(all="ignore"):
                squares = moments.norm_table(function, variances, _ROUGHLY)[0] ** 2
            return xp.where(slots.in_use, xp.take(squares, slots.left, axis=1), 0)
        rough = activation_maps.choose(
            function, self.ranges[node], np.dtype(float), activation_maps.ROUGH
        )
        steps = rough.on(registers[node.source], registers[node])
        shared: dict[Table, Array] = {}
        with_terms = ((step, self._terms(node, step, variances, shared)) for step in steps)
        return self._advanced(node, slots, registers, variances, with_terms)

    def _advanced(
        self,
        node: Node,
        slots: _Slots,
        registers: Mapping[Equation, int],
        moment: Array,
        steps: Iterable[tuple[Step, Array]],
    ) -> Any:
        """The node's covariance in the slots, from its steps with their terms."""
        xp = self._xp
        held = dict(self._held)
        # Where every slot pairs a pixel with itself, a map can run on the pixels as they lie.
        variances = None
        if slots.one_pixel and node.functions and node.source:
            variances = held[registers[node.source]] = moment

        for step, table in steps:
            if step.tangent:
                continue
            on_left = xp.take(table, slots.left, axis=2) if variances is None else table
            on_right = on_left if slots.one_pixel else xp.take(table, slots.right, axis=2)
            k = held.get(step.source)
            window = windows(k, slots.levels) if node.windows else [k]
            with self._range.watching(step.table is None):
                held[step.target] = array_code.apply(
                    step, window, held.get(step.other), on_left, on_right
                )

        k = held[registers[node]]
        if variances is not None:
            if node in self._plan.magnified:
                self._range.note_silent_units(variances, k)
            k = xp.take(k, slots.left, axis=1)
        return xp.where(slots.in_use, k, 0)

    def _tables(self, node: Node, values: Array) -> list[Array]:
        """The terms of each of the node's steps, as (terms, inputs, 1 + pixels)."""
        left, right = node.moments
        shared: dict[Table, Array] = {}
        tables = [
            self._terms(node, placed.step, values, shared) for placed in self._plan.steps[node]
        ]
        if left and right and left is not right:  # the second half of the terms is the right's
            values = self._moment(node, right)
            for placed, table in zip(self._plan.steps[node], tables, strict=True):
                half = len(table) // 2
                table[half:] = self._terms(node, placed.step, values, shared)[half:]
        return tables

    def _terms(self, node: Node, step: Step, moment: Array, shared: dict[Table, Array]) -> Any:
        xp = self._xp
        if step.table:
            if step.table not in shared:
                shared[step.table] = step.table(moment)
            table = shared[step.table][step.rows.start : step.rows.stop]
        elif node.source is None:
            table = xp.zeros((step.terms, *moment.shape))
            pixels = self._x.reshape(len(self._x), -1, self._x.shape[-1])
            table[:, :, 1:] = pixels.transpose(2, 0, 1)[: step.terms]
        else:
            pixel_numbers = xp.arange(moment.shape[1])
            input_numbers = xp.asarray(self._numbers[:, None])
            table = array_code.terms(
                step.formula, self._plan.dtype, moment, moment, pixel_numbers, input_numbers
            )
        if node.shape:
            table[:, :, 0] = 0
        return table
