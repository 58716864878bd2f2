"""The PyTorch form of each layer, in a file for each family. Channels come last throughout.

Importing a family registers its forms.
"""

from widelimit.limits.pytorch.layers import (
    branching,
    graphs,
    normalisation,
    pointwise,
    pooling,
    readouts,
    sequences,
    weighted,
)

__all__ = [
    "branching",
    "graphs",
    "normalisation",
    "pointwise",
    "pooling",
    "readouts",
    "sequences",
    "weighted",
]
