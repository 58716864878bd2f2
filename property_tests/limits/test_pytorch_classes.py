"""Modules as people write them are read as the networks whose kernels they have."""

import copy
import dataclasses
import functools
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import widelimit as wl
from widelimit import torch as bridge
from widelimit.kernels.model.network import every_layer
from widelimit.limits.pytorch.reading import attention, norms, windows, writing

from helpers import assert_close, normal, z_limit
from planting import replaced

pytestmark = pytest.mark.filterwarnings("ignore:.*eps of", "ignore:.*centred Gaussians")

RELU, TANH, DENSE = wl.Activation("relu"), wl.Activation("tanh"), wl.Dense()
BIASED = wl.Dense(bias_var=1)
CONV = wl.Conv([3, 3])


class Model(nn.Module):
    """`function(self, x)`, with the named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear(taken, made, bias=False):
    return nn.Linear(taken, made, bias=bias)


def conv(taken, made, size=3, stride=1):
    return nn.Conv2d(taken, made, size, stride, size // 2, bias=False)


def initialised(model, draw=torch.randn_like):
    """Every variance is 1. Norms, and the biases of PyTorch's attention, stay as they were."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if "Norm" in type(owner).__name__ or ("proj" in name and "bias" in name):
            continue
        fan_in = 1 if parameter.ndim == 1 or "table" in name else parameter[0].numel()
        if isinstance(owner, nn.ConvTranspose2d):
            fan_in = parameter[:, 0].numel()
        parameter.data = draw(parameter) / math.sqrt(fan_in)
    return model


def read(model, shape, **keys):
    """With signs for weights, the variances have no sampling error."""
    model = initialised(model.double(), lambda like: torch.randn_like(like).sign())
    return bridge.from_module(model, shape, **keys)


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(each) for each in value]
    return round(value, 9) if isinstance(value, float) else value


def assert_is(net, *layers):
    assert rounded(net.to_dict()) == rounded(wl.Network(*layers).to_dict())


def on_vectors(function):
    parts = {name: linear(8, 8) for name in "fgh"}
    return Model(lambda m, x: m.last(function(m, m.first(x))), **parts, **ends(8))


def ends(width, taken=None):
    return {"first": linear(3, width), "last": linear(taken or width, 4)}


def in_place(m, z):
    out = m.f(z)
    alias = out.view(-1, 2, 4)
    alias.relu_()
    out += z
    return alias.mul_(3).flatten(1)


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (lambda m, z: F.relu(z), [RELU]),
        (lambda m, z: z.tanh() / math.sqrt(z.shape[-1] / 2), [TANH, wl.Scale(0.5)]),
        (lambda m, z: z if z.shape[1] > 8 else -z, [wl.Scale(-1)]),
        (lambda m, z: z + m.f(z.relu()), [wl.Residual(RELU, DENSE)]),
        (lambda m, z: torch.sub(z, m.f(z), alpha=2), [wl.Residual(DENSE, wl.Scale(-2))]),
        (lambda m, z: 1 - z, [wl.Scale(-1), wl.Activation("x + 1.0")]),
        (lambda m, z: m.f(z) + m.g(z) + m.h(z), [wl.Sum([DENSE], [DENSE], [DENSE])]),
        (lambda m, z: m.f(z).tanh() * m.g(z), [wl.Product([DENSE, TANH], [DENSE])]),
        (lambda m, z: z @ m.f.weight.T * 2, [DENSE, wl.Scale(2)]),
        (lambda m, z: F.linear(z, 2 * m.f.weight), [wl.Dense(weight_var=4)]),
        (lambda m, z: torch.einsum("ni,oi->no", z, m.f.weight), [DENSE]),
        (lambda m, z: F.dropout(z, 0.5, m.training), [wl.Dropout(0.5)]),
        (lambda m, z: m.f(m.f(z).relu()), [TIED := wl.Dense(tie="f.weight"), RELU, TIED]),
        (lambda m, z: (z.softmax(1), m.f(z))[1], [DENSE]),
        (lambda m, z: F.prelu(z, z.new_full([8], 0.25)), [wl.Activation("leaky_relu", slope=0.25)]),
        (lambda m, z: z.atan().square(), [wl.Activation("atan(x)"), wl.Activation("x**2")]),
        (in_place, [wl.Residual(DENSE, RELU), wl.Scale(3)]),
    ],
)
def test_functions_and_methods_are_read(function, layers):
    assert_is(read(on_vectors(function), [3]), DENSE, *layers, DENSE)


