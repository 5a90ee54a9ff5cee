"""Formats layer graphs in Graphviz's DOT language."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count

from .graph import Graph
from .sizes import format_shape
from .tensor import Tensor

_ESCAPES = str.maketrans({'"': '\\"', "\\": "\\\\", "&": "&amp;"})
"""Graphviz interprets backslashes and HTML entities even inside a quoted string."""


def as_dot(graphs: Iterable[Graph]) -> str:
    """Return DOT text with one cluster for each of `graphs`. Constants are omitted."""
    lines = ["digraph NeonLite {", "node [shape=box];"]
    id_counter = count()
    for index, graph in enumerate(graphs):
        kinds = dict.fromkeys(graph.inputs, "Input") | {layer.output: type(layer).__name__ for layer in graph.layers}
        node_ids = dict(zip(kinds, id_counter))
        lines += [f"subgraph cluster_{index} {{", f'label="partition {index}";']
        for tensor, kind in kinds.items():
            lines.append(f'n{node_ids[tensor]} [label="{kind}\\n{_format_label(tensor)}"];')
        for layer in graph.layers:
            sources = [tensor for tensor in dict.fromkeys(layer.inputs) if tensor in node_ids]
            lines += [f"n{node_ids[source]} -> n{node_ids[layer.output]};" for source in sources]
        lines.append("}")
    return "\n".join([*lines, "}", ""])


def _format_label(tensor: Tensor) -> str:
    printable = "".join(character if character.isprintable() else "?" for character in tensor.name)
    return printable.translate(_ESCAPES) + f"\\n{tensor.dtype}{format_shape(tensor.shape)}"
