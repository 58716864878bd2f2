"""`nngp` and `ntk` on PyTorch's tensors, with autograd. It needs the extra `torch`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from widelimit.kernels import exact
from widelimit.kernels.gradients.pullback import pullback
from widelimit.kernels.model import parameters
from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import is_ragged
from widelimit.kernels.model.network import Network, with_symbols, with_values
from widelimit.kernels.support import extras
from widelimit.kernels.support.errors import InputError, shown

if TYPE_CHECKING:
    import torch
else:
    torch = extras.imported("torch", "torch", "this feature")


def nngp(
    net: Network,
    x1: Any,
    x2: Any = None,
    values: Mapping[str, Any] | None = None,
    *,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> torch.Tensor:
    """K(x, x') of `widelimit.nngp`, as a tensor that is differentiable in x, x' and the parameters.

    The gradient is finite at equal, opposite and blank inputs. There are no second derivatives.

    Args:
        net: The network, whose variances, factors and activations may have symbols.
        x1: A tensor (N1, *pixels, channels), or a list of N1 tensors whose pixels may differ. An
            array serves for inputs that need no gradient. Or a list of graphs, each
            `widelimit.Graph(features, adjacency)`, whose features may be a tensor that needs one.
        x2: N2 inputs, likewise. By default, `x1`.
        values: For each of `net.parameters`, a number or a tensor of one element. Those that are
            left out come from `net.values`.
        backend: As for `widelimit.nngp`. It also finds the gradient, always in float64.
        threads: How many; one for each core by default.
        progress: Whether to show work that lasts over two seconds, on standard error.

    Returns:
        K, with shape (N1, N2), on the inputs' device. It is float32 if they all are, and else
        float64. With `keep_pixels` it has a row for each output pixel.

    Examples:
        >>> import sympy, torch
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(weight_var=sympy.Symbol("w")), Activation("relu"), Dense())
        >>> w = torch.tensor(2.0, requires_grad=True)
        >>> nngp(net, torch.ones(1, 3), values={"w": w}).backward()  # K is w / 2
        >>> w.grad
        tensor(0.5000)
    """
    options = {"backend": backend, "threads": threads, "progress": progress}
    return _kernel(net, x1, x2, values, options, None)


def ntk(
    net: Network,
    x1: Any,
    x2: Any = None,
    values: Mapping[str, Any] | None = None,
    *,
    parameterization: str = "ntk",
    width: int | Sequence[int] | None = None,
    backend: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> torch.Tensor:
    """T(x, x') of `widelimit.ntk`, as a tensor that is differentiable in x, x' and the parameters.

    After a kink, as in ReLU, T has a cusp where two inputs are parallel. Its gradient there is the
    mean of those on opposite sides, which is exact for an input with itself.

    Args:
        net: As for `nngp`.
        x1: As for `nngp`.
        x2: As for `nngp`.
        values: As for `nngp`.
        parameterization: As for `widelimit.ntk`.
        width: As for `widelimit.ntk`.
        backend: As for `nngp`.
        threads: As for `nngp`.
        progress: As for `nngp`.

    Returns:
        T, with the shape, type and device that `nngp` gives.
    """
    options = {"backend": backend, "threads": threads, "progress": progress}
    return _kernel(net, x1, x2, values, options, (parameterization, width))


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors, which are the varying parameters' and then the inputs'."""

    net: Network  # with its values. Its parameters are those that vary
    sides: list[Any]  # each side's inputs, with a `_Place` where they have a tensor
    options: Mapping[str, Any]
    tangent: tuple[str, Any] | None  # for the NTK, its parameterization and width

    def inputs(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        def as_array(given: Any) -> Any:
            if isinstance(given, list):
                return [*map(as_array, given)]
            if not isinstance(given, _Place):
                return given
            array = _on_host(tensors[given.number])
            return array if given.adjacency is None else Graph(array, given.adjacency)

        first, second = map(as_array, self.sides)
        return first, second


@dataclass(frozen=True)
class _Place:
    number: int  # among the tensors
    adjacency: Any = None  # if the tensor is a graph's features


def _kernel(
    net: Network,
    x1: Any,
    x2: Any,
    values: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    tangent: tuple[str, Any] | None,
) -> torch.Tensor:
    general = with_symbols(net)
    if values is not None and not isinstance(values, Mapping):
        raise InputError(f"values must be a dict, such as {{'w': 2.0}}; got {shown(values)}")
    given = {str(name): value for name, value in (values or {}).items()}
    numbers = with_values(net, {name: _number(name, given[name]) for name in given}).values
    varying = {name: value for name, value in given.items() if _requires_grad(value)}
    fixed = {name: numbers[name] for name in numbers if name not in varying}
    if fixed:
        general = general.bind(**fixed)
    valued = with_values(general, {name: numbers[name] for name in general.parameters})

    tensors = [varying[name] for name in valued.parameters]

    def placed(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            return _Place(len(tensors) - 1)
        if isinstance(x, Graph) and x.tensor is not None:
            tensors.append(x.tensor)
            return _Place(len(tensors) - 1, x.adjacency.copy())
        return copy.deepcopy(x)  # autograd would not notice an array that changed before `backward`

    sides = [_side(x, placed) for x in (x1, None if x2 is x1 else x2)]
    return _Kernel.apply(_Call(valued, sides, options, tangent), *tensors)


def _side(x: Any, placed: Any) -> Any:
    if isinstance(x, Graph):
        return [placed(x)]
    if not isinstance(x, list | tuple) and not is_ragged(x):
        return placed(x)
    for one in x:
        if isinstance(one, list | tuple) and _requires_grad(one):
            raise InputError(
                "each input of a list must be one tensor. Join its parts with torch.stack"
            )
    return [*map(placed, x)]


def _requires_grad(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_requires_grad, value))
    return isinstance(value, torch.Tensor) and value.requires_grad


def _number(name: str, value: Any) -> float:
    if not isinstance(value, torch.Tensor):
        return parameters.finite(name, value)
    if value.numel() != 1:
        raise InputError(f"the parameter {name} must be one number; got shape {tuple(value.shape)}")
    return parameters.finite(name, value.item())


def _on_host(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:  # NumPy has none
        tensor = tensor.float()
    return tensor.numpy(force=True)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> torch.Tensor:
        x1, x2 = call.inputs(tensors)
        inputs = tensors[len(call.net.parameters) :]
        is_single = bool(inputs) and all(x.dtype == torch.float32 for x in inputs)
        options = {**call.options, "dtype": np.float32 if is_single else np.float64}
        if call.tangent is None:
            kernel = exact.nngp(call.net, x1, x2, **options)
        else:
            parameterization, width = call.tangent
            options |= {"parameterization": parameterization, "width": width}
            kernel = exact.ntk(call.net, x1, x2, **options)
        devices = [tensor.device for tensor in (*inputs, *tensors)]
        return torch.as_tensor(kernel, device=devices[0] if devices else None)

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], _: torch.Tensor) -> None:
        context.call, *tensors = arguments
        context.save_for_backward(*tensors)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
        in_inputs = any(context.needs_input_grad[1 + len(context.call.net.parameters) :])
        found = _Gradients.apply(context.call, in_inputs, cotangent, *context.saved_tensors)
        return None, *found


class _Gradients(torch.autograd.Function):
    """A function of its own, so that a second derivative is refused and not taken to be 0."""

    @staticmethod
    def forward(
        call: _Call, in_inputs: bool, cotangent: torch.Tensor, *tensors: torch.Tensor
    ) -> tuple[Any, ...]:
        found = pullback(
            call.net,
            {},
            *call.inputs(tensors),
            _on_host(cotangent),
            tangent=call.tangent is not None,
            inputs=in_inputs,
            standard_width=exact.standard_width(*call.tangent) if call.tangent else None,
            **call.options,
        )
        gradients: list[Any] = [found.parameters[name] for name in call.net.parameters]
        gradients += [None] * (len(tensors) - len(gradients))
        for side, in_side in zip(call.sides, (found.x1, found.x2), strict=True):
            if in_side is None:
                continue
            parts = zip(side, in_side, strict=True) if isinstance(side, list) else [(side, in_side)]
            for given, gradient in parts:
                if isinstance(given, _Place):
                    gradients[given.number] = gradient
        return tuple(map(_like, tensors, gradients))

    @staticmethod
    def setup_context(*_: Any) -> None:
        return

    @staticmethod
    def backward(*_: Any) -> None:
        raise InputError("the kernels have first derivatives only, and this needs a second")


def _like(tensor: torch.Tensor, gradient: Any) -> torch.Tensor | None:
    if gradient is None or not tensor.is_floating_point():
        return None
    return torch.as_tensor(gradient, dtype=tensor.dtype, device=tensor.device).reshape(tensor.shape)
