"""`check_kernel`: someone's kernel against finite networks, and never against our own formula."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from widelimit.kernels.model.inputs import InputsLike, as_inputs, copy_of, is_ragged
from widelimit.kernels.model.network import Network, every_layer
from widelimit.kernels.runtime.covariance import is_tangent
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction, shown, variance, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.networks.finite import hidden_layers
from widelimit.limits.networks.tangent import require_tangent_kernel
from widelimit.limits.sampling import control_variates, ragged
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.verify.checks import claimed_formula
from widelimit.verify.engine import decide, sequential, structure
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.copies import first_copies
from widelimit.verify.engine.effort import EFFORTS, Effort
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.engine.preconditions import samples
from widelimit.verify.engine.rungs import Rung, pilot_of
from widelimit.verify.engine.sequential import KernelCheck
from widelimit.verify.engine.undecidable import UndecidableError, blaming

MAX_INPUTS = 256
_SECONDS_A_KEPT_VALUE = 1e-6  # so that the default budget keeps at most 2.4 GB
_ADVICE = "Use fewer or smaller inputs, a wider tolerance or a larger budget."

Claimed: TypeAlias = ArrayLike | Callable[..., ArrayLike] | sp.Basic


def check_kernel(
    net: Network,
    x: InputsLike,
    claimed: Claimed,
    *,
    seed: int,
    kernel: str = "nngp",
    tolerance: float = 0.01,
    error_rate: float = 1e-3,
    budget: float = 300,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> KernelCheck:
    """Whether claimed[i, j] = K[i, j] +- tolerance sqrt(K[i, i] K[j, j]), for the limit K of `net`.

    K is estimated from finite networks, extrapolated to infinite width, so `net` needs no formula.
    They are drawn until every entry is shown to be within the tolerance, or one beyond it, or
    until the budget is spent. An output of variance 0 leaves no tolerance: its entries must be 0.

    The chance of a wrong verdict is at most `error_rate`, on four conditions: enough units fire
    for each input; enough tell apart each pair whose difference the network magnifies; the mean
    kernel follows a + b/n; and its tails allow a normal interval, corrected for skewness. Each is
    tested. Where one fails the networks or the intervals are widened, or the verdict is
    "inconclusive" and `detail` says why. For the NTK, the units' slopes must meet them too.

    Args:
        net: Any network.
        x: N inputs, as (N, *pixels, channels), or a list of N graphs or of N inputs whose pixels
            differ. A function is given such inputs as a list.
        claimed: An (N, N) matrix, or a function that makes one from `x` or from `x, x`. If `net`
            keeps pixels, it has a row for each. N times the most that an input keeps may be at
            most 256. Or, for arrays of one shape, a formula for the
            whole network's K(x, y): SymPy, text, or what `derive`, `symbolic_kernel` or
            `kernel_map` returns. In it k12 is the mean of x y over an input's values, k11 that of
            x^2 and k22 that of y^2. It may also use the symbols of `symbolic_kernel`.
        seed: It fixes every network, and so the result.
        kernel: Which limit K is: "nngp", or "ntk" in the NTK parameterisation, as `ntk` gives it.
        tolerance: For each entry, relative to the diagonal.
        error_rate: The chance of a wrong verdict, over all entries and all looks at the draws.
        budget: Nominal core-seconds of drawing. They are counted by a formula, and not by a clock.
        backend: Where the networks run, as for `monte_carlo`.
        threads: How many cores to use. By default, all.
        progress: Whether to show a bar on long work.

    Returns:
        The verdict, with each entry's difference and interval. It is true only if confirmed.

    Raises:
        InputError: If `x` does not fit `net`, or `claimed` has the wrong shape, or the NTK is
            infinite because an activation jumps.

    Examples:
        >>> from widelimit import Activation, Dense, Network
        >>> net = Network(Dense(), Activation("relu"), Dense())
        >>> check_kernel(net, [[1.0]], [[0.5]], seed=0, tolerance=0.05).verdict
        'confirmed'
    """
    inputs = few_inputs(x, net, any_shapes=True)
    tangent = is_tangent(kernel)
    kernel = "ntk" if tangent else "nngp"
    tolerance = fraction("tolerance", tolerance)
    error_rate = fraction("error_rate", error_rate)
    seed = whole_number("seed", seed, least=0)
    effort = effort_for(tolerance, _budget(budget))
    counts = row_counts(net, inputs)
    if tangent:
        require_tangent_kernel(ragged.network_on(net, inputs, 1))
    devices.resolve(backend)
    if claimed_formula.is_formula(claimed):
        _require_a_function_of_two_arrays(net, inputs)
        claimed = claimed_formula.matrix(claimed, inputs)
    matrix = _matrix(claimed, inputs, counts)

    with hardware.using(threads), Progress("budget", effort.budget, show=progress) as bar:
        try:
            kept, copies = _distinct(inputs, net)
            ladders = Ladders(inputs[kept], effort, (seed,), backend, bar)
            if hidden_layers(net):
                rows = ragged.own_rows(counts[kept], copies)
                found = _with_hidden_layers(ladders, net, kernel, rows, matrix, error_rate)
            else:
                ladders.require_precision(net, has_limit=False)
                found = _without_hidden_layers(net, kernel, inputs, matrix, tolerance)
        except UndecidableError as error:
            found = sequential.Decision.none(matrix.size, error)
    return KernelCheck(
        verdict=found.verdict.value,
        difference=found.difference.reshape(matrix.shape),
        radius=found.radius.reshape(matrix.shape),
        tolerance=tolerance,
        error_rate=error_rate,
        draws=found.draws,
        widths=found.widths,
        detail=found.explained(_ADVICE),
        kernel=kernel,
    )


def few_inputs(x: InputsLike, net: Network | None, *, any_shapes: bool = False) -> Array:
    inputs: Array = devices.on_host(as_inputs(x, "x", net, ragged=any_shapes))
    if len(inputs) > MAX_INPUTS:
        raise InputError(
            f"x has {len(inputs):,} inputs; the limit is {MAX_INPUTS}. A formula's mistakes show "
            "on a few, so check x[:3]"
        )
    return inputs


def row_counts(net: Network, x: Array) -> Array:
    """Each input's in its kernel. A network that does not fit `x`, or has too many, is refused."""
    counts = ragged.row_counts(net, x)
    most = int(counts.max())
    if most * len(x) > MAX_INPUTS:
        up_to = "up to " if counts.min() < most else ""
        raise InputError(
            f"the network keeps {up_to}{most:,} pixels of each of {len(x):,} inputs, so its kernel "
            f"has {up_to}{most * len(x):,} rows; the limit is {MAX_INPUTS}. Use fewer or smaller "
            "inputs"
        )
    return counts


