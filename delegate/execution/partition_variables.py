"""Tracks whether a partition's resource variables are newer than the host's, and writes them back when needed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...runtime.process.libc import get_address
from ..host.subgraph import Subgraph
from ..partitioning.partition_spec import PartitionSpec
from .plans import CompiledPlan

if TYPE_CHECKING:
    from .variables import VariableSync


class PartitionVariables:
    """The resource variables of one partition of `subgraph`, whose storage all of its plans share.

    `pending_flushes` receives, by context address, the variables that are dirty when the host frees the partition.
    """

    def __init__(self, subgraph: Subgraph, pending_flushes: dict[int, VariableSync]) -> None:
        self._subgraph = subgraph
        self._pending_flushes = pending_flushes
        self._sync: VariableSync | None = None
        """That of the most recently created plan."""

    @property
    def has_shape_mismatch(self) -> bool:
        """Whether a run has found a variable whose shape differs from the compiled one."""
        return self._sync is not None and self._sync.has_shape_mismatch

    def attach(self, plan: CompiledPlan, spec: PartitionSpec, is_sole_user: bool) -> None:
        """Make `plan` load and store the variables of `spec`. `is_sole_user` means that nothing else can reach them."""
        from .variables import VariableStorage, VariableSync  # A warm start without variables does not need it.

        storage = self._sync.storage if self._sync else VariableStorage(spec, plan.executable, is_sole_user)
        self._sync = plan.attach_variables(VariableSync(self._subgraph, spec, plan.executable, storage))

    def flush(self, is_final: bool = True) -> None:
        """Write the variables to the host, which keeps them permanently if `is_final`, else until the next run."""
        if self._sync:
            self._sync.flush_variables(self._subgraph.context, is_final)

    def close(self) -> None:
        """Defer the flush until the context is claimed again, because the host may have freed its variables."""
        if self._sync and self._sync.is_dirty:
            self._pending_flushes[get_address(self._subgraph.context)] = self._sync
