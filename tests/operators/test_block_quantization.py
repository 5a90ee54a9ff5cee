"""Tests `block_shape` quantization, uint4, `quant_spec`, and products of int8 operands with a float output."""

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.compiler.memory import constants
from neonlite.delegate.execution.partition import get_live_partitions
from neonlite.graph.tensor import F16, F32, I8, I16, I32, I64
from support.block_quantization import BFLOAT16, add_blockwise_constant, build_blockwise_lookup, build_quant_spec_dense
from support.harness import (
    assert_close,
    assert_matches_reference,
    compute_rms_error,
    create_delegated_interpreter,
    create_reference_interpreter,
    generate_net_inputs,
    iter_target_interpreters,
    run_inference,
)
from support.markers import requires_litert_2_5
from support.net import Net, generate_values
from support.transformer import pack_low_bit_constant

pytestmark = requires_litert_2_5
RELU = 1
MATRIX_FORMATS = {
    "int4": {"block_shape": (1, 32)},
    "int2-centered": {"block_shape": (1, 64), "type_name": "int2", "zero_points": -0.5},
    "int2-centered-rows": {"block_shape": (1, 192), "type_name": "int2", "zero_points": -0.5},
    "uint4": {"block_shape": (1, 32), "type_name": "uint4", "zero_points": 8, "scale_type": BFLOAT16},
    "uint4-asymmetric": {"block_shape": (1, 32), "type_name": "uint4", "zero_points": "random"},
    "uint8-asymmetric-rows": {"block_shape": (1, 500), "type_name": "uint8", "zero_points": "random"},
    "int8-ragged-tiles": {"block_shape": (16, 128), "type_name": "int8", "scale_type": F32},
    "int4-odd-blocks": {"block_shape": (3, 50), "zero_points": "random"},
    "int4-shared-scales": {"block_shape": (1, 32), "zero_points": "random", "shared_axes": (0, 1)},
    "int16": {"block_shape": (1, 32), "type_name": "int16", "scale_type": F32},
}
for_each_format = pytest.mark.parametrize("matrix_format", MATRIX_FORMATS.values(), ids=MATRIX_FORMATS)


def add_dense(net, inputs, output, version, **fields):
    return net.add_op("FULLY_CONNECTED", inputs, "FullyConnected", output, version=version, **fields)


def get_decline_reason(net):
    delegate = neonlite.Delegate()
    create_delegated_interpreter(net.to_bytes(), delegate)
    return delegate.report().nodes[0].reason


def assert_float16_matches_reference(net):
    """Assert that the float16 output is within one unit in the last place of its largest value."""
    reference = create_reference_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    [expected] = run_inference(reference, inputs)
    for interpreter in iter_target_interpreters(net):
        [actual] = run_inference(interpreter, inputs)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=np.spacing(np.abs(expected).max()), strict=True)


@for_each_format
def test_dynamic_range_dense_is_as_accurate_as_the_host(matrix_format):
    net = Net()
    x = net.add_random_input(30, 192)
    weights, real_weights = add_blockwise_constant(net, (83, 192), **matrix_format)
    bias = generate_values(83, F32, net.random)
    net.add_outputs(add_dense(net, [x, weights, net.add_constant(bias)], (F32,), 17, fusedActivationFunction=RELU))
    inputs = [generate_values((30, 192), F32, net.random)]
    exact = np.maximum(inputs[0] @ real_weights.T + bias, 0)
    host_error = compute_rms_error(run_inference(create_reference_interpreter(net.to_bytes()), inputs)[0], exact)
    assert host_error < 0.02 * exact.std()
    for interpreter in iter_target_interpreters(net):
        assert compute_rms_error(run_inference(interpreter, inputs)[0], exact) <= host_error


@pytest.mark.parametrize("output_type", [I8, F32], ids=str)
@for_each_format
def test_dense_with_an_int8_input(matrix_format, output_type):
    net = Net(I8)
    net.depth = 192
    x = net.add_random_input(2, 3, 192, scale=0.02)
    weights, _ = add_blockwise_constant(net, (83, 192), **matrix_format)
    if output_type == I8:
        bias = net.add_constant(generate_values(83, I32, net.random), net.random.uniform(1e-3, 2e-3, 83))
    else:
        bias = net.add_random_constant(83, dtype=F32)
    output, version = net.make_encoding(output_type), 16 if output_type == I8 else 18
    y = add_dense(net, [x, weights, bias], output, version, keepNumDims=True, fusedActivationFunction=RELU)
    assert assert_matches_reference(net.finish(y))[0].std() > 0.5


@for_each_format
def test_dense_with_dequantized_weights(matrix_format):
    net = Net()
    net.depth = 192
    weights, _ = add_blockwise_constant(net, (83, 192), **matrix_format)
    dequantized = net.add_op("DEQUANTIZE", [weights], output=(F32,), version=10)
    assert_matches_reference(net.finish(add_dense(net, [net.add_random_input(3, 192), dequantized], (F32,), 6)))