def for_the_user(x: Array) -> Any:
    """A copy of the checked inputs, as an array or else as a list."""
    copy = copy_of(x, "x")
    return list(copy) if is_ragged(x) else copy


def _require_a_function_of_two_arrays(net: Network, x: Array) -> None:
    if any(structure.dropout_rates(net)):
        cause = "with dropout, an input's variance is not its covariance with an equal input"
    elif any(layer.couples_inputs for layer in every_layer(net)):
        cause = "with batch norm, an entry depends on all the inputs"
    elif is_ragged(x):
        cause = "a formula is in the values of two arrays of one shape, which these inputs are not"
    else:
        return
    raise InputError(f"{cause}, so no one formula gives the kernel. Pass a matrix")


def effort_for(tolerance: float, budget: float) -> Effort:
    """Widths that leave the terms in 1/n^2 the share of `tolerance` that the suite gives them."""
    usual = EFFORTS["standard"]
    ratio = min(tolerance / usual.covariance, 1.5)
    return dataclasses.replace(
        usual,
        name="",
        covariance=tolerance,
        least_width=math.ceil(usual.least_width / ratio),
        fluctuation=usual.fluctuation * ratio,
        budget=budget,
    )


def relative(values: Array, kernel: Array) -> Array:
    """values[..., i, j] / sqrt(K[i, i] K[j, j]). On a scale of 0, all but 0 is infinite."""
    sds = np.sqrt(np.diag(kernel))
    with np.errstate(all="ignore"):
        return np.where(values == 0, 0, values / sds[:, None] / sds)


def _distinct(x: Array, net: Network) -> tuple[Array, Array]:
    """The inputs that are no repeats, which rounding could part, and the place of each."""
    if structure.dropout_rates(net):  # each input has its own mask
        return np.arange(len(x)), np.arange(len(x))
    return np.unique(first_copies(x, net), return_inverse=True)


def _with_hidden_layers(
    ladders: Ladders, net: Network, kernel: str, rows: Array, claimed: Array, error_rate: float
) -> sequential.Decision:
    reference = _Reference(ladders, net, rows, claimed, tangent=is_tangent(kernel))
    effort = ladders.effort
    found = sequential.settle(reference.ladder, effort.covariance, error_rate, effort.budget)
    if found.verdict is Verdict.CONFIRMED and reference.rounded.any():
        i, j = np.argwhere(reference.rounded)[0]
        entry = f"{sequential.LETTERS[kernel]}[{i}, {j}]"
        return found._replace(
            verdict=Verdict.INCONCLUSIVE,
            detail=f"{entry} is {claimed[i, j]:.1g}, though one of its outputs is always 0. "
            "All else is within the tolerance.",
            advice="If that is rounding, set it to 0.",
        )
    return found


