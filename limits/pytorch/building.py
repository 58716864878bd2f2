"""From a network to a PyTorch module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.model.graphs import Graph
from widelimit.kernels.model.inputs import as_input_shape, is_ragged
from widelimit.kernels.model.layers import Labelled
from widelimit.kernels.model.network import Network, unrolled
from widelimit.kernels.support import hardware
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by, one_of, shown, whole_number
from widelimit.limits.networks.finite import FiniteNetwork, Width, checked_outputs
from widelimit.limits.networks.normals import Block
from widelimit.limits.pytorch import groups
from widelimit.limits.pytorch.layers.forms import Slot, Supply, module_at, pixels_of

PARAMETERIZATIONS = ("ntk", "standard")


class NetworkModule(torch.nn.Module):
    """A network at a finite width, as `to_module` builds it.

    Attributes:
        net: The network.
        input_shape: The (*pixels, channels) that it was built for.
        layers: A `Sequential` with a module for each layer, repeats written out. It takes
            channels last. Layers that are tied are one module, which stands at each of its uses.
        frozen: The names of the parameters of the layers with `trainable=False`.
    """

    def __init__(self, net: Network, shape: tuple[int, ...], steps: torch.nn.Sequential) -> None:
        super().__init__()
        self.net = net
        self.input_shape = shape
        self.layers = steps
        self.frozen = {name for name, each in self.named_parameters() if not each.requires_grad}

    def forward(self, x: Any, adjacency: Any = None) -> Any:
        """The network's outputs.

        Args:
            x: A batch of shape (count, *pixels, channels). The pixels may have any sizes that
                the layers allow. Or one `Graph`, or a list of graphs, or a list of tensors or
                arrays (*pixels, channels) whose pixels may differ. A list takes the dtype and the
                device of the parameters.
            adjacency: For a batch (count, nodes, channels): a tensor (count, nodes, nodes), or one
                matrix (nodes, nodes) for all the graphs, which may be sparse, in PyTorch or SciPy.
                Entry [a, b] is the weight with which node a reads node b.

        Returns:
            (count, outputs). After `keep_pixels`, a batch gives (count, *pixels, outputs), and a
            list gives (rows, outputs), with the rows of the kernel.
        """
        if isinstance(x, Graph | list | tuple) or is_ragged(x):
            if adjacency is not None:
                raise InputError("an adjacency goes with one tensor x. In a list, give each Graph")
            found = groups.of_list(x, like=next(self.parameters(), torch.empty(0)))
            for group in found:
                self._check_shape(group.x)
            return groups.as_rows(groups.through(self.layers, found))
        self._check_shape(x)
        if adjacency is None:
            return self.layers(x)
        return groups.through(self.layers, [groups.with_adjacency(x, adjacency)])[0].x

    def _check_shape(self, x: Any) -> None:
        has_the_axes = x.ndim == 1 + len(self.input_shape)
        if not has_the_axes or x.shape[-1] != self.input_shape[-1] or 0 in pixels_of(x):
            raise InputError(
                f"this module takes inputs such as {by(self.input_shape)}, with channels last; got "
                f"a batch of shape {tuple(x.shape)}. If channels come first, use x.movedim(1, -1)"
            )


def to_module(
    net: Network,
    input_shape: Sequence[int],
    *,
    width: Width,
    outputs: int = 1,
    seed: int | None = None,
    dtype: Any = torch.float32,
    parameterization: str | None = None,
) -> NetworkModule:
    """One random finite network, to train: the first that `sample` draws from `seed`.

    A layer's weights are W = sqrt(weight_var / fan-in) w and its biases B = sqrt(bias_var) b, for
    standard normals w and b. The parameterisation says which of these are the module's
    parameters. It changes the gradients, and not the outputs.

    Args:
        net: Any network, even one whose kernel has no formula. The parameters of a layer with
            `trainable=False` do not require gradients.
        input_shape: (*pixels, channels). The module also takes other sizes of pixels, unless a
            layer is tied to their size, as `Flatten`, `Local` and `Project` are. With a
            `PositionEmbedding`, give the longest input's. For graphs, any number of nodes serves.
        width: One number, or one for each hidden layer, as for `sample`.
        outputs: The width of a final dense layer.
        seed: By default it comes from PyTorch's generator.
        dtype: That of the parameters.
        parameterization: With "ntk" the parameters are w and b, and with "standard" W and B. The
            sum of products of an output's gradients then tends to `ntk` under the same
            parameterisation, and a layer whose `bias_var` is 0 has no bias. The default is
            "standard", except that such a layer has a bias too, which starts at 0.

    Returns:
        A module from (count, *pixels, channels) to (count, outputs). If the readout is
        `KeepPixels`, it gives (count, *pixels, outputs), with the pixels that reach that layer.
        It also takes a list of graphs or of sequences, and `module(features, adjacency)`.

    Examples:
        >>> from widelimit import Activation, Dense
        >>> net = Network(Dense(), Activation("relu"), Dense())
        >>> module = to_module(net, [3], width=8, outputs=2, parameterization="ntk")
        >>> tuple(module(torch.ones(5, 3)).shape)
        (5, 2)
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"dtype must be one such as torch.float32; got {shown(dtype)}")
    if parameterization is not None:
        parameterization = one_of("parameterization", parameterization, PARAMETERIZATIONS)
    seed = int(torch.randint(2**62, ())) if seed is None else whole_number("seed", seed, least=0)
    shape = as_input_shape(input_shape, net)

    def normals(finite: FiniteNetwork) -> Array:
        drawn: Array = Block(seed, 0, 1).networks(finite.normals, finite.tables, np.dtype(float))[0]
        return drawn

    return built(net, shape, width, outputs, normals, dtype, parameterization)


