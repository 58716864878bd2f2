"""For every kind of module, the NTK is that of explicit Jacobians, and `linearize` follows them."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from widelimit.kernels.support.errors import InputError
from widelimit.limits.pytorch.empirical import derivatives, routes
from widelimit.limits.pytorch.empirical.ntk import PlainWeightNorm
from widelimit.torch import empirical_ntk, linearize

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit.script")


class Custom(nn.Module):
    """The forward pass `function(self, x)`, over these layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight.square(), self.bias) * 2


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 4), *(middle or [nn.Tanh()]), nn.Linear(4, 2))


def around(function, **parts):
    """The function between two dense layers, whose weights have structure."""
    return mlp(Custom(function, **parts))


def with_first(change):
    module = mlp()
    change(module[0])
    return module


def convolved(layer):
    return nn.Sequential(layer, Custom(lambda _, y: y.sin().flatten(2).cumsum(2).mean(2)[:, -2:]))


def tied_layers():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def tied_head():
    embedding, head = nn.Embedding(5, 3), nn.Linear(3, 5)
    head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Tanh(), Custom(lambda _, y: y.mean(1)), head)


def embedded(**keys):
    return nn.Sequential(nn.Embedding(5, 3, **keys), nn.Flatten(), nn.Tanh(), nn.Linear(12, 2))


def normalised(norm):
    module = nn.Sequential(nn.Conv1d(4, 4, 2), norm, nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))
    module(torch.randn(8, 4, 5))  # so that running statistics are not 0 and 1
    return module


def recurrent(kind, **keys):
    return Custom(
        lambda m, x: m.head(m.cell(x.transpose(0, 1))[0][-1, :, :3]),
        cell=kind(4, 3, **keys),
        head=nn.Linear(3, 2),
    )


def pruned_rnn():
    module = recurrent(nn.RNN).double()
    prune.l1_unstructured(module.cell, "weight_hh_l0", 3)
    return module


def hooked():
    module = mlp()
    module[0].register_forward_pre_hook(lambda layer, given: given[0].cos())
    module[0].register_forward_hook(lambda layer, given, y: y * layer.bias)
    return module


def closure():
    module = mlp()
    held = module[0].weight
    module[1].register_forward_hook(lambda layer, given, y: y @ held)
    return module


def cached(m, x):
    if not hasattr(m, "cache"):
        m.cache = m.w.tanh()
    return x @ m.cache


def changed_in_place(m, x):
    scaled = m.w * 2
    return x @ scaled.mul_(3)


def ramp(x):
    return torch.arange(4, device=x.device)


def without_gradient(m, x):
    with torch.no_grad():
        shift = m.a(x)
    return m.a(x + shift)


def slope_in_input(m, x):
    x.requires_grad_()
    y = m.net(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0][:, :2]


def branched(on_positive, otherwise):
    def forward(m, x):
        return torch.stack([(on_positive if row[0] > 0 else otherwise)(m, row) for row in x])

    return Custom(forward, a=nn.Linear(4, 2), b=nn.Linear(4, 2))


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, and still common
        nn.utils.weight_norm(layer)


def square():
    return nn.Linear(4, 4)


VECTOR, SEQUENCE, SIGNAL, IMAGE, TOKENS = (4,), (3, 4), (4, 5), (4, 5, 6), None

