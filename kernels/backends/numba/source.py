"""A few steps as the source of one SIMD loop over the slots of a plane."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.backends.numba import elementary
from widelimit.kernels.backends.polynomials import without_arcs
from widelimit.kernels.support.formulas import lowering, rules
from widelimit.kernels.support.formulas.bilinear_forms import HEADER, bilinear
from widelimit.kernels.support.formulas.lowering import (
    SATURATION,
    Formula,
    constants,
    saturate,
    split_sum,
)
from widelimit.kernels.support.formulas.printing import Dialect, is_long
from widelimit.kernels.support.formulas.rules import k12

_TEMPLATE = """\
from numba import cfunc, njit, types

from widelimit.kernels.backends.numba import lanes
from widelimit.kernels.backends.numba.lanes import *

# Every value below holds this many slots. A register starts at one of `places` in `buffers`.
LANES = {registers} * lanes.in_a_register("{dtype}")
real, load = lanes.of("{dtype}", LANES)
reals, integers = types.CPointer(types.{dtype}), types.CPointer(types.int64)
signature = types.void(types.int64, reals, integers, integers, reals, reals, reals)
{functions}

@cfunc(signature, cache=True, error_model="numpy")
def step(count, buffers, places, shifts, left, right, constants):
    {body}
"""
_FUNCTION = """

@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def {name}(argument):
    {body}
"""


_CALLED = ("sqrt", "exp", "sin", "cos", "erf", "acos", "asin", "rint", "power_of_two")
SIMD = Dialect(
    number="real({})",
    element="{}[{}]".format,
    calls={
        **{name: name + "({})" for name in _CALLED},
        "nonnegative": "where({0} < real(0), real(0), {0})",
        "Abs": "fabs({})",
        "clip": "where({0} < real(-1), real(-1), where({0} > real(1), real(1), {0}))",
        "saturate": "where({0} > edge, real(1), where({0} < real(0) - edge, real(-1), {0}))",
        "squared": "squared({}, {})",
        "KroneckerDelta": "where({} == {}, real(1), real(0))",
        "Piecewise": "where({1}, {0}, {2})",
    },
)


class Operation(NamedTuple):
    """A step within a loop. Its registers are indices into `places`."""

    formula: Formula
    unrolled: int | None  # the filter's size, if it is written out
    run: int  # it is made of rows of this many neighbouring slots, all of one weight
    source: int
    target: int
    other: int | None
    first_term: int
    first_constant: int
    in_one_row: bool = False  # all its slots have the same left pixel, whose terms are numbers


@functools.cache
def source(
    operations: tuple[Operation, ...],
    kept: tuple[int, ...],
    dtype: np.dtype,
    *,
    narrow: bool = False,
) -> str:
    """The module that defines `step`. Of the registers that it writes, only `kept` are stored."""
    eps = float(np.finfo(dtype).eps)
    formulas = [without_arcs(operation.formula, eps) for operation in operations]
    used = {place for o in operations for place in (o.source, o.target, o.other or 0)}
    # Values are read before the loop, since inside it they might alias the registers.
    before = [f"place_{place} = places[{place}]" for place in sorted(used)]
    body: list[str] = []
    written: set[int] = set()
    for number, (operation, formula) in enumerate(zip(operations, formulas, strict=True)):
        for name, place in ((k12, operation.source), (rules.other, operation.other)):
            if formula.expressions.has(name):
                value = f"k{place}" if place in written else f"load(buffers, place_{place} + slot)"
                body.append(f"{name} = {value}")
        hoisted, lines = _lines(operation._replace(formula=formula), f"_{number}")
        before = before + hoisted
        body = body + lines
        written.add(operation.target)
    body += [f"store(buffers, place_{place} + slot, k{place})" for place in kept]

    return module(formulas, dtype, [*dict.fromkeys(before), *over_slots(body)], narrow=narrow)


def module(
    formulas: Sequence[Formula], dtype: np.dtype, lines: Sequence[str], *, narrow: bool
) -> str:
    """The text that defines `step` by those lines, with the functions that the formulas call.

    A `narrow` loop takes half a block at a time, since it has many values alive at once.
    """
    functions = {
        name: _FUNCTION.format(name=name, body="\n    ".join(SIMD.body(own, "return")))
        for formula in formulas
        for name, own in elementary.needed_by(formula, dtype).items()
    }
    eps = float(np.finfo(dtype).eps)
    if any(formula.expressions.has(saturate) for formula in formulas):
        lines = [f"edge = real({1 - SATURATION * eps!r})", *lines]
    registers = "lanes.REGISTERS_IN_A_BLOCK"
    if narrow or any(map(is_long, formulas)):
        registers += " // 2"
    return _TEMPLATE.format(
        registers=registers,
        dtype=dtype.name,
        functions="".join(functions.values()),
        body="\n    ".join(lines),
    )


def over_slots(lines: list[str]) -> list[str]:
    return _loop("slot", "0, count, LANES", lines)


def _lines(operation: Operation, suffix: str) -> tuple[list[str], list[str]]:
    """What goes before the loop over slots, and what goes in it."""
    formula = operation.formula
    first = operation.first_constant
    scalars = lowering.scalars(formula)

    def element(array: str, index: str, slot: str = "slot") -> str:
        if array == "window":
            return f"load(buffers, place_{operation.source} + shift_{index} + {slot})"
        if array == "coefficients":
            return f"coefficient_{index}{suffix}"
        row = f"({operation.first_term} + {index})" if operation.first_term else index
        if array == "left" and operation.in_one_row:
            return f"real(left[{row}])"
        return f"load({array}, {row} * count + slot)"

    def read_positions(expr: sp.Basic) -> list[str]:
        weight = f"coefficient_{{0}}{suffix} = real(constants[{first + len(scalars)} + {{0}}])"
        reads = {rules.window: "shift_{0} = shifts[{0}]", rules.coefficients: weight}
        used = sorted(expr.atoms(sp.Indexed), key=sp.default_sort_key)
        return [reads[item.base].format(*item.indices) for item in used if item.base in reads]

    dialect = replace(SIMD, element=element, names={name: name + suffix for name in scalars})
    total, formula = split_sum(formula)
    before = [
        f"{name}{suffix} = real(constants[{first + n}])"
        for n, name in enumerate(scalars)
        if name in constants(formula)
    ]
    body = []
    for form in formula.result.atoms(bilinear):
        wanted, factor, variable, _ = map(dialect.code, form.args)
        body += _bilinear(wanted, factor, variable, first + len(scalars), element)
        formula = replace(formula, result=formula.result.xreplace({form: lowering.total}))
    if total is not None and operation.unrolled and operation.run > 1:
        # The sum separates: down the rows from memory, and then along them within registers.
        starts = [rules.window[n] for n in range(0, operation.unrolled, operation.run)]
        first_rows, next_rows = (
            _pairwise([element("window", start.indices[0], slot) for start in starts])
            for slot in ("0", "slot + LANES")
        )
        along = [f"later(rows, ahead{suffix}, {n})" for n in range(1, operation.run)]
        before += [*read_positions(sp.Tuple(*starts)), f"ahead{suffix} = {first_rows}"]
        body += [f"rows = ahead{suffix}", f"ahead{suffix} = {next_rows}"]
        body.append(f"total = {_pairwise(['rows', *along])}")
    elif total is not None and operation.unrolled:
        terms = [total.function.subs(rules.beta, n) for n in range(operation.unrolled)]
        before += read_positions(sp.Tuple(*terms))
        body.append(f"total = {_pairwise(list(map(dialect.code, terms)))}")
    elif total is not None:
        ((index, _, last),) = total.limits
        before.append(f"length{suffix} = int(constants[{first + scalars.index(str(last + 1))}])")
        add = [*read_positions(total), f"total = total + {dialect.code(total.function)}"]
        body += ["total = real(0)", *_loop(index, f"length{suffix}", add)]
    before += read_positions(formula.expressions)
    formula, factors = _with_constant_factors(formula, suffix)
    before += [f"{name} = {dialect.code(factor)}" for factor, name in factors.items()]
    return before, body + dialect.body(formula, f"k{operation.target} =")


def _with_constant_factors(formula: Formula, suffix: str) -> tuple[Formula, dict[sp.Expr, sp.Expr]]:
    """Names for the constants' products and reciprocals in its result, which precede the loop."""
    factors: dict[sp.Expr, sp.Expr] = {}

    def is_constant(factor: sp.Expr) -> bool:
        base, _ = factor.as_base_exp()
        return isinstance(base, rules.Constant) or base == rules.coefficients[0]

    def named(*parts: sp.Expr) -> sp.Expr:
        constant, rest = sp.sift(parts, is_constant, binary=True)
        factor = sp.Mul(*constant)
        if factor.is_Mul or factor.is_Pow:
            factor = factors.setdefault(factor, sp.Symbol(f"factor{len(factors)}{suffix}"))
        return sp.Mul(factor, *rest)

    return replace(formula, result=formula.result.replace(sp.Mul, named)), factors


