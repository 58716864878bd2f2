"""The rules applied to symbolic inputs, with a name for every step so that depth adds no size."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import sympy as sp

from widelimit.kernels.compiler.graph import Graph, Node
from widelimit.kernels.expectations import quadrature
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion import layer_rules
from widelimit.kernels.recursion.geometry import NOTHING
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k11, k12, k22

MAX_ENTRIES = 30_000
_DIGITS = 60
_SIDES = "xy"

norm1, norm2 = sp.symbols("norm1 norm2", positive=True)
inner = sp.Symbol("inner", real=True)

_Pixel = tuple[int, ...]
_Side = tuple[int, _Pixel]  # which of the two inputs, and a pixel of it
_Entry = tuple[_Side, _Side]


class TooLargeError(Exception):
    """The symbolic kernel would have more than MAX_ENTRIES steps."""


class NamedSteps:
    """Symbolic kernels that share one table of steps.

    Equal expressions get one name, so two kernels with the same name are equal for all inputs and
    variances, by induction over the table. With `symbolic_variances`, layer l with weights has
    the symbols `scales(l)`. With `by_norms`, inputs enter as `norm1`, `norm2` and `inner`.
    """

    def __init__(self, *, symbolic_variances: bool = False, by_norms: bool = False) -> None:
        self._symbolic_variances, self._by_norms = symbolic_variances, by_norms
        self.names: dict[sp.Expr, sp.Symbol] = {}
        self.latex_names: dict[sp.Symbol, str] = {}

    def definitions(self) -> dict[sp.Symbol, sp.Expr]:
        return {name: expr for expr, name in self.names.items()}

    def kernel(self, network: Network, input_shape: tuple[int, ...]) -> sp.Expr:
        """K(x, y) for symbolic x and y."""
        nodes = Graph(network, input_shape).nodes
        goal: _Entry = ((0, ()), (1, ()))
        wanted: dict[Node, dict[_Entry, None]] = {node: {} for node in nodes}
        wanted[nodes[-1]][goal], room = None, MAX_ENTRIES
        for node in reversed(nodes):
            for source in filter(None, (node.source, node.other)):
                for need in (n for entry in wanted[node] for n in _needs(node, entry) if n):
                    room -= need not in wanted[source]
                    wanted[source][need] = None
                    if room < 0:
                        raise TooLargeError

        values: dict[Node, dict[_Entry, sp.Expr]] = {}
        weighted = 0
        for number, node in enumerate(nodes):
            weighted += isinstance(node.layer, nn.WithWeights)
            rule = self._written_out(node, weighted)
            values[node] = {
                entry: self._name(self._value(node, rule, entry, values), number, entry)
                for entry in wanted[node]
            }
        return values[nodes[-1]][goal]

    def _name(self, expr: sp.Expr, number: int, entry: _Entry) -> sp.Expr:
        if expr.is_Atom:
            return expr
        if expr not in self.names:
            plain = "_".join(_SIDES[which] + "_".join(map(str, pixel)) for which, pixel in entry)
            name = sp.Symbol(f"K{number}_{plain}")
            if name in self.latex_names:  # by another kernel in this table
                name = sp.Dummy(name.name)
            sides = (_SIDES[w] + f"_{{{','.join(map(str, p))}}}" * bool(p) for w, p in entry)
            self.names[expr], self.latex_names[name] = name, f"K^{{({number})}}({', '.join(sides)})"
        return self.names[expr]

    def _written_out(self, node: Node, weighted: int) -> sp.Expr:
        """The node's rule with its constants put in and its sum expanded."""
        layer, rule = node.layer, node.rule
        if isinstance(layer, nn.Activation) and rule == rules.EXPECTATION:
            return _by_quadrature(layer.function, layer.name)(k11, k12, k22)
        if node.source is None and self._by_norms:
            return inner / node.constants["channels"]
        named = {str(symbol): symbol for symbol in rule.atoms(sp.Symbol)}
        constants = {
            named[k]: _exact(v)
            for k, v in node.constants.items()
            if k != "filter_var" and k in named
        }
        if self._symbolic_variances:
            constants |= zip((rules.weight_var, rules.bias_var), scales(weighted), strict=True)
        rule = rule.xreplace(constants)
        rule = rule.xreplace({total: total.doit() for total in rule.atoms(sp.Sum)})
        if isinstance(layer, nn.Filtered):
            size = np.prod(layer.filter)
            given = [] if layer.filter_var is None else np.ravel(layer.filter_var).tolist()
            shares = [*map(_exact, given)] or [sp.Rational(1, size)] * size
            rule = rule.xreplace({rules.filter_var[n]: share for n, share in enumerate(shares)})
        return rule

    def _value(
        self, node: Node, rule: sp.Expr, entry: _Entry, values: Mapping[Node, Mapping[_Entry, Any]]
    ) -> sp.Expr:
        (first, pixel1), (second, pixel2) = entry
        if node.source is None:
            sides = dict(zip((rules.x1, rules.x2), entry, strict=True))
            at = {inner: (norm1, norm2)[first] ** 2} if first == second else {}
            for element in rule.atoms(sp.Indexed):
                which, pixel = sides[element.base]
                at[element] = input_symbol(which, (*pixel, *element.indices))
            return rule.xreplace(at)

        needs = list(_needs(node, entry))
        known = [values[node.source][need] if need else sp.S.Zero for need in needs]
        if isinstance(node.layer, nn.Activation | nn.LayerNorm):
            return _at(rule, dict(zip((k11, k12, k22), known, strict=True)))
        if isinstance(node.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
            h = _projection(node)
            pairs = ({rules.h1: h[need[0][1]], rules.h2: h[need[1][1]]} for need in needs if need)
            return sp.Add(
                *(rule.xreplace(at | {k12: k}) for at, k in zip(pairs, known, strict=True))
            )
        if isinstance(node.layer, nn.Flatten):
            return sp.Add(*(rule.xreplace({k12: k}) for k in known))
        at = {rules.window[n]: k for n, k in enumerate(known)} | {k12: known[0]}
        at |= {rules.alpha1: sp.S.Zero, rules.alpha2: sp.S(int(pixel1 != pixel2))}
        at |= {rules.input1: sp.S(first), rules.input2: sp.S(second)}
        return rule.xreplace(at | ({rules.other: values[node.other][entry]} if node.other else {}))


def scales(layer: int) -> tuple[sp.Symbol, sp.Symbol]:
    """The weight and bias variance of a layer with weights, counted from 1."""
    return sp.Symbol(f"weight_var{layer}"), sp.Symbol(f"bias_var{layer}")


def input_symbol(which: int, index: tuple[int, ...]) -> sp.Symbol:
    """One number of input 0 or 1, at `index` = (*pixel, channel)."""
    return sp.Symbol("_".join([_SIDES[which], *map(str, index)]))


def evaluate(
    steps: Mapping[sp.Symbol, sp.Expr],
    results: Iterable[sp.Expr],
    value_of: Callable[[sp.Symbol], float],
) -> list[sp.Expr]:
    """The results, where `value_of` gives each symbol that is not a step. It is asked once each."""
    known: dict[sp.Symbol, sp.Expr] = {}

    def value(expr: sp.Expr) -> sp.Expr:
        for symbol in sorted((s for s in expr.free_symbols if s not in known), key=str):
            known[symbol] = sp.Float(value_of(symbol), _DIGITS)
        return sp.re(_at(expr, {s: known[s] for s in expr.free_symbols}).evalf(_DIGITS))

    for name, expr in steps.items():
        known[name] = value(expr)
    return list(map(value, results))


def _at(expr: sp.Expr, values: Mapping[sp.Symbol, sp.Expr]) -> sp.Expr:
    """Where a variance is 0 the covariance is too. Putting that in first avoids 0/0."""
    zeros = {symbol: sp.S.Zero for symbol, value in values.items() if value.is_zero}
    if zeros:
        rooted = {p.base for p in expr.atoms(sp.Pow) if p.exp.is_negative or not p.exp.is_Integer}
        expr = expr.xreplace({symbol: 0 for symbol in zeros if symbol not in rooted})
    return expr.xreplace(values)


def _exact(value: Any) -> sp.Expr:
    return value if isinstance(value, sp.Expr) else sp.Rational(repr(value))


@functools.cache
def _by_quadrature(function: sp.Expr, name: str) -> Any:
    """A SymPy function that stands for the expectation, and can be evaluated."""

    def evalf(call: sp.Expr, precision: int) -> sp.Expr | None:
        numbers = all(argument.is_number for argument in call.args)
        return (
            sp.Float(quadrature.checked(function, *map(float, call.args)).value)
            if numbers
            else None
        )

    label = f"C_{name}" if name != "activation" else f"C[{function}]"
    return type(sp.Function)(label, (sp.Function,), {"_eval_evalf": evalf, "nargs": 3})


@functools.lru_cache(4)
def _projection(node: Node) -> dict[_Pixel, sp.Expr]:
    """The readout's weights that are not 0."""
    assert isinstance(node.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project)
    h = layer_rules.projection(node.layer, node.shape)
    if np.count_nonzero(h) ** 2 > MAX_ENTRIES:
        raise TooLargeError
    pooled = isinstance(node.layer, nn.GlobalAvgPool)
    return {
        a: sp.Rational(1, h.size) if pooled else _exact(float(h[a]))
        for a in map(tuple, np.argwhere(h).tolist())
    }


def _needs(node: Node, entry: _Entry) -> Iterable[_Entry | None]:
    """The entries before the node that `entry` depends on. None stands for zero padding."""
    (first, pixel1), (second, pixel2) = entry
    if isinstance(node.layer, nn.Activation | nn.LayerNorm):
        return [(entry[0], entry[0]), entry, (entry[1], entry[1])]
    if isinstance(node.layer, nn.Filtered | nn.AvgPool):
        axes = (
            np.concatenate(window.pairs(np.array([a]), np.array([b]))).T.tolist()
            for window, a, b in zip(node.windows, pixel1, pixel2, strict=True)
        )
        under = (zip(*position, strict=True) for position in itertools.product(*axes))
        return [None if NOTHING in a + b else ((first, a), (second, b)) for a, b in under]
    if isinstance(node.layer, nn.Flatten):
        return (((first, a), (second, a)) for a in np.ndindex(node.shape))
    if isinstance(node.layer, nn.GlobalAvgPool | nn.Pixel | nn.Project):
        return [
            ((first, a), (second, b)) for a, b in itertools.product(_projection(node), repeat=2)
        ]
    return [entry]
