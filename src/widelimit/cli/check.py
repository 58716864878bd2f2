"""`widelimit check` and `widelimit width`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from widelimit.cli import files
from widelimit.cli.kernel import Backend, Inputs, Model, Threads
from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.errors import fraction, whole_number
from widelimit.kernels.inputs import Array
from widelimit.kernels.model_file import load_model
from widelimit.verify import decide
from widelimit.verify.check_kernel import check_kernel
from widelimit.verify.claim import Verdict

_Tolerance = Annotated[float, typer.Option(help="For each entry, relative to the diagonal.")]
_Count = Annotated[int | None, typer.Option(help="Use only this many inputs, from the first.")]


def check(
    model: Model,
    x: Inputs,
    kernel: Annotated[Path, typer.Option(help="The claimed (N, N) matrix, as .npy.")],
    tolerance: _Tolerance = 0.01,
    count: _Count = None,
    seed: Annotated[int, typer.Option(help="Picks the networks.")] = 0,
    error_rate: Annotated[float, typer.Option(help="The chance of a wrong verdict.")] = 1e-3,
    budget: Annotated[float, typer.Option(help="Nominal core-seconds of drawing.")] = 300,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Check a kernel matrix against finite networks.

    Exit status: 0 confirmed; 1 refuted; 2 bad input; 3 inconclusive.
    """
    network, inputs, claimed = load_model(model), files.read_array(x), files.read_array(kernel)
    if claimed.shape == inputs.shape[:1] * 2:  # any other shape is refused as it is
        claimed = _first(_first(claimed, count).T, count).T
    result = check_kernel(
        network,
        _first(inputs, count),
        claimed,
        seed=seed,
        tolerance=tolerance,
        error_rate=error_rate,
        budget=budget,
        backend=backend,
        threads=threads,
    )
    print(result)
    raise typer.Exit(decide.exit_status([(Verdict(result.verdict), Verdict.CONFIRMED)]))


def width(
    model: Model,
    x: Inputs,
    tolerance: _Tolerance = 0.01,
    confidence: Annotated[float, typer.Option(help="That all entries are within it.")] = 0.95,
    count: _Count = None,
    threads: Threads = None,
) -> None:
    """How wide is wide enough, and how many draws?"""
    tolerance, confidence = fraction("tolerance", tolerance), fraction("confidence", confidence)
    theory = finite_width(load_model(model), _first(files.read_array(x), count), threads=threads)
    bias, variance = theory.relative()
    print(
        f"At width n, relative to the diagonal, the bias is up to {np.abs(bias).max():.3g} / n and "
        f"the standard deviation up to {np.sqrt(variance.max()):.3g} / sqrt(n)."
    )
    print(theory.advice(tolerance, confidence))


def _first(array: Array, count: int | None) -> Array:
    return array if count is None or not array.ndim else array[: whole_number("count", count)]
