"""Cases that mislead narrow networks get no wrong verdict, and ordinary ones get a verdict."""

import dataclasses
import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import widelimit as wl
from widelimit.kernels.model.functions.activations import on_arrays
from widelimit.kernels.support.progress import Progress
from widelimit.verify.checks.check_kernel import effort_for
from widelimit.verify.claims.self_checks import own_checks
from widelimit.verify.engine import sequential
from widelimit.verify.engine.claim import Verdict
from widelimit.verify.engine.ladders import Ladders
from widelimit.verify.engine.preconditions import firing, responses, samples, widths
from widelimit.verify.engine.preconditions.fluctuation import fluctuation
from widelimit.verify.suite.run import run

from helpers import FALSE_ALARM, fcn, normal

pytestmark = pytest.mark.filterwarnings("ignore::widelimit.AccuracyWarning")

OPTIONS = {"seed": 0, "error_rate": FALSE_ALARM, "progress": False}
check_kernel = functools.partial(wl.check_kernel, tolerance=0.05, budget=20, **OPTIONS)
check_sampler = functools.partial(wl.check_sampler, tolerance=0.15, **OPTIONS)
nngp = functools.partial(wl.nngp, backend="numpy")
SIGN, SHIFTED = fcn("sign", 4), fcn("Max(x - 1, 0)")
IMAGE, OTHER = normal(2, 4, 2)


def pair(angle):
    return 2**0.5 * np.array([[1, 0], [np.cos(angle), np.sin(angle)]])


def conv(activation, depth, readout):
    block = wl.Conv([3], padding="circular"), wl.Activation(activation)
    return wl.Network(*block * depth, readout, wl.Dense())


def among_many():
    x = normal(40, 8)
    x[33] = x[17] + 1e-5 * x[0]
    return x


def ensembles_on(x, tolerance=0.01):
    return Ladders(x, effort_for(tolerance, 300), (0,), "numpy", Progress("", 1, show=False))


APART, RARE = "do not tell inputs 0 and 1 apart", "too few units fire"
POOLED_SIGN = conv("sign", 4, wl.GlobalAvgPool())
UNDECIDABLE = {
    "sign at 1e-5": (SIGN, pair(1e-5), APART),
    "sign at 1e-3": (SIGN, pair(1e-3), APART),
    "sign at 1e-9": (SIGN, pair(1e-9), APART),
    "nearly opposite": (SIGN, pair(math.pi - 1e-5), APART),
    "nearly in proportion": (SIGN, pair(1e-5) * [[1], [3]], APART),
    "steep erf": (fcn("erf", 6, weight_var=1e4), pair(1e-5), APART),
    "a jump beside a slope": (fcn("x + sign(x)", 6), pair(1e-7), APART),
    "among many": (fcn("step", 4), among_many(), "inputs 17 and 33"),
    "images": (conv("sign", 4, wl.Flatten()), [IMAGE, IMAGE + 1e-5 * OTHER], APART),
    "shifted images": (POOLED_SIGN, [IMAGE, np.roll(IMAGE, 1, 0) + 1e-5 * OTHER], APART),
    "one flat image": (POOLED_SIGN, [1 + 1e-5 * IMAGE], "two pixels of input 0"),
    "nearer than rounding": (fcn("sign", 8), pair(1e-20), "rounding does not tell"),
    "rare units": (SHIFTED, 0.2 * pair(1), RARE),
    "for one input": (SHIFTED, pair(1) * [[1], [0.2]], "the variance of input 1"),
    "in a later layer": (fcn("Max(x - 1, 0)", 2), pair(1), "at activation 2"),
    "under a bias": (wl.Network(SHIFTED.layers[0], wl.Dense(bias_var=1)), 0.2 * pair(1), RARE),
    "none at all": (SHIFTED, 0.01 * pair(1), "no unit fires"),
    "at the pixel that is read": (
        conv("Max(x - 1, 0)", 1, wl.Pixel([1])),
        [[[0.2], [0.2], [0.2], [3], [3]]],
        RARE,
    ),
    "heavy tails": (fcn("exp"), 2 * pair(1), "tails are too heavy"),
    "dropout": (wl.Network(wl.Dense(), wl.Dropout(1 - 1e-6), wl.Dense()), pair(1), "dropout rate"),
    "underflow": (fcn(), 1e-170 * pair(1), "underflows"),
    "cancelling": (conv("x", 2, wl.GlobalAvgPool()), [IMAGE - IMAGE.mean(axis=0)], "cancel"),
}


