"""Fuses each attention into one layer. A quantized one stays bit-identical, since float32 holds its sums exactly."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ....graph.builder import Builder
from ....graph.expression import Expr, cast, get_literal_value, load, load_result, maximum, subtract_zero_point
from ....graph.graph import Graph
from ....graph.layers import Attention, Convolution, DynamicUpdateSlice, Elementwise, Layer, Reshape, SoftmaxTotal
from ....graph.ops.attention_masks import build_key_ranges
from ....graph.ops.normalization import compute_softmax_weight
from ....graph.sizes import get_size_estimate, is_symbolic
from ....graph.tensor import BYTES, F16, F32, Encoding, Tensor, get_limits
from ....kernels.targets.portable import InstructionSet
from ...passes.access_patterns import AccessPattern
from ...passes.attention_patterns import AttentionMatch, AttentionMatcher, AttentionOperand
from ...passes.matching import NoMatchError, require_match

MAX_EXACT_FLOAT32_INTEGER = 2**24
MAX_QUANTIZED_KEYS = 4096
"""A probability is rounded only once its row's total is known, so a tile's scores for all keys are on the stack."""
MAX_FEATURES = 1024
"""The limit on the length of a query or a value, since a tile of each is on the stack."""
MAX_STORED_SCORES = 2**21
"""Up to this many scores, storing them between integer products is about twice as fast as one float32 layer."""
MIN_FLOAT16_QUERIES = 8
MAX_FLOAT16_DEPTH = 128
"""A score is one float16 sum with no subtotals, so its rounding error grows with the depth."""


def fuse_attention(graph: Graph, isa: InstructionSet) -> Graph:
    """Replace each attention that the kernels for `isa` support."""
    if not any(isinstance(layer, SoftmaxTotal) for layer in graph.layers):
        return graph
    matcher = AttentionMatcher({layer.output: layer for layer in graph.layers})
    builder = Builder()
    caches = {layer.output for layer in graph.layers if isinstance(layer, DynamicUpdateSlice)}
    scores_products: dict[Layer, Convolution] = {}  # By the replacement layer that makes them unnecessary.
    for layer in graph.layers:
        if isinstance(layer, Convolution) and not layer.stride and layer.output.size and layer.input.size:
            for softmax_index in (0, 1):
                with suppress(NoMatchError):
                    match = matcher.match(layer, softmax_index)
                    reads_cache = match.keys.access.base in caches
                    scores_products[_build_attention(builder, match, isa, reads_cache)] = match.scores_product
    while True:
        fused_graph = graph.with_layers([*graph.layers, *builder.layers, *scores_products])
        live_layers = set(fused_graph.layers)
        if live_layers.isdisjoint(scores_products.values()):
            return fused_graph
        # Scores that have another consumer would be computed twice, so their attention is not fused.
        scores_products = {layer: product for layer, product in scores_products.items() if product not in live_layers}


def can_narrow_attention(layer: Attention) -> bool:
    """Return whether `layer` can run in float16. That kernel needs a vector of queries that share their keys.

    A cache must be float16 already, since converting all of it would cost more than attending to the part in use.
    """
    dtypes = {layer.keys.dtype, layer.values.dtype}
    if not dtypes.issubset({F16} if layer.reads_cache else {F16, F32}):
        return False
    rows = zip(layer.output.shape[:-1], layer.keys.shape[:-2], layer.values.shape[:-2])
    query_count = math.prod(extent for extent, key_extent, value_extent in rows if key_extent == value_extent == 1)
    is_float = layer.output.dtype == F32 and layer.probability is None
    return (
        is_float and get_size_estimate(query_count) >= MIN_FLOAT16_QUERIES and layer.keys.shape[-1] <= MAX_FLOAT16_DEPTH
    )


def narrow_attention(layer: Attention, narrowed: Mapping[Tensor, Tensor]) -> Attention:
    """Return `layer` in float16. `narrowed` has the float16 forms of its queries, keys, values and output.

    A positive scale is applied after the maximum is subtracted, where it rounds least. Any other logit is computed in
    float32, since a mask is often beyond the range of float16.
    """
    if scale := _get_positive_scale(layer.logit):
        logit, shifted_logit = load_result(F16), load_result(F16)
    else:
        logit = _substitute_result(layer.logit, load_result(F16))
        # A masked logit would overflow in the conversion, which the range check would report.
        shifted_logit = cast(maximum(load_result(F32), float(np.finfo(F16).min)), F16)
    return replace(
        layer,
        output=narrowed[layer.output],
        queries=narrowed[layer.queries],
        keys=narrowed[layer.keys],
        values=narrowed[layer.values],
        logit=logit,
        weight=compute_softmax_weight(shifted_logit, scale or 1, is_quantized=False),
    )


def _get_positive_scale(logit: Expr) -> float | None:
    """Return the factor by which `logit` multiplies its result, if it does nothing else and float16 can hold that."""
    scale = 1.0
    while logit.op == "multiply":
        logit, factor = sorted(logit.args, key=lambda operand: operand.op == "literal")
        if factor.op != "literal":
            return None
        scale *= get_literal_value(factor)
    return scale if logit.op == "result" and 2**-10 <= scale <= 2**10 else None


def _build_attention(builder: Builder, match: AttentionMatch, isa: InstructionSet, reads_cache: bool) -> Layer:
    """Add the `Attention` layer for `match`, and return the layer that replaces its last product."""
    builder.name = match.values_product.output.name
    operands = (match.queries, match.keys, match.values)
    *rows, (key_count, _), (depth, _) = match.keys.access.digits
    feature_count = match.values.access.digits[-1][0]
    rows_with_shared_keys = [
        get_size_estimate(extent)
        for (extent, key_stride), (_, value_stride) in zip(rows, match.values.access.digits)
        if not key_stride and not value_stride
    ]
    is_vectorized_over_rows = max(rows_with_shared_keys, default=1) > isa.lanes * 3 // 4
    dtypes = {match.probabilities.dtype, *(operand.tensor.dtype for operand in operands)}
    is_quantized = dtypes.issubset(BYTES)
    require_match(not is_symbolic(depth, feature_count) and max(depth, feature_count) <= MAX_FEATURES)
    if is_quantized:
        require_match(not is_symbolic(match.probabilities.size))
        require_match(is_vectorized_over_rows and _should_compute_in_float32(match, key_count, depth))
    else:
        require_match(dtypes == {F32})

    beta = match.total.beta * match.total.logits.encoding.scale
    product = _scale(load_result(F32), match.queries.access.factor * match.keys.access.factor)
    logit = _substitute_result(match.logit, product)
    logit = subtract_zero_point(logit, 0) if is_quantized else _scale(logit, beta)
    masks = {tensor: _build_view(builder, access) for tensor, access in match.masks.items()}
    ranges: tuple[Tensor, ...] = ()
    if not is_quantized:
        ranges = build_key_ranges(builder, _load_masks(logit, masks), key_count)
    if is_vectorized_over_rows:
        masks = {tensor: _store_keys_first(builder, view) for tensor, view in masks.items()}
    queries = _build_view(builder, _convert_to_float32(builder, match.queries), inner_axis_count=1)
    key_access, value_access = (
        _convert_to_float32(builder, operand) if is_quantized else operand.access for operand in operands[1:]
    )
    keys, values = (_build_view(builder, access, inner_axis_count=2) for access in (key_access, value_access))
    weight = compute_softmax_weight(load_result(F32), beta if is_quantized else 1, is_quantized)
    probability = subtract_zero_point(match.rounding, match.probabilities.encoding.zero_point) if is_quantized else None
    output = Tensor((*(extent for extent, _ in rows), feature_count), Encoding(F32))
    logit, zero_points = _load_masks(logit, masks), (key_access.zero_point, value_access.zero_point)
    attention = Attention(output, queries, keys, values, logit, ranges, weight, probability, zero_points, reads_cache)
    sums = builder.transpose(builder.add(attention), match.order)
    return _apply_epilogue(builder, match.values_product, sums, value_access.factor)


def _should_compute_in_float32(match: AttentionMatch, key_count: int, depth: int) -> bool:
    """Return whether the quantized attention `match` is exact in float32, and faster than its integer products."""
    encoding = match.probabilities.encoding
    max_sum = max(255 * 255 * depth, 255 * (1 / encoding.scale + key_count))
    is_exact = max_sum < MAX_EXACT_FLOAT32_INTEGER and encoding.zero_point == get_limits(encoding.dtype)[0]
    products = (match.scores_product, match.values_product)
    has_vector_product = any(min(product.output.shape[-2:]) == 1 for product in products)
    is_faster = has_vector_product or match.probabilities.size > MAX_STORED_SCORES
    return is_exact and key_count <= MAX_QUANTIZED_KEYS and is_faster


def _convert_to_float32(builder: Builder, operand: AttentionOperand) -> AccessPattern:
    """Return the access pattern of `operand` over a float32 base, from which any zero point is subtracted."""
    base = operand.access.base
    if base.dtype == F32:
        return operand.access
    zero_point = operand.tensor.encoding.zero_point + operand.access.zero_point
    centered = cast(load(base), F32) if base.dtype == F16 else subtract_zero_point(load(base), zero_point)
    converted = builder.memoize((base, zero_point), lambda: builder.add_elementwise(centered))
    return operand.access._replace(base=converted, zero_point=0)


def _build_view(builder: Builder, access: AccessPattern, inner_axis_count: int = 0) -> Tensor:
    """Return a view for `access`. An axis with stride 0 gets length 1, unless it is in the last `inner_axis_count`."""
    base, digits, offset, *_ = access
    first_inner_axis = len(digits) - inner_axis_count
    shape = tuple(radix if stride or axis >= first_inner_axis else 1 for axis, (radix, stride) in enumerate(digits))

    def build() -> Tensor:
        flat = builder.reshape(base, (base.size,))
        return builder.add_strided(flat, shape, [(0, stride) for _, stride in digits], (offset,))

    return builder.memoize((base, offset, shape, digits), build)


def _store_keys_first(builder: Builder, mask: Tensor) -> Tensor:
    """Return a view of a copy of `mask` in which adjacent rows are contiguous. All attentions share that copy."""
    if mask.shape[-1] in (1, mask.size):
        return mask

    def build() -> Tensor:
        stored = builder.reshape(builder.transpose(mask, [mask.rank - 1, *range(mask.rank - 1)]), (mask.size,))
        row_strides = (math.prod(mask.shape[axis + 1 : -1]) for axis in range(mask.rank - 1))
        digits = tuple(zip(mask.shape, (*row_strides, math.prod(mask.shape[:-1]))))
        return _build_view(builder, AccessPattern(stored, digits))

    return builder.memoize((mask, "keys first"), build)


def _apply_epilogue(builder: Builder, product: Convolution, sums: Tensor, factor: float) -> Layer:
    """Return the layer that computes the output of `product` from its float32 `sums`, multiplied by `factor`."""
    if product.expression.op == "result" and product.output.dtype == F32 and factor == 1:
        return Reshape(product.output, sums)
    loaded = _scale(load(builder.reshape(sums, product.output.shape)), factor)
    return Elementwise(product.output, _substitute_result(product.expression, loaded))


def _substitute_result(expression: Expr, value: Expr) -> Expr:
    """Replace the result of `expression` by `value`, cast to that result's dtype."""
    return expression.rewrite(lambda node: cast(value, node.dtype) if node.op == "result" else None)


def _load_masks(logit: Expr, views: dict[Tensor, Tensor]) -> Expr:
    return logit.substitute_loads({mask: load(view) for mask, view in views.items()})


def _scale(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * factor
