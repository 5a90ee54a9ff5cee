"""Tests that weights and embedding tables keep the bit width that they have in the model file."""

import neonlite
import numpy as np
import pytest
from neonlite.compiler.memory import constants
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F32, I8, I32
from support.guard_pages import assert_no_out_of_bounds_access
from support.harness import (
    assert_close,
    assert_matches_reference,
    create_builtin_interpreter,
    create_delegated_interpreter,
    iter_target_interpreters,
    run_inference,
)
from support.markers import requires_litert
from support.net import Net, generate_values
from support.transformer import Transformer, add_low_bit_constant, pack_low_bit_constant

pytestmark = requires_litert
runs_on_arm = pytest.mark.kernels


@pytest.fixture(autouse=True)
def lower_weight_size_thresholds(monkeypatch):
    """Make the compiler treat these small weights as it treats those of a large model."""
    monkeypatch.setattr(constants, "MIN_SHARED_BYTES", 0)
    monkeypatch.setattr(constants, "MIN_STORED_BYTES", 2048)


def add_dequantize(net, constant):
    return net.add_op("DEQUANTIZE", [constant], output=(F32,), version=5)


def check_output_and_weight_size(net, x, real_weights, max_bits):
    """Assert that `net` computes `x @ real_weights.T` in bounds, with at most `max_bits` bits for each weight."""
    output_channels, depth = real_weights.shape
    expected = (x.astype(float) @ real_weights.T).astype(F32)
    for interpreter in iter_target_interpreters(net):
        assert_close(run_inference(interpreter, [x]), [expected], depth=depth, magnitude=8)
        partition = get_live_partitions()[-1]
        program = partition.plans[-1].executable.compiled.program
        max_weight_bytes = max(map(len, program.weights.values()), default=0)
        assert max_weight_bytes <= (output_channels + 15) * depth * max_bits // 8
    assert_no_out_of_bounds_access([partition])


ROW_COUNTS = [pytest.param(1, marks=runs_on_arm), 7, pytest.param(41, marks=runs_on_arm), 150]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize(("bits", "block_size"), [(8, 0), (4, 0), (2, 0), (4, 32), (2, 64)])
def test_dynamic_range_weights(row_count, bits, block_size):
    """Each input row is a multiple of integers that span -128 to 127, so dynamic quantization is lossless."""
    net = Transformer()
    weights, real_values = add_low_bit_constant(net, (83, 192), bits, block_size)
    x = net.random.integers(-128, 128, (row_count, 192)).astype(F32) / 32
    x[:, :2] = -4, 127 / 32
    net.add_outputs(net.add_linear(net.add_random_input(*x.shape), weights))
    scale_bits = 16 / block_size if block_size else 0  # Block scales may be stored among the weights.
    check_output_and_weight_size(net, x, real_values, bits + scale_bits)


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize(
    ("bits", "block_size", "is_asymmetric"),
    [(16, 0, False), (8, 0, False), (8, 0, True), (4, 0, True), (2, 0, False), (4, 32, False)],
)
def test_weights_read_through_dequantize(row_count, bits, block_size, is_asymmetric):
    net = Transformer()
    weights, real_values = add_low_bit_constant(net, (83, 192), bits, block_size, is_asymmetric)
    x = generate_values((row_count, 192), F32, net.random)
    net.add_outputs(net.add_linear(net.add_random_input(*x.shape), add_dequantize(net, weights)))
    check_output_and_weight_size(net, x, real_values, bits)


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(("bits", "depth", "block_size"), [(8, 67, 0), (4, 70, 0), (4, 72, 8)])
def test_unpackable_depths_in_small_and_large_models(bits, depth, block_size, is_small, monkeypatch):
    monkeypatch.setattr(constants, "MIN_SHARED_BYTES", 2**20 if is_small else 0)
    net = Transformer()
    weights, real_values = add_low_bit_constant(net, (50, depth), bits, block_size, is_asymmetric=not block_size)
    x = generate_values((3, depth), F32, net.random)
    net.add_outputs(net.add_linear(net.add_random_input(3, depth), add_dequantize(net, weights)))
    check_output_and_weight_size(net, x, real_values, max_bits=32)


