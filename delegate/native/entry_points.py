"""The native functions that the host calls. For a partition, they enter Python only if its shapes have no plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...graph.tensor import I32, I64
from ...kernels.language import Function, Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements
from ...runtime.program import ARENA_BASE, FIRST_EXTERNAL_BASE, OUT_OF_RANGE_STATUS
from ..host.abi import CONSTANT, CUSTOM, DYNAMIC, ERROR, FROM_PREPARE, OK
from ..host.structs import TfLiteContext, TfLiteDelegate, TfLiteNode, TfLiteTensor
from .aliasing import AliasEmitter
from .fallback import add_spare_tensors, initialize_step, invoke_fallback, prepare_fallback, release_steps
from .input_recording import record_inputs
from .plan_selection import PlanSelector
from .python_trampoline import call_python, raise_pending_exception, relay_to_python
from .records import (
    CLAIM,
    CONSTANT_CHANGED,
    FREE,
    INSTRUMENTATION_FAILED,
    NO_RUN,
    NOT_ALLOCATED,
    OUT_OF_RANGE,
    RANGE_MEASURED,
    REPORT_FAILURE,
    RETRY,
    RUN_WORKLOADS,
    BindingRecord,
    PlanRecord,
    RuntimeTable,
)
from .state import StateEmitter, reject_resize
from .tensors import are_arrays_equal, free_if_empty, iter_outputs, make_dynamic, resize_tensor


@define_native_function("entry.claim")
def claim_nodes(function: Function, context: TfLiteContext, delegate: TfLiteDelegate) -> None:
    """Have Python claim nodes of `context`. This is the delegate's `Prepare`."""
    function.emit_return(call_python(RuntimeTable(delegate.relay), CLAIM, context, delegate))


@define_native_function("entry.free")
def free_partition(function: Function, context: TfLiteContext, binding: BindingRecord) -> None:
    """Have Python release the partition of `binding`, which is null if `init` failed."""
    with function.if_then(~binding.is_null):
        call_python(binding.runtime, FREE, context, binding)


@define_native_function("entry.prepare")
def prepare_partition(function: Function, context: TfLiteContext, node: TfLiteNode) -> None:
    """Select a plan and resize the outputs, or make them dynamic if their shapes are not known before `invoke`."""
    call = _PartitionCall(context, node, is_invoking=False)
    binding = call.binding
    binding.last_run = NO_RUN
    call.check_constants()
    has_static_shapes = function.make_variable(binding.is_later_phase.equals(0).cast(I32))
    for argument, _ in call.selector.iter_shape_arguments():
        has_static_shapes[0] &= (argument.allocation.equals(CONSTANT) | argument.allocation.equals(FROM_PREPARE)).cast(
            I32
        )
    with function.if_then(has_static_shapes[0].equals(0)):
        for _, output in iter_outputs(context, binding):
            with function.if_then(output.is_variable.equals(0)):
                make_dynamic(output)
            with function.if_then(output.allocation.equals(FROM_PREPARE)):
                output.allocation = DYNAMIC
        call.finish_phase()
    plan = call.selector.select_plan(is_invoking=False)
    with function.if_then(plan.run.is_null) as on_host:
        call.select_fallback(plan)
        call.check_status(call.runtime.prepare_on_host(context, binding, 0))
    with on_host.otherwise():
        for operand in call.iter_operands(plan):
            # A run on the host's kernels can leave this allocation, whose consumers would treat the data as final.
            with function.if_then(operand.is_output & operand.tensor.allocation.equals(FROM_PREPARE)):
                operand.tensor.allocation = DYNAMIC
            with function.if_then(operand.needs_resize):
                call.resize_output(operand)
    call.finish_phase()


@define_native_function("entry.invoke")
def invoke_partition(function: Function, context: TfLiteContext, node: TfLiteNode) -> None:
    """Run the partition of `node`. The host moves its tensors and their data, so both are looked up on every call."""
    call = _PartitionCall(context, node, is_invoking=True)
    binding = call.binding
    call.recover_from_failure()
    call.check_constants()
    aliases = AliasEmitter(context, binding, call.fail)
    status = function.make_variable(OK, I32)
    with function.while_true() as attempts:
        plan = call.selector.select_plan(is_invoking=True)
        with function.if_then(status[0].equals(OK)):  # After a failed attempt, the outputs have been overwritten.
            with function.if_then(~binding.recording.is_null):
                record_inputs(context, binding, call.fail)
            aliases.save_late_inputs()
        status[0] = OK
        attempts.break_if(plan.run.is_null)
        _run_program(call, plan, aliases, status)
        attempts.break_unless(status[0].equals(OUT_OF_RANGE_STATUS) & plan.checks_range.differs(0))
        aliases.restore_program_inputs(plan)
        call.notify_python(OUT_OF_RANGE)
    with function.if_then(~plan.run.is_null):
        with function.if_then(status[0].equals(OK)):
            with function.if_then(plan.measures_range.differs(0), is_unlikely=True):
                call.notify_python(RANGE_MEASURED)
            call.finish_phase()
        # The host would have retained the state changes that precede the failing node, so its kernels repeat the run.
        with function.if_then(binding.is_stateful.equals(0) | status[0].equals(INSTRUMENTATION_FAILED)):
            call.fail(status[0])
        with function.if_then(call_python(call.runtime, RETRY, context, binding).differs(OK)):
            call.fail(status[0])
    call.select_fallback(binding.plan)
    _run_fallback(call, aliases, status[0])
    call.finish_phase()


