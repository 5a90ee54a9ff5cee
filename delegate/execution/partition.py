"""A group of claimed nodes that the host runs as one node, and the requests that native code makes about it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from ...compiler.settings import Settings
from ...graph.tensor import UnsupportedError, require
from ...runtime.process.libc import get_address, make_immortal
from ..memory.constant_snapshots import ConstantSnapshot, ConstantUse, find_writable_constants
from ..memory.workspace import Workspace
from ..native import records
from ..partitioning.partition_result import PartitionResult
from ..partitioning.partition_spec import InputSignature, PartitionSpec, ShapePattern
from ..partitioning.program_cache import create_program_cache
from ..partitioning.program_provider import ProgramProvider
from ..status import FallbackStatus, PartialFallback, ProgramCounter
from .binding import Binding
from .compiled_planner import CompiledPlanner
from .fallback_planner import FallbackPlanner, describe_rejected_shape
from .partition_variables import PartitionVariables
from .plan_ring import PlanRing
from .plans import CompiledPlan, Plan
from .shared_state import SharedState

if TYPE_CHECKING:
    from ...graph.graph import Graph
    from .instrumentation import LayerProfiler

log = logging.getLogger("neonlite")


class Partition:
    """The run-time state of `result.specs[index]` in one interpreter.

    Where a partition's own results determine later shapes, each of its phases is a separate `Partition`. One that runs
    inside another's fallback is passed a `nested_workspace`.
    """

    def __init__(
        self, shared: SharedState, result: PartitionResult, index: int, nested_workspace: Workspace | None = None
    ) -> None:
        subgraph, spec, cache = shared.subgraph, result.specs[index], result.program_caches[index]
        self.subgraph = subgraph
        self.spec = spec
        self.options = shared.options
        self.result = result
        """Later interpreters of the same model can reuse it only while a partition holds this reference."""
        self.profiler = _create_profiler(shared.options.profiling_detail)
        """It times the plans that are created while it is set."""

        workspace_key = get_address(subgraph.context) if subgraph.may_nest else subgraph.interpreter_address
        self._workspace = workspace = nested_workspace or Workspace.get_or_create(workspace_key, result.is_reloaded)
        self.binding = Binding(spec, shared.runtime_table, workspace.record)
        compilation = cache.compiling.get(spec.declared_signature.shape_key)
        self.fallback_status = status = FallbackStatus(self.binding.plan_address, compilation)
        self.plans = PlanRing(self.binding.record, status)
        self._variables = PartitionVariables(subgraph, shared.pending_flushes)
        create_nested = partial(_create_nested_partition, shared, cache.counter)
        self._fallbacks = FallbackPlanner(shared, self.binding, workspace, status, self._variables, create_nested)
        provider = ProgramProvider(subgraph, spec, cache, shared.options)
        self._range_guards = shared.range_guards
        self._range_guard_key = (get_address(subgraph.context), spec.nodes)
        if guard := self._range_guards.get(self._range_guard_key):
            provider = provider.with_settings(guard.settings)
            self.options = provider.options
        self.planner = CompiledPlanner(
            provider, workspace, self.plans, self._fallbacks, self._variables, self.is_whole_subgraph
        )
        self.next_phase: Partition | None = None

        if spec.host_nodes:
            self._fallbacks.permanent_reasons.update(spec.host_nodes)
            status.set_cause(0, PartialFallback(dict(spec.host_nodes), {}))
        if not nested_workspace:
            self._fallbacks.workload_nodes = spec.workload_nodes
        if not nested_workspace and (uses := find_writable_constants(subgraph, spec.nodes, spec.constants)):
            self._snapshot_constants(uses)
            subgraph.snapshot_updaters.append(self._snapshot.update)

    @property
    def context(self) -> Any:
        return self.subgraph.context

    @property
    def settings(self) -> Settings:
        return self.options.settings

    @property
    def provider(self) -> ProgramProvider:
        return self.planner.provider

    @property
    def is_whole_subgraph(self) -> bool:
        """Whether the partition is all of its subgraph, and has a program for the current shapes."""
        is_only_node = len(self.result.specs) == 1 and not self.result.reasons and not self._workspace.depth
        return is_only_node and not self._fallbacks.is_in_use and not self.spec.shape_arguments

    @property
    def is_prepared(self) -> bool:
        """Whether native code has recorded the shapes of the inputs."""
        return bool(self.binding.shape_key[0])

    def get_input_signature(self) -> InputSignature:
        """Return the input signature that native code recorded last."""
        shape_key = self.binding.shape_key
        return self.spec.parse_shape_key(tuple(shape_key[: shape_key[0]].tolist()))

    def iter_phases(self) -> Iterator[Partition]:
        """Yield this partition, and the later phases that run in the same node of the host."""
        yield self
        if self.next_phase:
            yield from self.next_phase.iter_phases()

    def iter_graphs(self) -> Iterator[tuple[InputSignature, Graph]]:
        """Yield the graph for the declared shapes and that of each compiled plan, with a signature that it serves."""
        patterns: dict[InputSignature, ShapePattern | None] = {}
        if self.spec.has_valid_shapes:
            patterns[self.spec.declared_signature] = None
        for plan in self.plans.compiled:
            patterns[plan.first_signature] = patterns.get(plan.first_signature) or plan.shape_pattern
        converter = self.provider.create_converter()
        for signature, pattern in patterns.items():
            yield signature, converter.convert(signature, pattern or signature.shape_key).graph

    def select_plan(self) -> None:
        """Make a plan for the recorded input signature the current plan."""
        signature = self.get_input_signature()
        if self.subgraph.is_inlined:
            self.plans.select(self._fallbacks.plan_inlined_body(self.spec, signature))
        elif self._fallbacks.has_permanent_split:
            self.plans.select(self._fallbacks.plan_permanent_split(self.spec, signature))
        else:
            self.plans.select(self._get_plan_or_fall_back(signature))
            if self._fallbacks.is_in_use and len(self.plans.compiled) == len(self.plans):
                self._fallbacks.close()
                self._workspace.release_buffers()

    def prepare_retry(self) -> bool:
        """Select a fallback on which native code repeats a failed run, and return whether there is one."""
        if self._variables.has_shape_mismatch:
            from .variables import find_unshaped_users  # A warm start without variables does not need it.

            self._variables.flush()
            for index in find_unshaped_users(self.subgraph, self.spec):
                self._fallbacks.permanent_reasons[index] = "the shape of its variable has changed"
            self._drop_plans()
            self.select_plan()
            return True
        if not self.options.allows_fallback or not all(map(self.subgraph.has_kernel, self.spec.nodes)):
            return False
        self._variables.flush(is_final=False)
        self._fallbacks.select_whole_fallback(self.spec)
        return True

    def on_constant_changed(self) -> None:
        """Make programs read each overwritten constant at every invoke from now on, as the host does."""
        # Changes from before `allocate_tensors` are compiled in.
        self.provider.update_model_identity(self.subgraph.identity_when_allocated)
        changed_uses = self._snapshot.find_changed_uses()
        for use in changed_uses:
            if use.is_nested:
                self._fallbacks.permanent_reasons[use.node] = f"the constant '{use.tensor.name}' has been overwritten"
            else:
                self._fallbacks.changed_constants.add(use.tensor.index)
        if changed_uses:
            self._variables.flush()
            self._drop_plans()
        self._snapshot_constants([use for use in self._snapshot.uses if use not in changed_uses])

    def on_range_result(self) -> None:
        """Change the precision, after a run that has left the range of float16, or that has measured the layers."""
        from .range_guard import RangeGuard  # A warm start does not need it.

        plan = self.plans.current
        assert isinstance(plan, CompiledPlan)
        guard = self._range_guards.setdefault(self._range_guard_key, RangeGuard(self.settings))
        program, layers = plan.executable.compiled.program, plan.executable.list_out_of_range_layers()
        if program.checks_range:
            guard.on_out_of_range(layers, program.range_layers)
        else:
            guard.on_measured(layers)
        self.planner.provider = self.provider.with_settings(guard.settings)
        self.options = self.provider.options
        self._drop_plans()

    def describe_failure(self, failure_code: int) -> str:
        """Return the error message for `failure_code`, which a run of the current plan has produced."""
        if failure_code == records.HOST_KERNEL_FAILED:
            reason = self.fallback_status.reason
            if self.spec.workload_nodes and not reason:  # No node runs on the host; a nested partition has the message.
                return ""
            return describe_rejected_shape(reason)
        if failure_code in records.FAILURE_MESSAGES:
            return records.FAILURE_MESSAGES[failure_code]
        assert self.plans.current
        return self.plans.current.describe_status(failure_code)

    def add_outputs(self, tensor_indices: Sequence[int]) -> None:
        """Make later programs also store the intermediate tensors `tensor_indices`."""
        self.spec = spec = self.spec._replace(outputs=(*self.spec.outputs, *tensor_indices))
        cache = create_program_cache(self.subgraph, spec, self.options)
        self.planner.provider = ProgramProvider(self.subgraph, spec, cache, self.options)
        self.provider.update_model_identity(self.subgraph.compute_identity())
        self._drop_plans()
        self.binding.set_spec(spec)

    def close(self) -> None:
        """Release the host's kernels and print any profile. It is called when the host frees the partition's node."""
        self._fallbacks.close()
        if self.profiler:
            self.profiler.print_once()
        self._variables.close()

    def _get_plan_or_fall_back(self, signature: InputSignature) -> Plan:
        try:
            for index, expected_type in zip(self.spec.inputs, self.spec.input_types):
                actual_type = self.context.tensors[index].type
                require(
                    actual_type == expected_type,
                    f"tensor {index} has type code {actual_type}, but the model declares {expected_type}",
                )
            if self.spec.workload_nodes:
                return self._get_workload_plan(signature)
            return self.planner.get_plan(signature, self.profiler)
        except Exception as error:
            return self._fallbacks.plan_after_error(self.spec, error, signature)

    def _get_workload_plan(self, signature: InputSignature) -> Plan:
        """Return a plan that runs on the registered backends, or else on the CPU backend."""
        from .workload_plan import create_workload_plan  # It imports the converter.

        try:
            return create_workload_plan(self.provider, signature, self.binding)
        except UnsupportedError as error:
            if not self.options.has_cpu_backend:
                raise
            log.info("nodes %s go to the CPU backend for shapes %s: %s", self.spec.nodes, signature.shapes, error)
        plan = self.planner.get_plan(signature, self.profiler)
        if isinstance(plan, CompiledPlan):
            plan.pin_shape()  # The registered backends are asked first for every other shape.
        return plan

    def _drop_plans(self) -> None:
        self._fallbacks.close()
        self.plans.clear()
        self.planner.reset()

    def _snapshot_constants(self, uses: Sequence[ConstantUse]) -> None:
        self._snapshot = ConstantSnapshot(uses)
        self.binding.record.snapshots = self._snapshot.records
        self.binding.record.snapshot_count = self._snapshot.record_count


class PartitionRegistry:
    """The partitions of this process, by the address of their binding, which is how native code refers to them."""

    def __init__(self) -> None:
        self.live: dict[int, Partition] = {}
        """The partitions, and their later phases, whose nodes the host has initialized and not yet freed."""
        self.nested: WeakValueDictionary[int, Partition] = WeakValueDictionary()
        """The partitions that run inside a fallback, which owns them."""

    def get(self, binding_address: int) -> Partition:
        return self.live.get(binding_address) or self.nested[binding_address]

    def register(self, partition: Partition) -> None:
        """Keep `partition` and its later phases alive until `free` is called."""
        for phase in partition.iter_phases():
            self.live[phase.binding.address] = phase

    def free(self, binding_address: int) -> None:
        """Close and release the partition at `binding_address`, and its later phases."""
        for phase in self.live[binding_address].iter_phases():
            self.live.pop(phase.binding.address).close()


# The host can call a partition after Python has dropped its interpreter, so the registry is never freed.
PARTITIONS = make_immortal(PartitionRegistry())


def get_live_partitions() -> list[Partition]:
    """Return the partitions of all the interpreters in this process, oldest first, without the nested ones."""
    return list(PARTITIONS.live.values())


def _create_profiler(detail: int | None) -> LayerProfiler | None:
    """Return a profiler that prints at level `detail`, or None if `detail` is None."""
    if detail is None:
        return None
    from .instrumentation import LayerProfiler  # A warm start does not need the profiler or json.

    return LayerProfiler(print_detail=detail)


def _create_nested_partition(
    shared: SharedState, counter: ProgramCounter, spec: PartitionSpec, workspace: Workspace
) -> Partition:
    """Create and register a partition for one step of a fallback. Its programs are added to `counter`."""
    cache = create_program_cache(shared.subgraph, spec, shared.options)
    cache.counter = counter
    result = PartitionResult({})
    result.add_partition(spec.nodes, spec, cache)
    partition = Partition(shared, result, 0, workspace)
    PARTITIONS.nested[partition.binding.address] = partition
    return partition
