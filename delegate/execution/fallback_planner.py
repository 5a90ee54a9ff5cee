"""Creates the plans in which all or some of a partition's nodes run on the host's kernels."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...compiler.workers.background import BackgroundCompilation
from ...graph.tensor import UnsupportedError, require
from ..host import abi
from ..host.abi import ffi
from ..memory.workspace import Workspace
from ..native import records
from ..partitioning.errors import UnsupportedShapeError
from ..partitioning.partition_spec import InputSignature, PartitionSpec, SplitSpec
from ..partitioning.program_provider import compile_guards
from ..status import FallbackStatus, PartialFallback
from .binding import Binding
from .partition_variables import PartitionVariables
from .plans import GuardedPlan, Plan
from .shared_state import SharedState

if TYPE_CHECKING:
    from .fallback import Fallback

MAX_SPLIT_DEPTH = 16
"""A nested partition may be split in turn, and each level of nesting has its own arena."""

log = logging.getLogger("neonlite")


class NestedPartition(Protocol):
    """A partition that runs as one step of another partition's fallback."""

    spec: PartitionSpec
    binding: Binding
    fallback_status: FallbackStatus

    def close(self) -> None: ...


class _Route(NamedTuple):
    """A fallback, with the partitions that are its compiled steps."""

    fallback: Fallback
    nested_partitions: list[NestedPartition]
    additional_reasons: dict[int, str]
    """By node index, why nodes other than the requested ones also run on the host."""


