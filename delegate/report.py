"""Reports which nodes the delegate has claimed, and why the others run on the host."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .abbreviations import abbreviate_name, abbreviate_quoted_names
from .status import SubgraphStatus


@dataclass(frozen=True)
class NodeReport:
    """Where one node of the model runs."""

    subgraph: int
    index: int
    op: str
    delegated: bool
    reason: str
    """Why the node runs on the host. It is empty if the node is delegated."""
    partition: int | None = field(default=None, compare=False)
    """The index of the node's partition within its subgraph, or None if NeonLite has not claimed the node."""
    fallbacks: tuple[str, ...] = field(default=(), compare=False)
    """Why the node's partition has run on the host's kernels, for any of the input shapes so far."""


@dataclass(frozen=True)
class Report:
    """Where each node of a model runs. It prints as a table."""

    nodes: tuple[NodeReport, ...]
    program_count: int = field(default=0, compare=False)
    """The number of programs that the model's partitions have compiled or loaded from the cache so far."""
    float32_layers: tuple[str, ...] = field(default=(), compare=False)
    """The layers, named after their outputs, that run in float32 because they have left the range of float16."""

    def __str__(self) -> str:
        operators = [escape_unprintable(node.op) for node in self.nodes]
        width = max(map(len, ["operator", *operators]))
        lines = [f"subgraph  node  {'operator':{width}}  runs on"]
        for node, operator in zip(self.nodes, operators):
            lines.append(f"{node.subgraph:8}  {node.index:4}  {operator:{width}}  {_describe_location(node)}")
        if self.float32_layers:
            names = escape_unprintable(", ".join(map(abbreviate_name, self.float32_layers)))
            lines.append(f"out of float16's range, and now in float32: {names}")
        lines.append(f"compiled programs: {self.program_count}")
        lines.append(f"{sum(node.delegated for node in self.nodes)} of {len(self.nodes)} nodes delegated")
        return "\n".join(lines)

    __repr__ = __str__


def _describe_location(node: NodeReport) -> str:
    if not node.delegated:
        location = f"host: {node.reason}"
    elif node.fallbacks:
        location = f"NeonLite (earlier, host: {node.fallbacks[0]})"
    else:
        location = "NeonLite"
    return abbreviate_quoted_names(escape_unprintable(location))


def build_report(subgraphs: Sequence[SubgraphStatus], float32_layers: Sequence[str] = ()) -> Report:
    """Return the report for the current state of `subgraphs`."""
    nodes = tuple(node for subgraph in subgraphs for node in _iter_node_reports(subgraph))
    program_count = sum(counter.count for subgraph in subgraphs for counter in subgraph.program_counters)
    return Report(nodes, program_count, tuple(float32_layers))


def merge_reports(reports: Sequence[Report]) -> Report:
    """Return one report with the nodes of all `reports`, in order."""
    nodes = tuple(node for report in reports for node in report.nodes)
    float32_layers = tuple(name for report in reports for name in report.float32_layers)
    return Report(nodes, sum(report.program_count for report in reports), float32_layers)


def _iter_node_reports(subgraph: SubgraphStatus) -> Iterator[NodeReport]:
    phases_by_node = {index: phase for phase in subgraph.phases for index in phase.node_indices}
    for index, op in subgraph.operators.items():
        if phase := phases_by_node.get(index):
            reason = phase.status.get_node_reason(index)
            fallbacks = tuple(phase.status.past_reasons)
            yield NodeReport(subgraph.subgraph_index, index, op, not reason, reason, phase.partition_index, fallbacks)
        else:
            yield NodeReport(subgraph.subgraph_index, index, op, False, subgraph.reasons[index])


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that names from a model cannot send commands to a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
