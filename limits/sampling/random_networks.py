"""The Monte Carlo kernel (Eq. 21) between any two sets of inputs, for tiles and posteriors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import Covariance, Rows
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import whole_number
from widelimit.kernels.support.progress import Progress, Report
from widelimit.limits.networks.finite import FiniteNetwork, Width
from widelimit.limits.networks.normals import Block
from widelimit.limits.sampling.drawing import Drawing, Summary, batches

_MOST_PARTS, _DRAWS_IN_A_PART = 32, 128


@dataclass(frozen=True)
class RandomNetworks(Covariance):
    """The networks of `monte_carlo` with these arguments. `posterior` takes it in place of `net`.

    The same networks run on the training inputs and on new ones, so the kernel is a true one.
    """

    net: Network
    _: KW_ONLY
    width: Width
    draws: int
    seed: int
    dtype: Any = "float64"
    backend: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "draws", whole_number("draws", self.draws))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=0))
        object.__setattr__(self, "dtype", real_type(self.dtype))

    @property
    def parts(self) -> int:
        return min(-(-self.draws // _DRAWS_IN_A_PART), _MOST_PARTS)

    def work(self, shape: tuple[int, ...]) -> float:
        """A multiply-add in BLAS is far cheaper than a layer's value."""
        return self.draws * FiniteNetwork(self.net, shape, self.width).features / 16

    def input_work(self, shape: tuple[int, ...]) -> float:
        network = FiniteNetwork(self.net, shape, self.width)
        return self.draws * (network.values + network.products / 16)

    def working_bytes(self, rows: Rows) -> int:
        job, count = self._drawing(rows), len(rows.x)
        per_thread = job.bytes_in_a_block() + 16 * count * (job.network.features + count)
        return min(hardware.cores(), job.block_count) * per_thread

    def settings(self) -> dict[str, Any]:
        width = np.asarray(self.width, int).tolist()
        return {"kernel": "monte carlo", "width": width, "draws": self.draws, "seed": self.seed}

    def block(self, left: Rows, right: Rows, part: int, report: Report | None = None) -> Array:
        sides = [left] if left.first == right.first else [left, right]
        jobs = [self._drawing(side) for side in sides]
        same = len(sides) == 1
        network, count = jobs[0].network, sum(len(side.x) for side in sides)
        total = np.zeros((len(left.x), len(right.x)))
        threads = jobs[0].threads(count * network.features + 2 * total.size, total.size)

        def one_block(block: Block) -> tuple[int, Array]:
            products = jobs[0].xp.zeros(total.shape)
            for features in _features(jobs, sides, block):
                products += features[0] @ features[0 if same else 1].T
            return block.draws, jobs[0].at_home(products) + block.draws * network.bias_var

        with Progress("", self.draws / self.parts, show=False, report=report) as bar:
            blocks = jobs[0].every_block(part, self.parts)
            found = _in_parallel(one_block, blocks, threads, jobs[0].xp)
            for draws, products in found:
                total += products
                bar.advance(draws)
        return total / self.draws

    def diagonal(self, rows: Rows, progress: bool) -> Array:
        job, total = self._drawing(rows), np.zeros(len(rows.x))
        step = max(2**22 // job.network.features, 1)

        def one_block(block: Block) -> Array:
            squares = job.xp.zeros(len(total))
            for start in range(0, len(total), step):
                some = rows.part(slice(start, start + step))
                for (features,) in _features([self._drawing(some)], [some], block):
                    squares[start : start + step] += (features**2).sum(axis=1, dtype=float)
            return np.asarray(job.at_home(squares))

        blocks, threads = job.every_block(), job.threads(2**23, len(total))
        with Progress("variances", job.block_count, show=progress) as bar:
            for found in _in_parallel(one_block, blocks, threads, job.xp):
                total += found
                bar.advance(1)
        return total / self.draws + job.network.bias_var

    def _drawing(self, rows: Rows) -> Drawing:
        drawn = self.width, 1, self.draws, self.seed
        return Drawing(self.net, rows.x, *drawn, False, self.backend, self.dtype)


def _in_parallel(
    work: Callable[[Block], Summary], blocks: Iterable[Block], threads: int, xp: Any
) -> Iterator[Summary]:
    quietly = np.errstate(all="ignore")(work)
    return hardware.in_parallel(devices.for_other_threads(xp, quietly), blocks, threads)


def _features(jobs: list[Drawing], sides: list[Rows], block: Block) -> Iterator[list[Array]]:
    """For a few networks at a time, each side's (inputs, networks x features)."""
    network = jobs[0].network
    normals = jobs[0].xp.asarray(jobs[0].draw(block))
    for some in batches(normals, sum(len(side.x) for side in sides) * network.features, 2**22):
        yield [
            job.forward(some, "features", side.first).swapaxes(0, 1).reshape(len(side.x), -1)
            for job, side in zip(jobs, sides, strict=True)
        ]
