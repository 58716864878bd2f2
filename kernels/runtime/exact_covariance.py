"""The exact kernel as the source of tiles, for stores, clusters and posteriors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.recursion.covariances import Recursion
from widelimit.kernels.recursion.parameterization import NominalWidth, fan_ins
from widelimit.kernels.recursion.shapes import pixel_shapes, require_same_pixels
from widelimit.kernels.runtime import gram, kept
from widelimit.kernels.runtime.covariance import Covariance, InputRange, is_tangent
from widelimit.kernels.runtime.sides import Inputs
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, one_of
from widelimit.kernels.support.progress import Report

_RANDOM_NETWORKS = (
    "For posterior, select, gradient_descent and the estimators, that estimate is "
    "RandomNetworks(net, width=..., draws=..., seed=...) in place of net. For the commands, give "
    "--width and --draws"
)


@dataclass(frozen=True)
class Exact(Covariance):
    """The NNGP kernel or, with `tangent`, the NTK.

    A back end of "auto" is resolved where each tile is computed.
    """

    net: Network
    backend: str
    dtype: np.dtype
    tangent: bool = False
    standard_width: NominalWidth | None = None  # for the NTK's standard parameterisation

    def with_kernel(self, kernel: str) -> "Exact":
        if is_tangent(kernel):
            return replace(self, tangent=True)
        return replace(self, tangent=False, standard_width=None)

    def block(
        self, left: InputRange, right: InputRange, part: int, report: Report | None = None
    ) -> Array:
        batches = [left] if left.first == right.first else [left, right]
        return self.between([_numbered(batch) for batch in batches], np, report, progress=False)

    def between(
        self, sides: list[Inputs], home: Any, report: Report | None, *, progress: bool
    ) -> Array:
        """The kernel of one side with itself, or of two, as an array of the module `home`."""
        return gram.between(
            self.net,
            sides,
            home,
            self._backend_for(sides),
            self.dtype,
            report,
            tangent=self.tangent,
            progress=progress,
            standard_width=self.standard_width,
        )

    def _backend_for(self, sides: list[Inputs]) -> str:
        """Numba takes seconds to load and to compile, so "auto" leaves a small job to NumPy."""
        backend = devices.resolve(self.backend, *(side.x for side in sides))
        is_auto = one_of("backend", self.backend, devices.BACKENDS) == "auto"
        if is_auto and backend == "numba" and gram.is_small(self.net, sides):
            return "numpy"
        return backend

    def diagonal(self, rows: InputRange, progress: bool) -> Array:
        if self.tangent:  # an input's own pass gives only its NNGP variance
            return super().diagonal(rows, progress)
        side = _numbered(rows)
        backend = self._backend_for([side.part(slice(0, 1)), side])
        return gram.diagonal(self.net, side, backend, self.dtype, progress=progress)

    def work(self, shape: tuple[int, ...]) -> float:
        one_of("backend", self.backend, devices.BACKENDS)
        return gram.work(self.net, shape)

    def working_bytes(self, rows: InputRange) -> int:
        side = _numbered(rows)
        backend = self._backend_for([side])
        return gram.working_bytes(self.net, side, backend, self.dtype, self.tangent)

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"kernel": "ntk" if self.tangent else "nngp"}
        if self.standard_width is not None:
            settings["parameterization"] = "standard"
            settings["width"] = np.asarray(self.standard_width).tolist()
        return settings

    def output_pixels(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        recursion = self._recursion()
        return pixel_shapes(recursion, shape[:-1])[recursion.program.output]

    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        recursion = self._recursion()
        pixels = {shape: pixel_shapes(recursion, shape[:-1]) for shape in shapes}
        require_same_pixels(recursion, pixels)
        if self.standard_width is not None:  # refuses widths that do not suit the network
            fan_ins(recursion.program, pixels[shapes[0]], shapes[0][-1], self.standard_width)

    def _recursion(self) -> Recursion:
        try:
            return kept.recursion(self.net)
        except InputError as error:  # there is no formula
            raise InputError(f"{error}. {_RANDOM_NETWORKS}") from None

    def warn_of_errors(self, sides: list[InputRange]) -> None:
        gram.warn_of_errors(self.net, [*map(_numbered, sides)], self.dtype, self.tangent)


def _numbered(rows: InputRange) -> Inputs:
    return Inputs(rows.x, rows.first + np.arange(len(rows.x)))


def covariance_of(net: Any, backend: str, dtype: DTypeLike, kernel: str = "nngp") -> Covariance:
    """The exact kernel of a network. Random networks change only by options that are no default."""
    real = real_type(dtype)
    tangent = is_tangent(kernel)
    require_numbers(net.net if isinstance(net, Covariance) else net)
    if not isinstance(net, Covariance):
        return Exact(net, backend, real, tangent)
    options: dict[str, Any] = {}
    if backend != "auto":
        options["backend"] = backend
    if real != np.float64:
        options["dtype"] = real
    changed: Any = net  # a dataclass
    found: Covariance = replace(changed, **options)
    return found.with_kernel("ntk") if tangent else found
