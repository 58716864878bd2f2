"""Tiles of pairs on Numba, for the networks that planes can run."""

import functools

import numpy as np
import sympy as sp

from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.gradients.batches import Batch, Group
from widelimit.kernels.gradients.instructions import Instructions
from widelimit.kernels.gradients.loop_runs import Body, Head
from widelimit.kernels.gradients.operations import Operations, after_its_sum
from widelimit.kernels.gradients.pairs import Pairs, have_one_in_common
from widelimit.kernels.gradients.program import Program
from widelimit.kernels.gradients.tables import Channels
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.formulas import array_code, rules
from widelimit.kernels.support.formulas.lowering import Formula, lower
from widelimit.kernels.support.formulas.rules import k12

_CHANNELS_AT_ONCE = 4


def can_compile(graph: Graph) -> bool:
    """The loops seed a sum over slots, and transpose only filters that are the same everywhere."""
    return not graph.output_pixels and not any(node.interpolates for node in graph.nodes)


class CompiledPairs(Pairs):
    """For a graph of which `can_compile` holds."""

    def __init__(self, program: Program, graph: Graph, first: Group, second: Group) -> None:
        self._program = program
        self._graph = graph
        nodes = program.of_kernel(graph.nodes, first)
        self._body_nodes = [node for node in nodes if node.shape]
        self._head_nodes = [node for node in nodes if not node.shape and node.source]
        self._result = nodes[-1]
        read = {self._result, *(each for node in self._head_nodes for each in node.operands)}
        self._readouts = [node for node in nodes if node in read - {*self._head_nodes}]
        self._head_is_affine = all(map(_is_affine, self._head_nodes))
        # Here and not on the threads, since SymPy's work is not safe there.
        self._parts = {False: self._compiled(pinned=False)}
        if have_one_in_common(first, second):
            self._parts[True] = self._compiled(pinned=True)

        body, head = self._parts[False]
        self.tile = min(body.tile, head.tile) if body else head.tile

    def pull_back(self, left: Batch, right: Batch, cotangent: Array) -> None:
        body, head = self._parts[have_one_in_common(left, right)]
        cotangent = np.ascontiguousarray(cotangent[:, :, 0, 0])
        if body is None:
            self._on_vectors(head, left, right, cotangent)
            return
        pairs = _in_cache_order(np.array(np.nonzero(cotangent)))
        kernels = np.zeros((len(self._readouts), *cotangent.shape))
        if self._head_is_affine:  # its gradient is known before the readout, so one pass serves
            seeds = head.run(left, right, kernels.copy(), cotangent, keep=False)
            kernels[:, *pairs] = body.run(left, right, pairs, seeds[:, *pairs])
            head.run(left, right, kernels, cotangent, keep=True)
        else:
            kernels[:, *pairs] = body.run(left, right, pairs, None)
            seeds = head.run(left, right, kernels, cotangent, keep=True)
            body.run(left, right, pairs, seeds[:, *pairs])

    def _on_vectors(self, head: Head, left: Batch, right: Batch, cotangent: Array) -> None:
        first, second = (batch.x.reshape(len(batch), -1) for batch in (left, right))
        kernels = array_code.input_kernel(first, second)[None]
        (seed,) = head.run(left, right, kernels, cotangent, keep=True) / first.shape[1]
        if left.in_x is not None and right.in_x is not None:  # the input's rule is bilinear
            left.in_x += (seed @ second).reshape(left.x.shape)
            right.in_x += (seed.T @ first).reshape(right.x.shape)

    def _compiled(self, *, pinned: bool) -> tuple[Body | None, Head]:
        def operations_of(node: Node) -> Operations:
            if node.source is None:
                return _of_input(self._graph.input_shape[-1])
            program = self._program
            return program.operations(node, after_its_sum(node.rule), program.ranges, pinned=pinned)

        head = Head(Instructions(self._head_nodes, operations_of, self._readouts, [self._result]))
        if not self._body_nodes:
            return None, head
        return Body(
            Instructions(self._body_nodes, operations_of, [], self._readouts), self._graph
        ), head


def _is_affine(node: Node) -> bool:
    return not node.functions and _is_affine_rule(node.rule)


@functools.cache
def _is_affine_rule(rule: sp.Expr) -> bool:
    return not rule.diff(k12).has(k12, rules.other)


def _of_input(channels: int) -> Operations:
    """The input's rule, a few channels at a time."""
    operations = Operations()
    tables = (Channels(channels),) * 2
    total: list[int] = []
    for part in slices(0, channels, _CHANNELS_AT_ONCE):
        formula = _some_channels(part.stop - part.start, first=not total)
        given = {"channels": channels}
        total = [
            operations.add(formula, *total, constants=given, tables=tables, first_term=part.start)
        ]
    return operations


@functools.cache
def _some_channels(count: int, *, first: bool) -> Formula:
    def written_out(term: sp.Expr, limits: sp.Tuple) -> sp.Expr:
        return sp.Add(*(term.subs(limits[0], channel) for channel in range(count)))

    share = lower(rules.INPUT).result.replace(sp.Sum, written_out)
    return Formula((), share if first else k12 + share)


def _in_cache_order(pairs: Array) -> Array:
    """Squares within squares, so that a few inputs' terms stay in each level of the cache."""
    keys = [*(pairs // 2), *(pairs // 8)]
    return np.ascontiguousarray(pairs.take(np.lexsort(keys), axis=1))
