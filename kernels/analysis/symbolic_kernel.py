"""`symbolic_kernel`: a network's kernel as a formula."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.analysis import symbolic
from widelimit.kernels.analysis import symbolic_entries as entries
from widelimit.kernels.analysis import symbolic_listing as listing
from widelimit.kernels.analysis.symbolic_quantities import KERNEL, TANGENT
from widelimit.kernels.model.inputs import as_input_shape, as_inputs
from widelimit.kernels.model.layers.declaration import walk
from widelimit.kernels.model.network import Network, unrolled, with_symbols
from widelimit.kernels.model.primitives import Sizes
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.flat_inputs import shape_as_read
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.devices import on_host
from widelimit.kernels.support.errors import InputError, by, one_of, shown, whole_number

MAX_INPUT_SIZE = 1024
MAX_INPUT_SIZE_BY_NORMS = 2**20


class _ForBlanks(NamedTuple):
    """A formula holds where these `variances` are positive. `formula` makes one for elsewhere."""

    variances: Sequence[sp.Expr]
    formula: "Callable[[], SymbolicKernel]"


@dataclass(frozen=True, repr=False, eq=False)
class SymbolicKernel:
    """K(x, y) = `result`, where `steps` defines each name in terms of those before it.

    K3_x0_y1 is the covariance after step 3, between pixel 0 of x and pixel 1 of y. T3_x0_y1 is the
    NTK there, and Kdot3_x0_y1 is E[phi'(u) phi'(v)]. M2_x0 is a number that depends on x alone,
    such as an activation's mean. A2_x0_x1 is the attention that pixel 0 of x pays to its pixel 1,
    and Kin3_x0_y1 is the covariance that a recurrent step reads. Equal steps are listed once.

    The steps take the variances that reach a layer norm to be positive. `evaluate` does not.

    Attributes:
        result: A SymPy expression. With `KeepPixels`, a (P, P) matrix over the pixels of the two
            outputs, in C order.
        steps: The expression that each name stands for.
        x: The first input's symbols, as an array (*pixels, channels).
        y: The second input's symbols.
        kernel: "nngp" or "ntk".
        parameters: The symbol that stands for each of the network's parameters, by name.
    """

    result: sp.Expr
    steps: Mapping[sp.Symbol, sp.Expr]
    x: Array
    y: Array
    _latex_names: Mapping[sp.Symbol, str]
    kernel: str = "nngp"
    _for_blanks: _ForBlanks | None = None
    parameters: Mapping[str, sp.Symbol] = field(default_factory=dict)
    _defaults: Mapping[str, float] = field(default_factory=dict)  # from a model file

    @property
    def expression(self) -> sp.Expr:
        """`result`, with every step written out. Its size is exponential in the depth.

        Its derivatives are finite at equal and opposite inputs wherever the true ones are.
        """
        return listing.written_out(self.steps, self.result)

    def _sympy_(self) -> sp.Expr:
        return self.expression

    def evaluate(
        self,
        x: ArrayLike,
        y: ArrayLike,
        values: Mapping[Any, float] | None = None,
        *,
        derivative: sp.Symbol | str | None = None,
    ) -> Any:
        """K(x, y) at two inputs, in 60-digit arithmetic.

        An expectation that has no closed form is integrated in float64. Dropout takes x and y to
        be two inputs, even if they are equal.

        Args:
            x: One input, of shape (*pixels, channels).
            y: Another, of the same shape.
            values: The number for each other symbol, under that symbol or its name. Those of a
                model file are the default.
            derivative: A symbol or its name, to get the kernel's derivative in it, at any depth.

        Returns:
            A float, or an array (P, P) if `result` is a matrix.
        """
        point = {**self._defaults, **self._at_inputs(x, y)}
        point |= {str(symbol): value for symbol, value in (values or {}).items()}
        is_matrix = isinstance(self.result, sp.MatrixBase)
        steps = self.steps
        results = list(self.result) if is_matrix else [self.result]
        if derivative is not None:
            name = one_of("derivative", str(derivative), [*point, *self.parameters])
            steps, results = listing.differentiated(steps, results, name)
        variances = self._for_blanks.variances if self._for_blanks else []
        found = symbolic.evaluate(steps, [*results, *variances], point)
        if self._for_blanks and any(variance.is_zero for variance in found[len(results) :]):
            return self._for_blanks.formula().evaluate(x, y, values, derivative=derivative)
        if is_matrix:
            return np.array(found[: len(results)], float).reshape(self.result.shape)
        return float(found[0])

    def _at_inputs(self, x: ArrayLike, y: ArrayLike) -> dict[str, Any]:
        """The value of each symbol that stands for the inputs, by name."""
        both = as_inputs([on_host(x), on_host(y)], "[x, y]").astype(float)
        if both.shape[1:] != self.x.shape:
            raise InputError(f"x and y must each have shape {self.x.shape}; got {both.shape[1:]}")
        names = map(str, [*self.x.flat, *self.y.flat])
        point: dict[str, Any] = dict(zip(names, both.ravel().tolist(), strict=True))
        # A root in floats would leave equal inputs at a small angle, to which the NTK is sensitive.
        for name, one in zip(("norm1", "norm2"), both, strict=True):
            point[name] = sp.sqrt(sp.Float(float(np.vdot(one, one)), symbolic.DIGITS))
        point["inner"] = np.vdot(*both)
        return point

    @property
    def _title(self) -> str:
        return f"{TANGENT if self.kernel == 'ntk' else KERNEL}(x, y)"

    def latex(self) -> str:
        """Every step, as the contents of a display equation.

        The map of an activation with a kink is written in the angle theta between its two inputs.
        """
        return self._latex(whole=True)

    def _latex(self, *, whole: bool) -> str:
        names = self._latex_names
        return listing.as_latex(self.steps, self._title, self.result, names, whole=whole)

    def __repr__(self) -> str:
        return listing.as_text(self.steps, self._title, self.result)

    def _repr_latex_(self) -> str:
        return f"$${self._latex(whole=False)}$$"


def symbolic_kernel(
    net: Network,
    input_shape: Sequence[int],
    *,
    symbolic_variances: bool = False,
    by_norms: bool = False,
    kernel: str = "nngp",
    pixels: tuple[int, int] | None = None,
) -> SymbolicKernel:
    """K(x, y) for two symbolic inputs, as named steps with exact rational coefficients.

    A Gaussian expectation with no closed form appears as a function that evaluates by quadrature,
    such as C_tanh(k11, k12, k22). A formula of more than 30,000 steps is refused.

    Args:
        net: The network. Its parameters stay symbols, even if a model file gave them values. It
            may have no `Aggregate`.
        input_shape: (*pixels, channels) of one input, with at most 1,024 values, or 2^20 by norms.
        symbolic_variances: Replace all the variances by weight_var1, bias_var1 and so on, in the
            order in which the layers run. Tied layers share theirs. It is refused for attention,
            positions and recurrence, whose own keys take symbols.
        by_norms: Write a dense network's kernel in the inputs' norms and inner product, `norm1`,
            `norm2` and `inner`.
        kernel: "nngp" or "ntk".
        pixels: With `KeepPixels`, (a, b) asks only for the entry between pixel a of x's output and
            pixel b of y's. They are counted from 0, in C order.

    Returns:
        The formula, which can be printed, written out or evaluated.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("x**2"))
        >>> symbolic_kernel(net, (4,), by_norms=True).expression
        inner**2/8 + norm1**2*norm2**2/16
        >>> symbolic_kernel(net, (4,), by_norms=True, kernel="ntk").expression
        inner**2/4
    """
    kernel = one_of("kernel", kernel, ("nngp", "ntk"))
    for label, layer, _ in walk(unrolled(net)):
        if layer.needs_graphs:
            raise InputError(
                f"{label} needs each input's adjacency, and a symbolic input has only features. "
                "Use nngp or ntk on the graphs"
            )
    shape = as_input_shape(input_shape, net)
    most = MAX_INPUT_SIZE_BY_NORMS if by_norms else MAX_INPUT_SIZE
    whole_number("the number of values in an input", math.prod(shape), most=most)
    options = {"symbolic_variances": symbolic_variances, "by_norms": by_norms}
    return _formula(net, shape, kernel, pixels, options)


def _formula(
    net: Network, shape: Sizes, kernel: str, pixels: Any, options: dict[str, Any]
) -> SymbolicKernel:
    """`options` are those of `NamedSteps`."""
    recursion = Recursion(with_symbols(net))
    read = shape_as_read(recursion, shape)
    shapes = pixel_shapes(recursion, read[:-1])
    if options["by_norms"] and len(read) > 1:
        raise InputError("by_norms needs a dense network: with pixels, norms do not fix the kernel")
    if pixels is not None and not recursion.keeps_pixels:
        raise InputError("pixels picks an entry of a kernel with keep_pixels, and net has none")

    x, y = (_input_symbols(which, read).reshape(shape) for which in (0, 1))
    names = _latex_names([*x.flat, *y.flat], layers=len(recursion.program.layers))
    parameters = symbolic.parameters_of(net)
    of_inputs = (symbolic.norm1, symbolic.norm2, symbolic.inner, *x.flat, *y.flat)
    if taken := sorted(parameters.keys() & map(str, of_inputs)):
        raise InputError(f"the parameter {taken[0]} has the name of an input's symbol; rename it")

    steps = symbolic.NamedSteps(parameters=parameters, **options)
    try:
        pairs = _pairs(shapes[recursion.result.values[0]], pixels)
        found = steps.kernel(recursion, shapes, read[-1], pairs, tangent=kernel == "ntk")
    except entries.TooLargeError:
        advice = "use fewer pixels"
        if recursion.keeps_pixels and pixels is None:
            advice += ", or ask for one entry with pixels=(a, b)"
        raise InputError(
            f"on inputs of {by(shape)} the formula has over {entries.MAX_ENTRIES:,} steps, the "
            f"limit; {advice}"
        ) from None

    result = found[0]
    if recursion.keeps_pixels and pixels is None:
        side = math.isqrt(len(found))
        result = sp.ImmutableMatrix(side, side, found)
    names |= steps.latex_names
    for_blanks = None
    if steps.cancelled:
        again = functools.partial(_formula, net, shape, kernel, pixels, options | {"blanks": True})
        for_blanks = _ForBlanks(steps.cancelled, again)
    return SymbolicKernel(
        result, steps.definitions(), x, y, names, kernel, for_blanks, parameters, net.values
    )


def _pairs(output: Sizes, pixels: Any) -> list[tuple[Sizes, Sizes]]:
    """The pairs of the output's pixels that are asked for. By default they all are."""
    count = math.prod(output)
    if pixels is None:
        entries.require_room(count**2)
        return list(itertools.product(np.ndindex(output), np.ndindex(output)))
    if not isinstance(pixels, list | tuple) or len(pixels) != 2:
        raise InputError(f"pixels must be two numbers, such as (0, 1); got {shown(pixels)}")

    def pixel(number: object) -> Sizes:
        checked = whole_number("each of pixels", number, least=0, most=count - 1)
        return tuple(map(int, np.unravel_index(checked, output)))

    return [(pixel(pixels[0]), pixel(pixels[1]))]


def _input_symbols(which: int, shape: Sizes) -> Array:
    return np.array([symbolic.input_symbol(which, index) for index in np.ndindex(shape)])


def _latex_names(inputs: Sequence[sp.Symbol], layers: int) -> dict[sp.Symbol, str]:
    """Of the symbols that are not steps."""
    names = {
        symbolic.norm1: r"\lVert x \rVert",
        symbolic.norm2: r"\lVert y \rVert",
        symbolic.inner: r"\langle x, y \rangle",
    }
    for symbol in inputs:
        letter, *index = symbol.name.split("_")
        names[symbol] = f"{letter}_{{{','.join(index)}}}"
    for number in range(1, layers + 1):
        weight, bias = symbolic.scales(number)
        names[weight] = rf"\sigma_{{\omega,{number}}}^2"
        names[bias] = rf"\sigma_{{b,{number}}}^2"
    return names
