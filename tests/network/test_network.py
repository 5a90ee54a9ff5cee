"""Tests the graph API: building, validating, finalizing and running networks, with hints and custom backends."""

import logging
import os

import neonlite
import numpy as np
import pytest
from neonlite import Graph, Hints, MemoryPool, Output, Quantization, Source, TensorHandle
from neonlite.compiler.backend_registry import REGISTRY
from neonlite.compiler.cpu.backend import CpuAcc
from neonlite.compiler.passes.scaling import fold_scaling
from neonlite.graph.builder import Builder
from neonlite.graph.tensor import F32, I8
from neonlite.kernels.targets import find_target
from neonlite.layers import (
    Activation,
    BatchNormalization,
    Concatenate,
    Convolution,
    DepthwiseConvolution,
    Elementwise,
    Pad,
    Slice,
    Softmax,
    Split,
)
from support.harness import TARGETS, assert_close, assert_same_bits
from support.net import generate_values

RANDOM = np.random.default_rng(0)
INPUT = generate_values((1, 11, 10, 8), F32, RANDOM)
WEIGHTS = generate_values((8, 3, 3, 8), F32, RANDOM) / 16
DEPTHWISE_WEIGHTS = generate_values((8, 3, 3), F32, RANDOM)


def build_graph(*items, shape=INPUT.shape, hints=None):
    """Return a graph that streams an input of `shape` through `items`, which are layers or hints."""
    graph = Graph(hints)
    for item in (TensorHandle(shape), *items, Output()):
        graph << item
    return graph


@pytest.fixture
def finalize_with_log(caplog):
    """Return a function that finalizes a graph, and returns the network and the log line of each workload."""

    def finalize(graph, *backends):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "neonlite"):
            network = graph.finalize(backends or ["CpuAcc"])
        return network, [line for line in caplog.messages if "workload" in line]

    return finalize


def parse_target(log_line):
    return log_line.split(":")[0]


def parse_method(log_line):
    return log_line.split(": ")[2].split(",")[0]


def test_stream_with_branches_matches_explicit_calls():
    stream = Graph()
    stream << TensorHandle(INPUT.shape) << Activation("relu")
    left, right = stream.branch() << Convolution(WEIGHTS, padding=1), stream.branch() << Activation("square")
    stream << [left, right] << Concatenate() << Split([3, 13]) << Output()

    explicit = Graph()
    x = explicit.add(Activation("relu"), explicit.input(TensorHandle(INPUT.shape)))
    concatenated = explicit.add(
        Concatenate(), explicit.add(Convolution(WEIGHTS, padding=1), x), explicit.add(Activation("square"), x)
    )
    for part in explicit.add(Split([3, 13]), concatenated):
        explicit.output(part)

    assert str(stream) == str(explicit)
    results = stream.finalize()(INPUT)
    assert_same_bits(results, explicit.finalize()(INPUT))
    np.testing.assert_array_equal(results[1][..., 5:], INPUT.clip(0) ** 2)


def test_sub_tensors_and_padded_frames_are_read_and_written_in_place(finalize_with_log):
    frame = TensorHandle((1, 4, 5, 2), strides=(256, 64, 8, 4), import_from=Source.NUMPY)
    parent = TensorHandle((1, 2, 3, 1))
    graph = Graph()
    target = parent.sub_tensor((1, 2, 3, 2), (0, 0, 0, 1), extend_parent=True)
    graph << frame.sub_tensor((1, 2, 3, 2), (0, 1, 2, 0)) << Activation("square") << Output(target)
    network, log_lines = finalize_with_log(graph)
    with pytest.raises(ValueError, match="input 0 has no memory"):
        network.run()
    for rows in generate_values((2, 1, 4, 8, 2), F32, RANDOM):
        frame.import_memory(rows[:, :, :5])
        network.run()
        np.testing.assert_array_equal(parent.map(), np.pad(rows[:, 1:3, 2:5] ** 2, [(0, 0)] * 3 + [(1, 0)]))
    assert len(log_lines) == 1


