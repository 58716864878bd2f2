"""`widelimit check` and `widelimit width`."""

import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from widelimit.cli.data.arrays import read_npy
from widelimit.cli.data.options import DataOptions, with_data_options
from widelimit.cli.options import Backend, Inputs, Model, Seed, Tangent, Threads
from widelimit.kernels.corrections.finite_width import FiniteWidth, finite_width
from widelimit.kernels.model.inputs import as_inputs, is_ragged
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling.width_terms import COVERAGE, Estimate, MeasuredTerms, measure_terms
from widelimit.verify.checks.check_kernel import check_kernel, few_inputs, row_counts
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Verdict

_Tolerance = Annotated[float, typer.Option(help="For each entry, relative to the diagonal.")]


@with_data_options
def check(
    reader: DataOptions,
    model: Model,
    x: Inputs,
    kernel: Annotated[Path, typer.Option(help="The claimed (N, N) matrix, as .npy.")],
    ntk: Tangent = False,
    tolerance: _Tolerance = 0.01,
    seed: Seed = 0,
    error_rate: Annotated[float, typer.Option(help="The chance of a wrong verdict.")] = 1e-3,
    budget: Annotated[float, typer.Option(help="Nominal core-seconds of drawing.")] = 300,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """Check a kernel matrix against finite networks.

    Exit status: 0 confirmed; 1 refuted; 2 bad input; 3 inconclusive.
    """
    network = load_model(model)
    data = reader.read(x)
    claimed = read_npy(kernel)
    rows = reader.chosen(data, x)
    inputs = few_inputs(reader.prepared(data, rows, network, x).x, network, any_shapes=True)
    each = row_counts(network, inputs).max()
    is_whole = claimed.shape == (each * len(data.x),) * 2  # any other shape is refused as it is
    if is_whole and not (is_ragged(inputs) and keeps_pixels(network)):
        kept = np.arange(len(claimed)).reshape(-1, each)[rows].ravel()
        claimed = claimed[np.ix_(kept, kept)]
    result = check_kernel(
        network,
        inputs,
        claimed,
        seed=seed,
        kernel="ntk" if ntk else "nngp",
        tolerance=tolerance,
        error_rate=error_rate,
        budget=budget,
        backend=backend,
        threads=threads,
    )
    print(result)
    raise typer.Exit(decide.exit_status([(Verdict(result.verdict), Verdict.CONFIRMED)]))


@with_data_options
def width(
    reader: DataOptions,
    model: Model,
    x: Inputs,
    tolerance: _Tolerance = 0.01,
    confidence: Annotated[float, typer.Option(help="That all entries are within it.")] = 0.95,
    measure: Annotated[
        bool, typer.Option("--measure", help="Use Monte Carlo, even where there is a theory.")
    ] = False,
    budget: Annotated[float, typer.Option(help="Nominal core-seconds of Monte Carlo.")] = 60,
    seed: Seed = 0,
    threads: Threads = None,
) -> None:
    """How wide is wide enough, and how many draws? By the 1/n theory, or else by Monte Carlo."""
    tolerance = fraction("tolerance", tolerance)
    confidence = fraction("confidence", confidence)
    network = load_model(model)
    inputs = as_inputs(reader.inputs(x, network), "x", network, ragged=True)
    with hardware.using(threads):
        terms = None if measure else _by_theory(network, inputs)
        if terms is None:
            measured = measure_terms(network, inputs, seed=seed, budget=budget)
            print(_in_words(measured))
            bias, variance = measured.upper_bounds()
            terms = FiniteWidth(np.eye(len(bias)), bias, variance)
    print(terms.advice(tolerance, confidence))


def _by_theory(network: Network, inputs: Array) -> FiniteWidth | None:
    """Prints the terms, or why the theory has none."""
    if inputs.dtype == object:
        print("No theory: it is for arrays of one shape.", flush=True)
        return None
    try:
        theory = finite_width(network, inputs)
    except InputError as error:
        FiniteNetwork(network, inputs.shape[1:], 1)  # what cannot run at all is bad input
        cause = re.split(r"\. (?=[A-Z])", str(error))[0]
        print(f"No theory: {cause}.", flush=True)
        return None
    bias, variance = theory.relative()
    print(
        "By the 1/n theory, at width n and relative to the diagonal, the bias is up to "
        f"{np.abs(bias).max():.3g} / n and the standard deviation up to "
        f"{np.sqrt(variance.max()):.3g} / sqrt(n)."
    )
    return theory


def _in_words(measured: MeasuredTerms) -> str:
    """A bias is quoted only from the entries where it stands out from the noise."""

    def largest(term: Estimate, sizes: Array) -> str:
        entry = sizes.argmax()
        return f"({sizes.flat[entry]:.3g} +- {term.stderr.flat[entry]:.2g}) / n"

    most_bias, most_variance = (bound.max() for bound in measured.upper_bounds())
    noise = measured.bias.stderr.max()
    bias = f"no bias stands out from the noise, whose standard error is up to {noise:.2g} / n"
    is_biased = measured.is_biased()
    if is_biased.any():
        sizes = np.where(is_biased, abs(measured.bias.mean), 0)
        bias = f"the largest bias that stands out from the noise is {largest(measured.bias, sizes)}"
    return (
        f"Measured by Monte Carlo, on {measured.draws:,} networks of width {measured.width:,} and "
        f"as many of width {2 * measured.width:,}.\n"
        "At width n, relative to the diagonal, and with standard errors:\n"
        f"  the variance is up to {largest(measured.variance, measured.variance.mean)};\n"
        f"  {bias}.\n"
        f"The advice takes their {COVERAGE:.0%} upper bounds: a variance of {most_variance:.3g} "
        f"/ n and a bias of {most_bias:.3g} / n."
    )
