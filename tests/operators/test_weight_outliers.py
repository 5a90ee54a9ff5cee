"""Tests the convolutions whose few large 8-bit weights are clipped, and whose excess is added from a list."""

import numpy as np
import pytest
from neonlite.graph.layers import Convolution
from neonlite.graph.tensor import I8, U8
from neonlite.kernels.cpu.outliers import needs_clipping
from neonlite.kernels.targets import BOARDS
from support.harness import assert_matches_reference
from support.inspection import schedule_net
from support.net import Net

pytestmark = pytest.mark.kernels


def build_convolution_net(input_shape, channel_count, size, outliers, zero_point, dtype=U8):
    """Return a net with stride 2 whose weights minus `zero_point` are small, but for `outliers` by flat index."""
    net = Net(dtype)
    weights = net.random.integers(
        -min(zero_point, 60) if dtype == U8 else -60, 1, (channel_count, size, size, input_shape[-1])
    )
    for index, value in outliers.items():
        weights.flat[index] = value
    settings = {"values": (weights + zero_point).astype(dtype), "zero_point": zero_point}
    x = net.add_random_input(*input_shape)
    return net.finish(net.add_conv(x, input_shape[-1], channel_count, size, stride=2, weights=settings))


def list_clipping_decisions(net, board):
    """Return for each convolution of the schedule of `net` its micro-kernel, and whether its weights are clipped."""
    choices = schedule_net(net, BOARDS[board]).choices
    return [
        (str(choice.method.weights.micro_kernel), needs_clipping(group.layers[-1], choice.method.weights.micro_kernel))
        for group, choice in choices.items()
        if isinstance(group.layers[-1], Convolution)
    ]


@pytest.mark.parametrize(
    ("input_shape", "channel_count", "size"),
    [((1, 7, 21, 3), 21, 3), ((1, 5, 19, 2), 9, 1), ((1, 1, 1, 37), 70, 1), ((2, 5, 9, 67), 1, 2)],
    ids=str,
)
@pytest.mark.parametrize(("zero_point", "extreme"), [(0, 255), (100, 155), (200, -200)])
def test_nine_bit_outliers_need_no_window_sums(input_shape, channel_count, size, zero_point, extreme):
    outliers = {1: extreme, -1: extreme} | ({size * size * input_shape[-1]: extreme} if channel_count > 8 else {})
    net = build_convolution_net(input_shape, channel_count, size, outliers, zero_point)
    assert list_clipping_decisions(net, "pi4") == [("Pairwise4", True)]
    assert [is_clipped for _, is_clipped in list_clipping_decisions(net, "pi5")] == [True]
    assert_matches_reference(net)


@pytest.mark.parametrize(("count", "expected"), [(4, ("Pairwise4", True)), (5, ("FullRangePairwise4", False))])
def test_few_weights_of_minus_128_keep_the_faster_micro_kernel(count, expected):
    net = build_convolution_net((1, 3, 9, 8), 16, 1, dict.fromkeys(range(count), -128), 0, I8)
    assert list_clipping_decisions(net, "pi4") == [expected]
    assert_matches_reference(net, [np.full((1, 3, 9, 8), -128, I8)])
