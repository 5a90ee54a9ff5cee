"""Tests int16 convolutions and matmuls on inputs for which a float or 32-bit accumulator gives wrong results."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import OMITTED_INPUT, VALID
from neonlite.graph.tensor import I8, I16, I32, I64, get_limits
from support.harness import (
    assert_close,
    assert_matches_reference,
    create_reference_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.net import Net, build_window_fields, generate_values
from support.transformer import pack_low_bit_constant

pytestmark = pytest.mark.kernels

# Each entry is (operator, input shape, weight shape). Every output is a sum over one whole window.
LAYERS = {
    "shallow dense": ("FULLY_CONNECTED", (5, 34), (19, 34)),
    "dense": ("FULLY_CONNECTED", (5, 1027), (19, 1027)),
    "narrow dense": ("FULLY_CONNECTED", (3, 4099), (2, 4099)),
    "convolution": ("CONV_2D", (2, 3, 3, 131), (21, 3, 3, 131)),
    "long window": ("CONV_2D", (2, 301, 2, 3), (9, 301, 1, 3)),
    "transposed": ("TRANSPOSE_CONV", (2, 1, 1, 701), (9, 2, 2, 701)),
    "depthwise": ("DEPTHWISE_CONV_2D", (2, 5, 5, 19), (1, 5, 5, 19)),
    "depthwise reduction": ("DEPTHWISE_CONV_2D", (2, 24, 25, 5), (1, 24, 25, 5)),
    "matrix product": ("BATCH_MATMUL", (2, 3, 771), (2, 9, 771)),
}


def build_layer(kind, x, weights, bias, output_scale, is_runtime_input=False, zero_points=(0, 0, 0)):
    """Return a net with the layer `LAYERS[kind]`, in which all scales but the output's are 1.

    `is_runtime_input` makes the weights and the bias inputs. `zero_points` are for the input, weights and output.
    """
    name = LAYERS[kind][0]
    input_zero_point, weight_zero_point, output_zero_point = zero_points
    net = Net(I16)
    input_index = net.add_fixed_input(x, 1.0, input_zero_point)
    weight_index = net.add_operand(weights, 1.0, weight_zero_point, is_runtime_input=is_runtime_input)
    bias_index = OMITTED_INPUT if bias is None else net.add_operand(bias, 1.0, is_runtime_input=is_runtime_input)
    inputs = [input_index, weight_index, bias_index]
    bias_fields = {}
    if bias is not None and bias.dtype == I32:
        bias_fields["quantizedBiasType"] = schema.TensorType.INT32
    if name == "BATCH_MATMUL":
        inputs = [input_index, weight_index]
        options, fields = "BatchMatMul", {"adjY": True}
    elif name == "FULLY_CONNECTED":
        options, fields = "FullyConnected", bias_fields
    elif name == "CONV_2D":
        options, fields = "Conv2D", build_window_fields(padding=VALID, **bias_fields)
    elif name == "TRANSPOSE_CONV":
        inputs = [net.add_ints([len(x), *weights.shape[1:3], len(weights)]), weight_index, input_index, bias_index]
        options, fields = "TransposeConv", build_window_fields(padding=VALID, stride=2, dilation=None, **bias_fields)
    else:
        options, fields = "DepthwiseConv2D", build_window_fields(padding=VALID, depthMultiplier=1)
    return net.finish(net.add_op(name, inputs, options, (I16, output_scale, output_zero_point), **fields))


def compute_exact_sums(kind, x, weights):
    """Return the int64 accumulators of the layer `LAYERS[kind]` without a bias, with the output channels last."""
    subscripts = {
        "FULLY_CONNECTED": "bi,oi->bo",
        "CONV_2D": "bhwi,ohvi->bwo" if kind == "long window" else "bhwi,ohwi->bo",
        "TRANSPOSE_CONV": "byxi,ohwi->bhwo",
        "DEPTHWISE_CONV_2D": "bhwc,ohwc->bc",
        "BATCH_MATMUL": "bri,boi->bro",
    }[LAYERS[kind][0]]
    return np.einsum(subscripts, x.astype(I64), weights.astype(I64))


def list_weight_cases():
    """Return `(kind, weight_type)` pairs: int8 for every layer, and int16 where the host supports it."""
    int16_kinds = [kind for kind in LAYERS if LAYERS[kind][0] in ("FULLY_CONNECTED", "BATCH_MATMUL")]
    return [(kind, I8) for kind in LAYERS] + [(kind, I16) for kind in int16_kinds]


def assert_output_equals_sums(net, sums):
    """Assert that the output of `net`, whose scale must be 1, equals `sums`."""
    [expected] = assert_matches_reference(net, steps=0)
    assert len(np.unique(sums)) > 3
    np.testing.assert_array_equal(expected.ravel(), sums.ravel())


@pytest.mark.parametrize("is_runtime_input", [False, True], ids=["constant", "run time"])
@pytest.mark.parametrize(("kind", "weight_type"), list_weight_cases(), ids=str)
def test_small_signal_on_large_offset_is_exact(kind, weight_type, is_runtime_input):
    """The accumulator grows close to its maximum, and then the bias or the second half of the sum cancels it."""
    name, input_shape, weight_shape = LAYERS[kind]
    random = np.random.default_rng(0)
    max_weight = get_limits(weight_type)[1]
    weights = random.integers(max_weight - 9, max_weight, weight_shape, weight_type, endpoint=True)
    x = np.full(input_shape, 32000, I16)
    if name == "BATCH_MATMUL":
        half = weight_shape[-1] // 2
        weights[..., half:-1] = -weights[..., :half]
        weights[..., -1] = 0
    elif name == "TRANSPOSE_CONV":
        weights[:] = weights[:, :1, :1]
    offsets = compute_exact_sums(kind, x, weights)
    bias = None if name == "BATCH_MATMUL" else -offsets.reshape(-1, offsets.shape[-1])[0]
    # Adjacent inputs get opposite perturbations and have nearly equal weights, so the signal stays small.
    rows = x.reshape(-1, input_shape[-1])
    perturbation = random.integers(-3, 4, rows[:, 1:100:2].shape, I16)
    rows[:, : 2 * perturbation.shape[1] : 2] += perturbation
    rows[:, 1:100:2] -= perturbation
    sums = compute_exact_sums(kind, x, weights) + (0 if bias is None else bias)
    assert_output_equals_sums(build_layer(kind, x, weights, bias, 1.0, is_runtime_input), sums)


@pytest.mark.parametrize("is_runtime_input", [False, True], ids=["constant", "run time"])
@pytest.mark.parametrize(("kind", "weight_type"), list_weight_cases(), ids=str)
def test_maximum_sums_do_not_overflow(kind, weight_type, is_runtime_input):
    name, input_shape, weight_shape = LAYERS[kind]
    x = np.full(input_shape, -(2**15), I16)
    weights = np.full(weight_shape, get_limits(weight_type)[0], weight_type)
    x[1:] = 2**15 - 1
    output_axis = {"DEPTHWISE_CONV_2D": 3, "BATCH_MATMUL": 1}.get(name, 0)
    np.moveaxis(weights, output_axis, 0)[1] = get_limits(weight_type)[1]
    sums = compute_exact_sums(kind, x, weights)
    bias = None if name == "BATCH_MATMUL" else np.zeros(sums.shape[-1], I64)
    [expected] = assert_matches_reference(
        build_layer(kind, x, weights, bias, sums.max() / 32000, is_runtime_input), unbiased=False
    )
    assert expected.min() < -31000 < 31000 < expected.max() < 2**15 - 1


@pytest.mark.parametrize("kind", ["shallow dense", "convolution", "transposed"])
def test_int32_bias(kind):
    _, input_shape, weight_shape = LAYERS[kind]
    random = np.random.default_rng(0)
    x, weights = generate_values(input_shape, I16, random), generate_values(weight_shape, I8, random)
    bias = random.integers(-(2**30), 2**30, weight_shape[0], I32)
    [expected] = assert_matches_reference(build_layer(kind, x, weights, bias, 51234.5), unbiased=False)
    assert expected.std() > 5000


@pytest.mark.parametrize("is_runtime_input", [False, True], ids=["constant", "run time"])
@pytest.mark.parametrize("kind", ["shallow dense", "dense"])
def test_nonzero_zero_points(kind, is_runtime_input):
    """The host rejects zero points for int16 activations, but the graph API accepts them."""
    _, input_shape, weight_shape = LAYERS[kind]
    random = np.random.default_rng(0)
    x = generate_values(input_shape, I16, random)
    weights = generate_values(weight_shape, I8, random)
    bias = generate_values(weight_shape[0], I64, random)
    sums = compute_exact_sums(kind, x.astype(I64) + 30000, weights.astype(I64) + 100)
    scale = np.float32(sums.max() / 64000)
    net = build_layer(kind, x, weights, bias, scale, is_runtime_input, zero_points=(-30000, -100, -32000))
    for interpreter in iter_target_interpreters(net):
        [actual] = run_inference(interpreter, [*net.feeds.values()])
        # The tolerance is half a quantization step plus float32 rounding error.
        assert np.abs(actual - ((sums + bias) / scale - 32000)).max() < 0.52


def test_int4_weights():
    _, input_shape, weight_shape = LAYERS["dense"]
    random = np.random.default_rng(0)
    x = random.integers(32000, 32009, input_shape, I16)
    weights = random.integers(0, 8, (20, weight_shape[1]), I8)
    bias = -32004 * weights.sum(axis=1, dtype=I64)
    net = build_layer("dense", x, weights, bias, 1.0)
    pack_low_bit_constant(net, 1, 4)
    assert_output_equals_sums(net, compute_exact_sums("dense", x, weights) + bias)


def test_resized_reduction_depth():
    random = np.random.default_rng(0)
    net = build_layer(
        "matrix product", np.zeros((2, 3, 8), I16), np.zeros((2, 9, 8), I16), None, 2.0**26, is_runtime_input=True
    )
    for interpreter in iter_target_interpreters(net):
        for depth in (8, 40, 256, 500, 756, 1008, 1301, 3):
            inputs = [random.integers(30000, 2**15, (2, rows, depth), I16) for rows in (3, 9)]
            assert_close(
                run_inference(interpreter, inputs),
                run_inference(create_reference_interpreter(net.to_bytes()), inputs),
                unbiased=False,
            )
