"""Outputs of finite networks, and the Monte Carlo kernel (Eq. 21)."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import cluster, devices, machine
from widelimit.kernels.cluster import Scheduler
from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.errors import InputError, one_of, whole_number
from widelimit.kernels.inputs import Array, as_inputs, real_type
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.limits.finite import MAX_WIDTH, FiniteNetwork, Width
from widelimit.limits.weights import Block, block_size

Summary = TypeVar("Summary")

VALUES_IN_A_BATCH = 2**18
_TASKS, _VALUES_FROM_A_TASK = 256, 2**22  # on a cluster
_OTHER_STREAM = 2**160  # beyond the seeds that people choose


@dataclass(frozen=True, eq=False)
class MonteCarloKernel:
    """The mean of K_n over `draws` networks, and its standard error, each of shape (N, N).

    The standard error leaves out the O(1/n) bias of finite width. With one draw it is infinite.
    """

    mean: Array
    stderr: Array
    draws: int

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=64):
            return (
                f"Monte Carlo kernel of {len(self.mean):,} inputs, from {self.draws:,} networks\n"
                f"mean:\n{self.mean}\nstderr:\n{self.stderr}"
            )


def sample(
    net: Network,
    x: ArrayLike,
    *,
    width: Width,
    draws: int,
    seed: int,
    outputs: int = 1,
    weight_free: bool = False,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    threads: int | None = None,
    progress: bool = True,
) -> Array:
    """The outputs of `draws` random finite networks, with shape (draws, N, outputs).

    `width` is one number, or one for each hidden layer. `outputs` is the width of the final dense
    layer; a network without one returns its last activations. The same seed and dtype give the same
    networks for any inputs of one shape, on any back end.

    `weight_free` draws wide layers from their covariance on these inputs. The law is the same, and
    it is far faster on few pixels, but the networks then depend on the inputs. They run on a GPU if
    `backend` is "cupy" or `x` is a CuPy array, and the result lies where `x` does.
    """
    outputs = whole_number("outputs", outputs, most=MAX_WIDTH)
    job = Draws(net, x, width, outputs, draws, seed, weight_free, backend, dtype)
    network, count = job.network, len(job.x)
    if outputs != 1 and not network.readout_normals:
        raise InputError(f"outputs is {outputs}, but the network has no final dense layer; add one")

    def run(normals: Array) -> Any:
        return job.at_home(job.forward(normals, "outputs"))

    with machine.using(threads):
        blocks = job.blocks(run, 0, job.draws * count * network.outputs, progress)
        result: Array = job.home.empty((job.draws, count, network.outputs), job.dtype)
        done = 0
        for values in blocks:
            result[done : done + len(values)] = values
            done += len(values)
    return result


class _Moments(NamedTuple):
    draws: int
    mean: Array
    squares: Array  # of the deviations from the mean

    def merged(self, other: "_Moments") -> "_Moments":
        """Chan, Golub and LeVeque's update, which does not cancel as sums of squares do."""
        draws, gap = self.draws + other.draws, other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.draws * other.draws / draws)
        return _Moments(draws, self.mean + gap * (other.draws / draws), squares)


