"""A claim for each type that a model file may name, so that none can be added unchecked."""

import functools

from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.layers import LAYER_TYPES, Activation
from widelimit.verify.claims.layers import (
    by_cubature,
    by_extrapolation,
    by_sampling,
    by_windows,
    cases,
)
from widelimit.verify.engine.claim import Claim


def claim_of(name: str) -> Claim:
    """That a registered type has the kernels of its finite networks. Its `trials` say how."""
    kind = LAYER_TYPES[name]
    *others, last = map(str, cases.axes_of(name))
    setting = f"on {', '.join(others)} and {last} pixel axes" if others else f"on {last} pixel axis"
    if keys := cases.tried_keys(name):
        setting += ", trying " + ", ".join(f"`{key}`" for key in keys)
    prefix = "activation" if name in ACTIVATIONS else "layer"
    claim = functools.partial(
        Claim,
        id=f"{prefix}-{name.replace('_', '-')}",
        source="widelimit's model files",
        section="Activations" if kind.is_activation else "Layers and readouts",
        formula="",
        order=2 if kind.is_activation else 0,
    )

    if averaging := kind.trials.largest_of:
        return claim(
            statement=f"`{name}` takes the largest value in `{averaging}`'s windows, {setting}.",
            methods=("exact",),
            calls=("sample",),
            examine=functools.partial(by_windows.examine, name),
        )
    calls: tuple[str, ...] = ("nngp", "ntk")
    if name in ACTIVATIONS and not has_tangent_kernel(Activation(name).function):
        calls = ("nngp",)
    kernels = " and the ".join(call.upper() for call in calls)
    examine = by_cubature.examine
    if not kind.trials.polynomial:
        examine = by_extrapolation.examine if kind.has_weights else by_sampling.examine
    return claim(
        statement=f"`{name}` has the {kernels} of its finite networks, {setting}.",
        methods=("exact",) if kind.trials.polynomial else ("statistical",),
        calls=calls,
        examine=functools.partial(examine, name),
    )


CLAIMS = [claim_of(name) for name, kind in LAYER_TYPES.items() if not kind.trials.written_by_hand]
