"""The recursion on inputs of one shape, as nodes that planes of pixel pairs can run.

The *body* runs from the input to the readout, on pairs of pixels. The *head* runs on the matrix
that results. A network on vectors has a head alone.

A node that reads its source through windows opens a new *level* of the planes (see planes.py). An
entrywise node stays at its source's level.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import sympy as sp

from widelimit.kernels.model.network import Network
from widelimit.kernels.model.primitives import Filter, Interpolation, Pooling, Projection, Sizes
from widelimit.kernels.recursion import cancellation, equations, geometry
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing
from widelimit.kernels.recursion.flat_inputs import shape_as_read
from widelimit.kernels.recursion.geometry import AxisMap, Window, in_place
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.lowering import with_equal_weights

_FEWEST_CROPPED = 4  # positions at each end; a small filter keeps the loop that is compiled for it
_MOST_SLOTS_TO_KEEP_PIXELS = 2**22  # all planes are then laid out at once


class NotOnPlanes(Exception):
    """The recursion needs the dense executor. The message says why."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node(Equation):
    """An equation, or a part of one, whose constants are floats and whose sizes are known."""

    source: "Node | None" = None
    other: "Node | None" = None
    number: int = 0  # in the graph. The nodes of its NTK have the same
    shape: Sizes = ()  # of the pixels that it is indexed by; for a readout, those that it sums
    windows: tuple[Window, ...] = ()  # one for each axis, if it opens a level
    level: int = 0
    interpolates: tuple[int, AxisMap] | None = None  # the axis, and the map along it
    inlet: int | None = None  # the earlier stage whose result it reads; see stages.py

    def entrywise(self, rule: sp.Expr, source: Self, other: Self | None = None) -> Self:
        return replace(super().entrywise(rule, source, other), windows=(), interpolates=None)

    @property
    def has_uniform_filter(self) -> bool:
        return isinstance(self.reads, Filter) and self.reads.variances is None


