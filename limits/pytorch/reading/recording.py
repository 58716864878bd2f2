"""Watch a model's operations as it runs, and keep the labels of every tensor up to date."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.reading.calls import Call, tensors_in
from widelimit.limits.pytorch.reading.graph import Graph
from widelimit.limits.pytorch.reading.labels import Origin, Unread
from widelimit.limits.pytorch.reading.places import Place, Places
from widelimit.limits.pytorch.reading.rules import CONSTANTS, MOVES, RULES

_TO_PYTHON = {"numpy", "tolist", "__array__", "__dlpack__"}  # they pass the dispatcher by
_PARAMETRIZED = (
    "it computes with a parameter, other than by scaling it. If the weights are parametrized, fix "
    "them with nn.utils.parametrize.remove_parametrizations"
)


class Recording(TorchDispatchMode):
    """Sees each ATen operation. In inference mode they come whole, as `torch.export` has them.

    Attributes:
        fatal: The first thing that makes the whole run unreadable, whatever its output holds.
    """

    def __init__(self, graph: Graph, places: Places) -> None:
        super().__init__()
        self.graph = graph
        self.ledger = graph.ledger
        self.fatal: Unread | None = None
        self._places = places
        self._outermost: Call | None = None

    def __torch_dispatch__(
        self, function: Any, types: Any, given: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        call = Call(function, given, keywords or {}, self._outermost)
        self._outermost = call.within or call
        try:
            return self._result_of(call)
        finally:
            self._outermost = call.within

    def _place_of(self, call: Call) -> Place:
        return self._places.here((call.within or call).name)

    def _result_of(self, call: Call) -> Any:
        tags = call.function.tags
        is_random = torch.Tag.nondeterministic_seeded in tags
        if not is_random and not any(map(self.ledger.knows, call.tensors)):
            return call.run()
        if call.name not in RULES and call.name not in MOVES:
            with self:
                result = call.function.decompose(*call.given, **call.keywords)
            if result is not NotImplemented:
                return result
            if call.function.is_view or torch.Tag.inplace_view in tags:
                return self._viewed(call)

        self.graph.place = self._place_of(call)
        if any(map(self.ledger.is_parameter, call.written)):
            raise self._give_up("it changes a parameter in place")
        known = call.look_up(self.ledger)
        call.run()
        results = [*tensors_in(call.result), *call.written]
        if not results or (torch.Tag.dynamic_output_shape in tags and call.name not in MOVES):
            self.left_pytorch(known)
        found = self._labels_of(call, known, is_random=is_random)
        for tensor in call.written:
            if not any(tensor is result for result in tensors_in(call.result)):
                self.ledger.write(tensor, found[-1])
        for number, tensor in enumerate(tensors_in(call.result)):
            if not self.ledger.is_parameter(tensor):
                self.ledger.write(tensor, found[min(number, len(found) - 1)])
        return call.result

    def _viewed(self, call: Call) -> Any:
        dtype = call.given[0].dtype
        if any(view.dtype != dtype for view in tensors_in(call.run())):
            self.graph.place = self._place_of(call)
            raise self._give_up("it takes the bits of a tensor for another dtype")
        return call.result

    def _labels_of(self, call: Call, known: list[Array], *, is_random: bool) -> list[Any]:
        """Those of each result. The last also serves for any later results."""
        if call.name in CONSTANTS or not (known or is_random):
            return [0]
        try:
            if call.name in MOVES:
                return [self._moved(call)]
            if unread := first_unread(known):
                return [unread]
            if call.name in RULES:
                found = RULES[call.name](self.graph, call)
                found = found if isinstance(found, tuple) else (found,)
                if len(found) == len(tensors_in(call.result)):
                    return list(found)
                return [*found, self._unread("the indices that it gives are used")]
        except InputError as error:
            is_parametrized = self._are_parameters(known) and call.name != "linear"
            return [self._unread(_PARAMETRIZED if is_parametrized else error)]
        if is_random:
            return [self._unread("it draws random numbers, other than as plain dropout")]
        if self._are_parameters(known):
            return [self._unread(_PARAMETRIZED)]
        part = f"its step {call.name}" if call.within else "it"
        return [self._unread(f"no layer does what {part} does")]

    def _moved(self, call: Call) -> Any:
        def labelled(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [labelled(each) for each in value]
            labels = call.operand(value).labels
            if labels is None:
                return torch.zeros(value.shape, dtype=torch.int64)
            return torch.tensor(labels)

        if not call.result.is_floating_point():
            raise InputError(f"it turns values into {call.result.dtype}")
        if call.name in ("clone", "_to_copy"):
            return call.labels()
        if call.name == "copy":
            return labelled(call["src"]).numpy()
        if call.name == "constant_pad_nd":
            return call.function(labelled(call["self"]), call["pad"]).numpy()
        moved, *settings = call.given
        indices = [call.operand(tensor).labels for tensor in tensors_in(settings)]
        if known := [labels for labels in indices if labels is not None]:
            if any(tensor.dtype == torch.bool for tensor in tensors_in(settings)):
                self.left_pytorch(known)  # the result's shape depends on them
            raise InputError(
                "its indices depend on the input. For tokens, give one-hot vectors to an nn.Linear"
            )
        settings = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, settings)
        return call.function(labelled(moved), *settings).numpy()

    def _are_parameters(self, known: list[Array]) -> bool:
        if not known or min(labels.min() for labels in known) <= 0:
            return False
        return all(isinstance(self.ledger.only_source(labels)[0], Origin) for labels in known)

    def _unread(self, cause: object) -> int:
        return self.ledger.add_unread(Unread(self.graph.place.refusal(cause), self.graph.progress))

    def _give_up(self, cause: str) -> InputError:
        self.fatal = self.fatal or Unread(self.graph.place.refusal(cause), self.graph.progress)
        return self.fatal.error

    def left_pytorch(self, known: list[Array]) -> None:
        """Values with these labels became Python's numbers, or a shape, which no label follows."""
        if not known or self._are_parameters(known):
            return
        if self.graph.place.in_hook:
            self.graph.caution(
                "a forward hook takes values out of PyTorch. It is read as only watching. If it "
                "changes any value by them, remove it"
            )
            return
        raise self._give_up("it makes the model's next steps depend on its input, or on chance")

    def saw_method(self, name: str, tensor: Any) -> None:
        """A method that the dispatcher does not see, or does not tell from PyTorch's own calls."""
        is_from_a_rule = self._outermost is not None  # as under TorchScript
        labels = None if is_from_a_rule else self.ledger.of(tensor)
        if labels is None:
            return
        self.graph.place = self._places.here(name)
        if name in _TO_PYTHON:
            self.left_pytorch([labels])
        elif not self.graph.place.in_hook:
            self.graph.caution(
                "it detaches a tensor. If that reaches the output, the network's NTK is not the "
                "model's. Its NNGP is"
            )


class Methods(TorchFunctionMode):
    """Passes some methods on to a recording. Any such mode also turns off fused transformers."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, given: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # of a property
            name = getattr(function.__self__, "__name__", "")
        if name in _TO_PYTHON or name in ("detach", "data"):
            self._recording.saw_method(name, given[0])
        return function(*given, **(keywords or {}))


def first_unread(known: Sequence[Array]) -> int:
    """The label of the earliest value among them that could not be read, or 0."""
    return max((int(np.max(each[each < 0])) for each in known if each.min() < 0), default=0)
