"""Rotation and non-maximum suppression (NMS) of boxes, which are rows of left, top, right and bottom."""

from __future__ import annotations

import numpy as np

from ..graph.tensor import Array

_MAX_IOU = 0.5
_MAX_BOX_COUNT = 300
_EPSILON = 1e-7


def compute_rotated_corners(box: Array, angle: float) -> Array:
    """Return [4, 2] points: the corners of `box`, rotated about its centre by `angle` radians from x towards y."""
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (box[2:] - box[:2]) / 2
    corners: Array = offsets @ _build_rotations(np.asarray(angle)).T + (box[:2] + box[2:]) / 2
    return corners


def suppress_overlaps(boxes: Array, class_indices: Array, angles: Array | None) -> list[int]:
    """Return the indices of the `boxes`, sorted by descending score, that no better box of their class overlaps."""
    selected_indices: list[int] = []
    remaining = np.arange(len(boxes))
    while len(remaining) and len(selected_indices) < _MAX_BOX_COUNT:
        best_index = int(remaining[0])
        selected_indices.append(best_index)
        if angles is None:
            ious = _compute_iou(boxes[remaining])
        else:
            ious = _compute_probabilistic_iou(boxes[remaining], angles[remaining])
        is_distinct = (class_indices[remaining] != class_indices[best_index]) | (ious <= _MAX_IOU)
        remaining = remaining[1:][is_distinct[1:]]
    return selected_indices


def _compute_iou(boxes: Array) -> Array:
    """Return the intersection over union (IoU) of each of `boxes` with the first."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    overlap_starts: Array = np.maximum(boxes[:, :2], boxes[0, :2])
    overlap_ends: Array = np.minimum(boxes[:, 2:], boxes[0, 2:])
    intersections = (overlap_ends - overlap_starts).clip(0).prod(1)
    return np.asarray(intersections / np.maximum(areas + areas[0] - intersections, _EPSILON))


def _compute_probabilistic_iou(boxes: Array, angles: Array) -> Array:
    """Return the ProbIoU of each rotated box with the first: 1 minus the Hellinger distance of their Gaussians."""
    variances = (boxes[:, 2:] - boxes[:, :2]) ** 2 / 12 + 1e-3  # The addend keeps an empty box's matrix invertible.
    rotations = _build_rotations(angles)
    covariances = rotations * variances[:, None] @ rotations.swapaxes(1, 2)
    means = (covariances + covariances[0]) / 2
    offsets = (boxes[:, :2] + boxes[:, 2:] - boxes[0, :2] - boxes[0, 2:]) / 2
    mahalanobis = np.einsum("ni,nij,nj->n", offsets, np.linalg.inv(means), offsets)
    determinants = variances.prod(1)
    coefficients = np.exp(-mahalanobis / 8) * (determinants * determinants[0]) ** 0.25 / np.sqrt(np.linalg.det(means))
    return np.asarray(1 - np.sqrt((1 - coefficients).clip(0)))


def _build_rotations(angles: Array) -> Array:
    """Return a 2x2 rotation matrix for each of `angles`."""
    cosines, sines = np.cos(angles), np.sin(angles)
    return np.stack([cosines, -sines, sines, cosines], -1).reshape(*angles.shape, 2, 2)
