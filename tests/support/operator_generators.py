"""Generates a random model of each operator, with shapes around the tile edges, options and quantization.

A generator takes an `OperatorCase`, adds the operator and its operands, and returns the output or a list of outputs.
"""

import math
import random

import numpy as np
from hypothesis import strategies as st
from neonlite.converter.writer import SAME, VALID
from neonlite.graph.tensor import BOOL, BYTES, F16, F32, I8, I16, I32, I64, U8, get_limits

from support.harness import create_builtin_interpreter
from support.net import Net, generate_values

TILE_EDGE_SIZES = (17, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 31, 32, 33, 63, 64, 65, 130)
QUANTIZED = (I8, U8, I16)
GENERATORS = {}


class OperatorCase(Net):
    """A net for testing the operator `name`. `draw` returns a value from a Hypothesis strategy.

    The first option of every draw is an edge case, since Hypothesis starts with it.
    """

    def __init__(self, name, dtype, draw):
        self.name, self.draw = name, draw
        super().__init__(dtype, self.draw_int(0, 2**16))
        self.checks = {"steps": 0}
        """Keyword arguments for `assert_matches_reference`."""

    def draw_int(self, low, high):
        return self.draw_choice(range(high, low - 1, -1)) if high - low < 20 else self.draw(st.integers(low, high))

    def draw_choice(self, options):
        return self.draw(st.sampled_from(list(options)))

    def draw_bool(self):
        return self.draw_choice([True, False])

    def draw_tile_edge(self):
        return self.draw_choice(TILE_EDGE_SIZES)

    def draw_shape(self, lowest_rank=1, highest_rank=4):
        rank = self.draw_int(lowest_rank, highest_rank)
        return (*(self.draw_int(1, 3 if rank > 3 else 6) for _ in range(rank - 1)), self.draw_tile_edge())[:rank]

    def draw_image_shape(self):
        return self.draw_int(1, 2), self.draw_int(1, 9), self.draw_choice([15, 1, 2, 6, 7, 8]), self.draw_tile_edge()

    def draw_broadcastable_shape(self, shape):
        return tuple(1 if self.draw_int(0, 2) == 0 else extent for extent in shape)[self.draw_int(0, len(shape)) // 2 :]

    def draw_quantization(self, low=0.02, high=0.2):
        return {"scale": float(np.float32(self.random.uniform(low, high))), "zero_point": self.draw_int(-100, 100)}

    def add_random_operand(self, shape, **encoding):
        """Add an input, or one time in four a constant."""
        if self.draw_int(0, 3):
            return self.add_random_input(*shape, **encoding)
        return self.add_random_constant(*shape, **encoding)

    def add_indices(self, values, dtypes=(I32, I64)):
        return self.add_operand(np.asarray(values, self.draw_choice(dtypes)), is_runtime_input=self.draw_bool())

    def draw_window(self, extents, size, dilated=True):
        stride = (self.draw_int(1, 3), self.draw_int(1, 2))
        dilation = (self.draw_choice([1, 2]), self.draw_choice([2, 1, 3])) if dilated else (1, 1)
        fits = all((taps - 1) * gap < extent for taps, gap, extent in zip(size, dilation, extents))
        settings = {
            "stride": stride,
            "padding": self.draw_choice([SAME, VALID]) if fits else SAME,
            "activation": self.draw_int(0, 3),
        }
        return settings | {"dilation": dilation} if dilated else settings

    def allow_rounding(self, **checks):
        """Allow one step of error, for an operator that does more than copy values or compute on plain integers."""
        if self.dtype in (F32, *QUANTIZED) or self.dtype.kind == "c":
            self.checks = {"steps": 1, **checks}

    def add_tested_op(self, inputs, options="", output=None, **fields):
        """Add the operator under test. The arguments are those of `add_op`."""
        return self.add_op(self.name, inputs, options, output, **fields)


class SeededCase(OperatorCase):
    """An `OperatorCase` that draws from a seeded generator, without Hypothesis."""

    def __init__(self, name, dtype, seed):
        self.chooser = random.Random(f"{name} {dtype} {seed}")
        super().__init__(name, dtype, draw=None)

    def draw_int(self, low, high):
        return self.chooser.randint(low, high)

    def draw_choice(self, options):
        return self.chooser.choice(list(options))


def generate_model(case):
    """Run the generator of `case.name`, and return `case` as a finished net."""
    outputs = GENERATORS[case.name](case)
    return case.finish(*(outputs if isinstance(outputs, list) else [outputs]))


def register_generator(*names):
    """Return a decorator that registers a function as the generator of the operators in `names`."""

    def register(function):
        GENERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def get_options_name(name):
    """Return the name of the options table of the operator `name`: "MirrorPad" for "MIRROR_PAD"."""
    return name.title().replace("_", "")


def move_away_from(values, center):
    """Replace the integer `values` within 32 of `center` with one that is 64 from it."""
    middle = sum(get_limits(values.dtype)) / 2
    distant = center + (64 if center < middle else -64)
    return np.asarray(np.where(np.abs(values.astype(int) - center) < 32, distant, values), values.dtype)


@register_generator("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE")
def generate_arithmetic(net):
    shape, fields = net.draw_shape(0, 5), {}
    encodings = [
        net.make_encoding(**net.draw_quantization()),
        net.make_encoding(**net.draw_quantization()),
        net.make_encoding(**net.draw_quantization(0.1, 0.4)),
    ]
    x, y = (generate_values(net.draw_broadcastable_shape(shape), net.dtype, net.random) for _ in range(2))
    if net.name == "DIV" and net.dtype != F32:
        # The reference overflows a shift for a quotient under one step, so both operands stay far from zero.
        centers = [(*encoding, 0, 0)[2] for encoding in encodings[:2]] if net.dtype != I32 else [0, 0]
        x, y = (move_away_from(values, center) for values, center in zip((x, y), centers))
        if net.dtype != I32:
            encodings[2] = (
                net.dtype,
                encodings[0][1] / encodings[1][1] / (8 if net.dtype in BYTES else 2048),
                encodings[2][2],
            )
    x = net.add_fixed_input(x, *encodings[0][1:])
    y = net.add_operand(y, *encodings[1][1:], is_runtime_input=net.draw_bool())
    if net.name != "SQUARED_DIFFERENCE":
        fields = {"options": get_options_name(net.name), "fusedActivationFunction": net.draw_choice([0, 1, 2, 3])}
    net.allow_rounding()
    net.magnitude = 2
    return net.add_tested_op([x, y], output=encodings[2], **fields)


@register_generator("MAXIMUM", "MINIMUM", "LOGICAL_AND", "LOGICAL_OR")
def generate_exact_binary(net):
    shape = net.draw_shape(0, 4)
    return net.add_tested_op(
        [
            net.add_random_input(*net.draw_broadcastable_shape(shape)),
            net.add_random_operand(net.draw_broadcastable_shape(shape)),
        ]
    )


@register_generator("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def generate_comparison(net):
    shape, first = net.draw_shape(0, 4), net.draw_quantization(0.001, 0.02)
    dtype, *quantization = net.make_encoding(**first)
    values = generate_values(shape, dtype, net.random)
    others = np.where(
        net.random.random(shape) < 0.5, values, generate_values(net.draw_broadcastable_shape(shape), dtype, net.random)
    )
    second = net.make_encoding(**net.draw_quantization(0.001, 0.02))[1:] if net.draw_bool() else quantization
    return net.add_tested_op(
        [net.add_fixed_input(values, *quantization), net.add_fixed_input(others, *second)], output=(BOOL,)
    )


@register_generator("FLOOR_DIV", "FLOOR_MOD")
def generate_floor_division(net):
    shape = net.draw_shape(0, 4)
    divisors = generate_values(net.draw_broadcastable_shape(shape), net.dtype, net.random)
    divisors = divisors if net.dtype == F32 else np.where(np.abs(divisors // 9) < 2, 7, divisors // 9).astype(net.dtype)
    return net.add_tested_op(
        [
            net.add_random_input(*shape),
            net.add_operand(np.asarray(divisors), *net.make_encoding()[1:], is_runtime_input=net.draw_bool()),
        ]
    )


@register_generator("POW")
def generate_power(net):
    shape = net.draw_shape(0, 4)
    exponents = net.random.integers(0, 8, net.draw_broadcastable_shape(shape)) / (2 if net.dtype == F32 else 1)
    net.allow_rounding()
    bases = net.random.uniform(-9, 9, shape)
    return net.add_tested_op(
        [
            net.add_fixed_input(np.asarray(bases, net.dtype)),
            net.add_operand(np.asarray(exponents, net.dtype), is_runtime_input=net.draw_bool()),
        ]
    )


@register_generator("ADD_N")
def generate_add_n(net):
    shape = net.draw_shape()
    net.allow_rounding()
    net.magnitude = 4
    return net.add_tested_op([net.add_random_input(*shape) for _ in range(net.draw_int(2, 4))])


@register_generator("NEG", "SIGN", "CEIL", "FLOOR", "ROUND", "LOGICAL_NOT")
def generate_exact_unary(net):
    return net.add_tested_op([net.add_random_input(*net.draw_shape(0))])


@register_generator("ABS", "ELU", "EXP", "SIN", "COS", "SQUARE", "HARD_SWISH", "GELU", "LEAKY_RELU")
@register_generator("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def generate_unary(net):
    fields = {"GELU": {"approximate": net.draw_bool()}, "LEAKY_RELU": {"alpha": net.draw_choice([0.2, 1.5])}}.get(
        net.name
    )
    net.allow_rounding()
    net.magnitude, encoding = 1, net.draw_quantization()
    # The reference's int16 RELU6 does not rescale.
    output = net.make_encoding(**(encoding if (net.name, net.dtype) == ("RELU6", I16) else net.draw_quantization()))
    return net.add_tested_op(
        [net.add_random_input(*net.draw_shape(0), **encoding)],
        get_options_name(net.name) if fields else "",
        output,
        **(fields or {}),
    )


@register_generator("LOG", "SQRT", "RSQRT")
def generate_unary_of_positive(net):
    dtype, *quantization = net.make_encoding(**net.draw_quantization())
    values = generate_values(net.draw_shape(0), dtype, net.random)
    values = np.abs(values) if dtype == F32 else values.clip(quantization[1], None)
    net.allow_rounding()
    return net.add_tested_op(
        [net.add_fixed_input(np.asarray(values, dtype), *quantization)],
        output=net.make_encoding(**net.draw_quantization(0.02, 0.05)),
    )


@register_generator("LOGISTIC", "TANH")
def generate_sigmoid(net):
    scale, zero_point = (1 / 256, -128) if net.name == "LOGISTIC" else (1 / 128, 0)
    net.allow_rounding()
    output = (I16, 2**-15, 0) if net.dtype == I16 else net.make_encoding(scale=scale, zero_point=zero_point)
    return net.add_tested_op(
        [
            net.add_random_input(
                *net.draw_shape(0), **(net.draw_quantization() if net.draw_bool() else {"scale": 1 / 16})
            )
        ],
        output=output,
    )


@register_generator("PRELU")
def generate_prelu(net):
    shape = net.draw_shape(1, 4)
    slopes = net.add_random_operand(
        net.draw_broadcastable_shape(shape),
        dtype=I8 if net.dtype == I16 else None,
        **net.draw_quantization(0.002, 0.008),
    )
    net.allow_rounding()
    return net.add_tested_op(
        [net.add_random_input(*shape, **net.draw_quantization()), slopes],
        output=net.make_encoding(**net.draw_quantization(0.1, 0.2)),
    )


@register_generator("SELECT", "SELECT_V2")
def generate_select(net):
    shape = (2, *net.draw_shape(0, 4))  # With one element in all, the host keeps the declared shape.
    shapes = (
        [net.draw_broadcastable_shape(shape) for _ in range(2)]
        if net.name == "SELECT_V2"
        else [net.draw_choice([shape[:1], shape, ()]), shape]
    )
    return net.add_tested_op(
        [net.add_random_input(*shapes[0], dtype=BOOL), net.add_random_input(*shape), net.add_random_operand(shapes[1])],
        output=net.make_encoding(),
    )


@register_generator("CAST")
def generate_cast(net):
    values = generate_values(net.draw_shape(0), net.dtype, net.random)
    values = np.abs(values * 9).clip(0, 127) if net.dtype == F32 else values
    values = np.asarray(np.abs(values.real * 9) + 1j * values.imag, net.dtype) if net.dtype.kind == "c" else values
    outputs = [F32, I8, U8, I16, I32, I64, BOOL, net.dtype]
    return net.add_tested_op([net.add_fixed_input(np.asarray(values))], output=(net.draw_choice(outputs),))


@register_generator("QUANTIZE")
def generate_quantize(net):
    targets = {F32: QUANTIZED, I8: QUANTIZED, U8: QUANTIZED, I16: (I8, I16, I32), I32: (I8, I16)}[net.dtype]
    source = (I32, 0.004, 0) if net.dtype == I32 else net.make_encoding(**net.draw_quantization())
    target = net.draw_choice(targets)
    net.checks = {"steps": 1}
    return net.add_tested_op(
        [net.add_input(net.draw_shape(0), *source)],
        output=(I32, 1e-5, 0) if target == I32 else net.make_encoding(target, **net.draw_quantization()),
    )


@register_generator("DEQUANTIZE")
def generate_dequantize(net):
    net.allow_rounding()
    x = (
        net.add_random_operand(net.draw_shape())
        if net.dtype == F16
        else net.add_random_input(*net.draw_shape(0), **net.draw_quantization())
    )
    return net.add_tested_op([x], output=(F32,), version=3)


@register_generator("CONV_2D")
def generate_convolution(net):
    *space, inputs = net.draw_image_shape()
    size = (net.draw_int(1, 3), net.draw_choice([3, 1, 2]))
    groups = net.draw_choice([1, 2, 1, 3])
    settings = net.draw_window(space[1:], size) | {"weights": {"is_runtime_input": net.draw_choice([False, True])}}
    net.allow_rounding()
    return net.add_conv(
        net.add_random_input(*space, inputs * groups, **net.draw_quantization(0.03, 0.06)),
        inputs,
        net.draw_tile_edge() * groups,
        size,
        **settings,
    )


@register_generator("DEPTHWISE_CONV_2D")
def generate_depthwise(net):
    shape = net.draw_image_shape()
    size = (net.draw_choice([3, 1, 2, 5]), net.draw_choice([3, 1, 4]))
    settings = net.draw_window(shape[1:3], size) | {"weights": {"is_runtime_input": net.draw_choice([False, True])}}
    net.allow_rounding()
    return net.add_depthwise(
        net.add_random_input(*shape, **net.draw_quantization(0.03, 0.06)),
        shape[-1],
        size,
        net.draw_choice([1, 2, 1, 3]),
        **settings,
    )


@register_generator("CONV_3D")
def generate_convolution_3d(net):
    inputs, size = net.draw_tile_edge(), [net.draw_int(1, 3) for _ in range(3)]
    x = net.add_random_input(net.draw_int(1, 2), 5, 6, 7, inputs)
    fields = {f"stride{axis}": net.draw_int(1, 2) for axis in "DHW"} | {
        f"dilation{axis}Factor": net.draw_choice([1, 2]) for axis in "DHW"
    }
    net.allow_rounding()
    inputs = [
        x,
        *net.add_weights(x, (*size, inputs, net.draw_tile_edge()), 4, is_runtime_input=net.draw_choice([False, True])),
    ]
    return net.add_tested_op(
        inputs, "Conv3D", padding=net.draw_choice([SAME, VALID]), fusedActivationFunction=net.draw_int(0, 1), **fields
    )


@register_generator("TRANSPOSE_CONV")
def generate_transposed_convolution(net):
    (batch, *extents, inputs) = net.draw_image_shape()
    outputs = net.draw_tile_edge()
    padding = net.draw_choice([SAME, VALID])
    size = (net.draw_int(1, 4), net.draw_int(1, 3))
    stride = (net.draw_int(1, 2), net.draw_int(1, 3))
    output_extents = [
        (n - 1) * s + (1 if padding == SAME else k) + net.draw_int(0, s - 1) for n, k, s in zip(extents, size, stride)
    ]
    x = net.add_random_input(batch, *extents, inputs)
    weights, bias = net.add_weights(x, (outputs, *size, inputs), 0, is_runtime_input=net.draw_choice([False, True]))
    net.allow_rounding()
    fields = {
        "padding": padding,
        "strideH": stride[0],
        "strideW": stride[1],
        "fusedActivationFunction": net.draw_choice([0, 1]),
    }
    return net.add_tested_op(
        [net.add_ints([batch, *output_extents, outputs]), weights, x, bias],
        "TransposeConv",
        net.make_encoding(scale=0.06),
        **fields,
    )


@register_generator("FULLY_CONNECTED")
def generate_dense(net):
    shape = net.draw_shape(2, 4)
    weights = {"is_runtime_input": net.draw_choice([False, True]), "per_channel": net.draw_choice([False, True])}
    fields = {
        "keepNumDims": net.draw_bool(),
        "fusedActivationFunction": net.draw_choice([0, 1, 3]),
        "bias": net.draw_bool(),
    }
    net.allow_rounding()
    return net.add_dense(
        net.add_random_input(*shape, **net.draw_quantization(0.03, 0.06)),
        shape[-1],
        net.draw_tile_edge(),
        weights=weights,
        **fields,
    )


@register_generator("BATCH_MATMUL")
def generate_batch_matmul(net):
    batch = net.draw_shape(1, 4)[:-1]
    (rows, depth, columns) = (net.draw_tile_edge() for _ in range(3))
    flip_x, flip_y = net.draw_bool(), net.draw_bool()
    x = net.add_random_input(
        *net.draw_broadcastable_shape(batch),
        *(rows, depth)[:: -1 if flip_x else 1],
        **net.draw_quantization(0.03, 0.06),
    )
    y = net.add_random_operand(
        (*net.draw_broadcastable_shape(batch), *(depth, columns)[:: -1 if flip_y else 1]),
        **net.draw_quantization(0.03, 0.06),
    )
    net.allow_rounding()
    net.depth, net.magnitude = depth, 4 * depth**0.5
    return net.add_tested_op([x, y], "BatchMatMul", net.make_encoding(scale=0.4 * depth**0.5), adjX=flip_x, adjY=flip_y)


@register_generator("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def generate_pool(net):
    shape = net.draw_image_shape()
    size = (net.draw_int(1, 3), net.draw_int(1, 4))
    if net.name != "MAX_POOL_2D" and net.dtype not in BYTES:
        net.allow_rounding()
    return net.add_pool(
        net.name, net.add_random_input(*shape), size, **net.draw_window(shape[1:3], size, dilated=False)
    )


@register_generator("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL", "REDUCE_PROD")
def generate_reduction(net):
    shape, output = net.draw_shape(1, 5), None
    axes = [net.draw_int(-len(shape), len(shape) - 1) for _ in range(net.draw_int(1, 2))]
    count = math.prod(shape[axis] for axis in {axis % len(shape) for axis in axes})
    values = generate_values(shape, net.dtype, net.random)
    if net.dtype == BOOL:
        values = (net.random.random(shape) < 1 / count) ^ (net.name in ("REDUCE_ALL", "REDUCE_PROD"))
    elif net.name == "REDUCE_PROD":
        dtype, scale, zero_point = (*net.make_encoding(), 1, 0)[:3]
        factors = net.random.choice([-1, 1], shape) * (
            net.random.uniform(0.9, 1.1, shape) if dtype != I32 and dtype != I64 else 1
        )
        values = (factors / scale + zero_point).astype(dtype)
    if net.name in ("MEAN", "SUM", "REDUCE_PROD"):
        net.allow_rounding()
        net.depth = count
        net.magnitude = 2 * count**0.5 * (net.name == "SUM") + 1
        output = net.make_encoding(scale=0.04 * (count**0.5 if net.name == "SUM" else 1), zero_point=9)
    return net.add_tested_op(
        [net.add_fixed_input(values, *net.make_encoding()[1:]), net.add_ints(axes)],
        "Reducer",
        output,
        keepDims=net.draw_bool(),
    )


@register_generator("ARG_MAX", "ARG_MIN")
def generate_arg_extremum(net):
    shape = net.draw_shape()
    (dtype, code) = net.draw_choice([(I64, 4), (I32, 2)])
    values = generate_values(shape, net.dtype, net.random)
    if net.dtype != BOOL:  # Coarser values create ties.
        values = values.round() if net.dtype == F32 else values // 32
    inputs = [
        net.add_fixed_input(values, *net.make_encoding()[1:]),
        net.add_ints([net.draw_int(-len(shape), len(shape) - 1)]),
    ]
    return net.add_tested_op(inputs, get_options_name(net.name), (dtype,), outputType=code)


@register_generator("UNSORTED_SEGMENT_PROD")
def generate_segment_product(net):
    shape, segment_count = net.draw_shape(), net.draw_int(1, 3)
    segments = [net.draw_int(-1, segment_count - 1) for _ in range(min(shape[0], 6))]
    values = net.random.integers(-5, 6, (len(segments), *shape[1:])).astype(net.dtype)
    return net.add_tested_op([net.add_fixed_input(values), net.add_ints(segments), net.add_ints(segment_count)])


@register_generator("CUMSUM")
def generate_cumulative_sum(net):
    shape = net.draw_shape()
    axis = net.draw_int(-len(shape), len(shape) - 1)
    net.allow_rounding()
    net.depth, net.magnitude = shape[axis], 2
    return net.add_tested_op(
        [net.add_random_input(*shape), net.add_ints(axis)], "Cumsum", exclusive=net.draw_bool(), reverse=net.draw_bool()
    )


@register_generator("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION")
def generate_normalization(net):
    shape = net.draw_shape()
    options, fields, scale, zero_point = {
        "SOFTMAX": ("Softmax", {"beta": net.draw_choice([1.0, 0.3])}, 1 / 256, -128),
        "LOG_SOFTMAX": ("LogSoftmax", {}, 1 / 16, 127),
        "L2_NORMALIZATION": ("L2Norm", {}, 1 / 128, 0),
    }[net.name]
    net.allow_rounding()
    net.depth, net.magnitude = shape[-1], net.name == "LOG_SOFTMAX"
    output = (I16, 2**-15, 0) if net.dtype == I16 else net.make_encoding(scale=scale, zero_point=zero_point)
    return net.add_tested_op(
        [net.add_random_input(*shape, **net.draw_quantization(0.01, 0.05))], options, output, **fields
    )


@register_generator("LOCAL_RESPONSE_NORMALIZATION")
def generate_local_response_normalization(net):
    net.allow_rounding(oracle=create_builtin_interpreter)  # The reference's window lacks its last channel.
    shape = net.draw_image_shape()
    net.depth = shape[-1]  # The host keeps a running sum.
    fields = {"radius": net.draw_int(0, 5), "bias": 2.0, "alpha": 0.1, "beta": net.draw_choice([0.75, 0.5, 1.0])}
    return net.add_tested_op([net.add_random_input(*shape)], get_options_name(net.name), **fields)


@register_generator("SHAPE", "RANK")
def generate_shape_query(net):
    wide = net.name == "SHAPE" and net.draw_bool()
    fields = {"outType": 4 if wide else 2} if net.name == "SHAPE" else {}
    return net.add_tested_op(
        [net.add_random_input(*net.draw_shape(0, 6))], get_options_name(net.name), (I64 if wide else I32,), **fields
    )


@register_generator("RESHAPE")
def generate_reshape(net):
    shape = net.draw_shape(1, 8)
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints([-1, *net.random.permutation(shape)[1:]])])


@register_generator("SQUEEZE")
def generate_squeeze(net):
    shape = (1, *net.draw_shape(), 1)
    return net.add_tested_op(
        [net.add_random_input(*shape)], "Squeeze", squeezeDims=net.draw_choice([[-1], [], [0, -1]])
    )


@register_generator("EXPAND_DIMS")
def generate_expand_dims(net):
    shape = net.draw_shape(0)
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints(net.draw_int(-len(shape) - 1, len(shape)))])


@register_generator("BROADCAST_TO")
def generate_broadcast_to(net):
    shape = net.draw_shape(1, 8)
    return net.add_tested_op(
        [net.add_random_input(*net.draw_broadcastable_shape(shape)), net.add_ints(shape)], version=2
    )


@register_generator("FILL")
def generate_fill(net):
    return net.add_tested_op([net.add_ints(net.draw_shape()), net.add_random_operand(())], output=net.make_encoding())


@register_generator("RANGE")
def generate_range(net):
    start = net.draw_int(-5, 5)
    step = net.draw_choice([-3, 1, 2]) * (0.3 if net.dtype == F32 else 1)
    numbers = (start, start + step * net.draw_tile_edge() + (net.dtype != F32 and step > 0), step)
    operands = [net.add_constant(np.array(number, net.dtype)) for number in numbers]
    return net.add_op("ADD", [net.add_tested_op(operands, output=(net.dtype,)), net.add_random_input()], "Add")


@register_generator("TILE")
def generate_tile(net):
    shape = net.draw_shape()
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints([net.draw_int(1, 3) for _ in shape])])


