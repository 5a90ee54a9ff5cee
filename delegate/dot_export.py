"""Writes the Graphviz file of the option `serialize-to-dot`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from ..graph.dot import as_dot
from ..graph.graph import Graph
from .model_header import require_no_model


def write_dot(path: Path, graphs: Iterable[Graph]) -> None:
    """Write `graphs` to `path` in the DOT language. Raise `ValueError` if `path` is a model."""
    require_no_model(path)
    path.write_text(as_dot(graphs), "utf-8")
