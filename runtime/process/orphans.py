"""Determines whether a detached helper process would become a child of the user's program."""

from __future__ import annotations

import ctypes
import os

_PR_GET_CHILD_SUBREAPER = 37


def is_orphan_reaper() -> bool:
    """Whether Linux reparents this process's orphaned descendants to the program.

    That holds for a subreaper and for PID 1. If PID 1 runs the same executable, this process is taken to be one of
    its workers, as in a containerized server that uses `multiprocessing`.
    """
    is_subreaper = ctypes.c_int(0)
    ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper))
    if is_subreaper.value or os.getpid() == 1:
        return True
    return os.path.exists("/proc/1/exe") and os.path.samefile("/proc/1/exe", "/proc/self/exe")
