"""Training on -(1/N) sum y . log softmax(f), which has no closed form."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress
from widelimit.kernels.training.clock import Clock, Optimiser
from widelimit.kernels.training.training_kernel import TrainingKernel

MOST_STEPS = 10**7
MOST_SOLVER_STEPS = 100_000
_TOLERANCE = 1e-10  # of each step of the solver, in the outputs


class CrossEntropy:
    """The outputs move by T(new, x) w, where rate (y - softmax(f_0(x) + T w)) drives w.

    Args:
        kernel: T. It has a row for each input, or for each output of each.
        initial: f_0(x), as (N, classes).
        targets: y, of that shape. Each row sums to 1.
        optimiser: The learning rate and the momentum.
        progress: Whether to show it.
    """

    curvature = 0.5  # the bound on the eigenvalues of diag(p) - p p^T

    def __init__(
        self,
        kernel: TrainingKernel,
        initial: Array,
        targets: Array,
        optimiser: Optimiser,
        *,
        progress: bool,
    ) -> None:
        self._kernel = kernel
        self._initial = initial
        self._targets = targets
        self._rate = optimiser.learning_rate / len(targets)
        self._momentum = optimiser.momentum
        self._progress = progress
        self._likeliest = np.arange(len(targets)), targets.argmax(axis=1)

    def weights(self, clock: Clock) -> Iterator[Array]:
        """w at each time, with a row for each of T's."""
        rising, places = np.unique(clock.times, return_inverse=True)
        if np.isinf(rising[-1]):
            raise InputError(
                "under cross-entropy the outputs grow without end, so give a finite time or steps"
            )
        if clock.discrete and rising[-1] > MOST_STEPS:
            raise InputError(f"under cross-entropy the limit is {MOST_STEPS:,} steps; give time")
        size = 8 * len(rising) * self._targets.size
        hardware.require_memory(size, f"the state at {len(rising):,} times", "Ask for fewer")

        with Progress("training", max(rising[-1], 1), show=self._progress) as bar:
            trained = self._by_steps if clock.discrete else self._by_flow
            found = list(trained(rising, bar))
        for place in places:
            yield found[place].reshape(len(self._kernel.noiseless), -1)

    def losses(self, clock: Clock, prior: None) -> Iterator[float]:
        """At each time."""
        for weights in self.weights(clock):
            change = self._kernel.noiseless @ weights
            logarithms = special.log_softmax(self._initial + change.reshape(self._initial.shape), 1)
            yield -float(np.vdot(self._targets, logarithms)) / len(logarithms)

    def _drive(self, weights: Array) -> Array:
        """Both are flat."""
        change = self._kernel.times(weights.reshape(len(self._kernel.noiseless), -1))
        outputs = self._initial + change.reshape(self._initial.shape)
        errors = self._targets - special.softmax(outputs, axis=1)
        # Each row sums to 0. Late in training, that keeps the digits which 1 - p would lose.
        errors[self._likeliest] = 0
        errors[self._likeliest] = -errors.sum(axis=1)
        return np.asarray(self._rate * errors.ravel())

    def _by_steps(self, rising: Array, bar: Progress) -> Iterator[Array]:
        weights = np.zeros(self._targets.size)
        velocity = np.zeros(self._targets.size)
        for steps in np.diff(rising, prepend=0):
            for _ in range(int(steps)):
                velocity = self._momentum * velocity + self._drive(weights)
                weights = weights + velocity
                bar.advance(1)
            yield weights

    def _by_flow(self, rising: Array, bar: Progress) -> Iterator[Array]:
        """An explicit solver serves, since the loss flattens as it falls."""
        from scipy.integrate import DOP853  # slow to import

        size = self._targets.size
        start = np.zeros(2 * size if self._momentum else size)
        smallest = _TOLERANCE / self._kernel.largest
        solver = DOP853(self._slope, 0, start, rising[-1], rtol=_TOLERANCE, atol=smallest)
        taken = 0
        for time in rising:
            while solver.t < time:
                before = solver.t
                solver.step()
                taken += 1
                if solver.status == "failed" or taken > MOST_SOLVER_STEPS:
                    raise InputError(
                        f"the flow reached only time {solver.t:.3g} in {taken:,} steps of its "
                        "solver. Ask for an earlier time, or use less momentum or noise"
                    )
                bar.advance(solver.t - before)
            state = solver.dense_output()(time) if time else start
            yield state[:size]

    def _slope(self, _: float, state: Array) -> Array:
        """w' = the drive or, with momentum m, w'' + (1 - m) w' = the drive."""
        if not self._momentum:
            return self._drive(state)
        weights, velocity = np.split(state, 2)
        acceleration = self._drive(weights) - (1 - self._momentum) * velocity
        return np.concatenate([velocity, acceleration])
