"""`finite_posterior`: what a Bayesian network of finite width predicts."""

import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.targets import Targets, targets_of
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_inputs, like_training
from widelimit.kernels.model.network import Network, every_layer, unrolled
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import (
    AccuracyWarning,
    InputError,
    one_of,
    variance,
    whole_number,
)
from widelimit.limits.bayesian.importance import PriorDraws
from widelimit.limits.bayesian.problem import Problem
from widelimit.limits.networks.finite import Width, hidden_layers

if TYPE_CHECKING:
    from widelimit.limits.pytorch.nuts import Chains

DRAWS = {"importance": 100_000, "nuts": 500}
GROUPS = 16  # of consecutive draws, whose spread gives a prediction's standard error
LEAST_EFFECTIVE_SIZE, LARGEST_R_HAT = 200, 1.05
_INPUTS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class FinitePrediction:
    """The posterior of a finite network's output, without the noise.

    `mean`, its Monte Carlo error `stderr`, and `variance` are each (count,) or (count, outputs), as
    the targets were. In classification, `labels` are the classes of the largest means.
    """

    mean: Array
    variance: Array
    stderr: Array
    labels: Array | None

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=64):
            parts = (f"{name}:\n{value}" for name, value in vars(self).items() if value is not None)
            return "\n".join([f"Finite network's prediction at {len(self.mean):,} inputs", *parts])


@dataclass(frozen=True, eq=False)
class FinitePosterior:
    """A finite Bayesian network, given training data. What its method cannot give is None."""

    method: str
    effective_size: float
    _problem: Problem = field(repr=False)
    _targets: Targets = field(repr=False)
    _networks: "PriorDraws | Chains" = field(repr=False)
    _weights: Array = field(repr=False)
    _threads: int | None = field(repr=False)
    _progress: bool = field(repr=False)
    log_evidence: float | None = None
    log_evidence_stderr: float | None = None
    r_hat: float | None = None
    divergences: int | None = None

    @property
    def doubts(self) -> list[str]:
        """The reasons not to trust it, if there are any."""
        found = []
        if not self.effective_size >= LEAST_EFFECTIVE_SIZE:
            size = f"{self.effective_size:.1f}"
            found.append(f"its effective sample size is {size}, below {LEAST_EFFECTIVE_SIZE}")
        if self.r_hat is not None and not self.r_hat <= LARGEST_R_HAT:
            found.append(f"its R-hat is {self.r_hat:.3f}, above {LARGEST_R_HAT}")
        if self.divergences:
            found.append(f"{self.divergences:,} of its trajectories diverged")
        return found

    def predict(self, x: ArrayLike) -> FinitePrediction:
        """Every network is run on `x`, so the time grows as draws times inputs."""
        inputs = like_training(x, "x", self._problem.x)
        groups = np.split(inputs, range(_INPUTS_AT_ONCE, len(inputs), _INPUTS_AT_ONCE))
        with hardware.using(self._threads):
            parts = [*map(self._moments, groups)]
        mean, spread, stderr = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(spread).all():
            raise InputError("the prediction overflows; bring the inputs and targets nearer to 1")
        classes, shape = self._targets.classes, len(mean) if self._targets.flat else mean.shape
        labels = None if classes is None else classes[mean.argmax(axis=1)]
        mean, spread, stderr = (each.reshape(shape) for each in (mean, spread, stderr))
        return FinitePrediction(mean, spread, stderr, labels)

    def _moments(self, x: Array) -> tuple[Array, Array, Array]:
        """Of a mixture of Gaussians, with one for each network."""
        problem, weights, done = self._problem, self._weights, 0
        groups = np.arange(len(weights)) * GROUPS // len(weights)
        sums = np.zeros((GROUPS, len(x), problem.y.shape[1]))
        squares, both = np.zeros(sums.shape[1:]), np.concatenate([problem.x, x])
        for means, variances in self._networks.each(both, problem.conditional, self._progress):
            draws, done = slice(done, done + len(means)), done + len(means)
            shares = weights[draws] * (groups[draws] == np.arange(GROUPS)[:, None])
            sums += np.tensordot(shares, means, 1)
            squares += np.tensordot(weights[draws], means**2 + variances[..., None], 1)
        mean = sums.sum(axis=0)
        gaps = sums - np.bincount(groups, weights)[:, None, None] * mean  # a ratio, linearised
        stderr = np.sqrt(np.square(gaps).sum(axis=0) * GROUPS / (GROUPS - 1))
        return mean, np.maximum(squares - mean**2, 0), stderr

    def __repr__(self) -> str:
        found = (
            f"log evidence {self.log_evidence:.4f} +- {self.log_evidence_stderr:.4f}"
            if self.r_hat is None
            else f"R-hat {self.r_hat:.3f}, {self.divergences:,} divergences"
        )
        return (
            f"Finite network's posterior on {len(self._problem.x):,} inputs, by {self.method}: "
            f"{len(self._weights):,} draws, effective size {self.effective_size:,.0f}, {found}"
            + "".join(f"\nNot to be trusted: {doubt}" for doubt in self.doubts)
        )


