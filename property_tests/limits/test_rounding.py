"""What cancelling leaves of a pixel is never magnified in silence, at finite or infinite width."""

import numpy as np
import pytest

import widelimit as wl

from helpers import assert_close, normal

pytestmark = [
    pytest.mark.filterwarnings("error::widelimit.AccuracyWarning"),
    pytest.mark.filterwarnings("ignore:the kernel lost its accuracy"),
]

RELU, ERF, SIGN = map(wl.Activation, ("relu", "erf", "sign"))
NORM = wl.LayerNorm()
BIASED = wl.Dense(bias_var=0.1)
HIGH_PASS = wl.Sum([], [wl.AvgPool([3], stride=1, padding="circular"), wl.Scale(-1)])
FLAT_PATCH = np.array([[1, 0.3, 0.3, 0.3, 0.3, 0.3], [1, 4, 2, 8, 5, 7]])[..., None]
ZERO_MEAN_PATCH = np.array([[1, 2, 3, 4, 5, 7], [0.1, 0.2, -0.3, 1, 2, 3]])[..., None]

CANCELLING = {
    "branches": ([BIASED, HIGH_PASS], FLAT_PATCH),
    "pooling": ([wl.Dense(), wl.AvgPool([3])], ZERO_MEAN_PATCH),
    "before weights": ([wl.Dense(), wl.AvgPool([3]), wl.Dense()], ZERO_MEAN_PATCH),
    "before a kink": ([wl.Dense(), wl.AvgPool([3]), RELU, wl.Dense()], ZERO_MEAN_PATCH),
    "a faint bias": ([wl.Dense(), wl.AvgPool([3]), wl.Dense(bias_var=1e-40)], ZERO_MEAN_PATCH),
}
cancelling = pytest.mark.parametrize(("front", "x"), CANCELLING.values(), ids=CANCELLING)
scale_free = pytest.mark.parametrize("magnifier", [NORM, SIGN], ids=repr)


def pooled(*layers):
    return wl.Network(*layers, wl.GlobalAvgPool(), wl.Dense())


def draw(net, x, **options):
    return wl.sample(net, x, **{"width": 32, "draws": 2, "seed": 0} | options)


@cancelling
@scale_free
def test_the_kernel_warns(front, x, magnifier, backend):
    with pytest.warns(wl.AccuracyWarning, match=r"layer 2 .*cancel"):
        wl.nngp(pooled(*front, magnifier), x, backend=backend)


@cancelling
def test_it_warns_on_the_dense_executor(front, x):
    with pytest.warns(wl.AccuracyWarning, match=r"layer 2 .*cancel"):
        wl.nngp(pooled(*front, NORM), [*x, normal(9, 1)])


@cancelling
@scale_free
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_finite_networks_warn(front, x, magnifier, dtype):
    with pytest.warns(wl.AccuracyWarning, match=rf"layer {len(front) + 1} .* magnifies rounding"):
        draw(pooled(*front, magnifier), x, dtype=dtype)


def test_they_warn_on_a_gpu(cupy):
    with pytest.warns(wl.AccuracyWarning, match="magnifies rounding"):
        draw(pooled(BIASED, HIGH_PASS, NORM), FLAT_PATCH, backend="cupy")


@cancelling
@scale_free
@pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")
def test_a_check_is_inconclusive(front, x, magnifier):
    result = wl.check_kernel(pooled(*front, magnifier), x, np.eye(2), seed=0, progress=False)
    assert result.verdict == "inconclusive"
    assert f"a pixel of input {int(x is ZERO_MEAN_PATCH)} cancels" in result.detail


@cancelling
@scale_free
def test_a_bias_is_the_cure_that_the_warnings_name(front, x, magnifier):
    net = pooled(*front, BIASED, magnifier)
    on_the_dense_executor = wl.nngp(net, [*x, normal(9, 1)])[:2, :2]
    assert_close(wl.nngp(net, x, backend="numpy"), on_the_dense_executor, 1e-9)
    assert np.isfinite(draw(net, x)).all()


