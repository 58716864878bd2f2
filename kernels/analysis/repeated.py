"""Read layers as a `Block`, if all that one repeat hands to the next is a covariance."""

import re
from collections.abc import Sequence
from typing import Any

from widelimit.kernels.analysis import block
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model import primitives
from widelimit.kernels.model.layers.declaration import Layer, count_layers, walk, written_out
from widelimit.kernels.model.network import Network, program_of, require_numbers
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.model.program import in_order
from widelimit.kernels.recursion import equations
from widelimit.kernels.recursion.channel_laws import Laws, Rescaled
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.support.errors import InputError, shown
from widelimit.kernels.support.formulas.rules import k11, k12, k22, other

MAX_EQUATIONS = 2000
_BY_NNGP = "Follow the depth with nngp, on a Repeat of the block"


def layers_in(given: Any) -> Sequence[Layer] | None:
    """Those of a list, a network or a single layer. An activation on its own is no block."""
    if isinstance(given, Network):
        return given.layers
    if isinstance(given, list | tuple):
        return given
    if isinstance(given, Layer) and not hasattr(given, "function"):
        return [given]
    return None


def block_of(layers: Sequence[Layer]) -> block.Block:
    """The block acts on the output of a dense layer, which stands for the repeats before it."""
    if not layers:
        raise InputError("the block has no layers")
    for given in layers:
        if not isinstance(given, Layer):
            raise InputError(f"a block is a list of layers, such as Dense(); got {shown(given)}")
    count_layers(layers)
    for label, layer, _ in walk(tuple(written_out(layers))):
        if layer.needs_pixels or layer.pixel_axes or layer.is_readout:
            raise InputError(
                f"{label} acts on pixels, and a block is of layers on vectors. For a conv, put "
                "dense in its place: with circular padding, the two have the same fixed point"
            )
    try:
        _require_ties_unseen(layers)
        return _read(Network(nn.Dense(), *layers, nn.Dense()))
    except InputError as error:

        def in_the_block(number: re.Match[str]) -> str:
            """The error counts that dense layer, and perhaps a whole repeat."""
            return str((int(number[0]) - 2) % len(layers) + 1)

        raise InputError(re.sub(r"(?<=layer )\d+", in_the_block, str(error))) from None


def _require_ties_unseen(layers: Sequence[Layer]) -> None:
    """A tie changes no kernel, unless two uses of it meet, in one repeat or in two in a row."""
    if all(layer.tied_to is None for _, layer, _ in walk(tuple(written_out(layers)))):
        return
    for equation in Recursion(Network(nn.Dense(), *layers, *layers, nn.Dense())).equations:
        if equation.weights and not equation.is_own:
            raise InputError(
                f"{equation.weights.label} shares its weights with a use that it is joined to, so "
                "a repeat needs the covariances between them, and no map takes one repeat to the "
                f"next. {_BY_NNGP}"
            )


def _read(network: Network) -> block.Block:
    require_numbers(network)
    for value in program_of(network).values:
        if isinstance(value, primitives.Masked):
            raise InputError(
                f"{value.label} parts even equal inputs, so chi has no meaning. {_BY_NNGP}"
            )
    recursion = Recursion(network)
    _, first, *inner, last = recursion.equations
    if len(inner) > MAX_EQUATIONS:
        raise InputError(
            f"the block has {len(inner):,} equations; the limit is {MAX_EQUATIONS:,}. Give only "
            "the layers that repeat"
        )
    _require_same_law(first.values[0], last.values[0].source)

    numbers = {equation: number for number, equation in enumerate([first, *inner])}
    return block.Block("the block", [_as_scalar(equation, numbers) for equation in inner])


def _require_same_law(source: Value, output: Value) -> None:
    """The next repeat gets the output, where this one had a Gaussian. It must not tell."""
    laws = Laws()
    values = in_order([source, output])
    for value in values:
        laws.add(value)
    given = laws[output]
    for value in values:
        if value is source or laws.are_independent(value, source):
            continue
        if isinstance(value, primitives.Blocks):
            raise InputError(
                f"{value.label} keeps the block's input among its channels, so no two repeats are "
                f"alike. {_BY_NNGP}"
            )
        is_activation = isinstance(value, primitives.Pointwise)
        if is_activation and (given.not_gaussian or given.in_blocks):
            raise _depends_on_law(value, "Gaussian input", given.not_gaussian or output.label)
        meets_a_mean = len(value.sources) > 1 and laws[value].not_centred
        reads_mean = meets_a_mean or isinstance(value, Rescaled | primitives.Multiplied)
        if reads_mean and given.not_centred:
            raise _depends_on_law(value, "an input of mean 0", given.not_centred)


def _depends_on_law(value: Value, need: str, cause: object) -> InputError:
    return InputError(
        f"{value.label} needs {need}, but in the next repeat it follows {cause}. Start the block, "
        "or end each of its branches, with a dense layer"
    )


def _as_scalar(
    equation: equations.Equation, numbers: dict[equations.Equation, int]
) -> block.Equation:
    read = {
        s: numbers[operand] for s, operand in zip((k12, other), equation.operands, strict=False)
    }
    for symbol, moment in zip((k11, k22), equation.moments, strict=True):
        if isinstance(moment, equations.PixelAverage):  # of the one pixel that a vector is
            (moment,) = moment.of
        if isinstance(moment, equations.Variance):
            read[symbol] = numbers[moment.equation]
        elif moment is not None:
            raise _correlated(equation)
    if equation.functions and not equation.is_own:
        raise _correlated(equation)
    function = equation.functions[0] if equation.functions else None
    return block.Equation(equation.rule, read, equation.numbers(), function)


def _correlated(equation: equations.Equation) -> InputError:
    return InputError(
        f"{equation.label} joins the output of an activation to a branch that is correlated with "
        "it, or has a mean too. End that activation's branch with a dense layer"
    )
