"""Native code that runs a partition's nodes on the host's own kernels, as the host's own loop would."""

from __future__ import annotations

from collections.abc import Iterator

from ...converter.opcodes import OPERATOR_NAMES
from ...graph.tensor import I32, I64
from ...kernels.language import Callee, Function, Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements, iter_int_array
from ..host.abi import ARENA, CUSTOM, DYNAMIC, ERROR, OK, PERSISTENT, READ_VARIABLE, SHAPE_NOT_KNOWN
from ..host.structs import TfLiteContext, TfLiteNode, TfLiteRegistration, TfLiteTensor
from .records import (
    HOST_KERNEL_FAILED,
    MAX_TEMPORARIES,
    NO_MEMORY,
    BindingRecord,
    FallbackRecord,
    FallbackStepRecord,
    GrowableBuffer,
    RuntimeTable,
)
from .tensors import (
    HASH_MULTIPLIER,
    FailureHandler,
    free_buffer,
    is_arena_allocated,
    make_dynamic,
    reserve_buffer,
    resize_tensor,
)

SPARE_TENSOR_COUNT = 2 * MAX_TEMPORARIES
_RESIZE_BILINEAR = OPERATOR_NAMES.index("RESIZE_BILINEAR")
_RESIZE_NEAREST_NEIGHBOR = OPERATOR_NAMES.index("RESIZE_NEAREST_NEIGHBOR")


@define_native_function("entry.prepare_on_host")
def prepare_fallback(function: Function, context: TfLiteContext, binding: BindingRecord, first_step: Value) -> None:
    """Prepare the fallback's steps from the index `first_step`. Return OK or a failure code.

    Like the host, it stops after a step with a dynamic output, since later shapes are not known until that has run.
    """
    emitter = _FallbackEmitter(context, binding)
    binding.prepared_step_count = first_step
    with function.while_true() as loop:
        step_index = binding.prepared_step_count
        loop.break_unless(step_index < emitter.fallback.step_count)
        step = emitter.fallback.steps + step_index
        emitter.reserve_spare_tensors()
        emitter.initialize_kernel(step)
        reset_mask = emitter.reset_dynamic_outputs(step, step_index)
        status = function.make_variable(OK, I32)
        with function.if_then(~step.prepare.is_null):
            status[0] = emitter.call_kernel(step, step.prepare)
        is_shape_unknown = status[0].equals(SHAPE_NOT_KNOWN)
        has_dynamic_output = function.make_variable(is_shape_unknown.cast(I32))
        for tensor in emitter.iter_node_outputs(step):
            has_dynamic_output[0] |= tensor.allocation.equals(DYNAMIC).cast(I32)
        emitter.restore_dynamic_outputs(step_index, reset_mask)
        with function.if_then(status[0].differs(OK) & ~is_shape_unknown):
            function.emit_return(HOST_KERNEL_FAILED)
        emitter.reject_empty_resize(step)
        binding.prepared_step_count = step_index + 1
        with function.if_then(has_dynamic_output[0].differs(0)):
            emitter.make_outputs_dynamic(is_shape_unknown.select(step_index, step_index + 1))
            loop.emit_break()
    emitter.allocate_dynamic_outputs(function.emit_return)
    function.emit_return(OK)


@define_native_function("entry.add_spare_tensors")
def add_spare_tensors(function: Function, fallback: FallbackRecord, count: Value, first_index: Pointer) -> None:
    """Reserve `count` tensors, and store the first one's index in `first_index`. This is the kernels' `AddTensors`.

    Kernels hold pointers to tensors across that call, so it hands out tensors that were added before they began.
    """
    end = fallback.spare_start + count.cast(I32).cast(I64)
    with function.if_then(end > fallback.spare_end):
        function.emit_return(ERROR)
    with function.if_then(~first_index.is_null):
        first_index.cast(I32)[0] = fallback.spare_start.cast(I32)
    fallback.spare_start = end
    function.emit_return(OK)


