"""Decodes the outputs of an SSD, YOLO or RT-DETR model into boxes in the source image's coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from ..graph.tensor import Array, Shape
from .box_geometry import compute_rotated_corners, suppress_overlaps
from .metadata import TensorMetadata
from .pixels import Fit, FrameMapping, TensorDetails
from .preprocessing import CONVENTIONS
from .tensors import real

DetectorKind = Literal["SSD", "YOLOv5", "YOLOv8", "YOLOX", "YOLO with final boxes", "RT-DETR"]


class AnchorGrid(NamedTuple):
    """One feature map of a YOLO head. Adjacent cells are `stride` input pixels apart."""

    row_count: int
    column_count: int
    stride: int


class Box(NamedTuple):
    """One detection. All coordinates are pixels of the source image."""

    corners: tuple[float, ...]
    """Left, top, right and bottom."""
    score: float
    number: int
    """The class index."""
    keypoints: Array | None = None
    """For a pose head, a row of x, y and an optional confidence for each keypoint."""
    polygon: Array | None = None
    """For an oriented head, a row of x and y for each of the four corners. `corners` encloses them."""
    mask: Array | None = None
    """For a segmentation head, whether each pixel within the rounded `corners` belongs to the object."""


class _Candidates(NamedTuple):
    """Boxes before thresholding and NMS, in the model's coordinates. Each array has one row for each box."""

    corners: Array
    """Left, top, right and bottom, before any rotation."""
    scores: Array
    class_indices: Array
    extras: Array
    """Keypoints, mask coefficients or an angle."""


class Detector(NamedTuple):
    """The layout of a detection model's outputs, as `detector_of` recognizes it."""

    kind: DetectorKind
    classes: int | None
    """The class count, or None if the model does not declare it."""
    outputs: Sequence[TensorDetails]
    grids: Sequence[AnchorGrid] = ()
    """The feature maps of a YOLOX. Empty for other kinds."""
    task: str = "detect"
    keypoint_shape: tuple[int, int] = (0, 0)
    is_transposed: bool = False
    """Whether the output has a column for each box, not a row."""

    @property
    def model_family(self) -> str:
        """The key of this detector in `CONVENTIONS`."""
        return self.kind if self.kind in CONVENTIONS else "YOLO"

    @property
    def fit(self) -> Fit:
        """The fit that this model family is trained with."""
        return CONVENTIONS[self.model_family].fit

    @property
    def default_min_score(self) -> float:
        return 0.5 if self.kind == "SSD" else 0.25

    def pixels(self, metadata: TensorMetadata) -> TensorMetadata:
        """Return `metadata` with this detector's family, from which `choose_preprocessing` takes its defaults."""
        return replace(metadata, model_family=self.model_family)

    def boxes(self, outputs: Sequence[Array], mapping: FrameMapping, min_score: float | None = None) -> list[Box]:
        """Decode the model's raw `outputs`, and return the boxes with at least `min_score`, by descending score."""
        real_outputs = [real(output, details) for output, details in zip(outputs, self.outputs)]
        if self.kind == "SSD":
            candidates = _decode_ssd(real_outputs)
        else:
            candidates = self._decode_yolo(real_outputs, mapping.input_size)
        is_selected = candidates.scores >= (self.default_min_score if min_score is None else min_score)
        is_selected &= np.isfinite(candidates.corners).all(1)
        order = np.flatnonzero(is_selected)[np.argsort(-candidates.scores[is_selected], kind="stable")]
        corners, scores, class_indices, extras = (column[order] for column in candidates)
        # Exporters differ in whether they leave a YOLO's boxes in pixels or normalize them.
        is_normalized = self.kind == "SSD" or np.abs(corners).max(initial=0) < 3
        scale = np.array(mapping.input_size if is_normalized else (1, 1))
        corners = corners * np.tile(scale, 2)
        indices: Iterable[int] = range(len(order))
        if self.kind in ("YOLOv5", "YOLOv8", "YOLOX"):
            indices = suppress_overlaps(corners, class_indices, extras[:, 0] if self.task == "obb" else None)
        boxes = []
        for index in indices:
            box = Box(_map_corners(corners[index], mapping), float(scores[index]), int(class_indices[index]))
            if self.task == "obb":
                polygon = compute_rotated_corners(corners[index], extras[index, 0])
                bounds = _map_corners(np.hstack([polygon.min(0), polygon.max(0)]), mapping)
                box = box._replace(corners=bounds, polygon=mapping.to_frame(polygon))
            elif self.task == "pose":
                keypoints = extras[index].reshape(self.keypoint_shape)
                keypoints[:, :2] = mapping.to_frame(keypoints[:, :2] * scale)
                box = box._replace(keypoints=keypoints)
            elif self.task == "segment":
                [prototypes] = (output[0] for output in real_outputs if output.ndim == 4)
                box = box._replace(mask=_decode_mask(extras[index], prototypes, box.corners, mapping))
            boxes.append(box)
        return boxes

    def _decode_yolo(self, outputs: Sequence[Array], input_size: tuple[int, int]) -> _Candidates:
        """Split the rank-3 tensor of `outputs` into corners, scores, class indices and extras."""
        [rows] = (output[0] for output in outputs if output.ndim == 3)
        if self.is_transposed:
            rows = rows.T
        centres, sizes = rows[:, :2], rows[:, 2:4]
        if self.kind == "YOLOX":
            centres, sizes = _decode_grid_offsets(rows[:, :4], self.grids, input_size)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
        if self.kind == "YOLO with final boxes":
            return _Candidates(corners if self.task == "obb" else rows[:, :4], rows[:, 4], rows[:, 5], rows[:, 6:])
        # An RT-DETR has a score and a class index in recent exports, and a score for each class in earlier ones.
        if self.kind == "RT-DETR" and rows.shape[1] == 6 and not (rows[:, 5] % 1).any():
            return _Candidates(corners, rows[:, 4], rows[:, 5], rows[:, 6:])
        has_objectness = self.kind in ("YOLOv5", "YOLOX")
        scores, extras = np.hsplit(rows[:, 5 if has_objectness else 4 :], [self.classes or rows.shape[1]])
        if has_objectness:
            scores = scores * rows[:, 4:5]
        return _Candidates(corners, scores.max(1), scores.argmax(1), extras)