@pytest.mark.parametrize(("net", "x", "reason"), UNDECIDABLE.values(), ids=UNDECIDABLE)
def test_what_no_affordable_width_shows_is_inconclusive_with_its_reason(net, x, reason):
    result = check_kernel(net, x, np.ones((len(x), len(x))))
    assert (result.verdict, result.off) == ("inconclusive", [])
    assert reason in repr(result)
    assert "fewer or smaller inputs" not in result.detail  # the usual advice would not help


@pytest.mark.parametrize("factor", [1, 1000, -1000])
def test_no_multiple_of_a_kernel_is_confirmed_where_no_unit_fires(factor):
    x = 0.2 * pair(1)
    assert check_kernel(SHIFTED, x, factor * nngp(SHIFTED, x)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (fcn("relu", 2), pair(1e-6)),
        (fcn("relu", 2), pair(math.pi - 1e-3)),
        (fcn("erf", 6), pair(1e-9)),
        (fcn("x", 2), pair(1e-5)),
        (fcn("sign", 2), pair(1e-9)),  # still 2e-5 apart at the end
        (SIGN, pair(1)[1] * np.array([[1], [1], [-1], [2], [0]])),
        (fcn("sin(30*x)", 2), pair(1e-3)),
        (fcn(), 1e-150 * pair(1)),
        (fcn(), 0 * pair(1)),
    ],
)
def test_degenerate_inputs_that_mislead_nothing_are_decided(net, x):
    assert check_kernel(net, x, nngp(net, x))


@pytest.mark.parametrize("size", [0, 1e-150])
@pytest.mark.parametrize("entry", [(1, 1), (0, 1)])
def test_a_blank_or_faint_output_borrows_no_scale(size, entry):
    net, x = fcn("erf"), pair(1) * [[1], [size]]
    claimed = nngp(net, x)
    claimed[entry] += 1e-6
    assert check_kernel(net, x, claimed).off == [entry]


def test_rounding_in_a_blank_entry_is_neither_confirmed_nor_refuted():
    net, x = fcn("erf"), pair(1) * [[1], [0]]
    result = check_kernel(net, x, nngp(net, x) + 1e-17)
    assert result.verdict == "inconclusive"
    assert "set it to 0" in result.detail


def test_the_span_is_not_used_where_it_would_part_opposite_inputs():
    examiner = ensembles_on(normal(1, 4) * [[1], [-1]])
    rung = dataclasses.replace(examiner.ladder(fcn("sin(30*x)", 6))[0], in_span=True)
    gaps = [
        abs(draws.kernels[:, 0].sum(axis=1)).max()
        for draws in examiner.draw({rung: 8, dataclasses.replace(rung, explicit=False): 8})
    ]
    assert gaps[0] < 1e-6
    assert gaps[1] > 0.1


def test_the_first_look_expects_to_see_a_rare_jump():
    widest = ensembles_on(pair(1)).ladder(fcn("x + 10*Heaviside(x - 3.6)"))[-1]
    assert 256 * widest.width * special.ndtr(-3.6) > 7


def test_uneven_brightness_is_no_rarity():
    net = wl.Network(wl.Conv((3, 3)), wl.Activation("relu"), wl.Flatten(), wl.Dense())
    needs = ensembles_on(wl.fashion_mnist()[:3] / 255).needs(net, 64, has_limit=False)
    assert needs.greatest.width < effort_for(0.01, 0).least_width


@pytest.mark.parametrize("at", [0, 11])
def test_every_input_counts_in_the_fluctuation(at):
    kernels = np.tile(np.eye(12), (512, 1, 1))
    kernels[:, at, at] = np.random.default_rng(0).exponential(size=512) * 2
    assert fluctuation(kernels, np.eye(12)) > 0.5


def test_the_suite_says_why_it_cannot_decide_a_users_model():
    report = run(
        ["convergence-in-distribution"],
        model=SIGN,
        data=pair(1e-5),
        effort="quick",
        backend="numpy",
    )
    assert report.outcomes[0].verdict == "inconclusive"
    assert any("apart" in check.detail for check in report.outcomes[0].findings.evidence)


@given(st.floats(0.1, 10), st.floats(-3, 3), st.integers(2, 20))
def test_a_step_is_probed_as_its_formulas_say(sd, place, level):
    def step(u):
        return (u > place * sd) * 1.0

    assert np.exp(responses.log_moments(step, sd)) == pytest.approx(special.ndtr(-place), rel=0.1)
    flips = responses.SHIFTS[level] * math.exp(-(place**2) / 2) / math.sqrt(2 * math.pi)
    found = math.exp(responses.log_change_moments(step, sd)[0, level])
    assert flips / 1.5 < found < 2.5 * flips


