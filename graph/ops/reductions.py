"""Pools, sums, products, extrema and their indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..builder import Builder, normalize_axis
from ..expression import Expr, cast, clamp, load, load_result, make_literal, quantize, select
from ..layers import Combine, CumulativeSum, Pool, PoolKind
from ..sizes import is_known_equal, is_symbolic
from ..tensor import (
    BOOL,
    BYTES,
    F32,
    F64,
    I32,
    I64,
    U8,
    DType,
    Encoding,
    Tensor,
    get_limits,
    require,
    require_shape,
    require_size,
)
from .fixed_point import build_root_multiplier, compute_short_multiplier
from .functions import sqrt
from .loops import LoopBody
from .quantized import TIE_BREAK, ClampBounds, clamp_stored
from .window import Window, get_layer_padding


def build_max_pool(builder: Builder, source: Tensor, window: Window, output: Encoding, bounds: ClampBounds) -> Tensor:
    """Take the maximum of the stored values in each window. `output` should have the quantization of `source`."""
    expression = clamp_stored(load_result(source.dtype), output, bounds)
    return _add_pool(builder, "maximum", source, window, expression, output)


def build_average_pool(
    builder: Builder, source: Tensor, window: Window, output: Encoding, bounds: ClampBounds
) -> Tensor:
    """Average the stored values in each window, without padding. `output` should have the quantization of `source`."""
    mean = load_result(F32)
    stored = mean if source.dtype == F32 else quantize(mean, source.dtype, 0)
    return _add_pool(builder, "mean", source, window, clamp_stored(stored, output, bounds), output)


def build_l2_pool(builder: Builder, source: Tensor, window: Window, output: Encoding, bounds: ClampBounds) -> Tensor:
    """Take the root mean square of the float32 `source` in each window, without padding."""
    return _add_pool(builder, "mean_square", source, window, clamp(sqrt(load_result(F32)), *bounds), output)


def _add_pool(
    builder: Builder, kind: PoolKind, source: Tensor, window: Window, expression: Expr, encoding: Encoding
) -> Tensor:
    shape = (source.shape[0], *window.compute_output_extents(source.shape[1:-1]), source.shape[-1])
    padding = get_layer_padding(source, window)
    if padding and kind != "maximum":  # The element count of each window is computed from index tables.
        require_size(shape[1:-1])
    return builder.add(Pool(Tensor(shape, encoding), expression, kind, source, window.size, window.stride, padding))


def build_sum(
    builder: Builder, source: Tensor, axes: Sequence[int], keep_axes: bool, output: Encoding, *, mean: bool
) -> Tensor:
    """Sum `source` along `axes`, and divide by the element count if `mean` is set. Booleans are combined with or."""
    count = _count_reduced_elements(source, axes)
    if source.dtype == BOOL:
        return build_extremum(builder, "maximum", source, axes, keep_axes, output)
    term = load(source)
    if mean and not count:  # The host stores the dtype's NaN, which for integers is 0 regardless of the zero point.
        value = make_literal(math.nan if output.dtype == F32 else 0, output.dtype)
    elif source.encoding.quantization:
        term = cast(term, choose_accumulator_dtype(source.dtype, count))
        centered = cast(load_result(term.dtype) - count * source.encoding.zero_point, F32)
        factor = make_literal(source.encoding.scale / output.scale, F64) / (count if mean else 1) * TIE_BREAK
        value = quantize(centered * builder.precompute(cast(factor, F32)), output.dtype, output.zero_point)
    elif mean and source.dtype != F32:
        term = cast(term, I64)
        value = cast(divide_truncating(load_result(I64), make_literal(count, I64)), source.dtype)
    elif mean:
        value = load_result(F32) / builder.precompute(make_literal(count, F32))
    else:
        value = load_result(source.dtype)
    return builder.reduce("add", term, axes, value, output, keep_axes)


def divide_truncating(dividend: Expr, divisor: Expr) -> Expr:
    """Return the integer quotient, rounded toward zero. `divisor` must not be 0, nor -1 for int64."""
    return Expr("quotient", dividend.dtype, (dividend, divisor))


def build_extremum(
    builder: Builder, combine: Combine, source: Tensor, axes: Sequence[int], keep_axes: bool, output: Encoding
) -> Tensor:
    """Take the minimum or maximum of the stored values along `axes`. For booleans, these are all and any."""
    if source.dtype != BOOL:
        return builder.reduce(combine, load(source), axes, None, output, keep_axes)
    return builder.reduce(combine, cast(load(source), U8), axes, cast(load_result(U8), BOOL), output, keep_axes)


def build_product(builder: Builder, source: Tensor, axes: Sequence[int], keep_axes: bool, output: Encoding) -> Tensor:
    """Multiply `source` along `axes`. A quantized product is rescaled after every factor, as in the reference."""
    if source.dtype == BOOL:
        return build_extremum(builder, "minimum", source, axes, keep_axes, output)
    if not source.encoding.quantization:
        return builder.reduce("multiply", load(source), axes, None, output, keep_axes)
    count = _count_reduced_elements(source, axes)
    require_shape(count, "it is a quantized product of no elements")
    reduced_axes = sorted({normalize_axis(axis, source.rank) for axis in axes})
    other_axes = [axis for axis in range(source.rank) if axis not in reduced_axes]
    multiplier, shift = _build_product_scaling(builder, source.encoding.scale, output.scale, count)

    def rescale(value: Expr) -> Expr:
        return cast(cast((value * multiplier + (shift.to_operand(1) << shift - 1)) >> shift, I32), I64)

    matrix = builder.reshape(builder.transpose(source, [*reduced_axes, *other_axes]), (count, source.size // count))
    factors = builder.add_elementwise(cast(load(matrix), I64) - source.encoding.zero_point)
    product = builder.slice_along(factors, 0, 0, 1)
    if count > 1:
        body = LoopBody(builder)
        partial_product = body.add_state(product)
        factor = body.add_sequence(builder.slice_along(factors, 0, 1, count - 1))
        next_product = body.builder.add_elementwise(rescale(load(partial_product) * load(factor)))
        [product] = body.finish_counted_loop(count - 1, [next_product])
    stored = cast(clamp(rescale(load(product)) + output.zero_point, *get_limits(output.dtype)), output.dtype)
    shape = [
        1 if axis in reduced_axes else extent
        for axis, extent in enumerate(source.shape)
        if keep_axes or axis in other_axes
    ]
    return builder.reshape(builder.add_elementwise(stored, output), shape)


def _build_product_scaling(builder: Builder, input_scale: float, output_scale: float, count: int) -> tuple[Expr, Expr]:
    """Return the multiplier and the right shift that follow each of the `count` factors of a quantized product."""
    message = "the ratio of the input and output scales is out of range"
    if not is_symbolic(count):
        known_multiplier, known_shift = compute_short_multiplier(input_scale / output_scale ** (1 / count))
        require(-31 <= known_shift < 8, message)
        return make_literal(known_multiplier, I64), make_literal(15 - known_shift, I64)
    multiplier, shift = map(builder.precompute, build_root_multiplier(input_scale, output_scale, count))
    builder.add_check(shift >= 8, message)
    # Below a shift of -31 the reference's multiplier is zero.
    return select(shift < -31, shift.to_operand(0), multiplier), -clamp(shift, -31, 7) + 15


def build_arg_extremum(builder: Builder, combine: Combine, source: Tensor, axis: int, dtype: DType) -> Tensor:
    """Return the index of the first minimum or maximum of `source` along `axis`, in `dtype`. NaN is ignored."""
    axis = normalize_axis(axis, source.rank)
    require_shape(source.shape[axis], f"axis {axis} of '{source.name}' is empty")
    if is_known_equal(source.shape[axis], 1):
        return builder.add_elementwise(make_literal(0, dtype), shape=source.shape[:axis] + source.shape[axis + 1 :])
    value = load(source)
    index = builder.build_index(source.shape, axis)
    if source.dtype in (*BYTES, BOOL) and source.shape[axis] < 2**22:  # The value and its index fit in one int32.
        key = (cast(value, I32) << 22) * (-1 if combine == "maximum" else 1) + index
        return builder.reduce("minimum", key, [axis], cast(load_result(I32) & 2**22 - 1, dtype), keep_axes=False)
    is_extremum = value.equals(load(build_extremum(builder, combine, source, [axis], True, Encoding(source.dtype))))
    no_index = make_literal(get_limits(I32)[1], I32)
    # A row that is all NaN has no extremum, and gives index 0.
    first_index = select(load_result(I32).equals(no_index), make_literal(0, I32), load_result(I32))
    candidate = select(is_extremum, index, no_index)
    return builder.reduce("minimum", candidate, [axis], cast(first_index, dtype), keep_axes=False)


def build_cumulative_sum(builder: Builder, source: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    output = Tensor(source.shape, source.encoding)
    return builder.add(CumulativeSum(output, source, normalize_axis(axis, source.rank), exclusive, reverse))


def choose_accumulator_dtype(dtype: DType, count: int) -> DType:
    """Return a dtype in which a sum of `count` values of `dtype` cannot overflow, or float32 for floats."""
    if dtype == F32:
        return F32
    return I32 if count * 256**dtype.itemsize < 2**31 else I64


def _count_reduced_elements(source: Tensor, axes: Sequence[int]) -> int:
    return math.prod(source.shape[axis] for axis in {normalize_axis(axis, source.rank) for axis in axes})
