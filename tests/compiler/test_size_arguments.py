"""Tests that output sizes which come from input values, or from float arithmetic on shapes, share a few programs."""

import numpy as np
import pytest
from neonlite.graph.tensor import BOOL, F32, I8, I32, I64, U8
from support.harness import create_builtin_interpreter
from support.net import Net, generate_values
from support.resizing import NEW_SIZES, SIZE_COUNT, assert_resizable, needs_recent_host

pytestmark = needs_recent_host

IMAGE_SHAPE = (1, 24, 30, 4)
SIZES = NEW_SIZES[:SIZE_COUNT]


class ShapeNet(Net):
    """A net with methods for float arithmetic on the height and width of an image."""

    def add_scalar(self, value):
        return self.add_constant(np.array(value, F32))

    def add_cast(self, x, dtype):
        return self.add_op("CAST", [x], output=(dtype,))

    def add_binary_op(self, name, x, y):
        """Add the operator `name`. `y` is a tensor index or a float constant."""
        options_name = name.title() if name in ("ADD", "SUB", "MUL", "DIV") else ""
        output = (BOOL,) if name == "LESS" else None
        return self.add_op(name, [x, self.add_scalar(y) if isinstance(y, float) else y], options_name, output)

    def add_spatial_size(self, image):
        """Return a float tensor with the height and width of `image`."""
        shape = self.add_op("SHAPE", [image], "Shape", (I32,), outType=2)
        return self.add_cast(self.add_op("SLICE", [shape, self.add_ints([1]), self.add_ints([2])]), F32)

    def add_nhwc_vector(self, spatial_size, value):
        """Return the tensor [value, height, width, value]."""
        inputs = [spatial_size, self.add_ints([[1, 1]]), self.add_ints([value])]
        return self.add_op("PADV2", inputs)


def scale_longest_side(net, spatial_size):
    max_extent = net.add_op("REDUCE_MAX", [spatial_size, net.add_ints([0])], "Reducer")
    return net.add_op(
        "CEIL", [net.add_binary_op("MUL", spatial_size, net.add_binary_op("DIV", net.add_scalar(20), max_extent))]
    )


def scale_quantized(net, spatial_size):
    quantized = net.add_op("QUANTIZE", [spatial_size], output=(U8, 0.7, 3))
    return net.add_binary_op("ADD", net.add_op("DEQUANTIZE", [quantized], output=(F32,)), 1.0)


SIZE_FUNCTIONS = {
    "truncate": lambda net, x: net.add_binary_op("ADD", net.add_binary_op("MUL", x, 0.7), 1.0),
    "floor": lambda net, x: net.add_op("FLOOR", [net.add_binary_op("DIV", x, 0.6)]),
    "ceil": lambda net, x: net.add_op("CEIL", [net.add_binary_op("DIV", x, 3.0)]),
    "round ties": lambda net, x: net.add_op("ROUND", [net.add_binary_op("MUL", x, 1.5)]),
    "inexact quotient": lambda net, x: net.add_op(
        "CEIL", [net.add_binary_op("MUL", net.add_binary_op("DIV", x, 0.3), 0.3)]
    ),
    "max_extent side": scale_longest_side,
    "clamp": lambda net, x: net.add_binary_op(
        "MINIMUM", net.add_binary_op("MAXIMUM", net.add_binary_op("SUB", x, 2.5), 4.0), 50.0
    ),
    "select": lambda net, x: net.add_op(
        "SELECT_V2", [net.add_binary_op("LESS", x, 9.5), net.add_scalar(6), x], output=(F32,)
    ),
    "floor_div": lambda net, x: net.add_binary_op("FLOOR_DIV", net.add_binary_op("ADD", x, 7.0), 2.5),
    "floor_mod": lambda net, x: net.add_binary_op(
        "SUB", net.add_binary_op("ADD", x, 8.0), net.add_binary_op("FLOOR_MOD", x, 8.0)
    ),
    "sqrt": lambda net, x: net.add_op("SQRT", [x]),
    "log and pow": lambda net, x: net.add_binary_op("POW", net.add_binary_op("ADD", net.add_op("LOG", [x]), 1.3), 1.7),
    "quantized": scale_quantized,
    "cumsum": lambda net, x: net.add_op("CUMSUM", [x, net.add_ints(0)], "Cumsum", reverse=True),
}


def generate_image_series(net):
    return [[generate_values((1, size, size * 5 % 23 + 2, 4), F32, net.random)] for size in SIZES]


