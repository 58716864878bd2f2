"""Run a module's layers on graphs, and on lists of inputs whose pixels differ.

Inputs of one shape make a *group*. All the groups pass a layer before any goes on, since a batch
norm needs them all.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import adjacencies, as_inputs
from widelimit.kernels.support.errors import InputError, shown
from widelimit.limits.pytorch.layers.branching import JoinModule
from widelimit.limits.pytorch.layers.graphs import AggregateModule
from widelimit.limits.pytorch.layers.normalisation import BatchNormModule


class Group(NamedTuple):
    """Some inputs of one shape."""

    indices: Sequence[int]  # among all the inputs
    x: Any  # (count, *pixels, channels)
    adjacency: Any = None  # as `AggregateModule` takes it


def of_list(inputs: Any, like: Any) -> list[Group]:
    """Graphs, arrays or tensors in groups, with the dtype and the device of the tensor `like`."""
    if isinstance(inputs, Graph) or not (len(inputs) and all(map(torch.is_tensor, inputs))):
        inputs = as_inputs(inputs, "x", ragged=True)  # tensors must keep their gradients
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for index, one in enumerate(inputs):
        by_shape.setdefault(tuple(one.shape), []).append(index)

    groups: list[Group] = []
    for indices in by_shape.values():
        x = torch.stack([_features(inputs[index]).to(like) for index in indices])
        matrices = adjacencies(inputs, np.array(indices))
        adjacency = None if matrices is None else _as_tensor(sparse.block_diag(matrices)).to(like)
        groups.append(Group(indices, x, adjacency))
    return groups


def _features(one: Any) -> Any:
    if torch.is_tensor(one):
        return one
    return torch.tensor(np.ascontiguousarray(one.features if isinstance(one, Graph) else one))


def _as_tensor(matrix: Any) -> Any:
    entries = sparse.coo_array(matrix)
    places = np.array([entries.row, entries.col], np.int64)
    tensor = torch.sparse_coo_tensor(places, entries.data, entries.shape, check_invariants=True)
    return tensor.coalesce()


def with_adjacency(x: Any, adjacency: Any) -> Group:
    """A batch (count, nodes, channels), with one adjacency for all its graphs or one for each."""
    if sparse.issparse(adjacency):
        adjacency = _as_tensor(adjacency)
    if not torch.is_tensor(adjacency):
        raise InputError(f"adjacency must be a tensor or a SciPy matrix; got {shown(adjacency)}")
    if x.ndim != 3:
        raise InputError(f"graphs have one pixel axis, but x has shape {tuple(x.shape)}")
    count, nodes, _ = x.shape
    allowed: list[tuple[int, ...]] = [(nodes, nodes)]
    if adjacency.layout == torch.strided:
        allowed.append((count, nodes, nodes))
    if adjacency.shape not in allowed:
        raise InputError(
            f"the adjacency has shape {tuple(adjacency.shape)}, but x has shape {tuple(x.shape)}, "
            f"so it must be ({nodes}, {nodes}), or else dense and ({count}, {nodes}, {nodes}). "
            "Give several sparse graphs as a list of widelimit.Graph"
        )
    return Group(range(count), x, adjacency.to(x))


def through(steps: torch.nn.Sequential, groups: list[Group]) -> list[Group]:
    """The groups, with what these layers give in place of `x`."""
    for step in steps:
        outputs = _outputs(step, groups)
        groups = [group._replace(x=y) for group, y in zip(groups, outputs, strict=True)]
    return groups


def _outputs(step: torch.nn.Module, groups: list[Group]) -> list[Any]:
    if isinstance(step, JoinModule):
        ends = [through(branch, groups) for branch in step.every_branch()]
        return [step.joined([end.x for end in own]) for own in zip(*ends, strict=True)]
    if isinstance(step, AggregateModule):
        return [step(group.x, group.adjacency) for group in groups]
    if isinstance(step, BatchNormModule):
        rows = [group.x.flatten(0, -2) for group in groups]
        parts = step(torch.cat(rows)).split([*map(len, rows)])
        return [part.reshape(group.x.shape) for part, group in zip(parts, groups, strict=True)]
    return [step(group.x) for group in groups]


def as_rows(groups: list[Group]) -> Any:
    """(rows, channels) in the order of the inputs, with a row for each pixel that is left."""
    by_input: dict[int, Any] = {}
    for group in groups:
        by_input.update(zip(group.indices, group.x, strict=True))
    return torch.cat([y.reshape(-1, y.shape[-1]) for _, y in sorted(by_input.items())])
