"""Outputs of finite networks, and the Monte Carlo kernel (Eq. 21)."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.inference import cluster
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import is_tangent
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.channels import rounded_concat, width_step
from widelimit.limits.networks.finite import Width, checked_outputs, conditional_kernels
from widelimit.limits.networks.normals import Block
from widelimit.limits.sampling.drawing import Drawing, batches, drawn_and_run

_TASKS = 256  # on a cluster
_VALUES_FROM_A_TASK = 2**22
OTHER_STREAM = 2**160  # beyond the seeds that people choose


@dataclass(frozen=True, eq=False)
class MonteCarloKernel:
    """The mean of K_n (Eq. 21), or of the finite NTK, over M networks, as `monte_carlo` gives it.

    Attributes:
        mean: (N, N) for N inputs, or (N P, N P) if the network keeps P pixels of each.
        stderr: Its standard error, which leaves out the O(1/n) bias of finite width. With one draw
            it is infinite.
        draws: M.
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
    x: InputsLike,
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
    """f(x), for each of M random finite networks f (Eq. 1).

    The same seed and dtype give the same networks for any inputs of one shape, on any back end.

    Args:
        net: The network. Its limit need not have a formula.
        x: The inputs, (N, *pixels, channels), or a list of N graphs, or of N inputs whose pixels
            differ. The same weights act on all of them, and a batch norm sees them all at once.
        width: n, the channels of a hidden layer; a branch that a join needs wider or narrower is
            made so, and n is raised until heads divide it. Or a list, with a number for each layer
            with weights but a final dense one. A position embedding takes none.
        draws: M.
        seed: It fixes the networks.
        outputs: The width of the final dense layer. A network without one gives its last values,
            as does one whose last layer shares its weights with another.
        weight_free: Draw wide layers from their covariance on these inputs. The law is the same,
            and it is far faster on few pixels, but the networks then depend on the inputs. Those
            must have one shape.
        backend: The networks run on a GPU if it is "cupy", or if `x` is a CuPy array.
        dtype: "float64" or "float32".
        threads: How many to use. By default, one for each core.
        progress: Whether a long job shows its progress.

    Returns:
        An array (M, N, outputs), which lies where `x` does. If the network keeps P pixels of each
        input, it is (M, N P, outputs), with the pixels in C order.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("relu"), Dense())
        >>> sample(net, [[1.0, 0.0], [0.6, 0.8]], width=64, draws=100, seed=0).shape
        (100, 2, 1)
    """
    outputs = checked_outputs(outputs, net)
    job = Drawing(net, x, width, outputs, draws, seed, weight_free, backend, dtype)
    network = job.network

    def run(normals: Array) -> Any:
        return job.at_home(job.forward(normals, "outputs"))

    with hardware.using(threads):
        # A thread has one block's outputs under way, and up to two that wait their turn.
        each = job.rows * network.outputs
        waiting = min(3 * job.block_size, job.draws) * each
        blocks = job.blocks(run, waiting, job.draws * each, progress)
        result: Array = job.home.empty((job.draws, job.rows, network.outputs), job.dtype)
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
        draws = self.draws + other.draws
        gap = other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * (self.draws * other.draws / draws)
        return _Moments(draws, self.mean + gap * (other.draws / draws), squares)


