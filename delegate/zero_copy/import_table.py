"""The buffers that one subgraph imports, and the invoke that uses them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from ...graph.tensor import Encoding, Shape
from ...runtime.buffers import MemoryImportError, as_array, get_declared_shape, is_same_squeezed_shape
from ...runtime.dma_buf import READ, WRITE, sync_cpu_access
from ...runtime.handles import TensorHandle
from ...runtime.process.signal_safety import call_on_exit
from ..host import abi
from .host_tensors import HostTensors
from .imported_buffer import ImportedBuffer, ImportRequest, describe_conflict, has_write_overlap
from .staging import StagingBuffer

log = logging.getLogger("neonlite")


class ImportTable:
    """The buffers of the inputs of `tensors` and of `outputs`. Subclasses decide how long tensors stay bound."""

    def __init__(self, tensors: HostTensors, outputs: set[int]) -> None:
        self.tensors = tensors
        self._outputs = outputs
        self._buffers: dict[int, ImportedBuffer] = {}
        self._synchronized_buffers: list[ImportedBuffer] = []
        """The buffers that need a dma-buf ioctl or a staging copy at each invoke."""
        self._validated_shapes: Mapping[int, Shape] = {}

    def update(self, indices: list[int], request: ImportRequest) -> None:
        """Import the memory of `request` for each tensor in `indices`, replacing any previous buffer."""
        if invalid_indices := set(indices) - self.tensors.inputs - self._outputs:
            raise MemoryImportError(f"tensor {invalid_indices.pop()} is not an input or output of the interpreter")
        new_buffers = {}
        if request.buffer is not None:
            new_buffers = {index: self._create_buffer(index, request, indices) for index in indices}
        for index in self._buffers.keys() & indices:
            self._remove_buffer(index)
        self._buffers.update(new_buffers)
        self._validated_shapes = {}
        buffers = self._buffers.values()
        self._synchronized_buffers = [buffer for buffer in buffers if buffer.staging or buffer.dma_buf is not None]
        input_addresses = {buffer.address for buffer in buffers if not buffer.is_output}
        for buffer in buffers:
            buffer.aliases_input = buffer.is_output and buffer.address in input_addresses

    def is_imported(self, index: int, address: int) -> bool:
        """Return whether tensor `index` currently imports the buffer that starts at `address`."""
        return index in self._buffers and self._buffers[index].address == address

    def invoke(self) -> None:
        """Run the subgraph, with the dma-buf synchronization and the staging copies that its buffers need."""
        if not self._synchronized_buffers:
            return self._run_subgraph()
        with ExitStack() as stack:
            for buffer in self._synchronized_buffers:
                if buffer.dma_buf is not None:
                    stack.enter_context(sync_cpu_access(buffer.dma_buf, WRITE if buffer.is_output else READ))
                if buffer.staging and not buffer.is_output:
                    buffer.staging.gather()
            self._run_subgraph()
            for buffer in self._synchronized_buffers:
                if buffer.staging and buffer.is_output:
                    buffer.staging.scatter()

    def _run_subgraph(self) -> None:
        """Bind each buffer that can be bound, copy the others, and call the host's `Invoke`."""
        tensors = self.tensors
        shapes = self._refresh_shapes()
        if shapes != self._validated_shapes:
            self._require_no_conflict(shapes)
            self._validated_shapes = shapes
        bound_inputs = []
        for index, buffer in self._buffers.items():
            is_bound = tensors.try_bind(index, buffer, is_invoking=True)
            if buffer.is_output:
                continue
            if is_bound:
                bound_inputs.append(index)
            else:
                tensors.native.SetTensor(index, buffer.create_view(shapes[index]), *tensors.subgraph_arguments)

        def restore_inputs() -> None:
            tensors.set_allocation_type(bound_inputs, abi.ARENA)
            for index, buffer in self._buffers.items():
                if not buffer.memory.flags.writeable:  # `set_tensor` must not write to it.
                    tensors.unbind(index, buffer)

        with call_on_exit(restore_inputs):
            # A graph with dynamic tensors allocates again during the run, and would move an ARENA input back.
            tensors.set_allocation_type(bound_inputs, abi.CUSTOM)
            tensors.native.Invoke(*tensors.subgraph_arguments)
        unbound_outputs = [
            index for index, buffer in self._buffers.items() if buffer.is_output and not tensors.is_bound(index, buffer)
        ]
        if unbound_outputs:
            self._copy_outputs(unbound_outputs)

    def _copy_outputs(self, indices: list[int]) -> None:
        native, subgraph_arguments = self.tensors.native, self.tensors.subgraph_arguments
        shapes = {index: self.tensors.get_shape(index) for index in self._buffers}
        self._require_no_conflict(shapes)
        for index in indices:
            buffer = self._buffers[index]
            size = buffer.count_bytes(shapes[index])
            if size > len(buffer.memory):
                raise MemoryImportError(f"the memory is too small: {len(buffer.memory)} bytes for an output of {size}")
            if size:
                buffer.create_view(shapes[index])[...] = native.tensor(native, index, *subgraph_arguments)

    def _create_buffer(self, index: int, request: ImportRequest, replaced_indices: list[int]) -> ImportedBuffer:
        """Validate `request` for tensor `index`, against all buffers but those of `replaced_indices`."""
        source = np.asarray(request.buffer) if isinstance(request.buffer, TensorHandle) else request.buffer
        _, array = as_array(source, request.size)
        dtype = self.tensors.get_dtype(index)
        shape = self.tensors.get_shape(index)
        declared_shape = get_declared_shape(array, dtype)
        is_output = index not in self.tensors.inputs
        are_outputs_provisional = self.tensors.are_output_shapes_provisional
        if is_output and are_outputs_provisional and declared_shape is not None:
            shape = declared_shape  # `invoke` compares it with the output's final shape.

        staging = None
        matches_tensor = array.dtype == dtype and is_same_squeezed_shape(array.shape, shape) and not request.offset
        if matches_tensor and not array.flags.c_contiguous:
            if is_output and not array.flags.writeable:
                raise MemoryImportError(f"the memory is read-only, and tensor {index} is an output")
            partition = self.tensors.partition
            staging = StagingBuffer(array, partition.settings if partition else None)
            array = staging.dense
        handle = TensorHandle.from_encoding(shape, Encoding(dtype))
        handle.is_output = is_output
        handle.import_memory(array, offset=request.offset)
        fixed_shape = None if declared_shape is None else shape
        buffer = ImportedBuffer(handle.memory, handle.address, dtype, fixed_shape, is_output, request.dma_buf, staging)

        for other_index, other in self._buffers.items():
            if other_index in replaced_indices:
                continue
            if are_outputs_provisional and other.address == buffer.address and other.is_output != is_output:
                continue  # `invoke` checks that the input and the output have the same size.
            if has_write_overlap(buffer, shape, other, self.tensors.get_shape(other_index)):
                raise MemoryImportError(
                    f"the memory overlaps that of tensor {other_index}, and one of them is an output"
                )
        return buffer

    def _remove_buffer(self, index: int) -> ImportedBuffer:
        buffer = self._buffers.pop(index)
        self.tensors.unbind(index, buffer)
        self._synchronized_buffers = [other for other in self._synchronized_buffers if other is not buffer]
        return buffer

    def _refresh_shapes(self) -> dict[int, Shape]:
        """Remove the buffers that are now too small. Return the others' shapes, except where a run may resize them."""
        shapes = {}
        for index, buffer in list(self._buffers.items()):
            shape = self.tensors.get_shape(index)
            if buffer.count_bytes(shape) > len(buffer.memory):
                log.warning(
                    "tensor %d has outgrown its imported buffer, and uses the interpreter's memory again", index
                )
                self._remove_buffer(index)
            elif not buffer.is_output or not self.tensors.may_be_dynamic:
                shapes[index] = shape
        return shapes

    def _require_no_conflict(self, shapes: Mapping[int, Shape]) -> None:
        if conflict := describe_conflict(self._buffers, shapes):
            raise MemoryImportError(conflict)
