"""Choose the noise, the variances and the depth, by evidence, leave-one-out or validation."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.inference.cluster import Scheduler
from widelimit.kernels.inference.criteria import (
    RELATIVE_NOISES,
    Fitted,
    Problem,
    Validation,
    criterion_of,
)
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.model.inputs import InputsLike, as_inputs
from widelimit.kernels.model.layers.declaration import Layer
from widelimit.kernels.model.network import (
    Network,
    every_layer,
    with_layers_changed,
    with_symbols,
    with_values,
)
from widelimit.kernels.runtime.covariance import Covariance
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.errors import InputError, shown
from widelimit.kernels.support.progress import Progress

MOST_TRIALS = 100_000

Choices = float | Iterable[float] | None


class Trial(NamedTuple):
    """One network at one noise. A figure that the criterion does not give is None.

    Attributes:
        net: The network, or its `RandomNetworks`.
        settings: The values that were varied, by name.
        jitter: What had to be added to the noise.
        log_evidence: log p(y).
        error_rate: The share of the held-out labels that are predicted wrongly.
        mean_squared_error: Over the held-out targets.
    """

    net: Any
    settings: dict[str, float]
    jitter: float
    log_evidence: float
    error_rate: float | None
    mean_squared_error: float | None


class _Candidate(NamedTuple):
    net: Any  # of the kind that the user gave
    covariance: Covariance
    settings: dict[str, float]


@dataclass(frozen=True, eq=False)
class Selection:
    """What `select` found. Use it as `posterior(best.net, x, y, **best.noise)`.

    Attributes:
        by: The criterion.
        trials: Every trial, the best first.
    """

    by: str
    trials: tuple[Trial, ...]

    @property
    def net(self) -> Any:
        """The best trial's network."""
        return self.trials[0].net

    @property
    def noise(self) -> dict[str, float]:
        """The best trial's `noise_var` or `relative_noise`, under that name."""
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
    x: InputsLike,
    y: ArrayLike,
    *,
    by: str = "leave-one-out",
    kernel: str = "nngp",
    depth: Choices = None,
    weight_var: Choices = None,
    bias_var: Choices = None,
    noise_var: Choices = None,
    relative_noise: Choices = None,
    validation: Validation | None = None,
    classify: bool = False,
    labelled: ArrayLike | None = None,
    backend: str = "auto",
    dtype: DTypeLike = "float64",
    scheduler: Scheduler = None,
    threads: int | None = None,
    progress: bool = True,
) -> Selection:
    """The network and the noise that explain y best, out of every combination of the given values.

    Args:
        net: A network, its `RandomNetworks`, or a list of them.
        x: As for `posterior`.
        y: As for `posterior`.
        by: "evidence" takes the largest log p(y). "leave-one-out" and "validation" take the fewest
            wrong labels, and then the least squared error. The first of those predicts each input
            from the others; with `keep_pixels`, all of its pixels are left out together. If
            there is one input, or one is labelled in part, it predicts each row from the others.
        kernel: "nngp" or "ntk", as for `posterior`, which must then be given the same.
        depth: Values for how often the network's one `Repeat` runs.
        weight_var: Values to set on every layer that has a weight_var, inside branches too.
        bias_var: The same, for the biases.
        noise_var: Values for the variance of the noise.
        relative_noise: The same, as shares of the kernel's mean diagonal. With no noise given,
            seven from 1e-8 to 1 are tried.
        validation: For `by="validation"`, the held-out (x, y), or (x, y, labelled).
        classify: As for `posterior`.
        labelled: As for `posterior`.
        backend: As for `nngp`.
        dtype: As for `posterior`.
        scheduler: As for `nngp`.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        Every trial, the best first.

    Examples:
        >>> from widelimit import Dense
        >>> select(Network(Dense()), [[1], [2], [3]], [2, 4, 6], noise_var=[0.01, 1]).noise
        {'noise_var': 0.01}
    """
    by = criterion_of(by, validation)
    if noise_var is None and relative_noise is None:
        relative_noise = RELATIVE_NOISES
    pairs = itertools.product(_listed("noise_var", noise_var), _listed("noise", relative_noise))
    noises = [Noise.of(*pair) for pair in pairs]
    grid = {"depth": depth, "weight_var": weight_var, "bias_var": bias_var}
    candidates = _candidates(net, grid, backend, dtype, kernel, len(noises))
    inputs = as_inputs(devices.on_host(x), "x", ragged=True)
    resources = Resources(None, scheduler, threads, progress=False)

    ranked: list[tuple[tuple[float, ...], Trial]] = []
    with Progress("selection", len(candidates), show=progress) as bar:
        for number, candidate in enumerate(candidates, 1):
            problem = Problem.of(
                candidate.covariance,
                inputs,
                y,
                by,
                validation,
                classify=classify,
                labelled=labelled,
            )
            with bar.stage(f"network {number} of {len(candidates)}"), hardware.algebra(threads):
                ranked.extend(_trials(candidate, problem, noises, resources, bar))
    ranked.sort(key=lambda pair: pair[0])
    return Selection(by, tuple(trial for _, trial in ranked))


