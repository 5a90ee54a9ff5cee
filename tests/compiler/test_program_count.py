"""Tests that ten new sizes of any axis compile at most two programs, match the host, and have code when exported.

NEONLITE_TEST_EXAMPLES sets the number of generated models for each operator and type.
"""

import functools
import itertools
import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from neonlite.converter.operators import OPERATORS
from neonlite.converter.writer import OMITTED_INPUT, SAME
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import BOOL, F32, I8, I16
from support.control_flow import ControlFlowNet, build_keras_rnn
from support.harness import (
    assert_close,
    create_builtin_interpreter,
    generate_net_inputs,
    get_example_count,
    run_inference,
)
from support.models import build_pool_and_unpool
from support.net import TANH, Net, generate_values
from support.operator_generators import GENERATORS, SeededCase, generate_model
from support.recurrent import add_state_tensor, build_lstm
from support.resizing import (
    MAX_PROGRAMS,
    NEW_SIZES,
    SIZE_COUNT,
    assert_export_has_code,
    assert_few_programs,
    assert_resizable,
    create_interpreter,
    iter_resizings,
    needs_recent_host,
    open_input_axes,
)
from support.transformer import Transformer, add_low_bit_constant, build_nested_composite

EXAMPLE_COUNT = get_example_count(1)

pytestmark = needs_recent_host


def resize_inputs(net, inputs, shapes):
    """Return `inputs` resized to `shapes`, which maps tensor indices to shapes.

    Fixed inputs repeat their values, which keeps them in the operator's domain. The others get new random values.
    """
    return [
        np.resize(values, shapes[index])
        if index in net.feeds
        else generate_values(shapes[index], values.dtype, net.random)
        for index, values in zip(net.subgraph.inputs, inputs)
    ]


def list_input_series(net, interpreter):
    """Return `SIZE_COUNT` lists of inputs for each resizable axis of `net`."""
    partition = get_live_partitions()[-1]
    inputs = generate_net_inputs(net, interpreter)
    converter = partition.provider.create_converter()
    argument_values = ()
    if converter.spec.shape_arguments:
        run_inference(interpreter, inputs)
        argument_values = partition.get_input_signature().argument_values
    min_output_size = 2 if net.name.startswith("SELECT") else 1  # For one element the host keeps the declared shape.
    return [
        [resize_inputs(net, inputs, dict(zip(converter.spec.inputs, shapes))) for shapes in resizing]
        for resizing in iter_resizings(converter, argument_values, min_output_size)
    ]


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in GENERATORS for dtype in OPERATORS[name].types], ids=str
)
def test_resizing_an_operator_compiles_few_programs(name, dtype):
    for seed in range(EXAMPLE_COUNT):
        net = generate_model(SeededCase(name, dtype, seed))
        interpreter, delegate = create_interpreter(net)
        for series in list_input_series(net, interpreter):
            assert_few_programs(net, interpreter, delegate, series, **net.checks)


@pytest.mark.parametrize("name", GENERATORS)
def test_an_exported_operator_has_code_for_its_open_axes(name, tmp_path):
    types = OPERATORS[name].types
    for seed in range(EXAMPLE_COUNT):
        net = generate_model(SeededCase(name, types[(seed + len(name)) % len(types)], seed))
        interpreter, _ = create_interpreter(net)
        all_series = list_input_series(net, interpreter)
        if len(net.subgraph.inputs) > 1:  # Each combination of broadcast axes would need its own program.
            all_series = all_series[-1:]
        series = [generate_net_inputs(net, interpreter), *itertools.chain(*all_series)]
        open_input_axes(net, series)
        directory = tmp_path / str(seed)
        directory.mkdir()
        assert_export_has_code(net, series, directory, **net.checks)


def build_resize(name, dtype, **options):
    net = Net(dtype)
    net.depth = 131
    net.magnitude = 2
    options_name = name.title().replace("_", "")
    return net.finish(
        net.add_op(name, [net.add_random_input(1, 9, 11, 3), net.add_ints([14, 10])], options_name, **options)
    )


def build_quantized_product(dtype):
    """Return a net with a REDUCE_PROD whose factors are near 1, so that the product does not saturate."""
    net = Net(dtype)
    factors = np.array([50, 51, -49, 50], dtype) * (256 if dtype == I16 else 1)
    _, scale, zero_point = net.make_encoding(scale=0.02, zero_point=0)
    inputs = [net.add_fixed_input(factors, scale, zero_point), net.add_ints([0])]
    return net.finish(net.add_op("REDUCE_PROD", inputs, "Reducer", net.make_encoding(scale=0.04), version=2))


def build_branch():
    net = ControlFlowNet()
    condition, x = net.add_fixed_input(np.ones(1, BOOL)), net.add_random_input(4, 9)
    return net.finish(*net.add_if(condition, [x], lambda x: [net.add_sum(x, x)], lambda x: [net.add_op("NEG", [x])]))


def build_bidirectional_lstm():
    net = Net()

    def add_gate_constants(*shape):
        return [net.add_constant(generate_values(shape, F32, net.random) / 6) for _ in range(4)]

    def add_direction_operands():
        return [
            *add_gate_constants(9, 7),
            *add_gate_constants(9, 9),
            *[OMITTED_INPUT] * 3,
            *add_gate_constants(9),
            OMITTED_INPUT,
            OMITTED_INPUT,
        ]

    inputs = [net.add_random_input(4, 2, 7), *add_direction_operands(), *add_direction_operands()]
    inputs += [*(add_state_tensor(net, (2, 9), F32) for _ in range(4)), *[OMITTED_INPUT] * 9]
    fields = {"fusedActivationFunction": TANH, "timeMajor": True, "mergeOutputs": True}
    net.depth = 16
    return net.finish(net.add_op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, "BidirectionalSequenceLSTM", **fields))


