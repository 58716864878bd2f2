"""A network as a program: the values that its layers build, in the order in which they run."""

from collections.abc import Sequence
from dataclasses import dataclass

from widelimit.kernels.model.layers.declaration import Labelled, Layer, Site
from widelimit.kernels.model.primitives import Input, Value


@dataclass(frozen=True, eq=False)
class Built:
    """One layer of the program, with what it read and what it made."""

    layer: Layer
    site: Site
    output: Value


class Program:
    """`values` has every value after those that it reads, from `input` to `output`."""

    def __init__(self, layers: Sequence[Labelled]) -> None:
        self.input = Input("the input", ())
        self.layers: list[Built] = []
        self.output = self._build(layers, self.input)
        self.values = in_order([built.output for built in self.layers])

    def _build(self, layers: Sequence[Labelled], value: Value) -> Value:
        for label, layer, branches in layers:
            ends = tuple(self._build(branch, value) for branch in branches)
            site = Site(label, value, ends)
            value = layer.build(site)
            self.layers.append(Built(layer, site, value))
        return value


def in_order(wanted: Sequence[Value]) -> list[Value]:
    """These values and all that they read, each after its sources. It uses no recursion."""
    ordered: dict[Value, None] = {}
    waiting = list(reversed(wanted))
    while waiting:
        missing = [source for source in waiting[-1].sources if source not in ordered]
        if missing:
            waiting += reversed(missing)
        else:
            ordered[waiting.pop()] = None
    return list(ordered)
