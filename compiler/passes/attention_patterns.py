"""Matches a matrix product, a softmax and a second product, with any reshapes and transpositions between them.

The access pattern of every operand is computed over one loop nest: the second product's outputs, and then the keys.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ...graph.expression import Expr, load, load_result, make_literal
from ...graph.layers import Convolution, Elementwise, Layer, SoftmaxTotal
from ...graph.sizes import get_divisibility_key
from ...graph.tensor import F32, Shape, Tensor
from .access_patterns import (
    AccessPattern,
    Digits,
    compute_broadcast_digits,
    count_indices,
    find_common_radices,
    merge_digits,
    slice_digits,
    split_digits_by_axis,
    trace_access,
)
from .matching import NoMatchError, get_scalar_value, require_match


class AttentionOperand(NamedTuple):
    """The queries, keys or values of a match."""

    tensor: Tensor
    """The tensor that the matrix product reads."""
    access: AccessPattern
    """A pattern with exactly one digit for each axis of the operand of the `Attention` layer."""


class AttentionMatch(NamedTuple):
    """The layers and operands of one attention."""

    scores_product: Convolution
    total: SoftmaxTotal
    values_product: Convolution
    queries: AttentionOperand
    keys: AttentionOperand
    values: AttentionOperand
    probabilities: Tensor
    """The output of the softmax, as `values_product` reads it."""
    logit: Expr
    """The input of the softmax, as a function of the result of `scores_product`."""
    masks: dict[Tensor, AccessPattern]
    """The access pattern of each tensor that `logit` loads."""
    rounding: Expr
    """The stored output of the softmax, as a function of the float32 probability, which is its result."""
    order: list[int]
    """The transposition from [rows..., features] to the output order of `values_product`."""


class _ProductOperand(NamedTuple):
    """One operand of a matrix product. `row_starts` gives the first of its `depth` elements for each output."""

    tensor: Tensor
    row_starts: Digits
    depth: int


class _Scores(NamedTuple):
    """A softmax input, traced back to the outputs of `product` at `indices`. The rest is as in `AttentionMatch`."""

    product: Convolution
    indices: Digits
    logit: Expr
    masks: dict[Tensor, AccessPattern]


class AttentionMatcher:
    """Matches attentions in the graph whose layers `producers` gives by output tensor."""

    def __init__(self, producers: Mapping[Tensor, Layer]) -> None:
        self._producers = producers

    def match(self, values_product: Convolution, softmax_index: int) -> AttentionMatch:
        """Return the attention that ends in `values_product`, or raise `NoMatchError`.

        `softmax_index` is 0 if the softmax is to be the product's input, and 1 if it is to be the weights.
        """
        operands = _get_product_operands(values_product)
        probabilities, values = operands[softmax_index], operands[1 - softmax_index]
        key_count = probabilities.depth
        require_match(key_count != 1 and not values_product.has_plain_weights)
        probability_access = self._trace(probabilities.tensor, (*probabilities.row_starts, (key_count, 1)))
        total, rounding, logit_indices = self._match_softmax(probability_access, key_count)
        scores = self._match_scores(total.logits, logit_indices)
        (queries, query_access), (keys, key_access) = self._match_queries_and_keys(scores, key_count)
        value_access = self._trace(values.tensor, (*values.row_starts, (key_count, 1)), values.tensor.dtype == F32)

        # Each access runs over the outputs of `values_product`, and for each output over these inner axes.
        accesses: list[tuple[Digits, Shape]] = [
            (logit_indices, (key_count,)),
            (query_access.digits, (queries.depth,)),
            (key_access.digits, (key_count, keys.depth)),
            (value_access.digits, (key_count,)),
            *((mask.digits, (key_count,)) for mask in scores.masks.values()),
        ]
        output_count = values_product.output.size
        radices = find_common_radices(
            [slice_digits(digits, math.prod(inner), math.prod(inner) * output_count) for digits, inner in accesses]
        )
        logit_digits, query_digits, key_digits, value_digits, *mask_digits = (
            _align_to_axes(digits, (*radices, *inner)) for digits, inner in accesses
        )
        # The features are the one output axis along which the logits do not vary.
        feature_axes = [axis for axis in range(len(radices)) if not logit_digits[axis][1]]
        require_match(len(feature_axes) == 1)
        [feature_axis] = feature_axes

        def drop_feature_axis(access: AccessPattern, digits: Digits) -> AccessPattern:
            return access._replace(digits=digits[:feature_axis] + digits[feature_axis + 1 :])

        value_access = drop_feature_axis(value_access, (*value_digits, value_digits[feature_axis]))
        return AttentionMatch(
            scores_product=scores.product,
            total=total,
            values_product=values_product,
            queries=AttentionOperand(queries.tensor, drop_feature_axis(query_access, query_digits)),
            keys=AttentionOperand(keys.tensor, drop_feature_axis(key_access, key_digits)),
            values=AttentionOperand(values.tensor, value_access),
            probabilities=probabilities.tensor,
            logit=scores.logit,
            masks=dict(zip(scores.masks, map(drop_feature_axis, scores.masks.values(), mask_digits))),
            rounding=rounding,
            order=[*range(feature_axis), len(radices) - 1, *range(feature_axis, len(radices) - 1)],
        )

    def _trace(self, tensor: Tensor, indices: Digits, may_scale: bool = False) -> AccessPattern:
        """Return the access pattern of the elements of `tensor` at `indices`."""
        return trace_access(tensor, self._producers, may_scale).compose(indices)

    def _trace_broadcast(self, tensor: Tensor, shape: Shape, indices: Digits) -> AccessPattern:
        """Return the access pattern of the elements at `indices` of `tensor` broadcast to `shape`."""
        return self._trace(tensor, compute_broadcast_digits(tensor.shape, shape)).compose(indices)

    def _match_softmax(self, probabilities: AccessPattern, key_count: int) -> tuple[SoftmaxTotal, Expr, Digits]:
        """Return the total of the softmax that produces `probabilities`, its rounding, and the logits' indices."""
        layer = self._producers.get(probabilities.base)
        if not isinstance(layer, Elementwise) or len(layer.inputs) != 2 or probabilities.offset:
            raise NoMatchError
        varying_digits = tuple(digit for digit in probabilities.digits if digit[1])
        require_match(_is_permutation(varying_digits, probabilities.base.size))
        weights, inverse = (
            self._trace_broadcast(tensor, layer.output.shape, probabilities.digits) for tensor in layer.inputs
        )
        total = self._producers.get(inverse.base)
        if not isinstance(total, SoftmaxTotal) or total.shape[-1] != key_count:
            raise NoMatchError
        rows = slice_digits(inverse.digits, key_count, count_indices(inverse.digits))
        indices = merge_digits(tuple((radix, stride * key_count) for radix, stride in rows), ((key_count, 1),))
        require_match(_is_same_for_all_keys(inverse.digits, key_count))
        require_match(self._trace(total.term.tensors[0], indices) == weights)
        probability = next(node for node in layer.expression.nodes if node.op == "multiply")
        rounding = layer.expression.rewrite(lambda node: load_result(F32) if node is probability else None)
        return total, rounding, indices

    def _match_scores(self, tensor: Tensor, indices: Digits) -> _Scores:
        """Trace the elements of `tensor` at `indices` back through elementwise layers to a matrix product."""
        access = trace_access(tensor, self._producers)
        layer = self._producers.get(access.base)
        indices = access.compose(indices).digits
        require_match(_is_permutation(access.digits, access.base.size))
        if not isinstance(layer, Convolution | Elementwise):
            raise NoMatchError
        expression = layer.expression.rewrite(_inline_scalar)
        require_match(all(node.op not in ("take", "lookup") for node in expression.nodes))

        def apply_layer(scores: _Scores, scores_tensor: Tensor | None) -> _Scores:
            masks = dict(scores.masks)
            values = {scores_tensor: scores.logit} if scores_tensor else {}
            for operand in expression.tensors:
                if operand is not scores_tensor:
                    # Each use of a tensor has its own access pattern, and therefore gets its own copy.
                    mask = replace(operand)
                    masks[mask] = self._trace_broadcast(operand, layer.output.shape, indices)
                    values[operand] = load(mask)
            return scores._replace(logit=expression.substitute_loads(values), masks=masks)

        if isinstance(layer, Convolution):
            require_match(not layer.stride and not layer.has_plain_weights and layer.input.size)
            return apply_layer(_Scores(layer, indices, expression, {}), None)
        for operand in expression.tensors:
            if operand.size == layer.output.size:
                with suppress(NoMatchError):
                    return apply_layer(self._match_scores(operand, indices), operand)
        raise NoMatchError

    def _match_queries_and_keys(self, scores: _Scores, key_count: int) -> list[tuple[_ProductOperand, AccessPattern]]:
        """Return the queries and the keys of `scores`. The access pattern of the queries has no key axis."""
        operands = {}
        for operand in _get_product_operands(scores.product):
            digits = AccessPattern(operand.tensor, merge_digits(operand.row_starts)).compose(scores.indices).digits
            is_query = _is_same_for_all_keys(digits, key_count)
            if is_query:
                digits = slice_digits(digits, key_count, count_indices(digits))
            access = self._trace(operand.tensor, (*digits, (operand.depth, 1)), may_scale=operand.tensor.dtype == F32)
            operands[is_query] = (operand, access)
        require_match(len(operands) == 2)
        return [operands[True], operands[False]]


