"""Memory groups: handles that share a pool by their lifetimes."""

from __future__ import annotations

from ..compiler.memory.arena import PLANNERS
from ..kernels.view import Buffer
from ..runtime.handles import TensorHandle
from ..runtime.memory import MemoryPool
from ..runtime.process.signal_safety import CleanupGenerator, call_on_exit, signal_safe_contextmanager


class MemoryGroup:
    """Gives its handles memory from `pool` while it is acquired. Handles with disjoint lifetimes share memory.

    `plan` is "offsets", to pack them into one arena, or "buffers", to reuse only whole buffers.
    """

    def __init__(self, pool: MemoryPool | None = None, plan: str = "offsets") -> None:
        if plan not in PLANNERS:
            raise ValueError(f"the memory plan must be {' or '.join(map(repr, PLANNERS))}, not {plan!r}")
        self.pool = pool or MemoryPool()
        self._planner = PLANNERS[plan]
        self._handles: dict[Buffer, TensorHandle] = {}
        self._lifetimes: dict[Buffer, tuple[int, int]] = {}
        self._layout: tuple[dict[Buffer, int], int] | None = None

    def manage(self, handle: TensorHandle, first: int = 0, last: int = 2**31) -> TensorHandle:
        """Add `handle`, whose contents are live from step `first` to step `last`. The caller numbers the steps."""
        handle.require_no_memory("managed")
        buffer = Buffer(handle.nbytes)
        self._handles[buffer] = handle
        self._lifetimes[buffer] = (first, last)
        self._layout = None
        handle.is_managed = True
        return handle

    @property
    def nbytes(self) -> int:
        return self._plan_layout()[1]

    @signal_safe_contextmanager
    def acquired(self) -> CleanupGenerator:
        """Wait for the pool, and attach the handles. Their contents are undefined on entry, and lost on exit."""
        offsets, size = self._plan_layout()
        with self.pool.acquire(), call_on_exit(self._detach_handles):
            self.pool.reserve(size)
            for buffer, handle in self._handles.items():
                handle.set_memory(self.pool.memory[offsets[buffer] :][: buffer.size])
            yield

    def _detach_handles(self) -> None:
        for handle in self._handles.values():
            handle.unmap()
            handle.set_memory(None)

    def _plan_layout(self) -> tuple[dict[Buffer, int], int]:
        self._layout = self._layout or self._planner(self._lifetimes)
        return self._layout
