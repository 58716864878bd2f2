"""A network on inputs of one shape, as nodes that each apply one rule to earlier nodes.

The *body* runs from the input to the readout, on pairs of pixels. The *head* runs on the matrix
that results. A network on vectors has a head alone.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import sympy as sp

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.recursion import geometry, layer_rules
from widelimit.kernels.recursion.geometry import Window, in_place
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k12

_FEWEST_CROPPED = 4  # positions at each end; a small filter keeps the loop that is compiled for it


@dataclass(frozen=True, eq=False)
class Node:
    label: str
    layer: nn.Layer | None  # None for the input, a copy at either end of a branch, or a factor
    rule: sp.Expr
    constants: Mapping[str, float | list[float]] = field(default_factory=dict)
    shape: tuple[int, ...] = ()  # of the pixels that the result is indexed by
    windows: tuple[Window, ...] = ()  # one for each axis, if the node opens a new level
    level: int = 0  # of the strands
    depth: int = 0  # how many residual branches enclose it
    source: "Node | None" = field(default=None, repr=False)  # gives k12 or window
    other: "Node | None" = field(default=None, repr=False)


class Graph:
    """The nodes of `network` on one input of shape (*pixels, channels), in the order they run.

    With `crop`, a window far larger than its input loses the positions that never meet a pixel.
    """

    def __init__(
        self, network: Network, input_shape: tuple[int, ...], *, crop: bool = False
    ) -> None:
        self._crop = crop
        layers = _normalised(unrolled(network), has_pixels=len(input_shape) > 1)
        if layers and isinstance(layers[0].layer, nn.Flatten):
            layers, input_shape = layers[1:], (math.prod(input_shape),)
        self.input_shape, pixels = input_shape, input_shape[:-1]
        self.input = Node("the input", None, rules.INPUT, {"channels": input_shape[-1]}, pixels)
        self.nodes, self._levels = [self.input], 0
        self._follow(layers, self.input)
        self.body = [node for node in self.nodes if node.shape]
        self.head = [node for node in self.nodes[1:] if not node.shape]

    def _follow(self, layers: Sequence[Labelled], node: Node) -> Node:
        for label, layer, branches in layers:
            shape = () if isinstance(node.layer, nn.Readout) else node.shape
            layer.check_fits(label, shape)
            try:
                step = Node(
                    label,
                    layer,
                    layer_rules.rule(layer),
                    layer_rules.constants(layer, shape),
                    shape,
                )
            except InputError as error:
                raise InputError(f"{label}: {error}") from None
            if isinstance(layer, nn.Conv | nn.Local):
                windows = geometry.windows(layer, shape)
                if self._crop and any(window.idle >= _FEWEST_CROPPED for window in windows):
                    step, windows = _cropped(step, windows)
                node = self._add(step, node, windows)
            elif isinstance(layer, nn.AvgPool):
                node = self._pool(step, node, layer)
            elif isinstance(layer, nn.Residual):
                node = self._residual(step, node, *branches)
            else:
                node = self._add(step, node, in_place(shape) * isinstance(layer, nn.Readout))
        return node

    def _pool(self, step: Node, node: Node, layer: nn.AvgPool) -> Node:
        share = sp.S.One
        for axis, size in enumerate(layer.window):
            windows = geometry.pooling(layer, node.shape, axis)
            if self._crop and windows[axis].idle >= _FEWEST_CROPPED:
                windows = tuple(window.cropped for window in windows)
            kept = windows[axis].span
            node = self._add(replace(step, constants={"filter_size": kept**2}), node, windows)
            share *= sp.Rational(kept, size) ** 2
        if share == 1:
            return node
        # The padding that was cropped still counts in the mean.
        return self._add(Node(step.label, None, share * k12, shape=node.shape), node, ())

    def _residual(
        self, join: Node, fork: Node, layers: Sequence[Labelled], shortcut: Sequence[Labelled]
    ) -> Node:
        copy = Node(join.label, None, k12, shape=join.shape)
        end = self._follow(layers, self._add(copy, fork, in_place(join.shape), deeper=True))
        if end.shape:
            end = self._add(copy, end, in_place(end.shape))
        passed = self._follow(shortcut, fork)
        shape = passed.shape if join.shape else ()
        join.layer.check_branches(join.label, [end.shape, shape])
        return self._add(replace(join, other=end), passed, in_place(shape))

    def _add(
        self, node: Node, source: Node, windows: tuple[Window, ...], *, deeper: bool = False
    ) -> Node:
        self._levels += bool(windows)
        placed = replace(
            node,
            shape=tuple(window.outputs for window in windows) or node.shape,
            windows=windows,
            level=self._levels if windows else source.level,
            depth=source.depth + deeper,
            source=source,
        )
        self.nodes.append(placed)
        return placed


def _cropped(node: Node, windows: tuple[Window, ...]) -> tuple[Node, tuple[Window, ...]]:
    """The positions that are left keep their variances."""
    shares = np.reshape(node.constants["filter_var"], [window.span for window in windows])
    kept = shares[tuple(slice(window.idle, window.span - window.idle) for window in windows)]
    constants = {**node.constants, "filter_size": kept.size, "filter_var": kept.ravel().tolist()}
    return replace(node, constants=constants), tuple(window.cropped for window in windows)


def _normalised(layers: tuple[Labelled, ...], *, has_pixels: bool) -> list[Labelled]:
    """Drop a flatten of vectors, and move an activation in front of the flatten that it follows.

    Flattened units keep their own pixel's variance, so the activation must see each (Eq. 14).
    """
    kept: list[Labelled] = []
    for labelled in layers:
        if isinstance(labelled.layer, nn.Activation) and isinstance(kept[-1].layer, nn.Flatten):
            kept.insert(-1, labelled)
        elif has_pixels or not isinstance(labelled.layer, nn.Flatten):
            kept.append(labelled)
        has_pixels &= not isinstance(labelled.layer, nn.Readout)
    return kept
