"""One buffer that the user has imported, and the checks that buffers fit their tensors and do not overlap."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from ...graph.tensor import Array, DType, Shape
from ...runtime.buffers import is_leading_slice
from .staging import StagingBuffer


class ImportRequest(NamedTuple):
    """The arguments of `import_memory` that describe the memory. A `buffer` of None ends an import."""

    buffer: Any
    offset: int = 0
    size: int | None = None
    dma_buf: Any = None


@dataclass
class ImportedBuffer:
    """The memory that one tensor imports."""

    memory: Array
    """All the bytes from the tensor's first element to the end of the buffer."""
    address: int
    dtype: DType
    shape: Shape | None
    """The shape that it was imported with, or None for a flat buffer, which accepts any shape."""
    is_output: bool
    dma_buf: Any
    staging: StagingBuffer | None
    """The dense copy that `memory` refers to, if the user's array is not contiguous."""
    host_address: int = 0
    """The tensor's address in the host's arena, saved while the tensor points to `address`."""
    aliases_input: bool = False
    """Whether it is an output that has the same address as an imported input."""

    def count_bytes(self, shape: Shape) -> int:
        """Return the size of the tensor if it has that `shape`."""
        return math.prod(shape) * self.dtype.itemsize

    def create_view(self, shape: Shape) -> Array:
        """Return the start of `memory` as an array of `shape`."""
        return np.ndarray(shape, self.dtype, self.memory)


def has_write_overlap(first: ImportedBuffer, first_shape: Shape, second: ImportedBuffer, second_shape: Shape) -> bool:
    """Return whether, at these shapes, one of the tensors would overwrite the other. An in-place update is allowed."""
    first_bytes = first.memory[: first.count_bytes(first_shape)]
    second_bytes = second.memory[: second.count_bytes(second_shape)]
    is_same_range = first.address == second.address and len(first_bytes) == len(second_bytes)
    if is_same_range and first.is_output != second.is_output:
        return False
    return (first.is_output or second.is_output) and np.may_share_memory(first_bytes, second_bytes)


def describe_conflict(buffers: Mapping[int, ImportedBuffer], shapes: Mapping[int, Shape]) -> str:
    """Return why `buffers` cannot hold tensors of `shapes`, or an empty string. Both are keyed by tensor index."""
    for index, shape in shapes.items():
        imported_shape = buffers[index].shape
        if imported_shape is not None and not is_leading_slice(shape, imported_shape):
            return (
                f"tensor {index} now has shape {shape}, but its array was imported with shape {imported_shape}; "
                "import an array of the new shape, or a flat one"
            )
    for first, second in combinations(shapes, 2):
        if has_write_overlap(buffers[first], shapes[first], buffers[second], shapes[second]):
            return (
                f"at their present shapes, the memory of tensor {first} overlaps that of tensor {second}, "
                "and one of them is an output; import them further apart"
            )
    return ""
