"""Tests the graph API's layers against the host's reference kernels, or against a formula where the host has none."""

import neonlite
import numpy as np
import pytest
from neonlite import Hints, Quantization, TensorHandle, layers
from neonlite.converter.writer import VALID
from neonlite.graph.tensor import F16, F32, I8, I16, I32, U8
from support.harness import TARGETS, assert_close, create_reference_interpreter, generate_random_inputs, run_inference
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels
RANDOM = np.random.default_rng(0)
IMAGE = generate_values((2, 7, 9, 6), F32, RANDOM)


def run_layer(layer, *inputs, layout="NHWC", quantization=None, hints=None):
    """Run `layer` in `layout` and return its output. `inputs` and the output are NHWC for either layout."""
    is_channels_first = layout == "NCHW"
    inputs = [np.moveaxis(x, -1, 1) if is_channels_first else x for x in inputs]
    graph = neonlite.Graph(hints)
    sources = [graph.input(TensorHandle(x.shape, x.dtype, quantization=quantization, layout=layout)) for x in inputs]
    graph.output(graph.add(layer, *sources))
    [result] = graph.finalize(cache_dir="")(*inputs)
    return np.moveaxis(result, 1, -1) if is_channels_first else result


def get_quantization(net, index):
    parameters = net.subgraph.tensors[index].quantization
    return parameters and Quantization(parameters.scale, parameters.zeroPoint[0])


def create_constant_handle(net, index, transpose=lambda values: values):
    """Return a `TensorHandle` with the constant `index` of `net`, after applying the function `transpose`."""
    tensor = net.subgraph.tensors[index]
    values = transpose(net._model.buffers[tensor.buffer].data.view(net.dtypes[index]).reshape(tensor.shape))
    handle = TensorHandle(values.shape, values.dtype, quantization=get_quantization(net, index)).allocate()
    handle.copy_from(values)
    return handle


def add_deconvolution(net, x):
    weights, bias = net.add_weights(x, (5, 3, 3, 6), 0)
    inputs = [net.add_ints([2, 16, 19, 5]), weights, x, bias]
    return net.add_op(
        "TRANSPOSE_CONV", inputs, "TransposeConv", net.make_encoding(scale=0.06), padding=VALID, strideH=2, strideW=2
    )


# Each entry is (function that adds the TFLite operator, equivalent layer class, the layer's keyword arguments).
LAYERS_WITH_WEIGHTS = {
    "convolution": (
        lambda net, x: net.add_conv(x, 6, 5, 3, stride=(2, 1)),
        layers.Convolution,
        {"stride": (2, 1), "padding": "same"},
    ),
    "groups": (
        lambda net, x: net.add_conv(x, 2, 9, 3, dilation=2),
        layers.Convolution,
        {"groups": 3, "dilation": 2, "padding": 2},
    ),
    "depthwise": (
        lambda net, x: net.add_depthwise(x, 6, (2, 3), 2),
        layers.DepthwiseConvolution,
        {"padding": [(0, 1), 1]},
    ),
    "deconvolution": (add_deconvolution, layers.Deconvolution, {"stride": 2, "inner_border": (1, 0)}),
}


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", [F32, I8, U8], ids=str)
@pytest.mark.parametrize("name", LAYERS_WITH_WEIGHTS)
def test_layer_with_weights_matches_tflite(name, dtype, layout):
    add_operator, layer_class, settings = LAYERS_WITH_WEIGHTS[name]
    net = Net(dtype)
    y = add_operator(net, net.add_random_input(*IMAGE.shape))
    reference = create_reference_interpreter(net.finish(y).to_bytes())

    def transpose_weights(values):
        if name == "depthwise":
            return np.moveaxis(values[0], -1, 0)
        return np.moveaxis(values, -1, 1) if layout == "NCHW" else values

    weights = create_constant_handle(net, 1, transpose_weights)
    bias = create_constant_handle(net, 2)
    layer = layer_class(weights, bias, get_quantization(net, y), **settings)
    [x] = generate_random_inputs(reference)
    actual = run_layer(layer, x, layout=layout, quantization=get_quantization(net, 0))
    assert_close([actual], run_inference(reference, [x]), depth=net.depth)


