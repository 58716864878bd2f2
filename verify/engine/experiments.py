"""Tests and controls that more than one claim uses."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from widelimit.kernels.model.layers import Dense
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.networks.channels import hidden_layers
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import gaussianity, rates
from widelimit.verify.engine.claim import Curves, Differences, Findings, Series
from widelimit.verify.engine.examined_networks import ExaminedNetwork
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner, Test

HEAVY_TAILS = 32  # times the usual pilot, for a statistic whose variance comes from rare draws
_NARROW, _ANY_WIDTH = 2, 32
_TAIL_INDEX = 1.5  # below 2 the variance is infinite, and the central limit theorem fails
_Statistic = Callable[[Draws], rates.Estimate]


def needs_hidden_layer(examined: ExaminedNetwork) -> str | None:
    if hidden_layers(examined.network):
        return None
    return "the model has no hidden layer, so there is no width to grow"


def relative(kernels: Array, limit: Array) -> Array:
    """The upper triangle of each matrix, relative to the diagonal of `limit`."""
    scale = np.sqrt(np.diag(limit))
    return np.asarray((kernels / scale[:, None] / scale)[(..., *np.triu_indices(len(limit)))])


def in_the_limit(
    ladder: Sequence[Rung], statistic: _Statistic
) -> Callable[[Sequence[Draws]], rates.Fit]:
    """The statistic extrapolated to infinite width. At any one width it is biased by O(1/n).

    One rung is taken as it is, for a statement that holds at every width.
    """
    weights = rates.limit_weights([rung.width for rung in ladder]) if ladder[1:] else np.ones(1)
    return lambda draws: rates.combine(weights, list(map(statistic, draws)))


def mean_test(
    name: str,
    ladder: Sequence[Rung],
    samples: Callable[[Draws], Array],
    margin: float,
    target: float = 0,
) -> Test:
    """That every component of `samples`, which has a row for each draw, has the mean `target`."""
    measure = in_the_limit(ladder, lambda draws: rates.mean(samples(draws)))
    return Test(name, ladder, measure, margin, target, asymptotic=len(ladder) > 1)


def against(test: Test, name: str, target: float) -> Test:
    """The control that holds the same draws to a wrong target."""
    room = abs(target - test.target) - test.margin * (1 + test.truncation)
    # A bug can bring the two targets together. The control then slips, and the test still runs.
    return dataclasses.replace(test, name=name, target=target, room=max(room, test.margin / 2))


def just_past(test: Test) -> Test:
    """The control that moves the target just past the margin, on the noisiest component alone.

    A component with no noise would catch it whatever the sample. The sample grows as the inverse
    square of how far outside it lies. That is 3/4 of a margin, or a whole one where a share is set
    aside for the terms in 1/n^2.
    """
    distance = (2 if test.asymptotic else 1.75) * test.margin
    control = dataclasses.replace(
        test, measure=lambda draws: test.measure(draws).noisiest(), picture=None
    )
    return against(
        control, f"{test.name}, noisiest entry {distance:.2%} off", test.target + distance
    )


def as_printed(examiner: Examiner, *tests: Test) -> Findings:
    """Evidence on a statement that is expected to fail. Its sample is sized as a control's is."""
    return Findings(examiner.run(tests).controls)


def kernel_test(examiner: Examiner, name: str, ladder: Sequence[Rung], claimed: Array) -> Test:
    """That the networks' mean kernel tends to `claimed`, in every entry."""

    def error(draws: Draws) -> Array:
        return relative(
            control_variates.denoised(draws.kernels, draws.surprises) - claimed, claimed
        )

    def picture(_: Sequence[Draws], fit: rates.Fit) -> Differences:
        matrix = np.zeros_like(claimed)
        upper = np.triu_indices(len(claimed))
        matrix[upper] = matrix[upper[::-1]] = fit.value
        return Differences(matrix)

    test = mean_test(name, ladder, error, examiner.effort.covariance)
    return dataclasses.replace(test, picture=picture)


