"""Lists of inputs whose pixels differ."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.kernels.model.inputs import as_inputs, by_shape, is_ragged

SHAPES = [(3, 2), (5, 2), (3, 2), (1, 2)]


def inputs():
    return [np.full(shape, float(number)) for number, shape in enumerate(SHAPES)]


@pytest.mark.parametrize("hold", [list, tuple, lambda x: [one.tolist() for one in x]])
def test_inputs_of_different_pixels_are_grouped_by_shape(hold):
    x = as_inputs(hold(inputs()), "x", ragged=True)
    assert is_ragged(x)
    assert is_ragged(as_inputs(x, "x", ragged=True))
    groups = by_shape(x)
    assert [indices.tolist() for indices, _ in groups] == [[0, 2], [1], [3]]
    assert [group.shape for _, group in groups] == [(2, 3, 2), (1, 5, 2), (1, 1, 2)]
    assert groups[0][1][:, 0, 0].tolist() == [0, 2]


def test_inputs_of_one_shape_become_one_array():
    x = as_inputs(as_inputs(inputs(), "x", ragged=True)[[0, 2]], "x")
    assert x.shape == (2, 3, 2)
    ((indices, group),) = by_shape(x)
    assert indices.tolist() == [0, 1]
    assert group is x


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (np.ones((4, 3)), r"x1\[3\] has shape \(4, 3\).*channels"),
        (np.ones((4, 4, 2)), r"x1\[3\] has shape \(4, 4, 2\).*number of axes"),
        (np.full((4, 2), np.nan), r"x1\[3\]\[0, 0\] is NaN"),
        (np.ones((0, 2)), r"x1\[3\] is empty"),
        (np.ones((4, 2), complex), r"x1\[3\] must hold real numbers"),
        ([[1, 2], [3]], r"x1\[3\] is not a rectangular array"),
    ],
)
def test_a_bad_input_is_named(last, cause):
    with pytest.raises(wl.InputError, match=cause):
        as_inputs([*inputs()[:3], last], "x1", ragged=True)


def test_a_function_that_needs_one_shape_says_so():
    with pytest.raises(wl.InputError, match=r"x\[1\] has shape \(5, 2\).*needs inputs of one"):
        as_inputs(inputs(), "x")
