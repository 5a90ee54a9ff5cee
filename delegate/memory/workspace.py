"""The arena, threads and buffers that all the partitions, signatures and shapes of one interpreter share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from ...compiler.routine_sets import load_driver
from ...graph.tensor import I64, U8
from ...runtime.memory import MemoryPool
from ...runtime.process.libc import libc
from ...runtime.threads import ThreadPool
from ..host.nested_subgraphs import SUBGRAPH_USAGES, SubgraphUsage
from ..native.records import MAX_TEMPORARIES, GrowableBuffer, WorkspaceRecord


class GrowableBuffers:
    """An array of `count` `GrowableBuffer`s, whose memory native code allocates on demand."""

    def __init__(self, count: int) -> None:
        self._words = np.zeros((count, 2), I64)
        self.pointers, self.capacities = self._words.T
        """Views of the fields `memory` and `capacity`."""
        self.first = GrowableBuffer.from_array(self._words)

    def release(self, free: Any = libc.free) -> None:  # Module globals may be gone when this runs as `__del__`.
        for pointer in self.pointers.tolist():
            free(pointer)
        self._words.fill(0)

    __del__ = release


class Workspace:
    """The shared resources of one interpreter's partitions.

    A partition holds the mutex while it runs, so signatures on several threads run one at a time, as with XNNPACK.
    A workspace for a model that `is_reloaded` takes over the arena of the last such workspace.
    """

    def __init__(self, is_reloaded: bool) -> None:
        self._record_bytes = np.zeros(WorkspaceRecord.get_size(), U8)
        self.record = WorkspaceRecord.from_array(self._record_bytes)
        self.address = self.record.process_address
        self._spare_arenas = _registry.spare_arenas if is_reloaded else []
        self.memory = self._spare_arenas.pop() if self._spare_arenas else MemoryPool()
        self.scratch = GrowableBuffers(MAX_TEMPORARIES)
        """The temporaries of the host kernel that a fallback is running."""
        self._fallback_buffers: list[GrowableBuffers] = []
        self._thread_pools: dict[int, ThreadPool] = {}
        """By thread count."""
        self._subgraph_usage: SubgraphUsage | None = None
        """The owner's entry in `SUBGRAPH_USAGES`, which this reference keeps alive."""
        self.depth = 0
        """The number of fallbacks that enclose this workspace's partitions."""
        self._nested: Workspace | None = None

    def __del__(self) -> None:
        self._spare_arenas[:] = [self.memory]

    @staticmethod
    def get_or_create(owner_address: int, is_reloaded: bool) -> Workspace:
        """Return the workspace of the interpreter or the context at `owner_address`."""
        workspace = _registry.workspaces.get(owner_address) or Workspace(is_reloaded)
        _registry.workspaces[owner_address] = workspace
        workspace._subgraph_usage = SUBGRAPH_USAGES.get_or_create(owner_address)
        return workspace

    def get_nested(self) -> Workspace:
        """Return the workspace for partitions inside a fallback, which is using this one's mutex and buffers."""
        if not self._nested:
            nested = Workspace(is_reloaded=False)
            nested.depth = self.depth + 1
            nested._thread_pools = self._thread_pools
            _registry.workspaces[nested.address] = self._nested = nested
        return self._nested

    def reserve_arena(self, size_bytes: int) -> None:
        with self._lock():
            self.memory.reserve(size_bytes)
            self.record.arena.memory = self.memory.memory
            self.record.arena.capacity = len(self.memory.memory)

    def get_thread_pool(self, thread_count: int, cache_directory: Path | None) -> ThreadPool:
        if thread_count not in self._thread_pools:
            self._thread_pools[thread_count] = ThreadPool(thread_count, load_driver(cache_directory))
        return self._thread_pools[thread_count]

    def get_fallback_buffer(self, index: int) -> GrowableBuffer:
        """Return buffer `index`, which holds intermediate tensors during a fallback."""
        while len(self._fallback_buffers) <= index:
            self._fallback_buffers.append(GrowableBuffers(1))
        return self._fallback_buffers[index].first

    def release_buffers(self) -> None:
        """Free the memory that fallbacks have allocated."""
        with self._lock():
            for buffers in (self.scratch, *self._fallback_buffers):
                buffers.release()

    def reset_mutex(self) -> None:
        """Unlock the mutex in a forked child, where the thread that held it does not exist."""
        self._record_bytes[: WorkspaceRecord.mutex.size_bytes] = 0

    @contextmanager
    def _lock(self) -> Iterator[None]:
        libc.pthread_mutex_lock(self.address)  # The mutex is the record's first field.
        try:
            yield
        finally:
            libc.pthread_mutex_unlock(self.address)


class _WorkspaceRegistry:
    """The workspaces of this process."""

    def __init__(self) -> None:
        self.workspaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()
        """By the address of their owner."""
        self.spare_arenas: list[MemoryPool] = []
        """The arena, if any, of the last freed interpreter of a reloaded model. New pages would cost a fault each."""

    def reset_mutexes(self) -> None:
        for workspace in list(self.workspaces.values()):
            workspace.reset_mutex()


_registry = _WorkspaceRegistry()
os.register_at_fork(after_in_child=_registry.reset_mutexes)
