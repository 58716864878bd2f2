"""The data that the experiments run on."""

import contextlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from widelimit.cli.data import sources
from widelimit.cli.data.dataset import Dataset
from widelimit.cli.data.options import DataOptions
from widelimit.kernels.inference.targets import labels_of, targets_of
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, whole_number
from widelimit.verify import datasets
from widelimit.verify.reproductions.classifiers import Split, Task, network
from widelimit.verify.reproductions.experiment import LabelledInputs

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_FEWEST = 10

Data = Annotated[
    Path | None,
    typer.Option(help="A folder or .npz with a training and a test set; Debian's Fashion-MNIST."),
]
TestCount = Annotated[int | None, typer.Option(help="Test images, from the first; all by default.")]


def among(name: str, values: Iterable[int], published: Collection[int]) -> tuple[int, ...]:
    """The values of a repeatable option, rising. Each must have a published figure."""
    found = tuple(sorted(set(values)))
    for value in found:
        if value not in published:
            listed = ", ".join(map(str, published))
            raise InputError(f"the paper has no figure for --{name} {value}; it has {listed}")
    return found


def located(data: Path | None) -> Path:
    """What --data names, or else Debian's Fashion-MNIST."""
    if data is None and not DEBIAN_FASHION_MNIST.is_dir():
        raise InputError("give --data, or install Debian's package dataset-fashion-mnist")
    return data or DEBIAN_FASHION_MNIST


@contextlib.contextmanager
def without_options() -> Iterator[None]:
    """An experiment has no options to reshape its images, so an error must advise none."""
    try:
        yield
    except InputError as error:
        sentences = re.split(r"(?<=[.?]) (?=[A-Z])", str(error))
        if not re.search(r" --(channels|downsample|shape)\b", sentences[-1]):
            raise
        advice = "Save small images of one size, as (count, height, width, channels)"
        raise InputError(" ".join([*sentences[:-1], advice])) from None


@without_options()
def both_sets(data: Path, reader: DataOptions) -> tuple[Dataset, Dataset]:
    """The labelled training set and test set."""
    train = reader.read(data, has_options=False)
    if not sources.has_test_set(data):
        raise InputError(
            f"{data} has no test set. Give a folder of IDX files or of CIFAR binary batches, or an "
            ".npz with x_train, y_train, x_test and y_test"
        )
    test = reader.read(data, "test", has_options=False)
    if train.y is None or test.y is None or len(train.x) < _FEWEST:
        raise InputError(
            f"{data} needs labels for both sets, and at least {_FEWEST} training inputs"
        )
    return train, test


@without_options()
def task(data: Path, counts: tuple[int | None, int | None], pixels: int | None, seed: int) -> Task:
    """Balanced subsets of so many training and test images."""
    train, test = _ImageSet.both(data, pixels)
    found = Task(
        train.images(train.balanced(counts[0], seed)), test.images(test.balanced(counts[1], seed))
    )
    _require_alike(found.train, found.test, data)
    return found


