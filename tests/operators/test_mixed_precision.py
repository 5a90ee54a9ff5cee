"""Tests dynamic range quantization, int4 weights, and operators whose output type differs from the input type."""

import numpy as np
import pytest
from neonlite.converter.writer import RELU, SAME
from neonlite.graph.tensor import F32, I8, I16, I32, I64, U8
from support.harness import (
    assert_matches_reference,
    compute_rms_error,
    create_builtin_interpreter,
    create_reference_interpreter,
    generate_net_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.models import dequantize_constants
from support.net import Net, build_window_fields, generate_values
from support.transformer import pack_low_bit_constant

pytestmark = pytest.mark.kernels
QUANTIZED = {"quantized": True}


def add_transposed_convolution(net):
    x = net.add_random_input(2, 5, 4, 19)
    weights, bias = net.add_weights(x, (9, 3, 3, 19), 0, quantized=True)
    return net.add_op(
        "TRANSPOSE_CONV",
        [net.add_ints([2, 10, 8, 9]), weights, x, bias],
        "TransposeConv",
        (F32,),
        padding=SAME,
        strideH=2,
        strideW=2,
    )


def add_batch_matmul(net, shape):
    x = net.add_random_input(3, 7, 21)
    return net.add_op(
        "BATCH_MATMUL", [x, net.add_weights(x, shape, -1, per_channel=False, quantized=True)[0]], "BatchMatMul"
    )


DYNAMIC_RANGE_BUILDERS = {
    "dense": lambda net: net.add_dense(
        net.add_random_input(205, 70), 70, 33, weights=QUANTIZED, fusedActivationFunction=RELU
    ),
    "dense by channel": lambda net: net.add_dense(
        net.add_random_input(2, 9, 31), 31, 65, weights=QUANTIZED | {"per_channel": True}, asymmetricQuantizeInputs=True
    ),
    "convolution": lambda net: net.add_conv(net.add_random_input(2, 7, 6, 5), 5, 18, size=3, weights=QUANTIZED),
    "depthwise": lambda net: net.add_depthwise(net.add_random_input(1, 7, 6, 21), 21, weights=QUANTIZED),
    "transposed": add_transposed_convolution,
    "matmul": lambda net: add_batch_matmul(net, (21, 18)),
    "batched matmul": lambda net: add_batch_matmul(net, (3, 21, 18)),
}


@pytest.mark.parametrize("kind", DYNAMIC_RANGE_BUILDERS)
def test_dynamic_range_layer_is_as_accurate_as_host(kind):
    net = Net()
    net.add_outputs(DYNAMIC_RANGE_BUILDERS[kind](net))
    inputs = generate_net_inputs(net, create_builtin_interpreter(net.to_bytes()))
    [host_output] = run_inference(create_builtin_interpreter(net.to_bytes()), inputs)
    results = [run_inference(interpreter, inputs)[0] for interpreter in iter_target_interpreters(net)]
    [exact] = run_inference(create_reference_interpreter(dequantize_constants(net)), inputs)
    assert compute_rms_error(host_output, exact) < 0.02 * exact.std()
    for actual in results:  # If both quantize the inputs in the same way, only a few roundings differ.
        assert compute_rms_error(actual, exact) <= 1.02 * compute_rms_error(host_output, exact)


def test_dynamic_quantization_of_zero_positive_and_negative_rows():
    net = Net()
    net.add_outputs(net.add_dense(net.add_random_input(3, 40), 40, 8, weights=QUANTIZED))
    rows = np.abs(generate_values((3, 40), F32, net.random)) * np.array([[0], [1], [-1]], F32)
    results = [run_inference(interpreter, [rows])[0] for interpreter in iter_target_interpreters(net)]
    [exact] = run_inference(create_reference_interpreter(dequantize_constants(net)), [rows])
    for actual in results:
        np.testing.assert_array_equal(actual[0], exact[0])
        assert compute_rms_error(actual, exact) < 0.01 * exact.std()


@pytest.mark.parametrize("per_channel", [False, True])
def test_int4_weights(per_channel):
    net = Net(I8)
    values = net.random.integers(-7, 8, (10, 34)).astype(I8)
    y = net.add_dense(
        net.add_random_input(3, 34, scale=0.5),
        34,
        10,
        weights={"values": values, "per_channel": per_channel},
        version=10,
    )
    pack_low_bit_constant(net, 1, 4)
    [expected] = assert_matches_reference(net.finish(y))
    assert expected.std() > 5


def test_int16_multipliers_round_to_15_bits_like_the_reference():
    """One scale in a few hundred is so close to a rounding tie that float32 arithmetic would round it incorrectly."""
    channel_count = 4000
    net = Net(I16)
    scales = net.random.uniform(0.013, 0.014, channel_count).astype(F32)
    inputs = [
        net.add_fixed_input(np.full((1, 1, 1, 1), 30000, I16), 0.0013, 0),
        net.add_constant(np.full((channel_count, 1, 1, 1), 100, I8), scales),
        net.add_constant(np.zeros(channel_count, I64), scales * 0.0013),
    ]
    y = net.add_op("CONV_2D", inputs, "Conv2D", (I16, 0.0017, 0), **build_window_fields())
    assert_matches_reference(net.finish(y))


def test_int8_matmul_with_int32_output():
    net = Net(I8)
    # The host rejects non-zero zero points for this output type.
    inputs = [net.add_random_input(2, 5, 19, zero_point=0), net.add_random_input(2, 19, 7, zero_point=0)]
    assert_matches_reference(net.finish(net.add_op("BATCH_MATMUL", inputs, "BatchMatMul", (I32, 0.0025, 0))), steps=0)


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_softmax_to_int16(dtype):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_op("SOFTMAX", [net.add_random_input(4, 37)], "Softmax", (I16, 2**-16, -(2**15)), beta=1.0)),
        oracle=create_builtin_interpreter,
        unbiased=False,
    )


def test_per_channel_quantize():
    net = Net()
    assert_matches_reference(
        net.finish(net.add_op("QUANTIZE", [net.add_random_input(4, 3, 20)], output=(I8, [0.5, 0.02, 0.1], 0, 1)))
    )


@pytest.mark.parametrize("batch_shape", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_matmul_with_per_channel_scales(batch_shape, is_transposed, dtype):
    net = Net(dtype)
    weights = generate_values((*batch_shape, 24, 10), I8, net.random)
    scales = np.geomspace(0.001, 0.01, 10).astype(F32)
    values = generate_values((3, 5, 24), I8, net.random).astype(dtype)
    x = net.add_fixed_input(values, 0.5) if dtype == I8 else net.add_fixed_input(values)
    if is_transposed:
        y = net.add_constant(weights.swapaxes(-1, -2), scales, 0, weights.ndim - 2)
    else:
        y = net.add_constant(weights, scales, 0, weights.ndim - 1)
    output_encoding = net.make_encoding(scale=4, zero_point=0)
    net.add_outputs(net.add_op("BATCH_MATMUL", [x, y], "BatchMatMul", output_encoding, adjY=is_transposed))
    exact = values.astype(float) @ (weights * scales.astype(float))
    for interpreter in iter_target_interpreters(net):
        [actual] = run_inference(interpreter, [values])
        if dtype == I8:
            assert np.abs(actual - (exact * 0.5 / 4).clip(-128, 127)).max() <= 0.501
        else:  # Dynamic quantization may round each input by half a step, which is at most 0.5 here.
            assert (np.abs(actual - exact) <= 0.5 * np.abs(weights * scales).sum(-2, keepdims=True)).all()