@pytest.mark.parametrize("name", SIZE_FUNCTIONS)
def test_size_computed_in_floats(name, tmp_path):
    net = ShapeNet()
    image = net.add_random_input(*IMAGE_SHAPE)
    size = net.add_cast(SIZE_FUNCTIONS[name](net, net.add_spatial_size(image)), I32)
    net.add_outputs(net.add_op("RESIZE_NEAREST_NEIGHBOR", [image, size], "ResizeNearestNeighbor"))
    assert_resizable(net, generate_image_series(net), tmp_path, steps=0)


@pytest.mark.parametrize("name", ["RESIZE_BILINEAR", "RESHAPE", "SLICE", "STRIDED_SLICE", "PAD", "MIRROR_PAD", "MUL"])
def test_each_consumer_of_a_float_size(name, tmp_path):
    net = ShapeNet()
    image = net.add_random_input(*IMAGE_SHAPE)
    spatial_size = net.add_spatial_size(image)

    def add_scaled_size(rounding, factor, dtype=I32):
        return net.add_cast(net.add_op(rounding, [net.add_binary_op("MUL", spatial_size, factor)]), dtype)

    if name == "RESIZE_BILINEAR":
        output = net.add_op(name, [image, add_scaled_size("ROUND", 1.3)], "ResizeBilinear")
    elif name == "RESHAPE":
        output = net.add_op(name, [image, net.add_nhwc_vector(add_scaled_size("ROUND", 1.001), 2)])
    elif name == "SLICE":
        output = net.add_op(name, [image, net.add_ints([0] * 4), net.add_nhwc_vector(add_scaled_size("CEIL", 0.8), 1)])
    elif name == "STRIDED_SLICE":
        corners = [
            net.add_nhwc_vector(add_scaled_size("FLOOR", 0.1), 0),
            net.add_nhwc_vector(add_scaled_size("CEIL", 0.9), 3),
        ]
        output = net.add_op(name, [image, *corners, net.add_ints([1] * 4)], "StridedSlice")
    elif name == "MUL":
        output = net.add_binary_op(
            name, image, net.add_op("RSQRT", [net.add_op("REDUCE_PROD", [spatial_size, net.add_ints([0])], "Reducer")])
        )
    else:
        amounts = net.add_nhwc_vector(net.add_cast(add_scaled_size("FLOOR", 0.2, I64), I32), 0)
        paddings = net.add_op("PACK", [amounts, amounts], "Pack", valuesCount=2, axis=1)
        output = net.add_op(name, [image, paddings], "MirrorPad" if name == "MIRROR_PAD" else "")
    assert_resizable(net.finish(output), generate_image_series(net), tmp_path)


def get_slice_bounds(step):
    """Return the begin and end indices for `step`. Some are negative, and some lie outside the image."""
    return [0, [3, -20, 0][step % 3], step, 0], [1, 12 + 3 * step, [-2, 40, 19][step % 3], 4]


