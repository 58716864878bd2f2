"""Du et al. 2019: the ten-fold accuracy of an SVM on the graph NTK."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from widelimit.kernels.exact import ntk
from widelimit.kernels.inference.store import fingerprint
from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.model.layers.declaration import Layer
from widelimit.kernels.model.network import Network
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.verify.reproductions import published, svm_folds
from widelimit.verify.reproductions.experiment import Reproduced, Run, Step
from widelimit.verify.reproductions.findings import Measured, contrast
from widelimit.verify.reproductions.published import Comparison, Published


class Row(NamedTuple):
    accuracy: float
    graphs: int
    blocks: tuple[int, ...]  # that the authors' script tries; its `num_layers` is one more


TABLE = {
    "MUTAG": Row(90.0, 188, (1, 3)),
    "PTC": Row(67.9, 344, (9, 11, 13)),
    "PROTEINS": Row(75.6, 1113, (1, 3)),
}
LAYERS = 1, 2, 3  # in a block
CLASSES = 2
COSTS, FULL_COSTS = 25, 120  # values of the SVM's C
_NESTED_COSTS = 7  # each takes 45 more fits


class Model(NamedTuple):
    blocks: int
    layers: int
    normalize: str  # "none" sums a node's neighbours, and "mean" averages them


class GraphTask(NamedTuple):
    graphs: list[Graph]
    y: Array
    folds: Array  # each graph's test fold from 1, or 0 if it is only trained on

    def key(self) -> str:
        """Names the set by its contents, so that runs on different sets can share a store."""
        arrays = as_inputs(self.graphs, "the graphs", ragged=True), self.y, self.folds
        return " ".join(fingerprint(array)[:16] for array in arrays)


class GraphSize(NamedTuple):
    blocks: dict[str, tuple[int, ...]]
    layers: tuple[int, ...]
    costs: int


def network(model: Model, channels: int) -> Network:
    """With jumping knowledge: the output sums the nodes of the input, and of every block."""
    dense = nn.Dense(weight_var=2, bias_var=0)
    block = (
        nn.Aggregate(normalize=model.normalize),
        nn.Repeat(model.layers, nn.Activation("relu"), dense),
    )
    rest: Layer = nn.GlobalSumPool()
    for _ in range(model.blocks):
        rest = nn.Sum([nn.GlobalSumPool()], [*block, rest])
    return Network(nn.Dense(weight_var=channels, bias_var=0), rest)


def reproduce(run: Run, size: GraphSize, tasks: dict[str, GraphTask]) -> Reproduced:
    comparisons = []
    numbers = {}
    nested = []
    for name, task in tasks.items():
        row = TABLE[name]
        grid = itertools.product(size.blocks[name], size.layers, ("none", "mean"))
        models = [Model(*each) for each in grid]
        trials = _trials(run, name, task, models, size.costs)
        tested = task.folds > 0
        best = max(trials, key=lambda trial: trials[trial]["right"].sum())
        right = trials[best]["right"][tested]
        fair = svm_folds.nested([*trials.values()], task.folds)[tested]
        theirs = Published(row.accuracy, row.graphs - row.graphs % svm_folds.FOLDS, CLASSES)
        comparison = Comparison(f"{name}, the best of {len(models)} networks", right, theirs)
        comparisons.append(comparison)
        nested.append(Measured.mean(100.0 * fair))
        numbers[name] = comparison.numbers() | {
            "data": task.key(),
            "chosen": _described(*best),
            "trials": len(trials),
            "nested_accuracy": nested[-1].numbers(),
            "optimism": contrast(100.0 * right, 100.0 * fair).numbers(),
        }
    picture = published.drawn(comparisons, [each.value for each in nested])
    return Reproduced([each.finding(len(TABLE)) for each in comparisons], numbers, picture)


def _trials(
    run: Run, name: str, task: GraphTask, models: Sequence[Model], costs: int
) -> dict[tuple[Model, bool, float], Step]:
    """For each network, its kernel as it is and normalised, and each C."""
    key = task.key()
    channels = task.graphs[0].features.shape[1]

    def kernel(asked: tuple[str, Model]) -> Step:
        return {"values": ntk(network(asked[1], channels), task.graphs, backend=run.backend)}

    kernels = run.each(f"{name}, NTKs", [(key, model) for model in models], kernel)

    def scored(asked: tuple[str, Model, bool, float, bool]) -> Step:
        _, model, normalised, cost, inner = asked
        values = kernels[key, model]["values"]
        lengths = np.sqrt(values.diagonal())
        scaled = values / (np.outer(lengths, lengths) if normalised else values.min())
        return svm_folds.scores(scaled, task.y, task.folds, cost, inner=inner)

    inner = np.linspace(0, costs - 1, _NESTED_COSTS).round()
    every = [
        (key, model, normalised, float(f"{cost:.6g}"), number in inner)
        for number, cost in enumerate(np.logspace(-2, 4, costs))
        for model in models
        for normalised in (True, False)
    ]
    with svm_folds.quietly():
        steps = run.each(f"{name}, SVMs", every, scored, hardware.cores())
    return {asked[1:4]: step for asked, step in steps.items()}


def _described(model: Model, normalised: bool, cost: float) -> dict[str, Any]:
    return model._asdict() | {"normalised_kernel": normalised, "cost": cost}