@register_generator("TRANSPOSE")
def generate_transpose(net):
    shape = (net.draw_tile_edge(), *net.draw_shape(1, 5))
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints(net.random.permutation(len(shape)))])


@register_generator("PAD", "PADV2", "MIRROR_PAD")
def generate_pad(net):
    shape, mode = net.draw_shape(1, 5), net.draw_int(0, 1)
    max_padding = [min(extent - 1 + mode, 3) if net.name == "MIRROR_PAD" else 2 for extent in shape]
    inputs = [
        net.add_random_input(*shape),
        net.add_ints([[net.draw_int(0, n), net.draw_int(0, n)] for n in max_padding]),
    ]
    if net.name == "MIRROR_PAD":
        return net.add_tested_op(inputs, "MirrorPad", mode=mode)
    return net.add_tested_op([*inputs, net.add_random_operand((1,))] if net.name == "PADV2" else inputs)


@register_generator("CONCATENATION")
def generate_concatenation(net):
    shape = net.draw_shape(1, 5)
    axis = net.draw_int(0, len(shape) - 1)
    shapes = [(*shape[:axis], net.draw_tile_edge(), *shape[axis + 1 :]) for _ in range(net.draw_int(0, 2))]
    return net.add_tested_op(
        [net.add_random_input(*shape), *map(net.add_random_operand, shapes)],
        "Concatenation",
        axis=axis - net.draw_bool() * len(shape),
    )