@pytest.mark.kernels
@pytest.mark.parametrize("input_type", [F32, I8], ids=str)
@pytest.mark.parametrize(("format_name", "bits"), [("int4", 4), ("uint4-asymmetric", 4), ("int2-centered", 2)])
def test_weights_stay_compressed(format_name, bits, input_type, monkeypatch):
    """The input is a multiple of integers that span -128 to 127, so dynamic quantization is lossless."""
    monkeypatch.setattr(constants, "MIN_SHARED_BYTES", 0)
    monkeypatch.setattr(constants, "MIN_STORED_BYTES", 2048)
    net = Net(input_type)
    weights, real_weights = add_blockwise_constant(net, (96, 192), **MATRIX_FORMATS[format_name])
    x = net.add_random_input(1, 192, scale=1 / 32, zero_point=0)
    net.add_outputs(add_dense(net, [x, weights], (F32,), 17 if input_type == F32 else 18))
    stored = generate_values((1, 192), I8, net.random)
    stored[:, :2] = -128, 127
    real_input = stored.astype(F32) / 32
    for interpreter in iter_target_interpreters(net):
        actual = run_inference(interpreter, [stored if input_type == I8 else real_input])
        assert_close(actual, [(real_input @ real_weights.T).astype(F32)], depth=192)
        program = get_live_partitions()[-1].plans[-1].executable.compiled.program
        assert real_weights.size * bits // 8 <= max(map(len, program.weights.values())) < real_weights.size * bits // 5


@pytest.mark.parametrize(("transpose_x", "transpose_y"), [(False, False), (True, True)])
@pytest.mark.parametrize("batch_shape", [(), (1, 1), (2,)], ids=str)
@pytest.mark.parametrize(("format_name", "output_type"), [("int4", I8), ("uint4-asymmetric", F32)], ids=str)
def test_batch_matmul_with_blockwise_weights(format_name, output_type, batch_shape, transpose_x, transpose_y):
    net = Net(I8)
    net.depth = 96
    x = net.add_random_input(2, *((96, 5) if transpose_x else (5, 96)), scale=0.02)
    shape, block_shape = ((21, 96), (2, 32)) if transpose_y else ((96, 21), (32, 2))
    matrix_format = MATRIX_FORMATS[format_name] | {"block_shape": (*[1] * len(batch_shape), *block_shape)}
    weights, _ = add_blockwise_constant(net, (*batch_shape, *shape), **matrix_format)
    fields = {"adjX": transpose_x, "adjY": transpose_y, "version": 5 if output_type == I8 else 6}
    y = net.add_op("BATCH_MATMUL", [x, weights], "BatchMatMul", net.make_encoding(output_type), **fields)
    assert_matches_reference(net.finish(y))


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
def test_int8_batch_matmul_with_a_float_output(is_constant, transpose_y):
    net = Net(I8)
    add_operand = net.add_random_constant if is_constant else net.add_random_input
    operands = [net.add_random_input(2, 5, 24), add_operand(2, 24, 24, scale=0.01, zero_point=9)]
    assert_matches_reference(
        net.finish(net.add_op("BATCH_MATMUL", operands, "BatchMatMul", (F32,), adjY=transpose_y, version=6))
    )


@pytest.mark.parametrize("output_type", [F32, F16], ids=str)
@pytest.mark.parametrize(("bits", "per_channel"), [(8, True), (8, False), (4, True), (2, True)])
def test_int8_dense_with_a_float_output(bits, per_channel, output_type):
    net = Net(I8)
    x = net.add_random_input(3, 64, scale=2 / 2**bits)
    values = net.random.integers(1 - 2 ** (bits - 1), 2 ** (bits - 1), (19, 64)).astype(I8)
    weights, _ = net.add_weights(x, values.shape, 0, values, per_channel=per_channel)
    if bits < 8:
        pack_low_bit_constant(net, weights, bits)
    bias = net.add_random_constant(19, dtype=output_type)
    net.add_outputs(add_dense(net, [x, weights, bias], (output_type,), 18, fusedActivationFunction=RELU))
    if output_type == F16:
        assert_float16_matches_reference(net)
    else:
        assert_matches_reference(net)


def test_blockwise_dense_with_float16_activations():
    """The input is a multiple of integers that span -128 to 127, so asymmetric quantization is lossless."""
    net = Net(F16)
    values = generate_values((3, 192), I8, net.random).astype(F16) / 32
    values[:, :2] = -4, 127 / 32
    weights, _ = add_blockwise_constant(net, (83, 192), (1, 32))
    inputs = [net.add_fixed_input(values), weights, net.add_random_constant(83)]
    assert_float16_matches_reference(net.finish(add_dense(net, inputs, (F16,), 17, asymmetricQuantizeInputs=True)))


