"""Native code that moves a partition's variables in and out of a run, and undoes the state changes of a failed run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...graph.tensor import I32
from ...kernels.language import Function, Pointer, Value
from ...kernels.native_functions import define_native_function, iter_elements
from ..host.abi import OK
from ..host.structs import TfLiteContext, TfLiteTensor
from .records import VARIABLE_SYNC_FAILED, BindingRecord, GrowableBuffer, KernelCall, PlanRecord, VariableSyncRecord
from .tensors import FailureHandler, are_arrays_equal, iter_inputs, reserve_buffer


@define_native_function("entry.reject_resize")
def reject_resize(function: Function, sync: VariableSyncRecord, tensor: TfLiteTensor, new_dims: Pointer) -> None:
    """Fail unless `tensor` already has `new_dims`. This is the `ResizeTensor` that the kernels of variables call."""
    is_mismatch = ~are_arrays_equal(tensor.dims, new_dims.cast(I32), tensor.dims[0] + 1)
    sync.free(new_dims)
    sync.has_shape_mismatch = is_mismatch
    function.emit_return(is_mismatch)


class StateEmitter:
    """Emits the state handling around one run of the compiled `plan`. A `status` points to an int32."""

    def __init__(self, context: TfLiteContext, binding: BindingRecord, plan: PlanRecord) -> None:
        self._function = context.function
        self._context = context
        self._binding = binding
        self._plan = plan
        self._runtime = binding.runtime

    def back_up_state_tensors(self, fail: FailureHandler) -> None:
        for tensor, backup in self._iter_backed_up_tensors():
            memory = reserve_buffer(backup, tensor.bytes, self._runtime, fail)
            self._runtime.libc.memcpy(memory, tensor.data, tensor.bytes)

    def load_variables(self, status: Pointer) -> None:
        """Read the variables from the previous run's results if those are newer, and otherwise from the host."""
        with self._if_has_variables() as sync:
            storage = sync.storage
            with self._function.if_then(storage.is_dirty.differs(0)) as dirty:
                self._runtime.libc.memcpy(storage.loaded, storage.assigned, storage.size_bytes)
            with dirty.otherwise():
                self._call_kernels(sync, sync.calls, sync.load_call_count, status)

    def store_variables(self, status: Pointer) -> None:
        """Assign the variables to the host, unless they are resident."""
        with self._if_has_variables() as sync:
            storage = sync.storage
            storage.is_dirty = storage.is_resident
            with self._function.if_then(storage.is_resident.equals(0)):
                self._call_kernels(sync, sync.calls + sync.load_call_count, sync.store_call_count, status)

    def restore_state(self) -> None:
        """Restore all state to its values before the run. The host's copies of the variables have not changed yet."""
        for tensor, backup in self._iter_backed_up_tensors():
            self._runtime.libc.memcpy(tensor.data, backup.memory, tensor.bytes)
        with self._if_has_variables() as sync:
            storage = sync.storage
            with self._function.if_then(storage.is_dirty.differs(0)):
                self._runtime.libc.memcpy(storage.assigned, storage.loaded, storage.size_bytes)

    def _iter_backed_up_tensors(self) -> Iterator[tuple[TfLiteTensor, GrowableBuffer]]:
        """Emit a loop over the state tensors of a program that can fail. Yield each with the buffer for its backup."""
        with self._function.if_then(self._plan.context.flag_count > 0):
            for position, tensor in iter_inputs(self._context, self._binding):
                with self._function.if_then(tensor.is_variable > 0):
                    yield tensor, self._binding.input_copies + position

    @contextmanager
    def _if_has_variables(self) -> Iterator[VariableSyncRecord]:
        sync = self._plan.variable_sync
        with self._function.if_then(~sync.is_null):
            yield sync

    def _call_kernels(self, sync: VariableSyncRecord, calls: KernelCall, count: Value, status: Pointer) -> None:
        """Make the first `count` of `calls` for as long as `status` is OK, and set it if one fails."""
        for _, call in iter_elements(calls, count):
            with self._function.if_then(status[0].equals(OK)):
                has_succeeded = call.invoke(sync.context, call.node).equals(OK)
                status[0] = has_succeeded.select(status[0], VARIABLE_SYNC_FAILED)
