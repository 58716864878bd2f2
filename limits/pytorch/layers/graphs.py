"""The layer for graphs. A sparse adjacency stays sparse."""

from typing import Any

import torch

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.layers.forms import LayerModule, form_of


@form_of(nn.Aggregate)
class AggregateModule(LayerModule):
    """y -> the weighted sum over each node's neighbours."""

    def forward(self, y: Any, adjacency: Any = None) -> Any:
        """`adjacency` is (count, nodes, nodes), or one matrix for each graph or for all of them."""
        if not len(y):  # as when the module is being built
            return y
        if adjacency is None:
            raise InputError(
                f"{self.label} needs graphs. Call the module on a list of widelimit.Graph, or as "
                "module(features, adjacency)"
            )
        if self.layer.normalize == "none":
            return self._sums(y, adjacency)
        degrees = self._sums(torch.ones_like(y[..., :1]), adjacency)
        is_lone = degrees == 0
        degrees = degrees.masked_fill(is_lone, 1)  # so that gradients stay finite
        if self.layer.normalize == "mean":
            return self._sums(y, adjacency) / degrees
        scales = degrees.rsqrt().masked_fill(is_lone, 0)
        return scales * self._sums(scales * y, adjacency)

    def _sums(self, y: Any, adjacency: Any) -> Any:
        if adjacency.layout == torch.strided:
            sums = adjacency @ y
        else:
            by_node = y.reshape(-1, adjacency.shape[1], y.shape[2]).transpose(0, 1)
            sums = torch.sparse.mm(adjacency, by_node.flatten(1))
            sums = sums.reshape(by_node.shape).transpose(0, 1).reshape(y.shape)
        return sums + y if self.layer.self_loops else sums