@without_options()
def split(data: Path, counts: tuple[int, int, int], pixels: int | None, seed: int) -> Split:
    """So many training, validation and test images, as far as there are enough, and none twice.

    The training images are balanced. The others stand in a random row, with the rest of the
    training set before the test set. Validation takes from its start, and the test from its end.
    """
    train, test = _ImageSet.both(data, pixels)
    rows = train.balanced(counts[0], seed)
    generator = np.random.default_rng(seed)
    spare = generator.permutation(np.setdiff1d(np.arange(len(train.labels)), rows))
    held = generator.permutation(len(test.labels))
    trained_on = train.images(rows)
    _require_alike(trained_on, test.images(held[:1]), data)

    def images(places: Array) -> LabelledInputs:
        if len(places) < _FEWEST:
            raise InputError(
                f"{data} would give {len(places)} images to choose settings on or to score. "
                f"Each needs {_FEWEST}, apart from the training images"
            )
        is_spare = places < len(spare)
        sources = (train, spare[places[is_spare]]), (test, held[places[~is_spare] - len(spare)])
        parts = [source.images(some) for source, some in sources if len(some)]
        found = LabelledInputs(*map(np.concatenate, zip(*parts, strict=True)))
        _require_alike(trained_on, found, data)
        return found

    others = np.arange(len(spare) + len(held))
    validation, rest = np.split(others, [min(counts[1], len(others) // 2)])
    return Split(trained_on, images(validation), images(rest[-counts[2] :]))


@without_options()
def as_stored(data: Path, test_count: int | None, classes: int) -> Task:
    """The images in their own order and on their own scale, for a protocol that names its rows."""
    tested = None if test_count is None else whole_number("test-count", test_count, least=_FEWEST)
    reader = DataOptions()
    net = network("CNN", 1, padding="same")
    sides = []
    for whole, rows in zip(both_sets(data, reader), (slice(None), slice(tested)), strict=True):
        x, y, *_ = reader.prepared(whole, rows, net, data)
        assert y is not None
        sides.append(LabelledInputs(as_inputs(x, str(data), net), labels_of(y, len(x), "y")))
    train, test = sides
    _require_alike(train, test, data)
    names = np.unique(train.y)
    if len(names) != classes or len(test.x) < _FEWEST:
        raise InputError(
            f"this experiment needs {classes} classes and at least {_FEWEST} test images; {data} "
            f"has {len(names):,} and {len(test.x):,}"
        )
    return Task(*(LabelledInputs(x, np.searchsorted(names, y)) for x, y in (train, test)))


class _ImageSet(NamedTuple):
    name: str
    whole: Dataset
    labels: Array
    reader: DataOptions
    path: Path

    @classmethod
    def both(cls, data: Path, pixels: int | None) -> list["_ImageSet"]:
        reader = DataOptions(standardise=True, downsample=str(pixels) if pixels else None)
        found = []
        for name, whole in zip(("training", "test"), both_sets(data, reader), strict=True):
            assert whole.y is not None
            labels = labels_of(whole.y, len(whole.x), f"the {name} labels")
            found.append(cls(name, whole, labels, reader, data))
        return found

    def balanced(self, count: int | None, seed: int) -> Array:
        """The rows of a subset with equally many of each class."""
        sizes = np.unique(self.labels, return_counts=True)[1]
        each = min(sizes.min(), (count or len(self.labels)) // len(sizes))
        if len(sizes) < 2 or each * len(sizes) < _FEWEST:
            raise InputError(
                f"a balanced {self.name} set from {self.path} would have {each} of each of "
                f"{len(sizes)} classes. It needs two classes and {_FEWEST} images"
            )
        rows = datasets.balanced(self.labels, each * len(sizes), seed)
        if count and len(rows) != count:
            print(f"Using {len(rows):,} {self.name} images, to keep them balanced", file=sys.stderr)
        return rows

    def images(self, rows: Array) -> LabelledInputs:
        """Downsampled and then standardised (Appendix G)."""
        net = network("CNN", 1, padding="same")
        x = self.reader.prepared(self.whole, rows, net, self.path).x
        return LabelledInputs(as_inputs(x, str(self.path), net), self.labels[rows])


def _require_alike(train: LabelledInputs, test: LabelledInputs, data: Path) -> None:
    if train.x.shape[1:] != test.x.shape[1:]:
        shapes = (by(side.x.shape[1:]) for side in (train, test))
        raise InputError("the training images are {} and the test images {}".format(*shapes))
    unknown = set(test.y.tolist()) - set(train.y.tolist())
    if unknown:
        raise InputError(
            f"the test set of {data} has the class {min(unknown)!r}, which training lacks"
        )


def table(path: Path | None) -> LabelledInputs | None:
    """Rows of inputs with one target: the column named y, or else the last."""
    if path is None:
        return None
    found = DataOptions().read(path, has_options=False)
    x = as_inputs(found.x, str(path)).astype(float)
    if found.y is not None:
        y = targets_of(found.y, len(x), classify=False, name=f"the target of {path}").values
        return LabelledInputs(x, y[:, -1])
    if x.ndim != 2 or x.shape[1] < 2:
        raise InputError(f"{path} has no targets; give a table with them in its last column")
    named = found.columns.named("y") if found.columns else []
    target = named[0] if named else -1
    return LabelledInputs(np.delete(x, target, axis=1), x[:, target])
