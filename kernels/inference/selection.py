"""Choose the noise, the variances and the depth, by evidence, leave-one-out or validation."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.inference import cholesky
from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.fit import Noise, fit
from widelimit.kernels.inference.targets import Targets, targets_of
from widelimit.kernels.inference.tiles import Resources, Tiles
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.inputs import as_inputs, like_training
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.errors import InputError, one_of, shown
from widelimit.kernels.support.progress import Progress

CRITERIA = ("evidence", "leave-one-out", "validation")
MOST_TRIALS = 100_000
_RELATIVE_NOISES = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)

Choices = float | Iterable[float] | None


class Trial(NamedTuple):
    """`settings` are those that were varied. A figure that the criterion does not give is None."""

    net: Any
    settings: dict[str, float]
    jitter: float
    log_evidence: float
    error_rate: float | None
    mean_squared_error: float | None


@dataclass(frozen=True, eq=False)
class Selection:
    """Every trial, the best first. Pass `net` and `**noise` to `posterior`."""

    by: str
    trials: tuple[Trial, ...]

    @property
    def net(self) -> Any:
        return self.trials[0].net

    @property
    def noise(self) -> dict[str, float]:
        return {name: value for name, value in self.trials[0].settings.items() if "noise" in name}

    def __repr__(self) -> str:
        lines = [f"Chosen by {self.by} from {len(self.trials):,} trials, the best first:"]
        for trial in self.trials[:5]:
            settings = ", ".join(f"{name} {value:g}" for name, value in trial.settings.items())
            score = f"log evidence {trial.log_evidence:.6g}"
            if trial.mean_squared_error is not None:
                rate = "" if trial.error_rate is None else f"error {trial.error_rate:.2%}, "
                score = f"{rate}mean squared error {trial.mean_squared_error:.4g}"
            lines.append(f"  {settings}: {score}")
        return "\n".join(lines)


def select(
    net: Network | Covariance | Sequence[Network | Covariance],
    x: ArrayLike,
    y: ArrayLike,
    *,
    by: str = "leave-one-out",
    depth: Choices = None,
    weight_var: Choices = None,
    bias_var: Choices = None,
    noise_var: Choices = None,
    relative_noise: Choices = None,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    classify: bool = False,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Selection:
    """Try every combination of the given values, on one network or on each of a list.

    `depth` sets how often the network's one `Repeat` runs. The variances are set on every layer
    that has them. With no noise given, relative noises from 1e-8 to 1 are tried.

    `by` is "evidence", "leave-one-out", or "validation" on `validation=(x, y)`. The last two take
    the fewest wrong labels, and then the least squared error. Other arguments are `posterior`'s.
    """
    by = one_of("criterion", by, CRITERIA)
    paired = isinstance(validation, tuple | list) and len(validation) == 2
    if (by == "validation") != paired or (validation is not None and not paired):
        raise InputError("by='validation' and validation=(x, y) go together")
    if noise_var is None and relative_noise is None:
        relative_noise = _RELATIVE_NOISES
    pairs = itertools.product(_listed("noise_var", noise_var), _listed("noise", relative_noise))
    noises = [Noise.of(*pair) for pair in pairs]
    grid = {"depth": depth, "weight_var": weight_var, "bias_var": bias_var}
    candidates = _candidates(net, grid, backend, dtype, len(noises))
    inputs = as_inputs(devices.on_host(x), "x")
    targets = targets_of(y, len(inputs), classify=classify)
    resources = Resources(None, scheduler, threads, progress=False)
    ranked = []
    with Progress("selection", len(candidates), show=progress) as bar:
        for number, (candidate, covariance, settings) in enumerate(candidates, 1):
            tiles = Tiles.of(covariance, as_inputs(inputs, "x", covariance.net), None, resources)
            with bar.stage(f"network {number} of {len(candidates)}"), hardware.algebra(threads):
                for noise, rank, *scores in _scores(tiles, targets, noises, by, validation, bar):
                    name = "relative_noise" if noise.relative else "noise_var"
                    ranked.append((rank, Trial(candidate, settings | {name: noise.value}, *scores)))
    ranked.sort(key=lambda pair: pair[0])
    return Selection(by, tuple(trial for _, trial in ranked))


def _scores(
    tiles: Tiles, targets: Targets, noises: list[Noise], by: str, validation: Any, bar: Progress
) -> Iterable[tuple[Any, ...]]:
    """For each noise, what trials are sorted by, and a trial's figures. One kernel serves all."""
    count, wanted, parts = tiles.shape[0], targets, [tiles]
    if by == "validation":
        parts.append(tiles.against(like_training(validation[0], "validation x", tiles.right.x)))
        wanted = targets.like(validation[1], parts[1].shape[0], "validation y")
    hardware.require_memory(
        cholesky.bytes_needed(count) + sum(8 * count * part.shape[0] for part in parts),
        f"choosing on {count:,} inputs",
        "Choose on a subset",
    )
    kernel, *cross = (
        part.assemble(np.empty(part.shape), lambda done: bar.advance(done / (len(parts) + 1)))
        for part in parts
    )
    for noise in noises:
        triangle = cholesky.Triangle.of(kernel)
        found = fit(triangle, targets.values, noise, tiles.covariance.eps, progress=False)
        bar.advance(1 / (len(parts) + 1) / len(noises))
        if by == "evidence":
            assert found.log_evidence is not None
            yield noise, -found.log_evidence, found.jitter, found.log_evidence, None, None
            continue
        if by == "validation":
            mean = found.rescaled(cross[0] @ found.solution)
        else:  # Rasmussen and Williams 2006, Eq. 5.12
            gaps = found.rescaled(found.solution / triangle.inverse_diagonal()[:, None])
            mean = targets.values - gaps
        rate, squared = wanted.losses(mean)
        rank = rate, wanted.distance(mean)
        error_rate = None if targets.classes is None else rate
        yield noise, rank, found.jitter, found.log_evidence, error_rate, squared


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        return [values]
    if not (listed := list(itertools.islice(values, MOST_TRIALS + 1))):
        raise InputError(f"{name} lists nothing to try; got {shown(values)}")
    return listed


