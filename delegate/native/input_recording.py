"""Native code that records a partition's inputs, so that `neonlite exec` can replay the last invoke."""

from __future__ import annotations

from ...kernels.native_functions import iter_elements
from ..host.abi import ARENA
from ..host.structs import TfLiteContext
from .records import MAX_COPIED_BYTES, NO_SOURCE, RECORDED, UNWATCHED, BindingRecord
from .tensors import FailureHandler, reserve_buffer


def record_inputs(context: TfLiteContext, binding: BindingRecord, fail: FailureHandler) -> None:
    """Store only the address of each large input whose writes Python intercepts, and copy every other input."""
    function = context.function
    recording = binding.recording
    for position, tensor_index in iter_elements(binding.tensor_indices, binding.input_count):
        tensor = context.tensors + tensor_index[0]
        data, size_bytes = tensor.data, tensor.bytes
        source = recording.sources + tensor_index[0]
        is_watched = source[0].differs(UNWATCHED)
        # A tensor outside the arena has imported memory, which the program can write to at any time.
        is_deferred = is_watched & tensor.allocation.equals(ARENA) & (size_bytes > MAX_COPIED_BYTES)
        recorded_input = recording.inputs + position
        recorded_input.size_bytes = size_bytes
        recorded_input.is_deferred = is_deferred
        with function.if_then(is_deferred) as deferred:
            source[0] = data
        with deferred.otherwise():
            with function.if_then(is_watched):
                source[0] = NO_SOURCE
            copy = reserve_buffer(recording.copies + position, size_bytes, binding.runtime, fail)
            with function.if_then(~data.is_null):
                binding.runtime.libc.memcpy(copy, data, size_bytes)
    binding.last_run = RECORDED
    binding.run_count += 1