class Graph:
    """The nodes of `network` on one input of shape (*pixels, channels), in the order they run.

    Planes need a single readout, and both pixels of a pair to move alike. Other recursions raise
    NotOnPlanes.
    """

    def __init__(self, network: Network, input_shape: tuple[int, ...]) -> None:
        self.recursion = recursion = Recursion(network)
        self.shapes = pixel_shapes(recursion, input_shape[:-1])
        self.channels = input_shape[-1]
        self.nodes: list[Node] = []
        self.poolings: list[tuple[Node, ...]] = []  # each with a node for each axis
        self.crosses_pixels = False  # whether the readout needs pairs of different pixels
        self.only_pixel: Sizes | None = None  # if the readout needs just that one
        self._levels = 0
        self._readout: Node | None = None

        first, *others = recursion.equations
        # A flatten at the start makes vectors, whose products BLAS finds.
        self.input_shape = input_shape = shape_as_read(recursion, input_shape)
        constants = {"channels": input_shape[-1]}
        self.input = self._add(first, None, shape=input_shape[:-1], constants=constants)
        self._node_of = {first: self.input}
        for equation in others:
            self._node_of[equation] = self._compiled(equation)
        if recursion.keeps_pixels:
            self._keep_pixels()

        self.body = [node for node in self.nodes if node.shape]
        self.head = [node for node in self.nodes[1:] if not node.shape]
        self.output_pixels = self.body[-1].shape if recursion.keeps_pixels else ()

        # Most nodes need no moment but their source's variance. The others' are set aside.
        with_moments = [equation for equation in recursion.equations if any(equation.moments)]
        readers = [equation for equation in with_moments if _reads_afar(equation)]
        self.near_readers = {self._node_of[each] for each in with_moments if not _reads_afar(each)}
        from_afar = _variances_in(readers)
        self.differences = cancellation.differences(recursion)
        compared = (difference.equations for difference in self.differences)
        self.variances_at: dict[Node, list[Equation]] = {}  # the equations that it gives those of
        for variance in itertools.chain(from_afar, *compared):
            self.variances_at.setdefault(self._node_of[variance], []).append(variance)
        # Levels at which every pixel's variance is needed, whatever pairs the readout needs.
        self.whole_levels = frozenset(
            self._node_of[variance].level
            for variance in from_afar
            if self.shapes[variance.values[0]]
        )

    def _add(self, like: Equation, source: Node | None, **changes: Any) -> Node:
        """A node with the fields of an equation, but for the changes."""
        values = {field.name: getattr(like, field.name) for field in fields(Equation)}
        values |= {"constants": like.numbers(), "source": source, "other": None}
        if source is not None:
            values |= {"shape": () if source is self._readout else source.shape}
            values |= {"level": source.level}
        if windows := changes.get("windows"):
            self._levels += 1
            values |= {"shape": tuple(window.outputs for window in windows), "level": self._levels}
        self.nodes.append(Node(**values | changes, number=len(self.nodes)))
        return self.nodes[-1]

    def _add_rule(self, like: Equation, source: Node, rule: sp.Expr, **changes: Any) -> Node:
        """A node that takes only its label from the equation."""
        plain = Equation(label=like.label, values=like.values, rule=rule)
        return self._add(plain, source, **changes)

    def _compiled(self, equation: Equation) -> Node:
        left, right = (self.shapes[value] for value in equation.values)
        if equation.source is None or left != right:
            raise NotOnPlanes(f"{equation.label} joins branches that move pixels differently")
        if equation.feedback:
            raise NotOnPlanes(f"{equation.label} takes a step at a time")
        source = self._node_of[equation.source]
        match equation.reads:
            case Filter():
                return self._filter(equation, equation.reads, source)
            case Contraction.TRACE if not source.shape or source is self._readout:
                return source
            case Contraction.TRACE:
                return self._read_out(
                    equation, source, constants={"pixels": math.prod(source.shape)}
                )
            case Mixing(left=pixel_map, right=other_map) if pixel_map != other_map:
                raise NotOnPlanes(f"{equation.label} joins branches that move pixels differently")
            case Mixing(left=Projection() as projection):
                return self._projection(equation, projection, source)
            case Mixing(left=Pooling() | Interpolation() as pixel_map):
                return self._mix(equation, geometry.axis_maps(pixel_map, source.shape), source)
            case Mixing():
                raise NotOnPlanes(f"{equation.label} mixes the pixels of each input in its own way")
        if equation.functions and not equation.is_own:
            raise NotOnPlanes(f"{equation.label} joins activations that depend on the same weights")
        if equation.other is None:
            return self._add(equation, source)
        return self._join(equation, source, self._node_of[equation.other])

    def _join(self, equation: Equation, source: Node, other: Node) -> Node:
        """Operands at different levels are first copied to levels that have the same slots."""
        if source.level == other.level:
            return self._add(equation, source, other=other)
        windows = in_place(source.shape)
        twin = self._add_rule(equation, other, rules.k12, windows=windows)
        return self._add(equation, source, other=twin, windows=windows)

    def _filter(self, equation: Equation, filter: Filter, source: Node) -> Node:
        windows = geometry.windows(filter, source.shape)
        constants = equation.numbers()
        if any(window.idle >= _FEWEST_CROPPED for window in windows):
            # Positions that never meet a pixel are dropped. The others keep their variances.
            useful = tuple(slice(window.idle, window.span - window.idle) for window in windows)
            kept = np.reshape(constants["coefficients"], filter.size)[useful]
            constants |= {"filter_size": kept.size, "coefficients": kept.ravel().tolist()}
            windows = tuple(window.cropped for window in windows)
        rule = with_equal_weights(equation.rule) if filter.variances is None else equation.rule
        return self._add(equation, source, rule=rule, constants=constants, windows=windows)

    def _mix(self, equation: Equation, maps: Sequence[AxisMap], node: Node) -> Node:
        if all(each.window.span == 1 for each in maps):
            windows = tuple(each.window for each in maps)
            return self._add_rule(equation, node, rules.k12, windows=windows)

        nodes = []
        factors = []
        for axis, each in enumerate(maps):
            window = each.window.cropped if each.window.idle >= _FEWEST_CROPPED else each.window
            windows = (*in_place(node.shape[:axis]), window, *in_place(node.shape[axis + 1 :]))
            changes: dict[str, Any] = {"constants": {"filter_size": window.positions}}
            if each.numerators is None:
                node = self._add_rule(equation, node, rules.POOL, windows=windows, **changes)
                factors.append(window.span / np.asarray(each.denominators))
            else:
                changes["interpolates"] = axis, each
                node = self._add_rule(equation, node, rules.INTERPOLATE, windows=windows, **changes)
            nodes.append(node)
        if len(factors) < len(maps):
            return node
        self.poolings.append(tuple(nodes))
        return self._rescaled(equation, node, factors)

    def _rescaled(self, equation: Equation, node: Node, factors: list[Array]) -> Node:
        """The rule of pooling is a mean over the window. Each axis has a factor that mends it."""
        if all((factor == 1).all() for factor in factors):
            return node
        if all(factor.ndim == 0 for factor in factors):
            share = float(math.prod(factors)) ** 2
            return self._add_rule(equation, node, rules.SCALE, constants={"share": share})
        shape = node.shape
        h = equations.Fixed(
            (), lambda: np.broadcast_to(math.prod(np.ix_(*map(np.ravel, factors))), shape)
        )
        return self._add_rule(equation, node, rules.PROJECT, moments=(h, h))

    def _projection(self, equation: Equation, projection: Projection, source: Node) -> Node:
        self.only_pixel = geometry.only_pixel(projection, source.shape)
        self.crosses_pixels = self.only_pixel is None
        h = equations.Fixed((), functools.partial(geometry.projection, projection, source.shape))
        return self._read_out(equation, source, moments=(h, h))

    def _read_out(self, equation: Equation, source: Node, **changes: Any) -> Node:
        if self._readout is not None:
            raise NotOnPlanes(f"{equation.label} reads out more than one covariance")
        self._readout = self._add(equation, source, windows=in_place(source.shape), **changes)
        return self._readout

    def _keep_pixels(self) -> None:
        last = self.nodes[-1]
        if self._levels * sum(size**2 for size in last.shape) > _MOST_SLOTS_TO_KEEP_PIXELS:
            raise NotOnPlanes("it keeps too many pixels along one axis")
        self.crosses_pixels = True
        self._add_rule(last, last, rules.k12, windows=in_place(last.shape))


def _variances_in(readers: Iterable[Equation]) -> list[Equation]:
    """The equations whose variances the readers' moments are made from."""
    moments = equations.moments_in(readers)
    return [moment.equation for moment in moments if isinstance(moment, equations.Variance)]


def _reads_afar(equation: Equation) -> bool:
    """Whether it has a moment other than its source's variance at the same pixel."""
    return not all(
        isinstance(moment, equations.Variance) and moment.equation is equation.source
        for moment in filter(None, equation.moments)
    )