@define_native_function("entry.run_workloads")
def run_workloads(function: Function, binding: BindingRecord) -> None:
    """Have Python run the current plan of `binding`. This is the `run` of a plan for registered backends."""
    no_context = TfLiteContext.from_address(function.make_constant(0, I64))
    function.emit_return(call_python(binding.runtime, RUN_WORKLOADS, no_context, binding))


NATIVE_FUNCTIONS = (
    run_workloads,
    claim_nodes,
    free_partition,
    prepare_partition,
    invoke_partition,
    relay_to_python,
    raise_pending_exception,
    prepare_fallback,
    add_spare_tensors,
    initialize_step,
    release_steps,
    reject_resize,
)


def _run_program(call: _PartitionCall, plan: PlanRecord, aliases: AliasEmitter, status: Pointer) -> None:
    """Emit a run of the program of `plan`. A run that fails sets `status`, and changes no state."""
    function, libc = call.function, call.runtime.libc
    state = StateEmitter(call.context, call.binding, plan)
    bases = plan.bases
    has_imported_buffers = function.make_variable(0, I32)
    for operand in call.iter_operands(plan):
        tensor = operand.tensor
        with function.if_then(operand.needs_resize | (tensor.data.is_null & (tensor.bytes > 0)), is_unlikely=True):
            with function.if_then(operand.needs_resize):  # The caller has changed a constant that determines its shape.
                make_dynamic(tensor)
            with function.if_then(~(operand.is_output & tensor.allocation.equals(DYNAMIC))):
                call.fail(function.make_constant(NOT_ALLOCATED, I32))
            call.resize_output(operand)
        bases[operand.position + FIRST_EXTERNAL_BASE] = tensor.data
        has_imported_buffers[0] |= tensor.allocation.equals(CUSTOM).cast(I32)
    with function.if_then(has_imported_buffers[0] > 0, is_unlikely=True):
        aliases.redirect_program_inputs(plan)
    call.selector.count_shape_hit(plan)
    state.back_up_state_tensors(call.fail)
    state.load_variables(status)
    with function.if_then(status[0].equals(OK)):
        libc.pthread_mutex_lock(call.workspace.mutex)
        bases[ARENA_BASE] = call.workspace.arena.memory
        status[0] = plan.run(plan.context)
        libc.pthread_mutex_unlock(call.workspace.mutex)
        with function.if_then(status[0].differs(OK), is_unlikely=True) as failed:
            state.restore_state()
        with failed.otherwise():
            state.store_variables(status)
            call.check_status(status[0])


def _run_fallback(call: _PartitionCall, aliases: AliasEmitter, program_status: Value) -> None:
    """Emit a run on the host's kernels.

    If it repeats a failed run and fails too, it reports `program_status`, which is more specific than the host's.
    """

    def clean_up() -> None:
        call.runtime.libc.pthread_mutex_unlock(call.workspace.mutex)
        aliases.swap_host_inputs()

    def clean_up_and_fail(failure_code: Value) -> None:
        clean_up()
        call.fail(program_status.equals(OK).select(failure_code, program_status))

    aliases.redirect_host_inputs()
    call.runtime.libc.pthread_mutex_lock(call.workspace.mutex)
    invoke_fallback(call.context, call.binding, clean_up_and_fail)
    clean_up()
    for _, output in iter_outputs(call.context, call.binding):
        free_if_empty(output, call.runtime)


class _Operand(NamedTuple):
    """An input or an output of a partition's program."""

    position: Value
    """The index among the program's external tensors."""
    tensor: TfLiteTensor
    planned_shape: Pointer
    """The rank, followed by the extents."""
    is_output: Value
    needs_resize: Value


