"""Traces reshapes, transpositions, slices and broadcasts back to the tensor that stores the elements.

A reshape of a strided tensor may not be expressible by one stride per axis. It can always be described by digits:
write the row-major index of an element in a mixed radix, and give each digit a stride. Radices may be symbolic, so they
are compared only by divisibility, which records no guard.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...graph.expression import Expr
from ...graph.layers import DynamicUpdateSlice, Elementwise, InsertSlices, Layer, Reshape, Strided
from ...graph.sizes import get_divisibility_key, try_divide
from ...graph.tensor import BYTES, F16, F32, Shape, Tensor
from .matching import NoMatchError, get_scalar_value, list_factor_orders, require_match

Digits = tuple[tuple[int, int], ...]
"""The radix and the stride of each digit, starting with the most significant."""


class AccessPattern(NamedTuple):
    """Describes a sequence of values as elements of the dense tensor `base`, minus `zero_point`, times `factor`."""

    base: Tensor
    digits: Digits
    offset: int = 0
    factor: float = 1
    zero_point: int = 0

    def compose(self, indices: Digits) -> AccessPattern:
        """Return the pattern of the values at `indices`. Raise `NoMatchError` if that needs a carry between digits."""
        parts = (
            slice_digits(self.digits, stride, stride * radix) if stride else ((radix, 0),) for radix, stride in indices
        )
        return self._replace(digits=merge_digits(*parts))


def merge_digits(*parts: Digits) -> Digits:
    """Concatenate `parts` into the minimum number of digits, so that equal access orders compare equal."""
    digits: list[tuple[int, int]] = []
    for radix, stride in (digit for part in parts for digit in part):
        if radix == 1:
            continue
        if digits and digits[-1][1] == radix * stride:
            radix *= digits.pop()[0]
        digits.append((radix, stride))
    return tuple(digits)


def count_indices(digits: Digits) -> int:
    """Return the number of indices that `digits` enumerates."""
    return math.prod(radix for radix, _ in digits)


def slice_digits(digits: Digits, low: int, high: int) -> Digits:
    """Return the part of `digits` with positional weights from `low` up to `high`, or raise `NoMatchError`."""
    selected = []
    weight = 1
    for radix, stride in reversed(digits):
        next_weight = weight * radix
        if try_divide(low, next_weight) is None and try_divide(weight, high) is None:
            start = max(low, weight, key=get_divisibility_key)
            stop = min(high, next_weight, key=get_divisibility_key)
            _divide_exactly(next_weight, stop)
            if (extent := _divide_exactly(stop, start)) != 1:
                selected.append((extent, stride * _divide_exactly(start, weight)))
        weight = next_weight
    return tuple(reversed(selected))


def _divide_exactly(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, or raise `NoMatchError` if that is not an integer."""
    quotient = try_divide(dividend, divisor)
    if quotient is None:
        raise NoMatchError
    return quotient


def split_digits_by_axis(digits: Digits, shape: Shape) -> list[Digits]:
    """Return the part of `digits` for each axis of `shape`, or raise `NoMatchError`."""
    return [slice_digits(digits, math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]


def compute_broadcast_digits(shape: Shape, target_shape: Shape) -> Digits:
    """Return the order in which a dense tensor of `shape` is read when it is broadcast to `target_shape`."""
    shape = ((1,) * len(target_shape) + shape)[len(shape) :]
    strides = (0 if extent == 1 else math.prod(shape[axis + 1 :]) for axis, extent in enumerate(shape))
    return merge_digits(tuple(zip(target_shape, strides)))


def find_common_radices(orders: Sequence[Digits]) -> Shape:
    """Return the coarsest radices in which each of `orders` has one stride per digit, or raise `NoMatchError`."""
    weights = {count_indices(digits[start:]) for digits in orders for start in range(len(digits) + 1)}
    return tuple(_divide_exactly(high, low) for low, high in pairwise(sorted(weights, key=get_divisibility_key)))[::-1]


def trace_access(tensor: Tensor, producers: Mapping[Tensor, Layer], may_scale: bool = False) -> AccessPattern:
    """Return the pattern of `tensor` over the earliest possible base.

    `may_scale` also traces scalar factors, and the conversion of a cache or of an input to float32.
    """
    try:
        return _trace_layer(producers.get(tensor), producers, may_scale)
    except NoMatchError:
        return AccessPattern(tensor, merge_digits(((tensor.size, 1),)))


def _trace_layer(layer: Layer | None, producers: Mapping[Tensor, Layer], may_scale: bool) -> AccessPattern:
    match layer:
        case Reshape():
            return trace_access(layer.input, producers, may_scale)
        case Strided():
            return _trace_strided(layer, trace_access(layer.input, producers, may_scale))
        case Elementwise(expression=value):
            factor = 1.0
            for operand, multiplier in list_factor_orders(value):
                if may_scale and (scalar := get_scalar_value(multiplier)) is not None:
                    value, factor = operand, scalar
                    break
            if may_scale and _is_widening(value):
                [tensor] = value.tensors
                access = trace_access(tensor, producers)
                require_match(isinstance(producers.get(access.base), DynamicUpdateSlice | None))
                access = access._replace(zero_point=value.params[0] if value.params else 0)
            else:
                require_match(value.op == "load")
                [tensor] = value.tensors
                access = trace_access(tensor, producers, may_scale)
            access = access.compose(compute_broadcast_digits(tensor.shape, layer.output.shape))
            return access._replace(factor=access.factor * factor)
        case InsertSlices(slices=[repeated, *others], fill=None) if others:
            require_match(set(layer.spacing) == {1} and all(other.shape == repeated.shape for other in others))
            access = trace_access(repeated, producers, may_scale)
            require_match(
                all(trace_access(other, producers, may_scale) == access for other in set(others) - {repeated})
            )
            axis = next(axis for axis, start in enumerate(layer.origins[1]) if start)
            inner_size = math.prod(repeated.shape[axis:])
            indices = ((math.prod(repeated.shape[:axis]), inner_size), (len(layer.slices), 0), (inner_size, 1))
            return access.compose(indices)
    raise NoMatchError


def _is_widening(value: Expr) -> bool:
    """Return whether `value` only loads float16 or quantized bytes, and converts them to float32."""
    if value.dtype != F32 or [arg.op for arg in value.args] != ["load"]:
        return False
    source_dtype = value.args[0].dtype
    return (value.op, source_dtype) == ("cast", F16) or (value.op == "subtract_zero_point" and source_dtype in BYTES)


def _trace_strided(layer: Strided, source: AccessPattern) -> AccessPattern:
    """Return the pattern of the output of `layer`, whose input has the pattern `source`."""
    shape = layer.input.shape
    axis_digits = split_digits_by_axis(source.digits, shape)
    offset = source.offset
    for start, digits in zip(layer.origin, axis_digits):
        if start:
            require_match(len(digits) == 1)
            offset += start * digits[0][1]
    parts = []
    for count, (axis, step) in zip(layer.output.shape, layer.axis_steps):
        if (count, step) == (shape[axis], 1):
            parts.append(axis_digits[axis])
        else:
            require_match(count == 1 or len(axis_digits[axis]) == 1)
            parts.append(tuple((count, stride * step) for _, stride in axis_digits[axis]))
    return source._replace(digits=merge_digits(*parts), offset=offset)
