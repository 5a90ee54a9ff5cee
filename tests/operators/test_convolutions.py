"""Tests convolution, depthwise and fully connected layers, with sizes around the tile boundaries of every target."""

import numpy as np
import pytest
from neonlite.converter.writer import RELU, RELU6, RELU_N1_TO_1, VALID
from neonlite.graph.layers import Convolution, ConvolutionBase
from neonlite.graph.tensor import F32, I8, I32, U8
from neonlite.kernels.cpu.convolution import build_convolution_nest
from neonlite.kernels.targets import BOARDS
from neonlite.kernels.view import View
from support.harness import TYPES, assert_matches_reference
from support.inspection import find_scheduled_layers
from support.net import Net

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "output_channels", "settings"),
    [
        ((1, 1, 1, 1), 1, {}),
        ((1, 5, 7, 3), 17, {}),
        ((2, 3, 5, 35), 70, {"activation": RELU6}),
        ((1, 9, 9, 3), 8, {"size": 3, "stride": 2, "activation": RELU}),
        ((3, 6, 13, 18), 5, {"size": 3}),
        ((1, 9, 8, 2), 33, {"size": (2, 5), "stride": (3, 1), "padding": VALID, "activation": RELU_N1_TO_1}),
        ((1, 8, 8, 5), 4, {"size": 3, "dilation": (2, 5)}),
        ((1, 4, 7, 6), 3, {"stride": 2}),
    ],
    ids=str,
)
def test_convolution(dtype, shape, output_channels, settings):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_conv(net.add_random_input(*shape), shape[-1], output_channels, **settings))
    )


@parametrize_dtype
def test_convolution_with_several_weight_panels(dtype):
    net = Net(dtype)
    assert_matches_reference(net.finish(net.add_conv(net.add_random_input(1, 2, 3, 259), 259, 150, size=3)))


@pytest.mark.parametrize(
    ("shape", "output_channels", "settings"),
    [((1, 8, 8, 32), 32, {}), ((2, 9, 7, 35), 41, {"activation": RELU}), ((1, 67, 40, 33), 32, {"padding": VALID})],
    ids=str,
)
def test_wide_convolution_uses_winograd_within_the_same_tolerance(shape, output_channels, settings, caplog):
    caplog.set_level("DEBUG", "neonlite")
    net = Net(F32)
    y = net.add_conv(net.add_random_input(*shape), shape[-1], output_channels, size=3, **settings)
    assert_matches_reference(net.finish(net.add_op("ADD", [y, net.add_random_input(output_channels)], "Add")))
    assert ": winograd " in caplog.text


@parametrize_dtype
def test_grouped_convolution(dtype):
    net = Net(dtype)
    assert_matches_reference(net.finish(net.add_conv(net.add_random_input(1, 5, 5, 15), 5, 21, size=3)))


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 7, 7, 16), {"activation": RELU6}),
        ((2, 5, 9, 83), {"stride": 2}),
        ((1, 6, 5, 3), {"size": 5}),
        ((1, 9, 9, 8), {"dilation": 4}),
        ((1, 11, 7, 5), {"size": (4, 2), "stride": (1, 3), "padding": VALID, "multiplier": 3}),
        ((1, 4, 4, 1), {"multiplier": 6}),
        ((1, 1, 12, 20), {"size": (1, 9)}),
    ],
    ids=str,
)
def test_depthwise(dtype, shape, settings):
    net = Net(dtype)
    assert_matches_reference(net.finish(net.add_depthwise(net.add_random_input(*shape), shape[-1], **settings)))


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "input_channels", "output_channels", "fields"),
    [
        ((1, 77), 77, 201, {}),
        ((2, 3, 10), 15, 9, {"bias": False, "fusedActivationFunction": RELU}),
        ((1, 1, 2, 1, 1, 13, 6), 6, 4, {"keepNumDims": True}),
    ],
    ids=str,
)
def test_fully_connected(dtype, shape, input_channels, output_channels, fields):
    net = Net(dtype)
    assert_matches_reference(
        net.finish(net.add_dense(net.add_random_input(*shape), input_channels, output_channels, **fields))
    )


