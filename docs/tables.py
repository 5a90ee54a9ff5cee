"""Rewrites the tables in the docs that are generated from the source.

uv run docs/tables.py
"""

import re
from pathlib import Path

from neonlite.converter.operators import OPERATORS
from neonlite.converter.registry import ALL_TYPES
from neonlite.delegate.options import OPTIONS
from neonlite.graph.tensor import C64, F16


def format_table(*rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def format_operators():
    def describe_operator(name):
        operator = OPERATORS[name]
        others = [f"Takes {dtype}" for dtype in (F16, C64) if dtype in operator.types]
        marks = ("yes" if dtype in operator.types else "" for dtype in ALL_TYPES)
        return [name, str(operator.highest_version), *marks, ". ".join(filter(None, [*others, operator.limits]))]

    heading = ["Operator", "Highest version", *map(str, ALL_TYPES), "Limits and notes"]
    return format_table(heading, *map(describe_operator, sorted(OPERATORS, key=str.upper)))


def format_options():
    rows = (
        [f"`{name}`", option.default_text or f"`{str(option.default).lower()}`", option.description]
        for name, option in OPTIONS.items()
    )
    return format_table(["Option", "Default", "Meaning"], *rows)


def generate_pages():
    """Yield the path of each page, and its text with an up-to-date table."""
    for name, generate_table in (("operators.md", format_operators), ("options.md", format_options)):
        page = Path(__file__).with_name(name)
        before, _, after = re.split(r"(?<=<!-- docs/tables.py -->\n)((?:\|.*\n)*)", page.read_text("utf-8"))
        yield page, before + generate_table() + after


if __name__ == "__main__":
    for page, text in generate_pages():
        page.write_text(text, "utf-8")
