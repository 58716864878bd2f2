"""Refuse a program that has no limit, or whose pixel axes do not match.

A program that has a limit is valid even if that limit has no formula. The exact kernels refuse
those later, and finite networks run them.
"""

from dataclasses import dataclass, replace

import sympy as sp

from widelimit.kernels.model import primitives
from widelimit.kernels.model.functions.composition import composed
from widelimit.kernels.model.functions.conditions import require_kernel
from widelimit.kernels.model.primitives import Value
from widelimit.kernels.model.program import Built, Program
from widelimit.kernels.support.errors import InputError

WEIGHTS = "a dense, conv or local layer"
READOUTS = "flatten, global_avg_pool, global_sum_pool, pixel, last_step, project or keep_pixels"


@dataclass(frozen=True)
class _Units:
    """What is known of a value. A label names the layer that made it so."""

    wide: bool = False  # its channels grow with the width
    readout: str | None = None  # it has no pixel axes
    flattened: str | None = None  # its channels came from different pixels
    rows: str | None = None  # its pixels are rows of the kernel
    moved: str | None = None  # its pixels are no longer those of the input
    function: sp.Expr | None = None  # all the activations in a row that led to it


def check(program: Program) -> None:
    """Raise an InputError that names the first layer at fault."""
    known: dict[Value, _Units] = {}
    for value in program.values:
        known[value] = _after(value, [known[source] for source in value.sources])
    _check_pixel_axes(program, known)
    _check_ties(program, known)


def _after(value: Value, before: list[_Units]) -> _Units:
    if not before:
        return _Units()
    if len(before) > 1:
        return _joined(value, before)
    units = replace(before[0], function=None)
    if not units.wide:
        _check_may_act_on_input(value)
    if _moves_pixels(value):
        units = replace(units, moved=value.label)
    match value:
        case primitives.Weights():
            return replace(units, wide=True, flattened=None)
        case primitives.Pointwise():
            return replace(units, function=_after_activation(value, before[0].function))
        case primitives.Flattened() if units.rows:
            raise InputError(f"{value.label} follows {units.rows}, a readout too. Keep one of them")
        case primitives.Flattened() if not units.readout:
            return replace(units, readout=value.label, flattened=value.label)
        case primitives.Mix(pixel_map=primitives.Projection()):
            return replace(units, readout=value.label)
        case primitives.Mix(pixel_map=primitives.Neighbours()) if units.moved and not units.readout:
            raise InputError(
                f"{value.label} needs the nodes of the graph, but {units.moved} has moved them"
            )
        case primitives.Rows():
            return replace(units, readout=value.label, rows=value.label)
    return units


def _moves_pixels(value: Value) -> bool:
    """Whether it may give another number of them."""
    if isinstance(value, primitives.Weights) and (filter := value.filter):
        is_cropped = filter.padding == "valid" and filter.positions > 1
        return is_cropped or max(filter.strides) > 1
    if isinstance(value, primitives.Mix):
        return not isinstance(value.pixel_map, primitives.OwnMap)
    return isinstance(value, primitives.Opaque) and value.moves_pixels


def _check_may_act_on_input(value: Value) -> None:
    advice = f"but it follows the input. Put {WEIGHTS} before it"
    match value:
        case primitives.Pointwise():
            raise InputError(f"{value.label} needs Gaussian input (Eq. 10), {advice}")
        case primitives.Normalised():
            raise InputError(f"{value.label} needs units of mean 0, {advice}")
        case primitives.Masked() | primitives.Embedding():
            raise InputError(
                f"{value.label} acts on the input, whose channels do not grow, so the limit is "
                f"not Gaussian. Put it after {WEIGHTS}"
            )


def _after_activation(value: primitives.Pointwise, before: sp.Expr | None) -> sp.Expr | None:
    """Two functions that each have a kernel may have none together, as exp(exp(x)) has not."""
    if before is None:
        return value.function
    try:
        function = composed(value.function, before)
        if function is not None:
            require_kernel(function)
    except InputError as error:
        raise InputError(f"{value.label}, after {value.source.label}: {error}") from None
    return function


def _joined(value: Value, branches: list[_Units]) -> _Units:
    label = value.label
    first = branches[0]
    for number, branch in enumerate(branches, 1):
        if branch.rows != first.rows or bool(branch.readout) != bool(first.readout):
            inner = branch.rows or first.rows or branch.readout or first.readout
            raise InputError(f"{inner} is a readout inside a branch; put it after {label}")
        if branch.flattened:
            raise InputError(f"{label} follows {branch.flattened}. Put a dense layer between them")
        needs_weights = isinstance(value, primitives.Multiplied) or any(b.wide for b in branches)
        if needs_weights and not branch.wide:
            verb = "adds" if isinstance(value, primitives.Combination) else "takes"
            raise InputError(
                f"{label} {verb} the input itself in branch {number}, and its channels do not "
                f"grow. Put {WEIGHTS} before it, or in each branch"
            )
    moved = next((branch.moved for branch in branches if branch.moved), None)
    return replace(first, function=None, moved=moved)


def _check_ties(program: Program, known: dict[Value, _Units]) -> None:
    """One matrix has one shape at every width. widths.py compares the numbers of wide channels."""
    first_use: dict[str, Built] = {}
    for built in program.layers:
        if built.layer.tied_to is None:
            continue
        first = first_use.setdefault(built.layer.tied_to, built)
        both = f"{built.site.label} has the weights of {first.site.label}"
        if built.layer != first.layer:
            raise InputError(f"{both}, so the two must agree in their type and all their keys")
        one, other = known[first.site.source], known[built.site.source]
        if one.wide != other.wide:
            raise InputError(
                f"{both}, but one reads the input's channels and the other a width of them. Put "
                f"{WEIGHTS} of its own before them"
            )
        if bool(one.flattened) != bool(other.flattened):
            raise InputError(
                f"{both}, but only one reads all the pixels of {one.flattened or other.flattened}."
                " Put a dense layer of its own after that"
            )


def _check_pixel_axes(program: Program, known: dict[Value, _Units]) -> None:
    first: Built | None = None  # that says how many axes there are
    for built in program.layers:
        label = built.site.label
        axes = built.layer.pixel_axes
        readout = known[built.site.source].readout
        if readout and built.layer.needs_pixels:
            raise InputError(
                f"{label} needs pixel axes, but {readout} has removed them. Move it before that "
                "readout"
            )
        if axes is None:
            continue
        first = first or built
        if axes != first.layer.pixel_axes:
            raise InputError(
                f"{label} has {axes} pixel axes, but {first.site.label} has "
                f"{first.layer.pixel_axes}"
            )
    if first and not known[program.output].readout:
        raise InputError(
            f"the network keeps the pixel axes of {first.site.label} to the end. Add a readout: "
            f"{READOUTS}"
        )
