"""A claim for each type that a model file may name, so that none can be added unchecked."""

import functools

from widelimit.kernels.model import layers as nn
from widelimit.kernels.model.functions.activations import ACTIVATIONS
from widelimit.kernels.model.functions.conditions import has_tangent_kernel
from widelimit.kernels.model.layer_tables import keys_of
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.verify.claims.layers import by_cubature, by_sampling, cases, max_pool
from widelimit.verify.engine.claim import Claim

_NOT_LINEAR = (nn.Activation, nn.LayerNorm, nn.Dropout)


def _claim(name: str) -> Claim:
    kind = LAYER_TYPES[name]
    is_activation = kind is nn.Activation
    *others, last = map(str, cases.axes_of(name))
    setting = f"on {', '.join(others)} and {last} pixel axes"
    if keys := keys_of(name):
        setting += ", trying " + ", ".join(f"`{key}`" for key in keys)
    claim = functools.partial(
        Claim,
        id=f"{'activation' if name in ACTIVATIONS else 'layer'}-{name.replace('_', '-')}",
        source="widelimit's model files",
        section="Activations" if is_activation else "Layers and readouts",
        formula="",
        order=int(is_activation),
    )
    if kind is nn.MaxPool:
        return claim(
            statement=f"`{name}` takes the largest value in `avg_pool`'s windows, {setting}.",
            methods=("exact",),
            calls=("sample",),
            examine=functools.partial(max_pool.examine, name),
        )
    lacks_ntk = name in ACTIVATIONS and not has_tangent_kernel(nn.Activation(name).function)
    calls = ("nngp",) if lacks_ntk else ("nngp", "ntk")
    kernels = " and the ".join(call.upper() for call in calls)
    statement = f"`{name}` has the {kernels} of its finite networks, {setting}."
    sampled = kind in _NOT_LINEAR
    return claim(
        statement=statement,
        methods=("statistical" if sampled else "exact",),
        calls=calls,
        examine=functools.partial(by_sampling.examine if sampled else by_cubature.examine, name),
    )


CLAIMS = [_claim(name) for name in LAYER_TYPES]
