"""Numbers to regress on, or class labels as the zero-mean targets of Appendix G."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from widelimit.kernels.model.inputs import check_convertible
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown

_LARGEST = 1e100  # so that a sum of squares over the least noise stays finite


class Targets(NamedTuple):
    values: Array  # (count, outputs)
    classes: Array | None
    flat: bool  # given as (count,), so predictions are too

    def like(self, y: ArrayLike, count: int, name: str) -> "Targets":
        """Other inputs' targets, on these outputs. A class that is not among them matches none."""
        if self.classes is not None:
            return self._replace(values=_encoded(labels_of(y, count, name), self.classes))
        other = targets_of(y, count, classify=False, name=name)
        if other.values.shape[1] != self.values.shape[1]:
            raise InputError(
                f"{name} has {other.values.shape[1]} outputs and y has {self.values.shape[1]}"
            )
        return other

    def distance(self, mean: Array) -> float:
        """The root of the summed squared errors, which does not underflow as their squares do."""
        return float(linalg.norm((mean - self.values).ravel(), check_finite=False))

    def losses(self, mean: Array) -> tuple[float, float]:
        """The share that is misclassified (0 in regression), and the mean squared error."""
        squared = float(np.mean((mean - self.values) ** 2))
        if self.classes is None:
            return 0.0, squared
        return float(np.mean(self.values[np.arange(len(mean)), mean.argmax(axis=1)] < 0)), squared


def targets_of(y: ArrayLike, count: int, *, classify: bool, name: str = "y") -> Targets:
    if classify:
        labels = labels_of(y, count, name)
        classes = np.unique(labels)
        if len(classes) < 2:
            raise InputError(f"{name} has only one class, {shown(classes.tolist()[0])}")
        hardware.require_memory(
            4 * 8 * count * len(classes),
            f"classifying into {len(classes):,} classes",
            "If these are measurements and not labels, use regression",
        )
        return Targets(_encoded(labels, classes), classes, flat=False)
    array = _rows(y, count, name)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must hold real numbers; its dtype is {array.dtype}. For class labels, pass "
            "classify=True"
        )
    values = array.astype(float).reshape(count, -1)
    if not (fine := np.abs(values) <= _LARGEST).all():
        row = int(fine.all(axis=1).argmin())
        raise InputError(
            f"{name}[{row}] is {shown(array[row].tolist())}; targets must be finite, and within "
            f"{_LARGEST:.0e} of 0"
        )
    return Targets(values, None, flat=array.ndim == 1)


def labels_of(y: ArrayLike, count: int, name: str) -> Array:
    labels = _rows(y, count, name)
    if labels.size != count:
        raise InputError(
            f"{name} has shape {labels.shape}, but classification takes one label for each input. "
            f"For one-hot rows give {name}.argmax(axis=1)"
        )
    if labels.dtype.kind == "O":  # as pandas holds text
        for row, label in enumerate(labels.ravel()):
            if not isinstance(label, str | int | np.integer):
                raise InputError(f"{name}[{row}] is {shown(label)}; a label is text or a number")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and not (finite := np.isfinite(labels.ravel())).all():
        raise InputError(f"{name}[{finite.argmin()}] is not finite; every input needs a label")
    return labels.ravel()


def _rows(y: ArrayLike, count: int, name: str) -> Array:
    check_convertible(y, name)
    try:
        array = np.asarray(devices.on_host(y))
    except ValueError as error:
        raise InputError(f"{name} is not a rectangular array: {error}") from None
    if array.ndim not in (1, 2) or len(array) != count or not array.size:
        raise InputError(
            f"{name} has shape {array.shape}, but there are {count:,} inputs: it must be "
            f"({count},) or ({count}, outputs)"
        )
    return array


def _encoded(labels: Array, classes: Array) -> Array:
    """(C - 1)/C for the right class and -1/C for the others."""
    place = {label: number for number, label in enumerate(classes.tolist())}
    numbers = np.array([place.get(label, -1) for label in labels.tolist()])
    return np.asarray((numbers[:, None] == np.arange(len(classes))) - 1 / len(classes))
