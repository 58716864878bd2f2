"""The standard parameterisation, in which the weights themselves are trained.

A layer then adds fan-in times the covariance that reaches it to the NTK, and 1 for a bias. The
fan-in is that of a network of some nominal width (Sohl-Dickstein et al. 2020).
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeAlias

from widelimit.kernels.model.primitives import (
    Blocks,
    Embedding,
    Flattened,
    Recurrence,
    Sizes,
    Value,
    Weights,
)
from widelimit.kernels.model.program import Program
from widelimit.kernels.model.widths import (
    makes_channels,
    relative_widths,
    require_one_shape_for_ties,
)
from widelimit.kernels.support.errors import InputError, shown

NominalWidth: TypeAlias = int | tuple[int, ...]
FanIns: TypeAlias = Mapping[object, Fraction]  # by the identity of the weights


def fan_ins(
    program: Program, shapes: Mapping[Value, Sizes], input_channels: int, width: NominalWidth
) -> FanIns:
    """How many numbers each unit reads. `width` is one number, or one for each hidden layer."""
    relative = relative_widths(program)
    made = _made_channels(program, relative, width)
    channels: dict[Value, Fraction] = {program.input: Fraction(input_channels)}
    found = {}
    for value in program.values[1:]:
        before = [channels[source] for source in value.sources]
        if isinstance(value, Embedding | Recurrence):
            found[value.identity] = before[0] if isinstance(value, Recurrence) else Fraction(0)
            channels[value] = before[0]
        elif isinstance(value, Weights):
            found[value.identity] = before[0] * (value.filter.positions if value.filter else 1)
            channels[value] = made[value]
        elif isinstance(value, Flattened):
            channels[value] = before[0] * math.prod(shapes[value.source])
        elif isinstance(value, Blocks):
            channels[value] = sum(before, Fraction(0))
        else:
            channels[value] = before[0]
        if len(before) > 1:
            _require_proportions(value, channels, relative)
    require_one_shape_for_ties(program, channels, "with these widths it takes", "channels")
    return found


def _made_channels(
    program: Program, relative: Mapping[Value, Fraction], width: NominalWidth
) -> dict[Value, Fraction]:
    weights = [value for value in program.values if makes_channels(value)]
    if isinstance(width, int):
        return {value: relative[value] * width for value in weights}
    last = program.output
    ends_in_dense = isinstance(last, Weights) and last.filter is None
    if isinstance(last, Weights):  # one that is tied to a hidden layer is as wide as that
        identities = [value.identity for value in program.values if isinstance(value, Weights)]
        ends_in_dense &= identities.count(last.identity) == 1
    outputs = [1] if ends_in_dense else []
    if len(width) + len(outputs) != len(weights):
        raise InputError(
            f"width must be one number, or one for each of the {len(weights) - len(outputs)} "
            f"hidden layers (those with weights, except a final dense layer); got "
            f"{shown(list(width))}"
        )
    return dict(zip(weights, map(Fraction, [*width, *outputs]), strict=True))


def _require_proportions(
    join: Value, channels: Mapping[Value, Fraction], relative: Mapping[Value, Fraction]
) -> None:
    """Listed widths in other proportions would be those of another network."""
    rounding = 0
    advice = "Give one width"
    if isinstance(join, Blocks):
        rounding = 1
        advice += ", or give shares"
    for number, source in enumerate(join.sources, 1):
        needed = channels[join] * relative[source] / relative[join]
        if abs(channels[source] - needed) > rounding:
            raise InputError(
                f"{join.label}: with these widths, branch {number} has {float(channels[source]):g} "
                f"channels where it needs {float(needed):g}. {advice}"
            )
