"""Relocatable templates of the records that native code reads.

Each record is built by one function, which adds it to a `Template`. The delegate instantiates that template in this
process. The exporter stores it in a library, whose native code instantiates it in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...graph.tensor import I32, I64, U8, Array, round_up
from ...kernels.structs import RECORD_WORD_BYTES, Location, ProcessLocation, StructT
from ...runtime.memory import allocate
from ...runtime.process.libc import libc
from .records import GrowableBuffer

INSTANCE_SEGMENT, ZEROED_SEGMENT = range(2)
"""The two segments of an instance: a copy of its template's contents, and the zeroed memory that follows."""


class RelativeAddress(Location):
    """An offset in a segment whose address is not known yet. It is writable if it is in the contents of `template`."""

    def __init__(self, segment: int, offset: int, template: Template | None = None) -> None:
        self.segment = segment
        self.offset = offset
        self.word_bytes = template.word_bytes if template else RECORD_WORD_BYTES
        self._template = template

    def __add__(self, byte_count: int) -> RelativeAddress:
        return RelativeAddress(self.segment, self.offset + byte_count, self._template)

    def write_integer(self, size_bytes: int, value: Any) -> None:
        template, offset = self._template, self.offset
        assert template, "only the contents of a template are writable"
        if isinstance(value, RelativeAddress):
            template.relocations[offset] = value.segment
            value = value.offset
        else:
            template.relocations.pop(offset, None)
        template.contents[offset : offset + size_bytes] = (int(value) % 256**size_bytes).to_bytes(size_bytes, "little")


class Template:
    """The initial memory of some records, for a machine with `word_bytes`-byte pointers.

    An instance is a copy of `contents`, followed by `zeroed_bytes` zeros. Each relocated word then has the address of
    its segment added to it.
    """

    def __init__(self, word_bytes: int = ProcessLocation.word_bytes) -> None:
        self.word_bytes = word_bytes
        self.contents = bytearray()
        self.zeroed_bytes = 0
        self.alignment = RECORD_WORD_BYTES
        """The alignment that an instance needs."""
        self.relocations: dict[int, int] = {}
        """The segment of each pointer in `contents`, by the pointer's offset."""
        self.buffers: list[RelativeAddress] = []
        """The `GrowableBuffer`s whose memory is freed with an instance."""

    def add_bytes(self, contents: bytes) -> RelativeAddress:
        """Append `contents`, of which each instance gets a writable copy."""
        offset = round_up(len(self.contents), RECORD_WORD_BYTES)
        self.contents += bytes(offset - len(self.contents)) + contents
        return RelativeAddress(INSTANCE_SEGMENT, offset, self)

    def add_zeros(self, size_bytes: int, alignment: int = RECORD_WORD_BYTES) -> RelativeAddress:
        """Reserve `size_bytes` of zeroed memory in each instance. It takes no space in the template."""
        offset = round_up(self.zeroed_bytes, alignment)
        self.zeroed_bytes = offset + size_bytes
        self.alignment = max(self.alignment, alignment)
        return RelativeAddress(ZEROED_SEGMENT, offset)

    def add_words(self, values: Sequence[int | Location]) -> RelativeAddress:
        """Append a writable array of 64-bit integers or pointers."""
        start = self.add_bytes(b"")
        for value in values:
            if isinstance(value, RelativeAddress):
                self.relocations[len(self.contents)] = value.segment
                value = value.offset
            elif isinstance(value, ProcessLocation):
                value = value.address
            assert isinstance(value, int)
            self.contents += value.to_bytes(RECORD_WORD_BYTES, "little", signed=True)
        return start

    def add_struct(self, struct_type: type[StructT], count: int = 1) -> StructT:
        """Append `count` zeroed structs, and return the first. Assigning to its fields writes to the template."""
        return struct_type(self.add_bytes(bytes(count * struct_type.get_size(self.word_bytes))))

    def add_constant(self, array: Array) -> RelativeAddress:
        """Add a read-only `array`. An exported library overrides this to share it between instances."""
        return self.add_bytes(array.tobytes())

    def add_constant_words(self, values: Sequence[int]) -> RelativeAddress:
        """Add a read-only array of 64-bit integers."""
        return self.add_constant(np.array(values, I64))

    def add_constant_ints(self, values: Sequence[int]) -> RelativeAddress:
        """Add a read-only `TfLiteIntArray`, which starts with its length."""
        return self.add_constant(np.array([len(values), *values], I32))

    def add_buffers(self, count: int) -> GrowableBuffer:
        """Add `count` empty buffers that are freed with an instance, and return the first."""
        size_bytes = GrowableBuffer.get_size()
        start = self.add_zeros(count * size_bytes)
        self.buffers += [start + index * size_bytes for index in range(count)]
        return GrowableBuffer(start)

    def register_buffer(self, buffer: GrowableBuffer) -> None:
        """Have `buffer`, which is embedded in a struct of this template, freed with an instance."""
        location = buffer.location
        assert isinstance(location, RelativeAddress)
        self.buffers.append(RelativeAddress(location.segment, location.offset))

    def instantiate(self) -> TemplateInstance:
        """Return a relocated copy in this process."""
        return TemplateInstance(self)


class TemplateInstance:
    """A relocated copy of `template` in this process."""

    def __init__(self, template: Template) -> None:
        zeros_offset = round_up(len(template.contents), template.alignment)
        size_bytes = round_up(zeros_offset + template.zeroed_bytes, RECORD_WORD_BYTES)
        # Only variables need more alignment than numpy guarantees. Mapped pages have it, and are free until touched.
        memory = allocate(size_bytes) if template.alignment > RECORD_WORD_BYTES else np.zeros(size_bytes, U8)
        memory.data[: len(template.contents)] = template.contents
        self._words = memory.view(I64)
        address = memory.ctypes.data
        self._segment_addresses = (address, address + zeros_offset)
        words = memory.data.cast("q")
        for offset, segment in template.relocations.items():
            words[offset // RECORD_WORD_BYTES] += self._segment_addresses[segment]
        if template.buffers:
            word_indices = [(self.get_address(buffer) - address) // RECORD_WORD_BYTES for buffer in template.buffers]
            self._buffer_finalizer = _BufferFinalizer(self._words, word_indices)

    def get_address(self, location: Location) -> int:
        """Return the address in this process of `location`, which is in the template."""
        assert isinstance(location, RelativeAddress)
        return int(self._segment_addresses[location.segment] + location.offset)

    def resolve(self, struct: StructT) -> StructT:
        """Return this instance's copy of `struct`, which is in the template. The result keeps the instance alive."""
        return type(struct)(ProcessLocation(self.get_address(struct.location), self))

    def get_word_view(self, address: int, count: int) -> Array:
        """Return the `count` 64-bit integers at the process address `address`, which is inside this instance."""
        start = (address - self._segment_addresses[INSTANCE_SEGMENT]) // RECORD_WORD_BYTES
        return self._words[start : start + count]


class _BufferFinalizer:
    """Frees the pointers at `indices` of `words` when it is deleted. A `GrowableBuffer` starts with its pointer."""

    def __init__(self, words: Array, indices: list[int]) -> None:
        self._words = words
        self._indices = indices

    def __del__(self, free: Any = libc.free) -> None:  # Module globals may be gone when this runs.
        for index in self._indices:
            free(self._words.item(index))
