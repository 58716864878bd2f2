"""Each input on its own: its variance at every layer, and the one-sided terms that follow.

Every covariance is bounded by two variances, so this is also where range is checked. The work is
linear in the number of inputs, and is done in float64 whatever the kernel's dtype.
"""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from widelimit.kernels.backends.numpy import pixel_numbers, windows
from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.compiler.plan import Plan, register, row_length
from widelimit.kernels.compiler.planes import Level
from widelimit.kernels.expectations import activation_maps, moments
from widelimit.kernels.model import layers as nn
from widelimit.kernels.recursion import layer_rules
from widelimit.kernels.runtime import invariants
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import array_code
from widelimit.kernels.support.formulas.steps import KERNEL, Step, Table

_ROUGHLY = 1e-8  # relative; enough to find the range of the variances further on


class _Slots(NamedTuple):
    """The pixels in the slots of one level of the plane at offset 0."""

    left: Array
    right: Array
    in_use: Array
    own: Array  # in C order, the slots that pair a pixel with itself
    own_pixels: Array
    one_pixel: bool  # whether those are all


_known: WeakKeyDictionary[Plan, dict[object, _Slots]] = WeakKeyDictionary()


def _slots(levels: list[Level], shape: tuple[int, ...], xp: Any) -> _Slots:
    left, right = (
        pixel_numbers(levels, side, shape) if levels else np.zeros((), int)
        for side in ("left", "right")
    )
    in_use = (left > 0) | (not levels)
    own = np.flatnonzero((left == right) & in_use)
    found = map(xp.asarray, (left, right, in_use, own, left.ravel()[own]))
    return _Slots._make([*found, np.array_equal(left, right)])


