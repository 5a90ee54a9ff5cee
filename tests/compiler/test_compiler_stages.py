"""Tests the compiler's stages directly, without a host or the delegate."""

import numpy as np
import pytest
from neonlite.compiler.cpu.codegen.linker import LinkError, ObjectFunction, link
from neonlite.compiler.cpu.codegen.llvm import compile_to_object
from neonlite.compiler.cpu.lowering import lower_schedule
from neonlite.compiler.cpu.passes.table import optimize_graph
from neonlite.compiler.cpu.pipeline import compile_graph, optimize_and_schedule
from neonlite.compiler.memory.arena import PLANNERS
from neonlite.compiler.settings import Settings
from neonlite.graph.builder import Builder
from neonlite.graph.layers import Convolution, InsertSlices
from neonlite.graph.ops import filters, reductions
from neonlite.graph.ops.filters import EpilogueSpec
from neonlite.graph.ops.functions import hard_swish, logistic
from neonlite.graph.ops.quantized import encode_real, load_real
from neonlite.graph.ops.window import Window
from neonlite.graph.tensor import F32, I8, U8, Encoding, Quantization, Tensor, make_constant
from neonlite.kernels.language import Function
from neonlite.kernels.targets import TARGETS, find_target
from neonlite.kernels.view import Buffer, View
from support.net import generate_values

RANDOM = np.random.default_rng(0)


def make_weights(dtype, *shape):
    quantization = None if dtype == F32 else Quantization((0.002,), 100 if dtype == U8 else 0)
    return make_constant(generate_values(shape, dtype, RANDOM), quantization)


def build_residual_block(dtype, channels=7):
    """Return a graph of convolution, activation, depthwise, convolution and residual add, with a mean of its input."""
    builder = Builder()
    encoding = Encoding(dtype, None if dtype == F32 else Quantization((0.05,), 3))
    epilogue = EpilogueSpec(None, encoding)
    window = Window((3, 3), (1, 1), (1, 1), is_same_padding=True)
    x = Tensor((1, 5, 5, channels), encoding)
    y = filters.build_dense(builder, x, make_weights(dtype, 11, channels), epilogue)
    y = builder.add_elementwise(encode_real(load_real(y) * logistic(load_real(y)), encoding), encoding)
    y = filters.build_depthwise(builder, y, make_weights(dtype, 11, 3, 3), window, epilogue)
    y = filters.build_dense(builder, y, make_weights(dtype, channels, 11), epilogue)
    y = builder.add_elementwise(encode_real(load_real(x) + load_real(y), encoding), encoding)
    y = builder.add_elementwise(encode_real(hard_swish(load_real(y)), encoding), encoding)
    return builder.finish([x], [y, reductions.build_sum(builder, x, [3], False, encoding, mean=True)])


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
def test_activations_and_residuals_become_epilogues(dtype):
    graph = optimize_graph(build_residual_block(dtype), Settings(find_target("portable")))
    assert [type(layer).__name__ for layer in graph.layers] == [
        "Convolution",
        "InsertSlices",
        "Depthwise",
        "Convolution",
        "Reduce",
    ]
    first_layer = graph.layers[0]
    assert isinstance(first_layer, Convolution) and isinstance(graph.layers[1], InsertSlices)
    assert (first_layer.expression.op == "lookup") == (dtype == I8)
    assert "Depthwise" in str(graph)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.machine}-{target.name}")
def test_every_target_compiles_on_any_machine(target):
    assert compile_graph(build_residual_block(U8), Settings(target)).code.size > 1000


def test_an_undefined_symbol_is_a_link_error():
    function = Function("sine", 1)
    pointer = function.parameters[0].as_pointer(F32)
    pointer[0] = pointer[0].call_intrinsic("sin")
    function.emit_return()
    with pytest.raises(LinkError, match="sinf"):
        link([ObjectFunction(compile_to_object(str(function.module), *find_target().llvm_arguments))])


@pytest.mark.parametrize("planner_name", PLANNERS)
def test_the_arena_reuses_memory_but_live_buffers_never_overlap(planner_name):
    starts = RANDOM.integers(0, 60, 100)
    lifetimes = {Buffer(int(RANDOM.integers(1, 5000))): (start, start + RANDOM.integers(0, 4)) for start in starts}
    offsets, size = PLANNERS[planner_name](lifetimes)
    for step in range(64):
        live_buffer_counts = np.zeros(size, int)
        for buffer, (first_use, last_use) in lifetimes.items():
            if first_use <= step <= last_use:
                live_buffer_counts[offsets[buffer] : offsets[buffer] + buffer.size] += 1
        assert live_buffer_counts.max() <= 1
    assert size < sum(buffer.size for buffer in lifetimes) / 4


@pytest.mark.parametrize("shape", [(2, 3, 4), (6, 4), (2, 12), (24,), (2, 1, 3, 2, 2), (3, 8), (3, 2, 4)], ids=str)
def test_a_view_is_reshaped_exactly_when_numpy_needs_no_copy(shape):
    array = np.arange(2 * 3 * 6).reshape(2, 3, 6)
    expected = array[:, :, 1:5].reshape(shape)
    view = View.from_array(array).slice_axis(2, 1, 5).try_reshape(shape)
    assert (view is not None) == np.shares_memory(expected, array)
    if view:
        np.testing.assert_array_equal(view.offset + np.tensordot(view.strides, np.indices(shape), 1), expected)


def test_measuring_program_scans_a_pad_whose_border_is_filled_during_its_producer():
    builder = Builder()
    x = Tensor((1, 5, 5, 7), Encoding(F32))
    y = builder.add_elementwise(logistic(load_real(x)))
    builder.name = "pad"
    padded = builder.pad(y, [(0, 0), (1, 1), (1, 1), (0, 0)], 1.0)
    graph = builder.finish([x], [padded])
    blocks = lower_schedule(optimize_and_schedule(graph, Settings(find_target(), measured_layers=("pad",))))
    [pad] = (group for block in blocks for group in block.groups if group.label.layer == "pad")
    assert pad.joins_previous_stage and len(pad.stages) == 2
    assert pad.stages[1] in [stage for block in blocks for stage in block.stages]
