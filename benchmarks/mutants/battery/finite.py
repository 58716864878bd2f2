"""Calls that draw finite networks. Each takes a seed."""

from functools import partial

import numpy as np

import widelimit as wl
from benchmarks.mutants.changes import Call, kernel, numbers

from .models import FLAT, MODELS, RELU, SIGNALS, VECTORS, conv, hidden, inputs

_SEEDS = 64
_Y, _NEW = np.sin(VECTORS[:, :2]), inputs(2, 3)
_MAX_POOLING = wl.Network(conv([3]), wl.MaxPool([3], stride=2, padding="same"), *FLAT), SIGNALS
_WIDE_FILTERS = wl.Network(conv([3]), RELU, conv([3]), RELU, *FLAT), inputs(4, 32, 1)


def _accuracy(options):
    return 1e-4 if options.get("dtype") == "float32" else 1e-9


def _moments(outputs, accuracy=1e-9):
    """Of (draws, inputs, outputs): the mean, the covariance of all outputs, the fourth moment."""
    flat = outputs.reshape(len(outputs), -1).astype(float)
    second = flat.T @ flat / len(flat)
    mean = numbers(flat.mean(axis=0), accuracy, np.sqrt(np.diag(second)))
    return [mean, kernel(second, accuracy), numbers((flat**4).mean(axis=0), accuracy)]


def sample(model, seed, **options):
    options = {"width": 6, "draws": 150} | options
    return _moments(wl.sample(*model, seed=seed, **options), _accuracy(options))


def monte_carlo(model, seed, **options):
    options = {"width": 6, "draws": 150} | options
    found, accuracy = wl.monte_carlo(*model, seed=seed, **options), _accuracy(options)
    return [kernel(found.mean, accuracy), kernel(found.stderr, accuracy), numbers(found.draws)]


def random_networks(seed):
    networks = wl.RandomNetworks(hidden("relu"), width=6, draws=300, seed=seed)
    found = wl.posterior(networks, VECTORS, _Y, noise_var=0.1)
    prediction = found.predict(_NEW)
    values = found.log_evidence, prediction.mean, prediction.variance
    return [numbers(each, 1e-6) for each in values]


def posterior_samples(seed):
    found = wl.posterior(hidden("relu"), VECTORS, _Y, noise_var=0.1, backend="numpy")
    return _moments(found.predict(_NEW, covariance=True).sample(500, seed=seed), 1e-6)


def finite_posterior(seed):
    found = wl.finite_posterior(
        hidden("erf", depth=1), VECTORS, _Y, width=6, noise_var=0.5, draws=800, seed=seed
    )
    prediction = found.predict(_NEW)
    values = found.log_evidence, found.log_evidence_stderr, found.effective_size
    values += prediction.mean, prediction.variance, prediction.stderr
    return [numbers(each, 1e-6) for each in values]


_dense, _stride = MODELS["dense"], MODELS["stride"]
_calls = {
    **{f"monte_carlo: {name}": partial(monte_carlo, model) for name, model in MODELS.items()},
    "monte_carlo: max pooling": partial(monte_carlo, _MAX_POOLING),
    "monte_carlo: few draws": partial(monte_carlo, _dense, draws=4),
    "monte_carlo: many draws": partial(monte_carlo, _dense, draws=4000, width=3, threads=2),
    "monte_carlo: float32": partial(monte_carlo, _dense, dtype="float32"),
    "monte_carlo: weight-free": partial(monte_carlo, _stride, width=12, weight_free=True),
    "monte_carlo: weight-free, wide": partial(
        monte_carlo, _WIDE_FILTERS, width=48, draws=8, weight_free=True
    ),
    "monte_carlo: theory": partial(monte_carlo, (_dense[0], VECTORS[:1]), remove_bias="theory"),
    "monte_carlo: extrapolation": partial(monte_carlo, _dense, remove_bias="extrapolation"),
    "sample: outputs": partial(sample, _dense, outputs=2, width=[4, 7]),
    "sample: stride": partial(sample, _stride),
    "sample: float32": partial(sample, _dense, dtype="float32"),
    "sample: weight-free": partial(sample, _dense, width=20, weight_free=True),
    "RandomNetworks": random_networks,
    "Prediction.sample": posterior_samples,
    "finite_posterior": finite_posterior,
}
CALLS = {name: Call(run, _SEEDS) for name, run in _calls.items()}
