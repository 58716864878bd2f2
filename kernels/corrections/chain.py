"""A network as a chain of affine maps and activations, and the entries that its readout needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import sympy as sp

from widelimit.kernels.corrections import pixel_pairs
from widelimit.kernels.corrections.pixel_pairs import PairStep
from widelimit.kernels.model.functions.activations import x
from widelimit.kernels.model.primitives import Sizes, Weights
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support.arrays import Array


@dataclass(eq=False)
class HiddenLink:
    """The n channels of a hidden layer. Given the layer before, they are independent."""

    function: sp.Expr  # x itself where there is no activation
    pixels: int
    # The pairs of pixels whose fluctuations reach the output, before and after the function.
    reads: Array = field(init=False)
    entries: Array = field(init=False)


@dataclass
class AffineLink:
    """`linear` is the part of `whole.matrix` between the entries that reach the output."""

    whole: pixel_pairs.AffineMap
    linear: Any = None


Link: TypeAlias = HiddenLink | AffineLink


def steps_on(recursion: Recursion, pixels: Sizes) -> list[PairStep]:
    """The steps after the input's kernel. Nothing large is built yet."""
    shapes = pixel_shapes(recursion, pixels)
    return [
        step
        for equation in recursion.equations[1:]
        for step in pixel_pairs.steps_of(equation, shapes)
    ]


def chain(recursion: Recursion, steps: Sequence[PairStep]) -> list[Link]:
    """There is one hidden link for each layer with weights, but for a dense layer at the end."""
    unactivated = _without_activation(steps)
    output = recursion.program.output
    if isinstance(output, Weights) and output.filter is None:
        unactivated.remove(steps[-1])

    links: list[Link] = []
    for step in steps:
        if step.equation.functions:
            links.append(HiddenLink(step.equation.functions[0], step.pixels))
        else:
            links.append(AffineLink(pixel_pairs.affine_map(step)))
        if step in unactivated:
            links.append(HiddenLink(x, step.pixels))
    _note_what_reaches_the_output(links)
    return links


def _without_activation(steps: Sequence[PairStep]) -> set[PairStep]:
    """The steps with weights whose channels meet no activation."""
    found = set()
    activation_follows = False
    for step in reversed(steps):
        if step.equation.functions:
            activation_follows = True
        elif step.equation.weights:
            if not activation_follows:
                found.add(step)
            activation_follows = False
    return found


def _note_what_reaches_the_output(links: Sequence[Link]) -> None:
    entries = np.zeros(1, int)
    for link in reversed(links):
        if isinstance(link, HiddenLink):
            variances = np.concatenate(np.divmod(entries, link.pixels)) * (link.pixels + 1)
            link.entries = entries
            link.reads = np.union1d(entries, variances)
            entries = link.reads
        else:
            rows = link.whole.matrix[entries]
            entries = np.unique(rows.indices).astype(int)
            link.linear = rows[:, entries]
