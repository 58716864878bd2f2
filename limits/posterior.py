"""`finite_posterior`: what a Bayesian network of finite width predicts."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.targets import Targets, targets_of
from widelimit.kernels.model.inputs import (
    InputsLike,
    as_inputs,
    as_object_array,
    copy_of,
    is_ragged,
    like_training,
    shapes_of,
)
from widelimit.kernels.model.network import Network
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
from widelimit.limits.networks.channels import Width, ends_in_dense, hidden_layers
from widelimit.limits.networks.finite import FiniteNetwork, on_every_shape

if TYPE_CHECKING:
    from widelimit.limits.pytorch.nuts import Chains

DRAWS = {"importance": 100_000, "nuts": 500}
GROUPS = 16  # of consecutive draws, whose spread gives a prediction's standard error
LEAST_EFFECTIVE_SIZE = 200
LARGEST_R_HAT = 1.05
_INPUTS_AT_ONCE = 1024


@dataclass(frozen=True, eq=False)
class FinitePrediction:
    """E f(x) and Var f(x) under a finite network's posterior, without the noise.

    Attributes:
        mean: (count,) or (count, outputs), as the targets were.
        variance: Of the same shape.
        stderr: The Monte Carlo error of `mean`.
        labels: In classification, the classes of the largest means.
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
    """p(weights | x, y) of a finite network, as draws. What its method cannot give is None.

    Attributes:
        method: "importance" or "nuts".
        effective_size: How many independent draws they are worth.
        log_evidence: log p(y | x).
        log_evidence_stderr: Its Monte Carlo error.
        r_hat: How far the chains disagree; 1 if they do not.
        divergences: How many of the chains' trajectories diverged.
    """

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

    def predict(self, x: InputsLike) -> FinitePrediction:
        """The posterior of f(x). Every network is run, so the time grows as draws times inputs.

        Args:
            x: New inputs, like the training inputs. Unless the method is "nuts", their pixels may
                differ wherever `sample` allows that.

        Returns:
            The mean and variance at each.
        """
        inputs = like_training(x, "x", self._problem.x, ragged=self.method != "nuts")
        groups = np.split(inputs, range(_INPUTS_AT_ONCE, len(inputs), _INPUTS_AT_ONCE))
        with hardware.using(self._threads):
            parts = [*map(self._moments, groups)]
        mean, spread, stderr = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(spread).all():
            raise InputError("the prediction overflows; bring the inputs and targets nearer to 1")
        classes = self._targets.classes
        shape = len(mean) if self._targets.flat else mean.shape
        labels = None if classes is None else classes[mean.argmax(axis=1)]
        mean, spread, stderr = (each.reshape(shape) for each in (mean, spread, stderr))
        return FinitePrediction(mean, spread, stderr, labels)

    def _moments(self, x: Array) -> tuple[Array, Array, Array]:
        """Of a mixture of Gaussians, with one for each network."""
        problem = self._problem
        weights = self._weights
        groups = np.arange(len(weights)) * GROUPS // len(weights)
        sums = np.zeros((GROUPS, len(x), problem.y.shape[1]))
        squares = np.zeros(sums.shape[1:])
        both = _joined(problem.x, x)
        done = 0
        for means, variances in self._networks.each(both, problem.conditional, self._progress):
            draws = slice(done, done + len(means))
            done = draws.stop
            shares = np.where(groups[draws] == np.arange(GROUPS)[:, None], weights[draws], 0)
            sums += np.tensordot(shares, means, 1)
            squares += np.tensordot(weights[draws], means**2 + variances[..., None], 1)
        mean = sums.sum(axis=0)
        gaps = sums - np.bincount(groups, weights)[:, None, None] * mean  # a ratio, linearised
        stderr = np.sqrt(np.square(gaps).sum(axis=0) * GROUPS / (GROUPS - 1))
        return mean, np.maximum(squares - mean**2, 0), stderr

    def __repr__(self) -> str:
        if self.r_hat is None:
            found = f"log evidence {self.log_evidence:.4f} +- {self.log_evidence_stderr:.4f}"
        else:
            found = f"R-hat {self.r_hat:.3f}, {self.divergences:,} divergences"
        return (
            f"Finite network's posterior on {len(self._problem.x):,} inputs, by {self.method}: "
            f"{len(self._weights):,} draws, effective size {self.effective_size:,.0f}, {found}"
            + "".join(f"\nNot to be trusted: {doubt}" for doubt in self.doubts)
        )


