"""Both kernels of networks on sequences and graphs, sharing no code with the package."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

# A value of a network has a row for each pixel of each input, and is one of these four.


@dataclass(eq=False)
class _Data:
    features: np.ndarray


@dataclass(eq=False)
class _Weighted:
    """A Gaussian matrix times the source. Those of one `identity` have the same matrix."""

    source: object
    identity: object
    variance: float
    trained: bool


@dataclass(eq=False)
class _Linear:
    """The sum of matrix @ value."""

    terms: list


@dataclass(eq=False)
class _Activated:
    source: object
    name: str


@functools.lru_cache(2**16)
def _moments(u, v):
    """E[u v'] and the same for the responses to a change of the weights, stacked. Or 0."""
    if isinstance(u, _Linear):
        found = [(matrix, _moments(value, v)) for matrix, value in u.terms]
        return sum(matrix @ each for matrix, each in found if np.ndim(each))
    if isinstance(v, _Linear) or (isinstance(v, _Activated) and not isinstance(u, _Activated)):
        turned = _moments(v, u)
        return turned.swapaxes(1, 2) if np.ndim(turned) else 0
    if isinstance(u, _Activated):
        return _after_activation(u, v)
    if isinstance(u, _Data) and isinstance(v, _Data):
        products = u.features @ v.features.T / u.features.shape[1]
        return np.array([products, 0 * products])
    if isinstance(u, _Data) or isinstance(v, _Data) or u.identity != v.identity:
        return 0
    before = _moments(u.source, v.source)
    if not np.ndim(before):
        return 0
    kernel, tangent = u.variance * before
    return np.array([kernel, tangent + kernel if u.trained else tangent])


def _variances(value):
    return np.maximum(np.diag(_moments(value, value)[0]), 0)


def _mean_slope(value):
    q = _variances(value.source)
    return np.full_like(q, 0.5) if value.name == "relu" else 2 / np.sqrt(np.pi * (1 + 2 * q))


def _after_activation(u, v):
    if not isinstance(v, _Activated):  # Stein's lemma
        before = _moments(u.source, v)
        return _mean_slope(u)[:, None] * before if np.ndim(before) else 0
    p, q = _variances(u.source)[:, None], _variances(v.source)
    c, tangent = _moments(u.source, v.source) + np.zeros((2, len(p), len(q)))
    if u.name != v.name:  # erf is odd, and the odd part of ReLU is linear
        return np.outer(_mean_slope(u), _mean_slope(v)) * np.array([c, tangent])
    if u.name == "erf":
        spread = (1 + 2 * p) * (1 + 2 * q)
        slopes = 4 / np.pi / np.sqrt(spread - 4 * c**2)
        return np.array([2 / np.pi * np.arcsin(2 * c / np.sqrt(spread)), slopes * tangent])
    sine = np.sqrt(np.maximum(p * q - c**2, 0))
    slopes = (np.pi - np.arctan2(sine, c)) / (2 * np.pi)
    return np.array([sine / (2 * np.pi) + slopes * c, slopes * tangent])


def _inverse(values):
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


class PlainRecursion:
    """Dense matrices over all the pixels of all the inputs, which have one pixel axis.

    It takes each input's features and, of graphs, each one's dense adjacency. Its activations are
    ReLU and erf. A recurrent layer is written out step by step.
    """

    def __init__(self, features, adjacencies=None):
        self._adjacencies = adjacencies
        self._input = _Data(np.concatenate(features))
        self._lengths = [len(each) for each in features]

    def kernels(self, tables):
        """The NNGP kernel and the NTK, stacked."""
        output, _ = self._chain(tables, self._input, self._lengths, None)
        return _moments(output, output)

    def _chain(self, tables, z, lengths, place):
        """Within a tied repeat, `place` names these layers alike in every pass."""
        for number, table in enumerate(tables):
            z, lengths = self._layer(table, z, lengths, place and (place, number))
            _moments(z, z)  # now, so that the recursion stays shallow
        return z, lengths

    def _layer(self, table, z, lengths, place):
        kind = table["type"]
        identity = table.get("tie") or place or object()
        trained = table.get("trainable", True)
        each_row = np.eye(sum(lengths))

        def weighted(source, part, variance):
            return _Weighted(source, (identity, part), variance, trained)

        def bias(rows):
            return np.eye(rows), weighted(_Data(np.ones((rows, 1))), "bias", table["bias_var"])

        def by_input(matrices):
            return _Linear([(linalg.block_diag(*matrices), z)])

        match kind:
            case "relu" | "erf":
                return _Activated(z, kind), lengths
            case "dense":
                product = each_row, weighted(z, "matrix", table["weight_var"])
                return _Linear([product, bias(len(each_row))]), lengths
            case "conv":
                taps = [_taps(table, length) for length in lengths]
                lengths = [each.shape[1] for each in taps]
                shares = table.get("filter_var") or [1 / len(taps[0])] * len(taps[0])
                terms = [bias(sum(lengths))]
                for at, share in enumerate(shares):
                    read = by_input([each[at] for each in taps])
                    terms.append((terms[0][0], weighted(read, at, share * table["weight_var"])))
                return _Linear(terms), lengths
            case "layer_norm":
                return _Linear([(np.diag(_inverse(np.sqrt(_variances(z)))), z)]), lengths
            case "attention":
                allowed = linalg.block_diag(*(np.ones((n, n)) for n in lengths))
                if table["causal"]:
                    allowed = np.tril(allowed)
                scores = np.where(allowed, table["score_var"] * _moments(z, z)[0], -np.inf)
                values = weighted(z, "values", table["weight_var"])
                return _Linear([(special.softmax(scores, axis=1), values)]), lengths
            case "position_embedding":
                longest = 64  # one-hot positions, whose mean square is 1
                positions = np.concatenate([np.eye(n, longest) for n in lengths]) * longest**0.5
                vectors = weighted(_Data(positions), "vectors", table["embedding_var"])
                return _Linear([(each_row, z), (each_row, vectors)]), lengths
            case "recurrent":
                states = []
                same = np.eye(len(lengths))
                for step in range(max(lengths)):
                    pick = linalg.block_diag(*(np.eye(1, n, step) for n in lengths))
                    driven = weighted(_Linear([(pick, z)]), "input", table["input_var"])
                    terms = [(same, driven), bias(len(lengths))]
                    if states:
                        terms.append((same, weighted(states[-1][1], "state", table["state_var"])))
                    states.append((pick.T, _Activated(_Linear(terms), table["activation"])))
                return _Linear(states), lengths
            case "aggregate":
                return by_input([_neighbours(table, each) for each in self._adjacencies]), lengths
            case "residual" | "sum":
                branches = table.get("branches") or [table["layers"], table.get("shortcut", [])]
                ends = [
                    self._chain(branch, z, lengths, place and (place, "branch", number))
                    for number, branch in enumerate(branches)
                ]
                lengths = ends[0][1]
                return _Linear([(np.eye(sum(lengths)), end) for end, _ in ends]), lengths
            case "repeat":
                own = object()
                for time in range(table["times"]):
                    within = place and (place, time)
                    if table.get("tied"):
                        within = place or own
                    z, lengths = self._chain(table["layers"], z, lengths, within)
                return z, lengths
            case "keep_pixels":
                return z, [1] * len(each_row)
        return by_input([_READOUTS[kind](n) for n in lengths]), [1] * len(lengths)


_READOUTS = {
    "last_step": lambda n: np.eye(1, n, n - 1),
    "global_sum_pool": lambda n: np.ones((1, n)),
    "global_avg_pool": lambda n: np.ones((1, n)) / n,
}


def _taps(table, length):
    """(filter positions, outputs, length): 1 where a position reads a pixel, as in JAX."""
    (size,), (stride,), (dilation,) = table["filter"], table["stride"], table["dilation"]
    extent = (size - 1) * dilation + 1
    outputs, before = (length - extent) // stride + 1, 0
    if table["padding"] != "valid":
        outputs = math.ceil(length / stride)
        before = max((outputs - 1) * stride + extent - length, 0) // 2
    read = np.add.outer(dilation * np.arange(size), stride * np.arange(outputs)) - before
    if table["padding"] == "circular":
        read %= length
    return (read[..., None] == np.arange(length)).astype(float)


def _neighbours(table, adjacency):
    if table["self_loops"]:
        adjacency = adjacency + np.eye(len(adjacency))
    inverse = _inverse(adjacency.sum(axis=1))
    if table["normalize"] == "mean":
        return inverse[:, None] * adjacency
    if table["normalize"] == "symmetric":
        return np.sqrt(np.outer(inverse, inverse)) * adjacency
    return adjacency
