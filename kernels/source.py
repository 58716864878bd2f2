"""The code that a back end generates for a model, for people to read."""

from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels import gram
from widelimit.kernels.backends import arrays, runner
from widelimit.kernels.backends.lowering import constants
from widelimit.kernels.errors import one_of
from widelimit.kernels.graph import Graph
from widelimit.kernels.network import Network
from widelimit.kernels.plan import Placed
from widelimit.kernels.survey import fitted_plan

_NUMPY_HEADER = f"import numpy as xp\nfrom scipy import special\n\n\n{arrays.SATURATE}"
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
    sides, real = gram.sides_of(net, x, None), gram.real_type(dtype)
    graph = Graph(net, sides[0].x.shape[1:])
    plan = fitted_plan(graph, sides, real, "numpy", tangent=ntk, progress=True)

    numbers: dict[str, int] = {}
    order, terms = ["The steps, in order:"], {}
    for placed in plan.body + plan.head:
        code = runner.module(backend).source(placed, real)
        number = numbers.setdefault(code, len(numbers) + 1)
        order.append(f"  {placed.node.label}: {_call(placed, number)}")
        terms[number] = _terms(placed)
    if not plan.body:
        order.insert(1, "  the input: K = x1 @ x2.T / channels, by BLAS")

    def comment(lines: list[str]) -> str:
        return "".join(f"{'//' if backend == 'cupy' else '#'} {line}\n" for line in lines)

    name = "widelimit_step" if backend == "cupy" else "step"
    parts = [comment(order), *[_NUMPY_HEADER] * (backend == "numpy")]
    for code, number in numbers.items():
        named = code.replace(f" {name}(", f" step{number}(")
        parts.append(comment([f"Step {number}", *terms[number]]) + named)
    return "\n\n".join(parts)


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


def _terms(placed: Placed) -> list[str]:
    node, step, _ = placed
    if step.table:
        return ["left and right hold the series' coefficients at each pixel's variance"]
    if node.source is None and step.terms:
        return ["left and right hold the two pixels' channels"]
    return [
        f"left[{n}] = {term}; right[{n}] is the same for the other side"
        for n, term in enumerate(step.formula.terms)
    ]
