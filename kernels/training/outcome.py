"""`GradientDescent`: predictions, the training loss and the stable learning rates."""

import contextlib
import functools
import math
import numbers
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.given_kernels import detached
from widelimit.kernels.inference.prediction import Prediction, as_prediction
from widelimit.kernels.inference.targets import Targets, targets_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.model.inputs import InputsLike
from widelimit.kernels.runtime.covariance import TileSource
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, InputError
from widelimit.kernels.support.progress import Progress
from widelimit.kernels.training.clock import Clock
from widelimit.kernels.training.cross_entropy import CrossEntropy
from widelimit.kernels.training.kernels_at import KernelsAt
from widelimit.kernels.training.squared_error import SquaredError
from widelimit.kernels.training.training_kernel import TrainingKernel
from widelimit.kernels.training.trajectory import trajectory_of

_ARRAYS_IN_A_VARIANCE = 5  # of the size of T(new, x)


@dataclass(frozen=True, eq=False)
class GradientDescent:
    """The training of wide networks on one set of data, at every time. `gradient_descent` makes it.

    Attributes:
        learning_rate: As it was given.
        momentum: As it was given.
        noise_var: What T adds to the NTK's diagonal. It is absolute, however it was given.
        classes: In classification, the labels in the order of the outputs.
    """

    learning_rate: float
    momentum: float
    noise_var: float
    classes: Array | None
    _source: TileSource = field(repr=False)
    _training: KernelsAt = field(repr=False)
    _kernel: TrainingKernel = field(repr=False)
    _dynamics: SquaredError | CrossEntropy = field(repr=False)
    _targets: Targets = field(repr=False)
    _initial: Array | None = field(repr=False)  # f_0(x), or one number. None for the ensemble
    _resources: Resources = field(repr=False)

    @property
    def max_learning_rate(self) -> float:
        """2 (1 + momentum) N / (T's largest eigenvalue), above which discrete steps diverge.

        Under cross-entropy it is twice that, and is the rate up to which steps are stable whatever
        the outputs. Gradient flow is stable at any rate.
        """
        with hardware.algebra(self._resources.threads):
            sharpness = self._dynamics.curvature * self._kernel.largest / len(self._targets.values)
        return 2 * (1 + self.momentum) / sharpness

    def predict(
        self,
        x: InputsLike | None = None,
        time: ArrayLike = math.inf,
        *,
        steps: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        variance: bool = True,
        covariance: bool = False,
    ) -> Prediction:
        """The outputs f_t = f_0(new) + A (y - f_0(x)), with A = T(new, x) T^-1 (I - exp(-r t T/N)).

        Over the ensemble, their mean is A y and their covariance is
        K(new, new) + A K A^T - A K(x, new) - K(new, x) A^T. One network has only `mean`.

        Args:
            x: The new inputs, as for `Posterior.predict`. By default, the training inputs, with
                their rows that have no label.
            time: t, of gradient flow at the learning rate r: a number or a list.
            steps: In its place, how many discrete steps are taken: a number or a list.
            initial: For one network, f_0 at these inputs, held as the mean is.
            variance: Whether to find the ensemble's. It needs the NNGP kernel K, and N^2
                operations for each new row and each time.
            covariance: Whether to find the whole matrix, which samples need.

        Returns:
            The prediction or, for a list, a `Trajectory`, whose arrays have a first axis of times.
        """
        clock = Clock.of(time, steps)
        return predicted(
            self, kernels_at(self, x), clock, initial, variance=variance, covariance=covariance
        )

    def training_loss(
        self, time: ArrayLike = math.inf, *, steps: ArrayLike | None = None
    ) -> float | Array:
        """The loss on the training inputs, or its mean over the ensemble.

        Args:
            time: As for `predict`.
            steps: As for `predict`.

        Returns:
            A number or, for a list, an array with one for each time.
        """
        clock = Clock.of(time, steps)
        prior: Any = functools.partial(_labelled_prior, self) if self._initial is None else None
        with _computing(self, clock):
            losses = np.array(list(self._dynamics.losses(clock, prior)))
        _require_finite(self, losses)
        return losses if clock.is_list else float(losses[0])

    def __repr__(self) -> str:
        who = "the ensemble" if self._initial is None else "one network"
        loss = "cross-entropy" if isinstance(self._dynamics, CrossEntropy) else "the squared error"
        data = self._targets.described(len(self._training.x))
        momentum = f", momentum {self.momentum:g}" if self.momentum else ""
        return (
            f"Gradient descent of {who} on {loss} of {data}: learning rate {self.learning_rate:g} "
            f"(steps are stable up to {self.max_learning_rate:.4g}){momentum}, noise variance "
            f"{self.noise_var:.4g}"
        )


def kernels_at(descent: GradientDescent, x: InputsLike | None) -> KernelsAt:
    """For a user's inputs, or the training inputs."""
    training = descent._training
    if x is None:
        return training
    return training.against(descent._source.new_inputs(x, "x", training.x))


