"""The library's C interface. It acts as a minimal host, which calls the delegate's own `prepare` and `invoke`.

`export/header.h` documents these functions. The library exports each under its prefix, an underscore and its symbol.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...delegate.host import abi
from ...delegate.host.structs import TfLiteContext, TfLiteTensor
from ...delegate.native import entry_points
from ...delegate.native.tensors import reserve_buffer
from ...graph.tensor import I32, I64, MAX_RANK
from ...kernels.language import Pointer, Value
from ...kernels.native_functions import NativeFunction, define_native_function, iter_elements, iter_int_array
from ...kernels.structs import Struct, StructT
from ...runtime import driver
from ...runtime.program import FIRST_EXTERNAL_BASE
from ..interface import BAD_ARGUMENT, BAD_BUFFER, NEEDS_HOST, NO_MEMORY, OK, UNSUPPORTED_CPU, VERSION
from ..records import (
    FrameRecord,
    GraphRecord,
    InstanceRecord,
    NeonliteBuffer,
    NeonliteFrame,
    NeonliteSignature,
    NeonliteTensor,
    SignatureRecord,
    SignatureTensorRecord,
    TensorStorage,
    VariantRecord,
)
from .builder import NO_MEMORY_MESSAGE, ExportBuilder, extend_c_int
from .cpu_detection import choose_variant, count_usable_cores
from .instances import instantiate_template, release_resources, reset_states, set_thread_count


@define_native_function("interface_version")
def get_interface_version(builder: ExportBuilder) -> None:
    builder.function.emit_return(VERSION)


@define_native_function("create")
def create_instance(builder: ExportBuilder, result: Pointer) -> None:
    builder.return_if(result.is_null, BAD_ARGUMENT)
    result_slot = result.as_words()
    result_slot[0] = 0
    variant = VariantRecord.from_address(builder.call(choose_variant))
    builder.return_if(variant.is_null, UNSUPPORTED_CPU)
    result_slot[0] = builder.call(instantiate_template, variant.standalone_template)
    builder.return_if(result_slot[0].equals(0), NO_MEMORY)
    builder.function.emit_return(OK)


@define_native_function("destroy")
def destroy_instance(builder: ExportBuilder, instance: InstanceRecord) -> None:
    with builder.function.if_then(~instance.is_null):
        builder.call(release_resources, instance)
        builder.call_libc("free", instance)


@define_native_function("error")
def get_error_message(builder: ExportBuilder, instance: InstanceRecord) -> None:
    with builder.function.if_then(~instance.is_null):
        builder.function.emit_return(instance.message)
    cpu_message = builder.constants_segment + builder.header.cpu_message_offset
    builder.return_if(builder.call(choose_variant).equals(0), cpu_message)
    builder.function.emit_return(builder.get_string("there is no instance: a pointer was null, or no memory was left"))


@define_native_function("target")
def get_target_name(builder: ExportBuilder) -> None:
    variant = VariantRecord.from_address(builder.call(choose_variant))
    builder.return_if(variant.is_null)
    builder.function.emit_return(builder.constants_segment + variant.name_offset)


@define_native_function("signature_count")
def get_signature_count(builder: ExportBuilder) -> None:
    builder.function.emit_return(builder.header.signature_count)


@define_native_function("signature")
def describe_signature(
    builder: ExportBuilder, instance: InstanceRecord, index: Value, result: NeonliteSignature
) -> None:
    call = _ApiCall(builder, instance)
    call.copy_description(result, call.get_signature(index).description)


@define_native_function("input")
def describe_input(
    builder: ExportBuilder, instance: InstanceRecord, signature_index: Value, index: Value, result: NeonliteTensor
) -> None:
    call = _ApiCall(builder, instance)
    call.describe_tensor(result, call.get_tensor(_list_inputs(call.get_signature(signature_index)), index))


@define_native_function("output")
def describe_output(
    builder: ExportBuilder, instance: InstanceRecord, signature_index: Value, index: Value, result: NeonliteTensor
) -> None:
    call = _ApiCall(builder, instance)
    signature = call.get_signature(signature_index)
    output = call.get_tensor(_list_outputs(signature), index)
    with builder.function.if_then(signature.graph.unsupported_reason.is_null):
        call.prepare_graph(signature.graph)
    call.describe_tensor(result, output)


@define_native_function("resize")
def resize_input(
    builder: ExportBuilder, instance: InstanceRecord, signature_index: Value, index: Value, shape: Pointer, rank: Value
) -> None:
    call = _ApiCall(builder, instance)
    signature = call.get_signature(signature_index)
    tensor = call.get_tensor(_list_inputs(signature), index).tensor
    rank = extend_c_int(rank)
    call.fail_if((rank < 0) | (rank > MAX_RANK), BAD_ARGUMENT, f"rank must be from 0 to {MAX_RANK}, got %d", rank)
    call.fail_if(shape.is_null & (rank > 0), BAD_ARGUMENT, "shape is null")
    dims = builder.function.alloca(I32, MAX_RANK + 1)
    dims[0] = rank.cast(I32)
    for axis, extent in iter_elements(shape.cast(I32), rank):
        call.fail_if(extent[0] < 0, BAD_ARGUMENT, "shape[%d] must be non-negative, got %d", axis, extent[0])
        dims[axis + 1] = extent[0]
    call.fail_if(builder.call(set_tensor_dims, tensor, dims).differs(0), BAD_ARGUMENT, "shape has too many elements")
    signature.graph.is_prepared = False


@define_native_function("run")
def run_signature(
    builder: ExportBuilder,
    instance: InstanceRecord,
    signature_index: Value,
    input_buffers: NeonliteBuffer,
    input_count: Value,
    output_buffers: NeonliteBuffer,
    output_count: Value,
    thread_count: Value,
) -> None:
    function = builder.function
    call = _ApiCall(builder, instance)
    signature = call.get_signature(signature_index)
    graph, inputs, outputs = signature.graph, _list_inputs(signature), _list_outputs(signature)
    thread_count = extend_c_int(thread_count)
    call.fail_if(~graph.unsupported_reason.is_null, NEEDS_HOST, "%s", graph.unsupported_reason)
    call.fail_if(thread_count < 0, BAD_ARGUMENT, "threads must be non-negative, got %d", thread_count)
    call.check_buffer_array(inputs, input_buffers, extend_c_int(input_count))
    call.check_buffer_array(outputs, output_buffers, extend_c_int(output_count))
    call.prepare_graph(graph)

    for source in call.iter_buffers(inputs, input_buffers):
        source.validate(source.size_bytes.equals(source.required_bytes))
        source.tensor.data = source.start
    for result in call.iter_buffers(outputs, output_buffers):
        result.validate((result.required_bytes <= result.size_bytes) | result.is_dynamic)
        for other in call.iter_buffers(outputs, output_buffers):
            result.reject_overlap(other, other.index < result.index)
        with function.if_then(graph.may_alias.equals(0)):
            for source in call.iter_buffers(inputs, input_buffers):
                result.reject_overlap(source, source.size_bytes > 0)
        with function.if_then(result.tensor.allocation.equals(abi.ARENA)):
            result.tensor.data = result.start
    with function.if_then(thread_count.equals(0) & instance.requested_thread_count.equals(0)):
        instance.requested_thread_count = builder.call(count_usable_cores)
    builder.call(
        set_thread_count, instance, thread_count.equals(0).select(instance.requested_thread_count, thread_count)
    )
    call.call_entry_point(entry_points.invoke_partition, graph)
    for result in call.iter_buffers(outputs, output_buffers):
        with function.if_then(result.tensor.data.address.differs(result.start) & (result.required_bytes > 0)):
            result.validate(result.required_bytes <= result.size_bytes)
            builder.call_libc("memcpy", result.start, result.tensor.data, result.required_bytes)


@define_native_function("reset")
def reset_instance(builder: ExportBuilder, instance: InstanceRecord) -> None:
    builder.return_if(instance.is_null, BAD_ARGUMENT)
    builder.call(reset_states, instance)


@define_native_function("frame_count")
def get_frame_count(builder: ExportBuilder) -> None:
    builder.function.emit_return(builder.header.frame_count)


@define_native_function("frame")
def describe_frame(builder: ExportBuilder, instance: InstanceRecord, index: Value, result: NeonliteFrame) -> None:
    call = _ApiCall(builder, instance)
    call.copy_description(result, call.get_frame(index).description)


@define_native_function("convert_frame")
def convert_frame(
    builder: ExportBuilder,
    instance: InstanceRecord,
    index: Value,
    pixels: Pointer,
    pixel_bytes: Value,
    result: Pointer,
    result_bytes: Value,
) -> None:
    call = _ApiCall(builder, instance)
    frame = call.get_frame(index)
    frame_bytes = frame.description.bytes
    call.fail_if(pixels.is_null | result.is_null, BAD_ARGUMENT, "the frame or the input is null")
    call.fail_if(
        pixel_bytes < frame_bytes, BAD_BUFFER, "the frame has %zu bytes, and needs %zu", pixel_bytes, frame_bytes
    )
    has_padded_planes = frame.max_frame_bytes.differs(0) & (pixel_bytes > frame.max_frame_bytes)
    message = "the frame has %zu bytes, not %zu; export a frame with padded planes with its stride and plane height"
    call.fail_if(has_padded_planes, BAD_BUFFER, message, pixel_bytes, frame_bytes)
    message = "the input has %zu bytes, not %zu"
    call.fail_if(result_bytes.differs(frame.input_bytes), BAD_BUFFER, message, frame.input_bytes, result_bytes)
    is_misaligned = (result.address & frame.element_bytes - 1).differs(0)
    call.fail_if(is_misaligned, BAD_BUFFER, "the input's buffer is not aligned to its elements")
    frame.context.bases[FIRST_EXTERNAL_BASE] = result + frame.image_offset
    frame.context.bases[FIRST_EXTERNAL_BASE + 1] = pixels
    builder.call(driver.run_program, frame.context)
    for _, border in iter_elements(frame.borders, frame.border_count):
        builder.call_libc("memcpy", result + border.offset, border.source, border.size_bytes)


@define_native_function("set_tensor_dims")
def set_tensor_dims(builder: ExportBuilder, tensor: TfLiteTensor, new_dims: Pointer) -> None:
    """Copy the int array `new_dims` to `tensor` and update its size. Return an error if that would be too large."""
    function = builder.function
    dims = new_dims.cast(I32)
    element_count = function.make_variable(1)
    for _, extent in iter_int_array(dims):
        element_count[0] = (element_count[0] * extent.cast(I64)).call_intrinsic("smin", 2**31)
    size_bytes = element_count[0] * TensorStorage(tensor.owner).element_bytes
    max_bytes = 2 ** (8 * function.word_dtype.itemsize - 1) - 1
    builder.return_if(element_count[0].equals(2**31) | (size_bytes > max_bytes), abi.ERROR)
    tensor.bytes = size_bytes
    builder.call_libc("memcpy", tensor.dims, dims, (dims[0].cast(I64) + 1) * 4)


@define_native_function("resize_tensor")
def resize_tensor(builder: ExportBuilder, context: TfLiteContext, tensor: TfLiteTensor, new_dims: Pointer) -> None:
    """Resize `tensor` to `new_dims`, and free that array. This is the context's `ResizeTensor`."""
    function = builder.function
    instance = InstanceRecord(context.implementation)
    status = builder.call(set_tensor_dims, tensor, new_dims)
    builder.call_libc("free", new_dims)
    builder.fail_if(status.differs(0), instance, NO_MEMORY, "a tensor would be too large")
    with function.if_then(tensor.allocation.equals(abi.DYNAMIC)):
        tensor.data = reserve_buffer(TensorStorage(tensor.owner).buffer, tensor.bytes, builder.runtime)
        builder.fail_if(tensor.data.is_null, instance, NO_MEMORY, NO_MEMORY_MESSAGE)
        with function.if_then(tensor.bytes.equals(0)):
            tensor.data = None  # Otherwise `free_if_empty` would free the buffer's memory.


