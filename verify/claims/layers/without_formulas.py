"""Batch norm and attention with sqrt scaling, against Gaussian integrals for a single layer.

Neither has an exact kernel, so nothing here comes from `kernels/`.
"""

import functools
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e
from scipy import integrate, special

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import monte_carlo
from widelimit.limits.statistics.rates import Fit
from widelimit.verify.claims.layers import by_extrapolation
from widelimit.verify.claims.layers.by_extrapolation import Kernels, Problem
from widelimit.verify.engine import decide, experiments
from widelimit.verify.engine.claim import Claim, Findings
from widelimit.verify.engine.setups import dense
from widelimit.verify.engine.statistical_tests import Examiner

_claim = functools.partial(
    Claim, section="Layers and readouts", formula="", methods=("statistical",), order=0
)

# Of three sequences. With so many tokens, 1 / their spread has enough moments for an interval.
_LENGTHS = 4, 8, 4
_CHANNELS = 24
_WIDTH, _PILOT_DRAWS = 64, 256
_DRAWS_IN_A_SECOND = 1000  # of the budget, for each kernel
_PILOT_ERROR = 1.25  # a pilot may underestimate a variance
_OFF_BY = 1.75  # margins, in a control
_SCORE_VAR, _WEIGHT_VAR = 2.0, 1.7
_HEADS = 8  # each has scores of its own, so more of them leave less noise
_NODES = 96


def batch_norm_kernels(covariance: Array) -> Kernels:
    """For z ~ N(0, covariance) and y = z standardised: E y y^T, and that plus E dy dy^T.

    The change dz has the law of z. In the eigenvectors of the centred covariance, y is
    sqrt(count) u / |u| for independent u[i], and |u|^-2k is the integral over t of
    t^(k - 1) exp(-t |u|^2) / (k - 1)!, under which u is still Gaussian.
    """
    count = len(covariance)
    centring = np.eye(count) - 1 / count
    values, vectors = np.linalg.eigh(centring @ covariance @ centring)

    def integrands(t: float) -> Array:
        tilted = values / (1 + 2 * t * values)
        of_changes = values * (1 - 2 * t * tilted + (t * tilted) ** 2)
        of_changes += t**2 / 2 * tilted * (values @ tilted)
        return np.asarray(np.array([tilted, of_changes]) / np.sqrt(1 + 2 * t * values).prod())

    kernel, changes = count * integrate.quad_vec(integrands, 0, np.inf, epsrel=1e-9)[0]
    return (vectors * kernel) @ vectors.T, (vectors * (kernel + changes)) @ vectors.T


def _batch_norm(lab: Examiner) -> Findings:
    """With one hidden layer there is no bias at any width."""
    tokens = np.cos(np.arange(sum(_LENGTHS) * _CHANNELS) ** 2).reshape(-1, _CHANNELS)
    tokens[: _LENGTHS[0]] += 0.5  # so that no sequence has the statistics of them all
    x = np.split(tokens, np.cumsum(_LENGTHS)[:-1])
    network = Network(dense(weight_var=3), nn.BatchNorm(), nn.KeepPixels(), nn.Dense())
    limits = batch_norm_kernels(3 * tokens @ tokens.T / _CHANNELS)  # the bias is centred away

    findings = Findings()
    margin = lab.effort.covariance
    for kernel, limit in zip(("nngp", "ntk"), limits, strict=True):
        rate = lab.error_rate / len(limits)
        errors = functools.partial(_errors, lab, network, x, kernel, limit)
        pilot = errors("pilot", _PILOT_DRAWS)
        needed = decide.stderr_needed((_OFF_BY - 1) * margin, rate / len(pilot.value))
        draws = int(_PILOT_DRAWS * _PILOT_ERROR * max(pilot.stderr.max() / needed, 1) ** 2)
        draws = min(draws, int(_DRAWS_IN_A_SECOND * lab.effort.budget))
        fit = errors("sample", draws)
        name = f"monte_carlo's {kernel} - the integral, on {draws:,} networks of width {_WIDTH}"
        findings.evidence.append(decide.statistical(name, fit, rate, (-margin, margin)))
        wrong = (_OFF_BY - 1) * margin, (_OFF_BY + 1) * margin
        name = f"its noisiest entry {_OFF_BY * margin:.2%} off"
        findings.controls.append(decide.statistical(name, fit.noisiest(), rate, wrong))
    return findings


