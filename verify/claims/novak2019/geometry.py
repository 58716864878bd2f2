"""Strides, pooling, padding and filters of any shape (Appendix D)."""

import numpy as np

from widelimit.kernels.analysis.symbolic_kernel import symbolic_kernel
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, pixels
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.experiments import reaches_its_kernel
from widelimit.verify.engine.setups import ERF, RELU, cnn, conv, dense, fcn, inputs
from widelimit.verify.engine.statistical_tests import Examiner

_PIXELS = 6


def _strides_and_pooling(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(_PIXELS, 1))
    layers = conv(3, stride=2, padding="same"), ERF, conv(2), nn.AvgPool([2], stride=1), ERF
    network = Network(*layers, nn.Flatten(), dense())
    unpooled = Network(*layers[:3], ERF, nn.Flatten(), dense())
    return examiner.run(
        reaches_its_kernel(examiner, "stride and pooling", network, no_pooling=unpooled)
    )


STRIDES = Claim(
    id="strides-and-pooling",
    section=sections.EXTENSIONS,
    order=515,
    source="Novak et al. 2019, Appendix D and Eq. 96",
    statement="Strided convolutions and average pooling between layers keep the GP limit.",
    formula=r"K^{l+1} = \mathcal{C} \circ \mathcal{B} \circ \mathcal{A}\,(K^l)",
    methods=("statistical",),
    calls=("nngp",),
    examine=_strides_and_pooling,
)


def _linear_maps(examiner: Examiner) -> Findings:
    """The covariance after the map is seen through a projection on h, whose entries all differ."""
    x = inputs(_PIXELS, 2)
    identity = np.eye(_PIXELS)
    before = pixels.by_shifts(examiner, x, conv(3))

    def check(name: str, b: Array, *layers: nn.Layer) -> Check:
        h = np.sqrt(np.arange(2, len(b) + 2))
        found = examiner.kernel(Network(*layers, nn.Project(h)), x)
        mapped = np.einsum("p,ipjq,q->ij", h @ b, before, h @ b)
        difference = decide.relative_difference(found, mapped)
        return decide.equal(name, difference, f"3 inputs of {_PIXELS} pixels, with B written out")

    pool = conv(3), nn.AvgPool([2])
    return Findings(
        [
            check("stride 3: every third pixel", identity[1::3], conv(3, stride=3)),
            check("average pooling", (identity[::2] + identity[1::2]) / 2, *pool),
            check(
                "valid padding: circular, less the edges", identity[1:-1], conv(3, padding="valid")
            ),
        ],
        [
            check("a stride that starts one pixel early", identity[::3], conv(3, stride=3)),
            check("pooling as subsampling", identity[::2], *pool),
        ],
    )


LINEAR_MAPS = Claim(
    id="linear-maps-of-pixels",
    section=sections.EXTENSIONS,
    order=510,
    source="Novak et al. 2019, Eq. 22 and Remark F.1",
    statement="A linear map B of the pixels acts on the covariance from both sides. Strides, "
    "average pooling and valid padding are such maps after a circular convolution.",
    formula=r"\mathcal{B}(S) = B S B^T",
    methods=("exact",),
    calls=("nngp",),
    examine=_linear_maps,
)


def _three_axes(examiner: Examiner) -> Findings:
    def network(padding: str) -> Network:
        layers = conv(2, 2, 2, padding=padding), ERF, conv(2, 1, 2, padding="valid"), ERF
        return Network(*layers, nn.Flatten(), dense())

    examiner = examiner.on(inputs(2, 2, 2, 1))
    return examiner.run(
        reaches_its_kernel(
            examiner, "3-D CNN", network("same"), circular_padding=network("circular")
        )
    )


THREE_AXES = Claim(
    id="nd-convolutions",
    section=sections.EXTENSIONS,
    order=520,
    source="Novak et al. 2019, Appendix D",
    statement="The recursion holds for any number of pixel axes, and with zero padding.",
    formula=r"\mathcal{A}(K)_{\alpha\gamma} = \sigma_b^2 + \sigma_w^2 "
    r"\sum_{\beta \in [\pm k]^N} v_\beta K_{\alpha+\beta, \gamma+\beta}",
    methods=("statistical",),
    calls=("nngp",),
    examine=_three_axes,
)


