"""The column titles and keys that label files use, shared by the parsers of all formats."""

from __future__ import annotations

import re
from collections.abc import Iterable

Labels = dict[int, str]
"""Class names by class index."""

BACKGROUND_NAMES = ("background", "???", "dummy", "unlabeled", "unlabelled", "none", "n/a")
NAME_KEYS = (
    "display_name",
    "common_name",
    "class_name",
    "label_name",
    "name",
    "names",
    "label",
    "labels",
    "class",
    "classes",
    "category",
    "description",
)
"""The keys of a class name, in order of preference."""
INDEX_KEYS = ("index", "id", "idx", "class_id", "label_id", "class_index", "number", "")
"""The keys of a class index, in order of preference. The last is an untitled column."""


def normalize_key(text: str) -> str:
    """Return `text` in lower case, with underscores in place of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", text.lower()).strip("_")


def build_labels(pairs: Iterable[tuple[int, str]]) -> Labels:
    """Return the `(index, name)` `pairs` as a dict. Raise `ValueError` if an index has two different names."""
    labels: Labels = {}
    for index, name in pairs:
        if labels.setdefault(index, name) != name:
            raise ValueError(f"index {index} has two names, {labels[index]!r} and {name!r}")
    return labels