@pytest.mark.parametrize("zero_point", [0, 128, 255])
@pytest.mark.parametrize("kind", ["conv", "depthwise"])
def test_uint8_weights_at_maximum_distance_from_zero_point(kind, zero_point):
    net = Net(U8)
    x = net.add_random_input(1, 4, 4, 8)
    shape = (8, 3, 3, 8) if kind == "conv" else (1, 3, 3, 8)
    settings = {"weights": {"values": net.random.choice([0, 255], shape).astype(U8), "zero_point": zero_point}}
    y = net.add_conv(x, 8, 8, 3, **settings) if kind == "conv" else net.add_depthwise(x, 8, **settings)
    assert_matches_reference(net.finish(y))


def test_products_of_int8_minimum_do_not_overflow():
    net = Net(I8)
    x = net.add_input((1, 16), I8, 1.0, 0)
    weights = net.add_constant(np.full((4, 16), -128, I8), 1.0)
    y = net.add_op(
        "FULLY_CONNECTED", [x, weights, net.add_constant(np.zeros(4, I32), 1.0)], "FullyConnected", (I8, 4096.0, 0)
    )
    [expected] = assert_matches_reference(net.finish(y), [np.full((1, 16), -128, I8)], steps=0)
    assert (expected == 64).all()


def test_requantization_scale_above_one_saturates():
    net = Net(I8)
    x = net.add_input((1, 1, 5, 1), I8, 1.0, 0)
    constants = [
        net.add_constant(np.array([1, -127], I8).reshape(2, 1, 1, 1), 1.0),
        net.add_constant(np.zeros(2, I32), 1.0),
    ]
    y = net.add_op("CONV_2D", [x, *constants], "Conv2D", (I8, 1 / 512, 0), strideH=1, strideW=1)
    assert_matches_reference(net.finish(y), [np.array([-128, -1, 0, 1, 127], I8).reshape(1, 1, 5, 1)], steps=0)


def test_nan_propagates_only_to_dependent_outputs():
    net = Net(F32)
    y = net.add_depthwise(net.add_conv(net.add_random_input(1, 8, 8, 3), 3, 5, size=3, activation=RELU), 5)
    image = np.ones((1, 8, 8, 3), F32)
    image[0, 0, 0, 1] = np.nan
    [expected] = assert_matches_reference(net.finish(y), [image])
    assert 0 < np.isnan(expected).mean() < 0.2


@pytest.mark.parametrize(("size", "input_channels", "depth"), [(3, 3, 28), (7, 3, 148), (3, 6, 56), (5, 3, 80)])
def test_ends_of_short_byte_runs_are_gathered_into_whole_groups(size, input_channels, depth):
    net = Net(I8)
    x = net.add_random_input(2, 9, 23, input_channels)
    net.finish(net.add_conv(x, input_channels, 21, size, stride=2))
    [layer] = find_scheduled_layers(net, Convolution)
    views = {tensor: View.make_dense(tensor.shape, tensor.dtype) for tensor in (layer.output, *layer.inputs)}
    micro_kernel = BOARDS["pi5"].isa.select_convolution_micro_kernel(I8)
    assert build_convolution_nest(layer, views).compute_depth(micro_kernel) == depth
    assert_matches_reference(net)


@pytest.mark.parametrize("channel_count", [3, 8, 21, 40])
@pytest.mark.parametrize("is_depthwise", [False, True])
def test_positions_of_a_tile_share_table_lookups(channel_count, is_depthwise):
    net = Net(I8)
    x = net.add_random_input(1, 5, 7, channel_count)
    y = net.add_depthwise(x, channel_count) if is_depthwise else net.add_conv(x, channel_count, channel_count)
    activated = net.add_op("HARD_SWISH", [y])
    net.finish(net.add_op("ADD", [x, activated], "Add", net.make_encoding(scale=0.13)))
    [layer] = find_scheduled_layers(net, ConvolutionBase)
    assert "lookup" in [node.op for node in layer.expression.nodes]
    assert_matches_reference(net, steps=2)