def test_branches_of_different_widths_get_shares_and_a_densenet_needs_no_ties():
    def forward(m, x):
        features = [m.first(x)]
        for layer in m.f, m.g:
            features.append(layer(torch.cat(features, 1).relu()))
        return m.last(torch.cat(features, 1))

    model = Model(forward, f=linear(8, 2), g=linear(10, 6), **ends(8, 16))
    joins = (wl.Concat([], [RELU, DENSE], shares=shares) for shares in ([8, 2], [10, 6]))
    assert_is(read(model, [3]), DENSE, *joins, DENSE)


def test_chunks_of_a_layer_are_layers_of_their_own():
    def forward(m, x):
        gate, value = m.first(x).chunk(2, -1)
        return m.last(gate.tanh() * value)

    net = read(Model(forward, **ends(8, 4)), [3])
    assert_is(net, wl.Product([DENSE, TANH], [DENSE]), DENSE)


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (lambda z: z.mean((2, 3)), [wl.GlobalAvgPool()]),
        (lambda z: z.flatten(2).sum(-1), [wl.GlobalSumPool()]),
        (lambda z: z.mean(3).mean(2), [wl.AvgPool([1, 6]), wl.GlobalAvgPool()]),
        (lambda z: z.permute(0, 2, 3, 1).mean((1, 2), keepdim=True), [wl.GlobalAvgPool()]),
        (lambda z: F.adaptive_avg_pool2d(z, 1).view(len(z), -1), [wl.GlobalAvgPool()]),
        (lambda z: z.amax((-2, -1)), [wl.MaxPool([4, 6]), wl.Flatten()]),
        (lambda z: z[:, :, 1, -2], [wl.Pixel([1, 4])]),
        (lambda z: z.transpose(1, 3).reshape(len(z), -1), [wl.Flatten()]),
        (lambda z: F.interpolate(z, scale_factor=2), [wl.Resize([8, 12]), wl.KeepPixels()]),
    ],
)
def test_readouts_are_read_in_any_layout(function, layers):
    model = Model(lambda m, x: function(m.first(x)).squeeze(), first=conv(3, 8))
    assert_is(read(model, [4, 6, 3]), CONV, *layers)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_an_rnn_is_read_by_its_output_or_its_last_state(batch_first, nonlinearity):
    rnn = nn.RNN(3, 8, 2, nonlinearity, batch_first=batch_first)
    layers = [wl.Recurrent(nonlinearity, bias_var=2)] * 2
    shape = [3, 3]  # so that every layout runs
    assert_is(read(rnn, shape), *layers, wl.KeepPixels())
    assert_is(read(rnn, shape, output=lambda out: out[1][-1]), *layers, wl.LastStep())
    last = read(rnn, shape, output=lambda out: out[0].select(int(batch_first), -1))
    assert_is(last, *layers, wl.LastStep())


@given(
    size=st.integers(3, 9),
    window=st.integers(1, 4),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    ceil_mode=st.booleans(),
    kind=st.sampled_from(
        [nn.MaxPool1d, nn.AvgPool1d, functools.partial(nn.AvgPool1d, count_include_pad=False)]
    ),
)
def test_any_pool_is_refused_or_gives_pytorchs_values(
    size, window, stride, padding, ceil_mode, kind
):
    assume(2 * padding <= window <= size)
    pool = kind(window, stride, padding, ceil_mode=ceil_mode)
    try:
        net = bridge.from_module(pool, [size, 1], layout="channels_first")
    except wl.InputError:
        assert ceil_mode or 2 * padding not in (0, window - 1)
        return
    x = torch.tensor(normal(2, size, 1))
    torch.testing.assert_close(bridge.to_module(net, [size, 1], width=1)(x), pool(x.mT).mT)


