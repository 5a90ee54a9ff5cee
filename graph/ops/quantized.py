"""Converts between real and stored values, so that one expression serves both float and quantized tensors."""

from __future__ import annotations

import math

import numpy as np

from ..expression import (
    Expr,
    cast,
    clamp,
    convert_signedness,
    get_literal_value,
    get_signedness_offset,
    load,
    make_reproducible,
    quantize,
    subtract_zero_point,
)
from ..tensor import DType, Encoding, Tensor, get_limits

ClampBounds = tuple[float, float]
UNBOUNDED: ClampBounds = (-math.inf, math.inf)

TIE_BREAK = 1 + 2**-21
"""Scales with a simple ratio put many results exactly halfway between two integers, where the reference kernels round
away from zero. A factor just above float32's rounding error makes rounding to even do the same."""


def load_real(tensor: Tensor) -> Expr:
    """Load the real values of `tensor`, dequantizing them if it is quantized."""
    if not tensor.encoding.quantization:
        return load(tensor)
    return subtract_zero_point(load(tensor), tensor.encoding.zero_point) * tensor.encoding.scale


def load_centered(tensor: Tensor, dtype: DType) -> Expr:
    """Load the stored values of `tensor` minus its zero point, in the integer type `dtype`."""
    return cast(load(tensor), dtype) - tensor.encoding.zero_point


def encode_real(value: Expr, encoding: Encoding, bounds: ClampBounds = UNBOUNDED) -> Expr:
    """Clamp the real `value` to `bounds`, and return its stored form in `encoding`."""
    if not encoding.quantization:
        return clamp(value, *bounds)
    stored = _find_stored_source(value, encoding)
    if stored is None:
        scaled = make_reproducible(_fold_factor(value, TIE_BREAK / encoding.scale))
        stored = quantize(scaled, encoding.dtype, encoding.zero_point)
    return clamp_stored(stored, encoding, bounds)


def clamp_stored(stored: Expr, encoding: Encoding, bounds: ClampBounds) -> Expr:
    """Clamp the value `stored`, which is in `encoding`, to the real `bounds`."""
    if not encoding.quantization:
        return clamp(stored, *bounds)
    lowest, highest = get_limits(encoding.dtype)

    def quantize_bound(bound: float) -> float:
        distance = min(abs(bound) / encoding.scale, highest - lowest)
        return min(max(encoding.zero_point + math.copysign(int(distance + 0.5), bound), lowest), highest)

    return clamp(stored, *map(quantize_bound, bounds))


def _find_stored_source(value: Expr, encoding: Encoding) -> Expr | None:
    """Return the stored value that `load_real` dequantized to `value`, if quantizing to `encoding` would restore it."""
    if value.op != "multiply" or [arg.op for arg in value.args] != ["subtract_zero_point", "literal"]:
        return None
    centered, scale = value.args
    [source] = centered.args
    zero_point = centered.params[0] + get_signedness_offset(source.dtype, encoding.dtype)
    has_same_quantization = (get_literal_value(scale), zero_point) == (encoding.scale, encoding.zero_point)
    if has_same_quantization and source.dtype.itemsize == encoding.dtype.itemsize:
        return convert_signedness(source, encoding.dtype)
    return None


def _fold_factor(value: Expr, factor: float) -> Expr:
    """Return `value * factor`, with `factor` merged into the scales that `load_real` has put in `value`."""
    match value.op, [arg.op for arg in value.args]:
        case "multiply", [_, "literal"]:
            return _fold_factor(value.args[0], factor * get_literal_value(value.args[1]))
        case "multiply", ["multiply", "multiply"] if all(arg.args[1].op == "literal" for arg in value.args):
            (left, left_scale), (right, right_scale) = (arg.args for arg in value.args)
            return left * right * (factor * get_literal_value(left_scale) * get_literal_value(right_scale))
        case "add" | "subtract", ["multiply", "multiply"]:
            return Expr(value.op, value.dtype, tuple(_shorten_scale(_fold_factor(arg, factor)) for arg in value.args))
    return value * factor


def _shorten_scale(product: Expr) -> Expr:
    """Round the literal factor of `product` to 22 bits, so that a CPU can convert and scale in one multiply-add."""
    if product.op != "multiply" or product.args[1].op != "literal":
        return product
    mantissa, exponent = math.frexp(get_literal_value(product.args[1]))
    return product.args[0] * math.ldexp(np.rint(mantissa * 2**22), exponent - 22)
