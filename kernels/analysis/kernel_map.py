"""`kernel_map`: a dense network's kernel as a function of the correlation of its inputs."""

import functools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.analysis import symbolic, symbolic_expansion
from widelimit.kernels.analysis import symbolic_entries as entries
from widelimit.kernels.analysis import symbolic_listing as listing
from widelimit.kernels.analysis.symbolic_expansion import MAX_ORDER
from widelimit.kernels.analysis.symbolic_quantities import KERNEL, TANGENT
from widelimit.kernels.model.layers.declaration import walk
from widelimit.kernels.model.network import Network, unrolled, with_symbols
from widelimit.kernels.model.parameters import exactly
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.support import errors
from widelimit.kernels.support.errors import InputError, one_of, shown

_ROUNDING = 1e-12  # by which a correlation may pass +-1


@dataclass(frozen=True, repr=False, eq=False)
class KernelMap:
    """K(c) = `result`, where `steps` defines each name in terms of those before it.

    The steps are named as those of a `SymbolicKernel` are.

    Attributes:
        result: A SymPy expression.
        steps: The expression that each name stands for.
        correlation: The symbol c. If the network has a parameter of that name, it is c_.
        diagonal: K(x, x), in the names of the steps. It is K(1), but for dropout.
        kernel: "nngp" or "ntk".
        parameters: The symbol that stands for each of the network's parameters, by name.
    """

    result: sp.Expr
    steps: Mapping[sp.Symbol, sp.Expr]
    correlation: sp.Symbol
    diagonal: sp.Expr
    kernel: str
    parameters: Mapping[str, sp.Symbol]
    _latex_names: Mapping[sp.Symbol, str]
    _defaults: Mapping[str, float]  # from a model file

    @property
    def expression(self) -> sp.Expr:
        """`result`, with every step written out. Its size is exponential in the depth.

        Its derivatives are finite at c = 1 and c = -1 wherever the true ones are.
        """
        return listing.written_out(self._shown, self.result)

    @functools.cached_property
    def _shown(self) -> Mapping[sp.Symbol, sp.Expr]:
        """The steps, without those that only the diagonal needs."""
        return listing.needed(self.steps, [self.result])

    def _sympy_(self) -> sp.Expr:
        return self.expression

    def evaluate(
        self,
        c: ArrayLike,
        values: Mapping[Any, float] | None = None,
        *,
        derivative: sp.Symbol | str | None = None,
    ) -> Any:
        """K(c) at any depth, in 60-digit arithmetic, or by quadrature where it has no closed form.

        Args:
            c: A correlation from -1 to 1, or an array of them.
            values: The number for each parameter, under its symbol or its name. Those of a model
                file are the default.
            derivative: The correlation or a parameter, or its name, to get the derivative in it.

        Returns:
            A float, or an array like `c`.
        """
        point = {**self._defaults, **{str(key): value for key, value in (values or {}).items()}}
        steps, results = self._shown, [self.result]
        if derivative is not None:
            name = one_of("derivative", str(derivative), [self.correlation.name, *self.parameters])
            steps, results = listing.differentiated(steps, results, name)

        variances = symbolic_expansion.at_one(self._shown, self.correlation)
        at_one = {name: variances.get(name, expr) for name, expr in steps.items()}

        def at(correlation: float) -> float:
            here = point | {self.correlation.name: correlation}
            return float(symbolic.evaluate(at_one if correlation == 1 else steps, results, here)[0])

        correlations = _correlations(c)
        found = np.reshape([*map(at, correlations.ravel().tolist())], correlations.shape)
        return found if found.ndim else float(found)

    def coefficients(
        self, order: float = 2, *, progress: bool = True
    ) -> dict[sp.Rational, sp.Expr]:
        """The coefficient of each power of 1 - c in `series`, lowest first. None of them is 0."""
        valid = isinstance(order, numbers.Real) and not isinstance(order, bool)
        if not (valid and 0 <= order <= MAX_ORDER):
            raise InputError(f"order must be a number from 0 to {MAX_ORDER}; got {shown(order)}")
        highest = Fraction(float(order))
        return symbolic_expansion.near_one(
            self._shown, self.result, self.correlation, highest, progress=progress
        )

    def series(self, order: float = 2, *, progress: bool = True) -> sp.Expr:
        """K(c) near c = 1, as the sum of a_p (1 - c)^p over the powers p up to `order`.

        Each layer's truncated series is composed with the last, so any depth will do. A kink
        brings half-integer powers. Coefficients are exact, or else floats where they are long
        numbers or need quadrature.

        Args:
            order: The highest power, from 0 to 10. It may be a fraction, such as 1.5.
            progress: Whether to show work that lasts over two seconds, on standard error.

        Returns:
            A SymPy expression, with no order term.
        """
        terms = self.coefficients(order, progress=progress).items()
        return sp.Add(*(term * (1 - self.correlation) ** power for power, term in terms))

    @property
    def _title(self) -> str:
        return f"{TANGENT if self.kernel == 'ntk' else KERNEL}({self.correlation})"

    def latex(self) -> str:
        """Every step, as the contents of a display equation.

        The map of an activation with a kink is written in the angle theta between its two inputs,
        as by Cho and Saul (2009).
        """
        return self._latex(whole=True)

    def _latex(self, *, whole: bool) -> str:
        title = self._title.replace("_", r"\_")
        return listing.as_latex(self._shown, title, self.result, self._latex_names, whole=whole)

    def __repr__(self) -> str:
        return listing.as_text(self._shown, self._title, self.result)

    def _repr_latex_(self) -> str:
        return f"$${self._latex(whole=False)}$$"


