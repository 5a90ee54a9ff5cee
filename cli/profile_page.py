"""Renders a profile as one self-contained HTML file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from ..delegate.report import NodeReport, escape_unprintable
from .layer_times import LayerTime
from .operations import Operation


class _NodeBox(NamedTuple):
    """A node and its position in the diagram. `page.html` reads these fields."""

    operation: Operation
    report: NodeReport
    layer: LayerTime | None
    row: int
    column: int


def render_profile_page(
    title: str, target: str, operations: Sequence[Operation], nodes: Sequence[NodeReport], layers: Sequence[LayerTime]
) -> str:
    """Return a page with a diagram of `nodes`, each one row below its inputs' producers, and a table of `layers`."""
    layers_by_node = {(layer.subgraph, index): layer for layer in layers for index in layer.nodes}
    operations_by_node = {(operation.subgraph, operation.index): operation for operation in operations}
    producers: dict[tuple[int, int], _NodeBox] = {}  # By subgraph index and tensor index.
    first_rows: dict[int, int] = {}  # By subgraph index.
    row_lengths = Counter[int]()
    boxes = []
    edges = []
    for node in nodes:
        operation = operations_by_node[node.subgraph, node.index]
        if operation.is_constant:
            continue
        sources = [producers[node.subgraph, index] for index in operation.inputs if (node.subgraph, index) in producers]
        first_rows.setdefault(node.subgraph, max(row_lengths, default=-2) + 2)  # An empty row separates subgraphs.
        row = max((source.row + 1 for source in sources), default=first_rows[node.subgraph])
        box = _NodeBox(operation, node, layers_by_node.get((node.subgraph, node.index)), row, row_lengths[row])
        boxes.append(box)
        row_lengths[row] += 1
        producers.update(((node.subgraph, index), box) for index in operation.outputs)
        edges += [(source, box) for source in sources]

    environment = jinja2.Environment(autoescape=True, finalize=_escape_text)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(title=title, target=target, boxes=boxes, edges=edges, layers=layers)


def _escape_text(value: object) -> object:
    return escape_unprintable(value) if isinstance(value, str) else value