def _trials(
    candidate: _Candidate,
    problem: Problem,
    noises: list[Noise],
    resources: Resources,
    bar: Progress,
) -> Iterator[tuple[tuple[float, ...], Trial]]:
    """For each noise, what trials are sorted by, and the trial. One kernel serves them all."""
    covariance = candidate.covariance
    held_out = problem.held_out
    problem.require_memory(1, "choosing", "Choose on a subset")
    matrices = problem.matrices(covariance, resources, lambda done: bar.advance(done / 2))

    for noise in noises:
        fitted = Fitted(problem, matrices, noise, covariance.eps)
        bar.advance(1 / 2 / len(noises))
        name = "relative_noise" if noise.relative else "noise_var"
        settings = candidate.settings | {name: noise.value}
        jitter = fitted.solved.jitter
        trial = Trial(candidate.net, settings, jitter, fitted.log_evidence, None, None)
        if problem.by == "evidence":
            yield (-fitted.log_evidence,), trial
            continue
        mean = fitted.held_out_mean()
        rate, squared = held_out.losses(mean)
        error_rate = None if held_out.classes is None else rate
        trial = trial._replace(error_rate=error_rate, mean_squared_error=squared)
        yield (rate, held_out.distance(mean)), trial


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        return [values]
    listed = list(itertools.islice(values, MOST_TRIALS + 1))
    if not listed:
        raise InputError(f"{name} lists nothing to try; got {shown(values)}")
    return listed


def _candidates(
    nets: Any, grid: dict[str, Choices], backend: str, dtype: DTypeLike, kernel: str, noises: int
) -> list[_Candidate]:
    lists = {name: _listed(name, values) for name, values in grid.items() if values is not None}
    nets = _listed("net", nets)
    if len(nets) * noises * math.prod(map(len, lists.values())) > MOST_TRIALS:
        raise InputError(f"these lists make more than {MOST_TRIALS:,} trials, which is the limit")
    found = []
    for (number, net), *values in itertools.product(enumerate(nets), *lists.values()):
        settings = dict(zip(lists, values, strict=True))
        edited = changed(covariance_of(net, backend, dtype).net, **settings)
        candidate = edited if isinstance(net, Network) else replace(net, net=edited)
        if len(nets) > 1:
            settings = {"net": number} | settings
        covariance = covariance_of(candidate, backend, dtype, kernel)
        found.append(_Candidate(candidate, covariance, settings))
    return found


def changed(net: Network, depth: int | None = None, **variances: Any) -> Network:
    """With its one repeat run `depth` times, and these variances on every layer that has them.

    A model file's parameters stay parameters, where a layer still uses them.
    """
    if net.values:
        general = changed(with_symbols(net), depth, **variances)
        return with_values(general, {name: net.values[name] for name in general.parameters})

    for key in variances:
        if not any(key in layer.symbolic_keys for layer in every_layer(net)):
            raise InputError(f"no layer has a {key}. Give select a list of networks, or use tune")

    def with_variances(layer: Any) -> Any:
        own = {key: value for key, value in variances.items() if key in layer.symbolic_keys}
        return replace(layer, **own) if own else layer

    net = with_layers_changed(net, with_variances)
    if depth is None:
        return net
    layers, repeats = _with_depth(net.layers, depth)
    if repeats != 1:
        raise InputError(
            f"depth sets the times of the network's one repeat, and this network has {repeats}. "
            "Write its layers as one repeat, or give select a list of networks"
        )
    return Network(*layers)


def _with_settings(layer: Layer, values: dict[str, Any]) -> Layer:
    """Those that are not among the layer's own are passed over."""
    settings = layer.settings()
    own = {key: value for key, value in values.items() if key in settings}
    if not own:
        return layer
    return layer.from_keys(layer.type_name, settings | own)


def _with_depth(layers: Sequence[Layer], depth: int) -> tuple[list[Layer], int]:
    """The layers with `times` set, and how many had it. Only if none has are branches searched."""
    repeats = sum("times" in layer.settings() for layer in layers)
    if repeats > 1:
        return list(layers), repeats
    if repeats == 1:
        return [_with_settings(layer, {"times": depth}) for layer in layers], repeats
    edited = []
    for layer in layers:
        branches = [_with_depth(branch, depth) for branch in layer.inner.values()]
        edited.append(layer.with_inner([branch for branch, _ in branches]))
        repeats += sum(count for _, count in branches)
    return edited, repeats
