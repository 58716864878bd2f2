"""A kernel that the user computes, as a function or as matrices, in the place of a network's."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from widelimit.kernels.model.inputs import InputsLike, as_inputs, as_real_array, copy_of, is_ragged
from widelimit.kernels.model.network import Network
from widelimit.kernels.runtime.covariance import Covariance, InputRange, TileSource, is_tangent
from widelimit.kernels.runtime.exact_covariance import covariance_of
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array, slices
from widelimit.kernels.support.errors import InputError
from widelimit.kernels.support.progress import Report

NetOrKernel: TypeAlias = Network | Covariance | Callable[[Any, Any], Any] | str

_PROBED_INPUTS = 2
_ROUNDINGS = 256  # by which two calls on the same inputs may differ, as they do on a GPU
_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class GivenKernel(TileSource):
    """Its entries are numbers, (N1, N2), or matrices between O outputs, (N1, N2, O, O).

    With those, each input has a row for each output.
    """

    dtype: np.dtype
    outputs: int | None  # O

    def kept_pixels(self, x: Array) -> None:
        return None

    def row_counts(self, x: Array) -> Array:
        return np.broadcast_to(self.outputs or 1, len(x))

    def require_comparable(self, shapes: list[tuple[int, ...]]) -> None:
        """Only the user's kernel can tell."""

    def work(self, shape: tuple[int, ...]) -> float:
        return 1

    def working_bytes(self, rows: InputRange) -> int:
        return 0

    def _require_shape(self, values: Array, name: str, height: int, width: int) -> None:
        wanted = (height, width, *([self.outputs] * 2 if self.outputs else []))
        if values.shape != wanted:
            raise InputError(
                f"{name} has shape {values.shape}, but that of {height:,} inputs against {width:,} "
                f"must be {wanted}"
            )


@dataclass(frozen=True, eq=False)
class KernelFunction(GivenKernel):
    """function(x1, x2), and what it gave for the first training inputs."""

    function: Callable[[Any, Any], Any]
    first: Array
    probed: Array

    @classmethod
    def of(cls, function: Callable[[Any, Any], Any], x: Array) -> "KernelFunction":
        first = copy_of(x[:_PROBED_INPUTS], "x")
        probed = _called(function, first, first).copy()
        return cls(_precision(probed), _outputs(probed), function, first, probed)

    def block(
        self, left: InputRange, right: InputRange, part: int, report: Report | None = None
    ) -> Array:
        with_itself = left.first == right.first
        values = _called(self.function, left.x, left.x if with_itself else right.x)
        self._require_shape(values, "the kernel function's result", len(left.x), len(right.x))
        if with_itself:
            _require_symmetric(values, "the kernel function's result for inputs against themselves")
        if report:
            report(1)
        return _by_rows(values)

    def new_inputs(self, x: InputsLike, name: str, training: Array) -> Array:
        again = _called(self.function, self.first, self.first)
        change = np.abs(again - self.probed.astype(float)).max()
        if change > _ROUNDINGS * self.eps * np.abs(self.probed).max():
            raise InputError(
                "the kernel function no longer gives the values that it gave on the training "
                "inputs. If it draws at random, fix its seed. If it reads a module that has been "
                "trained since, let it read a copy"
            )
        return super().new_inputs(detached(x), name, training)


@dataclass(frozen=True, eq=False)
class KernelMatrices(GivenKernel):
    """Each input is its own row of the kernel against the training inputs."""

    @classmethod
    def of(cls, matrix: Array) -> "KernelMatrices":
        if matrix.ndim < 2:
            raise InputError(
                f"with 'precomputed', x is the kernel (N, N); its shape is {matrix.shape}"
            )
        kernel = cls(_precision(matrix), _outputs(matrix))
        kernel._require_shape(matrix, "the precomputed kernel", len(matrix), len(matrix))
        _require_symmetric(matrix, "the precomputed kernel")
        return kernel

    def block(
        self, left: InputRange, right: InputRange, part: int, report: Report | None = None
    ) -> Array:
        return _by_rows(left.x[:, right.first : right.first + len(right.x)])

    def new_inputs(self, x: InputsLike, name: str, training: Array) -> Array:
        name = "the precomputed kernel between new and training inputs"
        rows = _numbers(x, name)
        self._require_shape(rows, name, len(np.atleast_2d(rows)), len(training))
        return rows

    def prior(self, values: ArrayLike | None, count: int, *, full: bool) -> Array:
        """K(new, new) of `count` inputs if it is to be `full`, and else its diagonal."""
        if values is None:
            raise InputError(
                "with a precomputed kernel, variances need prior=, the kernel of the new inputs "
                "with themselves or its diagonal. Or pass variance=False"
            )
        prior = _numbers(values, "prior").astype(float)
        if prior.shape == (count, count):
            _require_symmetric(prior, "prior")
        elif full or prior.shape != (count,):
            diagonal = "" if full else f", or its diagonal ({count},)"
            raise InputError(
                f"prior has shape {prior.shape}, but must be the kernel ({count}, {count}) of the "
                f"new inputs{diagonal}"
            )
        variances = prior if prior.ndim == 1 else prior.diagonal().copy()
        if (variances < 0).any():
            raise InputError(f"prior gives new input {variances.argmin()} a negative variance")
        return prior if full else variances


