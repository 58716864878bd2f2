"""Tests and controls that more than one claim uses."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from widelimit.kernels.inputs import Array
from widelimit.kernels.layers import Dense
from widelimit.kernels.network import Network
from widelimit.limits import control_variates, rates
from widelimit.limits.ensemble import Draws
from widelimit.limits.finite import hidden_layers
from widelimit.verify.lab import TRUNCATION, Lab, Rung, Test
from widelimit.verify.subjects import Subject

WRONG_BY = 0.03  # the error planted in a kernel
_NARROW = 2


def needs_hidden_layer(subject: Subject) -> str | None:
    if hidden_layers(subject.network):
        return None
    return "the model has no hidden layer, so there is no width to grow"


def relative(kernels: Array, limit: Array) -> Array:
    """The upper triangle of each matrix, relative to the diagonal of `limit`."""
    scale = np.sqrt(np.diag(limit))
    return np.asarray((kernels / scale[:, None] / scale)[(..., *np.triu_indices(len(limit)))])


def in_the_limit(
    ladder: Sequence[Rung], statistic: Callable[[Draws], rates.Estimate]
) -> Callable[[Sequence[Draws]], rates.Fit]:
    """The statistic extrapolated to infinite width. At any one width it is biased by O(1/n)."""
    widths = [rung.width for rung in ladder]
    return lambda draws: rates.extrapolate(widths, list(map(statistic, draws)))


def kernel_test(lab: Lab, name: str, ladder: Sequence[Rung], claimed: Array) -> Test:
    """That the networks' mean kernel tends to `claimed`, in every entry."""

    def error(draws: Draws) -> rates.Estimate:
        kernels = control_variates.denoised(draws.kernels, draws.surprises)
        return rates.mean(relative(kernels - claimed, claimed))

    return Test(name, ladder, in_the_limit(ladder, error), lab.effort.covariance)


def wrong_kernel_control(
    lab: Lab, name: str, ladder: Sequence[Rung], limit: Array, *, one_pair: bool = False
) -> Test:
    wrong = limit * (1 - WRONG_BY)
    if one_pair:
        wrong = limit.copy()
        wrong[[0, 1], [1, 0]] -= WRONG_BY * np.sqrt(np.diag(limit)[:2]).prod()
    test = kernel_test(lab, name, ladder, wrong)
    return dataclasses.replace(test, room=WRONG_BY - test.margin * (1 + TRUNCATION))


def rate_test(
    lab: Lab, name: str, ladder: Sequence[Rung], statistic: Callable[[Draws], rates.Estimate]
) -> Test:
    """That the statistic falls as 1/n."""
    widths = [rung.width for rung in ladder]

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        return rates.exponent(widths, list(map(statistic, draws)))

    return Test(name, ladder, measure, lab.effort.exponent, target=-1)


def narrow_layer_control(test: Test) -> Test:
    """A rate test with one more hidden layer, which does not grow. Its exponent is near 0."""
    # Var(s) / E(s)^2 is then 1 + 2 f, where f, that of the rest, is at most 1/2 and falls as 1/n.
    # That keeps the exponent above -0.3 for every architecture.
    network = Network(*test.rungs[0].network.layers, Dense())
    rungs = [Rung(network, (*rung.widths, _NARROW), "control") for rung in test.rungs]
    name = f"a hidden layer fixed at width {_NARROW}"
    return dataclasses.replace(test, name=name, rungs=rungs, room=0.7 - test.margin)
