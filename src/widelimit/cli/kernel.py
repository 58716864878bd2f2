"""`widelimit kernel` and `widelimit source`."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from widelimit.cli import files
from widelimit.kernels import devices, gram
from widelimit.kernels.model_file import load_model
from widelimit.kernels.source import generated_source

Backend = Annotated[str, typer.Option(help=f"Where it runs: {', '.join(devices.BACKENDS)}.")]
Threads = Annotated[int | None, typer.Option(help="How many; one for each core by default.")]
Model = Annotated[Path, typer.Argument(help="A .toml or .json model file.")]
Inputs = Annotated[Path, typer.Argument(help="Inputs, as .npy: (count, *pixels, channels).")]
_Dtype = Annotated[str, typer.Option(help="float64 or float32.")]
_Tangent = Annotated[bool, typer.Option("--ntk", help="The NTK, in place of the NNGP kernel.")]


def kernel(
    model: Model,
    x1: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    x2: Annotated[Path | None, typer.Argument(help="Other inputs; X1 by default.")] = None,
    backend: Backend = "auto",
    dtype: _Dtype = "float64",
    ntk: _Tangent = False,
    threads: Threads = None,
) -> None:
    """Compute the Gram matrix of an infinitely wide network."""
    network = load_model(model)
    first, second = files.read_array(x1), files.read_array(x2) if x2 else None
    files.check_writable(output, model, x1, x2)
    compute = gram.ntk if ntk else gram.nngp
    matrix = compute(network, first, second, backend=backend, dtype=dtype, threads=threads)
    with files.replacing(output) as file:
        np.save(file, matrix)
    rows, columns = matrix.shape
    print(f"Wrote the {rows} x {columns} {matrix.dtype} kernel to {output}", file=sys.stderr)


def source(
    model: Model,
    x: Inputs,
    backend: Annotated[str, typer.Option(help="numpy, numba, or cupy for CUDA.")] = "numba",
    dtype: _Dtype = "float64",
    ntk: _Tangent = False,
) -> None:
    """Print the code that is generated for a model. It needs no GPU."""
    network, inputs = load_model(model), files.read_array(x)
    print(generated_source(network, inputs, backend=backend, dtype=dtype, ntk=ntk), end="")
