"""Draw someone's model under a seed, and find how to run it on a batch."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.errors import InputError, shown
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.empirical import chance
from widelimit.limits.pytorch.empirical.inputs import Inputs
from widelimit.limits.pytorch.layouts import laid_out, layouts_to_try
from widelimit.limits.pytorch.reading.running import Output, chosen_output, like_parameters, run

Factory = Callable[[int], Any]

SAME_MODEL = (
    "the factory returns the same model every time. Let it build a new one, and set no seed in it"
)


def require_factory(factory: object) -> None:
    if not callable(factory) or hasattr(type(factory), "forward"):
        raise InputError(
            f"factory must be a function from a width to a model; got {shown(factory)}"
        )


def first_seed(seed: int, width: int) -> int:
    """Models take consecutive seeds: PyTorch keeps only 32 bits, so random ones would collide."""
    return int(np.random.default_rng([seed, width]).integers(2**31))


@contextlib.contextmanager
def drawn_model(factory: Factory, width: int, seed: int) -> Iterator[Any]:
    """A new model. The global generators follow `seed` within the block, and are then put back."""
    others = {generator: generator.get_state() for generator in chance.other_generators()}
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            for generator in torch.default_generator, *torch.cuda.default_generators[: len(gpus)]:
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed ^ 2**31)  # at PyTorch's seed, it would give the same bits
            model = factory(width)
            if not isinstance(model, torch.nn.Module):
                raise InputError(f"the factory must return an nn.Module; got {shown(model)}")
            yield model
    finally:
        for generator, state in others.items():
            generator.set_state(state)


class Feeding(NamedTuple):
    """How the models of a factory take the inputs, and where their outputs have a row for each.

    Attributes:
        layout: That of the first argument.
        as_floats: Whether whole numbers are passed as floats. As tokens, they are not.
        axis: The output's axis that runs over the inputs.
    """

    inputs: Inputs
    output: Output
    layout: str
    as_floats: bool = False
    axis: int = 0

    def batch(self, rows: Any = slice(None)) -> list[Any]:
        first, *others = self.inputs.rows(slice(None))
        return [laid_out(first[rows], self.layout), *(other[rows] for other in others)]

    def outputs(self, model: Any, rows: Any = slice(None)) -> Any:
        """What the model gives, in its own shape."""
        first, *others = self.batch(rows)
        if self.as_floats:
            first = like_parameters(model, first)
        try:
            result = self.inputs.passed_to(model, [first, *others])
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(
                f"the model fails on a batch of shape {tuple(first.shape)}, which is x with the "
                f"layout {self.layout}: {error}"
            ) from error
        return chosen_output(result, self.output)

    def with_axis(self, model: Any) -> "Feeding":
        """Where several axes have the batch's length, one more input shows which it is."""
        count = self.inputs.count
        shape = self.outputs(model).shape
        axes = [axis for axis, size in enumerate(shape) if size == count]
        if len(axes) > 1:
            longer = self.outputs(model, [*range(count), 0]).shape
            axes = [axis for axis in axes if longer[axis] == count + 1]
        if len(axes) != 1:
            raise InputError(
                f"the model's output has shape {tuple(shape)}, and must have one axis that runs "
                f"over the {count} inputs"
            )
        return self._replace(axis=axes[0])


def feeding_for(model: Any, x: Any, layout: str | None = None, output: Output = None) -> Feeding:
    """The way in which the model runs on `x`. If there are several, reading it decides."""
    inputs = Inputs("x", x, like=like_parameters(model, torch.empty(0)))
    first = inputs.rows(slice(1))[0]
    if isinstance(model, NetworkModule):
        layout = layout or "channels_last"
    found = []
    failures = []
    for each in layouts_to_try(layout, first.ndim):
        for as_floats in (False,) if first.is_floating_point() else (False, True):
            try:
                with torch.no_grad():
                    found.append(Feeding(inputs, output, each, as_floats).with_axis(model))
                break
            except InputError as error:
                failures.append(error)
    if not found:
        raise failures[0]
    if len(found) == 1:
        return found[0]
    fits = [run(model, tuple(first.shape[1:]), each.layout, output).fit for each in found]
    if max(fits)[0] == 0:
        raise InputError(
            f"the model runs on x as {' and as '.join(each.layout for each in found)}. Say which "
            'it takes: layout="channels_last" passes x as it is'
        )
    return found[fits.index(max(fits))]


class LastLinear(NamedTuple):
    """The `nn.Linear` whose output is the model's, what reached it, and how often it ran."""

    module: Any
    hidden: Any
    outputs: Any
    runs: int


def with_last_linear(model: Any, feeding: Feeding) -> tuple[Any, LastLinear | None]:
    """The model's outputs, and the layer that they come straight from, if there is one."""
    calls: list[tuple[Any, Any, Any]] = []

    def record(linear: Any, arguments: Any, output: Any) -> None:
        if arguments:
            calls.append((linear, arguments[0], output.clone()))  # what follows may act in place

    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for linear in linears:
            hooks.enter_context(linear.register_forward_hook(record))
        outputs = feeding.outputs(model)
    if not calls or not _holds_the_values(outputs, calls[-1][2]):
        return outputs, None
    return outputs, LastLinear(*calls[-1], runs=sum(call[0] is calls[-1][0] for call in calls))


def _holds_the_values(outputs: Any, wanted: Any) -> bool:
    """Whether `outputs` is the tensor `wanted`, in any shape."""
    if outputs.numel() != wanted.numel() or outputs.dtype != wanted.dtype:
        return False
    return bool(outputs.ravel().allclose(wanted.ravel(), rtol=0, atol=0, equal_nan=True))
