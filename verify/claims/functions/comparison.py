"""How these claims set a function's result beside the same number from another route."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning
from widelimit.verify.engine import decide
from widelimit.verify.engine.claim import Check, Findings
from widelimit.verify.engine.statistical_tests import Examiner

# The promises of docs/accuracy.md. The claims state them anew, so that loosening one shows.
NNGP, NTK, FLOAT32 = 1e-9, 1e-7, 1e-4
_OFF_BY = 2  # margins, in a control


class Comparison(NamedTuple):
    """The statement that each entry of `found` is within `margin` times `scale` of `true`.

    By default the scale is the largest true entry.
    """

    name: str
    found: ArrayLike | None
    true: ArrayLike
    margin: float = decide.ROUNDING
    scale: ArrayLike | None = None

    def check(self) -> Check:
        found = np.asarray(self.found, float)
        true = np.asarray(self.true, float)
        margin = (0.0, self.margin)
        if found.shape != true.shape or np.isnan(found).any():
            detail = f"expected numbers of shape {true.shape}; got NaN or shape {found.shape}"
            return decide.between(self.name, math.inf, margin, detail)
        with np.errstate(all="ignore"):
            errors = np.where(found == true, 0, np.abs(found - true) / self._scales())
        return decide.between(self.name, errors.max(), margin, f"{true.size:,} values")

    def control(self) -> Check:
        """The same check, with the last entry of the result just past the margin."""
        found = np.array(self.found, float)
        true = np.asarray(self.true, float)
        if found.shape == true.shape:
            found.flat[-1] = true.flat[-1] + _OFF_BY * self.margin * self._scales().flat[-1]
        name = f"{self.name}, with one value off by {_OFF_BY * self.margin:g}"
        return self._replace(name=name, found=found).check()

    def _scales(self) -> Array:
        true = np.asarray(self.true, float)
        if self.scale is not None:
            return np.broadcast_to(np.asarray(self.scale, float), true.shape)
        return np.full(true.shape, np.abs(true[np.isfinite(true)]).max(initial=0) or 1)


def kernels(name: str, found: ArrayLike, true: Array, margin: float) -> Comparison:
    """Two kernels, relative to the diagonal of the true one."""
    return Comparison(name, found, true, margin, diagonal_scale(true))


def fact(name: str, truth: object) -> Comparison:
    """Something that is so or is not, such as that two sets of labels are equal."""
    return Comparison(name, float(bool(truth)), 1.0)


def diagonal_scale(kernel: Array) -> Array:
    """sqrt(K(x, x) K(x', x')) for each entry."""
    deviations = np.sqrt(np.diag(kernel))
    return np.outer(deviations, deviations)


def compared(
    comparisons: Callable[[Examiner], Iterable[Comparison]],
) -> Callable[[Examiner], Findings]:
    """A claim's `examine`: every comparison as evidence, and a control for each margin.

    A result that warns promises nothing, so a warning counts against the claim.
    """

    @functools.wraps(comparisons)
    def examine(examiner: Examiner) -> Findings:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AccuracyWarning)
            made = list(comparisons(examiner))
        messages = [str(each.message) for each in caught if each.category is AccuracyWarning]
        silence = decide.between("accuracy warnings", len(messages), (0, 0), "".join(messages[:1]))
        by_margin: dict[float, Comparison] = {}
        for each in made:
            by_margin.setdefault(each.margin, each)
        evidence = [each.check() for each in made]
        return Findings([*evidence, silence], [each.control() for each in by_margin.values()])

    return examine


def normals(*shape: int) -> Array:
    """Inputs with no zeros, ties or symmetries. They are the same whatever the run's seed."""
    return np.random.default_rng(shape).standard_normal(shape)


def compiled_backends() -> list[str]:
    """Those that can run here."""
    return ["numba"] if devices.what_is_missing() else ["numba", "cupy"]


def is_quick(examiner: Examiner) -> bool:
    """Whether to leave out the cases that are slow to derive or to compile."""
    return examiner.effort.name == "quick"
