"""`symbolic_kernel`: a network's kernel as a formula."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.analysis import symbolic
from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.model.inputs import as_input_shape, as_inputs
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.devices import on_host
from widelimit.kernels.support.errors import InputError, by, whole_number

MAX_INPUT_SIZE = 1024
MAX_EXPRESSION = 200_000  # operations, with the steps written out
_STEPS_SHOWN = 24


@dataclass(frozen=True, repr=False, eq=False)
class SymbolicKernel:
    """K(x, y) = `result`, where `steps` defines each name in terms of those before it.

    `x` and `y` are arrays of the inputs' symbols. K3_x0_y1 is the covariance after the third step
    between pixel 0 of x and pixel 1 of y.
    """

    result: sp.Expr
    steps: Mapping[sp.Symbol, sp.Expr]
    x: Array
    y: Array
    _latex_names: Mapping[sp.Symbol, str]

    @property
    def expression(self) -> sp.Expr:
        """One expression, with every step written out. Its size is exponential in the depth."""
        sizes: dict[sp.Symbol, int] = {}
        whole: dict[sp.Symbol, sp.Expr] = {}
        for name, expr in self.steps.items():
            sizes[name] = sum(sizes.get(part, 1) for part in sp.preorder_traversal(expr))
            if sizes[name] > MAX_EXPRESSION:
                raise InputError(
                    f"written out, the kernel has over {MAX_EXPRESSION:,} operations; use its steps"
                )
        for name, expr in self.steps.items():
            whole[name] = expr.xreplace(whole)
        return self.result.xreplace(whole)

    def _sympy_(self) -> sp.Expr:
        return self.expression

    def evaluate(
        self, x: ArrayLike, y: ArrayLike, values: Mapping[Any, float] | None = None
    ) -> float:
        """The kernel of two inputs. `values` has the other symbols' values, by symbol or name."""
        pair = [on_host(x), on_host(y)]
        both = as_inputs(pair, "[x, y]").astype(float)
        if both.shape[1:] != self.x.shape:
            raise InputError(f"x and y must each have shape {self.x.shape}; got {both.shape[1:]}")
        norms = np.linalg.norm(both.reshape(2, -1), axis=1)
        point = dict(
            zip(map(str, [*self.x.flat, *self.y.flat]), both.ravel().tolist(), strict=True)
        )
        point |= {"norm1": norms[0], "norm2": norms[1], "inner": np.vdot(*both)}
        point |= {str(symbol): value for symbol, value in (values or {}).items()}

        def value_of(symbol: sp.Symbol) -> float:
            if str(symbol) not in point:
                raise InputError(f"values has no entry for {symbol}")
            return float(point[str(symbol)])

        return float(symbolic.evaluate(self.steps, [self.result], value_of)[0])

    def _shown(self) -> list[tuple[sp.Symbol, sp.Expr] | int]:
        """The steps, or the first and last few with the number of those between."""
        steps, half = list(self.steps.items()), _STEPS_SHOWN // 2
        if len(steps) <= _STEPS_SHOWN + 1:
            return [*steps]
        return [*steps[:half], len(steps) - _STEPS_SHOWN, *steps[-half:]]

    def __repr__(self) -> str:
        lines = (
            f"... {s:,} more steps" if isinstance(s, int) else f"{s[0]} = {s[1]}"
            for s in self._shown()
        )
        return "\n".join([*lines, f"K(x, y) = {self.result}"])

    def _repr_latex_(self) -> str:
        def tex(expr: sp.Expr) -> str:
            return str(sp.latex(expr, symbol_names=self._latex_names, inv_trig_style="full"))

        rows = (
            rf"&\vdots\quad\text{{{s:,} more steps}}"
            if isinstance(s, int)
            else f"{tex(s[0])} &= {tex(s[1])}"
            for s in self._shown()
        )
        body = " \\\\\n".join([*rows, f"K(x, y) &= {tex(self.result)}"])
        return f"$$\\begin{{aligned}}\n{body}\n\\end{{aligned}}$$"


def symbolic_kernel(
    net: Network,
    input_shape: Sequence[int],
    *,
    symbolic_variances: bool = False,
    by_norms: bool = False,
) -> SymbolicKernel:
    """The NNGP kernel of two symbolic inputs, each of shape (*pixels, channels), as named steps.

    A layer's variances may be SymPy symbols. `symbolic_variances` replaces them all by weight_var1,
    bias_var1 and so on. With `by_norms`, a dense network's kernel is in terms of the inputs' norms
    and inner product, `norm1`, `norm2` and `inner`.

    >>> from widelimit import Activation, Dense
    >>> net = Network(Dense(), Activation("x**2"))
    >>> symbolic_kernel(net, (4,), by_norms=True).expression
    inner**2/8 + norm1**2*norm2**2/16
    """
    shape = as_input_shape(input_shape, net)
    whole_number(
        "the number of values in an input",
        math.prod(shape),
        most=2**20 if by_norms else MAX_INPUT_SIZE,
    )
    if by_norms and Graph(net, shape).body:
        raise InputError("by_norms needs a dense network: with pixels, norms do not fix the kernel")
    steps = symbolic.NamedSteps(symbolic_variances=symbolic_variances, by_norms=by_norms)
    try:
        result = steps.kernel(net, shape)
    except symbolic.TooLargeError:
        raise InputError(
            f"on inputs of {by(shape)} the formula has over {symbolic.MAX_ENTRIES:,} steps, the "
            "limit; use fewer pixels"
        ) from None

    # A flatten at the start makes vectors, whose symbols have one index.
    indexed = Graph(net, shape).input_shape
    x, y = (
        np.array([symbolic.input_symbol(which, at) for at in np.ndindex(indexed)]).reshape(shape)
        for which in (0, 1)
    )
    names = {
        s: "{}_{{{}}}".format(s.name[0], s.name[2:].replace("_", ",")) for s in [*x.flat, *y.flat]
    }
    names |= {symbolic.norm1: r"\lVert x \rVert", symbolic.norm2: r"\lVert y \rVert"}
    names |= {symbolic.inner: r"\langle x, y \rangle"}
    for number in range(1, len(steps.names) + 2) if symbolic_variances else ():
        weight, bias = symbolic.scales(number)
        names |= {weight: rf"\sigma_{{\omega,{number}}}^2", bias: rf"\sigma_{{b,{number}}}^2"}
    return SymbolicKernel(result, steps.definitions(), x, y, names | steps.latex_names)
