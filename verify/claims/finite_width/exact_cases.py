"""Networks whose finite-width law is known exactly, at widths too small for any expansion."""

import dataclasses
from collections.abc import Callable

import numpy as np

from widelimit.kernels.corrections.finite_width import FiniteWidth, finite_width
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.finite_width import sections
from widelimit.verify.claims.finite_width.constants import variance_test
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import (
    BIAS_VAR,
    ERF,
    WEIGHT_VAR,
    cnn,
    conv,
    fcn,
    inputs,
    inputs_with,
)
from widelimit.verify.engine.statistical_tests import Examiner, Test

_DEPTH, _LINEAR = 2, nn.Activation("identity")


def _exact_variance(examiner: Examiner, name: str, rung: Rung, predicted: Array) -> list[Test]:
    test = variance_test(name, rung, predicted, examiner.effort.constant)
    test = dataclasses.replace(test, asymptotic=False)
    return [test, experiments.against(test, f"{name}: twice the variance", 0.5)]


def _predicts_no_bias(theory: FiniteWidth) -> Check:
    bias, _ = theory.relative()
    return decide.equal("finite_width's bias", np.abs(bias).max(), "relative to the diagonal")


def _one_layer(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(3, 2))
    network = cnn(1, ERF)
    theory = finite_width(network, examiner.x, progress=False)
    rung = Rung.of(network, 1)
    tests = experiments.reaches(examiner, "one channel", [rung], theory.kernel)
    tests += _exact_variance(examiner, "one channel", rung, theory.variance)
    return examiner.run(tests) + Findings([_predicts_no_bias(theory)])


ONE_LAYER = Claim(
    id="one-layer-is-exact",
    section=sections.EXACT,
    order=205,
    source="widelimit's finite_width",
    statement="With one hidden layer the kernel has no bias, and its variance is V/n, at every "
    "width down to 1.",
    formula=r"\mathrm{E}\, K_n = K, \quad n\, \mathrm{Cov}\, K_n = W",
    methods=("exact", "statistical"),
    calls=("finite_width",),
    examine=_one_layer,
)


def _linear_variance(x: Array, width: float) -> Array:
    """Var K_n of a deep linear CNN with a flatten. Given S, a layer's kernel is Wishart."""

    def filtered(tensor: Array, first: int) -> Array:
        shifted = (np.roll(tensor, shift, (first + 1, first + 3)) for shift in (-1, 0, 1))
        return np.asarray(WEIGHT_VAR * sum(shifted) / 3)

    mean = np.einsum("iac,jbc->iajb", x, x) / x.shape[-1]
    covariance = np.zeros(mean.shape * 2)
    for _ in range(_DEPTH):
        mean = filtered(mean, 0) + BIAS_VAR
        carried = filtered(filtered(covariance, 0), 4)
        second = carried + np.multiply.outer(mean, mean)
        wishart = np.einsum("iakcjbld->iajbkcld", second) + np.einsum("ialdjbkc->iajbkcld", second)
        covariance = carried + wishart / width
    return np.asarray(np.einsum("iajaibjb->ij", covariance) / x.shape[1] ** 2)


def _deep_linear(examiner: Examiner) -> Findings:
    examiner = examiner.on(inputs(4, 2, count=2))
    network = Network(*[conv(3)] * _DEPTH, nn.Flatten(), nn.Dense())
    theory = finite_width(network, examiner.x, progress=False)
    rung = Rung.of(network, 8)

    def error(draws: Draws) -> Array:
        return experiments.relative(draws.kernels - theory.kernel, theory.kernel)

    # Denoising removes all the noise of a linear network, and with it any mistake in the size of a
    # layer's weights. So the kernel is also tested as it is drawn.
    margin = 2 * examiner.effort.covariance
    as_drawn = experiments.mean_test("width 8, as drawn: K_n - K", [rung], error, margin)
    tests = [
        experiments.kernel_test(examiner, "width 8, denoised: K_n - K", [rung], theory.kernel),
        as_drawn,
        experiments.against(as_drawn, f"width 8: a bias of {2 * margin:.0%}", 2 * margin),
    ]
    tests += _exact_variance(examiner, "width 8", rung, _linear_variance(examiner.x, 8))
    leading = np.abs(theory.variance / (1e12 * _linear_variance(examiner.x, 1e12)) - 1).max()
    check = decide.between(
        "finite_width's V / the exact leading term - 1", leading, (0, 0.01), "Sobol's error"
    )
    return examiner.run(tests) + Findings([check, _predicts_no_bias(theory)])


