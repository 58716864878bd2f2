"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices
from widelimit.kernels.support.errors import InputError
from widelimit.limits.sampling.random_networks import RandomNetworks

FORMATS = ".npy, .npz, IDX, CIFAR .bin, a folder of images, TU graphs, or CSV"

Model = Annotated[Path, typer.Argument(help="A .toml or .json model file.")]
Inputs = Annotated[Path, typer.Argument(help=f"Inputs: {FORMATS}.")]
Backend = Annotated[str, typer.Option(help=f"Where it runs: {', '.join(devices.BACKENDS)}.")]
Threads = Annotated[int | None, typer.Option(help="How many; one for each core by default.")]
Dtype = Annotated[str, typer.Option(help="The kernel's: float64 or float32.")]
Store = Annotated[  # not a Path, which would make a folder's name of a URL
    str | None, typer.Option(help="A folder for finished tiles. The same command resumes from it.")
]
Scheduler = Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")]
Width = Annotated[int | None, typer.Option(help="Estimate the kernel from networks this wide.")]
Draws = Annotated[int | None, typer.Option(help="With --width, how many networks.")]
Tangent = Annotated[bool, typer.Option("--ntk", help="The NTK, in place of the NNGP kernel.")]
Seed = Annotated[int, typer.Option(help="Picks the networks.")]


def covariance(
    net: Network,
    width: int | list[int] | None,
    draws: int | None,
    seed: int,
    backend: str,
    dtype: str,
    *,
    ntk: bool = False,
) -> Covariance:
    """The exact kernel, or with --width and --draws its Monte Carlo estimate."""
    kernel = "ntk" if ntk else "nngp"
    if width is None and draws is None:
        return covariance_of(net, backend, dtype, kernel)
    if width is None or draws is None:
        raise InputError("a Monte Carlo kernel needs both --width and --draws")
    networks = RandomNetworks(net, width=width, draws=draws, seed=seed)
    return covariance_of(networks, backend, dtype, kernel)
