"""Gaussian expectations of an expression's text, from mpmath. It shares no code with the package.

An activation is held as g(z) = phi(sd z) exp(-z^2 / 4), in Chebyshev pieces through mpmath's
values. Two of those then meet through Mehler's kernel, whose norm is 1, so errors do not grow.
"""

import functools
import itertools
import math
import re

import mpmath
import numpy as np
from numpy.polynomial import chebyshev, legendre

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


_NAMES = {name: getattr(mp, name) for name in ("log", "sqrt", "atan", "asinh", "sign", "pi")}
_NAMES |= {
    name: _bounded(getattr(mp, name))
    for name in ("exp", "sin", "cos", "tan", "sinh", "cosh", "tanh", "erf", "erfc")
}
_NAMES |= {"Max": max, "Min": min, "mpf": functools.cache(mp.mpf)}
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
        try:
            values = [mp.mpf(self._phi(self._sd * z)) * root for z, root in _points(low, high)]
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


@functools.lru_cache(1024)
def _points(low, high):
    """Each z at which a piece is sampled, with exp(-z^2 / 4)."""
    z = [mp.mpf(low) + (mp.mpf(high) - low) * (1 + point) / 2 for point in (*_POINTS, *_ENDS)]
    return [(each, mp.exp(-(each**2) / 4)) for each in z]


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
