"""The error for input shapes that a claimed partition cannot be compiled for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...graph.tensor import UnsupportedError
from ...runtime.executable import CompiledProgram

if TYPE_CHECKING:
    from ...converter.conversion import UnsupportedNodeError
    from ...graph.sizes import Symbols


class UnsupportedShapeError(UnsupportedError):
    """The node of `cause` cannot be converted for the current shapes. `symbols` is None for a static conversion."""

    def __init__(self, cause: UnsupportedNodeError, symbols: Symbols | None) -> None:
        super().__init__(str(cause))
        self.node_index = cause.node.index
        self.is_shape_mismatch = cause.is_shape_mismatch
        self.needs_host = cause.needs_host
        self.symbols = symbols
        self.guards: CompiledProgram | None = None
        """A program without kernels, whose guards accept the other shapes that fail in the same way."""

    def __reduce__(self) -> tuple[type[UnsupportedError], tuple[str]]:
        return UnsupportedError, (str(self),)
