"""Reference values that share no code with the package.

First, Gaussian expectations of an expression's text, from mpmath. An activation is held as
g(z) = phi(sd z) exp(-z^2 / 4), in Chebyshev pieces through mpmath's values. Two of those then meet
through Mehler's kernel, whose norm is 1, so errors do not grow.

Then both kernels of networks on sequences and graphs, from their model files: `PlainRecursion`.
"""

import functools
import itertools
import math
import re
from dataclasses import dataclass

import mpmath
import numpy as np
from numpy.polynomial import chebyshev, legendre
from scipy import linalg, special

mp = mpmath.MPContext()
mp.dps = 120

_POINTS = chebyshev.chebpts1(16)
_ENDS = np.array([-1, 1]) * (1 - 2.0**-46)  # a jump may hide between an end and the next point
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_POINTS, len(_POINTS) - 1))
_NODES, _WEIGHTS = legendre.leggauss(18)
_REACH, _MOST_PIECES, _TOLERANCE = 60, 600, 1e-13


class TooHardError(Exception):
    """The referee cannot vouch for a value."""


def _bounded(function):
    def call(a):
        if abs(a) > 1e80:
            raise TooHardError
        return function(a)

    return call


_NAMES = {name: getattr(mp, name) for name in ("mpf", "log", "sqrt", "atan", "asinh", "sign", "pi")}
_NAMES |= {
    name: _bounded(getattr(mp, name))
    for name in ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc")
}
_NAMES |= {"Max": max, "Min": min}
_DEFINITIONS = {
    "relu": "Max(x, 0)",
    "step": "(1 + sign(x))/2",
    "gelu": "x*erfc(-x/sqrt(2))/2",
    "gaussian": "exp(-x**2)",
    "sigmoid": "1/(1 + exp(-x))",
    "softplus": "log(1 + exp(x))",
    "silu": "x*sigmoid(x)",
    "elu": "x if x > 0 else exp(x) - 1",
    "hard_tanh": "Max(-1, Min(x, 1))",
    "mish": "x*tanh(softplus(x))",
}


def function_of(text):
    exact = re.sub(r"\d[\d.]*(e[-+]?\d+)?", r"mpf('\g<0>')", text)
    return eval(f"lambda x: {exact}", _NAMES)


_NAMES |= {name: function_of(text) for name, text in _DEFINITIONS.items()}


def slope_of(phi):
    def slope(x):
        step = abs(x) * mp.mpf("1e-30")
        return (phi(x + step) - phi(x - step)) / (2 * step)

    return slope


def places_in(text):
    """Each b and 1 / a of the parts a*(x - b), where an expression may have narrow detail."""
    parts = re.findall(r"([\d.]+)\*\(x - (-?[\d.]+)\)", text)
    return [(0, 1), *((float(b), 1 / float(a)) for a, b in parts)]


class Amplitude:
    """g, divided by its norm. `mean_square` is E phi^2."""

    def __init__(self, phi, variance, places):
        self._phi, self._sd = phi, mp.sqrt(variance)
        ends = {*range(-12, 13, 3), *range(-_REACH, _REACH + 1, 6)}
        for centre, width in places:
            steps = width * 6.0 ** np.arange(-1, 200) / float(self._sd)
            ends.update(centre / float(self._sd) + np.outer([-1, 0, 1], steps[steps < 2]).ravel())
            ends.update((centre + np.array([-width, 0, width])) / float(self._sd))
        waiting = [*itertools.pairwise(sorted(end for end in ends if abs(end) <= _REACH))]
        pieces = {}
        while waiting:
            if len(pieces) + len(waiting) > _MOST_PIECES:
                raise TooHardError
            pieces |= {piece: self._sampled(*piece) for piece in waiting}
            masses = {piece: mass for piece, (mass, _, _) in pieces.items()}
            total = mp.fsum(masses.values())
            rough = [piece for piece in pieces if pieces[piece][1] > _TOLERANCE * mp.sqrt(total)]
            waiting = []
            for low, high in rough:
                if high - low < 1e-13 * abs(low):
                    if masses[low, high] > 1e-11 * total:
                        raise TooHardError
                    continue
                del pieces[low, high]
                waiting += [(low, (low + high) / 2), ((low + high) / 2, high)]
        kept = sorted(piece for piece in pieces if masses[piece] > 1e-28 * total) or [(0, 1)]
        if max(-kept[0][0], kept[-1][1]) >= _REACH or not total:
            raise TooHardError
        order = sorted(piece for piece in pieces if kept[0] <= piece <= kept[-1])
        self.ends = np.array([order[0][0], *(high for _, high in order)])
        values = [[float(g / mp.sqrt(total)) for g in pieces[piece][2]] for piece in order]
        self._series = _TO_SERIES @ np.transpose(values)
        z, weights = _rule(self.ends)
        square = self(z) ** 2 @ weights
        self._series /= math.sqrt(square)
        self.mean_square = total * square / mp.sqrt(2 * mp.pi)

    def _sampled(self, low, high):
        """Roughly the mass, what the series may miss in the root of that, and the values."""
        z = [mp.mpf(low) + (mp.mpf(high) - low) * (1 + point) / 2 for point in (*_POINTS, *_ENDS)]
        try:
            values = [mp.mpf(self._phi(self._sd * each)) * mp.exp(-(each**2) / 4) for each in z]
        except (ZeroDivisionError, TypeError):
            raise TooHardError from None
        peak = max(map(abs, values)) or mp.mpf(1)
        if not mp.isfinite(peak):
            raise TooHardError
        scaled = np.array([float(value / peak) for value in values])
        series, width = _TO_SERIES @ scaled[:-2], high - low
        missed = np.abs(
            [*series[-3:], *(chebyshev.chebval(_ENDS, series) - scaled[-2:]) / 10]
        ).max()
        mass = peak**2 * np.mean(scaled[:-2] ** 2) * width
        return mass, peak * missed * min(width, 1) ** 0.5, values[:-2]

    def __call__(self, z):
        piece = np.clip(np.searchsorted(self.ends, z) - 1, 0, len(self.ends) - 2)
        low, high = self.ends[piece], self.ends[piece + 1]
        inside = np.clip((2 * z - low - high) / (high - low), -1, 1)
        found = chebyshev.chebval(inside, self._series[:, piece], tensor=False)
        return np.where((self.ends[0] < z) & (z < self.ends[-1]), found, 0)


