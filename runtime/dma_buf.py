"""Brackets CPU access to a mapped dma-buf with the ioctls that Linux requires to keep the caches coherent."""

from __future__ import annotations

import errno
import fcntl
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DMA_BUF_IOCTL_SYNC = 0x40086200
READ, WRITE, _END = 1, 2, 4


@contextmanager
def sync_cpu_access(descriptor: Any, access: int) -> Iterator[None]:
    """Begin and end an `access`, READ or WRITE, to `descriptor`: a file descriptor, or an object with `fileno`."""
    _sync(descriptor, access)
    try:
        yield
    finally:
        _sync(descriptor, access | _END)


def _sync(descriptor: Any, flags: int) -> None:
    while True:
        try:
            fcntl.ioctl(descriptor, DMA_BUF_IOCTL_SYNC, struct.pack("Q", flags))
        except (InterruptedError, BlockingIOError):
            continue
        except OSError as error:
            if error.errno != errno.ENOTTY:  # ENOTTY means ordinary shared memory, which needs no synchronization.
                raise
        return
