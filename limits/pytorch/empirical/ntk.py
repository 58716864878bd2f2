"""The empirical NTK of a module."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from widelimit.kernels.support.errors import InputError, shown, whole_number
from widelimit.limits.pytorch.empirical.assembly import assembled
from widelimit.limits.pytorch.empirical.derivatives import OtherPathError
from widelimit.limits.pytorch.empirical.independence import require_independence
from widelimit.limits.pytorch.empirical.inputs import Inputs
from widelimit.limits.pytorch.empirical.isolation import IsolatedModule
from widelimit.limits.pytorch.empirical.routes import surveyed


def empirical_ntk(
    module: Any,
    x1: Any,
    x2: Any = None,
    per_output: bool = False,
    *,
    output: Callable[[Any], Any] | None = None,
    memory: int | None = None,
    progress: bool = True,
) -> Any:
    """T_ab(x, x') = sum over p of df_a(x)/dp df_b(x')/dp, at the module's present parameters.

    The sum is over the parameters that require gradients. Dense, convolutional and embedding
    layers need no Jacobian. The module is left as it was.

    Args:
        module: Any `nn.Module` f whose output for one input depends neither on the rest of the
            batch nor on chance. For most, that means calling `eval()` first. Its output has a row
            for each input, which is flattened to O numbers: at most 100,000.
        x1: N1 inputs along the first axis, in the module's own layout: a tensor, an array or a
            list. Floats are brought to the module's dtype, and integers stay as they are. A tuple
            of arrays is passed as several arguments, and a dict as keywords.
        x2: N2 more. By default it is `x1`, which halves the work.
        per_output: Whether to give every T_ab, or the mean over a of T_aa.
        output: Chooses the tensor from what the module returns, as `lambda out: out.logits` does.
        memory: About how many bytes to work in, on the module's device. The result and a copy of
            the parameters come on top. By default it is 1 GiB, or what one input needs.
        progress: Whether to show work that lasts over two seconds, on standard error.

    Returns:
        A tensor of shape (N1, N2), or with `per_output` (N1, N2, O, O), with no gradient. It is on
        the module's device and in its dtype, or in float32 for half precision.

    Examples:
        >>> layer = torch.nn.Linear(2, 3)  # its kernel is x . x' + 1
        >>> empirical_ntk(layer, [[1.0, 0.0], [1.0, 2.0]]).tolist()
        [[2.0, 2.0], [2.0, 6.0]]
    """
    if per_output not in (True, False):
        raise InputError(f"per_output must be True or False; got {shown(per_output)}")
    if output is not None and not callable(output):
        raise InputError(f"output must be a function of the module's output; got {shown(output)}")
    if memory is not None:
        memory = whole_number("memory, in bytes,", memory)

    with _plain_autograd():
        model = IsolatedModule(module, output)
        parameter = next(iter(model.parameters.values()))
        given = [Inputs("x1", x1, like=parameter)]
        if x2 is not None and x2 is not x1:
            given.append(Inputs("x2", x2, like=parameter))
        with _in_full_precision(parameter), _differentiable(module):
            require_independence(model, given)
            with model.on_copies():
                kernel = _kernel(
                    model, given, per_output=per_output, memory=memory, progress=progress
                )
    _require_finite(kernel, given)
    return kernel


@contextlib.contextmanager
def _plain_autograd() -> Iterator[None]:
    """Gradients, whatever the caller has turned off, and nothing compiled."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class PlainWeightNorm(torch.overrides.TorchFunctionMode):
    """g v / |v| as written. PyTorch's fused CUDA kernel has float32's accuracy even in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(v: Any, g: Any, dim: int = 0) -> Any:
            return v * (g / torch.norm_except_dim(v, 2, dim))

        return (plain if func is torch._weight_norm else func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def _in_full_precision(parameter: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(parameter.device.type, enabled=False))
        if parameter.is_cuda and parameter.dtype == torch.float64:
            stack.enter_context(PlainWeightNorm())
        yield


@contextlib.contextmanager
def _differentiable(module: Any) -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass after `eval()`."""
    cudnn = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        if any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
            stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


def _kernel(model: IsolatedModule, given: Sequence[Inputs], **settings: Any) -> Any:
    sides = [surveyed(model, inputs) for inputs in given]
    if sides[0].outputs != sides[-1].outputs:
        raise InputError(
            f"the module has {sides[0].outputs} outputs for an input of x1, and "
            f"{sides[-1].outputs} for one of x2. They must be as many"
        )
    with contextlib.suppress(OtherPathError):
        return assembled(model, sides, **settings)
    # The module's path depends on its input, as in a mixture of experts. So assume no structure.
    return assembled(model, [side._replace(uses=[]) for side in sides], **settings)


def _require_finite(kernel: Any, given: Sequence[Inputs]) -> None:
    if kernel.min().isfinite() and kernel.max().isfinite():  # these need no temporary
        return
    bad = ~kernel.isfinite().reshape(*kernel.shape[:2], -1).all(2)
    # One bad input spoils its whole row or column.
    row, column = int(bad.sum(1).argmax()), int(bad.sum(0).argmax())
    raise InputError(
        f"the kernel is not finite, as between x1[{row}] and {given[-1].name}[{column}]. Look for "
        "NaN or infinity in those inputs, in the parameters, or in a derivative such as that of "
        f"sqrt at 0. Or it is too large for {kernel.dtype}"
    )