class FallbackPlanner:
    """Creates and caches the fallbacks of one partition, and records the reasons for them in `status`.

    `create_nested` returns a partition for a spec that runs inside a fallback, in the workspace that it is passed.
    """

    def __init__(
        self,
        shared: SharedState,
        binding: Binding,
        workspace: Workspace,
        status: FallbackStatus,
        variables: PartitionVariables,
        create_nested: Callable[[PartitionSpec, Workspace], NestedPartition],
    ) -> None:
        self._shared = shared
        self._binding = binding
        self._workspace = workspace
        self._status = status
        self._variables = variables
        self._create_nested = create_nested
        self._routes: dict[SplitSpec | None, _Route] = {}
        """The key None stands for the route on which the host runs every node."""
        self.permanent_reasons: dict[int, str] = {}
        """By node index, why a node runs on the host for all shapes."""
        self.changed_constants: set[int] = set()
        """The indices of the constant tensors that the application has overwritten."""
        self.workload_nodes: tuple[int, ...] = ()
        """The nodes that registered backends run. Each run of them becomes a nested partition."""

    @property
    def is_in_use(self) -> bool:
        return bool(self._routes)

    @property
    def has_permanent_split(self) -> bool:
        return bool(self.permanent_reasons or self.changed_constants or self.workload_nodes)

    def select_whole_fallback(self, spec: PartitionSpec, plan: Plan | None = None) -> None:
        """Make the binding, and `plan` if there is one, run every node of `spec` on the host's kernels."""
        self._select_route(self._get_route(spec, None), plan)

    def plan_inlined_body(self, spec: PartitionSpec, signature: InputSignature) -> Plan:
        """Return a plan for all shapes of a subgraph that runs only when its caller falls back."""
        plan = GuardedPlan(signature, compile_guards(None), spec.max_shape_key_length)
        self.select_whole_fallback(spec, plan)
        return plan

    def plan_during_compilation(
        self, spec: PartitionSpec, signature: InputSignature, compilation: BackgroundCompilation
    ) -> Plan:
        """Return a plan for `signature` that expires when `compilation` ends."""
        plan = Plan(signature, compilation.has_ended)
        self._variables.flush()
        self.select_whole_fallback(spec, plan)
        self._status.set_cause(plan.address, compilation)
        return plan

    def plan_permanent_split(self, spec: PartitionSpec, signature: InputSignature) -> Plan:
        """Return a plan for all shapes that applies `permanent_reasons`, `changed_constants` and `workload_nodes`."""
        plan = GuardedPlan(signature, compile_guards(None), spec.max_shape_key_length)
        split = SplitSpec(frozenset(self.permanent_reasons), frozenset(self.changed_constants), self.workload_nodes)
        try:
            route = self._get_route(spec, split)
        except Exception as error:
            return self.plan_after_error(spec, error, signature)
        reasons = self.permanent_reasons | route.additional_reasons
        for index in reasons.keys() - dict(spec.host_nodes):
            self._require_fallback_allowed(reasons[index])
            self._log_fallback(reasons[index], signature)
        self._select_route(route, plan)
        self._record_split(plan, route, reasons)
        return plan

    def plan_after_error(self, spec: PartitionSpec, error: Exception, signature: InputSignature) -> Plan:
        """Return a plan for `signature`, which has no program because of `error`."""
        self._variables.flush()
        reason = str(error) if isinstance(error, UnsupportedError) else f"NeonLite has failed: {error!r}"
        log.debug("there is no program for shapes %s", signature.shapes, exc_info=error)
        error.__traceback__ = None  # The report may hold a compilation's error, and must not hold the partition.
        self._require_fallback_allowed(reason)
        plan = Plan(signature)
        is_split = False
        if isinstance(error, UnsupportedShapeError):
            if error.guards:
                plan = GuardedPlan(signature, error.guards, spec.max_shape_key_length)
            is_split = self._try_split(spec, error, plan)
        if not is_split:
            try:
                self.select_whole_fallback(spec, plan)
            except UnsupportedError as fallback_error:
                raise UnsupportedError(f"{reason}; and {fallback_error}") from None
            # Applications probe for valid shapes, so a shape that nothing can run raises an error and logs no warning.
            require(self._prepare_on_host(), describe_rejected_shape(reason))
            self._status.set_cause(plan.address, reason)
        self._log_fallback(reason, signature)
        return plan

    def close(self) -> None:
        """Free the host's kernels, while the host's context still exists. New plans may follow."""
        for route in self._routes.values():
            route.fallback.close()
            for partition in route.nested_partitions:
                partition.close()
        self._routes = {}
        self._binding.record.fallback = None

    def _try_split(self, spec: PartitionSpec, error: UnsupportedShapeError, plan: Plan) -> bool:
        """Make `plan` run only the node of `error` on the host. Return whether that works for the current shapes."""
        if error.is_shape_mismatch or len(spec.nodes) == 1 or self._workspace.depth >= MAX_SPLIT_DEPTH:
            return False
        try:
            route = self._get_route(spec, SplitSpec(frozenset([error.node_index])))
        except Exception as split_error:
            log.debug("the partition cannot be split at node %d", error.node_index, exc_info=split_error)
            return False
        self._select_route(route, plan)
        if not self._prepare_on_host():
            return False
        self._record_split(plan, route, {error.node_index: str(error), **route.additional_reasons})
        return True

    def _get_route(self, spec: PartitionSpec, split: SplitSpec | None) -> _Route:
        if split not in self._routes:
            self._routes[split] = self._create_route(spec, split)
        return self._routes[split]

    def _create_route(self, spec: PartitionSpec, split: SplitSpec | None) -> _Route:
        from .fallback import Fallback  # A warm start that never falls back does not need it.

        subgraph = self._shared.subgraph
        steps: list[int | PartitionSpec] = list(spec.nodes)
        reasons: dict[int, str] = {}
        if split:
            from .split import split_partition  # It imports the converter.

            steps, reasons = split_partition(subgraph, spec, split)
        nested_specs = [step for step in steps if isinstance(step, PartitionSpec)]
        nested = [self._create_nested(nested_spec, self._workspace.get_nested()) for nested_spec in nested_specs]
        bindings = {partition.spec: partition.binding.address for partition in nested}
        runtime_address = self._shared.runtime_table.process_address
        return _Route(Fallback(subgraph, spec, steps, bindings, self._workspace, runtime_address), nested, reasons)

    def _select_route(self, route: _Route, plan: Plan | None) -> None:
        self._binding.record.fallback = route.fallback.record
        self._binding.record.prepared_step_count = 0
        if plan:
            plan.record.fallback = route.fallback.record

    def _record_split(self, plan: Plan, route: _Route, reasons: dict[int, str]) -> None:
        nested_statuses = {
            index: partition.fallback_status for partition in route.nested_partitions for index in partition.spec.nodes
        }
        self._status.set_cause(plan.address, PartialFallback(reasons, nested_statuses))

    def _prepare_on_host(self) -> bool:
        """Return whether the kernels of the selected route accept the current shapes."""
        address = records.ENTRY_ROUTINES.load_addresses(None)["prepare_on_host"]
        prepare = ffi.cast("int (*)(Context *, uintptr_t, int64_t)", address)
        status = prepare(self._shared.subgraph.context, self._binding.address, 0)
        self._binding.record.prepared_step_count = 0
        return bool(status == abi.OK)

    def _require_fallback_allowed(self, reason: str) -> None:
        require(self._shared.options.allows_fallback, f"{reason}; and fallback is off")

    def _log_fallback(self, reason: str, signature: InputSignature) -> None:
        self._status.add_past_reason(reason)
        self._shared.fallback_warning.log(
            "a part of the model runs on the host's kernels, for shapes %s: %s", signature.shapes, reason
        )


def describe_rejected_shape(reason: str) -> str:
    """Return the error message for shapes that have no program for `reason`, and that the host's kernels reject."""
    message = records.FAILURE_MESSAGES[records.HOST_KERNEL_FAILED]
    return f"{reason}; and {message}" if reason else message
