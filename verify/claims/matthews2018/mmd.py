"""The discrepancy from the GP at growing width, against the authors' own results."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import mmd, rates
from widelimit.verify import datasets
from widelimit.verify.claims.matthews2018 import sections
from widelimit.verify.engine.claim import Claim, Curves, Findings, Series
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import RELU
from widelimit.verify.engine.statistical_tests import Examiner, Test

_DEPTH = 3
_CASES = {"identity": (3, 6, 15), "largest_first": (3,), "largest_last": (3,)}


def rung(function: str, depth: int, index: int) -> Rung:
    """The authors' network, whose nonlinearity sqrt(2) ReLU is folded into the weights here."""
    first, later = (nn.Dense(weight_var=v, bias_var=0.2) for v in (0.8, 1.6))
    layers = range(1, depth + 1)
    ratios = {"identity": [1] * depth, "largest_first": layers[::-1], "largest_last": layers}
    network = Network(first, *(RELU, later) * depth)
    return Rung(network, tuple(r * index for r in ratios[function]), index=index, channels=1)


def estimate(kernels: Array, limit: Array) -> rates.Estimate:
    stored = datasets.matthews_mmd()
    return rates.mean(mmd.squared(kernels, limit, stored["rbf_length"], stored["output_noise_var"]))


def _examine(examiner: Examiner) -> Findings:
    stored = datasets.matthews_mmd()
    examiner = examiner.on(np.array(stored["x"]))
    limit = examiner.limit(rung("identity", _DEPTH, 1).network)

    def test(function: str, indices: Sequence[int]) -> Test:
        curve = np.array(stored[function]["mmd2_mean"][_DEPTH - 1])
        theirs = curve[np.searchsorted(stored["H"], indices)]

        def measure(draws: Sequence[Draws]) -> rates.Fit:
            return rates.combine(np.diag(1 / theirs), [estimate(d.kernels, limit) for d in draws])

        def picture(_: Sequence[Draws], fit: rates.Fit) -> Curves:
            ours = Series("here", indices, fit.value * theirs, 2 * fit.stderr * theirs)
            line = Series("the authors'", stored["H"][:15], curve[:15], line=True)
            return Curves("width H", "squared MMD", [ours, line], logarithmic=True)

        return Test(
            f"{function.replace('_', ' ')}: squared MMD / the authors'",
            [rung(function, _DEPTH, index) for index in indices],
            measure,
            examiner.effort.exponent,
            target=1,
            groups=[mmd.GROUP] * len(indices),
            picture=picture,
        )

    # The share of the margin that is set aside for truncation covers the stored values' errors.
    tests = [test(*case) for case in _CASES.items()]
    wide = test("identity", [15])
    narrow = [dataclasses.replace(wide.rungs[0], widths=(15, 3, 15))]
    control = dataclasses.replace(wide, name="a layer fixed at width 3", rungs=narrow, room=2)
    return examiner.run([*tests, control])


CLAIM = Claim(
    id="mmd-against-width",
    section=sections.FINITE,
    order=305,
    source="Matthews et al. 2018, empirical rate of convergence",
    statement="The maximum mean discrepancy between the network and its GP falls with width as "
    "the authors' stored results do, for each of their three width functions.",
    formula=r"\mathrm{MMD}^2 = \mathrm{E}\, k(f, f_2) - 2\, \mathrm{E}\, k(f, g) "
    r"+ \mathrm{E}\, k(g, g_2)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_examine,
)