def test_an_output_may_not_be_read_only_or_overlap_an_input():
    source, target = (TensorHandle((4,), import_from=Source.ANY) for _ in range(2))
    graph = Graph()
    memory = np.zeros(6, F32)
    network = (graph << source << Activation("abs") << Output(target)).graph.finalize()
    with pytest.raises(neonlite.MemoryImportError, match="read-only"):
        target.import_memory(bytes(16))
    source.import_memory(memory[:4])
    target.import_memory(memory[2:])
    with pytest.raises(ValueError, match="overlaps"):
        network.run()


def test_convolution_is_fused_with_padding_normalization_and_activation(finalize_with_log):
    statistics = RANDOM.uniform(0.5, 2, (4, 8))
    padding = Pad([(0, 0), (1, 1), (1, 1), (0, 0)])
    graph = build_graph(
        Activation("abs"), padding, Convolution(WEIGHTS), BatchNormalization(*statistics), Activation("relu")
    )
    graph << Softmax()
    network, log_lines = finalize_with_log(graph)
    reference, reference_log_lines = finalize_with_log(graph, "CpuRef")
    assert [parse_method(line) for line in log_lines] == ["elementwise", "fill or copy", "direct"]
    assert len(reference_log_lines) == 5
    assert all(line.startswith("portable") for line in reference_log_lines)
    assert_close(network(INPUT), reference(INPUT), depth=72)


def test_batch_normalization_is_folded_into_the_weights():
    graph = build_graph(DepthwiseConvolution(DEPTHWISE_WEIGHTS), BatchNormalization(1.0, 4.0, epsilon=0))
    builder = Builder()
    graph_input = graph.nodes[0].inputs[0]
    tensors = {graph_input: graph_input.to_tensor()}
    for node in graph.nodes:
        outputs = node.build(builder, tensors)
        tensors.update(zip(node.outputs, outputs))
    [layer] = fold_scaling(builder.finish([tensors[graph_input]], outputs)).layers
    np.testing.assert_array_equal(layer.weights.values, DEPTHWISE_WEIGHTS / 2)
    assert layer.expression.op == "result"
    assert set(layer.bias.values) == {-0.5}


def test_layer_overwrites_a_dead_input(finalize_with_log):
    network, log_lines = finalize_with_log(build_graph(Activation("abs"), Softmax(), Activation("tanh"), Softmax()))
    assert any(line.endswith(", in place") for line in log_lines)
    assert network.working_bytes < 1.25 * INPUT.nbytes


