"""Recognizes an SSD, YOLO or RT-DETR model by its metadata and output shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..graph.tensor import Shape, ceil_div
from .detector import AnchorGrid, Detector, find_mask_axis
from .metadata import TensorMetadata
from .model_file import ModelFile
from .pixels import ImageShape, TensorDetails, parse_image_shape
from .ultralytics import UltralyticsMetadata

_HEAD_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
_DEFAULT_FINAL_BOX_COUNT = 300
_COCO_CLASS_COUNT = 80
_COCO_KEYPOINT_SHAPE = (17, 3)


def detector_of(file: ModelFile, inputs: Sequence[TensorDetails], outputs: Sequence[TensorDetails]) -> Detector | None:
    """Return the `Detector` for a model, or None if it is no known kind. Call it after `allocate_tensors`.

    The Ultralytics metadata in `file` decides if it is present, and otherwise the shapes of `inputs` and `outputs` do.
    """
    if len(inputs) != 1 or not (image_shape := parse_image_shape(tuple(inputs[0]["shape"].tolist()))):
        return None
    match sorted((tuple(output["shape"].tolist()) for output in outputs), key=len):
        case [(1,), (1, class_count), (1, score_count), (1, box_count, 4)] if class_count == score_count == box_count:
            return Detector("SSD", file.detection_class_count, outputs)
        case [(1, row_count, column_count), *mask_shapes] if [len(shape) for shape in mask_shapes] in ([], [4]):
            head_shape = (row_count, column_count)
            mask_count = 0
            if mask_shapes:
                prototype_shape = mask_shapes[0][1:]
                mask_count = prototype_shape[find_mask_axis(prototype_shape, (image_shape.width, image_shape.height))]
            if file.ultralytics and file.ultralytics.class_count:
                return _match_declared_head(file.ultralytics, head_shape, mask_count, image_shape, outputs)
            return _match_head_shape(head_shape, mask_count, image_shape, outputs)
    return None


def describe_input(
    file: ModelFile, detector: Detector | None, tensor_index: int, main_inputs: Sequence[int], input_count: int
) -> TensorMetadata:
    """Return the metadata of the input `tensor_index` of an entry point that has `input_count` inputs.

    `main_inputs` are the tensor indices of the main graph's inputs, or empty if the entry point is another subgraph.
    """
    position = main_inputs.index(tensor_index) if tensor_index in main_inputs else -1
    metadata = file.metadata.input(0 if input_count == len(file.metadata.inputs) == 1 else position)
    return detector.pixels(metadata) if detector else metadata


def _match_declared_head(
    head: UltralyticsMetadata, shape: Shape, mask_count: int, image_shape: ImageShape, outputs: Sequence[TensorDetails]
) -> Detector | None:
    """Return the detector that `head` declares, or None if the output `shape` does not match it."""
    extra_counts = {"detect": 0, "segment": mask_count, "pose": math.prod(head.keypoint_shape), "obb": 1}
    if head.task not in extra_counts or (head.task == "segment" and not mask_count):
        return None
    raw_row_size = 4 + head.class_count + extra_counts[head.task]
    final_row_size = 6 + extra_counts[head.task]
    detector = Detector("YOLOv8", head.class_count, outputs, task=head.task, keypoint_shape=head.keypoint_shape)
    if head.is_rtdetr and shape[1] in (raw_row_size, final_row_size):
        return detector._replace(kind="RT-DETR")
    # Exports of YOLOv10 have final boxes and no flag for that.
    has_row_per_cell = _find_grids(image_shape, shape[0]) is not None
    if shape[1] == final_row_size and (head.is_end_to_end or not has_row_per_cell):
        return detector._replace(kind="YOLO with final boxes")
    if raw_row_size in shape:
        return detector._replace(is_transposed=shape[0] == raw_row_size)
    return None


def _match_head_shape(
    shape: Shape, mask_count: int, image_shape: ImageShape, outputs: Sequence[TensorDetails]
) -> Detector | None:
    """Infer the detector from the `shape` of its output alone, or return None."""
    row_count, column_count = shape
    task = "segment" if mask_count else "detect"
    if _find_grids(image_shape, column_count) and row_count > 4 + mask_count:
        if row_count == 5 + math.prod(_COCO_KEYPOINT_SHAPE) and not mask_count:
            return Detector("YOLOv8", 1, outputs, (), "pose", _COCO_KEYPOINT_SHAPE, is_transposed=True)
        return Detector("YOLOv8", row_count - 4 - mask_count, outputs, task=task, is_transposed=True)
    if (grids := _find_grids(image_shape, row_count)) and column_count > 5 + mask_count:
        if column_count == 4 + _COCO_CLASS_COUNT + mask_count:  # This is likelier than a YOLOX with 79 classes.
            return Detector("YOLOv8", _COCO_CLASS_COUNT, outputs, task=task)
        return Detector("YOLOX", column_count - 5 - mask_count, outputs, grids, task)
    if row_count % 3 == 0 and _find_grids(image_shape, row_count // 3) and column_count > 5 + mask_count:
        return Detector("YOLOv5", column_count - 5 - mask_count, outputs, task=task)
    if shape == (_DEFAULT_FINAL_BOX_COUNT, 6 + mask_count):
        return Detector("YOLO with final boxes", None, outputs, task=task)
    return None


def _find_grids(image_shape: ImageShape, cell_count: int) -> list[AnchorGrid] | None:
    """Return the feature maps of a standard YOLO head that have `cell_count` cells in total, or None."""
    for strides in _HEAD_STRIDES:
        grids = [
            AnchorGrid(ceil_div(image_shape.height, stride), ceil_div(image_shape.width, stride), stride)
            for stride in strides
        ]
        if sum(grid.row_count * grid.column_count for grid in grids) == cell_count:
            return grids
    return None