def _candidates(
    nets: Any, grid: dict[str, Choices], backend: str, dtype: DTypeLike, noises: int
) -> list[tuple[Any, Covariance, dict[str, float]]]:
    lists = {name: _listed(name, values) for name, values in grid.items() if values is not None}
    nets, found = _listed("net", nets), []
    if len(nets) * noises * np.prod([*map(len, lists.values())], dtype=float) > MOST_TRIALS:
        raise InputError(f"these lists make more than {MOST_TRIALS:,} trials, which is the limit")
    for (number, net), *values in itertools.product(enumerate(nets), *lists.values()):
        settings = dict(zip(lists, values, strict=True))
        edited = changed(covariance_of(net, backend, dtype).net, **settings)
        candidate = edited if isinstance(net, Network) else replace(net, net=edited)
        named = {"net": number} if len(nets) > 1 else {}
        found.append((candidate, covariance_of(candidate, backend, dtype), named | settings))
    return found


def changed(net: Network, depth: int | None = None, **variances: Any) -> Network:
    """With its one repeat run `depth` times, and these variances on every layer."""

    def edited(layer: nn.Layer) -> nn.Layer:
        if isinstance(layer, nn.Repeat):
            return nn.Repeat(layer.times, *map(edited, layer.layers))
        if isinstance(layer, nn.Residual):
            shortcut = [*map(edited, layer.shortcut)]
            return nn.Residual(*map(edited, layer.layers), shortcut=shortcut)
        return replace(layer, **variances) if isinstance(layer, nn.WithWeights) else layer

    layers = [*map(edited, net.layers)]
    if depth is None:
        return Network(*layers)
    if (repeats := sum(isinstance(layer, nn.Repeat) for layer in layers)) != 1:
        raise InputError(
            f"depth sets the times of the network's one repeat, and this network has {repeats}. "
            "Write its layers as one repeat, or give select a list of networks"
        )
    return Network(
        *(nn.Repeat(depth, *n.layers) if isinstance(n, nn.Repeat) else n for n in layers)
    )
