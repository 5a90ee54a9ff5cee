"""The library's external delegate interface, which recognizes its model and replaces the host's nodes.

An instance serves all the subgraphs of one interpreter. It outlives its nodes, since some hosts free those at every
resize and then ask for new ones, and the model's variables must survive that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import TypeVar

from ...delegate.host import abi
from ...delegate.host.native_subgraphs import fetch_node, iter_nodes, iter_subsets
from ...delegate.host.structs import TfLiteContext, TfLiteDelegateParams, TfLiteNode, TfLiteRegistration
from ...delegate.native import entry_points
from ...delegate.native.fallback import initialize_step, release_steps
from ...delegate.native.plan_selection import PlanSelector
from ...graph.tensor import I32, I64, U8
from ...kernels.language import ADDRESS, Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements, iter_int_array
from ..records import (
    MESSAGE_BYTES,
    DelegateRecord,
    ExportedBindingRecord,
    InstanceRecord,
    SubgraphRecord,
    TemplateRecord,
    TensorAdjustment,
    VariantRecord,
)
from .builder import NO_MEMORY_MESSAGE, ExportBuilder, extend_c_int
from .constants import bind_constants, check_packed_weights, create_snapshots, drop_programs, free_snapshots
from .cpu_detection import choose_variant, count_usable_cores
from .instances import instantiate_template, release_resources, set_thread_count
from .model_matching import find_model_mismatch, get_subgraph_context, iter_fingerprints

NO_CODE_MESSAGE = "the library has no code for inputs of these shapes (export the model with --shape)"
_OLD_HOST_MESSAGE = "this host's structs are not those of TensorFlow Lite 2.14 or later"
_OTHER_PARTITIONS_MESSAGE = "this host divides the graph otherwise, or another delegate has come first"
_THREADS_OPTION = "number-of-threads"
_STRICT_OPTION = "disable-tflite-runtime-fallback"
_MUTEX_BYTES = 64

_IntegerT = TypeVar("_IntegerT", int, Value)


def compute_partition_key(node_indices: Sequence[int], output_indices: Sequence[int]) -> int:
    """Return a hash of a partition's `node_indices` and `output_indices` that does not depend on their order."""
    return sum(map(_hash_node_index, node_indices)) + sum(map(_hash_output_index, output_indices))


def _hash_node_index(index: _IntegerT) -> _IntegerT:
    return (index * index * 0x9E37 + index * 0x7F4A7C15 + 1) * 2


def _hash_output_index(index: _IntegerT) -> _IntegerT:
    return (index * index * 0x85EB + index * 0xC2B2AE35 + 3) * 3


