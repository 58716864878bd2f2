"""How wide a network must be before each branch of its concats has its share of the channels.

A rounded share gives the kernel an error that is not smooth in the width n, and so survives the
extrapolation in 1/n.
"""

import math

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.limits.networks.channels import head_step, width_multiples, width_step
from widelimit.verify.engine.preconditions.firing import Need

_NEGLIGIBLE = 1 / 30  # of the tolerance
_MOST_TRIED, _TRIED_AT_ONCE = 2**20, 2**10  # widths
_ADVICE = "Give the concats shares that are more even, and in the ratios of small whole numbers."


def narrowest(network: Network) -> float:
    """The channels of its narrowest hidden layer, over the width. It is at most 1."""
    return min([1.0, *map(float, width_multiples(network))])


def need(network: Network, units: int) -> Need:
    """The width at which even the narrowest branch has so many units."""
    multiple = narrowest(network)
    if multiple == 1:
        return Need()
    return Need(units / multiple, f"a branch has only {multiple:.2g} of the width", _ADVICE)


def whole_width(network: Network, least: int, tolerance: float) -> int:
    """The first width from `least` at which the layers' relative roundings add up to little.

    At its multiples they are no greater.
    """
    heads = head_step(network)
    least += -least % heads
    if least % width_step(network) == 0:
        return least
    multiples = np.array(width_multiples(network), float)
    negligible = _NEGLIGIBLE * tolerance
    for start in range(least, least + _MOST_TRIED, _TRIED_AT_ONCE):
        widths = start + np.arange(_TRIED_AT_ONCE)
        channels = np.outer(widths, multiples)
        is_whole = np.abs(np.round(channels) / channels - 1).sum(axis=1) <= negligible
        is_whole &= widths % heads == 0
        if is_whole.any():
            return int(widths[is_whole.argmax()])
    enough = float((0.5 / multiples).sum()) / negligible  # each is at most half a channel
    return heads * math.ceil(enough / heads)


def rounding_need(width: int, wanted: int) -> Need:
    """What to blame if `whole_width` went far beyond the width that was `wanted`."""
    if width < 2 * wanted:
        return Need()
    return Need(width, "narrower networks would round the shares of a concat or a head", _ADVICE)
