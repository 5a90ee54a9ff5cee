"""Postprocessing for single-shot detectors: box decoding and non-maximum suppression (NMS), built from basic layers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..builder import Builder
from ..expression import Expr, cast, load, make_literal, maximum, minimum, select, take
from ..tensor import F32, I32, Encoding, Tensor, require
from .functions import exp
from .loops import LoopBody
from .quantized import load_real
from .reductions import build_arg_extremum, divide_truncating


@dataclass(frozen=True)
class DetectionOptions:
    """The NMS settings of TFLite_Detection_PostProcess."""

    max_detections: int
    classes_per_detection: int
    detections_per_class: int | None
    """If set, NMS is per class: a box suppresses only boxes of its own class."""
    score_threshold: float
    iou_threshold: float


def decode_box_corners(builder: Builder, offsets: Tensor, anchors: Tensor, scales: tuple[float, ...]) -> list[Tensor]:
    """Return four vectors with the top, left, bottom and right of each box.

    Each row of `anchors` is a centre y, centre x, height and width. Each row of `offsets` has the same fields,
    relative to its anchor and multiplied by `scales`.
    """

    def load_fields(columns: Tensor) -> list[Expr]:
        return [load_real(builder.reshape(builder.slice_along(columns, 0, field, 1), [-1])) for field in range(4)]

    transposed = [builder.transpose(builder.slice_along(boxes, 1, 0, 4), (1, 0)) for boxes in (offsets, anchors)]
    offset, anchor = map(load_fields, transposed)
    centres = [offset[i] / scales[i] * anchor[i + 2] + anchor[i] for i in (0, 1)]
    half_sizes = [load(builder.add_elementwise(exp(offset[i] / scales[i]) * 0.5 * anchor[i])) for i in (2, 3)]
    builder.add_check((half_sizes[0] < 0) | (half_sizes[1] < 0), f"'{anchors.name}' has a box of negative size")
    return [
        builder.add_elementwise(centre + half_size * sign)
        for sign in (-1, 1)
        for centre, half_size in zip(centres, half_sizes)
    ]


def build_detections(
    builder: Builder, corners: list[Tensor], scores: Tensor, options: DetectionOptions
) -> list[Tensor]:
    """Run NMS on the boxes `corners`, with `scores` of shape [boxes, classes].

    Return the selected boxes, classes and scores, in descending order of score and padded with zeros, and their count.
    """
    require(0 < options.iou_threshold <= 1, f"nms_iou_threshold must be in (0, 1], got {options.iou_threshold}")
    require(
        options.max_detections > 0 and options.classes_per_detection > 0,
        "max_detections and max_classes_per_detection must be positive, "
        f"got {options.max_detections} and {options.classes_per_detection}",
    )
    require(scores.size > 0, f"the scores must not be empty, got shape {list(scores.shape)}")
    box_count, class_count = scores.shape
    is_per_class = options.detections_per_class is not None
    if is_per_class:
        candidates = builder.transpose(scores, (1, 0))
    else:
        max_scores = builder.reduce("maximum", load(scores), [1], None, scores.encoding)
        candidates = builder.reshape(max_scores, (1, box_count))
    selected = _build_nms_loop(builder, corners, candidates, options)

    is_valid = load(selected) >= 0
    box, group = _split_index(builder, maximum(load(selected), 0), box_count)
    if is_per_class:
        labels = builder.add_elementwise(group)
        is_used = is_valid
    else:
        rows = builder.add_elementwise(take(scores, {0: box}), scores.encoding, (options.max_detections, class_count))
        labels = _find_top_classes(builder, rows, options.classes_per_detection)
        is_used = is_valid & (builder.build_index(labels.shape, 1) < class_count)
    score = builder.add_elementwise(take(scores, {0: box, 1: load(labels)}), scores.encoding)
    fields = (*(take(corner, {0: box}) for corner in corners), cast(load(labels), F32), load_real(score))
    *output_corners, output_classes, output_scores = (
        builder.add_elementwise(select(is_used, field, field.to_operand(0)), shape=labels.shape) for field in fields
    )

    def flatten_and_pad(field: Tensor) -> Tensor:
        row = builder.reshape(field, (1, -1))
        return builder.pad(row, [(0, 0), (0, options.max_detections * options.classes_per_detection - row.size)])

    boxes = builder.concatenate([builder.reshape(flatten_and_pad(corner), (1, -1, 1)) for corner in output_corners], 2)
    return [
        boxes,
        flatten_and_pad(output_classes),
        flatten_and_pad(output_scores),
        builder.reduce("add", cast(is_valid, F32), [0], keep_axes=False),
    ]


def _build_nms_loop(builder: Builder, corners: list[Tensor], candidates: Tensor, options: DetectionOptions) -> Tensor:
    """Build a loop that selects the best of `candidates` [groups, boxes] and suppresses its overlaps in that group.

    Return [iterations, 1] flat indices into `candidates`, with -1 for iterations in which none was left.
    """
    group_count, box_count = candidates.shape
    score = load_real(candidates)
    suppressed_score = score.to_operand(-math.inf)
    initial_scores = builder.add_elementwise(select(score >= options.score_threshold, score, suppressed_score))
    max_per_group = options.max_detections
    if options.detections_per_class is not None:
        max_per_group = min(max_per_group, options.detections_per_class)
    require(max_per_group > 0, f"detections_per_class must be positive, got {max_per_group}")

    body = LoopBody(builder)
    inner = body.builder
    scores = body.add_state(initial_scores)
    selected_counts = body.add_state(builder.add_elementwise(make_literal(0, F32), shape=(group_count, 1)))
    best_score = inner.reduce("maximum", load(scores), [0, 1])
    flat_index = inner.build_index(scores.shape, 0) * box_count + inner.build_index(scores.shape, 1)
    index_if_best = select(load(scores).equals(load(best_score)), flat_index, flat_index.to_operand(2**31 - 1))
    best_index = inner.reduce("minimum", index_if_best, [0, 1])
    box, group = _split_index(inner, load(best_index), box_count)
    best_corners = [load(inner.add_elementwise(take(corner, {0: box}))) for corner in corners]
    iou = _compute_iou(best_corners, [load(corner) for corner in corners])
    overlaps = inner.add_elementwise((iou > options.iou_threshold) | inner.build_index((box_count,), 0).equals(box))
    is_in_group = inner.build_index(scores.shape, 0).equals(group)
    next_counts = inner.add_elementwise(load(selected_counts) + cast(is_in_group, F32))
    is_suppressed = is_in_group & (load(overlaps) | (load(next_counts) >= max_per_group))
    next_scores = inner.add_elementwise(select(is_suppressed, suppressed_score, load(scores)))
    selected = inner.add_elementwise(select(load(best_score) > -math.inf, load(best_index), flat_index.to_operand(-1)))
    stacked = [inner.reshape(selected, [1])]
    return body.finish_counted_loop(options.max_detections, [next_scores, next_counts], stacked)[-1]


def _split_index(builder: Builder, flat_index: Expr, box_count: int) -> tuple[Expr, Expr]:
    """Return loads of the box index and the group index of `flat_index`, which addresses [groups, `box_count`]."""
    group = divide_truncating(flat_index, flat_index.to_operand(box_count))
    return load(builder.add_elementwise(flat_index - group * box_count)), load(builder.add_elementwise(group))


def _compute_iou(first: list[Expr], second: list[Expr]) -> Expr:
    """Return the intersection over union of two boxes, each as top, left, bottom and right. It is 0 if one is empty."""
    areas = [(bottom - top) * (right - left) for top, left, bottom, right in (first, second)]
    height, width = (maximum(minimum(first[i + 2], second[i + 2]) - maximum(first[i], second[i]), 0) for i in (0, 1))
    intersection = height * width
    iou = intersection / (areas[0] + areas[1] - intersection)
    return select((areas[0] > 0) & (areas[1] > 0), iou, iou.to_operand(0))


def _find_top_classes(builder: Builder, scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` largest values in each row of `scores`, in descending order of value."""
    columns = []
    remaining = builder.add_elementwise(load_real(scores), Encoding(F32))
    for _ in range(count):
        columns.append(builder.reshape(build_arg_extremum(builder, "maximum", remaining, 1, I32), (-1, 1)))
        is_selected = builder.build_index(scores.shape, 1).equals(load(columns[-1]))
        remaining = builder.add_elementwise(select(is_selected, make_literal(-math.inf, F32), load(remaining)))
    return builder.concatenate(columns, 1)