def kernel_map(
    net: Network, *, kernel: str = "nngp", variance: float | sp.Expr = 1, normalize: bool = False
) -> KernelMap:
    """K(c): the kernel of two inputs in R^d whose norms are sqrt(d), and with x . y = c d.

    Dropout takes them to be two inputs, even at c = 1.

    Args:
        net: A network on vectors. Its parameters stay symbols, even if a model file gave them
            values.
        kernel: "nngp" or "ntk".
        variance: q, if the norms are sqrt(q d) and x . y = c q d. It may be a SymPy symbol.
        normalize: Whether to divide by K(x, x), which gives the map of correlations.

    Returns:
        The formula, which can be printed, written out, evaluated or expanded near c = 1.

    Examples:
        >>> from widelimit import Activation, Dense, Repeat
        >>> layer = Activation("relu"), Dense(weight_var=2)
        >>> kernel_map(Network(Dense(), *layer)).expression.expand()
        -c*acos(c)/pi + c + sqrt(1 - c**2)/pi
        >>> kernel_map(Network(Dense(), Repeat(30, *layer))).series(1.5)
        c + 20*sqrt(2)*(1 - c)**(3/2)/pi
    """
    kernel = one_of("kernel", kernel, ("nngp", "ntk"))
    for label, layer, _ in walk(unrolled(net)):
        if layer.pixel_axes or layer.needs_pixels:
            raise InputError(
                f"{label}: the {layer.type_name} layer needs pixels, so the inputs' correlation "
                "does not fix the kernel. Only networks on vectors have a map or a spectrum"
            )
    variance = _input_variance(variance)
    parameters = {symbol.name: symbol for symbol in variance.free_symbols}
    parameters |= symbolic.parameters_of(net)
    name = "c"
    while name in parameters:
        name += "_"
    c = sp.Symbol(name, real=True)

    recursion = Recursion(with_symbols(net))
    shapes = pixel_shapes(recursion, ())
    steps = symbolic.NamedSteps(input_kernel=(variance, variance * c), parameters=parameters)

    def entry(*, diagonal: bool) -> sp.Expr:
        is_ntk = kernel == "ntk"
        return steps.kernel(recursion, shapes, 1, [((), ())], tangent=is_ntk, diagonal=diagonal)[0]

    try:
        diagonal = entry(diagonal=True)
        result = entry(diagonal=False)
    except entries.TooLargeError:
        raise InputError(
            f"the formula has over {entries.MAX_ENTRIES:,} steps, the limit; use fewer layers"
        ) from None
    if normalize:
        if diagonal == 0:
            raise InputError("the kernel is 0, so it cannot be normalized")
        result, diagonal = result / diagonal, sp.S.One
    definitions = listing.needed(steps.definitions(), [result, diagonal])
    return KernelMap(
        result, definitions, c, diagonal, kernel, parameters, steps.latex_names, net.values
    )


def _input_variance(variance: Any) -> sp.Expr:
    if isinstance(variance, sp.Expr) and variance.free_symbols:
        return variance
    if not errors.variance("variance", variance):
        raise InputError("variance must be above 0, since blank inputs have no correlation")
    return variance if isinstance(variance, sp.Rational) else exactly(float(variance))


def _correlations(c: ArrayLike) -> np.ndarray:
    try:
        found = np.asarray(c, float)
    except (TypeError, ValueError):
        found = np.array(np.nan)
    if not np.all(np.abs(found) <= 1 + _ROUNDING):
        raise InputError(f"c must be a correlation, from -1 to 1, or an array; got {shown(c)}")
    return np.asarray(np.clip(found, -1, 1))
