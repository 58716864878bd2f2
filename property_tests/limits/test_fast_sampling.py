"""float32 normals, and networks drawn without weights."""

import numpy as np
import pytest
from scipy import stats

import widelimit as wl
from widelimit.limits.networks import weighted
from widelimit.limits.networks.normals import Block

from helpers import FALSE_ALARM, assert_close, cnn, normal, z_limit


def test_float32_normals_are_box_and_mullers_from_numpys_bits():
    block, streams = Block(seed=3, number=0, draws=1), 32
    found = block.normals(100 * 2 * streams, np.dtype("float32")).reshape(100, 2, streams)
    generator = np.random.SFC64()
    for stream, words in enumerate(block.generator().bit_generator.random_raw((4, streams)).T):
        generator.state = generator.state | {"state": {"state": words.copy()}}
        low, high = generator.random_raw(100).view(np.int32).reshape(-1, 2).T
        signed = (low | 1).astype(np.float32) / 2.0**31
        radius = np.sign(signed) * np.sqrt(-2 * np.log(np.abs(signed), dtype=float))
        expected = radius * np.exp(1j * np.pi * high / 2**32)
        assert_close(found[:, 0, stream] + 1j * found[:, 1, stream], expected, 1e-6)


def test_float32_normals_are_normal_and_uncorrelated():
    values = Block(0, 0, 2**15).normals(128, np.dtype("float32")).astype(float)
    assert stats.kstest(values.ravel(), "norm").pvalue > FALSE_ALARM
    for power in (1, 2):
        correlations = np.corrcoef(values.T**power)[np.triu_indices(128, 1)]
        assert np.abs(correlations).max() < z_limit(2 * len(correlations)) / np.sqrt(len(values))


@pytest.mark.parametrize("padding", ["same", "circular", "valid"])
def test_filtering_the_covariance_is_the_same_as_forming_patches(monkeypatch, padding):
    shares = np.arange(1, 10).reshape(3, 3) / 45
    net = cnn(readout=wl.GlobalAvgPool(), padding=padding, filter_var=shares)
    x, keys = normal(3, 7, 6, 2), {"width": 160, "draws": 3, "seed": 0, "weight_free": True}
    x[1] = 0
    found = []
    for fast in (True, False):
        monkeypatch.setattr(
            weighted.Weighted,
            "needs_no_patches",
            lambda s, _, fast=fast: fast and s.rows < s.fan_in,
        )
        found.append(wl.sample(net, x, **keys))
    assert_close(*found, 1e-9)
    assert not found[0][:, 1].any()


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("weight_free", [False, True])
def test_each_sampler_has_the_exact_diagonal(dtype, weight_free):
    # Under ReLU and flatten, E K_n(x, x) is the limit's at every width.
    net, x = cnn(bias_var=0.1), normal(2, 8, 8, 1)
    found = wl.monte_carlo(
        net, x, width=32, draws=2000, seed=0, dtype=dtype, weight_free=weight_free
    )
    error, stderr = np.diag(found.mean - wl.nngp(net, x)), np.diag(found.stderr)
    assert (np.abs(error) < z_limit(2) * stderr).all()
    assert (stderr < 0.01 * np.diag(found.mean)).all()
