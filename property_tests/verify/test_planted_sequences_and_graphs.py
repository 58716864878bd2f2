"""Bugs in attention, recurrence, graphs, ties and batch norm, and users' models that have those."""

import dataclasses

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.model import layers as nn
from widelimit.kernels.recursion import own_maps
from widelimit.limits.networks import batch_norm, graphs, sequences, weighted
from widelimit.limits.networks.steps import MEANINGS
from widelimit.verify.claims.layers.without_formulas import batch_norm_kernels
from widelimit.verify.engine import effort
from widelimit.verify.engine.preconditions import shares
from widelimit.verify.engine.statistical_tests import Examiner
from widelimit.verify.suite.run import run

from helpers import assert_close, normal
from planting import assert_caught, changed_result, replaced


def built_as(kind, **keys):
    """The kernels take the layer to have other keys."""
    build = kind.build
    return replaced(
        kind, "build", lambda layer, site: build(dataclasses.replace(layer, **keys), site)
    )


def run_as(kind, other):
    """Finite networks run another layer in its place."""

    def plant(patch):
        meanings = dict(MEANINGS)
        patch.setitem(
            MEANINGS, kind, lambda layer, place: meanings[type(other(layer))](other(layer), place)
        )

    return plant


def fresh_normals(patch):
    normals_for = weighted.normals_for

    def untied(finite, place, role=""):
        place.assembly.tied.clear()
        return normals_for(finite, place, role)

    patch.setattr(weighted, "normals_for", untied)


def scores_have_no_slopes(patch):
    attended = sequences._attended_with_slopes

    def without(queries, keys, values, causal):
        keys = keys.copy()
        keys[:, keys.shape[1] // 2 :] = 0
        return attended(queries, keys, values, causal)

    patch.setattr(sequences, "_attended_with_slopes", without)


def each_shape_alone(label, parts, run):
    return [batch_norm._normalised(label, y, run) for y in parts]


BUGS = {
    "the kernel's attention is never causal": (
        built_as(wl.Attention, causal=False),
        "layer-attention",
    ),
    "the kernel's softmax is over columns": (
        changed_result(own_maps, "of_attention", lambda matrices, *_: matrices.swapaxes(-1, -2)),
        "layer-attention",
    ),
    "the kernel's state matrix has variance 1": (
        built_as(wl.Recurrent, state_var=1),
        "layer-recurrent",
    ),
    "a frozen finite recurrence is trained": (
        run_as(wl.Recurrent, lambda layer: dataclasses.replace(layer, trainable=True)),
        "layer-recurrent",
    ),
    "the kernel's positions are never trained": (
        built_as(wl.PositionEmbedding, trainable=False),
        "layer-position-embedding",
    ),
    "finite networks read the mean for the last step": (
        run_as(wl.LastStep, lambda _: wl.GlobalAvgPool()),
        "layer-last-step",
    ),
    "the kernel's graphs are transposed": (
        changed_result(own_maps, "of_graphs", lambda matrix, *_: matrix.T.tocsr()),
        "layer-aggregate",
    ),
    "finite graphs have no self loops": (
        changed_result(
            graphs, "aggregator", lambda matrix, layer, given: given if layer.self_loops else matrix
        ),
        "ragged-inputs",
    ),
    "the kernels ignore ties": (
        replaced(nn.Trained, "_identity", lambda _: object()),
        "tied-weights",
    ),
    "finite networks ignore ties": (fresh_normals, "tied-weights"),
    "sqrt attention is linear": (
        run_as(wl.Attention, lambda layer: dataclasses.replace(layer, scaling="linear")),
        "sqrt-attention",
    ),
    "attention's keys have no slopes": (scores_have_no_slopes, "sqrt-attention"),
    "batch norm takes each shape alone": (
        replaced(batch_norm, "_as_one_batch", each_shape_alone),
        "layer-batch-norm",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, monkeypatch):
    # To save time, with no second look and a wider margin, beyond which each bug still lies.
    monkeypatch.setattr(Examiner, "settle", Examiner.attempt)
    coarse = dataclasses.replace(effort.EFFORTS["quick"], covariance=0.025, budget=30)
    monkeypatch.setitem(effort.EFFORTS, "quick", coarse)
    assert_caught(*BUGS[bug], monkeypatch)


def test_the_integrals_for_batch_norm_give_the_sphere():
    """Independent values become uniform on a sphere of 6 dimensions, and E 1/chi^2 is 1/(7 - 2)."""
    kernel, tangent = batch_norm_kernels(3 * np.eye(8) + 1)
    centring = np.eye(8) - 1 / 8
    assert_close(kernel, 8 / 7 * centring, 1e-8)
    assert_close(tangent - kernel, 8 * 6 / 7 / 5 * centring, 1e-8)


D, ERF, POOL = wl.Dense(bias_var=0.1), wl.Activation("erf"), wl.GlobalAvgPool()


@pytest.mark.parametrize(
    ("layers", "shifted"),
    [
        ([wl.Attention(heads=3), ERF, POOL, D], True),
        ([wl.Recurrent("erf"), wl.PositionEmbedding(), wl.LastStep()], False),
        ([wl.Conv([2]), wl.Repeat(2, ERF, D, tied=True), POOL, D], True),
    ],
)
def test_a_users_model_is_confirmed_where_a_claim_applies(layers, shifted, monkeypatch):
    coarse = dataclasses.replace(effort.EFFORTS["quick"], covariance=0.08, probability=0.08)
    monkeypatch.setitem(effort.EFFORTS, "quick", coarse)
    report = run(model=wl.Network(*layers), data=normal(4, 3, 2) / 2, effort="quick", inputs=2)
    assert {outcome.verdict for outcome in report.outcomes} == {"confirmed"}
    assert "cnn-equals-lcn" in report.skipped
    assert ("pooling-invariance" not in report.skipped) == shifted


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (wl.Attention(score_var=1e4), "a narrow head changes their order"),
        (wl.Recurrent("sign", state_var=100), "narrow networks do not tell"),
    ],
)
def test_a_model_that_narrow_networks_misrepresent_is_inconclusive(layer, cause):
    net = wl.Network(layer, wl.LastStep(), D)
    x = normal(1, 4, 2) + 1e-3 * normal(3, 4, 2)
    (outcome,) = run(["convergence-in-distribution"], model=net, data=x, effort="quick").outcomes
    assert outcome.verdict == "inconclusive"
    assert cause in outcome.findings.evidence[0].detail


def test_a_model_for_graphs_has_no_headline_claim():
    with pytest.raises(wl.InputError, match="no claim applies: the model takes graphs"):
        run(model=wl.Network(D, wl.Aggregate(), POOL))


def test_a_ladder_starts_where_the_heads_are_whole():
    assert shares.whole_width(wl.Network(wl.Attention(heads=12), POOL, D), 4, 0.01) == 12
