"""What a network does to its pixels, as far as claims depend on it, read from its primitives.

A primitive that is not named here is taken to mix pixels, and not to commute with shifts.
"""

import functools
import math
from typing import TypeAlias

from widelimit.kernels.model import primitives
from widelimit.kernels.model.network import Network, program_of
from widelimit.kernels.model.primitives import Filter, Mix, Pooling, Sizes, Value, Weights
from widelimit.kernels.model.program import Program
from widelimit.limits.networks.channels import shared_ties

_ON_EACH_PIXEL = (
    primitives.Input,
    primitives.Pointwise,
    primitives.Combination,
    primitives.Multiplied,
    primitives.Blocks,
    primitives.Normalised,  # over all pixels, it still needs only their variances
)

# For each layer's weights whose channels a value carries, the pixel maps on each path from there.
_Paths: TypeAlias = dict[Value, set[tuple[Value, ...]]]


@functools.lru_cache(64)
def mixes_pixels(network: Network) -> bool:
    """Whether its kernel depends on the covariance between different pixels of one channel.

    Pooling makes it so. So does a join of two branches that move one channel's pixels differently,
    and weights that are used twice are taken to.
    """
    if shares_weights(network):
        return True
    paths: dict[Value, _Paths] = {}
    for value in program_of(network).values:
        if isinstance(value, Weights):
            paths[value] = {value: {()}}
            continue
        paths[value] = _merged([paths[source] for source in value.sources])
        if _only_picks_pixels(value):
            paths[value] = {
                weights: {(*path, value) for path in ways} for weights, ways in paths[value].items()
            }
        elif isinstance(value, primitives.Combination | primitives.Multiplied):
            if len(value.sources) > 1 and any(len(ways) > 1 for ways in paths[value].values()):
                return True
        elif not isinstance(value, (*_ON_EACH_PIXEL, primitives.Masked, primitives.Flattened)):
            return True
    return False


def shares_weights(network: Network) -> bool:
    """Whether two of its layers have the same weights."""
    return bool(shared_ties(network))


def _merged(branches: list[_Paths]) -> _Paths:
    merged: _Paths = {}
    for paths in branches:
        for weights, ways in paths.items():
            merged.setdefault(weights, set()).update(ways)
    return merged


def _only_picks_pixels(value: Value) -> bool:
    match value:
        case Mix(pixel_map=primitives.Interpolation(linear=False)):
            return True
        case Mix(pixel_map=primitives.Projection(index=index, last=last)):
            return index is not None or last
    return False


def singles_out_pixels(network: Network) -> bool:
    """Whether a faint pixel can count for much, because it is scaled up or is all that is read."""
    for value in program_of(network).values:
        match value:
            case primitives.Normalised() | primitives.Rows():
                return True
            case Mix(pixel_map=primitives.Projection(weights=weights, index=index, last=last)):
                if weights is not None or index is not None or last:
                    return True
    return False


def has_opaque_layer(network: Network) -> bool:
    """Whether it has a layer with no formula, such as max pooling."""
    return any(isinstance(value, primitives.Opaque) for value in program_of(network).values)


def dropout_rates(network: Network) -> list[float]:
    """The rate of each mask. With any, equal inputs have different outputs."""
    values = program_of(network).values
    return [value.rate for value in values if isinstance(value, primitives.Masked)]


def filters(network: Network) -> list[Filter]:
    """Those of its weights, in the order in which they run."""
    values = program_of(network).values
    return [value.filter for value in values if isinstance(value, Weights) and value.filter]


def obstacle_to_invariance(network: Network) -> str | None:
    """The label of the first layer that may not commute with any circular shift."""
    values = program_of(network).values
    return next((value.label for value in values if not _commutes_with_shifts(value)), None)


def _commutes_with_shifts(value: Value) -> bool:
    match value:
        case Weights(filter=Filter(padding=padding, shared=shared)):
            return shared and padding == "circular"
        case Mix(pixel_map=Pooling(padding=padding)):
            return padding == "circular"
        case Mix(pixel_map=primitives.Interpolation(linear=linear)):
            return not linear
        case Mix(pixel_map=primitives.Projection(weights=weights, index=index, last=last)):
            return weights is None and index is None and not last
        case Mix(pixel_map=primitives.Softmax(causal=causal)):
            return not causal
        case primitives.Embedding():
            return False
        case primitives.Masked(rate=rate):
            return rate == 0
        case primitives.Flattened():
            return _is_past_a_readout(value.source)
    return isinstance(value, (*_ON_EACH_PIXEL, Weights))


def _is_past_a_readout(value: Value) -> bool:
    while value.sources:
        if isinstance(value, Mix) and isinstance(value.pixel_map, primitives.Projection):
            return True
        value = value.sources[0]  # branches that are joined all have pixels, or none has
    return False


def shift_periods(program: Program, shapes: dict[Value, Sizes]) -> Sizes:
    """The least circular shift on each axis that moves every layer's image by whole pixels.

    Args:
        program: Its layers commute with shifts.
        shapes: The pixels of each of its values.

    Returns:
        The shifts, in pixels of the input. Where there is none, it is the input's whole size.
    """
    periods = []
    for axis, size in enumerate(shapes[program.input]):
        parts = size  # into which every image can be cut
        for value in program.values:
            if not shapes[value]:
                continue
            parts = math.gcd(parts, shapes[value][axis])
            if value.sources and shapes[value.sources[0]][axis] % _stride(value, axis):
                parts = 1
        periods.append(size // parts)
    return tuple(periods)


def _stride(value: Value, axis: int) -> int:
    """How many pixels it reads for each that it writes."""
    match value:
        case Weights(filter=Filter(strides=strides, transposed=False)):
            return strides[axis]
        case Mix(pixel_map=Pooling(strides=strides)):
            return strides[axis]
    return 1