def _bilinear(
    wanted: str, factor: str, variable: str, start: int, element: Callable[[str, str], str]
) -> list[str]:
    """Lines that leave the form in `total`. Two polynomials at once keep the multipliers busy."""

    def added(name: str, place: str) -> list[str]:
        products = (f"{element('left', a)} * {element('right', b)}" for a, b in ("ij", "ji"))
        return [
            f"i = int(constants[{place}])",
            f"j = int(constants[{place} + 1])",
            f"total = total + {name} * ({' + '.join(products)})",
        ]

    two = {"first": "at", "second": "at + size"}
    horner = [f"{name} = {name} * t + real(constants[{two[name]} + n])" for name in two]
    each_two = [
        f"size = {HEADER} + int(constants[at + 2])",
        *(f"{name} = real(constants[{two[name]} + {HEADER}])" for name in two),
        *_loop("n", f"{HEADER + 1}, size", horner),
        *added("first", two["first"]),
        *added("second", two["second"]),
        "at += 2 * size",
    ]
    if_wanted = [
        f"t = {variable}",
        f"at = {start + 1}",
        *_loop("_", f"int(constants[{start}]) // 2", each_two),
        f"total = where(wanted, ({factor}) * total, real(0))",
    ]
    before = [f"wanted = {wanted} > real(0)", "total = real(0)", "if in_any(wanted):"]
    return [*before, *(f"    {line}" for line in if_wanted)]


def _pairwise(terms: list[str]) -> str:
    """A sum as a balanced tree, so that few additions wait for each other."""
    half = len(terms) // 2
    return f"({_pairwise(terms[:half])} + {_pairwise(terms[half:])})" if half else terms[0]


def _loop(index: object, bounds: str, lines: list[str]) -> list[str]:
    return [f"for {index} in range({bounds}):", *(f"    {line}" for line in lines)]
