"""Finds the pointer from which LiteRT-LM's library registers an accelerator ahead of XNNPACK.

This is the only module that depends on that library's private layout. Older releases export the pointer for a GPU
accelerator. Newer ones are stripped, so their writable data is searched for the pointer to YNNPACK's definition.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

from ...runtime.memory import view_bytes
from ...runtime.process.memory_map import MemoryMap, MemoryRegion

TESTED_RELEASES = ("0.18.1", "0.21.1")
"""The versions of litert-lm-api that CI tests."""

_EXPORTED_SLOT = "LiteRtStaticLinkedAcceleratorGpuDef"
_REPLACED_ACCELERATOR = b"YNNPackAccelerator"
_DEFINITION_HEADER = struct.Struct("2H4x5Q")
"""The start of a `LiteRtAcceleratorDef`: its size, its major version, and its first methods, starting with GetName."""
_DEFINITION_SIZES = (200, 208)
_ACCELERATOR_BYTES = 512
"""An upper bound on the size of the accelerator that GetName receives."""
_GET_NAME = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_char_p))


class UnknownEngineError(RuntimeError):
    """This release of LiteRT-LM does not have the layout that NeonLite depends on."""


def get_library_path() -> Path:
    """Return the canonical path of LiteRT-LM's shared library."""
    return Path(import_module("litert_lm").__path__[0], "liblitert-lm.so").resolve()


@contextmanager
def replace_accelerator(definition_address: int) -> Iterator[None]:
    """Make the LiteRT environments that are created in the block register the accelerator at `definition_address`."""
    slot = find_slot()
    previous_address = slot.value
    try:
        slot.value = definition_address
        yield
    finally:
        slot.value = previous_address


@cache
def find_slot() -> ctypes.c_void_p:
    """Return the pointer to an accelerator's definition, or raise `UnknownEngineError`."""
    library_path = str(get_library_path())
    library = ctypes.CDLL(library_path)  # This is the same handle that the Python package gets.
    with suppress(ValueError):
        return ctypes.c_void_p.in_dll(library, _EXPORTED_SLOT)
    regions = MemoryMap().list_file_regions(library_path)
    addresses = [
        address
        for address, pointer in _iter_constant_pointers(regions)
        if _read_accelerator_name(pointer, regions) == _REPLACED_ACCELERATOR
    ]
    if len(addresses) != 1:
        raise UnknownEngineError(f"its library has {len(addresses)} pointers to YNNPACK's definition, and not 1")
    return ctypes.c_void_p.from_address(addresses[0])


def _iter_constant_pointers(regions: list[MemoryRegion]) -> Iterator[tuple[int, int]]:
    """Yield the address and the value of each writable word in `regions` that points to a read-only struct in them."""
    for writable in (region for region in regions if region.permissions == "rw-p"):
        words = view_bytes(writable.start, writable.stop - writable.start).view(np.uint64).copy()
        for constant in (region for region in regions if region.permissions == "r--p"):
            is_inside = (constant.start <= words) & (words <= constant.stop - _DEFINITION_HEADER.size)
            for index in np.flatnonzero(is_inside & (words % 8 == 0)).tolist():
                yield writable.start + 8 * index, int(words[index])


def _read_accelerator_name(address: int, regions: list[MemoryRegion]) -> bytes | None:
    """Return the name of the accelerator that is defined at `address`, or None if no definition is there."""
    size_bytes, major_version, *methods = _DEFINITION_HEADER.unpack(ctypes.string_at(address, _DEFINITION_HEADER.size))
    if size_bytes not in _DEFINITION_SIZES or major_version != 1:
        return None
    code_ranges = [range(region.start, region.stop) for region in regions if "x" in region.permissions]
    if not all(any(method in code_range for code_range in code_ranges) for method in methods):
        return None
    name = ctypes.c_char_p()
    _GET_NAME(methods[0])(ctypes.create_string_buffer(_ACCELERATOR_BYTES), ctypes.byref(name))
    return name.value