def monte_carlo(
    net: Network,
    x: InputsLike,
    *,
    width: Width,
    draws: int,
    seed: int,
    kernel: str = "nngp",
    remove_bias: bool | str = False,
    weight_free: bool = False,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> MonteCarloKernel:
    """(1/M) sum_m K_n^m(x, x'), which estimates `nngp(net, x)` from M finite networks (Eq. 21).

    One network's kernel K_n is the covariance of its output given its last hidden activations.
    Whatever the networks' dtype, the averages are float64.

    For the NTK a network gives K_n + s s^T, where s is the exact slope of the final dense layer's
    scaled inputs as the trained weights move in one random direction. Its mean is that of the
    finite NTK J J^T, and it estimates `ntk(net, x)`. Without a trained final dense layer it is
    s s^T alone.

    Args:
        net: The network. Its limit need not have a formula.
        x: The inputs, as for `sample`.
        width: n, as for `sample`.
        draws: M.
        seed: It fixes the networks, which are those of `sample`.
        kernel: "nngp" or "ntk". The NTK takes neither `weight_free` nor the "theory" of its bias.
        remove_bias: Leave an error of O(1/n^2), and not O(1/n). "theory" (or True) subtracts the
            bias that `finite_width` predicts. "extrapolation" works for every network and size: it
            draws as many networks again at twice the width, and its standard error is about 1.7
            times as large.
        weight_free: As for `sample`.
        backend: As for `sample`.
        dtype: As for `sample`.
        scheduler: A Dask cluster's address or client. Its workers draw the same networks.
        threads: As for `sample`.
        progress: As for `sample`.

    Returns:
        The estimate and its standard error, each (N, N), or (N P, N P) if the network keeps P
        pixels of each input.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("relu"), Dense(weight_var=2))
        >>> found = monte_carlo(net, [[1.0]], width=256, draws=400, seed=0)
        >>> print(found.mean.round(1))
        [[1.]]
    """
    method = _bias_removal(remove_bias)
    tangent = is_tangent(kernel)
    if tangent and method == "theory":
        raise InputError(
            "finite_width predicts the bias of the NNGP kernel, not of the NTK; use "
            'remove_bias="extrapolation"'
        )
    options = weight_free, backend, dtype, tangent
    job = Drawing(net, x, width, 1, draws, seed, *options)
    widths = job.network.widths
    with hardware.using(threads):
        if method == "theory":
            bias = finite_width(net, job.x, relative_widths=widths, progress=progress).bias
            found = _estimate(job, scheduler, progress)
            return replace(found, mean=found.mean - job.home.asarray(bias))
        if method == "extrapolation":
            _require_exact_shares(net, widths)
            doubled = [2 * each for each in widths]
            other_seed = job.seed + OTHER_STREAM
            twice = Drawing(net, x, doubled, 1, draws, other_seed, *options)
            wide = _estimate(twice, scheduler, progress)
            narrow = _estimate(job, scheduler, progress)
            stderr = job.home.hypot(2 * wide.stderr, narrow.stderr)
            return MonteCarloKernel(2 * wide.mean - narrow.mean, stderr, 2 * job.draws)
        return _estimate(job, scheduler, progress)


def _bias_removal(remove_bias: bool | str) -> str | None:
    if remove_bias is False:
        return None
    if remove_bias is True:
        return "theory"
    return one_of("remove_bias", remove_bias, ("theory", "extrapolation"))


def _require_exact_shares(net: Network, widths: list[int]) -> None:
    """Rounded shares are an error of O(1/n) that doubling every width leaves as it is."""
    label = rounded_concat(net, widths)
    if label:
        raise InputError(
            f"{label}: at this width its channels are rounded, which adds a bias that "
            f"extrapolation cannot remove. Use a width that is a multiple of {width_step(net):,}"
        )


def _moments(job: Drawing, normals: Array) -> _Moments:
    total = None
    for batch in batches(normals, job.rows * max(job.rows, job.features)):
        kernels = conditional_kernels(job.bias_var, job.forward(batch, "features"))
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
    blocks = job.every_block()
    size = job.draws // job.block_size // _TASKS
    size = max(min(size, _VALUES_FROM_A_TASK // job.rows**2), 1)
    groups = iter(lambda: list(itertools.islice(blocks, size)), [])
    tasks = ((job.arguments, group) for group in groups)
    with Progress("finite networks", job.draws, show=progress) as bar:
        for found in cluster.in_order(scheduler, _moments_on_a_worker, tasks):
            for draws, *arrays in found:
                bar.advance(draws)
                yield _Moments(draws, *map(job.xp.asarray, arrays))


def _estimate(job: Drawing, scheduler: Scheduler, progress: bool) -> MonteCarloKernel:
    count = job.rows
    xp = job.xp
    run = functools.partial(_moments, job)
    blocks = job.blocks(run, count * (14 * count + job.features), 6 * count**2, progress)
    if scheduler is not None:
        blocks = _moments_on_a_cluster(job, scheduler, progress)
    with np.errstate(all="ignore"):
        total = functools.reduce(_Moments.merged, blocks)
    mean = job.at_home(total.mean)
    if job.draws == 1:
        return MonteCarloKernel(mean, job.home.full_like(mean, np.inf), job.draws)
    stderr = xp.sqrt(total.squares / (job.draws * (job.draws - 1)))
    return MonteCarloKernel(mean, job.at_home(stderr), job.draws)
