"""Tests that each optimization which reduces arithmetic or memory traffic is applied, and matches the reference."""

from unittest import mock

import neonlite
import numpy as np
import pytest
from neonlite.converter.writer import RELU
from neonlite.graph.layers import Convolution, Depthwise, Elementwise, InsertSlices, RealFourier
from neonlite.graph.tensor import F32, I8
from neonlite.kernels.targets import BOARDS, find_target
from support.harness import (
    EPSILON,
    TARGETS,
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import find_scheduled_layers, schedule_net
from support.net import Net, build_window_fields

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", [F32, I8], ids=str)


@pytest.mark.parametrize("length", [2, 8, 64, 128, 2048, 2**14])
def test_real_fft_has_float32_accuracy(length):
    net = Net()
    operands = [net.add_random_input(7, 1, length), net.add_ints([1, length])]
    net.add_outputs(net.add_op("RFFT2D", operands, "Rfft2d", (np.complex64,)))
    assert find_scheduled_layers(net, RealFourier)
    assert not find_scheduled_layers(net, Convolution)
    for target in TARGETS:
        delegate = neonlite.Delegate(target=target, disable_tflite_runtime_fallback=True)
        interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
        [x] = generate_random_inputs(interpreter)
        [actual] = run_inference(interpreter, [x])
        expected = np.fft.rfft(x.astype(float))
        assert np.abs(actual - expected).max() < 2 * EPSILON * length.bit_length() * np.std(expected)


@parametrize_dtype
@pytest.mark.parametrize("resize", ["RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"])
@pytest.mark.parametrize("has_skip_connection", [False, True])
def test_pointwise_convolution_moves_before_upsampling(dtype, resize, has_skip_connection):
    net = Net(dtype)
    y = net.add_op(resize, [net.add_random_input(1, 5, 6, 24), net.add_ints([10, 12])], resize.title().replace("_", ""))
    channel_count = 24
    if has_skip_connection:
        y = net.add_op("CONCATENATION", [y, net.add_random_input(1, 10, 12, 9)], "Concatenation", axis=3)
        channel_count += 9
    net.add_outputs(net.add_conv(y, channel_count, 20, activation=RELU))
    is_linear = dtype == F32 or "NEAREST" in resize  # Quantized bilinear interpolation rounds, so it is not linear.
    assert any(layer.output.shape == (1, 5, 6, 20) for layer in find_scheduled_layers(net, Convolution)) == is_linear
    assert_matches_reference(net, steps=1 if is_linear else 2)


@parametrize_dtype
@pytest.mark.parametrize("layer_type", [Convolution, Depthwise])
@pytest.mark.parametrize(("extent", "dilation"), [(9, 12), (20, 18), (33, 24), (12, 400)])
def test_large_dilation_does_not_pad_the_input(dtype, layer_type, extent, dilation):
    net = Net(dtype)
    x = net.add_random_input(1, extent, extent + 1, 16)
    if layer_type is Convolution:
        net.add_outputs(net.add_conv(x, 16, 8, size=3, dilation=dilation))
    else:
        net.add_outputs(net.add_depthwise(x, 16, dilation=dilation))
    assert all(layer.input.size <= extent * (extent + 1) * 16 for layer in find_scheduled_layers(net, layer_type))
    assert_matches_reference(net)


@parametrize_dtype
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), ((2, 5), (3, 1))], ids=str)
def test_large_input_is_not_copied_for_padding(dtype, name, size, stride):
    net = Net(dtype)
    x = net.add_random_input(2, 31, 32, 35)
    if "POOL" in name:
        net.add_outputs(net.add_pool(name, x, size, stride=stride))
    else:
        net.add_outputs(net.add_depthwise(x, 35, size, stride=stride))
    assert not any(layer.fill for layer in find_scheduled_layers(net, InsertSlices))
    assert_matches_reference(net)


@parametrize_dtype
def test_activation_after_concatenation_is_fused_into_the_producers(dtype):
    net = Net(dtype)
    x = net.add_random_input(1, 6, 7, 5)
    concatenated = net.add_op(
        "CONCATENATION", [net.add_conv(x, 5, 16), net.add_conv(x, 5, 24)], "Concatenation", axis=3
    )
    net.finish(net.add_op("RELU", [concatenated]))
    assert not find_scheduled_layers(net, Elementwise)
    assert_matches_reference(net)


