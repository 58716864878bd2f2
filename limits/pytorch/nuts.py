"""The hidden weights' posterior, by Pyro's No-U-Turn Sampler (Hoffman and Gelman 2014).

The last layer is integrated out, which makes the posterior far less stiff. The others are sampled
as standard normals, so the prior is round and no mass matrix has to be learned.

Every layer is sampled, trainable or not: that concerns gradient descent, and not Bayes' rule.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from widelimit.kernels.support import extras, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Progress
from widelimit.limits.bayesian.problem import Problem
from widelimit.limits.pytorch.building import built
from widelimit.limits.pytorch.training import using_threads

Summary = TypeVar("Summary")

_WATCHED = 64  # values of the network whose mixing is examined


class Chains:
    """`draws` networks from each of `chains` runs, which start from the prior.

    Args:
        problem: The network, its width and the training data.
        chains: How many runs.
        draws: How many networks each keeps.
        warmup: How many steps each takes first, while its step size is tuned.
        seed: For all the runs.
        progress: Whether to show a bar.

    Attributes:
        divergences: How many of the kept steps diverged, in all the runs.
    """

    def __init__(
        self, problem: Problem, chains: int, draws: int, warmup: int, seed: int, progress: bool
    ) -> None:
        self._pyro = extras.imported("pyro", "torch", "NUTS")
        self._problem = problem
        shape = problem.x.shape[1:]
        # With ones for normals, the parameters are their own standard deviations.
        module = built(
            problem.net, shape, problem.width, 1, lambda net: np.ones(net.normals), torch.float64
        )
        steps = module.layers
        steps.requires_grad_(False)
        self._hidden = steps[:-1]
        self._readout = steps[-1]
        self._shapes = {name: each.shape for name, each in self._hidden.named_parameters()}
        self._sds = torch.nn.utils.parameters_to_vector(self._hidden.parameters())
        self._x = torch.tensor(problem.x)
        self._y = torch.tensor(problem.y)
        hardware.require_memory(
            8 * chains * draws * len(self._sds),
            f"keeping {chains * draws:,} networks of {len(self._sds):,} weights",
            "Use fewer draws or a smaller width",
        )
        self._normals = torch.empty(chains, draws, len(self._sds), dtype=torch.float64)
        with (
            using_threads(hardware.cores()),
            torch.random.fork_rng([]),
            self._pyro.validation_enabled(False),
            Progress("NUTS", chains * (warmup + draws), show=progress) as bar,
        ):
            torch.default_generator.manual_seed(int(np.random.default_rng(seed).integers(2**62)))
            self.divergences = sum(self._run(chain, warmup, bar) for chain in self._normals)

    def _features(self, normals: Any, x: Any) -> Any:
        """What the last layer's standard normals multiply, its bias's too."""
        parts = (normals * self._sds).split([shape.numel() for shape in self._shapes.values()])
        named = {
            name: part.view(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        hidden = torch.func.functional_call(self._hidden, named, x, tie_weights=False)
        return torch.cat([hidden * self._readout.weight, self._readout.bias.expand(len(x), 1)], 1)

    def _misfit(self, features: Any) -> Any:
        """-log N(y; 0, features features^T + noise), up to a constant, by the smaller matrix."""
        y, noise_var = self._y, self._problem.noise_var
        wide = features.shape[0] <= features.shape[1]
        gram = features @ features.T if wide else features.T @ features
        factor, failed = torch.linalg.cholesky_ex(gram + noise_var * torch.eye(len(gram)).double())
        right = y if wide else features.T @ y
        square = torch.linalg.solve_triangular(factor, right, upper=False).square().sum()
        if not wide:
            square = (y.square().sum() - square) / noise_var  # Woodbury
        misfit = square / 2 + y.shape[1] * factor.diagonal().log().sum()
        return misfit + math.inf if failed else misfit

    def _potential(self, state: dict[str, Any]) -> Any:
        normals = state["normals"]
        return normals @ normals / 2 + self._misfit(self._features(normals, self._x))

    def _run(self, kept: Any, warmup: int, bar: Progress) -> int:
        """Fills `kept`, and counts its divergences."""
        kernel = self._pyro.infer.NUTS(potential_fn=self._potential, adapt_mass_matrix=False)
        state = {"normals": torch.randn_like(self._sds)}
        kernel.initial_params = state
        if not self._potential(state).isfinite():
            raise InputError(
                "the likelihood is not finite for a network from the prior. Bring the inputs, "
                "targets and variances nearer to 1, or raise noise_var"
            )
        kernel.setup(warmup)
        for step in range(-warmup, len(kept)):
            state = kernel.sample(state)
            if step >= 0:
                kept[step] = state["normals"]
            bar.advance(1)
        return len(kernel.diagnostics()["divergences"])

    def mixing(self) -> tuple[float, float]:
        """The largest split R-hat and the least effective sample size.

        Units can swap places, so weights say nothing. These are of the likelihood, and of the
        entries of K_n between some training inputs and their neighbours in the list.
        """
        rows = np.unique(np.linspace(0, len(self._x) - 1, _WATCHED // 2).astype(int))

        def watched(normals: Any) -> Any:
            features = self._features(normals, self._x)
            some = features[rows]
            entries = (some * some).sum(1), (some * some.roll(1, 0)).sum(1)
            return torch.cat([self._misfit(features)[None], *entries])

        values = torch.stack([torch.stack([*map(watched, chain)]) for chain in self._normals])
        values = values[..., values.amax((0, 1)) > values.amin((0, 1))]  # a blank input's are fixed
        stats = self._pyro.ops.stats
        total = float(self._normals[..., 0].numel())
        if not values.numel():
            return 1.0, total
        r_hat = stats.split_gelman_rubin(values).nan_to_num(math.inf).max()
        # Draws that alternate can sum to a negative correlation time, and count as independent.
        time = (total / stats.effective_sample_size(values)).nan_to_num(total).max().clamp(min=1)
        return float(r_hat), total / float(time)

    def each(
        self, x: Array, summarise: Callable[[Array], Summary], progress: bool
    ) -> Iterator[Summary]:
        """A summary of each network's features on `x`, which are (1, rows, features)."""
        inputs = torch.tensor(x)
        networks = self._normals.flatten(0, 1)
        with Progress("finite networks", len(networks), show=progress) as bar:
            for normals in networks:
                yield summarise(self._features(normals, inputs).numpy()[None])
                bar.advance(1)
