"""A network's program as the stages of the 1/n theory, with the entries that its output needs.

Given the layers before, the channels of some weights are independent and Gaussian. A stage has the
second moments of one such channel, for each pair of pixels. Only `Measured` has the mean over the n
channels that the network really has, and so it alone adds noise.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import sympy as sp

from widelimit.kernels.corrections import pixel_pairs
from widelimit.kernels.corrections.pixel_pairs import AffineMap, PairStep
from widelimit.kernels.model import primitives
from widelimit.kernels.model.primitives import FixedMap, Sizes, Value
from widelimit.kernels.model.program import in_order
from widelimit.kernels.recursion.channel_laws import Laws, Rescaled
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.support.arrays import Array

Steps: TypeAlias = Mapping[Value, Sequence[PairStep]]


@dataclass(eq=False, repr=False)
class Stage:
    """On its own, it is the input.

    Attributes:
        entries: The pairs of pixels whose fluctuations reach the output, as a d + b.
        has_mean: Whether the mean of a channel can differ from 0, and matters to a later stage.
    """

    label: str
    sources: "tuple[Stage, ...]"
    shape: Sizes
    entries: Array = field(init=False, default_factory=lambda: np.zeros(0, int))
    has_mean: bool = field(init=False, default=False)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, repr=False)
class Measured(Stage):
    """The mean over the source's n channels."""


@dataclass(eq=False, repr=False)
class Affine(Stage):
    """`linear` are the parts of the `maps` that lead from the source's entries `reads`."""

    maps: Sequence[AffineMap]
    linear: list[Any] = field(init=False, default_factory=list)
    reads: Array = field(init=False)


@dataclass(eq=False, repr=False)
class Hidden(Affine):
    """New Gaussian channels, whose covariance is affine in what was measured."""


@dataclass(eq=False, repr=False)
class Positions(Hidden):
    """A position embedding. It has the width of the layer that it is added to."""


@dataclass(eq=False, repr=False)
class Mixed(Affine):
    """A linear map over the pixels of each channel."""

    pixel_map: FixedMap


@dataclass(eq=False, repr=False)
class Summed(Stage):
    """A multiple of one source, or a sum of two that are independent."""

    factors: Sequence[float]


@dataclass(eq=False, repr=False)
class Activated(Stage):
    """A function of a Gaussian source."""

    function: sp.Expr


@dataclass(eq=False, repr=False)
class Normalised(Stage):
    """The first source less its mean, over its standard deviation. The second measures those."""

    over_pixels: bool


@dataclass(eq=False, repr=False)
class Stream:
    """The hidden layers that sums have joined channel by channel, and the stages on those channels.

    Channel i of all of them is one random vector, and the n vectors are the stream's noise.
    """

    stages: list[Stage]

    @property
    def hidden(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Hidden)]

    @property
    def measured(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage, Measured)]

    @property
    def drawn(self) -> list[Stage]:
        """The independent Gaussian stages to integrate over. Pooling leaves fewer dimensions."""
        if len(self.hidden) > 1 or len(self.measured) > 1:
            return self.hidden
        gaussian = self.stages[0]
        for stage in self.stages[1:]:
            if not isinstance(stage, Mixed | Summed):
                break
            gaussian = stage
        return [gaussian]

    @property
    def is_bivariate(self) -> bool:
        """Whether a channel is a function of one unit for each input, and is measured once."""
        return len(self.hidden) == len(self.measured) == 1 and self.drawn[0].pixels == 1

    @property
    def dimension(self) -> int:
        """Of one channel's normals, for a pair of inputs."""
        return sum(2 * stage.pixels for stage in self.drawn)


def steps_on(recursion: Recursion, shapes: Mapping[Value, Sizes]) -> Steps:
    """For each value with an equation over pixels or an expectation. Nothing large is built yet."""
    return {
        equation.values[0]: pixel_pairs.steps_of(equation, shapes)
        for equation in recursion.equations[1:]
        if equation.reads or equation.weights or equation.functions
    }


def stages_of(recursion: Recursion, shapes: Mapping[Value, Sizes], steps: Steps) -> list[Stage]:
    """Each after its sources, from the input to the network's kernel."""
    reader = _Reader(shapes, steps)
    output = recursion.result.values[0]
    last = recursion.program.output
    ends_in_dense = isinstance(last, primitives.Weights) and last.filter is None
    needed = set(in_order([output]))
    for value in recursion.values:
        if value in needed:
            reader.read(value, is_hidden=not (ends_in_dense and value is output))
    if not ends_in_dense:
        reader.add_affine(Affine, output.label, output, (), ())
    _note_what_reaches_the_output(reader.stages)
    return reader.stages


