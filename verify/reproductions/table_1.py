"""Table 1 of Novak et al.: the test error of FCN-GP and CNN-GP, by the protocol of Appendix G.5."""

import hashlib
import itertools
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.analysis.propagation import critical_point
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.posterior import conditioned
from widelimit.kernels.inference.selection import select
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.inference.targets import targets_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.verify.reproductions import classifiers
from widelimit.verify.reproductions.classifiers import Units
from widelimit.verify.reproductions.experiment import LabelledInputs

# Percent, from the table.
PUBLISHED = {
    "fashion-mnist": {"fcn": 8.22, "cnn": 7.40},
    "mnist": {"fcn": 1.22, "cnn": 0.88},
    "cifar-10": {"fcn": 41.06, "cnn": 32.86},
}
DTYPES = {"fcn": "float64", "cnn": "float32"}  # of the tiles; a dense kernel costs little in either
_RELATIVE_NOISES = (1e-6, 1e-4, 1e-3, 1e-2)


class Grid(NamedTuple):
    depths: tuple[int, ...]
    variances: tuple[float, ...]  # q* for erf, and the bias variance for ReLU


SHORT = Grid((1, 2, 4, 8), (0.1, 1, 4))
PAPER = Grid((1, 2, 4, 8, 16, 32), (0.1, *range(1, 9)))


def sizes(available: int) -> tuple[int, int]:
    """Training and validation inputs: 45,000 and 5,000 of CIFAR-10, 50,000 and 10,000 of MNIST."""
    held = available // (6 if available == 60_000 else 10)
    return available - held, held


def network(family: str, activation: str, depth: int, variance: float) -> Network:
    units = Units(activation, 2, variance)
    if activation == "erf":
        point = critical_point("erf", variance)
        # Rounded, so that a store's model is the same on every machine.
        units = Units(activation, round(point.weight_var, 8), round(point.bias_var, 8))
    return classifiers.network(family.upper(), depth, units, "same")


def search(
    family: str,
    grid: Grid,
    train: LabelledInputs,
    validation: LabelledInputs,
    backend: str,
    where: Resources,
) -> list[dict[str, Any]]:
    """Every configuration with its validation error, the best first."""
    settings = list(itertools.product(("relu", "erf"), grid.depths, grid.variances))
    selection = select(
        [network(family, *each) for each in settings],
        *train,
        by="validation",
        validation=validation,
        relative_noise=_RELATIVE_NOISES,
        classify=True,
        backend=backend,
        dtype=DTYPES[family],
        scheduler=where.scheduler,
        threads=where.threads,
    )
    names = "activation", "depth", "variance"
    return [
        dict(zip(names, settings[int(trial.settings["net"])], strict=True))
        | {"relative_noise": trial.settings["relative_noise"], "validation_error": trial.error_rate}
        for trial in selection.trials
    ]


def search_key(family: str, grid: Grid, *sets: LabelledInputs) -> str:
    """Names a search by all that it depends on."""
    described = [family, grid, _RELATIVE_NOISES, *(fingerprint(a) for some in sets for a in some)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def evaluate(
    family: str,
    best: dict[str, Any],
    train: LabelledInputs,
    test: LabelledInputs,
    backend: str,
    where: Resources,
) -> dict[str, Any]:
    """The only step that sees the test set."""
    start = time.monotonic()
    count = len(train.x)
    net = network(family, best["activation"], best["depth"], best["variance"])
    if where.store is not None:
        name = f"{family}-{best['activation']}-{best['depth']}-{best['variance']}-{count}"
        where = replace(where, store=Path(where.store) / name)
    targets = targets_of(train.y, count, classify=True)
    noise = Noise.of(None, best["relative_noise"])
    covariance = covariance_of(net, backend, DTYPES[family])
    found = conditioned(covariance, train.x, targets, noise, "auto", where, test.x)
    wrong = int(np.sum(found.predict(test.x, variance=False).labels != test.y))
    return best | {
        "model": net.to_dict(),
        "dtype": DTYPES[family],
        "training_inputs": count,
        "test_inputs": len(test.x),
        "wrong": wrong,
        "jitter": found.jitter,
        "residual": found.residual,
        "seconds": round(time.monotonic() - start, 1),
    }
