"""Run a model once under a recording, in one layout, and leave it as it was."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support import hardware
from widelimit.kernels.support.errors import InputError, shown
from widelimit.limits.pytorch.empirical import chance
from widelimit.limits.pytorch.layouts import laid_out
from widelimit.limits.pytorch.module_state import attributes_kept
from widelimit.limits.pytorch.reading import arrangement
from widelimit.limits.pytorch.reading.graph import BATCH, Graph, Node
from widelimit.limits.pytorch.reading.labels import Ledger, Unread
from widelimit.limits.pytorch.reading.places import Place, Places, title
from widelimit.limits.pytorch.reading.recording import Methods, Recording, first_unread

Output = Callable[[Any], Any] | None

_BYTES_FOR_AN_ENTRY = 100  # its value, its label, and the arrays that sort it


class Run(NamedTuple):
    """What one run showed.

    Attributes:
        outcome: The node of the output, or why there is none.
        fit: How well the layout suits the model: how far it was read, and whether it ran at all.
    """

    layout: str
    graph: Graph
    outcome: Node | InputError
    fit: tuple[float, bool]


def require_values(model: Any) -> None:
    """Refuse what is no module, or has parameters that are not plain real numbers."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"the model must be a torch.nn.Module; got {shown(model)}")
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            cause = None
            if torch.nn.parameter.is_lazy(parameter):
                cause = "its parameters are lazy. Run the model once to initialise them"
            elif parameter.is_meta or not parameter.numel():
                cause = "its parameters hold no values. Build it on a real device, with units"
            elif not parameter.is_floating_point() or parameter.layout != torch.strided:
                cause = f"its parameters are {parameter.dtype}, and must be dense real floats"
            if cause:
                raise InputError(f"{title(name, module)}: {cause}")


def chosen_output(result: Any, output: Output) -> Any:
    """The tensor that counts. Of a tuple, such as an `nn.RNN` returns, it is the first."""
    if output is not None:
        result = output(result)
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    if not torch.is_tensor(result):
        raise InputError(
            f"the model's output is a {type(result).__name__}, and must be one tensor. Choose it "
            "with an argument such as output=lambda out: out.logits"
        )
    return result


def like_parameters(model: Any, batch: Any) -> Any:
    """The batch on the model's device, and in its dtype."""
    for parameter in model.parameters():
        return batch.to(parameter.device, parameter.dtype)
    return batch.to(torch.get_default_dtype())


def run(model: Any, shape: tuple[int, ...], layout: str, output: Output) -> Run:
    """Record the model on blank inputs of that (*pixels, channels)."""
    size = _BYTES_FOR_AN_ENTRY * BATCH * math.prod(shape)
    hardware.require_memory(size, "reading the model", "Use a smaller input_shape")
    graph = Graph(Ledger(model), shape)
    places = Places(model, inspect.currentframe())
    recording = Recording(graph, places)
    whole = Place(title("", model))
    # Gradients stay enabled, though none are kept, to show where the model turns them off.
    with _left_as_it_was(model) as has_drawn, torch.inference_mode(), torch.enable_grad():
        labels = laid_out(torch.tensor(graph.labels(graph.input), device="cpu"), layout)
        batch = like_parameters(model, torch.zeros(labels.shape))
        graph.ledger.write(batch, labels.numpy())
        try:
            with Methods(recording), recording:
                result = chosen_output(model(batch), output)
        except Exception as error:  # a model may refuse a shape with any exception
            if recording.fatal:
                return Run(layout, graph, recording.fatal.error, (recording.fatal.progress, True))
            if isinstance(error, InputError):
                return Run(layout, graph, error, (graph.progress, True))
            failure = InputError(
                f"{places.of_error(error)}: it fails on a batch of shape "
                f"{tuple(batch.shape)}: {error}. Give the input's shape as (*pixels, channels)"
            )
            failure.__cause__ = error
            return Run(layout, graph, failure, (graph.progress, False))
        graph.place = whole
        found = recording.fatal or _node_of(graph, result)
        if has_drawn():
            cause = "the model draws random numbers from Python or NumPy. Call eval() on it"
            found = Unread(whole.refusal(cause), graph.progress)
    if isinstance(found, Unread):
        return Run(layout, graph, found.error, (found.progress, True))
    return Run(layout, graph, found, (math.inf, True))


def _node_of(graph: Graph, result: Any) -> Node | Unread:
    labels = graph.ledger.of(result)
    if labels is not None and (unread := first_unread([labels])):
        return graph.ledger.unread(unread)
    try:
        if labels is None:
            raise InputError("it does not depend on the input")
        node, within = arrangement.units(graph, labels)
        rows = within[within % node.channels == 0] // node.channels
        inputs, pixels = np.divmod(rows, node.area)
        if inputs[0] or (np.diff(pixels[inputs == 0]) < 0).any():
            raise InputError("its inputs or its pixels are reordered")
    except InputError as error:
        return Unread(graph.place.refusal(error), graph.progress)
    return node


@contextlib.contextmanager
def _left_as_it_was(model: Any) -> Iterator[Callable[[], bool]]:
    """Undo what a pass changes. It gives a test of whether Python or NumPy have drawn since."""
    buffers = [(each, each.data) for each in model.buffers()]
    others = chance.other_generators()
    states = {each: each.get_state() for each in [*others, *chance.torch_generators(model)]}
    try:
        for buffer, values in buffers:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data = values.clone()
        with attributes_kept(model):
            yield lambda: not all(chance.same(each.get_state(), states[each]) for each in others)
    finally:
        for buffer, values in buffers:
            buffer.data = values
        for generator, state in states.items():
            generator.set_state(state)
