"""The exact kernel as the source of tiles, for stores, clusters and posteriors."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from widelimit.kernels.compiler.graph import Graph
from widelimit.kernels.compiler.plan import Plan
from widelimit.kernels.model.inputs import real_type
from widelimit.kernels.model.network import Network, require_numbers
from widelimit.kernels.runtime import gram, memory, workload
from widelimit.kernels.runtime.covariance import Batch, Covariance
from widelimit.kernels.runtime.evaluation import Inputs, Job
from widelimit.kernels.runtime.fitting import fitted_plan
from widelimit.kernels.support import devices, hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import AccuracyWarning, one_of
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
        graph = Graph(self.net, shape, crop=True)
        workload.require_end(graph, 1)
        power = 2 if Plan(graph, self.dtype, tangent=self.tangent).crosses_pixels else 1
        layers = sum(math.prod(node.shape) ** power for node in graph.nodes)
        return float(layers + math.prod(shape) / 32)

    def working_bytes(self, rows: Batch) -> int:
        backend = devices.resolve(self.backend)
        if backend == "cupy":
            return 0
        graph, sides = Graph(self.net, rows.x.shape[1:], crop=True), [_numbered(rows)]
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):  # the job warns
            plan = fitted_plan(
                graph, sides, self.dtype, backend, tangent=self.tangent, progress=False
            )
        return memory.working_bytes(
            Job(plan, backend), [len(rows.x)] * 2, gram.block_size(plan, np)
        )

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"kernel": "ntk" if self.tangent else "nngp"}
        if self.standard_width is not None:
            settings["parameterization"] = "standard"
            settings["width"] = np.asarray(self.standard_width).tolist()
        return settings

    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        for shape in shapes[1:]:
            gram.arrays_of(self.net, np.zeros((1, *shapes[0])), np.zeros((1, *shape)))

    def warn_of_errors(self, sides: list[Batch]) -> None:
        graph = Graph(self.net, sides[0].x.shape[1:], crop=True)
        inputs = [*map(_numbered, sides)]
        with hardware.using(None):
            fitted_plan(graph, inputs, self.dtype, "numba", tangent=self.tangent, progress=False)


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