class _PartitionCall:
    """Emits what `prepare` and `invoke` of a partition's `node` have in common."""

    def __init__(self, context: TfLiteContext, node: TfLiteNode, is_invoking: bool) -> None:
        self.function = context.function
        self.context = context
        self._is_invoking = is_invoking
        self.binding = BindingRecord(node.user_data)
        with self.function.if_then(self.binding.is_null):  # `init` has no other way to report a failure.
            self.function.emit_return(ERROR)
        self.runtime = self.binding.runtime
        self.workspace = self.binding.workspace
        self.selector = PlanSelector(context, self.binding)

    def finish_phase(self) -> None:
        """Make the same call for the partition's next phase, if it has one, and return from the function."""
        next_phase = self.binding.next_phase
        with self.function.if_then(~next_phase.is_null):
            method = self.runtime.invoke if self._is_invoking else self.runtime.prepare
            self._return_if_error(method(self.context, next_phase))
        if self._is_invoking:
            self.binding.is_unfinished = False
        self.function.emit_return(OK)

    def recover_from_failure(self) -> None:
        """If the previous invoke failed, change the shape of each dynamic output, so that it is resized again.

        The host then prepares the later nodes again. It forgets any resize by a node that has failed afterwards.
        """
        function, binding = self.function, self.binding
        with function.if_then(binding.is_unfinished.differs(0), is_unlikely=True):
            binding.prepared_step_count = 0
            for _, output in iter_outputs(self.context, binding):
                with function.if_then(output.allocation.equals(DYNAMIC)):
                    different_shape = function.alloca(I32, 2)
                    different_shape[0] = output.dims[0].equals(0).cast(I32)
                    different_shape[1] = 1
                    resize_tensor(self.context, output, different_shape, self.runtime, self.fail)
        binding.is_unfinished = True

    def check_constants(self) -> None:
        """Notify Python if a constant differs from its snapshot.

        Programs have constants compiled in, and `set_tensor` overwrites one without notifying a delegate.
        """
        function, binding = self.function, self.binding
        has_changed = function.make_variable(0, I32)
        for _, snapshot in iter_elements(binding.snapshots, binding.snapshot_count):
            has_changed[0] |= self.runtime.libc.memcmp(snapshot.data, snapshot.copy, snapshot.size_bytes)
        with function.if_then(has_changed[0].differs(0), is_unlikely=True):
            self.notify_python(CONSTANT_CHANGED)

    def notify_python(self, request: int) -> None:
        """Make `request`, which may replace the binding's plans, and return from the function if it fails."""
        self._return_if_error(call_python(self.runtime, request, self.context, self.binding))

    def select_fallback(self, plan: PlanRecord) -> None:
        with self.function.if_then(~plan.fallback.is_null):
            self.binding.fallback = plan.fallback

    def iter_operands(self, plan: PlanRecord) -> Iterator[_Operand]:
        """Emit a loop over the inputs and outputs of `plan`. The variables and constants between them never move."""
        function, binding = self.function, self.binding
        input_count = binding.input_count
        gap_length = binding.first_output - input_count
        cursor = [(plan.table + 1).pointer.cast(I64)]
        for index in function.for_range(binding.tensor_count - gap_length, cursor, may_be_empty=True):
            is_output = input_count <= index
            skipped_count = is_output.select(gap_length, 0)
            position = index + skipped_count
            planned_shape = cursor[0] + skipped_count * 2  # Each tensor in the gap has a rank and one extent.
            tensor = self.context.tensors + binding.tensor_indices[position]
            needs_resize = [function.make_constant(0, I32)]
            with function.if_then(is_output, needs_resize):
                needs_resize[0] = (~are_arrays_equal(tensor.dims, planned_shape, planned_shape[0] + 1)).cast(I32)
            yield _Operand(position, tensor, planned_shape, is_output, needs_resize[0].differs(0))
            cursor[0] = cursor[0] + planned_shape[0] + 1

    def resize_output(self, operand: _Operand) -> None:
        self._return_if_error(
            resize_tensor(self.context, operand.tensor, operand.planned_shape, self.runtime, self.fail)
        )
        free_if_empty(operand.tensor, self.runtime)

    def check_status(self, status: Value) -> None:
        """Fail unless `status`, which is OK or a failure code, is OK."""
        with self.function.if_then(status.differs(OK)):
            self.fail(status)

    def fail(self, failure_code: Value) -> None:
        """Have Python report `failure_code` to the host, and return from the function."""
        self.function.emit_return(call_python(self.runtime, REPORT_FAILURE, self.context, self.binding, failure_code))

    def _return_if_error(self, status: Value) -> None:
        with self.function.if_then(status.differs(OK)):
            self.function.emit_return(status)