@given(
    size=st.integers(5, 9),
    window=st.integers(1, 3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    margins=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    mode=st.sampled_from(["constant", "circular", "replicate"]),
)
def test_any_padding_before_a_convolution_is_refused_or_read_exactly(
    size, window, stride, dilation, margins, mode
):
    """With one channel for each position of its filter, a convolution's kernel is not random."""
    layer = nn.Conv1d(1, window, window, stride, dilation=dilation, bias=False)
    layer.weight.data = torch.eye(window, dtype=torch.float64)[:, None]
    model = Model(lambda m, x: m.layer(F.pad(x, margins, mode)), layer=layer)
    try:
        net = bridge.from_module(model, [size, 1])
    except wl.InputError:
        assert mode == "replicate" or sum(margins) != (window - 1) * dilation or dilation > 1
        return
    x = normal(2, size, 1)
    rows = model(torch.tensor(x).mT).mT.detach().numpy().reshape(-1, window)
    assert_close(wl.nngp(net, x, backend="numpy"), rows @ rows.T / window, 1e-12)


def future(size):
    return torch.ones(size, size, dtype=torch.bool).triu(1)


def heads_of(m, z):
    return m.qkv(z).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)


def written_out(m, z):
    q, k, v = heads_of(m, z)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(z.shape[1]), -math.inf)
    return m.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def by_einsum(m, z):
    q, k, v = heads_of(m, z)
    scores = torch.einsum("nhtd,nhsd->nhts", q * q.shape[-1] ** -0.5, k)
    weights = torch.where(future(z.shape[1]), -1e9, scores).softmax(-1)
    return m.out(torch.einsum("nhts,nhsd->nthd", weights, v).flatten(2))


def fused(m, z):
    mixed = F.scaled_dot_product_attention(*heads_of(m, z), is_causal=True)
    return m.out(mixed.transpose(1, 2).flatten(2))


def multihead(m, z, **keys):
    return m.attention(z, z, z, attn_mask=future(z.shape[1]), **keys)[0]


def attending(function, width=8, bias=False):
    parts = {"qkv": linear(width, 3 * width, bias), "out": linear(width, width), **ends(width)}
    parts["attention"] = nn.MultiheadAttention(width, 2, batch_first=True)
    return Model(lambda m, x: m.last(function(m, m.first(x))[:, -1]), **parts)


@pytest.mark.parametrize(
    "function",
    [written_out, by_einsum, fused, multihead, functools.partial(multihead, need_weights=False)],
)
def test_attention_is_read_however_it_is_written(function):
    layer = wl.Attention(scaling="sqrt", heads=2, causal=True)
    assert_is(read(attending(function).eval(), [5, 3]), DENSE, layer, DENSE, wl.LastStep(), DENSE)


def test_what_attention_leaves_out_is_warned_of():
    with pytest.warns(wl.AccuracyWarning, match="queries' bias is left out"):
        net = read(attending(fused, bias=True), [5, 3])
    assert net.layers[2] == wl.Residual(wl.Dense(weight_var=0, bias_var=1))  # the values' bias
    with pytest.warns(wl.AccuracyWarning, match="self_attn.*dropout on its attention weights"):
        read(encoder(8, dropout=0.1), [5, 3])


def encoder(width, dropout=0.0, **keys):
    def forward(m, x):
        return m.last(m.block(m.first(x) + m.table[: x.shape[1]]).mean(1))

    block = nn.TransformerEncoderLayer(
        width, 2, width, dropout, layer_norm_eps=1e-30, batch_first=True, **keys
    )
    return Model(forward, table=nn.Parameter(torch.empty(9, width)), block=block, **ends(width))


def test_an_encoder_is_read_in_evaluation_mode_where_pytorch_would_fuse_it():
    attend = wl.Residual(wl.Attention(scaling="sqrt", heads=2), DENSE)
    blocks = attend, wl.LayerNorm(), wl.Residual(BIASED, RELU, BIASED), wl.LayerNorm()
    net = read(encoder(8, dropout=0.1).eval(), [5, 3])
    assert_is(net, DENSE, wl.PositionEmbedding(), *blocks, wl.GlobalAvgPool(), DENSE)