def monte_carlo(
    net: Network,
    x: ArrayLike,
    *,
    width: Width,
    draws: int,
    seed: int,
    remove_bias: bool | str = False,
    weight_free: bool = False,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> MonteCarloKernel:
    """Estimate `nngp(net, x)` from `draws` random finite networks (Eq. 21).

    One network's kernel K_n is the covariance of its output given its last hidden activations.
    The arguments are those of `sample`. Whatever the networks' dtype, the averages are float64.
    With `scheduler`, a Dask cluster's address or client, its workers draw the same networks.

    `remove_bias` leaves an error of O(1/n^2). "theory" (or True) subtracts the bias that
    `finite_width` predicts. "extrapolation" works for every network and size: it draws as many
    networks again at twice the width, and its standard error is about 1.7 times as large.
    """
    method = "theory" if remove_bias is True else remove_bias
    method = method is not False and one_of("remove_bias", method, ("theory", "extrapolation"))
    job = Draws(net, x, width, 1, draws, seed, weight_free, backend, dtype)
    with machine.using(threads):
        if method == "theory":
            widths = job.network.widths
            bias = finite_width(net, x, relative_widths=widths, progress=progress).bias
            found = _estimate(job, scheduler, progress)
            return replace(found, mean=found.mean - job.home.asarray(bias))
        if method == "extrapolation":
            doubled, other_seed = [2 * n for n in job.network.widths], job.seed + _OTHER_STREAM
            twice = Draws(net, x, doubled, 1, draws, other_seed, weight_free, backend, dtype)
            wide, narrow = (
                _estimate(twice, scheduler, progress),
                _estimate(job, scheduler, progress),
            )
            stderr = job.home.hypot(2 * wide.stderr, narrow.stderr)
            return MonteCarloKernel(2 * wide.mean - narrow.mean, stderr, 2 * job.draws)
        return _estimate(job, scheduler, progress)


def _moments(job: "Draws", normals: Array) -> _Moments:
    network, count, total = job.network, len(job.x), None
    for batch in batches(normals, count * max(count, network.features)):
        kernels = conditional_kernels(network, job.forward(batch, "features"))
        mean = kernels.mean(axis=0, dtype=np.float64)
        moments = _Moments(len(batch), mean, job.xp.square(kernels - mean).sum(axis=0))
        total = total.merged(moments) if total else moments
    assert total
    return total


def _moments_on_a_worker(arguments: tuple[Any, ...], blocks: list[Block]) -> list[_Moments]:
    """Each block's apart, so that they are merged in the order that one machine would take."""
    job = Draws(*arguments)
    drawn = drawn_and_run(job.draw, functools.partial(_moments, job), blocks, job.xp, 1)
    return [_Moments(draws, *map(devices.on_host, arrays)) for draws, *arrays in drawn]


def _moments_on_a_cluster(job: "Draws", scheduler: Scheduler, progress: bool) -> Iterator[_Moments]:
    blocks, count = job.every_block(), len(job.x)
    size = job.draws // block_size(job.network.normals) // _TASKS
    size = max(min(size, _VALUES_FROM_A_TASK // count**2), 1)
    groups = iter(lambda: list(itertools.islice(blocks, size)), [])
    tasks = ((job.arguments, group) for group in groups)
    with Progress("finite networks", job.draws, show=progress) as bar:
        for found in cluster.in_order(scheduler, _moments_on_a_worker, tasks):
            for draws, *arrays in found:
                bar.advance(draws)
                yield _Moments(draws, *map(job.xp.asarray, arrays))


def _estimate(job: "Draws", scheduler: Scheduler, progress: bool) -> MonteCarloKernel:
    count, xp, run = len(job.x), job.xp, functools.partial(_moments, job)
    blocks = job.blocks(run, count * (12 * count + job.network.features), 6 * count**2, progress)
    if scheduler is not None:
        blocks = _moments_on_a_cluster(job, scheduler, progress)
    with np.errstate(all="ignore"):
        total = functools.reduce(_Moments.merged, blocks)
    mean = job.at_home(total.mean)
    if job.draws == 1:
        return MonteCarloKernel(mean, job.home.full_like(mean, np.inf), job.draws)
    stderr = xp.sqrt(total.squares / (job.draws * (job.draws - 1)))
    return MonteCarloKernel(mean, job.at_home(stderr), job.draws)


def conditional_kernels(network: FiniteNetwork, features: Array) -> Array:
    """K_n for each draw (Eq. 15)."""
    kernels: Array = network.bias_var + features @ features.swapaxes(1, 2)
    return kernels


def batches(rows: Array, values_in_a_row: int, room: int = 0) -> Iterator[Array]:
    """`rows`, a few at a time, so that the arrays made from them stay small."""
    room = max(room, VALUES_IN_A_BATCH * devices.shares(devices.of(rows)))
    size = max(room // values_in_a_row, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def runs_on(backend: str, x: object = None) -> Any:
    """Small networks are bound by drawing normals, so "auto" leaves them where the inputs are."""
    named = one_of("backend", backend, devices.BACKENDS)
    return devices.of(x) if named == "auto" else devices.for_backend(devices.resolve(named, x))


def drawn_and_run(
    draw: Callable[[Block], Array],
    run: Callable[[Array], Summary],
    blocks: Iterable[Block],
    xp: Any,
    threads: int,
) -> Iterator[Summary]:
    """`run` on each block's normals, in order. For a GPU, the threads only draw."""

    def quietly(normals: Array) -> Summary:
        with np.errstate(all="ignore"):
            return run(xp.asarray(normals))

    if xp is np:
        return machine.in_parallel(lambda block: quietly(draw(block)), blocks, threads)
    return map(quietly, machine.in_parallel(draw, blocks, threads))


class Draws:
    """The checked arguments of `sample` or `monte_carlo`."""

    def __init__(
        self,
        net: Network,
        x: ArrayLike,
        width: Width,
        outputs: int,
        draws: int,
        seed: int,
        weight_free: bool,
        backend: str,
        dtype: DTypeLike,
    ) -> None:
        self.home, self.xp, self.dtype = devices.of(x), runs_on(backend, x), real_type(dtype)
        self.x: Array = self.xp.asarray(as_inputs(x, "x", net))
        self.draws, self.seed = whole_number("draws", draws), whole_number("seed", seed, least=0)
        span = len(self.x) if weight_free else None
        self.network = FiniteNetwork(net, self.x.shape[1:], width, outputs, span)
        self._settings = net, self.network.widths, outputs, draws, seed, weight_free, backend, dtype

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What another machine needs to make the same job."""
        return self._settings[0], devices.on_host(self.x), *self._settings[1:]

    def forward(self, normals: Array, field: str, first: int = 0) -> Any:
        """One field of the forward pass, in batches. The inputs are numbered from `first`."""
        network, x, first_draw = self.network, self.x, 0
        result = self.xp.empty((len(normals), len(x), getattr(network, field)), self.dtype)
        for some in batches(normals, len(x) * network.largest_array):
            rows, first_input = result[first_draw : first_draw + len(some)], 0
            # A batch as large as the weights repays reading them.
            parts = batches(x, network.largest_array, network.normals) if network.explicit else [x]
            for inputs in parts:
                values = getattr(network.forward(inputs, some, first=first + first_input), field)
                rows[:, first_input : first_input + len(inputs)] = values
                first_input += len(inputs)
            first_draw += len(some)
        return result

    def blocks(
        self,
        run: Callable[[Array], Summary],
        values_per_thread: int,
        values_kept: int,
        progress: bool,
    ) -> Iterator[Summary]:
        """`run` on each block of networks, in order. Refuses at once what cannot fit."""
        threads, size = (
            self.threads(values_per_thread, values_kept),
            block_size(self.network.normals),
        )

        def results() -> Iterator[Summary]:
            with Progress("finite networks", self.draws, show=progress) as bar:
                for summary in drawn_and_run(self.draw, run, self.every_block(), self.xp, threads):
                    bar.advance(size)
                    yield summary

        return results()

    def threads(self, values_per_thread: int, values_kept: int) -> int:
        """As many as memory allows."""
        network = self.network
        at_once = max(network.normals // network.largest_array, 1) if network.explicit else math.inf
        arrays = 4 * network.largest_array * int(min(at_once, len(self.x)))
        per_thread = self.dtype.itemsize * (network.normals + arrays) + 8 * values_per_thread
        for xp in (np, self.xp):
            devices.require_memory(
                xp,
                8 * values_kept * (xp is self.home) + per_thread,
                f"drawing networks of {network.normals:,} weights on these inputs",
                "Use a smaller width, or fewer inputs or draws",
            )
        fit = (machine.free_memory() - 8 * values_kept) // (2 * per_thread)
        return max(min(machine.cores(), fit), 1)

    def every_block(self) -> Iterator[Block]:
        size = block_size(self.network.normals)
        for number in range(-(-self.draws // size)):
            yield Block(self.seed, number, min(size, self.draws - number * size))

    def draw(self, block: Block) -> Array:
        return block.normals(self.network.normals, self.dtype)

    def at_home(self, values: Array) -> Any:
        if not self.xp.isfinite(values).all():
            raise InputError(
                f"the finite networks overflow {self.dtype}. Bring the inputs and variances nearer "
                "to 1"
            )
        return values if self.home is self.xp else devices.on_host(values)
