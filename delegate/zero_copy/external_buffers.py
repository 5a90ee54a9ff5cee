"""The public function `import_memory`, which makes a user's buffer an input or output of an interpreter."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ...runtime.buffers import MemoryImportError
from ..host.interpreters import is_signature_runner
from .imported_buffer import ImportRequest
from .interpreter_buffers import import_into_interpreter
from .runner_buffers import import_into_runner


def import_memory(
    interpreter: Any,
    tensor_index: int | str,
    buffer: Any,
    *,
    offset: int = 0,
    size: int | None = None,
    dma_buf: Any = None,
) -> AbstractContextManager[None]:
    """Make every `invoke` of `interpreter` read the input `tensor_index` from `buffer`, or write that output to it.

    `buffer`, `offset` and `size` are as for `TensorHandle.import_memory`. `buffer` may also be a handle, or an array
    of the tensor's shape with any strides. A contiguous buffer is not copied, unless the host's kernels could not use
    it safely. `dma_buf` is the file descriptor that it is mapped from. `interpreter` may also be a signature runner,
    for which `tensor_index` may be a name.

    A `buffer` of None ends the import, as does the end of a `with` block around the call.
    """
    request = ImportRequest(buffer, offset, size, dma_buf)
    if is_signature_runner(interpreter):
        import_into_runner(interpreter, tensor_index, request)
    elif isinstance(tensor_index, str):
        raise MemoryImportError(
            f"tensor_index must be an index, got '{tensor_index}'; only a signature runner's tensors go by name"
        )
    else:
        import_into_interpreter(interpreter, tensor_index, request)
    return _ImportScope(interpreter, tensor_index)


class _ImportScope(AbstractContextManager[None]):
    """Ends an import at the end of a `with` block. Outside a `with` statement it does nothing."""

    def __init__(self, interpreter: Any, tensor_index: int | str) -> None:
        self._interpreter = interpreter
        self._tensor_index = tensor_index

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        import_memory(self._interpreter, self._tensor_index, None)
