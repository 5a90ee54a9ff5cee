"""Builds small TFLite models in memory, with random weights."""

import functools
import math

import numpy as np
from neonlite.converter.opcodes import OPERATOR_NAMES
from neonlite.converter.writer import OMITTED_INPUT, SAME, ModelWriter
from neonlite.graph.tensor import F32, I8, I16, I32, I64, U8, get_limits

TANH = 4


class Net(ModelWriter):
    """A model writer that generates its own weights. Operator outputs have no declared shape, so they must be inferred.

    Methods take and return tensor indices. An encoding is `(dtype,)` or `(dtype, scale, zero_point)`.
    """

    def __init__(self, dtype=F32, seed=0):
        super().__init__()
        self.dtype = np.dtype(dtype)
        self.random = np.random.default_rng(seed)
        self.dtypes = []
        """The type of each tensor of the current subgraph."""
        self.depth, self.magnitude = 1, 0
        """The length of the longest sum and the magnitude of its terms, which determine the float tolerance."""
        self.feeds = {}
        """The values of the inputs that cannot take random values, by tensor index."""

    def make_encoding(self, dtype=None, scale=0.05, zero_point=-7):
        """Return an encoding of `dtype`, by default the net's, with the range that the arguments would give int8."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype == I16:
            return dtype, scale / 256, 0
        if dtype == U8:
            return dtype, scale, zero_point + 128
        return (dtype, scale, zero_point) if dtype == I8 else (dtype,)

    def get_encoding(self, index):
        quantization = self.subgraph.tensors[index].quantization
        dtype = self.dtypes[index]
        return (dtype, float(quantization.scale[0]), int(quantization.zeroPoint[0])) if quantization else (dtype,)

    def add_tensor(self, shape, dtype, *quantization):
        self.dtypes = [*self.dtypes[: len(self.subgraph.tensors)], np.dtype(dtype)]
        return super().add_tensor(shape, dtype, *quantization)

    def add_random_input(self, *shape, **encoding):
        """Add an input that tests fill with random values. `encoding` has the arguments of `make_encoding`."""
        return self.add_input(shape, *self.make_encoding(**encoding))

    def add_fixed_input(self, values, *quantization):
        """Add an input that tests fill with `values`."""
        index = self.add_input(values.shape, values.dtype, *quantization)
        self.feeds[index] = values
        return index

    def add_operand(self, values, *quantization, is_runtime_input=False):
        """Add `values` as a constant, or as an input if `is_runtime_input` is true."""
        if is_runtime_input:
            return self.add_fixed_input(values, *quantization)
        return self.add_constant(values, *quantization)

    def add_random_constant(self, *shape, **encoding):
        dtype, *quantization = self.make_encoding(**encoding)
        return self.add_constant(generate_values(shape, dtype, self.random), *quantization)

    def add_ints(self, values):
        """Add an int32 constant."""
        return self.add_constant(np.array(values, I32))

    def add_op(self, name, inputs, options="", output=None, **fields):
        """Add an operator and return its one output, whose encoding is `output`, or else that of the first input."""
        result = self.add_tensor((), *(output or self.get_encoding(inputs[0])))
        self.add_operator(name, inputs, [result], options, **fields)
        return result

    def add_unsupported_op(self, x, y, name="MUL"):
        """Add a node that stays on the host. NeonLite declines its fused tanh, which the host's kernel ignores."""
        return self.add_op(name, [x, y], name.title(), fusedActivationFunction=TANH)

    def add_weights(
        self, x, shape, axis, values=None, zero_point=121, per_channel=True, quantized=False, is_runtime_input=False
    ):
        """Add and return weights of `shape`, whose output channels lie along `axis`, and a bias for the input `x`.

        A float net gets int8 weights if `quantized` is true. `values` replaces random integer weights, and `zero_point`
        applies only to uint8 weights.
        """
        add_operand = functools.partial(self.add_operand, is_runtime_input=is_runtime_input)
        channel_count = shape[axis]
        depth = math.prod(shape) // channel_count
        self.depth = max(self.depth, depth)
        self.magnitude = 2
        if self.dtype == F32 and not quantized:
            values = generate_values(shape, F32, self.random) / np.float32(2 * depth**0.5)
            return [add_operand(values), add_operand(generate_values(channel_count, F32, self.random))]
        dtype = U8 if self.dtype == U8 else I8
        if values is None:
            values = generate_values(shape, dtype, self.random).clip(-127 if dtype == I8 else 0, None)
        per_channel = per_channel and dtype == I8
        scale_count = channel_count if per_channel else 1
        scales = self.random.uniform(0.5, 1, scale_count).astype(F32) / np.float32(90 * depth**0.5)
        weights = add_operand(values, scales, zero_point if dtype == U8 else 0, axis if per_channel else 0)
        if quantized:
            return [weights, self.add_random_constant(channel_count)]
        bias = self.random.integers(-5000, 5000, channel_count).astype(I64 if self.dtype == I16 else I32)
        input_scale = np.float32(self.get_encoding(x)[1])
        return [weights, add_operand(bias, scales * input_scale)]

    def add_weighted_op(self, name, options, x, shape, axis, bias=True, weights=None, **fields):
        """Add an operator with random weights of `shape`. `weights` has further arguments for `add_weights`."""
        weight_settings = {"per_channel": name != "FULLY_CONNECTED", **(weights or {})}
        weights_index, bias_index = self.add_weights(x, shape, axis, **weight_settings)
        inputs = [x, weights_index, bias_index if bias else OMITTED_INPUT]
        return self.add_op(name, inputs, options, self.make_encoding(scale=0.06, zero_point=5), **fields)

    def add_conv(self, x, input_channels, output_channels, size=1, **settings):
        shape = (output_channels, *to_pair(size), input_channels)
        return self.add_weighted_op("CONV_2D", "Conv2D", x, shape, 0, **build_window_fields(**settings))

    def add_depthwise(self, x, channels, size=3, multiplier=1, **settings):
        shape = (1, *to_pair(size), channels * multiplier)
        fields = build_window_fields(depthMultiplier=multiplier, **settings)
        return self.add_weighted_op("DEPTHWISE_CONV_2D", "DepthwiseConv2D", x, shape, 3, **fields)

    def add_dense(self, x, input_channels, output_channels, **fields):
        shape = (output_channels, input_channels)
        return self.add_weighted_op("FULLY_CONNECTED", "FullyConnected", x, shape, 0, **fields)

    def add_pool(self, name, x, size, **settings):
        height, width = to_pair(size)
        self.depth = max(self.depth, height * width)
        self.magnitude = 2
        fields = build_window_fields(dilation=None, filterHeight=height, filterWidth=width, **settings)
        return self.add_op(name, [x], "Pool2D", **fields)

    def get_operator_name(self, operator):
        return OPERATOR_NAMES[self._model.operatorCodes[operator.opcodeIndex].builtinCode]

    def finish(self, *outputs):
        """Make `outputs` the current subgraph's outputs, and return the net."""
        self.add_outputs(*outputs)
        return self


def to_pair(value):
    return value if isinstance(value, tuple) else (value, value)


def build_window_fields(stride=1, dilation=1, padding=SAME, activation=0, **fields):
    """Return the option fields of a convolution or a pool. A pool passes None for `dilation`."""
    if dilation:
        fields["dilationHFactor"], fields["dilationWFactor"] = to_pair(dilation)
    fields["strideH"], fields["strideW"] = to_pair(stride)
    return {"padding": padding, "fusedActivationFunction": activation, **fields}


def generate_values(shape, dtype, random):
    """Return random values: normal floats, 8- and 16-bit integers of any value, or wider integers within +-1000."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape) * 2, dtype)
    if dtype.kind == "c":
        return np.asarray(generate_values(shape, F32, random) + 1j * generate_values(shape, F32, random), dtype)
    low, high = get_limits(dtype) if dtype.itemsize < 4 else (-1000, 1000)
    return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))


def serialize_model(net):
    """Return the FlatBuffer of `net`, which may already be serialized."""
    return net if isinstance(net, bytes) else net.to_bytes()
