"""`check_model`: whether someone's PyTorch model is near its GP, and from which width."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.exact import nngp
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, fraction, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.pytorch.factory import Drawn, Models
from widelimit.limits.pytorch.feeding import Factory, first_seed, require_factory
from widelimit.limits.pytorch.monte_carlo import monte_carlo as monte_carlo_of_models
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.statistics import rates
from widelimit.verify.checks.check_kernel import effort_for, few_inputs
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.examined_networks import lack_of_formula
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.engine.preconditions import samples, shares
from widelimit.verify.engine.preconditions.firing import Need
from widelimit.verify.engine.preconditions.widths import Needs
from widelimit.verify.engine.undecidable import UndecidableError

_FIRST_LOOK = 2 * decide.FEWEST_DRAWS
_GAUGE_WIDTH = 512
_REFERENCE_UNITS = 128  # in the narrowest layer
_WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
_TOO_FEW_DRAWS = "The draws ended first. Raise max_draws, or the tolerance."


class Gap(NamedTuple):
    """The entry of a statistic that decides its verdict.

    Attributes:
        verdict: "confirmed", "refuted" or "inconclusive".
        value: The entry, which is 0 for the GP.
        radius: Half the length of its interval.
    """

    verdict: str
    value: float
    radius: float


class AtWidth(NamedTuple):
    """What the models of one width showed. Each gap is relative to the diagonal of the limit K.

    Attributes:
        width: What the factory was given.
        verdict: "confirmed", "refuted" or "inconclusive".
        draws: How many models were drawn.
        net: The network whose GP they were held to, or None if they could not be read.
        covariance: E K_n - K.
        fluctuation: Var K_n, on the diagonal.
        mean: The mean of the outputs.
        readout: The outputs' mean square, less E K_n.
    """

    width: int
    verdict: str
    draws: int
    net: Network | None
    covariance: Gap
    fluctuation: Gap
    mean: Gap
    readout: Gap


@dataclass(frozen=True, eq=False)
class ModelCheck:
    """A verdict for each width that was tried. It is true only if the last is "confirmed".

    Attributes:
        widths: What each width showed, from the narrowest.
        tolerance: As it was given.
        error_rate: As it was given.
        details: For each width, why its verdict is inconclusive, why it is too narrow or why its
            models could not be read, or "".
    """

    widths: tuple[AtWidth, ...]
    tolerance: float
    error_rate: float
    details: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        """At the largest width: "confirmed", "refuted" or "inconclusive"."""
        return self.widths[-1].verdict

    @property
    def near_from(self) -> int | None:
        """The least width from which every verdict is "confirmed"."""
        near = itertools.takewhile(lambda at: at.verdict == Verdict.CONFIRMED, self.widths[::-1])
        return min((at.width for at in near), default=None)

    def __bool__(self) -> bool:
        return self.verdict == Verdict.CONFIRMED

    def __repr__(self) -> str:
        names = "covariance", "fluctuation", "mean", "readout"
        reach = f"from width {self.near_from}" if self else f"at width {self.widths[-1].width}"
        lines = [
            f"Near its GP {reach}: {self.verdict}, at a tolerance of {100 * self.tolerance:g}% and "
            f"an error rate of {self.error_rate:g}",
            f"{'width':>6} {'draws':>6}  {'verdict':13}" + "".join(f"{n:>19} " for n in names),
        ]
        for at in self.widths:
            cells = "".join(_cell(getattr(at, name)) for name in names)
            lines.append(f"{at.width:6} {at.draws:6}  {at.verdict:13}{cells}")
        if any("*" in line for line in lines):
            lines.append("* beyond the tolerance")
        return "\n".join(filter(None, [*lines, *self.details[-1:]]))


def _cell(gap: Gap) -> str:
    interval = f"{gap.value:+.3f} +- {gap.radius:.3f}"
    mark = "*" if gap.verdict == Verdict.REFUTED else " "
    return f"{interval:>19}{mark}"


def check_model(
    factory: Factory,
    x: ArrayLike,
    *,
    seed: int,
    net: Network | None = None,
    widths: Sequence[int] | None = None,
    tolerance: float = 0.05,
    error_rate: float = 1e-3,
    max_draws: int = 2048,
    layout: str | None = None,
    progress: bool = True,
) -> ModelCheck:
    """Whether the models of `factory(width)`, as it initialises them, are near a GP on `x`.

    They are near if E K_n - K, Var K_n and the square of the outputs' mean are all within the
    tolerance, relative to the diagonal of the limit K. A verdict is about the models of one width,
    and not about their limit. If K has no formula, it is estimated from finite networks. If the
    models cannot be read, it is extrapolated from more of them, of that width and of twice that.

    The chance that any verdict is wrong is at most `error_rate`, on three conditions: enough units
    fire, in all the models together; float64 can tell the GP's inputs apart; and the tails allow a
    normal interval, corrected for skewness. Each is tested. Where one fails the intervals are
    widened, or the verdict is "inconclusive" and the result's `details` say why.

    Args:
        factory: From a width to a new `torch.nn.Module` that ends in an `nn.Linear`.
        x: N inputs, as (N, *pixels, channels).
        seed: It fixes the global generators for each model.
        net: The network whose GP is meant. By default it is read as by `from_module`, with the
            mean variances that the models have at each width.
        widths: Those to try. By default they double from 16 to 1,024, until two in a row are near.
        tolerance: For each entry, relative to the diagonal.
        error_rate: The chance of a wrong verdict, over all widths, entries and looks at the draws.
        max_draws: The most models at each width.
        layout: As for `from_module`. By default it is the one in which the model runs.
        progress: Whether to show a bar on long work.

    Returns:
        The verdict at each width. Its `near_from` is the least from which all are confirmed.

    Raises:
        InputError: If the factory's models cannot be run, or are all the same.
    """
    inputs = few_inputs(x, net)
    seed = whole_number("seed", seed, least=0)
    tolerance = fraction("tolerance", tolerance)
    error_rate = fraction("error_rate", error_rate)
    require_factory(factory)
    listed = _WIDTHS if widths is None else np.ravel(np.asarray(widths, object)).tolist()
    tried = sorted({whole_number("each width", width) for width in listed})
    if not tried:
        raise InputError("widths is empty; give at least one")
    most = whole_number("max_draws", max_draws, least=_FIRST_LOOK)
    looks = [_FIRST_LOOK * 2**n for n in range((most // _FIRST_LOOK).bit_length())]
    intervals = len(tried) * len(looks) * len(inputs) * (len(inputs) + 2)
    critical = decide.critical_value(error_rate / intervals)
    found = []
    details = []
    with Progress("models", len(tried), show=progress) as bar:
        ladders = Ladders(inputs, effort_for(tolerance, 0), (seed,), "numpy", bar)
        for width in tried:
            models = Models(factory, width, inputs, net, layout)
            seeds = itertools.count(first_seed(seed, width))
            with bar.stage(f"models of width {width}"):
                for look in looks:
                    while len(models) < look:
                        models.draw(next(seeds))
                        bar.advance(1 / looks[-1])
                    at = _judged(width, models, inputs, next(seeds), tolerance, critical)
                    at, detail = _with_preconditions(at, ladders, models.refusal)
                    if at.verdict != Verdict.INCONCLUSIVE:
                        break
            found.append(at)
            details.append(detail)
            last_two = [each.verdict for each in found[-2:]]
            if widths is None and last_two == [Verdict.CONFIRMED, Verdict.CONFIRMED]:
                break
    return ModelCheck(tuple(found), tolerance, error_rate, tuple(details))


def _judged(
    width: int, models: Models, x: Array, seed: int, tolerance: float, critical: float
) -> AtWidth:
    net = models.net
    limit = _limit(net, x, seed, tolerance) if net else _extrapolated(models, width, x, seed)
    gaps = []
    # A mean of m moves the centred covariance by m^2.
    margins = tolerance, tolerance, tolerance**0.5, tolerance
    for mean, margin in zip(_statistics(models.drawn, limit), margins, strict=True):
        short = critical * np.sqrt(mean.variance)
        long = samples.radius(mean, critical)
        below = np.where(mean.third < 0, long, short)
        above = np.where(mean.third > 0, long, short)
        verdict, at = decide.judge(mean.value - below, mean.value + above, (-margin, margin))
        radius = long[at]
        if verdict is Verdict.REFUTED:  # by the end that faces the margin
            radius = below[at] if mean.value[at] > 0 else above[at]
        gaps.append(Gap(verdict.value, float(mean.value[at]), float(radius)))
    # Raw outputs are too noisy to confirm anything, but they expose correlated readout weights.
    verdict = Verdict.INCONCLUSIVE
    if any(gap.verdict == Verdict.REFUTED for gap in gaps):
        verdict = Verdict.REFUTED
    elif all(gap.verdict == Verdict.CONFIRMED for gap in gaps[:-1]):
        verdict = Verdict.CONFIRMED
    covariance, fluctuation, centre, readout = gaps
    return AtWidth(width, verdict.value, len(models), net, covariance, fluctuation, centre, readout)


def _with_preconditions(at: AtWidth, ladders: Ladders, refusal: str) -> tuple[AtWidth, str]:
    """No verdict on what the draws cannot have seen, and a reason for any that is not confirmed."""
    if at.net is None:
        detail = (
            f"{refusal} So the limit was extrapolated from the models themselves, and units that "
            "fire rarely could not be looked for."
        )
        return at, f"{detail} {_TOO_FEW_DRAWS}" if at.verdict == Verdict.INCONCLUSIVE else detail
    try:
        needs = ladders.needs(at.net, _GAUGE_WIDTH, has_limit=True)
    except UndecidableError as error:
        needs = Needs(Need(math.inf, str(error)))
    units = at.width * at.draws
    # A fluctuation that has been seen is there, however much more the draws have missed.
    seen = at.fluctuation.verdict == Verdict.REFUTED
    reference = math.inf
    if lack_of_formula(at.net):
        reference = _reference_width(at.net, ladders.effort.covariance)
    for need, unmet in (
        (needs.greatest, needs.greatest.width > reference),
        (needs.parting, math.isinf(needs.parting.width)),
        (needs.firing, needs.firing.width > units and not seen),
        (needs.units, needs.units.width > units and at.verdict != Verdict.REFUTED),
    ):
        if unmet:
            detail = f"Nothing was decided: {need.cause}. {need.advice}".strip()
            return at._replace(verdict=Verdict.INCONCLUSIVE.value), detail
    if at.verdict != Verdict.CONFIRMED and needs.greatest.width > at.width:
        return at, f"Wider models may be nearer, as {needs.greatest.cause}."
    if at.verdict == Verdict.INCONCLUSIVE:
        return at, _TOO_FEW_DRAWS
    return at, ""


def _reference_width(net: Network, tolerance: float) -> int:
    """Of the networks that stand in for a formula. Its half gives each branch its share too."""
    half = math.ceil(_REFERENCE_UNITS / 2 / shares.narrowest(net))
    return 2 * shares.whole_width(net, half, tolerance)


def _limit(net: Network, x: Array, seed: int, tolerance: float) -> rates.Estimate:
    if not lack_of_formula(net):
        return rates.Estimate(nngp(net, x, backend="numpy", progress=False), np.zeros(()))
    found = monte_carlo(
        net,
        x,
        width=_reference_width(net, tolerance),
        draws=1024,
        seed=seed,
        remove_bias="extrapolation",
        weight_free=True,
        progress=False,
    )
    return rates.Estimate(found.mean, found.stderr**2)


def _extrapolated(models: Models, width: int, x: Array, seed: int) -> rates.Estimate:
    """2 K_2n - K_n, which has no term in 1/n, from as many new models of each width."""
    narrow, wide = (
        monte_carlo_of_models(
            models.factory, x, each, len(models), seed, layout=models.layout, progress=False
        )
        for each in (width, 2 * width)
    )
    return rates.Estimate(2 * wide.mean - narrow.mean, 4 * wide.stderr**2 + narrow.stderr**2)


def _statistics(drawn: Drawn, limit: rates.Estimate) -> list[samples.Mean]:
    """Given its last hidden layer, an output is a sum of independent terms of covariance K_n."""
    weight_var, bias_var = drawn.readout.T[..., None, None]
    kernels = weight_var * drawn.products + bias_var
    # An output that is blank in the GP takes the models' own scale, so anything but 0 is far off.
    variances = np.diag(limit.value)
    variances = np.where(variances > 0, variances, np.diag(kernels.mean(axis=0)))
    variances = np.maximum(variances, np.finfo(float).tiny)
    scale = np.outer(np.sqrt(variances), np.sqrt(variances))
    covariance = samples.Mean.of((kernels - limit.value) / scale)
    covariance = covariance._replace(
        variance=covariance.variance + (limit.variance / scale / scale).ravel()
    )
    # Var K_n(x, x) / K(x, x)^2 is a third of the outputs' excess kurtosis.
    own = weight_var.mean() * drawn.products.diagonal(axis1=1, axis2=2) / variances
    return [
        covariance,
        samples.Mean.of(np.square(own - own.mean(axis=0)) * len(own) / (len(own) - 1)),
        samples.Mean.of(drawn.mean / np.sqrt(variances)),
        samples.Mean.of((drawn.square - kernels.diagonal(axis1=1, axis2=2)) / variances),
    ]