def finite_posterior(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    width: Width,
    noise_var: float,
    seed: int,
    method: str = "importance",
    draws: int | None = None,
    chains: int = 4,
    warmup: int = 150,
    classify: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> FinitePosterior:
    """The network at `width`, given targets `y` at inputs `x`, as `posterior` is for the limit.

    "importance" weights `draws` (100,000) networks from the prior by their likelihood. It suits a
    handful of inputs, and gives the log evidence. "nuts" keeps `draws` (500) from each of `chains`
    after `warmup`, and needs the extra `torch`. An `AccuracyWarning` says when not to trust either.
    """
    method, seed = one_of("method", method, DRAWS), whole_number("seed", seed, least=0)
    draws = whole_number("draws", DRAWS[method] if draws is None else draws, least=GROUPS)
    _require_bayesian(net)
    if not (noise_var := variance("noise_var", noise_var)):
        raise InputError("noise_var is 0, but a finite network's likelihood needs some noise")
    inputs = as_inputs(devices.on_host(x), "x", net).astype(float)
    targets = targets_of(y, len(inputs), classify=classify)
    problem = Problem(net, np.asarray(width, object).tolist(), inputs, targets.values, noise_var)
    networks: PriorDraws | Chains
    with hardware.using(threads):
        if method == "importance":
            networks = PriorDraws(problem, draws, seed, progress)
            weights, size = networks.weights, networks.effective_size
            found = networks.log_evidence, networks.log_evidence_stderr, None, None
        else:
            from widelimit.limits.pytorch import nuts  # PyTorch is an extra

            chains, warmup = whole_number("chains", chains, least=2), whole_number("warmup", warmup)
            networks = nuts.Chains(problem, chains, draws, warmup, seed, progress)
            weights, (r_hat, size) = np.full(chains * draws, 1 / chains / draws), networks.mixing()
            found = None, None, r_hat, networks.divergences  # type: ignore[assignment]
    result = FinitePosterior(
        method, size, problem, targets, networks, weights, threads, progress, *found
    )
    if result.doubts:
        advice = "method='nuts'" if method == "importance" else "a longer warmup"
        warnings.warn(
            f"this posterior cannot be trusted: {'; '.join(result.doubts)}. Use more draws, or "
            + advice,
            AccuracyWarning,
            stacklevel=2,
        )
    return result


def _require_bayesian(net: Network) -> None:
    if not isinstance(unrolled(net)[-1].layer, nn.Dense):
        raise InputError("a finite posterior needs a network that ends in a dense layer; add one")
    if not hidden_layers(net):
        raise InputError("the network has no hidden layer, so it is its GP; use posterior")
    if any(isinstance(layer, nn.Dropout) for layer in every_layer(net)):
        raise InputError("a finite posterior is over weights, so it cannot take dropout; remove it")
