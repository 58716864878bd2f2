"""Each input on its own: its variance at every layer, and the one-sided terms that follow.

Every covariance is bounded by two variances, so this is also where range is checked. The work is
linear in the number of inputs, and is done in float64 whatever the kernel's dtype.
"""

import math
from typing import Any

import numpy as np

from widelimit.kernels import layers as nn
from widelimit.kernels import maps, rules
from widelimit.kernels.backends import arrays
from widelimit.kernels.backends.numpy import pixel_numbers, windows
from widelimit.kernels.errors import InputError
from widelimit.kernels.expectations import hermite
from widelimit.kernels.graph import Node
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan, register, row_length
from widelimit.kernels.steps import KERNEL, Step, Table


class Variances:
    """Carries a few inputs through the steps, first `body` and then `head`.

    `numbers` tell inputs apart, for dropout. Where the plan awaits the range of an activation's
    variances, it is noted in `ranges`, and a rough map carries on.
    """

    def __init__(self, plan: Plan, x: Array, numbers: Array) -> None:
        self._plan, self._numbers = plan, numbers.astype(float)
        with np.errstate(over="ignore"):
            self._x = np.ascontiguousarray(x, np.float64).reshape(len(x), *plan.graph.input_shape)
        self._blank = ~self._x.reshape(len(x), -1).any(axis=1)
        self._underflowed = False
        self._last = plan.graph.input
        self._held: dict[int | None, Any] = {}
        self.ranges: dict[Node, maps.Range] = {}
        self.k: Array = np.empty(0)

    def body(self) -> Array:
        """A row of terms for each input. Afterwards `k` is the readout of the plane at offset 0."""
        plan, x = self._plan, self._x
        if not plan.graph.body:
            with self._watch(True):
                self.k = np.square(x).mean(axis=1)
            self._check(plan.graph.input, self.k)
            return x.astype(plan.dtype)
        rows = self._run(plan.graph.body, row_length(plan.body))
        self.k = self._held[KERNEL].reshape(len(x), -1).sum(axis=1)
        return rows

    def head(self) -> Array:
        """A row of terms for each input, given its variance `k` after the readout."""
        self._held = {KERNEL: self.k}
        rows = self._run(self._plan.graph.head, row_length(self._plan.head))
        self._check_floor(self._last, np.abs(self._held[KERNEL]), 1)
        return rows

    def _run(self, nodes: list[Node], length: int) -> Array:
        rows, start = np.empty((len(self._x), length), self._plan.dtype), 0
        for node in nodes:
            try:
                tables = self._advance(node)
            except InputError as error:
                raise InputError(f"{node.label}: {error}") from None
            self._check(node, self._held[register(node)])
            for table in tables if not self._plan.awaits_range(node) else ():
                size = table[:, 0].size
                place = rows[:, start : start + size].reshape(len(rows), *table[:, 0].shape)
                with np.errstate(over="ignore"):  # and then so does the kernel, which is checked
                    place[:] = table.swapaxes(0, 1)
                start += size
        return rows

    def _advance(self, node: Node) -> list[Array]:
        """Run the node's steps, and return their terms: each (terms, inputs, 1 + pixels)."""
        plan, held = self._plan, self._held
        levels = [strand.levels[node.level] for strand in plan.own_plane] if node.shape else []
        left, right = (
            pixel_numbers(levels, side, node.shape) if levels else np.zeros((), int)
            for side in ("left", "right")
        )
        in_use = left > 0 if levels else True
        variances = np.zeros((len(self._x), math.prod(node.shape) + bool(levels)))
        steps, one_pixel = plan.steps[node], np.array_equal(left, right)
        if isinstance(node.layer, nn.Activation | nn.LayerNorm):
            own = (left == right) & in_use
            variances[:, left[own]] = np.maximum(held[register(node)][:, own], 0)
            if isinstance(node.layer, nn.Activation) and plan.awaits_range(node):
                self.ranges[node] = seen = maps.Range.of(variances[:, left[own]])
                function, place = node.layer.function, register(node)
                if one_pixel:
                    held[place] = hermite.mean_squares(function, variances)[:, left] * in_use
                    return []
                steps = maps.choose(function, seen, np.dtype(float), maps.ROUGH).on(place, place)

        # Where every slot pairs a pixel with itself, a map can run on the pixels as they lie.
        in_order = one_pixel and isinstance(node.layer, nn.Activation)
        if in_order:
            held[register(node)] = variances
        shared: dict[Table, Array] = {}
        tables = [self._terms(node, step, variances, shared) for step in steps]
        for step, table in zip(steps, tables, strict=True):
            if not step.tangent:
                on_left = table if in_order else table[:, :, left]
                on_right = on_left if one_pixel else table[:, :, right]
                k = held.get(step.source)
                window = windows(k, levels) if node.windows else [k]
                with self._watch(step.table is None):
                    held[step.target] = arrays.apply(
                        step, window, held.get(step.other), on_left, on_right
                    )
        k = held[register(node)]
        held[register(node)] = np.where(in_use, k[:, left] if in_order else k, 0)
        return tables

    def _terms(self, node: Node, step: Step, variances: Array, shared: dict[Table, Array]) -> Array:
        if step.table:
            if step.table not in shared:
                shared[step.table] = step.table(variances)
            table = shared[step.table][step.rows.start : step.rows.stop]
        elif node.source is None:
            table = np.zeros((step.terms, *variances.shape))
            pixels = self._x.reshape(len(self._x), -1, self._x.shape[-1])
            table[:, :, 1:] = np.moveaxis(pixels, -1, 0)[: step.terms]
        else:
            weights = None
            if isinstance(node.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
                weights = np.append(0, rules.projection(node.layer, node.shape))
            others = weights, np.arange(variances.shape[1]), self._numbers[:, None]
            table = arrays.terms(step.formula, self._plan.dtype, variances, *others)
        if node.shape:
            table[:, :, 0] = 0
        return table

    def _watch(self, underflow: bool) -> np.errstate:
        def note(kind: str, flag: int) -> None:
            self._underflowed |= underflow

        return np.errstate(all="ignore", under="call", call=note)

    def _check(self, node: Node, k: Array) -> None:
        self._last = node
        limits = np.finfo(self._plan.dtype)
        peaks = k.reshape(len(k), -1).max(axis=1, initial=0)
        # The input's channels are summed before they are divided, and a map may double a variance.
        headroom = max(4, self._x.shape[-1] if node.source is None else 0)
        if not peaks.max() <= float(limits.max) / headroom:
            raise self._out_of_range(node, "a variance is too large")
        if isinstance(node.layer, nn.Affine):
            scale = node.layer.weight_var
            if scale and not float(limits.tiny) <= scale <= float(limits.max):
                raise self._out_of_range(node, f"weight_var {scale:g} is out of range")
            # What the layers before lost to underflow comes out of this one multiplied.
            self._check_floor(node, peaks, max(scale, 1))

    def _check_floor(self, node: Node, peaks: Array, gain: float) -> None:
        not_truly_zero = (peaks > 0) | (self._underflowed & ~self._blank)
        if (not_truly_zero & (peaks < float(np.finfo(self._plan.dtype).tiny) * gain)).any():
            raise self._out_of_range(node, "a variance is too small")

    def _out_of_range(self, node: Node, what: str) -> InputError:
        dtype = self._plan.dtype
        return InputError(
            f"{node.label}: {what} for {dtype}. Bring the inputs and variances nearer to 1"
            + ", or use float64" * (dtype != np.float64)
        )
