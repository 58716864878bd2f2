"""Each layer's PyTorch form is the finite network's, and its gradients give the NTK."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import widelimit as wl
from widelimit.kernels.model.layers import LAYER_TYPES
from widelimit.kernels.model.network import every_layer, with_layers_changed
from widelimit.limits.pytorch import factory, training
from widelimit.torch import from_module, to_module
from widelimit.verify.checks import strategies

from helpers import FALSE_ALARM, assert_close, fcn, normal

SCALES = {"weight_var": 1.5, "bias_var": 0.3}
RELU = wl.Activation("relu")
DENSE = wl.Dense(**SCALES)
FROZEN = wl.Dense(**SCALES, trainable=False)
CONV = wl.Conv([3], **SCALES)
POOLED = wl.GlobalAvgPool(), DENSE
KEPT = wl.KeepPixels(), DENSE
PADDINGS = "same", "valid", "circular"
PARAMETERIZATIONS = None, "standard", "ntk"


def transposed(sizes, **keys):
    return wl.ConvTranspose(sizes, **SCALES, **keys)


# Each has the pixels of its inputs.
CASES = {
    "sum": ([CONV, wl.Sum([], [RELU, CONV], []), *POOLED], (5,)),
    "product": ([wl.Product([CONV], [CONV, RELU], [DENSE]), *POOLED], (5,)),
    "concat": ([CONV, wl.Concat([], [RELU, CONV]), wl.Residual(RELU, CONV), *POOLED], (5,)),
    "shares": ([wl.Concat([DENSE, RELU], [DENSE], shares=[1, 3]), DENSE], ()),
    "concat of inputs": ([wl.Concat([], [wl.Scale(-2)]), DENSE, RELU, DENSE], ()),
    "readouts in branches": (
        [wl.Sum([CONV, wl.Flatten(), DENSE], [CONV, wl.GlobalSumPool()]), RELU, DENSE],
        (5,),
    ),
    "no formula": ([DENSE, RELU, wl.Residual(DENSE), RELU, wl.Activation("erf"), DENSE], ()),
    "frozen": ([FROZEN, RELU, wl.Dense()], ()),
    "sum_pool": ([CONV, wl.SumPool([3], stride=2, padding="circular"), *KEPT], (5,)),
    "edges": ([DENSE, wl.AvgPool([3, 4], padding="same", normalize_edges=True), *KEPT], (4, 5)),
    "norm": ([CONV, wl.LayerNorm("all"), RELU, *KEPT], (5,)),
    "norm of rows": ([CONV, wl.KeepPixels(), wl.LayerNorm("all"), DENSE], (5,)),
    "nearest": ([wl.Resize([3, 7]), *KEPT], (6, 4)),
    "linear": ([wl.Resize([3, 7], "linear"), *KEPT], (5, 4)),
    "filter_var": ([transposed([3], stride=2, filter_var=[0.7, 0.3, 0]), *KEPT], (3,)),
    **{
        f"transpose, {padding}": (
            [transposed([3, 2], stride=(2, 3), dilation=(2, 1), padding=padding), *KEPT],
            (2, 3),
        )
        for padding in PADDINGS
    },
    "transpose on 4 axes": ([transposed([2, 1, 3, 2], stride=(2, 2, 1, 1)), *KEPT], (2, 1, 3, 2)),
    "tied to pixels": ([wl.Local([2]), wl.MaxPool([2]), wl.Project([1, -2]), DENSE], (4,)),
    "pixel": ([CONV, wl.Pixel([3]), DENSE], (4,)),
    "attention": ([DENSE, wl.PositionEmbedding(), wl.Attention(causal=True), *KEPT], (2, 3)),
    "usual attention": ([wl.Attention(scaling="sqrt", heads=3), wl.BatchNorm(), *KEPT], (4,)),
    "recurrent": ([wl.Recurrent("x*erf(x)", bias_var=0.2), wl.LastStep(), DENSE], (3,)),
    "shared": (
        [CONV, wl.Repeat(2, wl.PositionEmbedding(), wl.Resize([5]), CONV, tied=True), *KEPT],
        (3,),
    ),
    "shared readout": ([DENSE, wl.Repeat(2, RELU, DENSE, tied=True)], ()),
}


def outputs_of(module, x):
    return module(torch.tensor(x)).detach().numpy()


def module_of(net, shape, **keys):
    return to_module(net, shape, **{"width": 8, "seed": 3, "dtype": torch.float64} | keys)


def assert_is_sampled(module, x):
    expected = wl.sample(module.net, x, width=8, draws=1, seed=3)[0]
    found = outputs_of(module, x)
    assert_close(found.reshape(expected.shape), expected, 1e-11)


def test_the_cases_have_every_layer():
    tried = {type(e) for layers, _ in CASES.values() for e in every_layer(wl.Network(*layers))}
    # These are tested in test_pytorch and test_pytorch_sequences_and_graphs.
    assert set(LAYER_TYPES.values()) - tried == {wl.Repeat, wl.Dropout, wl.Aggregate}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error::widelimit.AccuracyWarning")
def test_a_module_is_the_sampled_network_and_is_read_back(case):
    layers, pixels = CASES[case]
    net, x = wl.Network(*layers), normal(3, *pixels, 2)
    for parameterization in PARAMETERIZATIONS:
        module = module_of(net, x.shape[1:], parameterization=parameterization)
        assert_is_sampled(module, x)
        assert from_module(module, x.shape[1:]) == net
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert np.array_equal(outputs_of(twin, x), outputs_of(module, x))


# Dropout's masks come from PyTorch's generator, so they are not those of `sample`.
EXTRAS = [*(name for name in strategies.EXTRAS if name != "dropout"), "max_pool", "keep_pixels"]


@given(strategies.networks_with_inputs(extras=EXTRAS), st.sampled_from(PARAMETERIZATIONS))
def test_the_module_of_any_network_is_the_sampled_one(problem, parameterization):
    net, x = problem
    assert_is_sampled(module_of(net, x.shape[1:], parameterization=parameterization), x)


def test_keep_pixels_leaves_the_pixels_in_the_output():
    net = wl.Network(transposed([2, 2], stride=2), *KEPT)
    assert outputs_of(module_of(net, (3, 4, 2), outputs=5), normal(7, 3, 4, 2)).shape == (
        7,
        6,
        8,
        5,
    )


@pytest.mark.parametrize("case", ["concat", "sum_pool", "edges", "norm", "linear", "filter_var"])
def test_a_module_takes_pixels_of_other_sizes(case):
    layers, pixels = CASES[case]
    module = module_of(wl.Network(*layers), (*pixels, 2))
    for change in -2, 3:
        assert_is_sampled(module, normal(3, *np.add(pixels, change), 2))


@pytest.mark.parametrize(
    ("layers", "other", "message"),
    [
        ([DENSE, wl.Flatten(), DENSE], (6, 4), r"layer 2 \(flatten\) was built for 4x6 pixels"),
        ([wl.Local([2, 2]), *POOLED], (6, 4), "each position has its own filter"),
        ([DENSE, wl.Project(np.ones((4, 6)))], (6, 4), "one weight for each pixel"),
        ([DENSE, wl.Pixel([0, 5])], (6, 4), "lies outside"),
        ([wl.Conv([3, 3], padding="valid"), *POOLED], (2, 6), "filter is larger"),
        ([wl.AvgPool([3, 3]), *POOLED], (2, 6), "window is larger"),
        ([DENSE, wl.Sum([], [wl.Resize([4, 6])]), *POOLED], (1, 6), "branch 2 gives 4x6 pixels"),
        ([DENSE, *POOLED], (0, 6), "takes inputs such as 4x6x2"),
    ],
)
def test_a_layer_that_cannot_take_other_pixels_is_named(layers, other, message):
    module = module_of(wl.Network(*layers), (4, 6, 2))
    with pytest.raises(wl.InputError, match=message):
        outputs_of(module, normal(3, *other, 2))


def test_the_default_keeps_every_bias_and_the_names_of_a_saved_state():
    net = wl.Network(wl.Conv([3]), wl.Residual(RELU, wl.Local([2])), wl.Flatten(), DENSE)

    def shapes(**keys):
        return {n: tuple(v.shape) for n, v in module_of(net, (5, 2), **keys).state_dict().items()}

    weights = {"layers.0.weight": (8, 2, 3), "layers.1.layers.1.weight": (5, 16, 8)}
    readout = {"layers.3.weight": (1, 40), "layers.3.bias": (1,)}
    zero_biases = {"layers.0.bias": (8,), "layers.1.layers.1.bias": (5, 8)}
    assert shapes() == weights | readout | zero_biases
    assert shapes(parameterization="standard") == weights | readout


def test_a_state_is_not_loaded_under_another_parameterisation():
    state = module_of(fcn(), [2], parameterization="ntk").state_dict()
    with pytest.raises(RuntimeError, match="weight_std"):
        module_of(fcn(), [2], parameterization="standard").load_state_dict(state)


def empirical_ntk(module, x):
    trained = [each for each in module.parameters() if each.requires_grad]
    rows = []
    for output in module(torch.tensor(x)).ravel():
        gradients = torch.autograd.grad(output, trained, retain_graph=True)
        rows.append(torch.cat([gradient.ravel() for gradient in gradients]))
    jacobian = torch.stack(rows)
    return (jacobian @ jacobian.T).numpy()


# Each activation follows a first layer, whose units are Gaussian at any width. So the mean of the
# empirical NTK is the limit itself, and sampling error is all that parts them.
UNBIASED = {
    "dense": ([wl.Dense(weight_var=2), RELU, FROZEN, wl.Scale(0.5), DENSE], ()),
    "gate": ([wl.Product([FROZEN], [DENSE, wl.Activation("erf")]), FROZEN, wl.Dense()], ()),
    "shares": ([wl.Concat([DENSE, RELU], [FROZEN], shares=[3, 1]), DENSE, FROZEN], ()),
    "transpose": (
        [
            wl.Conv([2], filter_var=[0.8, 0.2], weight_var=3),
            RELU,
            wl.Sum([wl.Resize([4], "linear"), FROZEN], [transposed([3], stride=2)]),
            FROZEN,
            wl.Flatten(),
            DENSE,
        ],
        (2,),
    ),
    "local": ([wl.Local([2], **SCALES), RELU, FROZEN, *KEPT], (2,)),
}


@pytest.mark.parametrize("parameterization", ["ntk", "standard"])
@pytest.mark.parametrize("case", UNBIASED)
def test_the_gradients_give_the_ntk(case, parameterization):
    layers, pixels = UNBIASED[case]
    net, x = wl.Network(*layers), normal(2, *pixels, 3)
    width, draws = 64, 200
    keys = {"parameterization": parameterization, "width": width}
    kernels = [empirical_ntk(module_of(net, x.shape[1:], seed=s, **keys), x) for s in range(draws)]
    mean, error = np.mean(kernels, axis=0), stats.sem(kernels)
    radius = stats.t.isf(FALSE_ALARM / (2 * mean.size), draws - 1) * error

    def agrees(network):
        options = keys if parameterization == "standard" else {}
        return (np.abs(mean - wl.ntk(network, x, backend="numpy", **options)) <= radius).all()

    def thawed(layer):
        return DENSE if layer == FROZEN else layer

    assert agrees(net)
    assert not agrees(with_layers_changed(net, thawed))


RECIPE = training.Recipe(rate=0.1, weight_decay=0.1, batch=4, steps=3, slow_after=9, stop_after=9)


def test_training_leaves_frozen_layers_alone():
    module = to_module(wl.Network(FROZEN, RELU, DENSE), [2], width=4, seed=0)
    before = copy.deepcopy(module.state_dict())
    training.train(module, normal(8, 2), normal(8, 1), RECIPE, seed=0)
    changed = {name for name, now in module.state_dict().items() if not now.equal(before[name])}
    assert changed == {"layers.2.weight", "layers.2.bias"}
    with pytest.raises(wl.InputError, match="nothing to train"):
        training.train(module.requires_grad_(False), normal(8, 2), normal(8, 1), RECIPE, seed=0)


@pytest.mark.filterwarnings("ignore:this posterior cannot be trusted")
def test_nuts_samples_frozen_layers_too():
    x, keys = normal(3, 2), {"chains": 2, "draws": 16, "warmup": 2, "progress": False}
    means = []
    for layer in DENSE, FROZEN:
        net = wl.Network(layer, wl.Activation("tanh"), layer)
        found = wl.finite_posterior(
            net, x, x[:, 0], width=1, noise_var=5, seed=0, method="nuts", **keys
        )
        means.append(found.predict(x).mean)
    assert np.array_equal(*means)


def test_check_model_sees_the_same_model_however_it_is_trained():
    def drawn(layer, parameterization):
        net = wl.Network(layer, RELU, layer)
        keys = {"seed": None, "parameterization": parameterization}
        models = factory.Models(lambda _: module_of(net, [2], **keys), 8, normal(3, 2), None)
        models.draw(0)
        return models.drawn

    for plain, other in zip(drawn(DENSE, None), drawn(FROZEN, "ntk"), strict=True):
        np.testing.assert_allclose(other, plain, rtol=1e-12)


def test_check_model_refuses_an_output_for_each_pixel():
    module = module_of(wl.Network(CONV, *KEPT), (4, 2))
    with pytest.raises(wl.InputError, match="keep_pixels"):
        factory.Models(lambda _: module, 8, normal(3, 4, 2), None).draw(0)
