"""The code that a back end generates for a model, for people to read."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.analysis import sheet_listing
from widelimit.kernels.backends import runner
from widelimit.kernels.compiler.plan import Placed
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.equations import printed
from widelimit.kernels.recursion.tangent import with_tangents
from widelimit.kernels.runtime import gram
from widelimit.kernels.runtime.dense_gram import DenseJob
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.runtime.sides import sides_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.errors import one_of
from widelimit.kernels.support.formulas.lowering import scalars

_REGISTERS = ("correlation", "partial sum", "slope")


def generated_source(
    net: Network,
    x: ArrayLike,
    *,
    backend: str = "numba",
    dtype: DTypeLike = "float64",
    ntk: bool = False,
) -> str:
    """The steps that compute a kernel, in order, and then the code of each.

    Args:
        net: The network.
        x: Inputs of shape (count, *pixels, channels). They matter because a series is fitted to
            their variances.
        backend: "numpy", "numba", or "cupy" (also "cuda"), for which no GPU is needed.
        dtype: "float64" or "float32".
        ntk: Whether the NTK is carried beside the NNGP kernel.

    Returns:
        The source as text, with the steps in its opening comment. Where planes cannot run the job,
        the back end "numpy" has no generated code, and gives a comment with the equations.
    """
    backend = one_of("backend", backend, ("numpy", "numba", "cupy", "cuda")).replace("cuda", "cupy")
    comment = "//" if backend == "cupy" else "#"
    sides = sides_of(net, x if isinstance(x, Sequence) else devices.on_host(x), None)
    graph = gram.graph_on_planes(net, sides)
    if graph is None and backend == "numpy":
        lines, code = _for_the_dense_executor(net, ntk), ""
    elif graph is None:
        with hardware.using(None):
            job = DenseJob(net, sides, "numba", real_type(dtype), tangent=ntk)
            lines, code = sheet_listing.of(job.program(progress=True), backend)
    else:
        with hardware.using(None):
            plan = fitted_plan(graph, sides, real_type(dtype), "numpy", tangent=ntk, progress=True)
        calls, code = runner.module(backend).listing(plan)
        lines = _in_order(calls, has_pixels=bool(plan.body))
    return "".join(f"{comment} {line}\n" for line in lines) + f"\n{code}"


def _for_the_dense_executor(net: Network, ntk: bool) -> list[str]:
    equations = Recursion(net).equations
    if ntk:
        equations = with_tangents(equations)
    heading = "The dense executor runs these equations on whole arrays, so no code is generated:"
    return [heading, *(f"  {line}" for line in printed(equations))]


def _in_order(calls: list[tuple[Sequence[Placed], int]], *, has_pixels: bool) -> list[str]:
    lines = ["The steps, in order. Lines in a row that name one function may share its loop:"]
    if not has_pixels:
        lines.append("  the input: K = x1 @ x2.T / channels, by BLAS")
    for group, number in calls:
        lines += [f"  {placed.node.label}: {_call(placed, number)}" for placed in group]
    for number, group in {number: group for group, number in calls}.items():
        lines += [f"In step{number}, {note}" for note in _terms(group)]
    return lines


def _call(placed: Placed, number: int) -> str:
    node, step, _ = placed
    arguments = []
    if node.inlet is not None:
        arguments.append(f"kept by stage {node.inlet + 1}")
    elif node.source:
        arguments.append(_register(step.source))
    if step.other is not None:
        arguments.append(f"other={_register(step.other)}")
    arguments += [f"{name}={step.constants[name]}" for name in scalars(step.formula)]
    return f"{_register(step.target)} = step{number}({', '.join(arguments)})"


def _register(index: int) -> str:
    """K and NTK, with a prime for each covariance that is held beside them."""
    if index < len(_REGISTERS):
        return _REGISTERS[index]
    primes, is_tangent = divmod(index - len(_REGISTERS), 2)
    return ("NTK" if is_tangent else "K") + "'" * primes


def _terms(group: Sequence[Placed]) -> list[str]:
    node, step, _ = group[0]
    if node.interpolates:
        return ["left and right hold the weights of the interpolation at each pixel"]
    if step.table:
        return ["left and right hold the series' coefficients at each pixel's variance"]
    if node.source is None and step.terms:
        return ["left and right hold the two pixels' channels"]
    terms = (term for placed in group for term in placed.step.formula.terms)
    return [
        f"left[{n}] = {term}; right[{n}] is the same for the other side"
        for n, term in enumerate(terms)
    ]
