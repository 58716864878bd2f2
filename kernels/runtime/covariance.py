"""What tiles and posteriors ask of a kernel, whether it is exact or a Monte Carlo estimate."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.progress import Report


class Rows(NamedTuple):
    """Inputs, numbered from `first`. Under dropout, each number has a mask of its own."""

    x: Array
    first: int = 0

    def part(self, rows: slice) -> "Rows":
        return Rows(self.x[rows], self.first + rows.start)


class Covariance(ABC):
    net: Network
    dtype: Any

    @property
    def parts(self) -> int:
        """A block is the sum of this many, which different workers may compute."""
        return 1

    @abstractmethod
    def block(self, left: Rows, right: Rows, part: int, report: Report | None = None) -> Array:
        """One part, on the host. The two sides are the same inputs, or have no number in common."""

    @abstractmethod
    def diagonal(self, rows: Rows, progress: bool) -> Array:
        """Each input's variance."""

    @abstractmethod
    def work(self, shape: tuple[int, ...]) -> float:
        """Roughly the cost of one pair of inputs of this shape, in values that a layer writes."""

    def input_work(self, shape: tuple[int, ...]) -> float:
        """The same for each input of each block, where that outweighs the pairs."""
        return 0

    @abstractmethod
    def working_bytes(self, rows: Rows) -> int:
        """The host's memory, beside the result, for a block of these inputs against as many."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What, beside the network, the inputs and the dtype, fixes the values."""

    def warn_of_errors(self, sides: list[Rows]) -> None:  # noqa: B027
        """Give here the warnings that a worker would keep to itself."""

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)
