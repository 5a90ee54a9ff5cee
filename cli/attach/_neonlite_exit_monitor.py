"""Reports that a program has exited without loading a model, in which case its marker file still exists.

    python -I -S _neonlite_exit_monitor.py MARKER_PATH PID

This is a separate process because a program that is not Python, or that is killed, runs no exit hook of NeonLite's.
"""

import os
import sys

NO_MODEL_MESSAGE = "the program has made no interpreter that exec could see, so it has run without NeonLite"
_POLL_INTERVAL_SECONDS = 0.05


def remove_marker(marker_path: str) -> bool:
    """Delete the file at `marker_path`, and return whether this call was the one that deleted it."""
    try:
        os.unlink(marker_path)
    except OSError:
        return False
    return True


def _is_running(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state = file.read().rpartition(b") ")[2][:1]
    except OSError:
        return False
    return state not in b"ZX"


def _wait_and_report(marker_path: str, pid: str) -> None:
    import time  # The user's program imports this module too, and does not need this one.

    while os.path.exists(marker_path) and _is_running(pid):
        time.sleep(_POLL_INTERVAL_SECONDS)
    if remove_marker(marker_path):
        os.write(2, f"neonlite: {NO_MODEL_MESSAGE}\n".encode())


if __name__ == "__main__" and not os.fork():  # The program must not inherit a child that it did not start.
    _wait_and_report(*sys.argv[1:])