@define_native_function("tflite_plugin_create_delegate")
def create_delegate(builder: ExportBuilder, keys: Pointer, values: Pointer, count: Value, report_error: Value) -> None:
    """Return a `DelegateRecord` with the `count` options in `keys` and `values`, or null after an error."""
    function = builder.function
    tuned_thread_count = builder.header.thread_count
    thread_count = function.make_variable(tuned_thread_count.differs(0).select(tuned_thread_count, -1))
    is_strict = function.make_variable(0)
    message = function.alloca(U8, MESSAGE_BYTES)

    def fail_if(condition: Value, message_format: str, argument: Pointer | str) -> None:
        with function.if_then(condition):
            # TensorFlow Lite's own loader passes no error callback.
            with function.if_then(report_error.equals(0)) as no_callback:
                builder.print_message(message_format, argument)
            with no_callback.otherwise():
                builder.call_libc("snprintf", message, MESSAGE_BYTES, f"NeonLite: {message_format}", argument)
                function.make_variable(report_error).as_callee()(message)
            function.emit_return(0)

    def is_one_of(text: Pointer, *names: str) -> Value:
        return reduce(
            Value.__or__, (builder.call_libc("strcasecmp", text, name, returns=I32).equals(0) for name in names)
        )

    for index in function.for_range(extend_c_int(count), may_be_empty=True):
        key = (keys.as_words() + index).load_pointer(U8)
        value = (values.as_words() + index).load_pointer(U8)
        with function.if_then(is_one_of(key, _THREADS_OPTION, _THREADS_OPTION.replace("-", "_"))) as sets_threads:
            number = function.make_variable(-1, I32)
            trailing_character = function.alloca(U8)
            is_number = builder.call_libc("sscanf", value, "%6d %c", number, trailing_character, returns=I32).equals(1)
            fail_if(~is_number | (number[0] < 0), f"option '{_THREADS_OPTION}' cannot be '%s'", value)
            thread_count[0] = number[0].cast(I64)
        with sets_threads.otherwise():
            with function.if_then(is_one_of(key, _STRICT_OPTION, _STRICT_OPTION.replace("-", "_"))) as sets_strict:
                fail_if(
                    ~is_one_of(value, "true", "1", "false", "0"), f"option '{_STRICT_OPTION}' cannot be '%s'", value
                )
                is_strict[0] = is_one_of(value, "true", "1").cast(I64)
            with sets_strict.otherwise():
                builder.print_message("option '%s' has no effect on an exported model", key)
    delegate = DelegateRecord.from_address(builder.call_libc("calloc", 1, DelegateRecord.get_size()))
    fail_if(delegate.is_null, "%s", NO_MEMORY_MESSAGE)
    delegate.host_struct.Prepare = builder.get_callee(prepare_delegate)
    delegate.host_struct.flags = abi.ALLOW_DYNAMIC_TENSORS
    delegate.variant = VariantRecord.from_address(builder.call(choose_variant))
    delegate.is_strict = is_strict[0]
    delegate.thread_count = thread_count[0].equals(0).select(builder.call(count_usable_cores), thread_count[0])
    function.emit_return(delegate)


@define_native_function("tflite_plugin_destroy_delegate")
def destroy_delegate(builder: ExportBuilder, delegate: DelegateRecord) -> None:
    """Free `delegate`. An interpreter may outlive it, for as long as Python has a view of one of its tensors."""
    function = builder.function
    with builder.lock_mutex(_get_library_mutex(builder)):
        for instance in _iter_instances(builder):
            with function.if_then(instance.delegate.address.equals(delegate.address)):
                instance.delegate = None
        builder.call(free_unused_instances, function.make_constant(0, I64))
    builder.call_libc("free", delegate)


@define_native_function("prepare_delegate")
def prepare_delegate(builder: ExportBuilder, context: TfLiteContext, delegate: DelegateRecord) -> None:
    """Claim the nodes of `context`, or report why that is impossible. This is the delegate's `Prepare`."""
    function = builder.function
    is_fatal = function.make_variable(0)
    reason_address = function.make_variable((builder.constants_segment + builder.header.cpu_message_offset).address)
    with function.if_then(~delegate.variant.is_null), builder.lock_mutex(_get_library_mutex(builder)):
        reason_address[0] = builder.call(claim_subgraph, context, delegate, is_fatal)
    reason = reason_address.load_pointer(U8)
    builder.return_if(reason.is_null, abi.OK)
    with function.if_then((is_fatal[0] | delegate.is_strict).differs(0)):
        builder.report_to_host(context, reason)
        function.emit_return(abi.ERROR)
    with function.if_then(delegate.last_warning.address.differs(reason.address)):
        builder.print_message("the model stays with the host, since %s", reason)
        delegate.last_warning = reason
    function.emit_return(abi.OK)


