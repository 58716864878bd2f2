"""Draw finite networks in blocks and run them in batches, within the memory that is free."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.model.inputs import (
    InputsLike,
    are_graphs,
    as_inputs,
    by_shape,
    is_ragged,
    real_type,
)
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices, full_gpu, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of, shown, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.batch_norm import WholeBatch, together
from widelimit.limits.networks.finite import (
    ARRAYS_IN_AN_ACTIVATION,
    FiniteNetwork,
    Width,
    on_every_shape,
)
from widelimit.limits.networks.normals import Block, block_size, in_tables
from widelimit.limits.networks.tangent import FiniteTangent
from widelimit.limits.sampling import cautions

Summary = TypeVar("Summary")

VALUES_IN_A_BATCH = 2**18
TANGENT_PASSES = 3  # the cost of a tangent pass, in forward passes
_ARRAYS_IN_A_PRODUCT = 4  # that are alive at once


def batches(rows: Array, values_in_a_row: int, room: int = 0) -> Iterator[Array]:
    """`rows`, a few at a time, so that the arrays made from them stay small."""
    room = max(room, VALUES_IN_A_BATCH * devices.shares(devices.of(rows)))
    size = max(room // values_in_a_row, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def runs_on(backend: str, x: object = None) -> Any:
    """Small networks are bound by drawing normals, so "auto" leaves them where the inputs are."""
    named = one_of("backend", backend, devices.BACKENDS)
    if named == "auto":
        return devices.of(x)
    return devices.for_backend(devices.resolve(named, x))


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


class _SameShape(NamedTuple):
    """The inputs of one shape, and the network on that shape."""

    indices: Array  # among all the inputs
    x: Array  # graphs stay in their object array
    network: FiniteNetwork
    tangent: FiniteTangent | None  # if the NTK is wanted

    @property
    def largest_array(self) -> int:
        """For one draw and one input. A tangent pass carries a slope beside each value."""
        return self.network.largest_array * (2 if self.tangent else 1)

    @property
    def is_divisible(self) -> bool:
        """Whether the network may run on a few of the inputs at a time."""
        return self.network.explicit and not self.network.batch_norms

    def run(
        self,
        x: Array,
        normals: Array,
        field: str,
        numbers: int | Array,
        batch: WholeBatch | None = None,
    ) -> Any:
        """One batch of `Drawing.forward`."""
        if self.tangent:
            count = self.network.normals
            return self.tangent.factors(x, normals[:, :count], normals[:, count:], numbers, batch)
        return getattr(self.network.forward(x, normals, first=numbers, batch=batch), field)

    def bytes_in_a_batch(self, draws: int, itemsize: int) -> int:
        """The arrays of the forward pass that are alive at once."""
        network = self.network
        count = len(self.x)
        largest = self.largest_array
        inputs = min(max(network.normals // largest, 1), count) if self.is_divisible else count
        batch = max(inputs * largest, min(VALUES_IN_A_BATCH, draws * count * largest))
        # An activation or a mask has more arrays alive than a product, but no patches.
        pointwise = (
            ARRAYS_IN_AN_ACTIVATION * batch * network.largest_output // network.largest_array
        )
        held = batch * network.most_held // network.largest_array
        masks = 4 * pointwise if network.mask_keys else 0  # they are made of 64-bit integers
        return itemsize * (held + max(_ARRAYS_IN_A_PRODUCT * batch, pointwise)) + masks


class Drawing:
    """The checked arguments of `sample`, `monte_carlo` or `RandomNetworks`.

    The arguments are those of `sample`. With `from_ragged`, the inputs are part of a list whose
    shapes differ, even if their own do not, and they take the dropout masks of such a list.
    With `tangent`, each network also has a direction in its weights, and its kernel is the NTK.

    Attributes:
        network: The network on the first input's shape. Those on the others have the same weights.
        block_size: How many networks are drawn together.
        rows: The number of inputs or, after `keep_pixels`, of all their pixels.
        features: The columns of F, where one network's kernel is bias_var + F F^T.
        bias_var: What the final dense layer's bias adds to that.
        xp: The array library that the networks run on.
        home: That of the inputs as they were given, and of the results.
    """

    @full_gpu.explained()
    def __init__(
        self,
        net: Network,
        x: InputsLike,
        width: Width,
        outputs: int,
        draws: int,
        seed: int,
        weight_free: bool,
        backend: str,
        dtype: DTypeLike,
        tangent: bool = False,
        *,
        from_ragged: bool = False,
    ) -> None:
        self.home = devices.of(x)
        self.xp = runs_on(backend, x)
        self.dtype = real_type(dtype)
        inputs = as_inputs(x, "x", net, ragged=True)
        self.x: Array = inputs if is_ragged(inputs) else self.xp.asarray(inputs)
        self.ragged = from_ragged or is_ragged(inputs)
        self.draws = whole_number("draws", draws)
        self.seed = whole_number("seed", seed, least=0)
        by_group = by_shape(self.x)
        if weight_free and len(by_group) > 1:
            raise InputError(
                "weight_free needs inputs of one shape, and those of x differ; leave it out"
            )

        if weight_free and tangent:
            raise InputError(
                "the NTK is a derivative in the weights, so it cannot be weight_free; leave it out"
            )

        span = len(self.x) if weight_free else None
        shapes = [group.shape[1:] for _, group in by_group]
        networks = on_every_shape(net, shapes, width, outputs, span)
        self._groups: list[_SameShape] = []
        for (indices, group), network in zip(by_group, networks, strict=True):
            own = self.x[indices] if are_graphs(self.x) else self.xp.asarray(group)
            finite_tangent = FiniteTangent(network) if tangent else None
            self._groups.append(_SameShape(indices, own, network, finite_tangent))
        self.network = networks[0]
        self.block_size = block_size(self.network.normals - in_tables(self.network.tables))
        # Batch norms must see every group before any can go on.
        self._in_step = len(networks) > 1 and bool(self.network.batch_norms)
        self.rows = sum(len(group.x) * group.network.rows_per_input for group in self._groups)
        self._tangent = tangent
        kernel = self._groups[0].tangent or self.network
        self.features = kernel.features
        self.bias_var = kernel.bias_var
        self._settings = net, self.network.widths, outputs, draws, seed, weight_free, backend, dtype
        self._require_end()
        runs = [(group.network, group.x) for group in self._groups]
        cautions.warn_of_rounding(net, runs, self.dtype, self.xp)
        if tangent:
            cautions.warn_of_small_batches(runs)

    def _require_end(self) -> None:
        each = self.network.normals
        for _, x, network, _ in self._groups:
            each += len(x) * (network.largest_array + network.products // 16)
        if self._tangent:
            each *= TANGENT_PASSES
        if self._in_step:
            each *= 1 + len(self.network.batch_norms) // 2
        if self.draws * each > hardware.MAX_WORK:
            raise InputError(
                f"running {shown(self.draws)} networks of {self.network.normals:,} weights on "
                f"these inputs takes more than the limit of {hardware.MAX_WORK:.1e} operations. "
                "Use a smaller width, or fewer inputs or draws"
            )

    @property
    def arguments(self) -> tuple[Any, ...]:
        """What another machine needs to make the same job."""
        return self._settings[0], devices.on_host(self.x), *self._settings[1:], self._tangent

    @property
    def first_rows(self) -> Array:
        """The first row of each input."""
        row_counts = np.empty(len(self.x), int)
        for group in self._groups:
            row_counts[group.indices] = group.network.rows_per_input
        return np.asarray(np.cumsum(row_counts) - row_counts)

    def forward(self, normals: Array, field: str, first: int = 0) -> Any:
        """One field of the forward pass, in batches.

        Args:
            normals: The networks, as `draw` gives them.
            field: "features" or "outputs". The NTK has only the features, F.
            first: The number of the first input.

        Returns:
            An array (draws, rows, features or outputs).
        """
        if len(self._groups) == 1:
            return self._forward(self._groups[0], normals, field, first)
        first_rows = self.first_rows
        result = self.xp.empty((len(normals), self.rows, self._columns(field)), self.dtype)
        found: Iterable[Array] = (
            self._forward(group, normals, field, first) for group in self._groups
        )
        if self._in_step:
            found = self._forward_in_step(normals, field, first)
        for group, values in zip(self._groups, found, strict=True):
            rows = first_rows[group.indices, None] + np.arange(group.network.rows_per_input)
            result[:, self.xp.asarray(rows.ravel())] = values
        return result

    def _forward_in_step(self, normals: Array, field: str, first: int) -> list[Array]:
        """Each group's field, where batch norms take their statistics over all the groups."""
        found = []
        for some in batches(normals, self._values_in_step()):
            runs = [
                functools.partial(group.run, group.x, some, field, first + group.indices)
                for group in self._groups
            ]
            found.append(together(runs))
        return [self.xp.concatenate(of_group) for of_group in zip(*found, strict=True)]

    def _values_in_step(self) -> int:
        """Those that are held for one draw: what each batch norm gives, and the work on one."""
        total = 0
        for _, x, network, _ in self._groups:
            sizes = [shape.size for shape in network.batch_norms.values()]
            total += len(x) * (sum(sizes) + ARRAYS_IN_AN_ACTIVATION * max(sizes))
        return 2 * total if self._tangent else total

    def _columns(self, field: str) -> int:
        return self.features if field == "features" else self.network.outputs

    def _forward(self, group: _SameShape, normals: Array, field: str, first: int) -> Any:
        indices, x, network, _ = group
        per_input = network.rows_per_input
        shape = len(normals), len(x) * per_input, self._columns(field)
        result = self.xp.empty(shape, self.dtype)
        parts = [x]
        if group.is_divisible:  # a batch as large as the weights repays reading them
            parts = list(batches(x, group.largest_array, network.normals))

        first_draw = 0
        for some in batches(normals, len(x) * group.largest_array):
            draws = slice(first_draw, first_draw + len(some))
            start = 0
            for inputs in parts:
                stop = start + len(inputs)
                numbers = first + indices[start:stop] if self.ragged else first + start
                values = group.run(inputs, some, field, numbers)
                result[draws, start * per_input : stop * per_input] = values
                start = stop
            first_draw = draws.stop
        return result

    def blocks(
        self,
        run: Callable[[Array], Summary],
        values_per_thread: int,
        values_kept: int,
        progress: bool,
    ) -> Iterator[Summary]:
        """`run` on each block of networks, in order. Refuses at once what cannot fit."""
        threads = self.threads(values_per_thread, values_kept)

        def results() -> Iterator[Summary]:
            with Progress("finite networks", self.draws, show=progress) as bar:
                for summary in drawn_and_run(self.draw, run, self.every_block(), self.xp, threads):
                    bar.advance(self.block_size)
                    yield summary

        return results()

    def threads(self, values_per_thread: int, values_kept: int) -> int:
        """As many as memory allows. The values are the caller's own, in float64."""
        kept = 8 * values_kept
        per_thread = 8 * values_per_thread + self.bytes_in_a_block()
        threads = min(hardware.cores(), self.block_count)
        if self.xp is np and kept + threads * per_thread <= hardware.FEW_BYTES:
            return threads
        for xp in dict.fromkeys((np, self.xp)):
            devices.require_memory(
                xp,
                kept + per_thread if xp is self.home else per_thread,
                f"drawing networks of {self.network.normals:,} weights on these inputs",
                "Use a smaller width, or fewer inputs or draws",
            )
        fit = (hardware.free_memory() - kept) // (2 * per_thread)
        return max(min(threads, fit), 1)

    def bytes_in_a_block(self) -> int:
        """Its normals, and the arrays of one batch of the forward pass."""
        draws = min(self.block_size, self.draws)
        itemsize = self.dtype.itemsize
        batch = max(group.bytes_in_a_batch(draws, itemsize) for group in self._groups)
        if self._in_step:
            batch += itemsize * max(self._values_in_step(), VALUES_IN_A_BATCH)
        copies = 4 if self._tangent else 1  # the normals and directions, apart and side by side
        if self.network.tables:  # each is drawn for a full block, and then copied into place
            copies += 1
            batch += 8 * self.block_size * in_tables(self.network.tables)
        return copies * itemsize * draws * self.network.normals + batch

    @property
    def block_count(self) -> int:
        """How many blocks the draws come in."""
        return -(-self.draws // self.block_size)

    def every_block(self, first: int = 0, step: int = 1) -> Iterator[Block]:
        """The blocks whose numbers are first, first + step and so on."""
        size = self.block_size
        for number in range(first, self.block_count, step):
            yield Block(self.seed, number, min(size, self.draws - number * size))

    def draw(self, block: Block) -> Array:
        """The block's networks, as (draws, normals) on the host. Any directions follow them."""
        layout = self.network.normals, self.network.tables, self.dtype
        normals = block.networks(*layout)
        if not self._tangent:
            return normals
        return np.hstack([normals, block.networks(*layout, directions=True)])

    def at_home(self, values: Array) -> Any:
        """The values, where the inputs were given. Refuses them if they have overflowed."""
        if not self.xp.isfinite(values).all():
            raise InputError(
                f"the finite networks overflow {self.dtype}. Bring the inputs and variances nearer "
                "to 1"
            )
        return values if self.home is self.xp else devices.on_host(values)
