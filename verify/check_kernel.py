"""`check_kernel`: someone's kernel against finite networks, and never against our own formula."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels import devices, machine
from widelimit.kernels.errors import InputError, fraction, shown, variance, whole_number
from widelimit.kernels.inputs import Array, as_inputs
from widelimit.kernels.network import Network
from widelimit.kernels.progress import Progress
from widelimit.limits import control_variates, rates
from widelimit.limits.finite import FiniteNetwork, hidden_layers
from widelimit.limits.monte_carlo import monte_carlo
from widelimit.verify import decide, sequential
from widelimit.verify.bench import Bench, Rung, UndecidableError, pilot_of
from widelimit.verify.claim import Verdict
from widelimit.verify.effort import EFFORTS, Effort
from widelimit.verify.sequential import KernelCheck

MAX_INPUTS = 256
_SECONDS_A_KEPT_VALUE = 1e-6  # so that the default budget keeps at most 2.4 GB
_ADVICE = " Use fewer or smaller inputs, a wider tolerance or a larger budget."


def check_kernel(
    net: Network,
    x: ArrayLike,
    claimed: ArrayLike | Callable[..., ArrayLike],
    *,
    seed: int,
    tolerance: float = 0.01,
    error_rate: float = 1e-3,
    budget: float = 300,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> KernelCheck:
    """Whether `claimed` is the kernel of `net` on `x` at infinite width, to within `tolerance`.

    `claimed` is an (N, N) matrix, or a function that makes one from `x` or from `x, x`. Finite
    networks are drawn until every entry is shown to be within the tolerance, relative to the
    diagonal, or one beyond it, or until `budget` nominal core-seconds are spent. The chance of a
    wrong verdict is at most `error_rate`.
    """
    inputs = few_inputs(x, net)
    tolerance, error_rate = fraction("tolerance", tolerance), fraction("error_rate", error_rate)
    seed, effort = whole_number("seed", seed, least=0), effort_for(tolerance, _budget(budget))
    FiniteNetwork(net, inputs.shape[1:], 1)  # refuses a network that does not fit
    devices.resolve(backend)
    matrix, count = _matrix(claimed, inputs), len(inputs)

    with machine.using(threads), Progress("budget", effort.budget, show=progress) as bar:
        try:
            if hidden_layers(net):
                bench = Bench(inputs, effort, (seed,), backend, bar)
                ladder = _ladders(bench, net, matrix)
                found = sequential.settle(ladder, tolerance, error_rate, effort.budget)
            else:
                found = _without_hidden_layers(net, inputs, matrix, tolerance)
        except UndecidableError as error:
            nothing, detail = np.full(count**2, np.nan), f"Nothing was decided: {error}."
            found = sequential.Decision(Verdict.INCONCLUSIVE, nothing, nothing, 0, (), detail)
    difference, radius = (part.reshape(count, count) for part in (found.difference, found.radius))
    detail = found.detail + _ADVICE * (found.verdict is Verdict.INCONCLUSIVE)
    return KernelCheck(
        found.verdict.value,
        difference,
        radius,
        tolerance,
        error_rate,
        found.draws,
        found.widths,
        detail,
    )


def few_inputs(x: ArrayLike, net: Network | None) -> Array:
    inputs: Array = devices.on_host(as_inputs(x, "x", net))
    if len(inputs) > MAX_INPUTS:
        raise InputError(
            f"x has {len(inputs):,} inputs; the limit is {MAX_INPUTS}. A formula's mistakes show "
            "on a few, so check x[:3]"
        )
    return inputs


def effort_for(tolerance: float, budget: float) -> Effort:
    """Widths that leave the terms in 1/n^2 the share of `tolerance` that the suite gives them."""
    usual = EFFORTS["standard"]
    ratio = min(tolerance / usual.covariance, 1.5)
    least, fluctuation = math.ceil(usual.least_width / ratio), usual.fluctuation * ratio
    return dataclasses.replace(
        usual, name="", least_width=least, fluctuation=fluctuation, budget=budget
    )


def scale_of(kernel: Array) -> Array:
    """sqrt(K[i, i] K[j, j]). An output of variance 0 borrows the largest."""
    variances = np.diag(kernel)
    sd = np.sqrt(np.where(variances > 0, variances, variances.max() or 1))
    return np.outer(sd, sd)


def _ladders(bench: Bench, net: Network, claimed: Array) -> Callable[[int], sequential.Ladder]:
    def ladder(widening: int) -> sequential.Ladder:
        bench.widening = widening
        rungs = bench.ladder(net)
        fewest = bench.fewest(rungs[0], 2)
        kept = (2 * len(rungs[0].widths) + 1) * claimed.size + len(claimed) * rungs[-1].outputs
        costs = np.array([bench.ensemble(r).cost + _SECONDS_A_KEPT_VALUE * kept for r in rungs])
        if costs[-1] * fewest > bench.effort.budget:
            raise UndecidableError(f"networks of width {rungs[-1].width:,} exceed the budget")

        def kernels(counts: dict[Rung, int]) -> list[Array]:
            new = [bench.ensemble(rung).missing(count) for rung, count in counts.items()]
            if 24 * kept * sum(new) > machine.free_memory():
                raise UndecidableError("more draws do not fit in memory")
            drawn = bench.draw(counts, share=float(new @ costs[-len(new) :]))
            return [control_variates.denoised(d.kernels, d.surprises) for d in drawn]

        scale = scale_of(kernels({pilot_of(rungs[-1]): fewest})[0].mean(axis=0))

        def estimate(counts: list[int]) -> list[rates.Estimate]:
            drawn = kernels(dict(zip(rungs, counts, strict=True)))
            # The claim enters after the variances, which a huge one would round away.
            means = (rates.mean(-each / scale) for each in drawn)
            return [m._replace(value=m.value + (claimed / scale).ravel()) for m in means]

        widths = [rung.width for rung in rungs]
        return sequential.Ladder(widths, costs, np.array(widths) ** -0.5, fewest, estimate)

    return ladder


def _without_hidden_layers(
    net: Network, x: Array, claimed: Array, tolerance: float
) -> sequential.Decision:
    """Then K_n is not random, and one network settles it."""
    kernel = monte_carlo(net, x, width=1, draws=1, seed=0, progress=False).mean
    difference = ((claimed - kernel) / scale_of(kernel)).ravel()
    verdict, _ = decide.judge(difference, difference, (-tolerance, tolerance))
    detail = "With no hidden layer, every finite network has the same kernel."
    return sequential.Decision(verdict, difference, np.zeros_like(difference), 0, (), detail)


def _budget(budget: float) -> float:
    try:
        return variance("budget", budget)
    except InputError:
        raise InputError(
            f"budget must be a finite number of seconds; got {shown(budget)}"
        ) from None


def _matrix(claimed: Any, x: Array) -> Array:
    if callable(claimed):
        try:
            inspect.signature(claimed).bind(x)
            arguments = [x.copy()]
        except TypeError:
            arguments = [x.copy(), x.copy()]
        claimed = claimed(*arguments)
    if isinstance(claimed, sp.MatrixBase) and not claimed.free_symbols:
        claimed = np.real_if_close(np.array(claimed, complex))
    claimed = devices.on_host(claimed)
    if isinstance(claimed, numbers.Number) or getattr(claimed, "ndim", 2) != 2:
        matrix = np.asarray(claimed)  # its shape is refused below
    else:
        matrix = as_inputs(claimed, "the claimed kernel")
    if matrix.shape != (len(x), len(x)):
        raise InputError(
            f"the claimed kernel has shape {matrix.shape}, but x has {len(x)} inputs, so it must "
            f"be ({len(x)}, {len(x)})"
        )
    return np.array(matrix, float)
