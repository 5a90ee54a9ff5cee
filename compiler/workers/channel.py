"""Sends pickled objects between a process and its worker. It imports no numpy, so that a worker starts quickly."""

from __future__ import annotations

import io
import os
import pickle
import struct
from typing import Any

from ...runtime.process import unpatched


class Channel:
    """One end of a socket pair. `send` and `receive` raise `ConnectionError` once the other end has closed."""

    def __init__(self, socket: unpatched.socket) -> None:
        socket.setblocking(True)  # The program may have set a default timeout.
        self._socket = socket
        self.descriptor = socket.fileno()
        self._inode = os.fstat(self.descriptor).st_ino

    @property
    def is_open(self) -> bool:
        """Whether `descriptor` is still this socket. A program that daemonizes closes it, and may reuse the number."""
        try:
            return os.fstat(self._socket.fileno()).st_ino == self._inode
        except OSError:
            return False

    def close(self) -> None:
        if self.is_open:
            self._socket.close()
        else:
            self._socket.detach()

    def send(self, message: object) -> None:
        """Send `message` as a count, sizes, the pickle and its out-of-band buffers. Arrays are not copied."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        frames = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
        header = struct.pack(f"{1 + len(frames)}q", len(frames), *map(len, frames))
        for frame in (memoryview(header), *frames):
            self._socket.sendall(frame, unpatched.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Wait for the next message, and return it."""
        [frame_count] = struct.unpack("q", self._read_exactly(8))
        frame_sizes = struct.unpack(f"{frame_count}q", self._read_exactly(8 * frame_count))
        pickled, *buffers = map(self._read_exactly, frame_sizes)
        return _Unpickler(io.BytesIO(pickled), buffers=buffers).load()

    def _read_exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        remainder = memoryview(data)
        while remainder:
            byte_count = self._socket.recv_into(remainder)
            if not byte_count:
                raise ConnectionResetError("the other process has ended")
            remainder = remainder[byte_count:]
        return data


class _Unpickler(pickle.Unpickler):
    """Removes the prefix under which `neonlite exec` loads a library that one of the program's modules shadows."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module.removeprefix("_neonlite_libraries."), name)