@define_native_function("claim_subgraph")
def claim_subgraph(builder: ExportBuilder, context: TfLiteContext, delegate: DelegateRecord, is_fatal: Pointer) -> None:
    """Find or create the interpreter's instance, and replace the nodes of `context`. Return null, or a reason.

    It sets the int64 at `is_fatal` if the host could not run the model after a failure.
    """
    function = builder.function
    _verify_host_layout(builder, context, delegate)
    subgraph_index = function.make_variable(-1)
    for index, fingerprint in iter_fingerprints(builder):
        with function.if_then(fingerprint.is_exported.differs(0) & (subgraph_index[0] < 0)):
            is_match = builder.call(get_subgraph_context, context, index).equals(context.address)
            subgraph_index[0] = is_match.select(index, -1)
    builder.return_if(subgraph_index[0] < 0)

    main_context = TfLiteContext.from_address(
        builder.call(get_subgraph_context, context, function.make_constant(0, I64))
    )
    marked_index = builder.header.marked_tensor
    # No kernel reads the `owner` of a tensor that is not a constant, and it is null in a new interpreter.
    marked_tensor = main_context.tensors + marked_index
    instance_address = function.make_variable(0)
    for candidate in _iter_instances(builder):
        has_same_delegate = candidate.delegate.address.equals(delegate.address)
        has_same_context = candidate.main_context.address.equals(main_context.address)
        with (
            function.if_then(has_same_delegate & has_same_context & (marked_index < main_context.tensor_count)),
            function.if_then(marked_tensor.owner.address.equals(candidate.address)),
        ):
            instance_address[0] = candidate
    with function.if_then(instance_address[0].equals(0)):
        instance = _create_instance(builder, context, main_context, delegate)
        instance_address[0] = instance
        marked_tensor.owner = instance
        has_failed = builder.call(create_snapshots, context, instance).differs(0)
        builder.return_if(has_failed, builder.get_string(NO_MEMORY_MESSAGE))
    instance = InstanceRecord.from_address(instance_address[0])
    function.emit_return(
        builder.call(replace_nodes, context, instance, instance.subgraphs + subgraph_index[0], is_fatal)
    )


@define_native_function("replace_nodes")
def replace_nodes(
    builder: ExportBuilder,
    context: TfLiteContext,
    instance: InstanceRecord,
    subgraph: SubgraphRecord,
    is_fatal: Pointer,
) -> None:
    """Replace the claimed nodes of `context` with the partitions of `subgraph`. Return as `claim_subgraph` does."""
    function = builder.function
    has_variables = instance.has_variables.differs(0)
    builder.return_if(~subgraph.declined_message.is_null & instance.is_strict.differs(0), subgraph.declined_message)
    builder.return_if(subgraph.partition_count.equals(0))
    # The host could not take over the variables that the instance holds for other subgraphs.
    is_fatal.cast(I64)[0] = instance.has_variables
    _get_current_subgraph_slot(builder)[0] = subgraph
    for _, node_index in iter_int_array(subgraph.ordered_nodes):
        node, _ = fetch_node(context, node_index)
        node.has_side_effect = True

    # This reaches zero only if the host's partitions are exactly the exported ones.
    unmatched_count = function.make_variable(subgraph.partition_count)
    for subset in iter_subsets(context, subgraph.claimed_nodes):
        unmatched_count[0] += builder.call(find_binding, subset).equals(0).select(subgraph.partition_count, -1)
    builder.return_if(unmatched_count[0].differs(0), builder.get_string(_OTHER_PARTITIONS_MESSAGE))
    for binding in _iter_partitions(subgraph):
        with function.if_then(~has_variables & binding.must_match_at_claim.differs(0)):
            builder.return_if(~PlanSelector(context, binding).find_plan(), builder.get_string(NO_CODE_MESSAGE))

    is_fatal.cast(I64)[0] = 1
    for binding in _iter_partitions(subgraph):
        for phase in _iter_phases(binding):
            _initialize_fallback(builder, context, phase)
            builder.call(bind_constants, context, phase)
    for _, adjustment in iter_elements(subgraph.adjustments, subgraph.adjustment_count):
        _adjust_tensor(builder, context, adjustment)
    registration = _create_registration(builder)
    registration_argument = registration.pointer.as_byval_argument(registration.struct_bytes)
    status = context.ReplaceNodeSubsets(context, registration_argument, subgraph.claimed_nodes, instance.delegate)
    builder.return_if(status.differs(abi.OK), builder.get_string("the host would not give up its nodes"))
    with function.if_then(has_variables | (subgraph.ordered_nodes[0] > 0)):
        for _, node, _ in iter_nodes(context):
            with function.if_then(node.delegate.address.equals(instance.delegate.address)):
                node.has_side_effect = True  # A later delegate then preserves the order of our nodes.


