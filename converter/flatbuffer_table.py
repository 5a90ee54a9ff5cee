"""Reads FlatBuffers tables without generated accessors, which depend on the version of the installed schema."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import number_types, table


class FlatBufferTable:
    """A FlatBuffers table whose fields are addressed by their ids in the schema."""

    def __init__(self, data: Any, reference_offset: int = 0) -> None:
        """Follow the table reference at `reference_offset` in the buffer `data`. The root's is at offset 0."""
        self._data = data
        [distance] = struct.unpack_from("<I", data, reference_offset)
        self._table = table.Table(data, reference_offset + distance)

    def read_int(self, field: int, flags: Any) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, flags))

    def read_table(self, field: int) -> FlatBufferTable | None:
        offset = self._get_offset(field)
        return FlatBufferTable(self._data, self._table.Pos + offset) if offset else None

    def read_union(self, member_type: int) -> FlatBufferTable | None:
        """Return the value of a table whose only field is a union, or None if its type is not `member_type`."""
        return self.read_table(1) if self.read_int(0, number_types.Uint8Flags) == member_type else None

    def read_tables(self, field: int) -> list[FlatBufferTable]:
        start, count = self._find_vector(field, 4)
        return [FlatBufferTable(self._data, start + 4 * index) for index in range(count)]

    def read_floats(self, field: int) -> tuple[float, ...]:
        start, count = self._find_vector(field, 4)
        return struct.unpack_from(f"<{count}f", self._data, start)

    def read_bytes(self, field: int) -> bytes:
        start, count = self._find_vector(field, 1)
        return bytes(self._data[start : start + count])

    def _get_offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def _find_vector(self, field: int, itemsize: int) -> tuple[int, int]:
        """Return the byte offset and the element count of the vector in `field`, or zeros if it is absent."""
        offset = self._get_offset(field)
        if not offset:
            return 0, 0
        start, count = self._table.Vector(offset), self._table.VectorLen(offset)
        if start + count * itemsize > len(self._data):
            raise IndexError(f"a vector of {count} elements at offset {start} exceeds the buffer")
        return start, count