# Each has the shape of an input, and how many weights must be found to have structure.
CASES = {
    "dense": (mlp, VECTOR, 2),
    "one output": (lambda: Custom(lambda m, x: m.a(x).squeeze(), a=nn.Linear(4, 1)), VECTOR, 1),
    "outputs on two axes": (mlp, SEQUENCE, 2),
    "in place": (lambda: nn.Sequential(nn.ReLU(True), mlp(nn.ELU(inplace=True))), SEQUENCE, 2),
    "frozen weight": (lambda: with_first(lambda a: a.weight.requires_grad_(False)), VECTOR, 1),
    "frozen bias": (lambda: with_first(lambda a: a.bias.requires_grad_(False)), VECTOR, 2),
    "unused": (lambda: around(lambda m, x: (m.a(x), x)[1], a=square(), b=square()), VECTOR, 3),
    "tied layers": (tied_layers, VECTOR, 1),
    "called twice": (lambda: around(lambda m, x: m.a(m.a(x).sin()), a=square()), SEQUENCE, 3),
    "also by hand": (
        lambda: around(lambda m, x: m.a(x) * m.a.weight.sum(0), a=square()),
        VECTOR,
        2,
    ),
    "also transposed": (lambda: around(lambda m, x: m.a(x) @ m.a.weight, a=square()), VECTOR, 2),
    "also through .T": (lambda: around(lambda m, x: m.a(x) @ m.a.weight.T, a=square()), VECTOR, 3),
    "its own source": (
        lambda: around(lambda m, x: x * F.linear(m.w, m.w)[0], w=weight(4, 4)),
        VECTOR,
        2,
    ),
    "its own bias": (
        lambda: around(lambda m, x: F.linear(x, m.w, m.w[0]), w=weight(4, 4)),
        VECTOR,
        2,
    ),
    "scaled": (
        lambda: around(
            lambda m, x: x @ (2 * m.w * ramp(x)).t() / 3 + F.linear(x, m.w / 5),
            w=weight(4, 4),
        ),
        SEQUENCE,
        3,
    ),
    "scaled by output": (
        lambda: around(lambda m, x: x @ (m.w * ramp(x)), w=weight(4, 4)),
        VECTOR,
        2,
    ),
    "scaled by a parameter": (
        lambda: around(lambda m, x: x @ (m.w * m.gain), w=weight(4, 4), gain=weight(1)),
        VECTOR,
        2,
    ),
    "scaled by the input": (
        lambda: Custom(lambda m, x: torch.stack([F.linear(r, m.w * r) for r in x]), w=weight(2, 4)),
        VECTOR,
        1,
    ),
    "broadcast": (
        lambda: around(lambda m, x: x @ (m.w * ramp(x)[:, None]), w=weight(1, 4)),
        VECTOR,
        2,
    ),
    "changed in place": (lambda: around(changed_in_place, w=weight(4, 4)), VECTOR, 2),
    "detached in place": (
        lambda: around(lambda m, x: x @ (m.w * 2).detach_(), w=weight(4, 4)),
        VECTOR,
        2,
    ),
    "addmm": (
        lambda: around(
            lambda m, x: torch.addmm(m.b, x, m.w) * torch.addmm(m.b, x, m.v, alpha=2),
            w=weight(4, 4),
            v=weight(4, 4),
            b=weight(4),
        ),
        VECTOR,
        3,
    ),
    "a matrix for each position": (
        lambda: around(lambda m, x: (x.transpose(0, 1) @ m.w).sum(0), w=weight(3, 4, 4)),
        SEQUENCE,
        3,
    ),
    "matrices on one source": (
        lambda: around(lambda m, x: (x @ m.w).sin().sum(0), w=weight(3, 4, 4)),
        VECTOR,
        2,
    ),
    "vector of weights": (
        lambda: Custom(lambda m, x: F.linear(x, m.w) * (x @ m.w), w=weight(4)),
        VECTOR,
        0,
    ),
    "sequence first": (
        lambda: around(lambda m, x: m.a(x.transpose(0, 1)).sin().sum(0), a=square()),
        SEQUENCE,
        3,
    ),
    "folded": (
        lambda: around(lambda m, x: m.a(x.flatten(0, 1)).view(x.shape)[:, 1], a=square()),
        SEQUENCE,
        3,
    ),
    "shared constant": (
        lambda: around(lambda m, x: x * m.a(m.q).sum(0), a=square(), q=weight(3, 4)),
        VECTOR,
        3,
    ),
    "without gradient": (lambda: around(without_gradient, a=square()), VECTOR, 3),
    "subclass": (lambda: mlp(Doubled(4, 4)), VECTOR, 2),
    "hooks": (hooked, VECTOR, 2),
    "closure": (closure, VECTOR, 1),
    "cache": (lambda: around(cached, w=weight(4, 4)), VECTOR, 2),
    "weight norm": (lambda: with_first(parametrizations.weight_norm), VECTOR, 1),
    "old weight norm": (lambda: with_first(old_weight_norm), VECTOR, 1),
    "spectral norm": (lambda: with_first(parametrizations.spectral_norm), VECTOR, 1),
    "pruned": (lambda: with_first(lambda a: prune.l1_unstructured(a, "weight", 5)), VECTOR, 1),
    "custom function": (lambda: around(lambda m, x: Cube.apply(x)), VECTOR, 2),
    "checkpoint": (
        lambda: around(lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=mlp()[:2]),
        VECTOR,
        3,
    ),
    "slope in the input": (lambda: Custom(slope_in_input, net=mlp()), VECTOR, 0),
    "slope by torch.func": (
        lambda: Custom(lambda m, x: torch.func.grad(lambda y: m.net(y).sum())(x), net=mlp()),
        VECTOR,
        0,
    ),
    "experts": (lambda: branched(lambda m, x: m.a(x), lambda m, x: m.b(x)), VECTOR, 0),
    "by hand on one branch": (
        lambda: branched(lambda m, x: m.a(x), lambda m, x: m.a(x) * m.a.weight.sum()),
        VECTOR,
        0,
    ),
    "twice on one branch": (
        lambda: branched(lambda m, x: m.a(x), lambda m, x: m.a(x) * m.a(x.cos())),
        VECTOR,
        0,
    ),
    "constant on one branch": (
        lambda: branched(lambda m, x: m.a(x), lambda m, x: x[:2]),
        VECTOR,
        0,
    ),
    "scripted": (lambda: torch.jit.script(mlp()), VECTOR, 0),
    "conv1d": (lambda: convolved(nn.Conv1d(4, 2, 2, stride=2, padding=3)), SIGNAL, 1),
    "groups": (
        lambda: convolved(nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2)),
        IMAGE,
        1,
    ),
    "same": (lambda: convolved(nn.Conv2d(4, 2, (2, 4), 1, "same", (3, 1))), IMAGE, 1),
    "valid": (lambda: convolved(nn.Conv2d(4, 4, 3, padding="valid", groups=4)), IMAGE, 1),
    **{
        mode: (lambda mode=mode: convolved(nn.Conv2d(4, 2, 3, 2, 1, padding_mode=mode)), IMAGE, 1)
        for mode in ("circular", "reflect", "replicate")
    },
    "conv3d": (lambda: convolved(nn.Conv3d(2, 2, 2, padding=(0, 1, 0))), (2, 3, 2, 4), 1),
    "frames": (
        lambda: convolved(
            Custom(
                lambda m, x: m.a(x.flatten(0, 1)).unflatten(0, (-1, 3)),
                a=nn.Conv1d(4, 4, 2, groups=2),
            )
        ),
        (3, 4, 5),
        1,
    ),
    "conv without a batch": (
        lambda: convolved(
            Custom(lambda m, x: torch.stack([m.a(row) for row in x]), a=nn.Conv1d(4, 2, 2))
        ),
        SIGNAL,
        1,
    ),
    "transposed conv": (lambda: convolved(nn.ConvTranspose1d(4, 2, 3, 2)), SIGNAL, 0),
    "max pool": (lambda: convolved(nn.Sequential(nn.Conv2d(4, 2, 2), nn.MaxPool2d(2))), IMAGE, 1),
    "batch norm": (lambda: normalised(nn.BatchNorm1d(4)), SIGNAL, 2),
    "layer norm": (lambda: normalised(nn.LayerNorm([4, 4])), SIGNAL, 2),
    "group norm": (lambda: normalised(nn.GroupNorm(2, 4)), SIGNAL, 2),
    "instance norm": (lambda: normalised(nn.InstanceNorm1d(4, affine=True)), SIGNAL, 2),
    "prelu": (lambda: normalised(nn.PReLU(4)), SIGNAL, 2),
    "embedding": (embedded, TOKENS, 2),
    "padding_idx": (lambda: embedded(padding_idx=-2), TOKENS, 2),
    "max_norm": (lambda: embedded(max_norm=0.5), TOKENS, 2),
    "sparse": (lambda: embedded(sparse=True), TOKENS, 2),
    "by frequency": (lambda: embedded(scale_grad_by_freq=True), TOKENS, 1),
    "bag": (lambda: nn.Sequential(nn.EmbeddingBag(5, 4, sparse=True), mlp()), TOKENS, 2),
    "tied head": (tied_head, TOKENS, 0),
    "attention": (
        lambda: around(
            lambda m, x: m.a(*[x.transpose(0, 1)] * 3)[0][0], a=nn.MultiheadAttention(4, 2)
        ),
        SEQUENCE,
        4 if hasattr(torch.overrides, "redispatch_function") else 2,
    ),
    "cross attention": (
        lambda: around(
            lambda m, x: m.a(x[:, :1], x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True)
        ),
        SEQUENCE,
        3 if hasattr(torch.overrides, "redispatch_function") else 2,
    ),
    "transformer": (
        lambda: nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        (2, 4),
        4 if hasattr(torch.overrides, "redispatch_function") else 2,
    ),
    "rnn": (lambda: recurrent(nn.RNN), SEQUENCE, 1),
    "gru": (lambda: recurrent(nn.GRU), SEQUENCE, 1),
    "pruned rnn": (pruned_rnn, SEQUENCE, 1),
    "lstm": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), SEQUENCE, 1),
}


