"""Parses label files that are delimited tables, such as CSV, or numbered lines."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence

from .label_keys import BACKGROUND_NAMES, INDEX_KEYS, NAME_KEYS, Labels, build_labels, normalize_key

MAX_TITLE_ROWS = 8
"""The number of leading rows that are searched for a header."""
_INDEX_FIRST = re.compile(r"(?P<index>\d+)(?P<separator>\s*(?:[.)-]\s|[:,;=|\t])\s*|\s+)(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.+?)(?P<separator>\s*[:=\t]\s*|\s+)(?P<index>\d+),?")


def parse_table(lines: Sequence[str]) -> Labels | list[str] | None:
    """Parse `lines` as a delimited table, or return None.

    A table must have a header or a column of indices, because a name in a plain list may contain commas too.
    """
    for delimiter in ",\t;|":
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [[cell.strip().replace("\n", " ") for cell in row] for row in reader]
        except csv.Error:  # A lone quote in a long plain list opens a field that exceeds the size limit.
            continue
        rows = [row for row in rows if any(cell.strip("-:") for cell in row)]
        for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
            keys = {normalize_key(cell) for cell in row if cell}
            if keys.intersection(NAME_KEYS) and keys.intersection(INDEX_KEYS):  # The rows above a header are titles.
                rows = rows[index:]
                break
        if len(rows) > 1 and (entries := _parse_rows(rows[0], rows[1:])):
            return entries
    return None


def parse_numbered_lines(lines: Sequence[str], class_count: int | None) -> Labels | None:
    """Parse `lines` with an index before or after the name. Return None if the numbers are parts of the names."""
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = [match for match in map(pattern.fullmatch, lines) if match]
        has_title = pattern is _INDEX_FIRST and len(matches) == len(lines) - 1 > 2 and not pattern.fullmatch(lines[0])
        if not matches or not (has_title or len(matches) == len(lines)):
            continue
        indices = [int(match["index"]) for match in matches]
        names = unquote_names([match["name"] for match in matches])
        if has_title and (len(lines) == class_count or not _is_permutation(indices)):
            continue
        if all(not match["separator"].strip(" ") for match in matches):
            # "1 finger, 2 fingers" and "class 0, class 1" repeat their words. "20 km/h, 50 mph" cannot be indices.
            words = [key.removesuffix("s") for key in map(normalize_key, names) if key not in BACKGROUND_NAMES]
            is_repetitive = len(words) > 1 and 2 * len(set(words)) <= len(words)
            may_have_gaps = pattern is _INDEX_FIRST and len(lines) != class_count and len(set(indices)) == len(indices)
            if is_repetitive or not (may_have_gaps or _is_permutation(indices)):
                continue
        elif pattern is _INDEX_LAST and len(lines) == class_count and not _is_permutation(indices):
            continue
        return build_labels(zip(indices, names))
    return None


def unquote_names(names: Sequence[str]) -> list[str]:
    """Remove from `names` the quotes of a one-column CSV or a pasted list, and a delimiter that ends every line."""
    if len(names) > 1 and all(name.endswith((",", ";")) for name in names[:-1]):
        names = [name.rstrip(",;") for name in names]
    matches = (re.fullmatch(r"([\"'])(.+)\1", name) for name in names)
    return [match[2].replace('""', '"').strip() if match else name for match, name in zip(matches, names)]


def _parse_rows(header: list[str], rows: list[list[str]]) -> Labels | list[str] | None:
    """Find the name column and any index column of `rows`. `header` is the first row, which may also be data."""
    keys = [normalize_key(cell) for cell in header]
    column_count = len(keys)
    if column_count < 2:
        return None
    titled_name_columns = [keys.index(key) for key in NAME_KEYS if key in keys]
    shortest_row = min(rows, key=len)
    if len(shortest_row) < column_count:
        if not (titled_name_columns and set(keys).intersection(INDEX_KEYS)):
            return None
        if len(shortest_row) <= titled_name_columns[0]:
            raise ValueError(f"the row {shortest_row} has no cell for column {header[titled_name_columns[0]]!r}")
        rows = [row + [""] * (column_count - len(row)) for row in rows]

    numeric_columns = [i for i in range(column_count) if all(_parse_index(row[i]) is not None for row in rows)]
    by_preference = (*titled_name_columns, *reversed(range(column_count)))
    text_columns = [i for i in by_preference if i not in numeric_columns and any(row[i] for row in rows)]
    name_columns = text_columns or titled_name_columns  # The names may be numbers.
    has_header = bool(titled_name_columns) or any(_parse_index(keys[i]) is None for i in numeric_columns)
    if not name_columns or not (has_header or (numeric_columns and all(len(row) == column_count for row in rows))):
        return None
    if not has_header:
        rows = [header, *rows]
    name_column = name_columns[0]
    if name_column == column_count - 1:  # Any further cells come from delimiters within the name.
        names = [", ".join(filter(None, row[name_column:])) for row in rows]
    else:
        names = [row[name_column] for row in rows]
    if titled_name_columns and not any(row[titled_name_columns[0]] for row in rows):
        raise ValueError(f"the column {header[titled_name_columns[0]]!r} is empty")

    titled_index_columns = [keys.index(key) for key in INDEX_KEYS if key and key in keys]
    titled_index_columns += [i for i in titled_name_columns if i in numeric_columns]
    for column in (*titled_index_columns, *numeric_columns):
        if column == name_column:
            continue
        indices = [_parse_index(row[column]) for row in rows]
        valid_indices = [index for index in indices if index is not None]
        invalid_count = len(indices) - len(valid_indices)
        # A column with another title is an index if it is a permutation of consecutive numbers from 0 or 1.
        if not invalid_count and (column in titled_index_columns or not has_header or _is_permutation(valid_indices)):
            return build_labels(zip(valid_indices, names))
        if 0 < invalid_count < len(valid_indices):
            raise ValueError(f"the row {rows[indices.index(None)]} has no index in column {header[column]!r}")
    return names


def _parse_index(text: str) -> int | None:
    """Return `text` as an integer, or None. Spreadsheets and pandas may write an integer as 3.0."""
    match = re.fullmatch(r"(\d+)(?:\.0+)?", text)
    return int(match[1]) if match else None


def _is_permutation(indices: Sequence[int]) -> bool:
    """Return whether `indices` are consecutive integers from 0 or 1, in any order."""
    first = min(indices)
    return first in (0, 1) and sorted(indices) == list(range(first, first + len(indices)))
