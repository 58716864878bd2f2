"""Choose the widths at which finite networks can show their limit."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from widelimit.kernels.model.layers import Layer
from widelimit.kernels.model.network import Network, with_layers_changed
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling.ragged import network_on
from widelimit.verify.engine.copies import first_copies
from widelimit.verify.engine.decide import FEWEST_DRAWS
from widelimit.verify.engine.network_draws import Ensembles
from widelimit.verify.engine.preconditions import shares
from widelimit.verify.engine.preconditions import widths as preconditions
from widelimit.verify.engine.preconditions.firing import Need
from widelimit.verify.engine.preconditions.fluctuation import fluctuation, fluctuation_of_diagonal
from widelimit.verify.engine.preconditions.parting import FLOAT64_RESOLUTION, KERNEL_RESOLUTION
from widelimit.verify.engine.rungs import RUNGS, SECOND_LOOK, Rung, pilot_of
from widelimit.verify.engine.undecidable import UndecidableError, blaming

_HOPELESS_WIDTH = 2**20
_DOUBLINGS = 28  # of the least width, at most
_GAUGE_WIDTH = 256  # the least of the network that shows each layer's scales, to about 4%
_GAUGE_VALUES = 2**23  # in one of its layers; large inputs get a narrower one
_GAUGE_WEIGHTS = 2**19  # beyond which it is drawn within the span
_NARROWEST_GAUGE = 32


class Ladders(Ensembles):
    """Ensembles, and the widths at which to draw them."""

    widening = 1  # a factor on the widths, for a second look
    need = Need()  # what made the last ladder wide, if a precondition did

    def ladder(
        self,
        network: Network,
        limit: Array | None = None,
        ratios: Sequence[int] = (),
        *,
        tangent: bool = False,
    ) -> list[Rung]:
        """The narrowest widths, in the given ratios, at which the expansion in 1/n can be trusted.

        At them every branch has its share of the units, enough units fire, enough tell each pair of
        inputs apart, and the kernel fluctuates little. Without the `limit`, the networks' own mean
        kernel sets the scale. With `tangent` the rungs are for the NTK, and all that holds of the
        units' slopes too.
        """
        least = self.effort.least_width
        for_shares = shares.need(network, least)
        needs = preconditions.Needs()
        rungs_from = functools.partial(_rungs, network, ratios=ratios, tangent=tangent)
        gauged = 0
        for wanted in _rising_widths(least):
            greatest = max(needs.greatest, for_shares)
            if greatest.width > _HOPELESS_WIDTH:
                raise UndecidableError(greatest.cause, greatest.advice)
            if wanted < greatest.width:
                continue
            width = shares.whole_width(network, wanted, self.effort.covariance)
            self.need = max(greatest, shares.rounding_need(width, wanted))
            if self.need.width < max(width / SECOND_LOOK, least):
                self.need = Need()  # it is not what set the width
            with blaming(self.need):
                rungs = rungs_from(width, explicit=needs.explicit)
                self.afford_pilot({rung: self.fewest(rung, 1) for rung in rungs})

            # A later layer's scale is right only once the earlier ones are wide enough.
            units = math.floor(width * shares.narrowest(network))
            if units > gauged:
                gauged = max(2 * units, _GAUGE_WIDTH)
                needs = self.needs(network, gauged, has_limit=limit is not None, tangent=tangent)
                if width < needs.greatest.width:
                    continue
            narrowest = rungs_from(width, explicit=needs.explicit)[0]
            if network_on(network, self.x, width).stays_random:  # which no width would lessen
                steady = with_layers_changed(network, _with_steady_scores)
                narrowest = dataclasses.replace(narrowest, network=steady)
            (pilot,) = self.draw({pilot_of(narrowest): 4 * FEWEST_DRAWS})
            found = max(fluctuation(pilot.kernels, limit), fluctuation_of_diagonal(pilot.tangents))
            if found <= self.effort.fluctuation:
                return rungs_from(self.widening * width, explicit=needs.explicit)
        raise UndecidableError("the networks' kernels do not settle at any width")

    def needs(
        self, network: Network, units: int, *, has_limit: bool, tangent: bool = False
    ) -> preconditions.Needs:
        """The widths that are needed, as shown by one network with about `units` in each layer.

        With `has_limit`, the inputs must also be told apart by a kernel in float64.
        """
        width = min(math.ceil(units / shares.narrowest(network)), max(units, _HOPELESS_WIDTH))
        finite = network_on(network, self.x, width)
        while len(self.x) * finite.largest_array > _GAUGE_VALUES and width > _NARROWEST_GAUGE:
            width //= 2
            finite = network_on(network, self.x, width)

        def gauge(finite: FiniteNetwork) -> preconditions.Needs:
            self._require_memory(finite, width)
            return preconditions.needs(
                network,
                finite,
                self.x,
                self.seed_for("gauge"),
                fluctuation=self.effort.fluctuation,
                tolerance=self.effort.covariance,
                resolution=KERNEL_RESOLUTION if has_limit else FLOAT64_RESOLUTION,
                tangent=tangent,
            )

        if finite.normals > _GAUGE_WEIGHTS:
            distinct = len(np.unique(first_copies(self.x, network)))  # the gauge has no copies
            found = gauge(network_on(network, self.x, width, span=distinct))
            if not found.explicit:
                return found
        return gauge(finite)

    def require_precision(self, network: Network, *, has_limit: bool) -> None:
        """The one precondition of a network with no hidden layer: that float64 holds its kernel."""
        need = self.needs(network, 1, has_limit=has_limit).greatest
        if need.width:
            raise UndecidableError(need.cause, need.advice)


def _with_steady_scores(layer: Layer) -> Layer:
    """Attention with sqrt scaling becomes that with linear scaling."""
    if "scaling" not in layer.settings():
        return layer
    return layer.from_keys(layer.type_name, layer.settings() | {"scaling": "linear"})


def _rising_widths(least: int) -> Iterator[int]:
    """`least` times 1, 3/2, 2, 3, 4, 6 and so on."""
    for doublings in range(_DOUBLINGS):
        yield least << doublings
        yield (3 * least // 2) << doublings


def _rungs(
    network: Network, width: int, ratios: Sequence[int], *, explicit: bool, tangent: bool
) -> list[Rung]:
    """From that width up. `ratios` are for a network with no branches."""
    rungs = []
    for doublings in range(RUNGS):
        doubled = width << doublings
        if ratios:
            rung = Rung(network, tuple(ratio * doubled for ratio in ratios))
        else:
            rung = Rung.of(network, doubled)
        if tangent:  # the final layer is integrated out, so more outputs would only cost normals
            rung = dataclasses.replace(rung, tangent=True, channels=1)
        rungs.append(dataclasses.replace(rung, explicit=explicit))
    return rungs