def find_mask_axis(shape: Shape, input_size: tuple[int, int]) -> int:
    """Return 0 or 2: the axis of the prototypes' `shape` that counts masks. The others are a quarter of the input."""
    mask_shape = (input_size[1] // 4, input_size[0] // 4)
    if mask_shape in (shape[:2], shape[1:]):
        return 2 if shape[:2] == mask_shape else 0
    return 2 if shape[2] <= shape[0] else 0


def _decode_ssd(outputs: Sequence[Array]) -> _Candidates:
    """Identify the four `outputs` of TFLite_Detection_PostProcess by rank and order, and return the valid rows."""
    [boxes], [count], vectors = ([output for output in outputs if output.ndim == rank] for rank in (3, 1, 2))
    # TensorFlow 1 puts the boxes first and then the classes. TensorFlow 2 has the scores ahead of both.
    class_indices, scores = vectors if outputs[0] is boxes else vectors[::-1]
    if (class_indices % 1).any():
        class_indices, scores = scores, class_indices
    valid = slice(int(count[0]))
    corners = boxes[0, valid][:, [1, 0, 3, 2]]
    return _Candidates(corners, scores[0, valid], class_indices[0, valid], extras=boxes[0, valid, :0])


def _decode_grid_offsets(boxes: Array, grids: Sequence[AnchorGrid], input_size: tuple[int, int]) -> tuple[Array, Array]:
    """Return the centres and sizes of a YOLOX's `boxes`, whether or not its graph has decoded them."""
    cells = np.vstack([np.indices((grid.row_count, grid.column_count))[::-1].reshape(2, -1).T for grid in grids])
    strides = np.vstack([np.full((grid.row_count * grid.column_count, 1), grid.stride) for grid in grids])
    # Raw values are offsets in cells and logarithms of sizes, typically below 3. Decoded ones are pixel coordinates, or
    # fractions of the input that follow their cells' positions. Medians ignore the outliers of background cells.
    magnitudes = np.abs(boxes).max(1)
    is_in_pixels = magnitudes.any() and np.median(magnitudes[magnitudes != 0]) > 8
    is_normalized = np.median(np.abs(boxes[:, :2] - (cells + 0.5) * strides / input_size)) < 0.05
    if is_in_pixels or is_normalized:
        return boxes[:, :2], boxes[:, 2:]
    return (boxes[:, :2] + cells) * strides, np.exp(boxes[:, 2:].clip(None, 20)) * strides


def _map_corners(corners: Array, mapping: FrameMapping) -> tuple[float, ...]:
    """Map `corners` from the input's pixels to the frame's, and clip them to `mapping.source`."""
    x, y, width, height = mapping.source
    return tuple(mapping.to_frame(corners).clip([x, y] * 2, [x + width, y + height] * 2).tolist())


def _decode_mask(coefficients: Array, prototypes: Array, corners: Sequence[float], mapping: FrameMapping) -> Array:
    """Return the mask within `corners`, at the source image's resolution."""
    left, top, right, bottom = map(round, corners)
    if right <= left or bottom <= top:
        return np.zeros((0, 0), bool)
    logits = np.tensordot(coefficients, prototypes, (0, find_mask_axis(prototypes.shape, mapping.input_size)))
    points = np.subtract([[left, top], [right, bottom]], mapping.source[:2])
    points = points * mapping.target[2:] / mapping.source[2:] + mapping.target[:2]
    window = (points / mapping.input_size).clip(0, 1) * logits.shape[::-1]
    image = Image.fromarray(logits.astype(np.float32))
    return np.asarray(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, tuple(window.ravel()))) > 0
