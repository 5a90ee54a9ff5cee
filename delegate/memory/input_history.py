"""Preserves the inputs of the last invoke under `neonlite exec`, while the program writes the next ones.

`native.input_recording` copies small inputs at each invoke. For a large subgraph input it stores only the address,
and the contents are preserved here when the program is about to write to that tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import numpy as np

from ...graph.tensor import I64, Array
from ...runtime.memory import ALIGNMENT, allocate, view_bytes
from ...runtime.process.libc import get_address
from ..host.abi import CONSTANT, ffi, read_ints
from ..native.records import NO_SOURCE, UNWATCHED, RecordedInput, RecordingRecord
from .workspace import GrowableBuffers


class InputHistory:
    """The contents that the large inputs of one subgraph had at its last invoke.

    Each input has the host's buffer and a spare one. Those contents are in one of the two.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self.sources = np.zeros(context.tensor_count, I64)
        """By tensor index, the address of those contents; or `NO_SOURCE`; or `UNWATCHED` if it is not an input."""
        self._spare_buffers: dict[int, tuple[Array, int]] = {}
        """By tensor index, the spare buffer and its address."""
        self.is_one_partition: Callable[[], bool] = lambda: False
        """Returns whether the whole subgraph is currently one partition."""
        self._host_addresses: dict[int, int] = {}
        self._views: list[tuple[int, ref[Array]]] = []

    def watch_inputs(self, indices: Iterable[int]) -> None:
        """Watch the tensors in `indices`. The caller must from now on report each write to one before it happens."""
        for index in indices:
            if self.sources[index] == UNWATCHED:
                self.sources[index] = NO_SOURCE

    def discard_inputs(self, indices: Array) -> None:
        """Watch the tensors in `indices` without preserving them, since an invoke directly follows their write."""
        self.sources[indices] = NO_SOURCE

    def has_source(self, index: int) -> bool:
        """Return whether the contents of input `index` at the last invoke are still available."""
        return 0 <= index < len(self.sources) and self.sources.item(index) not in (UNWATCHED, NO_SOURCE)

    def view_constant(self, index: int) -> Array | None:
        """Return the memory of tensor `index`, or None unless it is a constant."""
        if not 0 <= index < len(self.sources) or (tensor := self._context.tensors[index]).allocation != CONSTANT:
            return None
        return view_bytes(get_address(tensor.data), tensor.bytes)

    def has_shape(self, index: int, shape: Any) -> bool:
        return 0 <= index < len(self.sources) and np.array_equal(read_ints(self._context.tensors[index].dims), shape)

    def overwrite_input(self, index: int, write: Callable[[], Any]) -> Any:
        """Preserve input `index`, and call `write`, which either overwrites the whole tensor or raises an exception.

        If one partition is the whole subgraph, the tensor switches to its other buffer, so that nothing is copied.
        Otherwise the host could reset the tensor's address in the middle of an invoke.
        """
        tensor = self._context.tensors[index]
        address = get_address(tensor.data)
        if address != self.sources.item(index):
            return write()
        if not self.is_one_partition():
            self.copy_input(index)
            return write()
        if self._is_spare(index, address):
            other_address = self._host_addresses[index]
        else:
            other_address = self._reserve_spare(index, tensor.bytes)
            self._host_addresses[index] = address
        previous_data = ffi.cast("char *", address)
        try:
            tensor.data = ffi.cast("char *", other_address)
            return write()
        except BaseException:
            tensor.data = previous_data
            raise

    def copy_input(self, index: int) -> None:
        """Preserve input `index` in its spare buffer, and leave its current contents in the host's buffer."""
        if not self.has_source(index):
            return
        tensor = self._context.tensors[index]
        address = get_address(tensor.data)
        source = self.sources.item(index)
        size = tensor.bytes
        if self._is_spare(index, address):
            host_address = self._host_addresses[index]
            host_bytes, spare_bytes = view_bytes(host_address, size), view_bytes(address, size)
            if source == host_address:
                host_bytes[:], spare_bytes[:] = spare_bytes, host_bytes.copy()
            else:
                host_bytes[:] = spare_bytes
            tensor.data, self.sources[index] = ffi.cast("char *", host_address), address
        elif address == source:
            spare_address = self._reserve_spare(index, size)
            view_bytes(spare_address, size)[:] = view_bytes(address, size)
            self.sources[index] = spare_address

    def copy_all_inputs(self) -> None:
        for index in np.flatnonzero(self.sources).tolist():
            self.copy_input(index)

    def add_view(self, index: int, view: Array) -> None:
        """Track a `view` of tensor `index`. A signature runner, unlike `invoke`, runs while the program holds one."""
        if index < len(self.sources) and self.sources.item(index) != UNWATCHED:
            self._views = [(other, reference) for other, reference in self._views if reference() is not None]
            self._views.append((index, ref(view)))

    def copy_viewed_inputs(self) -> None:
        for index, reference in self._views:
            if reference() is not None:
                self.copy_input(index)

    def _is_spare(self, index: int, address: int) -> bool:
        return index in self._spare_buffers and self._spare_buffers[index][1] == address

    def _reserve_spare(self, index: int, size: int) -> int:
        """Return the address of the spare buffer. It is padded, since some host kernels read past a tensor's end."""
        if index not in self._spare_buffers or len(self._spare_buffers[index][0]) < size + ALIGNMENT:
            buffer = allocate(size + ALIGNMENT)
            self._spare_buffers[index] = (buffer, buffer.ctypes.data)
        return self._spare_buffers[index][1]


class InputRecording:
    """The memory in which native code records the tensors `input_indices` of one partition."""

    def __init__(self, history: InputHistory, input_indices: tuple[int, ...]) -> None:
        self._history = history
        self._input_indices = input_indices
        self._inputs = RecordedInput.allocate(len(input_indices))
        self._copies = GrowableBuffers(len(input_indices))
        self.record = RecordingRecord.allocate()
        self.record.sources = history.sources
        self.record.inputs = self._inputs
        self.record.copies = self._copies.first

    def read_inputs(self) -> list[Array] | None:
        """Return a copy of the bytes of each input at the last run, or None if one has been discarded."""
        contents = []
        for position, index in enumerate(self._input_indices):
            recorded_input = self._inputs + position
            is_deferred = recorded_input.read(RecordedInput.is_deferred)
            address = int(self._history.sources[index] if is_deferred else self._copies.pointers[position])
            if address == NO_SOURCE:
                return None
            contents.append(view_bytes(address, recorded_input.read(RecordedInput.size_bytes)).copy())
        return contents
