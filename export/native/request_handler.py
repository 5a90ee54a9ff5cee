"""Native code that handles the requests for which the package's entry points would call Python."""

from __future__ import annotations

from ...delegate.host import abi
from ...delegate.host.structs import TfLiteContext
from ...delegate.native import records
from ...delegate.native.plan_selection import PlanSelector
from ...delegate.native.records import PythonCall, RuntimeTable
from ...delegate.native.tensors import reserve_buffer
from ...graph.tensor import U8
from ...kernels.language import Value
from ...kernels.native_functions import define_native_function
from ...runtime.program import OUT_OF_RANGE_MESSAGE
from ..interface import NO_MEMORY, RUN_FAILED, UNSUPPORTED_SHAPE
from ..records import ExportedBindingRecord, ExportedPlanRecord
from .builder import NO_MEMORY_MESSAGE, ExportBuilder
from .constants import drop_programs
from .external_delegate import NO_CODE_MESSAGE, free_node


@define_native_function("handle_request")
def handle_request(builder: ExportBuilder, _runtime: RuntimeTable, call: PythonCall) -> None:
    """Handle `call`, whose status is initially an error. It replaces `relay_to_python` in the runtime table."""
    function = builder.function
    context, request = call.context, call.request
    binding = ExportedBindingRecord(call.subject)
    instance = binding.instance

    def report_error() -> None:
        with function.if_then(instance.is_standalone.equals(0)):
            builder.report_to_host(context, instance.message)

    def set_status(has_failed: Value) -> None:
        call.status = has_failed
        with function.if_then(has_failed):
            report_error()

    with function.if_then(request.equals(records.FREE)):
        builder.call(free_node, context, binding)
    with function.if_then(request.equals(records.REPLAN)):
        set_status(builder.call(replan_partition, context, binding).differs(0))
    with function.if_then(request.equals(records.CONSTANT_CHANGED)):
        set_status(builder.call(drop_programs, binding).differs(0))
    with function.if_then(request.equals(records.OUT_OF_RANGE) & ~binding.float32_plan.is_null):
        binding.plan = binding.float32_plan
        with function.if_then(~binding.fallback_plan.is_null):
            binding.fallback_plan.next = binding.float32_plan
        builder.warn_once(instance, f"{OUT_OF_RANGE_MESSAGE}, so its part runs in float32 from now on")
        call.status = abi.OK
    with function.if_then(request.equals(records.RETRY) & ~binding.fallback.is_null):
        call.status = instance.is_strict
        binding.prepared_step_count = 0
    with function.if_then(request.equals(records.REPORT_FAILURE)):
        failure_code = call.argument
        with function.if_then(failure_code > 0):
            messages = binding.plan.cast(ExportedPlanRecord).error_messages
            builder.set_error(instance, RUN_FAILED, "%s", (messages + (failure_code - 1)).load_pointer(U8))
        for code, message in records.FAILURE_MESSAGES.items():
            with function.if_then(failure_code.equals(code)):
                builder.set_error(instance, NO_MEMORY if code == records.NO_MEMORY else RUN_FAILED, "%s", message)
        report_error()


@define_native_function("replan_partition")
def replan_partition(builder: ExportBuilder, context: TfLiteContext, binding: ExportedBindingRecord) -> None:
    """Grow the arena if the current plan has the inputs' shape key, and otherwise select the fallback plan.

    Return nonzero after an error.
    """
    function = builder.function
    instance, plan = binding.instance, binding.plan
    with function.if_then(~plan.is_null), function.if_then(PlanSelector(context, binding).has_current_key(plan)):
        with builder.lock_mutex(instance.mutex):
            arena = reserve_buffer(instance.arena, plan.table.arena_bytes, builder.runtime)
        builder.fail_if(arena.is_null, instance, NO_MEMORY, NO_MEMORY_MESSAGE)
        function.emit_return(abi.OK)
    fallback_plan = binding.fallback_plan
    builder.fail_if(fallback_plan.is_null | instance.is_strict.differs(0), instance, UNSUPPORTED_SHAPE, NO_CODE_MESSAGE)
    builder.call_libc("memcpy", fallback_plan.shape_key, binding.shape_key, binding.shape_key[0] * 8)
    binding.plan = fallback_plan
    builder.warn_once(instance, f"{NO_CODE_MESSAGE}, so they run on the host's kernels")


NATIVE_FUNCTIONS = (handle_request, replan_partition)
