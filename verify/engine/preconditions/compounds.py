"""How many units it takes where activations and products meet with no weights between them.

`firing` probes an activation on a Gaussian input, which these do not have. A function of one
Gaussian value, such as two activations in a row or z sigmoid(z), is probed as a whole. The rarities
of independent factors multiply. Any other activation is judged by the units that were drawn, and
after a product also on an input whose tails are as heavy as the product's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from widelimit.kernels.model import primitives
from widelimit.kernels.model.primitives import Combination, Multiplied, Pointwise, Value
from widelimit.kernels.model.program import Program
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.slopes import ActivationFunction
from widelimit.verify.engine.preconditions import responses
from widelimit.verify.engine.preconditions.firing import GaugedActivation, Need, for_rarity

_GAUSSIAN_RARITY = 3
_MOST_FACTORS = 32  # more have tails that no width could show
# A flatten gives each pixel's units their own variance, but `firing` sees them as one layer.
_KEEP_GAUSSIANS = (
    Combination,
    primitives.Mix,
    primitives.Recurrence,
    primitives.Normalised,
    primitives.Flattened,
    primitives.Rows,
)


class _UnitLaw(NamedTuple):
    """What is known of one unit of a value."""

    root: Value  # it is a function of the same unit of this value, which may be itself
    is_gaussian: bool = True
    factors: int = 1  # Gaussian ones, in the longest product that leads to it
    rarity: float = _GAUSSIAN_RARITY


class Compounds:
    """What a program needs beyond its `activations`, which are in the order of running.

    Attributes:
        probes: More functions, to be judged as activations are.
        needs: The widths for the rest, at a fluctuation of 1.
    """

    def __init__(
        self, program: Program, activations: Sequence[GaugedActivation], *, each_pixel: bool
    ) -> None:
        self.probes: list[GaugedActivation] = []
        self.needs: list[Need] = []
        self._each_pixel = each_pixel
        pointwise = [value for value in program.values if isinstance(value, Pointwise)]
        self._gauged: dict[Value, GaugedActivation] = dict(zip(pointwise, activations, strict=True))
        self._laws: dict[Value, _UnitLaw] = {}
        self._steps: dict[Value, list[Value]] = {}  # for each root, the functions of it so far
        self._seen: dict[Value, Value] = {}  # for a Gaussian root, an activation of its multiple
        for value in program.values:
            self._laws[value] = self._law(value)

    def _law(self, value: Value) -> _UnitLaw:
        if isinstance(value, primitives.Weights | primitives.Input):
            return _UnitLaw(value)
        sources = [self._laws[source] for source in value.sources]
        law = _UnitLaw(
            root=value,
            is_gaussian=isinstance(value, _KEEP_GAUSSIANS) and all(s.is_gaussian for s in sources),
            factors=max(source.factors for source in sources),
            rarity=max(source.rarity for source in sources),
        )
        roots = {source.root for source in sources}
        if isinstance(value, Pointwise | Combination | Multiplied) and len(roots) == 1:
            law = law._replace(root=sources[0].root)
            self._steps.setdefault(law.root, []).append(value)

        if isinstance(value, Pointwise):
            return law._replace(rarity=self._activation(value, sources[0]))
        if isinstance(value, Multiplied):
            factors = min(sum(source.factors for source in sources), _MOST_FACTORS)
            return law._replace(factors=factors, rarity=self._product(value, law.root, sources))
        if isinstance(value, primitives.Masked):
            return law._replace(rarity=law.rarity / (1 - value.rate))
        return law

    def _activation(self, value: Pointwise, source: _UnitLaw) -> float:
        """Its rarity."""
        gauged = self._gauged[value]
        if not gauged.sds.any():
            return 1
        if source.is_gaussian:
            if self._function(value.source, source.root)(np.ones(1)).any():
                self._seen.setdefault(source.root, value)
            return gauged.rarity(each_pixel=self._each_pixel)
        if source.root in self._seen:
            return self._probe(value, source.root)

        rarity = gauged.drawn_rarity(each_pixel=self._each_pixel)
        how = f"among the units drawn, at most one in {rarity:.2g} carries the variance"
        self.needs.append(for_rarity(rarity, gauged.name, how))
        if source.factors > 1:
            # It gives the power of a standard normal the standard deviation that was gauged.
            scale = float(gauged.sds.max()) / math.sqrt(math.prod(range(1, 2 * source.factors, 2)))
            function = _AfterAPower(ActivationFunction(value.function), source.factors, scale)
            self.probes.append(
                gauged.with_function(gauged.name, function, np.ones_like(gauged.sds))
            )
        return rarity

    def _product(self, value: Value, root: Value, sources: Sequence[_UnitLaw]) -> float:
        """Its rarity."""
        if root in self._seen:
            return self._probe(value, root)
        rarity = math.prod(source.rarity for source in sources)
        if root is not value and self._laws[root].is_gaussian:  # a polynomial, at any scale
            rarity = responses.rarity(self._function(value, root), 1.0)
        how = f"about one unit in {rarity:.2g} carries the variance"
        self.needs.append(for_rarity(rarity, value.label, how))
        return rarity

    def _probe(self, value: Value, root: Value) -> float:
        """Gauge a function of `root`, at the scales of the activation that saw it. Its rarity."""
        witness = self._seen[root]
        (multiple,) = self._function(witness.source, root)(np.ones(1))
        function = replace(self._function(value, root), divisor=multiple)
        probe = self._gauged[witness].with_function(value.label, function)
        self.probes.append(probe)
        return probe.rarity(each_pixel=self._each_pixel)

    def _function(self, value: Value, root: Value) -> "_Compound":
        return _Compound(value, root, tuple(self._steps.get(root, ())))


@dataclass(frozen=True, eq=False)
class _Compound:
    """The units of `value`, as a function of `divisor` times those of `root`."""

    value: Value
    root: Value
    steps: Sequence[Value]
    divisor: float = 1

    def __call__(self, units: Array) -> Array:
        return self._units(units)[self.value]

    def slope(self, units: Array) -> Array:
        known = self._units(units)
        slopes = {self.root: np.ones_like(units) / self.divisor}
        for step in self.steps:
            if isinstance(step, Combination):
                factors = list(np.array(step.factors, float))
            elif isinstance(step, Pointwise):
                factors = [ActivationFunction(step.function).slope(known[step.source])]
            else:
                sources = [known[source] for source in step.sources]
                factors = [np.delete(sources, at, 0).prod(axis=0) for at in range(len(sources))]
            terms = zip(factors, step.sources, strict=True)
            slopes[step] = np.sum([factor * slopes[source] for factor, source in terms], axis=0)
        return slopes[self.value]

    def _units(self, units: Array) -> dict[Value, Array]:
        known = {self.root: units / self.divisor}
        for step in self.steps:
            sources = [known[source] for source in step.sources]
            if isinstance(step, Combination):
                known[step] = np.tensordot(np.array(step.factors, float), sources, 1)
            elif isinstance(step, Pointwise):
                known[step] = ActivationFunction(step.function)(sources[0])
            else:
                known[step] = np.prod(sources, axis=0)
        return known


@dataclass(frozen=True)
class _AfterAPower:
    """u -> function(scale sign(u) |u|^power).

    The power of one standard normal has tails no lighter than the product of so many.
    """

    function: ActivationFunction
    power: int
    scale: float

    def __call__(self, u: Array) -> Array:
        return self.function(self._inner(u))

    def slope(self, u: Array) -> Array:
        inner_slope = self.scale * self.power * np.abs(u) ** (self.power - 1)
        return np.asarray(self.function.slope(self._inner(u)) * inner_slope)

    def _inner(self, u: Array) -> Array:
        return np.asarray(self.scale * np.sign(u) * np.abs(u) ** self.power)
