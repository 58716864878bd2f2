"""A network as a chain of affine maps and activations, and the entries that its readout needs."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.corrections import pixel_pairs
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.layers import walk
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by

SMALLER = "Downsample the inputs or use fewer of them, or estimate the bias with monte_carlo"


@dataclass(eq=False)
class Hidden:
    """The n channels of a hidden layer. Given the layer before, they are independent."""

    function: sp.Expr  # x itself where there is no activation
    pixels: int
    # The pairs of pixels whose fluctuations reach the output, before and after the function.
    reads: Array = field(init=False)
    entries: Array = field(init=False)


@dataclass
class Affine:
    """`linear` is the part of `whole.matrix` between the entries that reach the output."""

    whole: pixel_pairs.AffineMap
    linear: Any = None


def checked_graph(network: Network, input_shape: tuple[int, ...]) -> Graph:
    """Refuses layers that the theory does not cover, and links that would not fit in memory."""
    for label, layer, _ in walk(unrolled(network)):
        if isinstance(layer, nn.Residual | nn.LayerNorm | nn.Dropout | nn.MaxPool):
            raise InputError(
                f"{label} is outside the 1/n theory, which covers dense, conv and local layers, "
                "activations, average pooling and readouts. Measure the bias with "
                "monte_carlo(..., remove_bias='extrapolation')"
            )
    graph = Graph(network, input_shape)
    nodes = graph.nodes[1:]
    filters = [math.prod(window.positions for window in node.windows) for node in nodes]
    pairs = [max(map(pixel_pairs.pixels, (node, node.source or node))) ** 2 for node in nodes]
    sizes = [count * size for count, size in zip(pairs, filters, strict=True)]
    what = f"the 1/n theory on inputs of {by(input_shape)}"
    hardware.require_memory(32 * sum(sizes) + 64 * max(sizes, default=0), what, SMALLER)
    return graph


def chain(network: Network, graph: Graph) -> list[Hidden | Affine]:
    nodes = graph.nodes[1:]
    links: list[Hidden | Affine] = []
    for number, node in enumerate(nodes):
        size, later = pixel_pairs.pixels(node), (n.layer for n in nodes[number + 1 :])
        if isinstance(node.layer, nn.Activation):
            links.append(Hidden(node.layer.function, size))
            continue
        links.append(Affine(pixel_pairs.affine_map(node)))
        final = node is nodes[-1] and isinstance(unrolled(network)[-1].layer, nn.Dense)
        following = next((a for a in later if isinstance(a, nn.Activation | nn.WithWeights)), None)
        if isinstance(node.layer, nn.WithWeights) and not (
            final or isinstance(following, nn.Activation)
        ):
            links.append(Hidden(x, size))

    entries = np.zeros(1, int)
    for link in reversed(links):
        if isinstance(link, Hidden):
            diagonal = np.concatenate(np.divmod(entries, link.pixels)) * (link.pixels + 1)
            link.entries, link.reads = entries, np.union1d(entries, diagonal)
            entries = link.reads
        else:
            rows = link.whole.matrix[entries]
            entries = np.unique(rows.indices).astype(int)
            link.linear = rows[:, entries]
    return links