def get_paddings(step):
    return [[0, 0], [step % 4, step // 2], [step % 3, 9 - step], [0, 0]]


# Each function maps the index of an invocation to the values of the operator's size arguments.
ARGUMENT_VALUES = {
    "STRIDED_SLICE": get_slice_bounds,
    "SLICE": lambda step: ([0, step, 9 - step, 0], [1, step + 1, 20 - 2 * step, 4]),
    "RESIZE_BILINEAR": lambda step: ([SIZES[step], 10 - step],),
    "RESIZE_NEAREST_NEIGHBOR": lambda step: ([SIZES[step], 10 - step],),
    "RESHAPE": lambda step: ([[1, 2, 3, 4, 5, 6, 8, 9, 10, 12][step], -1],),
    "BROADCAST_TO": lambda step: ([step + 1, *IMAGE_SHAPE[1:]],),
    "TILE": lambda step: ([1, step + 1, step % 3 + 1, 1],),
    "PAD": lambda step: (get_paddings(step),),
    "MIRROR_PAD": lambda step: (get_paddings(step),),
    "SPACE_TO_BATCH_ND": lambda step: ([[step, step], [step % 2, step % 2 + 2]],),
    "BATCH_TO_SPACE_ND": lambda step: ([[step, 1], [step % 2, 9 - step]],),
    "SPLIT_V": lambda step: ([step + 1, 29 - step],),
    "FILL": lambda step: ([step + 1, 10 - step],),
    "RANGE": lambda step: (step - 3, 5 + 4 * step, step % 3 + 1),
    "ONE_HOT": lambda step: (SIZES[step],),
    "TOPK_V2": lambda step: (step + 1,),
    "SCATTER_ND": lambda step: ([step + 1, *IMAGE_SHAPE[1:]],),
    "TRANSPOSE_CONV": lambda step: ([1, 24 * 4 - step % 4, 30 * 4 - step // 4, 3],),
}


def add_sized_operator(net, name, image, arguments):
    """Add the operator `name`, which takes its sizes from the tensors `arguments`, and return its outputs."""
    options_name = name.title().replace("_", "")
    if name == "STRIDED_SLICE":
        return [net.add_op(name, [image, *arguments, net.add_ints([1] * 4)], options_name)]
    if name.startswith("RESIZE"):
        return [net.add_op(name, [image, *arguments], options_name, alignCorners=True)]
    if name in ("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"):
        batched = net.add_op("RESHAPE", [image, net.add_ints([4, 12, 30, 2])])
        return [net.add_op(name, [batched, net.add_ints([2, 2]), *arguments])]
    if name in ("SPLIT_V", "TOPK_V2"):
        outputs = [
            net.add_tensor((), *net.make_encoding()),
            net.add_tensor((), *(net.make_encoding() if name == "SPLIT_V" else (I32,))),
        ]
        if name == "SPLIT_V":
            net.add_operator(name, [image, *arguments, net.add_ints(2)], outputs, options_name, numSplits=2)
        else:
            net.add_operator(name, [net.add_op("RESHAPE", [image, net.add_ints([-1, 30])]), *arguments], outputs)
        return outputs
    if name == "TRANSPOSE_CONV":
        weights, bias = net.add_weights(image, (3, 5, 5, 4), 0)
        output = net.add_tensor((1, 96, 120, 3), *net.make_encoding())  # The export takes its example from this shape.
        net.add_operator(name, [*arguments, weights, image, bias], [output], options_name, strideH=4, strideW=4)
        return [output]
    if name == "RANGE":
        return [net.add_op(name, arguments)]
    scalar = net.add_random_constant()
    inputs = {
        "FILL": [*arguments, scalar],
        "ONE_HOT": [net.add_ints([0, 2, 7]), *arguments, scalar, net.add_random_constant()],
        "SCATTER_ND": [net.add_ints([[0]]), image, *arguments],
    }.get(name, [image, *arguments])
    options = options_name if name in ("MIRROR_PAD", "ONE_HOT") else ""
    return [net.add_op(name, inputs, options, net.make_encoding(), version=2 if name == "BROADCAST_TO" else 1)]


def generate_argument_series(net, name):
    return [
        [
            generate_values(IMAGE_SHAPE, net.dtype, net.random),
            *(np.array(values, I32) for values in ARGUMENT_VALUES[name](step)),
        ]
        for step in range(SIZE_COUNT)
    ]


@pytest.mark.parametrize("name", ARGUMENT_VALUES)
def test_sizes_from_input_values(name, tmp_path):
    net = Net()
    image, *arguments = (net.add_input(values.shape, values.dtype) for values in generate_argument_series(net, name)[0])
    net.add_outputs(*add_sized_operator(net, name, image, arguments))
    assert_resizable(net, generate_argument_series(net, name), tmp_path)


@pytest.mark.parametrize("dtype", [F32, I8], ids=str)
@pytest.mark.parametrize("name", ["STRIDED_SLICE", "SLICE"])
def test_crop_and_resize_of_a_resizable_image(name, dtype, tmp_path):
    net = Net(dtype)
    image = net.add_random_input(1, 1, 1, 4)
    arguments = [net.add_input((4,), I32) for _ in range(2)]
    [crop] = add_sized_operator(net, name, image, arguments)
    net.add_outputs(
        net.add_op("RESIZE_BILINEAR", [crop, net.add_ints([8, 8])], "ResizeBilinear", halfPixelCenters=True)
    )
    series = generate_argument_series(net, name)
    for step, inputs in enumerate(series):
        inputs[0] = generate_values((1, 24 + step % 5, 30 + step, 4), dtype, net.random)
    assert_resizable(net, series, tmp_path)


@pytest.mark.parametrize("dtype", [F32, I32], ids=str)
def test_size_from_an_input_value_scaled_in_floats(dtype, tmp_path):
    net = ShapeNet()
    image, spatial_size = net.add_random_input(*IMAGE_SHAPE), net.add_input((2,), dtype)
    size = net.add_cast(net.add_op("CEIL", [net.add_binary_op("MUL", net.add_cast(spatial_size, F32), 0.7)]), I32)
    net.add_outputs(net.add_op("RESIZE_BILINEAR", [image, size], "ResizeBilinear"))
    series = [[generate_values(IMAGE_SHAPE, F32, net.random), np.array([size, size % 7 + 1], dtype)] for size in SIZES]
    assert_resizable(net, series, tmp_path, oracle=create_builtin_interpreter)
