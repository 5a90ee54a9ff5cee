"""Imported buffers for a signature runner, which otherwise copies every input and output at each call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...graph.tensor import Array, DType, Shape
from ...runtime.buffers import MemoryImportError
from ...runtime.memory import allocate
from ...runtime.process.signal_safety import call_on_exit
from ..host import abi
from ..host.identity import get_tensor_table
from ..host.interpreters import get_runner_io, get_runner_native_interpreter, get_runner_subgraph_index
from .host_tensors import HostTensors
from .import_table import ImportTable
from .imported_buffer import ImportRequest


class _CachedBindings(NamedTuple):
    """The tensors of a call in which every buffer could be bound, with their buffers' addresses and their sizes."""

    indices: Array
    addresses: Array
    sizes: bytes


class RunnerImports(ImportTable):
    """The buffers of the signature `runner`. Other runners share its subgraph, so they are bound only during a call."""

    def __init__(self, runner: Any) -> None:
        self._io = get_runner_io(runner)
        native = get_runner_native_interpreter(runner)
        subgraph_index = get_runner_subgraph_index(runner)
        native.AllocateTensors(subgraph_index)
        tensors = HostTensors(native, set(self._io.inputs.values()), (subgraph_index,))
        super().__init__(tensors, {index for _, index in self._io.outputs})
        self._views: dict[int, Array] = {}
        """The user's memory in the shape of its tensor, by tensor index."""
        self._cached_bindings: _CachedBindings | None = None
        """A language model has a hundred imports, so a call that is like the last one does not check them again."""

    def update(self, indices: list[int], request: ImportRequest) -> None:
        super().update(indices, request)
        self._cached_bindings, self._views = None, {}

    def call(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run the signature on `inputs`, which may omit imported ones. An imported output is a view of its buffer."""
        native, subgraph_arguments = self.tensors.native, self.tensors.subgraph_arguments
        input_indices = self._io.inputs
        if unknown_names := inputs.keys() - input_indices.keys():
            raise ValueError(f"the signature has no input '{min(unknown_names)}'")
        values = {input_indices[name]: value for name, value in inputs.items()}
        resized_indices = [index for index, value in values.items() if value.shape != self.tensors.get_shape(index)]
        for index in resized_indices:
            native.ResizeInputTensor(index, np.array(values[index].shape, np.int32), False, *subgraph_arguments)
        self._allocate(has_resized=bool(resized_indices))
        views = self._views
        for name, index in input_indices.items():
            if index not in values and index not in views:
                raise ValueError(f"input '{name}' is neither given nor imported")
        for index, value in values.items():
            view = views.get(index)
            if view is None:
                native.SetTensor(index, value, *subgraph_arguments)
            elif value is not view and value.__array_interface__ != view.__array_interface__:
                np.copyto(view, value, casting="equiv")
        self.invoke()
        views = self._views
        return {
            name: views[index] if index in views else native.GetTensor(index, *subgraph_arguments)
            for name, index in self._io.outputs
        }

    def _allocate(self, has_resized: bool) -> None:
        """Call the host's `AllocateTensors`, and validate the buffers unless the cached bindings still apply."""
        tensors, bindings = self.tensors, self._cached_bindings
        tensors.native.AllocateTensors(*tensors.subgraph_arguments)
        may_reuse = not has_resized and tensors.is_one_partition
        if bindings and may_reuse and self._read_sizes(bindings.indices) == bindings.sizes:
            return
        self._cached_bindings = None
        tensors.record_allocation()
        self._require_no_conflict(self._refresh_shapes())
        self._views = {index: self._create_user_view(index) for index in tensors.inputs & self._buffers.keys()}

    def _run_subgraph(self) -> None:
        if self._cached_bindings:
            return self._run_with_bindings(self._cached_bindings)
        buffers = self._buffers
        with call_on_exit(self._unbind_all):
            super()._run_subgraph()
            if buffers and all(self.tensors.is_bound(index, buffer) for index, buffer in buffers.items()):
                indices = np.array(list(buffers))
                addresses = np.array([buffer.address for buffer in buffers.values()])
                self._cached_bindings = _CachedBindings(indices, addresses, self._read_sizes(indices))
        self._views = {index: self._create_user_view(index) for index in buffers}

    def _run_with_bindings(self, bindings: _CachedBindings) -> None:
        table = get_tensor_table(self.tensors.context)
        addresses, allocation_types, indices = table["data"], table["allocation"], bindings.indices
        host_addresses = addresses[indices]
        try:
            addresses[indices] = bindings.addresses
            allocation_types[indices] = abi.CUSTOM
            self.tensors.native.Invoke(*self.tensors.subgraph_arguments)
        finally:
            addresses[indices] = host_addresses
            allocation_types[indices] = abi.ARENA

    def _read_sizes(self, indices: Array) -> bytes:
        sizes: Array = get_tensor_table(self.tensors.context)["bytes"][indices]
        return sizes.tobytes()

    def _unbind_all(self) -> None:
        for index, buffer in self._buffers.items():
            self.tensors.unbind(index, buffer)

    def _create_user_view(self, index: int) -> Array:
        buffer = self._buffers[index]
        view = buffer.create_view(self.tensors.get_shape(index))
        return buffer.staging.to_user_view(view) if buffer.staging else view


class _ImportingRunner:
    """A mixin that routes the calls of a signature runner through its imports."""

    neonlite_imports: RunnerImports

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        """Run the signature on `inputs`, which may omit imported ones. An imported output is a view of its buffer."""
        return self.neonlite_imports.call(inputs)


@cache
def _create_importing_class(runner_class: type) -> type:
    return type(runner_class.__name__, (_ImportingRunner, runner_class), {})


def import_into_runner(runner: Any, tensor: str | int, request: ImportRequest) -> None:
    """Import the memory of `request` for `tensor`: an index, or a name, which selects both an input and an output."""
    inputs, outputs = get_runner_io(runner)
    indices = dict.fromkeys(index for name, index in (*inputs.items(), *outputs) if tensor in (name, index))
    if not indices:
        raise MemoryImportError(f"the signature has no input or output {tensor!r}")
    if not isinstance(runner, _ImportingRunner):
        runner.neonlite_imports = RunnerImports(runner)
        runner.__class__ = _create_importing_class(runner.__class__)
    runner.neonlite_imports.update(list(indices), request)


class RunnerInputBuffer:
    """Memory that holds a runner's input between calls. All its users share one instance, so the last write wins."""

    def __init__(self, index: int, shape: Shape, dtype: DType) -> None:
        self._index = index
        self._array = allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        self._address = self._array.ctypes.data

    @classmethod
    def from_runner(cls, runner: Any, index: int, shape: Shape, dtype: DType) -> RunnerInputBuffer:
        """Return the shared buffer for tensor `index` of `runner` at that `shape`."""
        buffers: dict[tuple[int, Shape], RunnerInputBuffer] = vars(runner).setdefault("neonlite_input_buffers", {})
        if (index, shape) not in buffers:
            buffers[index, shape] = cls(index, shape, dtype)
        return buffers[index, shape]

    def get_array(self, runner: Any) -> Array:
        """Return the array that `runner` reads. It is imported again if `import_memory` has replaced it."""
        if isinstance(runner, _ImportingRunner):
            shape = runner.neonlite_imports.tensors.get_shape(self._index)
            if shape != self._array.shape:
                raise ValueError(f"the input has been resized to {shape}; make a new FrameInput for that")
            if runner.neonlite_imports.is_imported(self._index, self._address):
                return self._array
        import_into_runner(runner, self._index, ImportRequest(self._array))
        return self._array
