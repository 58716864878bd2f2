"""The whole numbers of channels that finite networks give their layers."""

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import widelimit as wl
from widelimit.kernels.model.network import program_of
from widelimit.kernels.model.widths import relative_widths
from widelimit.limits.networks.channels import hidden_widths, width_step

D = wl.Dense()


@pytest.mark.parametrize(
    ("layers", "width", "expected"),
    [
        ([wl.Concat([], D), wl.Residual(D)], 5, [5, 5, 10]),
        ([wl.Sum(D, wl.Concat(D, D))], 5, [5, 10, 5, 5]),
        ([wl.Concat(D, D, shares=[1, 3])], 10, [10, 5, 15]),
        ([wl.Concat([], D, shares=[1, 3])], 10, [10, 30]),
        ([wl.Product([], wl.Concat(D, D, D))], 10, [10, 3, 3, 4]),
        ([wl.Sum([], [D, wl.Concat([], [])])], 5, [6, 3]),
        ([wl.Sum([], wl.Concat(D, D, shares=[1, 1e-5]))], 8, [8, 7, 1]),
    ],
)
def test_free_branches_fit_their_join(layers, width, expected):
    assert hidden_widths(wl.Network(D, *layers, D), width) == expected


def test_a_list_may_not_change_the_limit():
    net = wl.Network(D, wl.Concat([], D, shares=[1, 2]), D)
    assert hidden_widths(net, [10, 21]) == [10, 21]
    with pytest.raises(wl.InputError, match=r"layer 2 \(concat\).*branch 1 has 10 of its 20"):
        hidden_widths(net, [10, 10])
    with pytest.raises(wl.InputError, match=r"layer 2 \(product\): branch 3 ends at width 5"):
        hidden_widths(wl.Network(D, wl.Product([], D, D)), [4, 4, 5])


def joins(layers):
    branch = st.lists(layers, max_size=3)
    shares = st.none() | st.tuples(st.integers(1, 3), st.integers(1, 3))
    return st.builds(wl.Sum, branch, branch) | st.builds(wl.Concat, branch, branch, shares=shares)


@given(st.lists(st.recursive(st.just(D), joins, max_leaves=8), max_size=3), st.integers(1, 40))
def test_the_channels_are_those_of_the_limit(layers, width):
    try:
        net = wl.Network(D, *layers, D)
    except wl.InputError:
        reject()
    program, exact = program_of(net), width * width_step(net)
    relative = relative_widths(program)
    expected = [relative[built.output] * exact for built in program.layers if built.layer == D]
    assert hidden_widths(net, exact) == expected[:-1]
    rounded = hidden_widths(net, width)
    assert hidden_widths(net, rounded) == rounded
