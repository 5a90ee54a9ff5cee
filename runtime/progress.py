"""Shows a progress bar during compilation, if that is enabled and standard error is a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Collection, Iterable
from typing import TypeVar

from .process.signal_safety import CleanupGenerator, signal_safe_contextmanager

QUIET_SECONDS = 1.0
"""A compilation that ends within this time shows no progress bar."""
Item = TypeVar("Item")


class ProgressDisplay:
    """The state of the progress bar. All threads share it, since the host's calls are handled on another thread."""

    def __init__(self) -> None:
        self.start_times: list[float] = []
        """For each active `enable_progress` block, the monotonic time from which a bar may appear."""


_DISPLAY = ProgressDisplay()


@signal_safe_contextmanager
def enable_progress() -> CleanupGenerator:
    """Let `track_progress` show a bar during the block, on any thread."""
    start_time = time.monotonic() + QUIET_SECONDS
    try:
        _DISPLAY.start_times.append(start_time)
        yield
    finally:
        _DISPLAY.start_times.pop()


def track_progress(items: Collection[Item], description: str) -> Iterable[Item]:
    """Return an iterable over `items` that advances a progress bar labelled `description`, if progress is enabled."""
    start_times = _DISPLAY.start_times[:1]
    if not start_times or not (sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm  # A warm start does not import it.

    class ProgressBar(tqdm):  # type: ignore[type-arg]
        """A bar that starts no monitor thread in the user's program."""

        monitor_interval = 0

    ProgressBar.set_lock(threading.RLock())  # The default is a `multiprocessing` lock, which can start a process.
    bar_format = "neonlite: {desc} {bar} {n} of {total}"
    delay = max(start_times[0] - time.monotonic(), 0)
    # A serial console may report its size as zero, for which tqdm would show nothing.
    return ProgressBar(
        items, description, leave=False, ncols=60, nrows=24, bar_format=bar_format, miniters=1, delay=delay
    )
