"""Imported buffers for an `Interpreter`, whose tensors stay bound between invokes.

The host resets a tensor's address whenever it allocates. So the native object inside that one interpreter is wrapped in
a proxy, which binds the buffers again when it allocates and invokes.
"""

from __future__ import annotations

from typing import Any

from ...graph.tensor import Array
from ..host.interpreters import get_native_interpreter, has_tensor_views, set_native_interpreter
from .host_tensors import HostTensors
from .import_table import ImportTable
from .imported_buffer import ImportedBuffer, ImportRequest, describe_conflict


class InterpreterImports(ImportTable):
    """The buffers of the main subgraph of the native interpreter `native`."""

    def __init__(self, native: Any) -> None:
        tensors = HostTensors(native, set(native.InputIndices().tolist()), ())
        super().__init__(tensors, set(native.OutputIndices().tolist()))
        self.retired_memory: dict[tuple[int, int], Array] = {}
        """Memory that is no longer imported, but that a `tensor()` view may point into; by address and size."""

    def update(self, indices: list[int], request: ImportRequest) -> None:
        super().update(indices, request)
        for index in self._buffers.keys() & indices:
            self.tensors.try_bind(index, self._buffers[index], is_invoking=False)

    def allocate(self) -> None:
        """Call the host's `AllocateTensors`, and bind the buffers again."""
        self.retired_memory.clear()
        self.tensors.native.AllocateTensors()
        self.tensors.record_allocation()
        # After a conflict `invoke` raises, unless other buffers are imported first.
        if not describe_conflict(self._buffers, self._refresh_shapes()):
            for index, buffer in self._buffers.items():
                self.tensors.try_bind(index, buffer, is_invoking=False)

    def _run_subgraph(self) -> None:
        self.retired_memory.clear()
        super()._run_subgraph()

    def _remove_buffer(self, index: int) -> ImportedBuffer:
        buffer = super()._remove_buffer(index)
        self.retired_memory.setdefault((buffer.address, len(buffer.memory)), buffer.memory)
        return buffer


class InterpreterProxy:
    """Replaces the host's native interpreter. Every `tensor()` view references it, and so keeps the buffers alive.

    The host counts such references, and refuses to run while there are any. The methods delete `self`, so that a
    traceback does not count as a view. Only signature runners pass `subgraph_arguments`.
    """

    def __init__(self, imports: InterpreterImports) -> None:
        self.imports = imports
        self._native = imports.tensors.native

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def AllocateTensors(self, *subgraph_arguments: int) -> Any:
        try:
            return self._native.AllocateTensors(*subgraph_arguments) if subgraph_arguments else self.imports.allocate()
        finally:
            del self

    def Invoke(self, *subgraph_arguments: int) -> Any:
        try:
            return self._native.Invoke(*subgraph_arguments) if subgraph_arguments else self.imports.invoke()
        finally:
            del self


def import_into_interpreter(interpreter: Any, index: int, request: ImportRequest) -> None:
    """Import the memory of `request` for tensor `index` of `interpreter`."""
    # No local variable may reference the proxy, since it would count as a view.
    if not isinstance(get_native_interpreter(interpreter), InterpreterProxy):
        interpreter.allocate_tensors()
        set_native_interpreter(interpreter, InterpreterProxy(InterpreterImports(get_native_interpreter(interpreter))))
    imports: InterpreterImports = get_native_interpreter(interpreter).imports
    imports.update([index], request)
    if not has_tensor_views(interpreter):
        imports.retired_memory.clear()