def _non_uniform(examiner: Examiner) -> Findings:
    def network(shares: list[float]) -> Network:
        return cnn(1, ERF, nn.Pixel([0]), filter_var=shares)

    examiner = examiner.on(inputs(4, 1))
    shares = [0.7, 0.25, 0.05]
    return examiner.run(
        reaches_its_kernel(
            examiner, "erf CNN", network(shares), filter_flipped=network(shares[::-1])
        )
    )


NON_UNIFORM = Claim(
    id="non-uniform-filters",
    section=sections.LIMIT,
    order=110,
    source="Novak et al. 2019, Eq. 1 and 7",
    statement="A filter whose positions have unequal variances weights the shifted covariances "
    "by them.",
    formula=r"\mathcal{A}(K)_{\alpha\gamma} = \sigma_b^2 + \sigma_w^2 "
    r"\sum_\beta v_\beta K_{\alpha+\beta, \gamma+\beta}",
    methods=("statistical",),
    calls=("nngp",),
    examine=_non_uniform,
)


def _equivariance(examiner: Examiner) -> Findings:
    x = inputs(_PIXELS, 2)

    def check(name: str, kind: type[nn.Conv | nn.Local]) -> Check:
        """A flatten with no layer after it shows a network's last activations."""
        network = Network(*(conv(3, kind=kind), RELU) * 2, nn.Flatten())
        both = np.concatenate([x, np.roll(x, 1, axis=1)])
        seed = examiner.seed_for(name)
        outputs = sample(network, both, width=8, draws=4, seed=seed, backend=examiner.backend)
        plain, shifted = np.split(outputs.reshape(4, len(both), _PIXELS, -1), 2, axis=1)
        change = np.abs(np.roll(plain, 1, axis=2) - shifted).max() / np.abs(plain).max()
        return decide.equal(name, change, "4 networks of width 8, with circular padding")

    return Findings([check("CNN: shift before - after", nn.Conv)], [check("LCN", nn.Local)])


EQUIVARIANCE = Claim(
    id="cnn-equivariance",
    section=sections.EQUIVARIANCE,
    order=405,
    source="Novak et al. 2019, Section 5.1",
    statement="Shifting a CNN's input shifts its activations. That is not so for an LCN.",
    formula=r"y^l_{\alpha}(\mathrm{shift}\, x) = y^l_{\alpha - 1}(x)",
    methods=("exact",),
    calls=("sample",),
    examine=_equivariance,
)


def _one_pixel(_: Examiner) -> Findings:
    plain = symbolic_kernel(fcn(2, ERF), (2,), symbolic_variances=True)

    def check(name: str, layer: nn.Conv | nn.Local) -> Check:
        network = Network(*(layer, ERF) * 2, nn.Flatten(), dense())
        kernel = symbolic_kernel(network, (1, 2), symbolic_variances=True)
        renamed = dict(zip([*kernel.x.flat, *kernel.y.flat], [*plain.x, *plain.y], strict=True))
        found = kernel.expression.xreplace(renamed)
        return decide.identity(name, found, plain.expression, "symbolic inputs and variances")

    return Findings(
        [check("CNN = FCN", conv(1)), check("LCN = FCN", conv(1, kind=nn.Local))],
        [check("a zero-padded filter of 3", conv(3, padding="same"))],
    )


ONE_PIXEL = Claim(
    id="fcn-is-a-one-pixel-cnn",
    section=sections.PROOFS,
    order=605,
    source="Novak et al. 2019, Appendix F",
    statement="A dense network is a CNN, or an LCN, with one pixel and a filter of one.",
    formula=r"d = 1,\ k = 0: \quad \mathcal{A}(K) = \sigma_b^2 + \sigma_w^2 K",
    methods=("symbolic",),
    calls=("symbolic_kernel",),
    examine=_one_pixel,
)
