"""A formula and its adjoint as one translation unit, on the loops of adjoints.cuh."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sympy as sp

from widelimit.kernels.backends.cuda.launching import unit
from widelimit.kernels.backends.cuda.source import CUDA
from widelimit.kernels.support.formulas import lowering, rules
from widelimit.kernels.support.formulas.adjoints import Adjoint
from widelimit.kernels.support.formulas.lowering import Formula

_EDGE = 1 - lowering.SATURATION * float(np.finfo(float).eps)
_PARAMETERS = (
    "const real* all_k12, const real* all_other, wide entry, Terms left, Terms right, "
    "const real* constants"
)


class Targets(NamedTuple):
    """An adjoint's, by kind and in the order in which the kernels give their gradients."""

    operands: list[sp.Symbol]
    right: list[sp.Indexed]
    constants: list[sp.Symbol]
    left: list[sp.Indexed]

    @classmethod
    def of(cls, adjoint: Adjoint) -> "Targets":
        terms = [target for target in adjoint.targets if target.is_Indexed]
        return cls(
            [target for target in adjoint.targets if target in (rules.k12, rules.other)],
            [term for term in terms if term.base == lowering.right],
            [target for target in adjoint.targets if isinstance(target, rules.Constant)],
            [term for term in terms if term.base == lowering.left],
        )


@functools.cache
def adjoint_source(formula: Formula, adjoint: Adjoint) -> str:
    """For a formula whose result is a tuple. Constants are arguments, so networks share it."""
    targets = Targets.of(adjoint)
    in_target = dict(zip(adjoint.targets, adjoint.formula.result, strict=True))
    gradients = [in_target[target] for kind in targets for target in kind]
    counts = {
        "VALUES": len(formula.result),
        "IN_OPERANDS": len(targets.operands),
        "DOWN": len(targets.right) + len(targets.constants),
        "ACROSS": len(targets.left),
        "ROOM": max(len(gradients), 1),  # C++ has no empty arrays
    }
    parts = [
        f"constexpr int {', '.join(f'{name} = {count}' for name, count in counts.items())};\n",
        _function(f"values({_PARAMETERS}, real* found)", formula, formula.result),
        _function(f"gradients({_PARAMETERS}, real seed, real* found)", adjoint.formula, gradients),
        Path(__file__).with_name("adjoints.cuh").read_text(encoding="utf-8"),
    ]
    return unit("\n".join(parts))


def _function(declaration: str, formula: Formula, results: Sequence[sp.Expr]) -> str:
    """It is always inlined, so that each kernel drops the results that it does not store."""
    has = formula.expressions.has
    scalars = lowering.scalars(formula)
    lines = [f"const real {k} = all_{k}[entry]" for k in (rules.k12, rules.other) if has(k)]
    lines += [f"const real {name} = constants[{n}]" for n, name in enumerate(scalars)]
    if has(rules.coefficients):
        lines.append(f"const real* coefficients = constants + {len(scalars)}")
    if has(lowering.saturate):
        lines.append(f"const real edge = real({_EDGE!r})")
    lines += [f"const real {name} = {CUDA.code(value)}" for name, value in formula.lines]
    lines += [f"found[{n}] = {CUDA.code(result)}" for n, result in enumerate(results)]
    body = "".join(f"    {line};\n" for line in lines)
    return f"INLINE void {declaration} {{\n{body}}}\n"
