"""How an activation phi responds to a Gaussian input u, and to a small change of it.

Draws miss what happens to one unit in a million, though it may carry all of a kernel. So phi is
probed on a grid. The figures are good to a small factor: they choose widths, and enter no estimate.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp

from widelimit.kernels.support.arrays import Array

Function = Callable[[Array], Array]

_REACH = 30  # standard deviations, where the density is 1e-196
_CELLS = 256  # that are searched for steep places, within 8 standard deviations
_PARTS = 4  # into which a cell is split at each step of that search
_CELL_LEVEL = 2  # a cell is as long as SHIFTS[2]
_KURTOSIS = 3  # of the change, which is itself Gaussian

SHIFTS = float(_PARTS) ** -np.arange(23)  # of u, in standard deviations: from 1 to 6e-14


@functools.lru_cache(4096)
def log_moments(function: Function, sd: float) -> Array:
    """log E phi(u)^2 and log E phi(u)^4, for u of that standard deviation."""
    log_sizes, log_weights = _on_nodes(function, sd)
    return np.array([logsumexp(power * log_sizes + log_weights) for power in (2, 4)])


def rarity(function: Function, sd: float) -> float:
    """E phi(u)^4 / (E phi(u)^2)^2, or 1 if phi is 0."""
    log_second, log_fourth = log_moments(function, sd)
    if log_second == -math.inf:
        return 1
    return float(np.exp(log_fourth - 2 * log_second))


@functools.lru_cache(4096)
def tail_probability(function: Function, sd: float, power: int, share: float) -> float:
    """The probability of the largest values of phi(u)^power that make `share` of its mean."""
    log_sizes, log_weights = _on_nodes(function, sd)
    order = np.argsort(-log_sizes, kind="stable")
    parts = np.logaddexp.accumulate((power * log_sizes + log_weights)[order])
    count = np.searchsorted(parts, parts[-1] + math.log(share)) + 1
    return float(np.exp(log_weights[order[:count]]).sum())


def _on_nodes(function: Function, sd: float) -> tuple[Array, Array]:
    """log |phi(u)| and the log weights of a quadrature over u."""
    # The nodes crowd towards 0, where a wide Gaussian sees all of an activation's shape.
    end = math.asinh(1e6 * _REACH)
    nodes = 1e-6 * np.sinh(np.linspace(-end, end, 4096))
    with np.errstate(all="ignore"):
        log_sizes = np.log(abs(function(sd * nodes)))
    return log_sizes, np.log(np.gradient(nodes)) + _log_density(nodes)


@functools.lru_cache(4096)
def log_change_moments(function: Function, sd: float) -> Array:
    """log E d^2 and log E d^4, for the change d in phi(u) as u moves by each of SHIFTS: (2, 23).

    A cell brings what its middle shows, or what its steepest place does if that is more.
    """
    cell = SHIFTS[_CELL_LEVEL]
    middles = cell * (np.arange(_CELLS) - _CELLS / 2 + 1 / math.pi)  # so no end lies on a jump
    log_weights = math.log(cell) + _log_density(middles)
    lengths = SHIFTS[_CELL_LEVEL:, None]
    moments = []
    with np.errstate(all="ignore"):
        halves = SHIFTS[:, None] / 2
        changes = function(sd * (middles + halves)) - function(sd * (middles - halves))
        steepest = _steepest_changes(function, sd, middles - cell / 2)
        for power, log_factor in ((2, 0), (4, math.log(_KURTOSIS))):
            terms = power * np.log(abs(changes)) + log_factor
            # A part that is no shorter than the shift acts as a slope, over its share of the cell.
            slopes = power * np.log(steepest / lengths) + np.log(lengths / cell)
            parts = np.maximum.accumulate(slopes) + power * np.log(lengths)
            terms[_CELL_LEVEL:] = np.maximum(terms[_CELL_LEVEL:], parts)
            moments.append(logsumexp(terms + log_weights, axis=1))
    return np.array(moments)


def _steepest_changes(function: Function, sd: float, starts: Array) -> Array:
    """|Change of phi| over ever shorter parts of each cell, which close in on any jump in it."""
    cells = np.arange(len(starts))
    found = [function(sd * (starts + SHIFTS[_CELL_LEVEL])) - function(sd * starts)]
    for length in SHIFTS[_CELL_LEVEL + 1 :]:
        changes = np.diff(function(sd * (starts[:, None] + length * np.arange(_PARTS + 1))))
        # The odd one out, and not the largest: a jump may go against the slope.
        odd = abs(changes - changes.mean(axis=1, keepdims=True)).argmax(axis=1)
        starts = starts + length * odd
        found.append(changes[cells, odd])
    return np.abs(found)


def _log_density(z: Array) -> Array:
    return np.asarray(-(z**2 + math.log(2 * math.pi)) / 2)
