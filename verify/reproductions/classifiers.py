"""The architectures of Novak et al., and how well their GPs classify (Appendix G)."""

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.analysis.propagation import critical_point
from widelimit.kernels.exact import nngp
from widelimit.kernels.inference.cholesky import Triangle
from widelimit.kernels.inference.fit import Noise, fit
from widelimit.kernels.inference.targets import targets_of
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.verify.reproductions.experiment import LabelledInputs, Run, Step

ARCHITECTURES = "FCN", "LCN", "LCN, pooled", "CNN", "CNN, pooled"
MONTE_CARLO_NOISE = 1e-4  # of the mean diagonal (G.2)


class Units(NamedTuple):
    activation: str
    weight_var: float
    bias_var: float


CRITICAL_ERF = Units("erf", 1.7562, 0.1841)  # G.1


def units_at(activation: str, variance: float) -> Units:
    """As G.5 has them: erf at the critical point with that q*, or ReLU with that bias variance."""
    if activation == "relu":
        return Units(activation, 2, variance)
    point = critical_point(activation, variance)
    # Rounded, so that a store's model is the same on every machine.
    return Units(activation, round(point.weight_var, 8), round(point.bias_var, 8))


def network(
    architecture: str,
    depth: int,
    units: Units = CRITICAL_ERF,
    padding: str = "valid",
    readout: nn.Readout | None = None,
) -> Network:
    scales: dict[str, Any] = {"weight_var": units.weight_var, "bias_var": units.bias_var}
    dense = nn.Dense(**scales)
    phi = nn.Activation(units.activation)
    if architecture == "FCN":
        return Network(nn.Flatten(), nn.Repeat(depth, dense, phi), dense)
    kind = nn.Conv if architecture.startswith("CNN") else nn.Local
    if readout is None:
        readout = nn.GlobalAvgPool() if architecture.endswith("pooled") else nn.Flatten()
    return Network(nn.Repeat(depth, kind((3, 3), padding=padding, **scales), phi), readout, dense)


class Kernels(NamedTuple):
    train: Array
    cross: Array  # (test inputs, training inputs)


class Task(NamedTuple):
    train: LabelledInputs
    test: LabelledInputs

    @property
    def targets(self) -> Array:
        return targets_of(self.train.y, len(self.train.y), classify=True).values

    def exact(self, net: Network, run: Run, dtype: str = "float64") -> Kernels:
        name = hashlib.sha256(repr((net, dtype)).encode()).hexdigest()[:16]
        options: dict[str, Any] = {"backend": run.backend, "dtype": dtype}
        options["progress"] = run.tiles is not None

        def store(part: str) -> Path | None:
            return run.tiles / f"{name}-{part}" if run.tiles else None

        return Kernels(
            nngp(net, self.train.x, store=store("train"), **options),
            nngp(net, self.test.x, self.train.x, store=store("cross"), **options),
        )

    def scores(self, outputs: Array) -> Step:
        """For each test image: 100 if it is classified correctly, and its squared error."""
        targets = targets_of(self.train.y, len(self.train.y), classify=True)
        wanted = targets.like(self.test.y, len(outputs), "the test labels").values
        right = wanted[np.arange(len(outputs)), outputs.argmax(axis=1)] > 0
        return {
            "accuracy": np.where(right, 100.0, 0.0),
            "loss": np.square(outputs - wanted).mean(axis=1),
        }

    def gp_scores(self, kernels: Kernels, relative_noise: float) -> Step:
        """A kernel that cannot be solved predicts 0, and so scores as chance does (G.4)."""
        noise = Noise(relative_noise, relative=True)
        eps = float(np.finfo(kernels.train.dtype).eps)
        weights = np.zeros_like(self.targets)
        system = Triangle.of(kernels.train)
        with hardware.algebra(None):
            with contextlib.suppress(InputError):
                weights = fit(system, self.targets, noise, eps, progress=False).weights
            return self.scores(kernels.cross @ weights)


class Split(NamedTuple):
    """Settings are chosen on the validation images, and only what is chosen is scored."""

    train: LabelledInputs
    validation: LabelledInputs
    test: LabelledInputs

    def gp_scores(self, net: Network, run: Run, relative_noises: Sequence[float]) -> Step:
        """The test scores at the noise with the best `validation_accuracy`."""
        held = LabelledInputs(*map(np.concatenate, zip(self.validation, self.test, strict=True)))
        task = Task(self.train, held)
        kernels = task.exact(net, run)
        count = len(self.validation.x)
        tried = []
        for noise in relative_noises:
            scores = task.gp_scores(kernels, noise)
            choice = {
                "relative_noise": np.array(noise),
                "validation_accuracy": scores["accuracy"][:count].mean(),
            }
            tried.append({name: values[count:] for name, values in scores.items()} | choice)
        return max(tried, key=lambda step: float(step["validation_accuracy"]))
