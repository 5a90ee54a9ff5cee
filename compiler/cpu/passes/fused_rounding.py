"""Requantizes the sums of 8-bit convolutions with one fused multiply-add, which also converts and rounds them.

The floats from 2**23 to 2**24 are consecutive integers, and so are their bits. For a scale s, the pass finds an offset
B in that range such that B s is almost an integer K. An accumulator that starts from the bits of B then ends as the
float B + n, and (B + n) s + (`ROUNDING_BIAS` - K) has the rounded value of n s in its low bits.

The residue B s - K changes about one result in five thousand by one step. So that the bits are equal in every program
and on every target, this pass always runs, and B depends on neither the shapes nor the weights.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....graph.expression import (
    MAX_SMALL_MAGNITUDE,
    Expr,
    bitcast,
    cast,
    get_signedness_offset,
    load_constant,
    load_result,
    multiply_add,
    quantize,
)
from ....graph.graph import Graph
from ....graph.layers import Layer
from ....graph.ops.functions import ROUNDING_BIAS, ROUNDING_BIAS_BITS
from ....graph.tensor import F32, F64, I8, I32, Array, make_constant
from .requantization import MONOTONIC_RANGE, compute_sum_bounds, is_plain_byte_convolution, match_requantization

MAX_SCALE = 8
"""Above this scale, the residue could be a large part of a step."""
MIN_SEARCHED_SCALE = 4e-5
"""From this scale, all the sums that do not saturate fit in a range of 2**23, with room to search for an offset."""
MIN_OFFSET_SCALE = 2**-22
"""Below this scale, the offsets that give an integer are too far apart, so the offset is zero."""
MAX_TIE_SUM = 16
"""If a sum up to this gives a tie, then ties are so frequent that a residue would bias the results."""
MAX_RESIDUE = 2**-9
"""The largest residue that is accepted once every batch of candidates has been tried."""
CANDIDATE_BATCH_SIZES = (12, 96, 1024, 2048)
_GOLDEN_RATIO = 0.6180339887498949
_FLOAT64_ROUNDING_BIAS = 1.5 * 2**52


class _AffineMap(NamedTuple):
    """For each channel, the map from a sum n to the float32 `(n + offsets) * scales + addends`."""

    offsets: Array
    scales: Array
    addends: Array

    def evaluate(self, floats: Array) -> Array:
        """Return the unrounded and unsaturated int8 results for `floats`, the values of n + `offsets`."""
        return np.asarray(floats.astype(F64) * self.scales + (self.addends - ROUNDING_BIAS))


def fuse_rounding(graph: Graph, has_multiply_add: bool) -> Graph:
    """Rewrite the epilogues of the 8-bit convolutions of `graph`. Without `has_multiply_add`, they use float64."""
    return replace(graph, layers=tuple(_rewrite_layer(layer, has_multiply_add) for layer in graph.layers))


def _rewrite_layer(layer: Layer, has_multiply_add: bool) -> Layer:
    if not is_plain_byte_convolution(layer):
        return layer
    requantization = match_requantization(layer.expression)
    if not requantization:
        return layer
    quantized, _, scales = requantization
    zero_point = quantized.params[0]
    signed_zero_point = zero_point + get_signedness_offset(quantized.dtype, I8)
    affine_map = _find_affine_map(scales, layer.bias.values, signed_zero_point)
    if not affine_map:
        return layer
    bounds = np.stack(compute_sum_bounds(layer)) + affine_map.offsets
    if np.abs(bounds).max() >= 2**31:
        return layer

    if has_multiply_add:
        rounded, bias_offsets, is_small = _build_multiply_add(affine_map, bounds)
        centered = rounded - (ROUNDING_BIAS + signed_zero_point)
    else:  # The product of two float32 values is exact in float64.
        product = cast(cast(load_result(I32), F32), F64) * load_constant(affine_map.scales, F64)
        rounded = product + load_constant(affine_map.addends + (_FLOAT64_ROUNDING_BIAS - ROUNDING_BIAS), F64)
        centered = cast(rounded - (_FLOAT64_ROUNDING_BIAS + signed_zero_point), F32)
        bias_offsets, is_small = affine_map.offsets, False
    replacement = quantize(centered, quantized.dtype, zero_point, is_small)
    expression = layer.expression.rewrite(lambda node: replacement if node is quantized else None)
    return replace(layer, expression=expression, bias=make_constant((layer.bias.values + bias_offsets).astype(I32)))


def _build_multiply_add(affine_map: _AffineMap, bounds: Array) -> tuple[Expr, Array, bool]:
    """Return the expression of `affine_map`, the offsets to add to the bias, and whether its results fit in int16.

    `bounds` has the minimum and the maximum of each channel's sum plus its offset.
    """
    offsets, scales, addends = affine_map
    extremes = affine_map.evaluate(bounds.astype(F32))
    low, high = extremes.clip(-128, 127)
    # The margin makes the rounding of these float64 values agree with that of the multiply-add.
    is_constant = np.rint(low - 2**-20) == np.rint(high + 2**-20)
    is_safe_below = (bounds[0] >= 2**23) | (affine_map.evaluate(np.array(2**23)) <= -128)
    is_safe_above = (bounds[1] <= 2**24) | (affine_map.evaluate(np.array(2**24)) >= 127)
    # A channel with one possible result gets a scale of zero, so its accumulator only has to be a finite float.
    bit_offsets = np.where(is_constant, -bounds[0], -int(ROUNDING_BIAS)) + ROUNDING_BIAS_BITS
    bits = bounds + bit_offsets
    is_exact = (is_constant | (is_safe_below & is_safe_above)) & (np.abs(bits - ROUNDING_BIAS_BITS) < MONOTONIC_RANGE)
    if is_exact.all():
        converted, offsets = bitcast(load_result(I32), F32), offsets + bit_offsets
        if is_constant.any():
            scales = np.where(is_constant, 0, scales)
            addends = np.where(is_constant, np.rint(low) + ROUNDING_BIAS, addends)
        extremes = _AffineMap(offsets, scales, addends).evaluate(bits.astype(I32).view(F32))
    else:
        converted = cast(load_result(I32), F32)
    # The multiply-add overwrites its addend, so a load for each channel is cheaper than a copy of a scalar.
    addend = load_constant(np.broadcast_to(addends, low.shape), F32)
    is_small = bool(np.abs(extremes).max() < MAX_SMALL_MAGNITUDE)
    return multiply_add(converted, load_constant(scales, F32), addend), offsets, is_small


def _find_affine_map(scales: Array, bias: Array, zero_point: int) -> _AffineMap | None:
    """Return the map that requantizes by `scales` to int8 with `zero_point`, or None if it would be inaccurate."""
    if scales.max() > MAX_SCALE or _has_frequent_ties(scales):
        return None
    searched_scales = scales.clip(MIN_SEARCHED_SCALE)
    products = _search_integer_products(searched_scales, zero_point)
    if products is None:
        return None
    offsets = np.rint(products / searched_scales)
    if scales.min() < MIN_SEARCHED_SCALE:
        # Any residue is negligible here, so the range of exact floats is centered on the bias.
        centered_products = np.where(scales < MIN_OFFSET_SCALE, 0, np.rint((ROUNDING_BIAS - bias) * scales))
        is_searched = scales >= MIN_SEARCHED_SCALE
        offsets = np.where(is_searched, offsets, np.rint(centered_products / scales.clip(MIN_OFFSET_SCALE)))
        products = np.where(is_searched, products, centered_products)
    return _AffineMap(offsets.astype(np.int64), scales, ROUNDING_BIAS + zero_point - products)


def _has_frequent_ties(scales: Array) -> bool:
    products = scales[scales > 0.25 / MAX_TIE_SUM, None] * np.arange(1, MAX_TIE_SUM + 1)
    return bool((np.abs(products - np.floor(products) - 0.5) <= products * 2**-22).any())


def _search_integer_products(scales: Array, zero_point: int) -> Array | None:
    """Return for each of `scales` an integer K that is almost a multiple of it, or None if one is not found.

    With the offset K / scale, every sum that does not saturate lies between 2**23 and 2**24.
    """
    products = np.zeros(len(scales))
    pending = np.arange(len(scales))
    candidate_count = 0
    for batch_size in CANDIDATE_BATCH_SIZES:
        # Evenly spaced candidates would all have similar residues for some scales.
        fractions = np.arange(candidate_count + 1, candidate_count + 1 + batch_size) ** 2 * _GOLDEN_RATIO % 1
        candidate_count += batch_size
        scale = scales[pending]
        margin = 131 + 2 * scale
        addends = (ROUNDING_BIAS - 2**23 * scale - margin) - fractions[:, None] * (2**23 * scale - 2 * margin)
        candidates = (ROUNDING_BIAS + zero_point) - np.rint(addends.astype(F32)).astype(F64)
        residues = np.abs(np.rint(candidates / scale) * scale - candidates)
        best = residues.argmin(axis=0), np.arange(len(pending))
        products[pending] = candidates[best]
        pending = pending[residues[best] > np.maximum(scale * 2**-9, 2**-12)]
        if not len(pending):
            return products
    # Near a simple fraction, a scale has only a few distinct residues.
    return products if residues[best].max() <= MAX_RESIDUE else None
