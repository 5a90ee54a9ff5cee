"""Parses label files in structured formats: JSON, YAML, Python literals and TensorFlow's label maps."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import yaml

from .label_keys import INDEX_KEYS, NAME_KEYS, Labels, build_labels, normalize_key

_LIST_KEYS = ("names", "id2label", "label2id", "labels", "classes", "class_names", "categories")
"""The keys under which a document may nest its labels."""


class _PairDict(dict[str, Any]):
    """A JSON or YAML mapping. `pairs` keeps repeated keys, since two classes may have the same name."""

    def __init__(self, pairs: Sequence[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


class _PairLoader(yaml.BaseLoader):
    """A YAML loader that produces a string for each scalar, and a `_PairDict` for each mapping."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _PairDict(self.construct_pairs(node, deep))


def parse_document(text: str, suffix: str) -> Labels | list[str] | None:
    """Parse `text` as JSON, or else as YAML, which also covers a Python literal.

    Return None if neither `text` nor the file name's `suffix` indicates such a document.
    """
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith(("#", "//", "---"))]
    body = "\n".join(lines)
    is_literal = re.match(r"\s*(\{\s*[\"'\w]|\[\s*[\"'{\[])", body)
    has_list_key = re.search(rf"^({'|'.join(_LIST_KEYS)}): *([\[{{#]|\n(\s+\S|- ))", body, re.MULTILINE)
    is_sequence = all(line.lstrip().startswith("- ") for line in lines)
    if not (is_literal or has_list_key or is_sequence or suffix in (".json", ".yaml", ".yml")):
        return None
    with suppress(json.JSONDecodeError):
        return _extract_labels(json.loads(body, parse_int=str, object_pairs_hook=_PairDict))
    document = yaml.load(text.expandtabs(), _PairLoader)
    return _extract_labels(document) if isinstance(document, list | dict) else None


def parse_label_map(text: str) -> Labels:
    """Parse `text` as a label map of TensorFlow's object detection API, and convert its one-based ids to indices."""
    labels = {}
    for body in re.findall(r"\bitem\s*\{([^}]*)", text):
        fields = dict(re.findall(r"""(\w+)\s*:\s*["']?([^"'\n]*)""", body))
        class_id = fields.get("id", "").strip()
        if class_id.isdecimal() and int(class_id) and {"name", "display_name"} & fields.keys():
            labels[int(class_id) - 1] = _extract_name(fields)
    return labels


def _extract_labels(value: Any) -> Labels | list[str]:
    """Return the labels in the parsed document `value`, whose leaves are strings."""
    if not value or not isinstance(value, list | _PairDict):
        raise ValueError(f"expected a list or a mapping with entries, got {value!r}")
    if isinstance(value, _PairDict):
        for key in _LIST_KEYS:
            if isinstance(value.get(key), list | dict):
                return _extract_labels(value[key])
        if all(key.isdecimal() for key in value):
            return build_labels((int(key), _extract_name(entry)) for key, entry in value.pairs)
        if all(str(entry).isdecimal() for entry in value.values()):
            return build_labels((int(index), name) for name, index in value.pairs)
        _, first_value = value.pairs[0]
        if len(value) == 1 and isinstance(first_value, list | dict):
            return _extract_labels(first_value)
        raise ValueError("it maps neither indices to names nor names to indices, and has no key such as names")
    for key in INDEX_KEYS:
        if all(isinstance(entry, dict) and str(entry.get(key)).isdecimal() for entry in value):
            return build_labels((int(entry[key]), _extract_name(entry)) for entry in value)
    if all(isinstance(entry, list) and len(entry) == 2 and str(entry[0]).isdecimal() for entry in value):
        return build_labels((int(index), _extract_name(name)) for index, name in value)
    if all(isinstance(entry, dict) and len(entry) == 1 and not entry.keys() & NAME_KEYS for entry in value):
        return _extract_labels(_PairDict([pair for entry in value for pair in entry.pairs]))
    return [_extract_name(entry) for entry in value]


def _extract_name(entry: Any) -> str:
    """Return the class name in `entry`: a scalar, a list that ends with the name, or a mapping with a name key."""
    if isinstance(entry, dict):
        fields = {normalize_key(key): value for key, value in entry.items()}
        names = [fields[key] for key in NAME_KEYS if key in fields]
        if not names:
            raise ValueError(f"the entry {entry} has no key such as name or label")
        entry = names[0]
    name = entry[-1] if isinstance(entry, list) else entry
    return "" if name is None else str(name).strip()
