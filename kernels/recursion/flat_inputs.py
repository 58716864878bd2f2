"""A network that starts with a flatten is a network on vectors."""

import math

from widelimit.kernels.model.primitives import Flattened, Sizes
from widelimit.kernels.recursion.covariances import Recursion


def shape_as_read(recursion: Recursion, input_shape: Sizes) -> Sizes:
    """The shape (*pixels, channels) of an input, or its size if only a flatten reads it."""
    program = recursion.program
    readers = [value for value in program.values if program.input in value.sources]
    if all(isinstance(reader, Flattened) for reader in readers):
        return (math.prod(input_shape),)
    return input_shape
