"""`widelimit kernel`."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from widelimit.cli import files
from widelimit.kernels import backends
from widelimit.kernels.gram import nngp
from widelimit.kernels.model_file import load_model

Backend = Annotated[str, typer.Option(help=f"For exact kernels: {', '.join(backends.NAMES)}.")]


def kernel(
    model: Annotated[Path, typer.Argument(help="A .toml or .json model file.")],
    x1: Annotated[Path, typer.Argument(help="Inputs, as .npy: (count, *pixels, channels).")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    x2: Annotated[Path | None, typer.Argument(help="Other inputs; X1 by default.")] = None,
    backend: Backend = "auto",
    dtype: Annotated[str, typer.Option(help="float64 or float32.")] = "float64",
) -> None:
    """Compute the Gram matrix of an infinitely wide network."""
    network = load_model(model)
    first, second = files.read_array(x1), files.read_array(x2) if x2 else None
    files.check_writable(output, model, x1, x2)
    matrix = nngp(network, first, second, backend=backend, dtype=dtype)
    with files.replacing(output) as file:
        np.save(file, matrix)
    rows, columns = matrix.shape
    print(f"Wrote the {rows} x {columns} {matrix.dtype} kernel to {output}", file=sys.stderr)