def _rule(ends):
    half = np.diff(ends)[..., None] / 2
    z = ends[..., :-1, None] + half * (1 + _NODES)
    return z.reshape(*ends.shape[:-1], -1), (half * _WEIGHTS).reshape(*ends.shape[:-1], -1)


def correlation(first, second, c):
    """E[phi(u) phi(v)] over the two norms, for an mpmath correlation c of u and v."""
    gap = max((1 - c) * (1 + c), 0) / (1 + c**2)
    slope, sd = float(2 * c / (1 + c**2)), float(mp.sqrt(2 * gap))
    ends = [first.ends, np.arange(-_REACH, _REACH, 3.0)]
    if sd < 0.7:
        coarse = second.ends[np.append(True, np.diff(second.ends) > sd / 4)]
        ends += [second.ends / slope, *((coarse + k * sd) / slope for k in (-8, -2, 2, 8))]
    z, weights = _rule(np.unique(np.clip(np.concatenate(ends), first.ends[0], first.ends[-1])))
    if not sd:
        return first(z) * second(slope * z) @ weights
    smoothed = np.zeros_like(z)
    for rows in np.array_split(np.arange(len(z)), 1 + len(z) // 64):
        cuts = np.clip((second.ends - slope * z[rows, None]) / sd, -9, 9)
        cuts = cuts[:, (np.abs(cuts) < 9).any(axis=0)]
        even = np.broadcast_to(np.arange(-9, 10, 3.0), (len(rows), 7))
        w, inner = _rule(np.sort(np.hstack([even, cuts])))
        smoothed[rows] = np.vecdot(
            second(slope * z[rows, None] + sd * w), inner * np.exp(-w * w / 2)
        )
    damping = np.exp(-z * z * float(gap) / 4) / float(mp.sqrt(mp.pi * (1 + c**2)))
    return first(z) * damping * smoothed @ weights


def _arc(p, c, q):
    return mp.acos(max(min(c / mp.sqrt(p * q), 1), -1))


def _gelu(p, c, q):
    rest = (1 + p) * (1 + q) - c * c
    last = (c * c + p * q * rest) / ((1 + p) * (1 + q) * mp.sqrt(rest))
    return c / 4 + (c * mp.atan(c / mp.sqrt(rest)) + last) / (2 * mp.pi)


def _relu(p, c, q):
    angle = _arc(p, c, q)
    return (mp.sqrt(p * q) * mp.sin(angle) + (mp.pi - angle) * c) / (2 * mp.pi)


# E[phi(u) phi(v)] at the variances p and q and the covariance c.
MAPS = {
    "relu": _relu,
    "abs": lambda p, c, q: 2 * _relu(p, c, q) + 2 * _relu(p, -c, q),
    "gelu": _gelu,
    "erf": lambda p, c, q: 2 / mp.pi * mp.asin(2 * c / mp.sqrt((1 + 2 * p) * (1 + 2 * q))),
    "sin": lambda p, c, q: mp.exp(-(p + q) / 2) * mp.sinh(c),
    "sign": lambda p, c, q: 1 - 2 / mp.pi * _arc(p, c, q),
}


def deep_kernel(name, x, depth, weight_var, bias_var, *, tangent=False):
    """Of that many dense layers and activations, and a last plain dense layer, on two inputs."""
    step = MAPS[name]

    def slope(p, c, q):
        """Price's theorem, from inside the range of c."""
        change = mp.sqrt(p * q) * mp.mpf("1e-60") * (1 if c > 0 else -1)
        return (step(p, c, q) - step(p, c - change, q)) / change

    def triples(k):
        return [(k[0], k[0], k[0]), tuple(k), (k[2], k[2], k[2])]

    k = np.array([mp.fdot(x[i], x[j]) / x.shape[1] for i, j in ((0, 0), (0, 1), (1, 1))])
    ntk = 0 * k
    for _ in range(depth):
        k = weight_var * k + bias_var
        if tangent:
            ntk = (k + weight_var * ntk) * [slope(*each) for each in triples(k)]
        k = np.array([step(*each) for each in triples(k)])
    return (k + ntk)[[[0, 1], [1, 2]]]


def kernel(phi, x, places):
    """The matrix of E[phi(u) phi(v)] for two input vectors, as mpmath numbers."""
    k = mp.matrix(x.tolist()) * mp.matrix(x.tolist()).T / x.shape[1]
    first = Amplitude(phi, k[0, 0], places)
    second = first if k[1, 1] == k[0, 0] else Amplitude(phi, k[1, 1], places)
    scale = mp.sqrt(first.mean_square * second.mean_square)
    between = scale * correlation(first, second, k[0, 1] / mp.sqrt(k[0, 0] * k[1, 1]))
    return np.array([[first.mean_square, between], [between, second.mean_square]])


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
