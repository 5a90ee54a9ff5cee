"""Identifies a mapped model file by its inode and timestamps, where those are certain to change with its contents."""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

from ...runtime.cache.disk_cache import CacheEntry
from ...runtime.process.memory_map import MemoryRegion

FileIdentity = tuple[int, ...]

_TICK_NANOSECONDS = 10**7
"""The coarsest step in which Linux advances file timestamps."""
_F_GET_SEALS = 1034
"""Some builds of Python lack `fcntl.F_GET_SEALS`."""


class _FlushRegistry:
    """The file identities whose dirty pages are known to have been written back, by this process or an earlier one."""

    def __init__(self) -> None:
        self._identities: set[FileIdentity] = set()

    def ensure_flushed(self, identity: FileIdentity, region: MemoryRegion, cache_directory: Path | None) -> bool:
        """Flush the file of `region`, at most once per `identity`. Return whether that identity can be trusted."""
        if identity not in self._identities:
            marker = CacheEntry(cache_directory, "index", f"flushed {identity}")
            if marker.read() is None:
                if not _flush_dirty_pages(region.path) or _read_file_identity(region) != identity:
                    return False
                marker.write(0, list)
            self._identities.add(identity)
        return True


_FLUSH_REGISTRY = _FlushRegistry()


def get_file_identity(region: MemoryRegion, cache_directory: Path | None) -> FileIdentity:
    """Return a value that changes with any write to the file that `region` maps, or () if there is no such value."""
    try:
        identity = _read_file_identity(region)
        return identity if identity and _FLUSH_REGISTRY.ensure_flushed(identity, region, cache_directory) else ()
    except OSError:
        return ()


def _read_file_identity(region: MemoryRegion) -> FileIdentity:
    status = os.stat(region.path)
    # A second write within one tick would leave the timestamps unchanged.
    is_recent = abs(time.time_ns() - status.st_ctime_ns) <= 2 * _TICK_NANOSECONDS
    # Round timestamps come from FAT, where they are too coarse, or from an image such as squashfs, which invents them.
    is_round = status.st_ctime_ns % _TICK_NANOSECONDS == 0
    if status.st_ino != region.inode or is_recent or is_round:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _flush_dirty_pages(path: str) -> bool:
    """Write the file's dirty pages back, and return whether every later write will update its timestamps.

    A write through a shared mapping updates them only when it faults, and a dirty page does not fault. Writeback
    write-protects the page again in every process. tmpfs has no writeback, and only its files have seals.
    """
    with open(path, "rb", buffering=0) as file:
        try:
            fcntl.fcntl(file, _F_GET_SEALS)
        except OSError:
            os.fdatasync(file)
            return True
    return False
