"""Tests padding, concatenation, reshaping, resizing and embedding lookup."""

import numpy as np
import pytest
from neonlite.graph.tensor import F32, I8, I32, U8
from support.harness import TYPES, assert_matches_reference
from support.markers import requires_litert
from support.net import Net
from support.transformer import pack_low_bit_constant

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "paddings"),
    [
        ((1, 4, 5, 3), [[0, 0], [1, 2], [0, 1], [0, 0]]),
        ((2, 3, 2, 70), [[1, 0], [0, 0], [2, 2], [3, 1]]),
        ((5,), [[0, 0]]),
    ],
    ids=str,
)
def test_pad(dtype, shape, paddings):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_op("PAD", [net.add_random_input(*shape), net.add_ints(paddings)], "Pad")), steps=0
    )


@parametrize_dtype
@pytest.mark.parametrize(("axis", "extents"), [(0, (1, 2)), (1, (3, 0, 1)), (-1, (1, 1, 19))], ids=str)
def test_concatenation(dtype, axis, extents):
    net = Net(dtype)
    inputs = []
    for extent in extents:
        shape = [2, 5, 7]
        shape[axis] = extent
        inputs.append(net.add_random_input(*shape))
    y = net.add_op("CONCATENATION", [*inputs, inputs[0]], "Concatenation", axis=axis)
    assert_matches_reference(net.finish(y), steps=0)


def test_concatenation_requantizes_uint8_inputs():
    net = Net(U8)
    inputs = [
        net.add_random_input(9, 20),
        net.add_random_input(9, 31, scale=0.03, zero_point=40),
        net.add_random_constant(9, 2, scale=0.1),
    ]
    assert_matches_reference(net.finish(net.add_op("CONCATENATION", inputs, "Concatenation", axis=1)))


@parametrize_dtype
def test_reshape_and_squeeze(dtype):
    net = Net(dtype)
    x = net.add_random_input(2, 1, 6, 1)
    outputs = [
        net.add_op("RESHAPE", [x, net.add_ints([3, -1])]),
        net.add_op("RESHAPE", [x], "Reshape", newShape=[12]),
        net.add_op("SQUEEZE", [x], "Squeeze"),
        net.add_op("SQUEEZE", [x], "Squeeze", squeezeDims=[-1]),
    ]
    assert_matches_reference(net.finish(*outputs), steps=0)


@parametrize_dtype
@pytest.mark.parametrize("fields", [{}, {"alignCorners": True}, {"halfPixelCenters": True}], ids=str)
@pytest.mark.parametrize(
    ("shape", "size"), [((1, 3, 3, 2), (17, 17)), ((2, 4, 9, 21), (8, 4)), ((1, 1, 1, 5), (3, 1))], ids=str
)
def test_resize_bilinear(dtype, fields, shape, size):
    net = Net(dtype)
    y = net.add_op("RESIZE_BILINEAR", [net.add_random_input(*shape), net.add_ints(size)], "ResizeBilinear", **fields)
    assert_matches_reference(net.finish(y), steps=1 if dtype in (F32, U8) else 0)


@requires_litert
@pytest.mark.parametrize(("row_shape", "is_declined"), [((5,), True), ((3, 3), True), ((3, 2), False)], ids=str)
def test_int4_table_with_odd_row_length_is_declined(row_shape, is_declined):
    net = Net()
    table = net.add_constant(net.random.integers(-7, 8, (6, *row_shape)).astype(I8), 0.25)
    pack_low_bit_constant(net, table, 4)
    indices = net.add_fixed_input(np.array([5, 0, 3], I32))
    rows = net.add_op("EMBEDDING_LOOKUP", [indices, table], output=(F32,), version=4)
    declined = ["EMBEDDING_LOOKUP"] if is_declined else []
    assert_matches_reference(net.finish(net.add_op("NEG", [rows])), steps=0, declined=declined)
