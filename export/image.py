"""The read-only segments of a library that is being written, and the templates that it stores in them."""

from __future__ import annotations

import hashlib

import numpy as np

from ..delegate.native.template import RelativeAddress, Template
from ..graph.tensor import U8, Array, round_up
from ..kernels.structs import RECORD_WORD_BYTES, StructT
from ..runtime.memory import ALIGNMENT
from ..runtime.records import POOL_ALIGNMENT
from .records import SEGMENT_BITS, TemplateRecord


class Segment:
    """The contents of the read-only segment `segment_index`. It holds no pointers, and stores equal arrays once."""

    def __init__(self, segment_index: int) -> None:
        self.chunks: list[Array] = []
        self._segment_index = segment_index
        self._size_bytes = 0
        self._addresses: dict[tuple[str | bytes, int], RelativeAddress] = {}

    def add(self, array: Array, name: str = "", alignment: int = ALIGNMENT) -> RelativeAddress:
        """Add `array`, which is not copied. A `name` identifies its contents, which then need not be hashed."""
        contents = np.ascontiguousarray(array).reshape(-1).view(U8)
        key = (name or hashlib.sha256(contents.data).digest(), alignment)
        if key not in self._addresses:
            offset = round_up(self._size_bytes, alignment)
            self.chunks += (np.zeros(offset - self._size_bytes, U8), contents)
            self._addresses[key] = RelativeAddress(self._segment_index, offset)
            self._size_bytes = offset + len(contents)
        return self._addresses[key]

    def add_table(self, struct_type: type[StructT], count: int) -> tuple[StructT, int]:
        """Add `count` structs that are filled in later. Return the first one, and its offset in the segment."""
        memory = np.zeros(count * struct_type.get_size(), U8)
        return struct_type.from_array(memory), self.add(memory, name=f"table {len(self.chunks)}").offset

    def add_string(self, text: str) -> RelativeAddress:
        """Add `text` as a null-terminated UTF-8 string."""
        return self.add(np.frombuffer(f"{text}\0".encode(errors="replace"), U8), alignment=1)


class LibraryTemplate(Template):
    """A template whose constants are in the segment `constants`, which all instances share."""

    def __init__(self, word_bytes: int, constants: Segment) -> None:
        super().__init__(word_bytes)
        self._constants = constants

    def add_constant(self, array: Array) -> RelativeAddress:
        return self._constants.add(array, alignment=RECORD_WORD_BYTES)

    def store(self, record: TemplateRecord) -> None:
        """Add the contents and the relocations to the constants segment, and describe them in `record`."""
        # An instance, and the zeroed memory in it, must be aligned for the thread pool.
        contents = bytes(self.contents).ljust(round_up(len(self.contents), POOL_ALIGNMENT), b"\0")
        zeroed_bytes = round_up(self.zeroed_bytes, POOL_ALIGNMENT)
        instance_bytes = len(contents) + zeroed_bytes
        if instance_bytes >= 2 ** (8 * self.word_bytes - 1):
            raise ValueError(f"the model's state of {instance_bytes} bytes is too large for a 32-bit system")
        relocations = [offset << SEGMENT_BITS | segment for offset, segment in self.relocations.items()]
        record.relocations_offset = self.add_constant_words(relocations).offset
        record.relocation_count = len(relocations)
        record.contents_offset = self._constants.add(np.frombuffer(contents, U8)).offset
        record.contents_bytes = len(contents)
        record.zeroed_bytes = zeroed_bytes
