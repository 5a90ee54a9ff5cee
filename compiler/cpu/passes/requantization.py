"""Removes the int-to-float conversion from requantization, where the weights prove that the result is unchanged.

Adding an int32 n to the bits of the float 2**23 gives the float 2**23 + n, while 0 <= n <= 2**23. With 1.5 * 2**23 the
same holds while |n| <= 2**22. So an accumulator that starts from those bits ends as a float, and the operation that
scales it also subtracts that base.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import numpy as np

from ....graph.evaluate import evaluate, is_constant
from ....graph.expression import (
    MAX_SMALL_MAGNITUDE,
    Expr,
    bitcast,
    load_constant,
    load_result,
    make_reproducible,
    multiply_add,
)
from ....graph.graph import Graph
from ....graph.layers import ConvolutionBase, Layer
from ....graph.ops.functions import ROUNDING_BIAS
from ....graph.tensor import BYTES, F32, I32, I64, Array, get_limits, make_constant
from ...passes.matching import list_factor_orders

MONOTONIC_RANGE = 2**28
"""For more than this distance on both sides of each base, a float's value increases with its bits."""


class Requantization(NamedTuple):
    """The subexpression `quantized` = quantize(float(result) * `scale`), where `scale` evaluates to `scale_values`."""

    quantized: Expr
    scale: Expr
    scale_values: Array


def shorten_requantization(graph: Graph, has_multiply_add: bool) -> Graph:
    """Rewrite the epilogues of the 8-bit convolutions of `graph`. `has_multiply_add` means that it rounds once."""
    return replace(graph, layers=tuple(_shorten_layer(layer, has_multiply_add) for layer in graph.layers))


def match_requantization(expression: Expr) -> Requantization | None:
    """Return the requantization to 8 bits in `expression`, or None unless it is the only use of the result."""
    use_counts = Counter(arg for node in expression.nodes for arg in node.args)
    results = [node for node in expression.nodes if node.op == "result"]
    for quantized in expression.nodes:
        if quantized.op != "quantize" or quantized.dtype not in BYTES:
            continue
        [product] = quantized.args
        for converted, scale in list_factor_orders(product):
            if converted.op != "cast" or converted.dtype != F32 or list(converted.args) != results:
                continue
            is_only_use = all(use_counts[node] == 1 for node in (product, converted, *results))
            # The proof uses numpy's values of `scale`, so they must not depend on the CPU's rounding.
            if is_only_use and _is_reproducible_constant(scale):
                values = evaluate(scale)
                if values.shape[:-1] == (1,) * (values.ndim - 1) and (values >= 0).all():
                    return Requantization(quantized, scale, values.ravel().astype(float))
    return None


def _is_reproducible_constant(node: Expr) -> bool:
    has_result = any(inner.op == "result" for inner in node.nodes)
    return not has_result and is_constant(node) and make_reproducible(node) is node


def is_plain_byte_convolution(layer: Layer) -> TypeGuard[ConvolutionBase]:
    """Return whether `layer` convolves 8-bit inputs with constant weights, so that its sums have known bounds."""
    return isinstance(layer, ConvolutionBase) and layer.input.dtype in BYTES and layer.has_plain_weights


def _shorten_layer(layer: Layer, has_multiply_add: bool) -> Layer:
    if not is_plain_byte_convolution(layer):
        return layer
    requantization = match_requantization(layer.expression)
    if not requantization:
        return layer
    quantized, scale, scales = requantization
    zero_point = quantized.params[0]
    min_sums, max_sums = compute_sum_bounds(layer)
    lowest, highest = (limit - zero_point for limit in get_limits(quantized.dtype))

    def is_result_unchanged(min_exact: int, max_exact: int) -> bool:
        """Return whether all sums outside the exact range saturate, where a wrong but monotonic float is harmless."""
        is_safe_below = (min_sums >= min_exact) | ((min_exact * scales <= lowest) & (min_sums > -MONOTONIC_RANGE))
        is_safe_above = (max_sums <= max_exact) | ((max_exact * scales >= highest) & (max_sums < MONOTONIC_RANGE))
        return bool((is_safe_below & is_safe_above).all())

    biased = bitcast(load_result(I32), F32)
    # A power of two times the scale is exact unless it overflows, so the multiply-add rounds only once.
    if has_multiply_add and scales.max() < 2.0**100 and is_result_unchanged(0, 2**23):
        base = 2.0**23
        scaled = multiply_add(biased, scale, load_constant(np.broadcast_to(scales * -base, min_sums.shape), F32))
    elif is_result_unchanged(-(2**22), 2**22):
        base = ROUNDING_BIAS
        scaled = (biased - base) * scale
    else:
        base = 0.0
        [scaled] = quantized.args
    base_bits = int(np.float32(base).view(I32))
    bounds = np.stack([min_sums, max_sums])
    if base:
        bounds = (bounds + base_bits).astype(I32).view(F32).astype(float) - base
    is_small = bool(np.abs(bounds * scales).max() < MAX_SMALL_MAGNITUDE)
    shortened = Expr("quantize", quantized.dtype, (scaled,), (zero_point, is_small))
    expression = layer.expression.rewrite(lambda node: shortened if node is quantized else None)
    bias = make_constant((layer.bias.values.astype(I64) + base_bits).astype(I32))
    return replace(layer, expression=expression, bias=bias)


def compute_sum_bounds(layer: ConvolutionBase) -> tuple[Array, Array]:
    """Return the minimum and maximum result of each output channel of `layer`, over every possible input."""
    weights = layer.weights.values.reshape(len(layer.bias.values), -1)
    zero_point = layer.weights.encoding.zero_point
    sum_dtype = I32 if weights.shape[1] < 2**23 else I64  # numpy adds the narrower type faster.
    totals, positive_totals = (
        values.sum(axis=1, dtype=sum_dtype).astype(I64) - zero_point * weights.shape[1]
        for values in (weights, np.maximum(weights, weights.dtype.type(zero_point)))
    )
    lowest, highest = get_limits(layer.input.dtype)
    input_range = int(highest - lowest)
    sums_for_lowest = layer.bias.values + totals * int(lowest - layer.input.encoding.zero_point)
    return sums_for_lowest + (totals - positive_totals) * input_range, sums_for_lowest + positive_totals * input_range
