"""Reads this process's memory mappings from /proc/self/maps."""

import os
from bisect import bisect_right
from typing import NamedTuple

_READ_BYTES = 4096


class MemoryRegion(NamedTuple):
    """One mapping, which covers the addresses from `start` up to `stop`."""

    start: int
    stop: int
    permissions: str
    file_offset: int
    inode: int
    path: str


class MemoryMap:
    """The mappings as they are at the first query. Linux lists them by address, so only a prefix has to be read."""

    def __init__(self) -> None:
        self._file = open("/proc/self/maps", "rb", buffering=_READ_BYTES)  # noqa: SIM115
        self._lines = [self._file.readline()]
        self._found: list[MemoryRegion] = []
        """The regions that have been parsed. Most queries are for a few of them, such as the heap."""

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def find_region(self, address: int) -> MemoryRegion:
        """Return the region that contains `address`, or an empty one without permissions if it is not mapped."""
        for region in self._found:
            if region.start <= address < region.stop:
                return region
        while _parse_start(self._lines[-1]) < address and (new_lines := self._file.readlines(_READ_BYTES)):
            self._lines += new_lines
        region = _parse_region(self._lines[bisect_right(self._lines, address, key=_parse_start) - 1])
        if not region.start <= address < region.stop:
            return MemoryRegion(address, address, "", 0, 0, "")
        self._found.append(region)
        return region

    def list_file_regions(self, path: str) -> list[MemoryRegion]:
        """Return the regions that map the file at `path`, which must be canonical."""
        self._lines += self._file.readlines()
        return [region for region in map(_parse_region, self._lines) if region.path == path]

    def can_read(self, address: int, size: int) -> bool:
        """Return whether all of the `size` bytes at `address` are mapped and readable."""
        region = self.find_region(address)
        if "r" not in region.permissions:
            return False
        return address + size <= region.stop or self.can_read(region.stop, address + size - region.stop)


def _parse_region(line: bytes) -> MemoryRegion:
    address_range, permissions, offset, _, inode, *path = line.rstrip(b"\n").split(None, 5)
    start, stop = (int(bound, 16) for bound in address_range.split(b"-"))
    return MemoryRegion(start, stop, permissions.decode(), int(offset, 16), int(inode), os.fsdecode(b"".join(path)))


def _parse_start(line: bytes) -> int:
    return int(line.partition(b"-")[0], 16)
