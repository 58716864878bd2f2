"""Back ends: the rules, lowered to code that runs. Each is imported when first asked for."""

import importlib
from typing import Protocol

import numpy as np

from widelimit.kernels.errors import InputError, one_of
from widelimit.kernels.inputs import Array
from widelimit.kernels.plan import Plan
from widelimit.kernels.planes import Plane

NAMES = ("auto", "numpy", "numba", "cupy")


class Backend(Protocol):
    """Runs one plan. `left` and `right` have a row of terms for each input (see variances.py)."""

    threads: int
    tile: int  # the most inputs on each side of one call to `body`

    def __init__(self, plan: Plan, dtype: np.dtype) -> None: ...

    def body(self, planes: list[Plane], left: Array, right: Array, pairs: Array) -> Array:
        """What the planes add to the readout, for left[pairs[0]] against right[pairs[1]]."""

    def inputs(self, x1: Array, x2: Array) -> Array:
        """The input kernel of two sets of vectors."""

    def head(self, kernel: Array, left: Array, right: Array) -> Array:
        """The layers after the readout, applied to a matrix."""


def resolve(name: str) -> str:
    """The back end that `name` stands for on this machine."""
    name = one_of("backend", name, NAMES)
    if name in ("auto", "cupy"):
        from widelimit.kernels.backends.cupy import what_is_missing

        missing = what_is_missing()
        if missing and name == "cupy":
            raise InputError(f"backend 'cupy' {missing}")
        return "numba" if missing else "cupy"
    return name


def load(name: str) -> type[Backend]:
    backend: type[Backend] = importlib.import_module(f"{__name__}.{resolve(name)}").Runner
    return backend
