"""The option `backends` assigns each node of a model to the first backend that supports it."""

import signal
import time

import neonlite
import numpy as np
import pytest
from neonlite.compiler.backend_registry import REGISTRY
from neonlite.compiler.cpu.backend import CpuAcc
from neonlite.graph.layers import Elementwise
from neonlite.graph.tensor import F32, I8, I32
from neonlite.layers import Activation
from support.harness import (
    assert_close,
    attach_delegate,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.models import build_small_network
from support.net import Net


class NumpySquares(neonlite.Backend):
    """The backend from the docs, which also records the shape of each run."""

    name = "NumpySquares"

    def __init__(self):
        self.run_shapes = []
        self.max_size = np.inf
        self.before_run = lambda: None

    def validate(self, node):
        if node.layer != Activation("square"):
            return "it only squares"
        return "the input is too large" if np.prod(node.inputs[0].shape) > self.max_size else ""

    def configure(self, nodes, inputs, outputs, resources):
        [source], [target] = inputs.values(), outputs.values()

        def run_square():
            self.before_run()
            self.run_shapes.append(source.shape)
            np.square(source.map(), out=target.map())

        return run_square


class LayerGraphBackend(neonlite.Backend):
    """Supports the layers for which `is_supported` is true, and compiles their graphs with the CPU backend."""

    name = "LayerGraph"
    fuses = True

    def __init__(self, is_supported):
        self.is_supported = is_supported
        self.graphs = []

    def validate_layer(self, layer):
        return "" if self.is_supported(layer) else f"it has no {type(layer).__name__}"

    def legalize(self, graph, hints):
        self.graphs.append(graph)
        return CpuAcc().legalize(graph, hints)

    def compile(self, graph, handles, hints, resources):
        return CpuAcc().compile(graph, handles, hints, resources)


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setattr(REGISTRY, "backends", neonlite.backends())


@pytest.fixture
def squares():
    backend = NumpySquares()
    neonlite.register_backend(backend)
    return backend


def build_model():
    net = Net(F32)
    x = net.add_op("ABS", [net.add_random_input(2, 5)])
    y = net.add_op("SQUARE", [net.add_op("SQUARE", [x])])
    return net.finish(net.add_op("ADD", [x, y])).to_bytes()


def assert_matches_formula(interpreter, shape):
    x = np.linspace(-2, 2, np.prod(shape), dtype=F32).reshape(shape)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
    interpreter.allocate_tensors()
    np.testing.assert_array_equal(run_inference(interpreter, [x])[0], abs(x) + np.square(x * x))


def test_a_registered_backend_runs_the_nodes_that_it_supports(squares):
    interpreter = create_delegated_interpreter(build_model(), neonlite.Delegate(backends="NumpySquares,CpuAcc"))
    for shape in [(2, 5), (3, 7), (0, 5), (2, 5)]:
        squares.run_shapes.clear()
        assert_matches_formula(interpreter, shape)
        assert squares.run_shapes == [shape] * 2


def test_a_backend_after_the_cpu_backend_gets_no_node(squares):
    assert_matches_formula(
        create_delegated_interpreter(build_model(), neonlite.Delegate(backends="CpuAcc,NumpySquares")), (2, 5)
    )
    assert squares.run_shapes == []


def test_without_a_cpu_backend_the_other_nodes_stay_with_the_host(squares):
    delegate = neonlite.Delegate(backends="NumpySquares")
    assert_matches_formula(attach_delegate(build_model(), delegate), (2, 5))
    reasons = [node.reason for node in delegate.report().nodes]
    assert reasons == ["ABS: NumpySquares: it only squares", "", "", "ADD: NumpySquares: it only squares"]
    assert len(squares.run_shapes) == 2


def test_a_shape_that_the_backend_declines_goes_to_the_cpu_backend(squares):
    squares.max_size = 10
    interpreter = create_delegated_interpreter(build_model(), neonlite.Delegate(backends="NumpySquares,CpuAcc"))
    for shape in [(4, 5), (1, 5), (6, 5), (4, 5)]:
        assert_matches_formula(interpreter, shape)
    assert squares.run_shapes == [(1, 5)] * 2


@pytest.mark.parametrize("method", ["validate", "configure"])
def test_a_backend_that_raises_is_skipped_with_a_warning(squares, method, caplog):
    setattr(squares, method, lambda *_: 1 / 0)
    assert_matches_formula(
        create_delegated_interpreter(build_model(), neonlite.Delegate(backends="NumpySquares,CpuAcc")), (2, 5)
    )
    assert any(record.levelname == "WARNING" and "ZeroDivisionError" in record.message for record in caplog.records)


@pytest.mark.internal_failure
def test_a_workload_that_raises_fails_only_that_invoke(squares):
    interpreter = create_delegated_interpreter(build_model(), neonlite.Delegate(backends="NumpySquares,CpuAcc"))
    assert_matches_formula(interpreter, (2, 5))
    squares.before_run = lambda: 1 / 0
    with pytest.raises(RuntimeError, match="backend NumpySquares has failed: ZeroDivisionError") as failure:
        interpreter.invoke()
    assert "host" not in str(failure.value)
    squares.before_run = lambda: None
    assert_matches_formula(interpreter, (2, 5))


def test_an_interrupt_during_a_workload_reaches_the_program(squares):
    interpreter = create_delegated_interpreter(build_model(), neonlite.Delegate(backends="NumpySquares,CpuAcc"))

    def send_interrupt():
        squares.before_run = lambda: None
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.05)

    assert_matches_formula(interpreter, (2, 5))
    squares.before_run = send_interrupt
    with pytest.raises(KeyboardInterrupt):
        interpreter.invoke()
        time.sleep(5)
    assert_matches_formula(interpreter, (2, 5))


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("layer_type", [Elementwise, object])
def test_a_layer_graph_backend_serves_models(dtype, layer_type):
    backend = LayerGraphBackend(lambda layer: isinstance(layer, layer_type))
    neonlite.register_backend(backend)
    net = build_small_network(dtype)
    model = net.finish(
        net.add_op("LOGISTIC", net.subgraph.outputs[:1], output=net.make_encoding(scale=1 / 256, zero_point=-128))
    ).to_bytes()
    interpreter = create_delegated_interpreter(model, neonlite.Delegate(backends="LayerGraph,CpuAcc"))
    inputs = generate_random_inputs(interpreter)
    assert_close(run_inference(interpreter, inputs), run_inference(create_delegated_interpreter(model), inputs))
    layers = [layer for graph in backend.graphs for layer in graph.layers]
    assert layers and all(isinstance(layer, layer_type) for layer in layers)


