"""Channels that underflow float16 stay in float32 if constants amplify them, and only then."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.passes.table import optimize_graph
from neonlite.compiler.settings import Settings
from neonlite.graph.layers import ConvolutionBase
from neonlite.graph.tensor import F16, F32
from neonlite.kernels.targets import BOARDS
from support.harness import (
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import convert_partitions
from support.net import Net, build_window_fields

CHANNELS = 16
SHAPE = (1, 4, 4, CHANNELS)
SCALES = np.tile(np.float32([1e-6, 1e-3]), CHANNELS // 2)
"""Only half of the channels underflow, and no weight that restores them needs to exceed `MAX_WEIGHT`."""
GAINS = 1e-3 / SCALES


def add_conv(net, x, output_scales=1, input_scales=1, input_count=CHANNELS):
    """Add a 1x1 convolution with a zero bias, whose weights are scaled for each output and each input channel."""
    weights = net.random.standard_normal((CHANNELS, 1, 1, input_count)) / 4
    weights *= np.reshape(output_scales, (-1, 1, 1, 1)) * input_scales
    operands = [x, net.add_constant(weights.astype(F32)), net.add_constant(np.zeros(CHANNELS, F32))]
    return net.add_op("CONV_2D", operands, "Conv2D", **build_window_fields())


def add_depthwise(net, x, scales):
    weights = net.random.standard_normal((1, 3, 3, CHANNELS)) * scales / 3
    operands = [x, net.add_constant(weights.astype(F32)), net.add_constant(np.zeros(CHANNELS, F32))]
    return net.add_op("DEPTHWISE_CONV_2D", operands, "DepthwiseConv2D", **build_window_fields(depthMultiplier=1))


def add_pool_and_multiplier(net, x):
    return net.add_op("MUL", [net.add_pool("MAX_POOL_2D", x, 2), net.add_constant(GAINS)], "Mul")


def add_concatenation_and_conv(net, x):
    joined = net.add_op("CONCATENATION", [x, net.add_op("RELU", [x])], "Concatenation", axis=3)
    return add_conv(net, joined, input_scales=np.tile(GAINS, 2), input_count=2 * CHANNELS)


def add_slice_and_conv(net, x):
    part = net.add_op("SLICE", [x, net.add_ints([0, 0, 0, 3]), net.add_ints([-1, -1, -1, 8])])
    return add_conv(net, part, input_scales=GAINS[3:11], input_count=8)


AMPLIFIERS = {
    "convolution": lambda net, x: add_conv(net, net.add_op("RELU", [x]), input_scales=GAINS),
    "grouped": lambda net, x: add_conv(net, x, input_scales=GAINS[:8], input_count=8),
    "depthwise": lambda net, x: add_depthwise(net, x, GAINS),
    "after depthwise": lambda net, x: add_conv(net, add_depthwise(net, x, 1), input_scales=GAINS),
    "multiplier": add_pool_and_multiplier,
    "concatenation": add_concatenation_and_conv,
    "slice": add_slice_and_conv,
}


def list_convolution_dtypes(net):
    [(graph, _interpreter)] = convert_partitions(net)
    layers = optimize_graph(graph, Settings(BOARDS["pi5"], half_precision=True)).layers
    return [layer.input.dtype for layer in layers if isinstance(layer, ConvolutionBase)]


def build_scaled_channels(add_consumer):
    """Return a net whose second convolution scales its channels by `SCALES`, and is followed by `add_consumer`."""
    net = Net()
    return net.finish(add_consumer(net, add_conv(net, add_conv(net, net.add_random_input(*SHAPE)), SCALES)))


@pytest.mark.parametrize("amplifier", AMPLIFIERS)
def test_layers_from_a_tiny_channel_to_its_amplifier_use_float32(amplifier):
    first_dtype, *other_dtypes = list_convolution_dtypes(build_scaled_channels(AMPLIFIERS[amplifier]))
    assert first_dtype == F16 and set(other_dtypes) == {F32}


@pytest.mark.usefixtures("float16_target")
@pytest.mark.parametrize("amplifier", ["convolution", "multiplier"])
def test_amplified_channels_match_the_reference(amplifier):
    model = build_scaled_channels(AMPLIFIERS[amplifier]).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(reduce_fp32_to_fp16=True))
    inputs = generate_random_inputs(interpreter)
    [actual] = run_inference(interpreter, inputs)
    [expected] = run_inference(create_reference_interpreter(model), inputs)
    assert 2**-16 < abs(actual - expected).max() / abs(expected).max() < 2**-8


def test_tiny_channels_that_are_not_amplified_use_float16():
    net = build_scaled_channels(lambda net, x: add_conv(net, add_depthwise(net, x, 4)))
    assert list_convolution_dtypes(net) == [F16] * 4


def test_large_weights_for_zero_channels_use_float16():
    net = Net()
    pruned = add_conv(net, net.add_random_input(*SHAPE), np.arange(CHANNELS) % 2)
    assert list_convolution_dtypes(net.finish(add_conv(net, pruned, input_scales=GAINS))) == [F16, F16]


def test_a_huge_weight_reads_an_input_of_the_model_in_float32():
    net = Net()
    scaled = add_conv(net, net.add_random_input(*SHAPE), input_scales=GAINS * 30)
    assert list_convolution_dtypes(net.finish(add_conv(net, scaled))) == [F32, F16]
