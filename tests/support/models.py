"""Small models that several test modules use."""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from neonlite.converter.writer import RELU6, SAME, VALID
from neonlite.graph.tensor import F32, I8, U8

from support.net import Net, generate_values


def build_small_network(dtype=F32, seed=0):
    """Return a net of three nodes: a convolution, a depthwise convolution and a mean."""
    net = Net(dtype, seed)
    y = net.add_depthwise(net.add_conv(net.add_random_input(1, 6, 6, 3), 3, 10, size=3), 10, stride=2)
    return net.finish(net.add_op("MEAN", [y, net.add_ints([1, 2])], "Reducer"))


def build_signature_model(*names):
    """Return a net with one signature for each operator in `names`, with the input `x` and the output `y`."""
    net = Net()
    for index, name in enumerate(names):
        if index:
            net.start_subgraph()
        x = net.add_random_input(2)
        y = net.add_op(name, [x])
        net.add_outputs(y)
        net.add_signature_def(name, index, {"x": x}, {"y": y})
    return net


def dequantize_constants(net):
    """Convert the int8 constants of `net` to float32, and return the serialized model."""
    for tensor in net.subgraph.tensors:
        if tensor.type == schema.TensorType.INT8 and tensor.buffer:
            buffer = net._model.buffers[tensor.buffer]
            quantization = tensor.quantization
            scales = np.reshape(
                quantization.scale, (-1, *[1] * (len(tensor.shape) - 1 - quantization.quantizedDimension))
            )
            buffer.data = (buffer.data.view(I8).reshape(tensor.shape) * scales).astype(F32).ravel().view(U8)
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
    return net.to_bytes()


def build_pool_and_unpool(shape, size, padding, unpools):
    """Return a net with MaxPoolingWithArgmax2D, followed by MaxUnpooling2D if `unpools` is true."""
    net = Net()
    options = struct.pack("10i", padding + 1, *size[::-1], *size[::-1], *[0] * 5)
    extents = [-(-extent // step) if padding == SAME else extent // step for extent, step in zip(shape[1:3], size)]
    x = net.add_fixed_input(np.round(generate_values(shape, F32, net.random)))  # Rounding creates ties.
    outputs = [net.add_tensor((shape[0], *extents, shape[3]), F32) for _ in range(2)]
    net.add_operator("MaxPoolingWithArgmax2D", [x], outputs, custom=options)
    if unpools:
        unpooled = net.add_tensor((shape[0], extents[0] * size[0], extents[1] * size[1], shape[3]), F32)
        net.add_operator("MaxUnpooling2D", outputs[:], [unpooled], custom=options)
        outputs.append(unpooled)
    return net.finish(*outputs)


def build_ssd():
    """Return a detector that finds one box in the middle, whose class is the image's dominant colour channel."""
    net = Net()
    scores = net.add_op("MEAN", [net.add_random_input(1, 8, 8, 3), net.add_ints([1, 2])], "Reducer")
    inputs = [net.add_constant(np.zeros((1, 1, 4), F32)), net.add_op("RESHAPE", [scores, net.add_ints([1, 1, 3])])]
    options = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.5}
    options |= {f"{axis}_scale": 1.0 for axis in "yxhw"}
    outputs = [net.add_tensor((), F32) for _ in range(4)]
    anchor = net.add_constant(np.float32([[0.5, 0.5, 0.5, 0.25]]))
    net.add_operator(
        "TFLite_Detection_PostProcess", [*inputs, anchor], outputs, custom=bytes(flexbuffers.Dumps(options))
    )
    return net.finish(*outputs)


def set_shape_signature(net, *signature):
    net.subgraph.tensors[net.subgraph.inputs[0]].shapeSignature = list(signature)
    return net


def build_network_with_changed_weight():
    """Return `build_small_network()` with one bit of its largest constant flipped."""
    net = build_small_network()
    buffers = [buffer for buffer in net._model.buffers if buffer.data is not None]
    largest = max(buffers, key=lambda buffer: len(buffer.data))
    largest.data = largest.data.copy()
    largest.data[700] ^= 1
    return net


def get_field(record, path):
    for step in path:
        record = record[int(step)] if step.isdecimal() else getattr(record, step)
    return record


def set_field(net, dotted_path, value):
    """Set the model's field at `dotted_path`. A callable `value` maps the old value to the new one."""
    *parent_path, name = dotted_path.split(".")
    parent = get_field(net._model, parent_path)
    old_value = getattr(parent, name)
    setattr(parent, name, value(old_value) if callable(value) else value)
    return net


def add_residual_block(net, size=9):
    """Add an input of `size` by `size` pixels and a MobileNet v3 block with squeeze-and-excitation."""
    x = net.add_conv(net.add_random_input(1, size, size, 3), 3, 12, size=3)
    y = net.add_op("HARD_SWISH", [net.add_conv(x, 12, 40)])
    y = net.add_depthwise(y, 40, activation=RELU6)
    gate = net.add_op("MEAN", [y, net.add_ints([1, 2])], "Reducer", keepDims=True)
    gate = net.add_op(
        "LOGISTIC", [net.add_conv(gate, 40, 40)], output=net.make_encoding(scale=1 / 256, zero_point=-128)
    )
    y = net.add_conv(net.add_op("MUL", [y, gate], "Mul"), 40, 12)
    return net.add_op("RELU", [net.add_op("ADD", [x, y], "Add", net.make_encoding(scale=0.09))])


def build_few_channel_convolutions(dtype):
    net = Net(dtype)
    x = net.add_random_input(1, 5, 11, 23)
    return net.finish(*(net.add_conv(x, 23, outputs, size=3) for outputs in (1, 2, 7)))


def build_sparse_convolution():
    """Return a net with a pointwise convolution whose weights are 90% zeros, and a residual connection."""
    net = Net()
    net.depth = 90
    weights = generate_values((70, 1, 1, 90), F32, net.random) * (net.random.random((70, 1, 1, 90)) < 0.1) / 8
    weights[3] = 0
    x = net.add_random_input(1, 13, 11, 90)
    inputs = [x, net.add_constant(weights), net.add_random_constant(70)]
    y = net.add_op("CONV_2D", inputs, "Conv2D", padding=VALID, strideH=1, strideW=1)
    residual = net.add_op("SLICE", [x, net.add_ints([0] * 4), net.add_ints([1, 13, 11, 70])])
    return net.finish(net.add_op("ADD", [y, residual], "Add"))


MARKUP_TENSOR_NAME = '"]; x -> y [label=<b>&amp;</b><script>alert(1)</script>\\N\n'


def build_three_partitions():
    """Return a net with partitions of one, three and two nodes. The output of node `i` is tensor `i + 1`."""
    net = Net()
    x = y = net.add_random_input(2, 5)
    for name in ("NEG", "MUL", "ABS", "SQUARE", "NEG", "MUL", "EXP", "NEG"):
        y = net.add_unsupported_op(y, x) if name == "MUL" else net.add_op(name, [y])
        net.subgraph.tensors[y].shape = [2, 5]
    return net.finish(y)


def build_large_model(dtype=I8):
    """Return a serialized model with enough work for several threads."""
    net = Net(dtype)
    return net.finish(add_residual_block(net, size=97)).to_bytes()
