"""`widelimit kernel` and `widelimit source`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from widelimit.cli import files, options
from widelimit.cli.data.options import DataOptions, with_data_options
from widelimit.cli.options import Backend, Dtype, Inputs, Model, Threads
from widelimit.kernels import exact
from widelimit.kernels.analysis.generated_source import generated_source
from widelimit.kernels.inference import forecast
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.runtime import gram
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support import hardware
from widelimit.kernels.support.errors import InputError

_Tangent = Annotated[bool, typer.Option("--ntk", help="The NTK, in place of the NNGP kernel.")]


@with_data_options
def kernel(
    reader: DataOptions,
    model: Model,
    x1: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    x2: Annotated[Path | None, typer.Argument(help="Other inputs; X1 by default.")] = None,
    backend: Backend = "auto",
    dtype: Dtype = "float64",
    ntk: _Tangent = False,
    width: options.Width = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    store: options.Store = None,
    scheduler: options.Scheduler = None,
    threads: Threads = None,
) -> None:
    """Compute the Gram matrix of an infinitely wide network."""
    network = load_model(model)
    covariance = options.covariance(network, width, draws, seed, backend, dtype)
    if isinstance(covariance, Exact):
        covariance = replace(covariance, tangent=ntk)
    elif ntk:
        raise InputError("--width and --draws estimate the NNGP kernel, not the NTK")
    data = reader.dataset(x1, network)
    first, second = data.x, None
    if x2:
        like = data if data.columns or data.white else None
        second = replace(reader, labels=None).dataset(x2, network, like).x
    files.check_writable(output, model, x1, x2, reader.labels)
    sides = [side.x for side in gram.sides_of(network, first, second)]
    resources = Resources(store, scheduler, threads)
    tiles = Tiles.of(covariance, sides[0], sides[1] if sides[1:] else None, resources)
    tiled = store is not None or scheduler is not None
    on_disk = store is not None and 2 * tiles.nbytes > hardware.free_memory()
    if not on_disk:
        what = f"the {tiles.shape[0]:,} x {tiles.shape[1]:,} kernel"
        hardware.require_memory(tiles.nbytes, what, "Use float32, fewer inputs, or --store")
    if tiled or forecast.is_long([tiles]):
        forecast.announce([tiles], tiles.nbytes * (not on_disk))
    if on_disk:
        files.write_mapped(output, tiles.shape, covariance.dtype, tiles.assemble)
    else:
        if tiled or width is not None:
            matrix = tiles.assemble()
        else:
            compute = exact.ntk if ntk else exact.nngp
            matrix = compute(network, first, second, backend=backend, dtype=dtype, threads=threads)
        with files.replacing(output) as file:
            np.save(file, matrix)
    rows, columns = tiles.shape
    print(f"Wrote the {rows} x {columns} {covariance.dtype} kernel to {output}", file=sys.stderr)


@with_data_options
def source(
    reader: DataOptions,
    model: Model,
    x: Inputs,
    backend: Annotated[str, typer.Option(help="numpy, numba, or cupy for CUDA.")] = "numba",
    dtype: Dtype = "float64",
    ntk: _Tangent = False,
) -> None:
    """Print the code that is generated for a model. It needs no GPU."""
    network = load_model(model)
    inputs = reader.inputs(x, network)
    print(generated_source(network, inputs, backend=backend, dtype=dtype, ntk=ntk), end="")
