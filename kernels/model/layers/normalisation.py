"""Layers that divide by a statistic of their own input."""

from dataclasses import dataclass, field

from widelimit.kernels.model.layers.declaration import OMITTED_AT_DEFAULT, Layer, Site, register
from widelimit.kernels.model.layers.trials import Switch, Trials
from widelimit.kernels.model.primitives import Normalised, Value
from widelimit.kernels.support.errors import one_of

__all__ = ["LayerNorm"]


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