@define_native_function("find_binding")
def find_binding(builder: ExportBuilder, subset: TfLiteDelegateParams) -> None:
    """Return the binding of the partition that equals `subset` in the subgraph being claimed, or null."""
    key = builder.function.make_variable(0)
    for _, node_index in iter_int_array(subset.nodes):
        key[0] += _hash_node_index(node_index.cast(I64))
    for _, tensor_index in iter_int_array(subset.outputs):
        key[0] += _hash_output_index(tensor_index.cast(I64))
    for binding in _iter_partitions(SubgraphRecord(_get_current_subgraph_slot(builder).load_pointer(U8))):
        builder.return_if(binding.partition_key.equals(key[0]), binding)


@define_native_function("init_node")
def init_node(builder: ExportBuilder, _context: TfLiteContext, subset: TfLiteDelegateParams) -> None:
    """Return the `user_data` for the node that replaces `subset`. This is the kernel's `init`."""
    binding = ExportedBindingRecord.from_address(builder.call(find_binding, subset))
    builder.return_if(binding.is_null)
    binding.instance.node_count += 1
    builder.function.emit_return(binding)


@define_native_function("prepare_node")
def prepare_node(builder: ExportBuilder, context: TfLiteContext, node: TfLiteNode) -> None:
    """Check the weights, start the threads, and prepare the partition of `node`. This is the kernel's `prepare`."""
    function = builder.function
    binding = ExportedBindingRecord(node.user_data)
    builder.return_if(binding.is_null, abi.ERROR)
    instance = binding.instance
    builder.call(check_packed_weights, instance)
    with function.if_then(instance.has_changed_weights.differs(0)):
        for phase in _iter_phases(binding):
            with function.if_then(builder.call(drop_programs, phase).differs(0)):
                builder.report_to_host(context, instance.message)
                function.emit_return(abi.ERROR)
    requested_count = instance.requested_thread_count
    thread_count = (requested_count > 0).select(requested_count, context.threads.cast(I64))
    builder.call(set_thread_count, instance, thread_count.call_intrinsic("smax", 1))
    function.emit_return(builder.call(entry_points.prepare_partition, context, node))


@define_native_function("free_node")
def free_node(builder: ExportBuilder, context: TfLiteContext, binding: ExportedBindingRecord) -> None:
    """Release the fallbacks of the partition of `binding`, and the instance's resources if this was its last node."""
    function, instance = builder.function, binding.instance
    for phase in _iter_phases(binding):
        with function.if_then(~phase.fallback.is_null):
            builder.call(release_steps, builder.runtime, phase.fallback, context)
            phase.fallback_plan.shape_key[0] = 0
            phase.prepared_step_count = 0
    with builder.lock_mutex(_get_library_mutex(builder)):
        instance.node_count -= 1
        with function.if_then(instance.node_count.equals(0)):
            builder.call(release_resources, instance)
            builder.call(free_unused_instances, function.make_constant(0, I64))


