"""What every back end provides."""

import importlib
from types import ModuleType
from typing import Protocol

from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan
from widelimit.kernels.planes import Plane


class Runner(Protocol):
    """Runs one plan. `left` and `right` have a row of terms for each input (see variances.py).

    Results have a first axis for the covariance and, if the plan carries it, the NTK.
    """

    threads: int
    tile: int  # the most inputs on each side of one call to `body`

    def __init__(self, plan: Plan) -> None: ...

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        """What the planes add to the readout, for left[pairs[0]] against right[pairs[1]]."""

    def inputs(self, x1: Array, x2: Array) -> Array:
        """The input kernel of two sets of vectors."""

    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        """The layers after the readout, applied to matrices."""


def module(backend: str) -> ModuleType:
    """It has a class `Runner`, and `source(placed, dtype)` for the code of one step."""
    return importlib.import_module(f"{__package__}.{backend}")
