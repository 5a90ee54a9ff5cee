"""Page-level memory: zeroed allocations, file mappings, executable pages and the memory pool."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import TypeVar

import numpy as np

from ..graph.tensor import U8, Array, round_up
from .process.libc import ffi, libc
from .process.signal_safety import CleanupGenerator, acquire_lock, signal_safe_contextmanager

ALIGNMENT = 64

_Item = TypeVar("_Item")


def compute_lifetimes(uses_by_step: Iterable[Iterable[_Item]]) -> dict[_Item, tuple[int, int]]:
    """Return, for each item in `uses_by_step`, the indices of the first and the last step that use it."""
    lifetimes: dict[_Item, tuple[int, int]] = {}
    for step, items in enumerate(uses_by_step):
        for item in items:
            first_step = lifetimes[item][0] if item in lifetimes else step
            lifetimes[item] = (first_step, step)
    return lifetimes


def allocate(size: int) -> Array:
    """Return `size` zeroed, page-aligned bytes. A forked child gets its own copy of them."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), U8)[:size]


def can_allocate(size: int) -> bool:
    """Return whether this process's limits allow it to allocate another `size` bytes."""
    try:
        allocate(size)
    except (OSError, MemoryError):
        return False
    return True


def view_bytes(address: int, size: int) -> Array:
    """Return a writable view of the `size` bytes at `address`. The view does not keep that memory alive."""
    return np.frombuffer(ffi.buffer(ffi.cast("char *", address), size), U8)


def map_file(descriptor: int, size: int) -> Array:
    """Map the first `size` bytes of the file `descriptor` read-only. Python's `mmap` would hold a descriptor open."""
    address = libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ffi.errno, os.strerror(ffi.errno))
    unmap = libc.munmap  # The module's globals may have been cleared by the time that the destructor runs.
    owner = ffi.gc(ffi.cast("void *", address), lambda pointer: unmap(pointer, size))
    return np.frombuffer(memoryview(ffi.buffer(owner, size)).toreadonly(), U8)


def copy_to_executable_memory(image: Array) -> Array:
    """Return an executable copy of the machine code `image`.

    The pages are never writable and executable at once. On Arm, Linux synchronizes the instruction cache in `mprotect`.
    """
    memory = allocate(len(image))
    memory[:] = image
    if libc.mprotect(memory.ctypes.data, round_up(len(image), mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ffi.errno, f"memory cannot be made executable: {os.strerror(ffi.errno)}")
    return memory


class MemoryPool:
    """Working memory that graphs share by running one at a time. It grows to the size that the largest one needs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.memory = allocate(0)
        self._is_acquired = False

    @signal_safe_contextmanager
    def acquire(self) -> CleanupGenerator:
        """Hold the pool exclusively during the block, after waiting for other threads to release it."""
        with acquire_lock(self.lock):
            if self._is_acquired:
                raise ValueError(
                    "the memory pool is in use: code that runs inside an acquired group needs another pool"
                )
            try:
                self._is_acquired = True
                yield
            finally:
                self._is_acquired = False

    @cached_property
    def inter_workload_pool(self) -> MemoryPool:
        """A second pool, for the tensors that stay live while several programs use this pool in sequence."""
        return MemoryPool()

    def reserve(self, size: int) -> bool:
        """Grow the memory to at least `size` bytes. Return whether it was reallocated, which discards its contents."""
        if size <= len(self.memory):  # The memory never shrinks, so this needs no lock.
            return False
        with acquire_lock(self.lock):
            # Untouched pages cost nothing, and the spare capacity avoids another reallocation.
            self.memory = allocate(max(size, 2 * len(self.memory)))
            return True