def streams_of(stages: Sequence[Stage]) -> list[Stream]:
    """Every hidden layer is in one."""
    streams: dict[Stage, Stream] = {}
    for stage in stages:
        if isinstance(stage, Hidden):
            streams[stage] = Stream([])
        elif type(stage) is not Affine and stage.sources and stage.sources[0] in streams:
            first, last = streams[stage.sources[0]], streams[stage.sources[-1]]
            if last is not first:
                streams.update(dict.fromkeys(last.stages, first))
                first.stages += last.stages
            streams[stage] = first
        else:
            continue
        streams[stage].stages.append(stage)
    rank = {stage: number for number, stage in enumerate(stages)}
    found = list(dict.fromkeys(streams.values()))
    for stream in found:
        stream.stages.sort(key=rank.__getitem__)
    return found


class _Reader:
    def __init__(self, shapes: Mapping[Value, Sizes], steps: Steps) -> None:
        self._shapes = shapes
        self._steps = steps
        self._laws = Laws()
        self._made: dict[Value, Stage] = {}
        self._measured: dict[Stage, Stage] = {}
        # A flatten only renames units, so its sum over pixels waits until they are measured.
        self._traces: dict[Value, Sequence[PairStep]] = {}
        self.stages: list[Stage] = []

    def read(self, value: Value, is_hidden: bool) -> None:
        self._laws.add(value)
        if isinstance(value, primitives.Weights):
            kind = Hidden if is_hidden else Affine
            if isinstance(value, primitives.Embedding):
                kind = Positions
            steps, shape = self._steps[value], self._shapes[value]
            self._made[value] = self.add_affine(kind, value.label, value.source, steps, shape)
        elif isinstance(value, primitives.Flattened):
            self._made[value] = self._made[value.source]
            self._traces[value] = self._steps[value]
        else:
            if value.sources and value.sources[0] in self._traces:
                self._traces[value] = self._traces[value.source]
            self._made[value] = self._on_the_same_channels(value)
            self.stages.append(self._made[value])

    def add_affine(
        self, kind: type[Affine], label: str, source: Value, steps: Iterable[PairStep], shape: Sizes
    ) -> Stage:
        maps = [*map(pixel_pairs.affine_map, (*self._traces.get(source, ()), *steps))]
        measured = self._measure(self._made[source])
        self.stages.append(kind(label, (measured,), shape, maps))
        return self.stages[-1]

    def _measure(self, stage: Stage) -> Stage:
        if stage not in self._measured:
            self._measured[stage] = Measured(stage.label, (stage,), stage.shape)
            self.stages.append(self._measured[stage])
        return self._measured[stage]

    def _on_the_same_channels(self, value: Value) -> Stage:
        label = value.label
        sources = tuple(self._made[source] for source in value.sources)
        stage: Stage
        match value:
            case primitives.Mix():
                assert isinstance(value.pixel_map, FixedMap)
                maps = [*map(pixel_pairs.affine_map, self._steps[value])]
                stage = Mixed(label, sources, self._shapes[value], maps, value.pixel_map)
            case primitives.Combination():
                stage = Summed(label, sources, sources[0].shape, [*map(float, value.factors)])
            case primitives.Pointwise():
                stage = Activated(label, sources, sources[0].shape, value.function)
                stage.has_mean = self._laws[value].not_centred is not None
            case Rescaled():
                measured = self._measure(sources[0])
                over_pixels = value.over_pixels or value in self._traces
                stage = Normalised(label, (*sources, measured), measured.shape, over_pixels)
                stage.has_mean = measured.has_mean = True
            case _:
                stage = Stage(label, (), self._shapes[value])
        stage.has_mean |= any(source.has_mean for source in sources)
        return stage


def _note_what_reaches_the_output(stages: Sequence[Stage]) -> None:
    stages[-1].entries = np.zeros(1, int)
    means_read: set[Stage] = set()
    for stage in reversed(stages):
        stage.has_mean &= stage in means_read
        multiplies_means = len(stage.sources) == 2 and all(s.has_mean for s in stage.sources)
        if stage.has_mean or multiplies_means or isinstance(stage, Activated | Normalised):
            means_read.update(stage.sources)
        reads = _reads(stage)
        for source in stage.sources:
            source.entries = np.union1d(source.entries, reads)


def _reads(stage: Stage) -> Array:
    """The entries of its sources that a stage's own depend on."""
    entries = stage.entries
    if isinstance(stage, Affine):
        for whole in reversed(stage.maps):
            rows = whole.matrix[entries]
            entries = np.unique(rows.indices).astype(int)
            stage.linear.insert(0, rows[:, entries])
        stage.reads = entries
    elif isinstance(stage, Activated | Normalised):
        pixels = np.concatenate(np.divmod(entries, stage.pixels))
        if isinstance(stage, Normalised) and stage.over_pixels:
            pixels = np.arange(stage.pixels)
        entries = np.union1d(entries, pixels * (stage.pixels + 1))
    return entries
