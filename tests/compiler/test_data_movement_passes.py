"""Tests the passes that remove copies or move them next to their producers, and the splitting of global pools."""

import numpy as np
import pytest
from neonlite.compiler.cpu.lowering import lower_schedule
from neonlite.converter.writer import VALID
from neonlite.graph.layers import Convolution, Elementwise, InsertSlices, Reduce, Strided
from neonlite.graph.tensor import F32, I8
from support.harness import assert_matches_reference
from support.inspection import find_scheduled_layers, schedule_net
from support.net import Net

pytestmark = pytest.mark.kernels
parametrize_dtype = pytest.mark.parametrize("dtype", [F32, I8], ids=str)


def add_concatenation(net, tensors, axis):
    return net.add_op("CONCATENATION", tensors, "Concatenation", axis=axis)


def add_channel_slice(net, x, start, count):
    return net.add_op("SLICE", [x, net.add_ints([0, 0, 0, start]), net.add_ints([-1, -1, -1, count])], "Slice")


def add_pad(net, x, padding):
    return net.add_op("PAD", [x, net.add_ints(padding)], "Pad")


def add_reshape(net, x, shape):
    return net.add_op("RESHAPE", [x, net.add_ints(shape)])


def count_copying_launches(net):
    """Return the number of launches of `net` that read a tensor and belong to no convolution."""
    launches = (launch for block in lower_schedule(schedule_net(net)) for stage in block.stages for launch in stage)
    return sum("weights" not in launch.operands and len(launch.operands) > 1 for launch in launches)


@parametrize_dtype
@pytest.mark.parametrize(
    ("ranges", "copy_count"),
    [([(0, 4), (4, 8)], 0), ([(0, 4), (4, 3), (7, 5)], 0), ([(4, 8), (0, 4)], 2), ([(0, 4), (4, 4)], 2)],
    ids=["halves", "thirds", "swapped", "incomplete"],
)
def test_split_that_is_concatenated_in_order_is_not_copied(dtype, ranges, copy_count):
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 5, 6, 4), 4, 12)
    parts = [add_channel_slice(net, x, *channel_range) for channel_range in ranges]
    branch = net.add_conv(parts[1], ranges[1][1], 5)
    channel_count = 5 + sum(count for _, count in ranges)
    net.finish(net.add_conv(add_concatenation(net, [branch, *parts], 3), channel_count, 3))
    assert count_copying_launches(net) == copy_count
    assert_matches_reference(net, steps=1 if dtype == F32 else 2)


@parametrize_dtype
def test_different_pads_of_one_tensor_share_a_buffer(dtype):
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(2, 6, 8, 4), 4, 8)
    padded = add_pad(net, x, [[0, 0], [2, 0], [0, 3], [0, 0]])
    net.finish(
        net.add_conv(x, 8, 3, size=3, stride=2), net.add_depthwise(x, 8), net.add_conv(padded, 8, 2, 2, padding=VALID)
    )
    [pad] = find_scheduled_layers(net, InsertSlices)
    assert pad.output.shape == (2, 9, 12, 8)
    assert_matches_reference(net, steps=1 if dtype == F32 else 2)


@parametrize_dtype
@pytest.mark.parametrize("channel_count", [2, 3, 4, 5])
def test_channels_first_input_is_transposed_into_its_pad(dtype, channel_count):
    net = Net(dtype)
    padded = add_pad(net, net.add_random_input(1, channel_count, 3, 37), [[0, 0], [0, 0], [1, 0], [1, 2]])
    transposed = net.add_op("TRANSPOSE", [padded, net.add_ints([0, 2, 3, 1])])
    net.finish(net.add_conv(transposed, channel_count, 4, size=2, padding=VALID))
    schedule = schedule_net(net)
    transposition, pad, _ = schedule.graph.layers
    assert isinstance(transposition, Strided)
    assert schedule.tensor_views[transposition.output].buffer is schedule.tensor_views[pad.output].buffer
    assert_matches_reference(net)


