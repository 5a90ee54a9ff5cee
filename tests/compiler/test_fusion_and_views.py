"""Tests graphs of several operators: fusion, strided views and constant folding."""

import neonlite
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.writer import VALID
from neonlite.graph.tensor import F16, F32, I8, U8
from support.harness import (
    TYPES,
    assert_matches_reference,
    assert_same_bits,
    create_delegated_interpreter,
    generate_random_inputs,
    run_inference,
)
from support.models import add_residual_block
from support.net import Net, generate_values

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


@parametrize_dtype
def test_residual_block(dtype):
    net = Net(dtype)
    assert_matches_reference(net.finish(add_residual_block(net)), steps=1 if dtype == F32 else 3)


@parametrize_dtype
def test_fused_and_unfused_outputs_are_bit_identical(dtype):
    fused_net, unfused_net = Net(dtype), Net(dtype)
    fused_net.add_outputs(add_residual_block(fused_net))
    output = add_residual_block(unfused_net)
    # Making every intermediate tensor an output prevents fusion.
    unfused_net.add_outputs(output, *(operator.outputs[0] for operator in unfused_net.subgraph.operators[:-1]))
    interpreter = create_delegated_interpreter(fused_net.to_bytes())
    inputs = generate_random_inputs(interpreter)
    actual = run_inference(interpreter, inputs)
    expected = run_inference(create_delegated_interpreter(unfused_net.to_bytes()), inputs)[:1]
    assert_same_bits(actual, expected)


@parametrize_dtype
def test_producers_write_into_nested_pads_and_concatenations(dtype):
    net = Net(dtype)
    x = net.add_random_input(2, 5, 6, 4)
    left, right = net.add_conv(x, 4, 1), net.add_conv(x, 4, 6)
    concatenated = net.add_op(
        "CONCATENATION", [left, right, net.add_pool("MAX_POOL_2D", right, 3)], "Concatenation", axis=3
    )
    padded = net.add_op("PAD", [concatenated, net.add_ints([[0, 0], [1, 0], [0, 2], [0, 3]])], "Pad")
    flat = net.add_op("RESHAPE", [right, net.add_ints([2, -1])])
    outputs = [
        net.add_depthwise(padded, 16),
        net.add_conv(padded, 16, 3, size=2, padding=VALID),
        net.add_dense(flat, 180, 2),
        left,
    ]
    assert_matches_reference(net.finish(*outputs), steps=1 if dtype == F32 else 2)


def test_reshape_between_two_strided_views():
    net = Net()
    y = net.add_op("RELU", [net.add_random_input(4, 6)])
    outputs = [
        net.add_op("PAD", [net.add_op("RESHAPE", [y, net.add_ints([3, 8])]), net.add_ints([[0, 0], [1, 1]])], "Pad"),
        net.add_op("PAD", [y, net.add_ints([[0, 0], [2, 0]])], "Pad"),
    ]
    assert_matches_reference(net.finish(*outputs), steps=0)


def test_long_chain_of_elementwise_operators():
    net = Net()
    y = net.add_random_input(50)
    for _ in range(150):
        y = net.add_op("ADD", [y, net.add_random_constant(50)], "Add")
    assert_matches_reference(net.finish(y), steps=0)


def test_transpose_as_both_matmul_operands():
    net = Net()
    x = net.add_op("TRANSPOSE", [net.add_random_input(1, 4, 4, 2), net.add_ints([0, 3, 1, 2])])
    net.depth = 4
    assert_matches_reference(net.finish(net.add_op("BATCH_MATMUL", [x, x], "BatchMatMul")))


def test_transpose_with_unit_dimensions():
    net = Net()
    assert_matches_reference(
        net.finish(net.add_op("TRANSPOSE", [net.add_random_input(2, 2, 1, 1), net.add_ints([0, 2, 3, 1])])), steps=0
    )


