"""Noticing that a forward pass drew random numbers, however rarely they change its outputs."""

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from widelimit.kernels.support.errors import InputError

ADVICE = "Call module.eval() first, and see that any dropout follows self.training"


class Generator(NamedTuple):
    """How to read and write the state of a source of random numbers."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def torch_generators(module: Any) -> list[Generator]:
    """The default ones of the CPU and of the module's devices, and any that it holds itself."""
    generators = [Generator(torch.get_rng_state, torch.set_rng_state)]
    for device in {parameter.device for parameter in module.parameters()}:
        if device.type != "cpu":
            backend = getattr(torch, device.type)
            get_state = functools.partial(backend.get_rng_state, device)
            set_state = functools.partial(backend.set_rng_state, device=device)
            generators.append(Generator(get_state, set_state))
    for part in module.modules():
        held = [value for value in vars(part).values() if type(value) is torch.Generator]
        generators += [Generator(each.get_state, each.set_state) for each in held]
    return generators


def other_generators() -> list[Generator]:
    """The global ones of Python and NumPy."""
    return [
        Generator(random.getstate, random.setstate),
        Generator(np.random.get_state, np.random.set_state),
    ]


@contextlib.contextmanager
def draws_refused(generators: Sequence[Generator]) -> Iterator[None]:
    """Put back any generator that is used within it, and then refuse the module."""
    states = [generator.get_state() for generator in generators]
    drew = False
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if not same(generator.get_state(), state):
                generator.set_state(state)
                drew = True
    if drew:
        raise InputError(
            f"the module draws random numbers, so its output depends on chance. {ADVICE}"
        )


def same(state: Any, other: Any) -> bool:
    if torch.is_tensor(state):
        return bool(torch.equal(state, other))
    return pickle.dumps(state) == pickle.dumps(other)
