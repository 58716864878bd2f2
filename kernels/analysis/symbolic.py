"""The equations on symbolic inputs, with a name for every step so that depth adds no size."""

import functools
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy as sp

from widelimit.kernels.analysis import symbolic_entries as entries
from widelimit.kernels.analysis.symbolic_entries import (
    Entry,
    EntryRecipe,
    InputPixel,
    Place,
    Quantity,
)
from widelimit.kernels.analysis.symbolic_quantities import (
    KERNEL,
    SLOPE,
    TANGENT,
    Quantities,
    expanded,
)
from widelimit.kernels.model.network import Network, every_layer, with_symbols
from widelimit.kernels.model.parameters import finite
from widelimit.kernels.model.primitives import (
    Embedding,
    Mix,
    Recurrence,
    Sizes,
    Softmax,
    Value,
    Weights,
)
from widelimit.kernels.model.program import Program
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.recursion.tangent import tangents
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules

DIGITS = 60
_SIDES = "xy"
LATEX_LETTERS = {TANGENT: r"\Theta", SLOPE: r"\dot{K}"}

norm1, norm2 = sp.symbols("norm1 norm2", positive=True)
inner = sp.Symbol("inner", real=True)


class NamedSteps:
    """Symbolic kernels that share one table of steps.

    Equal expressions get one name, so two kernels with the same name are equal for all inputs and
    variances, by induction over the table.

    Args:
        symbolic_variances: If true, layer l with weights has the symbols `scales(l)`.
        by_norms: If true, inputs enter as `norm1`, `norm2` and `inner`.
        input_kernel: If given, K(x, x) and K(x, y) of two inputs that have the same norm.
        parameters: The one symbol to use for each of these names.
        blanks: If true, a variance over itself is its sign and not 1, so that the formula also
            holds where layer norm meets a variance of 0.

    Attributes:
        cancelled: The variances that were taken to be positive, for want of `blanks`.
    """

    def __init__(
        self,
        *,
        symbolic_variances: bool = False,
        by_norms: bool = False,
        input_kernel: tuple[sp.Expr, sp.Expr] | None = None,
        parameters: Mapping[str, sp.Symbol] | None = None,
        blanks: bool = False,
    ) -> None:
        self._symbolic_variances = symbolic_variances
        self._by_norms = by_norms
        self._input_kernel = input_kernel
        self._parameters = parameters or {}
        self._blanks = blanks
        self.cancelled: list[sp.Expr] = []
        self.names: dict[sp.Expr, sp.Symbol] = {}
        self.latex_names: dict[sp.Symbol, str] = {}

    def definitions(self) -> dict[sp.Symbol, sp.Expr]:
        """Each step's expression, in the names of those before it."""
        return {name: expr for expr, name in self.names.items()}

    def kernel(
        self,
        recursion: Recursion,
        shapes: Mapping[Value, Sizes],
        channels: int,
        pairs: Sequence[tuple[Sizes, Sizes]],
        *,
        tangent: bool = False,
        diagonal: bool = False,
    ) -> list[sp.Expr]:
        """K(x, y) for symbolic x and y, or with `tangent` the NTK.

        Args:
            recursion: The network's equations.
            shapes: The pixels of each of its values.
            channels: How many an input has.
            pairs: Each is a pixel of x's output and one of y's. After a readout, a pixel is ().
            tangent: Whether the NTK is wanted.
            diagonal: Whether K(x, x) is wanted in place of K(x, y).

        Returns:
            The kernel's entry for each pair.
        """
        quantities, result = self._quantities(recursion, shapes, channels, tangent=tangent)
        second = 0 if diagonal else 1
        goals = [Entry(result, (InputPixel(0, a), InputPixel(second, b))) for a, b in pairs]
        recipes = _recipes_for(goals, quantities)
        values: dict[Entry, sp.Expr] = {}
        waiting = [Entry(each, place) for each in quantities for place in recipes[each]][::-1]
        while waiting:
            entry = waiting.pop()
            recipe = recipes[entry.quantity][entry.place]
            if missing := [read for read in recipe.reads if read not in values]:  # earlier steps
                waiting += [entry, *missing]
            elif entry not in values:
                expr = self._applied(recipe, [values[read] for read in recipe.reads])
                values[entry] = self._named(expr, entry)
        return [values[goal] for goal in goals]

    def _quantities(
        self, recursion: Recursion, shapes: Mapping[Value, Sizes], channels: int, *, tangent: bool
    ) -> tuple[list[Quantity], Quantity]:
        """All of them in order, and the one that is the result."""
        variances = _variance_symbols(recursion.program) if self._symbolic_variances else {}
        if self._input_kernel:
            of_inputs = functools.partial(_of_equal_norms, self._input_kernel)
        elif self._by_norms:
            of_inputs = functools.partial(_by_norms, channels)
        else:
            rule = expanded(rules.INPUT, {rules.channels: sp.Integer(channels)})
            of_inputs = functools.partial(_by_channels, rule)
        quantities = Quantities(shapes, of_inputs, variances)

        for_tangent = tangents(recursion.equations) if tangent else {}
        skipped = _numbers_skipped(recursion.program, shapes)
        steps, gaps = 0, 0
        for equation in recursion.equations:
            # A step that the normal form has moved keeps the label of an earlier layer.
            gaps = max(gaps, skipped.get(equation.label, 0))
            number = steps + gaps
            steps += quantities.add(equation, KERNEL, number)
            for added, letter in _lettered(for_tangent.get(equation, ())):
                quantities.add(added, letter, number)
        result = for_tangent[recursion.result][-1] if tangent else recursion.result
        return quantities.in_order, quantities[result]

    def _applied(self, recipe: EntryRecipe, read: Sequence[sp.Expr]) -> sp.Expr:
        expr = recipe.formula(read)
        if self._parameters:
            named = (symbol for symbol in expr.free_symbols if symbol not in self.latex_names)
            expr = expr.xreplace({s: self._parameters.get(s.name, s) for s in named})
        if recipe.divides_by_variances and expr == 1:
            if self._blanks:
                return sp.sign(read[0])
            self.cancelled.append(read[0])
        return expr

    def _named(self, expr: sp.Expr, entry: Entry) -> sp.Expr:
        if expr.is_Atom:
            return expr
        if expr not in self.names:
            name = sp.Symbol(_plain_name(entry))
            if name in self.latex_names or name.name in self._parameters:  # it is taken
                name = sp.Dummy(name.name)
            self.names[expr] = name
            self.latex_names[name] = _latex_name(entry)
        return self.names[expr]


