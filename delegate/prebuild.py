"""Generates the native code that ships with the package, for every architecture, so that one wheel serves all."""

from __future__ import annotations

import shutil
from pathlib import Path

import cffi

from ..compiler.cpu.codegen.routines import compile_routines
from ..compiler.routine_sets import DRIVER_ROUTINES
from ..kernels.targets import PYTHON_BASELINES
from ..runtime.cache.source_hash import PACKAGE_ROOT
from ..runtime.process import libc
from ..runtime.program import store_program
from .host import abi
from .native.records import ENTRY_ROUTINES
from .plugin import write_libraries


def prebuild(package: Path) -> None:
    """Write the plugin libraries, the routines and the parsed C declarations into the directory `package`."""
    write_libraries(package / "delegate" / "plugin")
    directory = package / libc.PREBUILT_DIRECTORY.relative_to(PACKAGE_ROOT)
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for target in PYTHON_BASELINES:
        for routines in (DRIVER_ROUTINES, ENTRY_ROUTINES):
            program = compile_routines(routines.module, routines.symbols, target, in_process=True)
            store_program(directory, routines.get_cache_name(target), program)
    for declarations in (libc.DECLARATIONS, abi.DECLARATIONS):
        parser = cffi.FFI()
        parser.cdef(declarations)
        parser.set_source("declarations", None)
        parser.emit_python_code(str(directory / libc.get_prebuilt_name(declarations)))
    for path in directory.iterdir():  # Every user of the installed package must be able to read them.
        path.chmod(0o644)
