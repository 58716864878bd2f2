"""The loss that `tune` lowers, and its exact gradient in the parameters and the noise."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.inference.criteria import Fitted, Matrices, Problem
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.model.network import Network, with_values
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Report

_EPS = float(np.finfo(float).eps)


class Point(NamedTuple):
    """The loss at some values and a noise.

    Attributes:
        loss: -log p(y); or, for m held-out errors e, m log |e|, which is as many nats as they take.
        best_gain: The factor on both K and the noise that gives the most evidence.
        loss_at_best_gain: The loss with that factor. Held-out errors do not depend on it.
    """

    values: dict[str, float]
    noise: Noise
    fitted: Fitted
    loss: float
    best_gain: float
    loss_at_best_gain: float


class Objective:
    """One problem's loss, for the network with symbols.

    With `free_gain`, each point is scored at its best gain, y^T A^-1 y over the number of targets.
    So the search need not find the targets' scale, and has one direction fewer.

    Attributes:
        kernels: How often the kernel has been computed, or tried.
        gradients: How many backward passes there have been.
    """

    def __init__(
        self,
        net: Network,
        problem: Problem,
        *,
        tangent: bool,
        free_gain: bool,
        backend: str,
        threads: int | None,
    ) -> None:
        self.problem = problem
        self.free_gain = free_gain
        self.kernels = 0
        self.gradients = 0
        self._net = net
        self._tangent = tangent
        self._backend = backend
        self._threads = threads

    def matrices(self, values: dict[str, float], report: Report) -> Matrices:
        """The kernel, exactly as `posterior` computes it."""
        self.kernels += 1
        net = with_values(self._net, values)
        covariance = Exact(net, self._backend, np.dtype(float), self._tangent)
        resources = Resources(threads=self._threads, progress=False)
        return self.problem.matrices(covariance, resources, report)

    def point(self, values: dict[str, float], noise: Noise, matrices: Matrices) -> Point:
        """For the kernel at these values."""
        problem = self.problem
        targets = problem.targets.values
        fitted = Fitted(problem, matrices, noise, _EPS)
        gain = float(np.vdot(targets, fitted.solved.weights)) / targets.size
        _require_finite([gain, 1 / gain if gain > 0 else math.nan], "the fit")
        if problem.by == "evidence":
            volume = targets.shape[1] * fitted.log_determinant()
            at_best = (targets.size * math.log(2 * math.pi * math.e * gain) + volume) / 2
            loss = at_best if self.free_gain else -fitted.log_evidence
        else:
            distance = self._distance(fitted.held_out_mean())
            loss = at_best = problem.held_out.values.size * math.log(distance)
        _require_finite([loss], "the criterion")
        return Point(values, noise, fitted, loss, gain, at_best)

    def _distance(self, mean: Array) -> float:
        """|e|. Below the targets' rounding it is taken as that, so that it has a logarithm."""
        floor = _EPS * float(np.abs(self.problem.targets.values).max())
        return max(self.problem.held_out.distance(mean), floor)

    def gradient(self, point: Point, in_values: bool) -> tuple[dict[str, float], float]:
        """The loss's derivative in each parameter, and in the noise as a share of K's diagonal.

        The best gain is an optimum, so its own change adds nothing. Without `in_values`, only the
        noise's is found, which takes no backward pass.
        """
        problem = self.problem
        solved = point.fitted.solved
        kernel, cross = self._cotangent(point)
        in_noise = float(kernel.trace())
        if not in_values:
            return {}, in_noise * solved.scale
        # A relative noise, and any jitter, move with the mean diagonal.
        moving = solved.jitter + (solved.noise_var if point.noise.relative else 0)
        if moving:
            kernel[np.diag_indices_from(kernel)] += in_noise * moving / solved.scale / len(kernel)
        _require_finite([kernel.min(), kernel.max()], "the gradient")

        kernel, cross = problem.on_every_row(Matrices(kernel, cross))
        found = dict.fromkeys(point.values, 0.0)
        self.gradients += 1
        for x1, x2, cotangent in ((problem.x, None, kernel), (problem.new, problem.x, cross)):
            if x1 is not None and cotangent is not None:
                gradients = pullback(
                    self._net,
                    point.values,
                    x1,
                    x2,
                    cotangent,
                    tangent=self._tangent,
                    inputs=False,
                    backend=self._backend,
                    threads=self._threads,
                )
                for name in found:
                    found[name] += gradients.parameters[name]
        return found, in_noise * solved.scale

    def _cotangent(self, point: Point) -> Matrices:
        fitted = point.fitted
        if self.problem.by == "evidence":
            gain = point.best_gain if self.free_gain else 1
            return Matrices(-fitted.evidence_cotangent(gain).kernel)
        mean = fitted.held_out_mean()
        errors = mean - self.problem.held_out.values
        factor = errors.size / self._distance(mean) ** 2
        kernel, cross = fitted.error_cotangent(errors)
        return Matrices(factor * kernel, None if cross is None else factor * cross)


def _require_finite(numbers: Iterable[float], what: str) -> None:
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{what} overflows; bring the inputs, targets and variances nearer to 1")
