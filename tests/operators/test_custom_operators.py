"""Tests the custom operators: detection postprocessing, 3D pooling, and MediaPipe's operators."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from neonlite.converter.writer import SAME, VALID
from neonlite.graph.tensor import F32, I8, I16, I32, U8
from support.harness import (
    assert_close,
    create_builtin_interpreter,
    create_reference_interpreter,
    generate_net_inputs,
    generate_random_inputs,
    iter_target_interpreters,
    litert,
    run_inference,
)
from support.models import build_pool_and_unpool
from support.net import Net

pytestmark = pytest.mark.kernels


def build_detection_postprocess(dtype, box_count=150, class_count=5, background_class_count=1, **options):
    """Return a net with one TFLite_Detection_PostProcess, whose default custom options `options` overrides."""
    net = Net(dtype)

    def add_operand(values, scale, zero_point, is_runtime_input=True):
        if dtype == F32:
            return net.add_operand(values.astype(F32), is_runtime_input=is_runtime_input)
        quantized = (values / scale + zero_point).clip(0, 255).astype(U8)
        return net.add_operand(quantized, scale, zero_point, is_runtime_input=is_runtime_input)

    # The scores of one box are distinct, because the host's sort leaves the order of tied classes unspecified.
    score_count = class_count + background_class_count
    score_levels = np.array([net.random.choice(200, score_count, replace=False) for _ in range(box_count)])
    box_encodings = net.random.normal(0, 1, (1, box_count, 4))
    anchors = net.random.uniform([0, 0, 0.2, 0.2], [1, 1, 0.5, 0.5], (box_count, 4))
    inputs = [
        add_operand(box_encodings, 0.05, 128),
        add_operand((score_levels[None] + 0.5) / 256, 1 / 256, 0),
        add_operand(anchors, 1 / 255, 0, is_runtime_input=False),
    ]
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 4.0}
    defaults = {
        "max_detections": 12,
        "max_classes_per_detection": 1,
        "nms_score_threshold": 0.1,
        "nms_iou_threshold": 0.3,
    }
    custom_options = flexbuffers.Dumps({"num_classes": class_count, **scales, **defaults, **options})
    outputs = [net.add_tensor((), F32) for _ in range(4)]
    net.add_operator("TFLite_Detection_PostProcess", inputs, outputs, custom=bytes(custom_options))
    return net.finish(*outputs)


@pytest.mark.parametrize("dtype", [F32, U8], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nms_score_threshold": 0.772, "background_class_count": 0},
        {"nms_score_threshold": 0.99},
        {"max_classes_per_detection": 3, "max_detections": 60},
        {"use_regular_nms": True, "max_detections": 30},
        {"use_regular_nms": True, "detections_per_class": 2},
    ],
    ids=str,
)
def test_detection_postprocess(dtype, options):
    net = build_detection_postprocess(dtype, **options)
    reference = create_builtin_interpreter(net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    *expected, expected_count = run_inference(reference, inputs)
    row_count = int(expected_count[0]) * options.get("max_classes_per_detection", 1)
    assert (row_count == 0) == (options.get("nms_score_threshold") == 0.99)
    for interpreter in iter_target_interpreters(net):
        *actual, actual_count = run_inference(interpreter, inputs)
        assert actual_count.tolist() == expected_count.tolist()
        assert [output.shape for output in actual] == [output.shape for output in expected]
        assert_close([output[:, :row_count] for output in actual], [output[:, :row_count] for output in expected])
        # NeonLite zeroes the unused rows, which the host does not write.
        assert not any(output[:, row_count:].any() for output in actual)


@pytest.mark.parametrize(("padding", "output_size"), [(SAME, (10, 12)), (VALID, (11, 13))])
def test_mediapipe_transposed_convolution_matches_transpose_conv(padding, output_size):
    custom_net, builtin_net = Net(), Net()
    for net in (custom_net, builtin_net):  # Both nets get the same weights and tensor indices.
        x = net.add_random_input(1, 5, 4, 6)
        weights, bias = net.add_weights(x, (3, 3, 4, 6), 0)
    custom_options = struct.pack("3i", padding + 1, 3, 2)
    custom_net.add_outputs(custom_net.add_op("Convolution2DTransposeBias", [x, weights, bias], custom=custom_options))
    operands = [builtin_net.add_ints([1, *output_size, 3]), weights, x, bias]
    y = builtin_net.add_op("TRANSPOSE_CONV", operands, "TransposeConv", (F32,), padding=padding, strideH=2, strideW=3)
    reference = create_reference_interpreter(builtin_net.finish(y).to_bytes())
    inputs = generate_random_inputs(reference)
    expected = run_inference(reference, inputs)
    for interpreter in iter_target_interpreters(custom_net):
        assert_close(run_inference(interpreter, inputs), expected, depth=72)


@pytest.mark.parametrize("dtype", [F32, I8, I16], ids=str)
@pytest.mark.parametrize(("name", "name_2d"), [("MaxPool3D", "MAX_POOL_2D"), ("AveragePool3D", "AVERAGE_POOL_2D")])
def test_3d_pool_over_a_whole_axis_matches_2d_pool(dtype, name, name_2d):
    """No host implements 3D pooling, so the reference merges the last two spatial axes.

    A 3x2x4 window that covers the whole last axis then becomes a 3x8 window, with four times the stride.
    """
    net, net_2d = Net(dtype), Net(dtype)
    options = flexbuffers.Builder()
    with options.Map():
        options.String("data_format", "NDHWC")
        options.String("padding", "SAME")
        options.TypedVectorFromElements("ksize", [1, 3, 2, 4, 1])
        options.TypedVectorFromElements("strides", [1, 2, 2, 4, 1])
    net.add_outputs(net.add_op(name, [net.add_random_input(2, 5, 6, 4, 19)], custom=bytes(options.Finish())))
    net_2d.add_outputs(net_2d.add_pool(name_2d, net_2d.add_random_input(2, 5, 24, 19), (3, 8), stride=(2, 8)))
    reference = create_reference_interpreter(net_2d.to_bytes())
    [input_2d] = generate_random_inputs(reference)
    expected = run_inference(reference, [input_2d])[0].reshape(2, 3, 3, 1, 19)
    for interpreter in iter_target_interpreters(net):
        assert_close(run_inference(interpreter, [input_2d.reshape(2, 5, 6, 4, 19)]), [expected], depth=24)


@pytest.mark.parametrize(("shape", "size"), [((1, 8, 6, 32), (2, 2)), ((2, 5, 7, 3), (2, 3)), ((1, 9, 4, 17), (4, 1))])
@pytest.mark.parametrize("padding", [SAME, VALID])
def test_mediapipe_argmax_pooling_and_unpooling(shape, size, padding):
    """Only XNNPACK runs these in a host. It cannot unpool with SAME padding, so numpy computes that reference."""
    net = build_pool_and_unpool(shape, size, padding, unpools=True)
    reference_net = build_pool_and_unpool(shape, size, padding, unpools=padding == VALID)
    reference = litert.Interpreter(model_content=reference_net.to_bytes())
    inputs = generate_net_inputs(net, reference)
    maxima, indices, *xnnpack_unpooled = run_inference(reference, inputs)
    indices = indices.view(I32)
    windows = np.zeros((*maxima.shape, size[1], size[0]), F32)
    np.put_along_axis(windows.reshape(*maxima.shape, -1), indices[..., None], maxima[..., None], -1)
    unpooled = windows.transpose(0, 1, 5, 2, 4, 3).reshape(shape[0], -1, maxima.shape[2] * size[1], shape[3])
    assert all(np.array_equal(output, unpooled) for output in xnnpack_unpooled)
    for interpreter in iter_target_interpreters(net):
        actual_maxima, actual_indices, actual_unpooled = run_inference(interpreter, inputs)
        assert_close([actual_maxima, actual_indices.view(I32), actual_unpooled], [maxima, indices, unpooled], steps=0)
