"""What an experiment is given, and what it returns."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.progress import Progress
from widelimit.verify.reproductions.findings import PaperFinding

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = TypeVar("Key", bound=Hashable)
Step = dict[str, Array]


class LabelledInputs(NamedTuple):
    x: Array
    y: Array


class Reproduced(NamedTuple):
    findings: list[PaperFinding]
    numbers: dict[str, Any]
    figure: "Figure"


@dataclass(frozen=True)
class Run:
    """`remembered` returns a named step from the store, or computes it and keeps it there."""

    seed: int
    backend: str
    remembered: Callable[[str, Callable[[], Step]], Step]
    tiles: Path | None = None  # for kernels that take too long to lose

    def seed_for(self, *key: object) -> int:
        """Each step has its own stream, so that resuming changes nothing."""
        return int.from_bytes(hashlib.sha256(repr((self.seed, *key)).encode()).digest()[:8])

    def each(
        self, text: str, keys: Iterable[Key], compute: Callable[[Key], Any], threads: int = 1
    ) -> dict[Key, Step]:
        """`compute` gives a dictionary of arrays. With `text`, a key names all it depends on."""
        listed = list(dict.fromkeys(keys))
        found = {}

        def step(key: Key) -> Step:
            def computed() -> Step:
                return {name: np.asarray(values) for name, values in compute(key).items()}

            return self.remembered(f"{text}: {key!r}", computed)

        with Progress(text, len(listed), show=True) as bar:
            results = hardware.in_parallel(step, listed, threads)
            for key, result in zip(listed, results, strict=True):
                found[key] = result
                bar.advance(1)
        return found


def figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height), layout="constrained")
