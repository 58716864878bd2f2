"""What a headline claim changed in the model or the data, and how much that matters."""

import functools

import numpy as np

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import by
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Change, Findings
from widelimit.verify.engine.examined_networks import IMAGES, ExaminedNetwork


def percent(share: float) -> str:
    if share <= decide.ROUNDING:
        return "0%"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def listed(phrases: list[str]) -> str:
    *first, last = phrases
    return f"{', '.join(first)} and {last}" if first else last


def on_each(effects: dict[str, str]) -> str:
    """One effect for several subjects, by name. Words before a closing figure are said once."""
    parts = {name: effect.rpartition(" ") for name, effect in effects.items()}
    openings = {opening for opening, _, _ in parts.values()}
    if len(openings) > 1:
        return "; ".join(f"{effect} ({name})" for name, effect in effects.items())
    figures = [f"{figure} ({name})" for name, (_, _, figure) in parts.items()]
    return f"{openings.pop()} {listed(figures)}"


def to_run_on(
    examined: ExaminedNetwork,
    backend: str,
    finite: tuple[int, ...],
    exact: tuple[int, ...] | None = None,
) -> Findings:
    """The changes that fit a subject to the sizes of a claim's finite networks and exact checks."""
    full, changes = examined.images.shape[1:-1], []
    if finite != full:
        what = f"finite networks on inputs downsampled to {_size(finite)}"
        if examined.fitted(finite).readout != examined.readout:
            what += ", with the readout scaled to match"
        changes.append(Change(what, _effect_of_size(examined, backend, finite)))
    if exact and exact != full:
        what = f"exact checks on inputs downsampled to {_size(exact)}"
        changes.append(Change(what, _effect_of_size(examined, backend, exact)))
    if examined.added_dense:
        network, x = examined.fitted(finite).network, examined.at(finite)[:IMAGES]
        written = nngp(Network(*network.layers[:-1]), x, backend=backend, progress=False)
        extended = nngp(network, x, backend=backend, progress=False)
        moved = percent(decide.relative_difference(written, extended))
        changes.append(Change("a final dense layer added", f"it changes the kernel by {moved}"))
    return Findings(changes=changes)


def _size(pixels: tuple[int, ...]) -> str:
    return by(pixels) if len(pixels) > 1 else f"{pixels[0]} pixels"


def _effect_of_size(examined: ExaminedNetwork, backend: str, pixels: tuple[int, ...]) -> str:
    """Against the full size or, where that is beyond exact checks, the largest that they use."""
    reference = examined.large()
    if reference == pixels:
        reference = examined.smallest(max(pixels) // 2)
    if reference == pixels:
        return "not measured, since the model fits no other size within the limit of exact checks"
    moved = _correlations(examined, backend, pixels) - _correlations(examined, backend, reference)
    against = _size(reference)
    if reference != examined.images.shape[1:-1]:
        against += " (the full size is beyond exact checks)"
    return f"against {against}, the kernel's correlations move by up to {np.abs(moved).max():.2g}"


@functools.lru_cache(16)
def _correlations(examined: ExaminedNetwork, backend: str, pixels: tuple[int, ...]) -> Array:
    network, x = examined.fitted(pixels).network, examined.at(pixels)[:IMAGES]
    kernel = nngp(network, x, backend=backend, progress=False)
    scale = np.sqrt(np.diag(kernel))
    scale[scale == 0] = 1
    return np.asarray(kernel / scale[:, None] / scale)
