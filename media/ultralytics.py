"""Parses the description that Ultralytics' exporter appends to a model."""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from typing import NamedTuple


class UltralyticsMetadata(NamedTuple):
    """The fields of the description that determine preprocessing and the output's layout."""

    task: str
    """The task, such as detect, segment, pose, obb or classify."""
    class_count: int
    is_end_to_end: bool
    """Whether the output has final boxes, from an end-to-end head or from NMS in the graph."""
    is_rtdetr: bool
    keypoint_shape: tuple[int, int]
    """The keypoint count, and the values of each: x, y and perhaps a confidence. (0, 0) unless the task is pose."""

    @property
    def model_family(self) -> str:
        if self.task == "classify":
            return "YOLO classifier"
        return "RT-DETR" if self.is_rtdetr else "YOLO"


def parse_ultralytics_metadata(packed_files: Mapping[str, bytes]) -> UltralyticsMetadata | None:
    """Return the description among `packed_files`, or None. Early exporters wrote a Python literal, and not JSON."""
    for name, contents in packed_files.items():
        is_json = name.lower().endswith("metadata.json")
        if not (is_json or name == "temp_meta.txt") or b"Ultralytics" not in contents:
            continue
        try:
            fields = json.loads(contents) if is_json else ast.literal_eval(contents.decode())
            task = fields.get("task", "detect")
            keypoint_count, keypoint_size = fields.get("kpt_shape", (17, 3)) if task == "pose" else (0, 0)
            description = fields.get("description", "").lower().replace("-", "")
            return UltralyticsMetadata(
                task=task,
                class_count=len(fields.get("names", ())),
                is_end_to_end=bool(fields.get("end2end") or fields.get("args", {}).get("nms")),
                is_rtdetr=fields.get("head") == "RTDETRDecoder" or "rtdetr" in description,
                keypoint_shape=(int(keypoint_count), int(keypoint_size)),
            )
        except (ValueError, SyntaxError, TypeError, AttributeError) as error:
            raise ValueError(f"the model's packed {name} is damaged: {error}") from None
    return None
