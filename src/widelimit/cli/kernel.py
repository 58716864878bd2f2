"""`widelimit kernel` and `widelimit source`."""

import contextlib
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
from widelimit.kernels.inference.tiles import Resources, Tiles, require_room_for_kernel
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.model_file import load_model
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.runtime.sides import arrays_of
from widelimit.kernels.support import hardware
from widelimit.kernels.support.errors import InputError, one_of, shown

_Parameterization = Annotated[
    str, typer.Option(help="With --ntk: ntk, or standard, which needs --width.")
]
_Widths = Annotated[
    str | None,
    typer.Option(
        help="With --draws, estimate the kernel from networks this wide. With --parameterization "
        "standard, the width that sets the fan-ins. One number, or one for each hidden layer with "
        "commas between."
    ),
]


@with_data_options
def kernel(
    reader: DataOptions,
    model: Model,
    x1: Inputs,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    x2: Annotated[Path | None, typer.Argument(help="Other inputs; X1 by default.")] = None,
    backend: Backend = "auto",
    dtype: Dtype = "float64",
    ntk: options.Tangent = False,
    parameterization: _Parameterization = "ntk",
    width: _Widths = None,
    draws: options.Draws = None,
    seed: options.Seed = 0,
    store: options.Store = None,
    scheduler: options.Scheduler = None,
    threads: Threads = None,
) -> None:
    """Compute the Gram matrix of an infinitely wide network."""
    network = load_model(model)
    widths = _widths(width)
    parameterization = one_of("parameterization", parameterization, exact.PARAMETERIZATIONS)
    if ntk and draws is None:
        standard_width = exact.standard_width(parameterization, widths)
        covariance: Covariance = Exact(
            network, backend, real_type(dtype), tangent=True, standard_width=standard_width
        )
    elif parameterization == "ntk":
        covariance = options.covariance(network, widths, draws, seed, backend, dtype, ntk=ntk)
    elif ntk:
        raise InputError(
            "--draws estimates the NTK of the default parameterization, not the NTK of the "
            "standard one; leave out --draws or --parameterization"
        )
    else:
        raise InputError("--parameterization changes only the NTK; give --ntk")
    data = reader.dataset(x1, network)
    second = None
    if x2:
        like = data if data.columns or data.white or data.channels else None
        second = replace(reader, labels=None).dataset(x2, network, like).x
    files.check_writable(output, model, x1, x2, reader.labels)
    first, *others = arrays_of(network, data.x, second)
    resources = Resources(store, scheduler, threads)
    tiles = Tiles.of(covariance, first, others[0] if others else None, resources)
    _write_kernel(tiles, output)
    rows, columns = tiles.shape
    print(f"Wrote the {rows} x {columns} {covariance.dtype} kernel to {output}", file=sys.stderr)


def _widths(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    parts = text.split(",")
    # A part with a leading zero is most likely the end of a number such as 1,024.
    if len(parts) == 1 or not any(part.strip().startswith("0") for part in parts):
        with contextlib.suppress(ValueError):
            widths = [int(part) for part in parts]
            return widths[0] if len(widths) == 1 else widths
    raise InputError(f"--width takes a whole number, or several as in 1024,512; got {shown(text)}")


def _write_kernel(tiles: Tiles, output: Path) -> None:
    """From memory or, if a store holds the tiles and memory is short, a tile at a time."""
    covariance = tiles.covariance
    resources = tiles.resources
    if resources.store is not None and 2 * tiles.nbytes > hardware.free_memory():
        forecast.announce([tiles], 0)
        files.write_mapped(output, tiles.shape, covariance.dtype, tiles.assemble)
        return
    require_room_for_kernel(tiles.shape, covariance, "Use float32, fewer inputs, or --store")
    tiled = resources.store is not None or resources.scheduler is not None
    if tiled or forecast.is_long([tiles]):
        forecast.announce([tiles], tiles.nbytes)
    if isinstance(covariance, Exact) and not tiled:
        second = None if tiles.symmetric else tiles.right.x
        matrix = exact.matrix(covariance, tiles.left.x, second, resources)
    else:
        matrix = tiles.assemble()
    with files.replacing(output) as file:
        np.save(file, matrix)


@with_data_options
def source(
    reader: DataOptions,
    model: Model,
    x: Inputs,
    backend: Annotated[str, typer.Option(help="numpy, numba, or cupy for CUDA.")] = "numba",
    dtype: Dtype = "float64",
    ntk: options.Tangent = False,
) -> None:
    """Print the code that is generated for a model. It needs no GPU."""
    network = load_model(model)
    inputs = reader.inputs(x, network)
    print(generated_source(network, inputs, backend=backend, dtype=dtype, ntk=ntk), end="")
