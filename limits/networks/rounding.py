"""Find a pixel whose size is set by rounding, where it meets a layer that ignores sizes.

z - avg_pool(z) is 0 on a flat patch, and floats leave about 1e-16. A layer norm or a jump then
makes a full-sized pixel of that, in every draw. To find it, a narrow network runs twice: as it is,
and with errors larger than rounding put into every layer. Only such a pixel grows with them.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.networks.batch_norm import WholeBatch, together
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.steps import Probe

NARROW = 16  # a width that shows rounding
_GROWTH = 10  # of a pixel's size, when the errors are as many times the resolution
_NETWORKS = 3  # that must agree, since in one a lone unit may be pushed past a threshold
_VALUES_AT_ONCE = 2**18


class LostPixel(NamedTuple):
    """The label of the layer that it meets, and the index of its input."""

    label: str
    input_index: int


def lost_pixel(
    network: Network, finite: FiniteNetwork, x: Array, resolution: float, smallest: float = 0
) -> LostPixel | None:
    """The first that is lost to rounding, if there is one.

    Args:
        network: The layers.
        finite: The same at any width, on inputs of the shape of `x`.
        x: The inputs, as `FiniteNetwork.forward` takes them.
        resolution: A pixel is lost if it is less than this share of the values that make it.
        smallest: It is also lost if it is below this size, and is not 0.
    """
    if not finite.has_scale_free_layer:
        return None
    narrow = finite
    with contextlib.suppress(InputError):  # no narrow network has the shares of some concats
        narrow = FiniteNetwork(network, x[0].shape, NARROW)

    size = max(_VALUES_AT_ONCE // narrow.largest_array, 1)
    if narrow.batch_norms:  # a part of the inputs would have other statistics
        size = len(x)
    for start in range(0, len(x), size):
        found = _in_every_network(narrow, x[start : start + size], resolution, smallest)
        if found:
            return found._replace(input_index=start + found.input_index)
    return None


def lost_batch(
    groups: Sequence[tuple[FiniteNetwork, Array]], resolution: float, xp: Any
) -> str | None:
    """The label of the first batch norm whose values differ by nothing but rounding.

    Args:
        groups: The network on each shape of input, and the inputs of that shape.
        resolution: As for `lost_pixel`.
        xp: The array library that they run on.
    """
    generator = np.random.default_rng(0)
    normals = xp.asarray(generator.standard_normal((1, groups[0][0].normals)))

    def spreads(error: float) -> dict[str, float]:
        probe = Probe(error, generator, by_input=True)

        def one_pass(network: FiniteNetwork, x: Array, batch: WholeBatch) -> None:
            network.forward(x, normals, probe=probe, batch=batch)

        with np.errstate(all="ignore"):
            together([functools.partial(one_pass, *group) for group in groups])
        return probe.spreads

    plain, disturbed = spreads(0), spreads(_GROWTH * resolution)
    return next((label for label in plain if disturbed[label] / _GROWTH > plain[label]), None)


def _in_every_network(
    network: FiniteNetwork, x: Array, resolution: float, smallest: float
) -> LostPixel | None:
    generator = np.random.default_rng(0)
    suspects: dict[int, Array] = {}  # by the layers' order
    for draw in range(_NETWORKS):
        normals = devices.of(x).asarray(generator.standard_normal((1, network.normals)))
        plain = Probe(0, generator)
        disturbed = Probe(_GROWTH * resolution, generator)
        with np.errstate(all="ignore"):
            network.forward(x, normals, probe=plain)
            network.forward(x, normals, probe=disturbed)

        for order in list(suspects) if draw else range(len(plain.sizes)):
            sizes = plain.sizes[order]
            is_lost = disturbed.sizes[order] / _GROWTH > sizes
            is_lost |= (sizes > 0) & (sizes < smallest)
            suspects[order] = is_lost & suspects.get(order, True)
        suspects = {order: is_lost for order, is_lost in suspects.items() if is_lost.any()}
        if not suspects:
            return None
    first = min(suspects)
    return LostPixel(plain.labels[first], int(suspects[first].any(axis=1).argmax()))
