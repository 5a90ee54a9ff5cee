"""Operators that select elements by value: top-k, WHERE and non-maximum suppression (NMS)."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.expression import cast, load, make_literal
from ...graph.ops import selection
from ...graph.sizes import symbolic_max
from ...graph.tensor import F16, F32, I16, I32, Tensor, get_limits, require, require_shape
from ..registry import ALL_TYPES, NUMERIC_TYPES, NodeContext, exclude_type, lowers, require_rank, require_same_type


@lowers("TOPK_V2", types=NUMERIC_TYPES)
def topk_v2(node: NodeContext, x: Tensor, k: Tensor) -> Sequence[Tensor]:
    values, indices = selection.build_top_k(node.builder, x, symbolic_max(node.get_size(k), 0))
    dtype = node.outputs[-1].dtype
    require(dtype in (I16, I32), f"unsupported index output type {dtype}")
    row_length = x.shape[-1]
    require_shape(
        row_length <= get_limits(dtype)[1], f"indices into {row_length} elements of '{x.name}' overflow {dtype}"
    )
    return values, node.builder.add_elementwise(cast(load(indices), dtype))


@lowers("WHERE", types=exclude_type(ALL_TYPES, I16), limits="Not inside a loop or a branch")
def where(node: NodeContext, x: Tensor) -> Tensor:
    count = node.arguments.count_nonzero(x) if x.data is None else 0
    # The comparison always holds, but its guard gives a symbolic count a lower bound.
    require_shape(count >= 0, f"the nonzero count must be non-negative, got {count}")
    if x.dtype == F16:  # The count is that of the stored tensor, so the conversion follows it.
        x = node.builder.add_elementwise(cast(load(x), F32))
    return selection.find_nonzero_coordinates(node.builder, x, count)


@lowers("NON_MAX_SUPPRESSION_V5", types=[F32])
@lowers("NON_MAX_SUPPRESSION_V4", types=[F32])
def non_max_suppression(
    node: NodeContext,
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    sigma: Tensor | None = None,
) -> Sequence[Tensor]:
    """Lower both versions. Only V5 has `sigma` and returns the selected scores."""
    float_scalars = [iou_threshold, score_threshold]
    if sigma:
        float_scalars.append(sigma)
    require_same_type(boxes, scores, *float_scalars)
    require_rank(0, max_output_size, *float_scalars)
    require_shape(
        scores.rank == 1 and boxes.shape == (*scores.shape, 4),
        f"expected boxes [N, 4] and scores [N], got {list(boxes.shape)} and {list(scores.shape)}",
    )
    max_count = node.get_size(max_output_size)
    require_shape(max_count >= 0, f"'{max_output_size.name}' must be non-negative, got {max_count}")
    sigma_value = make_literal(0, F32)
    if sigma:
        sigma_value = load(sigma)
        node.builder.add_check(sigma_value < 0, f"the sigma '{sigma.name}' is negative")
    indices, selected_scores, count = selection.build_non_max_suppression(
        node.builder, boxes, scores, max_count, load(iou_threshold), load(score_threshold), sigma_value
    )
    return (indices, selected_scores, count) if sigma else (indices, count)