@register_generator("PACK")
def generate_pack(net):
    shape, count = net.draw_shape(0), net.draw_int(1, 3)
    return net.add_tested_op(
        [net.add_random_input(*shape) for _ in range(count)],
        "Pack",
        valuesCount=count,
        axis=net.draw_int(-1, len(shape)),
    )


@register_generator("UNPACK", "SPLIT", "SPLIT_V")
def generate_split(net):
    shape, count = net.draw_shape(), net.draw_int(1, 3)
    axis = net.draw_int(0, len(shape) - 1)
    x = net.add_random_input(*shape[:axis], count * (1 if net.name == "UNPACK" else shape[axis]), *shape[axis + 1 :])
    outputs = [net.add_tensor((), *net.make_encoding()) for _ in range(count)]
    if net.name == "UNPACK":
        net.add_operator(net.name, [x], outputs, "Unpack", num=count, axis=axis)
    else:
        inputs = (
            [net.add_ints(axis), x]
            if net.name == "SPLIT"
            else [x, net.add_ints([-1, *[1] * (count - 1)]), net.add_ints(axis - len(shape))]
        )
        net.add_operator(net.name, inputs, outputs, get_options_name(net.name), numSplits=count)
    return outputs


@register_generator("SLICE")
def generate_slice(net):
    shape = net.draw_shape(1, 5)
    dtype = net.draw_choice([I32, I64])
    is_runtime_input = net.draw_bool()
    origin = [net.draw_int(0, extent - 1) // 2 for extent in shape]
    size = [
        net.draw_int(1, extent - start) if is_runtime_input or net.draw_bool() else -1
        for start, extent in zip(origin, shape)
    ]
    return net.add_tested_op(
        [
            net.add_random_input(*shape),
            net.add_operand(np.array(origin, dtype), is_runtime_input=is_runtime_input),
            net.add_constant(np.array(size, dtype)),
        ]
    )


@register_generator("STRIDED_SLICE")
def generate_strided_slice(net):
    shape = net.draw_shape(1, 4)
    masks = dict.fromkeys(["beginMask", "endMask", "ellipsisMask", "newAxisMask", "shrinkAxisMask"], 0)
    entries, axes = [], list(shape)
    while axes and (not entries or net.draw_int(0, 4)):
        bit = 1 << len(entries)
        kind = net.draw_choice(["range", "shrinkAxisMask", "range", "newAxisMask", "ellipsisMask"])
        if kind in ("newAxisMask", "ellipsisMask") and not masks[kind] and len(axes) > 1:
            masks[kind] = bit
            axes = axes[-1:] if kind == "ellipsisMask" else axes
            entries.append((0, 0, 1))
            if kind == "ellipsisMask":
                entries.append((0, axes.pop(), 2))
            continue
        extent = axes.pop(0)
        if kind == "shrinkAxisMask":
            masks[kind] |= bit
            entries.append((net.draw_int(-extent, extent - 1), 0, 1))
            continue
        step = net.draw_choice([-1, 1, 2, -3, 5])
        bounds = (net.draw_int(-extent - 1, extent) // 3, extent + net.draw_choice([-1, 0, 2]))
        entries.append((*bounds[:: 1 if step > 0 else -1], step))
        masks[net.draw_choice(["beginMask", "endMask"])] |= bit * net.draw_bool()
    return net.add_tested_op([net.add_random_input(*shape), *map(net.add_ints, zip(*entries))], "StridedSlice", **masks)


@register_generator("REVERSE_V2")
def generate_reverse(net):
    shape = net.draw_shape(1, 5)
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints([net.draw_int(0, len(shape) - 1)])])


