"""Tests dense layers whose weights are in the weight store: low-bit micro-kernels, streams and symbolic row counts."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.cpu.pipeline import optimize_and_schedule
from neonlite.compiler.memory import constants
from neonlite.compiler.settings import Settings
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F16, F32, I8, U8
from neonlite.kernels.targets import find_target
from support.forced_cascades import ForcedProgram
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_close,
    assert_matches_reference,
    assert_same_bits,
    attach_delegate,
    iter_target_interpreters,
    run_inference,
)
from support.inspection import convert_partitions
from support.markers import requires_litert
from support.net import Net
from support.transformer import Transformer, add_low_bit_constant, pack_low_bit_constant

pytestmark = requires_litert


@pytest.fixture(autouse=True)
def lower_weight_size_thresholds(monkeypatch):
    """Make the compiler treat these small weights as it treats those of a large model."""
    monkeypatch.setattr(constants, "MIN_SHARED_BYTES", 0)
    monkeypatch.setattr(constants, "MIN_STORED_BYTES", 2048)


def build_dense(row_count, values, bits, scales):
    """Return a dynamic-range dense layer with the integer weights `values`, and `scales` [channels, blocks]."""
    net = Transformer()
    block_count = scales.shape[1]
    block_size = values.shape[1] // block_count if block_count > 1 else 0
    weights, _ = add_low_bit_constant(net, values.shape, 8, block_size)
    tensor = net.subgraph.tensors[weights]
    net._model.buffers[tensor.buffer].data = values.ravel().view(U8)
    if block_size:
        tensor.quantization.details.scales = net.add_constant(scales)
    else:
        tensor.quantization.scale = scales[:, 0].astype(F32)
    if bits < 8:
        pack_low_bit_constant(net, weights, bits)
    return net.finish(net.add_linear(net.add_random_input(row_count, values.shape[1]), weights))


def generate_weights(random, shape, bits):
    """Return random weights of `bits` bits. The first 64 channels are constant, at the lowest or the highest value."""
    highest = 2 ** (bits - 1) - 1
    lowest = max(-highest - 1, -127)
    values = random.integers(lowest, highest + 1, shape).astype(I8)
    values[:64] = random.choice([lowest, highest], (64, 1))
    return values


def generate_rows(random, row_count, depth):
    """Return rows that dynamic quantization keeps exactly. The first two are constant at a limit of int8."""
    rows = random.integers(-128, 128, (row_count, depth)).astype(F32)
    rows[:1], rows[1:2] = -128, 127
    rows[:, :2] = -128, 127
    return rows


def multiply_exactly(rows, values, scales):
    real_weights = values * np.repeat(scales.astype(float), values.shape[1] // scales.shape[1], axis=1)
    return (rows.astype(float) @ real_weights.T).astype(F32)


@pytest.mark.kernels
@pytest.mark.parametrize("row_count", [1, 9])
@pytest.mark.parametrize(
    ("bits", "block_count"), [(8, 1), (8, 4), (4, 1), (4, 16), (4, 4), (4, 2), (2, 1), (2, 16), (2, 4), (2, 2)]
)
def test_extreme_products_are_exact(row_count, bits, block_count):
    """The scales are powers of two and every partial sum fits in 24 bits, so no float operation rounds."""
    random = np.random.default_rng(0)
    values = generate_weights(random, (139, 512), bits)
    scales = random.choice([1, 2] if bits == 8 else [-2, 1, 2, 4], (139, block_count)).astype(F16)
    if block_count == 1:
        scales = np.abs(scales)
    rows = generate_rows(random, row_count, 512)
    for interpreter in iter_target_interpreters(build_dense(row_count, values, bits, scales)):
        np.testing.assert_array_equal(run_inference(interpreter, [rows])[0], multiply_exactly(rows, values, scales))
    assert_no_out_of_bounds_access(get_live_partitions()[-1:])


@pytest.mark.kernels
@pytest.mark.parametrize("row_count", [1, 6])
@pytest.mark.parametrize(
    ("dtype", "lowest_scale", "highest_scale"), [(F16, 1e-6, 2.0), (F32, 1e-6, 2.0), (F32, 1e31, 2e31)]
)
def test_block_scales_keep_all_their_bits(row_count, dtype, lowest_scale, highest_scale):
    random = np.random.default_rng(0)
    values = generate_weights(random, (70, 96), 4)
    scales = np.geomspace(lowest_scale, highest_scale, 70)[:, None] * random.uniform(1, 2, (70, 3))
    scales = scales.astype(dtype)
    rows = generate_rows(random, row_count, 96)
    magnitudes = scales.max(axis=1).astype(F32)
    expected = multiply_exactly(rows, values, scales) / magnitudes
    for interpreter in iter_target_interpreters(build_dense(row_count, values, 4, scales)):
        assert_close([run_inference(interpreter, [rows])[0] / magnitudes], [expected])


@pytest.mark.kernels
@pytest.mark.parametrize("row_count", [1, 7])
@pytest.mark.parametrize("bits", [8, 4])
def test_int8_layer_with_a_bias_and_an_input_zero_point(row_count, bits):
    net = Net(I8)
    values = net.random.integers(-7, 8, (136, 96)).astype(I8) * (18 if bits == 8 else 1)
    source = net.add_random_input(row_count, 96, scale=0.5)
    output = net.add_weighted_op(
        "FULLY_CONNECTED", "FullyConnected", source, values.shape, 0, weights={"values": values}, version=10
    )
    if bits == 4:
        pack_low_bit_constant(net, 1, bits)
    assert assert_matches_reference(net.finish(output))[0].std() > 5


@pytest.mark.kernels
@pytest.mark.parametrize(("bits", "block_count"), [(8, 1), (4, 1), (4, 2), (2, 1)])
def test_symbolic_row_counts_cover_every_remainder(bits, block_count):
    random = np.random.default_rng(0)
    values = generate_weights(random, (75, 64), bits)
    scales = random.choice([1, 2], (75, block_count)).astype(F16)
    net = build_dense(11, values, bits, scales)
    net.subgraph.tensors[net.subgraph.inputs[0]].shapeSignature = [-1, 64]
    for interpreter in iter_target_interpreters(net):
        interpreter.reuses_library = True  # An emulated core must use one symbolic program too.
        for row_count in (11, 13, 2, 1, 3, 4, 5, 6, 7, 8, 9, 160, 256, 571):
            rows = generate_rows(random, row_count, 64)
            assert_same_bits(run_inference(interpreter, [rows]), [multiply_exactly(rows, values, scales)])


@pytest.mark.kernels
@pytest.mark.parametrize(("bits", "block_size"), [(16, 0), (4, 32)])
def test_symbolic_row_counts_with_float_activations(bits, block_size):
    """A few rows widen the weights in registers, and more rows widen them ahead."""
    net = Transformer()
    weights, real_values = add_low_bit_constant(net, (75, 64), bits, block_size)
    source = net.add_random_input(11, 64)
    net.subgraph.tensors[source].shapeSignature = [-1, 64]
    net.add_outputs(net.add_linear(source, net.add_op("DEQUANTIZE", [weights], output=(F32,), version=5)))
    for interpreter in iter_target_interpreters(net):
        interpreter.reuses_library = True
        for row_count in (11, 23, 1, 7, 300):
            rows = net.random.normal(size=(row_count, 64)).astype(F32)
            expected = (rows.astype(float) @ real_values.T).astype(F32)
            assert_close(run_inference(interpreter, [rows]), [expected], depth=64)


@pytest.mark.parametrize("band_rows", [1, 7])
def test_low_bit_layers_in_a_cascade(band_rows):
    net = Transformer()
    hidden = net.add_linear(net.add_random_input(30, 64), add_low_bit_constant(net, (96, 64), 4, 32)[0])
    net.add_outputs(net.add_linear(hidden, add_low_bit_constant(net, (72, 96), 2)[0]))
    [(graph, _interpreter)] = convert_partitions(net)
    banded, whole = ForcedProgram(graph, band_rows), ForcedProgram(graph, 0)
    assert len(banded.stages) == len(banded.cascade_stages) == 1
    assert_same_bits(banded.run(banded.create_executable(3)), whole.run(whole.create_executable(1)))


@pytest.mark.parametrize("row_count", [20, 50])
def test_int8_weights_widened_in_registers_and_ahead(row_count):
    random = np.random.default_rng(0)
    values, scales = generate_weights(random, (75, 64), 8), np.ones((75, 1), F16)
    rows = generate_rows(random, row_count, 64)
    for interpreter in iter_target_interpreters(build_dense(row_count, values, 8, scales)):
        assert_same_bits(run_inference(interpreter, [rows]), [multiply_exactly(rows, values, scales)])


def test_threads_give_the_same_bits():
    random = np.random.default_rng(0)
    values, scales = generate_weights(random, (1030, 256), 4), random.uniform(1, 2, (1030, 8)).astype(F16)
    model = build_dense(1, values, 4, scales).to_bytes()
    interpreters = [attach_delegate(model, neonlite.Delegate(number_of_threads=count)) for count in (1, 3)]
    for row_count in (1, 170):
        rows = generate_rows(random, row_count, 256)
        assert_same_bits(*(run_inference(interpreter, [rows]) for interpreter in interpreters))


@pytest.mark.parametrize(
    ("target", "bits", "expected_text"),
    [
        ("pi5", 4, "DotLowBit"),
        ("pi4", 4, "PairwiseLowBit"),
        ("pi3", 2, "PairwiseLowBit"),
        ("avx2", 2, "Avx2LowBit"),
        ("avx512-vnni", 4, "Vnni"),
        ("pi5", 8, "Dot4"),
    ],
)
def test_one_row_reads_several_streams(target, bits, expected_text):
    values = generate_weights(np.random.default_rng(0), (256, 64), bits)
    [(graph, _interpreter)] = convert_partitions(build_dense(1, values, bits, np.ones((256, 1), F16)))
    schedule = optimize_and_schedule(graph, Settings(find_target(target, allow_cross_compile=True)))
    [method] = [row["method"] for row in schedule.iter_report_rows() if row["method"].startswith("gemm")]
    assert expected_text in method
    assert "streams" in method
