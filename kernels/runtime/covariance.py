"""What tiles and posteriors ask of a kernel: an exact one, a Monte Carlo estimate, or a user's."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from widelimit.kernels.model.inputs import InputsLike, is_ragged, like_training, shapes_of
from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import one_of
from widelimit.kernels.support.progress import Progress, Report

KERNELS = ("nngp", "ntk")
_WORK_IN_A_DIAGONAL_BLOCK = 2**25  # about as long as it takes to plan one
_LARGEST_DIAGONAL_BLOCK = 256

# The pixel axes of each input's output, or None if the network keeps none.
KeptPixels: TypeAlias = list[tuple[int, ...]] | None


def is_tangent(kernel: object) -> bool:
    """Whether a user's argument `kernel` names the NTK. It must name one of the two."""
    return one_of("kernel", kernel, KERNELS) == "ntk"


class InputRange(NamedTuple):
    """Inputs, numbered from `first`. Under dropout, each number has a mask of its own.

    `x` is on the host, and may be ragged (see `inputs.is_ragged`).
    """

    x: Array
    first: int = 0

    def part(self, inputs: slice) -> "InputRange":
        """Some consecutive inputs, which keep their numbers."""
        return InputRange(self.x[inputs], self.first + inputs.start)


class TileSource(ABC):
    """A kernel that can be computed a block at a time.

    Each input has consecutive rows. A `shape` is that of one input, (*pixels, channels).
    """

    dtype: Any

    @property
    def parts(self) -> int:
        """A block is the sum of this many, which different workers may compute."""
        return 1

    @abstractmethod
    def block(
        self, left: InputRange, right: InputRange, part: int, report: Report | None = None
    ) -> Array:
        """One part of K(left, right), on the host, with shape (rows of left, rows of right).

        The two sides are the same inputs, or have no number in common. Their pixels may differ.
        """

    def diagonal(self, rows: InputRange, progress: bool) -> Array:
        """The variance of each row. Unless a kernel has a shorter way, from small blocks."""
        work = max(map(self.work, shapes_of(rows.x)))
        side = math.isqrt(int(_WORK_IN_A_DIAGONAL_BLOCK / work))
        groups = slices(0, len(rows.x), min(max(side, 1), _LARGEST_DIAGONAL_BLOCK))
        found = []
        with Progress("variances", len(groups), show=progress) as bar:
            for some in map(rows.part, groups):
                parts = [self.block(some, some, part).diagonal() for part in range(self.parts)]
                found.append(np.sum(parts, axis=0))
                bar.advance(1)
        return np.concatenate(found)

    def new_inputs(self, x: InputsLike, name: str, training: Array) -> Array:
        """A user's inputs, checked to have a kernel with the `training` inputs."""
        return like_training(x, name, training, ragged=True)

    @abstractmethod
    def kept_pixels(self, x: Array) -> KeptPixels:
        """The pixel axes of each input's output, or None if it has no pixels."""

    @abstractmethod
    def row_counts(self, x: Array) -> Array:
        """How many rows each input has."""

    @abstractmethod
    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        """Refuse, before any work, inputs of these shapes if they have no kernel together."""

    @abstractmethod
    def work(self, shape: tuple[int, ...]) -> float:
        """Roughly the cost of one pair of inputs of this shape, in values that a layer writes."""

    def input_work(self, shape: tuple[int, ...]) -> float:
        """The same for each input of each block, where that outweighs the pairs."""
        return 0

    @abstractmethod
    def working_bytes(self, rows: InputRange) -> int:
        """The host's memory, beside the result, for a block of these inputs against as many."""

    def device_shares(self) -> int:
        """How many times more than a CPU core this machine's device should be given at once."""
        return 1

    def require_any_numbering(self, shape: tuple[int, ...]) -> None:  # noqa: B027
        """Refuse a kernel that would change if its inputs were numbered in another order."""

    def warn_of_errors(self, sides: list[InputRange]) -> None:  # noqa: B027
        """Give here the warnings that a worker would keep to itself."""

    @property
    def eps(self) -> float:
        """The relative rounding error of an entry."""
        return float(np.finfo(self.dtype).eps)


class Covariance(TileSource):
    """A network's kernel.

    It has a row for each input or, if the network keeps its pixels, for each output pixel of each
    input in C order.
    """

    net: Network
    backend: str

    def device_shares(self) -> int:
        """How many times more than a CPU core this machine's device should be given at once."""
        return devices.shares(devices.for_backend(devices.resolve(self.backend)))

    @abstractmethod
    def with_kernel(self, kernel: str) -> "Covariance":
        """The same networks' "nngp" or "ntk"."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What, beside the network, the inputs and the dtype, fixes the values."""

    @abstractmethod
    def output_pixels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The pixel axes that the output keeps, for an input of this shape."""

    def kept_pixels(self, x: Array) -> KeptPixels:
        """The pixel axes of each input's output, or None if the network keeps none."""
        if not keeps_pixels(self.net):
            return None
        if not is_ragged(x):
            return [self.output_pixels(x.shape[1:])] * len(x)
        kept = {shape: self.output_pixels(shape) for shape in shapes_of(x)}
        return [kept[one.shape] for one in x]

    def row_counts(self, x: Array) -> Array:
        """How many rows each input has."""
        pixels = self.kept_pixels(x)
        if pixels is None:
            return np.broadcast_to(1, len(x))
        return np.array([math.prod(shape) for shape in pixels])
