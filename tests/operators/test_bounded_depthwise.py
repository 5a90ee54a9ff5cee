"""Tests the 8-bit depthwise micro-kernels that are exact only for small weights, and their fallback."""

import numpy as np
import pytest
from neonlite.graph.tensor import I8, U8
from neonlite.kernels.targets import BOARDS
from support.harness import assert_matches_reference
from support.inspection import schedule_net
from support.net import Net

pytestmark = pytest.mark.kernels
ZERO_POINT = 100


def build_depthwise_net(weights, dtype=U8, stride=1):
    """Return a net for `weights` [height, width, channels], from which the zero point has been subtracted."""
    net = Net(dtype)
    height, width, channel_count = weights.shape
    values = (weights[None] + (ZERO_POINT if dtype == U8 else 0)).astype(dtype)
    x = net.add_random_input(1, 13, 11, channel_count)
    settings = {"values": values, "zero_point": ZERO_POINT}
    return net.finish(net.add_depthwise(x, channel_count, (height, width), stride=stride, weights=settings))


def describe_micro_kernels(net, board):
    """Return the names of the main and the fallback micro-kernel of each depthwise method of `net`."""
    methods = (choice.method for choice in schedule_net(net, BOARDS[board]).choices.values())
    return {(str(method.micro_kernel), str(method.fallback)) for method in methods if hasattr(method, "fallback")}


def assert_exact_for_extreme_inputs(net, dtype, channel_count):
    limits = np.iinfo(dtype)
    inputs = np.random.default_rng(0).integers(limits.min, limits.max, (1, 13, 11, channel_count), dtype, endpoint=True)
    inputs[:, :4], inputs[:, -4:] = limits.min, limits.max
    assert_matches_reference(net, [inputs])


@pytest.mark.parametrize(("size", "stride"), [((3, 3), 1), ((3, 3), 2), ((5, 2), 1)], ids=str)
@pytest.mark.parametrize("outlier_channel", [0, 74])
def test_channels_with_a_nine_bit_weight_use_the_fallback(size, stride, outlier_channel):
    weights = np.random.default_rng(0).integers(-60, 60, (*size, 75))
    weights[1, 1, outlier_channel] = 155
    net = build_depthwise_net(weights, stride=stride)
    assert ("ByteTriple8", "Widening4") in describe_micro_kernels(net, "pi4")
    assert ("Dot4", "Dot4") in describe_micro_kernels(net, "pi5")
    assert_exact_for_extreme_inputs(net, U8, 75)


@pytest.mark.parametrize(
    ("column", "expected"),
    [((-85, -85, -85), "ByteTriple8"), ((-85, -85, -86), "ByteProduct8"), ((-128, -128, -128), "Widening4")],
)
def test_subtotals_are_as_long_as_int16_allows(column, expected):
    net = build_depthwise_net(np.broadcast_to(np.array(column)[:, None, None], (3, 3, 19)), I8)
    assert describe_micro_kernels(net, "pi4") == {(expected, "None")}
    assert_exact_for_extreme_inputs(net, I8, 19)
