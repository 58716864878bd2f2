"""The code that a back end generates for a model, for people to read."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.compiler.plan import Placed
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime import gram
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.errors import one_of
from widelimit.kernels.support.formulas.lowering import constants

_REGISTERS = ("correlation", "partial sum", "slope")


def generated_source(
    net: Network,
    x: ArrayLike,
    *,
    backend: str = "numba",
    dtype: DTypeLike = "float64",
    ntk: bool = False,
) -> str:
    """The steps that compute the kernel of `x`, in order, and then the code of each.

    `backend` is "numpy", "numba", or "cupy" (also "cuda"), for which no GPU is needed. The inputs
    matter because a series is fitted to their variances.
    """
    backend = one_of("backend", backend, ("numpy", "numba", "cupy", "cuda")).replace("cuda", "cupy")
    sides, real = gram.sides_of(net, devices.on_host(x), None), real_type(dtype)
    graph = Graph(net, sides[0].x.shape[1:], crop=True)
    with hardware.using(None):
        plan = fitted_plan(graph, sides, real, "numpy", tangent=ntk, progress=True)

    calls, code = runner.module(backend).listing(plan)
    order = ["The steps, in order. Lines in a row that name one function may share its loop:"]
    order += ["  the input: K = x1 @ x2.T / channels, by BLAS"] * (not plan.body)
    order += [f"  {p.node.label}: {_call(p, number)}" for group, number in calls for p in group]
    for number, group in {number: group for group, number in calls}.items():
        order += [f"In step{number}, {note}" for note in _terms(group)]
    comment = "//" if backend == "cupy" else "#"
    return "".join(f"{comment} {line}\n" for line in order) + f"\n{code}"


def _call(placed: Placed, number: int) -> str:
    def register(index: int) -> str:
        depth, tangent = divmod(index - len(_REGISTERS), 2)
        return _REGISTERS[index] if depth < 0 else ("K", "NTK")[tangent] + "'" * depth

    node, step, _ = placed
    arguments = [register(step.source)] if node.source else []
    arguments += [] if step.other is None else [f"other={register(step.other)}"]
    scalars = (name for name in constants(step.formula) if name != "filter_var")
    arguments += [f"{name}={step.constants[name]}" for name in scalars]
    return f"{register(step.target)} = step{number}({', '.join(arguments)})"


def _terms(group: Sequence[Placed]) -> list[str]:
    node, step, _ = group[0]
    if step.table:
        return ["left and right hold the series' coefficients at each pixel's variance"]
    if node.source is None and step.terms:
        return ["left and right hold the two pixels' channels"]
    terms = (term for placed in group for term in placed.step.formula.terms)
    return [
        f"left[{n}] = {term}; right[{n}] is the same for the other side"
        for n, term in enumerate(terms)
    ]
