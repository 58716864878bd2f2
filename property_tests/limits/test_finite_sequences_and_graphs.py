"""Finite attention, positions, recurrence, graphs, batch norm and ties."""

import numpy as np
import pytest
from scipy import sparse, special

import widelimit as wl
from widelimit.kernels.inference import tiles
from widelimit.kernels.model.inputs import as_inputs
from widelimit.kernels.runtime.covariance import InputRange
from widelimit.limits.networks.channels import hidden_widths, width_step
from widelimit.limits.networks.finite import FiniteNetwork
from widelimit.limits.networks.tangent import FiniteTangent
from widelimit.limits.sampling import drawing, width_terms
from widelimit.limits.sampling.ensemble import Ensemble

from helpers import assert_close, normal, z_limit

D, TANH, POOL = wl.Dense(bias_var=0.2), wl.Activation("tanh"), wl.GlobalAvgPool()
X = normal(3, 4, 2)
SEQUENCES = [X[0, :2], X[1], X[2, :3], X[0, 2:]]
DIRECTED = np.array([[0, 2, 0, 1], [0.5, 1, 3, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
EQUAL_GRAPHS = [wl.Graph(x, np.roll(DIRECTED, n, axis=1)) for n, x in enumerate(X)]
GRAPHS = [wl.Graph(x, DIRECTED[: len(x), : len(x)]) for x in SEQUENCES]

BODIES = {
    "attention": [wl.Attention(score_var=1.4, weight_var=1.7, heads=2)],
    "causal": [wl.Attention(causal=True)],
    "sqrt": [wl.Attention(scaling="sqrt", heads=2, causal=True)],
    "positions": [wl.PositionEmbedding(embedding_var=0.6), TANH],
    "recurrent": [wl.Recurrent("tanh", state_var=1.3, bias_var=0.3), wl.Recurrent("erf")],
    "aggregate": [wl.Aggregate(normalize="symmetric"), TANH],
    "batch norm": [wl.BatchNorm(), TANH, D, wl.BatchNorm(), TANH],
    "tied": [wl.Repeat(2, wl.Residual(TANH, wl.Conv([2])), wl.PositionEmbedding(), tied=True)],
    "tied blocks": [wl.Repeat(2, wl.Attention(), wl.Recurrent("tanh"), tied=True)],
}
UNCOUPLED = [name for name in BODIES if name != "batch norm"]


def network_of(name, readout=POOL):
    return wl.Network(D, *BODIES[name], readout, D)


def run(layers, x, width=4):
    """One network's values at each pixel, and each of its matrices, with the bias as a last row."""
    network = FiniteNetwork(wl.Network(*layers, wl.KeepPixels()), x[0].shape, width)
    normals = normal(1, network.normals)
    matrices = [normals[0, own].reshape(-1, layer.width) for layer, own in network.weighted]
    found = network.forward(as_inputs(x, "x", ragged=True), normals).outputs
    return found.reshape(len(x), len(x[0].features if x is EQUAL_GRAPHS else x[0]), -1), matrices


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scaling", ["linear", "sqrt"])
def test_attention_is_what_its_docstring_says(scaling, causal):
    layer = wl.Attention(score_var=1.4, weight_var=1.7, heads=2, scaling=scaling, causal=causal)
    found, matrices = run([layer], X, width=6)
    assert len(matrices) == (2 if scaling == "linear" else 3)
    queries, keys, values = (X @ matrices[at][:-1] / 2**0.5 for at in (0, -2, -1))
    for head in (slice(0, 3), slice(3, 6)):
        scores = 1.4 * np.einsum("nac,nbc->nab", queries[..., head], keys[..., head])
        scores /= 3 if scaling == "linear" else 3**0.5
        if causal:
            scores[:, *np.triu_indices(4, 1)] = -np.inf
        expected = special.softmax(scores, axis=2) @ values[..., head] * 1.7**0.5
        assert_close(found[..., head], expected, 1e-12)


def test_a_recurrent_layer_uses_one_matrix_at_every_step():
    layer = wl.Recurrent("tanh", input_var=1.7, state_var=1.3, bias_var=0.3)
    found, (of_input, of_state) = run([layer], X)
    state = np.zeros((3, 4))
    for time in range(4):
        driven = X[:, time] @ of_input[:-1] * (1.7 / 2) ** 0.5 + 0.3**0.5 * of_input[-1]
        state = np.tanh(driven + state @ of_state[:-1] * (1.3 / 4) ** 0.5)
        assert_close(found[:, time], state, 1e-12)


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize("normalize", ["none", "mean", "symmetric"])
def test_aggregate_is_what_its_docstring_says(normalize, self_loops):
    found, _ = run([wl.Aggregate(self_loops=self_loops, normalize=normalize)], EQUAL_GRAPHS)
    for values, graph in zip(found, EQUAL_GRAPHS, strict=True):
        matrix = graph.adjacency.toarray() + self_loops * np.eye(4)
        inverse = np.linalg.pinv(np.diag(matrix.sum(axis=1)))
        if normalize == "mean":
            matrix = inverse @ matrix
        if normalize == "symmetric":
            matrix = inverse**0.5 @ matrix @ inverse**0.5
        assert_close(values, matrix @ graph.features, 1e-12)


def test_a_sparse_graph_stays_sparse():
    nodes = 2**18  # a dense adjacency would take 550 GB
    ring = wl.Graph(np.ones((nodes, 1)), sparse.eye_array(nodes, k=1))
    net = wl.Network(wl.Aggregate(), wl.GlobalSumPool())
    assert wl.sample(net, ring, width=1, draws=1, seed=0).item() == 2 * nodes - 1


@pytest.mark.parametrize("name", BODIES)
def test_slopes_are_derivatives(name):
    network = FiniteNetwork(network_of(name, wl.LastStep()), (4, 2), 4)
    x = as_inputs(EQUAL_GRAPHS, "x", ragged=True)
    normals, direction = normal(2, 2, network.normals)
    values, slopes = network.tangent_pass(x, normals, direction)
    ahead, behind = (network.forward(x, normals + h * direction).outputs for h in (1e-6, -1e-6))
    assert_close(values.outputs, (ahead + behind) / 2, 1e-8)
    assert_close(slopes.outputs, (ahead - behind) / 2e-6, 1e-7)


def test_layers_that_are_not_trained_have_no_slopes():
    frozen = {"trainable": False}
    layers = wl.Attention(**frozen), wl.PositionEmbedding(**frozen), wl.Recurrent("sign", **frozen)
    found = wl.monte_carlo(wl.Network(*layers, POOL), X, width=4, draws=2, seed=0, kernel="ntk")
    assert not found.mean.any()


def test_the_standard_parameterisation_gives_an_embedding_1_and_a_state_matrix_its_fan_in():
    x = np.array([[[2.0], [0.0]]])
    frozen = wl.Dense(trainable=False)
    cases = [
        ([frozen, wl.PositionEmbedding(embedding_var=0.3)], 1.0),
        # U adds state_var x[0]^2 through the state, and W adds 50 S[0, 0] = 50 input_var x[0]^2.
        ([wl.Recurrent("x", input_var=3, state_var=0.5)], 0.5 * 4 + 50 * 3 * 4),
    ]
    for layers, expected in cases:
        network = FiniteNetwork(wl.Network(*layers, wl.LastStep()), (2, 1), 4)
        found = Ensemble(network, x, 0, tangent=True, nominal_width=50).first(2**14).tangents
        allowed = z_limit(2) * found.std() / 2**7
        assert abs(found.mean() - expected) <= allowed + 1e-12 < expected / 10


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
@pytest.mark.parametrize("name", UNCOUPLED)
def test_the_same_networks_meet_every_input_in_every_tile(name, kernel):
    net, keys = network_of(name), {"width": 4, "draws": 130, "seed": 1, "kernel": kernel}
    whole = wl.monte_carlo(net, GRAPHS, **keys).mean
    networks = wl.RandomNetworks(net, **keys)
    rows = InputRange(as_inputs(GRAPHS, "x", ragged=True))
    short, others = rows.part(slice(0, 1)), rows.part(slice(1, 4))
    block = sum(networks.block(short, others, part) for part in range(networks.parts))
    assert_close(block, whole[:1, 1:], 1e-12)
    assert_close(networks.diagonal(rows, False), np.diag(whole), 1e-12)
    assert_close(wl.monte_carlo(net, GRAPHS[:1], **keys).mean, whole[:1, :1], 1e-12)


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
@pytest.mark.parametrize("name", BODIES)
def test_a_gpu_runs_the_same_networks(name, kernel, cupy):
    keys = {"width": 4, "draws": 3, "seed": 1, "kernel": kernel}
    net = network_of(name, wl.LastStep())
    found = wl.monte_carlo(net, GRAPHS, backend="cupy", **keys).mean
    assert_close(found, wl.monte_carlo(net, GRAPHS, **keys).mean, 1e-10)


def test_fewer_draws_are_the_first_of_more():
    few, many = (wl.sample(network_of("tied"), X, width=4, draws=n, seed=0) for n in (3, 200))
    assert_close(few, many[:3], 1e-12)


@pytest.mark.parametrize(("name", "x"), [("positions", SEQUENCES), ("aggregate", GRAPHS)])
def test_posteriors_take_new_inputs_that_are_longer(name, x):
    net, y = network_of(name), np.array([1.5, 1.0])
    training, new = [x[0], x[2]], [x[1]]
    outputs = wl.sample(net, training + new, width=4, draws=2**15, seed=3)[..., 0]
    weights = special.softmax(-np.square(outputs[:, :2] - y).sum(axis=1) / 2)
    mean = weights @ outputs[:, 2]
    stderr = np.linalg.norm(weights * (outputs[:, 2] - mean))
    finite = wl.finite_posterior(net, training, y, width=4, noise_var=1, seed=0, draws=4096)
    found = finite.predict(new)
    assert abs(found.mean - mean) < z_limit(2) * np.hypot(stderr, found.stderr) < abs(mean)

    keys = {"width": 4, "draws": 5, "seed": 0}
    kernel = wl.monte_carlo(net, training + new, **keys).mean
    expected = kernel[2:, :2] @ np.linalg.solve(kernel[:2, :2] + np.eye(2), y)
    fitted = wl.posterior(wl.RandomNetworks(net, **keys), training, y, noise_var=1)
    assert_close(fitted.predict(new).mean, expected, 1e-10)


@pytest.mark.parametrize("kernel", ["nngp", "ntk"])
def test_batch_norm_sees_all_the_inputs_whatever_their_shapes(kernel, monkeypatch):
    monkeypatch.setattr(drawing, "VALUES_IN_A_BATCH", 1)
    net, keys = network_of("batch norm", wl.KeepPixels()), {"width": 3, "draws": 5, "seed": 0}
    as_one = wl.monte_carlo(net, np.concatenate(SEQUENCES)[None], kernel=kernel, **keys).mean
    for x in (SEQUENCES, np.concatenate(SEQUENCES)[:, None]):
        assert_close(wl.monte_carlo(net, x, kernel=kernel, **keys).mean, as_one, 1e-10)


def test_batch_norm_standardises_each_channel():
    found, _ = run([wl.BatchNorm()], X)
    assert_close(found, (X - X.mean(axis=(0, 1))) / X.std(axis=(0, 1)), 1e-12)


def test_batch_norm_warns_if_its_values_differ_only_by_rounding():
    net = wl.Network(D, wl.Aggregate(normalize="mean"), wl.BatchNorm(), POOL, D)
    flat = [wl.Graph(np.ones_like(graph.features), graph.adjacency) for graph in GRAPHS]
    with pytest.warns(wl.AccuracyWarning, match=r"layer 3 \(batch_norm\) magnifies rounding"):
        wl.sample(net, flat, width=4, draws=1, seed=0)
    wl.sample(net, [*flat, wl.Graph([[2.0, 0.0]], [[0]])], width=4, draws=1, seed=0)


def test_the_ntk_of_a_tiny_batch_warns():
    net, keys = wl.Network(D, wl.BatchNorm(), D), {"width": 4, "draws": 2, "seed": 0}
    with pytest.warns(wl.AccuracyWarning, match="over only 5 values"):
        wl.monte_carlo(net, normal(5, 8), kernel="ntk", **keys)
    wl.monte_carlo(net, normal(6, 8), kernel="ntk", **keys)
    wl.monte_carlo(net, normal(5, 8), **keys)


def test_a_tied_last_layer_is_not_integrated_out():
    """|W W x|^2 / n has the mean (1 + 1/n) |x|^2 / n, if x is independent of W."""
    net = wl.Network(wl.Dense(), wl.Repeat(2, wl.Dense(), tied=True))
    assert wl.sample(net, [[1.0]], width=2, draws=3, seed=0).shape == (3, 1, 2)
    for weight_free in (False, True):
        found = wl.monte_carlo(net, [[1.0]], width=2, draws=2**16, seed=0, weight_free=weight_free)
        assert abs(found.mean - 1.5) < z_limit(2) * found.stderr < 0.25


def test_a_tied_last_layer_takes_a_width_in_the_standard_ntk_too():
    net = wl.Network(D, wl.Repeat(2, TANH, D, tied=True))
    listed, single = (
        wl.ntk(net, X[0], parameterization="standard", width=width, backend="numpy")
        for width in (hidden_widths(net, 4), 4)
    )
    assert_close(listed, single, 1e-12)


def test_tied_uses_that_are_not_the_first_give_no_control_variates():
    net = wl.Network(D, wl.Repeat(3, TANH, D, tied=True), wl.Recurrent("tanh"), POOL, D)
    surprises = Ensemble(FiniteNetwork(net, (4, 2), 2), X, 0).first(2**13).surprises
    assert surprises.shape[1] == 2 * 3
    allowed = z_limit(surprises[0].size) * surprises.std(axis=0) / 2**6.5
    assert (abs(surprises.mean(axis=0)) < allowed).all()


def test_widths():
    net = wl.Network(D, wl.PositionEmbedding(), wl.Attention(heads=3), wl.Recurrent("erf"), POOL, D)
    assert hidden_widths(net, 4) == [6, 6, 6]
    assert hidden_widths(net, [2, 9, 5]) == [2, 9, 5]
    assert width_step(net) == 3


def test_tied_layers_keep_one_shape_when_widths_are_rounded():
    tied = wl.Dense(tie="a")
    halves = wl.Sum([], [wl.Concat(D, D)])
    net = wl.Network(D, tied, D, halves, tied, D)
    for width in range(1, 8):
        FiniteTangent(FiniteNetwork(net, (2,), width), nominal_width=5)


TIED_CONV = wl.Network(D, wl.Repeat(2, wl.Conv([2]), tied=True), POOL, D)
TIED_LOCAL = wl.Network(D, wl.Repeat(2, wl.Local([2], stride=2), tied=True), POOL, D)
KEYS = {"draws": 20, "seed": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.sample(network_of("sqrt"), X, width=[4, 5], **KEYS), "multiple of its 2 heads"),
        (lambda: wl.sample(TIED_CONV, X, width=[4, 4, 5], **KEYS), "needs 8 x 5 of them where"),
        (lambda: wl.sample(TIED_LOCAL, X, width=4, **KEYS), "at each of 2 pixels"),
        (
            lambda: wl.sample(network_of("positions"), [X, X[:, :3]], width=4, **KEYS),
            "differ only in their first pixel axis",
        ),
        (lambda: wl.sample(network_of("aggregate"), X, width=4, **KEYS), "needs graphs"),
        (
            lambda: wl.RandomNetworks(network_of("batch norm"), width=4, **KEYS),
            r"layer 2 \(batch_norm\) makes the kernel of two inputs depend on all the others",
        ),
        (
            lambda: wl.finite_posterior(
                network_of("batch norm"), X, [0, 1, 2], width=4, noise_var=1, **KEYS
            ),
            "depend on the other inputs",
        ),
        (
            lambda: width_terms.measure_terms(network_of("sqrt"), X, seed=0, budget=0),
            "random at any width",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize("name", BODIES)
def test_weight_free_and_float32_networks_have_the_same_law(name):
    net, keys = network_of(name), {"width": 16, "draws": 1024}
    explicit = wl.monte_carlo(net, EQUAL_GRAPHS, seed=0, **keys)
    free = wl.monte_carlo(net, EQUAL_GRAPHS, seed=1, weight_free=True, dtype="float32", **keys)
    allowed = z_limit(6 * len(BODIES)) * np.hypot(explicit.stderr, free.stderr)
    assert (abs(explicit.mean - free.mean) < allowed).all()
    assert allowed.max() < explicit.mean.max() / 5


def test_stores_and_clusters_take_random_networks_on_graphs(tmp_path, monkeypatch):
    pytest.importorskip("zarr")
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(tiles, "LARGEST_TILE", 2)
    net = wl.Network(D, wl.PositionEmbedding(), wl.Aggregate(), TANH, POOL, D)
    keys, y = {"width": 4, "draws": 5, "seed": 0}, np.arange(4.0)
    local = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with distributed.Client(set_as_default=False, **local) as client:
        kernel = wl.monte_carlo(net, GRAPHS, scheduler=client, **keys).mean
        networks = wl.RandomNetworks(net, **keys)
        fitted = wl.posterior(networks, GRAPHS, y, noise_var=1, store=tmp_path, scheduler=client)
        found = fitted.predict(GRAPHS).mean
    assert_close(found, kernel @ np.linalg.solve(kernel + np.eye(4), y), 1e-10)