class Block(nn.Module):
    def __init__(self, width, stride, gain):
        super().__init__()
        self.first, self.second = conv(width, width, 3, stride), conv(width, width)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2))
        nn.init.constant_(self.norms[1].weight, gain)
        self.shortcut = nn.Identity() if stride == 1 else conv(width, width, 1, stride)

    def forward(self, x):
        out = self.norms[1](self.second(F.relu(self.norms[0](self.first(x)), inplace=True)))
        out += self.shortcut(x)
        return out.relu_()


def resnet(width, gain=0.5):
    stem = conv(3, width), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = Block(width, 1, gain), Block(width, 2, gain)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear(width, 4))


def unet(width):
    def forward(m, x):
        fine = m.first(x).relu()
        coarse = m.up(m.down(fine).relu())
        return m.last(torch.cat([fine, coarse], 1)[:, :, 0, 0])

    up = nn.ConvTranspose2d(width, width // 2, 3, 2, 1, 1, bias=False)
    last = linear(width + width // 2, 4)
    return Model(forward, first=conv(3, width), down=conv(width, width, 3, 2), up=up, last=last)


def crossing(width):
    """Its graph is a bridge, which no nesting of branches can write without ties."""

    def forward(m, x):
        z = m.first(x)
        left = m.f(z)
        return m.last(left + m.g((left + z).tanh()) + left)

    return Model(forward, f=linear(width, width), g=linear(width, width), **ends(width))


def recurrent(width):
    rnn = nn.RNN(3, width, 2)
    return Model(lambda m, x: m.last(m.rnn(x)[1][-1]), rnn=rnn, last=linear(width, 4))


def causal_convolution(width):
    def forward(m, x):
        return m.last(m.first(F.pad(x, (4, 0))).relu()[..., 2])

    return Model(forward, first=nn.Conv1d(3, width, 3, dilation=2), last=linear(width, 4))


def excited(width):
    """A squeeze-and-excitation gate, whose vector is spread over the pixels."""

    def forward(m, x):
        z = m.first(x)
        return m.last((z * m.gate(z.sum((2, 3))).tanh()[..., None, None]).flatten(1))

    parts = {"first": conv(3, width), "gate": linear(width, width), "last": linear(6 * width, 4)}
    return Model(forward, **parts)


def loop(width):
    def forward(m, x):
        state = x.new_zeros(len(x), width)
        for step in x.unbind(1):
            state = torch.tanh(m.first(step) + m.again(state))
        return m.last(state)

    return Model(forward, again=linear(width, width), **ends(width))


def strided_pool(width):
    pool = nn.AvgPool2d(3, 2, 1)
    parts = {"first": conv(3, width, 1), "pool": pool, "last": linear(width, 4)}
    return Model(lambda m, x: m.last(m.pool(m.first(x))[..., 0, 0]), **parts)


MODELS = {
    "resnet": (resnet, (8, 8)),
    "resnet in evaluation mode": (lambda width: resnet(width).eval(), (8, 8)),
    "unet": (unet, (4, 4)),
    "crossing": (crossing, ()),
    "rnn": (recurrent, (4,)),
    "loop": (loop, (4,)),
    "squeeze and excitation": (excited, (2, 3)),
    "causal convolution": (causal_convolution, (6,)),
    "strided pool": (strided_pool, (4, 4)),
    "encoder": (functools.partial(encoder, norm_first=True), (4,)),
    "attention": (functools.partial(attending, written_out), (4,)),
}
WIDTH = 16


@functools.cache
def inputs_and_kernel(build, pixels):
    x = normal(3, *pixels, 3)
    return x, bridge.monte_carlo(lambda width: initialised(build(width)), x, WIDTH, draws=250)


def largest_z(build, pixels):
    """At one width the two have the same law, so their means differ only by chance."""
    x, theirs = inputs_and_kernel(build, pixels)
    ours = wl.monte_carlo(read(build(WIDTH), x.shape[1:]), x, width=WIDTH, draws=250, seed=0)
    return np.max(np.abs(ours.mean - theirs.mean) / np.hypot(ours.stderr, theirs.stderr))


@pytest.mark.parametrize("name", MODELS)
def test_the_network_that_is_read_has_the_modules_kernel(name):
    assert largest_z(*MODELS[name]) < z_limit(6)


def with_scores_of_zero(*given, original=attention._projection):
    found = original(*given)
    return found if given[1] == "values" else dataclasses.replace(found, factor=0.0)


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("resnet", replaced(norms, "_gain", lambda *given: 1.0)),
        ("crossing", replaced(writing.Outline, "_named_ties", lambda self: {})),
        ("strided pool", replaced(windows._Axis, "is_same", lambda *given: True)),
        ("causal convolution", replaced(windows._Axis, "widening", lambda self: (0, 0))),
        ("attention", replaced(attention, "_projection", with_scores_of_zero)),
    ],
)
def test_a_planted_misreading_is_caught(name, plant, monkeypatch):
    inputs_and_kernel(*MODELS[name])
    plant(monkeypatch)
    assert largest_z(*MODELS[name]) > z_limit(6)


