"""Layers that compute on each element, or along one axis."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..graph.builder import normalize_axis
from ..graph.expression import Expr, cast, clamp, load, load_constant, maximum, select
from ..graph.ops import functions, normalization
from ..graph.ops.functions import ceil, floor, round_to_even
from ..graph.ops.quantized import encode_real, load_real
from ..graph.tensor import BYTES, F32, F64, I16, I32, I64, Encoding, Quantization, Tensor, get_limits, require
from .layer import BuildContext, Constant, Layer, as_constant, get_output_encoding, require_choice


def _scale(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


ACTIVATIONS: dict[str, tuple[Callable[[Expr, float, float], Expr], float, float]] = {
    "identity": (lambda x, a, b: x, 0, 0),
    "linear": (lambda x, a, b: x * a + b, 1, 0),
    "relu": (lambda x, a, b: maximum(x, 0), 0, 0),
    "bounded_relu": (lambda x, a, b: clamp(x, b, a), 6, 0),
    "leaky_relu": (lambda x, a, b: functions.prelu(x, a), 0.01, 0),
    "soft_relu": (lambda x, a, b: functions.softplus(x), 0, 0),
    "elu": (lambda x, a, b: select(x < 0, _scale(functions.expm1_of_nonpositive(x), a), x), 1, 0),
    "logistic": (lambda x, a, b: functions.logistic(x), 0, 0),
    "tanh": (lambda x, a, b: _scale(functions.tanh(_scale(x, b)), a), 1, 1),
    "swish": (lambda x, a, b: x * functions.logistic(_scale(x, a)), 1, 0),
    "hard_swish": (lambda x, a, b: functions.hard_swish(x), 0, 0),
    "gelu": (lambda x, a, b: functions.gelu(x), 0, 0),
    "abs": (lambda x, a, b: abs(x), 0, 0),
    "square": (lambda x, a, b: x * x, 0, 0),
    "sqrt": (lambda x, a, b: functions.sqrt(x), 0, 0),
}
"""Each activation function, with the default values of its parameters `a` and `b`."""

ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "nearest_even": round_to_even,
    "nearest_up": lambda x: floor(x + 0.5),
    "to_zero": lambda x: select(x < 0, ceil(x), floor(x)),
}
OPERATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}


@dataclass(frozen=True)
class Activation(Layer):
    """Applies the activation `function`, with the parameters `a` and `b`, to each element."""

    function: str
    a: float | None = None
    b: float | None = None
    quantization: Quantization | None = None

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        require_choice(self.function, ACTIVATIONS, "function")
        function, a, b = ACTIVATIONS[self.function]
        encoding = get_output_encoding(inputs[0], self.quantization)
        value = function(load_real(inputs[0]), a if self.a is None else self.a, b if self.b is None else self.b)
        return context.builder.add_elementwise(encode_real(value, encoding), encoding)


@dataclass(frozen=True, eq=False)
class BatchNormalization(Layer):
    """Computes (x - mean) / sqrt(variance + epsilon) * gamma + beta, for each channel."""

    mean: Constant
    variance: Constant
    gamma: Constant = 1.0
    beta: Constant = 0.0
    epsilon: float = 1e-5
    quantization: Quantization | None = None

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        [x] = inputs
        encoding = get_output_encoding(x, self.quantization)
        require(x.rank >= 2, f"the input has shape {list(x.shape)}, and needs a batch and a channel axis")
        channels = x.shape[context.channel_axis]
        vectors = [
            as_constant(getattr(self, name), name).values.astype(float)
            for name in ("mean", "variance", "gamma", "beta")
        ]
        require(
            all(vector.shape in ((), (channels,)) for vector in vectors),
            f"each statistic must be one value, or {channels}",
        )
        mean, variance, gamma, beta = (np.broadcast_to(vector, channels) for vector in vectors)
        require((variance + self.epsilon > 0).all(), "a variance is negative, or zero with no epsilon")
        scale = gamma / np.sqrt(variance + self.epsilon)
        shape = (channels, *[1] * (x.rank - 1 - context.channel_axis % x.rank))
        offset = beta - mean * scale
        value = load_real(x) * load_constant(scale.reshape(shape), F32) + load_constant(offset.reshape(shape), F32)
        return context.builder.add_elementwise(encode_real(value, encoding), encoding)


@dataclass(frozen=True)
class Elementwise(Layer):
    """Adds, subtracts or multiplies two tensors, which broadcast, and multiplies the result by `scale`.

    An integer result is rounded by `rounding`, and on `overflow` it will "saturate" or "wrap".
    """

    operation: str
    scale: float = 1.0
    overflow: str = "saturate"
    rounding: str = "nearest_even"
    quantization: Quantization | None = None
    input_count = 2

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        for name, choices in (("operation", OPERATIONS), ("overflow", ("saturate", "wrap")), ("rounding", ROUNDINGS)):
            require_choice(getattr(self, name), choices, name)
        x = inputs[0]
        combine = OPERATIONS[self.operation]
        if x.dtype == F32 or self.quantization or any(tensor.encoding.quantization for tensor in inputs):
            encoding, _ = (get_output_encoding(tensor, self.quantization) for tensor in inputs)
            require(x.dtype == F32 or self.overflow == "saturate", "a quantized result cannot wrap")
            value = _scale(combine(*map(load_real, inputs)), self.scale)
            if x.dtype != F32:
                value = ROUNDINGS[self.rounding](value / encoding.scale) * encoding.scale
            return context.builder.add_elementwise(encode_real(value, encoding), encoding)
        wide_dtype = I64 if x.dtype == I32 else I32
        value = combine(*(cast(load(tensor), wide_dtype) for tensor in inputs))
        if self.scale != 1:
            value = cast(clamp(ROUNDINGS[self.rounding](cast(value, F64) * self.scale), -(2**62), 2**62), I64)
        if self.overflow == "saturate":
            value = clamp(value, *get_limits(x.dtype))
        return context.builder.add_elementwise(cast(value, x.dtype))


@dataclass(frozen=True)
class Softmax(Layer):
    """Computes the softmax of `beta * x` along `axis`, by default the channels. A quantized output spans 0 to 1."""

    beta: float = 1.0
    axis: int | None = None

    def build(self, context: BuildContext, *inputs: Tensor) -> Tensor:
        [x] = inputs
        get_output_encoding(x, None)
        require(x.dtype in (F32, I16, *BYTES), f"it cannot take {x.dtype}")
        default_axis = context.channel_axis if x.rank > 1 else 0
        axis = normalize_axis(default_axis if self.axis is None else self.axis, x.rank)
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        unit_range = None
        if x.dtype == I16:
            unit_range = Quantization(2**-15)
        elif x.dtype in BYTES:
            unit_range = Quantization(2**-8, int(get_limits(x.dtype)[0]))
        probabilities = normalization.build_softmax(
            context.builder, context.builder.transpose(x, order), self.beta, Encoding(x.dtype, unit_range)
        )
        return context.builder.transpose(probabilities, order)
