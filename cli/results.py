"""Summarizes a model's outputs for `neonlite run`, as JSON values and as lines of text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..graph.tensor import Array
from ..media.boxes import Box, Detector
from ..media.labels import Labels, read_labels
from ..media.model_file import ModelFile
from ..media.pixels import TensorDetails
from ..media.tensors import real

Summary = dict[str, Any]
"""A JSON object."""


class OutputSummarizer:
    """Describes outputs with their `top_count` best classes, named from `labels_path` or else from `model_file`."""

    def __init__(self, model_file: ModelFile, labels_path: Path | None, top_count: int) -> None:
        self._model_file = model_file
        self._labels_path = labels_path
        self._top_count = top_count
        self._labels: dict[tuple[int | None, int], Labels] = {}

    @property
    def has_used_labels(self) -> bool:
        return bool(self._labels)

    def get_labels(self, class_count: int | None, output_index: int = -1) -> Labels:
        """Return the names of the `class_count` classes of an output. Raise `ValueError` if the file does not fit."""
        key = (class_count, output_index)
        if key not in self._labels:
            if self._labels_path:
                self._labels[key] = read_labels(self._labels_path, class_count)
            else:
                self._labels[key] = self._model_file.labels(class_count, output_index)
        return self._labels[key]

    def describe_outputs(
        self, outputs: Mapping[str, Array], details: Mapping[str, TensorDetails], has_classes: bool
    ) -> Summary:
        """Return a summary of each of `outputs` by name, with its best classes if `has_classes`.

        A labels file that does not fit an output is an error only if it names no class of any other output.
        """
        summaries = {}
        label_errors = []
        for output_index, (name, stored_values) in enumerate(outputs.items()):
            summary: Summary = {"dtype": stored_values.dtype.name, "shape": list(stored_values.shape)}
            summaries[name] = summary
            if not stored_values.size or stored_values.dtype.kind not in "fiub":
                continue
            values = real(stored_values, details[name])
            summary.update(min=round_for_json(values.min()), max=round_for_json(values.max()))
            is_score_list = values.size > 1 and values.size in values.shape
            if not has_classes or not (is_score_list or _is_class_map(values)):
                continue
            try:
                labels = self.get_labels(values.size if is_score_list else values.shape[3], output_index)
            except ValueError as error:
                labels = {}
                label_errors.append(error)
            if is_score_list:
                summary["top"] = self._rank_classes(values.ravel(), labels)
            elif labels:
                pixel_shares = np.bincount(values.argmax(3).ravel()) / values[..., 0].size
                summary["shares"] = [entry for entry in self._rank_classes(pixel_shares, labels) if entry["score"]]
        entries = (entry for summary in summaries.values() for entry in _get_class_entries(summary))
        if label_errors and not any(entry["label"] for entry in entries):
            raise label_errors[0]
        return summaries

    def describe_boxes(self, detector: Detector, boxes: Sequence[Box]) -> list[Summary]:
        labels = self.get_labels(detector.classes)
        return [_describe_box(box, labels) for box in boxes]

    def _rank_classes(self, scores: Array, labels: Labels) -> list[Summary]:
        """Return an entry for each of the highest `scores`, best first."""
        indices = np.argsort(-scores, kind="stable")[: self._top_count].tolist()
        return [_describe_class(index, scores[index], labels) for index in indices]


def _is_class_map(values: Array) -> bool:
    """Return whether `values` has the shape of a segmentation: one image, with fewer classes than pixels."""
    if values.ndim != 4:
        return False
    batch_size, height, width, class_count = values.shape
    return bool(batch_size == 1 and 1 < class_count < height * width)


def _get_class_entries(summary: Summary) -> list[Summary]:
    return summary.get("top") or summary.get("shares") or []


def _describe_class(index: int, score: float, labels: Labels) -> Summary:
    return {"index": index, "score": round_for_json(score), "label": labels.get(index, "")}


def _describe_box(box: Box, labels: Labels) -> Summary:
    summary = _describe_class(box.number, box.score, labels)
    summary["box"] = [*map(round, box.corners)]
    for key, points in (("keypoints", box.keypoints), ("polygon", box.polygon)):
        if points is not None:
            summary[key] = [[*map(round_for_json, point)] for point in points]
    if box.mask is not None:
        summary["mask_area"] = int(box.mask.sum())
    return summary


def round_for_json(number: float) -> float | str:
    """Round `number` to five significant digits. NaN and infinity become strings, because JSON lacks them."""
    return float(f"{number:.5g}") if math.isfinite(number) else str(number)


def iter_result_lines(result: Summary) -> Iterator[str]:
    """Yield the text form of `result`, which describes one run."""
    if "model" in result:
        yield f"model {result['model']}"
    for note in result["inputs"]:
        yield f"input {note}"
    if "windows" in result:
        yield from map(_format_window, result["windows"])
        yield f"the mean of {len(result['windows'])} windows:"
    for name, summary in result["outputs"].items():
        heading = f"output {name}: {summary['dtype']}{summary['shape']}"
        if "min" in summary:
            heading += f", from {summary['min']} to {summary['max']}"
        if "shares" in summary:
            heading += ", with these shares of the image:"
        yield heading
        yield from map(_format_class_entry, _get_class_entries(summary))
    if "boxes" in result:
        yield f"{len(result['boxes'])} boxes, with their left, top, right and bottom:"
        for box in result["boxes"]:
            yield f"{_format_class_entry(box)}  {box['box']}"
            yield from (f"{'':21}{key}: {box[key]}" for key in ("keypoints", "polygon", "mask_area") if key in box)


def _format_window(window: Summary) -> str:
    """Return a line with the start time of `window`, and the best class or the maximum of each output."""
    columns = []
    for summary in window["outputs"].values():
        best = summary["top"][0] if "top" in summary else {"score": summary.get("max")}
        columns.append(f"{best['score']!s:>10}  {best.get('label') or best.get('index', '')}")
    return f"{window['start']:9.2f} s {'  '.join(columns)}".rstrip()


def _format_class_entry(entry: Summary) -> str:
    return f"  {entry['score']!s:>10}  {entry['index']:5}  {entry['label']}".rstrip()
