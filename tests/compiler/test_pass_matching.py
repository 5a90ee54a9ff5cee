"""Tests that passes match every equivalent form of an expression, and leave other expressions unchanged."""

from dataclasses import replace

import numpy as np
import pytest
from neonlite.compiler.cpu.legalize import legalize_graph
from neonlite.compiler.cpu.passes.requantization import shorten_requantization
from neonlite.compiler.passes.access_patterns import trace_access
from neonlite.compiler.passes.resampling import convolve_before_resampling
from neonlite.compiler.passes.scaling import fold_scaling
from neonlite.graph.builder import Builder
from neonlite.graph.evaluate import evaluate
from neonlite.graph.expression import cast, load, load_constant, load_result, make_literal, multiply_add, quantize
from neonlite.graph.layers import Convolution
from neonlite.graph.ops.attention_masks import build_key_ranges
from neonlite.graph.ops.filters import EpilogueSpec, build_convolution, build_dense
from neonlite.graph.ops.window import Window
from neonlite.graph.tensor import F32, I8, I32, Encoding, Quantization, Tensor, make_constant

CHANNEL_COUNT = 8
FLOAT = Encoding(F32)
# Powers of two and small integers make every form below exact, so that all must give the same weights.
SCALES = 2.0 ** np.arange(-3, CHANNEL_COUNT - 3)
SHIFTS = np.arange(CHANNEL_COUNT) - 2.0
WEIGHTS = np.random.default_rng(0).integers(-100, 100, (CHANNEL_COUNT, 16))


def load_floats(values):
    return load_constant(values, F32)


def build_scaled_dense(function):
    builder = Builder()
    source = Tensor((CHANNEL_COUNT, 16), FLOAT)
    sums = build_dense(builder, source, make_constant(WEIGHTS.astype(F32)), EpilogueSpec(None, FLOAT))
    return builder.finish([source], [builder.add_elementwise(function(load(sums)))])


AFFINE_FORMS = {
    "scale then shift": lambda x: x * load_floats(SCALES) + load_floats(SHIFTS),
    "commuted": lambda x: load_floats(SHIFTS) + load_floats(SCALES) * x,
    "multiply_add": lambda x: multiply_add(x, load_floats(SCALES), load_floats(SHIFTS)),
    "shift then divide": lambda x: (x - load_floats(-SHIFTS / SCALES)) / load_floats(1 / SCALES),
    "subtracted from the shift": lambda x: load_floats(SHIFTS) - x * load_floats(-SCALES),
    "negated": lambda x: -(x * -2 * load_floats(SCALES / 2) - load_floats(SHIFTS)),
}
OTHER_FORMS = {
    "quadratic": lambda x: x * x * load_floats(SCALES) + load_floats(SHIFTS),
    "reciprocal": lambda x: load_floats(SCALES) / x + load_floats(SHIFTS),
    "per row": lambda x: x * load_floats(SCALES[:, None]) + load_floats(SHIFTS),
    "infinite scale": lambda x: x / load_floats(SHIFTS) + load_floats(SHIFTS),
    "scale only": lambda x: x * load_floats(SCALES),
    "shift only": lambda x: x + load_floats(SHIFTS),
}


@pytest.mark.parametrize("form", AFFINE_FORMS)
def test_any_scale_and_shift_is_folded_into_the_weights(form):
    [layer] = fold_scaling(build_scaled_dense(AFFINE_FORMS[form])).layers
    np.testing.assert_array_equal(layer.weights.values, WEIGHTS * SCALES[:, None])
    np.testing.assert_array_equal(layer.bias.values, SHIFTS)


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_functions_are_not_folded_into_the_weights(form):
    graph = build_scaled_dense(OTHER_FORMS[form])
    assert fold_scaling(graph).layers == graph.layers


def build_requantized_dense(function):
    """Return a legalized int8 dense layer whose epilogue is `function` of its float32 sums."""
    builder = Builder()
    encoding = Encoding(I8, Quantization(1.0))
    source = Tensor((4, 16), encoding)
    output = build_dense(
        builder, source, make_constant(WEIGHTS.astype(I8), Quantization(1.0)), EpilogueSpec(None, encoding)
    )
    graph = legalize_graph(builder.finish([source], [output]))
    return graph.with_layers([replace(graph.layers[0], expression=function(cast(load_result(I32), F32)))])


