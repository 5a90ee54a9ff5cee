"""Tests how the inputs of dynamic-range layers are quantized: their extremes, and the shortcuts to their range."""

import numpy as np
import pytest
from neonlite.compiler.cpu.passes.coarse_activations import GATES
from neonlite.converter.writer import RELU
from neonlite.graph.evaluate import evaluate
from neonlite.graph.expression import load_constant
from neonlite.graph.layers import Convolution, Elementwise, Reduce
from neonlite.graph.ops import functions
from neonlite.graph.tensor import F32
from support.harness import (
    assert_same_bits,
    compute_rms_error,
    create_builtin_interpreter,
    create_delegated_interpreter,
    create_reference_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.inspection import find_scheduled_layers, schedule_net
from support.models import dequantize_constants
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels
QUANTIZED = {"quantized": True}


def assert_near_float_result(net, inputs):
    """Assert that each batch of the output has the error of 8-bit inputs, wherever the float result is a number."""
    results = [run_inference(interpreter, inputs)[0] for interpreter in iter_target_interpreters(net)]
    [expected] = run_inference(create_reference_interpreter(dequantize_constants(net)), inputs)
    for actual in results:
        for actual_batch, expected_batch in zip(actual, expected):
            is_number = ~np.isnan(expected_batch)
            error = compute_rms_error(actual_batch[is_number], expected_batch[is_number])
            assert error < 0.02 * expected_batch[is_number].std()


def list_combines(net):
    return [layer.combine for layer in find_scheduled_layers(net, Reduce)]


@pytest.mark.parametrize(("length", "step"), [(1, 1), (3, 1), (16, 1), (37, 1), (5, 2)])
def test_extremes_are_found_at_every_index(length, step):
    net = Net()
    x = net.add_random_input(2 * length, length * step)
    bounds = ([0, 0], [2 * length, length * step], [1, step])
    x = net.add_op("STRIDED_SLICE", [x, *map(net.add_ints, bounds)], "StridedSlice")
    net.add_outputs(net.add_dense(x, length, 9, weights=QUANTIZED))
    assert list_combines(net) == ["extremes"]
    rows = generate_values((2 * length, length * step), F32, net.random)
    rows[:, ::step] += 100 * np.concatenate([np.eye(length), -np.eye(length)])
    assert_near_float_result(net, [rows])


def test_maximum_that_rounds_to_128_saturates():
    net = Net()
    net.add_outputs(net.add_dense(net.add_random_input(4, 20), 20, 9, weights=QUANTIZED))
    rows = np.zeros((4, 20), F32)
    rows[:, 0] = [-1.5, -3.5, -99.5, -127.5]
    rows[:, 1] = rows[:, 0] + 255
    assert_near_float_result(net, [rows])


def test_image_range_ignores_nan_and_thread_count():
    net = Net()
    net.add_outputs(net.add_conv(net.add_random_input(2, 33, 35, 17), 17, 9, size=3, weights=QUANTIZED))
    assert list_combines(net) == ["extremes", "maximum"]
    images = generate_values((2, 33, 35, 17), F32, net.random) * np.array([1, 50], F32).reshape(2, 1, 1, 1)
    images[0, 5, 5, 5] = np.nan
    interpreters = [create_delegated_interpreter(net.to_bytes(), num_threads=count) for count in (1, 3)]
    assert_same_bits(*(run_inference(interpreter, [images]) for interpreter in interpreters))
    assert_near_float_result(net, [images])


@pytest.mark.parametrize("size", [5, 33])
def test_input_from_relu_needs_no_minimum(size):
    net = Net()
    x = net.add_conv(net.add_random_input(2, size, size, 3), 3, 17, activation=RELU)
    net.add_outputs(net.add_conv(x, 17, 9, size=3, weights=QUANTIZED))
    assert set(list_combines(net)) == {"maximum"}
    assert_near_float_result(net, [generate_values((2, size, size, 3), F32, net.random)])


@pytest.mark.parametrize(("source_size", "convolution_count"), [(3, 2), (9, 1)])
def test_only_upsampled_slice_is_quantized_before_its_resize(source_size, convolution_count):
    net = Net()
    shapes = [(2, source_size, source_size, 16), (2, 6, 6, 9)]
    source, skipped = (net.add_random_input(*shape) for shape in shapes)
    resized = net.add_op("RESIZE_NEAREST_NEIGHBOR", [source, net.add_ints([6, 6])], "ResizeNearestNeighbor")
    x = net.add_op("CONCATENATION", [resized, skipped], "Concatenation", axis=3)
    net.add_outputs(net.add_conv(x, 25, 9, weights=QUANTIZED))
    assert len(find_scheduled_layers(net, Convolution)) == convolution_count
    inputs = [generate_values(shape, F32, net.random) for shape in shapes]
    inputs[0][0] -= 6
    inputs[1][1] += 6
    if source_size > 6:  # Downsampling skips this pixel.
        inputs[0][:, 2, 2] = 1e4
    assert_near_float_result(net, inputs)


def test_large_concatenation_takes_its_range_from_its_slices():
    net = Net()
    image = net.add_random_input(1, 64, 64, 3)
    slices = [net.add_conv(image, 3, channel_count) for channel_count in (16, 17)]
    x = net.add_op("CONCATENATION", slices, "Concatenation", axis=3)
    net.add_outputs(net.add_conv(x, 33, 9, weights=QUANTIZED))
    layers = schedule_net(net).graph.layers
    extremes_indices = [index for index, layer in enumerate(layers) if getattr(layer, "combine", "") == "extremes"]
    assert [type(layers[index - 1]) for index in extremes_indices] == [Convolution, Convolution]
    assert isinstance(layers[-2], Elementwise) and layers[-2].output is layers[-1].input
    assert_near_float_result(net, [generate_values((1, 64, 64, 3), F32, net.random)])


ACTIVATIONS = {
    "silu": lambda net, x: net.add_op("MUL", [x, net.add_op("LOGISTIC", [x])], "Mul"),
    "gelu": lambda net, x: net.add_op("GELU", [x], "Gelu"),
    "gelu_approximation": lambda net, x: net.add_op("GELU", [x], "Gelu", approximate=True),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_gate_has_its_stated_error(name):
    values = np.concatenate([np.linspace(-20, 20, 4001), [-1e-9, 1e-9, -1e30, 1e30]]).astype(F32)
    x = load_constant(values, F32)
    errors = np.abs(evaluate(GATES[name].apply(x)) - evaluate(getattr(functions, name)(x)))
    assert (errors <= 2.5e-4 * np.minimum(np.abs(values), 1)).all()


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_approximated_only_if_it_is_quantized_again(name, has_residual):
    net = Net()
    hidden = ACTIVATIONS[name](net, net.add_dense(net.add_random_input(3, 50, 40), 40, 40, weights=QUANTIZED))
    output = ACTIVATIONS[name](net, net.add_dense(hidden, 40, 40, weights=QUANTIZED))
    net.add_outputs(net.add_op("ADD", [output, hidden], "Add") if has_residual else output)
    first_coefficient = repr(float(F32.type(GATES[name].coefficients[0])))
    are_approximated = [
        any(node.params == (first_coefficient,) for node in layer.expression.nodes)
        for layer in find_scheduled_layers(net, Convolution)
    ]
    assert are_approximated == [not has_residual, False]
    if not has_residual:
        inputs = [generate_values((3, 50, 40), F32, net.random)]
        [host_output] = run_inference(create_builtin_interpreter(net.to_bytes()), inputs)
        results = [run_inference(interpreter, inputs)[0] for interpreter in iter_target_interpreters(net)]
        [exact] = run_inference(create_reference_interpreter(dequantize_constants(net)), inputs)
        assert all(compute_rms_error(actual, exact) <= compute_rms_error(host_output, exact) for actual in results)
