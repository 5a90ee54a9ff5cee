"""Compiles graphs one at a time on a background thread, while the user's program keeps running."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable

import numpy as np

from ...graph.tensor import I64
from ...runtime.cache.disk_cache import trim_cache
from ...runtime.cancellation import cancel_when
from ...runtime.executable import CompiledProgram
from ...runtime.process.forks import FORK_LOCK
from ...runtime.process.libc import libc
from ...runtime.process.python_threads import THREAD_STARTER


class BackgroundCompilation:
    """A call of `compile_program`, which sets `compiled` or `error`. In a forked child it ends with neither."""

    def __init__(self, compile_program: Callable[[], CompiledProgram | None]) -> None:
        self.compiled: CompiledProgram | None = None
        self.error: Exception | None = None
        self.has_ended = np.zeros(1, I64)
        """A flag that native code reads."""
        self._pending_calls = [compile_program]
        """`run` pops the function, so that the graph that it references is freed afterwards."""

    def start(self) -> bool:
        """Enqueue this compilation. Return False if no thread can be started."""
        return COMPILATION_QUEUE.enqueue(self)

    def run(self) -> None:
        """Compile on the calling thread."""
        try:
            with cancel_when(_release_gil):
                self.compiled = self._pending_calls.pop()()
            trim_cache()
        except Exception as error:
            self.error = error.with_traceback(None)
        self.has_ended[0] = 1


class CompilationQueue:
    """The compilations that have not ended. The first one is running, on a thread that exits when none is left."""

    def __init__(self) -> None:
        self._compilations: deque[BackgroundCompilation] = deque()

    def __len__(self) -> int:
        return len(self._compilations)

    def enqueue(self, compilation: BackgroundCompilation) -> bool:
        """Append `compilation`, and start the thread if necessary. Return False if it cannot be started."""
        with FORK_LOCK:
            if not self._compilations:
                thread = THREAD_STARTER.start(self._run_all)
                if not thread:
                    return False
                libc.pthread_detach(thread)
            self._compilations.append(compilation)
        return True

    def reset(self) -> None:
        """Mark every compilation as ended without a result. A forked child has no thread that would run them."""
        while self._compilations:
            self._compilations.pop().has_ended[0] = 1

    def _run_all(self) -> None:
        with FORK_LOCK:
            while self._compilations:
                self._compilations[0].run()
                self._compilations.popleft()


def _release_gil() -> None:
    """Let other threads take the GIL. One that returns from an invoke would otherwise wait five milliseconds for it."""
    libc.sched_yield()


COMPILATION_QUEUE = CompilationQueue()
os.register_at_fork(after_in_child=COMPILATION_QUEUE.reset)