def test_fully_connected_flattens_its_input_and_accepts_a_float_bias():
    x, weights = RANDOM.integers(-9, 9, (2, 3, 4)).astype(I8), RANDOM.integers(-3, 3, (5, 12)).astype(I8)
    weight_handle = TensorHandle(weights.shape, I8, quantization=Quantization(2.0)).allocate()
    weight_handle.copy_from(weights)
    layer = layers.FullyConnected(weight_handle, np.arange(5.0), Quantization(1.0, 3))
    expected = (x.reshape(2, 12).astype(int) @ weights.T + np.arange(5) + 3).clip(-128, 127)
    np.testing.assert_array_equal(run_layer(layer, x, quantization=Quantization(0.5)), expected)


def extract_windows(x, size, padding=0):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, size, (1, 2))


def sum_adjacent_channel_squares(x):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x * x, [(0, 0)] * 3 + [(1, 1)]), 3, 3).sum(-1)


STATISTICS = RANDOM.uniform(0.5, 2, (4, 6))
LAYER_FORMULAS = [
    (layers.Activation("linear", 2, 3), lambda x: 2 * x + 3),
    (layers.Activation("identity"), lambda x: x),
    (layers.Activation("relu"), lambda x: x.clip(0)),
    (layers.Activation("bounded_relu", 1.5, -0.5), lambda x: x.clip(-0.5, 1.5)),
    (layers.Activation("leaky_relu", 0.2), lambda x: np.maximum(x, 0.2 * x)),
    (layers.Activation("soft_relu"), lambda x: np.logaddexp(x, 0)),
    (layers.Activation("elu", 0.5), lambda x: np.where(x < 0, 0.5 * np.expm1(x), x)),
    (layers.Activation("tanh", 2, 0.5), lambda x: 2 * np.tanh(x / 2)),
    (layers.Activation("swish", 2), lambda x: x / (1 + np.exp(-2 * x))),
    (layers.Activation("abs"), np.abs),
    (layers.Activation("square"), np.square),
    (
        layers.BatchNormalization(*STATISTICS, epsilon=0.1),
        lambda x: (x - STATISTICS[0]) / (STATISTICS[1] + 0.1) ** 0.5 * STATISTICS[2] + STATISTICS[3],
    ),
    (layers.ChannelShuffle(2), lambda x: x[..., [0, 3, 1, 4, 2, 5]]),
    (layers.Softmax(0.5), lambda x: np.exp(x / 2) / np.exp(x / 2).sum(-1, keepdims=True)),
    (layers.Pooling("max", 2), lambda x: extract_windows(x, (2, 2))[:, ::2, ::2].max((4, 5))),
    (layers.Pooling("l2"), lambda x: np.sqrt(np.square(x).mean((1, 2), keepdims=True))),
    (
        layers.Pooling("average", 3, 1, 1),
        lambda x: extract_windows(x, (3, 3), 1).sum((4, 5)) / extract_windows(x * 0 + 1, (3, 3), 1).sum((4, 5)),
    ),
    (layers.Pooling("average", 3, 1, 1, exclude_padding=False), lambda x: extract_windows(x, (3, 3), 1).mean((4, 5))),
    (
        layers.LocalResponseNormalization(3, 0.3, 0.75, 2),
        lambda x: x / (2 + 0.1 * sum_adjacent_channel_squares(x)) ** 0.75,
    ),
    (
        layers.LocalResponseNormalization(3, 0.1, 0.5, 1, "space", False),
        lambda x: x / (1 + 0.1 * extract_windows(x * x, (3, 3), 1).sum((4, 5))) ** 0.5,
    ),
    (layers.Resize((14, 27), "nearest"), lambda x: x.repeat(2, 1).repeat(3, 2)),
    (layers.Resize((13, 9), align_corners=True), lambda x: (x.repeat(2, 1)[:, 1:] + x.repeat(2, 1)[:, :-1]) / 2),
    (layers.Resize((3, 12), "area"), lambda x: x.repeat(3, 1).repeat(4, 2).reshape(2, 3, 7, 12, 3, 6).mean((2, 4))),
]


