"""Fit a network's parameters and the noise to data, by following exact gradients."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.inference.criteria import Problem, Validation, criterion_of
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.targets import Targets
from widelimit.kernels.inference.tuning_objective import Objective
from widelimit.kernels.inference.tuning_search import LEAST_NOISE, Search
from widelimit.kernels.inference.tuning_space import Space, space_of
from widelimit.kernels.model.inputs import InputsLike, as_inputs
from widelimit.kernels.model.network import Network, with_values
from widelimit.kernels.runtime.covariance import Covariance, is_tangent
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.errors import AccuracyWarning, InputError, whole_number
from widelimit.kernels.support.progress import Progress

_TARGET_RANGE = 1e40  # a kernel of their variance must be within the 1e100 that a solve takes
_MATRICES = 8  # at once: the kernel, kept factors, the inverse and the cotangent's terms
_ALL_NOISE = 1e3  # times the kernel's mean diagonal


@dataclass(frozen=True, eq=False)
class Tuning:
    """What `tune` found. Use it as `posterior(tuned.net, x, y, noise_var=tuned.noise_var)`.

    Attributes:
        net: The network at `values`. One from a model file with parameters keeps their names.
        values: Of each parameter, by name.
        noise_var: The noise's variance. It is absolute, however it was given.
        jitter: What had to be added to it, as for `posterior`.
        log_evidence: log p(y), whatever the criterion.
        by: The criterion.
        error_rate: The share of the held-out labels that are predicted wrongly, or None.
        mean_squared_error: Over the held-out targets, or None if the criterion is the evidence.
        converged: Whether a fresh start of the optimiser from here gained under 1e-5 nats.
        at_bounds: The names of those that ended at a bound, with "noise_var" for the noise.
        kernels: How often the kernel was computed.
        gradients: How many backward passes were taken.
    """

    net: Network
    values: dict[str, float]
    noise_var: float
    jitter: float
    log_evidence: float
    by: str
    error_rate: float | None
    mean_squared_error: float | None
    converged: bool
    at_bounds: tuple[str, ...]
    kernels: int
    gradients: int

    def __repr__(self) -> str:
        score = f"log evidence {self.log_evidence:.7g}"
        if self.mean_squared_error is not None:
            rate = "" if self.error_rate is None else f"error {self.error_rate:.2%}, "
            score = f"{rate}mean squared error {self.mean_squared_error:.4g}, {score}"
        state = "Converged" if self.converged else "Not converged"
        lines = [
            f"Tuned by {self.by}: {score}",
            f"{state} after {self.kernels:,} kernels and {self.gradients:,} gradients",
        ]
        for name, value in [*self.values.items(), ("noise_var", self.noise_var)]:
            lines.append(f"  {name} {value:.6g}{', at a bound' if name in self.at_bounds else ''}")
        return "\n".join(lines)


def tune(
    net: Network,
    x: InputsLike,
    y: ArrayLike,
    *,
    start: Mapping[Any, float] | None = None,
    bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
    by: str = "evidence",
    kernel: str = "nngp",
    noise_var: float | None = None,
    relative_noise: float | None = None,
    validation: Validation | None = None,
    classify: bool = False,
    labelled: ArrayLike | None = None,
    max_kernels: int = 300,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Tuning:
    """The parameters and the noise at a local maximum of log p(y) = log N(y; 0, K + noise I).

    With A = K + noise I and a = A^-1 y, the derivative in a parameter is the sum of the entries of
    (a a^T - A^-1) / 2 times those of dK. One backward pass gives it for all of the parameters.

    Args:
        net: A network whose symbols are the parameters. If it has none, they are the variances of
            its layers, numbered as those are written: weight_var_1, bias_var_1, state_var_2 and so
            on. The passes of a repeat share theirs, and so do layers with one `tie`.
        x: As for `posterior`.
        y: As for `posterior`.
        start: A value for each parameter. By default it is the network's own, or its model file's.
        bounds: (low, high) for some of them, with None for no limit. Equal ends hold a parameter.
        by: "evidence"; or "leave-one-out" or "validation", for the least squared error on what
            `select` holds out.
        kernel: "nngp" or "ntk", as for `posterior`, which must then be given the same.
        noise_var: Holds the noise at this variance. By default the noise is tuned too.
        relative_noise: Holds it at this share of the kernel's mean diagonal.
        validation: For `by="validation"`, the held-out (x, y), or (x, y, labelled).
        classify: As for `posterior`.
        labelled: As for `posterior`.
        max_kernels: The search stops, and warns, when it has computed so many.
        backend: As for `nngp`. It runs the kernels and the backward passes.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        The best point that was found, and how the search ended.

    Examples:
        On one input, the evidence is largest where the variance w + 1 is y^2:

        >>> import sympy
        >>> from widelimit import Dense
        >>> net = Network(Dense(weight_var=sympy.Symbol("w")))
        >>> round(tune(net, [[1]], [3], start={"w": 1}, noise_var=1).values["w"], 2)
        8.0
    """
    if isinstance(net, Covariance):
        raise InputError("tune needs an exact kernel's gradient; for RandomNetworks, use select")
    by = criterion_of(by, validation)
    max_kernels = whole_number("max_kernels", max_kernels, least=2)
    held = None
    if noise_var is not None or relative_noise is not None:
        held = Noise.of(noise_var, relative_noise)
    space = space_of(net, start, bounds)
    covariance = covariance_of(with_values(space.net, space.start), backend, "float64", kernel)
    inputs = as_inputs(devices.on_host(x), "x", ragged=True)
    problem = Problem.of(
        covariance, inputs, y, by, validation, classify=classify, labelled=labelled
    )
    _require_in_range(problem.targets)
    problem.require_memory(_MATRICES, "tuning", "Tune on a subset")

    axes = dict(space.axes)
    noise_scales = held is None or held.relative or held.value == 0
    free_gain = noise_scales and bool(space.gains) and space.start[space.gains[0]] > 0
    if free_gain:
        del axes[space.gains[0]]
    objective = Objective(
        space.net,
        problem,
        tangent=is_tangent(kernel),
        free_gain=free_gain,
        backend=backend,
        threads=threads,
    )
    with Progress("tuning", max_kernels, show=progress) as bar, hardware.algebra(threads):
        # A step may go anywhere. Only the last kernel's warnings are about the result.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            search = Search(objective, space.start, axes, held, max_kernels - 1, bar)
            search.run()
        found = _result(net, space, search, bar)
    _warn_of_doubts(search)
    return found


def _require_in_range(targets: Targets) -> None:
    size = targets.distance(np.zeros(1)) / math.sqrt(targets.values.size)
    if size == 0:
        raise InputError("every target is 0, so there is nothing to tune to")
    if not 1 / _TARGET_RANGE <= size <= _TARGET_RANGE:
        raise InputError(
            f"the targets have a root mean square of {size:.3g}. To fit a kernel to them, bring "
            f"that between {1 / _TARGET_RANGE:.0e} and {_TARGET_RANGE:.0e}"
        )


def _result(given: Network, space: Space, search: Search, bar: Progress) -> Tuning:
    """Scored anew with its gain and an absolute noise, so that `posterior` gives the same."""
    best = search.best
    objective = search.objective
    problem = objective.problem
    at_bounds = [n for n, axis in search.axes.items() if best.values[n] in (axis.low, axis.high)]
    if search.tunes_noise and best.noise.value < 2 * LEAST_NOISE:  # rounding blurs the last steps
        at_bounds.append("noise_var")
    gain = best.best_gain if objective.free_gain else 1
    values = best.values | {name: gain * best.values[name] for name in space.gains}
    noise = Noise(gain * best.fitted.solved.noise_var, relative=False)
    with bar.stage("tuning: the last kernel"):
        fitted = objective.point(values, noise, objective.matrices(values, bar.advance)).fitted

    error_rate = squared = None
    if problem.by != "evidence":
        rate, squared = problem.held_out.losses(fitted.held_out_mean())
        error_rate = None if problem.held_out.classes is None else rate
    return Tuning(
        net=with_values(given, values) if given.values else space.net.bind(**values),
        values=values,
        noise_var=noise.value,
        jitter=fitted.solved.jitter,
        log_evidence=fitted.log_evidence,
        by=problem.by,
        error_rate=error_rate,
        mean_squared_error=squared,
        converged=search.doubt is None,
        at_bounds=tuple(at_bounds),
        kernels=objective.kernels,
        gradients=objective.gradients,
    )


def _warn_of_doubts(search: Search) -> None:
    if search.doubt:
        warnings.warn(f"tuning did not converge: {search.doubt}", AccuracyWarning, stacklevel=3)
    solved = search.best.fitted.solved
    if search.tunes_noise and solved.noise_var > _ALL_NOISE * solved.scale:
        warnings.warn(
            f"tuning ended with over {_ALL_NOISE:,.0f} times as much noise as signal, where the "
            "parameters hardly matter. Either the kernel explains nothing of these targets, or it "
            "cannot reach their scale: standardise them, or try another start",
            AccuracyWarning,
            stacklevel=3,
        )
