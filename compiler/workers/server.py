"""The main loop of a worker process, which runs jobs until it has been idle for a timeout."""

from __future__ import annotations

import contextlib
import os
import select
import time
from typing import Any

from ...runtime.cancellation import cancel_when
from ...runtime.process import unpatched
from .channel import Channel

SOCKET_DESCRIPTOR = 3
MIN_IDLE_TIMEOUT_SECONDS = 3
IDLE_TIMEOUT_PER_STARTUP_TIME = 50
"""On a slow board, a worker waits this many times as long as it took to start."""


class JobServer:
    """Receives `(function, arguments)` on `SOCKET_DESCRIPTOR`, and replies with `(result, exception)`."""

    def __init__(self) -> None:
        self.is_running = False
        """Whether this process is a worker."""

    def serve(self) -> None:
        """Run jobs until the caller disconnects or the idle timeout expires, and then exit the process."""
        self.is_running = True
        channel = Channel(unpatched.socket(fileno=SOCKET_DESCRIPTOR))
        idle_timeout = max(MIN_IDLE_TIMEOUT_SECONDS, IDLE_TIMEOUT_PER_STARTUP_TIME * time.process_time())
        # The OOM killer should choose this process, and not the user's program.
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score_file:
            score_file.write("1000")
        with contextlib.suppress(ConnectionError):
            while _is_readable(idle_timeout):
                channel.send(_run_next_job(channel))
        os._exit(0)


JOB_SERVER = JobServer()


def _is_readable(timeout_seconds: float) -> bool:
    return bool(select.select([SOCKET_DESCRIPTOR], [], [], timeout_seconds)[0])


def _run_next_job(channel: Channel) -> tuple[Any, Exception | None]:
    """Return the result and the exception of the next job on `channel`. It is cancelled if the caller disconnects."""
    function, arguments = channel.receive()
    try:
        with cancel_when(lambda: _is_readable(0)):
            return function(*arguments), None
    except Exception as error:
        import traceback  # It would slow down the start of every worker.

        error.__notes__ = [f"In the worker:\n{traceback.format_exc()}"]
        return None, error