def test_concatenate_split_and_slice_copy_only_to_requantize(finalize_with_log):
    def count_copies(second_scale):
        graph = Graph()
        graph << TensorHandle(INPUT.shape, I8, quantization=Quantization(0.1))
        branches = [
            graph.branch() << Activation("relu", quantization=Quantization(scale)) for scale in (0.1, second_scale)
        ]
        branches[1].branch() << Activation("abs") << Output()
        (
            graph
            << branches
            << Concatenate()
            << Slice([0, 1], [1, 9])
            << Split(2, axis=1)
            << Elementwise("add")
            << Output()
        )
        _, log_lines = finalize_with_log(graph)
        return len(log_lines) - 4  # The three activations and the addition are not copies.

    assert count_copies(0.1) == 0
    assert count_copies(0.2) == 1


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("hints", "method"),
    [
        (Hints(convolution="direct"), "direct"),
        (Hints(convolution="gemm"), "gemm"),
        (Hints(convolution="winograd"), "winograd 2x2"),
        (Hints(convolution="winograd", fast_math=True), "winograd 4x4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hint_selects_the_convolution_method(hints, method, finalize_with_log):
    layer = Convolution(WEIGHTS, np.arange(8.0), padding="same")
    network, log_lines = finalize_with_log(build_graph(layer, Activation("relu"), hints=hints))
    assert f": {method}, " in log_lines[-1]
    # The tolerance grows with the square root of the depth, and fast math may lose three more bits.
    depth_factor = 8**2 if hints.fast_math else 1
    assert_close(
        network(INPUT), build_graph(layer, Activation("relu")).finalize(["CpuRef"])(INPUT), depth=72 * depth_factor
    )


def test_hints_apply_to_one_layer_or_to_those_streamed_after_them(finalize_with_log):
    graph = Graph(Hints(depthwise="generic"))
    graph << TensorHandle(INPUT.shape) << DepthwiseConvolution(DEPTHWISE_WEIGHTS)
    y = graph.add(
        DepthwiseConvolution(DEPTHWISE_WEIGHTS), *graph.tensors, hints=Hints(depthwise="3x3", target="portable")
    )
    (
        graph
        << y
        << DepthwiseConvolution(DEPTHWISE_WEIGHTS)
        << Hints(depthwise="3x3")
        << DepthwiseConvolution(DEPTHWISE_WEIGHTS)
        << Output()
    )
    network, log_lines = finalize_with_log(graph)
    best_target = find_target().name
    expected = [
        (best_target, "reduction"),
        ("portable", "unrolled depthwise"),
        (best_target, "reduction"),
        (best_target, "unrolled depthwise"),
    ]
    assert [(parse_target(line), parse_method(line)) for line in log_lines] == expected
    assert_close(
        network(INPUT), build_graph(*[DepthwiseConvolution(DEPTHWISE_WEIGHTS)] * 4).finalize()(INPUT), depth=36
    )


def test_thread_hint_starts_workers_and_gives_identical_output():
    x = generate_values((1, 128, 128, 8), F32, RANDOM)
    expected = build_graph(Convolution(WEIGHTS), shape=x.shape).finalize()(x)
    earlier_threads = set(os.listdir("/proc/self/task"))
    network = build_graph(Hints(threads=3), Convolution(WEIGHTS), shape=x.shape).finalize()
    assert len(set(os.listdir("/proc/self/task")) - earlier_threads) == 2
    assert_same_bits(network(x), expected)


@pytest.mark.parametrize(
    ("layer", "hints", "reason"),
    [
        (
            Convolution(WEIGHTS, stride=2),
            Hints(convolution="winograd"),
            "Winograd's method cannot apply: it needs a 3x3 window with no stride",
        ),
        (Convolution(WEIGHTS[..., :4], groups=2), Hints(convolution="gemm"), "cannot apply to a grouped"),
        (DepthwiseConvolution(DEPTHWISE_WEIGHTS[:, :2]), Hints(depthwise="3x3"), "cannot apply to a window of 2x3"),
        (Convolution(WEIGHTS), Hints(convolution="fft"), "'fft' is not one of"),
        (Convolution(WEIGHTS), Hints(target="z80"), "CpuAcc: target 'z80' is unknown"),
        (Convolution(WEIGHTS[..., :5]), None, "has 8 channels, but the weights and groups take 5"),
        (Convolution(WEIGHTS, dilation=9), None, "the window does not fit"),
        (Convolution(WEIGHTS, np.zeros(3)), None, "must be 8 values"),
        (Activation("rellu"), None, "'rellu' is not one of"),
        (Elementwise("add"), None, "it takes 2 inputs, not 1"),
        (Split(3), None, "do not split into"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_gives_the_reason_before_anything_is_compiled(layer, hints, reason, monkeypatch):
    monkeypatch.setattr(CpuAcc, "compile", None)
    support = neonlite.is_layer_supported(layer, TensorHandle(INPUT.shape), hints=hints)
    assert not support
    assert reason in support.reason
    assert neonlite.is_layer_supported(Softmax(), TensorHandle(INPUT.shape))
    graph = build_graph(layer, hints=hints)
    [message] = graph.validate()
    assert message.startswith(f"{type(layer).__name__}0: ")
    assert reason in message
    with pytest.raises(ValueError, match="not valid"):
        graph.finalize()


def test_graph_prints_as_text_and_as_dot_with_escaped_names():
    graph = Graph()
    graph.output(graph.add(Activation("relu"), graph.input(TensorHandle((2,)), "x"), name='a"] <b> \\N &lt;\n'))
    assert str(graph).startswith("x = input float32[2] NHWC\n")
    assert 'n0 [shape=box, label="a\\"] <b> \\\\N &amp;lt; \\nActivation"];' in graph.to_dot()
    assert 'in1 -> n0 [label="float32[2]"];' in graph.to_dot()


class NumpySquares(neonlite.Backend):
    """A third-party backend that supports only the square activation."""

    name = "NumpySquares"

    def validate(self, node):
        return "" if node.layer == Activation("square") else "it only squares"

    def configure(self, nodes, inputs, outputs, resources):
        [source], [target] = inputs.values(), outputs.values()
        return lambda: np.square(source.map(), out=target.map())


class Unavailable(NumpySquares):
    name = "Unavailable"

    def is_available(self):
        return False


@pytest.fixture
def third_party_backends(monkeypatch):
    monkeypatch.setattr(REGISTRY, "backends", neonlite.backends())
    neonlite.register_backend(NumpySquares())
    neonlite.register_backend(Unavailable())


@pytest.mark.parametrize("memory_plan", ["offsets", "buffers"])
def test_third_party_backend_runs_the_layers_that_it_supports(third_party_backends, finalize_with_log, memory_plan):
    graph = Graph()
    graph << TensorHandle(INPUT.shape) << Activation("linear", 2) << Activation("square") << Split(2)
    halves = [graph.branch() << half << Activation("square") for half in graph.tensors]
    graph << halves[::-1] << Concatenate() << Activation("square") << Activation("sqrt") << Output()
    backend_names = ["Unavailable", "NumpySquares", "CpuAcc"]
    _, log_lines = finalize_with_log(graph, *backend_names)
    assert [line.startswith("NumpySquares") for line in log_lines] == [False, True, True, True, True, False]
    network = graph.finalize(backend_names, memory_plan=memory_plan)
    assert network.handle(halves[0].tensors[0]).coordinates == (0, 0, 0, 4)
    assert_close(network(INPUT), [np.roll(2 * INPUT, 4, -1) ** 4])
    assert network.working_bytes == 2 * INPUT.nbytes
    assert (
        graph.validate(backend_names[:2])[0]
        == "Activation0: Unavailable: it cannot run on this machine; NumpySquares: it only squares"
    )
    with pytest.raises(ValueError, match="not yet registered"):
        neonlite.register_backend(Unavailable())


def test_shared_pool_has_the_size_of_the_largest_network():
    pool = MemoryPool()
    large_input = generate_values((1, 40, 40, 8), F32, RANDOM)
    graphs = [build_graph(Convolution(WEIGHTS), Convolution(WEIGHTS), shape=x.shape) for x in (INPUT, large_input)]
    networks = [graph.finalize(pool=pool) for graph in graphs]
    for _ in range(2):
        for network, graph, x in zip(networks, graphs, (INPUT, large_input)):
            assert_same_bits(network(x), graph.finalize()(x))
    assert len(pool.memory) == networks[1].working_bytes


def test_profile_lists_layers_and_kernels_and_computes_the_output():
    network = build_graph(Convolution(WEIGHTS), Activation("relu"), Softmax()).finalize()
    expected = network(INPUT)
    network.outputs[0].map()[...] = 0
    profile = network.profile()
    assert list(profile.layers) == ["Activation1", "Softmax2"]
    assert {timing.kernel for timing in profile.kernels} == {"Convolution", "Map"}
    assert "'Activation1' (direct)" in str(profile)
    assert_same_bits([network.outputs[0].copy_to()], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_quantized_network_is_bit_identical_on_both_backends(target):
    weights = TensorHandle(WEIGHTS.shape, I8, quantization=Quantization(np.linspace(1e-3, 2e-3, 8))).allocate()
    weights.copy_from(generate_values(WEIGHTS.shape, I8, RANDOM))

    def build_network(backend, hints=None):
        graph = Graph(hints)
        graph << TensorHandle(INPUT.shape, I8, quantization=Quantization(0.05, 3))
        graph << [graph, graph.branch() << Convolution(weights, padding=1) << Activation("swish")] << Elementwise("add")
        return (graph << Softmax() << Output()).graph.finalize([backend])

    x = generate_values(INPUT.shape, I8, RANDOM)
    assert_same_bits(build_network("CpuAcc", Hints(target=target))(x), build_network("CpuRef")(x))
