"""The rules applied to symbolic inputs, with a name for every step so that depth adds no size."""

import itertools
from collections.abc import Iterable, Mapping

import numpy as np
import sympy as sp

from widelimit.kernels import layers as nn
from widelimit.kernels import rules
from widelimit.kernels.activations import k11, k12, k22
from widelimit.kernels.geometry import NOTHING
from widelimit.kernels.network import Network
from widelimit.kernels.plan import Plan, Step

MAX_ENTRIES = 30_000
_DIGITS = 60
RESOLUTION = 1e-25  # of `evaluate`; a square root near 0 halves the digits

_Pixel = tuple[int, ...]
_Side = tuple[int, _Pixel]  # which of the two inputs, and a pixel of it
_Entry = tuple[_Side, _Side]


class TooLargeError(Exception):
    """The symbolic kernel would have more than MAX_ENTRIES steps."""


class NamedSteps:
    """Symbolic kernels that share one table of steps.

    Equal expressions get one name, so two kernels with the same name are equal for all inputs and
    variances, by induction over the table.
    """

    def __init__(self) -> None:
        self.names: dict[sp.Expr, sp.Symbol] = {}

    def kernel(
        self,
        network: Network,
        input_shape: tuple[int, ...],
        replace: Mapping[sp.Symbol, sp.Expr] | None = None,
    ) -> sp.Expr:
        """K(x, x') for symbolic x and x'. Layer l with weights has the symbols `scales(l)`."""
        plan = Plan(network, input_shape)
        steps = [*(plan.body or [plan.input]), *plan.head]
        goal: _Entry = ((0, ()), (1, ()))
        wanted: list[list[_Entry]] = [[goal]]
        for step in reversed(steps[1:]):
            needs = (need for entry in wanted[-1] for need in _needs(step, entry) if need)
            room = MAX_ENTRIES - sum(map(len, wanted))
            wanted.append(_at_most(room, needs))

        values: dict[_Entry, sp.Expr] = {}
        weighted = 0
        for step, entries in zip(steps, reversed(wanted), strict=True):
            weighted += isinstance(step.layer, nn.Affine)
            own = dict(zip((rules.weight_var, rules.bias_var), scales(weighted), strict=True))
            rule = _written_out(step).xreplace(own).xreplace(replace or {})
            values = {entry: self._name(_value(step, rule, entry, values)) for entry in entries}
        return values[goal]

    def evaluate(self, kernels: Iterable[sp.Expr], point: Mapping[str, float]) -> list[sp.Float]:
        """The kernels' values where the inputs and variances have those of `point`, by name."""
        known: dict[sp.Symbol, sp.Expr] = {}
        for expr, name in self.names.items():
            for symbol in expr.free_symbols - known.keys():
                known[symbol] = sp.Float(point[str(symbol)], _DIGITS)
            known[name] = expr.xreplace(known).evalf(_DIGITS)
        return [sp.re(kernel.xreplace(known)) for kernel in kernels]

    def _name(self, expr: sp.Expr) -> sp.Expr:
        if expr.is_Atom:
            return expr
        return self.names.setdefault(expr, sp.Symbol(f"step{len(self.names)}"))


def scales(layer: int) -> tuple[sp.Symbol, sp.Symbol]:
    """The weight and bias variance of a layer with weights, counted from 1."""
    return sp.Symbol(f"weight_var{layer}"), sp.Symbol(f"bias_var{layer}")


def _input_name(which: int, index: tuple[int, ...]) -> str:
    """The name of one number of input 0 or 1, at `index` = (*pixel, channel)."""
    return f"x{which}_" + "_".join(map(str, index))


def _at_most(count: int, entries: Iterable[_Entry]) -> list[_Entry]:
    distinct: dict[_Entry, None] = {}
    for entry in entries:
        distinct[entry] = None
        if len(distinct) > count:
            raise TooLargeError
    return list(distinct)


def _written_out(step: Step) -> sp.Expr:
    """The step's rule with its sizes put in and its sum expanded."""
    sizes = (rules.channels, rules.filter_size, rules.pixels)
    rule = step.rule.subs({s: step.constants[str(s)] for s in sizes if str(s) in step.constants})
    shares = np.atleast_1d(step.constants.get("filter_var", []))
    exact = {rules.filter_var[n]: sp.Rational(v) for n, v in enumerate(shares)}
    return rule.xreplace({total: total.doit() for total in rule.atoms(sp.Sum)}).xreplace(exact)


def _needs(step: Step, entry: _Entry) -> Iterable[_Entry | None]:
    """The entries before the step that `entry` depends on. None stands for zero padding."""
    (first, pixel1), (second, pixel2) = entry
    if isinstance(step.layer, nn.Activation):
        return [(entry[0], entry[0]), entry, (entry[1], entry[1])]
    if isinstance(step.layer, nn.Filtered):
        under = zip(_under(step, pixel1), _under(step, pixel2), strict=True)
        return [None if NOTHING in a + b else ((first, a), (second, b)) for a, b in under]
    if isinstance(step.layer, nn.Flatten):
        return (((first, a), (second, a)) for a in np.ndindex(step.shape))
    if isinstance(step.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
        weighted = map(tuple, np.argwhere(rules.projection(step.layer, step.shape)).tolist())
        return (((first, a), (second, b)) for a, b in itertools.product(weighted, repeat=2))
    return [entry]


def _under(step: Step, pixel: _Pixel) -> Iterable[_Pixel]:
    windows = zip(step.windows, pixel, strict=True)
    return itertools.product(*(w.sources(np.array([at]))[0].tolist() for w, at in windows))


def _value(step: Step, rule: sp.Expr, entry: _Entry, before: Mapping[_Entry, sp.Expr]) -> sp.Expr:
    if step.layer is None:
        sides = dict(zip((rules.x1, rules.x2), entry, strict=True))
        symbols = {}
        for element in rule.atoms(sp.Indexed):
            which, pixel = sides[element.base]
            symbols[element] = sp.Symbol(_input_name(which, (*pixel, *element.indices)))
        return rule.xreplace(symbols)

    needs = list(_needs(step, entry))
    known = [before[need] if need else sp.S.Zero for need in needs]
    if isinstance(step.layer, nn.Activation):
        return rule.xreplace(dict(zip((k11, k12, k22), known, strict=True)))
    if isinstance(step.layer, nn.Filtered):
        numbers = (sp.Integer(np.ravel_multi_index(pixel, step.shape)) for _, pixel in entry)
        at = dict(zip((rules.alpha1, rules.alpha2), numbers, strict=True))
        return rule.xreplace(at | {rules.window[n]: k for n, k in enumerate(known)})
    if isinstance(step.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
        h = rules.projection(step.layer, step.shape)
        pairs = ((h[need[0][1]], h[need[1][1]]) for need in needs if need)
        terms = (
            rule.xreplace({k12: k, rules.h1: sp.Rational(a), rules.h2: sp.Rational(b)})
            for k, (a, b) in zip(known, pairs, strict=True)
        )
        return sp.Add(*terms)
    return sp.Add(*(rule.xreplace({k12: k}) for k in known))
