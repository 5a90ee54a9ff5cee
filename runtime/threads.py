"""A pool of native threads. They run the code in `driver.py`, and never enter Python."""

from __future__ import annotations

import logging

from .memory import allocate
from .process.libc import ffi, get_address, libc
from .program import DriverAddresses
from .records import MAX_THREADS, PoolLibc, PoolState

WORKER_SCRATCH_BYTES = 4 * 2**20
"""Size of the kernels' scratch buffer on each worker's stack. Only the pages that a kernel uses become resident."""
MAX_THREAD_LOCAL_BYTES = 3 * 2**20
"""Size of the buffer on each worker's stack for the tensors of one band of a cascade."""
WORKER_STACK_BYTES = WORKER_SCRATCH_BYTES + MAX_THREAD_LOCAL_BYTES + 2**20
"""The extra space is for stack frames, signal handlers and thread-local storage."""
_POOL_ROUTINE_TYPE = "int (*)(uintptr_t, uintptr_t)"

log = logging.getLogger("neonlite")


class ThreadPool:
    """A pool of `thread_count` threads, including the caller, which can always finish a stage by itself.

    Only one caller may use the pool at a time.
    """

    def __init__(self, thread_count: int, driver: DriverAddresses) -> None:
        self._state = PoolState.from_array(allocate(PoolState.get_size()))
        self._state.run_worker = driver.work
        for name in PoolLibc.get_fields():
            setattr(self._state.libc, name, get_address(getattr(libc, name)))
        self.address = self._state.process_address
        self._stop_workers = ffi.cast(_POOL_ROUTINE_TYPE, driver.stop)
        requested_count = min(thread_count, MAX_THREADS)
        self.thread_count = ffi.cast(_POOL_ROUTINE_TYPE, driver.start)(self.address, requested_count)
        if self.thread_count < requested_count:
            message = "the model runs on %d of %d threads, since the system would start no more"
            log.warning(message, self.thread_count, requested_count)

    # The workers must end before their state is unmapped, even at exit, when `weakref.finalize` does nothing.
    def __del__(self) -> None:
        if hasattr(self, "_stop_workers"):
            self._stop_workers(self.address, 0)
