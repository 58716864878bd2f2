"""How many channels each value has, in proportion to the width.

A layer with weights makes one width of channels, unless a join needs another number. A sum or a
product needs equal numbers from its branches, and a concat with shares needs those proportions.
A branch is *free* if its own weights make all the channels that leave it. Those weights are then
widened or narrowed to fit the branches that are not. If every branch is free, a sum or a product
takes the widest, and a concat keeps its total.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from widelimit.kernels.model.primitives import Blocks, Embedding, Input, Value, Weights
from widelimit.kernels.model.program import Built, Program
from widelimit.kernels.support.errors import InputError

_FINEST_SHARE = 10**12  # so that 0.3333333333333333 is a third


def relative_widths(program: Program) -> dict[Value, Fraction]:
    """Each value's channels, in widths. Before any weights, the unit is the input's channels."""
    widths = _Widths(program)
    joins = [built for built in program.layers if built.site.ends]
    for built in joins:
        widths.fit(built)
    found = widths.of_all()
    for built in joins:  # a later join may have changed a width that an earlier one relied on
        _require_proportions(built, [found[end] for end in built.site.ends])
    require_one_shape_for_ties(program, found, "it takes", "widths of channels")
    return found


class _Widths:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._rank = {value: rank for rank, value in enumerate(program.values)}
        self._made: dict[Value, Fraction] = {}  # by the weights that do not make one width
        self._known: dict[Value, Fraction] = {}
        self._done = 0  # how many of the program's values are known

    def of_all(self) -> dict[Value, Fraction]:
        self._advance(len(self._program.values))
        return self._known

    def _advance(self, stop: int) -> None:
        for value in self._program.values[self._done : stop]:
            if makes_channels(value) or isinstance(value, Input):
                self._known[value] = self._made.get(value, Fraction(1))
            elif isinstance(value, Blocks):
                self._known[value] = sum(map(self._known.__getitem__, value.sources), Fraction(0))
            else:
                self._known[value] = self._known[value.sources[0]]
        self._done = max(self._done, stop)

    def fit(self, built: Built) -> None:
        """Give the join's free branches the widths that it needs."""
        ends = built.site.ends
        shares = _proportions(built)
        if shares is None:
            return
        self._advance(self._rank[built.output])
        totals = {end: self._known[end] / share for end, share in zip(ends, shares, strict=True)}
        if len({self._known[end] / share for end, share in zip(ends, shares, strict=True)}) == 1:
            return

        makers = {end: self._makers(end, built.site.source) for end in ends}
        fixed = [end for end in ends if not makers[end]]
        if fixed:
            total = totals[fixed[0]]
        elif isinstance(built.output, Blocks):
            total = sum(map(self._known.__getitem__, ends), Fraction(0))
        else:
            total = max(totals.values())
        for end in ends:
            for maker in makers[end]:
                self._made[maker] = self._known[maker] * total / totals[end]
        self._done = self._rank[built.site.source] + 1

    def _makers(self, end: Value, fork: Value) -> set[Value]:
        """The weights whose channels leave a branch. There are none if it is not free."""
        makers: set[Value] = set()
        seen = {end}
        waiting = [end]
        while waiting:
            value = waiting.pop()
            if value is fork:
                return set()
            if makes_channels(value):
                makers.add(value)
            else:
                waiting += set(value.sources) - seen
                seen.update(value.sources)
        return makers


def makes_channels(value: Value) -> bool:
    """Whether it is a layer of weights with a width of its own."""
    return isinstance(value, Weights) and not isinstance(value, Embedding)


def require_one_shape_for_ties(
    program: Program, widths: Mapping[Value, Fraction], verb: str, unit: str
) -> None:
    """`verb` and `unit` say in the message what the `widths` are."""
    first_use: dict[object, Value] = {}
    for value in program.values:
        if not isinstance(value, Weights):
            continue
        first = first_use.setdefault(value.identity, value)
        if (widths[value.source], widths[value]) != (widths[first.source], widths[first]):
            raise InputError(
                f"{value.label} has the weights of {first.label}, but {verb} "
                f"{float(widths[value.source]):g} {unit} to {float(widths[value]):g}, "
                f"and that layer {float(widths[first.source]):g} to {float(widths[first]):g}"
            )


def _proportions(built: Built) -> list[Fraction] | None:
    """Each branch's channels over the join's, or None if any number will do."""
    if not isinstance(built.output, Blocks):
        return [Fraction(1)] * len(built.site.ends)
    if built.output.shares is None:
        return None
    shares = [Fraction(share) for share in built.output.shares]
    return [(share / sum(shares)).limit_denominator(_FINEST_SHARE) for share in shares]


def _require_proportions(built: Built, widths: Sequence[Fraction]) -> None:
    shares = _proportions(built)
    if shares is None:
        return
    for number, (width, share) in enumerate(zip(widths, shares, strict=True), 1):
        if abs(width * shares[0] / (share * widths[0]) - 1) > 1e-9:
            needed = "as its shares ask" if isinstance(built.output, Blocks) else "equal"
            raise InputError(
                f"{built.site.label}: the channels of branch {number} and branch 1 are as "
                f"{float(width):g} to {float(widths[0]):g}, and must be {needed}. End one of them "
                "with a dense or conv layer, which can make any number"
            )