def kernel_and_inputs(
    net: NetOrKernel,
    x: InputsLike,
    backend: str,
    dtype: DTypeLike,
    kernel: str,
    *,
    own: bool = True,
) -> tuple[TileSource, Array]:
    """What a user passed as `net`, and the checked training inputs.

    With `own` those are a copy, and so safe from later changes.
    """
    is_tangent(kernel)
    if isinstance(net, str) and net.lower() == "precomputed":
        matrix = _numbers(x, "the precomputed kernel")
        return KernelMatrices.of(
            matrix
        ), matrix  # it is read at once, and from then on only counted
    if hasattr(net, "shape"):
        raise InputError(
            "net is an array. For a kernel matrix that you computed, pass 'precomputed' as net and "
            "the matrix as x"
        )
    if hasattr(net, "parameters") and hasattr(net, "forward"):
        raise InputError(
            "net is a PyTorch module. For its limit pass widelimit.torch.from_module(module, "
            "shape), and for its own NTK functools.partial(widelimit.torch.empirical_ntk, module)"
        )
    if callable(net):
        inputs = as_inputs(detached(x), "x", ragged=True)
        covariance: TileSource = KernelFunction.of(net, inputs)
    else:
        of_network = covariance = covariance_of(net, backend, dtype, kernel)
        inputs = as_inputs(devices.on_host(x), "x", of_network.net, ragged=True)
    return covariance, copy_of(inputs, "x") if own else inputs


def _require_symmetric(values: Array, name: str) -> None:
    """To half of its digits. Only one triangle is used, so the other could be wrong unseen."""
    margin = np.finfo(_precision(values)).eps ** 0.5 * max(values.max(), -values.min())
    mirrored = values.transpose(1, 0, 3, 2) if values.ndim == 4 else values.T
    for rows in slices(0, len(values), _ROWS_AT_ONCE):
        gaps = np.abs(values[rows] - mirrored[rows])
        if gaps.max() > margin:
            row, column, *_ = np.unravel_index(gaps.argmax(), gaps.shape)
            row += rows.start
            raise InputError(
                f"{name} is not symmetric: [{row}, {column}] and [{column}, {row}] differ by "
                f"{gaps.max():.3g}"
            )


def _called(function: Callable[[Any, Any], Any], x1: Array, x2: Array) -> Array:
    """On copies, which it may change. Inputs against themselves are one object."""

    def own(x: Array) -> Any:
        return [*map(copy.deepcopy, x)] if is_ragged(x) else x.copy()

    left = own(x1)
    right = left if x2 is x1 else own(x2)
    return _numbers(function(left, right), "the kernel function's result")


def detached(values: Any) -> Any:
    """On the host and, if it is a tensor of PyTorch's, without its gradients."""
    if hasattr(values, "detach"):
        return values.detach().cpu()
    return devices.on_host(values)


def _numbers(values: Any, name: str) -> Array:
    array = as_real_array(detached(values), name)
    if not np.isfinite([array.min(), array.max()]).all():
        raise InputError(f"{name} holds NaN or infinite values")
    return array if array.dtype.kind == "f" else array.astype(float)


def _precision(values: Array) -> np.dtype:
    return values.dtype if values.dtype.itemsize < 8 else np.dtype(float)


def _outputs(values: Array) -> int | None:
    return values.shape[-1] if values.ndim == 4 else None


def _by_rows(values: Array) -> Array:
    if values.ndim == 2:
        return values
    height, width, outputs, _ = values.shape
    return values.swapaxes(1, 2).reshape(height * outputs, width * outputs)
