"""Tests that the builder's graph is device-neutral, and that legalization rewrites it for the CPU kernels."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.legalize import legalize_graph
from neonlite.compiler.cpu.legalize.pools import legalize_pool
from neonlite.compiler.cpu.passes.table import optimize_graph
from neonlite.compiler.settings import Settings
from neonlite.graph.builder import Builder
from neonlite.graph.control_flow import Loop
from neonlite.graph.evaluate import evaluate
from neonlite.graph.expression import FUNCTION_OPS, load, load_constant, make_reproducible
from neonlite.graph.layers import Computation, Convolution, Depthwise, Pool, TransposedConvolution
from neonlite.graph.ops import filters, functions, reductions
from neonlite.graph.ops.loops import LoopBody
from neonlite.graph.ops.quantized import UNBOUNDED
from neonlite.graph.ops.window import Window
from neonlite.graph.sizes import is_symbolic
from neonlite.graph.tensor import BOOL, F32, I8, I16, Encoding, Quantization, Tensor, UnsupportedError, make_constant
from neonlite.graph.verifier import iter_violations
from neonlite.kernels.targets import find_target
from support.harness import assert_close, create_delegated_interpreter, create_reference_interpreter, run_inference
from support.net import Net, generate_values

FLOAT = Encoding(F32)
WINDOW = Window((3, 3), (1, 1), (1, 1), is_same_padding=True)
DILATED_WINDOW = Window((3, 3), (1, 1), (12, 12), is_same_padding=True)
STRIDED_WINDOW = Window((3, 3), (2, 2), (1, 1), is_same_padding=True)


def create_weights(*shape):
    return make_constant(np.ones(shape, I8), Quantization(0.01))


def create_epilogue(source):
    return filters.EpilogueSpec(None, source.encoding)


WINDOW_OPERATORS = {
    "convolution": lambda builder, source: filters.build_convolution(
        builder, source, create_weights(4, 3, 3, 8), WINDOW, create_epilogue(source)
    ),
    "dilated convolution": lambda builder, source: filters.build_convolution(
        builder, source, create_weights(4, 3, 3, 8), DILATED_WINDOW, create_epilogue(source)
    ),
    "depthwise with a multiplier": lambda builder, source: filters.build_depthwise(
        builder, source, create_weights(16, 3, 3), WINDOW, create_epilogue(source)
    ),
    "transposed convolution": lambda builder, source: filters.build_transposed_convolution(
        builder, source, create_weights(4, 3, 3, 8), STRIDED_WINDOW, (40, 40), create_epilogue(source)
    ),
    "pool": lambda builder, source: reductions.build_average_pool(builder, source, WINDOW, source.encoding, UNBOUNDED),
}

SIZE_LIMIT_OPERATORS = WINDOW_OPERATORS | {
    "strided depthwise with a multiplier": lambda builder, source: filters.build_depthwise(
        builder, source, create_weights(32, 3, 3), STRIDED_WINDOW, create_epilogue(source)
    ),
    "transposed convolution": lambda builder, source: filters.build_transposed_convolution(
        builder, source, create_weights(1, 3, 3, 8), WINDOW, source.shape[1:-1], create_epilogue(source)
    ),
}


def list_ops(graph):
    return [node.op for layer in graph.layers if isinstance(layer, Computation) for node in layer.expression.nodes]


@pytest.mark.parametrize("encoding", [FLOAT, Encoding(I8, Quantization(0.1, 3)), Encoding(I16, Quantization(0.1))])
@pytest.mark.parametrize("operator", WINDOW_OPERATORS)
def test_a_window_operator_is_one_padded_layer_until_legalization(operator, encoding):
    builder = Builder()
    source = Tensor((1, 20, 20, 8), encoding)
    graph = builder.finish([source], [WINDOW_OPERATORS[operator](builder, source)])
    [layer] = graph.layers
    assert layer.input is source
    assert layer.padding

    legalized = legalize_graph(graph)
    assert not [*iter_violations(graph), *iter_violations(legalized)]
    assert legalized.outputs == graph.outputs
    assert not any(isinstance(layer, Pool | TransposedConvolution) for layer in legalized.layers)
    assert not any(layer.padding for layer in legalized.layers if isinstance(layer, Convolution | Depthwise))
    assert legalize_graph(legalized) is legalized


def test_a_function_in_a_loop_body_is_one_operation_until_the_passes_expand_it():
    builder = Builder()
    source = Tensor((4,), FLOAT)
    body = LoopBody(builder)
    next_state = body.builder.add_elementwise(functions.tanh(load(body.add_state(source))))
    graph = builder.finish([source], body.finish_counted_loop(3, [next_state]))
    assert list_ops(graph.layers[0].body) == ["load", "tanh"]
    assert FUNCTION_OPS.isdisjoint(list_ops(optimize_graph(graph, Settings(find_target())).layers[0].body))


@pytest.mark.parametrize("kind", ["counted", "while"])
@pytest.mark.parametrize(("input_dtype", "weight_dtype"), [(F32, I8), (I16, I8), (I16, I16)], ids=str)
def test_runtime_weights_are_prepared_outside_a_loop(input_dtype, weight_dtype, kind):
    builder = Builder()
    source = Tensor((4, 8), FLOAT if input_dtype == F32 else Encoding(I16, Quantization(0.1, 3)))
    weights = Tensor((8, 8), Encoding(weight_dtype, Quantization(0.01)))
    condition = Tensor((), Encoding(BOOL))
    body = LoopBody(builder)
    next_state = filters.build_dense(body.builder, body.add_state(source), weights, create_epilogue(source))
    if kind == "counted":
        outputs = body.finish_counted_loop(3, [next_state])
    else:
        outputs = body.finish_while_loop(condition, condition, [next_state])
    graph = legalize_graph(builder.finish([source, weights, condition], outputs))
    assert not list(iter_violations(graph))

    *branches, loop = (layer for layer in graph.layers if isinstance(layer, Loop))
    varying = set(loop.body.inputs) - set(loop.captured)
    for layer in loop.body.layers:
        assert layer.output in loop.body.outputs or not varying.isdisjoint(layer.inputs)
        varying.add(layer.output)
    # A WHILE loop may have no iteration, so its hoisted layers are in a branch.
    assert [branch.kind for branch in branches] == (["if"] if kind == "while" else [])
    assert all(branch.body.is_legalized for branch in branches)
    assert any(weights in layer.inputs for layer in (branches[0].body if branches else graph).layers)


@pytest.mark.parametrize("encoding", [FLOAT, Encoding(I16, Quantization(0.1, 3))])
@pytest.mark.parametrize("operator", SIZE_LIMIT_OPERATORS)
def test_the_builder_checks_the_size_limits_of_the_legalized_form(operator, encoding, monkeypatch):
    monkeypatch.setattr("neonlite.graph.tensor.MAX_ELEMENTS", 10_000)
    monkeypatch.setattr("neonlite.graph.tensor.MAX_EXTENT", 150)
    rejected_count = 0
    for height in range(1, 700):
        builder = Builder()
        source = Tensor((1, height, 2, 8), encoding)
        try:
            output = SIZE_LIMIT_OPERATORS[operator](builder, source)
        except UnsupportedError:
            rejected_count += 1
        else:
            legalize_graph(builder.finish([source], [output]))
    assert 0 < rejected_count < 699


@pytest.mark.falls_back
@pytest.mark.parametrize("declared_height", [4, 40])
def test_a_size_limit_of_the_legalized_form_affects_only_its_node(declared_height, monkeypatch):
    monkeypatch.setattr("neonlite.graph.tensor.MAX_ELEMENTS", 10_000)
    net = Net()
    source = net.add_op("ABS", [net.add_random_input(1, declared_height, 20, 2)])
    model = net.finish(net.add_op("NEG", [net.add_depthwise(source, 2, multiplier=8, stride=4)])).to_bytes()
    delegate = neonlite.Delegate(cache_dir="")
    interpreter = create_delegated_interpreter(model, delegate)
    inputs = [generate_values((1, 40, 20, 2), F32, net.random)]
    expected = run_inference(create_reference_interpreter(model), inputs)
    assert_close(run_inference(interpreter, inputs), expected, depth=net.depth, magnitude=net.magnitude)
    nodes = delegate.report().nodes
    assert [node.delegated for node in nodes] == [True, False, True]
    assert "has over 10000 elements" in nodes[1].reason


def test_a_static_program_is_used_if_legalization_fails_for_symbolic_sizes(monkeypatch):
    def legalize_static_pool(builder, layer):
        if is_symbolic(*layer.input.shape):
            raise TypeError("the test allows no symbolic sizes")
        return legalize_pool(builder, layer)

    monkeypatch.setattr("neonlite.compiler.cpu.legalize.legalize_pool", legalize_static_pool)
    net = Net()
    model = net.finish(net.add_pool("MAX_POOL_2D", net.add_random_input(1, 6, 6, 4), 3)).to_bytes()
    interpreter = create_delegated_interpreter(
        model, neonlite.Delegate(cache_dir="", disable_tflite_runtime_fallback=True)
    )
    inputs = [generate_values((1, 9, 6, 4), F32, net.random)]
    assert_close(run_inference(interpreter, inputs), run_inference(create_reference_interpreter(model), inputs))


@pytest.mark.parametrize("is_reproducible", [False, True])
@pytest.mark.parametrize("op", sorted(FUNCTION_OPS))
def test_a_function_folds_to_the_value_of_its_legalized_form(op, is_reproducible):
    def apply_function(operand):
        operand_count = 2 if op in ("power", "remainder", "atan2") else 1
        value = getattr(functions, op)(*[operand, operand * 0.3][:operand_count])
        return make_reproducible(value) if is_reproducible else value

    builder = Builder()
    values = np.linspace(-9, 9, 101, dtype=F32)
    source = Tensor(values.shape, FLOAT)
    graph = builder.finish([source], [builder.add_elementwise(apply_function(load(source)))])
    legalized = optimize_graph(graph, Settings(find_target("portable")))
    assert FUNCTION_OPS.isdisjoint(list_ops(legalized))
    if is_reproducible:
        assert {"multiply_add", "reciprocal"}.isdisjoint(list_ops(legalized))
    expected = evaluate(legalized.layers[0].expression.substitute_loads({source: load_constant(values, F32)}))
    folded = builder.add_elementwise(apply_function(load_constant(values, F32)))
    np.testing.assert_array_equal(folded.values, expected)