@pytest.mark.parametrize(
    ("shape", "table_format"),
    [
        *(((83, 192), matrix_format) for matrix_format in MATRIX_FORMATS.values()),
        ((83, 5), {"block_shape": (1, 2), "type_name": "uint4"}),
        ((83, 6, 16), {"block_shape": (2, 4, 8), "zero_points": "random"}),
        ((83, 6, 16), {"block_shape": (1, 1, 16), "type_name": "int2", "zero_points": -0.5}),
    ],
)
def test_embedding_lookup_and_dequantize_are_exact(shape, table_format):
    net = Net()
    table, _ = add_blockwise_constant(net, shape, **table_format)
    indices = net.add_fixed_input(np.array([82, 0, 17], I32))
    rows = net.add_op("EMBEDDING_LOOKUP", [indices, table], output=(F32,), version=6)
    dequantized = net.add_op("DEQUANTIZE", [table], output=(F32,), version=10)
    gathered = net.add_op("GATHER", [dequantized, indices], "Gather")
    assert_matches_reference(net.finish(rows, gathered, dequantized), steps=0)


@pytest.mark.parametrize("shape", [(3, 5), (40, 64)])
@pytest.mark.parametrize("per_channel", [False, True])
def test_dequantize_of_uint4(per_channel, shape):
    net = Net()
    scales = net.random.uniform(0.1, 0.2, shape[0] if per_channel else 1)
    table = net.add_constant(net.random.integers(0, 16, shape).astype(I8), scales, 5)
    net.subgraph.tensors[pack_low_bit_constant(net, table, 4)].type = schema.TensorType.UINT4
    dequantized = net.add_op("DEQUANTIZE", [table], output=(F32,), version=8)
    rows = net.add_op("GATHER", [dequantized, net.add_fixed_input(np.array([2, 0], I32))], "Gather")
    net.depth = shape[1]
    assert_matches_reference(net.finish(rows, add_dense(net, [rows, dequantized], (F32,), 6)))


@pytest.mark.parametrize("output_type", [I8, I16, I32, I64, F32], ids=str)
@pytest.mark.parametrize(("type_name", "bits"), [("INT2", 2), ("INT4", 4), ("UINT4", 4)])
def test_cast_of_packed_constants(type_name, bits, output_type):
    net = Net()
    constant = pack_low_bit_constant(net, net.add_constant(np.arange(17, dtype=I8)), bits)
    net.subgraph.tensors[constant].type = getattr(schema.TensorType, type_name)
    values = net.add_op("CAST", [constant], output=(output_type,), version=10)
    joined = net.add_op("CONCATENATION", [values, net.add_input((2,), output_type)], "Concatenation")
    assert_matches_reference(net.finish(joined), steps=0)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "dilation"), [("cint2_fp32_int4_e8m0_drq", 0.5), ("int2_fp32_int4_e8m0_drq", 0)])
def test_quant_spec_rounds_activations_as_the_host_does(name, dilation):
    net = build_quant_spec_dense(name, dilation)
    x = generate_values((5, 128), F32, net.random)
    x[1] = 0
    # The largest magnitude of each block lies at a boundary between two scales, or just above it.
    x[2:4] = x[2:4].clip(-0.1, 0.1)
    x[2:4, ::32] = np.float32(7 + dilation) / 64 * (1 + np.arange(8, dtype=F32).reshape(2, 4) * np.float32(2**-23))
    assert_matches_reference(net, [x])


@pytest.mark.nothing_delegated
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"name": "int3"}, "the quant_spec 'int3' is not supported"),
        ({"dilation": -7.0}, "act_dilation must be finite and non-negative, got -7.0"),
        ({"version": 14}, "it has a quant_spec, but a version below 15"),
    ],
)
def test_unknown_quant_spec_is_declined(settings, reason):
    assert reason in get_decline_reason(build_quant_spec_dense(**settings))


@pytest.mark.nothing_delegated
def test_scales_that_do_not_fit_the_blocks_are_declined():
    net = Net()
    weights, _ = add_blockwise_constant(net, (8, 64), (1, 32))
    net.subgraph.tensors[weights].quantization.details.blockShape = [1, 16]
    net.add_outputs(add_dense(net, [net.add_random_input(1, 64), weights], (F32,), 17))
    assert "has shape [8, 2], but 't0' has [8, 4] blocks" in get_decline_reason(net)


def test_cache_key_covers_block_shape_and_quant_spec(tmp_path):
    """The models of each pair differ only in that field."""
    nets = [build_blockwise_lookup((1, 32)), build_blockwise_lookup((1, 48))]
    nets += [build_quant_spec_dense(dilation=0.0), build_quant_spec_dense(dilation=3.0)]
    interpreters = [create_delegated_interpreter(net.to_bytes(), neonlite.Delegate(cache_dir=tmp_path)) for net in nets]
    for net, interpreter in zip(nets, interpreters):
        reference = create_reference_interpreter(net.to_bytes())
        inputs = generate_net_inputs(net, reference)
        assert_close(run_inference(interpreter, inputs), run_inference(reference, inputs), depth=128)
