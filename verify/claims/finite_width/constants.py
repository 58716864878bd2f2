"""The predicted constants of the 1/n bias and variance, against simulation."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from widelimit.kernels.corrections.covariance import activated
from widelimit.kernels.corrections.finite_width import finite_width
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Draws
from widelimit.limits.statistics import rates
from widelimit.verify.claims.finite_width import sections
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.setups import ERF, RELU, cnn, fcn, inputs, inputs_with
from widelimit.verify.engine.statistical_tests import Examiner, Test

_WRONG_BY = 3  # margins


def _cases(examiner: Examiner) -> list[tuple[str, Examiner, Network, nn.Activation, Rung]]:
    """The widths keep the next term, which is about Var(K_n) / K^2 of this one, inside the share of
    the margin that is set aside for it.

    ReLU's bias vanishes as inputs align, so its two are at right angles.
    """
    scale = examiner.widening / examiner.effort.constant
    cases = (
        ("ReLU FCN", inputs_with(np.eye(2)), fcn(3), RELU, 16),
        ("erf CNN", inputs(3, 1, count=2), cnn(2, ERF, padding="same"), ERF, 3),
    )
    found = []
    for name, x, net, phi, width in cases:
        rung = dataclasses.replace(Rung.of(net, round(width * scale)), in_span=True, channels=1)
        found.append((name, examiner.on(x, 1 / len(cases)), net, phi, rung))
    return found


def _with_control(examiner: Examiner, test: Test) -> Findings:
    off = _WRONG_BY * test.margin
    return examiner.run(
        [test, experiments.against(test, f"a prediction {off:.0%} off", test.target + off)]
    )


@dataclass(frozen=True)
class _Deviations:
    """A layer's kernel less its mean given the layer before. That has mean 0 if C is right."""

    activation: nn.Activation

    def __call__(self, features: Array, bias_std: float, z: Array) -> Sequence[Array]:
        features, z = (a.reshape(len(a), -1, a.shape[-1]) for a in (features, z))
        covariance = features @ features.swapaxes(1, 2) + bias_std**2
        y = on_arrays(self.activation.function)(z)
        mean = devices.of(z).asarray(activated(self.activation, devices.on_host(covariance)))
        return [y @ y.swapaxes(1, 2) / y.shape[2] - mean]


def _bias_test(name: str, examiner: Examiner, network: Network, rung: Rung) -> Test:
    theory = finite_width(network, examiner.x, progress=False)
    upper = np.triu_indices(len(examiner.x))

    def error(draws: Draws) -> Array:
        regressors = draws.surprises[(..., *np.triu_indices(draws.surprises.shape[-1]))]
        kernels = control_variates.residuals(
            draws.kernels[(..., *upper)], regressors.reshape(len(regressors), -1)
        )
        bias = rung.width * (kernels - theory.kernel[upper])
        return np.asarray((bias - theory.bias[upper]) / np.abs(theory.bias).max())

    test = experiments.mean_test(
        f"{name}: bias - predicted, over its largest", [rung], error, examiner.effort.constant
    )
    return dataclasses.replace(test, asymptotic=True, groups=[experiments.HEAVY_TAILS])


def _bias(examiner: Examiner) -> Findings:
    findings = Findings()
    for name, own, network, activation, rung in _cases(examiner):
        observed = dataclasses.replace(rung, statistics=_Deviations(activation))
        test = _bias_test(name, own, network, observed)
        findings += own.run([test, experiments.just_past(test)])
    return findings


BIAS = Claim(
    id="finite-width-bias",
    section=sections.EXPANSION,
    order=105,
    source="widelimit's finite_width; Novak et al. 2019, Section 4, leave it open",
    statement="One network's kernel is biased by B/n, where B follows from the second derivatives "
    "of the map C.",
    formula=r"B^{l+1} = J B^l + \frac{1}{2}\, \nabla^2 \mathcal{C} \cdot \mathrm{Cov}\, "
    r"\mathcal{A}(K^l_n)\, n",
    methods=("statistical",),
    calls=("finite_width",),
    examine=_bias,
)


def variance_test(name: str, rung: Rung, predicted: Array, margin: float) -> Test:
    """That each entry of K_n has the variance `predicted`."""
    upper = np.triu_indices(len(predicted))

    def measure(draws: Sequence[Draws]) -> rates.Fit:
        entries = draws[0].kernels[(..., *upper)]
        squares = np.square(entries - entries.mean(axis=0)) * len(entries) / (len(entries) - 1)
        return rates.combine(np.ones(1), [rates.mean(squares / predicted[upper])])

    return Test(
        f"{name}: variance / predicted",
        [rung],
        measure,
        margin,
        target=1,
        groups=[experiments.HEAVY_TAILS],
    )


def _variance(examiner: Examiner) -> Findings:
    findings = Findings()
    for name, own, network, _, rung in _cases(examiner):
        predicted = finite_width(network, own.x, progress=False).variance / rung.width
        findings += _with_control(
            own, variance_test(name, rung, predicted, examiner.effort.constant)
        )
    return findings


VARIANCE = Claim(
    id="finite-width-variance",
    section=sections.EXPANSION,
    order=110,
    source="widelimit's finite_width; Novak et al. 2019, Section 4, give only the rate",
    statement="One network's kernel has the variance V/n, where V sums each layer's own noise W, "
    "carried to the output by the derivatives of the later layers.",
    formula=r"V^{l+1} = J V^l J^T + W^l",
    methods=("statistical",),
    calls=("finite_width",),
    examine=_variance,
)