@define_native_function("free_unused_instances")
def free_unused_instances(builder: ExportBuilder, new_context_address: Value) -> None:
    """Free each instance that no node uses and that has no delegate.

    `new_context_address` is 0, or the main context of a new interpreter. In that case, an unused instance is also freed
    if it has no variables, or if its own interpreter was at that address.
    """
    function = builder.function
    link_address = function.make_variable(_get_instance_list_head(builder).address)
    with function.while_true() as loop:
        link = link_address.load_pointer(I64)
        instance = InstanceRecord(link.load_pointer(U8))
        loop.break_if(instance.is_null)
        is_replaceable = instance.has_variables.equals(0) | instance.main_context.address.equals(new_context_address)
        is_obsolete = instance.delegate.is_null | (new_context_address.differs(0) & is_replaceable)
        with function.if_then(is_obsolete & instance.node_count.equals(0)) as unused:
            link[0] = instance.next
            free_snapshots(builder, instance)
            builder.call_libc("free", instance)
        with unused.otherwise():
            link_address[0] = instance.get_pointer(InstanceRecord.next)


EXPORTED = (create_delegate.symbol, destroy_delegate.symbol)
"""The symbols that the library exports under their own names."""
NATIVE_FUNCTIONS = (
    create_delegate,
    destroy_delegate,
    prepare_delegate,
    claim_subgraph,
    replace_nodes,
    find_binding,
    init_node,
    prepare_node,
    free_node,
    free_unused_instances,
)


def _get_library_mutex(builder: ExportBuilder) -> Pointer:
    """Return the mutex that protects the list of instances and the subgraph being claimed."""
    return builder.get_static("mutex", _MUTEX_BYTES)


def _get_instance_list_head(builder: ExportBuilder) -> Pointer:
    return builder.get_static("instances")


def _get_current_subgraph_slot(builder: ExportBuilder) -> Pointer:
    """Return the variable that points to the `SubgraphRecord` being claimed, which the host does not pass to `init`."""
    return builder.get_static("subgraph")


def _iter_instances(builder: ExportBuilder) -> Iterator[InstanceRecord]:
    cursor = builder.function.make_variable(_get_instance_list_head(builder)[0])
    with builder.function.while_true() as loop:
        instance = InstanceRecord(cursor.load_pointer(U8))
        loop.break_if(instance.is_null)
        yield instance
        cursor[0] = instance.next


def _iter_partitions(subgraph: SubgraphRecord) -> Iterator[ExportedBindingRecord]:
    """Emit a loop over the partitions of `subgraph`, and yield the binding of each one's first phase."""
    for _, address in iter_elements(subgraph.partitions, subgraph.partition_count):
        yield ExportedBindingRecord.from_address(address[0])


def _iter_phases(first_phase: ExportedBindingRecord) -> Iterator[ExportedBindingRecord]:
    function = first_phase.function
    cursor = function.make_variable(first_phase.address)
    with function.while_true() as loop:
        phase = ExportedBindingRecord(cursor.load_pointer(U8))
        yield phase
        loop.break_if(phase.next_phase.is_null)
        cursor[0] = phase.next_phase.user_data


def _verify_host_layout(builder: ExportBuilder, context: TfLiteContext, delegate: DelegateRecord) -> None:
    """Return a message from the function unless the host's structs have the expected layout.

    An older host's context is shorter, and on 32-bit Arm its `TfLiteRegistration` is passed in other registers.
    """
    function = builder.function

    def find_library_base(address: Value) -> Value:
        library_info = function.alloca(ADDRESS, 4).as_words()  # A `Dl_info`, whose second word is the base.
        is_found = builder.call_libc("dladdr", address, library_info, returns=I32).differs(0)
        return is_found.select(library_info[1], 0)

    first_method = context.GetExecutionPlan.address
    with function.if_then(delegate.verified_host.address.differs(first_method)):
        last_method = context.ReleaseSubgraphContext.address
        message = builder.get_string(_OLD_HOST_MESSAGE)
        builder.return_if(find_library_base(first_method).differs(find_library_base(last_method)), message)
        if function.word_dtype.itemsize == 4:
            plan_slot = function.alloca(ADDRESS)
            context.GetExecutionPlan(context, plan_slot)
            with function.if_then(plan_slot.load_pointer(I32)[0] > 1):
                first_node, registration = fetch_node(context, 0)
                second_node, _ = fetch_node(context, 1)
                expected_stride = first_node.struct_bytes + registration.struct_bytes
                builder.return_if((second_node.address - first_node.address).differs(expected_stride), message)
        delegate.verified_host = first_method


