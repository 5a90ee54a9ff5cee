"""What a delegate records about the interpreter to which it was most recently applied."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..runtime.process.libc import get_address
from .execution.partition import Partition
from .host.subgraph import Subgraph
from .options import Options
from .partitioning.partition_cache import get_partition_result
from .partitioning.partition_result import PartitionResult
from .status import OneTimeWarning, PhaseStatus, SubgraphStatus

if TYPE_CHECKING:
    from pathlib import Path

    from ..graph.graph import Graph
    from .execution.range_guard import RangeGuards

log = logging.getLogger("neonlite")


class InterpreterState:
    """The report, the warnings and the partitioning results of one interpreter.

    An older interpreter of the same delegate may still prepare its subgraphs again. Those are not recorded.
    """

    def __init__(self) -> None:
        self.subgraph_statuses: dict[int, SubgraphStatus] = {}
        """By context address."""
        self.failure_warning = OneTimeWarning()
        self.fallback_warning = OneTimeWarning()
        self.range_guards: RangeGuards = {}
        self._interpreter_address: int | None = None
        """None until the first subgraph is recorded."""
        self._results: dict[int, tuple[str, PartitionResult]] = {}
        """By context address, a subgraph's identity and its partitioning."""
        self._dot_graphs: list[Graph] = []

    def get_partition_result(self, subgraph: Subgraph, options: Options) -> PartitionResult:
        """Return the partitioning of `subgraph`, reusing the earlier one if only its shapes have changed.

        A host whose XNNPACK cannot resize makes every delegate claim its nodes again after each resize.
        """
        if subgraph.host.xnnpack_resizes or self._interpreter_address not in (None, subgraph.interpreter_address):
            return get_partition_result(subgraph, options)
        address = get_address(subgraph.context)
        identity, result = self._results.get(address, (None, None))
        if not result or result.failure or identity != subgraph.identity:
            result = get_partition_result(subgraph, options)
            self._results[address] = (subgraph.identity, result)
        return result

    def record_subgraph(self, subgraph: Subgraph, result: PartitionResult, partitions: Sequence[Partition]) -> None:
        """Log where the nodes of `subgraph` run, and add them to the report."""
        reasons = result.host_reasons
        phases = []
        partition_count = 0
        for node_indices, partition in zip(result.partition_nodes, partitions):
            if not partition.spec.is_later_phase:
                partition_count += 1
            phases.append(PhaseStatus(partition_count - 1, node_indices, partition.fallback_status))
        node_count = len(result.operators)
        log.info("%d of %d nodes delegated, in %d partitions", node_count - len(reasons), node_count, partition_count)
        for index, reason in reasons.items():
            log.info("node %d stays with the host: %r", index, reason)
        if self._interpreter_address is None:
            self._interpreter_address = subgraph.interpreter_address
        if self._interpreter_address == subgraph.interpreter_address:
            counters = [cache.counter for cache in result.program_caches]
            report = SubgraphStatus(subgraph.index or 0, result.operators, reasons, phases, counters)
            self.subgraph_statuses[get_address(subgraph.context)] = report

    def list_float32_layers(self) -> list[str]:
        """Return the names of the layers that have left the range of float16, and so run in float32."""
        guards = [guard for (address, _), guard in self.range_guards.items() if address in self.subgraph_statuses]
        return list(dict.fromkeys(name for guard in guards for name in list(guard.float32_layers)))

    def write_dot(self, path: Path, partitions: Sequence[Partition]) -> None:
        """Write the optimized graphs of `partitions`, and those of the earlier subgraphs, to `path`."""
        from ..compiler.cpu.passes.table import optimize_graph  # A warm start does not import the compiler.
        from .dot_export import write_dot

        for partition in partitions:
            self._dot_graphs += [optimize_graph(graph, partition.settings) for _, graph in partition.iter_graphs()]
        write_dot(path, self._dot_graphs)
