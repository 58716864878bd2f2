"""Samplers that have random streams of their own, against the laws that they should follow."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling.monte_carlo import sample
from widelimit.limits.statistics import rates
from widelimit.verify.claims.functions.comparison import diagonal_scale, is_quick, normals
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.claims.functions.sampling import SECTION
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Claim, Findings
from widelimit.verify.engine.statistical_tests import Examiner

_KEYS: dict[str, Any] = {"backend": "numpy", "progress": False}
_PILOT_ERROR = 1.5  # a pilot may underestimate a variance
_MOST_DRAWS = 20_000  # a sampler that needs more is far noisier than it should be


class Law(NamedTuple):
    """`errors(draws, seed)` has a row for each independent draw, and should have mean 0."""

    name: str
    errors: Callable[[int, int], Array]
    margin: float

    def findings(self, examiner: Examiner, error_rate: float) -> Findings:
        pilot = self._rows(decide.FEWEST_DRAWS, examiner.seed_for((self.name, "pilot")))
        each_rate = error_rate / pilot.shape[1]
        needed = pilot.var(axis=0).max() / decide.stderr_needed(self.margin, each_rate) ** 2
        draws = math.ceil(min(_MOST_DRAWS, max(decide.FEWEST_DRAWS, _PILOT_ERROR * needed)))
        errors = self._rows(draws, examiner.seed_for(self.name))
        fit = rates.combine(np.ones(1), [rates.mean(errors)])

        def check(name: str, fit: rates.Fit, rate: float) -> Check:
            found = decide.statistical(name, fit, rate, (-self.margin, self.margin))
            return dataclasses.replace(found, detail=f"{draws:,} draws")

        off = 2 * self.margin
        noisiest = fit.noisiest()
        moved = noisiest._replace(value=noisiest.value + off)
        control = check(f"{self.name}, off by {off:g}", moved, each_rate)
        return Findings([check(self.name, fit, error_rate)], [control])

    def _rows(self, draws: int, seed: int) -> Array:
        return self.errors(draws, seed).reshape(draws, -1)


def _moment_errors(values: Array, covariance: Array) -> Array:
    """Of the means and covariances, for values of shape (draws, inputs, channels)."""
    products = values @ values.swapaxes(1, 2) / values.shape[2]
    means = values.mean(axis=2) / np.sqrt(np.diag(covariance))
    return np.dstack([(products - covariance) / diagonal_scale(covariance), means])


def _weight_free(name: str, x: Array, *layers: nn.Layer, width: int | list[int]) -> Law:
    """With one activation, on the first layer, the covariance is exact at every width."""
    net = Network(*layers)
    covariance = State.of(x).through(layers).nngp

    def errors(draws: int, seed: int) -> Array:
        outputs = sample(net, x, width=width, draws=draws, seed=seed, weight_free=True, **_KEYS)
        return _moment_errors(outputs, covariance)

    return Law(f"weight-free {name}: means and covariances", errors, margin=0.04)


def _float32_normals(draws: int, seed: int) -> Array:
    """A plain dense layer on the input 1 gives its weights."""
    keys: dict[str, Any] = {"width": 1, "outputs": 4096, "dtype": "float32"} | _KEYS
    z = sample(Network(nn.Dense()), [[1]], draws=draws, seed=seed, **keys)[:, 0]
    points = (-3, -2, -1.2, -0.6, -0.2, 0.1, 0.4, 0.9, 1.5, 2.5)
    errors = [(z < point).mean(axis=1) - special.ndtr(point) for point in points]
    # The sampler makes normals in pairs, 32 apart, from 32 streams. Hence these lags.
    for signs in (np.sign(z), np.sign(np.abs(z) - special.ndtri(0.75), dtype=z.dtype)):
        errors += [(signs[:, lag:] * signs[:, :-lag]).mean(axis=1) / 2 for lag in (1, 32, 64)]
    return np.column_stack(errors)


def _posterior_samples() -> Law:
    net = Network(nn.Dense(weight_var=1.7, bias_var=0.13), nn.Activation("relu"))
    found = posterior(net, normals(4, 2), normals(4, 200), noise_var=0.37, **_KEYS)
    prediction = found.predict(normals(3, 2), covariance=True)

    def errors(draws: int, seed: int) -> Array:
        assert prediction.covariance is not None
        deviations = prediction.sample(draws, seed=seed) - prediction.mean
        return _moment_errors(deviations, prediction.covariance)

    return Law("posterior samples: means and covariances", errors, margin=0.03)


def _laws(examiner: Examiner) -> Findings:
    scales: dict[str, Any] = {"weight_var": 1.7, "bias_var": 0.13}
    dense = nn.Dense(**scales)
    relu = nn.Activation("relu")
    conv = nn.Conv((2,), filter_var=[0.3, 0.7], **scales)
    local = nn.Local((2,), **scales)
    readout = nn.Project([0.8, -0.5])
    laws = [
        _weight_free("vectors", normals(3, 5), dense, relu, dense, nn.Residual(dense), width=200),
        _weight_free("signals", normals(2, 2, 3), conv, relu, local, conv, readout, width=200),
        Law("float32 normals: distribution and independence", _float32_normals, margin=0.003),
        _posterior_samples(),
    ]
    if not is_quick(examiner):  # from 128 patches on a compiled routine takes over
        wide = nn.Conv((2, 3), filter_var=[[0.05, 0.2, 0.1], [0.3, 0.12, 0.23]], **scales)
        x = normals(3, 1, 1, 24) + normals(3, 5, 9, 24)
        readout = nn.Project(normals(5, 9))
        laws.append(
            _weight_free("images", x, wide, relu, readout, dense, nn.Residual(dense), width=200)
        )
    return sum(
        (law.findings(examiner, examiner.error_rate / len(laws)) for law in laws), Findings()
    )


LAWS = Claim(
    id="samplers-have-their-laws",
    source="docs/python.md; docs/inference.md",
    statement="Weight-free networks have the covariance of explicit ones, float32 weights are "
    "independent standard normals, and a posterior's samples have its mean and covariance.",
    formula=r"E[f(x) f(x')] = K(x, x'), \quad P(w \leq t) = \Phi(t)",
    methods=("statistical",),
    examine=_laws,
    calls=("sample", "posterior"),
    section=SECTION,
    order=12,
)
