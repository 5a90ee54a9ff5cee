"""Views the objects that users import as arrays, and compares their shapes with a tensor's."""

from __future__ import annotations

import ctypes
import enum
import mmap
import sys
from itertools import dropwhile
from typing import Any

import numpy as np

from ..graph.tensor import U8, Array, DType, Shape


class MemoryImportError(ValueError):
    """The memory is not compatible with its tensor. An import that raises this error has changed nothing."""


class Source(enum.Flag):
    """The kinds of memory that a handle may import."""

    NONE = 0
    NUMPY = enum.auto()
    BUFFER = enum.auto()
    """Any other object with the buffer protocol, such as a `bytearray`."""
    MMAP = enum.auto()
    SHARED_MEMORY = enum.auto()
    DLPACK = enum.auto()
    ADDRESS = enum.auto()
    ANY = NUMPY | BUFFER | MMAP | SHARED_MEMORY | DLPACK | ADDRESS


def as_array(source: Any, size: int | None = None) -> tuple[Source, Array]:
    """Return the kind of `source`, and a view of it that keeps it alive. An address needs a `size` in bytes."""
    try:
        if isinstance(source, np.ndarray):
            return Source.NUMPY, source
        if isinstance(source, int):
            if source <= 0 or size is None:
                raise MemoryImportError(
                    f"an address must be positive, and must come with a size; got address {source} and size {size}"
                )
            return Source.ADDRESS, np.asarray((ctypes.c_uint8 * size).from_address(source))
        # Importing this module would import `signal`, which one of the program's own modules may shadow.
        shared_memory = sys.modules.get("multiprocessing.shared_memory")
        if shared_memory and isinstance(source, shared_memory.SharedMemory):
            return Source.SHARED_MEMORY, np.asarray(_OwningView(source, np.frombuffer(source.buf or b"", U8)))
        if hasattr(source, "__dlpack__"):
            return Source.DLPACK, np.from_dlpack(source)
        kind = Source.MMAP if isinstance(source, mmap.mmap) else Source.BUFFER
        return kind, np.asarray(memoryview(source))
    except MemoryImportError:
        raise
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise MemoryImportError(f"a {type(source).__name__} does not give access to its memory: {error}") from None


def get_declared_shape(array: Array, dtype: DType) -> Shape | None:
    """Return the shape of `array` with its last axis counted in elements of `dtype`, or None if `array` is flat."""
    if array.ndim < 2:
        return None
    *outer_extents, last_extent = array.shape
    return (*outer_extents, last_extent * array.itemsize // dtype.itemsize)


def is_same_squeezed_shape(first: Shape, second: Shape) -> bool:
    """Return whether the shapes `first` and `second` are equal without their axes of extent 1."""
    return [extent for extent in first if extent != 1] == [extent for extent in second if extent != 1]


def is_leading_slice(slice_shape: Shape, array_shape: Shape) -> bool:
    """Return whether the slice of `slice_shape` at the origin of a dense array of `array_shape` is contiguous."""
    if 0 in slice_shape or is_same_squeezed_shape(slice_shape, array_shape):
        return True
    row_count, *row_shape = tuple(dropwhile(lambda extent: extent == 1, slice_shape)) or (1,)
    array_row_count, *array_row_shape = (1, *array_shape)[-1 - len(row_shape) :]
    return row_count <= array_row_count and row_shape == array_row_shape


class _OwningView:
    """Exposes `array` to numpy, and keeps alive the `owner` whose destructor would unmap it."""

    def __init__(self, owner: object, array: Array) -> None:
        self.array = array  # Attributes are released in order, and the array must be released first.
        self.owner = owner
        self.__array_interface__ = array.__array_interface__