def built(
    net: Network,
    shape: tuple[int, ...],
    width: Width,
    outputs: int,
    normals: Callable[[FiniteNetwork], Array],
    dtype: Any,
    parameterization: str | None = None,
) -> NetworkModule:
    """As `to_module`, with what `normals` gives for the finite network's standard normals."""
    # This refuses the shapes and widths that do not fit, before any weights are drawn.
    finite = FiniteNetwork(net, shape, width, checked_outputs(outputs, net))
    hardware.require_memory(
        (8 + 2 * dtype.itemsize) * finite.normals,
        f"a module of {finite.normals:,} weights",
        "Use a smaller width",
    )
    unused = normals(finite)

    def draw(sizes: tuple[int, ...]) -> Array:
        nonlocal unused
        taken, unused = np.split(unused, [math.prod(sizes)])
        return taken.reshape(sizes)

    widths = iter([*finite.widths, outputs])
    supply = Supply(widths, draw, dtype, parameterization, finite.positions, tied={})
    steps, _ = _chain(unrolled(net), _Reaching(torch.empty(0, *shape, dtype=dtype)), supply)
    return NetworkModule(net, shape, steps)


class _Reaching(NamedTuple):
    """What reaches a layer. A batch of no inputs has its shape, and costs nothing to run."""

    batch: Any
    after_readout: bool = False


def _chain(
    layers: Sequence[Labelled], reaching: _Reaching, supply: Supply
) -> tuple[torch.nn.Sequential, _Reaching]:
    """The layers' modules, and what leaves the last."""
    steps = torch.nn.Sequential()
    for label, layer, branches in layers:
        chains = [_chain(branch, reaching, supply) for branch in branches]
        batch, after_readout = reaching
        pixels = () if after_readout else pixels_of(batch)
        modules = tuple(module for module, _ in chains)
        step = module_at(Slot(label, layer, pixels, batch.shape[-1], modules, supply))
        steps.append(step)

        reads_out = layer.is_readout or any(end.after_readout for _, end in chains)
        with torch.no_grad():
            # Not through __call__, which would show the empty batch to hooks on every module.
            reaching = _Reaching(step.forward(batch), after_readout or reads_out)
    return steps, reaching
