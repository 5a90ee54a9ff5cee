"""Detects FULLY_CONNECTED's `quant_spec`, which a host that supports it applies whatever version the file declares."""

from __future__ import annotations

import struct
from typing import Any

from ...runtime.memory import view_bytes
from ...runtime.process.libc import ffi, libc
from ...runtime.process.memory_map import MemoryMap

QUANT_SPEC_OFFSET = 16
"""The offset in the options of the spec's address and int32 length, which follow the fields that older hosts have."""
_OPTIONS_LAYOUT = struct.Struct(f"{QUANT_SPEC_OFFSET}x P i")
_LENGTH_PREFIX = struct.Struct("<I")


def has_quant_spec(options: Any) -> bool:
    """Return whether `options`, the `malloc` block of a node's builtin options, has a `quant_spec`.

    An older host's struct is shorter, and the remainder of its block is uninitialized. So the fields count only if they
    describe a FlatBuffers vector, whose length is also stored directly before it.
    """
    if not options or libc.malloc_usable_size(options) < _OPTIONS_LAYOUT.size:
        return False
    address, length = _OPTIONS_LAYOUT.unpack(ffi.buffer(options, _OPTIONS_LAYOUT.size))
    prefix_address = address - _LENGTH_PREFIX.size
    if min(prefix_address, length) <= 0 or not MemoryMap().can_read(prefix_address, _LENGTH_PREFIX.size):
        return False
    return _LENGTH_PREFIX.unpack(view_bytes(prefix_address, _LENGTH_PREFIX.size).data) == (length,)