def test_a_smooth_activation_is_probed_by_its_slope():
    moments = responses.log_change_moments(on_arrays(wl.Activation("sin").function), 1.0)
    slopes = np.exp(moments[0, 3:15]) / responses.SHIFTS[3:15] ** 2
    assert slopes == pytest.approx((1 + math.exp(-2)) / 2, rel=0.1)


def test_intervals_cover_the_mean_of_a_skewed_law():
    draws = np.random.default_rng(0).normal(size=(256, 20_000))
    draws = np.square(np.square(draws))  # of mean 3
    mean, critical = samples.Mean.of(draws), -special.ndtri(0.001)
    plain = (mean.value + critical * np.sqrt(mean.variance) < 3).mean()
    widened = (mean.value + samples.radius(mean, critical) < 3).mean()
    assert plain > 0.02
    assert widened < 0.0025  # 0.001, and 7 standard errors


def erf_sampler(variance, shift=0):
    def sampler(x, width, seed):
        generator = np.random.default_rng(seed)
        hidden = special.erf(x @ generator.normal(0, 0.5**0.5, (2, width))) + shift
        return hidden @ generator.normal(0, (variance(width) / width) ** 0.5, (width, 16))

    return sampler


@pytest.mark.parametrize("bias", [lambda n: 10 / n**0.5, lambda n: 3 / math.log(n)])
def test_a_sampler_that_converges_slowly_is_not_refuted(bias):
    result = check_sampler(fcn("erf"), pair(1), erf_sampler(lambda n: 1 + bias(n)), tolerance=0.05)
    assert result.verdict == "inconclusive"
    assert "do not near a limit as 1/n" in result.detail


@pytest.mark.parametrize(
    ("net", "x", "reason"),
    [
        *(UNDECIDABLE[name] for name in ("sign at 1e-5", "rare units", "heavy tails")),
        (fcn("sin(30*x)", 8), pair(1e-9), "rounding does not tell"),  # the kernel has merged them
        (fcn("sign", 3), pair(0.01), "weights"),
    ],
)
def test_a_sampler_is_not_called_where_it_could_show_nothing(net, x, reason):
    result = check_sampler(net, x, lambda *_: pytest.fail("it was called"))
    assert result.verdict == "inconclusive"
    assert reason in result.detail


def test_a_sampler_must_leave_a_blank_output_blank():
    result = check_sampler(fcn("erf"), pair(1) * [[1], [0]], erf_sampler(lambda _: 1, shift=1e-4))
    assert result.verdict == "refuted"
    assert "Output 1 is not 0" in result.detail


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("radius", lambda mean, critical: critical * np.sqrt(mean.variance)),
        ("bias_shown", lambda misfit, *_: 0 * misfit.value),
        ("drift", lambda _, means, errors: 0 * means[0].value),
        ("is_shrinking", lambda means: np.zeros(1, bool)),
    ],
)
def test_the_suite_misses_no_test_of_the_samples(name, removed, monkeypatch):
    assert {check.verdict for check in own_checks._misleading_samples()} == {Verdict.CONFIRMED}
    monkeypatch.setattr(samples, name, removed)
    assert Verdict.REFUTED in {check.verdict for check in own_checks._misleading_samples()}


def test_the_law_does_not_refute_while_a_variance_is_on_its_way():
    """The variance's interval is long, so that only the law seems to be off."""

    def ladder(widening):
        sizes, ones = [widening * n for n in (6, 24, 96)], np.ones(3)
        variances = np.square([0.15, 0.001])
        # The law's difference is bounded, and so stands still while the variance is far off.
        means = [samples.Mean(np.array([10 / n**0.5, -0.5]), variances, np.zeros(2)) for n in sizes]
        return sequential.Ladder(sizes, ones, ones, 1, lambda _: means, np.array([True, False]))

    assert sequential.settle(ladder, 0.1, 1e-3, budget=20).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("removed", "family"), [("firing", "rare"), ("parting", "sign, on inputs 1e-5")]
)
def test_the_suite_misses_no_need_of_width(removed, family, monkeypatch):
    needs, cases = widths.needs, own_checks._hard_cases
    monkeypatch.setattr(
        widths, "needs", lambda *a, **k: needs(*a, **k)._replace(**{removed: firing.Need()})
    )
    monkeypatch.setattr(own_checks, "_easy_cases", lambda _: [])
    monkeypatch.setattr(
        own_checks,
        "_hard_cases",
        lambda examiner: [c for c in cases(examiner) if family in c.name][:2],
    )
    assert run([own_checks.CLAIM.id], effort="quick").outcomes[0].verdict == "refuted"