STEPS = st.tuples(st.sampled_from(["add", "sub", "cat"]), *[st.integers(0, 3)] * 3)


@given(st.lists(STEPS, min_size=1, max_size=4))
@settings(max_examples=15)
def test_any_graph_of_sums_and_shared_layers_is_read(steps):
    """Its output is a polynomial in independent matrices, whose words are orthogonal if wide."""

    def forward(x, layers, join):
        values = [x]
        for kind, one, other, layer in steps:
            one, other = values[-1 - one % len(values)], values[other % len(values)]
            values.append(join(kind, layers[layer % 2](one), other, len(values)))
        return values[-1]

    def on_tensors(kind, one, other, number):
        if kind == "cat":
            return model.mixers[number - 1](torch.cat([one, other], 1))
        return one + other if kind == "add" else one - other

    def on_words(kind, one, other, number):
        if kind == "cat":  # each half of the mixer is a matrix of half the variance
            halves = enumerate([one, other])
            return {(number, h, w): c / 2**0.5 for h, half in halves for w, c in half.items()}
        sign = 1 if kind == "add" else -1
        return {word: one.get(word, 0) + sign * other.get(word, 0) for word in one | other}

    model = Model(
        lambda m, x: m.last(forward(m.first(x), m.shared, on_tensors)),
        shared=nn.ModuleList(linear(4, 4) for _ in range(2)),
        mixers=nn.ModuleList(linear(8, 4) for _ in steps),
        **ends(4),
    )
    letters = [lambda words, a=a: {(a, word): c for word, c in words.items()} for a in "ab"]
    variance = sum(c**2 for c in forward({(): 1}, letters, on_words).values())
    kernel = wl.nngp(read(model, [3]), np.ones((1, 3)), backend="numpy")
    assert kernel.item() == pytest.approx(variance, abs=1e-9)


def test_batch_norm_is_read_in_both_modes_and_the_model_is_left_as_it_was():
    model = resnet(4, gain=0)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    layers = every_layer(bridge.from_module(model, [8, 8, 3]))
    assert (layers.count(wl.BatchNorm()), layers.count(wl.Scale(0))) == (5, 2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)
    fixed = bridge.from_module(model.eval(), [8, 8, 3]).layers[1]
    assert fixed.factor == pytest.approx((1 + 1e-5) ** -0.5, rel=1e-12)
    model.train()(torch.randn(2, 3, 8, 8)).sum().backward()
    with pytest.raises(wl.InputError, match=r"module 1 \(BatchNorm2d\).*statistics have moved"):
        bridge.from_module(model.eval(), [8, 8, 3])
    model[1].bias.data += 0.1
    with pytest.raises(wl.InputError, match="learned shift 0"):
        bridge.from_module(model.train(), [8, 8, 3])