def _create_instance(
    builder: ExportBuilder, context: TfLiteContext, main_context: TfLiteContext, delegate: DelegateRecord
) -> InstanceRecord:
    """Add an instance for the interpreter of `context` to the list. On failure, return a message from the function."""
    mismatch_message = builder.call(find_model_mismatch, context)
    builder.return_if(mismatch_message.differs(0), mismatch_message)
    builder.call(free_unused_instances, main_context.address)
    variant = delegate.variant
    template_address = delegate.is_strict.differs(0).select(
        variant.strict_delegate_template.address, variant.delegate_template.address
    )
    instance = InstanceRecord.from_address(
        builder.call(instantiate_template, TemplateRecord.from_address(template_address))
    )
    builder.return_if(instance.is_null, builder.get_string(NO_MEMORY_MESSAGE))
    instance.delegate = delegate
    instance.main_context = main_context
    instance.requested_thread_count = delegate.thread_count
    instance.is_strict = delegate.is_strict
    list_head = _get_instance_list_head(builder)
    instance.next = InstanceRecord(list_head.load_pointer(U8))
    list_head[0] = instance
    return instance


def _create_registration(builder: ExportBuilder) -> TfLiteRegistration:
    """Return the kernel of the nodes that replace partitions, on the stack."""
    registration = TfLiteRegistration.alloca(builder.function)
    builder.call_libc("memset", registration, 0, registration.struct_bytes)
    registration.init = builder.get_callee(init_node)
    registration.free = builder.get_callee(entry_points.free_partition)
    registration.prepare = builder.get_callee(prepare_node)
    registration.invoke = builder.get_callee(entry_points.invoke_partition)
    registration.custom_name = builder.get_string("NeonLite")
    registration.version = 1
    return registration


def _initialize_fallback(builder: ExportBuilder, context: TfLiteContext, binding: ExportedBindingRecord) -> None:
    """Copy the host's nodes into the fallback of `binding`. The host exposes them only until they are replaced."""
    fallback = binding.fallback
    with builder.function.if_then(~fallback.is_null):
        for step_index, step in iter_elements(fallback.steps, fallback.step_count):
            node, registration = fetch_node(context, binding.node_indices[step_index].cast(I32))
            status = builder.call(initialize_step, builder.runtime, step, node, registration)
            builder.return_if(status.differs(abi.OK), builder.get_string(NO_MEMORY_MESSAGE))


def _adjust_tensor(builder: ExportBuilder, context: TfLiteContext, adjustment: TensorAdjustment) -> None:
    """Change a tensor's type as the replaced kernel would have, and its allocation as `keep-tensors` requires."""
    function = builder.function
    tensor = context.tensors + adjustment.tensor_index
    with function.if_then(adjustment.type.differs(0)):
        tensor.type = adjustment.type
        with function.if_then(tensor.allocation.differs(abi.DYNAMIC)):
            tensor.data = None
        dims_bytes = (tensor.dims[0].cast(I64) + 1) * 4
        new_dims = builder.call_libc("malloc", dims_bytes)
        builder.return_if(new_dims.equals(0), builder.get_string(NO_MEMORY_MESSAGE))
        builder.call_libc("memcpy", new_dims, tensor.dims, dims_bytes)
        context.ResizeTensor(context, tensor, new_dims)
    allocation = tensor.allocation
    has_no_heap_memory = allocation.equals(abi.ARENA) | (allocation.equals(abi.DYNAMIC) & tensor.data.is_null)
    with function.if_then(adjustment.allocation.differs(0) & has_no_heap_memory):
        tensor.allocation = adjustment.allocation
        tensor.data = None
