"""Shortens tensor names for tables. Converters join the names of fused operators, to over 1,000 characters."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Iterable, Iterator

MAX_NAME_LENGTH = 60
MAX_PATTERN_LENGTH = 100
_PREFIX_LENGTH, _SUFFIX_LENGTH = 16, 32
_CONTEXT_LENGTHS = (6, 12)
"""How many characters to show on each side of the position where two names differ."""


def abbreviate_quoted_names(text: str) -> str:
    """Shorten each single-quoted name in `text` that is longer than `MAX_NAME_LENGTH`."""
    return re.sub(r"(?<!\w)'([^']*)'", lambda match: f"'{abbreviate_name(match[1])}'", text)


def abbreviate_name(name: str) -> str:
    """Replace the middle of `name` by `*` if it is longer than `MAX_NAME_LENGTH`."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    return f"{name[:_PREFIX_LENGTH]}*{name[-_SUFFIX_LENGTH:]}"


def build_name_patterns(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to a short pattern for the option `schedule` that matches it and none of the others.

    Two names may have no such patterns, as when they repeat one string a different number of times. Patterns that
    would then be equal end in different numbers of `*`, so that a reader can still tell them apart.
    """
    unique_names = list(dict.fromkeys(names))
    use_counts = Counter[str]()
    patterns = {}
    for name in unique_names:
        pattern = _build_pattern(name, unique_names)
        patterns[name] = pattern + "*" * use_counts[pattern]
        use_counts[pattern] += 1
    return patterns


def _build_pattern(name: str, all_names: list[str]) -> str:
    """Return a pattern for `name` that shows enough of it to exclude the rest of `all_names`, where possible."""
    if len(name) <= MAX_NAME_LENGTH:
        return _format_pattern(name, set(range(len(name))))
    shown_indices = {*range(_PREFIX_LENGTH), *range(len(name) - _SUFFIX_LENGTH, len(name))}
    pattern = _format_pattern(name, shown_indices)
    for other in fnmatch.filter(all_names, pattern):
        if other == name or not fnmatch.fnmatchcase(other, pattern):
            continue
        for window in _iter_difference_windows(name, other):
            candidate = _format_pattern(name, shown_indices.union(window))
            if len(candidate) <= MAX_PATTERN_LENGTH and not fnmatch.fnmatchcase(other, candidate):
                pattern, shown_indices = candidate, shown_indices.union(window)
                break
    return pattern


def _iter_difference_windows(name: str, other: str) -> Iterator[range]:
    """Yield ranges of indices in `name` around its first and its last difference from `other`, shortest first."""
    first_index = _count_common_prefix(name, other)
    last_index = len(name) - 1 - _count_common_prefix(name[::-1], other[::-1])
    for context_length in _CONTEXT_LENGTHS:
        for index in (first_index, last_index):
            yield range(max(index - context_length, 0), min(index + context_length + 1, len(name)))


def _count_common_prefix(first: str, second: str) -> int:
    differences = (index for index, (left, right) in enumerate(zip(first, second)) if left != right)
    return next(differences, min(len(first), len(second)))


def _format_pattern(name: str, shown_indices: set[int]) -> str:
    """Return the characters of `name` at `shown_indices`, with `*` for each gap."""
    parts = []
    for index in sorted(shown_indices):
        if index and index - 1 not in shown_indices:
            parts.append("*")
        # The option splits at commas and strips spaces, and a bracket starts a character class.
        character = name[index]
        is_stripped = character == " " and index in (0, len(name) - 1)
        is_literal = character.isprintable() and character not in ",[" and not is_stripped
        parts.append(character if is_literal else "?")
    return "".join(parts)
