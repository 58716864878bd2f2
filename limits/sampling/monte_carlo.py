"""Outputs of finite networks, and the Monte Carlo kernel (Eq. 21)."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import one_of
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import Width, checked_outputs, conditional_kernels
from widelimit.limits.networks.normals import Block, block_size
from widelimit.limits.sampling.drawing import Drawing, batches, drawn_and_run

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
    outputs = checked_outputs(outputs, net)
    job = Drawing(net, x, width, outputs, draws, seed, weight_free, backend, dtype)
    network, count = job.network, len(job.x)

    def run(normals: Array) -> Any:
        return job.at_home(job.forward(normals, "outputs"))

    with hardware.using(threads):
        # A thread has one block's outputs under way, and up to two that wait their turn.
        each = count * network.outputs
        waiting = min(3 * block_size(network.normals), job.draws) * each
        blocks = job.blocks(run, waiting, job.draws * each, progress)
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
    job = Drawing(net, x, width, 1, draws, seed, weight_free, backend, dtype)
    with hardware.using(threads):
        if method == "theory":
            widths = job.network.widths
            bias = finite_width(net, x, relative_widths=widths, progress=progress).bias
            found = _estimate(job, scheduler, progress)
            return replace(found, mean=found.mean - job.home.asarray(bias))
        if method == "extrapolation":
            doubled, other_seed = [2 * n for n in job.network.widths], job.seed + _OTHER_STREAM
            twice = Drawing(net, x, doubled, 1, draws, other_seed, weight_free, backend, dtype)
            wide, narrow = (
                _estimate(twice, scheduler, progress),
                _estimate(job, scheduler, progress),
            )
            stderr = job.home.hypot(2 * wide.stderr, narrow.stderr)
            return MonteCarloKernel(2 * wide.mean - narrow.mean, stderr, 2 * job.draws)
        return _estimate(job, scheduler, progress)


def _moments(job: Drawing, normals: Array) -> _Moments:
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
    job = Drawing(*arguments)
    drawn = drawn_and_run(job.draw, functools.partial(_moments, job), blocks, job.xp, 1)
    return [_Moments(draws, *map(devices.on_host, arrays)) for draws, *arrays in drawn]


def _moments_on_a_cluster(job: Drawing, scheduler: Scheduler, progress: bool) -> Iterator[_Moments]:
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


def _estimate(job: Drawing, scheduler: Scheduler, progress: bool) -> MonteCarloKernel:
    count, xp, run = len(job.x), job.xp, functools.partial(_moments, job)
    blocks = job.blocks(run, count * (14 * count + job.network.features), 6 * count**2, progress)
    if scheduler is not None:
        blocks = _moments_on_a_cluster(job, scheduler, progress)
    with np.errstate(all="ignore"):
        total = functools.reduce(_Moments.merged, blocks)
    mean = job.at_home(total.mean)
    if job.draws == 1:
        return MonteCarloKernel(mean, job.home.full_like(mean, np.inf), job.draws)
    stderr = xp.sqrt(total.squares / (job.draws * (job.draws - 1)))
    return MonteCarloKernel(mean, job.at_home(stderr), job.draws)
