"""What a headline claim changed in the model or the data, and how much that matters."""

import functools

import numpy as np

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.layers import Layer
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
    """One effect for several networks, by name. Words before a closing figure are said once."""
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
    """The changes that fit a network to the sizes of a claim's finite networks and exact checks."""
    full = examined.full_size
    changes = list(examined.changes)
    if finite != full:
        what = f"finite networks on inputs downsampled to {_size(finite)}"
        pairs = zip(examined.on_pixels, examined.fitted(finite).on_pixels, strict=True)
        scaled = {"the readout" if a.is_readout else a.type_name for a, b in pairs if _differ(a, b)}
        if scaled:
            what += f", with {listed(sorted(scaled))} scaled to match"
        changes.append(Change(what, _effect_of_size(examined, backend, finite)))
    if exact and exact != full:
        what = f"exact checks on inputs downsampled to {_size(exact)}"
        changes.append(Change(what, _effect_of_size(examined, backend, exact)))
    if examined.added_dense:
        network = examined.fitted(finite).network
        x = examined.at(finite)[:IMAGES]
        written = nngp(Network(*network.layers[:-1]), x, backend=backend, progress=False)
        extended = nngp(network, x, backend=backend, progress=False)
        moved = percent(decide.relative_difference(written, extended))
        changes.append(Change("a final dense layer added", f"it changes the kernel by {moved}"))
    return Findings(changes=changes)


def readouts_swapped(examined: ExaminedNetwork, new: Layer) -> list[str]:
    """The words for each swap, if `new` takes the place of every readout."""
    names = dict.fromkeys(layer.type_name for layer in examined.readouts if layer != new)
    return [f"{new.type_name} in place of {name}" for name in names]


def _differ(old: Layer, new: Layer) -> bool:
    """In their own keys, and not in the layers that they hold."""
    return not old.inner and old != new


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
    if reference != examined.full_size:
        against += " (the full size is beyond exact checks)"
    return f"against {against}, the kernel's correlations move by up to {np.abs(moved).max():.2g}"


@functools.lru_cache(16)
def _correlations(examined: ExaminedNetwork, backend: str, pixels: tuple[int, ...]) -> Array:
    network = examined.fitted(pixels).network
    x = examined.at(pixels)[:IMAGES]
    kernel = nngp(network, x, backend=backend, progress=False)
    scale = np.sqrt(np.diag(kernel))
    scale[scale == 0] = 1
    return np.asarray(kernel / scale[:, None] / scale)
