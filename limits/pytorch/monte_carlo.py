"""Either kernel of any PyTorch model, estimated from the models that a factory draws."""

import math
from typing import Any

import numpy as np
import torch

from widelimit.kernels.runtime.covariance import is_tangent
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown, whole_number
from widelimit.kernels.support.progress import Progress
from widelimit.limits.pytorch.feeding import (
    SAME_MODEL,
    Factory,
    Feeding,
    LastLinear,
    drawn_model,
    feeding_for,
    first_seed,
    require_factory,
    with_last_linear,
)
from widelimit.limits.pytorch.layers.weighted import weight_and_bias
from widelimit.limits.pytorch.module_state import trainable_parameters
from widelimit.limits.pytorch.reading.parameters import on_host
from widelimit.limits.pytorch.reading.running import Output
from widelimit.limits.sampling.monte_carlo import MonteCarloKernel

_MOST_DRAWS = 2**30  # so that seeds stay within 32 bits
_STANDARD_ERRORS = 6  # beyond which the last layer is not integrated out


def monte_carlo(
    factory: Factory,
    x: Any,
    width: int = 64,
    draws: int = 100,
    seed: int = 0,
    kernel: str = "nngp",
    *,
    layout: str | None = None,
    output: Output = None,
    integrate_readout: bool = True,
    progress: bool = True,
) -> MonteCarloKernel:
    """The mean over M models f = factory(width) of f(x) f(x'), or of df(x)/dp . df(x')/dp.

    Both are averaged over the model's outputs. Each model runs on the whole of `x` at once, in the
    mode in which the factory leaves it, so batch norm and dropout act as they would. The global
    generators of PyTorch, NumPy and Python follow `seed` for each model, and are then put back.

    Args:
        factory: From a width to a new `nn.Module`, with its own initialisation.
        x: N inputs, as (N, *pixels, channels), or already in the model's layout. Whole numbers
            stay so if the model takes them. A tuple of arrays is passed as several arguments, and
            a dict as keywords.
        width: What the factory is given. The estimate is for models of this width.
        draws: M.
        seed: It fixes the models.
        kernel: "nngp", or "ntk" for the parameters p that require gradients, as the model has
            them. The NTK costs N backward passes for each model, and holds N gradients.
        layout: As for `from_module`. By default it is the one in which the model runs.
        output: As for `from_module`.
        integrate_readout: For the NNGP of a model that ends in an `nn.Linear`, average exactly
            over the signs of that layer's parameters, which makes the error far smaller. It takes
            them to be centred and uncorrelated, and is given up if the draws show otherwise.
        progress: Whether a long job shows its progress.

    Returns:
        The estimate and its standard error, each (N, N).

    Examples:
        >>> from torch.nn import Linear, Sequential, Tanh
        >>> def model(width):
        ...     return Sequential(Linear(2, width), Tanh(), Linear(width, 1))
        >>> monte_carlo(model, [[1.0, 0.0], [0.6, 0.8]], draws=20).stderr.shape
        (2, 2)
    """
    require_factory(factory)
    width = whole_number("width", width)
    draws = whole_number("draws", draws, most=_MOST_DRAWS)
    start = first_seed(whole_number("seed", seed, least=0), width)
    tangent = is_tangent(kernel)
    if output is not None and not callable(output):
        raise InputError(f"output must be a function of the module's output; got {shown(output)}")
    with drawn_model(factory, width, start) as model:  # its own, since trial runs may change it
        feeding = feeding_for(model, x, layout, output)
    size = 8 * 10 * feeding.inputs.count**2
    hardware.require_memory(size, "the kernel and its errors", "Use fewer inputs")

    plain = _Mean()
    readout = _IntegratedReadout(is_possible=integrate_readout and not tangent)
    with Progress("models", draws, show=progress) as bar, torch.inference_mode(False):
        for number in range(draws):
            with drawn_model(factory, width, start + number) as model:
                if tangent:
                    found = _tangent_kernel(model, feeding)
                else:
                    outputs, last = with_last_linear(model, feeding)
                    rows = on_host(_rows(outputs, feeding))
                    found = rows @ rows.T / rows.shape[1]
                    readout.add(model, outputs, last, feeding.axis)
            if not np.isfinite(found).all():
                raise InputError(
                    f"the kernel of model {number + 1} is not finite. Look for NaN in x, or for "
                    "values that overflow"
                )
            if number == 0:
                first = _fingerprint(model)
            elif number == 1 and first and first == _fingerprint(model):
                raise InputError(SAME_MODEL)
            plain.add(found)
            bar.advance(1)
    return (readout.kernels if readout.agrees_with(plain) else plain).result()