def initial_outputs(initial: ArrayLike, kernels: KernelsAt, targets: Targets) -> Array:
    """A user's f_0 as (rows, outputs), or as one number for all."""
    if isinstance(initial, numbers.Real):
        return targets_of([initial], 1, classify=False, name="initial").values.reshape(())
    found = targets_of(
        detached(initial), len(kernels.x), classify=False, name="initial", pixels=kernels.pixels
    )
    given, wanted = found.values.shape[1], targets.values.shape[1]
    if given != wanted:
        what = "outputs" if targets.classes is None else "classes, each of which is an output"
        raise InputError(f"initial has {given:,} outputs, and y has {wanted:,} {what}")
    return found.values


def predicted(
    descent: GradientDescent,
    kernels: KernelsAt,
    clock: Clock,
    initial: ArrayLike | None = None,
    *,
    variance: bool,
    covariance: bool = False,
) -> Prediction:
    """`GradientDescent.predict`, from kernels that another call may use again."""
    is_ensemble = descent._initial is None
    if covariance and not is_ensemble:
        raise InputError("one network has no covariance. For the ensemble's, leave initial out")
    start = _start(descent, kernels, initial)
    outputs = descent._targets.values.shape[1]
    cross = kernels.tangent
    in_a_row = outputs + 1 + (len(cross) if covariance else 0)
    hardware.require_memory(
        2 * 8 * len(clock.times) * len(cross) * in_a_row,
        f"predicting {len(cross):,} rows at {len(clock.times):,} times",
        "Use fewer inputs or times",
    )

    spreads: list[Any] = [None] * len(clock.times)
    with _computing(descent, clock):
        every_weights = descent._dynamics.weights(clock)
        means = [start + (cross @ weights).reshape(-1, outputs) for weights in every_weights]
        if is_ensemble and (variance or covariance):
            spreads = list(_spreads(descent, kernels, clock, full=covariance))

    pixels = kernels.pixels
    found = []
    for mean, spread in zip(means, spreads, strict=True):
        _require_finite(descent, mean, spread)
        joint = None
        if covariance:
            joint = spread
            spread = joint.diagonal().copy()
        found.append(as_prediction(mean, spread, joint, descent._targets, pixels))
    return trajectory_of(found, clock.times) if clock.is_list else found[0]


def _start(descent: GradientDescent, kernels: KernelsAt, initial: ArrayLike | None) -> Array:
    """f_0 at the inputs, or its mean over the ensemble."""
    known = descent._initial
    is_training = kernels is descent._training
    if initial is not None and known is None:
        raise InputError("initial is for one network, so gradient_descent needs it too")
    if initial is not None and is_training:
        raise InputError("initial goes with new inputs; that of the training inputs is known")
    if initial is not None:
        return initial_outputs(initial, kernels, descent._targets)
    if known is None:
        return np.zeros(())
    if known.ndim and not is_training:
        raise InputError("give initial, the network's outputs at these inputs before training")
    return known


def _labelled_prior(descent: GradientDescent) -> Array:
    """K, between the rows that have targets."""
    return descent._targets.of_labelled(descent._training.prior)


def _spreads(
    descent: GradientDescent, kernels: KernelsAt, clock: Clock, *, full: bool
) -> Iterator[Array]:
    """At each time, the ensemble's covariance if it is to be `full`, and else its diagonal."""
    assert isinstance(descent._dynamics, SquaredError)
    hardware.require_memory(
        _ARRAYS_IN_A_VARIANCE * kernels.tangent.nbytes,
        f"the variance of {len(kernels.tangent):,} predictions",
        "Pass variance=False, or use fewer inputs at a time",
    )
    own = kernels.own_prior(full=full)
    between = kernels.prior
    of_training = _labelled_prior(descent)
    with Progress("variances", len(clock.times), show=descent._resources.progress) as bar:
        for influence in descent._dynamics.times_gain(kernels.tangent, clock):  # A
            # The change in the covariance is half A^T, plus its transpose.
            half = influence @ of_training / 2 - between
            if full:
                change = half @ influence.T
                spread = own + (change + change.T)
                np.fill_diagonal(spread, np.maximum(spread.diagonal(), 0))
            else:
                spread = np.maximum(own + 2 * np.einsum("ij,ij->i", half, influence), 0)
            bar.advance(1)
            yield spread


@contextlib.contextmanager
def _computing(descent: GradientDescent, clock: Clock) -> Iterator[None]:
    """Steps that diverge get a warning here, and an error once they overflow."""
    can_diverge = clock.discrete and isinstance(descent._dynamics, SquaredError)
    if can_diverge and descent.learning_rate > descent.max_learning_rate:
        warnings.warn(
            f"steps diverge at a learning rate of {descent.learning_rate:g}, which is above "
            f"max_learning_rate, {descent.max_learning_rate:.4g}. A real network then leaves its "
            "linearisation",
            AccuracyWarning,
            stacklevel=1,
        )
    with hardware.algebra(descent._resources.threads), np.errstate(all="ignore"):
        yield


def _require_finite(descent: GradientDescent, *results: Array | None) -> None:
    if not all(values is None or np.isfinite(values).all() for values in results):
        raise InputError(
            "training overflows. Steps are stable up to a learning rate of "
            f"{descent.max_learning_rate:.4g}; otherwise bring the inputs and targets nearer to 1"
        )
