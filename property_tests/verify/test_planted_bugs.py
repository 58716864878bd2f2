"""Realistic bugs, on the kernel's side and on the finite networks'. The suite must catch each."""

import dataclasses
import types
from fractions import Fraction

import numpy as np
import pytest
from scipy import special

import widelimit as wl
from widelimit.kernels import exact
from widelimit.kernels.analysis import critical_line
from widelimit.kernels.corrections import finite_width
from widelimit.kernels.expectations import activation_maps, closed_form
from widelimit.kernels.inference import arrangement, posterior, targets
from widelimit.kernels.model.functions import conditions
from widelimit.kernels.model.functions.composition import composed
from widelimit.kernels.model.primitives import Blocks
from widelimit.kernels.recursion import (
    channel_laws,
    geometry,
    normal_form,
    parameterization,
    tangent,
)
from widelimit.kernels.runtime.exact_covariance import Exact
from widelimit.kernels.support.formulas import rules
from widelimit.kernels.support.formulas.rules import k12
from widelimit.kernels.training import clock, cross_entropy, gains, kernels_at
from widelimit.limits.networks import joins, operations, pointwise, slopes, weighted
from widelimit.limits.networks.steps import MEANINGS
from widelimit.limits.sampling import drawing, ensemble, monte_carlo
from widelimit.limits.statistics import rates
from widelimit.verify import datasets
from widelimit.verify.claims.errata import lemma_f8
from widelimit.verify.claims.jacot2018 import at_initialisation
from widelimit.verify.claims.matthews2018 import central_limit
from widelimit.verify.claims.novak2019 import monte_carlo_kernel
from widelimit.verify.engine import backpropagated, decide, tails

from planting import assert_caught, changed_result, replaced


def changed_layer(owner, name, change):
    def plant(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda layer, *rest: original(change(layer), *rest))

    return plant


def rule(name, change):
    return lambda patch: patch.setattr(rules, name, change(getattr(rules, name)))


def finite_layer(change):
    def changed(result, *_):
        return dataclasses.replace(result[0], **change(result[0])), result[1]

    return changed_result(weighted, "weighted", changed)


def padded_a_pixel_late(sources, window, outputs):
    return np.where(window.padding == "same", np.minimum(sources + 1, window.size - 1), sources)


def built(kind, change):
    """The primitive that a layer builds, with some fields changed."""
    return changed_result(
        kind, "build", lambda value, *_: dataclasses.replace(value, **change(value))
    )


def filter_of(kind, change):
    return built(
        kind, lambda value: {"filter": dataclasses.replace(value.filter, **change(value.filter))}
    )


def pixel_map_of(kind, **fields):
    return built(kind, lambda value: {"pixel_map": dataclasses.replace(value.pixel_map, **fields)})


def flipped(window):
    return {"variances": window.variances and window.variances[::-1]}


def meaning_of(kind, other):
    """A finite layer that does what another does."""
    return lambda patch: patch.setitem(MEANINGS, kind, other)


def averaged_branches(value):
    return {"factors": (0.5**0.5,) * len(value.factors)}


def without_the_biases_term(equations, *_):
    *own, tangent = equations
    return *own, dataclasses.replace(tangent, rule=tangent.rule - rules.bias_var)


def without_the_second_factors_term(equations, *_):
    return equations[:1]


def one_channel_more(channels, *_):
    return {value: count + 1 for value, count in channels.items()}


def equal_blocks(widths, _):
    """The widths as if each branch of each concat had the same number of channels."""
    equal = dict(widths)
    for value in widths:
        if isinstance(value, Blocks):
            equal |= dict.fromkeys(value.sources, widths[value] / len(value.sources))
    return equal


def equal_pieces(joined, form, *_):
    if not isinstance(joined, Blocks):
        return joined
    count = len(joined.sources)
    return form._once(dataclasses.replace(joined, shares=(Fraction(1, count),) * count))


def kept_in_reverse(_, place):
    return lambda y, _: y[:, :, ::-1], dataclasses.replace(place.shape, kept=True)


def padded_to_one_size(arrays, *_):
    """As is usual in batches: zeros make all the inputs of a list as large as the largest."""
    (x,) = arrays
    if isinstance(x[0], wl.Graph):
        return arrays
    most = np.max([each.shape for each in x], axis=0)
    return [np.array([np.pad(each, [(0, n) for n in most - each.shape]) for each in x])]


