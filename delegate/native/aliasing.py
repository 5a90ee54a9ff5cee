"""Native code that copies an input if the caller has assigned its buffer to an output too."""

from __future__ import annotations

from collections.abc import Iterator

from ...kernels.language import Pointer, Value
from ...kernels.native_functions import iter_elements
from ...runtime.program import FIRST_EXTERNAL_BASE
from ..host.abi import CUSTOM
from ..host.structs import TfLiteContext, TfLiteTensor
from .records import BindingRecord, GrowableBuffer, PlanRecord
from .tensors import FailureHandler, iter_inputs, iter_outputs, reserve_buffer


class AliasEmitter:
    """Emits the code that protects one partition's inputs from being overwritten before they are read."""

    def __init__(self, context: TfLiteContext, binding: BindingRecord, fail: FailureHandler) -> None:
        self._function = context.function
        self._context = context
        self._binding = binding
        self._fail = fail

    def save_late_inputs(self) -> None:
        """Copy each input that is read after another partition has overwritten it. The first partition does this."""
        binding = self._binding
        with self._function.if_then(binding.saves_late_inputs.differs(0)):
            for _, late_input in iter_elements(binding.late_inputs, binding.late_input_count):
                source = self._context.tensors + late_input.tensor_index
                late_input.copy = None
                for _, output_index in iter_elements(late_input.outputs, late_input.output_count):
                    overlaps = _is_overlapping(source, self._context.tensors + output_index[0])
                    with self._function.if_then(overlaps & late_input.copy.is_null):
                        late_input.copy = self._copy_tensor(source, late_input.buffer)

    def redirect_program_inputs(self, plan: PlanRecord) -> None:
        """Make the program of `plan` read each aliased input from a copy."""
        for position, copy_address in self._iter_copies(plan.aliased_inputs):
            plan.bases[position + FIRST_EXTERNAL_BASE] = copy_address

    def restore_program_inputs(self, plan: PlanRecord) -> None:
        """Undo a failed run's writes to the inputs that `redirect_program_inputs` has copied, so it can be repeated."""
        for position, tensor in iter_inputs(self._context, self._binding):
            copy = (self._binding.input_copies + position).memory
            with self._function.if_then(
                ~copy.is_null & plan.bases[position + FIRST_EXTERNAL_BASE].equals(copy.address)
            ):
                self._binding.runtime.libc.memcpy(tensor.data, copy, tensor.bytes)

    def redirect_host_inputs(self) -> None:
        """Point the aliased input tensors at their copies, for the host's kernels. `swap_host_inputs` undoes it."""
        original_data = self._binding.original_data
        for _, entry in iter_elements(original_data, self._binding.input_count):
            entry[0] = 0
        # Make all copies first, since a failure must leave no tensor redirected.
        for position, copy_address in self._iter_copies(None):
            original_data[position] = copy_address
        self.swap_host_inputs()

    def swap_host_inputs(self) -> None:
        """Swap each nonzero entry of `original_data` with its tensor's data pointer."""
        original_data = self._binding.original_data
        for position, tensor in iter_inputs(self._context, self._binding):
            other_address = original_data[position]
            with self._function.if_then(other_address.differs(0)):
                original_data[position] = tensor.data
                tensor.data = other_address

    def _iter_copies(self, aliased_inputs: Pointer | None) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the inputs that must be read from a copy. Yield each one's position and the copy's address.

        `aliased_inputs` has, for each output, the position of the input whose buffer the program allows it to share.
        """
        function, binding = self._function, self._binding
        for position, source in iter_inputs(self._context, binding):
            copy_address = function.make_variable(0)
            with function.if_then(source.allocation.equals(CUSTOM)):
                for _, late_input in iter_elements(binding.late_inputs, binding.late_input_count):
                    with function.if_then(late_input.tensor_index.equals(binding.tensor_indices[position])):
                        copy_address[0] = late_input.copy
                for output_position, output in iter_outputs(self._context, binding):
                    is_other_tensor = output.address.differs(source.address)
                    needs_copy = _is_overlapping(source, output) & is_other_tensor & copy_address[0].equals(0)
                    if aliased_inputs:
                        has_same_start = source.data.address.equals(output.data.address)
                        needs_copy &= ~(has_same_start & aliased_inputs[output_position].equals(position))
                    with function.if_then(needs_copy):
                        copy_address[0] = self._copy_tensor(source, binding.input_copies + position)
            with function.if_then(copy_address[0].differs(0)):
                yield position, copy_address[0]

    def _copy_tensor(self, tensor: TfLiteTensor, buffer: GrowableBuffer) -> Pointer:
        runtime = self._binding.runtime
        copy = reserve_buffer(buffer, tensor.bytes, runtime, self._fail)
        runtime.libc.memcpy(copy, tensor.data, tensor.bytes)
        return copy


def _is_overlapping(source: TfLiteTensor, output: TfLiteTensor) -> Value:
    """Return whether the input `source` is in a caller's buffer that overlaps `output`.

    An overlap in the host's arena does not count, since that reuses only the memory of dead tensors.
    """
    source_start, output_start = source.data.address, output.data.address
    overlaps = (source_start < output_start + output.bytes) & (output_start < source_start + source.bytes)
    return source.allocation.equals(CUSTOM) & overlaps
