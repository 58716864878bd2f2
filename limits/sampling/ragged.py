"""One finite network on inputs of several shapes, which looks like a network on one shape.

Every array that it shows has as many pixels for each input: a smaller input's are repeated in
turn. So whatever holds of a pair of pixels, as each control variate does, still holds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from widelimit.kernels.model.inputs import by_shape, shapes_of
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.batch_norm import WholeBatch, together
from widelimit.limits.networks.finite import FiniteNetwork, Pass, Width, on_every_shape
from widelimit.limits.networks.steps import Observer, Probe, SlopeObserver, Watcher


def network_on(
    net: Network, x: Array, width: Width, outputs: int = 1, span: int | None = None
) -> FiniteNetwork:
    """The finite network for these checked inputs. If their shapes differ it has no `span`."""
    shapes = shapes_of(x)
    if len(shapes) > 1:
        return RaggedNetwork(net, shapes, width, outputs)
    return FiniteNetwork(net, shapes[0], width, outputs, span)


def row_counts(net: Network, x: Array) -> Array:
    """How many rows of the kernel each input has. A network that does not fit is refused."""
    counts = np.empty(len(x), int)
    networks = on_every_shape(net, shapes_of(x), 1)
    for (indices, _), network in zip(by_shape(x), networks, strict=True):
        counts[indices] = network.rows_per_input
    return counts


def own_rows(counts: Array, places: Array) -> Array:
    """Of a network's rows, those that repeat no other, for the inputs at these `places`."""
    return np.concatenate([counts.max() * at + np.arange(counts[at]) for at in places])


def repeated_rows(counts: Array) -> Array:
    """For each of a network's rows, the row of the true kernel that it equals."""
    starts = np.cumsum(counts) - counts
    return np.asarray(starts[:, None] + np.arange(counts.max()) % counts[:, None]).ravel()


class RaggedNetwork(FiniteNetwork):
    """Its attributes are those on the largest of `shapes`, and its passes take all of them."""

    def __init__(
        self, net: Network, shapes: list[tuple[int, ...]], width: Width, outputs: int = 1
    ) -> None:
        self._on = dict(zip(shapes, on_every_shape(net, shapes, width, outputs), strict=True))
        shape, largest = max(
            self._on.items(), key=lambda item: (item[1].rows_per_input, item[1].largest_array)
        )
        super().__init__(net, shape, width, outputs, positions=largest.positions)

    def forward(
        self,
        x: Array,
        normals: Array,
        observe: Observer | None = None,
        first: int | Array = 0,
        watch: Watcher | None = None,
        probe: Probe | None = None,
        batch: WholeBatch | None = None,
    ) -> Pass:
        def one_group(indices: Array, batch: WholeBatch) -> list[Any]:
            observed, watched = _Calls(observe), _Calls(watch)
            found = self._on[x[indices[0]].shape].forward(
                x[indices], normals, observed.note, first + indices, watched.note, probe, batch
            )
            return [found, observed, watched]

        (found,) = self._on_each_group(one_group, x)
        return found

    def tangent_pass(
        self,
        x: Array,
        normals: Array,
        direction: Array,
        observe: SlopeObserver | None = None,
        first: int | Array = 0,
        batch: WholeBatch | None = None,
    ) -> tuple[Pass, Pass]:
        def one_group(indices: Array, batch: WholeBatch) -> list[Any]:
            observed = _Calls(observe)
            found = self._on[x[indices[0]].shape].tangent_pass(
                x[indices], normals, direction, observed.note, first + indices, batch
            )
            return [*found, observed]

        values, slopes = self._on_each_group(one_group, x)
        return values, slopes

    def _on_each_group(
        self, one_group: Callable[[Array, WholeBatch], list[Any]], x: Array
    ) -> list[Pass]:
        """The passes that the groups give, each joined. Their `_Calls` are made, joined too."""
        groups = [indices for indices, _ in by_shape(x)]
        results = together([functools.partial(one_group, indices) for indices in groups])
        passes = []
        for parts in zip(*results, strict=True):
            if isinstance(parts[0], Pass):
                fields = zip(*parts, strict=True)
                passes.append(Pass(*(_joined_rows(field, groups) for field in fields)))
            else:
                _call_once(parts, groups)
        return passes


class _Calls:
    """Stands in for an observer, if there is one, and keeps the arguments of each call."""

    def __init__(self, observer: Callable[..., None] | None) -> None:
        self.observer = observer
        self.arguments: list[tuple[Any, ...]] = []
        self.note = None if observer is None else self._keep

    def _keep(self, *given: Any) -> None:
        """Arrays are copied, since a layer may go on to change them in place."""
        self.arguments.append(tuple(each.copy() if _is_array(each) else each for each in given))


def _is_array(argument: object) -> bool:
    return hasattr(argument, "ndim")


def _call_once(calls: Sequence[_Calls], groups: list[Array]) -> None:
    """The groups make the same calls, but for their arrays."""
    observer = calls[0].observer
    for one_call in zip(*(each.arguments for each in calls), strict=True):
        assert observer is not None
        by_argument = zip(*one_call, strict=True)
        observer(*(_joined(p, groups) if _is_array(p[0]) else p[0] for p in by_argument))


def _joined(parts: Sequence[Array], groups: list[Array]) -> Array:
    """Each part is (draws, inputs, pixels, channels), perhaps with its slopes among the inputs."""
    xp = devices.of(*parts)
    draws, rows, _, channels = parts[0].shape
    halves = rows // len(groups[0])
    pixels = xp.arange(max(part.shape[2] for part in parts))
    shape = draws, halves, sum(map(len, groups)), len(pixels), channels
    whole: Array = xp.empty(shape, parts[0].dtype)
    for part, indices in zip(parts, groups, strict=True):
        repeated = xp.take(part, pixels % part.shape[2], 2)
        whole[:, :, xp.asarray(indices)] = repeated.reshape(draws, halves, -1, *shape[3:])
    return whole.reshape(draws, -1, *shape[3:])


def _joined_rows(parts: Sequence[Array], groups: list[Array]) -> Array:
    """Each part is (draws, rows, columns)."""
    by_input = [
        part.reshape(len(part), len(indices), -1, part.shape[2])
        for part, indices in zip(parts, groups, strict=True)
    ]
    whole = _joined(by_input, groups)
    return whole.reshape(len(whole), -1, whole.shape[3])
