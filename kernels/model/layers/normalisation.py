"""Layers that divide by a statistic of their own input."""

from dataclasses import dataclass, field

from widelimit.kernels.model.layers.declaration import OMITTED_AT_DEFAULT, Layer, Site, register
from widelimit.kernels.model.layers.trials import Switch, Trials
from widelimit.kernels.model.primitives import Normalised, Opaque, Value
from widelimit.kernels.support.errors import one_of

__all__ = ["BatchNorm", "LayerNorm"]


@register("layer_norm")
@dataclass(frozen=True, repr=False)
class LayerNorm(Layer):
    """K[a, a'] -> K[a, a'] / sqrt(q[a] q'[a']), where q is each input's variance.

    It has no learned scale or shift.

    Args:
        over: With "channels", q[a] is the variance at the pixel a. With "all", the statistics are
            over channels and pixels, and q is the mean of those variances.
    """

    trials = Trials(
        {"over": Switch("all")}, follows="gaussian", polynomial=False, couples_channels=True
    )

    over: str = field(default="channels", metadata=OMITTED_AT_DEFAULT)

    def __post_init__(self) -> None:
        self._store(over=one_of("value of over", self.over, ("channels", "all")))

    def build(self, site: Site) -> Value:
        return Normalised(site.label, (site.source,), over_pixels=self.over == "all")


@register("batch_norm")
@dataclass(frozen=True, repr=False)
class BatchNorm(Layer):
    """z -> (z - mean) / sd in each channel, over all the inputs that are given and their pixels.

    It has no learned scale or shift, and no exact kernel: use `monte_carlo`. The kernel of two
    inputs depends on which others are given with them.
    """

    trials = Trials(
        follows="wide",
        keeps_gaussian=False,
        polynomial=False,
        only_by_name=True,
        written_by_hand=True,
    )

    @property
    def couples_inputs(self) -> bool:
        return True

    def build(self, site: Site) -> Value:
        return Opaque(
            site.label,
            (site.source,),
            "batch norm has no exact kernel. Estimate it with widelimit.monte_carlo(net, x, "
            "width=..., draws=..., seed=..., kernel=...), or use layer_norm",
        )
