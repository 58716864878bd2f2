"""The two ways to a tile from batches that have met themselves: sheets, or the dense executor."""

import abc
import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from widelimit.kernels.backends import machine
from widelimit.kernels.compiler.sheets import SheetProgram
from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.model.primitives import Sizes, Value
from widelimit.kernels.recursion import dense
from widelimit.kernels.recursion.equations import (
    AttentionWeights,
    Equation,
    are_aligned,
    moments_in,
)
from widelimit.kernels.recursion.expectation_steps import chosen_map, steps_before
from widelimit.kernels.runtime import probe
from widelimit.kernels.runtime.dense_variances import Prepared
from widelimit.kernels.runtime.on_sheets import OnSheets
from widelimit.kernels.runtime.strips import Piece, Strip
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.formulas.steps import KERNEL, Step

PIXELS_IN_A_BATCH = 256  # on the dense executor, so that a covariance stays in the cache
_DOUBLE = np.dtype(np.float64)

Side: TypeAlias = Prepared | Strip  # of a tile
PixelShapes: TypeAlias = Mapping[Value, tuple[Sizes, ...]]  # on the inputs of each shape


class Pairs(abc.ABC):
    """For `equations` whose activations meet those `ranges` of variances.

    If the job is `doubtful`, each tile is also wanted with errors put in on purpose: see probe.py.
    """

    xp: Any = np

    def __init__(
        self, equations: Sequence[Equation], ranges: Mapping[Equation, Range], *, doubtful: bool
    ) -> None:
        self.doubtful = doubtful
        self._equations = equations
        self._ranges = ranges
        self._moments = [*moments_in(equations)]

    @abc.abstractmethod
    def sides(self, batches: Sequence[Prepared], sides: Sequence[int], threads: int) -> list[Any]:
        """The batches' inputs, regrouped to be on those `sides` of tiles."""

    @abc.abstractmethod
    def covariance(self, left: Any, right: Any, *, doubted: bool) -> Array:
        """The kernel between their rows, on the host."""

    def bytes_of_an_input(self, shapes: Mapping[Value, Sizes]) -> int:
        """What a side holds for it, at most."""
        pixels = max(map(math.prod, shapes.values()))
        matrices = sum(isinstance(moment, AttentionWeights) for moment in self._moments)
        return 8 * (len(self._moments) * pixels + matrices * pixels**2)


class _OnTheDenseExecutor(Pairs):
    def sides(self, batches: Sequence[Prepared], sides: Sequence[int], threads: int) -> list[Any]:
        return [*batches]

    def covariance(self, left: Prepared, right: Prepared, *, doubted: bool) -> Array:
        def steps_of(equation: Equation) -> Sequence[Step]:
            chosen = chosen_map(equation, self._ranges[equation], _DOUBLE)
            before = steps_before(KERNEL, pinned=True, jitter=probe.JITTER if doubted else 0)
            return [*before, *(chosen.doubted() if doubted else chosen).steps]

        results = dense.run(self._equations, left.batch, right.batch, steps_of)
        ((_, k),) = collections.deque(results, maxlen=1)  # only the last is held
        return np.asarray(k.swapaxes(1, 2).reshape(len(left.rows), len(right.rows)))


class _OnSheets(Pairs):
    def __init__(
        self,
        backend: str,
        equations: Sequence[Equation],
        shapes: PixelShapes,
        ranges: Mapping[Equation, Range],
        *,
        doubtful: bool,
    ) -> None:
        super().__init__(equations, ranges, doubtful=doubtful)
        self._machine: machine.Machine = machine.module(backend).MACHINE()
        self.xp = self._machine.xp
        self._stepwise = are_aligned(equations)
        jitters = (0.0, probe.JITTER) if doubtful else (0.0,)
        self._executors = [
            OnSheets(SheetProgram(equations, shapes, ranges, jitter=jitter), self._machine)
            for jitter in jitters
        ]

    def sides(self, batches: Sequence[Prepared], sides: Sequence[int], threads: int) -> list[Any]:
        def strip_of(pieces: list[Piece]) -> Strip:
            strip = Strip(pieces, self._machine)
            for executor in self._executors:
                strip.prepare(executor.program, sides)
            return strip

        work = devices.for_other_threads(self.xp, strip_of)
        return [*hardware.in_parallel(work, self._in_strips(batches), threads)]

    def covariance(self, left: Strip, right: Strip, *, doubted: bool) -> Array:
        return self._executors[1 if doubted else 0].covariance(left, right)

    def bytes_of_an_input(self, shapes: Mapping[Value, Sizes]) -> int:
        terms = 0
        for executor in self._executors:
            for run in executor.program.runs:
                pixels = sum(math.prod(shapes[value]) for value in run.values)
                terms += pixels * sum(each.step.terms for each in run.steps)
        return super().bytes_of_an_input(shapes) + 8 * terms

    def _in_strips(self, batches: Sequence[Prepared]) -> Iterator[list[Piece]]:
        """As many inputs as fill a side of a sheet, or else one."""
        pieces: list[Piece] = []
        room = self._machine.side
        for prepared in batches:
            batch = prepared.batch
            pixels = 1 if self._stepwise else max(map(math.prod, batch.shapes.values()))
            start = 0
            while start < len(batch.x):
                if pieces and pixels > room:
                    yield pieces
                    pieces = []
                    room = self._machine.side
                count = min(max(room // pixels, 1), len(batch.x) - start)
                pieces.append(Piece(prepared, slice(start, start + count)))
                start += count
                room -= count * pixels
        yield pieces


def for_backend(
    backend: str,
    equations: Sequence[Equation],
    shapes: PixelShapes,
    ranges: Mapping[Equation, Range],
    *,
    doubtful: bool,
) -> Pairs:
    """The way that the back end takes."""
    if backend == "numpy":
        return _OnTheDenseExecutor(equations, ranges, doubtful=doubtful)
    return _OnSheets(backend, equations, shapes, ranges, doubtful=doubtful)