@define_native_function("entry.initialize_step")
def initialize_step(
    function: Function,
    runtime: RuntimeTable,
    step: FallbackStepRecord,
    host_node: TfLiteNode,
    registration: TfLiteRegistration,
) -> None:
    """Copy `host_node` and `registration` into `step`, whose node retains its own inputs and outputs."""
    node = step.node
    inputs, outputs = node.inputs, node.outputs
    runtime.libc.memcpy(node, host_node, node.struct_bytes)
    runtime.libc.memcpy(_get_registration(step), registration, registration.struct_bytes)
    node.inputs = inputs
    node.outputs = outputs
    node.user_data = None
    node.temporaries = runtime.libc.malloc(4)  # A kernel frees this array in order to replace it.
    step.init_buffer = node.custom_data.is_null.select(node.builtin_data.address, node.custom_data.address)
    step.init_bytes = node.custom_bytes
    step.init = registration.init
    step.prepare = registration.prepare
    step.invoke = registration.invoke
    with function.if_then(node.temporaries.is_null):
        function.emit_return(ERROR)
    node.temporaries[0] = 0
    function.emit_return(OK)


@define_native_function("entry.release_steps")
def release_steps(function: Function, runtime: RuntimeTable, fallback: FallbackRecord, context: TfLiteContext) -> None:
    """Free the kernel instances and the memory of the steps of `fallback`. They may be initialized again."""
    for _, step in iter_elements(fallback.steps, fallback.step_count):
        node = step.node
        free_kernel = _get_registration(step).free
        with function.if_then(step.is_initialized.differs(0) & ~free_kernel.is_null):
            free_kernel(context, node.user_data)
        runtime.libc.free(node.temporaries)
        node.temporaries = None
        step.is_initialized = False
        for _, buffer in iter_elements(step.persistent_buffers, function.make_constant(MAX_TEMPORARIES, I64)):
            free_buffer(buffer, runtime)


def invoke_fallback(context: TfLiteContext, binding: BindingRecord, fail: FailureHandler) -> None:
    """Emit a run of all steps of the binding's fallback. It prepares the steps that follow a change of shape."""
    function = context.function
    emitter = _FallbackEmitter(context, binding)
    kernel_failed = function.make_constant(HOST_KERNEL_FAILED, I32)
    emitter.allocate_dynamic_outputs(fail)
    for step_index, step in iter_elements(emitter.fallback.steps, emitter.fallback.step_count):
        with function.if_then(step_index.equals(binding.prepared_step_count)):
            imported_bytes = emitter.count_imported_bytes()
            output_hash = emitter.hash_output_shapes()
            status = emitter.runtime.prepare_on_host(context, binding, step_index)
            # The host checks a caller's own buffer against its tensor only when it prepares.
            with function.if_then(status.differs(OK) | (emitter.count_imported_bytes() > imported_bytes)):
                fail(kernel_failed)
            emitter.allocate_resized_outputs(step_index, emitter.hash_output_shapes().differs(output_hash), fail)
        shape_hash = emitter.hash_shapes(emitter.iter_node_outputs(step))
        for tensor, buffer in emitter.iter_scratch_tensors(step):
            tensor.data = reserve_buffer(buffer, tensor.bytes, emitter.runtime, fail)
        status = emitter.call_kernel(step, step.invoke)
        for tensor, _ in emitter.iter_scratch_tensors(step):
            tensor.data = None
        with function.if_then(status.differs(OK)):
            fail(kernel_failed)
        with function.if_then(emitter.hash_shapes(emitter.iter_node_outputs(step)).differs(shape_hash)):
            binding.prepared_step_count = step_index + 1


