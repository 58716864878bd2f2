"""Networks with some of their layers swapped, inside branches too. Repeats are written out."""

from collections.abc import Callable, Iterator, Sequence

from widelimit.kernels.model.layers import Labelled, Layer, walk
from widelimit.kernels.model.network import Network, unrolled

_Change = Callable[[Layer], Sequence[Layer]]


def without_repeats(network: Network) -> Network:
    """The same network, with each pass of a repeat written out."""
    return changed_on_pixels(network, lambda layer: [layer])


def changed_on_pixels(network: Network, change: _Change) -> Network:
    """The network with `change` giving the layers in place of each that sees pixels.

    Those are the layers up to the first readout on each path, and that readout. They are visited
    in the order in which they run.
    """
    return Network(*_changed(unrolled(network), change, sees_pixels=True))


def _changed(layers: Sequence[Labelled], change: _Change, *, sees_pixels: bool) -> list[Layer]:
    found: list[Layer] = []
    for labelled in layers:
        inner = [_changed(branch, change, sees_pixels=sees_pixels) for branch in labelled.branches]
        layer = labelled.layer.with_inner(inner)
        found += change(layer) if sees_pixels else [layer]
        sees_pixels = sees_pixels and not _reads_out(labelled)
    return found


def on_pixels(layers: Sequence[Labelled]) -> Iterator[Labelled]:
    """The layers that `changed_on_pixels` visits."""
    for labelled in layers:
        for branch in labelled.branches:
            yield from on_pixels(branch)
        yield labelled
        if _reads_out(labelled):
            return


def up_to_a_readout(layers: Sequence[Labelled]) -> list[Layer]:
    """The layers that lead to the first readout. If that is in a branch, they follow the branch."""
    found: list[Layer] = []
    for labelled in layers:
        if _reads_out(labelled):
            first_branch = labelled.branches[0] if labelled.branches else ()
            return [*found, *up_to_a_readout(first_branch)]
        found.append(labelled.layer)
    return found


def _reads_out(labelled: Labelled) -> bool:
    return any(inner.layer.is_readout for inner in walk([labelled]))