def made(case, dtype=torch.float64):
    """The module, and five inputs whose first features take both signs."""
    build, shape, _ = CASES[case]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = build().to(dtype).eval()
        if shape is TOKENS:
            return module, torch.arange(20).view(5, 4) ** 2 // 3 % 5
        x = torch.randn(5, *shape, dtype=dtype)
    x[:, 0] = x[:, 0].abs()
    x[1::3, 0] *= -1
    return module, x


def jacobian(module, x):
    """(inputs, outputs, parameters), by a backward pass for each row."""
    parameters = [each for each in module.parameters() if each.requires_grad]
    rows = []
    for one in x.split(1):
        for value in module(one.clone()).flatten():
            value = value + 0 * parameters[0].sum()  # a constant has a gradient too
            parts = torch.autograd.grad(
                value, parameters, retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([part.to_dense().flatten() for part in parts]))
    return torch.stack(rows).unflatten(0, (len(x), -1))


@functools.cache
def jacobian_of(case):
    return jacobian(*made(case))


def assert_same(actual, expected, tolerance=1e-10):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def state_of(module):
    """All that a call might disturb."""
    tensors = [*module.parameters(), *module.buffers()]
    return (
        [(id(each), each.data_ptr(), each.tolist(), each.grad) for each in tensors],
        [{name: id(value) for name, value in vars(part).items()} for part in module.modules()],
        [id(each) for part in module.modules() for each in getattr(part, "_flat_weights", [])],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("case", CASES)
def test_each_route_matches_explicit_jacobians(case, monkeypatch):
    module, x = made(case)
    expected = torch.einsum("iap,jbp->ijab", jacobian_of(case), jacobian_of(case))
    before = state_of(module), x.tolist()
    taken = []
    chosen = routes.chosen
    monkeypatch.setattr(routes, "chosen", lambda *given: taken.append(chosen(*given)) or taken[-1])

    for paired in True, False:
        monkeypatch.setattr(routes, "_pairing_is_cheaper", lambda *_, paired=paired: paired)
        if paired:
            assert_same(empirical_ntk(module, x[:2], x[2:], per_output=True), expected[:2, 2:])
        else:
            assert_same(empirical_ntk(module, x), expected.diagonal(0, 2, 3).mean(2))
        assert len(taken[-1].paired if paired else taken[-1].formed) == CASES[case][2]
    assert (state_of(module), x.tolist()) == before


@pytest.mark.parametrize("case", ["dense", "scaled", "groups", "batch norm", "transformer"])
def test_common_modules_need_no_loop_over_inputs(case, monkeypatch):
    monkeypatch.delattr(derivatives, "_stacked")
    assert empirical_ntk(*made(case, torch.float32)).shape == (5, 5)


@pytest.mark.parametrize("case", ["scaled", "groups", "in place", "padding_idx", "unused"])
def test_the_loop_over_inputs_uses_structure_too(case, monkeypatch):
    monkeypatch.delattr(derivatives.Differentiator, "_vectorised")
    expected = torch.einsum("iap,jbp->ijab", jacobian_of(case), jacobian_of(case))
    assert_same(empirical_ntk(*made(case), per_output=True), expected)


def by_requires_grad(m, x):
    return F.linear(x.sin(), m.w) if m.w.requires_grad else x @ m.w


@pytest.mark.parametrize("build", [closure, lambda: around(by_requires_grad, w=weight(4, 4))])
def test_a_pass_that_differs_under_vmap_is_seen_without_a_comparison(build, monkeypatch):
    monkeypatch.setattr(derivatives, "_agree", lambda *_: True)
    module, x = build().double(), made("dense")[1]
    rows = jacobian(module, x)
    assert_same(
        empirical_ntk(module, x, per_output=True), torch.einsum("iap,jbp->ijab", rows, rows)
    )


def test_a_source_that_is_overwritten_gives_no_wrong_kernel():
    module, x = made("dense")
    overwriting = Custom(lambda m, x: (m.net(x), x.zero_())[0], net=module)
    with pytest.raises(InputError, match="autograd cannot differentiate"):
        empirical_ntk(overwriting, x)
    module[0].bias.requires_grad_(False)  # now no backward pass reads the source
    assert_same(empirical_ntk(overwriting, x), empirical_ntk(module, x))


@pytest.mark.parametrize("case", ["lstm", "transformer", "batch norm", "max pool"])
def test_float32_with_its_fused_functions_agrees(case):
    module, x = made(case, torch.float32)
    in_double = copy.deepcopy(module).double()
    expected = empirical_ntk(in_double, x)
    assert_same(empirical_ntk(module, x), expected, 1e-4)
    assert_same(empirical_ntk(linearize(module), x), expected, 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_same_kernel(torch_gpu, case, dtype, tolerance):
    module, x = made(case, dtype)
    found = empirical_ntk(module.to(torch_gpu), x, per_output=True)
    assert found.device.type == torch_gpu
    assert_same(found.cpu(), empirical_ntk(*made(case, dtype), per_output=True), tolerance)


@pytest.mark.parametrize("case", ["weight norm", "old weight norm"])
def test_the_weight_norm_that_a_gpu_is_given_is_the_same_function(case):
    expected = empirical_ntk(*made(case))
    with (
        PlainWeightNorm(),
        mock.patch.object(torch, "norm_except_dim", wraps=torch.norm_except_dim),
    ):
        assert_same(empirical_ntk(*made(case)), expected)
        assert torch.norm_except_dim.called


# The gradients of these two embeddings are by design not their derivatives.
NOT_DERIVATIVES = {"padding_idx", "by frequency"}
NOT_LINEARISED = {
    "closure": "closure",
    "checkpoint": "with checkpointing",
    "scripted": "that it was made from",
    "bag": "has no derivative",
}


@pytest.mark.parametrize("case", sorted(CASES.keys() - NOT_DERIVATIVES - NOT_LINEARISED.keys()))
def test_linearize_is_the_value_plus_the_jacobian_times_the_change(case):
    module, x = made(case)
    before = state_of(module)
    linear = linearize(module)
    parameters = [each for each in linear.parameters() if each.requires_grad]
    start = nn.utils.parameters_to_vector(parameters).detach()
    change = torch.arange(len(start)).double().sin()
    nn.utils.vector_to_parameters(start + change, parameters)

    outputs = linear(x).reshape(5, -1)
    gradients = torch.autograd.grad(outputs.sum(), parameters, materialize_grads=True)
    assert state_of(module) == before
    assert_same(outputs, module(x.clone()).reshape(5, -1) + jacobian_of(case) @ change)
    assert_same(torch.cat([each.flatten() for each in gradients]), jacobian_of(case).sum((0, 1)))


@pytest.mark.parametrize("case", NOT_LINEARISED)
def test_linearize_refuses_what_it_would_get_wrong(case):
    module, x = made(case)
    with pytest.raises(InputError, match=NOT_LINEARISED[case]):
        linearize(module)(x)