class _Reference:
    """Finite networks on the distinct inputs, against a claim on all the inputs.

    `rows` says which row of the networks' kernel each row of the claim is held to.
    """

    def __init__(
        self, ladders: Ladders, net: Network, rows: Array, claimed: Array, *, tangent: bool
    ) -> None:
        self._ladders = ladders
        self._net = net
        self._tangent = tangent
        self._claimed = claimed
        self._entries = np.ix_(rows, rows)
        self._distinct_rows = len(ladders.x) * ragged.network_on(net, ladders.x, 1).rows_per_input
        # Entries of a blank output that are not 0, but are as small as the others' rounding
        self.rounded = np.zeros(claimed.shape, bool)

    def ladder(self, widening: int) -> sequential.Ladder:
        ladders = self._ladders
        ladders.widening = widening
        rungs = ladders.ladder(self._net, tangent=self._tangent)
        fewest = ladders.fewest(rungs[0], 2)
        # Of each draw: two surprises for each layer, the kernel and the outputs
        surprises = 2 * len(rungs[0].widths) * len(ladders.x) ** 2
        kept = surprises + self._distinct_rows * (self._distinct_rows + rungs[-1].outputs)
        if self._tangent:  # the slopes have their own surprises and kernel
            kept += surprises + self._distinct_rows**2
        with blaming(ladders.need):
            costs = np.array([ladders.ensemble(rung).cost for rung in rungs])
            costs += _SECONDS_A_KEPT_VALUE * kept
            if costs.sum() * fewest > ladders.effort.budget:
                raise UndecidableError(f"networks of width {rungs[-1].width:,} exceed the budget")

        def kernels(counts: dict[Rung, int]) -> list[Array]:
            new = [ladders.ensemble(rung).missing(count) for rung, count in counts.items()]
            if 24 * kept * sum(new) > hardware.free_memory():
                raise UndecidableError("more draws do not fit in memory")
            drawn = ladders.draw(counts, share=float(new @ costs[-len(new) :]))
            return [
                control_variates.denoised(d.tangents if self._tangent else d.kernels, d.surprises)
                for d in drawn
            ]

        pilot = kernels({pilot_of(rungs[-1]): fewest})[0].mean(axis=0)
        theirs = relative(self._claimed, pilot[self._entries])
        self.rounded = np.isinf(theirs) & (abs(self._claimed) < decide.ROUNDING * pilot.max())
        theirs[self.rounded] = 0

        def estimate(counts: list[int]) -> list[samples.Mean]:
            drawn = kernels(dict(zip(rungs, counts, strict=True)))
            return [self._mean(-relative(each, pilot)) for each in drawn]

        widths = [rung.width for rung in rungs]
        spreads = np.array(widths) ** -0.5
        return sequential.Ladder(widths, costs, spreads, fewest, estimate, offset=theirs.ravel())

    def _mean(self, kernels: Array) -> samples.Mean:
        if not np.isfinite(kernels).all():
            raise UndecidableError(
                "too few units fire: an output is 0 in most networks, but not in all",
                "Scale the inputs up, or leave out the faintest.",
            )
        fields = (field.reshape(kernels.shape[1:]) for field in samples.Mean.of(kernels))
        return samples.Mean(*(field[self._entries].ravel() for field in fields))


def _without_hidden_layers(
    net: Network, kernel: str, x: Array, claimed: Array, tolerance: float
) -> sequential.Decision:
    """Then K_n is not random, and one network settles it."""
    true = monte_carlo(net, x, width=1, draws=1, seed=0, kernel=kernel, progress=False).mean
    difference = relative(claimed - true, true).ravel()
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


def _matrix(claimed: Any, x: Array, row_counts: Array) -> Array:
    if callable(claimed):
        try:
            inspect.signature(claimed).bind(x)
            arguments = [for_the_user(x)]
        except TypeError:
            arguments = [for_the_user(x), for_the_user(x)]
        claimed = claimed(*arguments)
    if isinstance(claimed, sp.MatrixBase) and not claimed.free_symbols:
        claimed = np.real_if_close(np.array(claimed, complex))
    claimed = devices.on_host(claimed)
    if isinstance(claimed, numbers.Number) or getattr(claimed, "ndim", 2) != 2:
        matrix = np.asarray(claimed)  # its shape is refused below
    else:
        matrix = as_inputs(claimed, "the claimed kernel")
    rows = int(row_counts.sum())
    if matrix.shape != (rows, rows):
        kept = ""
        if row_counts.min() < row_counts.max():
            kept = f" and the network keeps {rows} pixels in all"
        elif rows > len(x):
            kept = f" and the network keeps {row_counts[0]} pixels"
        raise InputError(
            f"the claimed kernel has shape {matrix.shape}, but x has {len(x)} inputs{kept}, so it "
            f"must be ({rows}, {rows})"
        )
    return np.array(matrix, float)
