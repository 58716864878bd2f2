"""The forward pass of finite networks with explicit weights (Eq. 1 and 4), batched over draws.

Nothing here is shared with the kernels' arithmetic, since a bug on both sides would pass every
check. What each layer does is in the file of its family: see `steps.py`.
"""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model.graphs import features_of
from widelimit.kernels.model.inputs import are_graphs, is_ragged
from widelimit.kernels.model.network import Network, require_numbers, unrolled
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, whole_number

# Importing a family enters its layers in the table of meanings.
from widelimit.limits.networks import graphs, joins, pooling, readouts, sequences  # noqa: F401
from widelimit.limits.networks.batch_norm import WholeBatch
from widelimit.limits.networks.channels import (
    MAX_WIDTH,
    ends_in_dense,
    hidden_widths,
    shared_ties,
    width_multiples,
)
from widelimit.limits.networks.channels import Width as Width
from widelimit.limits.networks.channels import hidden_layers as hidden_layers
from widelimit.limits.networks.steps import (
    Assembly,
    Observer,
    Probe,
    RunState,
    Shape,
    SlopeObserver,
    Watcher,
    values_and_slopes,
    with_slopes,
)
from widelimit.limits.networks.weighted import Weighted

ARRAYS_IN_AN_ACTIVATION = 6  # that are alive at once


class Pass(NamedTuple):
    """Given the last hidden layer, outputs have covariance K_n = bias_var + features features^T.

    There is a row for each input or, after `keep_pixels`, for each pixel of each input in C order.
    """

    features: Array  # (draws, rows, features)
    outputs: Array  # (draws, rows, outputs)


def checked_outputs(outputs: object, network: Network) -> int:
    """The width of the final dense layer. A network without one can only be asked for 1."""
    count = whole_number("outputs", outputs, most=MAX_WIDTH)
    if count != 1 and not ends_in_dense(network):
        raise InputError(
            f"outputs is {count}, but the network has no final dense layer with weights of its "
            "own; add one"
        )
    return count


