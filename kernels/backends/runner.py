"""What every back end provides."""

import abc
import importlib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

from widelimit.kernels.compiler.plan import Placed
from widelimit.kernels.compiler.stages import Part, Route
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.locks import fork_safe_lock

_MODULES = {"numpy": "numpy", "numba": "numba.runner", "cupy": "cuda.runner"}
importing = fork_safe_lock()  # a child would wait for good on a module that is half imported


class Runner(abc.ABC):
    """Runs one plan. `left` and `right` have a row of terms for each input (see variances.py).

    Results have a first axis for the covariance and, if the plan carries it, the NTK.
    """

    route: Route
    tile: int  # the most inputs on each side of one call to `body`
    square = 2  # it is given its pairs in squares of this side
    computes_gaps = False  # whether it also computes the unused slots between a plane's rows

    @abc.abstractmethod
    def body(self, part: Part, left: Array, right: Array, pairs: Array) -> Array:
        """What the part adds to the readout, for left[pairs[0]] against right[pairs[1]].

        If the network keeps its pixels, a last axis has the entries that the last stage keeps.
        """

    @abc.abstractmethod
    def head(self, kernels: Array, left: Array, right: Array) -> Array:
        """The layers after the readout, applied to matrices."""

    def for_a_new_job(self) -> "Runner":
        """A runner serves many jobs, some at once. One with working memory gives each a copy."""
        return self

    def release(self) -> None:  # noqa: B027
        """Free what this thread keeps between its calls to `body`."""

    def body_bytes(self, inputs: int, pairs: int) -> int:
        """What a call to `body` allocates, given that many inputs on its two sides together.

        A GPU's runner fits itself to the free memory, and so counts nothing here.
        """
        return 0

    def head_bytes(self, height: int, width: int) -> int:
        """What a call to `head` allocates."""
        return 0


class Listing(NamedTuple):
    """Groups of steps in order, each with the number of its function, and the functions' code."""

    calls: list[tuple[Sequence[Placed], int]]
    code: str


def numbered(
    groups: Iterable[Sequence[Placed]], source: Callable[[Sequence[Placed]], str]
) -> Listing:
    """`source` gives the code of a function `step`. Groups with the same code share one."""
    numbers: dict[str, int] = {}
    calls = [(group, numbers.setdefault(source(group), len(numbers) + 1)) for group in groups]
    named = (code.replace(" step(", f" step{number}(") for code, number in numbers.items())
    return Listing(calls, "\n\n".join(named))


def module(backend: str) -> ModuleType:
    """It has its class as `RUNNER(plan)`, and `listing(plan)` for the code that this runs."""
    with importing:
        return importlib.import_module(f"{__package__}.{_MODULES[backend]}")