def scales(layer: int) -> tuple[sp.Symbol, sp.Symbol]:
    """The weight and bias variance of a layer with weights, counted from 1."""
    return sp.Symbol(f"weight_var{layer}"), sp.Symbol(f"bias_var{layer}")


def parameters_of(net: Network) -> dict[str, sp.Symbol]:
    """One symbol for each parameter, by name. Of namesakes, it is the one that assumes the most."""
    symbols = {symbol for layer in every_layer(with_symbols(net)) for symbol in layer.symbols}
    in_order = sorted(symbols, key=lambda s: (s.name, len(s.assumptions0), sp.srepr(s)))
    return {symbol.name: symbol for symbol in in_order}


def input_symbol(which: int, index: tuple[int, ...]) -> sp.Symbol:
    """One number of input 0 or 1, at `index` = (*pixel, channel)."""
    return sp.Symbol("_".join([_SIDES[which], *map(str, index)]))


def evaluate(
    steps: Mapping[sp.Symbol, sp.Expr], results: Iterable[sp.Expr], point: Mapping[str, Any]
) -> list[sp.Expr]:
    """The results, where `point` has a number under the name of each symbol that is not a step."""
    known: dict[sp.Symbol, sp.Expr] = {}

    def value_of(symbol: sp.Symbol) -> float | sp.Float:
        if str(symbol) not in point:
            raise InputError(f"values has no entry for {symbol}")
        given = point[str(symbol)]
        return given if isinstance(given, sp.Float) else finite(str(symbol), given)

    def value(expr: sp.Expr) -> sp.Expr:
        symbols = expr.free_symbols
        for symbol in sorted(symbols - known.keys(), key=str):
            known[symbol] = sp.Float(value_of(symbol), DIGITS)
        number = entries.substituted(expr, {symbol: known[symbol] for symbol in symbols})
        return sp.re(number.evalf(DIGITS))

    for name, expr in steps.items():
        known[name] = value(expr)
    return [value(result) for result in results]


