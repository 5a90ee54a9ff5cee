"""Native code with which an exported delegate follows `set_tensor` on the constants that are compiled into it."""

from __future__ import annotations

from ...delegate.host import abi
from ...delegate.host.structs import TfLiteContext
from ...delegate.native.records import PlanRecord
from ...graph.tensor import I32, I64, U8
from ...kernels.native_functions import define_native_function, iter_elements
from ...runtime.program import FIRST_EXTERNAL_BASE
from ..interface import RUN_FAILED
from ..records import ExportedBindingRecord, InstanceRecord
from .builder import ExportBuilder
from .model_matching import get_subgraph_context

_CONSTANT_CHANGED_MESSAGE = "a constant has been overwritten since the model was exported"


@define_native_function("create_snapshots")
def create_snapshots(builder: ExportBuilder, context: TfLiteContext, instance: InstanceRecord) -> None:
    """Copy the constants of `instance` if the program can overwrite them. Return nonzero if there is no memory."""
    function = builder.function
    for group in (instance.live_constants, instance.packed_constants):
        total_bytes = function.make_variable(0)
        for index, snapshot in iter_elements(group.snapshots, group.count):
            reference = group.tensors + index
            subgraph = TfLiteContext.from_address(builder.call(get_subgraph_context, context, reference.subgraph_index))
            tensor = subgraph.tensors + reference.tensor_index
            snapshot.data = tensor.data
            snapshot.size_bytes = tensor.bytes
            with function.if_then(index.equals(0)):  # A model is in one buffer or mapping, so one check suffices.
                is_read_only = builder.copy_through_pipe(tensor.data, tensor.data, 1)
                builder.return_if(is_read_only)
            total_bytes[0] += tensor.bytes
        group.memory = builder.call_libc("malloc", total_bytes[0] + 1)
        builder.return_if(group.memory.is_null, abi.ERROR)
        offset = function.make_variable(0)
        for _, snapshot in iter_elements(group.snapshots, group.count):
            snapshot.copy = group.memory + offset[0]
            builder.call_libc("memcpy", snapshot.copy, snapshot.data, snapshot.size_bytes)
            offset[0] += snapshot.size_bytes


@define_native_function("bind_constants")
def bind_constants(builder: ExportBuilder, context: TfLiteContext, binding: ExportedBindingRecord) -> None:
    """Make `binding` compare its snapshots at each invoke, and read its in-place constants from the host's tensors."""
    function = builder.function
    has_snapshots = ~binding.instance.live_constants.memory.is_null
    binding.snapshot_count = has_snapshots.select(binding.live_snapshot_count, 0)
    first_base = binding.first_output - binding.in_place_count + FIRST_EXTERNAL_BASE
    # The float32 plans end at the fallback plan if there is one, since that is part of the current list.
    for first_plan, end_plan in ((binding.plan, binding.plan), (binding.float32_plan, binding.fallback_plan)):
        cursor = function.make_variable(first_plan.address)
        with function.if_then(~first_plan.is_null), function.while_true() as loop:
            plan = PlanRecord(cursor.load_pointer(U8))
            with function.if_then(~plan.bases.is_null):
                for position, tensor_index in iter_elements(binding.in_place_constants, binding.in_place_count):
                    plan.bases[first_base + position] = (context.tensors + tensor_index[0]).data
            cursor[0] = plan.next
            loop.break_if(cursor[0].equals(first_plan.address) | cursor[0].equals(end_plan.address))


@define_native_function("check_packed_weights")
def check_packed_weights(builder: ExportBuilder, instance: InstanceRecord) -> None:
    """Compare the weights with their snapshots once, at the first `prepare`, when XNNPACK would pack them."""
    group = instance.packed_constants
    builder.return_if(group.memory.is_null)
    for _, snapshot in iter_elements(group.snapshots, group.count):
        order = builder.call_libc("memcmp", snapshot.data, snapshot.copy, snapshot.size_bytes, returns=I32)
        instance.has_changed_weights |= order.differs(0).cast(I64)
    builder.call_libc("free", group.memory)
    group.memory = None


@define_native_function("drop_programs")
def drop_programs(builder: ExportBuilder, binding: ExportedBindingRecord) -> None:
    """Make `binding` run on the host's kernels from now on. If it cannot, set the instance's error and return that."""
    instance, fallback_plan = binding.instance, binding.fallback_plan
    builder.fail_if(
        fallback_plan.is_null | instance.is_strict.differs(0),
        instance,
        RUN_FAILED,
        f"{_CONSTANT_CHANGED_MESSAGE}, and this part cannot run on the host's kernels",
    )
    binding.plan = fallback_plan
    fallback_plan.next = fallback_plan
    binding.snapshot_count = 0
    binding.live_snapshot_count = 0
    binding.prepared_step_count = 0
    builder.warn_once(instance, f"{_CONSTANT_CHANGED_MESSAGE}, so its part runs on the host's kernels")


NATIVE_FUNCTIONS = (create_snapshots, bind_constants, check_packed_weights, drop_programs)


def free_snapshots(builder: ExportBuilder, instance: InstanceRecord) -> None:
    builder.call_libc("free", instance.live_constants.memory)
    builder.call_libc("free", instance.packed_constants.memory)
