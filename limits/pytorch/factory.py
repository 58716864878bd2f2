"""Draw someone's models, with their own initialisation, and keep what statistics need."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.network import Network, keeps_pixels
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, shown
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.reading import sequential
from widelimit.limits.pytorch.reading.parameters import on_host, scales_of

Factory = Callable[[int], Any]


class Drawn(NamedTuple):
    """What is kept of one model."""

    products: Array  # the mean over units of h h', for the last hidden layer h: (inputs, inputs)
    readout: Array  # the weight_var and bias_var that the last layer's parameters have
    mean: Array  # of the outputs: (inputs,)
    square: Array  # the mean of their squares
    variances: Array  # as `readout`, for every layer of a model that is being read


class Models:
    """The models of one width. Their `net` is read from them, unless it is given.

    Args:
        factory: From a width to a new model.
        width: That of all these models.
        x: The inputs, (count, *pixels, channels).
        net: The limit that they are held to, or None.
    """

    def __init__(self, factory: Factory, width: int, x: Array, net: Network | None) -> None:
        self._factory = factory
        self._width = width
        self._x = x
        self._net = net
        self._layers: list[nn.Layer] = []
        self._drawn: list[Drawn] = []

    def __len__(self) -> int:
        return len(self._drawn)

    @property
    def drawn(self) -> Drawn:
        """Each field, with a first axis for the draws."""
        return Drawn(*map(np.array, zip(*self._drawn, strict=True)))

    @property
    def net(self) -> Network:
        """The network that was given, or the one read, with the draws' mean variances."""
        if self._net:
            return self._net
        return sequential.with_variances(self._layers, self.drawn.variances.mean(axis=0))

    def draw(self, seed: int) -> None:
        """Build one more model, with PyTorch's generator at `seed`, and run it."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model = self._factory(self._width)
            if not isinstance(model, torch.nn.Module):
                raise InputError(f"the factory must return an nn.Module; got {shown(model)}")
            if isinstance(model, NetworkModule):
                self._net = self._net or model.net
            elif not (self._net or self._layers):
                self._layers = sequential.layers_of(model, self._x.shape[1:])
            if self._net and keeps_pixels(self._net):
                raise InputError(
                    "the model must give one vector for each input, and keep_pixels gives one for "
                    "each pixel. Use another readout, such as pixel"
                )
            last, hidden, outputs = self._run(model)
        variances = np.empty(0) if self._net else sequential.variances(model)
        moments = outputs.mean(axis=1), np.square(outputs).mean(axis=1)
        products = hidden @ hidden.T / hidden.shape[1]
        drawn = Drawn(products, np.array(scales_of(last)), *moments, variances)
        if not all(np.isfinite(field).all() for field in drawn):
            raise InputError(f"the model's outputs are not finite at width {self._width}")
        if len(self) == 1 and outputs.any() and all(map(np.array_equal, drawn, self._drawn[0])):
            raise InputError(
                "the factory returns the same model every time. Let it build a new one, and set "
                "no seed in it"
            )
        self._drawn.append(drawn)

    def _run(self, model: Any) -> tuple[Any, Array, Array]:
        """The last layer, its input and its output."""
        calls: list[tuple[Any, Any, Any]] = []
        linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
        if not linears:
            raise InputError("the model must end in an nn.Linear, and it has none")

        def record(linear: Any, arguments: Any, output: Any) -> None:
            calls.append((linear, arguments[0], output.clone()))  # what follows may act in place

        hooks = [each.register_forward_hook(record) for each in linears]
        x = torch.tensor(self._x).to(linears[0].weight)
        if not isinstance(model, NetworkModule):
            x = x.movedim(-1, 1).contiguous()
        try:
            with torch.no_grad():
                outputs = model(x)
        except RuntimeError as error:
            raise InputError(
                f"the model fails on a batch of shape {tuple(x.shape)}, which is x with its "
                f"channels first: {error}"
            ) from error
        finally:
            for hook in hooks:
                hook.remove()
        if calls:
            last, hidden, of_last = calls[-1]
            if hidden.ndim == 2 and _holds_the_values(outputs, of_last):
                return last, on_host(hidden), on_host(of_last)
        raise InputError(
            "the model must end in an nn.Linear that acts on one vector for each input. Take off "
            "what follows it, such as a softmax"
        )


def _holds_the_values(outputs: Any, wanted: Any) -> bool:
    """Whether `outputs` is the tensor `wanted`, in any shape."""
    if not torch.is_tensor(outputs) or outputs.numel() != wanted.numel():
        return False
    return bool(outputs.ravel().allclose(wanted.ravel(), rtol=0, atol=0, equal_nan=True))
