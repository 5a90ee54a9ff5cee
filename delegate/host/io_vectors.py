"""Finds a subgraph's inputs and outputs, in order, which the host's C interface does not provide.

The private C++ object that contains a context stores them shortly after it, in two adjacent `std::vector<int>`. They
are recognized by their lengths and contents, and each pointer is checked before it is followed. If a host has no such
vectors, its control flow is not delegated.
"""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from ...runtime.process.libc import get_address
from ...runtime.process.memory_map import MemoryMap
from .abi import CONSTANT, ffi

_SEARCH_WORDS = 64
_VECTOR_WORDS = 3
"""A vector is the addresses of its first element, of its end, and of the end of its capacity.

In libc++'s size-based layout, which LiteRT-LM has, the last two are the length and the capacity, in elements.
"""

Indices = tuple[int, ...]


class IOVectorLocator:
    """Searches for the vectors, and remembers their offset for each host library."""

    def __init__(self) -> None:
        self._word_offsets: dict[int, int] = {}
        """The offset from the end of a context, by the address of the library's `GetExecutionPlan`."""

    def find_io(
        self, context: Any, input_count: int, output_count: int, produced_tensors: Set[int]
    ) -> tuple[Indices, Indices] | None:
        """Return the input and output tensors of `context`, or None. Its nodes write to `produced_tensors`."""
        if not input_count and not output_count:
            return (), ()
        words = ffi.cast("uintptr_t *", context + 1)
        library = get_address(context.GetExecutionPlan)
        memory_map = None if library in self._word_offsets else MemoryMap()
        offsets = range(_SEARCH_WORDS) if memory_map else [self._word_offsets[library]]
        for offset in offsets:
            inputs = _read_vector(words + offset, input_count, memory_map)
            outputs = _read_vector(words + offset + _VECTOR_WORDS, output_count, memory_map)
            if inputs is not None and outputs is not None and _is_valid_io(context, inputs, outputs, produced_tensors):
                if inputs and outputs:  # An empty vector could have matched by chance.
                    self._word_offsets[library] = offset
                return inputs, outputs
        return None


IO_VECTOR_LOCATOR = IOVectorLocator()


def _read_vector(vector: Any, length: int, memory_map: MemoryMap | None) -> Indices | None:
    """Return the elements at `vector` if it has that `length`. With a `memory_map`, they must also be readable."""
    start, end, capacity_end = vector[0:_VECTOR_WORDS]
    is_pointer_based = end - start == 4 * length and end <= capacity_end
    is_size_based = end == length <= capacity_end < start
    if not (is_pointer_based or is_size_based):
        return None
    if memory_map and length and not memory_map.can_read(start, 4 * length):
        return None
    return tuple(ffi.cast("int *", start)[0:length])


def _is_valid_io(context: Any, inputs: Indices, outputs: Indices, produced_tensors: Set[int]) -> bool:
    if not all(-1 <= index < context.tensor_count for index in (*inputs, *outputs)):  # An unused input is -1.
        return False
    if -1 in outputs or not produced_tensors.isdisjoint(inputs):
        return False
    other_outputs = set(outputs).difference(produced_tensors, inputs)
    return all(context.tensors[index].allocation == CONSTANT for index in other_outputs)
