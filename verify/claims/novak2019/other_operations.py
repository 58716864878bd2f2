"""The limit extends to other operations on each channel (Remarks F.1 and F.3)."""

import numpy as np
from scipy import special, stats

from widelimit.kernels import layers as nn
from widelimit.kernels.corrections.covariance import covariance
from widelimit.kernels.network import Network
from widelimit.verify import experiments
from widelimit.verify.claim import Claim, Findings
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.lab import Lab
from widelimit.verify.setups import ERF, conv, dense, fcn, inputs, inputs_with

_POINTS = 2**15  # of Sobol's, which leave an error under 1e-3, far inside any margin


def _max_pooling(lab: Lab) -> Findings:
    """It has no closed form, so the limit's first layer is integrated over its 12 Gaussians."""
    lab, head = lab.on(inputs(4, 1)), fcn(1, ERF)
    values, vectors = np.linalg.eigh(covariance(lab.x, conv(3)).reshape(12, 12))
    normals = special.ndtri(stats.qmc.Sobol(12, seed=0).random(_POINTS) + 2.0**-31)
    u = normals @ (vectors * np.sqrt(np.maximum(values, 0))).T[::-1]
    pooled = special.erf(u).reshape(-1, 3, 2, 2).max(axis=3)
    limit = lab.kernel(head, inputs_with(np.einsum("sia,sja->ij", pooled, pooled) / (2 * _POINTS)))

    def network(pool: type[nn.AvgPool | nn.MaxPool]) -> Network:
        return Network(conv(3), ERF, pool([2]), nn.Flatten(), *head.layers)

    ladder, averaged = lab.ladder(network(nn.MaxPool), limit), lab.limit(network(nn.AvgPool))
    return lab.run(experiments.reaches(lab, "max pooling", ladder, limit, average_pooling=averaged))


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


def _dropout(lab: Lab) -> Findings:
    lab, network = lab.on(inputs(4)), Network(dense(), ERF, nn.Dropout(0.3), *fcn(1, ERF).layers)
    return lab.run(experiments.reaches_its_kernel(lab, "dropout", network, no_dropout=fcn(2, ERF)))


DROPOUT = Claim(
    id="dropout",
    section=sections.PROOFS,
    order=615,
    source="Novak et al. 2019, Remark F.1 and Eq. 46",
    statement="With dropout the kernel still has a limit, in which only the variances change.",
    formula=r"K_{aa} \mapsto K_{aa} / (1 - r)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_dropout,
)