def test_signed_weights_of_a_readout_cancel_too(backend):
    net = wl.Network(wl.Dense(), wl.Project([1, 1, -1]), NORM)
    with pytest.warns(wl.AccuracyWarning, match="some pixels cancel"):
        wl.nngp(net, [[[0.1], [0.2], [0.3]]], backend=backend)


@pytest.mark.parametrize("back", [[RELU, wl.Flatten()], [wl.KeepPixels()]], ids=repr)
def test_a_kink_or_a_kept_pixel_shows_what_branches_leave(back):
    with pytest.warns(wl.AccuracyWarning, match="nearly cancel"):
        wl.nngp(wl.Network(BIASED, HIGH_PASS, *back), FLAT_PATCH)


@pytest.mark.parametrize("back", [[], [ERF]], ids=repr)
def test_other_layers_do_not(back):
    """The bias cancels, so the high pass may as well act on the inputs."""
    passed = FLAT_PATCH - sum(np.roll(FLAT_PATCH, shift, 1) for shift in (-1, 0, 1)) / 3
    found = wl.nngp(wl.Network(BIASED, HIGH_PASS, *back, wl.Flatten()), FLAT_PATCH)
    expected = wl.nngp(wl.Network(wl.Dense(), *back, wl.Flatten()), passed, backend="numpy")
    assert_close(found, expected, 1e-9)


@pytest.mark.parametrize("readout", [wl.Pixel([0]), wl.Conv([1], stride=4)], ids=repr)
def test_pixels_that_nothing_reads_are_not_taken_to_have_cancelled(readout):
    front = wl.Dense(), wl.Sum([], [RELU]), wl.Dense(), wl.AvgPool([2], stride=1), NORM
    net = wl.Network(*front, readout, wl.Flatten())
    assert_close(np.diag(wl.nngp(net, normal(2, 8, 3), backend="numpy")), [1, 1], 1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_blank_pixels_and_rare_units_are_not_lost(dtype):
    x = normal(50, 200, 2)
    x[:, :20] = 0
    net = pooled(wl.Conv([3]), wl.AvgPool([2]), wl.Activation("Max(x - 1, 0)"), wl.Dense(), NORM)
    assert np.isfinite(draw(net, x, dtype=dtype)).all()


def test_a_lone_unit_at_its_threshold_is_not_taken_for_cancelling():
    """In one narrow network, float32's errors fire a silent layer on about one input in 1e5."""
    net = wl.Network(wl.Dense(), wl.Activation("Max(x - 1, 0)"), NORM, wl.Dense())
    assert np.isfinite(draw(net, normal(10**6, 2), width=2, draws=1, dtype="float32")).all()


def test_drawing_within_the_span_leaves_more_than_rounding():
    net = pooled(wl.Dense(), RELU, wl.Dense(), HIGH_PASS, NORM)
    nearly_flat = FLAT_PATCH + 1e-7 * normal(2, 6, 1)
    assert np.isfinite(draw(net, nearly_flat)).all()
    with pytest.warns(wl.AccuracyWarning, match="leave weight_free out"):
        draw(net, nearly_flat, weight_free=True)


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float32", 1e25), ("float32", 1e-25), ("float64", 1e-100)]
)
def test_a_finite_layer_norm_ignores_a_scale_whose_square_is_no_float(dtype, factor):
    x = normal(3, 2)
    scales = [wl.Scale(factor)] * (2 if dtype == "float64" else 1)
    found = draw(wl.Network(wl.Dense(), *scales, NORM, wl.Dense()), x, dtype=dtype)
    expected = draw(wl.Network(wl.Dense(), NORM, wl.Dense()), x, dtype=dtype)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_what_underflows_before_it_gives_a_warning():
    net = wl.Network(wl.Dense(), wl.Scale(1e-50), NORM, wl.Dense())
    with pytest.warns(wl.AccuracyWarning, match="or use float64"):
        draw(net, normal(3, 2), dtype="float32")
