"""A recursion's equations and moments, as quantities whose entries are formulas."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import sympy as sp

from widelimit.kernels.analysis import symbolic_entries as entries
from widelimit.kernels.analysis import symbolic_expectations as expectations
from widelimit.kernels.analysis.symbolic_entries import (
    Entry,
    EntryRecipe,
    InputPixel,
    Place,
    Quantity,
)
from widelimit.kernels.model.parameters import exactly
from widelimit.kernels.model.primitives import Filter, OwnMap, Sizes, Value
from widelimit.kernels.recursion import equations
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing, Moment
from widelimit.kernels.support.formulas import rules

KERNEL, TANGENT, SLOPE, MOMENT = "K", "T", "Kdot", "M"  # the letters that steps are named by
ATTENTION = "A"
_FED_BACK = "in"  # after a letter: what a recurrent step reads
_MOMENT_SYMBOLS = ((rules.k11, rules.h1), (rules.k22, rules.h2))  # on the left, and on the right


class Quantities:
    """`in_order` has each quantity after those that it reads, but for a recurrence's earlier steps.

    Args:
        shapes: The pixels of each value.
        of_inputs: The recipe of an entry of the input's kernel.
        variances: For the identity of some weights, what replaces their weight and bias variance.
    """

    def __init__(
        self,
        shapes: Mapping[Value, Sizes],
        of_inputs: Callable[[Place], EntryRecipe],
        variances: Mapping[object, tuple[sp.Expr, sp.Expr]],
    ) -> None:
        self._shapes = shapes
        self._of_inputs = of_inputs
        self._variances = variances
        self._of: dict[Equation | Moment, Quantity] = {}
        self._read_at_each_step: dict[Equation, Quantity] = {}
        self._moment_numbers = itertools.count(1)
        self.in_order: list[Quantity] = []

    def __getitem__(self, equation: Equation) -> Quantity:
        return self._of[equation]

    def add(self, equation: Equation, letter: str, number: int) -> int:
        """Add the equation's steps, numbered from `number`, and return how many there are."""
        for moment in filter(None, equation.moments):
            self._add_moment(moment)

        if equation.reads is Contraction.CHANNELS:
            recipe = self._of_inputs
        elif isinstance(equation.reads, Mixing):
            return self._add_mixing(equation, equation.reads, letter, number)
        elif equation.reads is Contraction.TRACE:
            assert equation.source is not None
            if not self._source_pixels(equation):  # a flatten of vectors
                self._of[equation] = self._of[equation.source]
                return 0
            recipe = functools.partial(self._trace, equation)
        else:
            if equation.feedback:
                read = functools.partial(self._fed_back, equation)
                self._read_at_each_step[equation] = self._new(letter + _FED_BACK, number, read)
            recipe = functools.partial(self._by_rule, equation, self._written_out(equation))
        self._of[equation] = self._new(letter, number, recipe)
        return 1

    def _new(self, letter: str, number: int, recipe: Callable[[Place], EntryRecipe]) -> Quantity:
        self.in_order.append(Quantity(letter, number, recipe))
        return self.in_order[-1]

    def _source_pixels(self, equation: Equation, side: int = 0) -> Sizes:
        assert equation.source is not None
        return self._shapes[equation.source.values[side]]

    def _written_out(self, equation: Equation) -> sp.Expr:
        """The equation's rule, with its constants put in and its sum expanded."""
        if equation.functions:
            return expectations.of_equation(equation)
        constants = {
            symbol: exactly(equation.constants[symbol.name])
            for symbol in equation.rule.atoms(rules.Constant)
        }
        if equation.weights and equation.weights.identity in self._variances:
            weight_var, bias_var = self._variances[equation.weights.identity]
            constants |= {rules.weight_var: weight_var, rules.bias_var: bias_var}
        rule = expanded(equation.rule, constants)
        if not isinstance(equation.reads, Filter):
            return rule

        size = equation.reads.positions
        shares = equation.reads.variances or [sp.Rational(1, size)] * size
        return rule.xreplace({rules.coefficients[n]: exactly(v) for n, v in enumerate(shares)})

    def _by_rule(self, equation: Equation, rule: sp.Expr, place: Place) -> EntryRecipe:
        """Of an entrywise equation or a filter."""
        if rule.is_zero:
            return entries.weighted_sum([])
        left, right = place
        fixed = {
            rules.alpha1: sp.S.Zero,
            rules.alpha2: sp.S.Zero if left.pixel == right.pixel else sp.S.One,
            rules.input1: sp.Integer(left.which),
            rules.input2: sp.Integer(right.which),
        }
        reads = self._moment_reads(equation, 0, left)
        if isinstance(equation.reads, Filter):
            assert equation.source is not None
            shapes = [self._source_pixels(equation, side) for side in (0, 1)]
            under = entries.under_filter(equation.reads, shapes, place)
            for position, read in enumerate(under):
                if read is None:
                    fixed[rules.window[position]] = sp.S.Zero
                else:
                    reads[rules.window[position]] = Entry(self._of[equation.source], read)
        elif equation.feedback:
            reads[rules.k12] = Entry(self._read_at_each_step[equation], place)
        elif equation.source:
            reads[rules.k12] = Entry(self._of[equation.source], place)
        reads |= self._moment_reads(equation, 1, right)
        if equation.other:
            reads[rules.other] = Entry(self._of[equation.other], place)
        recipe = entries.by_rule(rule, reads, fixed)
        return recipe._replace(divides_by_variances=equation.divides_by_variances)

    def _fed_back(self, equation: Equation, place: Place) -> EntryRecipe:
        assert equation.source is not None
        state_var = exactly(equation.constants[rules.state_var.name])
        term = Entry(self._of[equation.source], place)
        return entries.plus_earlier(term, self._of[equation], state_var, place)

    def _trace(self, equation: Equation, place: Place) -> EntryRecipe:
        assert equation.source is not None
        pixels = entries.every_pixel(self._source_pixels(equation))
        weight = equation.rule.diff(rules.k12).xreplace({rules.pixels: sp.Integer(len(pixels))})
        places = (tuple(InputPixel(side.which, pixel) for side in place) for pixel in pixels)
        return entries.weighted_sum((weight, Entry(self._of[equation.source], at)) for at in places)

    def _add_mixing(self, equation: Equation, maps: Mixing, letter: str, number: int) -> int:
        assert equation.source is not None
        left, right = (
            []
            if isinstance(pixel_map, OwnMap)
            else entries.rows_in_turn(pixel_map, self._source_pixels(equation, side))
            for side, pixel_map in enumerate(maps)
        )
        numbers = itertools.count(number)
        quantity = self._of[equation.source]
        for rows in itertools.zip_longest(left, right, fillvalue=entries.in_place):
            recipe = functools.partial(entries.mixed, equation.rule, quantity, rows)
            quantity = self._new(letter, next(numbers), recipe)
        for side, matrix in enumerate(equation.moments):
            if matrix is not None:
                recipe = functools.partial(self._after_matrix, matrix, quantity, side)
                quantity = self._new(letter, next(numbers), recipe)
        self._of[equation] = quantity
        return next(numbers) - number

    # Moments

    def _moment_reads(self, equation: Equation, side: int, at: InputPixel) -> dict[sp.Expr, Entry]:
        moment = equation.moments[side]
        symbols = _MOMENT_SYMBOLS[side]
        if moment is None or not equation.rule.has(*symbols):  # an NTK drops the means
            return {}
        return dict.fromkeys(symbols, self._entry(moment, at))

    def _entry(self, moment: Moment, at: InputPixel) -> Entry:
        if isinstance(moment, equations.Variance):
            return Entry(self._of[moment.equation], (at, at))
        if isinstance(moment, equations.PixelAverage):  # one number serves every pixel
            at = InputPixel(at.which, ())
        return Entry(self._of[moment], (at,))

    def _add_moment(self, moment: Moment) -> None:
        if isinstance(moment, equations.Variance) or moment in self._of:
            return
        for part in moment.of:
            self._add_moment(part)

        if isinstance(moment, equations.AttentionWeights):
            recipe = functools.partial(self._attention, moment)
            quantity = self._new(ATTENTION, next(self._moment_numbers), recipe)
        elif isinstance(moment, equations.RecurrentVariance):
            quantity = self._add_recurrent_variance(moment)
        elif isinstance(moment, equations.Mixed):
            quantity = self._of[moment.of[0]]
            for row in entries.rows_in_turn(moment.pixel_map, self._moment_pixels(moment.of[0])):
                recipe = functools.partial(entries.mixed, rules.h1 * rules.k12, quantity, [row])
                quantity = self._new(MOMENT, next(self._moment_numbers), recipe)
        else:
            recipe = functools.partial(self._moment_recipe, moment)
            quantity = self._new(MOMENT, next(self._moment_numbers), recipe)
        self._of[moment] = quantity

    def _add_recurrent_variance(self, moment: equations.RecurrentVariance) -> Quantity:
        """The variances before and after the activation read each other, a step at a time."""
        mean_square = expectations.of_states(moment.function)

        def before(place: Place) -> EntryRecipe:
            driven = self._entry(moment.of[0], *place)
            return entries.plus_earlier(driven, of_states, exactly(moment.state_var), place)

        def after(place: Place) -> EntryRecipe:
            symbols = rules.k11, rules.k12, rules.k22
            return entries.by_rule(mean_square, dict.fromkeys(symbols, Entry(variances, place)))

        variances = self._new(MOMENT, next(self._moment_numbers), before)
        of_states = self._new(MOMENT, next(self._moment_numbers), after)
        return variances

    def _attended(self, matrix: Moment, pixel: Sizes) -> list[Sizes]:
        assert isinstance(matrix, equations.AttentionWeights)
        pixels = entries.every_pixel(self._moment_pixels(matrix))
        return [each for each in pixels if each <= pixel or not matrix.pixel_map.causal]

    def _attention(self, moment: equations.AttentionWeights, place: Place) -> EntryRecipe:
        score_var = exactly(moment.pixel_map.score_var)
        attended = self._attended(moment, place[0].pixel)
        return entries.softmax(self._of[moment.equation], score_var, attended, place)

    def _after_matrix(
        self, matrix: Moment, source: Quantity, side: int, place: Place
    ) -> EntryRecipe:
        attended = self._attended(matrix, place[side].pixel)
        return entries.matrix_times(self._of[matrix], source, attended, side, place)

    def _moment_pixels(self, moment: Moment) -> Sizes:
        if isinstance(moment, equations.Variance | equations.AttentionWeights):
            return self._shapes[moment.equation.values[0]]
        before = self._moment_pixels(moment.of[0])
        if isinstance(moment, equations.Mixed):
            return entries.pixels_after(moment.pixel_map, before)
        return before

    def _moment_recipe(self, moment: Moment, place: Place) -> EntryRecipe:
        (at,) = place
        if isinstance(moment, equations.PixelAverage):
            pixels = entries.every_pixel(self._moment_pixels(moment))
            reads = [self._entry(moment.of[0], InputPixel(at.which, pixel)) for pixel in pixels]
            return entries.weighted_sum((sp.Rational(1, len(reads)), read) for read in reads)

        parts: Sequence[Entry] = [self._entry(part, at) for part in moment.of]
        match moment:
            case equations.MeanOfActivation():
                return entries.by_rule(expectations.mean(moment.function), {rules.k11: parts[0]})
            case equations.Gain():
                return entries.by_rule(expectations.gain(moment.function), {rules.k11: parts[0]})
            case equations.Added():
                return entries.weighted_sum(zip(moment.factors, parts, strict=True))
            case equations.Times():
                return EntryRecipe(parts, lambda values: sp.Mul(*values))
        raise AssertionError(f"{type(moment).__name__} has no formula")


def expanded(rule: sp.Expr, constants: Mapping[sp.Symbol, sp.Expr]) -> sp.Expr:
    """The rule with its constants put in, and then the terms of its sum written out."""
    rule = rule.xreplace(constants)
    return rule.xreplace({total: total.doit() for total in rule.atoms(sp.Sum)})
