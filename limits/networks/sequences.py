"""The finite layers for sequences: attention, positions and recurrence."""

import math
from dataclasses import replace

import numpy as np

from widelimit.kernels.model import layers as nn
from widelimit.kernels.support import devices
from widelimit.kernels.support.arrays import Array
from widelimit.kernels.support.errors import InputError, by
from widelimit.limits.networks.pointwise import Unit
from widelimit.limits.networks.steps import (
    Place,
    RunState,
    Shape,
    Step,
    meaning,
    values_and_slopes,
    with_slopes,
)
from widelimit.limits.networks.weighted import Weighted, matrix, normals_for


@meaning(nn.Attention)
def attention(layer: nn.Attention, place: Place) -> tuple[Step, Shape]:
    """z -> softmax(scale (Q z) (K z)^T) V z, in each head.

    The normals are those of dense layers without a bias: Q, then K unless it is Q, then V.
    """
    assembly, before = place.assembly, place.shape
    width, multiple = next(assembly.widths)
    plain = nn.Dense(trainable=layer.trainable)
    to_queries = to_keys = matrix(plain, place, width, "queries")[0]
    divisor = width / layer.heads
    if layer.scaling == "sqrt":
        to_keys = matrix(plain, place, width, "keys")[0]
        divisor = math.sqrt(divisor)
        assembly.stays_random = assembly.stays_random or place.labelled.label
    to_values = matrix(replace(plain, weight_var=layer.weight_var), place, width)[0]
    scale = layer.score_var / divisor
    label = place.labelled.label

    pairs = math.prod(before.pixels) ** 2
    assembly.needs_array(2 * layer.heads * pairs)
    assembly.values += 8 * layer.heads * pairs
    assembly.products += 2 * width * pairs

    def by_head(z: Array) -> Array:
        return z.reshape(*z.shape[:3], layer.heads, -1).swapaxes(2, 3)

    def step(y: Array, run: RunState) -> Array:
        queries = by_head(to_queries(y, run))
        keys = queries if to_keys is to_queries else by_head(to_keys(y, run))
        if run.probe:
            own_scores = scale * (queries * keys).sum(axis=4)
            largest = math.sqrt((own_scores**2).mean(axis=(2, 3)).max())
            noted = layer.heads, largest  # inputs of another shape may have come before
            run.probe.scores[label] = max(run.probe.scores.get(label, noted), noted)
        attend = _attended if run.direction is None else _attended_with_slopes
        z = attend(scale * queries, keys, by_head(to_values(y, run)), layer.causal)
        return z.swapaxes(2, 3).reshape(*z.shape[:2], -1, width)

    return step, Shape(before.pixels, width, multiple, moves=before.moves or layer.trainable)


def _attended(queries: Array, keys: Array, values: Array, causal: bool) -> Array:
    """Each array is (draws, inputs, heads, pixels, channels of a head)."""
    mixed: Array = _softmax(queries @ keys.swapaxes(3, 4), causal) @ values
    return mixed


def _attended_with_slopes(queries: Array, keys: Array, values: Array, causal: bool) -> Array:
    queries, query_slopes = values_and_slopes(queries)
    keys, key_slopes = values_and_slopes(keys.swapaxes(3, 4))
    values, value_slopes = values_and_slopes(values)
    weights = _softmax(queries @ keys, causal)
    changes = query_slopes @ keys + queries @ key_slopes
    changes -= (weights * changes).sum(axis=4, keepdims=True)
    return with_slopes(weights @ values, weights @ value_slopes + (weights * changes) @ values)


def _softmax(scores: Array, causal: bool) -> Array:
    xp = devices.of(scores)
    if causal:
        order = xp.arange(scores.shape[-1])
        scores = xp.where(order[:, None] >= order, scores, -np.inf)
    weights: Array = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


@meaning(nn.PositionEmbedding)
def position_embedding(layer: nn.PositionEmbedding, place: Place) -> tuple[Step, Shape]:
    """z -> z + a vector for each position. Those are biases: its normals are (positions, channels).

    Inputs agree in every pixel axis but the first, so a shorter one takes the first rows.
    """
    assembly, before = place.assembly, place.shape
    label = place.labelled.label
    name = layer.tied_to or label
    count = math.prod(before.pixels)
    stored = assembly.least_positions.get(name, 0)
    assembly.positions[name] = max(assembly.positions.get(name, stored), count)
    first_label, pixels = assembly.embedded.setdefault(name, (label, before.pixels))
    if pixels[1:] != before.pixels[1:]:
        raise InputError(
            f"{label} has the vectors of {first_label}, so their pixels may differ only in the "
            f"first axis, but they are {by(before.pixels)} and {by(pixels)}"
        )

    table = Weighted(
        weight_std=np.zeros(1),
        bias_std=math.sqrt(layer.embedding_var),
        patches=None,
        positions=count,
        fan_in=0,
        copies=stored,
        rows=0,
        width=before.channels,
        trainable=layer.trainable,
    )
    if assembly.rescale:
        table = assembly.rescale(table)
    own = assembly.tables[name] = normals_for(table, place)[0]
    used = slice(own.start, own.start + before.size)

    def vectors(normals: Array) -> Array:
        return table.bias_std * normals[:, used].reshape(len(normals), 1, count, -1)

    def step(y: Array, run: RunState) -> Array:
        if run.direction is None:
            shifted: Array = y + vectors(run.normals)
            return shifted
        values, slopes = values_and_slopes(y)
        if layer.trainable:
            slopes = slopes + vectors(run.direction)
        return with_slopes(values + vectors(run.normals), slopes)

    return step, replace(before, moves=before.moves or layer.trainable)


@meaning(nn.Recurrent)
def recurrent(layer: nn.Recurrent, place: Place) -> tuple[Step, Shape]:
    """s[t] = phi(U z[t] + b + W s[t - 1]), with one W for all t.

    The normals are those of two dense layers: U with b, and then W without a bias.
    """
    before = place.shape
    width, multiple = next(place.assembly.widths)
    after = Shape(before.pixels, width, multiple, moves=before.moves or layer.trainable)
    inside = place._replace(shape=after)
    plain = nn.Dense(trainable=layer.trainable)
    of_input = replace(plain, weight_var=layer.input_var, bias_var=layer.bias_var)
    of_state = replace(plain, weight_var=layer.state_var)
    from_input = matrix(of_input, place, width)[0]
    from_state = matrix(of_state, inside, width, "state", reused=True)[0]
    unit = Unit(layer.activation, inside, steps=before.pixels[0])

    def step(y: Array, run: RunState) -> Array:
        driven = from_input(y, run)
        states = devices.of(y).empty_like(driven)
        for time in range(driven.shape[2]):
            now = slice(time, time + 1)
            if time:
                driven[:, :, now] += from_state(states[:, :, time - 1 : time], run)
            states[:, :, now] = unit(driven[:, :, now], run)
        unit.show(driven, run)
        result: Array = states
        return result

    return step, after