class Variances:
    """Carries a few inputs through the steps, first `body` and then `head`.

    `numbers` tell inputs apart, for dropout. Where the plan awaits the range of an activation's
    variances, it is noted in `ranges`, and a rough map carries on.
    """

    def __init__(self, plan: Plan, x: Array, numbers: Array, xp: Any) -> None:
        self._plan, self._xp, self._numbers = plan, xp, numbers
        with np.errstate(over="ignore"):
            self._x = xp.asarray(x, np.float64, order="C").reshape(len(x), *plan.graph.input_shape)
        self._blank = ~self._x.reshape(len(x), -1).any(axis=1)
        self._underflowed = False
        self._vanished = xp.zeros(len(x), bool)
        self._last = plan.graph.input
        self._held: dict[int | None, Any] = {}
        self.ranges: dict[Node, activation_maps.Range] = {}
        self.peaks: dict[Node, Array] = {}  # the largest variance that reaches each activation
        self.k: Array = np.empty(0)

    def body(self) -> Any:
        """A row of terms for each input. Afterwards `k` is the readout of the plane at offset 0."""
        plan, x = self._plan, self._x
        if not plan.graph.body:
            with self._watch(True):
                self.k = (x * x).mean(axis=1)
            self._check(plan.graph.input, self.k)
            return x.astype(plan.dtype)
        rows = self._run(plan.graph.body, row_length(plan.body))
        self.k = self._held[KERNEL].reshape(len(x), -1).sum(axis=1)
        return rows

    def head(self) -> Any:
        """A row of terms for each input, given its variance `k` after the readout."""
        self._held = {KERNEL: self.k}
        rows = self._run(self._plan.graph.head, row_length(self._plan.head))
        self._check_floor(self._last, abs(self._held[KERNEL]), 1, self._plan.result_dtype)
        if self._xp is not np and self._vanished.any():
            self._repeat_on_host()
        return rows

    @property
    def output(self) -> Any:
        """After `head`, the variance of the network's output."""
        return self._xp.maximum(self._held[KERNEL], 0)

    def _repeat_on_host(self) -> None:
        """A GPU does not report underflow, so the host tells whether a variance is truly 0."""
        (rows,) = self._xp.nonzero(self._vanished)
        again = Variances(self._plan, self._x[rows].get(), self._numbers[rows.get()], np)
        again.body()
        again.k = self.k[rows].get()
        again.head()

    def _run(self, nodes: list[Node], length: int) -> Any:
        rows, start = self._xp.empty((len(self._x), length), self._plan.dtype), 0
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
        plan, held, xp = self._plan, self._held, self._xp
        levels = [strand.levels[node.level] for strand in plan.own_plane] if node.shape else []
        known, key = _known.setdefault(plan, {}), (xp, node.level, node.shape)
        if key not in known:
            known[key] = _slots(levels, node.shape, xp)
        left, right, in_use, own, own_pixels, one_pixel = known[key]
        variances = xp.zeros((len(self._x), math.prod(node.shape) + bool(levels)))
        steps = plan.steps[node]
        if isinstance(node.layer, nn.Activation | nn.LayerNorm):
            k = xp.maximum(xp.take(held[register(node)].reshape(len(self._x), -1), own, axis=1), 0)
            variances[:, own_pixels] = k
            self.peaks[node] = variances.max()
            if isinstance(node.layer, nn.Activation) and plan.awaits_range(node):
                self.ranges[node] = seen = activation_maps.Range.of(k)
                function, place = node.layer.function, register(node)
                if one_pixel:
                    with np.errstate(all="ignore"):
                        squares = moments.norm_table(function, variances, _ROUGHLY)[0] ** 2
                    held[place] = xp.where(in_use, xp.take(squares, left, axis=1), 0)
                    return []
                steps = activation_maps.choose(
                    function, seen, np.dtype(float), activation_maps.ROUGH
                ).on(place, place)

        # Where every slot pairs a pixel with itself, a map can run on the pixels as they lie.
        in_order = one_pixel and isinstance(node.layer, nn.Activation)
        if in_order:
            held[register(node)] = variances
        shared: dict[Table, Array] = {}
        tables = [self._terms(node, step, variances, shared) for step in steps]
        for step, table in zip(steps, tables, strict=True):
            if not step.tangent:
                on_left = table if in_order else xp.take(table, left, axis=2)
                on_right = on_left if one_pixel else xp.take(table, right, axis=2)
                k = held.get(step.source)
                window = windows(k, levels) if node.windows else [k]
                with self._watch(step.table is None):
                    held[step.target] = array_code.apply(
                        step, window, held.get(step.other), on_left, on_right
                    )
        k = held[register(node)]
        if in_order and node in plan.magnified:  # far from where it fires, a map gives 0
            self._underflowed |= bool(((k == 0) & (variances > 0)).any())
        held[register(node)] = xp.where(in_use, xp.take(k, left, axis=1) if in_order else k, 0)
        return tables

    def _terms(self, node: Node, step: Step, variances: Array, shared: dict[Table, Array]) -> Any:
        xp = self._xp
        if step.table:
            if step.table not in shared:
                shared[step.table] = step.table(variances)
            table = shared[step.table][step.rows.start : step.rows.stop]
        elif node.source is None:
            table = xp.zeros((step.terms, *variances.shape))
            pixels = self._x.reshape(len(self._x), -1, self._x.shape[-1])
            table[:, :, 1:] = pixels.transpose(2, 0, 1)[: step.terms]
        else:
            weights = None
            if isinstance(node.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
                weights = xp.asarray(np.append(0, layer_rules.projection(node.layer, node.shape)))
            others = weights, xp.arange(variances.shape[1]), xp.asarray(self._numbers[:, None])
            table = array_code.terms(step.formula, self._plan.dtype, variances, *others)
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
        peaks = k.reshape(len(k), -1).max(axis=1) if k.size else self._xp.zeros(len(k))
        # Channels and windows are summed before they are divided, and a map may double a variance.
        headroom = max(4, self._plan.longest_sum, self._x.shape[-1] if node.source is None else 0)
        if not peaks.max() <= float(limits.max) / headroom:
            raise self._out_of_range(node, "a variance is too large")
        if isinstance(node.layer, nn.Activation):
            invariants.check_bound(node.label, node.layer.function, peaks)
        if isinstance(node.layer, nn.WithWeights):
            scale = node.layer.weight_var
            if scale and not float(limits.tiny) <= scale <= float(limits.max):
                raise self._out_of_range(node, f"weight_var {scale:g} is out of range")
            # What the layers before lost to underflow comes out of this one multiplied.
            self._check_floor(node, peaks, max(scale, 1), self._plan.dtype)

    def _check_floor(self, node: Node, peaks: Array, gain: float, dtype: np.dtype) -> None:
        self._vanished |= (peaks <= 0) & ~self._blank
        not_truly_zero = (peaks > 0) | (~self._blank & self._underflowed)
        if (not_truly_zero & (peaks < float(np.finfo(dtype).tiny) * gain)).any():
            raise self._out_of_range(node, "a variance is too small")
        devices.require_no_flushing(self._xp, self._plan.dtype, peaks, gain)

    def _out_of_range(self, node: Node, what: str) -> InputError:
        dtype = self._plan.result_dtype
        return InputError(
            f"{node.label}: {what} for {dtype}. Bring the inputs and variances nearer to 1"
            + ", or use float64" * (dtype != np.float64)
        )