@pytest.mark.parametrize("output_scale", [0.07, 1e-5])
def test_quantized_gate_is_converted_once_and_product_saturates(output_scale):
    net = Net(I8)
    inputs = [net.add_random_input(1, 7, 9, 37), net.add_random_input(1, 1, 1, 37, scale=1 / 256, zero_point=-128)]
    net.finish(net.add_op("MUL", inputs, "Mul", net.make_encoding(scale=output_scale)))
    gate, product = find_scheduled_layers(net, Elementwise)
    assert gate.output.shape == (1, 1, 1, 37)
    assert product.expression.params[1] == (output_scale > 1e-3)
    assert_matches_reference(net)


def test_large_winograd_weights_are_transformed_at_run_time():
    net = Net()
    weights = np.random.default_rng(0).standard_normal((512, 3, 3, 256)).astype(F32) / 48
    inputs = [net.add_random_input(1, 14, 14, 256), net.add_constant(weights), net.add_constant(np.zeros(512, F32))]
    net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields()))
    [choice] = schedule_net(net).choices.values()
    assert choice.method.layout.transforms_weights
    for target in map(find_target, TARGETS):
        with mock.patch.object(target.isa, "costs", BOARDS["pi5"].isa.costs):
            [choice] = schedule_net(net, target).choices.values()
            interpreter = create_delegated_interpreter(
                net.to_bytes(), neonlite.Delegate(target=target.name, cache_dir="")
            )
        [x] = generate_random_inputs(interpreter)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
        expected = np.tensordot(windows.astype(float), weights, ([3, 4, 2], [1, 2, 3]))
        assert choice.method.layout.transforms_weights
        assert np.abs(run_inference(interpreter, [x])[0][0] - expected).max() < 2e-5 * np.abs(expected).max()


def test_float16_weights_are_stored_in_16_bits_and_match_float32_weights():
    def build_convolution(weight_dtype):
        net = Net()
        values = (np.random.default_rng(0).standard_normal((640, 1, 1, 1024)) / 32).astype(np.float16)
        weights = net.add_constant(values.astype(weight_dtype))
        if weight_dtype != F32:
            weights = net.add_op("DEQUANTIZE", [weights], output=(F32,))
        inputs = [net.add_random_input(1, 5, 7, 1024), weights, net.add_constant(np.ones(640, F32))]
        return net.finish(net.add_op("CONV_2D", inputs, "Conv2D", **build_window_fields()))

    def list_weight_bits(net):
        return [choice.method.weights.bits for choice in schedule_net(net).choices.values()]

    float16_net, float32_net = build_convolution(np.float16), build_convolution(F32)
    assert list_weight_bits(float16_net) == [16]
    assert list_weight_bits(float32_net) == [0]
    for target in TARGETS:
        interpreter = create_delegated_interpreter(float16_net.to_bytes(), neonlite.Delegate(target=target))
        reference = create_delegated_interpreter(float32_net.to_bytes(), neonlite.Delegate(target=target))
        inputs = generate_random_inputs(interpreter)
        assert_same_bits(run_inference(interpreter, inputs), run_inference(reference, inputs))


@pytest.mark.parametrize(("offsets", "is_one_table"), [((3, 3, 3), True), ((3, 3, 4), False)])
def test_per_channel_constant_with_equal_values_joins_a_lookup_table(offsets, is_one_table):
    net = Net(I8)
    shifted = net.add_op(
        "SUB", [net.add_random_input(1, 6, 7, 3), net.add_constant(np.array(offsets, I8), 0.1, 0)], "Sub"
    )
    net.finish(net.add_op("TANH", [shifted], output=(I8, 1 / 128, 0)))
    [layer] = find_scheduled_layers(net, Elementwise)
    assert ([node.op for node in layer.expression.nodes] == ["load", "lookup"]) == is_one_table
    assert_matches_reference(net)
