"""The delegate that `neonlite exec` injects into an unmodified program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .delegate import Delegate
from .execution.partition import Partition
from .execution.replay import Replayer
from .host.subgraph import Subgraph
from .interpreter_patches import patch_host_classes
from .options import parse_options
from .partitioning.partition_result import PartitionResult
from .report import Report


def describe_rejection(report: Report) -> str:
    """Return why no node of `report` is claimed, or an empty string if any is."""
    nodes = report.nodes
    if any(node.partition is not None for node in nodes):
        return ""
    if not nodes:
        return "the model has no nodes"
    return f"no node can be delegated (node {nodes[0].index}, {nodes[0].op}: {nodes[0].reason})"


class InjectedDelegate(Delegate):
    """A delegate that tolerates `options` which are meant for another of the program's models.

    With `recovers_intermediates`, the program may read any tensor, as it could without a delegate.
    """

    def __init__(self, options: Mapping[str, object], recovers_intermediates: bool) -> None:
        super().__init__(options)
        self._raw_options = options
        self._notes: list[str] = []
        """The options that do not apply to this model, for the summary."""
        self.load_failure = ""
        """The first internal error during the load, if any."""
        self._is_loading = True
        self.replayer: Replayer | None = None
        """`interpreter_patches` looks it up by this name."""
        if recovers_intermediates:
            self._options = self._options.disable_adoption()
            self.replayer = Replayer()
            patch_host_classes()

    def finish_load(self) -> None:
        """Raise `RuntimeError` if the host has not applied this delegate, or a failure has left it without nodes."""
        self._is_loading = False
        if not self.load_failure and not self._interpreter_state.subgraph_statuses:
            raise RuntimeError("the host has not applied the delegate")
        if self.load_failure and self.get_rejection_reason():
            raise RuntimeError(self.load_failure)

    def get_rejection_reason(self) -> str:
        """Return why no node is claimed, or an empty string if any is."""
        return describe_rejection(self.report())

    def format_summary(self) -> str:
        """Return one line with the numbers of claimed nodes and of the main subgraph's partitions."""
        nodes = self.report().nodes
        claimed_nodes = [node for node in nodes if node.partition is not None]
        partition_count = len({node.partition for node in claimed_nodes if not node.subgraph})
        noun = "partition" if partition_count == 1 else "partitions"
        return "; ".join([f"{len(claimed_nodes)} of {len(nodes)} nodes, in {partition_count} {noun}", *self._notes])

    def create_environment(self) -> Any:
        """Return a LiteRT environment in which a `CompiledModel` runs on this delegate."""
        from .environments import create_environment  # It imports LiteRT, which need not be the program's host.

        return create_environment(self)

    def _report_failure(self, failure: str) -> str:
        if self._is_loading:
            # `exec` reports the failure itself, in place of the logger's warning.
            self._interpreter_state.failure_warning.is_suppressed = True
            self.load_failure = self.load_failure or str(self._load_error or failure)
        return super()._report_failure(failure)

    def _check_tuning(self, subgraph: Subgraph) -> str:
        """Drop the option `tuning` if it does not match `subgraph`, and report no mismatch."""
        if mismatch := super()._check_tuning(subgraph):
            untuned_options = parse_options({**self._raw_options, "tuning": None})
            self._options = untuned_options._replace(selection=self._options.selection)
            self._notes.append(mismatch)
        return ""

    def _check_preserved_tensors(
        self, subgraph: Subgraph, result: PartitionResult, partitions: Sequence[Partition]
    ) -> None:
        """Note the items of `keep-tensors` that match no tensor, and register `partitions` for replay."""
        if not subgraph.index:
            for label in set(self._options.selection.preserved_tensors) - result.preserved_labels:
                self._notes.append(f"it has no tensor '{label}' to keep")
        if self.replayer:
            self.replayer.add_partitions(subgraph, partitions)