def build_composite():
    net = build_nested_composite()
    main_subgraph = net.subgraph
    net.to_bytes()  # Serialization adds the decompositions, and makes the last one the current subgraph.
    net.subgraph = main_subgraph
    return net


def create_image_shape_function(channel_count):
    """Return a function from a size to the input shapes of a model that takes one image."""
    return lambda size: [(1, size, size * 5 % 23 + 2, channel_count)]


SAMPLING_OPTIONS = ({}, {"alignCorners": True}, {"halfPixelCenters": True})
# Each entry is (model builder, function from a size to input shapes, keyword arguments of `assert_resizable`).
MODELS = {
    **{
        f"{name} {dtype} {[*options]}": (
            functools.partial(build_resize, name, dtype, **options),
            create_image_shape_function(3),
            {},
        )
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for dtype in (F32, I8)
        for options in SAMPLING_OPTIONS
    },
    "int8 product": (lambda: build_quantized_product(I8), lambda size: [(size,)], {"steps": 0}),
    "int16 product": (lambda: build_quantized_product(I16), lambda size: [(size,)], {"steps": 0}),
    "float lstm": (lambda: build_lstm("float"), lambda size: [(2, size, 13)], {}),
    "int8 lstm": (lambda: build_lstm("int8", time_major=True), lambda size: [(size, 2, 13)], {"steps": 0}),
    "bidirectional lstm": (
        build_bidirectional_lstm,
        lambda size: [(size, 2, 7)],
        {"oracle": create_builtin_interpreter},
    ),
    "while": (build_keras_rnn, lambda size: [(size, 2, 8), (2, 8)], {"oracle": create_builtin_interpreter}),
    "if": (build_branch, lambda size: [(1,), (size, 9)], {"oracle": create_builtin_interpreter}),
    "composite": (build_composite, lambda size: [(size, 5), (5,)], {"oracle": create_builtin_interpreter}),
}


@pytest.mark.parametrize("name", MODELS)
def test_resizing_a_model_compiles_few_programs(name, tmp_path):
    build_model, get_shapes, checks = MODELS[name]
    net = build_model()
    inputs = generate_net_inputs(net, create_interpreter(net)[0])
    shape_maps = (dict(zip(net.subgraph.inputs, get_shapes(size))) for size in NEW_SIZES[:SIZE_COUNT])
    assert_resizable(net, [resize_inputs(net, inputs, shapes) for shapes in shape_maps], tmp_path, **checks)


def build_mediapipe_transposed_convolution(size):
    net = Net()
    x = net.add_random_input(1, size, size + 2, 6)
    inputs = [x, *net.add_weights(x, (3, 2, 2, 6), 0)]
    return net.finish(net.add_op("Convolution2DTransposeBias", inputs, custom=struct.pack("3i", 1, 2, 2)))


def build_pool_3d(name, size):
    net = Net()
    options = {"data_format": "NDHWC", "padding": "SAME", "ksize": [1, 3, 2, 2, 1], "strides": [1, 2, 2, 1, 1]}
    x = net.add_random_input(1, size, size + 2, size % 3 + 1, 5)
    return net.finish(net.add_op(name, [x], custom=bytes(flexbuffers.Dumps(options))))


def build_dynamic_range_convolution(size):
    net = Net()
    return net.finish(
        net.add_conv(net.add_random_input(1, size, size + 2, 8), 8, 5, size=3, weights={"quantized": True})
    )


def build_int4_dense(size):
    net = Transformer()
    weights, _ = add_low_bit_constant(net, (16, 64), bits=4, block=32)
    return net.finish(net.add_linear(net.add_random_input(size, 64), weights))


MODELS_WITHOUT_ORACLE = {
    "Convolution2DTransposeBias": build_mediapipe_transposed_convolution,
    "MaxPool3D": lambda size: build_pool_3d("MaxPool3D", size),
    "AveragePool3D": lambda size: build_pool_3d("AveragePool3D", size),
    "MaxUnpooling2D": lambda size: build_pool_and_unpool((1, size, size + 2, 3), (2, 3), SAME, unpools=True),
    "dynamic-range CONV_2D": build_dynamic_range_convolution,
    "int4 FULLY_CONNECTED": build_int4_dense,
}


@pytest.mark.parametrize("name", MODELS_WITHOUT_ORACLE)
def test_resizing_matches_a_model_of_that_shape(name):
    """The host lacks these operators or rounds them differently. Other tests check their static programs."""
    build_model = MODELS_WITHOUT_ORACLE[name]
    net = build_model(9)
    interpreter, delegate = create_interpreter(net)
    initial_count = delegate.report().program_count
    for step, size in enumerate(NEW_SIZES[:SIZE_COUNT]):
        static_net = build_model(size)
        inputs = [generate_values(tuple(static_net.subgraph.tensors[net.subgraph.inputs[0]].shape), F32, net.random)]
        actual = run_inference(interpreter, inputs)
        if step % 3 == 0:
            assert_close(actual, run_inference(create_interpreter(static_net)[0], inputs), depth=72, magnitude=2)
    assert delegate.report().program_count - initial_count <= MAX_PROGRAMS
