"""Points the host's tensors at imported buffers, where that is safe.

Hosts have no Python API for this, so the buffer's address is stored directly in the host's `Tensor`. The host
overwrites it whenever it allocates, which is what keeps a resize from overrunning the buffer.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...graph.tensor import DType, Shape
from ...runtime.process.libc import get_address
from ..execution.partition import Partition, get_live_partitions
from ..host import abi
from ..host.abi import ffi
from .imported_buffer import ImportedBuffer

HOST_ALIGNMENT = 16
"""The alignment that the host's kernels assume. Any node may fall back to them, even a delegated one."""
XNNPACK_OVERREAD_BYTES = 16
"""How far XNNPACK may read past the end of a tensor."""


class HostTensors:
    """The tensors of one subgraph of the native interpreter `native`, whose input tensors are `inputs`.

    `subgraph_arguments` is appended to native calls: it has a signature runner's subgraph index, or else is empty.
    """

    def __init__(self, native: Any, inputs: set[int], subgraph_arguments: tuple[int, ...]) -> None:
        self.native = native
        self.inputs = inputs
        self.subgraph_arguments = subgraph_arguments
        self.context: Any = None
        """The host's context, which is known only through `partition`. Without it, buffers are always copied."""
        self.partition: Partition | None = None
        # For a scalar, the host's `tensor` returns a copy, whose address identifies nothing.
        index = next((index for index in inputs if min(self.get_shape(index), default=0) > 0), None)
        if index is not None and (partition := find_partition(native, index, *subgraph_arguments)):
            self.context = partition.context
            self.partition = partition
        self.record_allocation()

    @property
    def is_one_partition(self) -> bool:
        return self.partition is not None and self.partition.is_whole_subgraph

    @property
    def may_be_dynamic(self) -> bool:
        """Whether a run may resize the outputs. That has to be assumed if there is no context."""
        return self._has_dynamic_tensors or not self.context

    @property
    def are_output_shapes_provisional(self) -> bool:
        """Whether the next allocation or run may resize the outputs."""
        return self.may_be_dynamic or self._get_input_shapes() != self._allocated_input_shapes

    def record_allocation(self) -> None:
        """Record the state of the tensors, which the host has just allocated."""
        tensors = self.context.tensors[0 : self.context.tensor_count] if self.context else ()
        self._has_dynamic_tensors = any(tensor.allocation == abi.DYNAMIC for tensor in tensors)
        self._allocated_input_shapes = self._get_input_shapes()

    def get_shape(self, index: int) -> Shape:
        if self.context:
            return abi.read_ints(self.context.tensors[index].dims)
        return tuple(self._query_tensor(self.native.TensorSize, index).tolist())

    def get_dtype(self, index: int) -> DType:
        dtype: DType = np.dtype(self._query_tensor(self.native.TensorType, index))
        return dtype

    def try_bind(self, index: int, buffer: ImportedBuffer, is_invoking: bool) -> bool:
        """Point tensor `index` at `buffer` if that is safe, and return whether it points there.

        A read-only `buffer` is bound only while `is_invoking`, since `set_tensor` would write to it.
        """
        # Only within one program is it known when an input has been read for the last time. Between nodes, a graph with
        # dynamic tensors may also reallocate its arena, which would leave `host_address` dangling.
        if (buffer.aliases_input or self._has_dynamic_tensors) and not self.is_one_partition:
            self.unbind(index, buffer)
            return False
        if self.is_bound(index, buffer):
            return True
        if not self.partition or not (is_invoking or buffer.memory.flags.writeable) or buffer.address % HOST_ALIGNMENT:
            return False
        if buffer.is_output and self._has_dynamic_tensors:  # The host may move it after it has been written.
            return False
        tensor = self.context.tensors[index]
        if tensor.allocation != abi.ARENA or not tensor.data or not 0 < tensor.bytes <= len(buffer.memory):
            return False
        bytes_to_page_end = -(buffer.address + tensor.bytes) % mmap.PAGESIZE
        readable_padding = max(len(buffer.memory) - tensor.bytes, bytes_to_page_end)
        if index in self.partition.result.host_tensors and readable_padding < XNNPACK_OVERREAD_BYTES:
            return False
        buffer.host_address, tensor.data = get_address(tensor.data), ffi.cast("char *", buffer.address)
        return True

    def is_bound(self, index: int, buffer: ImportedBuffer) -> bool:
        return bool(self.context) and get_address(self.context.tensors[index].data) == buffer.address

    def unbind(self, index: int, buffer: ImportedBuffer) -> None:
        """Point tensor `index` back into the host's arena, if it points at `buffer`."""
        if self.is_bound(index, buffer):
            self.context.tensors[index].data = ffi.cast("char *", buffer.host_address)

    def set_allocation_type(self, indices: Iterable[int], allocation_type: int) -> None:
        for index in indices:
            self.context.tensors[index].allocation = allocation_type

    def _get_input_shapes(self) -> list[Shape]:
        return [self.get_shape(index) for index in self.inputs]

    def _query_tensor(self, getter: Callable[..., Any], index: int) -> Any:
        """Call `getter` for tensor `index`. Newer hosts require the subgraph's index, and older ones reject it."""
        try:
            return getter(index, *(self.subgraph_arguments or [0]))
        except TypeError:
            return getter(index)


def find_partition(native: Any, index: int, *subgraph_arguments: int) -> Partition | None:
    """Return any live partition in a subgraph of `native`, which is recognized by the address of its tensor `index`."""
    subgraph_index = subgraph_arguments[0] if subgraph_arguments else 0
    # If `native` is an `InterpreterProxy`, the tensor may be in a buffer that other interpreters import too.
    if subgraph_index == 0 and (imports := getattr(native, "imports", None)):
        tensors: HostTensors = imports.tensors
        return tensors.partition
    address = native.tensor(native, index, *subgraph_arguments).ctypes.data
    matches = [
        partition
        for partition in reversed(get_live_partitions())
        # The input of an IF's or WHILE's body may alias its parent's tensor, at the same index.
        if partition.subgraph.index in (subgraph_index, None)
        and index < partition.context.tensor_count
        and get_address(partition.context.tensors[index].data) == address
    ]
    # Early hosts do not number their subgraphs. The largest context has every index that the others have.
    return max(matches, key=lambda partition: partition.context.tensor_count, default=None)
