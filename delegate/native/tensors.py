"""Emitters that the delegate's native functions share, for the host's tensors and for growable buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...graph.tensor import I32, I64
from ...kernels.language import Pointer, Value
from ...kernels.native_functions import iter_elements
from ...runtime.memory import ALIGNMENT
from ..host.abi import ARENA, DYNAMIC, PERSISTENT
from ..host.structs import TfLiteContext, TfLiteTensor
from .records import NO_MEMORY, BindingRecord, GrowableBuffer, RuntimeTable

FailureHandler = Callable[[Value], None]
"""Emits code that returns from the current function, given an int32 failure code."""
HASH_MULTIPLIER = 0x100000001B3
"""The 64-bit FNV prime."""


def iter_inputs(context: TfLiteContext, binding: BindingRecord) -> Iterator[tuple[Value, TfLiteTensor]]:
    """Emit a loop over the inputs of `binding`. Yield each one's position among them, and its tensor."""
    for position, tensor_index in iter_elements(binding.tensor_indices, binding.input_count):
        yield position, context.tensors + tensor_index[0]


def iter_outputs(context: TfLiteContext, binding: BindingRecord) -> Iterator[tuple[Value, TfLiteTensor]]:
    """Emit a loop over the outputs of `binding`. Yield each one's position among them, and its tensor."""
    first_output = binding.first_output
    output_indices = binding.tensor_indices + first_output
    for position, tensor_index in iter_elements(output_indices, binding.tensor_count - first_output):
        yield position, context.tensors + tensor_index[0]


def are_arrays_equal(first: Pointer, second: Pointer, length: Value) -> Value:
    """Return whether the first `length` integers at `first` and at `second` are equal. `length` is at least 1.

    The first element of each array determines its length, so the others are read only if that one is equal.
    """
    function = first.function
    difference = [first[0].cast(I64) ^ second[0].cast(I64)]
    with function.if_then(difference[0].equals(0), difference):
        for index in function.for_range(length.cast(I64), difference):
            difference[0] |= first[index].cast(I64) ^ second[index].cast(I64)
    return difference[0].equals(0)


def is_arena_allocated(tensor: TfLiteTensor) -> Value:
    """Return whether the host would allocate `tensor` in one of its arenas."""
    allocation = tensor.allocation
    return allocation.equals(ARENA) | allocation.equals(PERSISTENT)


def make_dynamic(tensor: TfLiteTensor) -> None:
    """Move `tensor` from an arena to the heap, where it has no memory until it is resized."""
    with tensor.function.if_then(is_arena_allocated(tensor)):
        tensor.data = None
        tensor.allocation = DYNAMIC


def resize_tensor(
    context: TfLiteContext, tensor: TfLiteTensor, shape: Pointer, runtime: RuntimeTable, fail: FailureHandler
) -> Value:
    """Give `tensor` the rank and extents at `shape`, and return the host's status."""
    function = context.function
    length = shape[0].cast(I64) + 1
    dims = runtime.libc.malloc(length * 4).as_pointer(I32)  # The host frees it.
    with function.if_then(dims.is_null):
        fail(function.make_constant(NO_MEMORY, I32))
    for index in function.for_range(length):
        dims[index] = shape[index].cast(I32)
    return context.ResizeTensor(context, tensor, dims)


def free_if_empty(tensor: TfLiteTensor, runtime: RuntimeTable) -> None:
    """Free the memory of `tensor` if it is dynamic and empty.

    The host allocates even an empty dynamic tensor, and `get_tensor` rejects an empty tensor that has memory.
    """
    with tensor.function.if_then(tensor.bytes.equals(0) & tensor.allocation.equals(DYNAMIC) & ~tensor.data.is_null):
        runtime.libc.free(tensor.data)
        tensor.data = None


def reserve_buffer(
    buffer: GrowableBuffer, size_bytes: Value, runtime: RuntimeTable, fail: FailureHandler | None = None
) -> Pointer:
    """Grow `buffer` to at least `size_bytes`, and return its memory. Without `fail`, that is null after a failure."""
    function = buffer.function
    capacity = (size_bytes + 2 * ALIGNMENT) & -ALIGNMENT  # Some kernels read a little past the end of a tensor.
    with function.if_then(buffer.capacity < capacity):
        runtime.libc.free(buffer.memory)
        # A size that does not fit in a `size_t` must fail, and not wrap around.
        requested_bytes = capacity.call_intrinsic("umin", 2 ** (8 * function.word_dtype.itemsize) - ALIGNMENT)
        buffer.memory = runtime.libc.aligned_alloc(ALIGNMENT, requested_bytes)
        buffer.capacity = capacity
        with function.if_then(buffer.memory.is_null):
            buffer.capacity = 0
            if fail:
                fail(function.make_constant(NO_MEMORY, I32))
    return buffer.memory


def free_buffer(buffer: GrowableBuffer, runtime: RuntimeTable) -> None:
    runtime.libc.free(buffer.memory)
    buffer.memory = None
    buffer.capacity = 0
