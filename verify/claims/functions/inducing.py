"""The inducing-point posterior, against Titsias's formulas on whole matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from widelimit.kernels.inference.posterior import posterior
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.arrays import Array
from widelimit.verify.claims.functions.comparison import Comparison, compared, fact, normals
from widelimit.verify.claims.functions.inference import SECTION, Gaussian
from widelimit.verify.claims.functions.plain_recursion import State
from widelimit.verify.engine.claim import Claim
from widelimit.verify.engine.statistical_tests import Examiner

_SOLVE = 1e-8  # rounding, times the condition numbers here
_NOISE = 0.37
_KEYS: dict[str, Any] = {"backend": "numpy", "progress": False}
_DENSE = nn.Dense(weight_var=1.7, bias_var=0.13)
_RELU = nn.Activation("relu")


def titsias(kernel: Array, y: Array, points: Array, noise_var: float) -> tuple[Gaussian, float]:
    """The posterior with its bound in place of the evidence, and the missed share of the trace.

    `kernel` has the training rows first, and `points` are some of those.
    """
    count, outputs = y.shape
    inner = kernel[np.ix_(points, points)]
    known = kernel[:count, points]
    new = kernel[count:, points]
    sigma = np.linalg.inv(inner + known.T @ known / noise_var)
    mean = new @ sigma @ known.T @ y / noise_var
    covariance = kernel[count:, count:] - new @ (np.linalg.inv(inner) - sigma) @ new.T

    nystrom = known @ np.linalg.solve(inner, known.T)
    trace = kernel[:count, :count].trace()
    missed = trace - nystrom.trace()
    bound = Gaussian.given(nystrom, y, noise_var).log_evidence - outputs * missed / (2 * noise_var)
    return Gaussian(mean, covariance, bound), missed / trace


def _against(
    what: str, found: Posterior, new: Array, true: Gaussian, missed: float
) -> Iterator[Comparison]:
    apart = found.predict(new)
    jointly = found.predict(new, covariance=True)
    means = [np.reshape(each.mean, true.mean.shape) for each in (apart, jointly)]
    yield Comparison(f"{what}: mean", means, [true.mean] * 2, _SOLVE)
    yield Comparison(f"{what}: variance", apart.variance, np.diag(true.covariance), _SOLVE)
    yield Comparison(f"{what}: covariance", jointly.covariance, true.covariance, _SOLVE)
    yield Comparison(f"{what}: bound", found.evidence_bound, true.log_evidence, _SOLVE)
    yield Comparison(f"{what}: missed trace", found.missed_trace, missed, _SOLVE, scale=1)


def _rows(found: Posterior) -> Array:
    return np.asarray(found.inducing_rows)


def _some_points() -> Iterator[Comparison]:
    net = Network(_DENSE, _RELU, _DENSE, _RELU, nn.Dropout(0.1), _DENSE)
    both = normals(44, 3)
    x, new = both[:40], both[40:]
    y = normals(40, 2) * [0.3, 7]
    kernel = State.of(both).through(net.layers).nngp
    exact = Gaussian.given(kernel, y, _NOISE)
    bounds = []
    for count in (1, 9, 25):
        found = posterior(net, x, y, noise_var=_NOISE, inducing=count, **_KEYS)
        yield Comparison(f"{count} points: how many", len(set(_rows(found))), count)
        yield from _against(
            f"{count} points", found, new, *titsias(kernel, y, _rows(found), _NOISE)
        )
        bounds.append(found.evidence_bound)
    rising = np.diff(np.array([*bounds, exact.log_evidence], float)) > 0
    yield fact("the bound rises towards the evidence", rising.all())
    is_plain = found.log_evidence is None and repr(found).startswith("Approximate")
    yield fact("it claims no evidence, and says that it is approximate", is_plain)

    found = posterior(net, x, y, noise_var=_NOISE, inducing=40, **_KEYS)
    yield from _against("every input, against the exact posterior", found, new, exact, 0)


def _some_pixels() -> Iterator[Comparison]:
    """Two of every three pixels have a label, and the points end within an input."""
    both = normals(7, 6, 2)
    conv = nn.Conv((3,), weight_var=1.9, bias_var=0.07)
    layers = conv, _RELU, conv
    labelled = np.flatnonzero(np.arange(30) % 3)
    rows = [*labelled, *range(30, 42)]
    kernel = State.of(both).through(layers).nngp[np.ix_(rows, rows)]
    y = normals(20, 1)
    net = Network(*layers, nn.KeepPixels())
    found = posterior(net, both[:5], y, labelled=labelled, relative_noise=0.2, inducing=7, **_KEYS)
    points = np.flatnonzero(np.isin(labelled, _rows(found)))
    true = titsias(kernel, y, points, 0.2 * np.diag(kernel)[:20].mean())
    yield from _against("labelled pixels, with relative noise", found, both[5:], *true)


def _low_rank(count: int) -> Iterator[Comparison]:
    """A linear network has 4 weights. Its K_mm is singular, and its points miss nothing."""
    x, new, y = normals(count, 4), normals(3, 4), normals(count, 1)
    precision = 4 * np.eye(4) + x.T @ x / _NOISE
    weights = np.linalg.solve(precision, x.T @ y / _NOISE)
    misfit = np.vdot(y, y - x @ weights) / _NOISE
    volume = np.linalg.slogdet(precision / 4)[1] + count * np.log(2 * np.pi * _NOISE)
    true = Gaussian(new @ weights, new @ np.linalg.solve(precision, new.T), -(misfit + volume) / 2)
    found = posterior(Network(nn.Dense()), x, y, noise_var=_NOISE, inducing=30, **_KEYS)
    yield from _against(f"{count:,} inputs of rank 4", found, new, true, 0)


@compared
def _inducing(_: Examiner) -> Iterator[Comparison]:
    yield from _some_points()
    yield from _some_pixels()
    yield from _low_rank(5000)  # several blocks


INDUCING = Claim(
    id="inducing-posterior-matches-titsias",
    source="Titsias 2009; docs/inference.md",
    statement="On inducing points, a posterior's mean, covariance, bound and missed trace are "
    "those of the variational formulas on whole matrices. The bound rises with the points, and "
    "with all of them the posterior is the exact one.",
    formula=r"\log N(y | 0, Q + \sigma^2 I) - \mathrm{tr}(K - Q) / 2\sigma^2 \leq \log p(y)",
    methods=("exact",),
    examine=_inducing,
    calls=("posterior",),
    section=SECTION,
    order=24,
)