def test_a_layer_graph_backend_serves_the_graph_api():
    backend = LayerGraphBackend(lambda layer: isinstance(layer, Elementwise))
    neonlite.register_backend(backend)
    graph = neonlite.Graph()
    graph << neonlite.TensorHandle((1, 2)) << neonlite.layers.Softmax() << Activation("square") << neonlite.Output()
    assert graph.finalize(["LayerGraph", "CpuAcc"])([[3, 3]])[0].tolist() == [[0.25, 0.25]]
    assert [len(graph.layers) for graph in backend.graphs] == [1]


def test_a_shape_that_passes_around_a_backends_node_stays_compiled(squares, capfd):
    net = Net(F32)
    x = net.add_random_input(2, 5)
    shape = net.add_tensor((2,), I32)
    net.add_operator("SHAPE", [x], [shape], "Shape", outType=2)
    flat_squares = net.add_op("SQUARE", [net.add_op("RESHAPE", [x, net.add_ints([-1])])])
    model = net.finish(net.add_op("RESHAPE", [flat_squares, shape])).to_bytes()
    delegate = neonlite.Delegate(backends="NumpySquares,CpuAcc", disable_tflite_runtime_fallback=True, debug_data=True)
    interpreter = attach_delegate(model, delegate)
    for input_shape in [(2, 5), (3, 4)]:
        values = np.arange(np.prod(input_shape), dtype=F32).reshape(input_shape)
        np.testing.assert_array_equal(run_inference(interpreter, [values])[0], values**2)
    assert squares.run_shapes == [(10,), (12,)]
    assert '"data": [3, 4]' in capfd.readouterr().out


@pytest.mark.parametrize(
    ("op", "function"), [("TANH", "tanh"), ("ELU", "elu"), ("LOGISTIC", "logistic"), ("RELU", "relu"), ("ABS", "abs")]
)
def test_an_operator_equals_only_the_layer_that_computes_the_same(squares, op, function):
    matches = []

    def record_matches(node):
        matches.extend(name for name in ("tanh", "elu", "logistic", "relu", "abs") if node.layer == Activation(name))
        return "it only compares"

    squares.validate = record_matches
    net = Net(F32)
    model = net.finish(net.add_op(op, [net.add_random_input(4)])).to_bytes()
    create_delegated_interpreter(model, neonlite.Delegate(backends="NumpySquares,CpuAcc"))
    assert matches == [function]


def test_a_backend_can_read_the_fused_activation(squares):
    activations = []

    def record_activation(node):
        activations.append(node.layer.options.activation)
        return "it only reads options"

    squares.validate = record_activation
    net = Net(F32)
    x = net.add_random_input(4)
    first_sum = net.add_op("ADD", [x, x], "Add", fusedActivationFunction=1)
    model = net.finish(net.add_op("ADD", [first_sum, x], "Add")).to_bytes()
    create_delegated_interpreter(model, neonlite.Delegate(backends="NumpySquares,CpuAcc"))
    assert activations == [1, 0]
