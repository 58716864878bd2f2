"""Hypothesis strategies for networks and their inputs."""

from widelimit.verify.checks.strategies import (
    inputs,
    networks,
    networks_with_inputs,
    networks_with_ragged_inputs,
)

__all__ = ["inputs", "networks", "networks_with_inputs", "networks_with_ragged_inputs"]
