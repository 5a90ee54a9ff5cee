"""Computes the keys that an attention mask leaves to each query."""

from __future__ import annotations

import math
from dataclasses import replace

from ..builder import Builder, infer_shape
from ..expression import Expr, cast, get_literal_value, load, load_result, make_literal, select
from ..formula import linearize_expression
from ..tensor import F32, I32, Tensor

KEY_RANGE_NAMES = ("first", "window_start", "gap_start", "gap_end", "end", "min_maximum")
"""The tensors that describe the keys of each row, in order.

A row's unmasked keys lie from `first` until `gap_start`, and from `gap_end` until `end`, as in a ring buffer. The
others have zero weight if the row's maximum logit is at least `min_maximum`. An `end` of 0 marks a row whose keys all
have the same weight, whatever their scores. The keys before `window_start` have a mask that is low, such as -10000,
but their scores must be computed to prove that their weights are zero.
"""
MAX_SCORE = 1e8
"""The assumed bound on the magnitude of a score. It matters only for a mask that is added to the scores."""
ZERO_WEIGHT_GAP = 128
"""A logit this far below the maximum of its row has a weight that underflows to zero in float32."""


def build_key_ranges(builder: Builder, logit: Expr, key_count: int) -> tuple[Tensor, ...]:
    """Return the tensors of `KEY_RANGE_NAMES` for `logit`, or `()` if it has no mask."""
    if infer_shape(logit)[-1:] != (key_count,) or not _is_monotonic_mask(logit):
        return ()
    lowest, typical, highest = (_substitute_scores(logit, score) for score in (-MAX_SCORE, 0, MAX_SCORE))

    def build_ranges() -> tuple[Tensor, ...]:
        row_maximum = load(builder.reduce("maximum", typical, [-1]))
        is_masked = highest < row_maximum - 2 * ZERO_WEIGHT_GAP
        key = builder.build_index((key_count,), 0)

        def find_first_key(condition: Expr) -> Tensor:
            return builder.reduce("minimum", select(condition, key, key.to_operand(key_count)), [-1])

        first = find_first_key(~is_masked)
        window_start = find_first_key(~(typical < row_maximum - 2 * ZERO_WEIGHT_GAP))
        gap_start = find_first_key(is_masked & (key > load(first)))
        gap_end = find_first_key(~is_masked & (key > load(gap_start)))
        is_constant = lowest.equals(row_maximum) & highest.equals(row_maximum) & (abs(row_maximum) < math.inf)
        has_scores = builder.reduce("maximum", cast(~is_constant, I32), [-1])
        stop = select(is_masked, key.to_operand(0), key + 1)
        end = builder.reduce("maximum", stop, [-1], load_result(I32) * load(has_scores))
        masked_logit = select(is_masked, highest, highest.to_operand(-math.inf))
        min_maximum = builder.reduce("maximum", masked_logit, [-1], load_result(F32) + ZERO_WEIGHT_GAP)
        return first, window_start, gap_start, gap_end, end, min_maximum

    return builder.memoize(linearize_expression(highest, lambda node: (node.tensor,)), build_ranges)


def _substitute_scores(logit: Expr, value: float) -> Expr:
    """Return `logit` with `value` in place of each largest subexpression that depends on the scores alone."""
    if not _has_scores(logit):
        return logit
    if not logit.tensors:
        return make_literal(value, logit.dtype)
    return replace(logit, args=tuple(_substitute_scores(operand, value) for operand in logit.args))


def _has_scores(node: Expr) -> bool:
    """Return whether `node` depends on the product of queries and keys."""
    return any(operand.op == "result" for operand in node.nodes)


def _is_monotonic_mask(node: Expr) -> bool:
    """Return whether `node` only adds masks to the scores, selects them instead, or scales by a positive literal."""
    if not (_has_scores(node) and node.tensors):
        return True
    if node.op == "multiply":
        value, factor = sorted(node.args, key=lambda operand: operand.op == "literal")
        return factor.op == "literal" and get_literal_value(factor) > 0 and _is_monotonic_mask(value)
    is_selection = node.op == "select" and not _has_scores(node.args[0])
    is_difference = node.op == "subtract" and not _has_scores(node.args[1])
    return (is_selection or is_difference or node.op in ("add", "maximum")) and all(map(_is_monotonic_mask, node.args))
