"""The limit extends to other operations on each channel (Remarks F.1 and F.3)."""

import numpy as np
from scipy import special, stats

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, experiments, pixels
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.setups import ERF, conv, dense, fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner

_POINTS = 2**15  # of Sobol's, which leave an error under 1e-3, far inside any margin
_RATE = 0.3


def _max_pooling(examiner: Examiner) -> Findings:
    """It has no closed form, so the limit's first layer is integrated over its 12 Gaussians."""
    examiner = examiner.on(inputs(4, 1))
    head = fcn(1, ERF)
    values, vectors = np.linalg.eigh(
        pixels.by_shifts(examiner, examiner.x, conv(3)).reshape(12, 12)
    )
    normals = special.ndtri(stats.qmc.Sobol(12, seed=0).random(_POINTS) + 2.0**-31)
    u = normals @ (vectors * np.sqrt(np.maximum(values, 0))).T[::-1]
    pooled = special.erf(u).reshape(-1, 3, 2, 2).max(axis=3)
    limit = examiner.kernel(
        head, inputs_with(np.einsum("sia,sja->ij", pooled, pooled) / (2 * _POINTS))
    )

    def network(pool: type[nn.AvgPool | nn.MaxPool]) -> Network:
        return Network(conv(3), ERF, pool([2]), nn.Flatten(), *head.layers)

    ladder = examiner.ladder(network(nn.MaxPool), limit)
    averaged = examiner.limit(network(nn.AvgPool))
    return examiner.run(
        experiments.reaches(examiner, "max pooling", ladder, limit, average_pooling=averaged)
    )


MAX_POOLING = Claim(
    id="max-pooling",
    section=sections.PROOFS,
    order=610,
    source="Novak et al. 2019, Remark F.1 and Eq. 46",
    statement="With max pooling the kernel still has a limit, which is a Gaussian expectation "
    "over all the pixels of two windows.",
    formula=r"K^{l+1} = \mathrm{E}_{u \sim \mathcal{N}(0, \mathcal{A}(K^l))}\, "
    r"\mathrm{op}(u)\, \mathrm{op}(u)^T",
    methods=("statistical",),
    calls=("nngp",),
    examine=_max_pooling,
)


def _dropout(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4))
    dropped = Network(dense(), ERF, nn.Dropout(_RATE))
    before = examiner.limit(Network(dense(), ERF))
    after = examiner.limit(dropped)

    def check(name: str, divisors: Array | float) -> Check:
        difference = decide.relative_difference(after, before / divisors)
        return decide.equal(name, difference, f"an erf layer on 3 inputs, at rate {_RATE}")

    exact = Findings(
        [check("only the variances are divided by 1 - r", 1 - _RATE * np.eye(len(before)))],
        [check("every entry is", 1 - _RATE)],
    )
    network = Network(*dropped.layers, *fcn(1, ERF).layers)
    tests = experiments.reaches_its_kernel(examiner, "dropout", network, no_dropout=fcn(2, ERF))
    return exact + examiner.run(tests)


DROPOUT = Claim(
    id="dropout",
    section=sections.PROOFS,
    order=615,
    source="Novak et al. 2019, Remark F.1 and Eq. 46",
    statement="With dropout the kernel still has a limit, in which only the variances change.",
    formula=r"K_{aa} \mapsto K_{aa} / (1 - r)",
    methods=("exact", "statistical"),
    calls=("nngp",),
    examine=_dropout,
)
