"""Realistic bugs, on the kernel's side and on the finite networks'. The suite must catch each."""

import dataclasses

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels import geometry, rules
from widelimit.kernels.activations import k12
from widelimit.limits import finite, operations
from widelimit.verify.run import run


def changed_result(owner, name, change):
    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *given: change(original(*given), *given))

    return plant


def changed_layer(owner, name, change):
    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda layer, *rest: original(change(layer), *rest))

    return plant


def rule(name, change):
    return lambda patch: patch.setattr(rules, name, change(getattr(rules, name)))


def finite_layer(change):
    def changed(result, *_):
        return dataclasses.replace(result[0], **change(result[0])), result[1]

    return changed_result(finite, "weighted", changed)


def padded_a_pixel_late(sources, window, outputs):
    return np.where(window.padding == "same", np.minimum(sources + 1, window.size - 1), sources)


def flipped(constants, *_):
    return constants | {key: constants[key][::-1] for key in {"filter_var"} & set(constants)}


def stride_from_the_far_end(result, layer, pixels):
    patches, shape = result
    count = np.prod(pixels)
    return (
        np.where(patches < count, count - 1 - patches, count) if max(layer.strides) > 1 else patches
    ), shape


def zeros_for_circular(layer):
    return dataclasses.replace(layer, padding="same") if layer.padding == "circular" else layer


def shared(layer):
    return wl.Conv(**vars(layer)) if isinstance(layer, wl.Local) else layer


def unscaled_dropout(patch):
    patch.setattr(rules, "DROPOUT", k12)


BUGS = {
    "kernel: padding off by one": (
        changed_result(geometry.Window, "sources", padded_a_pixel_late),
        "nd-convolutions",
    ),
    "kernel: a flipped filter": (
        changed_result(rules, "constants", flipped),
        "non-uniform-filters",
    ),
    "kernel: a dropped bias": (rule("CONV", lambda conv: conv - rules.bias_var), "pixel-readout"),
    "kernel: flatten divides by d + 1": (
        rule("FLATTEN", lambda _: k12 / (rules.pixels + 1)),
        "unequal-widths",
    ),
    "kernel: pooling divides by the window once": (
        rule("POOL", lambda pool: 2 * pool),
        "strides-and-pooling",
    ),
    "kernel: sd for variance": (
        rule("DENSE", lambda dense: dense.subs(rules.weight_var, rules.weight_var**2)),
        "one-hidden-layer",
    ),
    "kernel: shared LCN weights": (
        rule("LOCAL", lambda _: rules.CONV),
        "lcn-cross-pixel-corrected",
    ),
    "kernel: dropout changes nothing": (unscaled_dropout, "dropout"),
    "finite: a flipped stride": (
        changed_result(operations, "patches", stride_from_the_far_end),
        "strides-and-pooling",
    ),
    "finite: zeros for circular padding": (
        changed_layer(operations, "patches", zeros_for_circular),
        "cnn-equivariance",
    ),
    "finite: a dropped bias": (finite_layer(lambda _: {"bias_std": 0.0}), "dense-head"),
    "finite: variance for sd in biases": (
        finite_layer(lambda step: {"bias_std": step.bias_std**2}),
        "pooled-readout",
    ),
    "finite: fan-in without the filter": (
        finite_layer(lambda step: {"weight_std": step.weight_std * len(step.weight_std) ** 0.5}),
        "figure-2-corrected",
    ),
    "finite: shared LCN weights": (
        changed_layer(finite, "weighted", shared),
        "pooled-lcn-corrected",
    ),
    "finite: max pooling takes the mean": (
        lambda patch: patch.setattr(operations, "maximum", operations.mean),
        "max-pooling",
    ),
    "finite: average pooling sums": (
        changed_result(operations, "mean", lambda mean, patches, _: mean * patches.shape[1]),
        "strides-and-pooling",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, monkeypatch):
    plant, claim = BUGS[bug]
    plant(monkeypatch)
    (outcome,) = run([claim], effort="quick").outcomes
    assert (outcome.verdict, outcome.crash) == ("refuted", None)