def finite_posterior(
    net: Network,
    x: InputsLike,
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
    """p(weights | x, y), for y = f(x) + noise and a network f of finite width.

    It is to a finite network what `posterior` is to the limit. An `AccuracyWarning` says when not
    to trust it. `trainable` plays no part: every weight has its prior and its posterior.

    Args:
        net: It has a hidden layer and ends in a dense one, without dropout, batch norm or
            `keep_pixels`.
        x: The training inputs, (N, *pixels, channels). With "importance", also a list of graphs, or
            of inputs whose pixels differ.
        y: Their targets, (N,) or (N, outputs).
        width: n, as for `sample`.
        noise_var: The noise's variance. It must be above 0.
        seed: It fixes the draws.
        method: "importance" weights networks from the prior by their likelihood. It suits a handful
            of inputs, and gives the log evidence. "nuts" runs Markov chains, and needs the extra
            `torch`.
        draws: How many networks (100,000), or with "nuts", how many from each chain (500).
        chains: For "nuts".
        warmup: For "nuts", the steps that each chain takes before any is kept.
        classify: Whether `y` holds labels.
        threads: How many to use. By default, one for each core.
        progress: Whether a long job shows its progress.

    Returns:
        The posterior, whose `predict` takes new inputs.
    """
    method = one_of("method", method, DRAWS)
    seed = whole_number("seed", seed, least=0)
    draws = whole_number("draws", DRAWS[method] if draws is None else draws, least=GROUPS)
    _require_hidden_and_final_layers(net)
    noise_var = variance("noise_var", noise_var)
    if not noise_var:
        raise InputError("noise_var is 0, but a finite network's likelihood needs some noise")
    inputs = as_inputs(devices.on_host(x), "x", net, ragged=True)
    if not is_ragged(inputs):
        inputs = inputs.astype(float)
    elif method == "nuts":
        raise InputError(
            "method='nuts' needs one array of inputs, not graphs or inputs whose pixels differ; "
            "use method='importance'"
        )
    else:
        inputs = copy_of(inputs, "x")
    _require_one_function(on_every_shape(net, shapes_of(inputs), width)[0])
    targets = targets_of(y, len(inputs), classify=classify)
    problem = Problem(net, np.asarray(width, object).tolist(), inputs, targets.values, noise_var)
    posterior = functools.partial(
        FinitePosterior,
        method,
        _problem=problem,
        _targets=targets,
        _threads=threads,
        _progress=progress,
    )

    with hardware.using(threads):
        if method == "importance":
            prior = PriorDraws(problem, draws, seed, progress)
            result = posterior(
                prior.effective_size,
                _networks=prior,
                _weights=prior.weights,
                log_evidence=prior.log_evidence,
                log_evidence_stderr=prior.log_evidence_stderr,
            )
        else:
            from widelimit.limits.pytorch import nuts  # PyTorch is an extra

            chains = whole_number("chains", chains, least=2)
            warmup = whole_number("warmup", warmup)
            run = nuts.Chains(problem, chains, draws, warmup, seed, progress)
            r_hat, effective_size = run.mixing()
            result = posterior(
                effective_size,
                _networks=run,
                _weights=np.full(chains * draws, 1 / chains / draws),
                r_hat=r_hat,
                divergences=run.divergences,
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


def _joined(first: Array, second: Array) -> Array:
    """Two sets of checked inputs, as one."""
    if is_ragged(first) or is_ragged(second) or first.shape[1:] != second.shape[1:]:
        return as_object_array([*first, *second])
    return np.concatenate([first, second])


def _require_hidden_and_final_layers(net: Network) -> None:
    if not ends_in_dense(net):
        raise InputError(
            "a finite posterior needs a network that ends in a dense layer, with weights of its "
            "own; add one"
        )
    if not hidden_layers(net):
        raise InputError("the network has no hidden layer, so it is its GP; use posterior")


def _require_one_function(network: FiniteNetwork) -> None:
    """The weights alone must fix one vector of outputs for each input."""
    if network.output_pixels:
        raise InputError(
            "a finite posterior has one row for each input, so it cannot take keep_pixels. Use "
            "another readout, or posterior"
        )
    for label in network.batch_norms:
        raise InputError(
            f"{label} makes each output depend on the other inputs, so new ones would change the "
            "likelihood of the training targets. Use layer_norm"
        )
    if network.mask_keys:
        raise InputError("a finite posterior is over weights, so it cannot take dropout; remove it")
