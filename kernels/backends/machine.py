"""What a back end provides to run a program of sheets (see compiler/sheets.py), in float64."""

import abc
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.sheets import Run
from widelimit.kernels.support.arrays import Array

_MODULES = {"numba": "numba.machine", "cupy": "cuda.machine"}


class Margin(NamedTuple):
    """What a run needs to know of a sheet's rows, or of its columns.

    Attributes:
        terms: Those of all its steps in order, as `Machine.terms` has laid them out.
        has_earlier: For each pixel, whether its sequence has a step before it.
    """

    terms: Any
    has_earlier: Array


class Sparse(NamedTuple):
    """Some matrices of one shape, one above another, as compressed rows with 64-bit indices."""

    starts: Array
    columns: Array
    weights: Array
    matrices: int

    @property
    def height(self) -> int:
        """The rows of each."""
        return (len(self.starts) - 1) // self.matrices


class CompiledRun(abc.ABC):
    """A run, ready for any sheets."""

    @abc.abstractmethod
    def __call__(
        self,
        left: Margin,
        right: Margin,
        reads: Sequence[Array],
        earlier: Sequence[Array],
        writes: Sequence[Array],
        *,
        shift: int,
        pinned: bool,
    ) -> None:
        """Fill in `writes`. The sheets are contiguous, and in the order of the run's own.

        An entry [a, b] reads each of `earlier` at [a - shift, b - shift], or 0 unless both sides
        have an earlier step. `shift` is 1 or 0, and only with 1 may such a sheet be among `writes`.
        Unless it is `pinned`, the pins may be left out.
        """


class Machine(abc.ABC):
    """Its arrays are those of `xp`. The arguments that come from the host are named as such."""

    xp: Any
    side: int  # how many rows and columns suit a sheet

    def empty(self, shape: tuple[int, ...]) -> Array:
        """A contiguous sheet, with any contents."""
        sheet: Array = self.xp.empty(shape)
        return sheet

    def release(self, sheet: Array) -> None:  # noqa: B027
        """Nothing reads it any more, so `empty` may give its memory again."""

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        """out[n] = a[n] @ b[n]. The entries of a row of `out` are adjacent."""
        self.xp.matmul(a, b, out=out)

    @abc.abstractmethod
    def compiled(self, run: Run) -> CompiledRun:
        """Code that is generated from the run's steps."""

    @abc.abstractmethod
    def terms(self, on_host: Array, *, left: bool) -> Any:
        """From (terms, pixels) to what a run reads on that side."""

    @abc.abstractmethod
    def between(self, left: Sparse, sheet: Array, right: Sparse) -> Array:
        """The sum of A sheet B^T, over the pairs of a matrix A of `left` and B of `right`."""


def module(backend: str) -> Any:
    """It has its class as `MACHINE()`, and `source(run)` for the texts that a run compiles to."""
    with runner.importing:
        return importlib.import_module(f"{__package__}.{_MODULES[backend]}")