_PUBLIC_FUNCTIONS: tuple[NativeFunction[...], ...] = (
    get_interface_version,
    create_instance,
    destroy_instance,
    get_error_message,
    get_target_name,
    get_signature_count,
    describe_signature,
    describe_input,
    describe_output,
    resize_input,
    run_signature,
    reset_instance,
    get_frame_count,
    describe_frame,
    convert_frame,
)
EXPORTED = tuple(function.symbol for function in _PUBLIC_FUNCTIONS)
"""The symbols that the library exports with its prefix."""
NATIVE_FUNCTIONS = (*_PUBLIC_FUNCTIONS, set_tensor_dims, resize_tensor)


class _TensorList(NamedTuple):
    """The inputs or the outputs of a signature."""

    kind: str
    """Either "input" or "output", for messages."""
    first: SignatureTensorRecord
    length: Value


def _list_inputs(signature: SignatureRecord) -> _TensorList:
    return _TensorList("input", signature.inputs, signature.description.input_count.cast(I64))


def _list_outputs(signature: SignatureRecord) -> _TensorList:
    return _TensorList("output", signature.outputs, signature.description.output_count.cast(I64))


class _ApiCall:
    """Emits the argument checks of a function that takes `instance`. A check that fails returns an error status.

    A function that reaches its end returns 0, which is `OK`.
    """

    def __init__(self, builder: ExportBuilder, instance: InstanceRecord) -> None:
        builder.return_if(instance.is_null, BAD_ARGUMENT)
        self._builder = builder
        self._instance = instance

    def fail_if(self, condition: Value, status: int, message: str, *arguments: Value | Pointer) -> None:
        self._builder.fail_if(condition, self._instance, status, message, *arguments)

    def get_signature(self, index: Value) -> SignatureRecord:
        return self._get_element(self._instance.signatures, self._builder.header.signature_count, index, "signature")

    def get_frame(self, index: Value) -> FrameRecord:
        return self._get_element(self._instance.frames, self._builder.header.frame_count, index, "frame")

    def get_tensor(self, tensors: _TensorList, index: Value) -> SignatureTensorRecord:
        return self._get_element(tensors.first, tensors.length, index, tensors.kind)

    def check_buffer_array(self, tensors: _TensorList, buffers: NeonliteBuffer, buffer_count: Value) -> None:
        """Check that the caller's array of `buffer_count` `buffers` has an element for each of `tensors`."""
        message = f"the signature has %d {tensors.kind}s, not %d"
        self.fail_if(buffer_count.differs(tensors.length), BAD_ARGUMENT, message, tensors.length, buffer_count)
        self.fail_if(buffers.is_null & (tensors.length > 0), BAD_ARGUMENT, f"the {tensors.kind}s are null")

    def iter_buffers(self, tensors: _TensorList, buffers: NeonliteBuffer) -> Iterator[_CallerBuffer]:
        for index, record in iter_elements(tensors.first, tensors.length):
            yield _CallerBuffer(self, tensors.kind, index, record, buffers + index)

    def copy_description(self, result: Struct, description: Struct) -> None:
        self.fail_if(result.is_null, BAD_ARGUMENT, "the description is null")
        self._builder.call_libc("memcpy", result, description, description.struct_bytes)

    def describe_tensor(self, result: NeonliteTensor, record: SignatureTensorRecord) -> None:
        """Fill `result` with the description of `record`, and with its current shape."""
        self.copy_description(result, record.description)
        tensor = record.tensor
        result.rank = tensor.dims[0]
        result.shape = tensor.dims + 1
        result.bytes = tensor.bytes
        result.is_dynamic = tensor.allocation.equals(abi.DYNAMIC)

    def prepare_graph(self, graph: GraphRecord) -> None:
        with self._builder.function.if_then(graph.is_prepared.equals(0)):
            self.call_entry_point(entry_points.prepare_partition, graph)
            graph.is_prepared = True

    def call_entry_point(self, entry_point: NativeFunction[...], graph: GraphRecord) -> None:
        """Call `entry_point` on the node of `graph`, if it has one. If that fails, return the instance's status."""
        with self._builder.function.if_then(~graph.node.is_null):
            status = self._builder.call(entry_point, graph.context, graph.node)
            self._builder.return_if(status.differs(abi.OK), self._instance.status)

    def _get_element(self, first: StructT, count: Value, index: Value, kind: str) -> StructT:
        """Return element `index`, a C `int`, of the `count` structs at `first`. `kind` names them in the error."""
        index = extend_c_int(index)
        self.fail_if((index < 0) | (count <= index), BAD_ARGUMENT, f"there is no {kind} %d of %d", index, count)
        return first + index


