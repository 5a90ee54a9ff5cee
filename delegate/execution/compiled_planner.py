"""Gets the plan for an input signature from a partition's compiled programs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...compiler.workers.background import BackgroundCompilation
from ...runtime.executable import CompiledProgram, Executable
from ...runtime.process.libc import get_address
from ..memory.workspace import Workspace
from ..native.records import ShapeHitCounter
from ..partitioning.partition_spec import InputSignature
from ..partitioning.program_provider import PostponedProgram, ProgramProvider, ProgramResult
from .fallback_planner import FallbackPlanner
from .partition_variables import PartitionVariables
from .plan_ring import PlanRing
from .plans import CompiledPlan, Plan, ShapeOnlyPlan
from .specializer import Specializer

if TYPE_CHECKING:
    from .instrumentation import LayerProfiler


class CompiledPlanner:
    """Reuses one of `plans` for an input signature, or creates a plan from a program of `provider`.

    `covers_subgraph` says whether the partition is all of its subgraph, in which case variables can stay resident.
    """

    def __init__(
        self,
        provider: ProgramProvider,
        workspace: Workspace,
        plans: PlanRing,
        fallbacks: FallbackPlanner,
        variables: PartitionVariables,
        covers_subgraph: bool,
    ) -> None:
        self.provider = provider
        self._workspace = workspace
        self._plans = plans
        self._fallbacks = fallbacks
        self._variables = variables
        self._covers_subgraph = covers_subgraph
        self._specializer = Specializer()

    def get_plan(self, signature: InputSignature, profiler: LayerProfiler | None) -> Plan:
        """Return a plan for `signature`, which `profiler` times if the plan is new.

        Any exception means that there is no program, and the caller falls back to the host's kernels.
        """
        self._add_static_plans(signature, profiler)
        plan: Plan | None = self._plans.find_compiled(signature)
        if not plan:
            plan = self._create_plan(signature, self.provider.get_program(signature), profiler)
        if isinstance(plan, CompiledPlan):
            plan.try_resize(signature)
            # Untouched pages cost nothing, and with spare capacity few new shapes have to return to Python.
            headroom_factor = 2 if plan.is_symbolic else 1
            self._workspace.reserve_arena(plan.executable.arena_bytes * headroom_factor)
        return plan

    def on_hot_shape(self, counter: ShapeHitCounter) -> None:
        """Specialize the current plan, which is symbolic, for the frequent shape key that `counter` counts."""
        plan = self._plans.current
        assert isinstance(plan, CompiledPlan)
        self._specializer.on_hot_shape(plan, counter, self.provider)

    def reset(self) -> None:
        """Discard any pending work for the plans that the partition has dropped."""
        self._specializer.cancel()

    def _add_static_plans(self, signature: InputSignature, profiler: LayerProfiler | None) -> None:
        """Add the static plans that native code must find before a symbolic plan accepts their shapes."""
        provider = self.provider
        if not self._plans:
            provider.update_model_identity(provider.subgraph.identity_when_allocated)
            declared_signature = provider.spec.declared_signature
            program = provider.cache.loaded.get(declared_signature.shape_key)
            if program and signature != declared_signature:
                self._plans.add(self._create_plan(declared_signature, program, profiler))
        if specialization := self._specializer.poll():
            self._plans.add(self._create_plan(*specialization, profiler))

    def _create_plan(self, signature: InputSignature, program: ProgramResult, profiler: LayerProfiler | None) -> Plan:
        subgraph, spec = self.provider.subgraph, self.provider.spec
        if isinstance(program, PostponedProgram):
            placeholder_shapes = [(0,)] * (spec.first_output - len(spec.inputs))
            return ShapeOnlyPlan(signature, (*signature.shapes, *placeholder_shapes, *program.output_shapes))
        if isinstance(program, BackgroundCompilation):
            return self._fallbacks.plan_during_compilation(spec, signature, program)
        pattern = spec.get_shape_pattern(signature) if program.is_symbolic else signature.shape_key
        plan = CompiledPlan(signature, pattern, self._create_executable(program))
        if spec.needs_variable_sync:
            is_sole_user = self._covers_subgraph and not self._fallbacks.is_in_use and subgraph.is_only_entry
            self._variables.attach(plan, spec, is_sole_user)
        if profiler or spec.debug_outputs:
            plan.enable_instrumentation(profiler, [subgraph.tensors[index].name for index in spec.debug_outputs])
        return plan

    def _create_executable(self, program: CompiledProgram) -> Executable:
        """Bind `program` to the workspace's arena and threads, and to the constants that it reads in place."""
        context, spec, options = self.provider.subgraph.context, self.provider.spec, self.provider.options
        thread_count = options.threads or context.threads
        thread_pool = None
        if thread_count > 1 and program.program.is_parallel:
            thread_pool = self._workspace.get_thread_pool(thread_count, options.settings.cache_directory)
        executable = Executable(program, self._workspace.memory, thread_pool)
        addresses = [get_address(context.tensors[index].data) for index in spec.constants]
        executable.externals[spec.first_output - len(addresses) : spec.first_output] = addresses
        return executable
