import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import widelimit as wl
from widelimit.verify.checks.strategies import networks_with_inputs

KINDS = ["nngp", "ntk"]
W, B = sp.symbols("w b", positive=True)
RELU, ERF, TANH = map(wl.Activation, ["relu", "erf", "tanh"])
DENSE = wl.Dense(weight_var=1.5, bias_var=0.1)
SIGNED = wl.Network(
    DENSE, wl.Sum([RELU], [wl.Scale(sp.Symbol("s", real=True)), wl.LayerNorm(), RELU])
)


def mlp(activation="relu", depth=1, weight_var=2, bias_var=0, after=()):
    """With the defaults, every layer has variance 1."""
    if isinstance(activation, str):
        activation = wl.Activation(activation)
    dense = wl.Dense(weight_var=weight_var, bias_var=bias_var)
    return wl.Network(wl.Dense(bias_var=bias_var), wl.Repeat(depth, activation, *after, dense))


def pair(c):
    return math.sqrt(2) * np.array([[1, 0], [c, math.sqrt(1 - c * c)]])


def numeric(net, kind, c):
    return getattr(wl, kind)(net, pair(c), backend="numpy")


@settings(max_examples=settings().max_examples // 4)
@given(
    networks_with_inputs(extras="all", axes=[0], activations=["relu", "erf", "sin"]),
    st.sampled_from(KINDS),
    st.floats(-0.999, 0.999),
)
def test_the_map_has_the_kernels_value(problem, kind, c):
    net, _ = problem
    kernel = numeric(net, kind, c)
    found = wl.kernel_map(net, kernel=kind).evaluate(c)
    assert found == pytest.approx(kernel[0, 1], abs=1e-7 * kernel.max())


def test_relu_has_the_arc_cosine_kernels():
    nngp, ntk = (wl.kernel_map(mlp(), kernel=kind) for kind in KINDS)
    c = nngp.correlation
    kappa0 = 1 - sp.acos(c) / sp.pi
    kappa1 = c * kappa0 + sp.sqrt(1 - c**2) / sp.pi
    assert sp.simplify(nngp.expression - kappa1) == 0
    assert sp.expand(sp.sympify(ntk) - kappa1 - c * kappa0) == 0
    assert sp.expand(nngp.expression.diff(c) - kappa0) == 0
    assert nngp.expression.doit().atoms(sp.Function) == {sp.acos(c)}
    assert pickle.loads(pickle.dumps(ntk.expression)) == ntk.expression
    for module in ("numpy", "math", "mpmath"):
        at_half = sp.lambdify(c, nngp.expression**2, module)(0.5)
        assert at_half == pytest.approx(float(kappa1.subs(c, 0.5)) ** 2)
    for printer in (str, sp.latex, sp.pretty, sp.ccode):
        assert "acos" in printer(nngp.expression**2)


def test_latex_is_in_the_angle():
    text = wl.kernel_map(mlp(depth=40), kernel="ntk").latex()
    assert r"\theta_{1} &= \arccos{\left(c \right)}" in text
    assert r"\left(\pi - \theta_{20}\right) \cos{\left(\theta_{20} \right)}" in text
    assert r"\frac{\pi - \theta_{40}}{2 \pi}" in text
    assert "more steps" in wl.kernel_map(mlp(depth=40))._repr_latex_()
    assert r"\sin{\left(\theta_{1} \right)}" in wl.symbolic_kernel(mlp(), (2,)).latex()


def test_options():
    net = mlp(depth=2, weight_var=1.5, bias_var=0.1, after=[wl.Dropout(0.2)])
    kernel = wl.nngp(net, 3 * pair(0.4), backend="numpy")
    assert wl.kernel_map(net, variance=9).evaluate(0.4) == pytest.approx(kernel[0, 1])
    normalized = wl.kernel_map(net, variance=sp.Symbol("q"), normalize=True)
    assert normalized.evaluate([[0.4]], {"q": 9}) == pytest.approx(kernel[:1, 1:] / kernel[0, 0])
    flat = wl.Network(wl.Flatten(), wl.Dense(weight_var=3))
    assert wl.kernel_map(flat).evaluate(0.5) == 1.5


def test_parameters_are_known_by_name():
    c = sp.Symbol("c", positive=True)
    net = wl.Network(wl.Dense(weight_var=c), wl.Activation("sin(c*x)", parameters=["c"]))
    formula = wl.kernel_map(net)
    assert formula.expression.free_symbols == {c, formula.correlation}
    assert (formula.parameters, formula.correlation.name) == ({"c": c}, "c_")
    bound = wl.kernel_map(net.bind(c=0.7))
    assert formula.evaluate(0.3, {"c": 0.7}) == pytest.approx(bound.evaluate(0.3))

    model = {"parameters": {"w": 3}, "layers": [{"type": "dense", "weight_var": "w"}]}
    from_file = wl.kernel_map(wl.Network.from_dict(model))
    assert (str(from_file.expression), from_file.evaluate(0.5)) == ("c*w", 1.5)


# Series


def test_the_series_of_relu_at_any_depth():
    """Each layer adds the same to the cusp, and the NTK has 1 + 2 + ... + depth of them."""
    depth, half = 100, sp.S.Half
    cusp = sp.sqrt(2) / sp.pi
    nngp, ntk = (wl.kernel_map(mlp(depth=depth), kernel=kind) for kind in KINDS)
    assert nngp.coefficients(1.5) == {0: 1, 1: -1, 3 * half: depth * 2 * cusp / 3}
    assert ntk.coefficients(half) == {0: depth + 1, half: -cusp * depth * (depth + 1) / 2}
    scaled = wl.kernel_map(mlp(depth=50, weight_var=W)).coefficients(1.5)
    assert scaled[3 * half] == (W / 2) ** 50 * 50 * 2 * cusp / 3


@settings(max_examples=settings().max_examples // 6)
@given(
    networks_with_inputs(extras="all", axes=[0], activations=["relu", "abs", "erf", "sin"]),
    st.sampled_from(KINDS),
)
def test_the_series_has_the_maps_value_and_slope_near_one(problem, kind):
    formula = wl.kernel_map(problem[0], kernel=kind)
    series, c = formula.series(2), formula.correlation
    near = 1 - 2.0**-40
    value, slope = (each.evalf(30, subs={c: near}) for each in (series, series.diff(c)))
    assert formula.evaluate(near) == pytest.approx(float(value), rel=1e-12)
    assert formula.evaluate(near, derivative=c) == pytest.approx(float(slope), rel=1e-7, abs=1e-12)


SERIES = {
    "relu": mlp(depth=3, weight_var=1.7, bias_var=0.1),
    "erf, chaotic": mlp("erf", depth=3, weight_var=4),
    "long decimals": wl.Network(wl.Dense(weight_var=math.e), wl.Activation("sin"), DENSE, RELU),
    "sign": mlp("sign", depth=2, bias_var=0.1),
    "bent and smooth": mlp("gaussian(relu(x))"),
    "dropout": mlp(depth=2, after=[wl.Dropout(0.3)]),
    "branches": wl.Network(
        DENSE, wl.Sum([RELU], [wl.Scale(-1), wl.LayerNorm(), RELU], [DENSE, ERF]), DENSE, RELU
    ),
}


@pytest.mark.parametrize(
    ("name", "kind"), [(n, kind) for n in SERIES for kind in KINDS if (n, kind) != ("sign", "ntk")]
)
def test_the_remainder_is_of_a_higher_order(name, kind):
    formula = wl.kernel_map(SERIES[name], kernel=kind)
    series = formula.series(1.5)
    near = (1 - 1e-4, 1 - 1e-6)
    rests = [abs(formula.evaluate(c) - series.evalf(subs={formula.correlation: c})) for c in near]
    # The next power is 1.75 or more. A wrong term would fall by 100^1.5 at most.
    assert rests[1] < rests[0] / 100**1.7 + 1e-14


@pytest.mark.parametrize(
    ("activation", "kind", "after"),
    [
        ("tanh", "ntk", []),
        ("elu", "nngp", []),
        ("hard_tanh", "ntk", []),
        ("selu", "nngp", [wl.Dropout(0.3)]),
    ],
)
def test_a_series_with_no_closed_form(activation, kind, after):
    formula = wl.kernel_map(mlp(activation, 2, 1.5, 0.1, after), kernel=kind)
    series = formula.series(2.5)
    gaps = [0.004, 0.001]
    rests = [formula.evaluate(1 - gap) - series.subs(formula.correlation, 1 - gap) for gap in gaps]
    assert abs(rests[1]) < abs(rests[0]) / 4**2.8 < 1e-7


def test_pieces_give_the_series_of_a_closed_form():
    """With a term that is too small to matter, the activation has no closed form."""
    closed, by_pieces = (
        wl.kernel_map(wl.Network(DENSE, wl.Activation(f"step(x)*(1 + x + x^2){extra}")))
        for extra in ("", " + 1e-20*tanh(x)")
    )
    true, found = closed.coefficients(2.5), by_pieces.coefficients(2.5)
    assert found == pytest.approx({power: float(term) for power, term in true.items()}, rel=1e-11)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("expression", ["Max(x, a*x)", "erf(a*x)", "tanh(a*x)"])
def test_symbols_stay_in_a_series(expression, kind):
    net = mlp(wl.Activation(expression, parameters=["a"]), 2, W, B)
    values = {"a": 0.3, "w": 1.7, "b": 0.2}
    formula = wl.kernel_map(net, kernel=kind)
    point = {formula.parameters[name]: value for name, value in values.items()}
    found = {p: float(term.subs(point)) for p, term in formula.coefficients(1.5).items()}
    true = wl.kernel_map(net.bind(**values), kernel=kind).coefficients(1.5)
    assert found == pytest.approx({p: float(term) for p, term in true.items()}, rel=1e-10)


def test_a_deep_chaotic_series_keeps_its_digits():
    """The slope at 1 is the product of the layers' slopes, 1e60 or so."""
    depth, variance, slope = 60, 1, 1
    for _ in range(depth):
        slope *= 400 * 4 / math.pi / math.sqrt(1 + 4 * variance)
        variance = 400 * 2 / math.pi * math.asin(2 * variance / (1 + 2 * variance))
    formula = wl.kernel_map(mlp("erf", depth, 400))
    assert formula.coefficients(1) == pytest.approx({0: variance, 1: -slope}, rel=1e-12)
    assert formula.evaluate(1) == pytest.approx(variance, rel=1e-12)
    assert formula.evaluate(1, derivative="c") == pytest.approx(slope, rel=1e-12)


def test_a_series_in_a_slope_stays_short():
    a = sp.Symbol("a", real=True)
    net = mlp(wl.Activation("Max(x, a*x)", parameters=["a"]), depth=12)
    cusp = 8 * sp.sqrt(2) * (a - 1) ** 2 / (sp.pi * (a**2 + 1))
    assert wl.kernel_map(net, normalize=True).coefficients(1.5) == {0: 1, 1: -1, sp.S(3) / 2: cusp}


# Derivatives


@pytest.mark.parametrize("one", [1, 1.0])
def test_derivatives_in_the_correlation_at_its_ends(one):
    def slopes(net, kind="nngp", order=1):
        formula = wl.kernel_map(net, kernel=kind)
        slope = formula.expression.diff(formula.correlation, order)
        found = [float(slope.subs(formula.correlation, end)) for end in (one, -one)]
        assert sp.lambdify(formula.correlation, slope)(np.array([one, -one])) == pytest.approx(
            found
        )
        if order == 1:
            assert formula.evaluate([one, -one], derivative="c") == pytest.approx(found)
        return found

    assert slopes(mlp()) == [1, 0]
    assert slopes(mlp(depth=3)) == pytest.approx([1, 0])
    assert slopes(mlp("abs", 2, 1)) == pytest.approx([1, -1])
    assert slopes(mlp("relu(x)^2", weight_var=1), order=2) == pytest.approx([2, 0])
    assert slopes(mlp("relu(x)^2", weight_var=1), "ntk") == pytest.approx([6, 0])
    assert slopes(mlp(), "ntk") == [math.inf, -math.inf]
    assert slopes(mlp(), order=2) == [math.inf, math.inf]


def test_the_slope_at_one_of_a_deep_network():
    formula = wl.kernel_map(mlp(depth=50, weight_var=1.9, bias_var=0.1))
    assert formula.evaluate(1, derivative="c") == pytest.approx(0.95**50)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("y", "bias_var"), [((0.3, -1.1), 0.1), ((-0.3, 1.1), 0), ((0.6, -2.2), 0), ((0, 0), 0)]
)
def test_the_derivative_in_a_variance_at_equal_opposite_and_blank_inputs(y, bias_var, kind):
    x, first = (0.3, -1.1), sp.Symbol("first")
    dense = wl.Dense(weight_var=W, bias_var=bias_var)
    net = wl.Network(wl.Dense(weight_var=first, bias_var=bias_var), RELU, dense, RELU, dense)
    formula = wl.symbolic_kernel(net, (2,), kernel=kind)
    values = {first: 1.3, W: 1.7}
    point = dict(zip([*formula.x, *formula.y], x + y, strict=True)) | values
    nudged = [formula.evaluate(x, y, values | {first: 1.3 + h}) for h in (-1e-5, 1e-5)]
    true = pytest.approx((nudged[1] - nudged[0]) / 2e-5, rel=1e-8, abs=1e-12)

    slope = formula.expression.diff(first)
    assert formula.evaluate(x, y, values, derivative=first) == true
    assert float(slope.subs(point)) == true
    assert float(slope.xreplace({s: sp.Rational(str(v)) for s, v in point.items()})) == true
    assert sp.lambdify(list(point), slope)(*point.values()) == true


@pytest.mark.parametrize(
    ("expression", "kind", "name", "c"),
    [
        ("Max(x, a*x)", "ntk", "a", 1),
        ("tanh(a*x)", "ntk", "a", 0.4),
        ("tanh(a*x)", "nngp", "c", 0.4),
        ("selu(x) + a*x", "ntk", "c", 0.4),
        ("Max(x - a, 0)", "ntk", "a", 0.4),
        ("Max(x - a, 0)", "ntk", "w", 0.4),
        ("Max(x - a, 0)", "ntk", "w", 1),
    ],
)
def test_derivatives_match_differences(expression, kind, name, c):
    activation = wl.Activation(expression, parameters=["a"])
    formula = wl.kernel_map(wl.Network(wl.Dense(weight_var=W), activation, DENSE), kernel=kind)
    point = {"a": 0.6, "w": 1.3, "c": c}
    nudged = [point | {name: point[name] + h} for h in (-1e-4, 1e-4)]
    ((before, after),) = pairwise(formula.evaluate(each["c"], each) for each in nudged)
    found = formula.evaluate(c, point, derivative=name)
    assert found == pytest.approx((after - before) / 2e-4, rel=1e-6)


def test_means_and_gains_have_derivatives():
    first = wl.Dense(weight_var=W)
    sigmoid = wl.Activation("sigmoid")
    net = wl.Network(first, wl.Sum([sigmoid], [DENSE, RELU], [wl.LayerNorm()]))
    formula = wl.kernel_map(net)
    assert "mean[" in repr(formula)
    assert "gain[" in repr(formula)
    before, after = (formula.evaluate(0.4, {"w": 1.3 + h}) for h in (-1e-4, 1e-4))
    found = formula.evaluate(0.4, {"w": 1.3}, derivative=W)
    assert found == pytest.approx((after - before) / 2e-4, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.kernel_map(wl.Network(wl.Conv([2]), wl.Flatten())), "conv layer"),
        (lambda: wl.kernel_map(wl.Network(DENSE, wl.GlobalAvgPool())), "needs pixels"),
        (lambda: wl.kernel_map("relu"), "must be a Network"),
        (lambda: wl.kernel_map(mlp(), kernel="gp"), "kernel"),
        (lambda: wl.kernel_map(mlp(), variance=0), "blank"),
        (lambda: wl.kernel_map(mlp("sign"), kernel="ntk"), "infinite"),
        (lambda: wl.kernel_map(mlp(weight_var=0), normalize=True), "is 0"),
        (lambda: wl.kernel_map(mlp(depth=50)).expression, "use its steps"),
        (lambda: wl.kernel_map(mlp()).evaluate(1.1), "correlation"),
        (lambda: wl.kernel_map(mlp()).evaluate("c"), "correlation"),
        (lambda: wl.kernel_map(mlp()).evaluate(0, derivative="w"), "derivative"),
        (lambda: wl.kernel_map(mlp(weight_var=W)).evaluate(0), "no entry for w"),
        (lambda: wl.kernel_map(mlp()).series(11), "order"),
        (lambda: wl.kernel_map(mlp()).series(math.nan), "order"),
        (lambda: wl.kernel_map(mlp("sign", 5)).series(1), "jumps"),
        (lambda: wl.kernel_map(mlp("exp", depth=8)).series(1), "overflows"),
        (lambda: wl.kernel_map(mlp("sqrt(abs(x))")).series(1), "infinite"),
        (lambda: wl.kernel_map(mlp("elu", 2, W)).series(1), "net.bind"),
        (lambda: wl.kernel_map(SIGNED).series(1), "sign"),
        (lambda: wl.symbolic_kernel(mlp(weight_var=sp.Symbol("x_0")), (1,)), "rename"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()