def stride_from_the_far_end(result, layer, pixels):
    patches, shape = result
    count = np.prod(pixels)
    return (
        np.where(patches < count, count - 1 - patches, count) if max(layer.strides) > 1 else patches
    ), shape


def zeros_for_circular(layer):
    return dataclasses.replace(layer, padding="same") if layer.padding == "circular" else layer


def shared(layer):
    return wl.Conv(**vars(layer)) if isinstance(layer, wl.Local) else layer


def unscaled_dropout(patch):
    patch.setattr(rules, "DROPOUT", k12)


def trained(layer):
    return dataclasses.replace(layer, trainable=True)


def one_mask(patch):
    changed_result(pointwise, "_unit_numbers", lambda numbers, *_: 0 * numbers)(patch)
    patch.setattr(at_initialisation, "LAYER_TYPES", {"dropout": wl.Dropout})  # to save time


def with_averaged_slopes(result, patches, _, slopes):
    return result[0], operations.mean(patches, slopes)


def with_one_units_noise(kernels, network, x, normals):
    return kernels * (1 + np.sign(normals[:, :1, None]))


def without_momentum(_, eigenvalues, rate, momentum, steps):
    return (1 - (1 - rate * eigenvalues) ** steps) / eigenvalues


def nngp_diagonal_for_both(patch):
    original = Exact.diagonal
    patch.setattr(Exact, "diagonal", lambda own, *given: original(own.with_kernel("nngp"), *given))


def law(name, function):
    return lambda patch: patch.setitem(ensemble.LAWS, name, function)


def scaled_closed_form(factor):
    def plant(patch):
        patch.setattr(
            activation_maps, "_choose", activation_maps._choose.__wrapped__
        )  # no map is kept, or read
        changed_result(activation_maps, "closed_form", lambda form, _: factor * form)(patch)

    return plant


def scaled_layers(factor):
    return changed_result(weighted.Weighted, "apply", lambda z, *_: factor * z)


def theory(change):
    return changed_result(
        finite_width, "FiniteWidth", lambda found, *_: dataclasses.replace(found, **change(found))
    )


def after_forming_pixel_pairs(result, x):
    np.outer(x, x)
    return result


def with_the_other_kinds_theory(patch):
    def swapped(net, *arguments, **keys):
        first, *rest = net.layers
        other = wl.Local if isinstance(first, wl.Conv) else wl.Conv
        return wl.finite_width(wl.Network(other(**vars(first)), *rest), *arguments, **keys)

    patch.setattr(monte_carlo_kernel, "finite_width", swapped)


ALWAYS_AN_ENVELOPE = replaced(conditions, "has_linear_envelope", lambda _: True)
SPURIOUS_BIAS = theory(lambda found: {"bias": found.bias + found.kernel / 1000})