class _CallerBuffer:
    """The caller's `buffer` for the input or output `record`."""

    def __init__(
        self, call: _ApiCall, kind: str, index: Value, record: SignatureTensorRecord, buffer: NeonliteBuffer
    ) -> None:
        self._call = call
        self._kind = kind
        self.index = index
        self.tensor = record.tensor
        self.name = record.description.name
        self.start = buffer.data.address
        # The sizes are compared as unsigned integers, since a caller may pass any `size_t`.
        self.size_bytes = buffer.bytes.cast(self.start.dtype)
        self.required_bytes = self.tensor.bytes.cast(self.start.dtype)
        self.is_dynamic = self.tensor.allocation.equals(abi.DYNAMIC)
        self.end = self.start + self.is_dynamic.select(self.size_bytes, self.required_bytes)

    def validate(self, has_valid_size: Value) -> None:
        """Fail unless `has_valid_size` holds, and the buffer is aligned and is not null."""
        fail_if = self._call.fail_if
        subject = f"{self._kind} '%s'"
        message = f"{subject} has %zu bytes, and its buffer %zu"
        fail_if(~has_valid_size, BAD_BUFFER, message, self.name, self.required_bytes, self.size_bytes)
        fail_if(self.start.equals(0) & (self.size_bytes > 0), BAD_BUFFER, f"the buffer of {subject} is null", self.name)
        alignment = TensorStorage(self.tensor.owner).element_bytes.call_intrinsic("smin", 4).call_intrinsic("smax", 1)
        message = f"the buffer of {subject} is not aligned to its elements"
        fail_if((self.start & alignment - 1).differs(0), BAD_BUFFER, message, self.name)

    def reject_overlap(self, other: _CallerBuffer, condition: Value) -> None:
        """Fail if `condition` holds and this buffer overlaps `other`."""
        overlaps = self.start.call_intrinsic("umax", other.start) < self.end.call_intrinsic("umin", other.end)
        message = "the buffers of '%s' and '%s' overlap"
        self._call.fail_if(condition & overlaps, BAD_BUFFER, message, self.name, other.name)