@register_generator("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def generate_space_and_depth(net):
    (batch, height, width, channels) = net.draw_image_shape()
    block = net.draw_int(1, 3)
    to_space = net.name == "DEPTH_TO_SPACE"
    shape = (
        (batch, height, width, channels * block**2) if to_space else (batch, height * block, width * block, channels)
    )
    return net.add_tested_op([net.add_random_input(*shape)], get_options_name(net.name), blockSize=block)


@register_generator("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND")
def generate_space_and_batch(net):
    block = [net.draw_int(1, 3) for _ in range(net.draw_int(1, 2))]
    reduced = [net.draw_int(3, 5) for _ in block]
    margins = [[net.draw_int(0, 1), net.draw_int(0, 1)] for _ in block]
    if net.name == "BATCH_TO_SPACE_ND":
        shape = (2 * math.prod(block), *reduced, net.draw_tile_edge())
    else:
        shape = (2, *(n * size - sum(pair) for n, size, pair in zip(reduced, block, margins)), net.draw_tile_edge())
    return net.add_tested_op([net.add_random_input(*shape), net.add_ints(block), net.add_ints(margins)])


@register_generator("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def generate_resize(net):
    if net.name == "RESIZE_BILINEAR" and net.dtype in (F32, U8):
        net.allow_rounding()
    net.magnitude = 2
    fields = net.draw_choice([{"halfPixelCenters": True}, {}, {"alignCorners": True}])
    shape = net.draw_image_shape()
    # A coordinate's rounding error grows with the image size, and Arm hosts compute it with a fused multiply-add.
    net.depth = max(shape[1:3]) ** 2
    return net.add_tested_op(
        [net.add_random_input(*shape), net.add_ints([net.draw_int(1, 19), net.draw_int(1, 12)])],
        get_options_name(net.name),
        **fields,
    )


@register_generator("GATHER")
def generate_gather(net):
    shape = net.draw_shape()
    axis = net.draw_int(0, len(shape) - 1)
    batch_axes = net.draw_choice(range(axis + 1))
    indices = net.random.integers(0, shape[axis], (*shape[:batch_axes], *net.draw_shape(0, 2)))
    return net.add_tested_op(
        [net.add_random_input(*shape), net.add_indices(indices)], "Gather", axis=axis, batchDims=batch_axes
    )


@register_generator("GATHER_ND", "SCATTER_ND")
def generate_nd_indexing(net):
    shape, outer = net.draw_shape(), net.draw_shape(1, 2)
    depth = net.draw_int(1, len(shape))
    coordinates = net.random.integers(0, shape[:depth], (*outer, depth))
    if net.name == "GATHER_ND":
        return net.add_tested_op([net.add_random_input(*shape), net.add_indices(coordinates)])
    return net.add_tested_op(
        [net.add_indices(coordinates, [I32]), net.add_random_input(*outer, *shape[depth:]), net.add_ints(shape)],
        output=net.make_encoding(),
    )


@register_generator("EMBEDDING_LOOKUP")
def generate_embedding_lookup(net):
    shape, widened = net.draw_shape(2, 3), net.dtype == I8 and net.draw_bool()
    indices = net.add_indices(net.random.integers(0, shape[0], net.draw_tile_edge()), [I32])
    return net.add_tested_op(
        [indices, net.add_random_input(*shape, zero_point=0)],
        output=(F32,) if widened else net.make_encoding(zero_point=0),
    )


@register_generator("DYNAMIC_UPDATE_SLICE")
def generate_dynamic_update_slice(net):
    shape = net.draw_shape()
    update = [net.draw_int(1, extent) for extent in shape]
    return net.add_tested_op(
        [
            net.add_random_input(*shape),
            net.add_random_operand(update),
            net.add_indices([net.draw_int(-1, extent) for extent in shape], [I32]),
        ]
    )


@register_generator("ONE_HOT")
def generate_one_hot(net):
    shape, depth = net.draw_shape(0, 3), net.draw_tile_edge()
    inputs = [
        net.add_indices(net.random.integers(-1, depth + 1, shape)),
        net.add_ints(depth),
        net.add_random_input(),
        net.add_random_operand(()),
    ]
    return net.add_tested_op(inputs, "OneHot", net.make_encoding(), axis=net.draw_int(-1, len(shape)))


@register_generator("REAL", "IMAG", "COMPLEX_ABS")
def generate_complex_part(net):
    if net.name == "COMPLEX_ABS":
        net.allow_rounding()
    return net.add_tested_op([net.add_random_input(*net.draw_shape(0))], output=(F32,))


@register_generator("RFFT2D")
def generate_real_fft(net):
    lengths = [net.draw_choice([1, 4, 2, 16]), net.draw_choice([512, 2, 4, 8, 32, 64, 2048])]
    net.allow_rounding()
    net.depth = math.prod(lengths) ** 0.5
    shape = [max(length + net.draw_choice([0, -1, 3]), 1) for length in lengths]
    return net.add_tested_op(
        [net.add_random_input(*net.draw_shape(1, 3)[:-1], *shape), net.add_ints(lengths)], "Rfft2d", (np.complex64,)
    )


@register_generator("ATAN2")
def generate_atan2(net):
    net.allow_rounding()
    shape = net.draw_shape(0)
    return net.add_tested_op([net.add_random_input(*shape), net.add_random_operand(shape)])


@register_generator("TOPK_V2")
def generate_top_k(net):
    shape = (*net.draw_shape(1, 3)[:-1], net.draw_choice([130, 1, 2, 7, 33, 1000]))
    values = generate_values(shape, net.dtype, net.random)
    values = np.asarray(values // 1, net.dtype) if net.draw_bool() else values  # Flooring creates ties.
    count = net.add_operand(
        np.array(min(net.draw_choice([5, 1, 2, 16, 64, 1000]), shape[-1]), I32), is_runtime_input=not net.draw_bool()
    )
    outputs = [net.add_tensor((), *net.make_encoding()), net.add_tensor((), I32)]
    net.add_operator(net.name, [net.add_fixed_input(values, *net.make_encoding()[1:]), count], outputs)
    return outputs


@register_generator("WHERE")
def generate_where(net):
    shape = net.draw_shape()
    values = generate_values(shape, net.dtype, net.random)
    values = values * (net.random.random(shape) < net.draw_choice([0.3, 0.02, 0, 1]))
    return net.add_tested_op([net.add_fixed_input(values.astype(net.dtype))], output=(I64,))


@register_generator("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def generate_nms(net):
    boxes, is_soft = net.draw_choice([300, 1, 7, 64]), net.name.endswith("5")
    corners = net.random.random((boxes, 2))
    corners = np.hstack([corners, corners + net.random.uniform(-0.1, 0.4, (boxes, 2))])
    scores = np.round(net.random.random(boxes), net.draw_choice([1, 6]))  # Quantized models give many ties.
    numbers = [
        net.draw_choice([0.3, 0.6, 0, 1]),
        net.draw_choice([0.25, -1, 0.9, 2]),
        *[net.draw_choice([0.5, 0, 0.05])] * is_soft,
    ]
    inputs = [net.add_fixed_input(corners.astype(F32)), net.add_fixed_input(scores.astype(F32))]
    inputs.append(
        net.add_operand(np.array(net.draw_choice([40, 1, 0, 400]), I32), is_runtime_input=not net.draw_bool())
    )
    inputs += [net.add_operand(np.array(number, F32), is_runtime_input=net.draw_bool()) for number in numbers]
    outputs = [net.add_tensor((), dtype) for dtype in (I32, *[F32] * is_soft, I32)]
    net.add_operator(net.name, inputs, outputs)
    net.allow_rounding(steps=0.5)  # The integer outputs must then be exact.
    return outputs
