"""Draw finite networks in blocks and run them in batches, within the memory that is free."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.model.inputs import as_inputs, real_type
from widelimit.kernels.model.layers import Dropout
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support import devices, full_gpu, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, shown, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import FiniteNetwork, Width
from widelimit.limits.networks.normals import Block, block_size

Summary = TypeVar("Summary")

VALUES_IN_A_BATCH = 2**18
_ARRAYS_IN_A_PRODUCT, _ARRAYS_IN_AN_ACTIVATION = 4, 6  # that are alive at once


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
        return hardware.in_parallel(lambda block: quietly(draw(block)), blocks, threads)
    return map(quietly, hardware.in_parallel(draw, blocks, threads))


class Drawing:
    """The checked arguments of `sample`, `monte_carlo` or `RandomNetworks`."""

    @full_gpu.explained()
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
        self._has_dropout = any(isinstance(layer, Dropout) for layer in every_layer(net))
        self._require_end()

    def _require_end(self) -> None:
        network = self.network
        each = network.normals + len(self.x) * (network.largest_array + network.products // 16)
        if self.draws * each > hardware.MAX_WORK:
            raise InputError(
                f"running {shown(self.draws)} networks of {network.normals:,} weights on these "
                f"inputs takes more than the limit of {hardware.MAX_WORK:.1e} operations. Use a "
                "smaller width, or fewer inputs or draws"
            )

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
        """As many as memory allows. The values are the caller's own, in float64."""
        kept, per_thread = 8 * values_kept, 8 * values_per_thread + self.bytes_in_a_block()
        threads = min(hardware.cores(), self.block_count)
        if self.xp is np and kept + threads * per_thread <= hardware.FEW_BYTES:
            return threads
        for xp in dict.fromkeys((np, self.xp)):
            devices.require_memory(
                xp,
                kept * (xp is self.home) + per_thread,
                f"drawing networks of {self.network.normals:,} weights on these inputs",
                "Use a smaller width, or fewer inputs or draws",
            )
        fit = (hardware.free_memory() - kept) // (2 * per_thread)
        return max(min(threads, fit), 1)

    def bytes_in_a_block(self) -> int:
        """Its normals, and the arrays of one batch of the forward pass."""
        network, count = self.network, len(self.x)
        draws, largest = min(block_size(network.normals), self.draws), network.largest_array
        inputs = min(max(network.normals // largest, 1), count) if network.explicit else count
        batch = max(inputs * largest, min(VALUES_IN_A_BATCH, draws * count * largest))
        # An activation or a mask has more arrays alive than a product, but no patches.
        units = math.prod(self.x.shape[1:-1]) * max(network.widths, default=self.x.shape[-1])
        pointwise = _ARRAYS_IN_AN_ACTIVATION * batch * min(units, largest) // largest
        reals = draws * network.normals + max(_ARRAYS_IN_A_PRODUCT * batch, pointwise)
        masks = 4 * pointwise if self._has_dropout else 0  # they are made of 64-bit integers
        return self.dtype.itemsize * reals + masks

    @property
    def block_count(self) -> int:
        return -(-self.draws // block_size(self.network.normals))

    def every_block(self, first: int = 0, step: int = 1) -> Iterator[Block]:
        size = block_size(self.network.normals)
        for number in range(first, self.block_count, step):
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
