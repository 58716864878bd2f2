"""Outputs of finite networks, and the Monte Carlo kernel (Eq. 21)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels import machine
from widelimit.kernels.errors import InputError, whole_number
from widelimit.kernels.inputs import Array, as_inputs
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.limits.finite import MAX_WIDTH, FiniteNetwork, Width
from widelimit.limits.weights import Block, block_size

Summary = TypeVar("Summary")

VALUES_IN_A_BATCH = 2**18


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
    progress: bool = True,
) -> Array:
    """The outputs of `draws` random finite networks, with shape (draws, N, outputs).

    `width` is one number, or one for each hidden layer. `outputs` is the width of the final dense
    layer; a network without one returns its last activations. The same seed gives the same
    networks for any inputs of one shape.
    """
    x, draws = as_inputs(x, "x", net), whole_number("draws", draws)
    outputs = whole_number("outputs", outputs, most=MAX_WIDTH)
    network = FiniteNetwork(net, x.shape[1:], width, outputs)
    if outputs != 1 and not network.readout_normals:
        raise InputError(f"outputs is {outputs}, but the network has no final dense layer; add one")

    def run(normals: Array) -> Array:
        return _forward(network, x, normals, "outputs")

    result_size = draws * len(x) * network.outputs
    blocks = _blocks(network, run, draws, seed, 0, result_size, progress)
    result, done = np.empty((draws, len(x), network.outputs)), 0
    for values in blocks:
        result[done : done + len(values)] = _finite(values)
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
    net: Network, x: ArrayLike, *, width: Width, draws: int, seed: int, progress: bool = True
) -> MonteCarloKernel:
    """Estimate `nngp(net, x)` from `draws` random finite networks (Eq. 21).

    One network's kernel K_n is the covariance of its output given its last hidden activations.
    `width` is one number, or one for each hidden layer.
    """
    x, draws = as_inputs(x, "x", net), whole_number("draws", draws)
    network = FiniteNetwork(net, x.shape[1:], width)
    per_draw = len(x) * max(len(x), network.features)

    def run(normals: Array) -> _Moments:
        total = _Moments(0, np.zeros(()), np.zeros(()))
        for batch in batches(normals, per_draw):
            kernels = conditional_kernels(network, _forward(network, x, batch, "features"))
            mean = kernels.mean(axis=0)
            moments = _Moments(len(batch), mean, np.square(kernels - mean).sum(axis=0))
            total = total.merged(moments) if total.draws else moments
        return total

    working = len(x) * (12 * len(x) + network.features)
    blocks = _blocks(network, run, draws, seed, working, 6 * len(x) ** 2, progress)
    total = next(blocks)
    with np.errstate(all="ignore"):
        for moments in blocks:
            total = total.merged(moments)
    if draws == 1:
        return MonteCarloKernel(_finite(total.mean), np.full_like(total.mean, np.inf), draws)
    stderr = np.sqrt(total.squares / (draws * (draws - 1)))
    return MonteCarloKernel(_finite(total.mean), _finite(stderr), draws)


def conditional_kernels(network: FiniteNetwork, features: Array) -> Array:
    """K_n for each draw (Eq. 15)."""
    kernels: Array = network.bias_var + features @ features.swapaxes(1, 2)
    return kernels


def batches(rows: Array, values_in_a_row: int) -> Iterator[Array]:
    """`rows`, a few at a time, so that the arrays made from them stay small."""
    size = max(VALUES_IN_A_BATCH // values_in_a_row, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _forward(network: FiniteNetwork, x: Array, normals: Array, field: str) -> Array:
    """One field of the forward pass, computed in batches of draws and of inputs."""
    result, first_draw = np.empty((len(normals), len(x), getattr(network, field))), 0
    for some in batches(normals, len(x) * network.largest_array):
        rows, first_input = result[first_draw : first_draw + len(some)], 0
        for inputs in batches(x, network.largest_array):
            values = getattr(network.forward(inputs, some, first=first_input), field)
            rows[:, first_input : first_input + len(inputs)] = values
            first_input += len(inputs)
        first_draw += len(some)
    return result


def _blocks(
    network: FiniteNetwork,
    run: Callable[[Array], Summary],
    draws: int,
    seed: int,
    values_per_thread: int,
    values_kept: int,
    progress: bool,
) -> Iterator[Summary]:
    """`run` on each block of networks, in order. Refuses at once what cannot fit."""
    seed, size = whole_number("seed", seed, least=0), block_size(network.normals)
    threads = min(machine.cores(), -(-draws // size))
    per_thread = network.normals + 4 * network.largest_array + values_per_thread
    machine.require_memory(
        8 * (values_kept + per_thread),
        f"drawing networks of {network.normals:,} weights on these inputs",
        "Use a smaller width, or fewer inputs or draws",
    )
    threads = max(min(threads, (machine.free_memory() // 8 - values_kept) // (2 * per_thread)), 1)

    def one_block(start: int) -> tuple[int, Summary]:
        block = Block(seed, start // size, min(size, draws - start))
        with np.errstate(all="ignore"):
            return block.draws, run(block.normals(network.normals))

    def results() -> Iterator[Summary]:
        with Progress("finite networks", draws, show=progress) as bar:
            for count, summary in machine.in_parallel(one_block, range(0, draws, size), threads):
                bar.advance(count)
                yield summary

    return results()


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise InputError(
            "the finite networks overflow float64. Bring the inputs and variances nearer to 1"
        )
    return values
