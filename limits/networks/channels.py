"""How many channels each hidden layer of a finite network makes.

A hidden layer makes one width of channels, unless a join needs another number. A branch is *free*
if its own weights make all the channels that leave it, and is then scaled to fit the others. If
every branch is free, a sum or a product takes the widest, and a concat with shares keeps its total.
Layers that share weights have the same widths, and attention has a whole number in each head.

The kernels state this rule too. Here it is worked out again from the layers, so that a mistake in
either place shows as a disagreement.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, every_layer, unrolled
from widelimit.kernels.support.errors import InputError, shown, whole_number

MAX_WIDTH = 2**31
_WIDTHS_TRIED = 1024  # above the one asked for, if rounding cannot keep joined branches equal
_LARGEST_DENOMINATOR = 10**12  # of a share, so that 0.1 is a tenth

Width: TypeAlias = int | Sequence[int]
# A sum of hidden layers' widths: the coefficient of each, by its number in the order of running.
_Terms: TypeAlias = Mapping[int, Any]


def ends_in_dense(network: Network) -> bool:
    """Whether the last layer is dense, so that its width is the number of outputs.

    One that shares its weights with a hidden layer is as wide as that, and counts as hidden too.
    """
    last = unrolled(network)[-1].layer
    if not isinstance(last, nn.Dense):
        return False
    return last.tied_to is None or last.tied_to not in shared_ties(network)


def shared_ties(network: Network) -> frozenset[str]:
    """The ties that more than one layer has."""
    uses = Counter(layer.tied_to for layer in every_layer(network))
    return frozenset(name for name, count in uses.items() if name is not None and count > 1)


def hidden_layers(network: Network) -> int:
    """How many layers take a width: all that have weights, except a dense layer at the very end."""
    return len(_layout(network).relative)


def hidden_widths(network: Network, width: Width) -> list[int]:
    """n_l, the number of channels that each hidden layer l makes, in the order in which they run.

    Args:
        network: Its branches run in turn, so those of branch 1 come before those of branch 2.
        width: One number n, or every n_l. From one number, n_l is the layer's multiple of n,
            rounded so that the branches of sums and products stay equal. Where no rounding does,
            as when an odd n must be halved or split into two heads, the next n that allows it is
            used.

    Returns:
        A list that is itself a valid `width`.

    Raises:
        InputError: If a list makes the branches of a sum or a product differ, or layers that share
            weights, or gives a concat other proportions than it has in the limit.

    Examples:
        >>> from widelimit import Concat, Dense, Network, Sum
        >>> hidden_widths(Network(Dense(), Sum(Concat([], Dense()), Dense()), Dense()), 8)
        [8, 8, 16]
    """
    layout = _layout(network)
    if isinstance(width, np.ndarray):
        width = width.tolist()
    if not isinstance(width, list | tuple | range):
        return layout.rounded(whole_number("width", width, most=MAX_WIDTH))
    if len(width) != len(layout.relative):
        raise InputError(
            f"width must be one number, or one for each of the {len(layout.relative)} hidden "
            f"layers (those with weights, except a final dense layer); got {shown(width)}"
        )
    widths = [whole_number("width", each, most=MAX_WIDTH) for each in width]
    layout.check(widths)
    return widths


def width_multiples(network: Network) -> list[Fraction]:
    """n_l / n for each hidden layer l, before any rounding."""
    return list(_layout(network).relative)


def width_step(network: Network) -> int:
    """The least width at which no layer's channels are rounded. Nor are they at its multiples."""
    denominators = (multiple.denominator for multiple in _layout(network).relative)
    return math.lcm(head_step(network), *denominators)


def head_step(network: Network) -> int:
    """The least width at which every head of attention has a whole number of channels."""
    layout = _layout(network)
    in_a_head = [layout.relative[layer] / heads for layer, (_, heads) in layout.heads.items()]
    return math.lcm(*(multiple.denominator for multiple in in_a_head))


def rounded_concat(network: Network, widths: Sequence[int]) -> str | None:
    """The label of the first concat whose proportions at `widths` are not exactly the limit's."""
    layout = _layout(network)
    for join in layout.joins:
        if join.is_concat and join.shares_at(widths) != join.shares_at(layout.relative):
            return join.label
    return None