class _FallbackEmitter:
    """Emits the operations on the current fallback of `binding`. Creating it updates the kernels' copy of `context`."""

    def __init__(self, context: TfLiteContext, binding: BindingRecord) -> None:
        self._function = context.function
        self._context = context
        self.fallback = binding.fallback
        self.runtime = binding.runtime
        self._copy_context()

    def reserve_spare_tensors(self) -> None:
        """Add tensors to the host unless `MAX_TEMPORARIES` spare ones are left."""
        function, fallback = self._function, self.fallback
        with function.if_then(fallback.spare_end - fallback.spare_start < MAX_TEMPORARIES):
            first_index = function.alloca(I32)
            status = self._context.AddTensors(self._context, SPARE_TENSOR_COUNT, first_index)
            with function.if_then(status.differs(OK)):
                function.emit_return(NO_MEMORY)
            fallback.spare_start = first_index[0]
            fallback.spare_end = first_index[0] + SPARE_TENSOR_COUNT
            self._copy_context()

    def initialize_kernel(self, step: FallbackStepRecord) -> None:
        with self._function.if_then(step.is_initialized.equals(0) & ~step.init.is_null):
            step.node.user_data = step.init(self.fallback.context, step.init_buffer, step.init_bytes)
            step.is_initialized = True

    def call_kernel(self, step: FallbackStepRecord, method: Callee) -> Value:
        """Call `method`, which is the `prepare` or the `invoke` of `step`, and return its status.

        A nested partition receives the host's own context, and may move the tensors by adding some.
        """
        is_partition = step.is_partition.differs(0)
        status = method(is_partition.select(self._context.address, self.fallback.context.address), step.node)
        with self._function.if_then(is_partition):
            self._copy_context()
        return status

    def reject_empty_resize(self, step: FallbackStepRecord) -> None:
        """Fail if `step` resizes an image with no rows or no columns.

        The host's kernels accept such an image and then crash, whereas XNNPACK returns an error.
        """
        code = _get_registration(step).builtin_code
        with self._function.if_then(code.equals(_RESIZE_BILINEAR) | code.equals(_RESIZE_NEAREST_NEIGHBOR)):
            image = self._context.tensors + step.node.inputs[1]
            no_batches, no_rows, no_columns, no_channels = (image.dims[axis + 1].equals(0) for axis in range(4))
            with self._function.if_then((no_rows | no_columns) & ~(no_batches | no_channels)):
                self._function.emit_return(HOST_KERNEL_FAILED)

    def make_outputs_dynamic(self, first_step: Value) -> None:
        """Make the partition's outputs dynamic if a step from `first_step` onwards produces them.

        They get their shapes during an invoke, which is too late for an allocation in the host's arena.
        """
        for tensor, step_index in self._iter_partition_outputs():
            with self._function.if_then(first_step <= step_index):
                make_dynamic(tensor)

    def reset_dynamic_outputs(self, step: FallbackStepRecord, step_index: Value) -> Value:
        """Let the kernel of `step` decide again whether its outputs are dynamic, since we may have made them so.

        Return a mask for `restore_dynamic_outputs`, with a bit for each partition output that was reset.
        READ_VARIABLE is excluded, since it decides by the shape that its last run has left.
        """
        mask = self._function.make_variable(0)
        with self._function.if_then(_get_registration(step).builtin_code.differs(READ_VARIABLE)):
            for tensor, bit in self._iter_outputs_with_bits(step_index):
                with self._function.if_then(tensor.allocation.equals(DYNAMIC) & bit.differs(0)):
                    self.runtime.libc.free(tensor.data)
                    tensor.data = None
                    tensor.allocation = ARENA
                    mask[0] |= bit
        return mask[0]

    def restore_dynamic_outputs(self, step_index: Value, mask: Value) -> None:
        """Make the outputs in `mask` dynamic again, since the host's arena may have no memory for them."""
        for tensor, bit in self._iter_outputs_with_bits(step_index):
            with self._function.if_then((mask & bit).differs(0) & tensor.allocation.equals(ARENA)):
                make_dynamic(tensor)

    def allocate_resized_outputs(self, first_step: Value, has_resized: Value, fail: FailureHandler) -> None:
        """Move the outputs that have no memory to the heap, after the steps from `first_step` have been prepared.

        An output that is resized during an invoke loses its memory in the host's arena, and an empty one has none.
        """
        for tensor, step_index in self._iter_partition_outputs():
            needs_memory = (has_resized & (first_step <= step_index)) | (tensor.bytes > 0)
            with self._function.if_then(needs_memory & tensor.data.is_null):
                make_dynamic(tensor)
        self.allocate_dynamic_outputs(fail)

    def allocate_dynamic_outputs(self, fail: FailureHandler) -> None:
        """Allocate each dynamic output of the partition that is not empty and has no memory.

        A kernel allocates only an output that it has made dynamic itself, and IF frees the outputs of its branches.
        """
        function = self._function
        for tensor, _ in self._iter_partition_outputs():
            with function.if_then(tensor.allocation.equals(DYNAMIC) & tensor.data.is_null & (tensor.bytes > 0)):
                status = resize_tensor(self._context, tensor, tensor.dims, self.runtime, fail)
                with function.if_then(tensor.data.is_null):  # The host allocates nothing for a variable's handle.
                    tensor.data = self.runtime.libc.malloc(tensor.bytes)
                with function.if_then(status.differs(OK) | tensor.data.is_null):
                    fail(function.make_constant(NO_MEMORY, I32))

    def count_imported_bytes(self) -> Value:
        """Return the total size of the partition's outputs that are in a caller's buffers."""
        total = self._function.make_variable(0)
        for tensor, _ in self._iter_partition_outputs():
            with self._function.if_then(tensor.allocation.equals(CUSTOM)):
                total[0] += tensor.bytes
        return total[0]

    def hash_output_shapes(self) -> Value:
        return self.hash_shapes(tensor for tensor, _ in self._iter_partition_outputs())

    def hash_shapes(self, tensors: Iterator[TfLiteTensor]) -> Value:
        shape_hash = self._function.make_variable(0)
        for tensor in tensors:
            for _, extent in iter_int_array(tensor.dims):
                shape_hash[0] = (shape_hash[0] + extent.cast(I64) + 1) * HASH_MULTIPLIER
        return shape_hash[0]

    def iter_node_outputs(self, step: FallbackStepRecord) -> Iterator[TfLiteTensor]:
        for _, tensor_index in iter_int_array(step.node.outputs):
            with self._function.if_then(tensor_index > -1):
                yield self._context.tensors + tensor_index

    def iter_scratch_tensors(self, step: FallbackStepRecord) -> Iterator[tuple[TfLiteTensor, GrowableBuffer]]:
        """Emit a loop over the intermediate and temporary tensors of `step` that the host would allocate in an arena.

        Yield each with the buffer that replaces that allocation.
        """

        def select_buffer(
            tensor_index: Value, shared: GrowableBuffer, persistent: GrowableBuffer
        ) -> Iterator[tuple[TfLiteTensor, GrowableBuffer]]:
            tensor = self._context.tensors + tensor_index
            with self._function.if_then(is_arena_allocated(tensor)):
                address = tensor.allocation.equals(PERSISTENT).select(persistent.address, shared.address)
                yield tensor, GrowableBuffer.from_address(address)

        for _, entry in iter_elements(step.tensors, step.tensor_count):
            yield from select_buffer(entry.tensor_index, entry.shared_buffer, entry.persistent_buffer)
        for position, tensor_index in iter_int_array(step.node.temporaries):
            with self._function.if_then((tensor_index > -1) & (position < MAX_TEMPORARIES)):
                scratch_buffer = self.fallback.scratch_buffers + position
                yield from select_buffer(tensor_index, scratch_buffer, step.persistent_buffers + position)

    def _iter_outputs_with_bits(self, step_index: Value) -> Iterator[tuple[TfLiteTensor, Value]]:
        """Emit a loop over the partition's outputs from step `step_index`, each with its bit, or 0 after the 64th."""
        bit = self._function.make_variable(1)
        for tensor, producer_index in self._iter_partition_outputs():
            with self._function.if_then(producer_index.equals(step_index)):
                yield tensor, bit[0]
                bit[0] <<= 1

    def _iter_partition_outputs(self) -> Iterator[tuple[TfLiteTensor, Value]]:
        """Emit a loop over the partition's outputs. Yield each with the index of the step that produces it."""
        for _, output in iter_elements(self.fallback.outputs, self.fallback.output_count):
            yield self._context.tensors + output.tensor_index, output.step_index

    def _copy_context(self) -> None:
        self.runtime.libc.memcpy(self.fallback.context, self._context, self._context.struct_bytes)
        self.fallback.context.AddTensors = self.runtime.add_spare_tensors


def _get_registration(step: FallbackStepRecord) -> TfLiteRegistration:
    return (step.node + 1).cast(TfLiteRegistration)
