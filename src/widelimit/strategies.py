"""Hypothesis strategies for networks and their inputs."""

from widelimit.verify.checks.strategies import (
    graphs,
    inputs,
    networks,
    networks_with_graphs,
    networks_with_inputs,
    networks_with_ragged_inputs,
    networks_with_sequences,
)

__all__ = [
    "graphs",
    "inputs",
    "networks",
    "networks_with_graphs",
    "networks_with_inputs",
    "networks_with_ragged_inputs",
    "networks_with_sequences",
]