def _errors(
    lab: Examiner, network: Network, x: Any, kernel: str, limit: Array, stream: str, draws: int
) -> Fit:
    keys: dict[str, Any] = {"kernel": kernel, "backend": lab.backend, "progress": False}
    seed = lab.seed_for((kernel, stream))
    found = monte_carlo(network, x, width=_WIDTH, draws=draws, seed=seed, **keys)
    errors, stderrs = experiments.relative(np.array([found.mean - limit, found.stderr]), limit)
    return Fit(errors, stderrs[None] ** 2)


BATCH_NORM = _claim(
    id="layer-batch-norm",
    source="widelimit's model files",
    statement="On sequences of several lengths, `monte_carlo` gives a layer with `batch_norm` the "
    "NNGP and the NTK that Gaussian integrals over the whole batch give.",
    calls=("monte_carlo",),
    examine=_batch_norm,
)


def sqrt_attention_kernels(x: Array, score_var: float, *, causal: bool) -> Kernels:
    """Of attention on inputs of two tokens, with values of variance 1, at each token.

    A token gets v[1] + sigmoid(d) (v[0] - v[1]), where d is the difference of its two scores. In
    a wide head those are Gaussian, with the covariance of the queries times that of the keys'
    differences (Hron et al. 2020). The queries and the keys each change d with that covariance.
    """
    tokens, seconds, gaps = (
        rows.reshape(-1, x.shape[2]) / np.sqrt(x.shape[2])
        for rows in (x, x[:, [1, 1]], x[:, [0, 0]] - x[:, [1, 1]])
    )
    of_gaps = gaps @ gaps.T
    of_scores = score_var**2 * (tokens @ tokens.T) * of_gaps
    nodes, weights = hermite_e.hermegauss(_NODES)
    weights /= weights.sum()

    sds = np.sqrt(np.diag(of_scores))
    correlations = (of_scores / np.outer(sds, sds))[..., None, None]
    others = correlations * nodes[:, None] + np.sqrt(np.maximum(1 - correlations**2, 0)) * nodes
    left = special.expit(sds[:, None, None, None] * nodes[:, None]) + np.zeros_like(others)
    right = special.expit(sds[:, None, None] * others)
    if causal:  # a first token reads only itself
        left[::2] = right[:, ::2] = 1

    def mean(values: Array) -> Array:
        return np.asarray(values @ weights @ weights)

    kernel = seconds @ seconds.T + mean(left * right) * of_gaps
    kernel += mean(left) * (gaps @ seconds.T) + mean(right) * (seconds @ gaps.T)
    slopes = mean(left * (1 - left) * right * (1 - right))
    return kernel, kernel + 2 * slopes * of_scores * of_gaps


def _sqrt_attention(lab: Examiner) -> Findings:
    x = by_extrapolation.inputs((2,), (2,))

    def limits(score_var: float, causal: bool) -> Kernels:
        kernel, tangent = sqrt_attention_kernels(x, score_var, causal=causal)
        return _WEIGHT_VAR * kernel, _WEIGHT_VAR * (kernel + tangent)  # with the final layer's

    problems = []
    for causal in [True] if lab.effort.name == "quick" else [False, True]:
        layer = nn.Attention(
            score_var=_SCORE_VAR,
            weight_var=_WEIGHT_VAR,
            causal=causal,
            scaling="sqrt",
            heads=_HEADS,
        )
        network = Network(layer, nn.KeepPixels(), nn.Dense())
        rivals = {"with scores that vanish in the limit": limits(1e-9, causal)}
        name = "causal attention" if causal else "attention"
        problems.append(Problem(name, network, x, limits(_SCORE_VAR, causal), rivals))
    return by_extrapolation.held(lab, problems)


SQRT_ATTENTION = _claim(
    id="sqrt-attention",
    source="Hron et al. 2020; widelimit's model files",
    statement="With `sqrt` scaling, the mean NNGP kernel and NTK of finite `attention` tend to "
    "those of Gaussian scores.",
    examine=_sqrt_attention,
)
