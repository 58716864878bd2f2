"""What `select` and `tune` judge a kernel by: the evidence, leave-one-out or validation."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference import cholesky
from widelimit.kernels.inference.fit import Noise, SolvedSystem, fit
from widelimit.kernels.inference.labelled import labelled_rows
from widelimit.kernels.inference.targets import Targets, labelled_targets
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model.inputs import InputsLike, as_inputs, like_training
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.kernels.support.progress import Report

CRITERIA = ("evidence", "leave-one-out", "validation")
RELATIVE_NOISES = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # to try, where none is given

Validation: TypeAlias = tuple[InputsLike, ArrayLike] | tuple[InputsLike, ArrayLike, ArrayLike]


def criterion_of(by: object, validation: object) -> str:
    """The criterion that a user names, which must have held-out data only if it uses them."""
    name = one_of("criterion", by, CRITERIA)
    paired = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    if (name == "validation") != paired or (validation is not None and not paired):
        raise InputError("by='validation' and validation=(x, y) go together")
    return name


class Matrices(NamedTuple):
    """K(x, x) and, for validation, K(held-out inputs, x). Or derivatives in their entries."""

    kernel: Array
    cross: Array | None = None


class Problem(NamedTuple):
    """A criterion with its checked data. Without validation, `held_out` is `targets`.

    `row_counts` has the size of each group of targets that leave-one-out leaves out together.
    `shape` is that of K(x, x) and then K(new, x), one below the other, with unlabelled rows too.
    """

    by: str
    x: Array
    targets: Targets
    row_counts: Array
    new: Array | None
    held_out: Targets
    shape: tuple[int, int]

    @classmethod
    def of(
        cls,
        covariance: Covariance,
        x: Array,
        y: ArrayLike,
        by: str,
        validation: Any,
        *,
        classify: bool,
        labelled: ArrayLike | None = None,
    ) -> "Problem":
        """For this network, whose depth can change the pixels that have targets."""
        as_inputs(x, "x", covariance.net, ragged=True)
        pixels = covariance.kept_pixels(x)
        targets = labelled_targets(y, len(x), classify=classify, pixels=pixels, labelled=labelled)
        row_counts = covariance.row_counts(x)
        height = width = int(row_counts.sum())
        new = None
        held_out = targets
        if by == "validation":
            new_x, new_y = validation[:2]
            new_labelled = validation[2] if len(validation) == 3 else None
            new = like_training(new_x, "validation x", x, ragged=True)
            pixels = covariance.kept_pixels(new)
            given = labelled_rows(new_y, len(new), pixels, "validation y", new_labelled)
            held_out = targets.on_same_outputs(given, "validation y")
            height += int(covariance.row_counts(new).sum())
        groups = _left_out_together(row_counts, targets)
        return cls(by, x, targets, groups, new, held_out, (height, width))

    def require_memory(self, copies: int, doing: str, advice: str) -> None:
        """Refuse a problem if its factor and so many copies of its matrices do not fit."""
        count = len(self.targets.values)
        rows = copies * (count if self.new is None else count + len(self.held_out.values))
        if self.by == "leave-one-out":
            rows += 3 * int(self.row_counts.max())  # one input's rows of L^-1, and its block twice
        hardware.require_memory(
            cholesky.bytes_needed(count) + 8 * count * rows,
            f"{doing} on {self.targets.described(len(self.x))}",
            advice,
        )

    def matrices(self, covariance: Covariance, resources: Resources, report: Report) -> Matrices:
        """In float64. `report` is told each further share of them all."""
        labelled = self.targets.labelled
        parts = [Tiles.of(covariance, self.x, None, resources).only(labelled, labelled)]
        if self.new is not None:
            parts.append(parts[0].against(self.new).only(self.held_out.labelled, labelled))
        whole = (
            part.assemble(np.empty(part.shape), lambda done: report(done / len(parts)))
            for part in parts
        )
        return Matrices(*whole)

    def on_every_row(self, cotangents: Matrices) -> Matrices:
        """With 0 in the rows and columns that have no target."""
        if self.targets.labelled is None and self.held_out.labelled is None:
            return cotangents
        height, width = self.shape
        what = f"the gradient in a {height:,} x {width:,} kernel"
        hardware.require_memory(8 * height * width, what, "Use select, or smaller inputs")
        kernel, cross = np.split(np.zeros(self.shape), [width])
        columns = self.targets.of_labelled(np.arange(width))
        kernel[np.ix_(columns, columns)] = cotangents.kernel
        if cotangents.cross is None:
            return Matrices(kernel)
        cross[np.ix_(self.held_out.of_labelled(np.arange(len(cross))), columns)] = cotangents.cross
        return Matrices(kernel, cross)


def _left_out_together(row_counts: Array, targets: Targets) -> Array:
    """Whole inputs. But with one input, or one that is labelled in part, the task is its rows."""
    owners = targets.of_labelled(np.repeat(np.arange(len(row_counts)), row_counts))
    inputs, counts = np.unique(owners, return_counts=True)
    if len(inputs) > 1 and (counts == row_counts[inputs]).all():
        return counts
    return np.ones(len(owners), int)


class Fitted:
    """The posterior for one kernel and one noise, with its scores and their derivatives.

    Below, A = K + noise I, B = A^-1 and a = B y. A *cotangent* holds the derivative of a score in
    each entry of A, and of the cross kernel C.
    """

    def __init__(self, problem: Problem, matrices: Matrices, noise: Noise, eps: float) -> None:
        self._problem = problem
        self._cross = matrices.cross
        self._factor = cholesky.Triangle.of(matrices.kernel)
        targets = problem.targets.values
        self.solved: SolvedSystem = fit(self._factor, targets, noise, eps, progress=False)
        assert self.solved.log_evidence is not None
        self.log_evidence = self.solved.log_evidence

    def log_determinant(self) -> float:
        """log det A."""
        return self._factor.log_determinant()

    def held_out_mean(self) -> Array:
        """The mean for each validation target, or else for each target from the other inputs."""
        solved = self.solved
        if self._cross is not None:
            return solved.rescaled(self._cross @ solved.solution)
        gaps = self._factor.left_out(solved.solution, self._problem.row_counts)
        return np.asarray(self._problem.targets.values - solved.rescaled(gaps))

    def inverse(self) -> Array:
        """B."""
        whitened = self._factor.whiten(np.eye(self._factor.count))
        return np.asarray(whitened @ whitened.T)

    def evidence_cotangent(self, gain: float) -> Matrices:
        """Of log N(y; 0, gain A): (a a^T / gain - outputs B) / 2.

        With a gain of 1 that is Eq. 5.9 of Rasmussen and Williams (2006).
        """
        weights = self.solved.weights / np.sqrt(gain)
        return Matrices((weights @ weights.T - weights.shape[1] * self.inverse()) / 2)

    def error_cotangent(self, errors: Array) -> Matrices:
        """Of |e|^2 / 2, where the `errors` e are `held_out_mean` less its targets."""
        weights = self.solved.weights
        if self._cross is not None:  # e = C B y - targets
            pulled = self._factor.solve(self._cross.T @ errors)
            return Matrices(_symmetric(-pulled @ weights.T), errors @ weights.T)

        # On the rows I of one input, e = -B[I, I]^-1 a. With s = B[I, I]^-1 e there, the change is
        # -s^T dB y - sum over I of s^T dB[I, I] e, and dB = -B dA B.
        row_counts = self._problem.row_counts
        inverse = self.inverse()
        pulled = self._factor.left_out(errors, row_counts)
        left = np.empty(inverse.shape)  # B times the block-diagonal matrix of s e^T
        for stop, count in zip(np.cumsum(row_counts), row_counts, strict=True):
            own = slice(stop - count, stop)
            left[:, own] = inverse[:, own] @ (pulled[own] @ errors[own].T)
        return Matrices(_symmetric(inverse @ pulled @ weights.T + left @ inverse))


def _symmetric(matrix: Array) -> Array:
    return np.asarray((matrix + matrix.T) / 2)
