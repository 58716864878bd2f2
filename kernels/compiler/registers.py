"""Give each node a register, which is used again once nothing more reads the node."""

import itertools
from collections.abc import Sequence

from widelimit.kernels.compiler.graph import Node
from widelimit.kernels.recursion.equations import Equation
from widelimit.kernels.support.formulas.steps import KERNEL


def allocated(nodes: Sequence[Node]) -> dict[Equation, int]:
    """The register of each node's covariance. Its NTK is in the next.

    The last node's is KERNEL, and so is that of a source from outside, as the head has.
    """
    last_reader = {operand: node for node in nodes for operand in node.operands}
    own: set[Equation] = set(nodes)
    registers = {operand: KERNEL for operand in last_reader if operand not in own}
    busy = set(registers.values())
    for node in nodes:
        freed = [registers[operand] for operand in node.operands if last_reader[operand] is node]
        busy.difference_update(freed)
        if node is nodes[-1]:
            registers[node] = KERNEL
        elif freed:
            registers[node] = freed[0]
        else:
            registers[node] = next(r for r in itertools.count(KERNEL, 2) if r not in busy)
        if node in last_reader:  # otherwise only its variances are needed
            busy.add(registers[node])
    return registers