def _recipes_for(
    goals: Sequence[Entry], quantities: Sequence[Quantity]
) -> dict[Quantity, dict[Place, EntryRecipe]]:
    """Of the entries that the goals depend on, and of no others."""
    waiting: dict[Quantity, dict[Place, None]] = {quantity: {} for quantity in quantities}
    for quantity, place in goals:
        waiting[quantity][place] = None

    recipes: dict[Quantity, dict[Place, EntryRecipe]] = {quantity: {} for quantity in quantities}
    count = len(goals) - 1  # a kernel's result is not one of its steps
    while any(waiting.values()):  # a recurrence takes a pass for each of its steps
        for quantity in reversed(quantities):
            places, waiting[quantity] = waiting[quantity], {}
            for place in places:
                recipes[quantity][place] = quantity.recipe(place)
                for source, read in recipes[quantity][place].reads:
                    if read not in recipes[source] and read not in waiting[source]:
                        waiting[source][read] = None
                        count += 1
                entries.require_room(count)
    return recipes


def _by_norms(channels: int, place: Place) -> EntryRecipe:
    left, right = place
    product = inner
    if left.which == right.which:
        product = (norm1, norm2)[left.which] ** 2
    return EntryRecipe([], lambda _: product / channels)


def _of_equal_norms(input_kernel: tuple[sp.Expr, sp.Expr], place: Place) -> EntryRecipe:
    left, right = place
    return EntryRecipe([], lambda _: input_kernel[left.which != right.which])


def _by_channels(rule: sp.Expr, place: Place) -> EntryRecipe:
    sides = dict(zip((rules.x1, rules.x2), place, strict=True))

    def formula(_: object) -> sp.Expr:
        symbols = {}
        for element in rule.atoms(sp.Indexed):
            which, pixel = sides[element.base]
            symbols[element] = input_symbol(which, (*pixel, *element.indices))
        return rule.xreplace(symbols)

    return EntryRecipe([], formula)


def _variance_symbols(program: Program) -> dict[object, tuple[sp.Symbol, sp.Symbol]]:
    """By the identity of the weights, which are numbered in the order in which they run."""
    for value in program.values:
        attends = isinstance(value, Mix) and isinstance(value.pixel_map, Softmax)
        if attends or isinstance(value, Embedding | Recurrence):
            raise InputError(
                f"symbolic_variances names a weight_var and a bias_var for each layer, and "
                f"{value.label} has other variances. Give the layers SymPy symbols in their keys"
            )
    identities = dict.fromkeys(v.identity for v in program.values if isinstance(v, Weights))
    return {identity: scales(number) for number, identity in enumerate(identities, 1)}


def _numbers_skipped(program: Program, shapes: Mapping[Value, Sizes]) -> dict[str, int]:
    """For each layer's label, how many numbers before it name no step.

    A fork takes a number. So does the end of its first branch, if that has pixels.
    """
    forks: Counter[Value] = Counter()
    ends: Counter[Value] = Counter()
    for built in program.layers:
        site = built.site
        if site.ends:
            forks[site.source] += 1
            if shapes[site.ends[0]]:
                ends[site.ends[0]] += 1

    skipped, total = {}, 0
    for built in program.layers:
        total += forks.pop(built.site.source, 0)
        skipped[built.site.label] = total
        total += ends.pop(built.output, 0)
    return skipped


def _lettered(added: Sequence[Equation]) -> Iterable[tuple[Equation, str]]:
    """The equations that give one NTK, with their letters. The terms of a product are Ta and Tb."""
    for equation, suffix in zip(added, string.ascii_lowercase, strict=False):
        if equation is added[-1]:
            yield equation, TANGENT
        elif equation.is_slope:
            yield equation, SLOPE
        else:
            yield equation, TANGENT + suffix


def _plain_name(entry: Entry) -> str:
    sides = (_SIDES[which] + "_".join(map(str, pixel)) for which, pixel in entry.place)
    return f"{entry.quantity.letter}{entry.quantity.number}_{'_'.join(sides)}"


def _latex_name(entry: Entry) -> str:
    sides = []
    for which, pixel in entry.place:
        subscript = "_{" + ",".join(map(str, pixel)) + "}" if pixel else ""
        sides.append(_SIDES[which] + subscript)
    letter = LATEX_LETTERS.get(entry.quantity.letter, entry.quantity.letter)
    return f"{letter}^{{({entry.quantity.number})}}({', '.join(sides)})"