def rival_control(
    examiner: Examiner, name: str, ladder: Sequence[Rung], limit: Array, rival: Array
) -> Test:
    """The kernel test, of another formula for the limit."""
    test = kernel_test(examiner, name, ladder, rival)
    distance = float(np.abs(relative(limit - rival, rival)).max())
    return dataclasses.replace(test, room=against(test, name, distance).room)


def reaches(
    examiner: Examiner, name: str, ladder: Sequence[Rung], limit: Array, **rivals: Array
) -> list[Test]:
    """The kernel test, with a kernel just past the margin and any `rivals` for its controls."""
    test = kernel_test(examiner, f"{name}: K_n - K", ladder, limit)
    return [
        test,
        just_past(test),
        *(
            rival_control(examiner, f"{name}: {what.replace('_', ' ')}", ladder, limit, rival)
            for what, rival in rivals.items()
        ),
    ]


def reaches_its_kernel(
    examiner: Examiner, name: str, network: Network, **rivals: Network
) -> list[Test]:
    limit = examiner.limit(network)
    others = {what: examiner.limit(net) for what, net in rivals.items()}
    unbiased = hidden_layers(network) == 1  # at every width, so one serves
    ladder = [Rung.of(network, _ANY_WIDTH)] if unbiased else examiner.ladder(network, limit)
    return reaches(examiner, name, ladder, limit, **others)


def law_test(examiner: Examiner, ladder: Sequence[Rung], limit: Array) -> Test:
    """That sampled outputs have the GP's distribution function in the limit."""
    directions = gaussianity.directions(limit)

    def picture(draws: Sequence[Draws], _: rates.Fit) -> Curves:
        points = np.linspace(-3, 3, 25)
        series = [
            Series(
                f"width {ladder[at].width}",
                points,
                np.quantile(directions @ draws[at].outputs, special.ndtr(points)),
            )
            for at in (0, -1)
        ]
        line = Series("the GP", points, points, line=True)
        return Curves("the GP's quantile", "the outputs' quantile", [*series, line])

    gap = in_the_limit(ladder, lambda d: gaussianity.distribution_gap(d.outputs, directions))
    return Test(
        "distribution function - GP's", ladder, gap, examiner.effort.probability, picture=picture
    )


def heavy_tail_control(test: Test) -> Test:
    """A test of the law, with output weights that have no variance."""
    rungs = [dataclasses.replace(r, stream="control", tail_index=_TAIL_INDEX) for r in test.rungs]
    return dataclasses.replace(test, name="heavy-tailed output weights", rungs=rungs, room=0.1)


def rate_test(examiner: Examiner, name: str, ladder: Sequence[Rung], statistic: _Statistic) -> Test:
    """That the statistic falls as 1/n."""
    widths = [rung.width for rung in ladder]
    return Test(
        name,
        ladder,
        lambda draws: rates.exponent(widths, list(map(statistic, draws))),
        examiner.effort.exponent,
        target=-1,
        picture=lambda draws, _: power_law(
            "width n", name.partition(":")[0], widths, list(map(statistic, draws))
        ),
    )


def power_law(
    label: str, quantity: str, sizes: Sequence[int], estimates: Sequence[rates.Estimate]
) -> Curves:
    """The estimates with two standard errors, and the line of slope -1 through the last."""
    values, variances = np.array(estimates)[:, :, 0].T
    measured = Series("measured", sizes, values, 2 * np.sqrt(variances))
    line = Series("slope -1", sizes, values[-1] * sizes[-1] / np.array(sizes), line=True)
    return Curves(label, quantity, [measured, line], logarithmic=True)


def narrow_layer_control(test: Test) -> Test:
    """A rate test with one more hidden layer, which does not grow. Its exponent is near 0."""
    # Var(s) / E(s)^2 is then 1 + 2 f, where f, that of the rest, is at most 1/2 and falls as 1/n.
    # That keeps the exponent above -0.3 for every architecture.
    network = Network(*test.rungs[0].network.layers, Dense())
    rungs = [
        dataclasses.replace(rung, network=network, widths=(*rung.widths, _NARROW), stream="control")
        for rung in test.rungs
    ]
    name = f"a hidden layer fixed at width {_NARROW}"
    return dataclasses.replace(test, name=name, rungs=rungs, room=0.7 - test.margin)
