"""The Monte Carlo kernel (Eq. 21) between any two sets of inputs, for tiles and posteriors."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from widelimit.kernels.model.inputs import is_ragged, real_type
from widelimit.kernels.model.layers import walk
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.runtime.covariance import Covariance, InputRange, is_tangent
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, whole_number
from widelimit.kernels.support.progress import Progress, Report
from widelimit.limits.networks.finite import FiniteNetwork, Width
from widelimit.limits.networks.normals import Block
from widelimit.limits.networks.tangent import FiniteTangent, require_tangent_kernel
from widelimit.limits.sampling.drawing import TANGENT_PASSES, Drawing, Summary, batches

_MOST_PARTS = 32
_DRAWS_IN_A_PART = 128
_FEATURES_AT_ONCE = 2**22


@dataclass(frozen=True)
class RandomNetworks(Covariance):
    """K(x, x') = the mean of K_n(x, x') over fixed random networks: those of `monte_carlo`.

    `posterior` takes it in place of `net`. The same networks run on the training inputs and on new
    ones, so the kernel is a true one. It serves networks whose limit has no formula, but not
    those with batch norm, where the value for two inputs depends on all the others.

    For the NTK each network also has one fixed direction in its weights, as in `monte_carlo`. So
    that is a true kernel too.

    Args:
        net: The network.
        width: n: one number, or one for each hidden layer.
        draws: M, the number of networks.
        seed: It fixes them.
        dtype: "float64" or "float32", for their arithmetic.
        backend: With "cupy", they run on a GPU.
        kernel: "nngp" or "ntk".

    Examples:
        >>> from widelimit import Activation, Dense, posterior
        >>> net = Network(Dense(), Activation("relu"), Dense())
        >>> networks = RandomNetworks(net, width=32, draws=10, seed=0)
        >>> posterior(networks, [[1.0], [2.0]], [0, 1], noise_var=0.1).predict([[3.0]]).mean.shape
        (1,)
    """

    net: Network
    _: KW_ONLY
    width: Width
    draws: int
    seed: int
    dtype: Any = "float64"
    backend: str = "auto"
    kernel: str = "nngp"

    def __post_init__(self) -> None:
        object.__setattr__(self, "draws", whole_number("draws", self.draws))
        object.__setattr__(self, "seed", whole_number("seed", self.seed, least=0))
        object.__setattr__(self, "dtype", real_type(self.dtype))
        object.__setattr__(self, "kernel", "ntk" if is_tangent(self.kernel) else "nngp")
        for label, layer, _ in walk(unrolled(self.net)):
            if layer.couples_inputs:
                raise InputError(
                    f"{label} makes the kernel of two inputs depend on all the others, so it "
                    "cannot be computed in tiles or extended to new inputs. Run monte_carlo on the "
                    "training and the new inputs together, and give the blocks of its mean to "
                    'posterior("precomputed", ...)'
                )

    @property
    def tangent(self) -> bool:
        """Whether it is the NTK."""
        return self.kernel == "ntk"

    @property
    def parts(self) -> int:
        """Each part of a block is the sum over some of the networks."""
        return min(-(-self.draws // _DRAWS_IN_A_PART), _MOST_PARTS)

    def with_kernel(self, kernel: str) -> "RandomNetworks":
        """The same networks' "nngp" or "ntk"."""
        return replace(self, kernel=kernel)

    def output_pixels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The pixel axes that the output keeps, for an input of this shape."""
        return FiniteNetwork(self.net, shape, self.width).output_pixels

    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        """Refuse inputs of these shapes, unless one set of weights suits them all."""
        first = FiniteNetwork(self.net, shapes[0], self.width)
        if self.tangent:
            require_tangent_kernel(first)
        for shape in shapes[1:]:
            first.require_same_weights(FiniteNetwork(self.net, shape, self.width))

    def require_any_numbering(self, shape: tuple[int, ...]) -> None:
        """Refuse dropout, whose masks are drawn for each input's place in the data."""
        if FiniteNetwork(self.net, shape, self.width).masked_units:
            raise InputError(
                "these random networks have dropout, whose masks belong to each input's place in "
                "the data, and inducing points are taken out of their places. Use the network's "
                "exact kernel, or leave out dropout or inducing"
            )

    def work(self, shape: tuple[int, ...]) -> float:
        """The cost of a pair of inputs. A multiply-add in BLAS is far cheaper than a value."""
        network = FiniteNetwork(self.net, shape, self.width)
        features = FiniteTangent(network).features if self.tangent else network.features
        return self.draws * network.rows_per_input**2 * features / 16

    def input_work(self, shape: tuple[int, ...]) -> float:
        """The cost of running every network on one input."""
        network = FiniteNetwork(self.net, shape, self.width)
        passes = TANGENT_PASSES if self.tangent else 1
        return passes * self.draws * (network.values + network.products / 16)

    def working_bytes(self, rows: InputRange) -> int:
        """The host's memory, beside the result, for a block of these inputs against as many."""
        job = self._drawing(rows)
        per_thread = job.bytes_in_a_block() + 16 * job.rows * (job.features + job.rows)
        return min(hardware.cores(), job.block_count) * per_thread

    def settings(self) -> dict[str, Any]:
        """What fixes the networks."""
        width = np.asarray(self.width, int).tolist()
        kernel = "monte carlo ntk" if self.tangent else "monte carlo"
        return {"kernel": kernel, "width": width, "draws": self.draws, "seed": self.seed}

    def block(
        self, left: InputRange, right: InputRange, part: int, report: Report | None = None
    ) -> Array:
        """One part of K(left, right), on the host, with shape (rows of left, rows of right)."""
        sides = [left] if left.first == right.first else [left, right]
        jobs = [self._drawing(side) for side in sides]
        job = jobs[0]
        _require_one_kernel(job, jobs[-1])
        total = np.zeros((job.rows, jobs[-1].rows))
        features_of_a_draw = sum(each.rows for each in jobs) * job.features
        threads = job.threads(features_of_a_draw + 2 * total.size, total.size)

        def one_block(block: Block) -> tuple[int, Array]:
            products = job.xp.zeros(total.shape)
            for features in _features(jobs, sides, block):
                products += features[0] @ features[-1].T
            return block.draws, job.at_home(products) + block.draws * job.bias_var

        with Progress("", self.draws / self.parts, show=False, report=report) as bar:
            blocks = job.every_block(part, self.parts)
            for draws, products in _in_parallel(one_block, blocks, threads, job.xp):
                total += products
                bar.advance(draws)
        return total / self.draws

    def diagonal(self, rows: InputRange, progress: bool) -> Array:
        """The variance of each row."""
        job = self._drawing(rows)
        features_of_an_input = job.features * job.rows // len(rows.x)
        step = max(_FEATURES_AT_ONCE // features_of_an_input, 1)
        pieces = [rows.part(slice(at, at + step)) for at in range(0, len(rows.x), step)]

        def one_block(block: Block) -> Array:
            squares = []
            for piece in pieces:
                some = _features([self._drawing(piece)], [piece], block)
                squares.append(sum((features**2).sum(axis=1, dtype=float) for (features,) in some))
            return np.asarray(job.at_home(job.xp.concatenate(squares)))

        total = np.zeros(job.rows)
        threads = job.threads(2 * _FEATURES_AT_ONCE, len(total))
        with Progress("variances", job.block_count, show=progress) as bar:
            for found in _in_parallel(one_block, job.every_block(), threads, job.xp):
                total += found
                bar.advance(1)
        return total / self.draws + job.bias_var

    def _drawing(self, batch: InputRange) -> Drawing:
        return Drawing(
            self.net,
            batch.x,
            self.width,
            outputs=1,
            draws=self.draws,
            seed=self.seed,
            weight_free=False,
            backend=self.backend,
            dtype=self.dtype,
            tangent=self.tangent,
            from_ragged=is_ragged(batch.x),
        )


def _require_one_kernel(left: Drawing, right: Drawing) -> None:
    """Refuse two sides that cannot have the same weights, or masks that are independent."""
    left.network.require_same_weights(right.network)
    both_arrays = not (left.ragged or right.ragged)
    if both_arrays and left.network.masked_units != right.network.masked_units:
        raise InputError(
            "the network has dropout on pixels, and these two arrays of inputs differ in their "
            "pixels, so their masks would not be independent. Put dropout after the readout, or "
            "give inputs of one shape"
        )


def _in_parallel(
    work: Callable[[Block], Summary], blocks: Iterable[Block], threads: int, xp: Any
) -> Iterator[Summary]:
    quietly = np.errstate(all="ignore")(work)
    return hardware.in_parallel(devices.for_other_threads(xp, quietly), blocks, threads)


def _features(jobs: list[Drawing], sides: list[InputRange], block: Block) -> Iterator[list[Array]]:
    """For a few networks at a time, each side's (rows, networks x features)."""
    first, last = jobs[0], jobs[-1]
    normals = [first.xp.asarray(first.draw(block))] * len(jobs)
    if last.network.positions != first.network.positions:  # the same networks, with longer tables
        normals[-1] = last.xp.asarray(last.draw(block))
    features_of_a_draw = sum(job.rows for job in jobs) * jobs[0].features
    start = 0
    for batch in batches(normals[0], features_of_a_draw, _FEATURES_AT_ONCE):
        parts = [each[start : start + len(batch)] for each in normals]
        start += len(batch)
        yield [
            job.forward(some, "features", side.first).swapaxes(0, 1).reshape(job.rows, -1)
            for job, side, some in zip(jobs, sides, parts, strict=True)
        ]
