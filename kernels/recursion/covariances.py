"""From a network's primitives to the equations of its covariances (Yang, Tensor Programs I)."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import sympy as sp

from widelimit.kernels.model.network import Network, keeps_pixels, program_of
from widelimit.kernels.model.parameters import exactly
from widelimit.kernels.model.primitives import (
    Blocks,
    Combination,
    Delay,
    Embedding,
    Flattened,
    Input,
    Masked,
    Mix,
    Multiplied,
    Neighbours,
    Pointwise,
    Recurrence,
    Softmax,
    Value,
    Weights,
)
from widelimit.kernels.recursion import equations
from widelimit.kernels.recursion.channel_laws import MONTE_CARLO, Rescaled, no_formula
from widelimit.kernels.recursion.equations import Contraction, Equation, Mixing, Moment
from widelimit.kernels.recursion.normal_form import NormalForm
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.formulas import rules

MAX_EQUATIONS = 200_000

# A covariance, as equations with their factors. With none, it is 0.
_Sum: TypeAlias = dict[Equation, sp.Expr]
_Pair: TypeAlias = tuple[Value, Value]
_LEFT, _RIGHT = 0, 1


class CorrelatedSum(NamedTuple):
    """The covariances of a sum and of its two terms, which may cancel."""

    total: Equation
    first: Equation
    second: Equation


class Recursion:
    """The equations of a network's NNGP kernel, each after those it reads. The last is the kernel.

    A network whose limit has no formula is refused, with the layer at fault.
    """

    def __init__(self, network: Network) -> None:
        self.program = program_of(network)
        self.keeps_pixels = keeps_pixels(network)
        try:
            form = NormalForm(self.program)
            builder = _Builder(form)
        except RecursionError:
            raise InputError(
                "too many of the network's branches in a row have no weights, so its covariances "
                f"nest too deeply. {MONTE_CARLO}"
            ) from None
        self.values = form.values
        self.result = builder.own[form.output]
        self.equations = equations.needed_for(self.result, builder.equations)
        needed = set(self.equations)
        self.correlated_sums = [each for each in builder.correlated_sums if needed.issuperset(each)]

    @property
    def has_masks(self) -> bool:
        """Whether equal inputs differ, as dropout makes them."""
        return any(isinstance(value, Masked) for value in self.values)


class _Builder:
    def __init__(self, form: NormalForm) -> None:
        self._laws = form.laws
        self._rank = {value: rank for rank, value in enumerate(form.values)}
        self._between: dict[tuple[Value, ...], _Sum] = {}
        self._moments: dict[tuple[Any, ...], Moment] = {}
        self._states: dict[_Pair, Equation] = {}
        self._label = ""  # of the layer whose covariance is being found
        self.equations: list[Equation] = []
        self.own: dict[Value, Equation] = {}
        self.correlated_sums: list[CorrelatedSum] = []
        for value in form.values:
            self._label = value.label
            self.own[value] = self._as_equation(self._own(value), (value, value))
            if isinstance(value, Combination) and self._between.get(value.sources):
                first, second = (self.own[term] for term in value.sources)
                self.correlated_sums.append(CorrelatedSum(self.own[value], first, second))

    def _new(self, pair: _Pair, rule: sp.Expr, **fields: Any) -> Equation:
        if len(self.equations) == MAX_EQUATIONS:
            raise InputError(
                f"{self._label}: the covariances between its branches take over "
                f"{MAX_EQUATIONS:,} equations, the limit. {MONTE_CARLO}"
            )
        self.equations.append(Equation(label=self._label, values=pair, rule=rule, **fields))
        return self.equations[-1]

    def _step(self, pair: _Pair, rule: sp.Expr, before: _Pair, **fields: Any) -> _Sum:
        """A rule that is proportional to the covariance of the pair `before`."""
        covariance = self._covariance(*before)
        if not covariance:
            return {}
        source = self._as_equation(covariance, before)
        return {self._new(pair, rule, source=source, **fields): sp.S.One}

    # A value with itself

    def _own(self, value: Value) -> _Sum:
        pair = value, value
        match value:
            case Input():
                return {self._new(pair, rules.INPUT, reads=Contraction.CHANNELS): sp.S.One}
            case Weights():
                return self._through_weights(value, value)
            case Recurrence():
                return self._before_states(value, value)
            case Pointwise():
                return self._expectation(value, value)
            case Multiplied():
                return self._of_products(pair, value.sources, value.sources)
            case Combination(sources=(source,), factors=(factor,)):
                fields: dict[str, Any] = {"constants": {"share": factor * factor}}
                return self._step(pair, rules.SCALE, (source, source), **fields)
            case Combination():
                terms = list(zip(value.sources, value.factors, strict=True))
                return _added(
                    (self._covariance(first, second), factor * other_factor)
                    for first, factor in terms
                    for second, other_factor in terms
                )
            case Blocks():
                blocks = zip(value.sources, value.shares or (), strict=True)
                return _added(({self.own[block]: sp.S.One}, exactly(s)) for block, s in blocks)

        before = value.source, value.source
        match value:
            case Mix():
                return self._mixed(pair, value, value)
            case Flattened():
                return self._step(pair, rules.FLATTEN, before, reads=Contraction.TRACE)
            case Masked():
                return self._step(pair, rules.DROPOUT, before, constants={"rate": value.rate})
            case Rescaled():
                divisor = self._divisor(value)
                return self._step(pair, rules.LAYER_NORM, before, moments=(divisor, divisor))
        raise AssertionError(f"{type(value).__name__} is not in the normal form")

    # A value with itself, or with another use of the same weights

    def _through_weights(self, left: Weights, right: Weights) -> _Sum:
        rule = rules.POSITIONS if isinstance(left, Embedding) else rules.DENSE
        constants = {"weight_var": left.weight_var, "bias_var": left.bias_var}
        if left.filter:
            rule = rules.CONV if left.filter.shared else rules.LOCAL
            size = left.filter.positions
            constants["filter_size"] = size
            constants["coefficients"] = list(left.filter.variances or [1 / size] * size)
        before = left.source, right.source
        equation = self._new(
            (left, right),
            rule,
            constants=constants,
            source=self._as_equation(self._covariance(*before), before),
            reads=left.filter,
            weights=left,
        )
        return {equation: sp.S.One}

    def _of_states(self, left: Recurrence, right: Recurrence) -> Equation:
        """The covariance after the activation, which each step takes from the step before."""
        pair = left, right
        if pair not in self._states:
            before = left.source, right.source
            self._states[pair] = self._new(
                pair,
                rules.EXPECTATION,
                constants={"state_var": left.weight_var},
                source=self._as_equation(self._covariance(*before), before),
                moments=(self._variance(left), self._variance(right)),
                functions=(left.function, right.function),
                feedback=Weights(left.label, (), left.identity, left.weight_var, 0, left.trainable),
            )
        return self._states[pair]

    def _before_states(self, left: Recurrence, right: Recurrence) -> _Sum:
        pair = left, right
        states = self._of_states(left, right)
        delayed = self._new(pair, rules.PROJECT, source=states, reads=Mixing(Delay(), Delay()))
        constants = {"weight_var": left.weight_var, "bias_var": 0.0}
        carried = self._new(
            pair, rules.DENSE, constants=constants, source=delayed, weights=states.feedback
        )
        return {self._new(pair, rules.SUM, source=states.source, other=carried): sp.S.One}

    def _mixed(self, pair: _Pair, left: Mix | None, right: Mix | None) -> _Sum:
        """A side that is None stays as it is."""
        before = (left.source if left else pair[_LEFT], right.source if right else pair[_RIGHT])
        reads = Mixing(left.pixel_map if left else None, right.pixel_map if right else None)
        moments = self._matrix(left), self._matrix(right)
        return self._step(pair, rules.PROJECT, before, reads=reads, moments=moments)

    # Two values, as where branches are joined

    def _covariance(self, left: Value, right: Value) -> _Sum:
        if left is right:
            return {self.own[left]: sp.S.One}
        if (left, right) not in self._between:
            self._between[left, right] = self._of_two((left, right))
        return self._between[left, right]

    def _of_two(self, pair: _Pair) -> _Sum:
        left, right = pair
        if self._laws[left].in_blocks or self._laws[right].in_blocks:
            return self._of_blocks(pair)
        if self._laws.are_independent(left, right):
            means = self._mean(left), self._mean(right)
            if None in means:
                return {}
            return {self._new(pair, rules.MEANS, moments=means): sp.S.One}

        if isinstance(left, Mix) and isinstance(right, Mix) and left.pixel_map == right.pixel_map:
            return self._mixed(pair, left, right)
        if isinstance(left, Weights) and isinstance(right, Weights):
            return self._through_weights(left, right)
        if isinstance(left, Recurrence) and isinstance(right, Recurrence):
            return self._before_states(left, right)
        # The later value may be made from the earlier, so its last step is undone first.
        for side in sorted((_LEFT, _RIGHT), key=lambda side: -self._rank[pair[side]]):
            found = self._undoing(pair, side)
            if found is not None:
                return found

        if isinstance(left, Pointwise) and isinstance(right, Pointwise):
            return self._expectation(left, right)
        if isinstance(left, Multiplied) and isinstance(right, Multiplied):
            for factors in (right.sources, right.sources[::-1]):
                crossed = zip(left.sources, factors[::-1], strict=True)
                if all(self._laws.are_independent(*each) for each in crossed):
                    return self._of_products(pair, left.sources, factors)
        raise self._no_rule(pair)

    def _no_rule(self, pair: _Pair) -> InputError:
        left, right = pair
        return no_formula(
            self._label,
            f"joins the outputs of {left.label} and {right.label}, which share weights",
            "end a branch with a dense, conv or local layer",
        )

    def _of_blocks(self, pair: _Pair) -> _Sum:
        """Only tied weights read two values that the normal form has not cut into blocks."""
        sides = [side for side in (_LEFT, _RIGHT) if self._laws[pair[side]].in_blocks]
        for side in sides:
            if not isinstance(pair[side], Blocks):
                found = self._undoing(pair, side)
                if found is None:
                    raise self._no_rule(pair)
                return found
        (shares, *others) = {value.shares or () for value in pair if isinstance(value, Blocks)}
        if others:
            raise self._no_rule(pair)
        left, right = (
            value.sources if isinstance(value, Blocks) else (value,) * len(shares) for value in pair
        )
        blocks = zip(left, right, shares, strict=True)
        return _added((self._covariance(a, b), exactly(share)) for a, b, share in blocks)

    def _undoing(self, pair: _Pair, side: int) -> _Sum | None:
        """The covariance in terms of the sources of one side, or None if it has no such rule."""
        value = pair[side]
        partner = pair[1 - side]

        def sided(own: Any, opposite: Any) -> tuple[Any, Any]:
            return (own, opposite) if side == _LEFT else (opposite, own)

        def times(source: Value, factor: sp.Expr, moment: Moment | None) -> _Sum:
            if moment is None:
                return {}
            before = sided(source, partner)
            moments = sided(moment, None)
            return self._step(pair, rules.k12 * factor, before, moments=moments)

        h = (rules.h1, rules.h2)[side]
        match value:
            case Combination():
                terms = zip(value.sources, value.factors, strict=True)
                return _added((self._covariance(*sided(term, partner)), f) for term, f in terms)
            case Mix():
                return self._mixed(pair, *sided(value, None))
            case Rescaled():
                variance = (rules.k11, rules.k22)[side]
                return times(value.source, 1 / sp.sqrt(variance), self._divisor(value))
            case Masked() if not self._laws[partner].origins & self._laws.origin(value.identity):
                return self._covariance(*sided(value.source, partner))  # the mask has mean 1
            case Pointwise() if not self._laws[partner].not_gaussian:
                gain = self._moment(equations.Gain, (self._variance(value.source),), value.function)
                return times(value.source, h, gain)
            case Multiplied():
                for kept, apart in (value.sources, value.sources[::-1]):
                    if self._laws.are_independent(apart, partner):
                        return times(kept, h, self._mean(apart))
        return None

    def _expectation(self, left: Pointwise, right: Pointwise) -> _Sum:
        before = first, second = left.source, right.source
        if (
            isinstance(first, Recurrence)
            and isinstance(second, Recurrence)
            and left.function == right.function == first.function
        ):
            return {self._of_states(first, second): sp.S.One}
        equation = self._new(
            (left, right),
            rules.EXPECTATION,
            source=self._as_equation(self._covariance(*before), before),
            moments=(self._variance(left.source), self._variance(right.source)),
            functions=(left.function, right.function),
        )
        return {equation: sp.S.One}

    def _of_products(self, pair: _Pair, left: tuple[Value, ...], right: tuple[Value, ...]) -> _Sum:
        """E[a b c d] = E[a c] E[b d], where a and c are independent of b and d."""
        pairs = list(zip(left, right, strict=True))
        if not all(self._covariance(*each) for each in pairs):
            return {}
        factors = [self._as_equation(self._covariance(*each), each) for each in pairs]
        first, second = sorted(factors, key=_is_means)
        if _is_means(second):
            return {
                self._new(pair, rules.TIMES_MEANS, source=first, moments=second.moments): sp.S.One
            }
        return {self._new(pair, rules.PRODUCT, source=first, other=second): sp.S.One}

    def _as_equation(self, covariance: _Sum, pair: _Pair) -> Equation:
        """Add up the terms. Means come last, so that each joins a covariance that is there."""
        if not covariance:  # tied weights still add their bias to it
            zeros = (self._moment(equations.Added, (self._variance(each),), (0,)) for each in pair)
            return self._new(pair, rules.MEANS, moments=tuple(zeros))
        (total, share), *terms = sorted(covariance.items(), key=lambda term: _is_means(term[0]))
        for term, other_share in terms:
            if _is_means(term):
                total = self._times(total, share, pair)
                fields = {"constants": {"share": other_share}, "moments": term.moments}
                total = self._new(pair, rules.PLUS_MEANS, source=total, **fields)
            elif share == other_share == 1:
                total = self._new(pair, rules.SUM, source=total, other=term)
            else:
                shares = {"share": share, "other_share": other_share}
                total = self._new(
                    pair, rules.WEIGHTED_SUM, source=total, other=term, constants=shares
                )
            share = sp.S.One
        total = self._times(total, share, pair)
        self._between[pair] = {total: sp.S.One}
        return total

    def _times(self, equation: Equation, share: sp.Expr, pair: _Pair) -> Equation:
        if share == 1:
            return equation
        return self._new(pair, rules.SCALE, source=equation, constants={"share": share})

    # Moments

    def _moment(self, kind: Callable[..., Moment], *fields: Any) -> Moment:
        """Equal moments are one object, so that they are computed once."""
        return self._moments.setdefault((kind, *fields), kind(*fields))

    def _variance(self, value: Value) -> Moment:
        if isinstance(value, Recurrence):
            driven = (self._variance(value.source),)
            return self._moment(
                equations.RecurrentVariance, driven, value.function, value.weight_var
            )
        return self._moment(equations.Variance, (), self.own[value])

    def _matrix(self, value: Mix | None) -> Moment | None:
        """That of a map which differs from input to input."""
        match value:
            case Mix(pixel_map=Neighbours()):
                return self._moment(equations.Adjacency, (), value.pixel_map)
            case Mix(pixel_map=Softmax()):
                scored = self.own[value.source.source]
                return self._moment(equations.AttentionWeights, (), scored, value.pixel_map)
        return None

    def _divisor(self, value: Rescaled) -> Moment:
        variance = self._variance(value.by)
        return self._moment(equations.PixelAverage, (variance,)) if value.over_pixels else variance

    def _mean(self, value: Value) -> Moment | None:
        """The mean of the value's channels, or None if that is 0."""
        if not self._laws[value].not_centred:
            return None
        if (value,) not in self._moments:
            self._moments[value,] = self._mean_of_sources(value)
        return self._moments[value,]

    def _mean_of_sources(self, value: Value) -> Moment:
        if isinstance(value, Pointwise):
            return self._moment(
                equations.MeanOfActivation, (self._variance(value.source),), value.function
            )
        means = [self._mean(source) for source in value.sources]
        present = tuple(mean for mean in means if mean)
        match value:
            case Combination():
                factors = (f for f, mean in zip(value.factors, means, strict=True) if mean)
                return self._moment(equations.Added, present, tuple(factors))
            case Multiplied():
                return self._moment(equations.Times, present)
            case Mix() if matrix := self._matrix(value):
                return self._moment(equations.MatrixTimes, (matrix, *present))
            case Mix():
                return self._moment(equations.Mixed, present, value.pixel_map)
        assert isinstance(value, Masked)
        return present[0]


def _is_means(equation: Equation) -> bool:
    return equation.source is None and equation.reads is None


def _added(terms: Iterable[tuple[_Sum, sp.Expr]]) -> _Sum:
    """The sum of pairs of a covariance and its factor."""
    total: _Sum = {}
    for covariance, factor in terms:
        for equation, share in covariance.items():
            total[equation] = total.get(equation, sp.S.Zero) + factor * share
    return total
