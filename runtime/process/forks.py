"""Prevents `fork` from copying the process while another thread is running NeonLite's Python code.

Importing a module, parsing a cffi type and calling LLVM all take locks. A child has only the thread that forked, so it
would deadlock on a lock that another thread held.

This module uses private methods of `_thread.RLock`, since no public method tests ownership, releases all recursion
levels or reinitializes a lock in a child. `threading.Condition` relies on the same methods, and
tests/process/test_private_details.py checks them.
"""

from __future__ import annotations

import _thread
import os
from functools import partial
from typing import Any

from .signal_safety import CleanupGenerator, signal_safe_contextmanager

FORK_TIMEOUT_SECONDS = 60
"""How long a fork waits for `FORK_LOCK`. The forking thread may itself hold a lock that the lock's owner needs."""

FORK_LOCK: Any = _thread.RLock()  # gevent replaces `threading.RLock`, but not this class.
"""A re-entrant lock that `fork` acquires first."""


@signal_safe_contextmanager
def release_fork_lock() -> CleanupGenerator:
    """Release `FORK_LOCK`, if this thread holds it, during a long wait, so that forks and other threads can proceed."""
    lock_state = None
    try:
        if FORK_LOCK._is_owned():
            lock_state = FORK_LOCK._release_save()
        yield
    finally:
        if lock_state:
            FORK_LOCK._acquire_restore(lock_state)


def build_import_script(module_name: str, function_name: str) -> str:
    """Return Python source that imports `function_name` from `module_name` in a process that may fork meanwhile.

    A fork waits for the first import, since the child would otherwise deadlock on the modules' locks. If that import
    registers this module's fork hooks, only their releasing half runs in the waiting fork, so the script's hook
    acquires `FORK_LOCK` for them. After the import the hook takes no lock, which a signal could leak.
    """
    return f"""
import _thread, os, sys
if "{module_name}" not in sys.modules:
    lock, is_importing = _thread.RLock(), True
    def wait_for_import():
        if is_importing and lock.acquire(timeout={FORK_TIMEOUT_SECONDS}):
            lock.release()
            forks = sys.modules.get("{__name__}")
            if forks and not forks.FORK_LOCK._is_owned():
                forks.FORK_LOCK.acquire(timeout={FORK_TIMEOUT_SECONDS})
    os.register_at_fork(before=wait_for_import)
    with lock:
        import {module_name}
        is_importing = False
from {module_name} import {function_name}
"""


def _release_in_child() -> None:
    if FORK_LOCK._is_owned():
        FORK_LOCK.release()
    else:  # The fork timed out, and the lock's owner does not exist in the child.
        FORK_LOCK._at_fork_reinit()


# The parent's hooks are C functions. A signal that arrives during the fork would run its handler on entry to a Python
# hook, and an exception from the handler would be discarded and leave the lock held.
os.register_at_fork(
    before=partial(FORK_LOCK.acquire, timeout=FORK_TIMEOUT_SECONDS),
    after_in_parent=FORK_LOCK.release,
    after_in_child=_release_in_child,
)