def _total(terms: _Terms, widths: Any) -> Any:
    return sum(times * widths[layer] for layer, times in terms.items())


class _Channels(NamedTuple):
    """Those at some point of the network. Before any weights, both fields are empty."""

    number: _Terms
    makers: frozenset[int]  # the layers that they come from, through any branch


class _Meeting(NamedTuple):
    """A join, and the number of channels that each branch brings to it."""

    label: str
    is_concat: bool
    counts: list[_Terms]

    def shares_at(self, widths: Sequence[Any]) -> list[Fraction]:
        totals = [_total(count, widths) for count in self.counts]
        return [Fraction(total, sum(totals)) for total in totals]


class _Use(NamedTuple):
    """A layer with a tie, and the channels that it reads and gives."""

    label: str
    reads: _Terms
    gives: _Terms


class _Layout:
    """The hidden layers' multiples of the width, and the equations that the joins impose."""

    def __init__(self, hidden: Sequence[Labelled]) -> None:
        self.relative: list[Fraction] = []
        self.joins: list[_Meeting] = []
        self.heads: dict[int, tuple[str, int]] = {}  # by the number of an attention layer
        self._uses: dict[str, list[_Use]] = {}  # by the name of a tie
        self._through(hidden, _Channels({}, frozenset()))

        # Widths that are not rounded, but follow from those that are.
        self._tied: dict[int, _Terms] = {}
        self._used: set[int] = set()  # by them
        for join in self.joins:
            if not join.is_concat:
                for count in join.counts[1:]:
                    self._equate(count, join.counts[0])
        for first, *others in self._uses.values():
            for other in others:
                self._equate(other.reads, first.reads)
                self._equate(other.gives, first.gives)

    def _through(self, layers: Sequence[Labelled], channels: _Channels) -> _Channels:
        for labelled in layers:
            label, layer, branches = labelled
            reads = channels.number
            if branches:
                channels = self._joined(labelled, channels)
            elif layer.has_weights:
                number = len(self.relative)
                self.relative.append(Fraction(1))
                channels = _Channels({number: 1}, frozenset([number]))
                if isinstance(layer, nn.Attention):
                    self.heads[number] = label, layer.heads
            if layer.tied_to is not None:
                self._uses.setdefault(layer.tied_to, []).append(_Use(label, reads, channels.number))
        return channels

    def _joined(self, labelled: Labelled, fork: _Channels) -> _Channels:
        label, layer, branches = labelled
        first_inside = len(self.relative)
        ends = [self._through(branch, fork) for branch in branches]
        makers = frozenset().union(*(end.makers for end in ends))
        if not makers:  # copies of the input, whose channels no width changes
            return fork

        counts = [end.number for end in ends]
        self.joins.append(_Meeting(label, isinstance(layer, nn.Concat), counts))
        if not isinstance(layer, nn.Concat):
            self._fit(ends, [Fraction(1)] * len(ends), first_inside, keep_total=False)
            return _Channels(counts[0], makers)
        if layer.shares is not None:
            whole = sum(map(Fraction, layer.shares))
            shares = [Fraction(share) / whole for share in layer.shares]
            shares = [share.limit_denominator(_LARGEST_DENOMINATOR) for share in shares]
            self._fit(ends, shares, first_inside, keep_total=True)
        side_by_side: Counter[int] = Counter()
        for count in counts:
            side_by_side.update(count)
        return _Channels(side_by_side, makers)

    def _fit(
        self, ends: list[_Channels], shares: list[Fraction], first_inside: int, keep_total: bool
    ) -> None:
        """Scale the free branches, so that each branch has its share of the join's channels."""
        sizes = [_total(end.number, self.relative) for end in ends]
        free = [min(end.makers) >= first_inside for end in ends]
        if not all(free):
            anchor = free.index(False)
            joined = sizes[anchor] / shares[anchor]
        elif keep_total:
            joined = sum(sizes)
        else:
            joined = max(sizes)
        for end, size, share, is_free in zip(ends, sizes, shares, free, strict=True):
            if is_free:
                for layer in end.makers:
                    self.relative[layer] *= share * joined / size

    def _equate(self, left: _Terms, right: _Terms) -> None:
        """Solve left = right for one width: a step of Gaussian elimination."""
        difference = Counter(left)
        difference.subtract(right)
        zero = self._untied(difference)
        if not zero:
            return
        # A layer of exactly one width keeps it if it can, and the widest best absorbs rounding.
        solved = max(zero, key=lambda at: (self.relative[at] != 1, self.relative[at], at))
        pivot = zero.pop(solved)
        self._tied[solved] = {layer: Fraction(-times, pivot) for layer, times in zero.items()}
        if solved in self._used:
            self._tied = {layer: self._untied(terms) for layer, terms in self._tied.items()}
        self._used.update(zero)

    def _untied(self, terms: _Terms) -> dict[int, Any]:
        """The same sum, in the widths that are rounded."""
        result: Counter[int] = Counter()
        for layer, times in terms.items():
            for other, factor in self._tied.get(layer, {layer: 1}).items():
                result[other] += times * factor
        return {layer: times for layer, times in result.items() if times}

    def rounded(self, width: int) -> list[int]:
        for tried in range(width, width + _WIDTHS_TRIED):
            widths = [max(round(multiple * tried), 1) for multiple in self.relative]
            tied = {layer: _total(terms, widths) for layer, terms in self._tied.items()}
            if not all(value >= 1 and value.denominator == 1 for value in tied.values()):
                continue
            widths = [int(tied.get(layer, own)) for layer, own in enumerate(widths)]
            if not any(widths[layer] % heads for layer, (_, heads) in self.heads.items()):
                what = f"at width {width:,}, the width of the widest branch"
                whole_number(what, max(widths, default=1), most=MAX_WIDTH)
                return widths
        if any(heads > 1 for _, heads in self.heads.values()):
            raise InputError(
                f"no width near {width:,} gives every head of attention a whole number of "
                "channels. Use a multiple of all the numbers of heads"
            )
        raise InputError(
            f"no whole numbers of channels near width {width:,} keep the branches of every sum and "
            "product equal. Use a larger width, or give the concats more even shares"
        )

    def check(self, widths: list[int]) -> None:
        for layer, (label, heads) in self.heads.items():
            if widths[layer] % heads:
                raise InputError(
                    f"{label}: its width, {widths[layer]:,}, is not a multiple of its {heads} heads"
                )
        for join in self.joins:
            if join.is_concat:
                self._check_proportions(join, widths)
                continue
            totals = [_total(count, widths) for count in join.counts]
            for number, total in enumerate(totals, 1):
                if total != totals[0]:
                    raise InputError(
                        f"{join.label}: branch {number} ends at width {total} and branch 1 at "
                        f"{totals[0]}; give the layers whose outputs are joined the same width"
                    )

    def _check_proportions(self, join: _Meeting, widths: list[int]) -> None:
        totals = [_total(count, widths) for count in join.counts]
        slacks = [self._rounding(count, widths) for count in join.counts]
        for at, share in enumerate(join.shares_at(self.relative)):
            allowed = (1 - share) * slacks[at] + share * (sum(slacks) - slacks[at])
            if abs(totals[at] - share * sum(totals)) > allowed:
                raise InputError(
                    f"{join.label}: with these widths branch {at + 1} has {totals[at]} of its "
                    f"{sum(totals)} channels, but in the limit its share is {float(share):.4g}, so "
                    "the network would tend to another kernel. Give one width, or set the "
                    "concat's shares to the proportions that you want"
                )

    def _rounding(self, count: _Terms, widths: list[int]) -> Fraction:
        """The most that rounding moves a count. A width of 1 may have been raised from near 0."""
        most = Fraction(0)
        for layer, times in self._untied(count).items():
            most += abs(times) * (1 if widths[layer] == 1 else Fraction(1, 2))
        return most


def _layout(network: Network) -> _Layout:
    unrolled(network)  # refuses what is no network, before it is hashed
    return _cached_layout(network)


@functools.lru_cache(maxsize=64)
def _cached_layout(network: Network) -> _Layout:
    layers = unrolled(network)
    return _Layout(layers[:-1] if ends_in_dense(network) else layers)
