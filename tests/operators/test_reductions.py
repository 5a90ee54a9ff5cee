"""Tests pooling, reductions and softmax."""

import numpy as np
import pytest
from neonlite.converter.operators import OPERATORS
from neonlite.converter.writer import RELU, VALID
from neonlite.graph.tensor import BOOL, BYTES, F32, I8, I16, U8
from support.harness import TYPES, assert_matches_reference, create_reference_interpreter, litert
from support.net import Net

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


@parametrize_dtype
@pytest.mark.parametrize("name", ["MAX_POOL_2D", "AVERAGE_POOL_2D"])
@pytest.mark.parametrize(
    ("shape", "size", "settings"),
    [
        ((1, 8, 8, 67), 2, {"stride": 2}),
        ((2, 7, 9, 5), 3, {"stride": (2, 1), "activation": RELU}),
        ((1, 5, 6, 19), (5, 6), {"padding": VALID}),
        ((1, 3, 20, 1), (7, 2), {"stride": (1, 3)}),
    ],
    ids=str,
)
def test_pool(dtype, name, shape, size, settings):
    net = Net(dtype)
    is_exact = name == "MAX_POOL_2D" or dtype != F32
    assert_matches_reference(
        net.finish(net.add_pool(name, net.add_random_input(*shape), size, **settings)), steps=0 if is_exact else 1
    )


@pytest.mark.parametrize("row_count", [128, 129, 300])
@pytest.mark.parametrize(("dtype", "extreme_value"), [(U8, 255), (I8, -128)], ids=["uint8", "int8"])
def test_mean_of_extreme_bytes_does_not_overflow_partial_sums(dtype, extreme_value, row_count):
    net = Net(dtype)
    values = np.full((row_count, 37), extreme_value, dtype)
    [mean] = assert_matches_reference(
        net.finish(net.add_op("MEAN", [net.add_random_input(row_count, 37), net.add_ints([0])], "Reducer")),
        [values],
        steps=0,
    )
    assert (mean == extreme_value).all()


def test_large_average_pool_does_not_overflow():
    net = Net(U8)
    y = net.add_pool("AVERAGE_POOL_2D", net.add_random_input(1, 17, 17, 2), 17, padding=VALID)
    assert_matches_reference(net.finish(y), [np.full((1, 17, 17, 2), 255, U8)], steps=0)


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "axes", "keep_dims"),
    [((2, 7, 7, 70), [1, 2], True), ((5, 75), [-1], False), ((3, 4, 5, 6), [0, 3, 3], False), ((9, 1), [1], True)],
    ids=str,
)
def test_mean(dtype, shape, axes, keep_dims):
    net = Net(dtype)
    net.depth = np.prod([shape[axis] for axis in set(axes)])
    output_encoding = net.make_encoding(scale=0.013, zero_point=2)
    assert_matches_reference(
        net.finish(
            net.add_op(
                "MEAN",
                [net.add_random_input(*shape), net.add_ints(axes)],
                "Reducer",
                output_encoding,
                keepDims=keep_dims,
            )
        )
    )


EMPTY_REDUCTIONS = [
    (name, dtype)
    for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL")
    for dtype in OPERATORS[name].types
    # NeonLite declines an empty quantized product, and the host does not write its output.
    if name != "REDUCE_PROD" or dtype not in (*BYTES, I16)
]


@pytest.mark.parametrize(("name", "dtype"), EMPTY_REDUCTIONS, ids=str)
def test_empty_reduction_matches_default_interpreter(name, dtype):
    net = Net(dtype)
    shapes_and_axes = (((2, 0, 3), [1]), ((1, 0, 4, 3), [1, 2]), ((2, 0), [1]))
    net.add_outputs(
        *(
            net.add_op(name, [net.add_random_input(*shape), net.add_ints(axes)], "Reducer")
            for shape, axes in shapes_and_axes
        )
    )
    # The default kernels reject most reductions of bool, and do not write the output of an int16 sum.
    has_default_kernel = dtype != BOOL and (name, dtype) != ("SUM", I16)
    oracle = (
        (lambda model: litert.Interpreter(model_content=model)) if has_default_kernel else create_reference_interpreter
    )
    expected = assert_matches_reference(net, steps=0, oracle=oracle)
    assert np.isnan(expected[0]).all() == ((name, dtype) == ("MEAN", F32))


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "beta"), [((1, 301), 1.0), ((2, 3, 40, 2), 0.5), ((4, 1), 1.0), ((3, 33), 2.0)], ids=str
)
def test_softmax(dtype, shape, beta):
    net = Net(dtype)
    net.depth = shape[-1]
    output_encoding = net.make_encoding(scale=1 / 256, zero_point=-128)
    assert_matches_reference(
        net.finish(net.add_op("SOFTMAX", [net.add_random_input(*shape)], "Softmax", output_encoding, beta=beta))
    )


def test_softmax_of_extreme_values():
    net = Net(F32)
    rows = np.array([[1e30, -1e30, 0], [-np.inf, 1, 2], [-500, -501, -502], [np.nan, 0, 1]], F32)
    assert_matches_reference(
        net.finish(net.add_op("SOFTMAX", [net.add_random_input(4, 3)], "Softmax", beta=1.0)), [rows]
    )
