"""Reads the state of this process's pages from /proc/self/pagemap."""

import mmap

import numpy as np

from .memory_map import MemoryRegion

_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _FILE_BACKED = (np.uint64(1 << bit) for bit in (63, 62, 61))


def list_private_pages(region: MemoryRegion) -> list[int]:
    """Return the byte offsets of the pages in the copy-on-write file mapping `region` that have been written to.

    Raises `OSError` if the kernel does not provide that information.
    """
    page_count = (region.stop - region.start) // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb") as file:
        file.seek(region.start // mmap.PAGESIZE * _ENTRY_BYTES)
        entries = np.frombuffer(file.read(page_count * _ENTRY_BYTES), np.uint64)
    if len(entries) != page_count:
        raise OSError(f"/proc/self/pagemap has {len(entries)} of {page_count} entries for {region.path}")
    is_private = (entries & (_PRESENT | _SWAPPED) != 0) & (entries & _FILE_BACKED == 0)
    return [index * mmap.PAGESIZE for index in np.flatnonzero(is_private).tolist()]
