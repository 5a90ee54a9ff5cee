"""Records where each partition runs and why, while a model is loaded. `report.py` presents that to users."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..compiler.workers.background import BackgroundCompilation
from ..graph.tensor import Array

MAX_PAST_REASONS = 8


class ProgramCounter:
    """Counts a partition's programs for the report, without keeping their memory alive."""

    count = 0


class OneTimeWarning:
    """Logs only the first of a kind of warning."""

    def __init__(self) -> None:
        self.is_suppressed = False

    def log(self, template: str, *arguments: object) -> None:
        if not self.is_suppressed:
            logging.getLogger("neonlite").warning(template, *arguments)
            self.is_suppressed = True


class PartialFallback(NamedTuple):
    """The cause of a plan in which only some nodes run on the host's kernels. Both mappings are by node index."""

    reasons: Mapping[int, str]
    nested_statuses: Mapping[int, FallbackStatus]


class FallbackStatus:
    """Whether a partition runs compiled or falls back. It outlives the partition, and keeps no program or arena alive.

    `plan_address` is the word of the binding in which native code stores the address of the current plan.
    `compilation` is any background compilation for the declared shapes, which is the cause until there is a plan.
    """

    def __init__(self, plan_address: Array, compilation: BackgroundCompilation | None) -> None:
        self._plan_address = plan_address
        self._causes: dict[int, str | BackgroundCompilation | PartialFallback] = {0: compilation} if compilation else {}
        """By plan address, why a plan runs on the host."""
        self.past_reasons: dict[str, None] = {}
        """An ordered set of the reasons for all the fallbacks so far."""

    @property
    def reason(self) -> str:
        """Why the current shapes run on the host, or an empty string."""
        cause = self._causes.get(int(self._plan_address[0]), "")
        if isinstance(cause, PartialFallback):
            node_reasons = map(self.get_node_reason, (*cause.reasons, *cause.nested_statuses))
            return next(filter(None, node_reasons), "")
        if not isinstance(cause, BackgroundCompilation):
            return cause
        if cause.error:
            return f"NeonLite has failed: {cause.error!r}"
        return "" if cause.compiled else "its code is still being compiled"

    def get_node_reason(self, node_index: int) -> str:
        """Return why node `node_index` runs on the host for the current shapes, or an empty string."""
        cause = self._causes.get(int(self._plan_address[0]))
        if not isinstance(cause, PartialFallback):
            return self.reason
        if node_index in cause.nested_statuses:
            return cause.nested_statuses[node_index].get_node_reason(node_index)
        return cause.reasons.get(node_index, "")

    def set_cause(self, plan_address: int, cause: str | BackgroundCompilation | PartialFallback) -> None:
        self._causes[plan_address] = cause

    def remove_cause(self, plan_address: int) -> None:
        self._causes.pop(plan_address, None)

    def add_past_reason(self, reason: str) -> None:
        if len(self.past_reasons) < MAX_PAST_REASONS:
            self.past_reasons[reason] = None


class PhaseStatus(NamedTuple):
    """The nodes and the status of one phase of a partition."""

    partition_index: int
    node_indices: Sequence[int]
    status: FallbackStatus


class SubgraphStatus(NamedTuple):
    """Where the nodes of one subgraph run. `operators` and `reasons` are by node index."""

    subgraph_index: int
    operators: Mapping[int, str]
    reasons: Mapping[int, str]
    phases: Sequence[PhaseStatus]
    program_counters: Sequence[ProgramCounter]
