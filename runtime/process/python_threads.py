"""Runs Python functions on pthreads, which are real threads even if gevent has patched `threading`.

Python runs signal handlers only on the main thread. On any other thread, an exception that a handler raises cannot
interrupt NeonLite's code, where an `except` clause would mistake it for an internal error.

Two functions here correct the private thread table of `threading`, which has no public interface.
tests/process/test_private_details.py checks the names that they use.
"""

from __future__ import annotations

import _thread
import atexit
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ..cancellation import cancel_when, raise_if_cancelled
from .forks import FORK_LOCK, release_fork_lock
from .libc import ffi, get_address, libc, make_immortal
from .signal_safety import acquire_lock

Result = TypeVar("Result")

START_TIMEOUT_MILLISECONDS = 5000
"""How long shutdown waits for a pending thread. It never starts if a signal handler has interrupted `start`."""
_SEMAPHORE_WORDS = 4


class ThreadStarter:
    """Creates pthreads that call Python functions, until Python begins to shut down."""

    def __init__(self) -> None:
        self._pending: dict[int, Callable[[], object]] = {}
        """The functions of the threads that have not yet entered Python, by `id`."""
        # The callback is created at import, since during a load this `except` could catch a signal handler's exception.
        try:
            self._entry_address = get_address(make_immortal(ffi.callback("uintptr_t(uintptr_t)", self._run)))
        except MemoryError:  # cffi raises this if it cannot allocate executable memory.
            self._entry_address = 0
        atexit.register(self._shut_down)
        os.register_at_fork(after_in_child=self._pending.clear)

    def start(self, function: Callable[[], object]) -> int:
        """Call `function` on a new thread. Return its `pthread_t`, to be joined or detached, or 0 on failure."""
        thread = ffi.new("uintptr_t *")
        self._pending[id(function)] = function
        entry_address = self._entry_address
        if not entry_address or libc.pthread_create(thread, 0, entry_address, id(function)):
            del self._pending[id(function)]
            return 0
        return int(thread[0])

    def _run(self, function_id: int) -> int:
        try:
            self._pending.pop(function_id)()
        finally:
            unregister_foreign_thread()
        return 0

    def _shut_down(self) -> None:
        """Refuse new threads, and wait for the pending ones to enter Python.

        Finalization parks the threads that Python knows. A thread that first enters Python later crashes the process.
        """
        self._entry_address = 0
        for _ in range(START_TIMEOUT_MILLISECONDS):
            if not self._pending:
                break
            libc.poll(ffi.NULL, 0, 1)


THREAD_STARTER = ThreadStarter()


def run_off_main_thread(function: Callable[[], Result]) -> Result:
    """Call `function` on another thread, with `FORK_LOCK` held, while this thread waits and runs signal handlers.

    If a handler raises an exception, `function` is cancelled, and the exception propagates once it has stopped.
    """
    results: list[Result] = []
    errors: list[BaseException] = []
    started_thread = 0
    is_cancelled = False
    semaphore = np.zeros(_SEMAPHORE_WORDS, np.int64)
    libc.sem_init(semaphore.ctypes.data, 0, 0)

    def run_function() -> None:
        nonlocal started_thread
        started_thread = libc.pthread_self()
        try:
            with FORK_LOCK, cancel_when(lambda: is_cancelled):
                raise_if_cancelled()
                results.append(function())
        except BaseException as error:
            errors.append(error)
        libc.sem_post(semaphore.ctypes.data)

    with release_fork_lock():
        try:
            has_thread = THREAD_STARTER.start(run_function)
            while has_thread and not results and not errors:
                libc.sem_wait(semaphore.ctypes.data)  # Unlike `pthread_join`, it returns when a signal arrives.
        finally:
            is_cancelled = True
            if started_thread:
                libc.pthread_join(started_thread, 0)
    if not has_thread:
        with acquire_lock(FORK_LOCK):
            return function()
    if errors:
        raise errors.pop()
    return results[0]


def is_initial_thread() -> bool:
    """Return whether this is the process's first thread. Under gevent, `threading` would report greenlet IDs."""
    return _thread.get_native_id() == os.getpid()


def unregister_foreign_thread() -> None:
    """Remove the calling thread from `threading.enumerate()`, unless `threading` started it.

    Logging registers such a thread permanently, and a program that joins every listed thread then fails.
    """
    active_threads: dict[int, threading.Thread] = vars(threading)["_active"]
    thread_id = libc.pthread_self()
    if isinstance(active_threads.get(thread_id), threading._DummyThread):
        del active_threads[thread_id]


def restore_main_thread(main_thread_id: int) -> None:
    """Make `threading.main_thread()` refer to `main_thread_id`, if it wrongly refers to the calling thread.

    Before Python 3.13, `threading` assumes that the thread which first imports it is the main thread. The real main
    thread cannot do the import instead, since an import swallows any `OSError` that a signal handler raises in it.
    """
    main_thread = threading.main_thread()
    if main_thread.ident == libc.pthread_self() != main_thread_id:
        active_threads = vars(threading)["_active"]
        active_threads[main_thread_id] = active_threads.pop(main_thread.ident)
        running_lock = _thread.allocate_lock()
        running_lock.acquire()
        vars(main_thread).update(_ident=main_thread_id, _native_id=os.getpid(), _tstate_lock=running_lock)
