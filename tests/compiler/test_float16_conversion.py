"""Tests which layers and tensors the float16 pass converts, and the results of the converted graphs."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.passes.table import optimize_graph
from neonlite.compiler.cpu.pipeline import lower_and_plan_memory, optimize_and_schedule
from neonlite.compiler.settings import Settings, TunedChoices
from neonlite.graph.layers import Computation, ConvolutionBase, Elementwise, Reduce
from neonlite.graph.tensor import F16, F32
from neonlite.graph.verifier import iter_violations
from neonlite.kernels.cpu.copies import Transpose
from neonlite.kernels.targets import BOARDS
from support.harness import (
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.inspection import convert_partitions
from support.net import Net

CHANNELS = 11
"""One register of float16 and a tail."""
SHAPE = (1, 5, 6, CHANNELS)


def add_conv(net, x):
    return net.add_conv(x, CHANNELS, CHANNELS)


def add_silu(net, x):
    return net.add_op("MUL", [x, net.add_op("LOGISTIC", [x])], "Mul")


def add_mean(net, x, *axes):
    return net.add_op("MEAN", [x, net.add_ints(axes)], "Reducer", keepDims=True)


def add_squeeze_and_excitation(net, x):
    return net.add_op("MUL", [x, net.add_op("LOGISTIC", [add_conv(net, add_mean(net, x, 1, 2))])], "Mul")


def add_layer_normalization(net, x):
    centered = net.add_op("SUB", [x, add_mean(net, x, 3)], "Sub")
    factor = net.add_op("RSQRT", [add_mean(net, net.add_op("SQUARE", [centered]), 3)])
    return net.add_op("MUL", [centered, factor], "Mul")


def add_concatenation(net, x):
    return net.add_op("CONCATENATION", [x, add_silu(net, add_conv(net, x))], "Concatenation", axis=1)


BLOCKS = {
    **{name: lambda net, x, name=name: net.add_op(name, [x]) for name in ("LOGISTIC", "TANH", "ELU", "HARD_SWISH")},
    "exp": lambda net, x: net.add_op("EXP", [net.add_op("TANH", [x])]),
    "silu": add_silu,
    "gelu": lambda net, x: net.add_op("GELU", [x], "Gelu"),
    "gelu approximation": lambda net, x: net.add_op("GELU", [x], "Gelu", approximate=True),
    "prelu": lambda net, x: net.add_op("PRELU", [x, net.add_random_constant(CHANNELS)]),
    "division": lambda net, x: net.add_op("DIV", [x, net.add_constant(np.float32([6]))], "Div"),
    "residual": lambda net, x: net.add_op("ADD", [x, add_silu(net, add_conv(net, x))], "Add"),
    "max pool": lambda net, x: net.add_pool("MAX_POOL_2D", add_silu(net, x), 3),
    "average pool": lambda net, x: net.add_pool("AVERAGE_POOL_2D", add_silu(net, x), 3),
    "nearest": lambda net, x: net.add_op("RESIZE_NEAREST_NEIGHBOR", [x, net.add_ints([9, 7])], "ResizeNearestNeighbor"),
    "bilinear": lambda net, x: net.add_op("RESIZE_BILINEAR", [x, net.add_ints([9, 7])], "ResizeBilinear"),
    "concatenation": add_concatenation,
    "squeeze and excitation": add_squeeze_and_excitation,
}
FLOAT32_BLOCKS = {
    "softmax": lambda net, x: net.add_op("SOFTMAX", [x], "Softmax", beta=1),
    "layer normalization": add_layer_normalization,
}


def build_block_between_convolutions(add_block):
    net = Net()
    return net.finish(net.add_depthwise(add_block(net, add_conv(net, net.add_random_input(*SHAPE))), CHANNELS))


def convert_net(net, half_precision=True, **settings):
    """Return the layers of `net` after the passes for a Pi 5."""
    [(graph, _interpreter)] = convert_partitions(net)
    graph = optimize_graph(graph, Settings(BOARDS["pi5"], half_precision=half_precision, **settings))
    assert not list(iter_violations(graph))
    return graph.layers


def list_float32_ops(layer):
    return [node.op for node in layer.expression.nodes if node.dtype == F32] if isinstance(layer, Computation) else []


def list_convolution_dtypes(layers):
    return [layer.input.dtype for layer in layers if isinstance(layer, ConvolutionBase)]


def assert_float16_matches_reference(net):
    delegate = neonlite.Delegate(reduce_fp32_to_fp16=True, disable_tflite_runtime_fallback=True)
    interpreter = create_delegated_interpreter(net.to_bytes(), delegate)
    inputs = generate_random_inputs(interpreter)
    expected_arrays = run_inference(create_reference_interpreter(net.to_bytes()), inputs)
    for actual, expected in zip(run_inference(interpreter, inputs), expected_arrays, strict=True):
        # Each of a few layers rounds several times. A smaller error would mean that the net ran in float32.
        assert 2**-16 < abs(actual - expected).max() / abs(expected).max() < 2**-8


@pytest.mark.parametrize("block", BLOCKS)
def test_layers_between_convolutions_use_only_float16(block):
    _narrowing, *layers, last_convolution = convert_net(build_block_between_convolutions(BLOCKS[block]))
    assert last_convolution.input.dtype == F16
    for layer in layers:
        assert layer.output.dtype == F16
        if isinstance(layer, Reduce) and layer.combine == "add":
            assert layer.term.dtype == F32
        else:
            assert not list_float32_ops(layer)


@pytest.mark.parametrize("block", FLOAT32_BLOCKS)
def test_softmax_and_normalization_compute_in_float32(block):
    layers = convert_net(build_block_between_convolutions(FLOAT32_BLOCKS[block]))
    last_sum = [layer for layer in layers if isinstance(layer, Reduce)][-1]
    assert last_sum.term.dtype == last_sum.output.dtype == F32
    [scaling] = [layer for layer in layers if last_sum.output in layer.inputs]
    assert "multiply" in list_float32_ops(scaling) and scaling.output.dtype == F16


@pytest.mark.kernels
@pytest.mark.usefixtures("float16_target")
@pytest.mark.parametrize("block", BLOCKS | FLOAT32_BLOCKS)
def test_block_matches_the_reference(block):
    assert_float16_matches_reference(build_block_between_convolutions((BLOCKS | FLOAT32_BLOCKS)[block]))


def test_a_residual_stream_that_only_normalizations_read_stays_in_float32():
    net = Net()
    stream = add_conv(net, net.add_random_input(*SHAPE))
    for _ in range(2):
        stream = net.add_op("ADD", [stream, add_conv(net, add_layer_normalization(net, stream))], "Add")
    layers = convert_net(net.finish(add_layer_normalization(net, stream)))
    assert list_convolution_dtypes(layers) == [F16] * 3
    assert [layer.output.dtype for layer in layers if isinstance(layer, ConvolutionBase)] == [F16, F32, F32]


@pytest.mark.parametrize("name", ["EXP", "LOGISTIC"])
def test_a_function_that_decodes_an_output_stays_in_float32(name):
    net = Net()
    _, convolution = convert_net(net.finish(net.add_op(name, [add_conv(net, net.add_random_input(*SHAPE))])))
    assert [node.op for node in convolution.expression.nodes if node.dtype == F16] == ["result"]


def test_other_readers_of_an_input_or_an_output_keep_its_precision():
    net = Net()
    x = net.add_random_input(*SHAPE)
    negated = net.add_op("NEG", [net.add_pool("MAX_POOL_2D", x, 3)])
    layers = convert_net(net.finish(negated, add_conv(net, x), add_conv(net, negated)))
    assert list_convolution_dtypes(layers) == [F16, F16]
    assert [layer.term.dtype for layer in layers if isinstance(layer, Reduce)] in ([F32], [F32, F32])


@pytest.mark.parametrize("constant", [1e6, 1e-6])
def test_a_constant_beyond_the_range_of_float16_is_applied_in_float32(constant):
    net = build_block_between_convolutions(
        lambda net, x: net.add_op("MUL", [x, net.add_constant(np.float32([constant]))], "Mul")
    )
    assert "multiply" in list_float32_ops(convert_net(net)[1])


def build_chain():
    """Return a net of three convolutions with SiLU, and the tensor names of their sums and of their activations."""
    net = Net()
    sums, activations = [], [net.add_random_input(*SHAPE)]
    for _ in range(3):
        sums.append(add_conv(net, activations[-1]))
        activations.append(add_silu(net, sums[-1]))
    return net.finish(activations[-1]), [f"t{index}" for index in sums], [f"t{index}" for index in activations[1:]]


def test_a_tuning_file_selects_only_its_convolutions_and_their_epilogues():
    net, sum_names, _ = build_chain()
    layers = convert_net(net, half_precision=False, tuned=TunedChoices(float16=(sum_names[1],)))
    assert list_convolution_dtypes(layers) == [F32, F16, F32]
    assert [list_float32_ops(layer) == ["cast"] for layer in layers] == [False, True, False]


def test_float32_layers_exempt_a_layer_and_the_convolution_that_reads_it():
    net, _, activation_names = build_chain()
    assert list_convolution_dtypes(convert_net(net, float32_layers=(activation_names[0],))) == [F32, F32, F16]


@pytest.mark.kernels
@pytest.mark.usefixtures("float16_target")
@pytest.mark.parametrize("channel_count", [3, CHANNELS])
def test_a_channels_first_input_is_transposed_and_narrowed_in_one_pass(channel_count):
    net = Net()
    image = net.add_op("TRANSPOSE", [net.add_random_input(1, channel_count, 5, 19), net.add_ints([0, 2, 3, 1])])
    net.finish(net.add_conv(image, channel_count, 8, size=3))
    [(graph, _interpreter)] = convert_partitions(net)
    lowered = lower_and_plan_memory(optimize_and_schedule(graph, Settings(BOARDS["pi5"], half_precision=True)))
    assert sum(isinstance(layer, Elementwise) for layer in lowered.graph.layers) == 1
    kernels = [launch.kernel for block in lowered.blocks for stage in block.stages for launch in stage]
    operands = {kernel.operands[:2] for kernel in kernels if isinstance(kernel, Transpose)}
    assert operands == {(("output", F16), ("input", F32))}
    assert_float16_matches_reference(net)


@pytest.mark.usefixtures("float16_target")
def test_a_logistic_that_underflows_everywhere_is_repeated_in_float32():
    net = Net()
    logits = net.add_op("SUB", [add_conv(net, net.add_random_input(*SHAPE)), net.add_constant(np.float32([40]))], "Sub")
    gate = net.add_op("LOGISTIC", [logits])
    model = net.finish(net.add_dense(gate, CHANNELS, CHANNELS, bias=False)).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(reduce_fp32_to_fp16=True))
    inputs = generate_random_inputs(interpreter)
    [actual], [expected] = (
        run_inference(interpreter, inputs),
        run_inference(create_reference_interpreter(model), inputs),
    )
    assert abs(actual - expected).max() < 1e-4 * abs(expected).max()
