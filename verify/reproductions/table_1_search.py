"""How Table 1 chooses a model on the validation set, and how clear that choice is."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.inference.criteria import Fitted, Problem
from widelimit.kernels.inference.fit import Noise
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.inference.tiles import Resources
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import hardware
from widelimit.verify.reproductions import table_1
from widelimit.verify.reproductions.experiment import LabelledInputs, Run, Step
from widelimit.verify.reproductions.findings import ERROR_RATE, Measured, contrast

RELATIVE_NOISES = (1e-6, 1e-4, 1e-3, 1e-2)

Trial = dict[str, Any]


class Setting(NamedTuple):
    activation: str
    depth: int
    variance: float


class Search(NamedTuple):
    family: str
    noises: tuple[float, ...]
    train: LabelledInputs
    validation: LabelledInputs

    def key(self, candidates: table_1.Grid | Sequence[Setting]) -> str:
        """Names the search by all that it depends on."""
        hashes = map(fingerprint, (*self.train, *self.validation))
        described = [self.family, candidates, self.noises, *hashes]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]

    def trials(self, settings: Sequence[Setting], run: Run, where: Resources) -> list[Trial]:
        """Every setting at every noise, ranked as `select` ranks them.

        Unlike it, this keeps which images are wrong, so that each trial can be paired with the
        best: `behind` is its excess error.
        """
        where = replace(where, store=None, progress=False)
        data = self.key(())
        keys = [(data, setting) for setting in settings]
        steps = run.each("selection", keys, lambda key: self._scored(key[1], run.backend, where))
        found = [
            (setting._asdict() | {"relative_noise": noise}, wrong.astype(float), distance)
            for (_, setting), step in steps.items()
            for noise, wrong, distance in zip(
                self.noises, step["wrong"], step["distance"], strict=True
            )
        ]
        found.sort(key=lambda each: (each[1].sum(), each[2]))
        best = found[0][1]
        trials = []
        for trial, wrong, _ in found:
            behind = contrast(wrong, best).numbers() if len(wrong) > 1 else None
            trials.append(trial | {"validation_error": float(wrong.mean()), "behind": behind})
        return trials

    def _scored(self, setting: Setting, backend: str, where: Resources) -> Step:
        net = table_1.network(self.family, *setting)
        covariance = covariance_of(net, backend, table_1.DTYPES[self.family])
        problem = Problem.of(covariance, *self.train, "validation", self.validation, classify=True)
        problem.require_memory(1, "choosing", "Choose on fewer")
        with hardware.algebra(where.threads):
            matrices = problem.matrices(covariance, where, lambda _: None)
            means = [
                Fitted(problem, matrices, Noise.of(None, noise), covariance.eps).held_out_mean()
                for noise in self.noises
            ]
        return {
            "wrong": np.array([problem.held_out.misclassified(mean) for mean in means]),
            "distance": np.array([problem.held_out.distance(mean) for mean in means]),
        }


def settings_of(grid: table_1.Grid) -> list[Setting]:
    return [Setting(*each) for each in itertools.product(("relu", "erf"), *grid)]


def by_network(trials: Sequence[Trial]) -> dict[Setting, Trial]:
    """Each network's best trial, the best first."""
    found: dict[Setting, Trial] = {}
    for trial in trials:
        found.setdefault(Setting(*(trial[name] for name in Setting._fields)), trial)
    return found


def clarity(trials: Sequence[Trial], validated: int) -> dict[str, Any] | None:
    """How many other networks the best one does not clearly beat, on so many images.

    The best was picked after the fact, so the error rate is shared by all pairs of trials. None
    stands for a search with no rival, or a stored one that has no paired errors.
    """
    _, *rivals = by_network(trials).values()
    if not rivals or not all(rival.get("behind") for rival in rivals):
        return None
    error_rate = ERROR_RATE / (len(trials) * (len(trials) - 1) / 2)
    tied = 0
    for rival in rivals:
        value, stderr = rival["behind"]["value"], rival["behind"]["stderr"]
        tied += value <= Measured(value, ((stderr**2, validated - 1),)).radius(error_rate)
    return {
        "beyond_noise": not tied,
        "rivals": len(rivals),
        "rivals_within_noise": tied,
        "lead": rivals[0]["behind"],
    }
