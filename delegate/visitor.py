"""Reads a host's graph without claiming any of it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..runtime.process.libc import get_address
from . import callbacks
from .host import abi


class SubgraphVisitor:
    """A delegate that calls `visit` with the `TfLiteContext` of each subgraph, and claims no node.

    A host exposes its nodes only to a delegate that it is applying, so they can be read only during `visit`. An
    exception from `visit` becomes the host's own error. `cache_directory` may hold the delegate's native routines.
    """

    def __init__(self, visit: Callable[[Any], None], cache_directory: Path | None) -> None:
        self._visit = visit
        self._cache_directory = cache_directory
        self._struct = callbacks.create_delegate_struct(self)

    def _get_native_delegate_pointer(self) -> int:
        callbacks.connect(self._struct, self._cache_directory)
        return get_address(self._struct)

    def _prepare_subgraph(self, context: Any) -> int:
        self._visit(context)
        return abi.OK
