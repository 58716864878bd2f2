"""The options that every command takes for its data, and what they do to it."""

import functools
import inspect
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from widelimit.cli.data import axes, ragged, sources
from widelimit.cli.data.columns import Choice
from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.tables import Wanted
from widelimit.kernels.inference.targets import labels_of
from widelimit.kernels.model.inputs import are_graphs, as_inputs, is_ragged
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, one_of, shown, whole_number
from widelimit.verify import datasets


def _option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


@dataclass(frozen=True)
class DataOptions:
    count: Annotated[int | None, _option("Use only this many inputs, from the first.")] = None
    balanced: Annotated[
        bool, _option("Take equally many of each class, at random.", "--balanced")
    ] = False
    subset_seed: Annotated[int, _option("Picks a random subset; 0 by default.")] = 0
    downsample: Annotated[str | None, _option("Bilinearly, to a size such as 8x8.")] = None
    standardise: Annotated[
        bool,
        _option("Bring each input to mean 0 and variance 1.", "--standardise", "--standardize"),
    ] = False
    channels: Annotated[str, _option("Where that axis is: last, first or none.")] = "auto"
    shape: Annotated[str | None, _option("Reshape each input, as in 28x28x1.")] = None
    labels: Annotated[Path | None, _option("A file of labels or targets.")] = None
    target: Annotated[str | None, _option("A table's column of labels: name or number.")] = None
    header: Annotated[bool | None, _option("Whether a table starts with column names.")] = None
    drop: Annotated[
        list[str] | None, _option("A table's column to leave out: name or number. Repeatable.")
    ] = None

    def read(
        self,
        path: Path,
        split: str = "train",
        *,
        labelled: bool = False,
        text_labels: bool = False,
        like: Dataset | None = None,
        has_options: bool = True,
    ) -> Dataset:
        """As the file has it. If labels are needed, they are a table's last column by default.

        A table's columns are matched to those of `like`. Errors name no option of a table unless
        the command `has_options`.
        """
        last = "" if (labelled or self.balanced) and not self.labels else None
        choice = Choice(self.target or last, self.drop or ())
        wanted = Wanted(choice, self.header, like, labelled, text_labels, has_options=has_options)
        data = sources.read(path, split, wanted, _sizes("downsample", self.downsample))
        if self.drop and not (data.columns or like):
            warnings.warn(f"--drop acts on tables, and {path} is none", stacklevel=1)
        if self.labels:
            data = data._replace(y=sources.read_labels(self.labels, wanted))
        if data.y is not None and data.y.shape[:1] != data.x.shape[:1]:
            raise InputError(
                f"{path} has inputs of shape {data.x.shape}, and their labels have shape "
                f"{data.y.shape}; there must be one for each input"
            )
        if data.x.ndim == 1 and data.y is not None and not is_ragged(data.x):
            return data._replace(x=data.x[:, None])
        return data

    def chosen(self, data: Dataset, path: Path) -> Any:
        """An index for the inputs to use."""
        count = None if self.count is None else whole_number("count", self.count)
        if not self.balanced:
            return slice(count) if data.x.ndim else ...
        if data.y is None:
            raise InputError(f"--balanced needs labels, and {path} has none; give --labels")
        labels = labels_of(data.y, len(data.x), "y")
        return datasets.balanced(
            labels, count, whole_number("subset-seed", self.subset_seed, least=0)
        )

    def prepared(self, data: Dataset, rows: Any, net: Network | None, path: Path) -> Dataset:
        """Appendix G's steps, in its order."""
        x = data.x[rows]
        channels = one_of("channels", self.channels, axes.CHANNELS)
        if are_graphs(x):
            self._require_none_for_graphs(channels, path)
        elif net and any(layer.needs_graphs for layer in every_layer(net)):
            raise InputError(
                f"the model aggregates over graphs, and {path} holds none. Give a set in the TU "
                "format, with NAME_A.txt and NAME_graph_indicator.txt"
            )
        elif is_ragged(x):
            x = self._rescaled(self._arranged_each(x, channels, net, path), path)
        else:
            x = self._rescaled(self._arranged(x, channels, net, path, data.images), path)
        places = np.arange(len(data.x))[rows] if x.ndim else None
        return data._replace(x=x, y=None if data.y is None else data.y[rows], rows=places)

    def _require_none_for_graphs(self, channels: str, path: Path) -> None:
        given = {
            "--shape": self.shape is not None,
            f"--channels {channels}": channels not in ("auto", "last"),
            "--downsample": self.downsample is not None,
            "--standardise": self.standardise,
        }
        for option, is_given in given.items():
            if is_given:
                raise InputError(f"{option} does not apply to the graphs of {path}; leave it out")

    def _arranged_each(self, x: Array, channels: str, net: Network | None, path: Path) -> Array:
        if self.shape is not None:
            raise InputError(
                f"--shape gives every input one shape, and each in {path} has its own. To bring "
                "them to one length, give --downsample"
            )
        return ragged.arranged(x, channels, net, str(path))

    def _arranged(
        self, x: Array, channels: str, net: Network | None, path: Path, are_images: bool
    ) -> Array:
        if shape := _sizes("shape", self.shape):
            if x.size != math.prod(x.shape[:1]) * math.prod(shape) or not x.ndim:
                raise InputError(
                    f"--shape {by(shape)} has {math.prod(shape):,} values, and each input in "
                    f"{path} has {math.prod(x.shape[1:]):,}. For a column of labels, give --target"
                )
            x = x.reshape(len(x), *shape)
        if are_images and not shape:
            return x
        return axes.arranged(x, channels, net, str(path))

    def _rescaled(self, x: Array, path: Path) -> Array:
        if pixels := _sizes("downsample", self.downsample):
            resized = ragged.downsampled if is_ragged(x) else datasets.bilinear
            x = resized(as_inputs(x, str(path), ragged=True), pixels)
        if not self.standardise:
            return x
        if is_ragged(x):
            return ragged.standardised(x)
        if as_inputs(x, str(path))[0].size == 1:
            raise InputError("--standardise acts on each input, and these are single numbers")
        return datasets.standardise(x)

    def as_arguments(self) -> list[str]:
        """The options that were given, as a command line has them."""
        words = []
        for name, value in vars(self).items():
            if value != getattr(DataOptions, name):
                prefix = "--no-" if value is False else "--"
                flag = prefix + name.replace("_", "-")
                for each in value if isinstance(value, list) else [value]:
                    words += [flag] if isinstance(each, bool) else [flag, str(each)]
        return words

    def inputs(self, path: Path, net: Network | None) -> Array:
        return self.dataset(path, net).x

    def dataset(self, path: Path, net: Network | None, like: Dataset | None = None) -> Dataset:
        data = self.read(path, like=like)
        return self.prepared(data, self.chosen(data, path), net, path)


def _sizes(name: str, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9]\d{0,8}([x,][1-9]\d{0,8}){0,9}", text.lower().replace(" ", "")):
        raise InputError(f"--{name} must be sizes such as 28x28; got {shown(text)}")
    return tuple(map(int, re.findall(r"\d+", text)))


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of DataOptions in the place of the command's argument `reader`."""
    fields = inspect.signature(DataOptions).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "reader"]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        reader = DataOptions(**{name: arguments.pop(name) for name in fields})
        command(reader, **arguments)

    parameters = [*own, *fields.values()]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
