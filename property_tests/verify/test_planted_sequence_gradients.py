"""A bug in each adjoint for sequences and graphs. The claim on their gradients must catch each."""

import pytest

from widelimit.kernels.gradients import batches, layouts, loop_runs, own_moments, runs
from widelimit.kernels.gradients.values import InParameters
from widelimit.kernels.recursion.equations import Adjacency, MatrixTimes
from widelimit.verify.claims.functions import sequence_gradients

from planting import assert_caught, changed_result, replaced

TRANSFORMER, LAST_STATE, STACKED, _, GRAPHS = sequence_gradients._NETWORKS


def parameters_forgotten(name):
    def plant(patch):
        original = getattr(own_moments, name)
        patch.setattr(own_moments, name, lambda *given: original(*given[:-1], InParameters()))

    return plant


def softmax_with_no_denominator(_, moment, weights, gradient, k, values, in_parameters):
    score_var = own_moments.constant_at(moment.pixel_map.score_var, values)
    return score_var * (weights * gradient).reshape(k.shape)


def graph_taken_as_undirected(found, batch, matrix, _, gradient):
    return batch.times(matrix, gradient) if isinstance(matrix, Adjacency) else found


def mean_not_aggregated(found, _, moment, gradient, parts):
    return [gradient] if isinstance(moment, MatrixTimes) else found


def second_step_taken_as_first(fronts, _):
    for front in fronts:
        is_second = front.rows.start == 1
        yield front._replace(later=slice(0), earlier=slice(0)) if is_second else front


def columns_forgotten(found, *_):
    return found._replace(second=0 * found.second)


BUGS = {
    "softmax's denominator is held constant": (
        changed_result(own_moments, "through_softmax", softmax_with_no_denominator),
        TRANSFORMER,
    ),
    "score_var gets nothing": (parameters_forgotten("through_softmax"), TRANSFORMER),
    "a variance does not reach the next step's": (
        changed_result(own_moments, "through_time", lambda _, *given: given[2]),
        LAST_STATE,
    ),
    "the states' variances do not move with state_var": (
        parameters_forgotten("through_time"),
        STACKED,
    ),
    "nor with the activation's parameter": (
        replaced(own_moments, "function_slopes", lambda *_: {}),
        LAST_STATE,
    ),
    "the gradient does not go back through time": (
        replaced(runs.FedBack, "_with_later_steps", lambda _, gradient: gradient),
        LAST_STATE,
    ),
    "the second step has no earlier state": (
        changed_result(layouts.Grid, "fronts", second_step_taken_as_first),
        STACKED,
    ),
    "nor has it where only some pairs of steps are needed": (
        changed_result(layouts.Listed, "fronts", second_step_taken_as_first),
        LAST_STATE,
    ),
    "the compiled loops give nothing to the right's variances": (
        changed_result(loop_runs.Head, "on_terms", columns_forgotten),
        GRAPHS,
    ),
    "the adjacency is not transposed": (
        changed_result(batches.Batch, "undo_times", graph_taken_as_undirected),
        GRAPHS,
    ),
    "an activation's mean skips the aggregation": (
        changed_result(batches.Batch, "_in_parts", mean_not_aggregated),
        GRAPHS,
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, monkeypatch):
    """On one of the claim's networks, to save time. What refutes a part refutes the whole."""
    plant, name = BUGS[bug]
    monkeypatch.setattr(sequence_gradients, "_NETWORKS", {name: sequence_gradients._NETWORKS[name]})
    assert_caught(plant, "gradients-of-sequences-and-graphs", monkeypatch)