BUGS = {
    "kernel: padding off by one": (
        changed_result(geometry.Window, "sources", padded_a_pixel_late),
        "nd-convolutions",
    ),
    "kernel: a flipped filter": (
        filter_of(wl.Conv, flipped),
        "non-uniform-filters",
    ),
    "kernel: a dropped bias": (rule("CONV", lambda conv: conv - rules.bias_var), "pixel-readout"),
    "kernel: flatten divides by d + 1": (
        rule("FLATTEN", lambda _: k12 / (rules.pixels + 1)),
        "unequal-widths",
    ),
    "kernel: pooling divides by the window once": (
        rule("POOL", lambda pool: 2 * pool),
        "strides-and-pooling",
    ),
    "kernel: sd for variance": (
        rule("DENSE", lambda dense: dense.subs(rules.weight_var, rules.weight_var**2)),
        "one-hidden-layer",
    ),
    "kernel: shared LCN weights": (
        rule("LOCAL", lambda _: rules.CONV),
        "lcn-cross-pixel-corrected",
    ),
    "kernel: dropout changes nothing": (unscaled_dropout, "dropout"),
    "finite: a flipped stride": (
        changed_result(operations, "patches", stride_from_the_far_end),
        "strides-and-pooling",
    ),
    "finite: zeros for circular padding": (
        changed_layer(operations, "patches", zeros_for_circular),
        "cnn-equivariance",
    ),
    "finite: a dropped bias": (finite_layer(lambda _: {"bias_std": 0.0}), "dense-head"),
    "finite: variance for sd in biases": (
        finite_layer(lambda step: {"bias_std": step.bias_std**2}),
        "pooled-readout",
    ),
    "finite: fan-in without the filter": (
        finite_layer(lambda step: {"weight_std": step.weight_std * len(step.weight_std) ** 0.5}),
        "figure-2-corrected",
    ),
    "finite: shared LCN weights": (
        changed_layer(weighted, "weighted", shared),
        "pooled-lcn-corrected",
    ),
    "finite: max pooling takes the mean": (
        lambda patch: patch.setattr(operations, "maximum", operations.mean),
        "max-pooling",
    ),
    "finite: average pooling sums": (
        changed_result(operations, "mean", lambda mean, patches, _: mean * patches.shape[1]),
        "strides-and-pooling",
    ),
    "finite: every layer's output 2% too large": (scaled_layers(1.02), "deep-linear-is-exact"),
    "finite: every layer's output 10% too large": (
        scaled_layers(1.1),
        "relu-variances-are-unbiased",
    ),
    "finite: every layer's output 10% too small": (scaled_layers(0.9), "equation-56-corrected"),
    "finite: Rademacher weights stay Gaussian": (
        law("Rademacher", lambda z: z),
        "non-gaussian-weights",
    ),
    "finite: uniform weights of variance 1/3": (
        law("uniform", lambda z: special.erf(z / 2**0.5)),
        "non-gaussian-weights",
    ),
    "kernel: dropout scales covariances by 0.1%": (
        rule("DROPOUT", lambda step: step + k12 / 1000),
        "dropout",
    ),
    "kernel: pooling 0.1% too large": (
        rule("POOL_TERM", lambda term: 1.001 * term),
        "linear-maps-of-pixels",
    ),
    "kernel: an LCN has no bias": (
        rule("LOCAL", lambda local: local.subs(rules.bias_var, 0)),
        "fcn-is-a-one-pixel-cnn",
    ),
    "kernel: an LCN's limit is not a CNN's": (
        rule("LOCAL", lambda local: 1.001 * local),
        "shared-weights-converge-slower",
    ),
    "kernel: a filter off centre": (
        changed_result(
            geometry.Window, "sources", lambda sources, window, _: (sources + 1) % window.size
        ),
        "affine-map-keeps-psd",
    ),
    "kernel: flatten forms every pair of pixels": (
        changed_result(
            exact, "arrays_of", lambda arrays, _, x, __: after_forming_pixel_pairs(arrays, x)
        ),
        "same-pixel-entries-suffice",
    ),
    "kernel: a closed form 1e-6 off": (scaled_closed_form(1.000001), "closed-forms"),
    "kernel: a map C that is too flat": (scaled_closed_form(0.97), "lipschitz-maps"),
    "kernel: a projection counts twice": (
        rule("PROJECT", lambda term: 2 * term),
        "equation-64-corrected",
    ),
    "kernel: flatten 0.1% too large": (
        rule("FLATTEN", lambda term: 1.001 * term),
        "figure-2-corrected",
    ),
    "kernel: a bias 1% too small": (
        rule("CONV", lambda conv: conv - rules.bias_var / 100),
        "footnote-9-corrected",
    ),
    "derive: a closed form 1e-6 off": (
        changed_result(
            closed_form,
            "attempt",
            lambda found, _: dataclasses.replace(found, closed_form=1.000001 * found.closed_form),
        ),
        "closed-forms",
    ),
    "derive: x^2 has a linear envelope": (ALWAYS_AN_ENVELOPE, "conditions-are-not-nested"),
    "derive: x + x^2/8 has a linear envelope": (ALWAYS_AN_ENVELOPE, "superlinear-activations"),
    "critical point: sd for variance": (
        changed_result(
            critical_line,
            "CriticalPoint",
            lambda point, *_: dataclasses.replace(point, bias_var=point.bias_var**0.5),
        ),
        "critical-constants",
    ),
    "posterior: the noise is squared": (
        changed_result(
            posterior.Noise, "of", lambda noise, noise_var, _: noise._replace(value=noise_var**2)
        ),
        "gp-posterior",
    ),
    "posterior: too little variance explained": (
        changed_result(posterior.Posterior, "_explained", lambda part, *_: 0.999 * part),
        "gp-posterior",
    ),
    "posterior: the targets of pixels in reverse": (
        changed_result(arrangement, "_of_equal_pixels", lambda held, *_: (held[0][::-1], held[1])),
        "posterior-matches-linear-algebra",
    ),
    "posterior: targets centred by class counts": (
        changed_result(targets, "_encoded", lambda values, *_: values - values.mean(axis=0)),
        "standardised-data",
    ),
    "data: standardised by pixel, not by image": (
        changed_result(datasets, "standardise", lambda x, _: x - x.mean(axis=0)),
        "standardised-data",
    ),
    "Monte Carlo: the output's bias counts twice": (
        changed_result(
            monte_carlo,
            "conditional_kernels",
            lambda kernels, bias_var, _: kernels + bias_var,
        ),
        "mc-bias-is-small",
    ),
    "Monte Carlo: forms every pair of pixels": (
        changed_result(
            drawing.Drawing,
            "forward",
            lambda values, job, *_: after_forming_pixel_pairs(values, job.x),
        ),
        "mc-memory",
    ),
    "1/n theory: CNN and LCN swapped": (
        with_the_other_kinds_theory,
        "shared-weights-converge-slower",
    ),
    "1/n theory: a bias in one layer": (SPURIOUS_BIAS, "one-layer-is-exact"),
    "1/n theory: a bias in linear networks": (SPURIOUS_BIAS, "deep-linear-is-exact"),
    "1/n theory: a variance 0.1% too large": (
        theory(lambda found: {"variance": 1.001 * found.variance}),
        "one-input-moments",
    ),
    "kernel: global pooling too large on images": (
        changed_result(geometry, "projection", lambda h, *_: h * (4 if h.ndim == 2 else 1)),
        "layer-global-avg-pool",
    ),
    "kernel: an NTK without its bias term": (
        changed_result(tangent, "_through_weights", without_the_biases_term),
        "layer-dense",
    ),
    "kernel: a residual that averages": (
        built(wl.Residual, averaged_branches),
        "layer-residual",
    ),
    "kernel: a layer norm 5% off": (
        rule("LAYER_NORM", lambda norm: 0.95 * norm),
        "layer-layer-norm",
    ),
    "kernel: a sum that keeps the variance": (built(wl.Sum, averaged_branches), "layer-sum"),
    "kernel: branches are taken to be independent": (
        replaced(channel_laws.Laws, "are_independent", lambda *_: True),
        "layer-sum",
    ),
    "kernel: independent branches have no means": (
        rule("PLUS_MEANS", lambda step: step.subs(rules.share, rules.share / 2)),
        "layer-residual",
    ),
    "kernel: a product's NTK has one term": (
        changed_result(tangent, "_through_product", without_the_second_factors_term),
        "layer-product",
    ),
    "kernel: a concat ignores its shares": (
        changed_result(normal_form, "relative_widths", equal_blocks),
        "layer-concat",
    ),
    "kernel: a scale multiplies the variance": (
        built(wl.Scale, lambda value: {"factors": (abs(value.factors[0]) ** 0.5,)}),
        "layer-scale",
    ),
    "kernel: a transposed filter is flipped": (
        filter_of(wl.ConvTranspose, flipped),
        "layer-conv-transpose",
    ),
    "kernel: resizing is always to the nearest": (
        pixel_map_of(wl.Resize, linear=False),
        "layer-resize",
    ),
    "kernel: sum pooling averages": (pixel_map_of(wl.SumPool, divisor="window"), "layer-sum-pool"),
    "kernel: global sum pooling averages": (
        pixel_map_of(wl.GlobalSumPool, mean=True),
        "layer-global-sum-pool",
    ),
    "kernel: frozen layers are trained": (
        built(wl.Conv, lambda _: {"trainable": True}),
        "layer-conv",
    ),
    "kernel: the edges are not normalised": (
        pixel_map_of(wl.AvgPool, divisor="window"),
        "layer-avg-pool",
    ),
    "kernel: layer norm is always over channels": (
        built(wl.LayerNorm, lambda _: {"over_pixels": False}),
        "layer-layer-norm",
    ),
    "kernel: activations are composed in the wrong order": (
        replaced(normal_form, "composed", lambda outer, inner: composed(inner, outer)),
        "composed-activations",
    ),
    "kernel: a sum of concats gives its pieces equal shares": (
        changed_result(normal_form.NormalForm, "_by_blocks", equal_pieces),
        "nested-joins",
    ),
    "kernel: a ragged list is padded with zeros": (
        changed_result(exact, "arrays_of", padded_to_one_size),
        "ragged-inputs",
    ),
    "kernel: the standard fan-in counts the bias": (
        changed_result(parameterization, "_made_channels", one_channel_more),
        "standard-parameterization",
    ),
    "finite: kept pixels come in reverse": (
        meaning_of(wl.KeepPixels, kept_in_reverse),
        "layer-keep-pixels",
    ),
    "finite: a product adds": (meaning_of(wl.Product, joins.add), "layer-product"),
    "finite NTK: slopes 3% too steep": (
        changed_result(slopes.ActivationFunction, "slope", lambda slope, *_: 1.03 * slope),
        "ntk-converges",
    ),
    "finite NTK: dropout keeps all units or none": (one_mask, "ntk-variance-for-every-layer"),
    "finite NTK: the whole kernel depends on one weight": (
        changed_result(backpropagated, "tangent_kernels", with_one_units_noise),
        "ntk-variance-rate",
    ),
    "finite NTK: max pooling averages the slopes": (
        changed_result(operations, "maximum_and_slope", with_averaged_slopes),
        "monte-carlo-ntk-differentiates-its-networks",
    ),
    "finite NTK: frozen layers are trained": (
        changed_result(
            weighted.Weighted,
            "apply",
            lambda z, layer, *given: z if layer.trainable else trained(layer).apply(*given),
        ),
        "monte-carlo-ntk-differentiates-its-networks",
    ),
    "training: steps 5% too long": (
        changed_result(
            clock.Optimiser, "of", lambda sgd, *_: sgd._replace(learning_rate=1.05 * sgd[0])
        ),
        "trained-ensemble-moments",
    ),
    "training: steps half as long again": (
        changed_result(
            clock.Optimiser, "of", lambda sgd, *_: sgd._replace(learning_rate=1.5 * sgd[0])
        ),
        "trained-networks-follow-the-ntk",
    ),
    "training: the ensemble starts from the NTK": (
        replaced(kernels_at.KernelsAt, "prior", property(lambda kernels: kernels.tangent)),
        "trained-ensemble-is-not-the-posterior",
    ),
    "training: steps forget the momentum": (
        changed_result(gains, "of_steps", without_momentum),
        "trained-ensemble-moments",
    ),
    "training: cross-entropy with half its gradient": (
        changed_result(cross_entropy.CrossEntropy, "_drive", lambda drive, *_: drive / 2),
        "trained-ensemble-moments",
    ),
    "posterior: the NTK's variance starts from the NNGP's": (
        nngp_diagonal_for_both,
        "trained-mean-is-ntk-regression",
    ),
    "statistics: standard errors halved": (
        changed_result(rates, "mean", lambda mean, _: mean._replace(variance=mean.variance / 4)),
        "intervals-cover",
    ),
    "statistics: a critical value halved": (
        changed_result(decide, "critical_value", lambda value, _: value / 2),
        "intervals-cover",
    ),
    # An identity runs none of the product, so what can be wrong is its own mathematics.
    "identity: Chebyshev's bound with the squared mean": (
        replaced(tails, "FOURTH_MOMENT", tails.MEAN**2),
        "chebyshev-bound",
    ),
    "identity: Bernstein's exponent with sqrt(n)": (
        replaced(
            lemma_f8, "_corrected_exponent", lambda n, scaled: n**0.5 * min(scaled**2, scaled)
        ),
        "lemma-f8-corrected",
    ),
    "identity: Bernstein's exponent with one regime": (
        replaced(lemma_f8, "_corrected_exponent", lambda n, scaled: n * min(scaled**2, 1)),
        "lemma-f8-corrected",
    ),
    "identity: a Gaussian with atoms": (
        replaced(
            central_limit, "special", types.SimpleNamespace(ndtr=lambda t: special.ndtr(t).round(6))
        ),
        "rademacher-sums",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, monkeypatch):
    assert_caught(*BUGS[bug], monkeypatch)
