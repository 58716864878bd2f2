"""The exact kernel as the source of tiles, for stores, clusters and posteriors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.shapes import pixel_shapes
from widelimit.kernels.runtime import gram
from widelimit.kernels.runtime.covariance import Batch, Covariance
from widelimit.kernels.runtime.dense_gram import require_same_pixels
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import one_of
from widelimit.kernels.support.progress import Report


@dataclass(frozen=True)
class Exact(Covariance):
    """A back end of "auto" is resolved where each tile is computed."""

    net: Network
    backend: str
    dtype: np.dtype
    tangent: bool = False
    standard_width: int | tuple[int, ...] | None = None  # for the NTK's standard parameterisation

    def block(self, left: Batch, right: Batch, part: int, report: Report | None = None) -> Array:
        batches = [left] if left.first == right.first else [left, right]
        return self.between([_numbered(batch) for batch in batches], np, report, progress=False)

    def between(
        self, sides: list[Inputs], home: Any, report: Report | None, *, progress: bool
    ) -> Array:
        """The kernel of one side with itself, or of two, as an array of the module `home`."""
        backend = devices.resolve(self.backend, *(side.x for side in sides))
        options: dict[str, Any] = {"tangent": self.tangent, "progress": progress}
        if self.standard_width is not None:
            options["standard_width"] = self.standard_width
        return gram.between(self.net, sides, home, backend, self.dtype, report, **options)

    def diagonal(self, rows: Batch, progress: bool) -> Array:
        backend = devices.resolve(self.backend)
        return gram.diagonal(self.net, _numbered(rows), backend, self.dtype, progress=progress)

    def work(self, shape: tuple[int, ...]) -> float:
        one_of("backend", self.backend, devices.BACKENDS)
        return gram.work(self.net, shape)

    def working_bytes(self, rows: Batch) -> int:
        backend = devices.resolve(self.backend)
        return gram.working_bytes(self.net, _numbered(rows), backend, self.dtype, self.tangent)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"kernel": "ntk" if self.tangent else "nngp"}
        if self.standard_width is not None:
            settings["parameterization"] = "standard"
            settings["width"] = np.asarray(self.standard_width).tolist()
        return settings

    def output_pixels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return gram.output_pixels(self.net, shape)

    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        recursion = Recursion(self.net)
        require_same_pixels(
            recursion, {each: pixel_shapes(recursion, each[:-1]) for each in shapes}
        )

    def warn_of_errors(self, sides: list[Batch]) -> None:
        gram.warn_of_errors(self.net, [*map(_numbered, sides)], self.dtype, self.tangent)


def _numbered(rows: Batch) -> Inputs:
    return Inputs(rows.x, rows.first + np.arange(len(rows.x)))


def covariance_of(net: Any, backend: str, dtype: DTypeLike) -> Covariance:
    """The exact kernel of a network. Random networks are left as they are, but for the options."""
    real = real_type(dtype)
    require_numbers(net.net if isinstance(net, Covariance) else net)
    if not isinstance(net, Covariance):
        return Exact(net, backend, real)
    options: dict[str, Any] = {}
    if backend != "auto":
        options["backend"] = backend
    if real != np.float64:
        options["dtype"] = real
    changed: Any = net  # a dataclass
    found: Covariance = replace(changed, **options)
    return found