DEEP_LINEAR = Claim(
    id="deep-linear-is-exact",
    section=sections.EXACT,
    order=210,
    source="widelimit's finite_width",
    statement="A deep linear CNN's kernel has no bias, and its covariance obeys a closed "
    "recursion at every width.",
    formula=r"\mathrm{Cov}\, K^{l+1}_{ab,ce} = U_{ab,ce} + (T_{ac,be} + T_{ae,bc})/n, \quad U "
    r"= \mathrm{Cov}\, S,\ T = \mathrm{E}\, S \otimes S",
    methods=("exact", "statistical"),
    calls=("finite_width",),
    examine=_deep_linear,
)


def _one_input(examiner: Examiner) -> Findings:
    """With no biases, each layer multiplies K_n by an independent factor of mean 1."""
    examiner = examiner.on(inputs_with(np.eye(1)))
    tests = []
    leading_terms = []

    def add(
        name: str,
        rung: Rung,
        samples: Callable[[Array], Array],
        margin: float,
        exact: float,
        limit: float,
    ) -> None:
        kernel = examiner.limit(rung.network)
        test = experiments.mean_test(
            name, [rung], lambda d: samples(d.kernels / kernel), margin, exact
        )
        test = dataclasses.replace(test, groups=[experiments.HEAVY_TAILS])
        tests.extend([test, experiments.against(test, f"{name}, as at infinite width", limit)])

    relu = fcn(_DEPTH, bias_var=0)
    margin = examiner.effort.constant
    for name, network, noise, n in (
        ("linear", fcn(_DEPTH, _LINEAR, bias_var=0), 2, 8),
        ("ReLU", relu, 5, 20),
    ):
        exact = (1 + noise / n) ** _DEPTH
        add(f"{name}: E K_n^2 / K^2", Rung.of(network, n), np.square, margin * exact, exact, 1)
        _, variance = finite_width(network, examiner.x, progress=False).relative()
        leading_terms.append(
            decide.between(
                f"{name}: finite_width's V / the term in 1/n - 1",
                abs(variance.item() / (noise * _DEPTH) - 1),
                (0, 1e-9),
                "the error of its quadrature",
            )
        )
    dead = 1 - (1 - 2.0**-2) ** _DEPTH
    add(
        "ReLU: P(K_n = 0)",
        Rung.of(relu, 2),
        lambda k: np.where(k == 0, 1.0, 0.0),
        examiner.effort.probability,
        dead,
        0,
    )
    return examiner.run(tests) + Findings(leading_terms)


ONE_INPUT = Claim(
    id="one-input-moments",
    section=sections.EXACT,
    order=215,
    source="widelimit's finite_width",
    statement="On one input and with no biases, the kernel's second moment is (1 + 2/n)^L for a "
    "linear network and (1 + 5/n)^L for ReLU, which is dead with probability 1 - (1 - 2^-n)^L.",
    formula=r"\mathrm{E}\, K_n^2 / K^2 = (1 + 5/n)^L",
    methods=("exact", "statistical"),
    calls=("nngp", "finite_width"),
    examine=_one_input,
)


def _relu_variances(examiner: Examiner) -> Findings:
    """Denoising leaves ReLU's diagonal with no noise, so it is also tested as it is drawn."""
    examiner = examiner.on(inputs(3, 2, count=2))
    network = cnn(_DEPTH)
    theory = finite_width(network, examiner.x, points=2**12, progress=False)
    rung = Rung.of(network, 4)

    def as_drawn(draws: Draws) -> Array:
        return np.diagonal(draws.kernels / theory.kernel, axis1=1, axis2=2)

    def denoised(draws: Draws) -> Array:
        kernels = control_variates.denoised(draws.kernels, draws.surprises)
        return as_drawn(draws._replace(kernels=kernels))

    def test(name: str, ratios: Callable[[Draws], Array], margin: float) -> Test:
        return experiments.mean_test(f"{name}: variance / limit", [rung], ratios, margin, target=1)

    rival = 1 / rung.width
    noisy = test("as drawn", as_drawn, rival / 2)
    noisy = dataclasses.replace(noisy, groups=[experiments.HEAVY_TAILS])
    tests = [
        test("denoised", denoised, 2 * examiner.effort.covariance),
        noisy,
        experiments.against(noisy, "a bias of -1/n", 1 - rival),
    ]
    bias, _ = theory.relative()
    predicted = decide.equal("finite_width's bias", np.abs(np.diag(bias)).max(), "on the diagonal")
    return examiner.run(tests) + Findings([predicted])


RELU_VARIANCES = Claim(
    id="relu-variances-are-unbiased",
    section=sections.EXACT,
    order=220,
    source="widelimit's finite_width",
    statement="ReLU's second moment is linear in the variance, so the kernel's diagonal has no "
    "bias at any width or depth.",
    formula=r"\mathrm{E}\, K_n(x, x) = K(x, x)",
    methods=("exact", "statistical"),
    calls=("finite_width",),
    examine=_relu_variances,
)
