"""Draws detections on an image."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .detector import Box
from .label_keys import Labels
from .pictures import flatten_transparency

_MIN_KEYPOINT_CONFIDENCE = 0.5
_MASK_OPACITY = np.uint8(96)


def with_boxes(image: Image.Image, boxes: Iterable[Box], labels: Labels) -> Image.Image:
    """Return an RGB copy of `image` with the outline, label, score, mask and keypoints of each of `boxes`."""
    annotated = flatten_transparency(image).convert("RGB")
    canvas = ImageDraw.Draw(annotated)
    line_width = max(max(annotated.size) // 400, 2)
    font = ImageFont.load_default(6 * line_width)
    for box in boxes:
        left, top, right, bottom = box.corners
        if box.mask is not None and box.mask.size:
            annotated.paste("red", (round(left), round(top)), Image.fromarray(box.mask * _MASK_OPACITY))
        if box.polygon is None:
            canvas.rectangle((left, top, max(left, right), max(top, bottom)), outline="red", width=line_width)
        else:
            canvas.polygon(box.polygon.ravel().tolist(), outline="red", width=line_width)
        if box.keypoints is not None:
            for x, y, *confidence in box.keypoints.tolist():
                if min(confidence, default=1) >= _MIN_KEYPOINT_CONFIDENCE:
                    canvas.ellipse((x - line_width, y - line_width, x + line_width, y + line_width), "yellow")
        label = labels.get(box.number, f"class {box.number}")
        canvas.text((left + 2 * line_width, top + line_width), f"{label} {box.score:.2f}", "red", font)
    return annotated
