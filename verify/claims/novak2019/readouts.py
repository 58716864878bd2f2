"""The ways from a GP over pixels to a GP over classes (Section 3)."""

import numpy as np

from widelimit.kernels.analysis.symbolic_kernel import symbolic_kernel
from widelimit.kernels.exact import nngp
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.verify.claims.novak2019 import sections
from widelimit.verify.engine import decide, peak_memory
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.experiments import reaches_its_kernel
from widelimit.verify.engine.setups import ERF, RELU, cnn, conv, dense, inputs
from widelimit.verify.engine.statistical_tests import Examiner

_H = np.array([0.9, 0.5, -0.3, 0.1, 0.2])


def _readout(
    examiner: Examiner, readout: nn.Readout, *, is_noisy: bool = True, **rivals: nn.Readout
) -> Findings:
    """A readout of few pixels is noisy, so it follows one hidden layer, which has no bias."""
    depth, phi = (1, ERF) if is_noisy else (2, RELU)
    examiner = examiner.on(inputs(len(_H), 1))
    network = cnn(depth, phi, readout)
    others = {name: cnn(depth, phi, rival) for name, rival in rivals.items()}
    return examiner.run(
        reaches_its_kernel(examiner, f"{phi.name} CNN of depth {depth}", network, **others)
    )


PROJECTION = Claim(
    id="projection-readout",
    section=sections.READOUTS,
    order=210,
    source="Novak et al. 2019, Eq. 18 and Remark F.2",
    statement="Projecting each channel's pixels on a vector h gives a GP whose kernel is the "
    "quadratic form of h in the covariance of the pixels.",
    formula=r"K^{h} = \sigma_w^2\, h^T K^L h + \sigma_b^2",
    methods=("statistical",),
    calls=("nngp",),
    examine=lambda examiner: _readout(
        examiner, nn.Project(_H), h_without_its_signs=nn.Project(abs(_H))
    ),
)
POOLED = Claim(
    id="pooled-readout",
    section=sections.READOUTS,
    order=215,
    source="Novak et al. 2019, Eq. 19",
    statement="With global average pooling the kernel is the mean over all pairs of pixels.",
    formula=r"K^{\mathrm{pool}} = \sigma_w^2\, d^{-2} \sum_{\alpha, \beta} K^L_{\alpha\beta} "
    r"+ \sigma_b^2",
    methods=("statistical",),
    calls=("nngp",),
    examine=lambda examiner: _readout(
        examiner, nn.GlobalAvgPool(), is_noisy=False, flatten_kernel=nn.Flatten()
    ),
)
PIXEL = Claim(
    id="pixel-readout",
    section=sections.READOUTS,
    order=220,
    source="Novak et al. 2019, Eq. 20",
    statement="Reading out one pixel gives a GP whose kernel is that pixel's covariance.",
    formula=r"K^{e_\alpha} = \sigma_w^2 K^L_{\alpha\alpha} + \sigma_b^2",
    methods=("statistical",),
    calls=("nngp",),
    examine=lambda examiner: _readout(examiner, nn.Pixel([0]), the_next_pixel=nn.Pixel([1])),
)


def _dense_head(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4, 1))
    body = cnn(1, ERF, nn.GlobalAvgPool())
    network = Network(*body.layers, ERF, dense())
    return examiner.run(
        reaches_its_kernel(examiner, "pooled CNN and a dense layer", network, no_head=body)
    )


DENSE_HEAD = Claim(
    id="dense-head",
    section=sections.READOUTS,
    order=225,
    source="Novak et al. 2019, Section 3.2",
    statement="Wide dense layers after the readout keep the GP limit.",
    formula=r"K \mapsto \sigma_w^2\, \mathcal{C}(K) + \sigma_b^2",
    methods=("statistical",),
    calls=("nngp",),
    examine=_dense_head,
)


def _same_pixel(_: Examiner) -> Findings:
    def check(name: str, readout: nn.Readout) -> Check:
        kernel = symbolic_kernel(cnn(2, RELU, readout), (4, 1), symbolic_variances=True)
        pixel_of = {side[a, 0]: a for side in (kernel.x, kernel.y) for a in range(4)}
        # Every later step reaches the inputs through those that name them.
        read = (
            {pixel_of[symbol] for symbol in step.free_symbols if symbol in pixel_of}
            for step in kernel.steps.values()
        )
        return decide.holds(name, max(map(len, read)) == 1, "two symbolic inputs of 4 pixels")

    def flatten_kernel(pixels: int) -> None:
        nngp(cnn(2), np.ones((2, pixels, 1)), backend="numpy", threads=1, progress=False)

    memory = peak_memory.growth(
        "memory: exponent in the pixels", flatten_kernel, (256, 1024), peak_memory.LINEAR
    )
    return Findings(
        [check("no step multiplies two different pixels", nn.Flatten()), memory],
        [check("the same of the pooled kernel", nn.GlobalAvgPool())],
    )


SAME_PIXEL = Claim(
    id="same-pixel-entries-suffice",
    section=sections.READOUTS,
    order=205,
    source="Novak et al. 2019, Section 3.1 and Figure 3",
    statement="The flatten kernel needs only the covariances of equal pixels, so its memory is "
    "linear in the number of pixels.",
    formula=r"K^{\mathrm{vec}} = \sigma_w^2\, d^{-1} \sum_\alpha K^L_{\alpha\alpha} + \sigma_b^2",
    methods=("symbolic", "exact"),
    calls=("symbolic_kernel", "nngp"),
    examine=_same_pixel,
)


def _centre_pixel(examiner: Examiner) -> Findings:
    x = np.pad(inputs(28, 28, 1), [(0, 0), (1, 2), (1, 2), (0, 0)], "edge")

    def kernel(padding: str, readout: nn.Readout) -> np.ndarray:
        return examiner.kernel(
            Network(nn.Repeat(15, conv(3, 3, padding=padding), RELU), readout), x
        )

    def check(name: str, index: int) -> Check:
        difference = decide.relative_difference(valid, kernel("same", nn.Pixel([index, index])))
        return decide.equal(name, difference, "3 images padded to 31x31; 15 ReLU layers")

    valid = kernel("valid", nn.Flatten())
    return Findings([check("no padding - centre pixel", 15)], [check("a pixel beside it", 14)])


CENTRE_PIXEL = Claim(
    id="centre-pixel",
    section=sections.READOUTS,
    order=230,
    source="Novak et al. 2019, Figure 4 and Appendix G.3",
    statement="Fifteen 3x3 layers without padding shrink 31x31 pixels to one, and give the kernel "
    "of the centre pixel with padding.",
    formula=r"K^{\mathrm{valid}} = K^{e_{\mathrm{centre}}}",
    methods=("exact",),
    calls=("nngp",),
    examine=_centre_pixel,
)