def _fingerprint(model: Any) -> list[float]:
    """The kernels cannot tell whether two models are one: a linear layer's NTK is not random."""
    tensors = [*model.parameters(), *model.buffers()]
    return [float(on_host(tensor).sum()) for tensor in tensors]


def _rows(outputs: Any, feeding: Feeding) -> Any:
    if not outputs.is_floating_point():
        raise InputError(f"the model's output is of {outputs.dtype}, and must be real floats")
    return outputs.movedim(feeding.axis, 0).reshape(feeding.inputs.count, -1)


def _tangent_kernel(model: Any, feeding: Feeding) -> Array:
    """That of one sum of the outputs, with random signs. Its mean is that over the outputs."""
    with torch.enable_grad():
        rows = _rows(feeding.outputs(model), feeding)
        signs = 2 * torch.randint(2, rows.shape[1:]).to(rows) - 1
        sums = (rows @ signs).unbind()
    parameters = list(trainable_parameters(model).values())
    if not rows.requires_grad:
        raise InputError("the model's output has no gradient in its parameters")
    count = sum(parameter.numel() for parameter in parameters)
    hardware.require_memory(
        8 * count * (len(sums) + 2), "the models' gradients", "Use fewer inputs or a smaller width"
    )
    gradients = np.empty((len(sums), count))
    for row, total in zip(gradients, sums, strict=True):
        parts = torch.autograd.grad(total, parameters, retain_graph=True, materialize_grads=True)
        np.concatenate([on_host(part.to_dense()).ravel() for part in parts], out=row)
    kernel: Array = gradients @ gradients.T / rows.shape[1]
    return kernel


class _Mean:
    """Of matrices, by Welford's update."""

    def __init__(self) -> None:
        self.draws = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, value: Array) -> None:
        self.draws += 1
        gap = value - self.mean
        self.mean = self.mean + gap / self.draws
        self._squares = self._squares + gap * (value - self.mean)

    def result(self) -> MonteCarloKernel:
        if self.draws == 1:
            return MonteCarloKernel(self.mean, np.full_like(self.mean, np.inf), 1)
        variance = np.maximum(self._squares, 0) / (self.draws * (self.draws - 1))
        return MonteCarloKernel(self.mean, np.sqrt(variance), self.draws)


class _IntegratedReadout:
    """Each model's sum over j of W_j^2 h_j(x) h_j(x') + b^2, for its last hidden layer h."""

    def __init__(self, *, is_possible: bool) -> None:
        self.kernels = _Mean()
        self._is_possible = is_possible
        self._variance: Any = 0.0  # of the sum of the outputs' mean squares, given those h
        self._sum = 0.0  # of all the weights
        self._squares = 0.0

    def add(self, model: Any, outputs: Any, last: LastLinear | None, axis: int) -> None:
        if not (self._is_possible and last and _is_plain(model, outputs, last, axis)):
            self._is_possible = False
            return
        weight, bias = weight_and_bias(last.module)
        weights = on_host(weight)
        hidden = on_host(last.hidden.movedim(axis, 0))
        scaled = (hidden * np.sqrt(np.square(weights).mean(axis=0))).reshape(len(hidden), -1)
        kernel = scaled @ scaled.T / math.prod(hidden.shape[1:-1])
        if bias is not None:
            kernel += np.square(on_host(bias)).mean()
        self.kernels.add(kernel)
        self._variance = self._variance + 2 * np.square(kernel.diagonal()) / len(weights)
        self._sum += weights.sum()
        self._squares += np.square(weights).sum()

    def agrees_with(self, plain: _Mean) -> bool:
        """Whether the weights look centred, and the outputs have the variance that this gives."""
        if not self._is_possible:
            return False
        gaps = plain.draws * np.abs(plain.mean - self.kernels.mean).diagonal()
        is_centred = abs(self._sum) <= _STANDARD_ERRORS * math.sqrt(self._squares)
        return bool(is_centred and (gaps <= _STANDARD_ERRORS * np.sqrt(self._variance)).all())


def _is_plain(model: Any, outputs: Any, last: LastLinear, axis: int) -> bool:
    """Whether the layer is W h + b, used nowhere else, with the inputs along the output's axis."""
    owners = model.named_parameters(remove_duplicate=False)
    if last.runs > 1 or sum(parameter is last.module.weight for _, parameter in owners) > 1:
        return False
    if axis >= last.hidden.ndim - 1 or last.hidden.shape[: axis + 1] != outputs.shape[: axis + 1]:
        return False
    with torch.no_grad():
        again = torch.nn.functional.linear(last.hidden, *weight_and_bias(last.module))
    return bool(again.equal(last.outputs))