def _get_product_operands(product: Convolution) -> list[_ProductOperand]:
    """Return the input and the weights of the matrix `product`."""
    source, weights = product.input, product.weights
    depth = source.shape[-1]
    row_shapes = ((*source.shape[:-1], 1), (*weights.shape[:-2], 1, weights.shape[-2]))
    operands = []
    for tensor, row_shape in zip((source, weights), row_shapes):
        rows = compute_broadcast_digits(row_shape, product.output.shape)
        operands.append(_ProductOperand(tensor, tuple((radix, stride * depth) for radix, stride in rows), depth))
    return operands


def _inline_scalar(node: Expr) -> Expr | None:
    value = get_scalar_value(node)
    return None if value is None else make_literal(value, node.dtype)


def _is_same_for_all_keys(digits: Digits, key_count: int) -> bool:
    """Return whether the innermost `key_count` indices of `digits` all access one element."""
    return slice_digits(digits, 1, key_count) == ((key_count, 0),)


def _align_to_axes(digits: Digits, shape: Shape) -> Digits:
    """Return `digits` with exactly one digit for each axis of `shape`, or raise `NoMatchError`."""
    axis_digits = split_digits_by_axis(digits, shape)
    require_match(all(len(axis) <= 1 for axis in axis_digits))
    return tuple(axis[0] if axis else (1, 1) for axis in axis_digits)


def _is_permutation(digits: Digits, size: int) -> bool:
    """Return whether `digits` accesses each of `size` elements exactly once."""
    by_stride = sorted(digits, key=lambda digit: get_divisibility_key(digit[1]), reverse=True)
    return merge_digits(tuple(by_stride)) == merge_digits(((size, 1),))
