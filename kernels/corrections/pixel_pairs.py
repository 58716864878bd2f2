"""A layer that is affine in the covariance, as a sparse matrix on all pairs of pixels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
import sympy as sp

from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.model import layers as nn
from widelimit.kernels.recursion import layer_rules
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k12

_share, _same = sp.symbols("share same")


class AffineMap(NamedTuple):
    """K -> matrix K + offset, where the pair of pixels (a, b) of d has the index a d + b."""

    matrix: Any
    offset: Array


def pixels(node: Node) -> int:
    """How many pixels the node's result has."""
    return 1 if isinstance(node.layer, nn.Readout) else math.prod(node.shape)


def affine_map(node: Node) -> AffineMap:
    assert node.source
    size, count = pixels(node), pixels(node.source)
    values: dict[str, Any] = {**node.constants, "share": np.array(node.constants.get("filter_var"))}
    values["same"] = np.eye(size).reshape(-1, 1)
    match node.layer:
        case nn.Filtered() | nn.AvgPool():
            sources = _under_windows(node)
        case nn.Flatten():
            sources = np.arange(count)[None] * (count + 1)
        case nn.GlobalAvgPool() | nn.Pixel() | nn.Project():
            h = layer_rules.projection(node.layer, node.shape).ravel()
            sources = np.arange(count**2)[None]
            values |= {"h1": np.repeat(h, count), "h2": np.tile(h, count)}
        case _:
            sources = np.arange(count**2)[:, None]
    names, coefficients = _slope_and_offset(node.rule)
    slope, offset = coefficients(*(values[name] for name in names))
    slope = np.broadcast_to(np.asarray(slope, float), sources.shape)
    used = (sources >= 0) & (slope != 0)
    entries = slope[used], (np.nonzero(used)[0], sources[used])
    matrix = scipy.sparse.csr_array(entries, shape=(size**2, count**2))
    return AffineMap(matrix, np.broadcast_to(offset, (size**2, 1))[:, 0])


@functools.cache
def _slope_and_offset(rule: sp.Expr) -> tuple[list[str], Callable[..., Any]]:
    """The rule's derivative in one covariance that it reads, and its value when all are 0."""
    term = rule.replace(sp.Sum, lambda summand, *_: summand)
    term = term.replace(sp.KroneckerDelta, lambda *_: _same)
    term = term.xreplace({rules.window[rules.beta]: k12, rules.filter_var[rules.beta]: _share})
    symbols = sorted(term.free_symbols - {k12}, key=str)
    return [*map(str, symbols)], sp.lambdify(symbols, [term.diff(k12), term.subs(k12, 0)])


def _under_windows(node: Node) -> Array:
    """For each output pair and filter position, the input pair. Padding is negative."""
    count = math.prod(window.size for window in node.windows)
    sides = [np.zeros((1, 1, 1), int)] * 2
    for window in node.windows:
        size = window.outputs
        for side, read in enumerate(window.pairs(*np.divmod(np.arange(size**2), size))):
            read = np.where(read == NOTHING, -count, read).reshape(size, size, -1)
            joined = sides[side][:, None, :, None, :, None] * window.size + read[:, None, :, None]
            sides[side] = joined.reshape(*[len(joined) * size] * 2, -1)
    left, right = (side.reshape(-1, side.shape[2]) for side in sides)
    return np.where((left < 0) | (right < 0), NOTHING, left * count + right)
