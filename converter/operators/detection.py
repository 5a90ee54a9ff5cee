"""The postprocessing operator of single-shot detectors (SSD)."""

from __future__ import annotations

from ...graph.ops.detection import DetectionOptions, build_detections, decode_box_corners
from ...graph.tensor import F32, U8, Tensor, require_shape
from ..registry import NodeContext, lowers, require_per_tensor_scale, require_rank, require_same_type, require_type


@lowers("TFLite_Detection_PostProcess", types=(F32, U8), limits="Batch size 1; rows past the detection count are zero")
def detection_post_process(node: NodeContext, offsets: Tensor, scores: Tensor, anchors: Tensor) -> list[Tensor]:
    fields = node.parse_custom_options()
    require_rank(3, offsets, scores)
    require_same_type(offsets, anchors)
    require_type(scores, F32, U8)
    require_per_tensor_scale(node, offsets, scores, anchors)
    box_count = offsets.shape[1]
    require_shape(
        offsets.shape[:2] == scores.shape[:2] == (1, box_count)
        and anchors.shape == (box_count, 4)
        and offsets.shape[2] >= 4,
        "expected boxes [1, N, 4 or more], scores [1, N, classes] and anchors [N, 4], "
        f"got {list(offsets.shape)}, {list(scores.shape)} and {list(anchors.shape)}",
    )
    class_count = int(fields.get("num_classes", 0))
    background_count = scores.shape[2] - class_count
    require_shape(background_count in (0, 1), f"'{scores.name}' has {scores.shape[2]} scores for {class_count} classes")
    options = DetectionOptions(
        max_detections=int(fields.get("max_detections", 0)),
        classes_per_detection=int(fields.get("max_classes_per_detection", 0)),
        detections_per_class=int(fields.get("detections_per_class", 100)) if fields.get("use_regular_nms") else None,
        score_threshold=fields.get("nms_score_threshold", 0),
        iou_threshold=fields.get("nms_iou_threshold", 0),
    )
    builder = node.builder
    scales = tuple(fields.get(f"{axis}_scale", 0) for axis in "yxhw")
    corners = decode_box_corners(builder, builder.reshape(offsets, offsets.shape[1:]), anchors, scales)
    class_scores = builder.slice_along(builder.reshape(scores, scores.shape[1:]), 1, background_count, class_count)
    return build_detections(builder, corners, class_scores, options)
