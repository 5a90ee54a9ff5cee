"""Compiles and links the native code of an exported library."""

from __future__ import annotations

import hashlib
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...compiler.cpu.codegen.library_builder import LibraryData, link_library_functions
from ...compiler.cpu.codegen.linker import ObjectFunction
from ...compiler.cpu.codegen.llvm import compile_to_object
from ...compiler.cpu.codegen.shared_library import CODE_ADDRESS
from ...compiler.routine_sets import DRIVER_ROUTINES
from ...compiler.workers.pool import run_in_worker
from ...delegate.native import entry_points, fallback
from ...delegate.native.records import ENTRY_ROUTINES, LibcFunctions, RuntimeTable
from ...graph.tensor import U8, Array
from ...kernels.language import Module
from ...kernels.machines import ARMV7
from ...kernels.native_functions import NativeFunction
from ...kernels.structs import RECORD_WORD_BYTES
from ...kernels.targets import Target
from ...runtime.cache.disk_cache import CacheEntry
from ..image import Segment
from ..records import CODE_SEGMENT
from . import c_api, constants, cpu_detection, external_delegate, instances, model_matching, request_handler
from .builder import ExportBuilder
from .fingerprints import FINGERPRINT_ROUTINES

CODE_ALIGNMENT = 4096
"""The alignment of each linked image in the code segment."""
_OLDEST_ARM_CPU = ("arm1176jzf-s", "")
"""The 32-bit system also runs on a Pi 1 or Zero, where a library must get as far as reporting that there is no NEON."""
_NATIVE_FUNCTIONS: tuple[NativeFunction[...], ...] = (
    *cpu_detection.NATIVE_FUNCTIONS,
    *instances.NATIVE_FUNCTIONS,
    *model_matching.NATIVE_FUNCTIONS,
    *constants.NATIVE_FUNCTIONS,
    *external_delegate.NATIVE_FUNCTIONS,
    *request_handler.NATIVE_FUNCTIONS,
    *c_api.NATIVE_FUNCTIONS,
)
_RUNTIME_LIBC_FIELDS = (
    LibcFunctions.malloc,
    LibcFunctions.aligned_alloc,
    LibcFunctions.free,
    LibcFunctions.memcmp,
    LibcFunctions.memcpy,
    LibcFunctions.pthread_mutex_lock,
    LibcFunctions.pthread_mutex_unlock,
)
"""The functions that the entry points call. Only the trampoline to Python calls the others."""


class NativeCode(NamedTuple):
    """The code and data segments of a library."""

    segment: Segment
    data: LibraryData
    addresses: dict[str, int]
    """The address in the library of each function, by symbol."""


def build_native_code(target: Target, cache_directory: Path | None) -> NativeCode:
    """Build the code for the architecture of `target`. It includes the package's own driver and entry points."""
    baseline = target.baseline
    code, function_addresses, data = _link_native_functions(baseline, cache_directory)
    addresses = dict(function_addresses)
    segment = Segment(CODE_SEGMENT)
    segment.add(code)
    for routines in (DRIVER_ROUTINES, ENTRY_ROUTINES, FINGERPRINT_ROUTINES):
        program = routines.get_program(baseline, cache_directory)
        start = CODE_ADDRESS + segment.add(program.code, alignment=CODE_ALIGNMENT).offset
        addresses |= {symbol: start + int(offset) for symbol, offset in zip(routines.symbols, program.table)}
    return NativeCode(segment, data, addresses)


@lru_cache(maxsize=4)
def _link_native_functions(baseline: Target, cache_directory: Path | None) -> tuple[Array, dict[str, int], LibraryData]:
    """Return the code, addresses and data of `_NATIVE_FUNCTIONS`, which callers must not modify.

    They are cached, because emitting their IR takes as long as the rest of a small model's export.
    """
    data = _create_library_data()
    module = Module()
    for function in _NATIVE_FUNCTIONS:
        function.build(baseline.machine, module, partial(ExportBuilder, library_data=data))
    elf = _compile_module(module, baseline, cache_directory)
    objects = {function.symbol: ObjectFunction(elf, index) for index, function in enumerate(_NATIVE_FUNCTIONS)}
    code, addresses = link_library_functions(objects)
    return code, addresses, data


def _create_library_data() -> LibraryData:
    """Return a data segment that starts with a `RuntimeTable`, whose slots the loader fills in."""
    data = LibraryData(bytes(RuntimeTable.get_size()))
    table_fields = RuntimeTable.get_layout(RECORD_WORD_BYTES).fields
    for field, symbol in (
        (RuntimeTable.relay, request_handler.handle_request.symbol),
        (RuntimeTable.prepare, entry_points.prepare_partition.symbol),
        (RuntimeTable.invoke, entry_points.invoke_partition.symbol),
        (RuntimeTable.prepare_on_host, fallback.prepare_fallback.symbol),
        (RuntimeTable.add_spare_tensors, fallback.add_spare_tensors.symbol),
    ):
        data.function_slots[symbol] = table_fields[field.name][0]
    libc_offset = table_fields[RuntimeTable.libc.name][0]
    for field in _RUNTIME_LIBC_FIELDS:
        data.imports[field.name] = libc_offset + LibcFunctions.get_layout(RECORD_WORD_BYTES).fields[field.name][0]
    return data


def _compile_module(module: Module, baseline: Target, cache_directory: Path | None) -> bytes:
    """Return the object code of `module` for `baseline`, from the cache if it is there."""
    cpu_and_features = _OLDEST_ARM_CPU if baseline.machine == ARMV7 else baseline.llvm_arguments[1:]
    arguments = (str(module), baseline.machine, *cpu_and_features)
    entry = CacheEntry(cache_directory, "kernel", hashlib.sha256(repr(arguments).encode()).hexdigest())
    elf = entry.read()
    if elf is None:
        compiled = np.frombuffer(run_in_worker(compile_to_object, *arguments), U8)
        elf = entry.read_or_write(len(compiled), lambda: [compiled])
    return elf.tobytes()
