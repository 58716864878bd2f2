"""A network's equations at the parameters' values, and the operations of each."""

from collections.abc import Mapping, Sequence

import sympy as sp

from widelimit.kernels.expectations.activation_maps import Range
from widelimit.kernels.gradients import expectations, operations
from widelimit.kernels.gradients.batches import Group
from widelimit.kernels.gradients.operations import Operations
from widelimit.kernels.gradients.values import Kind, constant_at, with_functions_at
from widelimit.kernels.model.network import Network
from widelimit.kernels.model.parameters import Values
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import Equation, Moment
from widelimit.kernels.recursion.parameterization import NominalWidth, fan_ins
from widelimit.kernels.recursion.tangent import with_tangents
from widelimit.kernels.runtime.gram import graph_on_planes
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support.errors import InputError, blamed_on
from widelimit.kernels.support.formulas import rules


class Program:
    """For a network that holds the symbols.

    Attributes:
        graph: Its nodes, if the inputs have one shape and planes can run it.
        ranges: The variances that reach each activation, once they have been found.
    """

    def __init__(
        self,
        net: Network,
        values: Values,
        sides: list[Inputs],
        tangent: bool,
        standard_width: NominalWidth | None,
    ) -> None:
        self.graph = graph_on_planes(net, sides)
        self.values = values
        self.recursion = self.graph.recursion if self.graph else Recursion(net)
        self.ranges: Mapping[Moment, Range] = {}
        self._tangent = tangent
        self._standard_width = standard_width

    def of_kernel(self, equations: Sequence[Kind], group: Group) -> list[Kind]:
        """From the recursion's equations, or their nodes, all that give the kernel. It is last.

        Those that only moments need are left to the variances' pass.
        """
        found = self._with_tangents(equations, group)
        needed: set[Equation] = {found[-1]}
        for equation in reversed(found):
            if equation in needed:
                needed.update(equation.operands)
        return [equation for equation in found if equation in needed]

    def _with_tangents(self, equations: Sequence[Kind], group: Group) -> list[Kind]:
        bound = list(with_functions_at(equations, self.values).values())
        if not self._tangent:
            return bound
        if self._standard_width is None:
            return with_tangents(bound)
        for equation in bound:
            bias_var = equation.weights.bias_var if equation.weights else 0
            if isinstance(bias_var, sp.Expr) and constant_at(bias_var, self.values) == 0:
                raise InputError(
                    f"{equation.label} has no bias at {bias_var} = 0, so the NTK of the standard "
                    "parameterization jumps there. Bind that parameter, or make it positive"
                )
        program = self.recursion.program
        widths = fan_ins(program, group.shapes, group.x.shape[-1], self._standard_width)
        return with_tangents(bound, widths)

    def operations(
        self, equation: Equation, rule: sp.Expr, ranges: Mapping[Moment, Range], *, pinned: bool
    ) -> Operations:
        """`rule` is what is left of the equation's, once its sum over pixels has been taken."""
        with blamed_on(equation.label):
            if equation.functions:
                first, second = (ranges[moment] for moment in equation.moments if moment)
                met = first | second
                found = expectations.of_expectation(equation, met, self.values, pinned=pinned)
            else:
                found = operations.of_rule(equation, rule, len(equation.operands), self.values)
            if equation.feedback:
                found.feeding = operations.of_rule(equation, rules.FED_BACK, 2, self.values)
        return found