def test_comparison_with_lower_rank_constant():
    net = Net()
    y = net.add_op("GREATER", [net.add_random_input(1, 4, 6, 3), net.add_random_constant()], output=(bool,))
    assert_matches_reference(net.finish(y), steps=0)


def test_strided_slice_of_integers_to_a_scalar():
    net = Net(np.int32)
    inputs = [net.add_random_input(4), net.add_ints([2]), net.add_ints([3]), net.add_ints([1])]
    assert_matches_reference(net.finish(net.add_op("STRIDED_SLICE", inputs, "StridedSlice", shrinkAxisMask=1)), steps=0)


def add_fully_connected(net, weights):
    net.depth = 8
    return net.add_op(
        "FULLY_CONNECTED", [net.add_random_input(3, 8), weights, net.add_random_constant(4)], "FullyConnected"
    )


def add_dequantize(net, source):
    result = net.add_tensor((4, 8), F32)
    net.add_operator("DEQUANTIZE", [source], [result], version=3)
    return result


@pytest.mark.parametrize("weight_dtype", [F16, I8, U8], ids=str)
def test_dequantize_of_constant_weights_is_folded(weight_dtype):
    net = Net()
    assert_matches_reference(
        net.finish(add_fully_connected(net, add_dequantize(net, net.add_random_constant(4, 8, dtype=weight_dtype))))
    )


def test_folded_weights_are_still_written_if_they_are_an_output():
    net = Net()
    weights = add_dequantize(net, net.add_random_constant(4, 8, dtype=F16))
    assert_matches_reference(net.finish(add_fully_connected(net, weights), weights))


def test_dequantize_is_declined_if_a_host_node_reads_it():
    net = Net()
    weights = add_dequantize(net, net.add_random_constant(4, 8, dtype=F16))
    assert_matches_reference(
        net.finish(add_fully_connected(net, weights), net.add_op("ZEROS_LIKE", [weights])),
        declined=["DEQUANTIZE", "ZEROS_LIKE"],
    )


@pytest.mark.parametrize("block_size", [1, 4])
def test_densify_of_constant_weights_is_folded(block_size):
    net = Net()
    is_block_present = np.array([[1, 0], [0, 0], [1, 1], [0, 1]], bool).repeat(4 // block_size, axis=1)
    sparse_weights = net.add_constant(generate_values((is_block_present.sum() * block_size,), F32, net.random))

    rows = schema.DimensionMetadataT()
    rows.denseSize = 4
    columns = schema.DimensionMetadataT()
    columns.format = schema.DimensionType.SPARSE_CSR
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments, columns.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
    columns.arraySegments.values = [0, *np.cumsum(is_block_present.sum(axis=1))]
    columns.arrayIndices.values = list(np.nonzero(is_block_present)[1])
    sparsity = schema.SparsityParametersT()
    sparsity.dimMetadata = [rows, columns]
    if block_size > 1:
        sparsity.dimMetadata.append(schema.DimensionMetadataT())
        sparsity.blockMap = [1]
    sparsity.dimMetadata[-1].denseSize = block_size
    sparsity.traversalOrder = list(range(len(sparsity.dimMetadata)))

    tensor = net.subgraph.tensors[sparse_weights]
    tensor.shape = [4, 8]
    tensor.sparsity = sparsity
    weights = net.add_tensor((4, 8), F32)
    net.add_operator("DENSIFY", [sparse_weights], [weights])
    assert_matches_reference(net.finish(add_fully_connected(net, weights)))


def test_layer_is_declined_if_the_host_dequantizes_its_weights():
    net = Net()
    y = add_fully_connected(net, add_dequantize(net, net.add_random_constant(4, 8, dtype=F16)))
    delegate = neonlite.Delegate(first_delegate_node_index=1)
    create_delegated_interpreter(net.finish(net.add_op("NEG", [y])).to_bytes(), delegate)
    assert [node.delegated for node in delegate.report().nodes] == [False, False, True]
