"""Networks that are biased at any finite width, held to their limit from two widths.

Those are the ones with attention, recurrence or weights that act twice in a row.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from widelimit.kernels.exact import nngp, ntk
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.model.layers import LAYER_TYPES, trials
from widelimit.kernels.model.network import Network, program_of
from widelimit.kernels.model.primitives import Recurrence
from widelimit.kernels.support.arrays import Array
from widelimit.limits.sampling import control_variates
from widelimit.limits.sampling.ensemble import Draws
from widelimit.verify.claims.layers import cases
from widelimit.verify.claims.layers.cases import Case
from widelimit.verify.engine import experiments
from widelimit.verify.engine.claim import Findings
from widelimit.verify.engine.rungs import Rung
from widelimit.verify.engine.statistical_tests import Examiner, Test

COARSE = 3  # times the usual margin, since a matrix that acts twice must be drawn whole
# Times the effort's least width. The work to decide grows with it only if matrices are drawn whole.
_NARROW, _WIDE = (2, 8), (8, 32)
_PIXELS = {1: (3,), 2: (2, 2)}
_LENGTHS = 2, 3  # of two sequences
_CHANNELS = 2
_ERF: cases.Table = {"type": "erf"}

Kernels = tuple[Array, Array]  # the NNGP kernel and the NTK


class Problem(NamedTuple):
    """A network on some inputs, the kernels that are claimed for it, and false ones by name."""

    name: str
    network: Network
    x: Array
    limits: Kernels
    rivals: Mapping[str, Kernels] = {}
    widths: tuple[int, int] | None = None  # times the effort's least, in place of the usual ones


def examine(name: str, lab: Examiner) -> Findings:
    """Hold one type of layer to its finite networks."""
    return held(lab, list(_problems(name, lab)))


def exact(lab: Examiner, network: Network, x: Array) -> Kernels:
    """What `nngp` and `ntk` give."""
    return (
        nngp(network, x, backend=lab.backend, progress=False),
        ntk(network, x, backend=lab.backend, progress=False),
    )


def inputs(*pixels: Sequence[int]) -> Array:
    """One input with each of these pixels. No two values are equal."""
    sizes = [_CHANNELS * math.prod(each) for each in pixels]
    values = np.split(np.cos(np.arange(sum(sizes)) ** 2), np.cumsum(sizes)[:-1])
    found = [own.reshape(*each, _CHANNELS) for own, each in zip(values, pixels, strict=True)]
    return np.array(found) if len(set(sizes)) == 1 else as_object_array(found)


def held(lab: Examiner, problems: Sequence[Problem]) -> Findings:
    """Together they spend one claim's error rate."""
    findings = Findings()
    for problem in problems:
        own = lab.on(problem.x, share=1 / len(problems))
        findings += own.run(list(_tests(own, problem)))
    return findings


def _problems(name: str, lab: Examiner) -> Iterator[Problem]:
    for case, pixels in _cases(name, every_one=lab.effort.name != "quick"):
        network = case.network(pixels[0])
        assert network is not None
        x = inputs(*pixels)
        yield Problem(str(case), network, x, exact(lab, network, x))


def _cases(name: str, *, every_one: bool) -> Iterator[tuple[Case, Sequence[tuple[int, ...]]]]:
    """Each with its two inputs' pixels. Unless `every_one` is wanted, the axes take turns."""
    after = [_ERF] if LAYER_TYPES[name].trials.keeps_gaussian else []
    every_axes = cases.axes_of(name)
    for turn, axes in enumerate(every_axes):
        tables = list(cases.tables(name, axes))
        fullest = [table for table in tables if len(table) == max(map(len, tables))]
        chosen = tables if every_one else fullest[turn :: len(every_axes)]
        if axes == every_axes[0]:
            chosen += dict(cases.switched(name, axes)).values()
        for table in chosen:
            yield Case(table, [cases.stem(axes)], after, "project"), [_PIXELS[axes]] * 2

    # On sequences of two lengths, with the last of each choice. Those that end in an activation
    # of their own are stacked.
    table = max(cases.tables(name, 1), key=len)
    for key, values in cases.declared(name).items():
        if isinstance(values, trials.EachOf):
            table[key] = values.values[-1]
    yield (
        Case(table, [] if after else [table], after, "last_step"),
        [(length,) for length in _LENGTHS],
    )


def _tests(lab: Examiner, problem: Problem) -> Iterator[Test]:
    is_recurrent = any(isinstance(v, Recurrence) for v in program_of(problem.network).values)
    least = lab.effort.least_width * lab.widening
    ladder = [
        dataclasses.replace(
            Rung.of(problem.network, times * least), channels=1, in_span=True, tangent=True
        )
        for times in problem.widths or (_NARROW if is_recurrent else _WIDE)
    ]
    for at, (field, what) in enumerate((("kernels", "K_n"), ("tangents", "finite NTK"))):
        limit = problem.limits[at]
        test = _mean_test(lab, f"{problem.name}: {what} - its limit", ladder, field, limit)
        yield test
        yield experiments.just_past(test)
        for mistake, kernels in problem.rivals.items():
            name = f"{problem.name}: {what}, {mistake}"
            control = _mean_test(lab, name, ladder, field, kernels[at])
            distance = np.abs(experiments.relative(limit - kernels[at], kernels[at])).max()
            room = experiments.against(control, name, float(distance)).room
            yield dataclasses.replace(control, room=room)


def _mean_test(lab: Examiner, name: str, ladder: Sequence[Rung], field: str, limit: Array) -> Test:
    def error(draws: Draws) -> Array:
        kernels = getattr(draws, field)
        if draws.surprises.size:
            kernels = control_variates.denoised(kernels, draws.surprises)
        return experiments.relative(kernels - limit, limit)

    return experiments.mean_test(name, ladder, error, COARSE * lab.effort.covariance)
