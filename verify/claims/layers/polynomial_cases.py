"""Networks around a layer whose kernels are polynomials in the weights, unbiased at every width.

No path passes two layers with weights before an activation or a product, or narrow networks would
be biased. No path passes two activations, so the degree is 4 at most.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from widelimit.kernels.model.layers import LAYER_TYPES, trials
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Branches, Case, Table

# Its map C reads both variances and the covariance, so a mistake in any of the three shows. Its
# mean is not 0, so it is correlated even with a branch that shares no weights with it.
QUADRATIC: Table = {"type": "activation", "expr": "x + x**2/2"}
OTHER_QUADRATIC: Table = {"type": "activation", "expr": "1 - x + x**2"}
DENSE: Table = {"type": "dense", "weight_var": 0.6, "bias_var": 0.2}


class _Arrangement(NamedTuple):
    """Branches, and the layers around their join."""

    before: Sequence[Table]
    branches: Branches
    after: Sequence[Table] = ()
    with_options: bool = False  # proportions of channels, say, which not all branches can meet


def around(name: str, axes: int) -> Iterator[Case]:
    """The cases of one type on so many pixel axes, with its switches at their defaults."""
    readouts = cases.readouts_after(name, axes)
    if not LAYER_TYPES[name].nested_keys:
        for table in cases.tables(name, axes):
            for readout in readouts:
                yield from _on_either_side(table, axes, readout)
        return
    for before, branches, after, with_options in _arrangements(name, axes):
        plain, *with_keys = cases.tables(name, axes, branches)
        for table in [plain, *with_keys] if with_options else [plain]:
            for readout in readouts:
                yield Case(table, before, after, readout)


def in_turn(name: str, axes: int) -> list[Case]:
    """A quarter of `around`: each case is on one pixel axis or on two, and has one readout."""
    every_case = list(around(name, axes))
    if len(cases.readouts_after(name, axes)) == 1:
        return every_case
    turns = [(1, "flatten"), (2, "project"), (1, "project"), (2, "flatten")]
    chosen = []
    for place, case in enumerate(every_case):
        number = place // len(cases.READOUTS)
        # The cases come in cycles of four too, so each round starts one turn later.
        rounds, turn = divmod(number, len(turns))
        if turns[(turn + rounds) % len(turns)] == (axes, case.readout):
            chosen.append(case)
    return chosen


def fullest(name: str, axes: int) -> Case:
    """The case that sets most keys. After the activation, the layer is valid without any one."""

    def suitability(case: Case) -> tuple[int, bool]:
        return len(case.table), QUADRATIC in case.before

    return max(reversed(list(around(name, axes))), key=suitability)


def switched(name: str, axes: int) -> Iterator[tuple[str, Case]]:
    """Each switch, and a case that sets it."""
    branches: Branches = ()
    if LAYER_TYPES[name].nested_keys:
        branches = _arrangements(name, axes)[0].branches
    for key, table in cases.switched(name, axes, branches):
        yield key, Case(table, [cases.stem(axes), QUADRATIC], [], cases.one_readout(name, axes))


def blur(axes: int) -> Table:
    """A layer with no weights that keeps the number of pixels, and is not symmetric."""
    if not axes:
        return {"type": "scale", "factor": -0.7}
    return {"type": "avg_pool", "window": [2] * axes, "stride": 1, "padding": "same"}


def _on_either_side(table: Table, axes: int, readout: str | None) -> Iterator[Case]:
    """The layer after the activation, and before it."""
    stem = cases.stem(axes)
    yield Case(table, [stem, QUADRATIC], [], readout)
    before = [] if LAYER_TYPES[table["type"]].has_weights else [stem]
    yield Case(table, before, [QUADRATIC], readout)


def _arrangements(name: str, axes: int) -> list[_Arrangement]:
    stem = cases.stem(axes)
    declared = cases.declared(name).values()
    singles = [values for values in declared if isinstance(values, trials.OneBranch)]
    if len(singles) == 1:
        return [_Arrangement([stem, QUADRATIC], [[stem]], with_options=True)]
    if trials.ManyBranches(independent=True) in declared:
        return [
            _Arrangement([], [[stem], [DENSE]], with_options=True),
            _Arrangement([], [[stem, QUADRATIC], [DENSE]]),
            _Arrangement([], [[DENSE], [stem], [DENSE]]),
        ]

    pairs = [
        # Weights of their own leave branches uncorrelated,
        _Arrangement([stem, QUADRATIC], [[stem], []]),
        _Arrangement([stem, QUADRATIC], [[stem], [DENSE]]),
        _Arrangement([stem], [[QUADRATIC, stem], []], with_options=True),
        _Arrangement([], [[stem], [DENSE]], [QUADRATIC], with_options=True),
        # but for their means.
        _Arrangement([], [[stem, QUADRATIC], [DENSE, QUADRATIC]]),
        # Two functions of one value.
        _Arrangement([stem], [[QUADRATIC], []]),
    ]
    if singles:
        return pairs
    return [
        *pairs,
        _Arrangement([stem], [[blur(axes)], []], [QUADRATIC]),
        _Arrangement([stem], [[QUADRATIC], [blur(axes), OTHER_QUADRATIC]]),
        _Arrangement([stem], [[], [], [QUADRATIC]]),
    ]
