"""The hidden weights' posterior, as draws from the prior that are weighted by their likelihood."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.bayesian.problem import Problem
from widelimit.limits.sampling.drawing import Drawing, batches

Summary = TypeVar("Summary")

MAX_INPUTS = 256


class PriorDraws:
    """Networks from the prior, each with a weight in proportion to p(y | x, its hidden layers).

    The networks are not kept: the seed gives them again for each prediction.

    Attributes:
        weights: (draws,), which sum to 1.
        effective_size: 1 / the sum of their squares.
        log_evidence: The logarithm of the mean likelihood.
        log_evidence_stderr: Its standard error.
    """

    def __init__(self, problem: Problem, draws: int, seed: int, progress: bool) -> None:
        if len(problem.x) > MAX_INPUTS:
            raise InputError(
                f"x has {len(problem.x):,} inputs, and the limit for reweighted prior draws is "
                f"{MAX_INPUTS}. Use method='nuts'"
            )
        self._problem = problem
        self._draws = draws
        self._seed = seed
        logs = np.concatenate([*self.each(problem.x, problem.log_likelihood, progress)])
        if not np.isfinite(logs.max()):
            raise InputError(
                "no network gives the targets a finite likelihood. Bring the inputs, targets and "
                "variances nearer to 1"
            )
        ratios = np.exp(logs - logs.max())
        self.weights: Array = ratios / ratios.sum()
        self.effective_size = float(1 / np.square(self.weights).sum())  # Kish's
        self.log_evidence = float(logs.max() + np.log(ratios.mean()))
        self.log_evidence_stderr = float(ratios.std(ddof=1) / ratios.mean() / draws**0.5)

    def each(
        self, x: Array, summarise: Callable[[Array], Summary], progress: bool
    ) -> Iterator[Summary]:
        """`summarise` of the networks' features on `x`, a few networks at a time, in order."""
        net, width = self._problem.net, self._problem.width
        job = Drawing(net, x, width, 1, self._draws, self._seed, False, "numpy", "float64")
        values = len(x) * (job.network.features + len(self._problem.x) + self._problem.y.shape[1])
        with_bias = functools.partial(
            np.pad, pad_width=[(0, 0), (0, 0), (0, 1)], constant_values=job.network.bias_var**0.5
        )

        def run(normals: Array) -> list[Summary]:
            features = (job.forward(some, "features") for some in batches(normals, values))
            return [summarise(with_bias(job.at_home(some))) for some in features]

        for summaries in job.blocks(run, 4 * values, 4 * self._draws, progress):
            yield from summaries
