"""`from_module`: the network that a PyTorch module is a draw from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from widelimit.kernels.model.inputs import as_input_shape
from widelimit.kernels.model.network import Network
from widelimit.kernels.support.errors import InputError, shown
from widelimit.limits.pytorch.building import NetworkModule
from widelimit.limits.pytorch.layouts import layouts_to_try
from widelimit.limits.pytorch.reading import cautions
from widelimit.limits.pytorch.reading.running import Output, Run, require_values, run
from widelimit.limits.pytorch.reading.writing import Outline


def from_module(
    model: torch.nn.Module,
    input_shape: Sequence[int],
    *,
    layout: str | None = None,
    output: Output = None,
) -> Network:
    """The network that a module is a draw from, with the variances that its parameters have.

    A layer's `weight_var` is its weights' mean square times their fan-in, and its `bias_var` is
    its biases' mean square. It is `trainable` if its weights require gradients, and weights that
    are used twice get a `tie`.

    The module is run on two blank inputs, in its present mode, and is left as it was. What the
    network cannot express is refused with its place, or gets an `AccuracyWarning`. So do
    parameters that are not centred Gaussians, where the kernel depends on that.

    Args:
        model: A module of one tensor, whose steps may depend on shapes but not on values. One from
            `to_module` gives the network that it was made from.
        input_shape: (*pixels, channels), as everywhere here, whatever layout the module takes.
        layout: How the module takes a batch: "channels_first" is (count, channels, *pixels),
            "channels_last" is (count, *pixels, channels), and "sequence_first" is (steps, count,
            channels). By default it is the first of these in which the module can be read.
        output: Chooses the tensor from what the module returns, as `lambda out: out[1][-1]` does
            for an RNN's last state. By default it is that tensor, or the first of a tuple.

    Returns:
        The network. If the model's output has pixels, its readout is `KeepPixels`.

    Examples:
        >>> from torch.nn import Linear, ReLU, Sequential
        >>> net = from_module(Sequential(Linear(3, 8), ReLU(), Linear(8, 1)), [3])
        >>> [layer["type"] for layer in net.to_dict()["layers"]]
        ['dense', 'relu', 'dense']
    """
    if isinstance(model, NetworkModule):
        as_input_shape(input_shape, model.net)
        cautions.warn_of_hooks(model)
        cautions.warn_of_changes(model)
        return model.net
    found = best_run(model, as_input_shape(input_shape), layout, output)
    outline, net = outline_of(found)
    cautions.warn_of(found.graph.cautions)
    cautions.warn_of(cautions.of_parameters(outline))
    return net


def best_run(model: Any, shape: tuple[int, ...], layout: str | None, output: Output) -> Run:
    """The first run in which the model is read, or else the one that came furthest."""
    require_values(model)
    if output is not None and not callable(output):
        raise InputError(f"output must be a function of the module's output; got {shown(output)}")
    best = None
    for each in layouts_to_try(layout, 1 + len(shape)):
        found = run(model, shape, each, output)
        if not isinstance(found.outcome, InputError):
            return found
        if best is None or found.fit > best.fit:
            best = found
    assert best
    if layout is None and best.layout == "sequence_first":  # the guess that is least expected
        note = "With the layout sequence_first, in which it was read furthest"
        return best._replace(outcome=InputError(f"{note}: {best.outcome}"))
    return best


def outline_of(found: Run) -> tuple[Outline, Network]:
    """What a run read, and its network with the variances of the model that was run."""
    if isinstance(found.outcome, InputError):
        raise found.outcome
    outline = Outline(found.graph, found.outcome)
    return outline, outline.network(np.array([entries.variance for entries in outline.weights]))