@pytest.mark.parametrize(
    "traced",
    [torch.fx.symbolic_trace, lambda m: torch.export.export(m, (torch.ones(2, 3),)).module()],
    ids=["fx", "export"],
)
def test_a_traced_module_is_read_as_its_original(traced):
    model = crossing(8)
    x = normal(3, 3)
    kernels = (
        wl.nngp(bridge.from_module(m, [3]), x, backend="numpy") for m in (model, traced(model))
    )
    assert_close(*kernels, 1e-12)


def swallowed(m, z):
    try:
        return z if z.sum() > 0 else -z
    except Exception:
        return z


def on_tokens(function):
    parts = {"f": linear(8, 8), "attention": nn.MultiheadAttention(8, 2, batch_first=True)}
    parts |= {
        "lstm": nn.LSTM(8, 8),
        "both_ways": nn.RNN(8, 4, batch_first=True, bidirectional=True),
    }
    parts |= {"rnn": nn.RNN(8, 8, batch_first=True), "token": nn.Parameter(torch.ones(1, 1, 8))}
    return Model(lambda m, x: m.last(function(m, m.first(x))), **parts, **ends(8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, z: m.lstm(z)[0], r"module lstm \(LSTM\), at .*classes.py:\d+: lstm"),
        (lambda m, z: z.cumsum(1), r"the model \(Model\), at .*classes.py:\d+: cumsum"),
        (lambda m, z: z if z.sum() > 0 else -z, "depend on its input"),
        (swallowed, "depend on its input"),
        (lambda m, z: z * z.tolist()[0][0][0], "tolist"),
        (lambda m, z: z + torch.randn_like(z), "random numbers"),
        (lambda m, z: z * torch.rand(()), "random numbers"),
        (lambda m, z: z * random.random(), "random numbers"),
        (lambda m, z: z - z.mean(0), "over the inputs of a batch"),
        (lambda m, z: z - z.mean(-1, keepdim=True), "over channels"),
        (lambda m, z: z + z.flip(0), "inputs of a batch"),
        (lambda m, z: z + z.roll(1, 1), "shifted"),
        (lambda m, z: z + z.roll(1, 2), "shares its weights"),
        (lambda m, z: z[:, 1:].mean(1), "cropped"),
        (lambda m, z: z.flip(1), "reordered"),
        (lambda m, z: z / m.f(z), "divides by a value"),
        (lambda m, z: z * torch.arange(8), "factors differ"),
        (lambda m, z: z + torch.arange(5.0)[:, None], "sinusoidal"),
        (lambda m, z: z @ torch.eye(8), "constants or buffers"),
        (lambda m, z: m.f(z) @ m.f.weight, "shares its weights"),
        (lambda m, z: torch.cat([m.token.expand(len(z), 1, 8), z], 1), "class token"),
        (lambda m, z: z + m.f.weight.mul_(2).sum(), "changes a parameter"),
        (lambda m, z: m.both_ways(z)[0], "bidirectional"),
        (lambda m, z: m.rnn(z, torch.ones(1, len(z), 8))[0], "first state"),
        (lambda m, z: m.attention(z, m.f(z), z)[0], "different tensors"),
        (lambda m, z: m.attention(z, z, z, attn_mask=future(5).T)[0], "not the causal one"),
        (lambda m, z: m.attention(z, z, z, attn_mask=torch.eye(5))[0], "adds a bias"),
        (lambda m, z: (z @ z.mT).softmax(-1) @ z, "shares its weights"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place_and_a_way_on(function, message):
    with pytest.raises(wl.InputError, match=f"{message}.*widelimit.torch.monte_carlo"):
        bridge.from_module(on_tokens(function), [5, 3], layout="channels_last")


@pytest.mark.parametrize(
    "function",
    [lambda m, z: m.f(z.detach()), lambda m, z: m.f(z.data), torch.no_grad()(lambda m, z: m.f(z))],
)
def test_a_stopped_gradient_is_warned_of(function):
    with pytest.warns(wl.AccuracyWarning, match="NTK is not the model's"):
        read(on_vectors(function), [3])
