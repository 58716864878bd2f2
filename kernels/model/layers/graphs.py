"""Layers for graphs, whose nodes are the pixels."""

from dataclasses import dataclass

from widelimit.kernels.model.layers import arguments
from widelimit.kernels.model.layers.declaration import Layer, Site, register
from widelimit.kernels.model.layers.trials import EachOf, Trials
from widelimit.kernels.model.primitives import Mix, Neighbours, Value
from widelimit.kernels.support.errors import one_of

__all__ = ["Aggregate"]

_NORMALIZATIONS = ("none", "mean", "symmetric")


@register("aggregate")
@dataclass(frozen=True, kw_only=True, repr=False)
class Aggregate(Layer):
    """K -> A K A', where each input's A sums over the neighbours of each node in its `Graph`.

    Args:
        self_loops: Whether the identity is added to the adjacency, so that each node is its own
            neighbour. A loop that the graph already has then counts twice.
        normalize: "none"; "mean" for D^-1 A; or "symmetric" for D^-1/2 A D^-1/2. The degrees D
            are the sums of the rows, with the self loops. Where one is 0, so is its inverse.
    """

    trials = Trials(
        {"self_loops": EachOf((True, False)), "normalize": EachOf(_NORMALIZATIONS)},
        amplifies=True,
        only_by_name=True,
    )

    self_loops: bool = True
    normalize: str = "none"

    def __post_init__(self) -> None:
        self._store(
            self_loops=arguments.flag("self_loops", self.self_loops),
            normalize=one_of("value of normalize", self.normalize, _NORMALIZATIONS),
        )

    @property
    def pixel_axes(self) -> int:
        return 1

    @property
    def needs_graphs(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Mix(site.label, (site.source,), Neighbours(self.self_loops, self.normalize))
