"""Reads a model's class names from a label file, and aligns them with its class indices."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import charset_normalizer
import yaml

from .label_documents import parse_document, parse_label_map
from .label_keys import BACKGROUND_NAMES, NAME_KEYS, Labels, normalize_key
from .label_tables import MAX_TITLE_ROWS, parse_numbered_lines, parse_table, unquote_names

__all__ = ["Labels", "parse_labels", "read_labels"]

_CLASS_COUNTS_WITH_BACKGROUND = (21, 91, 1001)
"""The class counts of Pascal VOC, COCO and ImageNet, whose label files often omit class 0."""


def read_labels(path: str | os.PathLike[str], classes: int | None = None) -> Labels:
    """Return the class names in the file at `path`, by class index.

    If the model's class count `classes` is passed, a background class is added or removed to match it, and any other
    mismatch raises `ValueError`.
    """
    return parse_labels(Path(path).read_bytes(), classes, str(path))


def parse_labels(data: bytes, class_count: int | None, source: str) -> Labels:
    """Parse the label file contents `data`, as `read_labels` does. `source` is the file's name."""
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError(f"{source} is not text in UTF-8, UTF-16 with a byte-order mark, or cp1252; save it as UTF-8")
    # Text that is pasted from a web page or a chat may have no-break spaces and a code fence.
    text = "\n".join(line for line in text.replace("\xa0", " ").splitlines() if not line.startswith("```"))
    lines = [line.strip() for line in text.rstrip().splitlines()]
    if not any(lines):
        raise ValueError(f"{source} holds no labels")
    suffix = Path(source).suffix.lower()
    try:
        entries = parse_document(text, suffix) or parse_label_map(text) or _parse_lines(lines, class_count)
    except (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"{source} holds no list or table of labels: {error}") from None
    if not entries:
        raise ValueError(f"{source} holds no labels")
    if isinstance(entries, Mapping):
        labels = _align_indexed_names(entries, class_count)
        index_range = f", numbered from {min(entries)} to {max(entries)}"
    else:
        labels = _align_names(entries, class_count)
        index_range = ""
    if not labels:
        raise ValueError(f"{source} has {len(entries)} labels{index_range}, but the model has {class_count} classes")
    return labels


def _parse_lines(lines: Sequence[str], class_count: int | None) -> Labels | list[str]:
    """Parse `lines` as a table, as numbered lines, or else as one name on each line."""
    non_empty = [line for line in lines if line.strip(",;")]
    uncommented = [line for line in non_empty if not line.startswith("#")]
    if entries := parse_table(non_empty) or parse_table(uncommented) or parse_numbered_lines(uncommented, class_count):
        return entries
    # A blank line or a comment is skipped, unless `class_count` shows that it stands for a class.
    selections = [[line for line in non_empty if not line.startswith("# ")], [*filter(None, lines)], uncommented, lines]
    if len(uncommented) == 1 and class_count != 1:
        selections.insert(0, re.split(r"\s*[,;\t]\s*", uncommented[0].strip(",;")))
    candidates = [unquote_names(names) for names in selections if names]
    preferred = candidates[0]
    for index, name in enumerate(preferred[:-1][: MAX_TITLE_ROWS if class_count else 1]):
        # The line may be the header of a one-column table.
        if normalize_key(name) in NAME_KEYS and _align_names(preferred[index + 1 :], class_count):
            return preferred[index + 1 :]
    return next((names for names in candidates if _align_names(names, class_count)), preferred)


def _align_names(names: Sequence[str], class_count: int | None) -> Labels | None:
    """Index `names` in order, adding or removing a background class. Return None if `class_count` does not match."""
    starts_with_background = normalize_key(names[0]) in BACKGROUND_NAMES
    if class_count in (None, len(names)):
        return dict(enumerate(names))
    if class_count == len(names) - 1 and starts_with_background:
        return dict(enumerate(names[1:]))
    if class_count == len(names) + 1 and class_count in _CLASS_COUNTS_WITH_BACKGROUND and not starts_with_background:
        return dict(enumerate(["background", *names]))
    return None


def _align_indexed_names(labels: Mapping[int, str], class_count: int | None) -> Labels | None:
    """Return `labels` with zero-based indices, or None if they do not match `class_count`."""
    first, last = min(labels), max(labels)
    if class_count is None:
        base = 1 if first == 1 else 0
        return {index - base: name for index, name in labels.items()}
    is_one_based = last == class_count and (first == 1 or normalize_key(labels[first]) in BACKGROUND_NAMES)
    if is_one_based:
        return {index - 1: name for index, name in labels.items() if index}
    if first == 0 and last + 1 == len(labels):
        return _align_names([labels[index] for index in range(len(labels))], class_count)
    if first == 1 and last == len(labels) < class_count - 1:
        return None
    return dict(labels) if last < class_count else None
