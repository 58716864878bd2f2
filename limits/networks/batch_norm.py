"""The finite batch norm, whose statistics are over all the inputs, even if their shapes differ."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.pointwise import standardised
from widelimit.limits.networks.steps import Place, RunState, Shape, Step, meaning

Result = TypeVar("Result")

_INPUTS_AND_PIXELS = 1, 2


@meaning(nn.BatchNorm)
def batch_norm(layer: nn.BatchNorm, place: Place) -> tuple[Step, Shape]:
    """z -> (z - mean z) / sd z in each channel. A channel that is constant becomes 0."""
    label = place.labelled.label
    place.assembly.batch_norms[label] = place.shape

    def step(y: Array, run: RunState) -> Array:
        if run.batch is None:
            return _normalised(label, y, run)
        return run.batch.result_of(label, y, run)

    return step, place.shape


def _normalised(label: str, y: Array, run: RunState) -> Array:
    if run.probe:
        run.probe.spreads[label] = float(abs(y - y[:, :1, :1]).max())
        if run.probe.batches is not None:
            run.probe.batches[label] = y
    return standardised(y, _INPUTS_AND_PIXELS, run)


class _Waiting(Exception):
    """A pass has come to a batch norm whose statistics need the other passes."""


class WholeBatch:
    """One group's part in a batch. It keeps what each batch norm has given that group."""

    def __init__(self) -> None:
        self.results: dict[str, Array] = {}
        self.waiting: tuple[str, Array, RunState] | None = None

    def result_of(self, label: str, y: Array, run: RunState) -> Array:
        """What that batch norm makes of `y`. If that is not yet known, the pass ends here."""
        if label in self.results:
            return self.results[label]
        self.waiting = label, y, run
        raise _Waiting


def together(passes: Sequence[Callable[[WholeBatch], Result]]) -> list[Result]:
    """Run the same networks on groups of inputs, which their batch norms take as one batch.

    Every pass runs up to the first batch norm, then afresh up to the second, and so on.
    """
    groups = [WholeBatch() for _ in passes]
    while True:
        results = []
        for one_pass, group in zip(passes, groups, strict=True):
            group.waiting = None
            with contextlib.suppress(_Waiting):
                results.append(one_pass(group))
        waiting = [group.waiting for group in groups if group.waiting]
        if not waiting:
            return results
        label, _, run = waiting[0]
        normalised = _as_one_batch(label, [y for _, y, _ in waiting], run)
        for group, own in zip(groups, normalised, strict=True):
            group.results[label] = own


def _as_one_batch(label: str, parts: list[Array], run: RunState) -> list[Array]:
    """They are joined as the pixels of one input, and of its slopes in a tangent pass."""
    halves = 1 if run.direction is None else 2
    flat = [y.reshape(len(y), halves, -1, y.shape[3]) for y in parts]
    joined = _normalised(label, devices.of(*parts).concatenate(flat, axis=2), run)
    stops = np.cumsum([each.shape[2] for each in flat]).tolist()
    spans = zip([0, *stops[:-1]], stops, parts, strict=True)
    return [joined[:, :, start:stop].reshape(y.shape) for start, stop, y in spans]
