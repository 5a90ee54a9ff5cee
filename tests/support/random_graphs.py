"""Draws whole graphs: branches, shared inputs, views, mixed types, and nodes that stay with the host."""

import math

import numpy as np
from neonlite.converter.writer import SAME, VALID
from neonlite.graph.tensor import F16, F32, I8, I16, I32, U8

from support.net import Net

KINDS = {"float": [F32], "int8": [I8], "uint8": [U8], "integers": [I8, U8], "int16": [I16], "mixed": [F32, I8, U8]}
CHANNELS = (1, 3, 4, 8, 17, 20)
MAX_OPERAND_SIZE = 4000


class RandomGraph(Net):
    """The graph for `seed`. If `resizable` is true, its host nodes accept any shape.

    Every kind but "float" gives the same bits on every target, since a mixed graph's floats pass through no sum or
    transcendental function.
    """

    def __init__(self, seed, resizable=False):
        self.resizable = resizable
        self.shared_constant = None
        """A folded constant that several partitions read."""
        self.kind = list(KINDS)[seed % len(KINDS)]
        super().__init__(F32, seed)
        self.dtype = self.draw_choice(KINDS[self.kind])
        input_shape = (
            self.draw_choice([1, 1, 1, 2]),
            self.draw_choice([1, 4, 7, 12]),
            self.draw_choice([1, 3, 6]),
            self.draw_choice(CHANNELS),
        )
        self.shapes = {self.add_random_input(*input_shape): input_shape}
        for _ in range(self.draw_choice([2, 3, 4, 5, 6, 12])):
            self.add_random_nodes()
        consumed = {index for operator in self.subgraph.operators for index in operator.inputs}
        self.add_outputs(*(x for x in list(self.shapes)[1:] if x not in consumed or self.draw_flag(0.15)))
        if self.draw_flag(0.05):
            self.add_outputs(self.add_op("RESHAPE", [self.add_random_constant(2, 3), self.add_ints([6])]))

    def draw_choice(self, options):
        return options[self.random.integers(len(options))]

    def draw_flag(self, probability):
        return self.random.random() < probability

    def draw_resized_shape(self, shape):
        """Return a shape that a program might resize an input of `shape` to, whether or not the graph accepts it."""
        axis = int(self.random.integers(len(shape)))
        image_shapes = [
            (self.draw_choice([1, 2, 3]), *self.random.integers(1, limit, 2), shape[3]) for limit in (3, 4, 10, 20)
        ]
        one_axis = [
            replace_dimension(shape, axis, extent)
            for extent in (0, 1, 2, shape[axis] + 1, 2 * shape[axis], 5 * shape[axis] + 1)
        ]
        other_rank = self.draw_choice([shape[1:], shape[:-1], (1, *shape), (*shape, 1), (math.prod(shape),), ()])
        return tuple(map(int, self.draw_choice([*image_shapes, *one_axis, other_rank])))

    def add_random_nodes(self):
        """Apply a random builder to a recent tensor.

        A builder takes the tensor, its shape and a random axis. It yields each tensor that it adds, with its shape.
        """
        candidates = [x for x, shape in self.shapes.items() if math.prod(shape) < MAX_OPERAND_SIZE]
        x = candidates[max(len(candidates) - self.random.geometric(0.7), 0)]
        self.dtype = self.dtypes[x]
        # A builder occurs as often as its weight.
        builders = [self.add_transpose, self.add_reshape, self.add_slice, self.add_pad, *[self.add_concatenation] * 2]
        builders += [self.add_split, self.add_random_pool, *[self.add_binary] * 3, self.add_relu6, self.add_reduce_max]
        builders += [self.add_resize, *[self.add_reversed_difference] * 2]
        if self.dtype != F32 or self.kind == "float":
            builders += [self.add_random_conv] * 4 + [self.add_random_depthwise] * 3 + [self.add_activation] * 2
            builders += [self.add_average, self.add_transpose_conv]
            if self.shapes[x][3] <= 20:
                builders.append(self.add_residual_block)
        if len(KINDS[self.kind]) > 1:
            builders += [self.add_type_conversion] * 5
        if self.dtype == F32:
            builders.append(self.add_host_node)
        for y, shape in self.draw_choice(builders)(x, self.shapes[x], int(self.random.integers(4))):
            self.shapes[y] = tuple(map(int, shape))
            self.subgraph.tensors[y].shape = list(self.shapes[y])

    def draw_matching_tensor(self, x, has_same_encoding=False):
        """Return a tensor with the shape and type of `x`, which may be `x` itself."""
        describe = self.get_encoding if has_same_encoding else lambda y: self.dtypes[y]
        return self.draw_choice(
            [y for y, shape in self.shapes.items() if (shape, describe(y)) == (self.shapes[x], describe(x))]
        )

    def draw_encoding(self, dtype=None):
        return self.make_encoding(
            dtype, scale=self.draw_choice([0.05, 0.11]), zero_point=self.draw_choice([-128, -7, 20])
        )

    def add_transpose(self, x, shape, axis):
        order = [(0, 3, 1, 2), (0, 2, 3, 1), (0, 2, 1, 3), self.random.permutation(4)][axis]
        yield self.add_op("TRANSPOSE", [x, self.add_ints(order)]), [shape[i] for i in order]

    def add_reshape(self, x, shape, axis):
        output_shape = self.random.permutation(shape) if axis % 2 else (shape[0], shape[1], 1, shape[2] * shape[3])
        yield self.add_op("RESHAPE", [x, self.add_ints([-1, *output_shape[1:]])]), output_shape

    def add_slice(self, x, shape, axis):
        step = self.draw_choice([1, 2, -1])
        start = int(self.random.integers(shape[axis]))
        begin, steps = (
            self.add_ints(replace_dimension([default] * 4, axis, value)) for default, value in ((0, start), (1, step))
        )
        y = self.add_op("STRIDED_SLICE", [x, begin, begin, steps], "StridedSlice", endMask=15)
        yield y, replace_dimension(shape, axis, len(range(shape[axis])[start::step]))

    def add_pad(self, x, shape, _):
        margins = self.random.integers(0, 3, (4, 2)) * (self.random.random((4, 1)) < [[0.1], [0.6], [0.6], [0.3]])
        yield self.add_op("PAD", [x, self.add_ints(margins)]), shape + margins.sum(axis=1)

    def add_concatenation(self, x, shape, axis):
        axis = self.draw_choice([axis, 3])
        y = self.add_op(
            "CONCATENATION", [self.draw_matching_tensor(x, has_same_encoding=True), x], "Concatenation", axis=axis
        )
        yield y, replace_dimension(shape, axis, 2 * shape[axis])

    def add_split(self, x, shape, axis):
        count = 2 - shape[axis] % 2
        parts = [self.add_tensor((), *self.get_encoding(x)) for _ in range(count)]
        self.add_operator("SPLIT", [self.add_ints(axis), x], parts, "Split", numSplits=count)
        return [(part, replace_dimension(shape, axis, shape[axis] // count)) for part in parts]

    def add_binary(self, x, shape, axis):
        name = self.draw_choice(["ADD", "ADD", "SUB", "MUL", "MAXIMUM"])
        operand_shape = [extent if self.draw_flag(0.4) else 1 for extent in shape][axis:]
        if name == "MAXIMUM":
            yield self.add_op(name, [x, self.draw_matching_tensor(x, has_same_encoding=True)]), shape
        else:
            other = (
                self.draw_matching_tensor(x)
                if self.draw_flag(0.6)
                else self.draw_choice([self.add_random_input, self.add_random_constant])(*operand_shape)
            )
            fields = {"fusedActivationFunction": self.draw_choice([0, 0, 1, 3])}
            yield (
                self.add_op(
                    name, [x, other][:: self.draw_choice([1, -1])], name.title(), self.draw_encoding(), **fields
                ),
                shape,
            )

    def add_reversed_difference(self, x, shape, axis):
        """Subtract a reversed view of a tensor from the tensor."""
        yield (x := self.add_op("RELU", [x])), shape
        backwards = self.add_op("REVERSE_V2", [x, self.add_ints([int(np.argmax(shape)) if axis else 3])])
        yield backwards, shape
        yield self.add_op("SUB", [x, backwards], "Sub"), shape

    def add_residual_block(self, x, shape, _):
        channels = self.draw_choice(CHANNELS)
        yield (y := self.vary_zero_point(self.add_conv(x, shape[3], channels, activation=3))), (*shape[:3], channels)
        yield (y := self.add_depthwise(y, channels)), (*shape[:3], channels)
        yield (y := self.add_conv(y, channels, shape[3])), shape
        yield self.add_op("ADD", [x, y], "Add", self.draw_encoding()), shape

    def add_relu6(self, x, shape, _):
        yield self.add_op("RELU6", [x]), shape

    def add_activation(self, x, shape, _):
        name = self.draw_choice(["LOGISTIC", "SOFTMAX", "HARD_SWISH"]) if self.dtype != I16 else "RELU"
        output_encoding = (
            self.make_encoding(scale=1 / 256, zero_point=-128) if name in ("LOGISTIC", "SOFTMAX") else None
        )
        yield (
            self.add_op(name, [x], "Softmax", output_encoding, beta=0.5)
            if name == "SOFTMAX"
            else self.add_op(name, [x], "", output_encoding),
            shape,
        )

    def add_reduce_max(self, x, shape, axis):
        yield (
            self.add_op("REDUCE_MAX", [x, self.add_ints([axis])], "Reducer", keepDims=True),
            replace_dimension(shape, axis, 1),
        )

    def add_resize(self, x, shape, _):
        size = (2 * shape[1], shape[2] + 1)
        yield (
            self.add_op("RESIZE_NEAREST_NEIGHBOR", [x, self.add_ints(size)], "ResizeNearestNeighbor"),
            (shape[0], *size, shape[3]),
        )

    def draw_window(self, shape, size, dilation=1):
        """Return the settings of a window operator, and the height and width of its output."""
        stride, span = self.draw_choice([1, 1, 2]), (size - 1) * dilation + 1
        is_valid = min(shape[1:3]) >= span and self.draw_flag(0.3)
        extents = [-(-(extent - (span - 1) * is_valid) // stride) for extent in shape[1:3]]
        return {
            "stride": stride,
            "padding": VALID if is_valid else SAME,
            "activation": self.draw_choice([0, 1, 3]),
        }, extents

    def add_random_pool(self, x, shape, _, name="MAX_POOL_2D"):
        settings, extents = self.draw_window(shape, size := self.draw_choice([2, 3]))
        yield self.add_pool(name, x, size, **settings), (shape[0], *extents, shape[3])

    def add_average(self, x, shape, axis):
        if axis:
            return self.add_random_pool(x, shape, axis, "AVERAGE_POOL_2D")
        return [(self.add_op("MEAN", [x, self.add_ints([1, 2])], "Reducer", keepDims=True), (shape[0], 1, 1, shape[3]))]

    def add_random_conv(self, x, shape, _):
        settings, extents = self.draw_window(shape, size := self.draw_choice([1, 1, 3]))
        outputs = shape[3] if self.draw_flag(0.4) and shape[3] <= 20 else self.draw_choice(CHANNELS)
        yield self.vary_zero_point(self.add_conv(x, shape[3], outputs, size, **settings)), (shape[0], *extents, outputs)

    def add_random_depthwise(self, x, shape, _):
        size, dilation = self.draw_choice([(3, 1), (3, 1), (3, 2), (2, 1)])
        settings, extents = self.draw_window(shape, size, dilation)
        y = self.add_depthwise(x, shape[3], size, dilation=dilation, **settings)
        yield self.vary_zero_point(y), (shape[0], *extents, shape[3])

    def add_transpose_conv(self, x, shape, _):
        output_shape = (shape[0], 2 * shape[1], shape[2], self.draw_choice(CHANNELS[:3]))
        weights, bias = self.add_weights(x, (output_shape[3], 2, 1, shape[3]), 0)
        fields = {"padding": SAME, "strideH": 2, "strideW": 1}
        yield (
            self.add_op(
                "TRANSPOSE_CONV",
                [self.add_ints(output_shape), weights, x, bias],
                "TransposeConv",
                self.draw_encoding(),
                **fields,
            ),
            output_shape,
        )

    def vary_zero_point(self, y):
        """Give `y` the lowest zero point half of the time, as converters do after a ReLU, and return `y`."""
        if self.dtype in (I8, U8) and self.draw_flag(0.5):
            self.subgraph.tensors[y].quantization.zeroPoint[0] = np.iinfo(self.dtype).min
        return y

    def add_type_conversion(self, x, shape, _):
        dtype = self.draw_choice([dtype for dtype in KINDS[self.kind] if dtype != self.dtype])
        yield self.add_op("DEQUANTIZE" if dtype == F32 else "QUANTIZE", [x], output=self.draw_encoding(dtype)), shape

    def add_host_node(self, x, shape, _):
        """Add a division that stays on the host. Its divisor is at least 2, which keeps the quotient small."""
        if self.resizable:
            yield (magnitude := self.add_op("ABS", [x])), shape
            self.shared_constant = self.shared_constant or self.add_op(
                "DEQUANTIZE", [self.add_constant(np.array([2], F16))], output=(F32,), version=3
            )
            yield (positive := self.add_op("ADD", [magnitude, self.shared_constant], "Add")), shape
        else:
            positive = self.add_op("CAST", [self.add_constant(np.full(shape, 2, I32))], output=(F32,))
            self.subgraph.tensors[positive].shape = list(shape)
        yield self.add_unsupported_op(x, positive, "DIV"), shape


def replace_dimension(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])
