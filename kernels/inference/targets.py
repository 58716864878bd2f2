"""Numbers to regress on, or class labels as the zero-mean targets of Appendix G."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from widelimit.kernels.inference.arrangement import Arrangement
from widelimit.kernels.inference.labelled import GivenRows, every_row, labelled_rows
from widelimit.kernels.inference.tiles import described
from widelimit.kernels.runtime.covariance import KeptPixels
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

_LARGEST = 1e100  # so that a sum of squares over the least noise stays finite


class Targets(NamedTuple):
    """What a Gaussian process is fitted to, and how its predictions are to be given back."""

    values: Array  # (labelled rows, outputs)
    classes: Array | None
    flat: bool  # given with no axis of outputs, so predictions have none
    arrangement: Arrangement = Arrangement.ROWS
    labelled: Array | None = None  # the kernel's rows that have values, rising; None for all

    def like(self, y: ArrayLike, count: int, name: str, pixels: KeptPixels = None) -> "Targets":
        """Other inputs' targets, on these outputs. A class that is not among them matches none."""
        return self.on_same_outputs(every_row(y, count, pixels, name), name)

    def on_same_outputs(self, given: GivenRows, name: str) -> "Targets":
        """`like`, for rows that have been found."""
        if self.classes is not None:
            values = _encoded(_labels(given, name), self.classes)
            return Targets(values, self.classes, False, given.arrangement, given.labelled)
        other = _of_numbers(given, name)
        if other.values.shape[1] != self.values.shape[1]:
            raise InputError(
                f"{name} has {other.values.shape[1]} outputs and y has {self.values.shape[1]}"
            )
        return other

    def of_labelled(self, rows: Array) -> Array:
        """Of an array with a first axis of all the kernel's rows, those that have targets."""
        return rows if self.labelled is None else rows[self.labelled]

    def described(self, inputs: int) -> str:
        """What has these targets, for a message."""
        if self.labelled is None:
            return described(inputs, len(self.values))
        return f"{len(self.values):,} labelled rows of {described(inputs, inputs)}"

    def distance(self, mean: Array) -> float:
        """The root of the summed squared errors, which does not underflow as their squares do."""
        return float(linalg.norm((mean - self.values).ravel(), check_finite=False))

    def misclassified(self, mean: Array) -> Array:
        """For each row, whether the class of the largest mean is a wrong one."""
        return np.asarray(self.values[np.arange(len(mean)), mean.argmax(axis=1)] < 0)

    def losses(self, mean: Array) -> tuple[float, float]:
        """The share that is misclassified (0 in regression), and the mean squared error."""
        squared = float(np.mean((mean - self.values) ** 2))
        if self.classes is None:
            return 0.0, squared
        return float(np.mean(self.misclassified(mean))), squared


def targets_of(
    y: ArrayLike, count: int, *, classify: bool, name: str = "y", pixels: KeptPixels = None
) -> Targets:
    """The checked targets of `count` inputs, of which the network keeps these `pixels`."""
    given = every_row(y, count, pixels, name)
    return _of_classes(given, name) if classify else _of_numbers(given, name)


def labelled_targets(
    y: ArrayLike, count: int, *, classify: bool, pixels: KeptPixels, labelled: ArrayLike | None
) -> Targets:
    """`targets_of`, where some rows may have none: see `labelled_rows`."""
    given = labelled_rows(y, count, pixels, "y", labelled)
    return _of_classes(given, "y") if classify else _of_numbers(given, "y")


def labels_of(y: ArrayLike, count: int, name: str) -> Array:
    """One checked label for each of `count` inputs."""
    return _labels(every_row(y, count, None, name), name)


def _of_numbers(given: GivenRows, name: str) -> Targets:
    array = given.values
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must hold real numbers; its dtype is {array.dtype}. For class labels, pass "
            "classify=True"
        )
    values = array.astype(float).reshape(len(array), -1)
    in_range = (np.abs(values) <= _LARGEST).all(axis=1)
    if not in_range.all():
        row = int(in_range.argmin())
        raise InputError(
            f"{name}{given.index_of(row)} is {shown(array[row].tolist())}; targets must be finite, "
            f"and within {_LARGEST:.0e} of 0"
        )
    return Targets(values, None, array.ndim == 1, given.arrangement, given.labelled)


def _of_classes(given: GivenRows, name: str) -> Targets:
    labels = _labels(given, name)
    classes = np.unique(labels)
    if len(classes) < 2:
        raise InputError(f"{name} has only one class, {shown(classes.tolist()[0])}")
    hardware.require_memory(
        4 * 8 * len(labels) * len(classes),
        f"classifying into {len(classes):,} classes",
        "If these are measurements and not labels, use regression",
    )
    return Targets(_encoded(labels, classes), classes, False, given.arrangement, given.labelled)


def _labels(given: GivenRows, name: str) -> Array:
    labels = given.values
    each = "input" if given.pixels is None else "pixel"
    if labels.size != len(labels):
        raise InputError(
            f"{name} has {labels.shape[1]:,} values for each {each}, but classification takes one "
            f"label for each {each}. For one-hot rows give {name}.argmax(axis=-1)"
        )
    labels = labels.ravel()
    if labels.dtype.kind == "O":  # as pandas holds text
        for row, label in enumerate(labels):
            if not isinstance(label, str | int | np.integer):
                index = given.index_of(row)
                raise InputError(f"{name}{index} is {shown(label)}; a label is text or a number")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        index = given.index_of(int(np.isfinite(labels).argmin()))
        raise InputError(f"{name}{index} is not finite; every {each} needs a label")
    return labels


def _encoded(labels: Array, classes: Array) -> Array:
    """(C - 1)/C for the right class and -1/C for the others."""
    place = {label: number for number, label in enumerate(classes.tolist())}
    distinct, which = np.unique(labels, return_inverse=True)
    numbers = np.array([place.get(label, -1) for label in distinct.tolist()])[which]
    is_right = numbers[:, None] == np.arange(len(classes))
    return np.where(is_right, 1 - 1 / len(classes), -1 / len(classes))