def test_blockwise_quantization_matches_host():
    net = Transformer()
    weights, _ = add_low_bit_constant(net, (40, 128), 4, 32)
    model = net.finish(net.add_linear(net.add_random_input(5, 128), weights)).to_bytes()
    x = generate_values((5, 128), F32, net.random)
    [actual] = run_inference(create_delegated_interpreter(model), [x])
    [expected] = run_inference(create_builtin_interpreter(model), [x])
    assert np.abs(actual - expected).max() < 0.02 * expected.std()


@runs_on_arm
def test_int4_weights_in_an_int8_convolution():
    net = Net(I8)
    values = net.random.integers(-8, 8, (24, 3, 3, 32)).astype(I8)
    y = net.add_weighted_op(
        "CONV_2D",
        "Conv2D",
        net.add_random_input(1, 5, 5, 32, scale=0.5),
        values.shape,
        0,
        weights={"values": values},
        strideH=1,
        strideW=1,
        version=7,
    )
    pack_low_bit_constant(net, 1, 4)
    assert assert_matches_reference(net.finish(y))[0].std() > 5


def test_dequantized_weights_with_several_consumers():
    net = Transformer()
    weights, real_values = add_low_bit_constant(net, (48, 64), is_asymmetric=True)
    dequantized = add_dequantize(net, weights)
    x = net.add_random_input(48, 64)
    net.depth = 64
    net.magnitude = 8
    consumers = [net.add_linear(x, dequantized), net.add_sum(x, dequantized), net.add_matmul(x, dequantized, adjY=True)]
    outputs = assert_matches_reference(net.finish(*consumers, dequantized))
    np.testing.assert_array_equal(outputs[-1], real_values)


@pytest.mark.nothing_delegated
def test_weight_zero_points_that_the_host_ignores_are_declined():
    net = Transformer()
    weights, _ = add_low_bit_constant(net, (48, 64), is_asymmetric=True)
    net.add_outputs(net.add_linear(net.add_random_input(1, 64), weights))
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.to_bytes(), delegate)
    assert "have zero points" in delegate.report().nodes[0].reason


@pytest.mark.parametrize(
    ("bits", "block_size", "operator"),
    [(8, 0, ""), (4, 0, ""), (2, 0, ""), (4, 32, ""), (2, 32, ""), (8, 0, "EMBEDDING_LOOKUP"), (16, 0, "GATHER")],
)
def test_embedding_table_is_not_copied_into_the_cache(bits, block_size, operator, tmp_path):
    """A non-empty `operator` reads the table through a DEQUANTIZE. Otherwise EMBEDDING_LOOKUP reads it directly."""
    net = Transformer()
    indices = np.array([999, 0, 17], I32)
    table, real_values = add_low_bit_constant(net, (1000, 512), bits, block_size, is_asymmetric=bool(operator))
    inputs = [net.add_input((3,), I32), add_dequantize(net, table) if operator else table]
    if operator == "GATHER":
        net.add_outputs(net.add_op("GATHER", inputs[::-1], "Gather"))
    else:
        net.add_outputs(net.add_op("EMBEDDING_LOOKUP", inputs, output=(F32,), version=4))
    interpreter = create_delegated_interpreter(
        net.to_bytes(), neonlite.Delegate(cache_dir=tmp_path, disable_tflite_runtime_fallback=True)
    )
    np.testing.assert_array_equal(run_inference(interpreter, [indices])[0], real_values[indices])
    np.testing.assert_array_equal(
        run_inference(create_builtin_interpreter(net.to_bytes()), [indices])[0], real_values[indices]
    )
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 80_000
