"""Nearest-neighbor, bilinear and area resizing of NHWC images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..builder import Builder, replace_item
from ..expression import Expr, cast, clamp, load, load_constant, load_result, make_literal, minimum, quantize, take
from ..layers import Reduce
from ..sizes import get_size_estimate, is_known_equal, symbolic_less
from ..tensor import F32, F64, I8, I16, I32, I64, U8, Encoding, Shape, Tensor, ceil_div
from .functions import floor

_FRACTION_BITS = 10
"""For int8 and int16 the reference holds coordinates in fixed point. Its error reaches several quantization steps, so
it must be reproduced."""


@dataclass(frozen=True)
class ResizeCoordinates:
    """The mapping from an output index to a coordinate in the input, along one axis."""

    align_corners: bool
    half_pixel_centers: bool

    def compute_bilinear_taps(
        self, index: Expr, input_size: int, output_size: int, is_fixed_point: bool
    ) -> list[tuple[Expr, Expr]]:
        """Return `(input_index, weight)` for the two input elements on either side of the output `index`."""
        if is_fixed_point:
            one = 1 << _FRACTION_BITS
            numerator, denominator = self._get_ratio(input_size, output_size)
            step = (one * numerator + denominator // 2) // denominator
            offset = step // 2 - one // 2 if self.half_pixel_centers else 0
            coordinate = clamp(cast(index, I64) * step + offset, 0, (input_size - 1) * one)
            lower = cast(coordinate >> _FRACTION_BITS, I32)
            fraction = cast(coordinate, I32) & (one - 1)
        else:
            one = 1
            centre = self._compute_centre(index, input_size, output_size)
            coordinate = clamp(centre - self._pixel_offset, 0, input_size - 1)
            lower = cast(coordinate, I32)
            fraction = coordinate - floor(coordinate)
        return [(lower, -fraction + one), (lower + cast(fraction > 0, I32), fraction)]

    def compute_nearest_index(self, index: Expr, input_size: int, output_size: int) -> Expr:
        """Return the index of the input element that is nearest to the output `index`."""
        rounding_bias = 0.5 if self.align_corners else 0.0
        coordinate = cast(self._compute_centre(index, input_size, output_size), F64) + rounding_bias
        return minimum(cast(coordinate, I32), input_size - 1)

    @property
    def _pixel_offset(self) -> float:
        return 0.5 if self.half_pixel_centers else 0.0

    def _compute_centre(self, index: Expr, input_size: int, output_size: int) -> Expr:
        numerator, denominator = self._get_ratio(input_size, output_size)
        return (cast(index, F32) + self._pixel_offset) * (make_literal(numerator, F32) / denominator)

    def _get_ratio(self, input_size: int, output_size: int) -> tuple[int, int]:
        """Return the numerator and the denominator of the distance in the input between adjacent outputs."""
        corner_offset = symbolic_less(1, output_size) if self.align_corners else 0
        return input_size - corner_offset, output_size - corner_offset


def resize_nearest(
    builder: Builder, x: Tensor, size: Shape, coordinates: ResizeCoordinates, output: Encoding
) -> Tensor:
    """Resize `x` to the height and width `size`, by nearest-neighbor sampling."""
    shape = (x.shape[0], *size, x.shape[3])
    indices = {
        axis: coordinates.compute_nearest_index(builder.build_index(shape, axis), x.shape[axis], shape[axis])
        for axis in (1, 2)
    }
    value = take(x, {axis: builder.precompute(index) for axis, index in indices.items()})
    return builder.add_elementwise(value, output, shape)


def resize_bilinear(
    builder: Builder, x: Tensor, size: Shape, coordinates: ResizeCoordinates, output: Encoding
) -> Tensor:
    """Resize `x` to the height and width `size`, by interpolating its stored values horizontally, then vertically."""
    batch_size, height, _, channel_count = x.shape
    shape = (batch_size, *size, channel_count)
    is_fixed_point = x.dtype in (I8, I16)
    if all(is_known_equal(old, 1) or is_known_equal(old, new) for old, new in zip(x.shape[1:3], size)):
        return builder.add_elementwise(load(x), output, shape)

    @cache
    def get_taps(axis: int) -> list[tuple[Expr, Expr]]:
        dtype = F32
        if is_fixed_point:
            dtype = I64 if axis == 1 and x.dtype == I16 else I32
        index = builder.build_index(shape, axis)
        taps = coordinates.compute_bilinear_taps(index, x.shape[axis], shape[axis], is_fixed_point)
        return [(builder.precompute(tap), builder.precompute(cast(weight, dtype))) for tap, weight in taps]

    def interpolate(axis: int, read_pixel: Callable[[Expr], Expr]) -> Expr:
        """Blend the two results of `read_pixel`, which takes an input index along `axis`."""
        lower, upper = (cast(read_pixel(tap), weight.dtype) * weight for tap, weight in get_taps(axis))
        return lower + upper

    if 2 * get_size_estimate(size[0]) <= get_size_estimate(height):  # No input row serves two output rows.
        value = interpolate(1, lambda row: interpolate(2, lambda column: take(x, {1: row, 2: column})))
    else:
        blended_columns = interpolate(2, lambda column: take(x, {2: column}))
        rows = builder.add_elementwise(blended_columns, shape=(batch_size, height, size[1], channel_count))
        value = interpolate(1, lambda row: take(rows, {1: row}))
    # Both reference kernels round ties away from zero, and upsampling by 2 produces many ties.
    if is_fixed_point:
        shift = 2 * _FRACTION_BITS
        sign = value >> (8 * value.dtype.itemsize - 1)
        value = (value + sign + (1 << (shift - 1))) >> shift
    elif x.dtype == U8:
        value = cast(value + 0.5, I32)
    return builder.add_elementwise(cast(value, x.dtype), output, shape)


def resize_area(builder: Builder, x: Tensor, size: Shape) -> Tensor:
    """Resize `x` to the height and width `size`. Each output is the mean over the input area that it covers."""

    def average_along(source: Tensor, axis: int, epilogue: Expr, encoding: Encoding) -> Tensor:
        input_size, output_size = source.shape[axis], size[axis - 1]
        edges = np.arange(output_size + 1)[:, None] * input_size / output_size
        taps = np.floor(edges[:-1]) + np.arange(ceil_div(input_size, output_size) + 1)
        overlaps = (np.minimum(taps + 1, edges[1:]) - np.maximum(taps, edges[:-1])).clip(0)
        weights = overlaps * output_size / input_size
        # A tap with zero weight reads the first tap's pixel, so that it cannot bring in a neighbor's NaN.
        taps = np.where(weights > 0, taps, taps[:, :1])
        table_shape = (*weights.shape, *[1] * (3 - axis))
        expanded = builder.reshape(source, replace_item(source.shape, axis, input_size, 1))
        pixel = take(expanded, {axis: load_constant(taps.reshape(table_shape), I32)})
        term = cast(pixel, F32) * load_constant(weights.reshape(table_shape), F32)
        output = Tensor(replace_item(source.shape, axis, output_size), encoding)
        term_shape = replace_item(source.shape, axis, *weights.shape)
        return builder.add(Reduce(output, epilogue, "add", term, term_shape, (axis + 1,)))

    rows = average_along(x, 1, load_result(F32), Encoding(F32))
    rounded = load_result(F32) if x.dtype == F32 else quantize(load_result(F32), x.dtype, 0)
    return average_along(rows, 2, rounded, x.encoding)
