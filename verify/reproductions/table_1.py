"""Table 1 of Novak et al.: the test error of FCN-GP and CNN-GP, by the protocol of Appendix G.5."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.posterior import conditioned
from widelimit.kernels.inference.predicting import Posterior
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.inference.targets import targets_of
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.verify.reproductions import classifiers
from widelimit.verify.reproductions.experiment import LabelledInputs, Run, Step
from widelimit.verify.reproductions.findings import PaperFinding
from widelimit.verify.reproductions.published import Comparison, Published

# Percent, from the table.
PUBLISHED = {
    "fashion-mnist": {"fcn": 8.22, "cnn": 7.40},
    "mnist": {"fcn": 1.22, "cnn": 0.88},
    "cifar-10": {"fcn": 41.06, "cnn": 32.86},
}
DTYPES = {"fcn": "float64", "cnn": "float32"}  # of the tiles; a dense kernel costs little in either
COUNTS = {"fashion-mnist": 50_000, "mnist": 50_000, "cifar-10": 45_000}  # training images
TEST_SET, CLASSES = 10_000, 10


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
    units = classifiers.units_at(activation, variance)
    return classifiers.network(family.upper(), depth, units, "same")


def evaluate(
    family: str,
    best: dict[str, Any],
    train: LabelledInputs,
    validation: LabelledInputs,
    test: LabelledInputs,
    run: Run,
    where: Resources,
) -> dict[str, Any]:
    """The only step that sees the test set."""
    count = len(train.x)
    net = network(family, best["activation"], best["depth"], best["variance"])
    name = f"{family}-{best['activation']}-{best['depth']}-{best['variance']}-{count}"
    if where.store is not None:
        where = replace(where, store=Path(where.store) / name)

    def scored() -> Step:
        start = time.monotonic()
        targets = targets_of(train.y, count, classify=True)
        noise = Noise.of(None, best["relative_noise"])
        covariance = covariance_of(net, run.backend, DTYPES[family])
        test_sets = validation.x, test.x
        found = conditioned(covariance, train.x, targets, noise, "auto", where, test_sets)
        validation_wrong = _mistakes(found, validation, f"{family.upper()}-GP, validation")
        wrong = _mistakes(found, test, f"{family.upper()}-GP, test")
        step = {"wrong": wrong, "validation_wrong": validation_wrong, "jitter": found.jitter}
        if found.residual is not None:
            step["residual"] = found.residual
        step["seconds"] = round(time.monotonic() - start, 1)
        return {key: np.asarray(value) for key, value in step.items()}

    hashes = [fingerprint(array) for some in (train, validation, test) for array in some]
    step = run.remembered(repr((name, best["relative_noise"], hashes)), scored)
    described = {
        "model": net.to_dict(),
        "dtype": DTYPES[family],
        "training_inputs": count,
        "validation_inputs": len(validation.x),
        "test_inputs": len(test.x),
        "residual": None,
    }
    return best | described | {key: value.item() for key, value in step.items()}


def _mistakes(posterior: Posterior, scored: LabelledInputs, name: str) -> int:
    """Printed as soon as they are counted, since the next set may take half an hour."""
    wrong = int(np.sum(posterior.predict(scored.x, variance=False).labels != scored.y))
    print(f"{name}: {wrong:,} wrong of {len(scored.y):,}", file=sys.stderr)
    return wrong


def finding(dataset: str, family: str, result: dict[str, Any]) -> PaperFinding:
    """That the result of `evaluate` is the paper's. The two models share the error rate."""
    theirs = Published(round(100 - PUBLISHED[dataset][family], 2), TEST_SET, CLASSES)
    count, full = result["training_inputs"], COUNTS[dataset]
    untested = "" if count == full else f"trained on {count:,} images, and theirs on {full:,}"
    right = np.arange(result["test_inputs"]) >= result["wrong"]
    return Comparison(f"{family.upper()}-GP's accuracy", right, theirs, untested).finding(
        len(DTYPES)
    )