@pytest.mark.parametrize(("layout", "dtype"), [("NHWC", F32), ("NCHW", F16)], ids=str)
@pytest.mark.parametrize(("layer", "formula"), LAYER_FORMULAS, ids=lambda value: type(value).__name__)
def test_float_layer_matches_formula(layer, formula, layout, dtype):
    x = IMAGE.astype(dtype)
    actual = run_layer(layer, x, layout=layout)
    expected = formula(x.astype(float))
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=np.finfo(dtype).eps, atol=4 * np.finfo(F32).eps * np.abs(x).max())


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (layers.Reshape((-1, 6)), lambda x: x.reshape(-1, 6)),
        (layers.Flatten(), lambda x: x.reshape(2, -1)),
        (layers.Permute((3, 1, 0, 2)), lambda x: x.transpose(3, 1, 0, 2)),
        (layers.Slice((1, 2), (None, -1)), lambda x: x[1:, 2:-1]),
        (layers.StridedSlice((0, None, 1), (2, None, 9), (1, -2, 3)), lambda x: x[:, ::-2, 1::3]),
        (layers.Pad([(0, 0), (1, 0), (0, 2), (0, 0)]), lambda x: np.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)])),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("dtype", [F16, I32], ids=str)
def test_data_movement_layer_matches_numpy(layer, formula, dtype):
    x = (IMAGE * 9).astype(dtype)
    np.testing.assert_array_equal(run_layer(layer, x), formula(x))


@pytest.mark.parametrize("target", TARGETS)
def test_every_float16_value_converts_like_numpy(target):
    x = np.arange(2**16, dtype=np.uint16).view(F16)
    for factor in (1.0, 1.37, 0.013):
        with np.errstate(all="ignore"):
            expected = (x.astype(F32) * np.float32(factor)).astype(F16)
        np.testing.assert_array_equal(
            run_layer(layers.Activation("linear", factor), x, hints=Hints(target=target)), expected
        )


@pytest.mark.parametrize("dtype", [U8, I16, I32], ids=str)
@pytest.mark.parametrize("operation", ["add", "subtract", "multiply"])
def test_integers_wrap_or_saturate(operation, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, y = RANDOM.integers(low, high, (2, 50), dtype)
    exact = getattr(np, operation)(x.astype(int), y)
    np.testing.assert_array_equal(run_layer(layers.Elementwise(operation), x, y), exact.clip(low, high))
    np.testing.assert_array_equal(run_layer(layers.Elementwise(operation, overflow="wrap"), x, y), exact.astype(dtype))


@pytest.mark.parametrize("quantization", [None, Quantization(1.0)], ids=["plain", "quantized"])
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("nearest_even", [0, 2, 2, -2, 1, -1]), ("nearest_up", [1, 2, 3, -1, 1, -1]), ("to_zero", [0, 1, 2, -1, 0, 0])],
)
def test_rounding_policy(rounding, expected, quantization):
    x = np.array([2, 6, 10, -6, 3, -3], I16)
    layer = layers.Elementwise("multiply", 1 / 4, rounding=rounding)
    assert run_layer(layer, x, np.ones(1, I16), quantization=quantization).tolist() == expected


@pytest.mark.parametrize(
    ("layer", "formula"), [LAYER_FORMULAS[i] for i in (3, 7, 11, 16, 22)], ids=lambda value: type(value).__name__
)
def test_quantized_layer_matches_formula(layer, formula):
    x = generate_values(IMAGE.shape, U8, RANDOM)
    expected = (formula((x - 100.0) * 0.05) / 0.05 + 100).clip(0, 255)
    assert np.abs(run_layer(layer, x, quantization=Quantization(0.05, 100)) - expected).max() < 0.501