def evaluate_epilogue(layer, sums):
    results = {node: sums + layer.bias.values for node in layer.expression.nodes if node.op == "result"}
    return evaluate(layer.expression, results)


REQUANTIZATION_FORMS = {
    "sums first": lambda sums: quantize(sums * load_floats(SCALES / 777), I8, 3),
    "scales first": lambda sums: quantize(load_floats(SCALES / 777) * sums, I8, 3),
    "literal scale": lambda sums: quantize(sums * 0.003, I8, 3),
    "product of scales": lambda sums: quantize(sums * (load_floats(SCALES) * 0.003), I8, 3),
    "second operand": lambda sums: make_literal(1, I8) ^ quantize(sums * load_floats(SCALES / 777), I8, 3),
}


@pytest.mark.parametrize("has_multiply_add", [False, True])
@pytest.mark.parametrize("form", REQUANTIZATION_FORMS)
def test_int_to_float_cast_is_removed_from_any_requantization_exactly(form, has_multiply_add):
    graph = build_requantized_dense(REQUANTIZATION_FORMS[form])
    [shortened] = shorten_requantization(graph, has_multiply_add).layers
    assert all(node.op != "cast" for node in shortened.expression.nodes)
    max_sum = 127 * np.abs(WEIGHTS).sum(axis=1).min()
    sums = np.arange(-max_sum, max_sum, dtype=I32)[:, None]
    np.testing.assert_array_equal(evaluate_epilogue(shortened, sums), evaluate_epilogue(graph.layers[0], sums))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda sums: quantize(sums * 0.003, I8, 0) ^ quantize(sums, I8, 0), id="second use"),
        pytest.param(lambda sums: quantize(sums * sums, I8, 0), id="square"),
        pytest.param(lambda sums: quantize(sums * -0.003, I8, 0), id="negative scale"),
        pytest.param(lambda sums: quantize(sums / 333, I8, 0), id="division"),
    ],
)
def test_other_epilogues_keep_their_cast(function):
    graph = build_requantized_dense(function)
    assert shorten_requantization(graph, has_multiply_add=True).layers == graph.layers


@pytest.mark.parametrize(
    "function",
    [lambda x, gains: x * gains, lambda x, gains: gains * x, lambda x, gains: x - gains * x],
    ids=["pixels first", "gains first", "difference"],
)
def test_a_convolution_moves_before_any_linear_broadcast(function):
    builder = Builder()
    source = Tensor((1, 1, 1, 16), FLOAT)
    gains = Tensor((1, 6, 6, 1), FLOAT)
    image = builder.add_elementwise(function(load(source), load(gains)))
    weights = make_constant(WEIGHTS.astype(F32).reshape(CHANNEL_COUNT, 1, 1, 16))
    window = Window((1, 1), (1, 1), (1, 1), is_same_padding=False)
    output = build_convolution(builder, image, weights, window, EpilogueSpec(None, FLOAT))
    graph = convolve_before_resampling(builder.finish([source, gains], [output]))
    assert [layer.input for layer in graph.layers if isinstance(layer, Convolution)] == [source]


parametrize_scale = pytest.mark.parametrize(
    "scale", [lambda x: x * 0.5, lambda x: make_literal(0.5, F32) * x], ids=["factor last", "factor first"]
)


@parametrize_scale
def test_an_access_pattern_is_traced_through_a_scalar_factor(scale):
    builder = Builder()
    source = Tensor((4, 16), FLOAT)
    scaled = builder.add_elementwise(scale(load(source)))
    access = trace_access(scaled, {layer.output: layer for layer in builder.layers}, may_scale=True)
    assert (access.base, access.factor) == (source, 0.5)


@parametrize_scale
def test_key_ranges_are_found_under_a_scalar_factor(scale):
    mask = Tensor((4, 16), FLOAT)
    assert build_key_ranges(Builder(), scale(load_result(F32) + load(mask)), 16)
