"""Finite networks that keep their pixels, and lists of inputs whose pixels differ."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.model.inputs import as_object_array
from widelimit.kernels.runtime.covariance import InputRange
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.sampling import control_variates, drawing
from widelimit.limits.sampling.ensemble import Ensemble

from helpers import assert_close, normal, z_limit

BODY = wl.Conv([3], bias_var=0.1), wl.Activation("relu")
KEPT = wl.Network(*BODY, wl.KeepPixels(), wl.Dense(bias_var=0.2))
RAGGED = np.split(normal(12, 2), [3, 7, 10])  # of 3, 4, 3 and 2 pixels
KEYS = {"width": 4, "draws": 5, "seed": 0}


def test_a_row_of_kept_pixels_is_that_pixels_readout(monkeypatch):
    monkeypatch.setattr(drawing, "VALUES_IN_A_BATCH", 1)
    x, conv = normal(3, 2, 4, 1), wl.Conv([2, 2])
    kept = wl.sample(wl.Network(conv, wl.KeepPixels(), wl.Dense()), x, outputs=2, **KEYS)
    one = wl.sample(wl.Network(conv, wl.Pixel([1, 2]), wl.Dense()), x, outputs=2, **KEYS)
    assert kept.shape == (5, 3 * 8, 2)
    assert_close(kept[:, 6::8], one, 1e-14)


@pytest.mark.parametrize(
    "head", [[wl.KeepPixels()], [wl.GlobalAvgPool()], [wl.Resize([2]), wl.Local([2]), wl.Flatten()]]
)
def test_inputs_of_a_list_meet_the_same_weights(head):
    net = wl.Network(*BODY, *head, wl.Dense())
    apart = [wl.sample(net, one[None], **KEYS) for one in RAGGED]
    assert_close(wl.sample(net, RAGGED, **KEYS), np.concatenate(apart, axis=1), 1e-14)


@pytest.mark.parametrize(
    ("head", "keys", "message"),
    [
        ([wl.Flatten()], {}, r"layer 3 \(flatten\) needs the same pixels.* 3 from one and 4"),
        ([wl.Local([1]), wl.GlobalAvgPool()], {}, r"layer 3 \(local\) needs the same pixels"),
        ([wl.GlobalAvgPool()], {"weight_free": True}, "weight_free needs inputs of one shape"),
    ],
)
def test_what_a_list_cannot_go_through(head, keys, message):
    with pytest.raises(wl.InputError, match=message):
        wl.monte_carlo(wl.Network(*BODY, *head), RAGGED, **KEYS, **keys)


def test_no_two_pixels_of_a_list_share_a_mask():
    net = wl.Network(wl.Dense(), wl.Dropout(0.5), wl.KeepPixels())
    masks = wl.sample(net, RAGGED, width=64, draws=1, seed=0)[0] == 0
    assert len(np.unique(masks, axis=0)) == 12


def test_blocks_of_random_networks_are_those_of_monte_carlo():
    net = wl.Network(*BODY, wl.Dropout(0.3), wl.KeepPixels(), wl.Dense(bias_var=0.2))
    expected = wl.monte_carlo(net, RAGGED, **KEYS).mean
    networks, batch = wl.RandomNetworks(net, **KEYS), InputRange(as_object_array(RAGGED))
    assert networks.row_counts(batch.x).tolist() == [3, 4, 3, 2]
    assert_close(networks.diagonal(batch, progress=False), np.diag(expected), 1e-14)
    left, right = batch.part(slice(1, 2)), batch.part(slice(2, 4))
    assert_close(networks.block(left, right, 0), expected[3:7, 7:], 1e-14)
    with pytest.raises(wl.InputError, match="masks would not be independent"):
        networks.block(InputRange(RAGGED[1][None]), InputRange(RAGGED[3][None], 1), 0)


def test_control_variates_keep_the_mean_of_kept_pixels():
    x = normal(2, 2, 2)
    draws = Ensemble(FiniteNetwork(KEPT, x.shape[1:], 4), x, 0).first(4000)
    change = control_variates.denoised(draws.kernels, draws.surprises) - draws.kernels
    assert (np.abs(change.mean(axis=0)) < z_limit(10) * change.std(axis=0) / np.sqrt(4000)).all()
    assert ((draws.kernels + change).var(axis=0) < draws.kernels.var(axis=0)).all()


def test_a_finite_posterior_refuses_kept_pixels():
    with pytest.raises(wl.InputError, match="cannot take keep_pixels"):
        wl.finite_posterior(KEPT, normal(2, 3, 2), [0, 1], width=4, noise_var=1, seed=0)


def test_extrapolation_refuses_shares_that_are_rounded():
    net = wl.Network(wl.Concat(wl.Dense(), wl.Dense(weight_var=4), shares=[1, 2]), wl.Dense())
    keys = {"draws": 2000, "seed": 0, "remove_bias": "extrapolation"}
    with pytest.raises(wl.InputError, match=r"layer 1 \(concat\).*a multiple of 3"):
        wl.monte_carlo(net, [[1.0]], width=8, **keys)
    found = wl.monte_carlo(net, [[1.0]], width=9, **keys)
    assert abs(found.mean - 3) < z_limit(1) * found.stderr < 0.3


def test_a_posterior_of_random_networks_has_a_row_for_each_pixel():
    kernel = wl.monte_carlo(KEPT, RAGGED, **KEYS).mean
    y = normal(10)
    posterior = wl.posterior(
        wl.RandomNetworks(KEPT, **KEYS), RAGGED[:3], np.split(y, [3, 7]), noise_var=0.1
    )
    expected = kernel[10:, :10] @ np.linalg.solve(kernel[:10, :10] + 0.1 * np.eye(10), y)
    assert_close(np.ravel(posterior.predict(RAGGED[3:]).mean), expected, 1e-10)


def test_every_back_end_draws_the_same_branching_networks(backend):
    net = wl.Network(
        wl.Concat(wl.Conv([2]), wl.Dense()),
        wl.Product(wl.Scale(2), wl.AvgPool([3], stride=1, padding="same", normalize_edges=True)),
        wl.ConvTranspose([3], stride=2),
        wl.LayerNorm("all"),
        wl.Dropout(0.2),
        wl.Sum(wl.Resize([3]), wl.Resize([3], "linear")),
        wl.SumPool([2]),
        wl.GlobalSumPool(),
    )
    found = wl.sample(net, RAGGED, backend=backend, **KEYS)
    assert_close(found, wl.sample(net, RAGGED, backend="numpy", **KEYS), 1e-12)
    assert wl.sample(net, RAGGED, backend=backend, dtype="float32", **KEYS).dtype == np.float32


def test_a_layer_norm_after_keep_pixels_acts_on_each_pixel():
    net, x = wl.Network(wl.Dense(), wl.KeepPixels(), wl.LayerNorm("all")), normal(2, 3, 2)
    assert_close(np.diag(wl.monte_carlo(net, x, **KEYS).mean), np.ones(6), 1e-14)
    assert_close(np.diag(wl.nngp(net, x, backend="numpy")), np.ones(6), 1e-14)