def build_detection_head(dtype, side):
    """Return a model that concatenates three levels of scores, applies a sigmoid, prepends boxes and transposes."""
    net = Net(dtype)
    levels, anchor_count = [], 0
    for level_side in (side, side // 2, 3):
        scores = net.add_conv(net.add_random_input(1, level_side, level_side, 2), 2, 41)
        levels.append(add_reshape(net, scores, [1, -1, 41]))
        anchor_count += level_side**2
    probabilities = net.add_op("RELU6", [add_concatenation(net, levels, 1)], output=net.make_encoding())
    boxes = net.add_random_input(1, anchor_count, 4)
    rows = add_concatenation(net, [boxes, probabilities], 2)
    return net.finish(net.add_op("TRANSPOSE", [rows, net.add_ints([0, 2, 1])]))


@pytest.mark.parametrize(("dtype", "side"), [(F32, 38), (I8, 70)], ids=str)
def test_large_detection_head_is_transposed_level_by_level(dtype, side):
    net = build_detection_head(dtype, side)
    schedule = schedule_net(net)
    [output] = schedule.graph.outputs
    elementwise_layers = [layer for layer in schedule.graph.layers if isinstance(layer, Elementwise)]
    assert [layer.expression.op for layer in elementwise_layers] == ["load"] * 4
    for layer in elementwise_layers:
        assert schedule.tensor_views[layer.output].buffer is schedule.tensor_views[output].buffer
    assert_matches_reference(net, steps=1 if dtype == F32 else 2, unbiased=False)


def test_activation_of_small_detection_head_joins_each_convolution():
    net = build_detection_head(F32, 4)
    assert not find_scheduled_layers(net, Elementwise)
    assert_matches_reference(net)


@pytest.mark.parametrize("repeats", [(2, 2), (3, 1), (1, 2)], ids=str)
def test_pointwise_convolution_precedes_upsampling_by_broadcast(repeats):
    net = Net()
    height, width = 3 * repeats[0], 4 * repeats[1]
    columns = add_reshape(net, net.add_random_input(2, 3, 4, 8), [2, 3, 1, 4, 1, 8])
    repeated = net.add_op("TILE", [columns, net.add_ints([1, 1, repeats[0], 1, repeats[1], 1])])
    upsampled = add_reshape(net, repeated, [2, height, width, 8])
    net.finish(net.add_conv(add_concatenation(net, [upsampled, net.add_random_input(2, height, width, 5)], 3), 13, 6))
    input_shapes = [layer.input.shape for layer in find_scheduled_layers(net, Convolution)]
    assert sorted(input_shapes) == [(2, 3, 4, 8), (2, height, width, 5)]
    assert_matches_reference(net)


def test_tiled_image_is_not_mistaken_for_upsampling():
    net = Net()
    net.finish(net.add_conv(net.add_op("TILE", [net.add_random_input(1, 3, 4, 8), net.add_ints([1, 2, 2, 1])]), 8, 6))
    assert_matches_reference(net)


@pytest.mark.parametrize(("dtype", "channel_count"), [(F32, 17), (I8, 67)], ids=str)
@pytest.mark.parametrize("name", ["MEAN", "REDUCE_MAX", "AVERAGE_POOL_2D"])
def test_global_pool_of_large_image_reduces_rows_first(dtype, channel_count, name):
    net = Net(dtype)
    image = net.add_conv(net.add_random_input(1, 63, 65, 2), 2, channel_count)
    if name == "AVERAGE_POOL_2D":
        net.finish(net.add_pool(name, image, (63, 65), padding=VALID))
    else:
        net.finish(net.add_op(name, [image, net.add_ints([1, 2])], "Reducer"))
    sizes = [layer.output.size for layer in find_scheduled_layers(net, Reduce)]
    assert sizes == [63 * channel_count, channel_count]
    net.depth = np.prod([63, 65, 2])
    assert_matches_reference(net, unbiased=False)


@parametrize_dtype
def test_border_is_filled_in_the_stage_of_its_producer(dtype):
    net = Net(dtype)
    x = net.add_conv(net.add_random_input(1, 5, 6, 4), 4, 8)
    net.finish(net.add_depthwise(net.add_depthwise(x, 8), 8))
    assert sum(len(block.stages) for block in lower_schedule(schedule_net(net))) == 3
    assert_matches_reference(net, steps=1 if dtype == F32 else 3)