class FiniteNetwork:
    """f(x; normals): a network at given widths, whose weights are scaled standard normals.

    Args:
        network: The layers.
        input_shape: (*pixels, channels) of one input.
        width: One number, or one for each hidden layer: see `hidden_widths`.
        outputs: The width of the final dense layer.
        span: If given, the network is only ever run on that many inputs at once, and a hidden
            weight matrix is drawn just within the span of what it multiplies. Gaussian weights
            look the same in every orthonormal basis, so the law is exact, and the cost is linear
            in the width. In a tangent pass each input counts twice. A matrix that is used more
            than once is always drawn whole.
        positions: The least number of positions for which each position embedding has vectors,
            so that the normals can serve longer inputs too. It is another network's `positions`.
        rescale: Gives each layer with weights other standard deviations.

    Attributes:
        widths: The channels of each hidden layer.
        normals: How many standard normals make one network.
        weighted: Each matrix or table of weights, at its first use, and where its normals lie.
        positions: How many vectors each position embedding has, by its tie or else its label.
        tables: Where their normals lie, each as (positions, channels).
        batch_norms: The shape of what reaches each, by its label.
        stays_random: The label of a layer that keeps K_n random at any width, if there is one.
        mask_keys: Where each dropout's key lies among the normals.
        masked_units: How many units of one input each dropout acts on.
        readout: The final dense layer, if there is one.
        output_pixels: The pixel axes that `keep_pixels` keeps, or ().
        largest_array: The most values in any array, for one draw and one input.
        largest_output: The most values that any layer gives, likewise.
        most_held: The most values that joins keep while their branches run, likewise.
        has_scale_free_layer: Whether it has a layer norm, or an activation that jumps.
        activations: Each one, in the order in which they run.
    """

    def __init__(
        self,
        network: Network,
        input_shape: tuple[int, ...],
        width: Width,
        outputs: int = 1,
        span: int | None = None,
        *,
        positions: Mapping[str, int] | None = None,
        rescale: Callable[[Weighted], Weighted] | None = None,
    ) -> None:
        require_numbers(network)
        self.widths = hidden_widths(network, width)
        self.span = span
        self._arguments = network, input_shape, self.widths, outputs, span

        layers = unrolled(network)
        made = [*zip(self.widths, width_multiples(network), strict=True), (outputs, Fraction(0))]
        final = layers[-1] if ends_in_dense(network) else None
        ties = shared_ties(network)
        self.positions = dict(positions or {})
        while True:  # twice, unless every table is as long as it was thought to be
            assembly = Assembly(iter(made), span, final, rescale, ties, self.positions)
            self._step, shape = assembly.chain(layers, Shape(input_shape[:-1], input_shape[-1]))
            if assembly.positions == self.positions:
                break
            self.positions = assembly.positions

        self.normals = assembly.normals
        self.weighted = assembly.weighted
        self.mask_keys = assembly.mask_keys
        self.masked_units = assembly.masked_units
        self.readout = self.weighted[-1][0] if final else None
        self.outputs = shape.channels
        self.output_pixels = shape.pixels
        self.features = self.readout.fan_in if self.readout else shape.channels
        self.bias_var = self.readout.bias_std**2 if self.readout else 0.0
        self.largest_array = max(assembly.largest_array, math.prod(input_shape))
        self.largest_output = assembly.largest_output
        self.most_held = assembly.most_held
        self.has_scale_free_layer = assembly.has_scale_free_layer
        self.activations = assembly.activations
        self.tables = list(assembly.tables.values())
        self.batch_norms = assembly.batch_norms
        self.stays_random = assembly.stays_random
        self._bound_to_pixels = assembly.bound_to_pixels
        self._embedded = list(assembly.embedded.values())

        # Whether every weight is drawn, so that the network does not depend on the inputs.
        self.explicit = all(layer.rows == layer.fan_in for layer, _ in self.weighted)
        self.normals_by_layer = [layer.normals for layer, _ in self.weighted]
        self.first_normals = self.normals_by_layer[0] if self.weighted else 0
        self.readout_normals = self.readout.normals if self.readout else 0
        self.values = assembly.values
        self.products = assembly.products

    @property
    def rows_per_input(self) -> int:
        """P, the number of pixels that the output keeps, or 1."""
        return math.prod(self.output_pixels)

    def rescaled(self, rescale: Callable[[Weighted], Weighted]) -> "FiniteNetwork":
        """The same network, with other standard deviations in its layers with weights."""
        return FiniteNetwork(*self._arguments, positions=self.positions, rescale=rescale)

    def require_same_weights(self, other: "FiniteNetwork") -> None:
        """Refuse `other`, the same layers on other pixels, unless one set of weights suits both."""
        pairs = zip(self._bound_to_pixels, other._bound_to_pixels, strict=True)
        for (label, pixels), (_, other_pixels) in pairs:
            if pixels != other_pixels:
                raise InputError(
                    f"{label} needs the same pixels from every input, but gets {by(pixels)} from "
                    f"one and {by(other_pixels)} from another. Put resize before it, or use conv "
                    "layers and a global pooling"
                )
        pairs = zip(self._embedded, other._embedded, strict=True)
        for (label, pixels), (_, other_pixels) in pairs:
            if pixels[1:] != other_pixels[1:]:
                raise InputError(
                    f"{label} needs inputs that differ only in their first pixel axis, but gets "
                    f"{by(pixels)} pixels from one and {by(other_pixels)} from another. Put "
                    "resize before it"
                )

    def forward(
        self,
        x: Array,
        normals: Array,
        observe: Observer | None = None,
        first: int | Array = 0,
        watch: Watcher | None = None,
        probe: Probe | None = None,
        batch: WholeBatch | None = None,
    ) -> Pass:
        """Run one network for each row of `normals`. The work is done where they are.

        Args:
            x: The inputs, (count, *input_shape), or an object array of graphs of that shape.
            normals: (draws, self.normals). Their dtype is that of the work.
            observe: Is shown each hidden layer with weights.
            first: The number of the first input, from which the rest count on. Each number has
                dropout masks of its own. For inputs from a list whose shapes differ, it is an
                array (count,) of all their numbers.
            watch: Is shown each activation.
            probe: Disturbs each layer, and is shown the scale-free ones.
            batch: If batch norms take their statistics over other inputs as well as `x`.
        """
        run = RunState(normals, first, observe, watch, probe, batch=batch)
        run.adjacencies = _adjacencies(x)
        return self._run(_as_values(x, normals), run)

    def tangent_pass(
        self,
        x: Array,
        normals: Array,
        direction: Array,
        observe: SlopeObserver | None = None,
        first: int | Array = 0,
        batch: WholeBatch | None = None,
    ) -> tuple[Pass, Pass]:
        """`forward`, and its exact derivative as the trained layers' normals move in `direction`.

        Args:
            x: As for `forward`.
            normals: As for `forward`.
            direction: Of the shape and dtype of `normals`.
            observe: Is shown each hidden layer with weights.
            first: As for `forward`.
            batch: As for `forward`.
        """
        run = RunState(normals, first, direction=direction, observe_slopes=observe, batch=batch)
        run.adjacencies = _adjacencies(x)
        values = _as_values(x, normals)
        both = self._run(with_slopes(values, devices.of(values).zeros_like(values)), run)
        features, feature_slopes = values_and_slopes(both.features)
        outputs, output_slopes = values_and_slopes(both.outputs)
        return Pass(features, outputs), Pass(feature_slopes, output_slopes)

    def _run(self, y: Array, run: RunState) -> Pass:
        xp = devices.of(y)
        y = self._step(y, run)
        features = run.features
        if features is None:
            features = y / math.sqrt(self.outputs)  # Eq. 21

        def by_row(values: Array) -> Array:
            rows = values.reshape(len(values), -1, values.shape[-1])
            for_every_draw: Array = xp.broadcast_to(rows, (len(run.normals), *rows.shape[1:]))
            return for_every_draw

        return Pass(by_row(features), by_row(y))


def _as_values(x: Array, normals: Array) -> Array:
    """The inputs as a step takes them, where the normals are and in their dtype."""
    if is_ragged(x):
        x = np.stack([features_of(one) for one in x])
    values: Array = devices.of(normals).asarray(x, normals.dtype)
    return values.reshape(1, len(x), -1, x.shape[-1])


def _adjacencies(x: Array) -> list[object] | None:
    return [graph.adjacency for graph in x] if are_graphs(x) else None


def on_every_shape(
    net: Network,
    shapes: list[tuple[int, ...]],
    width: Width,
    outputs: int = 1,
    span: int | None = None,
) -> list[FiniteNetwork]:
    """The network on inputs of each shape. One row of normals serves them all, or it is refused."""
    networks = [FiniteNetwork(net, shape, width, outputs, span) for shape in shapes]
    first = networks[0]
    for network in networks:
        first.require_same_weights(network)
    if all(network.positions == first.positions for network in networks):
        return networks
    most = {name: max(each.positions[name] for each in networks) for name in first.positions}
    return [FiniteNetwork(net, shape, width, outputs, span, positions=most) for shape in shapes]


def conditional_kernels(bias_var: float, features: Array) -> Array:
    """K_n = bias_var + features features^T (Eq. 15), as (draws, rows, rows).

    With a `FiniteTangent`'s bias and factors, it is the estimate of the NTK.
    """
    kernels: Array = bias_var + features @ features.swapaxes(1, 2)
    return kernels
